"""The client of the Valkey or Redis server through which replicas share state.

A command fails fast and is never resent. The feature that sent it records the outage in its
`OutageTracker`, falls back to local state, and retries at an interval.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, override

from redis.asyncio import BlockingConnectionPool, Connection, Redis, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import (
    AuthenticationError,
    NoPermissionError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)

from datastore.endpoints import EngineAddress
from router.net.client.addresses import resolve_remote_addresses
from router.net.client.response import UnreachableError
from router.settings import Settings, parse_boolean

log = logging.getLogger(__name__)

DEFAULT_PORT = 6379

# What a command raises when the server is down, times out, or rejects it.
UNAVAILABLE = (RedisError, OSError)

_MAX_CONNECTIONS = 16
_POOL_TIMEOUT_FACTOR = 5
"""A command waits for a free connection for this many times the command timeout."""
_MAX_UNTRUSTED_REPLY_BYTES = 1 << 16


class _Connection(Connection):
    @override
    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        """Disconnect on READONLY: after a failover, only a new connection reaches the primary."""
        try:
            return await super().read_response(*arguments, **options)
        except ResponseError as error:
            if isinstance(error, ReadOnlyError) or "READONLY" in str(error):
                await self.disconnect(nowait=True)
                raise ConnectionError("the server is a read-only replica") from None
            raise


class _TlsConnection(_Connection, SSLConnection):
    pass


class _UntrustedConnection(_Connection):
    """Rejects loopback and link-local addresses, and bounds the size of a reply."""

    _resolved_address = ""
    _reply_bytes = 0

    @override
    async def _connect(self) -> None:
        *other_addresses, last_address = await resolve_remote_addresses(self.host, self.port)
        for address in other_addresses:
            with suppress(OSError):
                return await self._connect_to(address)
        return await self._connect_to(last_address)

    async def _connect_to(self, address: str) -> None:
        self._resolved_address, self._reply_bytes = address, 0
        await super()._connect()  # type: ignore[no-untyped-call]
        assert self._reader is not None
        assert self._writer is not None
        self._limit_reply_size(self._reader, self._writer.transport)

    @override
    def _connection_arguments(self) -> Mapping[str, Any]:
        arguments = {**super()._connection_arguments(), "host": self._resolved_address}
        return arguments | {"server_hostname": self.host} if "ssl" in arguments else arguments

    def _limit_reply_size(
        self, reader: asyncio.StreamReader, transport: asyncio.WriteTransport
    ) -> None:
        feed_data = reader.feed_data

        def feed_bounded_data(data: bytes) -> None:
            self._reply_bytes += len(data)
            if self._reply_bytes <= _MAX_UNTRUSTED_REPLY_BYTES:
                feed_data(data)
            else:
                reader.set_exception(OSError(f"reply exceeds {_MAX_UNTRUSTED_REPLY_BYTES} bytes"))
                transport.abort()

        reader.feed_data = feed_bounded_data  # type: ignore[method-assign, assignment]

    @override
    async def send_command(self, *arguments: Any, **options: Any) -> None:
        self._reply_bytes = 0
        await super().send_command(*arguments, **options)


class _UntrustedTlsConnection(_UntrustedConnection, SSLConnection):
    pass


@dataclass(frozen=True, slots=True)
class ValkeySettings:
    host: str | None = None
    port: int = DEFAULT_PORT
    password: str | None = field(default=None, repr=False)
    tls: bool = False
    ca_file: str | None = None
    untrusted: bool = False
    """Whether a resource in a cluster names the address, rather than the operator."""
    password_withheld: bool = False
    """Whether REDIS_PASSWORD is set, but belongs to another address."""

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> Self:
        """Read the REDIS_* variables. A ValueError names the invalid one."""
        port = environ.get("REDIS_PORT") or str(DEFAULT_PORT)
        if port.startswith("tcp://"):
            # Kubernetes sets this in every pod of a namespace that has a Service named "redis".
            port = port.rpartition(":")[2]
        if not (port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError("REDIS_PORT must be a number from 1 to 65535")
        tls = Settings(environment=environ).read_variable("REDIS_TLS", parse_boolean, False)
        ca_file = environ.get("REDIS_CA_FILE") or None
        if ca_file and not tls:
            raise ValueError("REDIS_CA_FILE is set, but REDIS_TLS is not true")
        if ca_file and not Path(ca_file).is_file():
            raise ValueError(f"REDIS_CA_FILE names {ca_file!r}, which is not a file")
        host, password = environ.get("REDIS_HOST"), environ.get("REDIS_PASSWORD")
        return cls(host or None, int(port), password or None, tls, ca_file)

    @property
    def address(self) -> str:
        return str(EngineAddress(self.host or "", self.port, None))

    def with_address(self, address: str, *, untrusted: bool = False) -> Self:
        """Return the settings for a host:port. Only REDIS_HOST:REDIS_PORT gets the password."""
        host, _, port = address.rpartition(":")
        host = host.removeprefix("[").removesuffix("]").lower()
        if self.host is not None and (host, int(port)) == (self.host.lower(), self.port):
            return self
        return replace(
            self,
            host=host,
            port=int(port),
            password=None,
            untrusted=untrusted,
            password_withheld=self.password is not None,
        )

    def get_remedy(self, error: BaseException) -> str | None:
        """Return what the operator must change, if the router's own rules caused `error`."""
        if isinstance(error.__cause__, UnreachableError):
            return f"The host {error.__cause__}"
        if self.password_withheld and isinstance(error, AuthenticationError | NoPermissionError):
            return (
                "The server requires a password, and REDIS_PASSWORD is not sent to any address but"
                " REDIS_HOST:REDIS_PORT. If the password is this server's, set REDIS_HOST and"
                " REDIS_PORT (valkey.host and valkey.port in the chart) to exactly this address"
            )
        return None


