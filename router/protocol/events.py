"""Classifies stream events: whether one contains a token, and whether one is an error.

Engines send status 200 before a stream's outcome is known, so the status is not reliable. These
functions decode JSON, and are for the few events that the scanner cannot forward unparsed.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from router.protocol.apis import ApiDialect
from router.protocol.engines import PROFILES
from router.protocol.engines.sglang import QUEUE_FULL_MESSAGE

DATA_LINE_PATTERN = re.compile(rb"^data: ?(.*)", re.MULTILINE)
_BOUNDARY = re.compile(rb"\n\r?\n")
_ABORT_REASONS = tuple({reason for profile in PROFILES for reason in profile.abort_reasons})
_find_abort = re.compile(
    rb'"(?:finish_reason": ?"(?:%b)|status": ?"cancelled)"' % "|".join(_ABORT_REASONS).encode()
).search
_FINAL_TYPES = frozenset(
    {
        *("message_stop", "error"),
        *(f"response.{status}" for status in ("completed", "incomplete", "failed", "cancelled")),
    }
)
_EVENT_NAME = re.compile(rb"^event: ?([\w.]+)", re.MULTILINE)
_match_error_prefix = re.compile(rb'\s*\{\s*"(?:error"|object": ?"error")').match
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_PREAMBLE_TYPES = frozenset(
    {
        *("message_start", "content_block_start", "content_block_stop", "ping"),
        *("response.created", "response.queued", "response.in_progress"),
        *("response.output_item.added", "response.content_part.added"),
        *("response.reasoning_part.added", "response.reasoning_summary_part.added"),
    }
)
# Engines can send these before they process the prompt.
_PRE_PREFILL_TYPES = frozenset(
    {"ping", "response.created", "response.queued", "response.in_progress"}
)
# For APIs whose errors have a name but no status code.
_STATUS_BY_NAME = {
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "BadRequestError"), 400),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded"), 429),
    "overloaded_error": 503,
}
# OpenAI's codes for a response that failed because of its input.
_CLIENT_ERROR_PREFIXES = (
    *("invalid_image", "invalid_base64", "image_", "empty_image", "unsupported_image"),
    "failed_to_download_image",
)


class ErrorEvent(NamedTuple):
    status: int
    """The HTTP status that the error would have had before the stream started."""
    message: str
    is_abort: bool = False


ABORT_ERROR = ErrorEvent(500, "", is_abort=True)


class _ChoiceFields(msgspec.Struct):
    delta: dict[str, Any] | None = None
    text: Any = None
    finish_reason: Any = None


class _ErrorFields(msgspec.Struct):
    type: Any = None
    code: Any = None
    message: Any = None


class _EventFields(_ErrorFields):
    object: Any = None
    error: _ErrorFields | str | None = None
    response: _EventFields | None = None
    choices: list[_ChoiceFields] | None = None
    status: Any = None
    stop_reason: Any = None
    delta: Any = None


_decode_event = msgspec.json.Decoder(_EventFields).decode


def split_events(events: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each complete event and its data, then any remainder with empty data."""
    start = 0
    for boundary in _BOUNDARY.finditer(events):
        event, start = events[start : boundary.end()], boundary.end()
        yield event, b"\n".join(DATA_LINE_PATTERN.findall(event))
    if events[start:]:
        yield events[start:], b""


def has_token(events: bytes) -> bool:
    """Return whether `events` has more than comments, a role, preamble events and `[DONE]`."""
    return not all(map(_is_non_token_event, DATA_LINE_PATTERN.findall(events)))


def _is_non_token_event(data: bytes) -> bool:
    try:
        event = _decode_event(data)
    except DECODE_ERRORS:
        return data.rstrip() == b"[DONE]"
    if event.choices is None:
        return isinstance(event.type, str) and event.type in _PREAMBLE_TYPES
    for choice in event.choices:
        delta = choice.delta or {}
        if not delta.pop("role", None) or any(delta.values()) or choice.finish_reason:
            return False
    return True


