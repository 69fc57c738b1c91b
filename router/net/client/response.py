"""An upstream response. Its body can be awaited, or piped from the socket callback."""

import asyncio
from collections.abc import Callable
from typing import Final, Self

from router.net.client.parser import ResponseHead
from router.protocol.causes import Cause, Reason

_HIGH_WATER_MARK: Final = 64 * 1024


class UpstreamError(Exception):
    """A request got no complete response."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class ConnectError(UpstreamError):
    """No connection could be opened, so the engine has seen nothing of the request."""


class UnreachableError(ConnectError):
    """The connection was refused, or the host does not exist. Excludes timeouts."""


class PortClosedError(UnreachableError):
    pass


class LocalAddressError(UnreachableError):
    """The host has a loopback or link-local address, and the pool is `remote_only`."""


class TlsError(UnreachableError):
    """The TLS handshake failed."""


class CertificateError(TlsError):
    """The peer's TLS certificate failed verification."""


class ResourceExhaustedError(UpstreamError):
    """The router has no file descriptor or memory for a connection. Not an engine failure."""


class UpstreamTimeoutError(UpstreamError):
    pass


class UpstreamResponse:
    """A context manager. An early exit closes the connection, which cancels the generation."""

    __slots__ = (
        *("_buffer", "_buffered_size", "_error", "_transport", "_waiter"),
        *("ends_at_close", "head", "on_chunk", "on_data"),
    )

    head: ResponseHead

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport: asyncio.Transport | None = transport
        """None after the response has ended, when the connection may carry another request."""
        self._buffer: list[bytes] = []
        self._buffered_size = 0
        self._error: UpstreamError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self.on_data: Callable[[bytes], None] | None = None
        self.on_chunk: Callable[[bytes], bool] | None = None
        self.ends_at_close = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    @property
    def is_complete(self) -> bool:
        """Whether the whole body has been received and read."""
        return self._transport is None and self._error is None and not self._buffer

    async def read_available(self) -> bytes:
        """Return the next available bytes of the body, or empty bytes at its end."""
        if not self._buffer and self._transport is not None:
            await self.create_waiter()
        data = self._drain_buffer()
        if not data and self._error is not None:
            raise self._error
        return data

    async def read_body(self, max_size: int, timeout: float | None = None) -> bytes:
        """Return the whole body. Raise `UpstreamError` above `max_size` bytes or `timeout`."""
        body = bytearray()
        try:
            async with asyncio.timeout(timeout):
                while data := await self.read_available():
                    body += data
                    if len(body) > max_size:
                        raise UpstreamError(Cause(Reason.BODY_TOO_LARGE, max_size))
        except TimeoutError:
            raise UpstreamTimeoutError(Cause(Reason.BODY_TIMEOUT, timeout)) from None
        return bytes(body)

    async def pipe_body(
        self, on_data: Callable[[bytes], None], on_chunk: Callable[[bytes], bool] | None = None
    ) -> None:
        """Pass the rest of the body to `on_data`, directly from the socket callback.

        A read that is exactly one chunk first goes to `on_chunk`, with its framing. `on_chunk` must
        check the trailing CRLF, and return whether it consumed the chunk.
        """
        if data := self._drain_buffer():
            on_data(data)
        self.on_data, self.on_chunk = on_data, on_chunk
        try:
            while self._transport is not None:
                await self.create_waiter()
        finally:
            self.on_data = self.on_chunk = None
        if self._error is not None:
            raise self._error

    def pause(self) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.pause_reading()

    def resume(self) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.resume_reading()

    def abort(self, error: UpstreamError | None = None) -> None:
        if self._transport is not None:
            self._transport.abort()
            self.mark_ended(error or UpstreamError(Cause(Reason.ABORTED_BY_ROUTER)))

    def _drain_buffer(self) -> bytes:
        data = b"".join(self._buffer)
        self._buffer.clear()
        if self._buffered_size > _HIGH_WATER_MARK:
            self.resume()
        self._buffered_size = 0
        return data

    # Called by the connection and its pool.

    def create_waiter(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake_waiter(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def buffer_data(self, data: bytes) -> None:
        self._buffer.append(data)
        self._buffered_size += len(data)
        if self._buffered_size > _HIGH_WATER_MARK:
            self.pause()
        self.wake_waiter()

    def mark_ended(self, error: UpstreamError | None) -> None:
        if self._transport is not None:
            self.resume()
            self._transport, self._error = None, error
            self.wake_waiter()

    def raise_if_no_head(self) -> None:
        if self._error is not None and not hasattr(self, "head"):
            raise self._error
