"""Estimates a request's cost to the pods of one role, from their latency model and metrics.

The estimate is kept while the role has no pod, so a server that scales from zero is sized by its
history.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from datastore.server import PDRole
from router.engines.engine import Engine
from router.engines.prefix_index import MAX_FULL_SCAN_ENGINES
from router.scaling.prefill_time import HistogramPrefillEstimator
from router.scheduling.cost import KV_PRESSURE_THRESHOLD
from router.scheduling.latency_model import HALF_BATCH, LatencyModel

# Pods per pod that prefill would keep busy, plus a term in the square root of the pod count, since
# a request is less likely to find an idle pod in a small pool.
_HEADROOM = 1.15
_SMALL_POOL_HEADROOM = 0.6
# A larger batch adds little throughput, and makes every token slower.
_MAX_TARGET_BATCH = 80.0
# The target utilization of a hard limit on sequences.
_TARGET_SLOT_UTILIZATION = 0.7
# Requests queue for prefill at any batch size, but for a sequence limit always at the same one.
# This many observations at the peak size indicate a limit.
_MIN_LIMIT_OBSERVATIONS = 4
# Prefill interrupts decoding, so under overload TPOT is many times what it will be with enough
# pods. The planned step time takes at least this many seconds to double.
_STEP_DOUBLING_SECONDS = 300.0
# A latency model follows the last hundred requests, which is too noisy to scale by.
_SMOOTHING_SECONDS = 120.0
_UPDATE_INTERVAL = 5.0


class RequestCost(NamedTuple):
    """Pod-seconds, including headroom."""

    per_token: float
    """Per prompt token, averaged over cached and uncached tokens."""
    per_request: float
    decode: float
    """The decode time of a response at the target batch size."""


class CapacityModel:
    def __init__(self, role: PDRole | None) -> None:
        self._role = role
        self._cost: RequestCost | None = None
        self._first_estimate_at = self._updated_at = 0.0
        self._step_seconds = self._running = self._kv_usage = self._peak_running = 0.0
        self._queued_at_peak = 0
        self._rank_count = 1
        self._prefill_time = HistogramPrefillEstimator()

    def estimate_cost(
        self, engines: Sequence[Engine], model: LatencyModel, max_in_flight: int | None, now: float
    ) -> RequestCost | None:
        """Return None while unknown. `max_in_flight` is the queue's limit per pod."""
        if not (model.mean_prompt_tokens if self._role == "prefill" else model.mean_output_tokens):
            # Without pods, use the latency model's initial values, or none would ever be started.
            # Likewise use the prefill speed alone if clients disconnect before any response ends.
            if engines and not model.is_fitted_on_streams:
                return None
            return self._compute_cost(model, len(engines) or 1, max_in_flight)
        if self._cost is None:
            self._first_estimate_at = self._updated_at = now
        elif now < self._updated_at + _UPDATE_INTERVAL:
            return self._cost
        elapsed, self._updated_at = min(now - self._updated_at, _STEP_DOUBLING_SECONDS), now
        sampled, decay = engines[:MAX_FULL_SCAN_ENGINES], math.exp(-elapsed / _SMOOTHING_SECONDS)
        self._observe_engines(sampled, decay)
        self._prefill_time.update(sampled, decay, now)
        if model.mean_output_tokens:
            max_step = (self._step_seconds or math.inf) * 2 ** (elapsed / _STEP_DOUBLING_SECONDS)
            self._step_seconds = min(model.mean_decode_cost / model.mean_output_tokens, max_step)
        cost = self._compute_cost(model, len(engines) or 1, max_in_flight)
        if self._cost is not None:
            weight = min(elapsed / min(now - self._first_estimate_at, _SMOOTHING_SECONDS), 1.0)
            cost = RequestCost(
                *(old + weight * (new - old) for old, new in zip(self._cost, cost, strict=True))
            )
        self._cost = cost
        return cost

    def _compute_cost(
        self, model: LatencyModel, pod_count: int, max_in_flight: int | None
    ) -> RequestCost:
        batch = self._get_target_batch(max_in_flight)
        per_token = decode = 0.0
        if self._role != "decode":
            mean_prompt = model.mean_prompt_tokens
            uncached = model.mean_uncached_tokens / mean_prompt if mean_prompt else 1.0
            headroom = _HEADROOM + _SMALL_POOL_HEADROOM / math.sqrt(pod_count)
            per_token = self._estimate_seconds_per_token(model) * uncached * headroom
        if self._role != "prefill":
            decode = (
                self._step_seconds * model.mean_output_tokens * (HALF_BATCH + batch)
                if model.mean_output_tokens
                else model.mean_decode_seconds
            )
        return RequestCost(per_token, decode / batch, decode)

    def _observe_engines(self, engines: Sequence[Engine], decay: float) -> None:
        busy = [engine.metrics.latest for engine in engines if engine.metrics.latest.running]
        if busy:
            self._running, self._kv_usage = self._running * decay, self._kv_usage * decay
        for metrics in busy:
            running, self._rank_count = metrics.running or 0.0, metrics.rank_count
            self._running += running
            self._kv_usage += metrics.kv_usage or 0.0
            has_queue = (metrics.waiting or 0.0) > metrics.deferred
            if running > self._peak_running or (has_queue and not self._queued_at_peak):
                self._peak_running, self._queued_at_peak = running, 0
            if has_queue:
                self._queued_at_peak += 1 if running == self._peak_running else -1
                self._queued_at_peak = min(self._queued_at_peak, 2 * _MIN_LIMIT_OBSERVATIONS)

    def _get_target_batch(self, max_in_flight: int | None) -> float:
        """Return the target number of sequences per pod."""
        limits = [_MAX_TARGET_BATCH * self._rank_count]
        if max_in_flight:
            limits.append(_TARGET_SLOT_UTILIZATION * max_in_flight)
        if self._queued_at_peak >= _MIN_LIMIT_OBSERVATIONS:
            limits.append(_TARGET_SLOT_UTILIZATION * self._peak_running)
        if self._kv_usage > 0:
            limits.append(KV_PRESSURE_THRESHOLD * self._running / self._kv_usage)
        return min(limits)

    def _estimate_seconds_per_token(self, model: LatencyModel) -> float:
        """Return the time to prefill one uncached token."""
        if model.is_fitted_on_streams or model.mean_uncached_tokens < 1:
            return model.prefill_seconds_per_token
        if model.mean_output_tokens != 1:
            seconds = self._prefill_time.estimate_seconds()
            return (
                seconds / model.mean_uncached_tokens if seconds else model.prefill_seconds_per_token
            )
        if model.is_fitted:
            return model.prefill_seconds_per_token
        # If nothing is decoded, as for embeddings, all of a response's time is prefill, shared
        # among the requests on the pod.
        prefill = model.prefill_seconds_per_token
        total = prefill + model.mean_decode_seconds / model.mean_uncached_tokens
        return max(prefill, total / (1 + model.mean_batch_size))
