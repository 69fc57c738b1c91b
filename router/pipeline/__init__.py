"""Decides what happens to a request. It does no socket I/O."""
