"""Binds the ports of a process. A failure raises a ValueError that names the port's flag."""

import os
import ssl
from collections.abc import Awaitable
from contextlib import AsyncExitStack

from aiohttp import web


async def serve_app(
    stack: AsyncExitStack,
    app: web.Application,
    address: tuple[str | None, int],
    flag: str,
    tls: ssl.SSLContext | None = None,
    shutdown_timeout: float = 0.1,
) -> int:
    """Serve `app` on `address` until `stack` closes, and return the bound port."""
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=shutdown_timeout, handler_cancellation=True
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await bind_port(web.TCPSite(runner, *address, ssl_context=tls).start(), flag, address[1])
    return int(runner.addresses[0][1])


async def bind_port[T](binding: Awaitable[T], flag: str, port: int) -> T:
    try:
        return await binding
    except OSError as error:
        if error.errno is not None and error.errno < 0:
            raise ValueError(f"cannot resolve --host: {error.strerror}") from None
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise ValueError(f"cannot listen on {flag} {port}: {cause}") from None
