"""The HTTP server for clients: its ports, health checks, TLS and graceful shutdown."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

import orjson
from aiohttp import web

from router.net.server.acceptor import Acceptor
from router.net.server.connection import AlreadySentResponse, ClientConnection
from router.net.server.http_request import HttpRequest
from router.net.server.response_writer import ResponseWriter
from router.protocol.errors import JSON_CONTENT_TYPE_HEADER

HttpHandler = Callable[[HttpRequest, ResponseWriter], Awaitable[None]]
PROBE_PATHS: Final = ("/healthz", "/readyz", "/health")
_FLUSH_TIMEOUT: Final = 1.0


class HttpServer:
    def __init__(self, handler: HttpHandler, header_timeout: float) -> None:
        self._handler = handler
        self._header_timeout = header_timeout
        self._keep_alive_response, self._close_response = (
            AlreadySentResponse(True),
            AlreadySentResponse(False),
        )
        self._server: web.Server | None = None
        self._acceptor: Acceptor | None = None
        self._extra_acceptors: dict[int, Acceptor] = {}
        self.is_ready = False
        """Whether the routes are loaded."""
        self.get_readiness_errors: Callable[[], list[str]] = list
        """Returns the reasons why the routes are not loaded."""
        self.is_draining = False
        self.metrics_handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]] | None = (
            None
        )
        """If set, it also serves /metrics on the main port."""

    async def start(self, host: str | None, port: int, tls: ssl.SSLContext | None = None) -> int:
        """Listen on `host`, or on every interface, and return the port."""
        handle: Any = self._handle_request
        factory: Any = HttpRequest
        self._server = web.Server(handle, request_factory=factory, handler_cancellation=True)
        connection = partial(ClientConnection, self._server, self._header_timeout)
        self._acceptor = Acceptor(connection, tls, self._header_timeout)
        return await self._acceptor.listen(host, port)

    def open_port(self, port: int) -> Acceptor:
        """Listen on an additional `port`, at the same addresses. Raise `OSError` on failure."""
        assert self._server is not None
        assert self._acceptor is not None
        connection = partial(ClientConnection, self._server, self._header_timeout, port)
        acceptor = Acceptor(connection, None, self._header_timeout)
        acceptor.listen_on_same_addresses(self._acceptor, port)
        self._extra_acceptors[port] = acceptor
        return acceptor

    def close_port(self, port: int) -> None:
        """Stop listening on `port`. In-flight requests finish without a deadline."""
        self._extra_acceptors.pop(port).close()
        for connection in self._list_connections():
            if connection.port == port:
                connection.close_after_response()

    async def drain(self, delay: float, timeout: float) -> None:
        """Fail readiness, accept for `delay` more seconds, then wait `timeout` for requests."""
        self.is_draining = True
        await asyncio.sleep(delay)
        self.close()
        await self._wait_for_connections_to_close(timeout)

    async def cancel_requests(self) -> None:
        """Cancel the remaining requests. Each client receives an error."""
        self.close()
        for connection in self._list_connections():
            connection.cancel_request()
        await self._wait_for_connections_to_close(_FLUSH_TIMEOUT)

    def close(self) -> None:
        """Stop accepting connections."""
        if self._acceptor is not None:
            self._acceptor.close()
        for acceptor in self._extra_acceptors.values():
            acceptor.close()

    def _list_connections(self) -> list[ClientConnection]:
        return [
            c
            for c in (self._server.connections if self._server else ())
            if isinstance(c, ClientConnection)
        ]

    async def _wait_for_connections_to_close(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while True:
                    # Sleep first: a newly accepted connection looks idle until it is read.
                    await asyncio.sleep(0.05)
                    for connection in self._list_connections():
                        connection.close_if_idle()
                    if not self._list_connections():
                        return

    async def _handle_request(self, request: HttpRequest) -> web.StreamResponse:
        if request.connection.transport is None:
            return self._close_response
        if (
            self.metrics_handler is not None
            and request.path == "/metrics"
            and not request.connection.port
        ):
            return await self.metrics_handler(request.to_aiohttp_request())
        writer = ResponseWriter(request)
        if self.is_draining:  # Moves clients that pool connections to another replica.
            writer.keep_alive = False
        path = request.path
        if path not in PROBE_PATHS or writer.connection.port:
            await self._handler(request, writer)
        elif path == "/healthz":
            writer.send_response(200, JSON_CONTENT_TYPE_HEADER, b'{"message":"ok"}')
        elif self.is_draining:
            writer.send_response(
                503, JSON_CONTENT_TYPE_HEADER, b'{"message":"router is shutting down"}'
            )
        elif self.is_ready:
            writer.send_response(200, JSON_CONTENT_TYPE_HEADER, b'{"message":"router is ready"}')
        else:
            causes = "; ".join(["routes are still loading", *self.get_readiness_errors()])
            writer.send_response(
                503,
                JSON_CONTENT_TYPE_HEADER,
                orjson.dumps({"message": f"router is not ready: {causes}"}),
            )
        if writer.connection.writing_paused:
            await writer.connection.wait_until_drained()
        return self._keep_alive_response if writer.keep_alive else self._close_response
