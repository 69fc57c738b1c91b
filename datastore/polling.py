"""How the router's polls of an engine's `/v1/models` are reported to the control plane."""

from collections.abc import Collection
from enum import Enum, auto
from typing import Protocol


class PollFailure(Enum):
    TIMEOUT = auto()
    TLS = auto()
    UNAUTHORIZED = auto()
    """HTTP 401 or 403."""
    CLIENT_ERROR = auto()
    """Any other 4xx status."""
    INVALID_RESPONSE = auto()
    """HTTP 200 with a body that is not a usable model list."""
    UNAVAILABLE = auto()
    """A connection error, or any other status."""


class ModelListObserver(Protocol):
    def on_models_listed(self, names: Collection[str], *, sglang: bool) -> None: ...

    def on_poll_failed(self, failure: PollFailure, detail: str) -> None:
        """`detail` is for messages only. It continues "the engine ..."."""
