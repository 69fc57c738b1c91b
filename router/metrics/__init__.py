"""Metric declaration and rendering for the router."""
