"""Passes one request's timings to its pool's `LatencyModel`, unless the request may explain them.

A client can delay its own tokens, or inflate its estimate. So where tenants share a backend, a
slow sample needs a second tenant's or the engine's polls to agree. An outsized prompt is recorded
only once usage confirms it.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from router.engines.relative_latency import RelativeLatency
from router.scheduling.latency_model import HALF_BATCH, LatencyModel
from router.scheduling.result import Dispatch

_OUTLIER_RATIO: Final = 3.0
_OUTLIER_MARGIN_SECONDS: Final = 0.05
_SLOW_ENGINE_RATIO: Final = 1.5
_OUTSIZED_RATIO: Final = 8.0
_OUTSIZED_MARGIN_TOKENS: Final = 8192


class LatencySample:
    def __init__(self, model: LatencyModel, decision: Dispatch, backlog_seconds: float) -> None:
        """Create it before the request is added to the engine's load."""
        self._model = model
        self._engine = engine = decision.engine
        self._request = decision.request
        self._started_at = now = decision.decided_at
        self._uncached_tokens = tokens = decision.uncached_tokens
        self._batch_size = decision.load.request_count + 1
        per_token = model.prefill_seconds_per_token * engine.prefill_latency.ratio
        self._queued_tokens = backlog_seconds / per_token + tokens
        outsized_tokens = _OUTSIZED_RATIO * model.mean_uncached_tokens + _OUTSIZED_MARGIN_TOKENS
        self._deferred: list[Callable[[], None]] | None = None
        if model.is_fitted and tokens > outsized_tokens:
            self._deferred = []
        wait = backlog_seconds + now - decision.request.created_at
        self._apply(partial(model.record_dispatch, wait, per_token * tokens, self._batch_size - 1))

    def record_first_token(self, pending_tokens: int, now: float) -> None:
        """Call it before `pending_tokens` leave the engine's load."""
        model, engine, request = self._model, self._engine, self._request
        if request.needs_prefill:
            tokens = request.prompt_tokens or 1
            self._apply(partial(model.record_prompt, tokens, self._uncached_tokens))
        if not request.is_streaming:
            return
        dispatched_at, self._started_at = self._started_at, now
        began_at = max(dispatched_at, engine.load.prefill_started_at)
        seconds = now - began_at
        per_token = model.prefill_seconds_per_token * engine.prefill_latency.ratio
        expected = per_token * pending_tokens + model.ttft_overhead
        if pending_tokens and self._is_credible(engine.prefill_latency, seconds, expected):
            overlap = began_at - dispatched_at
            overtaken_by = engine.load.last_prefilled_dispatch_time - dispatched_at
            record = model.record_prefill
            self._apply(partial(record, engine, pending_tokens, seconds, overlap, overtaken_by))

    def record_completion(self, output_tokens: int, now: float) -> None:
        """Call it only if the usage agrees with the prompt's estimate."""
        model, engine, request = self._model, self._engine, self._request
        for update in self._deferred or ():
            update()
        if not request.needs_decode:
            return
        batch, seconds = (self._batch_size + engine.load.request_count) / 2, now - self._started_at
        tpot = self._get_mean_tpot(batch + engine.metrics.untracked_request_count)
        expected = tpot * engine.decode_latency.ratio * (output_tokens or 1)
        if not request.is_streaming:
            per_token = model.prefill_seconds_per_token * engine.prefill_latency.ratio
            expected += self._queued_tokens * per_token
        if not self._is_credible(engine.decode_latency, seconds, expected):
            return
        if request.is_streaming:
            model.record_decode(engine, output_tokens, batch, seconds)
        else:
            model.record_unary_response(engine, self._queued_tokens, output_tokens, batch, seconds)

    def _apply(self, update: Callable[[], None]) -> None:
        if self._deferred is None:
            update()
        else:
            self._deferred.append(update)

    def _is_credible(self, speed: RelativeLatency, seconds: float, expected: float) -> bool:
        tenant = self._request.tenant
        if tenant is None or not self._model.mean_output_tokens:
            return True
        if seconds > _OUTLIER_RATIO * expected + _OUTLIER_MARGIN_SECONDS:
            return speed.outliers.add(tenant) or self._is_engine_slow()
        speed.outliers.reset()
        return True

    def _is_engine_slow(self) -> bool:
        """Whether the engine's own TPOT, which no client's delays affect, is above the pool's."""
        threshold = _SLOW_ENGINE_RATIO * self._get_mean_tpot(self._batch_size)
        return (self._engine.metrics.tpot_seconds or 0.0) > threshold

    def _get_mean_tpot(self, batch: float) -> float:
        model = self._model
        return model.mean_decode_cost / (model.mean_output_tokens or 1.0) * (HALF_BATCH + batch)
