"""One replica's numbered batches of limit commands on one server.

The server stores the sequence number of each replica's last batch next to the balances. So it
applies a batch at most once, can report afterwards whether it applied one whose reply was lost, and
detects any data loss, even after a fast restart or a transparent reconnection.
"""

import asyncio
import secrets
from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Annotated, Literal

import msgspec
from redis.exceptions import NoScriptError

from router.net.valkey import ValkeyClient
from router.policy.limits.buckets import MAX_AMOUNT, Balance

SESSIONS_KEY = "inferlane:ratelimit:replicas"

_Mode = Literal["batch", "heartbeat", "close"]
# A route can name the server, and its levels must stay valid if the route moves to another.
_Level = Annotated[float, msgspec.Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**32)]


class ValkeyStatus(msgspec.Struct, frozen=True, array_like=True):
    replica_count: Annotated[int, msgspec.Meta(ge=1, le=2**32)] = 1
    memory: Literal["ok", "evicting", "full"] = "ok"


class _BatchReply(msgspec.Struct, array_like=True, gc=False):
    outcome: str
    balances: list[tuple[_Level, _Level, _Level, _Count]]
    status: ValkeyStatus | None


class DataLostError(Exception):
    """The server lacks a batch that it acknowledged, and did not apply the current one."""


class BatchSession:
    """After a call fails or is cancelled, `resume` must succeed before any other call."""

    def __init__(self, client: ValkeyClient, *, lease: float) -> None:
        self.status = ValkeyStatus()
        """As of the last heartbeat."""
        self._connection = client.create_connection()
        self._lease = lease
        self._timeout = client.timeout
        self._replica = f"replica:{secrets.token_hex(8)}"
        self._sequence = 1
        package = files(__package__)
        self._script = b"".join(
            (package / name).read_bytes() for name in ("buckets.lua", "session.lua")
        )
        self._digest = sha1(self._script, usedforsecurity=False).hexdigest().encode()
        self._decoder = msgspec.json.Decoder(_BatchReply)

    async def execute(
        self, keys: Sequence[str], commands: Sequence[Sequence[object]], *, heartbeat: bool
    ) -> list[Balance]:
        """Apply `commands`, in the format of `buckets.lua`. May raise `DataLostError`."""
        reply = await self._call_script("heartbeat" if heartbeat else "batch", keys, commands)
        if reply.outcome == "lost":
            raise DataLostError("the server has lost data")
        balances = [
            Balance(granted == "1", *balance)
            for _, granted, balance in zip(commands, reply.outcome, reply.balances, strict=True)
        ]
        self._sequence += 1
        return balances

    async def resume(self) -> list[bool] | None:
        """Return which commands of the failed batch were granted, or None if data was lost.

        It sends an empty batch under the failed one's sequence number. If that arrives first the
        list is empty, and the failed batch can no longer be applied.
        """
        outcome = (await self._call_script("heartbeat")).outcome
        self._sequence += 1
        return None if outcome == "lost" else [granted == "1" for granted in outcome]

    async def unregister(self) -> None:
        """Stop counting towards the other replicas' `replica_count`."""
        await self._call_script("close")

    async def disconnect(self) -> None:
        await self._connection.disconnect(nowait=True)

    async def _call_script(
        self, mode: _Mode, keys: Sequence[str] = (), commands: Sequence[Sequence[object]] = ()
    ) -> _BatchReply:
        batch = msgspec.json.encode((self._replica, self._sequence, self._lease, mode, commands))
        arguments, connection = (len(keys) + 1, SESSIONS_KEY, *keys, batch), self._connection
        try:
            async with asyncio.timeout(self._timeout):
                await connection.send_command(b"EVALSHA", self._digest, *arguments)
                try:
                    response = await connection.read_response()
                except NoScriptError:
                    await connection.send_command(b"EVAL", self._script, *arguments)
                    response = await connection.read_response()
            reply = self._decoder.decode(response)
        except BaseException:
            await self.disconnect()  # Otherwise the next call would read a late reply.
            raise
        self.status = reply.status or self.status
        return reply
