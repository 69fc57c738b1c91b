"""Parses an HTTP/1.1 response into a head and a body. No I/O."""

from collections.abc import Callable
from functools import partial
from typing import Final

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from router.protocol.causes import Cause, Reason

MAX_HEAD_SIZE: Final = 64 * 1024
CHUNK_SIZE_LINES: Final = {
    len(line) + size + 2: line for size in range(1, 2048) for line in [b"%x\r\n" % size]
}
"""Maps the length of a read to the size line it starts with if it is exactly one small chunk."""
_CLOSED_PARSER: Final = HttpResponseParser(None)


class ResponseHead:
    def __init__(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.status = status
        self.headers = headers
        """Names are lowercase. The parser rejects line breaks in names and values."""

    def get_header(self, name: bytes) -> bytes:
        for header_name, value in self.headers:
            if header_name == name:
                return value
        return b""


class _TrailingDataError(Exception):
    """The peer sent data after the end of its response."""


class ResponseParser:
    """Parses the consecutive responses of one connection. Call `reset` between them."""

    def __init__(self) -> None:
        self._body_parts: list[bytes] = []
        # These are C functions, so a chunk costs no Python call.
        self.on_body = self._body_parts.append
        self.on_chunk_header: Callable[[], object] = partial(
            setattr, self, "_is_after_chunk", False
        )
        self.on_chunk_complete: Callable[[], object] = partial(
            setattr, self, "_is_after_chunk", True
        )
        self._parser = HttpResponseParser(self)
        self.reset()

    def reset(self) -> None:
        self.head: ResponseHead | None = None
        self.is_ended = False
        """The response is complete, or has failed with `error`."""
        self.error: Cause | None = None
        self.is_reusable = False
        self.head_size = 0
        self.is_at_chunk_boundary = self._is_after_chunk = False
        """If true, a complete chunk would not change the parser's state, and may bypass it."""
        self._headers: list[tuple[bytes, bytes]] = []

    def feed(self, data: bytes) -> bytes:
        """Parse `data`, and return the body bytes that it contains."""
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self.is_reusable = False
            self._set_error(Cause(Reason.MALFORMED_RESPONSE, str(error)))
        if self.head is None:
            self.head_size += len(data)
            if self.head_size > MAX_HEAD_SIZE:
                self._set_error(Cause(Reason.HEADERS_TOO_LARGE))
        self.is_at_chunk_boundary = self._is_after_chunk and data.endswith(b"\n")
        body = b"".join(self._body_parts)
        self._body_parts.clear()
        return body

    def close(self) -> None:
        """Break the parser's reference cycles, which only a rare full collection would free."""
        self._parser = _CLOSED_PARSER
        self.on_chunk_header = self.on_chunk_complete = int

    def feed_eof(self) -> None:
        if self.head is None:
            self._set_error(Cause(Reason.CLOSED_BEFORE_RESPONSE))
        elif not self.ends_at_close:
            self._set_error(Cause(Reason.CLOSED_MID_RESPONSE))
        self.is_ended = True

    @property
    def ends_at_close(self) -> bool:
        """Whether only EOF delimits the body, so that truncation cannot be detected."""
        return self.head is not None and not (
            self.head.get_header(b"content-length")
            or self.head.get_header(b"transfer-encoding").lower().endswith(b"chunked")
        )

    def _set_error(self, cause: Cause) -> None:
        if not self.is_ended:
            self.is_ended, self.error = True, cause

    # httptools callbacks.

    def on_message_begin(self) -> None:
        if self.is_ended:
            raise _TrailingDataError
        self._headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.head is None:  # Trailers are dropped.
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status > 599:
            self._set_error(Cause(Reason.INVALID_STATUS, status))
        elif status >= 200:
            self.head = ResponseHead(status, self._headers)

    def on_message_complete(self) -> None:
        if self.head is not None:
            self.is_ended = True
            self.is_reusable = self._parser.should_keep_alive()
