"""Whether an engine responds to the router's polls. Only `Scraper` updates it."""

from router.net.client.response import (
    PortClosedError,
    UnreachableError,
    UpstreamError,
    UpstreamTimeoutError,
)
from router.protocol.causes import Cause


class PollState:
    def __init__(self) -> None:
        self.connection_error: Cause | None = None
        """Why the last poll of `/v1/models` got no response. Excludes response timeouts."""
        self.model_list_status = 200
        """The status of the last response to a poll of `/v1/models`."""
        self.remedy = ""
        """What to configure, if that poll failed because of the router's configuration."""
        self.unreachable_since = 0.0
        """Since when no connection can be opened, or 0."""
        self.is_port_closed = False
        self.is_timing_out = False
        self.has_no_api = False
        """The pod is Ready but serves no inference, like a follower of a multi-node engine."""

    def record_error(self, error: UpstreamError, now: float) -> None:
        """Record a poll of any path that got no response."""
        self.is_timing_out = isinstance(error, UpstreamTimeoutError)
        if isinstance(error, UnreachableError):
            self.unreachable_since = self.unreachable_since or now
            self.is_port_closed = isinstance(error, PortClosedError)

    def record_response(self) -> None:
        """Record a poll of any path that got a response, with any status."""
        self.connection_error, self.unreachable_since = None, 0.0
        self.is_port_closed = self.is_timing_out = False

    def record_model_list_error(self, cause: Cause, remedy: str) -> None:
        self.connection_error, self.remedy = cause, remedy

    def record_model_list_status(self, status: int, remedy: str) -> None:
        self.model_list_status, self.remedy = status, remedy

    def record_api_presence(self, *, has_api: bool) -> None:
        self.has_no_api = not has_api
