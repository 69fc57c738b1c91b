"""Reads token usage from the responses and events of each API."""

import json
import math
import re
from contextlib import suppress
from typing import Annotated

import msgspec
import orjson

from router.protocol.events import DECODE_ERRORS

USAGE_FIELD = re.compile(rb'"usage"\s*:\s*\{')
"""Cannot match inside a string, where a quote is escaped."""
AUDIO_TOKENS_PER_SECOND = 100
"""What vLLM counts for Whisper, where it reports tokens."""
_MAX_USAGE_BYTES = 2048
_NON_STRUCTURAL_BYTES = bytes(byte for byte in range(256) if byte not in b'"{}')
_EVENT_PAYLOAD = re.compile(rb'[^{]*+\{[^{]*?"(?:response|message)"\s*+:\s*+(?=\{)')
_USAGE_OBJECT = re.compile(rb'("usage"\s*:\s*)(\{(?:[^{}]++|\{[^{}]*+\})*+\})')


class Usage(msgspec.Struct, frozen=True):
    input_tokens: int
    """All prompt tokens, including cached ones."""
    output_tokens: int
    cached_tokens: int
    reports_cached: bool = False
    """If false, `cached_tokens` is 0 because the engine did not report it."""


_Count = Annotated[int, msgspec.Meta(ge=-(1 << 40), le=1 << 40)]
"""Bounded, since a number too large for a float would break every later scrape."""
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1 << 32)]


class _TokenDetails(msgspec.Struct):
    cached_tokens: _Count | None = None


