"""A raw HTTP client and server, for messages that no conforming client or engine would send."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise

from hypothesis import strategies as st

from testkit.router import CHAT, build_chat_body

SSE_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)


def encode_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def build_sized_response(body, headers=b"Content-Type: application/json\r\n"):
    return b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b" % (headers, len(body), body)


def build_raw_request(body=None, headers=b"", version=b"1.1", **fields):
    body = json.dumps(build_chat_body(**fields)).encode() if body is None else body
    line = b"POST %b HTTP/%b\r\nHost: router\r\n" % (CHAT.encode(), version)
    return b"%b%bContent-Length: %d\r\n\r\n%b" % (line, headers, len(body), body)


@st.composite
def draw_packets(draw, data):
    """A Hypothesis strategy that splits `data` at arbitrary offsets."""
    offsets = sorted(draw(st.sets(st.integers(0, len(data)), max_size=12)) | {0, len(data)})
    return [data[start:end] for start, end in pairwise(offsets)]


@asynccontextmanager
async def connect(router):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def send_raw_request(router, data):
    """Send `data`, and return all bytes received until the router closes the connection."""
    async with connect(router) as (reader, writer):
        writer.write(data)
        return await reader.read()


@dataclass
class ScriptedEngine:
    host: str = "127.0.0.1"
    port: int = 0
    request_heads: list = field(default_factory=list)
    connection_count: int = 0


@asynccontextmanager
async def run_scripted_engine(script):
    """Call `await script(writer)` for each POST. Close the connection if the result is falsy."""
    engine, tasks = ScriptedEngine(), set()

    async def serve(reader, writer):
        tasks.add(asyncio.current_task())
        is_counted = False
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"POST"):
                engine.request_heads.append(head)
                engine.connection_count += not is_counted
                is_counted = True
                await reader.readexactly(int(head.lower().split(b"content-length:")[1].split()[0]))
                if not await script(writer):
                    break
            else:  # A scrape or a probe.
                writer.write(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n")
        writer.close()

    server = await asyncio.start_server(serve, engine.host, 0)
    engine.port = server.sockets[0].getsockname()[1]
    try:
        yield engine
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def build_write_script(*packets):
    """Return a script that writes each of `packets` separately, then closes the connection."""

    async def script(writer):
        for packet in packets:
            writer.write(packet)
            await asyncio.sleep(0.002)

    return script
