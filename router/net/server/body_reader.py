"""Reads request bodies into memory, within limits on size, time and total memory."""

import asyncio
import zlib
from collections.abc import Iterator
from typing import Final

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from router.net.server.body_budget import BodyBudget, build_overload_error
from router.net.server.response_writer import ResponseWriter
from router.protocol.errors import RouterError, build_bad_request_error, quote_truncated
from router.protocol.prompt import Prompt, build_prompt
from router.protocol.request import Request
from router.settings import Settings

_LARGE_BODY_SIZE: Final = 1 << 20
_DECOMPRESS_STEP_SIZE: Final = 1 << 20
_MAX_GZIP_MEMBERS: Final = 2048
_MIN_CHUNK_SIZE: Final = 1024


class BodyReader:
    def __init__(self, settings: Settings) -> None:
        self._max_body_size = settings.max_body_size
        self._idle_timeout = settings.body_idle_timeout
        self.budget = BodyBudget(settings.body_memory_budget)

    async def read_body(
        self, request: Request, content: StreamReader, writer: ResponseWriter
    ) -> None:
        """Read and parse the body. For a large body, yield to the event loop between steps."""
        if (
            content.is_eof()
            and content.exception() is None
            and "Content-Encoding" not in request.headers
        ):
            self._account_bytes(request, len(data := content.read_nowait()))
        else:
            data = await self._read_upload(request, content, writer)
        if is_large := len(data) > _LARGE_BODY_SIZE:
            await asyncio.sleep(0.001)
        body = request.parse_body(data)
        if is_large:
            await asyncio.sleep(0.001)
        self._attach_prompt(request, build_prompt(body, request.api.prompt_fields))
        if is_large:
            await asyncio.sleep(0.001)

    async def _read_upload(
        self, request: Request, content: StreamReader, writer: ResponseWriter
    ) -> bytes:
        try:
            async with asyncio.timeout(None) as eviction_timeout:
                if not content.is_eof():
                    self.budget.add_upload(request, eviction_timeout)
                try:
                    return await self._read_chunks(request, content, writer)
                finally:
                    self.budget.remove_upload(request)
        except TimeoutError:
            raise build_overload_error() from None

    async def _read_chunks(
        self, request: Request, content: StreamReader, writer: ResponseWriter
    ) -> bytes:
        encoding = request.headers.get("Content-Encoding")
        decompressor = _Decompressor.from_header(encoding) if encoding else None
        if not content.is_eof():
            # `int` rejects thousands of digits, and the parser allows any number of leading zeros.
            declared_size = int(request.headers.get("Content-Length", "").lstrip("0") or 0)
            self.check_size(declared_size)
            budget = self.budget
            if not (
                budget.has_capacity(request, declared_size) or budget.has_uploads_to_evict(request)
            ):
                raise build_overload_error()
            if request.headers.get("Expect", "").lower() == "100-continue":
                writer.send_100_continue()
        chunks: list[bytes] = []
        received_size = 0
        try:
            while data := content.read_nowait() or (
                not content.is_eof() and await self._read_next_chunk(content)
            ):
                if decompressor is None:
                    self._append_chunk(request, chunks, data)
                    continue
                received_size += len(data)
                self.check_size(received_size)
                for chunk in decompressor.feed(data):
                    self._append_chunk(request, chunks, chunk)
                    await asyncio.sleep(0)
        except web.RequestPayloadError, HttpProcessingError:
            raise build_bad_request_error(
                "invalid_http", "the request body has invalid framing"
            ) from None
        if decompressor is not None:
            decompressor.finish()
        return b"".join(chunks)

    def _attach_prompt(self, request: Request, prompt: Prompt) -> None:
        """Set `request.prompt`. If the text exceeds the budget, drop it: only load is scored."""
        if not self.budget.has_capacity(request, len(prompt.text)):
            prompt = Prompt(b"", prompt.token_count, prompt.may_have_media_ids)
        self.budget.add_usage(request, len(prompt.text))
        request.prompt = prompt

    def reserve_memory(self, request: Request, size: int) -> bool:
        """Reserve `size` bytes in total for a retained response, and return whether they fit.

        The reservation fails if the tenant would use more than half of the budget.
        """
        added_size, budget = size - request.retained_response_size, self.budget
        is_over_half = 2 * (budget.get_usage(request.tenant) + added_size) > budget.limit
        if is_over_half or not budget.has_capacity(request, added_size):
            return False
        budget.add_usage(request, added_size)
        request.reserved_bytes, request.retained_response_size = (
            request.reserved_bytes + added_size,
            size,
        )
        return True

    def release_memory(self, request: Request) -> None:
        if request.reserved_bytes:
            self.budget.add_usage(request, -request.reserved_bytes - len(request.prompt.text))
            request.release_body()

    async def _read_next_chunk(self, content: StreamReader) -> bytes:
        try:
            async with asyncio.timeout(self._idle_timeout):
                return await content.readany()
        except TimeoutError:
            message = f"no more of the request body arrived for {self._idle_timeout:g}s"
            raise build_bad_request_error("request_timeout", message, status=408) from None

    def _account_bytes(self, request: Request, added_size: int) -> None:
        self.check_size(request.reserved_bytes + added_size)
        if not self.budget.has_capacity(request, added_size):
            self.budget.reclaim_memory(request, added_size)
        request.reserved_bytes += added_size
        self.budget.add_usage(request, added_size)

    def _append_chunk(self, request: Request, chunks: list[bytes], data: bytes) -> None:
        self._account_bytes(request, len(data))
        if chunks and len(chunks[-1]) < _MIN_CHUNK_SIZE:  # 41 bytes of overhead each.
            chunks[-1] += data
        else:
            chunks.append(data)

    def check_size(self, size: int) -> None:
        if size > self._max_body_size:
            message = f"the request body exceeds the limit of {self._max_body_size} bytes"
            raise build_bad_request_error("request_too_large", message, status=413)


class _Decompressor:
    """Decompresses in bounded steps, so that the size limit is checked as the output grows."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._member_count = 1
        self._stream = self._create_stream()

    @classmethod
    def from_header(cls, header: str) -> _Decompressor | None:
        encoding = header.strip().lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            return cls(encoding)
        if encoding == "identity":
            return None
        message = (
            f"Content-Encoding {quote_truncated(header)} is not supported; use gzip or deflate"
        )
        raise build_bad_request_error("unsupported_encoding", message, status=415)

    @staticmethod
    def _create_stream() -> zlib._Decompress:
        return zlib.decompressobj(zlib.MAX_WBITS | 32)  # Detects gzip or zlib from the header.

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            while data:
                if self._stream.eof:  # A gzip file may have several members.
                    self._member_count += 1
                    if self._member_count > _MAX_GZIP_MEMBERS:
                        raise self._build_error(f"it has over {_MAX_GZIP_MEMBERS} members")
                    self._stream = self._create_stream()
                yield self._stream.decompress(data, _DECOMPRESS_STEP_SIZE)
                stream = self._stream
                data = stream.unused_data if stream.eof else stream.unconsumed_tail
        except zlib.error as error:
            raise self._build_error(str(error).rpartition(": ")[2]) from None

    def finish(self) -> None:
        if not self._stream.eof:
            raise self._build_error("it is truncated")

    def _build_error(self, cause: str) -> RouterError:
        message = f"the request body is not valid {self._encoding}: {cause}"
        return build_bad_request_error("invalid_encoding", message)
