"""Exchanges load updates between replicas over one Valkey channel, off the request path.

Nothing is stored, so nothing needs cleanup: a replica expires when its heartbeats stop.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from redis.exceptions import ResponseError

from router.engines.fleet import Fleet
from router.engines.sources.replicas import PeerReplicas
from router.metrics.families import MetricRegistry
from router.net.valkey import OutageTracker, ValkeyClient
from router.protocol.events import DECODE_ERRORS

CHANNEL = "inferlane:scheduling:v1"
_MISSED_HEARTBEATS = 3
# Updates are published immediately, but at least this far apart. Under load they are batched.
_MIN_PUBLISH_INTERVAL = 0.002


class ReplicaChannel:
    def __init__(
        self,
        fleet: Fleet,
        metrics: MetricRegistry,
        heartbeat: float,
        on_heartbeat: Callable[[float], None],
    ) -> None:
        self._fleet = fleet
        self._on_heartbeat = on_heartbeat
        self._heartbeat_interval = heartbeat
        self._has_updates = asyncio.Event()
        self._peers = PeerReplicas(fleet, self._has_updates.set)
        self._outage: OutageTracker | None = None
        metrics.add_gauge(
            "inferlane_scheduler_peers",
            "Other replicas whose load this one receives through Valkey.",
        ).value_callback = lambda: len(self._peers)
        self._errors = metrics.add_counter(
            "inferlane_scheduler_sharing_errors_total",
            "Times that Valkey failed, or carried a message that could not be decoded.",
        )

    @property
    def problem(self) -> str | None:
        """Why Valkey cannot be used, during an outage."""
        return self._outage.problem if self._outage else None

    @property
    def has_peers(self) -> bool:
        return len(self._peers) > 0

    async def run(self, client: ValkeyClient) -> None:
        outage = OutageTracker(client.server, "load", "scheduling uses local state only")
        self._outage = outage
        await client.retry_until_success(
            partial(self._exchange_updates, client.redis, outage), outage
        )

    async def _exchange_updates(self, valkey: Redis, outage: OutageTracker) -> None:
        """Run until the connection fails."""
        try:
            async with valkey.pubsub() as channel:
                await channel.subscribe(CHANNEL)
                self._fleet.publisher = self._peers
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._receive_updates(channel, outage))
                    tasks.create_task(self._publish_updates(valkey))
                    tasks.create_task(self._send_heartbeats(valkey))
        except Exception:
            self._errors[()] += 1
            raise
        finally:
            self._fleet.publisher = None
            self._peers.expire_peers(before=math.inf)

    async def _receive_updates(self, channel: PubSub, outage: OutageTracker) -> NoReturn:
        # This replica receives its own heartbeats, so a timeout means a dead connection.
        while message := await channel.get_message(
            timeout=_MISSED_HEARTBEATS * self._heartbeat_interval
        ):
            if message["type"] != "message":
                continue
            outage.mark_up()
            try:
                self._peers.apply_update(message["data"])
            except DECODE_ERRORS:
                self._errors[()] += 1
            # A backlog is read from a buffer without suspending, so yield to requests.
            await asyncio.sleep(0)
        raise TimeoutError

    async def _publish_updates(self, valkey: Redis) -> NoReturn:
        clock = self._fleet.clock
        next_snapshot_at = -math.inf
        while True:
            self._has_updates.clear()
            complete = clock() >= next_snapshot_at
            if complete:
                next_snapshot_at = clock() + self._heartbeat_interval / 2
            await valkey.publish(CHANNEL, self._peers.encode_update(complete=complete))
            await asyncio.sleep(_MIN_PUBLISH_INTERVAL)
            await self._has_updates.wait()

    async def _send_heartbeats(self, valkey: Redis) -> NoReturn:
        while True:
            await asyncio.sleep(self._heartbeat_interval)
            now = self._fleet.clock()
            self._on_heartbeat(now)
            self._peers.expire_peers(before=now - _MISSED_HEARTBEATS * self._heartbeat_interval)
            self._has_updates.set()
            # A Valkey replica accepts PUBLISH, but its primary never gets the message. A write
            # detects that, since a replica rejects it.
            with suppress(ResponseError):
                await valkey.delete(CHANNEL)
