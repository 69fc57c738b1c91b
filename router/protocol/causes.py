"""Why an exchange with an engine failed, as a value, and the text of each reason.

Code branches on `Cause.reason`. Logs, error messages, `status` and the page print `str(cause)`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, unique
from typing import override


@unique
class Reason(Enum):
    """Each value is a format string for `Cause.detail`."""

    CONNECT_FAILED = "connection failed ({})"
    CONNECT_TIMEOUT = "connect timeout after {:g}s"
    LOCAL_ADDRESS = "loopback or link-local address, which requires --allow-local-endpoints"
    CONNECTION_RESET = "connection reset"
    CLOSED_BEFORE_RESPONSE = "connection closed before the response"
    CLOSED_MID_RESPONSE = "connection closed before the end of the response"
    RESPONSE_TIMEOUT = "no response within {:g}s"
    BODY_TIMEOUT = "response incomplete after {:g}s"

    HTTP_STATUS = "HTTP {}"
    REDIRECT = "redirect (HTTP {}), which is never relayed"
    INVALID_STATUS = "invalid HTTP status {}"
    MALFORMED_RESPONSE = "malformed response ({})"
    HEADERS_TOO_LARGE = "response headers too large"
    BODY_TOO_LARGE = "response body larger than {} bytes"
    EMPTY_RESPONSE = "empty response body"

    NOT_A_STREAM = "non-streaming response to a streaming request"
    EVENT_TOO_LARGE = "event larger than {} bytes"
    ERROR_EVENT = "error event (status {})"
    GENERATION_ABORTED = "generation aborted by the engine"
    NO_TOKEN = "stream ended without a token"
    NO_FINAL_EVENT = "stream ended before its final event"
    INVALID_CONTINUATION = "continuation cannot be appended to the partial response"

    INVALID_PREFILL_RESPONSE = "prefill response is not a JSON object"
    NO_TRANSFER_PARAMS = "no kv_transfer_params in the prefill response, and {}"
    NO_BOOTSTRAP_RANKS = "HTTP {} without a list of ranks"
    NO_DECODE_ENGINE = "no decode pod left in the group"

    STALL_TIMEOUT = "no token for any request in {:.0f}s (stall timeout)"
    PORT_CLOSED = "port closed, and no progress on open requests"
    ASLEEP = "engine is asleep"
    HEALTH_CHECK_FAILED = "HTTP {} from GET /health"
    CANARY_FAILED = "canary request failed: {}"
    ENGINES_CRASHED = "the request crashed {} engines"

    ABORTED_BY_ROUTER = "aborted by the router"
    REJECTED_BY_ROUTER = "rejected by the router"
    CLIENT_DISCONNECTED = "client disconnected"
    CANCELLED = "attempt cancelled"
    PREFILL_FAILED = "cancelled after its prefill failed"


@dataclass(frozen=True, slots=True)
class Cause:
    reason: Reason
    detail: Cause | str | float | None = None

    @override
    def __str__(self) -> str:
        return self.reason.value.format(self.detail)


def format_latency(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds >= 1 else f"{seconds * 1000:.0f}ms"


def format_names(names: Iterable[str], max_count: int = 5) -> str:
    ordered = sorted(names)
    return ", ".join(map(repr, ordered[:max_count])) + " and more" * (len(ordered) > max_count)
