"""One request's load on one engine, and its prompt in the index, from dispatch to release."""

import math
from bisect import bisect_right

from router.engines.fleet import Fleet
from router.engines.long_prefills import MIN_LONG_PREFILL_SECONDS
from router.protocol.prompt import MAX_TEXT_BYTES, get_max_text_size, is_estimate_inflated
from router.protocol.usage import Usage
from router.scheduling.cost import compute_backlog_seconds
from router.scheduling.late_binding import TOKENIZING_SHARE
from router.scheduling.latency_model import LatencyModel
from router.scheduling.result import Dispatch
from router.scheduling.sample import LatencySample
from router.scheduling.timer_heap import TimerHeap


class Reservation:
    """Its owner calls `release` exactly once."""

    def __init__(
        self, fleet: Fleet, decision: Dispatch, model: LatencyModel | None, timers: TimerHeap
    ) -> None:
        """`model` is None if the request runs no model, or goes to a provider."""
        self.engine = engine = decision.engine
        self.request = request = decision.request
        self.dispatched_at = now = decision.decided_at
        self.has_session = request.session is not None or decision.is_sticky
        self.decode_started_at = now if engine.is_external else math.inf
        """When its prefill ended, as far as that is known or estimated."""
        self._fleet = fleet
        self._has_first_token = self._is_indexed = False
        self._sample: LatencySample | None = None
        self._pending_tokens = decision.uncached_tokens
        self._hashes = hashes = request.block_hashes
        cached_size = request.layout.ends[decision.cached_block_count]
        self._new_hashes = hashes[decision.cached_block_count :]
        self._new_size = request.layout.ends[len(hashes)] - cached_size
        self.predicted_hit_ratio = cached_size / request.text_size if cached_size else 0.0
        if model is not None:
            self._estimate_prefill(decision, model, timers)

        load = engine.load
        load.starting_stream_count += request.is_streaming and request.needs_prefill
        load.add(1, self._pending_tokens, request.prompt_tokens, now)
        load.total_dispatch_count += 1
        load.long_prefills.dispatch_count += request.needs_prefill
        if hashes:
            engine.cache.add_pending_blocks(self._new_hashes)
            if fleet.index.hints:
                fleet.index.hints.add_blocks(hashes, engine.number)
        if request.session is not None:
            fleet.sessions.put(request.session, engine.id)
        if fleet.publisher is not None:
            fleet.publisher.publish_placement(engine, [], request.session)

    @property
    def prompt_hash(self) -> int:
        """0 for a prompt that is shorter than a block."""
        return self._hashes[-1] if self._hashes else 0

    def record_first_token(self) -> None:
        """Only now is it certain that the engine has cached the prompt, and evicted for it."""
        request = self.request
        self._has_first_token = True
        self.engine.load.starting_stream_count -= request.is_streaming and request.needs_prefill
        self._index_unverified_prompt()
        if self._sample is not None:
            self._sample.record_first_token(self._pending_tokens, self._fleet.clock())
        if request.is_streaming:
            self._finish_prefill(self._fleet.clock())

    def cancel_estimate(self, now: float, has_first_token: bool) -> None:
        """A poll shows that the engine is not prefilling this request."""
        if has_first_token:
            self.decode_started_at = min(self.decode_started_at, now)
        self._finish_prefill(now)

    def record_completion(self, usage: Usage | None) -> None:
        """Check the prompt's estimate against `usage`. Without that, the estimate stands."""
        engine, request = self.engine, self.request
        if usage is not None and is_estimate_inflated(request.prompt_tokens, usage.input_tokens):
            self._truncate_prompt(get_max_text_size(usage.input_tokens))
        else:
            if self._is_indexed:
                engine.cache.mark_verified(self._new_size)
            if self._sample is not None and usage is not None:
                if request.needs_decode and self._hashes and request.text_size < MAX_TEXT_BYTES:
                    engine.calibration.record_token_count(request.text_size, usage.input_tokens)
                self._sample.record_completion(usage.output_tokens, self._fleet.clock())
        if self._has_first_token and not self._is_indexed:
            self._index_prompt()

    def release(self, *, cache_lost: bool = False) -> None:
        engine, fleet, request = self.engine, self._fleet, self.request
        load, cache = engine.load, engine.cache
        if not self._has_first_token:
            load.starting_stream_count -= request.is_streaming and request.needs_prefill
            load.long_prefills.dispatch_count -= request.needs_prefill
        elif cache_lost:
            cache.remove_prompt(self._hashes, kept_blocks=len(self._hashes) - len(self._new_hashes))
        elif not self._is_indexed:
            self._index_unverified_prompt()
        elif cache.kv_events_enabled and request.is_streaming:
            self._index_prompt()  # The engine used it until now, and evicts in that order.
        if not self._is_indexed:
            cache.remove_pending_blocks(self._new_hashes)
        if cache.running_prompts:
            cache.running_prompts.pop(self, None)
        if load.long_prefills.deadlines:
            load.long_prefills.deadlines.pop(self, None)
        load.add(-1, -self._pending_tokens, -request.prompt_tokens, fleet.clock())
        self._pending_tokens = 0
        if fleet.publisher is not None:
            fleet.publisher.publish_load(engine)

    def _estimate_prefill(self, decision: Dispatch, model: LatencyModel, timers: TimerHeap) -> None:
        """Predict when an invisible prefill ends, and start a sample if `model` takes one."""
        engine, now, is_streaming = self.engine, self.dispatched_at, self.request.is_streaming
        per_token = model.prefill_seconds_per_token * engine.prefill_latency.ratio
        seconds = per_token * self._pending_tokens
        if seconds > MIN_LONG_PREFILL_SECONDS:
            engine.load.long_prefills.deadlines[self] = (
                now + MIN_LONG_PREFILL_SECONDS + TOKENIZING_SHARE * seconds
            )
        is_sampled = model.acquire_sample(now)
        if is_sampled or not is_streaming:
            backlog_seconds = compute_backlog_seconds(decision.load, per_token, now)
            if not is_streaming:
                self.decode_started_at = now + backlog_seconds + seconds
                timers.add(self.decode_started_at, self._finish_prefill)
            if is_sampled:
                self._sample = LatencySample(model, decision, backlog_seconds)

    def _finish_prefill(self, now: float) -> None:
        if self._pending_tokens:
            load = self.engine.load
            load.finish_prefill(self._pending_tokens, self.dispatched_at, now)
            self._pending_tokens = 0
            if load.long_prefills.deadlines:
                load.long_prefills.deadlines.pop(self, None)
            if self._fleet.publisher is not None:
                self._fleet.publisher.publish_load(self.engine)

    def _truncate_prompt(self, size: int) -> None:
        """Keep only the blocks that the engine's own token count can account for."""
        cache, hashes = self.engine.cache, self._hashes
        cached_count = len(hashes) - len(self._new_hashes)
        kept_count = max(bisect_right(self.request.layout.ends, size) - 1, cached_count)
        if self._is_indexed:
            cache.remove_prompt(hashes, kept_blocks=kept_count)
        else:
            cache.remove_pending_blocks(self._new_hashes)
        self._hashes, self._new_hashes = hashes[:kept_count], hashes[cached_count:kept_count]

    def _index_unverified_prompt(self) -> None:
        """If the cache has no allowance left, the blocks stay pending until usage is known."""
        if self.engine.cache.reserve_unverified(self._new_size):
            self._index_prompt()

    def _index_prompt(self) -> None:
        fleet, hashes, cache = self._fleet, self._hashes, self.engine.cache
        if not self._is_indexed:
            self._is_indexed = True
            cache.remove_pending_blocks(self._new_hashes)
        if hashes and self.request.layout is fleet.index.layout:
            fleet.index.record_prompt(cache, hashes, self.request.model_label)
            if cache.kv_events_enabled:
                cache.running_prompts[self] = hashes
            if fleet.publisher is not None:
                fleet.publisher.publish_placement(self.engine, hashes, None)
