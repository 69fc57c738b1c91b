"""Synchronizes this replica's session table with the bindings that all replicas share in Valkey.

Scheduling reads only the table. One task sends the pending reads and writes as one pipeline, so a
burst needs one connection. During an outage no request waits, and each replica binds locally.
"""

import asyncio
from functools import partial
from hashlib import sha1
from importlib.resources import files
from itertools import islice
from typing import Final, NamedTuple, NoReturn

from redis.exceptions import NoScriptError

from router.engines.fair_table import BUCKET_SIZE, TENANT_BYTES, get_bucket_index
from router.engines.sessions import SessionTable
from router.net.valkey import OutageTracker, ValkeyClient, ValkeySettings
from router.settings import Settings

KEY_PREFIX = "inferlane:sticky:"
_BUCKET_COUNT = 2048
MAX_BINDINGS = _BUCKET_COUNT * BUCKET_SIZE
"""The capacity of the local table, and of the shared one that `bindings.lua` maintains."""
_BATCH_SIZE = 100  # Encoding a larger batch would block the event loop.
_MAX_PENDING_WRITES = 4096


class BoundPods(NamedTuple):
    """The names of a session's pods. A name is empty until that pod is selected."""

    primary: str = ""
    """The only pod, or the decode pod of a pair."""
    prefill: str = ""


UNBOUND: Final = BoundPods()


class _PendingWrite(NamedTuple):
    expected: BoundPods
    pods: BoundPods
    ttl: float


# The probe is a write, so that a server which rejects writes does not count as up.
_PROBE = {b"probe": _PendingWrite(UNBOUND, UNBOUND, 0.001)}


class SharedBindings:
    def __init__(
        self, server: ValkeySettings, table: SessionTable[BoundPods], settings: Settings
    ) -> None:
        self.server = server
        self._client = ValkeyClient(
            server,
            timeout=settings.shared_limit_timeout,
            retry_interval=settings.heartbeat_interval,
        )
        self._outage = OutageTracker(server, "sticky sessions", "this replica binds them locally")
        self._table = table
        self._script = files(__package__).joinpath("bindings.lua").read_bytes()
        self._digest = sha1(self._script, usedforsecurity=False).hexdigest()
        self._writes: dict[bytes, _PendingWrite] = {}
        self._reads: dict[bytes, asyncio.Event] = {}
        self._has_work = asyncio.Event()

    @property
    def problem(self) -> str | None:
        """Why bindings are not shared, during an outage."""
        return self._outage.problem

    async def fetch_binding(self, key: bytes) -> None:
        """Refresh `key` in the table from the server. Return at once during an outage."""
        if not self.problem:
            self._has_work.set()
            await self._reads.setdefault(key, asyncio.Event()).wait()

    def write_binding(self, key: bytes, expected: BoundPods, pods: BoundPods, ttl: float) -> None:
        """Queue a compare-and-set, which fails if another replica has replaced `expected`."""
        pending = self._writes.get(key)
        if not self.problem and (pending or len(self._writes) < _MAX_PENDING_WRITES):
            self._writes[key] = _PendingWrite(pending.expected if pending else expected, pods, ttl)
            self._has_work.set()

    def close(self) -> None:
        """Release the callers of `fetch_binding`. The owner must also cancel `run`."""
        self._outage.mark_closed()
        self._drop_pending()

    async def run(self) -> NoReturn:
        async with self._client as client:
            while True:
                self._has_work.clear()
                while self._writes or self._reads:
                    keys = [*islice(self._writes, _BATCH_SIZE)]
                    writes = {key: self._writes.pop(key) for key in keys}
                    try:
                        await self._execute_batch(writes, [*islice(self._reads, _BATCH_SIZE)])
                    except Exception as error:  # No reply, however malformed, may stop the router.
                        self._outage.mark_down(error)
                        self._drop_pending()
                        await client.wait_retry_interval()
                        probe = partial(self._execute_batch, _PROBE, [])
                        await client.retry_until_success(probe, self._outage, (Exception,))
                await self._has_work.wait()

    async def _execute_batch(self, writes: dict[bytes, _PendingWrite], reads: list[bytes]) -> None:
        calls: dict[bytes, tuple[str | int, ...]] = dict.fromkeys(reads, ())
        for key, (expected, pods, ttl) in writes.items():
            ttl_ms = round(ttl * 1000)
            calls[key] = " ".join(expected), " ".join(pods), ttl_ms, BUCKET_SIZE, TENANT_BYTES
        try:
            replies = await self._call_script(calls)
        except NoScriptError:
            await self._client.redis.script_load(self._script)
            replies = await self._call_script(calls)
        for key, reply in zip(calls, replies, strict=True):
            # A binding that the server has lost is written again at its next use on this replica.
            if reply and key not in self._writes:
                self._table.put(key, BoundPods(*reply[0].decode().split(" ")), reply[1] / 1000)
        for key in reads:
            if fetched := self._reads.pop(key, None):  # `close` may have removed it.
                fetched.set()

    async def _call_script(
        self, calls: dict[bytes, tuple[str | int, ...]]
    ) -> list[tuple[bytes, int] | None]:
        pipeline = self._client.redis.pipeline(transaction=False)
        for key, arguments in calls.items():
            bucket = f"{KEY_PREFIX}{get_bucket_index(key, _BUCKET_COUNT)}"
            pipeline.execute_command("EVALSHA", self._digest, 1, bucket, key, *arguments)
        return await pipeline.execute()

    def _drop_pending(self) -> None:
        self._writes.clear()
        while self._reads:
            self._reads.popitem()[1].set()
