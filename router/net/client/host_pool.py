"""The connection pool for one host and port."""

import asyncio
import errno
import math
import os
import socket
import ssl
from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Final

from datastore.endpoints import EngineAddress
from router.net.client.addresses import resolve_remote_addresses
from router.net.client.connection import UpstreamConnection
from router.net.client.response import (
    CertificateError,
    ConnectError,
    PortClosedError,
    ResourceExhaustedError,
    TlsError,
    UnreachableError,
    UpstreamError,
    UpstreamResponse,
    UpstreamTimeoutError,
)
from router.protocol.body import BodyParts
from router.protocol.causes import Cause, Reason
from router.protocol.errors import clear_traceback

IDLE_TIMEOUT: Final = 4.0
"""vLLM and SGLang close a connection after 5 idle seconds."""
_STALE_CONNECTION_WINDOW: Final = 0.1
"""Seconds. A connection that the engine closed as idle fails within a round trip of the request."""
_RESOURCE_ERRNOS: Final = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_KEEPALIVE_OPTIONS: Final = (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3))


class IdleLimits:
    """Idle connection limits that several pools share. Above a limit, the oldest is closed."""

    def __init__(self, timeout: float, max_per_host: int, max_total: int) -> None:
        self.timeout = timeout
        self.max_per_host = max_per_host
        self.max_total = max_total
        self.idle_connections: dict[UpstreamConnection, HostConnectionPool] = {}
        """Ordered by idle time, longest first."""


