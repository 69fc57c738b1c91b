"""A ZeroMQ SUB socket for one publisher, after ZMTP 3.0 (https://rfc.zeromq.org/spec/23/).

libzmq limits the size of a frame, but buffers any number of frames of one message, and counts its
queue in messages. So it cannot bound the memory that a publisher makes a subscriber use.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import closing

_MAX_MESSAGE_SIZE = 8 << 20
_MAX_FRAME_COUNT = 8

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
_READY = b"\x05READY\x0bSocket-Type\x00\x00\x00\x03SUB"
_SUBSCRIBE_TO_ALL = b"\x00\x01\x01"


class ZmtpError(ConnectionError):
    """The peer is not a ZeroMQ publisher, or has sent a message that is over the limit."""


async def subscribe(host: str, port: int, timeout: float) -> AsyncGenerator[list[bytes]]:
    """Yield each message's frames, until the connection closes or is idle for `timeout` seconds.

    Raises OSError if the connection fails.
    """
    async with asyncio.timeout(timeout):
        reader, writer = await asyncio.open_connection(host, port)
    with closing(writer):
        try:
            async with asyncio.timeout(timeout):
                await _perform_handshake(reader, writer)
            while True:
                async with asyncio.timeout(timeout):
                    frames = await _read_message(reader)
                yield frames
        except asyncio.IncompleteReadError, TimeoutError:
            return


async def _perform_handshake(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    _write(writer, _GREETING)
    greeting = await reader.readexactly(len(_GREETING))
    if greeting[0] != _GREETING[0] or greeting[10] < 3 or greeting[12:32] != _GREETING[12:32]:
        raise ZmtpError("the peer is not a ZeroMQ 4 socket without authentication")
    _write(writer, bytes([_COMMAND, len(_READY)]) + _READY)
    if not (await _read_message(reader))[0].startswith(b"\x05READY"):
        raise ZmtpError("the peer rejected the subscription")
    _write(writer, _SUBSCRIBE_TO_ALL)


async def _read_message(reader: asyncio.StreamReader) -> list[bytes]:
    frames: list[bytes] = []
    flags, total_size = _MORE, 0
    while flags & _MORE:
        flags, size = await reader.readexactly(2)
        if flags & _LONG:
            size = int.from_bytes(bytes([size]) + await reader.readexactly(7))
        total_size += size
        if total_size > _MAX_MESSAGE_SIZE or len(frames) == _MAX_FRAME_COUNT:
            limit = f"{_MAX_MESSAGE_SIZE} bytes or {_MAX_FRAME_COUNT} frames"
            raise ZmtpError(f"a message is over the limit of {limit}")
        frames.append(await reader.readexactly(size))
    return frames


def _write(writer: asyncio.StreamWriter, data: bytes) -> None:
    if writer.is_closing():  # uvloop would raise RuntimeError.
        raise ConnectionResetError("the publisher closed the connection")
    writer.write(data)
