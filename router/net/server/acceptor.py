"""Accepts all pending connections at once, and backs off if file descriptors are exhausted.

uvloop's server accepts one per loop iteration, so under load a burst of clients has high latency.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_RETRY_DELAY = 0.1
_WARNING_INTERVAL = 10.0


class Acceptor:
    def __init__(
        self,
        protocol_factory: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        handshake_timeout: float,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._protocol_factory = protocol_factory
        self.tls = tls
        """Applies to connections that are accepted after it is set."""
        self._handshake_timeout = handshake_timeout
        self._sockets: list[socket.socket] = []
        self._setup_tasks: set[asyncio.Task[None]] = set()
        self._next_warning_at = 0.0

    async def listen(self, host: str | None, port: int) -> int:
        """Listen on `host`, or on every interface, and return the port."""
        server = await self._loop.create_server(
            self._protocol_factory, host, port, start_serving=False
        )
        self._sockets = [listen_socket.dup() for listen_socket in server.sockets]
        server.close()
        self._start_accepting()
        return int(self._sockets[0].getsockname()[1])

    def listen_on_same_addresses(self, other: Acceptor, port: int) -> None:
        """Listen on `port` at the addresses of `other`, which need no DNS resolution."""
        try:
            for sock in other._sockets:
                host, _, *scope = sock.getsockname()
                self._sockets.append(socket.create_server((host, port, *scope), family=sock.family))
        except OSError:
            while self._sockets:
                self._sockets.pop().close()
            raise
        self._start_accepting()

    def _start_accepting(self) -> None:
        for listen_socket in self._sockets:
            listen_socket.setblocking(False)
            listen_socket.listen(_BACKLOG)
            self._add_reader(listen_socket)

    def close(self) -> None:
        while self._sockets:
            with self._sockets.pop() as listen_socket:
                self._accept_pending(listen_socket)  # Closing would reset the backlog.
                self._loop.remove_reader(listen_socket.fileno())

    def _add_reader(self, listen_socket: socket.socket) -> None:
        if listen_socket in self._sockets:
            self._loop.add_reader(listen_socket.fileno(), self._accept_pending, listen_socket)

    def _accept_pending(self, listen_socket: socket.socket) -> None:
        for _ in range(_BACKLOG):
            try:
                client_socket, _ = listen_socket.accept()
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            except OSError as error:
                self._back_off(listen_socket, error)
                return
            task = self._loop.create_task(self._set_up_connection(client_socket))
            self._setup_tasks.add(task)
            task.add_done_callback(self._setup_tasks.remove)

    def _back_off(self, listen_socket: socket.socket, error: OSError) -> None:
        self._loop.remove_reader(listen_socket.fileno())
        self._loop.call_later(_RETRY_DELAY, self._add_reader, listen_socket)
        if monotonic() > self._next_warning_at:
            self._next_warning_at = monotonic() + _WARNING_INTERVAL
            logger.warning("cannot accept connections, backing off: %s", error.strerror)

    async def _set_up_connection(self, client_socket: socket.socket) -> None:
        with suppress(OSError):  # The client disconnected, or its TLS handshake failed.
            client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                self._protocol_factory,
                client_socket,
                ssl=self.tls,
                ssl_handshake_timeout=self._handshake_timeout if self.tls else None,
            )
