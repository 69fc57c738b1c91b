"""Subscribes to the KV events of each pod whose ModelServer names their port."""

import asyncio
import logging
from contextlib import aclosing
from time import perf_counter
from typing import NoReturn, override

from datastore.meta import Key
from router.engines.backend import ServerBackend
from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.engines.observer import FleetObserver
from router.engines.sources.evictions import EvictionTracker, disable_eviction_tracking
from router.metrics.families import MetricRegistry
from router.net.client.addresses import resolve_remote_addresses
from router.net.zeromq import subscribe

log = logging.getLogger(__name__)

_IDLE_TIMEOUT = 60.0  # After it, the host name may resolve to another address.
_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 0.1, 5.0
# One pod's events get at most a tenth of the event loop's time.
_MAX_BUSY_SECONDS, _PAUSE_PER_BUSY_SECOND = 0.005, 9


class KvEventSubscriber(FleetObserver):
    def __init__(self, fleet: Fleet, metrics: MetricRegistry) -> None:
        self._fleet = fleet
        self._ports: dict[Key, int] = {}
        self._changed_engines: set[Engine] = set()
        self._changed = asyncio.Event()
        self._subscriptions: dict[Engine, tuple[int, asyncio.Task[None]]] = {}
        self._has_warned = False
        self._messages = metrics.add_counter(
            "inferlane_kv_event_messages_total",
            "Messages of engines' KV events, by whether they came in sequence and could be read.",
            ("result",),
        )
        fleet.add_observer(self)

    @override
    def on_backend_changed(self, key: Key, backend: ServerBackend | None) -> None:
        port = backend.kv_events_port if backend else None
        if self._ports.get(key) != port:
            self._ports.pop(key, None)
            if port:
                self._ports[key] = port
            self._changed_engines.update(backend.members if backend else ())
            self._changed.set()

    @override
    def on_member_changed(self, backend: ServerBackend, engine: Engine) -> None:
        if backend.kv_events_port or engine in self._subscriptions:
            self._changed_engines.add(engine)
            self._changed.set()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            while True:
                await self._changed.wait()
                self._changed.clear()
                while self._changed_engines:
                    self._update_subscription(self._changed_engines.pop(), group)
                    await asyncio.sleep(0)

    def _update_subscription(self, engine: Engine, group: asyncio.TaskGroup) -> None:
        ports = (backend.kv_events_port for backend in self._fleet.engines.get(engine, ()))
        port = min(filter(None, ports), default=None)
        previous_port, task = self._subscriptions.get(engine, (None, None))
        if port == previous_port:
            return
        if task:
            task.cancel()
            del self._subscriptions[engine]
        disable_eviction_tracking(engine.cache)
        if port:
            self._subscriptions[engine] = port, group.create_task(self._subscribe(engine, port))

    async def _subscribe(self, engine: Engine, port: int) -> None:
        evictions, retry_delay = EvictionTracker(engine.cache), _MIN_RETRY_DELAY
        while True:
            connected_at = perf_counter()
            try:
                await self._read_messages(engine, port, evictions)
            except ConnectionRefusedError:
                pass  # An engine binds the port late in its start-up.
            except (OSError, UnicodeError) as error:
                if not self._has_warned:
                    log.warning("cannot subscribe to the KV events of %s: %s", engine.name, error)
                self._has_warned = True
            if perf_counter() - connected_at > _MAX_RETRY_DELAY:
                retry_delay = _MIN_RETRY_DELAY
            await asyncio.sleep(retry_delay)
            retry_delay = min(2 * retry_delay, _MAX_RETRY_DELAY)

    async def _read_messages(self, engine: Engine, port: int, evictions: EvictionTracker) -> None:
        host, busy_seconds = engine.endpoint.host, 0.0
        if engine.endpoint.remote_only:
            host, *_ = await resolve_remote_addresses(host, port)
        async with aclosing(subscribe(host, port, _IDLE_TIMEOUT)) as messages:
            async for frames in messages:
                started_at = perf_counter()
                self._messages[evictions.apply_message(frames),] += 1
                frames.clear()
                busy_seconds += perf_counter() - started_at
                if busy_seconds > _MAX_BUSY_SECONDS:
                    await asyncio.sleep(_PAUSE_PER_BUSY_SECOND * busy_seconds)
                    busy_seconds = 0.0
