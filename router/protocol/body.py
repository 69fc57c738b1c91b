"""A request body whose top-level fields can be read and edited individually.

Only the top level is parsed eagerly. Fields that the router does not edit are forwarded as the
client's original bytes, so no number is rounded and a 20 MB image is never decoded.
"""

import json
import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Collection, Mapping
from typing import Final, override

import msgspec
import orjson
from mypy_extensions import mypyc_attr

from router.protocol.errors import RouterError, build_bad_request_error

BodyParts = list[bytes | memoryview]
"""Buffers to send in order, which avoids joining them."""

_FIELD_DECODER: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])
_LIST_OF_PROMPTS: Final = re.compile(rb'\[\s*+["\[]')
_SURROGATE: Final = re.compile(rb"\\u[dD]")
_OPENING_BRACE: Final = ord("{")
_CLOSING_BRACE: Final = ord("}")

MAX_SMALL_FIELD_SIZE: Final = 1 << 20
_MAX_SMALL_OBJECT_SIZE: Final = 4 << 10
"""The limit for a small field that is an object, which may be retained at 30 times its size."""
_MAX_FIELD_COUNT: Final = 256
_SMALL_BODY_SIZE: Final = 256 << 10
"""The top level of any body up to this size is decoded within a few milliseconds."""


@mypyc_attr(allow_interpreted_subclasses=True)
class RequestBody(ABC):
    field_names: Collection[str]

    @abstractmethod
    def get_field(self, name: str) -> object:
        """Return the decoded value of the top-level field `name`, or None."""

    @abstractmethod
    def get_raw_field(self, name: str) -> memoryview | None:
        """Return the JSON text of the field `name`. None if it is absent or the body is a form."""

    @abstractmethod
    def encode(
        self, changes: Mapping[str, object], omitted_fields: Collection[str] = ()
    ) -> BodyParts:
        """Return the body with `changes` applied and without `omitted_fields`."""

    @abstractmethod
    def remove_field(self, name: str) -> None:
        """Remove a field that is present, or raise `RouterError` if that is not possible."""


class JsonBody(RequestBody):
    def __init__(self, data: bytes) -> None:
        try:
            self._data, self._fields = _decode_top_level(data.removeprefix(BOM_UTF8))
        except msgspec.ValidationError:
            raise build_bad_request_error(
                "invalid_json", "the request body must be a JSON object"
            ) from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _build_invalid_json_error(error) from None
        self.field_names = self._fields
        self._is_edited = False

    @override
    def get_field(self, name: str) -> object:
        field = self._fields.get(name)
        return None if field is None else decode_json(memoryview(field))

    @override
    def get_raw_field(self, name: str) -> memoryview | None:
        field = self._fields.get(name)
        return None if field is None else memoryview(field)

    @override
    def encode(
        self, changes: Mapping[str, object], omitted_fields: Collection[str] = ()
    ) -> BodyParts:
        if not self._is_edited and not omitted_fields:
            data = self._data
            if not changes:
                return [data]
            if data[-1] == _CLOSING_BRACE and self._fields and self._are_all_new(changes):
                return [memoryview(data)[:-1], b"," + _encode_json(changes)[1:]]
        fields = self._fields | {name: _encode_json(v) for name, v in changes.items()}
        parts: BodyParts = []
        for name, field in fields.items():
            if name not in omitted_fields:
                parts += (b",%b:" if parts else b"{%b:") % orjson.dumps(name), memoryview(field)
        return [*parts, b"}"] if parts else [b"{}"]

    @override
    def remove_field(self, name: str) -> None:
        del self._fields[name]
        self._is_edited = True

    def _are_all_new(self, changes: Mapping[str, object]) -> bool:
        return not any(name in self._fields for name in changes)


def decode_json(raw: bytes | memoryview) -> object:
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError:
        try:
            return json.loads(str(raw, "utf-8"))  # It accepts lone surrogates.
        except (ValueError, RecursionError) as error:
            raise _build_invalid_json_error(error) from None


def get_small_field(body: RequestBody, name: str) -> object:
    """Return the value of a field that should be small, or None.

    Raise `RouterError` for an oversized one, since decoding it would block the event loop.
    """
    if name not in body.field_names:
        return None
    if (raw := body.get_raw_field(name)) is None:
        return body.get_field(name)
    if len(raw) > (_MAX_SMALL_OBJECT_SIZE if raw[0] == _OPENING_BRACE else MAX_SMALL_FIELD_SIZE):
        raise build_field_too_large_error(name)
    return decode_json(raw)


