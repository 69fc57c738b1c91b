"""A backend's demand over the last minutes, sampled at each scrape."""

from bisect import bisect_left
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from router.engines.demand import Demand

PERIOD_SECONDS = 60.0
_PERIOD_COUNT = 3
SHORT_WINDOW_SECONDS = 20.0
_MIN_SAMPLE_INTERVAL = 5.0

_Totals = tuple[float, ...]


class DemandRate(NamedTuple):
    """The increase per second of a `Demand`'s totals."""

    requests: float
    tokens: float
    squares: float = 0.0


class DemandHistory:
    def __init__(self, demand: Demand, now: float) -> None:
        self.started_at = now
        self._demand = demand
        self._samples = [(now, self._read_totals())]

    def get_period_rates(self, now: float) -> list[DemandRate]:
        """Return the rates of the last periods, oldest first. Until all have passed, only one."""
        samples, totals, age = self._samples, self._read_totals(), now - self.started_at
        while len(samples) > 1 and samples[1][0] <= now - _PERIOD_COUNT * PERIOD_SECONDS:
            del samples[0]
        if totals == samples[0][1] == samples[-1][1]:  # Idle, as most of many servers are.
            self._samples = [(now, totals)]
            return [DemandRate(0.0, 0.0)]
        if now >= samples[-1][0] + _MIN_SAMPLE_INTERVAL:
            samples.append((now, totals))
        period_count = _PERIOD_COUNT if age >= _PERIOD_COUNT * PERIOD_SECONDS else 1
        boundaries = (now - n * PERIOD_SECONDS for n in range(period_count, 0, -1))
        boundary_totals = [*map(self._interpolate_totals, boundaries), totals]
        # A few requests do not define a rate.
        seconds = min(max(age, SHORT_WINDOW_SECONDS), PERIOD_SECONDS)
        return [
            _compute_rate(before, after, seconds) for before, after in pairwise(boundary_totals)
        ]

    def get_short_window_rate(self, now: float) -> DemandRate:
        """Return the rate over `SHORT_WINDOW_SECONDS`. Call `get_period_rates` first."""
        start_totals = self._interpolate_totals(now - SHORT_WINDOW_SECONDS)
        return _compute_rate(start_totals, self._read_totals(), SHORT_WINDOW_SECONDS)

    def _read_totals(self) -> _Totals:
        demand = self._demand
        return demand.request_count, demand.prompt_tokens, demand.squared_prompt_tokens

    def _interpolate_totals(self, time: float) -> _Totals:
        index = bisect_left(self._samples, time, key=itemgetter(0))
        if not index:
            return self._samples[0][1]
        (start, before), (end, after) = self._samples[index - 1 : index + 1]
        fraction = (time - start) / (end - start)
        return tuple(a + fraction * (b - a) for a, b in zip(before, after, strict=True))


def _compute_rate(before: _Totals, after: _Totals, seconds: float) -> DemandRate:
    return DemandRate(*(max(b - a, 0.0) / seconds for a, b in zip(before, after, strict=True)))