class _UsageFields(msgspec.Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    total_tokens: _Count | None = None
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    prompt_tokens_details: _TokenDetails | None = None
    input_tokens_details: _TokenDetails | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None
    seconds: _Seconds | None = None
    """The audio duration, reported instead of tokens."""
    iterations: list[_UsageFields] | None = None
    """Anthropic's extra steps, such as a compaction, which the other counts exclude."""


class _UsageContainer(msgspec.Struct):
    usage: _UsageFields | None = None


class _UsageDocument(_UsageContainer):
    response: _UsageContainer | None = None
    message: _UsageContainer | str | None = None
    choices: list[msgspec.Raw] | None = None


class _Transcription(msgspec.Struct):
    text: str = ""
    duration: _Seconds | None = None


_DOCUMENT_DECODER = msgspec.json.Decoder(_UsageDocument)


class UsageReader:
    """Records usage. Later counts replace earlier ones, since streams send running totals."""

    def __init__(self) -> None:
        self._counts: _UsageFields | None = None

    def read_document(self, data: bytes) -> bool:
        """Record the usage of a response or an event. Return true for a usage-only document."""
        try:
            document = _DOCUMENT_DECODER.decode(data)
        except DECODE_ERRORS:
            self.scan_documents(data)
            return False
        container = document.response or document.message
        self._merge_counts(
            document.usage or (container.usage if isinstance(container, _UsageContainer) else None)
        )
        return document.usage is not None and not document.choices

    def scan_documents(self, data: bytes) -> None:
        """Record the usage of complete documents or events that msgspec cannot decode."""
        if payload := _EVENT_PAYLOAD.match(data):
            UsageScanner(self).feed(data[payload.end() :])
        UsageScanner(self).feed(data)

    def read_counts(self, data: bytes) -> None:
        """Record the usage object that `data` starts with, if it is complete and valid."""
        with suppress(ValueError, msgspec.ValidationError, RecursionError):
            counts = json.JSONDecoder().raw_decode(data.decode(errors="replace"))[0]
            self._merge_counts(msgspec.convert(counts, _UsageFields))

    def _merge_counts(self, counts: _UsageFields | None) -> None:
        if self._counts is None:
            self._counts = counts
        elif counts is not None:
            for name in counts.__struct_fields__:
                if (value := getattr(counts, name)) is not None:
                    setattr(self._counts, name, value)

    def read_transcription(self, body: bytes, bytes_per_token: int) -> None:
        """Fill in missing usage: the duration of `verbose_json`, and the tokens of the text."""
        counts = self._counts = self._counts or _UsageFields()
        transcription = _Transcription(body.decode(errors="replace"))
        with suppress(*DECODE_ERRORS):
            transcription = msgspec.json.decode(body, type=_Transcription, strict=False)
        counts.seconds = counts.seconds or transcription.duration
        if not (counts.completion_tokens or counts.output_tokens):
            counts.output_tokens = math.ceil(len(transcription.text.encode()) / bytes_per_token)

    @property
    def usage(self) -> Usage | None:
        counts = self._counts
        if counts is None:
            return None
        usage = _normalize_usage(counts)
        if not counts.iterations:
            return usage
        steps = [_normalize_usage(step) for step in counts.iterations]
        return Usage(
            max(usage.input_tokens, sum(step.input_tokens for step in steps)),
            max(usage.output_tokens, sum(step.output_tokens for step in steps)),
            max(usage.cached_tokens, sum(step.cached_tokens for step in steps)),
            usage.reports_cached,
        )


class UsageScanner:
    """Finds the top-level `usage` of a JSON document that arrives in chunks.

    A nested one is ignored, since a response can echo a client's JSON, such as a tool's schema.
    """

    def __init__(self, reader: UsageReader) -> None:
        self._reader = reader
        self._tail = b""
        """Scanned again with the next chunk. `_depth` and `_in_string` apply to its start."""
        self._depth = 0
        self._in_string = False

    def feed(self, chunk: bytes) -> None:
        window, position = self._tail + chunk, 0
        if window.find(b"\\") >= 0:  # After this, each quote delimits a string.
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        for match in USAGE_FIELD.finditer(window):
            self._update_depth(window, position, match.start())
            position = match.start()
            if self._depth == 1 and not self._in_string:
                self._reader.read_counts(window[match.end() - 1 : position + _MAX_USAGE_BYTES])
        tail_start = max(len(window) - _MAX_USAGE_BYTES, position)
        self._update_depth(window, position, tail_start)
        self._tail = window[tail_start:]

    def _update_depth(self, data: bytes, start: int, end: int) -> None:
        segments = _extract_structure(data, start, end).replace(b'""', b"").split(b'"')
        braces = b"".join(segments[int(self._in_string) :: 2])
        self._depth += braces.count(b"{") - braces.count(b"}")
        self._in_string ^= len(segments) % 2 == 0


def _extract_structure(data: bytes, start: int, end: int) -> bytes:
    """Return a range's quotes and braces. `find` is faster if they are sparse, as in vectors."""
    indexes: list[int] = []
    max_count = (end - start) // 1024
    for byte in b'"{}':
        index = start - 1
        while (index := data.find(byte, index + 1, end)) >= 0:
            if len(indexes) == max_count:
                return data[start:end].translate(None, _NON_STRUCTURAL_BYTES)
            indexes.append(index)
    return bytes([data[index] for index in sorted(indexes)])


def _normalize_usage(counts: _UsageFields) -> Usage:
    output_tokens = counts.completion_tokens or counts.output_tokens or 0
    details = counts.prompt_tokens_details or counts.input_tokens_details
    cached = details.cached_tokens if details else None
    if not cached and counts.cache_read_input_tokens is not None:
        cached = counts.cache_read_input_tokens
    # Anthropic's `input_tokens` excludes cached tokens, and rerank reports only a total.
    parts = (
        counts.input_tokens,
        counts.cache_read_input_tokens,
        counts.cache_creation_input_tokens,
    )
    input_tokens = (
        counts.prompt_tokens
        or sum(filter(None, parts))
        or (counts.total_tokens or 0) - output_tokens
    )
    if input_tokens <= 0 and counts.seconds:
        input_tokens = math.ceil(counts.seconds * AUDIO_TOKENS_PER_SECOND)
    return Usage(
        max(input_tokens, 0), max(output_tokens, 0), max(cached or 0, 0), cached is not None
    )


def set_cached_tokens(data: bytes, cached: int) -> bytes:
    """Return a response or an event with `cached` in place of each cached token count it has."""

    def edit_usage(match: re.Match[bytes]) -> bytes:
        with suppress(ValueError, TypeError):
            usage = orjson.loads(match[2])
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
            if details and "cached_tokens" in details:
                details["cached_tokens"] = cached
            elif (reported := usage.get("cache_read_input_tokens")) is not None:
                usage["input_tokens"] = max(usage.get("input_tokens", 0) + reported - cached, 0)
                usage["cache_read_input_tokens"] = cached
            else:
                return match[0]
            return match[1] + orjson.dumps(usage)
        return match[0]

    return _USAGE_OBJECT.sub(edit_usage, data)
