"""Tracks the requests that flow control has admitted, and whether a server can take another."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from datastore.meta import Key
from router.clock import Clock
from router.context import RequestContext
from router.engines.backend import ServerBackend
from router.engines.engine import Engine
from router.engines.sessions import SessionTable, hash_session
from router.flow_control.config import QueueConfig
from router.flow_control.metrics import KthenaQueueMetrics, QueueMetrics
from router.flow_control.queues import QueueItem
from router.scheduling.planned_load import NO_PLANNED_LOAD, PlannedLoad


class ConcurrencySlot(NamedTuple):
    server: Key
    metrics: tuple[KthenaQueueMetrics, ...]
    item: QueueItem | None
    """Only a request that was queued is charged."""


class ConcurrencyLimiter:
    def __init__(self, metrics: QueueMetrics, clock: Clock) -> None:
        self.slots: dict[RequestContext, ConcurrencySlot] = {}
        self.config = QueueConfig()
        self._clock = clock
        self._metrics = metrics
        self._slot_counts: Counter[Key] = Counter()
        self._boosted_sessions = SessionTable(1, False, clock)

    def configure(self, config: QueueConfig) -> None:
        boost = config.session_boost
        if boost and boost != self.config.session_boost:
            # Buckets fill unevenly.
            self._boosted_sessions = SessionTable(2 * boost.max_sessions, False, self._clock)
        self.config = config

    def has_capacity(self, backend: ServerBackend, planned: PlannedLoad = NO_PLANNED_LOAD) -> bool:
        config = self.config
        if not (backend.available_engines and config.enabled):
            return bool(backend.available_engines)
        per_pod = config.max_in_flight_per_pod
        limits = (
            config.max_in_flight_per_server,
            per_pod and per_pod * len(backend.available_engines),
        )
        if any(limit and self._slot_counts[backend.key] >= limit for limit in limits):
            return False
        roles = filter(None, (backend.available_engines, backend.prefill_engines))
        return all(self._has_unsaturated_engine(engines, planned) for engines in roles)

    def acquire_slot(
        self, context: RequestContext, server: Key, item: QueueItem | None = None
    ) -> None:
        self.slots[context] = ConcurrencySlot(server, self._metrics.kthena, item)
        self._slot_counts[server] += 1
        for metrics in self._metrics.kthena:
            metrics.in_flight[context.request.model_label,] += 1

    def release_slot(self, context: RequestContext) -> Key:
        """Return the slot's server."""
        server, all_metrics, item = self.slots.pop(context)
        self._slot_counts[server] -= 1
        if not self._slot_counts[server]:
            del self._slot_counts[server]
        for metrics in all_metrics:
            metrics.in_flight[context.request.model_label,] -= 1
        if usage := context.billed_usage:
            if session := self._get_session(context):
                self._boosted_sessions.put(session, True)
            if item:
                remainder = (
                    self.config.compute_cost(usage.input_tokens, usage.output_tokens) - item.cost
                )
                item.queue.items.charge(item.rank, context.identity.tenant, max(0, remainder))
        return server

    def is_boosted(self, context: RequestContext) -> bool:
        """Whether the request's session has had a response."""
        return bool((session := self._get_session(context)) and self._boosted_sessions.get(session))

    def _get_session(self, context: RequestContext) -> int | None:
        boost = self.config.session_boost
        name = boost and context.request.headers.get(boost.header)
        return hash_session(context.identity.tenant, "", name) if name else None

    def _has_unsaturated_engine(self, engines: Iterable[Engine], planned: PlannedLoad) -> bool:
        now, uses_slow_start = self._clock(), self.config.late_binding
        for engine in engines:
            load = planned.get_load(engine)
            if (
                engine.metrics.has_free_slot(load)
                and engine.health.accepts_request(load.local_request_count, now)
                and not (uses_slow_start and engine.metrics.is_slow_start_window_full(load))
            ):
                return True
        return False
