"""Writes one response to a client's transport, with a Content-Length or chunked."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from types import MappingProxyType
from typing import Final, cast

from router.net.client.response import UpstreamResponse
from router.net.server.connection import ClientConnection
from router.net.server.http_request import HttpRequest
from router.protocol.sse import EventScanner

_STATUS_LINES: Final = MappingProxyType(
    {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
)
_NO_BODY_STATUSES: Final = (204, 304)


class ResponseWriter:
    """Each `headers` is complete lines. Callers ensure that values contain no line breaks."""

    def __init__(self, request: HttpRequest) -> None:
        self._request = request
        connection: ClientConnection = request.connection
        self.connection = connection
        self._transport = cast(asyncio.Transport, connection.transport)
        self._is_chunked = request.version[0] > 1 or request.version == (1, 1)
        self.keep_alive = self._is_chunked and request.keep_alive
        self.status = 0
        """0 until the head is written."""
        self.is_finished = False
        self.is_event_stream_open = False
        self.scanner: EventScanner | None = None
        """Counts the events, most of which bypass this object."""

    @property
    def is_client_disconnected(self) -> bool:
        return self._transport.is_closing()

    def send_100_continue(self) -> None:
        if self._is_chunked:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def send_response(self, status: int, headers: bytes, body: bytes) -> None:
        if status not in _NO_BODY_STATUSES:
            headers += b"Content-Length: %d\r\n" % len(body)
        head = self._build_head(status, headers)
        self._write_final(head if self._request.method == "HEAD" else head + body)

    def start_response(self, status: int, headers: bytes, first_data: bytes) -> None:
        if self._is_chunked:
            headers += b"Transfer-Encoding: chunked\r\n"
        self._write(self._build_head(status, headers) + self._frame_chunk(first_data))

    def send_events(self, headers: bytes, events: bytes, status: int = 200) -> None:
        """Write `events`, after the head if the event stream is not open yet."""
        if self.is_event_stream_open:
            self.write_body(events)
        else:
            self.is_event_stream_open = True
            self.start_response(status, headers, events)

    def write_body(self, data: bytes) -> None:
        self._write(self._frame_chunk(data))

    @property
    def chunk_writer(self) -> Callable[[bytes], None] | None:
        """A function that writes an already framed chunk. None if the response is not chunked."""
        return self._transport.write if self._is_chunked else None

    async def pipe_response(
        self,
        response: UpstreamResponse,
        on_data: Callable[[bytes], None],
        on_chunk: Callable[[bytes], bool] | None = None,
    ) -> None:
        """Call `response.pipe_body`, and pause it while the client is not reading."""
        client = self.connection
        if client.writing_paused:
            await client.wait_until_drained()
        client.source = response
        try:
            await response.pipe_body(on_data, on_chunk)
        finally:
            client.source = None

    def end_response(self, last_data: bytes = b"") -> None:
        self._write_final(
            self._frame_chunk(last_data) + b"0\r\n\r\n" if self._is_chunked else last_data
        )

    def abort_response(self) -> None:
        """Close without the final chunk, so that the client detects the truncation."""
        self.is_finished, self.is_event_stream_open = True, False
        self.keep_alive = False

    def _frame_chunk(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if data and self._is_chunked else data

    def _build_head(self, status: int, headers: bytes) -> bytes:
        self.status = status
        # The rest of an unread body must not be parsed as the next request.
        self.keep_alive = self.keep_alive and self._request.content.is_eof()
        return b"%b%b%b\r\n" % (
            _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status,
            headers,
            b"" if self.keep_alive else b"Connection: close\r\n",
        )

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _write_final(self, data: bytes) -> None:
        self.is_finished, self.is_event_stream_open = True, False
        self._write(data)
