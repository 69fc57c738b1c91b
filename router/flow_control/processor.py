"""The dispatch cycle: it goes through a queue in order, and dispatches each request that is due."""

import asyncio
import math

from router.clock import Clock
from router.context import RequestContext
from router.engines.backend import ServerBackend
from router.engines.fleet import Fleet
from router.engines.prefix_index import MAX_FULL_SCAN_ENGINES
from router.flow_control.config import QueueConfig
from router.flow_control.queues import QueueItem, QueueRegistry, ServerQueue
from router.flow_control.saturation import ConcurrencyLimiter
from router.scheduling.planned_load import NO_PLANNED_LOAD, PlannedLoad
from router.scheduling.result import Defer, Dispatch
from router.selection.selector import DispatchMode, EngineSelector

MIN_TIMER_SECONDS = 0.001
_MAX_TIMER_SECONDS = 0.25  # No event marks the end of an overloaded pod's backoff.
_HORIZON = 64  # The items that one cycle schedules.
# In a large fleet, events come faster than cycles can run. So the next cycle waits this long for
# each pick that dispatched nothing, which is several times the cost of a pick.
_PAUSE_PER_PICK = 0.0002
_PAUSE_PER_SCANNED_ITEM = 0.000005


class QueueProcessor:
    def __init__(
        self,
        fleet: Fleet,
        selector: EngineSelector,
        queues: QueueRegistry,
        limiter: ConcurrencyLimiter,
    ) -> None:
        self._fleet = fleet
        self._clock: Clock = fleet.clock
        self._selector = selector
        self._queues = queues
        self._limiter = limiter
        self._pick_offset = 0

    def schedule_cycle(self, queue: ServerQueue) -> None:
        if queue.timer is not None:
            queue.timer.cancel()
        if not queue.is_cycle_scheduled:
            queue.is_cycle_scheduled = True
            loop, delay = asyncio.get_running_loop(), queue.earliest_cycle_at - self._clock()
            if delay > 0:
                loop.call_later(delay, self._run_cycle, queue)
            else:
                loop.call_soon(self._run_cycle, queue)

    def try_dispatch(
        self, item: QueueItem, mode: DispatchMode, planned: PlannedLoad = NO_PLANNED_LOAD
    ) -> bool:
        """Return whether `item` has left the queue. An error is raised in the request's task."""
        context, limit = item.context, self._limiter.config.pod_limit
        try:
            item.decision = decision = self._selector.schedule(context, mode, limit, planned)
            if isinstance(decision, Dispatch):
                self._queues.remove(item, self._selector.commit(context, decision))
                self._limiter.acquire_slot(context, item.queue.server, item)
                planned.add_committed(decision)
        except Exception as error:
            self._queues.remove(item, error)
        return not item.is_queued

    def _run_cycle(self, queue: ServerQueue) -> None:
        queue.is_cycle_scheduled = False
        backend, config = self._fleet.servers.get(queue.server), self._limiter.config
        if not (queue.items and backend and backend.available_engines):
            return
        engines = backend.prefill_engines or backend.available_engines
        planned = PlannedLoad(self._pick_offset)
        dispatch_count, min_delay, pause = 0, math.inf, 0.0
        waiting: list[QueueItem] = []
        for item in queue.items.iter_in_dispatch_order(_HORIZON):
            if len(planned.loads) == len(engines) or not self._limiter.has_capacity(
                backend, planned
            ):
                break
            if self.try_dispatch(item, get_dispatch_mode(item.context, config), planned):
                dispatch_count += 1
                continue
            waiting.append(item)
            if isinstance(item.decision, Defer):
                planned.add_deferred(item.decision)
                min_delay = min(min_delay, item.decision.delay)
        self._pick_offset = planned.pick_offset
        is_truncated = len(waiting) == _HORIZON < len(queue.items)
        if is_truncated and not all(engine.load.pending_prefill_tokens for engine in engines):
            if waiting[0].context.identity.tenant:
                pause = _PAUSE_PER_SCANNED_ITEM * len(queue.items)
            dispatch_count += self._feed_idle_engines(queue, backend, waiting)
        if len(engines) > MAX_FULL_SCAN_ENGINES:
            pause += _PAUSE_PER_PICK * sum(item.is_queued for item in waiting)
        queue.earliest_cycle_at = self._clock() + pause
        if dispatch_count and dispatch_count + len(waiting) >= _HORIZON:
            self.schedule_cycle(queue)
        elif queue.items:
            delay = min(max(min_delay, pause, MIN_TIMER_SECONDS), _MAX_TIMER_SECONDS)
            queue.timer = asyncio.get_running_loop().call_later(delay, self._run_cycle, queue)

    def _feed_idle_engines(
        self, queue: ServerQueue, backend: ServerBackend, waiting: list[QueueItem]
    ) -> int:
        """Dispatch to idle engines that no item of `waiting` chose. Return the dispatch count.

        Without tenants, `waiting` is dispatched early. With them, that would delay higher
        classes, so items past `_HORIZON` are tried instead.
        """
        mode, items = DispatchMode.IMMEDIATE, waiting
        if waiting[0].context.identity.tenant:
            items = _find_dissimilar_items(queue, waiting)
            if self._limiter.config.late_binding:
                mode = DispatchMode.DEFERRABLE
        return sum(
            self._limiter.has_capacity(backend) and self.try_dispatch(i, mode) for i in items
        )


def get_dispatch_mode(context: RequestContext, config: QueueConfig) -> DispatchMode:
    """A retry is never deferred."""
    may_defer = config.late_binding and context.rule is not None and not context.attempts
    if may_defer and context.request.api.runs_model:
        return DispatchMode.DEFERRABLE
    return DispatchMode.IMMEDIATE


def _find_dissimilar_items(queue: ServerQueue, waiting: list[QueueItem]) -> list[QueueItem]:
    """Return the first item of each placement key not in `waiting`, the highest class first."""
    waiting_keys = set(map(_get_placement_key, waiting))
    first_items: dict[object, QueueItem] = {}
    for item in queue.items:
        key = _get_placement_key(item)
        if key not in waiting_keys and item.rank < first_items.setdefault(key, item).rank:
            first_items[key] = item
    return sorted(first_items.values(), key=lambda item: item.rank)[:_HORIZON]


def _get_placement_key(item: QueueItem) -> object:
    """Items with equal keys can go to the same engines."""
    decision = item.decision.planned if isinstance(item.decision, Defer) else item.decision
    sticky_engine = (
        decision.engine if isinstance(decision, Dispatch) and decision.is_sticky else None
    )
    return item.context.request.model, item.context.pinned_engine, sticky_engine
