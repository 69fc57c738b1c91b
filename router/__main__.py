"""Entry point for `python -m router`."""

from router.cli import main

main(prog_name="inferlane")