def is_batch(body: RequestBody, name: str) -> bool:
    """Return whether the field `name` is a list of prompts, not one prompt or its token ids."""
    raw = body.get_raw_field(name)
    if raw is None or not _LIST_OF_PROMPTS.match(raw):
        return False
    try:
        msgspec.json.decode(raw, type=tuple[msgspec.Raw])
    except msgspec.MsgspecError, RecursionError:
        return True
    return False


def ends_with_assistant(body: RequestBody, name: str) -> bool:
    """Return whether the last message in the list `name` may be the assistant's."""
    items = bytes(body.get_raw_field(name) or b"")
    if not items.startswith(b"["):
        return False
    try:
        last = msgspec.json.decode(mask_surrogates(items), type=list[msgspec.Raw])[-1]
        return (
            decode_json(memoryview(_FIELD_DECODER.decode(last).get("role", b"null"))) == "assistant"
        )
    except msgspec.MsgspecError, RecursionError, IndexError:
        return True


def build_field_too_large_error(name: str) -> RouterError:
    return build_bad_request_error("invalid_value", f"{name!r} is too large", param=name)


def _encode_json(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return _encode_with_stdlib(value)


def _decode_top_level(data: bytes) -> tuple[bytes | memoryview, dict[str, msgspec.Raw]]:
    """Return the buffer that backs the fields, and the fields."""
    buffer: bytes | memoryview = data
    decode = _FIELD_DECODER.decode if len(data) <= _SMALL_BODY_SIZE else _decode_with_limits
    try:
        fields = decode(data)
    except msgspec.DecodeError:
        # JavaScript clients send a lone surrogate when they truncate text inside an emoji. Engines
        # accept it and msgspec does not, so decode a copy with private-use characters instead. The
        # fields are views of that copy, in which the original bytes are then restored.
        buffer = mask_surrogates(data)
        fields = decode(buffer)
        buffer[:] = data
    if len(fields) > _MAX_FIELD_COUNT:
        raise _build_field_count_error()
    return buffer, fields


def mask_surrogates(data: bytes) -> memoryview:
    """Return a copy in which surrogate escapes are private-use characters, for msgspec to decode.

    Only windows that contain a backslash are searched, which skips base64 images.
    """
    copy, start = memoryview(bytearray(data)), 0
    while (start := data.find(b"\\", start)) >= 0:
        window = data[start : start + _SMALL_BODY_SIZE + 2]
        if _SURROGATE.search(window):
            masked = window.replace(b"\\ud", b"\\ue").replace(b"\\uD", b"\\uE")
            copy[start : start + len(masked)] = masked
        start += _SMALL_BODY_SIZE
    return copy


@mypyc_attr(native_class=False)
class _FieldName(str):
    """A type that msgspec does not know, so that it calls a hook for each name."""


def _decode_with_limits(data: bytes | memoryview) -> dict[str, msgspec.Raw]:
    """Decode the top level, and stop at the first exceeded limit. Slower than a plain decoder."""
    count = size = 0

    def count_field(_: type, name: str) -> _FieldName:
        nonlocal count, size
        count, size = count + 1, size + len(name)
        if count > _MAX_FIELD_COUNT:
            raise _build_field_count_error()
        if size > _SMALL_BODY_SIZE:
            raise build_bad_request_error("invalid_json", "the body's field names are too long")
        return _FieldName(name)

    fields = msgspec.json.decode(data, type=dict[_FieldName, msgspec.Raw], dec_hook=count_field)
    return {str(name): field for name, field in fields.items()}


def _build_field_count_error() -> RouterError:
    return build_bad_request_error(
        "invalid_json", f"the request body has over {_MAX_FIELD_COUNT} fields"
    )


def _encode_with_stdlib(value: object) -> bytes:
    try:
        return json.dumps(value).encode()
    except RecursionError as error:
        raise _build_invalid_json_error(error) from None


def _build_invalid_json_error(error: Exception) -> RouterError:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    cause = cause.removeprefix("JSON is malformed: ")
    return build_bad_request_error("invalid_json", f"the request body is not valid JSON: {cause}")