class HostConnectionPool:
    def __init__(
        self,
        host: str,
        port: int,
        tls: ssl.SSLContext | None = None,
        connect_timeout: float = 3.0,
        limits: IdleLimits | None = None,
        remote_only: bool = False,
    ) -> None:
        self._host, self._port, self._tls = host, port, tls
        self._connect_timeout = connect_timeout
        self.authority = str(
            EngineAddress(host, None if port == (443 if tls else 80) else port, None)
        )
        self._host_header = b"Host: %b\r\n" % self.authority.encode()
        self._idle: deque[UpstreamConnection] = deque()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_closed = False
        self._limits = limits
        self._remote_only = remote_only

    def copy_with_limits(self, limits: IdleLimits) -> HostConnectionPool:
        """Return an empty pool for the same host and port, with `limits`."""
        return HostConnectionPool(
            self._host, self._port, self._tls, self._connect_timeout, limits, self._remote_only
        )

    async def send_request(
        self,
        method: str,
        target: str,
        headers: bytes = b"",
        body: BodyParts | None = None,
        host: bytes = b"",
    ) -> UpstreamResponse:
        """Send a request and return when the response head arrives. Raise `UpstreamError`.

        `headers` is complete header lines, without Host and Content-Length. `host`, if not empty,
        replaces the default Host line.
        """
        size = sum(map(len, body or ()))
        head = b"%b HTTP/1.1\r\n%b%b%b\r\n" % (
            f"{method} {target}".encode(errors="surrogateescape"),
            host or self._host_header,
            headers,
            b"Content-Length: %d\r\n" % size if body else b"",
        )
        connection = self._acquire_idle_connection()
        while True:
            resend_deadline = monotonic() + _STALE_CONNECTION_WINDOW if connection else 0.0
            connection = connection or await self._connect()
            response = connection.send([head, *(body or ())], size)
            try:
                await response.create_waiter()
                response.raise_if_no_head()
            except UpstreamError as error:
                # After the deadline the engine may have started the request, so the caller decides.
                if not (connection.has_no_response_bytes and monotonic() < resend_deadline):
                    raise
                clear_traceback(error)  # The response references it, in a cycle.
                connection = None
            except BaseException:
                response.abort()
                raise
            else:
                return response

    async def fetch(
        self, target: str, headers: bytes = b"", *, timeout: float, max_size: int
    ) -> tuple[int, bytes]:
        """Send a GET request, and return its status and body within `timeout` seconds."""
        try:
            async with asyncio.timeout(timeout):
                with await self.send_request("GET", target, headers) as response:
                    return response.head.status, await response.read_body(max_size)
        except TimeoutError:
            raise UpstreamTimeoutError(Cause(Reason.RESPONSE_TIMEOUT, timeout)) from None

    def close(self) -> None:
        """Close idle connections now, and active ones when their responses end."""
        self._is_closed = True
        while self._idle:
            self._untrack_idle(self._idle.pop()).transport.abort()

    async def _connect(self) -> UpstreamConnection:
        try:
            async with asyncio.timeout(self._connect_timeout):
                connection = await (
                    self._open_remote_connection()
                    if self._remote_only
                    else self._open_connection(self._host)
                )
        except TimeoutError:
            raise ConnectError(Cause(Reason.CONNECT_TIMEOUT, self._connect_timeout)) from None
        except (OSError, UnicodeError) as error:
            raise _classify_error(error)(
                Cause(Reason.CONNECT_FAILED, _describe_error(error))
            ) from None
        # If it closed before this task resumed, no callback would end the response.
        if connection.transport.is_closing():
            raise ConnectError(Cause(Reason.CLOSED_BEFORE_RESPONSE))
        _enable_tcp_keepalive(connection.transport.get_extra_info("socket"))
        return connection

    async def _open_remote_connection(self) -> UpstreamConnection:
        addresses = await resolve_remote_addresses(self._host, self._port)
        for address in addresses[:-1]:
            with suppress(OSError):
                return await self._open_connection(address)
        return await self._open_connection(addresses[-1])

    async def _open_connection(self, host: str) -> UpstreamConnection:
        _, connection = await asyncio.get_running_loop().create_connection(
            partial(UpstreamConnection, self._release_connection),
            host,
            self._port,
            ssl=self._tls,
            server_hostname=self._host if self._tls else None,
        )
        return connection

    def _acquire_idle_connection(self) -> UpstreamConnection | None:
        while self._idle:
            connection = self._untrack_idle(self._idle.pop())  # LIFO, so surplus ones expire.
            if not connection.transport.is_closing():
                return connection
        return None

    def _release_connection(self, connection: UpstreamConnection) -> None:
        if self._is_closed:
            connection.transport.abort()
            return
        connection.idle_since = monotonic()
        self._idle.append(connection)
        if (limits := self._limits) is not None:
            limits.idle_connections[connection] = self
            if len(self._idle) > limits.max_per_host:
                self._close_oldest_idle()
            elif len(limits.idle_connections) > limits.max_total:
                next(iter(limits.idle_connections.values()))._close_oldest_idle()
        if self._idle_timer is None:
            self._close_expired_connections()

    def _close_expired_connections(self) -> None:
        self._idle_timer = None
        timeout = IDLE_TIMEOUT if self._limits is None else self._limits.timeout
        while self._idle and timeout < math.inf:
            remaining = self._idle[0].idle_since + timeout - monotonic()
            if remaining > 0:
                self._idle_timer = asyncio.get_running_loop().call_later(
                    remaining + 0.1, self._close_expired_connections
                )
                return
            self._close_oldest_idle()

    def _close_oldest_idle(self) -> None:
        self._untrack_idle(self._idle.popleft()).transport.close()

    def _untrack_idle(self, connection: UpstreamConnection) -> UpstreamConnection:
        if self._limits is not None:
            del self._limits.idle_connections[connection]
        return connection


def _enable_tcp_keepalive(sock: socket.socket) -> None:
    """Distinguish a long prefill from a node that lost power, which sends no reset."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE_OPTIONS:
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _classify_error(error: Exception) -> type[UpstreamError]:
    if isinstance(error, ssl.SSLError):
        return CertificateError if isinstance(error, ssl.SSLCertVerificationError) else TlsError
    if isinstance(error, OSError) and error.errno in _RESOURCE_ERRNOS:
        return ResourceExhaustedError
    return PortClosedError if isinstance(error, ConnectionRefusedError) else UnreachableError


def _describe_error(error: Exception) -> str:
    """Describe `error` without the address, since clients receive the text."""
    if isinstance(error, ssl.SSLError):
        return f"TLS: {getattr(error, 'verify_message', None) or error}"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)
