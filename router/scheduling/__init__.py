"""Picks an engine for a request: by cache and load, or by the plugins of a Kthena config file."""
