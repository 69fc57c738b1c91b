"""A `multipart/form-data` body, as in audio requests. Fields are located by offset, not copied.

It is parsed with python-multipart, which the engines use through Starlette. Other parsers differ on
escapes, repeated parameters and encodings, so a part whose name has any of them is rejected.
"""

import re
from collections.abc import Collection, Mapping
from typing import override

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from router.protocol.body import (
    MAX_SMALL_FIELD_SIZE,
    BodyParts,
    RequestBody,
    build_field_too_large_error,
)
from router.protocol.errors import RouterError, build_bad_request_error, quote_truncated

_MAX_PARTS = 1000
_MAX_HEADER_BYTES = 64 << 10
"""The total for all parts. The library parses headers one byte at a time."""
# Older versions of python-multipart treat these as the plain parameter.
_EXTENDED_PARAMETER = re.compile(rb";\s*(?:name|boundary)\*[0-9*]*\s*=", re.IGNORECASE)
_NAME_PARAMETER = re.compile(rb";\s*name\s*=", re.IGNORECASE)
_PLAIN_NAME = re.compile(
    rb'\s*form-data\s*(?:;\s*filename\s*=\s*"[^"\\]*"\s*)?;\s*name\s*=\s*'
    rb'(?:"(?![ /])[^"\\%;=\x00-\x1f]*(?<! )"|[-\w.\[\]]+)\s*(?:;|\Z)',
    re.IGNORECASE,
)
_IDENTITY_ENCODINGS = (b"binary", b"8bit", b"7bit")


class MultipartBody(RequestBody):
    def __init__(self, data: bytes, content_type: bytes) -> None:
        boundary = _get_parameter(content_type, b"boundary")
        if not boundary:
            raise _build_multipart_error("the Content-Type names no multipart boundary")
        self._data = data
        self._spans = _FieldFinder(data).find_spans(boundary)
        self.field_names: Collection[str] = self._spans

    @override
    def get_field(self, name: str) -> object:
        if name not in self._spans:
            return None
        start, end = self._spans[name]
        if end - start > MAX_SMALL_FIELD_SIZE:
            raise build_field_too_large_error(name)
        return _decode_text(self._data[start:end])

    def get_file(self, name: str) -> memoryview:
        """Return the content of a part, which is empty if the form has no such part."""
        start, end = self._spans.get(name, (0, 0))
        return memoryview(self._data)[start:end]

    @override
    def get_raw_field(self, name: str) -> None:
        return None

    @override
    def encode(
        self, changes: Mapping[str, object], omitted_fields: Collection[str] = ()
    ) -> BodyParts:
        """Apply `changes` to existing fields only. `omitted_fields` is ignored."""
        view, position = memoryview(self._data), 0
        parts: BodyParts = []
        for name in sorted(changes.keys() & self._spans.keys(), key=self._spans.__getitem__):
            start, end = self._spans[name]
            parts += view[position:start], str(changes[name]).encode()
            position = end
        return [*parts, view[position:]]

    @override
    def remove_field(self, name: str) -> None:
        raise _build_multipart_error(f"a form cannot have the field {name!r}", name)


class _FieldFinder:
    """Computes the start and end offsets of each field's value from the parser's callbacks."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._spans: dict[str, tuple[int, int]] = {}
        self._part_count = self._content_size = self._part_size = self._header_offset = 0
        self._header = self._disposition = b""
        self._is_ended = False

    def find_spans(self, boundary: bytes) -> dict[str, tuple[int, int]]:
        try:
            MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_part_data": self._on_part_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            ).write(self._data)
        except FormParserError as error:
            raise _build_multipart_error(f"the multipart body is malformed: {error}") from None
        if not self._is_ended:
            raise _build_multipart_error("the multipart body is truncated, or has no boundary")
        return self._spans

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        if end - self._content_size > _MAX_HEADER_BYTES:
            raise _build_multipart_error(
                f"the multipart body has over {_MAX_HEADER_BYTES} bytes of headers"
            )
        self._header, self._header_offset = data[start:end].lower(), start
        if self._header == b"content-disposition" and self._disposition:
            raise _build_multipart_error("a part of the form has two Content-Disposition headers")

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header == b"content-disposition":
            self._disposition = data[start:end]
        elif (
            self._header == b"content-transfer-encoding"
            and data[start:end].strip().lower() not in _IDENTITY_ENCODINGS
        ):
            raise _build_multipart_error("a part of the form has a Content-Transfer-Encoding")

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._part_size += end - start  # `data` is not always the body, so these are not offsets.

    def _on_part_end(self) -> None:
        self._part_count += 1
        if self._part_count > _MAX_PARTS:
            raise _build_multipart_error(f"the multipart body has over {_MAX_PARTS} parts")
        if name := _parse_part_name(self._disposition):
            if name == "model" and name in self._spans:
                raise _build_multipart_error("'model' is given twice", name)
            start = self._data.index(b"\r\n\r\n", self._header_offset) + 4
            self._spans[name] = start, start + self._part_size
        self._content_size += self._part_size
        self._part_size, self._disposition = 0, b""

    def _on_end(self) -> None:
        self._is_ended = True


def _parse_part_name(disposition: bytes) -> str:
    name = _decode_text(_get_parameter(disposition, b"name"))
    is_plain = _PLAIN_NAME.match(disposition) and len(_NAME_PARAMETER.findall(disposition)) == 1
    if not is_plain or name == "_charset_":
        raise _build_multipart_error(
            f"parsers differ on the name of the form part"
            f" {quote_truncated(_decode_text(disposition))}"
        )
    return name


def _get_parameter(header: bytes, name: bytes) -> bytes:
    if _EXTENDED_PARAMETER.search(header):
        raise _build_multipart_error("a form cannot use 'name*' or 'boundary*'; omit the asterisk")
    return parse_options_header(header)[1].get(name, b"")


def _decode_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _build_multipart_error(message: str, param: str | None = None) -> RouterError:
    return build_bad_request_error("invalid_multipart", message, param=param)
