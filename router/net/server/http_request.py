"""A parsed HTTP request. It replaces aiohttp's request class, which costs much more CPU."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import StreamReader, web
from aiohttp.abc import AbstractStreamWriter

from router.protocol.headers import RawHeaders


class HttpRequest:
    """The constructor and the private members implement what aiohttp's handler expects."""

    def __init__(
        self,
        message: Any,
        content: StreamReader,
        connection: Any,
        writer: AbstractStreamWriter,
        task: asyncio.Task[None] | None,
    ) -> None:
        url = message.url
        if url.absolute:
            url = url.relative()
        self.method: str = message.method
        self.path: str = url.path
        self.raw_path: str = url.raw_path_qs
        self.headers: Mapping[str, str] = message.headers
        self.raw_headers: RawHeaders = message.raw_headers
        self.version: tuple[int, int] = message.version
        self.keep_alive: bool = not message.should_close
        self.content = content
        self.connection = connection
        self._message = message
        self._writer = writer
        self._task = task

    def to_aiohttp_request(self) -> web.BaseRequest:
        task, loop = self._task, asyncio.get_running_loop()
        assert task is not None
        return web.BaseRequest(
            self._message, self.content, self.connection, self._writer, task, loop
        )

    def _cancel(self, error: BaseException) -> None:
        self.content.set_exception(error)
