"""Matches a request to a rule, and selects one of its targets."""
