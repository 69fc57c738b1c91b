"""Callbacks that run lazily, when the caller next looks. That costs less than event loop timers."""

import heapq
from collections.abc import Callable
from itertools import count


class TimerHeap:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Callable[[float], None]]] = []
        self._sequence = count()

    def add(self, due_at: float, callback: Callable[[float], None]) -> None:
        heapq.heappush(self._heap, (due_at, next(self._sequence), callback))

    def run_due_callbacks(self, now: float) -> None:
        """Each callback gets the time at which it was due."""
        while self._heap and self._heap[0][0] <= now:
            due_at, _, callback = heapq.heappop(self._heap)
            callback(due_at)
