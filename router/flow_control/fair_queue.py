"""The dispatch order of the requests that wait for one server.

This is start-time fair queueing with tokens as the cost. Each tenant has a service count, and the
lowest goes next. A tenant that was idle starts from the count of the last one served, so it neither
accumulates credit nor pays for what it used while the queue was empty.
"""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class FlowEntry[T](NamedTuple):
    """Within a flow, entries are dispatched in ascending order."""

    is_unboosted: bool
    sort_key: float
    sequence: int
    item: T
    size: int
    cost: float


@dataclass(slots=True, eq=False)
class Flow[T]:
    """The queued requests of one tenant in one priority class."""

    rank: int
    tenant: str
    service: float = 0.0
    total_size: int = 0
    by_arrival: dict[T, FlowEntry[T]] = field(default_factory=dict)
    sorted_entries: list[FlowEntry[T]] = field(default_factory=list)
    heap_sequence: int = -1
    """Of its current heap entry. Its other entries are stale, and are skipped."""

    def __len__(self) -> int:
        return len(self.sorted_entries)

    def get_newest(self) -> T:
        return next(reversed(self.by_arrival))


class FairQueue[T]:
    """A lower rank always goes first. Within a rank, tenants share by the service charged."""

    def __init__(self) -> None:
        self._flows: dict[tuple[int, str], Flow[T]] = {}
        self._flow_by_item: dict[T, Flow[T]] = {}
        self._heap: list[tuple[int, float, int, Flow[T]]] = []
        self._virtual_times: dict[int, float] = {}
        self._sequence = itertools.count()
        self._prune_threshold = 64

    def __len__(self) -> int:
        return len(self._flow_by_item)

    def __iter__(self) -> Iterator[T]:
        """Iterate in order of arrival."""
        return iter(self._flow_by_item)

    def iter_active_flows(self) -> Iterator[Flow[T]]:
        return (flow for flow in self._flows.values() if flow)

    def get_flow(self, rank: int, tenant: str) -> Flow[T]:
        flow = self._flows.get((rank, tenant))
        if flow is None:
            if len(self._flows) >= self._prune_threshold:
                self._prune_idle_flows()
            flow = self._flows[rank, tenant] = Flow(rank, tenant)
        return flow

    def add(
        self,
        item: T,
        rank: int,
        tenant: str,
        *,
        size: int,
        cost: float,
        sort_key: float = 0.0,
        is_boosted: bool = False,
    ) -> None:
        """`size` is in bytes, and `cost` is what `dequeue` will charge."""
        flow = self.get_flow(rank, tenant)
        was_idle = not flow
        entry = FlowEntry(not is_boosted, sort_key, next(self._sequence), item, size, cost)
        flow.by_arrival[item] = entry
        insort(flow.sorted_entries, entry)
        flow.total_size += size
        self._flow_by_item[item] = flow
        if was_idle:
            flow.service = max(flow.service, self._virtual_times.get(rank, 0.0))
            self._push_flow(flow)

    def remove(self, item: T) -> None:
        flow = self._flow_by_item.pop(item)
        entry = flow.by_arrival.pop(item)
        del flow.sorted_entries[bisect_left(flow.sorted_entries, entry[:3])]
        flow.total_size -= entry.size

    def iter_in_dispatch_order(self, limit: int) -> Iterator[T]:
        """Yield the first `limit` items. Each may be dequeued or removed when it is yielded."""
        heap, first_sequence = self._heap.copy(), next(self._sequence)
        remaining: dict[Flow[T], list[FlowEntry[T]]] = {}
        while heap and limit:
            rank, service, sequence, flow = heapq.heappop(heap)
            if sequence < first_sequence:
                if not flow or sequence != flow.heap_sequence:
                    continue
                remaining[flow] = flow.sorted_entries[limit - 1 :: -1]
            entry, limit = remaining[flow].pop(), limit - 1
            if remaining[flow]:
                heapq.heappush(heap, (rank, service + entry.cost, next(self._sequence), flow))
            yield entry.item

    def dequeue(self, item: T) -> None:
        """Remove `item`, and charge its tenant."""
        flow, times = self._flow_by_item[item], self._virtual_times
        cost = flow.by_arrival[item].cost
        times[flow.rank] = max(flow.service, times.get(flow.rank, 0.0))
        self.remove(item)
        self.charge(flow.rank, flow.tenant, cost)

    def charge(self, rank: int, tenant: str, cost: float) -> None:
        flow = self.get_flow(rank, tenant)
        flow.service += cost
        if flow:
            self._push_flow(flow)

    def _push_flow(self, flow: Flow[T]) -> None:
        flow.heap_sequence = next(self._sequence)
        heapq.heappush(self._heap, (flow.rank, flow.service, flow.heap_sequence, flow))
        if len(self._heap) > 2 * len(self._flows) + 64:
            self._heap = [e for e in self._heap if e[3] and e[2] == e[3].heap_sequence]
            heapq.heapify(self._heap)

    def _prune_idle_flows(self) -> None:
        """Drop the empty flows that are not ahead of the virtual time, since they hold no state."""
        self._flows = {
            key: flow
            for key, flow in self._flows.items()
            if flow or flow.service > self._virtual_times.get(flow.rank, 0.0)
        }
        self._prune_threshold = 2 * len(self._flows) + 64
