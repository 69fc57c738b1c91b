"""Replaces the engine's model name with the client's, in responses and events."""

import re

import msgspec
import orjson

from router.protocol.events import DECODE_ERRORS, split_events

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_JSON_STRING = rb'"(?:[^"\\]|\\.)*+"'
# In a chunked document: `model` before any nested array or object, or after the last array.
_LEADING_MODEL = re.compile(rb'\A(\s*\{[^\[{]*?"model"\s*:\s*)' + _JSON_STRING)
_TRAILING_MODEL = re.compile(rb'("model"\s*:\s*)' + _JSON_STRING + rb"(?=[^\]]*\Z)")
_TAIL_SIZE = 1024


class ModelNameRewriter:
    def __init__(self, name: str) -> None:
        self._name = orjson.dumps(name)
        self._tail: bytes | None = None

    def rewrite_document(self, document: bytes) -> bytes:
        try:
            fields = _decode_fields(document)
        except DECODE_ERRORS:
            return document
        if "model" in fields:
            fields["model"] = msgspec.Raw(self._name)
        elif parent := next(filter(fields.__contains__, ("response", "message")), None):
            fields[parent] = msgspec.Raw(self.rewrite_document(bytes(fields[parent])))
        else:
            return document
        return msgspec.json.encode(fields)

    def rewrite_events(self, events: bytes) -> bytes:
        return b"".join(
            event.replace(data, self.rewrite_document(data)) if b'"model"' in data else event
            for event, data in split_events(events)
        )

    def rewrite_chunk(self, chunk: bytes) -> bytes:
        """Rewrite a chunk of a document too large to buffer. `flush_tail` returns the rest."""
        data = (
            self._replace_name(_LEADING_MODEL, chunk) if self._tail is None else self._tail + chunk
        )
        self._tail = data[-_TAIL_SIZE:]
        return data[:-_TAIL_SIZE]

    def flush_tail(self) -> bytes:
        return self._replace_name(_TRAILING_MODEL, self._tail or b"")

    def _replace_name(self, pattern: re.Pattern[bytes], data: bytes) -> bytes:
        return pattern.sub(lambda match: match[1] + self._name, data, count=1)
