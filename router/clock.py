"""The router's source of time. `Router` takes one, and passes it to each part that needs it."""

from collections.abc import Callable

type Clock = Callable[[], float]
"""Returns monotonic seconds."""
