"""An engine's cumulative counters and histograms, for its `/metrics`."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

LATENCY_BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80)


@dataclass(slots=True)
class LatencyHistogram:
    counts: Counter[int] = field(default_factory=Counter)  # by index into LATENCY_BOUNDS
    sum: float = 0.0

    def observe(self, seconds: float, count: int) -> None:
        self.counts[bisect_left(LATENCY_BOUNDS, seconds)] += count
        self.sum += seconds * count


@dataclass(slots=True)
class EngineCounters:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token: LatencyHistogram = field(default_factory=LatencyHistogram)
    inter_token: LatencyHistogram = field(default_factory=LatencyHistogram)
