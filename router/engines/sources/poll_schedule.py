"""Computes each engine's poll period, so that the total poll rate is bounded."""

from collections.abc import Hashable

POLLS_PER_INTERVAL = 120
# Up to this many engines are all polled at every interval.
_MAX_SMALL_FLEET_SIZE = 50
# In a larger fleet, the period of an idle engine is this multiple of a busy one's.
_IDLE_PERIOD_FACTOR = 4


class PollSchedule:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._busy: set[Hashable] = set()
        self._idle: set[Hashable] = set()

    @property
    def is_large_fleet(self) -> bool:
        return len(self._busy) + len(self._idle) > _MAX_SMALL_FLEET_SIZE

    def set_busy(self, engine: Hashable, *, busy: bool) -> None:
        self.remove(engine)
        (self._busy if busy else self._idle).add(engine)

    def remove(self, engine: Hashable) -> None:
        self._busy.discard(engine)
        self._idle.discard(engine)

    def get_period(self, engine: Hashable) -> float:
        """Return the seconds between two polls of `engine`."""
        if not self.is_large_fleet:
            return self._interval
        demand = len(self._busy) + len(self._idle) / _IDLE_PERIOD_FACTOR
        period = self._interval * max(demand / POLLS_PER_INTERVAL, 1.0)
        return period if engine in self._busy else period * _IDLE_PERIOD_FACTOR
