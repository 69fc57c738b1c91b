"""Queues a request while its server has no pod, no pod with capacity, or none that needs it yet.

An engine serves its own queue in order of arrival, so any other order, fair or shortest first, is
possible only among requests that have not been sent. While no request is queued, admission costs
one look at the server.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final, override

from datastore.fields import format_duration
from datastore.meta import Key
from datastore.server import format_server_name
from router.context import Attempt, HeaderState, RequestContext
from router.engines.backend import ServerBackend
from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.engines.observer import FleetObserver
from router.flow_control.config import QueueConfig
from router.flow_control.metrics import QueueMetrics
from router.flow_control.processor import MIN_TIMER_SECONDS, QueueProcessor, get_dispatch_mode
from router.flow_control.queues import QueueItem, QueueRegistry
from router.flow_control.saturation import ConcurrencyLimiter
from router.metrics.families import MetricRegistry
from router.protocol.apis import STORED_RESPONSE
from router.protocol.errors import RouterError
from router.protocol.identity import PRIORITIES
from router.scheduling.result import SATURATED, Defer, Dispatch, Saturated, SchedulingResult
from router.selection.selector import DispatchMode, EngineSelector

_AGING_RATE: Final = 0.3  # Each second in the queue counts as this much less prefill time.
_POLL_INTERVAL: Final = 0.02
_RECHECK_INTERVAL: Final = 1.0
_MAX_SILENCE: Final = 60.0  # The default idle timeout of common load balancers.


class FlowController(FleetObserver):
    def __init__(self, fleet: Fleet, selector: EngineSelector, metrics: MetricRegistry) -> None:
        self.pod_limit: int | None = None
        """The limit on this replica's requests on each pod."""
        self._fleet = fleet
        self._selector = selector
        self._metrics = QueueMetrics(metrics)
        self._queues = QueueRegistry(fleet.clock)
        self._by_server = self._queues.by_server
        self._limiter = ConcurrencyLimiter(self._metrics, fleet.clock)
        self._slots = self._limiter.slots
        self._processor = QueueProcessor(fleet, selector, self._queues, self._limiter)
        self._config = QueueConfig()
        self._is_enabled = False
        self._servers_with_hold: set[Key] = set()
        fleet.add_observer(self)

    def configure(self, config: QueueConfig) -> None:
        self._limiter.configure(config)
        self._metrics.configure(has_session_boost=config.session_boost is not None)
        self._config, self._is_enabled, self.pod_limit = config, config.enabled, config.pod_limit
        for queue in self._by_server.values():
            self._processor.schedule_cycle(queue)

    def admit(self, context: RequestContext) -> Attempt | Defer | Saturated:
        """Dispatch the request now, or return why it has to wait."""
        mode, target = get_dispatch_mode(context, self._config), context.target
        if not (self._is_enabled or self._servers_with_hold or self._by_server):
            return self._dispatch(context, mode)
        assert target is not None
        backend = None if target.is_external else self._fleet.servers.get(target.key)
        if backend is None or context.rule is None or context in self._slots:
            return self._dispatch(context, DispatchMode.IMMEDIATE)
        if not backend.available_engines:
            if backend.hold_timeout:
                return SATURATED
            return self._dispatch(context, DispatchMode.IMMEDIATE)
        # A server with capacity has a queue only for late binding, which a retry may skip.
        may_skip_queue = mode is DispatchMode.IMMEDIATE and (
            self._config.late_binding or not self._is_enabled
        )
        if not (may_skip_queue or backend.key not in self._by_server):
            return SATURATED
        if not self._limiter.has_capacity(backend):
            return SATURATED
        result = self._dispatch(context, mode)
        if self._is_enabled and isinstance(result, Attempt):
            self._limiter.acquire_slot(context, backend.key)
        return result

    def has_slot(self, context: RequestContext) -> bool:
        return context in self._slots

    def has_capacity(self, backend: ServerBackend) -> bool:
        return self._limiter.has_capacity(backend)

    def get_dispatch_mode(self, context: RequestContext) -> DispatchMode:
        return get_dispatch_mode(context, self._config)

    @contextmanager
    def enqueue(self, context: RequestContext, decision: SchedulingResult) -> Iterator[QueueItem]:
        """Keep the request in its server's queue, if there is space, until the block ends."""
        assert context.target is not None
        server, model = context.target.key, context.request.model_label
        entered_at = self._fleet.clock()
        has_pod, config = bool(self._fleet.servers[server].available_engines), self._config
        if config.late_binding and has_pod and not isinstance(decision, Defer):
            decision = self._selector.schedule(context, DispatchMode.ESTIMATE)
        estimate = decision.planned if isinstance(decision, Defer) else decision
        prefill_seconds = estimate.prefill_seconds if isinstance(estimate, Dispatch) else 0.0
        item = self._queues.add(
            context,
            server,
            decision,
            config,
            sort_key=prefill_seconds + _AGING_RATE * entered_at,
            is_boosted=self._limiter.is_boosted(context),
            may_displace=self._is_enabled or not has_pod or bool(context.identity.tenant),
        )
        if not item.is_queued:
            yield item
            return
        kthena_metrics = self._metrics.kthena
        self._metrics.waiting[str(server),] += 1
        for metrics in kthena_metrics:
            metrics.record_enqueue(model)
        self._processor.schedule_cycle(item.queue)
        try:
            yield item
        finally:
            _withhold_headers(context, False)
            if item.is_queued:
                self._queues.remove(item)
                self._processor.schedule_cycle(item.queue)
            self._metrics.waiting[str(server),] -= 1
            seconds = self._fleet.clock() - entered_at
            context.queue_seconds += seconds
            for metrics in kthena_metrics:
                metrics.record_exit(model, seconds, is_dispatched=isinstance(item.result, Attempt))

    async def wait_for_dispatch(self, item: QueueItem) -> Attempt | None:
        """Return None as soon as the server has no pod. Raises `RouterError` on a rejection."""
        started_at = self._fleet.clock()
        while item.is_queued:
            backend = self._fleet.servers.get(item.queue.server)
            if not (backend and backend.available_engines):
                _withhold_headers(item.context, False)
                return None
            timeout = self._check_deadlines(item, backend, self._fleet.clock() - started_at)
            if item.is_queued:
                await item.sleep(max(timeout, MIN_TIMER_SECONDS))
        if isinstance(item.result, Exception):
            raise item.result
        item.result = item.result or self._dispatch_or_reject(item)
        return item.result

    async def wait_for_first_pod(self, item: QueueItem, held_since: float) -> bool:
        """Wait up to a second for a change. Return False if the request cannot be held here."""
        server, target = item.queue.server, item.context.target
        backend = self._fleet.servers.get(server)
        is_same_server = target and target.key == server and not target.is_external
        if not (is_same_server and backend and backend.hold_timeout):
            return False
        remaining = held_since + backend.hold_timeout - self._fleet.clock()
        if remaining <= 0:
            timeout = format_duration(backend.hold_timeout)
            cause = f"had no ready pod within its hold timeout ({timeout})"
            raise self._build_rejection(server, "hold_timeout", cause)
        await item.sleep(max(min(remaining, _RECHECK_INTERVAL), MIN_TIMER_SECONDS))
        return True

    async def wait_for_engine(self, context: RequestContext) -> None:
        """Pause a request that has a slot, while all its candidates are at `pod_limit`."""
        assert context.target is not None
        server, entered_at = context.target.key, self._fleet.clock()
        is_overdue = entered_at > context.started_at + self._config.max_wait
        if is_overdue and context.header_state is not HeaderState.SENT:
            raise self._build_timeout_error(server)
        self._metrics.waiting[str(server),] += 1
        try:
            await asyncio.sleep(_POLL_INTERVAL)
        finally:
            self._metrics.waiting[str(server),] -= 1
            context.queue_seconds += self._fleet.clock() - entered_at

    def notify_progress(self, server: Key) -> None:
        """The load of one of the server's pods has fallen."""
        if self._by_server and (queue := self._by_server.get(server)):
            self._processor.schedule_cycle(queue)

    def release(self, context: RequestContext) -> None:
        """Release the request's slot, if it has one."""
        if self._slots and context in self._slots:
            self.notify_progress(self._limiter.release_slot(context))

    @override
    def on_engine_observed(self, engine: Engine) -> None:
        self.on_load_decreased(engine)

    @override
    def on_load_decreased(self, engine: Engine) -> None:
        for backend in self._fleet.engines.get(engine, ()) if self._by_server else ():
            self.notify_progress(backend.key)

    @override
    def on_backend_changed(self, key: Key, backend: ServerBackend | None) -> None:
        servers = self._servers_with_hold
        (servers.add if backend and backend.hold_timeout else servers.discard)(key)
        if backend is not None:
            self._metrics.waiting[str(key),] += 0  # An autoscaler needs to read a 0.
        if queue := self._by_server.get(key):
            self._processor.schedule_cycle(queue)
            if not (backend and backend.available_engines):
                for item in queue.items:
                    item.wake()

    def _dispatch(self, context: RequestContext, mode: DispatchMode) -> Attempt | Defer | Saturated:
        limit = None if context.request.api is STORED_RESPONSE else self.pod_limit
        decision = self._selector.schedule(context, mode, limit)
        if isinstance(decision, Dispatch):
            return self._selector.commit(context, decision)
        return decision

    def _check_deadlines(self, item: QueueItem, backend: ServerBackend, waited: float) -> float:
        """Dispatch or reject an overdue item. Return the seconds until the next check."""
        context, max_wait = item.context, self._config.max_wait
        remaining = max_wait - waited
        # Once the headers are sent, a timeout can no longer be a 503, which clients retry.
        _withhold_headers(context, self._is_enabled and remaining > 0 and max_wait <= _MAX_SILENCE)
        if (until_due := min(remaining, (backend.timeout or math.inf) - waited)) > 0:
            return until_due
        is_only_deferred = False
        if self._limiter.has_capacity(backend):
            # With tenants, a request that is dispatched out of order would delay higher classes.
            if not context.identity.tenant:
                if self._processor.try_dispatch(item, DispatchMode.IMMEDIATE):
                    return 0.0
            elif not self._is_enabled:
                is_only_deferred = not isinstance(item.decision, Saturated)
        if remaining > 0:
            return remaining
        if is_only_deferred or context.header_state is HeaderState.SENT:
            return _RECHECK_INTERVAL
        raise self._build_timeout_error(backend.key)

    def _dispatch_or_reject(self, item: QueueItem) -> Attempt:
        """Handle an item without space in the queue: dispatch it, unless it would pass others."""
        context, server = item.context, item.queue.server
        backend = self._fleet.servers.get(server)
        if backend and self.has_capacity(backend) and not self._would_overtake(context, backend):
            result = self._dispatch(context, DispatchMode.IMMEDIATE)
            if isinstance(result, Attempt):
                self._limiter.acquire_slot(context, server)
                return result
        cause = "has no free capacity, and the queue is at queue.maxRequests or queue.maxBytes"
        raise self._build_rejection(server, "queue_full", cause)

    def _would_overtake(self, context: RequestContext, backend: ServerBackend) -> bool:
        """Whether the request could have been queued, and has a `low` backlog or competitors."""
        identity, queue = context.identity, self._by_server.get(backend.key)
        if not identity.tenant or context.request.reserved_bytes > self._config.max_bytes:
            return False
        if queue and identity.priority == "low":
            return True
        rank = PRIORITIES.index(identity.priority)
        return backend.tenants.has_other(identity.tenant, self._fleet.clock()) or any(
            flow.tenant != identity.tenant or flow.rank < rank
            for flow in (queue.items.iter_active_flows() if queue else ())
        )

    def _build_timeout_error(self, server: Key) -> RouterError:
        max_wait = format_duration(self._config.max_wait)
        cause = f"had no free capacity within queue.maxWait ({max_wait})"
        return self._build_rejection(server, "queue_timeout", cause)

    def _build_rejection(self, server: Key, code: str, cause: str) -> RouterError:
        self._metrics.rejections[str(server), code] += 1
        message = f"{code.replace('_', ' ')}: {format_server_name(server)} {cause}"
        return RouterError(503, code, message, error_type="scheduling")


def _withhold_headers(context: RequestContext, is_withheld: bool) -> None:
    context.set_header_state(HeaderState.WITHHELD if is_withheld else HeaderState.UNSENT)