def has_generation_started(events: bytes) -> bool:
    """Return whether the events include one that engines send only after the prefill.

    That is a role chunk, `message_start` or an output item. Tokens may still be held back, by a
    tool parser or as hidden reasoning.
    """
    return any(_get_type(event) not in _PRE_PREFILL_TYPES for event in _parse_events(events))


def has_final_event(events: bytes) -> bool:
    """Return whether the events include one with which some API ends a stream."""
    if any(name.decode() in _FINAL_TYPES for name in _EVENT_NAME.findall(events)):
        return True
    if any(data.rstrip() == b"[DONE]" for data in DATA_LINE_PATTERN.findall(events)):
        return True
    return any(_get_type(event) in _FINAL_TYPES for event in _parse_events(events))


def ends_before_finish(events: bytes) -> bool:
    """Return whether the last event of a chat or a completion has an unfinished choice."""
    for data in DATA_LINE_PATTERN.findall(events)[-1:]:
        if data.startswith(b"{") and (event := _parse_event(data)):
            choices = event.choices or []
            return any(not c.finish_reason and (c.delta, c.text) != (None, None) for c in choices)
    return False


def is_delta_without_stop_reason(data: bytes) -> bool:
    """Return whether this is a `message_delta` without one. vLLM ends an aborted message so."""
    event = _parse_event(data) if b'"message_delta"' in data else None
    if event is None or event.type != "message_delta":
        return False
    return not (isinstance(event.delta, dict) and event.delta.get("stop_reason"))


def is_message_stop(data: bytes) -> bool:
    return (event := _parse_event(data)) is not None and event.type == "message_stop"


def _parse_event(data: bytes) -> _EventFields | None:
    try:
        return _decode_event(data)
    except DECODE_ERRORS:
        return None


def _parse_events(events: bytes) -> Iterator[_EventFields]:
    return filter(None, map(_parse_event, DATA_LINE_PATTERN.findall(events)))


def _get_type(event: _EventFields) -> str:
    return event.type if isinstance(event.type, str) else ""


def may_contain_failure(events: bytes) -> bool:
    """Check without decoding. If false, `events` contains no error and no abort."""
    return events.find(b'"error"') >= 0 or _find_abort(events) is not None


def is_abort(data: bytes) -> bool:
    """Detect an abort. A sleeping or aborting engine ends its responses without an error."""
    event = _parse_event(data) if _find_abort(data) else None
    if event is None:
        return False
    if event.type == "response.completed" and event.response is not None:
        return bool(event.response.status == "cancelled")
    if event.object == "response":
        return bool(event.status == "cancelled")
    return any(choice.finish_reason in _ABORT_REASONS for choice in event.choices or ())


def find_response_failure(document: bytes, dialect: ApiDialect) -> ErrorEvent | None:
    """Return the error or abort in a complete response body that had status 200."""
    if _match_error_prefix(document) and (error := parse_error(document)) and error.message:
        return error
    if dialect is not ApiDialect.OPENAI and (response := _parse_event(document)):
        if response.status == "failed":
            return parse_error(document) or ABORT_ERROR
        if response.type == "message" and not response.stop_reason:
            return ABORT_ERROR
    return ABORT_ERROR if is_abort(document) else None


def parse_error(data: bytes) -> ErrorEvent | None:
    """Return the error in `data`, or None.

    vLLM and Anthropic nest it in `error`, SGLang may not, and `response.failed` has it in
    `response`.
    """
    if (event := _parse_event(data)) is None:
        return None
    is_failed = event.type == "response.failed"
    error = (event.response if is_failed and event.response else event).error
    if isinstance(error, str):
        return ErrorEvent(500, error) if error else None
    if error is None and not (is_failed or "error" in (event.type, event.object)):
        return None
    error = error or event
    message, code = str(error.message or ""), str(error.code)
    if message == QUEUE_FULL_MESSAGE:  # Whatever code it comes with.
        return ErrorEvent(503, message)
    if re.fullmatch(r"[45][0-9][0-9]", code):
        return ErrorEvent(int(code), message)
    if code.startswith(_CLIENT_ERROR_PREFIXES):
        return ErrorEvent(400, message)
    status = _STATUS_BY_NAME.get(code) or _STATUS_BY_NAME.get(str(error.type))
    return ErrorEvent(status or 500, message)
