"""An engine's latency relative to that of its peers."""

import math
from collections.abc import Sequence
from typing import Final

from router.engines.corroboration import AnomalyStreak

# Differences of a few milliseconds per request come from the network and the router's event loop.
_JITTER_SECONDS: Final = 0.005
_MAX_RATIO: Final = 8.0
# A sample is capped at this multiple of the previous one. It takes two in a row to mark an engine
# as slow, so one stall, or one client that stopped reading, does not.
_MAX_SAMPLE_GROWTH: Final = 3.0
# An engine with this multiple of the lowest ratio is marked as slow. Two consecutive samples that
# are nearer to the fastest engine's than to its own show that its samples are outdated, as after a
# warm-up.
_SLOW_RATIO: Final = 1.25
_MAX_RETEST_ROUNDS: Final = 8


class RelativeLatency:
    """Sums of time and work. `ratio` is 1 for an average engine, and 2 at half the speed."""

    def __init__(self) -> None:
        self.sample_count = self.seconds = self.work = self._recovery_threshold = (
            self._fixed_work
        ) = 0.0
        self._fast_sample_count = 0
        self.ratio = 1.0
        self.outliers = AnomalyStreak()
        """The current streak of samples that were far slower than expected."""
        self._last_sample: tuple[float, float] | None = None

    @property
    def is_outdated(self) -> bool:
        return self._fast_sample_count >= 2

    @property
    def rounds_to_retest(self) -> float:
        """Rounds for which to avoid it while it is idle and slow. It grows with the samples."""
        if not self._recovery_threshold:
            return math.inf
        return 0 if self._fast_sample_count else min(self.sample_count, _MAX_RETEST_ROUNDS)

    def add_sample(self, seconds: float, work: float) -> float:
        """Record a sample, and return `seconds` after capping. `work` must be above 0."""
        is_fast = seconds < self._recovery_threshold * (work + self._fixed_work)
        self._fast_sample_count = self._fast_sample_count + 1 if is_fast else 0
        last, self._last_sample = self._last_sample, (seconds, work)
        if last is not None:
            seconds = min(seconds, _MAX_SAMPLE_GROWTH * last[0] * max(work / last[1], 1.0))
            self.sample_count += 1
            self.seconds += seconds
            self.work += work
        return seconds


def update_latency_ratios(
    latencies: Sequence[RelativeLatency], fixed_work: float, decay: float
) -> None:
    """Set each `ratio`, then multiply the sums by `decay`.

    Every sample is assumed to include `fixed_work`. The samples of an engine that is avoided for
    being slow decay, so its ratio returns to the average and it is tried again.
    """
    for latency in latencies:
        if latency.is_outdated:
            latency.sample_count = latency.seconds = latency.work = 0.0
            latency._fast_sample_count = 0
    samples = sum(latency.sample_count for latency in latencies)
    seconds = sum(latency.seconds for latency in latencies)
    work = sum(latency.work for latency in latencies) + fixed_work * samples
    for latency in latencies:
        latency.ratio = 1.0
        if latency.sample_count >= 1 and seconds > 0 and work > 0:
            expected = (latency.work + fixed_work * latency.sample_count) * seconds / work
            prior_seconds = seconds / samples + _JITTER_SECONDS * latency.sample_count
            ratio = (latency.seconds + prior_seconds) / (expected + prior_seconds)
            # Equal engines must get exactly equal ratios, or noise would decide placement.
            if abs(math.log(ratio)) > 0.05 + 0.4 / math.sqrt(latency.sample_count):
                latency.ratio = min(max(ratio, 1 / _MAX_RATIO), _MAX_RATIO)
        latency.sample_count *= decay
        latency.seconds *= decay
        latency.work *= decay
    fastest = min((latency.ratio for latency in latencies), default=1.0)
    for latency in latencies:
        is_slow = latency.sample_count and latency.ratio > _SLOW_RATIO * fastest
        latency._recovery_threshold = (
            math.sqrt(latency.ratio * fastest) * seconds / work if is_slow else 0.0
        )
        latency._fixed_work = fixed_work