class OutageTracker:
    """Whether one feature can use a server. Logs the start and the end of each outage once.

    Each feature has its own, because a server can fail some commands only: above `maxmemory` it
    accepts quota and rejects other writes.
    """

    def __init__(self, server: ValkeySettings, feature: str, fallback: str) -> None:
        """For the log, `feature` names what is shared, and `fallback` what happens in an outage."""
        self.error: BaseException | None = None
        """The latest failure, until the next success."""
        self.problem: str | None = None
        """The remedy for `error` if one is known, else its message."""
        self._server = server
        self._feature = feature
        self._fallback = fallback

    def mark_down(self, error: BaseException) -> None:
        remedy = self._server.get_remedy(error)
        problem = remedy or f"{error!s:.200}" or type(error).__name__
        if self.error is None or (remedy and remedy != self.problem):
            message = "cannot share %s through Valkey at %s, so %s: %r"
            log.warning(message, self._feature, self._server.address, self._fallback, problem)
        self.error, self.problem = error, problem

    def mark_up(self) -> None:
        if self.error is not None:
            log.info("sharing %s through Valkey at %s again", self._feature, self._server.address)
            self.error = self.problem = None

    def mark_closed(self) -> None:
        """Report the server as down, without logging an outage."""
        self.error = ConnectionError("the client is closed")
        self.problem = str(self.error)


class ValkeyClient:
    """A connection pool that connects on first use. Leaving `async with` closes it."""

    def __init__(
        self, server: ValkeySettings, *, timeout: float = 1.0, retry_interval: float = 1.0
    ) -> None:
        self.server = server
        self.timeout = timeout
        self._retry_interval = retry_interval
        # Commands above `_MAX_CONNECTIONS` wait, where the default pool would raise.
        pool = BlockingConnectionPool(
            max_connections=_MAX_CONNECTIONS,
            timeout=timeout * _POOL_TIMEOUT_FACTOR,
            connection_class=self._get_connection_class(),
            **self._get_connection_options(timeout),
        )
        self.redis = Redis.from_pool(pool)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(*UNAVAILABLE):
            await self.redis.aclose()

    async def retry_until_success[T](
        self,
        operation: Callable[[], Awaitable[T]],
        outage: OutageTracker | None,
        retried_errors: tuple[type[Exception], ...] = UNAVAILABLE,
    ) -> T:
        """Call `operation` every `retry_interval` until it returns. Record results in `outage`."""
        while True:
            try:
                result = await operation()
            except* retried_errors as errors:
                log.debug("Valkey at %s failed: %s", self.server.address, errors.exceptions[0])
                if outage is not None:
                    outage.mark_down(errors.exceptions[0])
            else:
                if outage is not None:
                    outage.mark_up()
                return result
            with suppress(*UNAVAILABLE):  # The idle connections may be half-open.
                await self.redis.connection_pool.disconnect(inuse_connections=False)
            await self.wait_retry_interval()

    async def wait_retry_interval(self) -> None:
        await asyncio.sleep(self._retry_interval)

    def create_connection(self) -> Connection:
        """Return a connection outside the pool. The caller applies `timeout` and disconnects it."""
        return self._get_connection_class()(**self._get_connection_options(None))

    def _get_connection_class(self) -> type[Connection]:
        if self.server.untrusted:
            return _UntrustedTlsConnection if self.server.tls else _UntrustedConnection
        return _TlsConnection if self.server.tls else _Connection

    def _get_connection_options(self, timeout: float | None) -> dict[str, Any]:
        server = self.server
        if server.host is None:
            raise ValueError("REDIS_HOST is not set")
        return {
            "host": server.host,
            "port": server.port,
            "password": server.password,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), retries=0),
            "protocol": 2,
        } | ({"ssl_ca_certs": server.ca_file} if server.tls else {})
