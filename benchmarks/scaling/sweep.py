"""The search for a signal's best threshold."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from operator import attrgetter

from benchmarks.scaling.loop import ScalingResult

# Per pod. At the lowest queue threshold, one waiting request scales to `MAX_REPLICAS`.
THRESHOLDS = {
    "queue": [2.0**n for n in range(-6, 2)],
    "in_flight": [round(8 * 2 ** (n / 6), 1) for n in range(23)],
}


class ThresholdSweep:
    def __init__(
        self, thresholds: Sequence[float], run: Callable[[float], ScalingResult | None]
    ) -> None:
        self.results: dict[float, ScalingResult | None] = {}
        self._thresholds = thresholds
        self._run = run

    def _bisect(self, attainment: float) -> int:
        """Return the index of the first threshold that misses `attainment`, running as needed."""
        return bisect_left(
            self._thresholds,
            True,
            key=lambda threshold: self._misses_attainment(threshold, attainment),
        )

    def refine(self, attainment: float) -> None:
        """Bisect, then try two thresholds in the last interval, where the cheapest likely is."""
        if 0 < (index := self._bisect(attainment)) < len(self._thresholds):
            low, high = self._thresholds[index - 1 : index + 1]
            for fraction in (1 / 3, 2 / 3):
                self._misses_attainment(float(f"{low + fraction * (high - low):.2g}"), attainment)

    def get_cheapest(self, attainment: float) -> ScalingResult | None:
        """Return the cheapest of all runs that reach `attainment`. Cost is not monotonic."""
        passing = (r for r in self.results.values() if r and r.ttft_attainment >= attainment)
        return min(passing, key=attrgetter("pod_seconds"), default=None)

    def _misses_attainment(self, threshold: float, attainment: float) -> bool:
        if threshold not in self.results:
            self.results[threshold] = self._run(threshold)
        result = self.results[threshold]
        return result is None or result.ttft_attainment < attainment
