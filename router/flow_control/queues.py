"""The queued requests: one queue for each server, under one limit on their number and bytes.

At the limit, the largest flow loses a request. If the new request were rejected instead, a tenant
could lock out all others by keeping the queue full.
"""

import asyncio
from dataclasses import dataclass, field

from datastore.meta import Key
from router.clock import Clock
from router.context import Attempt, RequestContext
from router.flow_control.config import QueueConfig
from router.flow_control.fair_queue import FairQueue, Flow
from router.protocol.identity import PRIORITIES
from router.scheduling.result import SchedulingResult

_SEARCH_INTERVAL = 0.02  # The search for the largest flow is linear in the number of flows.


@dataclass(slots=True, eq=False)
class ServerQueue:
    server: Key
    items: FairQueue[QueueItem] = field(default_factory=FairQueue)
    is_cycle_scheduled: bool = False
    earliest_cycle_at: float = 0.0
    timer: asyncio.TimerHandle | None = None


class QueueItem:
    def __init__(
        self, context: RequestContext, queue: ServerQueue, decision: SchedulingResult, cost: float
    ) -> None:
        self.context = context
        self.queue = queue
        self.decision = decision
        """The scheduler's latest."""
        self.rank = PRIORITIES.index(context.identity.priority)
        self.size = context.request.reserved_bytes
        self.cost = cost
        """What its tenant is charged at dispatch. The remainder follows with its usage."""
        self.is_queued = False
        self.result: Attempt | Exception | None = None
        """An item that is not queued and has no result was displaced, or never had space."""
        self._wakeup = asyncio.Event()

    def wake(self) -> None:
        self._wakeup.set()

    async def sleep(self, seconds: float) -> None:
        """Return after `seconds`, or at the next `wake`."""
        self._wakeup.clear()
        timer = asyncio.get_running_loop().call_later(seconds, self._wakeup.set)
        try:
            await self._wakeup.wait()
        finally:
            timer.cancel()


class QueueRegistry:
    def __init__(self, clock: Clock) -> None:
        self.by_server: dict[Key, ServerQueue] = {}
        """A server has a queue only while that is not empty."""
        self._clock = clock
        self._item_count = 0
        self._total_size = 0
        self._largest_flow: Flow[QueueItem] | None = None
        self._next_search_at = 0.0

    def add(
        self,
        context: RequestContext,
        server: Key,
        decision: SchedulingResult,
        config: QueueConfig,
        *,
        sort_key: float = 0.0,
        is_boosted: bool = False,
        may_displace: bool = False,
    ) -> QueueItem:
        """Return an item, which is not queued if there is no space and none can be displaced."""
        cost = config.compute_cost(context.request.prompt.token_count, 0)
        queue, tenant = self.by_server.get(server) or ServerQueue(server), context.identity.tenant
        item = QueueItem(context, queue, decision, cost)
        flow = queue.items.get_flow(item.rank, tenant)
        own_usage = item.rank, _compute_share(len(flow) + 1, flow.total_size + item.size, config)
        if item.size > config.max_bytes:
            return item
        while _compute_share(self._item_count + 1, self._total_size + item.size, config) > 1:
            largest = self._find_largest_flow(config) if may_displace else None
            if not largest or _get_usage(largest, config) <= own_usage:
                return item
            self.remove(largest.get_newest())
        self.by_server[server] = queue
        queue.items.add(
            item,
            item.rank,
            tenant,
            size=item.size,
            cost=cost,
            sort_key=sort_key,
            is_boosted=is_boosted,
        )
        item.is_queued = True
        self._item_count += 1
        self._total_size += item.size
        return item

    def remove(self, item: QueueItem, result: Attempt | Exception | None = None) -> None:
        """Remove `item` if it is queued. If `result` is an attempt, its tenant is charged."""
        if not item.is_queued:
            return
        queue, item.is_queued, item.result = item.queue, False, result
        (queue.items.dequeue if isinstance(result, Attempt) else queue.items.remove)(item)
        self._item_count -= 1
        self._total_size -= item.size
        if not queue.items:
            del self.by_server[queue.server]
        item.wake()

    def _find_largest_flow(self, config: QueueConfig) -> Flow[QueueItem] | None:
        """Search the lowest priority class that has a flow."""
        now = self._clock()
        if not self._largest_flow or now >= self._next_search_at:
            flows = [
                f for queue in self.by_server.values() for f in queue.items.iter_active_flows()
            ]
            self._largest_flow = max(flows, key=lambda f: _get_usage(f, config), default=None)
            self._next_search_at = now + (_SEARCH_INTERVAL if len(flows) > 100 else 0)
        return self._largest_flow


def _get_usage(flow: Flow[QueueItem], config: QueueConfig) -> tuple[int, float]:
    return flow.rank, _compute_share(len(flow), flow.total_size, config)


def _compute_share(item_count: int, size: int, config: QueueConfig) -> float:
    """Return the larger of the shares of the two limits."""
    return max(item_count / config.max_requests, size / config.max_bytes)
