"""Cooperative time slicing, for background work that shares the event loop with requests."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from time import perf_counter

_SLICE_SECONDS = 0.001


class TimeSlicer:
    """Slices by elapsed time and not by item count, since items differ widely in cost."""

    def __init__(self) -> None:
        self._deadline = perf_counter() + _SLICE_SECONDS

    async def yield_if_due(self) -> None:
        """Yield to the event loop if the current slice has ended."""
        if perf_counter() >= self._deadline:
            await asyncio.sleep(0)
            self._deadline = perf_counter() + _SLICE_SECONDS


async def iter_time_sliced[T](items: Iterable[T]) -> AsyncIterator[T]:
    """Iterate over `items`, yielding to the event loop between time slices."""
    slicer = TimeSlicer()
    for item in items:
        await slicer.yield_if_due()
        yield item
