"""Sticky sessions: requests with the same session key go to the same pod."""
