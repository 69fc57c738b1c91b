"""Records the part of a stream that the client received, and splices a continuation onto it.

The first engine's events are buffered unparsed, until an interruption or `_MAX_UNPARSED_SIZE`.
Events of later engines are parsed and rewritten individually.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import orjson

from router.protocol.causes import Cause, Reason
from router.protocol.events import is_abort, may_contain_failure, parse_error, split_events
from router.protocol.request import Request

StreamEvent = dict[str, Any]
"""An engine's decoded event. An unexpected structure disables continuation of the stream."""

# Limits the number of engines that one request can crash.
_MAX_CONTINUATIONS = 3
_MAX_UNPARSED_SIZE = 32 << 10
_MALFORMED_EVENT_ERRORS = (ValueError, LookupError, TypeError, AttributeError)


class Transcript(ABC):
    PROMPT_FIELD: ClassVar[str]
    """The request field to which the output is appended."""
    LIMIT_FIELDS: ClassVar[tuple[str, ...]]
    """The fields that limit the output tokens, in order of precedence."""
    SAFE_FIELDS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, request: Request) -> None:
        """Raise `ValueError` if output cannot be appended to the prompt of `request`."""
        self._request = request
        limits = [(name, request.get_field(name)) for name in (*self.LIMIT_FIELDS, "min_tokens")]
        self._limits = {name: value for name, value in limits if type(value) is int}
        if len(self._limits) != sum(value is not None for _, value in limits):
            raise ValueError("a limit is not a number")
        self._unparsed: list[bytes] = []
        self._unparsed_size = 0
        self._continuation_count = 0
        self._text = ""
        self.output_tokens = 0
        self.previous_output_tokens = 0
        """The output tokens of the previous attempts."""
        self.is_usable = True
        self.has_relayed_events = False
        """The client has received events of the current attempt."""
        self.interruption_reason: Cause | None = None
        """Set if the current engine sent a terminal event that was withheld from the client."""

    @property
    def size(self) -> int:
        return self._unparsed_size + len(self._text)

    @property
    def is_continuation(self) -> bool:
        return self._continuation_count > 0

    def build_request_fields(self) -> dict[str, object]:
        """Return the body fields to set for the next attempt."""
        if not self.is_continuation:
            return {}
        remaining = {
            name: max(limit - self.output_tokens, 0) for name, limit in self._limits.items()
        }
        remaining |= {
            name: max(remaining[name], 1) for name in self.LIMIT_FIELDS if name in remaining
        }
        return {
            **remaining,
            **(self._build_prompt_fields(self._get_raw_prompt()) if self._text else {}),
        }

    def start_attempt(self) -> None:
        """Reset the per-attempt state. Events that are still unparsed never reached the client."""
        self._unparsed, self._unparsed_size = [], 0
        self.has_relayed_events, self.interruption_reason = False, None
        self.previous_output_tokens = self.output_tokens

    def process_events(self, events: bytes) -> bytes:
        """Record complete `events` of the current attempt, and return those to forward."""
        if self.interruption_reason:
            return b""
        if not may_contain_failure(events):
            return self._forward_events(events)
        start = 0
        for event, data in split_events(events):
            if (error := parse_error(data)) or is_abort(data):
                if error and not self.has_relayed_events:
                    return events  # Handled like an error response.
                forwarded = self._forward_events(events[:start]) if self.has_relayed_events else b""
                is_engine_failure = not error or error.status >= 500 or error.status == 429
                if not (is_engine_failure and (self.is_resumable or not self.has_relayed_events)):
                    self.disable_continuation()
                    return forwarded + self._forward_events(events[start:])
                self.interruption_reason = (
                    Cause(Reason.ERROR_EVENT, error.status)
                    if error
                    else Cause(Reason.GENERATION_ABORTED)
                )
                return forwarded
            start += len(event)
        return self._forward_events(events)

    @property
    def is_resumable(self) -> bool:
        self._parse_buffered_events()
        return self.is_usable and self._continuation_count < _MAX_CONTINUATIONS

    def try_resume(self) -> bool:
        """Return whether an interrupted stream can continue. If so, count a continuation."""
        resumable = self.is_resumable
        self._continuation_count += resumable
        return resumable

    def build_final_events(self) -> bytes:
        """Return the missing final events of an interrupted stream, if its text is complete."""
        self._parse_buffered_events()
        limit = next(
            (self._limits[name] for name in self.LIMIT_FIELDS if name in self._limits), None
        )
        is_at_limit = limit is not None and self.output_tokens >= limit
        return self._build_final_events(is_at_limit) if self.is_usable else b""

    def disable_continuation(self) -> None:
        self._unparsed, self._unparsed_size, self.is_usable = [], 0, False

    def _forward_events(self, events: bytes) -> bytes:
        if self.is_continuation:
            return b"".join(
                self._rewrite_event(event, data) for event, data in split_events(events)
            )
        if self.is_usable:
            self._unparsed.append(events)
            self._unparsed_size += len(events)
            if self._unparsed_size > _MAX_UNPARSED_SIZE and self.has_relayed_events:
                self._parse_buffered_events()
        return events

    def _parse_buffered_events(self) -> None:
        raw, self._unparsed, self._unparsed_size = b"".join(self._unparsed), [], 0
        try:
            for _, data in split_events(raw):
                if data.startswith(b"{"):
                    self._record_event(orjson.loads(data))
        except _MALFORMED_EVENT_ERRORS:
            self.disable_continuation()

    def _rewrite_event(self, event: bytes, data: bytes) -> bytes:
        if self.interruption_reason:
            return b""
        if not data.startswith(b"{"):
            return event
        try:
            parsed = orjson.loads(data)
            if parsed.get("error") or parsed.get("type") == "error":
                return event
            return b"".join(map(self._emit_event, self._splice_event(parsed)))
        except _MALFORMED_EVENT_ERRORS:
            self.disable_continuation()
            self.interruption_reason = Cause(Reason.INVALID_CONTINUATION)
            return b""

    def _get_raw_prompt(self) -> bytes:
        body = self._request.body
        return bytes((body and body.get_raw_field(self.PROMPT_FIELD)) or b"").strip()

    def _peek_prompt(self) -> bytes:
        body = self._request.body
        return bytes(((body and body.get_raw_field(self.PROMPT_FIELD)) or b"")[:64]).translate(
            None, b" \t\r\n"
        )

    @abstractmethod
    def _build_prompt_fields(self, prompt: bytes) -> dict[str, object]:
        """Return the fields that request a continuation. `prompt` is the prompt field's JSON."""

    @abstractmethod
    def _record_event(self, event: StreamEvent) -> None:
        """Record an event that the client received."""

    @abstractmethod
    def _splice_event(self, event: StreamEvent) -> Iterable[StreamEvent]:
        """Return the events to forward for one `event` of a continuation."""

    @abstractmethod
    def _emit_event(self, event: StreamEvent) -> bytes:
        """Record `event`, and return its encoding."""

    @abstractmethod
    def _build_final_events(self, is_at_limit: bool) -> bytes: ...
