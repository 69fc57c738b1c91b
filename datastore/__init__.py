"""Typed specs, their validation, and the store that the router reads. No I/O."""
