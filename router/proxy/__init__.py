"""Sends a request to the engine that the director selected, and relays the response."""
