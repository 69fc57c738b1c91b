"""An upstream connection, which carries one request at a time."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Final, cast, override

from router.net.client.parser import CHUNK_SIZE_LINES, ResponseParser
from router.net.client.response import UpstreamError, UpstreamResponse
from router.protocol.body import BodyParts
from router.protocol.causes import Cause, Reason

_MAX_JOINED_SIZE: Final = 16 * 1024
"""Up to this size, joining the parts costs less than a vectored write."""
_WRITE_SLICE_SIZE: Final = 256 * 1024


class UpstreamConnection(asyncio.Protocol):
    transport: asyncio.Transport
    _parser: ResponseParser

    def __init__(self, release: Callable[[UpstreamConnection], None]) -> None:
        self._release = release
        self._response: UpstreamResponse | None = None
        self._has_head = False
        self._unsent_slices: Iterator[memoryview] | None = None
        self._is_writable = True
        self.idle_since = 0.0

    @property
    def has_no_response_bytes(self) -> bool:
        return self._parser.head is None and not self._parser.head_size

    def send(self, message: BodyParts, size: int) -> UpstreamResponse:
        self._parser.reset()
        self._has_head = False
        self._response = response = UpstreamResponse(self.transport)
        if size <= _MAX_JOINED_SIZE:
            self.transport.write(b"".join(message))
        elif size <= _WRITE_SLICE_SIZE:
            self.transport.writelines(message)
        else:  # Follow back-pressure, so that the transport never buffers a copy of the body.
            views = [memoryview(part) for part in message]
            self._unsent_slices = (
                v[i : i + _WRITE_SLICE_SIZE]
                for v in views
                for i in range(0, len(v), _WRITE_SLICE_SIZE)
            )
            self._send_next_slice()
        return response

    def _send_next_slice(self) -> None:
        if self._unsent_slices is None or not self._is_writable or self.transport.is_closing():
            return
        if (body_slice := next(self._unsent_slices, None)) is None:
            self._unsent_slices = None
        else:
            self.transport.write(body_slice)
            asyncio.get_running_loop().call_soon(self._send_next_slice)

    @override
    def pause_writing(self) -> None:
        self._is_writable = False

    @override
    def resume_writing(self) -> None:
        self._is_writable = True
        self._send_next_slice()

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._parser = ResponseParser()  # Created here, since only `connection_lost` frees it.

    @override
    def data_received(self, data: bytes) -> None:
        response, parser = self._response, self._parser
        if response is None:  # Unsolicited data.
            self.transport.abort()
            return
        if (
            parser.is_at_chunk_boundary
            and (on_chunk := response.on_chunk)
            and (size_line := CHUNK_SIZE_LINES.get(len(data)))
            and data[: len(size_line)] == size_line
            and on_chunk(data)
        ):
            return
        body = parser.feed(data)
        if not self._has_head and parser.head is not None:
            self._has_head = True
            response.head = parser.head
            response.wake_waiter()
        if body:
            (response.on_data or response.buffer_data)(body)
        if parser.is_ended:
            self._finish_response(response)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._unsent_slices = None
        self._parser.close()
        response, self._response = self._response, None
        if response is not None:
            self._parser.feed_eof()
            cause = self._parser.error or (Cause(Reason.CONNECTION_RESET) if exc else None)
            response.ends_at_close = True
            response.mark_ended(UpstreamError(cause) if cause else None)

    def _finish_response(self, response: UpstreamResponse) -> None:
        self._response = None
        error = self._parser.error
        response.mark_ended(UpstreamError(error) if error else None)
        # An engine may respond before it has read the whole request.
        if self._parser.is_reusable and self._unsent_slices is None and self._is_writable:
            self._release(self)
        else:
            self.transport.abort()
