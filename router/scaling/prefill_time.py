"""Estimates the prefill time of a request from the engines' own TTFT histograms.

A unary response shows the router only its total time, which rarely separates prefill from decode.
"""

import math
from collections.abc import Sequence

from router.engines.engine import Engine
from router.protocol.engine_metrics import SumAndCount

_MIN_PREFILL_SHARE = 0.25
"""Of the TTFT. Chunked prefill lengthens steps, so subtracting one step could leave nothing."""


class HistogramPrefillEstimator:
    def __init__(self) -> None:
        self._histograms: dict[int, SumAndCount] = {}
        """By engine number, the TTFT histogram's sum and count at the last update."""
        self._updated_at = 0.0
        self._request_count = self._ttft_seconds = self._step_seconds = self._rank_seconds = 0.0

    def update(self, engines: Sequence[Engine], decay: float, now: float) -> None:
        """Add the requests since the last update. Earlier ones are weighted by `decay`."""
        previous, self._histograms = self._histograms, {}
        request_count = ttft_seconds = step_seconds = rank_count = 0.0
        for engine in engines:
            if (histogram := engine.metrics.latest.ttft) is None:
                continue
            self._histograms[engine.number] = histogram
            before = previous.get(engine.number)
            if (
                before is None
                or histogram.event_count < before.event_count
                or histogram.total < before.total
            ):
                continue  # The engine is new, or has restarted.
            count = histogram.event_count - before.event_count
            request_count += count
            ttft_seconds += histogram.total - before.total
            step_seconds += count * (engine.metrics.tpot_seconds or 0.0)
            rank_count += engine.metrics.latest.rank_count
        if request_count:
            self._request_count = self._request_count * decay + request_count
            self._ttft_seconds = self._ttft_seconds * decay + ttft_seconds
            self._step_seconds = self._step_seconds * decay + step_seconds
            self._rank_seconds *= decay
        self._rank_seconds += rank_count * (now - self._updated_at)
        self._updated_at = now

    def estimate_seconds(self) -> float | None:
        """Return the mean time without queueing, or None if no engine has reported a TTFT."""
        if not (self._request_count and self._rank_seconds):
            return None
        # A request first waits for the step in progress, however short its prompt is.
        seconds = max(
            self._ttft_seconds - self._step_seconds, _MIN_PREFILL_SHARE * self._ttft_seconds
        )
        # Solve the M/D/1 queue's mean occupancy for its utilization, which is always below 1.
        occupancy = seconds / self._rank_seconds
        utilization = 1 + occupancy - math.hypot(1, occupancy)
        return utilization * self._rank_seconds / self._request_count
