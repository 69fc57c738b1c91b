"""The `inferlane` command: the only package that wires the others together."""

from router.cli.group import main

__all__ = ["main"]
