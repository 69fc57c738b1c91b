"""A subclass of aiohttp's per-connection request handler.

Only this module and `HttpRequest` depend on aiohttp's internals. aiohttp parses and validates
requests. Responses bypass it and are written directly to the transport, which requires the
transport's back-pressure signals and a response object that writes nothing.
"""

import asyncio
import socket
from contextlib import suppress
from typing import Any, Protocol, override

from aiohttp import StreamReader, web
from aiohttp.web_protocol import RequestHandler

from router.protocol.apis import ApiDialect
from router.protocol.errors import RouterError, build_bad_request_error

_WRITE_STALL_TIMEOUT = 300.0
"""A client that reads nothing for this many seconds is disconnected, which frees its engine."""


class PausableSource(Protocol):
    def pause(self) -> None: ...
    def resume(self) -> None: ...


class AlreadySentResponse(web.StreamResponse):
    """Tells aiohttp that the response was sent, and whether to keep the connection alive.

    Before closing a connection, aiohttp discards an unread body for a limited time, so that a
    client that is still sending receives the response instead of a reset.
    """

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    @override
    async def prepare(self, request: web.BaseRequest) -> None:
        return None

    @override
    async def write_eof(self, data: bytes = b"") -> None:
        return None


class ClientConnection(RequestHandler):
    __slots__ = ("_header_timeout", "_header_timer", "_stall_timer", "port", "source")

    def __init__(self, server: web.Server, header_timeout: float, port: int = 0) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_field_size=32 * 1024,  # Fits a JWT with many claims.
        )
        self.port = port
        """0 for `--port`, the only port that serves health checks."""
        self._header_timeout = header_timeout
        self._header_timer: asyncio.TimerHandle | None = None
        self._stall_timer: asyncio.TimerHandle | None = None
        self.source: PausableSource | None = None
        """The upstream response being relayed. It is paused while the client is not reading."""

    @property
    def is_idle(self) -> bool:
        return self._waiter is not None and not self._messages

    async def wait_until_drained(self) -> None:
        await self._drain_helper()

    def close_if_idle(self) -> None:
        if self.transport is None or not self.is_idle:
            return
        # TLS would wait for the client's close_notify, which a pooled idle client never sends.
        sock = self.ssl_context and self.transport.get_extra_info("socket")
        if sock and not self.transport.get_write_buffer_size():
            with suppress(OSError), sock.dup() as duplicate:
                duplicate.shutdown(socket.SHUT_RD)
        self.force_close()

    def close_after_response(self) -> None:
        self.close_if_idle()
        self.close()

    def cancel_request(self) -> None:
        if self._task_handler is not None:
            self._task_handler.cancel()

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._start_header_timer()

    @override
    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_timer is None:
            if data and self.is_idle:
                self._start_header_timer()
            elif self._messages and self._current_request is not None:
                self._fail_incomplete_body(self._current_request.content)
        elif self._messages:
            self._header_timer.cancel()
            self._header_timer = None

    @override
    def eof_received(self) -> None:
        # `close` would keep the engine busy until the client had read the write buffer.
        if self.source is not None and self.transport is not None:
            self.transport.abort()

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        if self.transport is not None:
            self._stall_timer = self._loop.call_later(_WRITE_STALL_TIMEOUT, self.transport.abort)
        if self.source is not None:
            self.source.pause()

    @override
    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer is not None:
            self._stall_timer.cancel()
        if self.source is not None:
            self.source.resume()

    @override
    def connection_lost(self, exc: BaseException | None) -> None:
        for timer in (self._header_timer, self._stall_timer):
            if timer is not None:
                timer.cancel()
        if self.source is not None:  # Writes would raise until the request is cancelled.
            self.source.pause()
        super().connection_lost(exc)

    @override
    async def finish_response(
        self, request: Any, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        if type(resp) is AlreadySentResponse and not self._upgraded:
            return resp, False
        return await super().finish_response(request.to_aiohttp_request(), resp, start_time)

    @override
    def handle_error(
        self,
        request: Any,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status >= 500:
            return super().handle_error(request.to_aiohttp_request(), status, exc, message)
        # aiohttp would log the offending line, which may contain a credential.
        cause = (message or "").partition("\n")[0].partition(":")[0]
        self._send_error_and_close(
            build_bad_request_error("invalid_http", f"the request is not valid HTTP: {cause}")
        )
        return AlreadySentResponse(keep_alive=False)

    def _fail_incomplete_body(self, body: StreamReader) -> None:
        """Fail the reader of `body` if it is incomplete: the next message is a parse error."""
        if not body.is_eof():
            body.set_exception(web.RequestPayloadError())
            body.feed_eof()
            self.close()

    def _start_header_timer(self) -> None:
        self._header_timer = self._loop.call_later(self._header_timeout, self._on_header_timeout)

    def _on_header_timeout(self) -> None:
        message = f"the request's headers did not arrive within {self._header_timeout:g}s"
        self._send_error_and_close(build_bad_request_error("request_timeout", message, status=408))

    def _send_error_and_close(self, error: RouterError) -> None:
        if self.transport is not None:
            body = error.encode_body(ApiDialect.OPENAI)
            reason = b"Request Timeout" if error.status == 408 else b"Bad Request"
            self.transport.write(
                b"HTTP/1.1 %d %b\r\n%bContent-Length: %d\r\nConnection: close\r\n\r\n%b"
                % (error.status, reason, error.headers, len(body), body)
            )
        self.force_close()
