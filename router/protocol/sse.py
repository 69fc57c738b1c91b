"""Splits a stream of server-sent events at event boundaries, and extracts usage and errors.

Nearly every read consists of complete token events, which are forwarded unparsed.
"""

from collections.abc import Callable
from typing import Final, Protocol

import msgspec

from router.protocol.events import (
    ABORT_ERROR,
    ErrorEvent,
    ends_before_finish,
    has_final_event,
    is_abort,
    is_delta_without_stop_reason,
    is_message_stop,
    parse_error,
    split_events,
)
from router.protocol.output_meter import OutputMeter
from router.protocol.usage import USAGE_FIELD, UsageReader, set_cached_tokens

MAX_EVENT_SIZE: Final = 16 << 20
_find_usage: Final = USAGE_FIELD.search
_ERROR_KEY: Final = b'"error"'
"""Every error format contains this. A token event does only if the token is exactly `error`."""
_FINISH_REASON_KEY: Final = b'"finish_reason":'
_QUOTE: Final = ord('"')
_SPACE: Final = ord(" ")
_DATA_LINE: Final = b"\ndata:"
_LAST_CHUNK_FIELDS: Final = ("system_fingerprint", "timings")
_decode_fields: Final = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ProgressTracker(Protocol):
    progress: int


class EventScanner:
    write_chunk: Callable[[bytes], None]
    """Set it and `progress_tracker` before calling `forward_chunk`."""

    def __init__(self, reader: UsageReader, hide_usage: bool, one_choice: bool = True) -> None:
        self._reader = reader
        self._hide_usage = hide_usage
        self._defers_finish = hide_usage and one_choice
        self._last_events = b""
        self.partial_event = bytearray()
        """The received part of an incomplete event."""
        self._deferred_finish = b""
        """The event with the finish reason, deferred until the usage event arrives."""
        self._deferred_delta = b""
        """A `message_delta` without a stop reason. The next event shows whether it is an abort."""
        self.event_count = 0
        self.transform_events: Callable[[bytes], bytes] | None = None
        """If set, applied to complete events first. `forward_chunk` must then not be used."""
        self.error: ErrorEvent | None = None
        self.abort_event = b""
        """The error event that the client gets when the engine aborts."""
        self.meter: OutputMeter | None = None
        self.cached_tokens: int | None = None
        """If set, it replaces the engine's count in usage."""
        self.progress_tracker: ProgressTracker | None = None
        """Its `progress` is incremented for each read that contains an event."""

    def feed(self, data: bytes) -> bytes:
        """Consume any part of the stream, and return the events that it completes."""
        if self.partial_event or not data.endswith(b"\n\n"):
            data = self._extract_complete_events(data)
        if self.transform_events is not None and data:
            data = self.transform_events(data)
        if self.meter is not None:
            data = self.meter.strip_events(data)
        if data and (self._deferred_finish or self._deferred_delta or _needs_parsing(data)):
            data = self._parse_events(data)
        if event_count := data.count(_DATA_LINE) + data.startswith(b"data:"):
            self.event_count += event_count
            self._last_events = data
            if self.meter is not None:
                self.meter.record_events(data)
            if self.progress_tracker is not None:
                self.progress_tracker.progress += 1
        return data

    def forward_chunk(self, chunk: bytes) -> bool:
        """Forward a framed HTTP chunk if it needs no parsing, and return whether it did.

        This is the fast path for nearly every token: it avoids parsing and reframing.
        """
        if (
            self.partial_event
            or self._deferred_finish
            or self._deferred_delta
            or chunk[-4:] != b"\n\n\r\n"
        ):
            return False
        meter = self.meter
        if meter is not None:
            if meter.withheld_line:
                return False
            chunk = meter.strip_chunk(chunk)
        if _needs_parsing(chunk):
            return False
        self.write_chunk(chunk)
        if event_count := chunk.count(_DATA_LINE):
            self.event_count += event_count
            self._last_events = chunk
            if meter is not None:
                meter.record_events(chunk)
            self.progress_tracker.progress += 1  # type: ignore[union-attr]
        return True

    @property
    def has_final_event(self) -> bool:
        """Whether the latest events include the API's terminal event."""
        return has_final_event(self._last_events)

    @property
    def has_deferred_finish(self) -> bool:
        return bool(self._deferred_finish)

    @property
    def is_mid_generation(self) -> bool:
        return not self._deferred_finish and ends_before_finish(self._last_events)

    def release_deferred_event(self) -> bytes:
        """Return the deferred event, when no further event can arrive."""
        finish = self._deferred_finish + self._deferred_delta
        self._deferred_finish = self._deferred_delta = b""
        self.event_count += bool(finish)
        return finish

    def flush(self) -> bytes | None:
        """Return the remaining bytes at EOF, or None if the stream ended inside an event."""
        partial = bytes(self.partial_event)
        if partial.strip() == b"data: [DONE]":
            self._last_events = partial
        elif partial.strip():
            return None
        return partial

    def _extract_complete_events(self, data: bytes) -> bytes:
        partial = self.partial_event
        start = max(len(partial) - 2, 0)
        partial += data
        lf, crlf = partial.rfind(b"\n\n", start), partial.rfind(b"\n\r\n", start)
        end = max(lf + 2 if lf >= 0 else 0, crlf + 3 if crlf >= 0 else 0)
        complete = bytes(partial[:end])
        del partial[:end]
        return complete

    def _parse_events(self, data: bytes) -> bytes:
        forwarded: list[bytes] = []
        for event, document in split_events(data):
            if self.error is None and _ERROR_KEY in document:
                self.error = parse_error(document)
            if self.error is None and is_abort(document):
                # A client would treat a `response.completed` as a success.
                forwarded += (
                    self.release_deferred_event(),
                    event if _has_finish_reason(document) else b"",
                )
                self._reader.read_document(document)
                self.error, event, document = ABORT_ERROR, self.abort_event, b""
            elif self._deferred_delta and is_message_stop(document):
                self.error, event, self._deferred_delta = ABORT_ERROR, self.abort_event, b""
            elif not document and self._deferred_delta:
                continue  # A comment must not release it.
            finish = self._deferred_finish + self._deferred_delta
            self._deferred_finish = self._deferred_delta = b""
            has_usage = bool(document) and _find_usage(event) is not None
            if has_usage and self.cached_tokens is not None:
                event = set_cached_tokens(event, self.cached_tokens)
            if has_usage and self._reader.read_document(document) and self._hide_usage:
                forwarded.append(finish and _add_last_chunk_fields(finish, document))
            elif self._defers_finish and _has_finish_reason(document) and not self.error:
                forwarded.append(finish)
                self._deferred_finish = event
            elif has_usage and is_delta_without_stop_reason(document):
                forwarded.append(finish)
                self._deferred_delta = event
            else:
                forwarded += finish, event
        return b"".join(forwarded)


def _has_finish_reason(events: bytes) -> bool:
    index = events.find(_FINISH_REASON_KEY)
    while index >= 0:
        index += len(_FINISH_REASON_KEY)
        if index + 1 < len(events) and events[index + (events[index] == _SPACE)] == _QUOTE:
            return True
        index = events.find(_FINISH_REASON_KEY, index)
    return False


def _needs_parsing(events: bytes) -> bool:
    if _has_finish_reason(events) or events.find(_ERROR_KEY) >= 0:
        return True
    usage = events.find(b'"usage"')
    return usage >= 0 and _find_usage(events, usage) is not None


def _add_last_chunk_fields(event: bytes, usage_chunk: bytes) -> bytes:
    """Copy `_LAST_CHUNK_FIELDS` from the hidden `usage_chunk` to `event`, which is now last."""
    fields, end = _decode_fields(usage_chunk), event.rfind(b"}")
    names = [n for n in _LAST_CHUNK_FIELDS if n in fields and b'"%b":' % n.encode() not in event]
    added = b"".join(b',"%b":%b' % (name.encode(), fields[name]) for name in names)
    return event[:end] + added + event[end:]
