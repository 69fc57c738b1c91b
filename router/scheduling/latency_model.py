"""The latencies of a pool of engines, learned from its requests.

Models, GPUs and traffic differ by orders of magnitude, so the cost rule has no constant in seconds.
It reads them from here.
"""

import math
from collections.abc import Sequence
from typing import Final

from router.engines.engine import Engine
from router.engines.relative_latency import update_latency_ratios
from router.scheduling.least_squares import OnlineLeastSquares
from router.scheduling.prefill_time import PrefillTimeEstimator

HALF_BATCH: Final = 24.0
"""The batch size that doubles the time of a decode step, which reads the weights once for the whole
batch. Only its order of magnitude matters."""

# Applied each time that the engines have completed one request each.
_DECAY_PER_ROUND: Final = 0.98
_SMOOTHING: Final = 0.01
# More would cost CPU and not improve the estimates.
_MAX_SAMPLES_PER_SECOND: Final = 200.0


class LatencyModel:
    """Times are for an engine of average speed. The initial values are priors."""

    def __init__(self) -> None:
        self.prefill_seconds_per_token = 1e-4
        self.ttft_overhead = 0.0
        """The part of TTFT that does not depend on the prompt's length."""
        self.mean_prefill_seconds = 0.0
        self.mean_queue_seconds = 0.0
        self.mean_decode_seconds = 1.0
        """From the first token to the last."""
        self.mean_batch_size = 0.0
        self.mean_prompt_tokens = self.mean_uncached_tokens = self.mean_output_tokens = 0.0
        """Each is 0 until it has a sample."""
        self.mean_decode_cost = 0.0
        """A response's decode seconds, divided by `HALF_BATCH` plus the size of its batch."""
        self.is_fitted = False
        self.is_fitted_on_streams = False
        """`prefill_seconds_per_token` comes from first tokens, not from unary responses."""
        self.has_slow_engines = False
        self.needs_refit = False
        self.prefill_time = PrefillTimeEstimator()
        self._stream_regression = OnlineLeastSquares()
        self._unary_regression = OnlineLeastSquares()
        self._dispatch_count = self._prompt_count = self._decode_count = 0
        self._new_sample_count = 0
        self._refit_sample_count = 1
        self._next_sample_at = -math.inf

    @property
    def mean_ttft(self) -> float:
        return self.mean_queue_seconds + self.mean_prefill_seconds + self.ttft_overhead

    def acquire_sample(self, now: float) -> bool:
        """Return whether to learn from the next request. One second's burst is sampled whole."""
        if self._next_sample_at > now:
            return False
        self._next_sample_at = max(self._next_sample_at, now - 1) + 1 / _MAX_SAMPLES_PER_SECOND
        return True

    def record_dispatch(self, queue_seconds: float, prefill_seconds: float, batch: float) -> None:
        self._dispatch_count += 1
        weight = _get_weight(self._dispatch_count)
        self.mean_queue_seconds += weight * (queue_seconds - self.mean_queue_seconds)
        self.mean_prefill_seconds += weight * (prefill_seconds - self.mean_prefill_seconds)
        self.mean_batch_size += weight * (batch - self.mean_batch_size)

    def record_prompt(self, tokens: int, uncached_tokens: int) -> None:
        self._prompt_count += 1
        weight = _get_weight(self._prompt_count)
        self.mean_prompt_tokens += weight * (tokens - self.mean_prompt_tokens)
        self.mean_uncached_tokens += weight * (uncached_tokens - self.mean_uncached_tokens)

    def record_prefill(
        self, engine: Engine, tokens: int, seconds: float, overlap: float, overtaken_by: float
    ) -> None:
        """Record the first token of `tokens` uncached ones. See `PrefillTimeEstimator`."""
        self.prefill_time.add_sample(tokens, seconds, overlap, overtaken_by)
        self._stream_regression.add_sample(tokens, 1.0, seconds)
        engine.prefill_latency.add_sample(seconds, tokens)
        self._count_sample(engine)

    def record_decode(self, engine: Engine, tokens: int, batch: float, seconds: float) -> None:
        """Record that `tokens` of output, or 0 if their number is unknown, took `seconds`."""
        if tokens > 1:
            seconds = engine.decode_latency.add_sample(seconds, tokens * (HALF_BATCH + batch))
            self.needs_refit |= engine.decode_latency.is_outdated
        self._decode_count += 1
        weight = _get_weight(self._decode_count)
        cost = seconds / (HALF_BATCH + batch + engine.metrics.untracked_request_count)
        self.mean_decode_seconds += weight * (seconds - self.mean_decode_seconds)
        self.mean_output_tokens += weight * ((tokens or 1) - self.mean_output_tokens)
        self.mean_decode_cost += weight * (cost - self.mean_decode_cost)

    def record_unary_response(
        self, engine: Engine, queued_tokens: float, tokens: int, batch: float, seconds: float
    ) -> None:
        """Record the total `seconds` for `tokens` of output, after `queued_tokens` of prefill.

        Those include its own prompt. It takes many samples to separate prefill from decode.
        """
        self._unary_regression.add_sample(
            queued_tokens, (tokens or 1) * (HALF_BATCH + batch), seconds
        )
        prefill_seconds = (
            queued_tokens * self.prefill_seconds_per_token * engine.prefill_latency.ratio
        )
        if tokens > 1:
            self.record_decode(engine, tokens, batch, max(seconds - prefill_seconds, seconds / 4))
        else:
            self.record_decode(engine, 0, batch, max(seconds - prefill_seconds, 0.0))
            engine.prefill_latency.add_sample(seconds, max(queued_tokens, 1.0))
        self._count_sample(engine)

    def refit(self, engines: Sequence[Engine]) -> None:
        """Update the estimates. The interval grows until the cost per request is constant."""
        decay = _DECAY_PER_ROUND ** (self._new_sample_count / max(len(engines), 4))
        self._refit_sample_count = min(2 * self._refit_sample_count, len(engines) + 24)
        self._new_sample_count, self.needs_refit = 0, False
        self._refit_prefill()
        self.prefill_time.refit(decay)
        self._stream_regression.apply_decay(decay)
        self._unary_regression.apply_decay(decay)
        overhead_tokens = self.ttft_overhead / self.prefill_seconds_per_token
        update_latency_ratios([engine.decode_latency for engine in engines], 0.0, decay)
        update_latency_ratios(
            [engine.prefill_latency for engine in engines], overhead_tokens, decay
        )
        for engine in engines:
            if engine.prefill_latency.sample_count < 1:
                engine.prefill_latency.ratio = engine.decode_latency.ratio
        self.has_slow_engines = any(get_rounds_to_retest(e) < math.inf for e in engines)

    def _count_sample(self, engine: Engine) -> None:
        self._new_sample_count += 1
        has_enough = self._new_sample_count >= self._refit_sample_count
        self.needs_refit |= has_enough or engine.prefill_latency.is_outdated

    def _refit_prefill(self) -> None:
        streams, unary = self._stream_regression, self._unary_regression
        uses_streams = streams.sample_count * 10 > unary.sample_count
        sums = streams if uses_streams else unary
        if sums.u <= 0 or sums.y <= 0:
            return
        slope, max_slope = sums.compute_slope(), sums.y / sums.u
        self.is_fitted_on_streams = uses_streams and sums.sample_count >= 4
        self.is_fitted |= uses_streams or slope is not None
        if slope is None:
            slope = max_slope if uses_streams else self.prefill_seconds_per_token
        # Prefill keeps a cost even where noise hides it, so that cache hits are still preferred.
        slope = min(max(slope, max_slope / (4 if uses_streams else 100)), max_slope)
        self.prefill_seconds_per_token = slope
        self.ttft_overhead = (sums.y - slope * sums.u) / sums.sample_count if uses_streams else 0.0


def get_rounds_to_retest(engine: Engine) -> float:
    """Return how many rounds of picks avoid a slow engine, or infinity if it is not slow."""
    return min(engine.prefill_latency.rounds_to_retest, engine.decode_latency.rounds_to_retest)


def _get_weight(sample_count: int) -> float:
    """The average is exact for the first samples, and then exponential."""
    return _SMOOTHING if sample_count > 100 else 1 / sample_count
