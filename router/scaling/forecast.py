"""Converts recent demand rates to a number of pods.

An HPA holds the highest value of its stabilization window, so every random peak costs pods. A
change therefore counts only to the extent that it exceeds the noise of random arrivals.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from router.scaling.capacity import RequestCost
from router.scaling.history import PERIOD_SECONDS, SHORT_WINDOW_SECONDS, DemandRate

# A change of this many standard deviations is significant.
_SIGNIFICANT_DEVIATIONS = 3.0
# A backlog should drain within this time after its pods are ready.
_DRAIN_SECONDS = 120.0


def estimate_pods_for_arrivals(
    rates: Sequence[DemandRate], cost: RequestCost, horizon: float
) -> float:
    """Return the pods for the current rate and its growth over `horizon` seconds."""
    *earlier, newest = periods = [_compute_pods(rate, cost) for rate in rates]
    noise = _compute_standard_deviation(rates[-1], cost, PERIOD_SECONDS)
    if earlier and abs(newest - earlier[0]) > _SIGNIFICANT_DEVIATIONS * noise:
        # The trend is the part common to both changes, so a step or a burst yields none.
        trend = median((0.0, *(after - before for before, after in pairwise(periods))))
        return max(newest + trend / 2, newest / 2) + max(trend, 0.0) * horizon / PERIOD_SECONDS
    return min(max(fmean(periods), newest - noise), newest + noise)


def estimate_pods_for_spike(
    rates: Sequence[DemandRate], latest: DemandRate, cost: RequestCost
) -> float:
    """Return the pods for the `latest` rate if it is significantly above `rates`, else 0."""
    pods, mean_pods = (
        _compute_pods(latest, cost),
        fmean(_compute_pods(rate, cost) for rate in rates),
    )
    deviation = _compute_standard_deviation(latest, cost, SHORT_WINDOW_SECONDS)
    return pods if pods - mean_pods > _SIGNIFICANT_DEVIATIONS * deviation else 0.0


def estimate_pods_for_backlog(
    open_count: int, prompt_tokens: float, rate: DemandRate, cost: RequestCost, duration: float
) -> float:
    """Return the pods for the open requests in excess of `rate` times `duration`."""
    excess = max(open_count - rate.requests * duration, 0.0) / max(duration, _DRAIN_SECONDS)
    return _compute_pods(DemandRate(excess, excess * prompt_tokens), cost)


def _compute_pods(rate: DemandRate, cost: RequestCost) -> float:
    """Decode time includes interruptions by prefill, so take the maximum rather than the sum."""
    return max(rate.tokens * cost.per_token, rate.requests * cost.per_request)


def _compute_standard_deviation(rate: DemandRate, cost: RequestCost, seconds: float) -> float:
    if rate.tokens * cost.per_token > rate.requests * cost.per_request:
        return cost.per_token * math.sqrt(rate.squares / seconds)
    return cost.per_request * math.sqrt(rate.requests / seconds)
