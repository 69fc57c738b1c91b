"""Computes how long a request should stay in the router before it is sent to its engine.

An engine serves its backlog in order of arrival, and a request that has been sent cannot move. So a
request is deferred until its engine is about to run out of prompts. That time is predicted from the
engine's speed, so a first token that is late or invisible delays other requests only for as long as
its prefill should take.
"""

import math
from collections.abc import Sequence
from typing import Final

from router.engines.engine import Engine
from router.engines.load import InFlightLoad
from router.scheduling.latency_model import LatencyModel

TOKENIZING_SHARE: Final = 0.03
"""The time to transfer and tokenize a prompt, as a share of the time to prefill it."""
# Engines prefill at least this many tokens in a step, which short prompts may fill.
_STEP_TOKENS: Final = 2048
# Requests that arrive within this share of a prefill of each other form a burst.
_BURST_SHARE: Final = 0.02
_SMOOTHING: Final = 0.02
_MIN_DELAY: Final = 0.001


class DispatchTimer:
    """For the engines of one pool."""

    def __init__(self, model: LatencyModel) -> None:
        self._model = model
        self._last_arrival_at = -math.inf
        self._burst_ratio = 0.0
        """The share of requests that arrive in a burst."""

    def record_arrival(self, now: float) -> None:
        is_burst = now - self._last_arrival_at < _BURST_SHARE * self._model.mean_prefill_seconds
        self._burst_ratio += _SMOOTHING * ((1.0 if is_burst else 0.0) - self._burst_ratio)
        self._last_arrival_at = now

    def compute_delay(
        self,
        engine: Engine,
        load: InFlightLoad,
        candidate_loads: Sequence[InFlightLoad],
        uncached_tokens: int,
        arrived_at: float,
        now: float,
    ) -> float:
        """Return the seconds until `engine` needs a prompt of `uncached_tokens`, or 0."""
        model, metrics = self._model, engine.metrics.latest
        if not model.is_fitted_on_streams or metrics.waiting is None or metrics.rank_count > 1:
            return 0.0  # Its speed is unknown, or it may prefill several prompts in parallel.
        if engine.metrics.untracked_request_count >= 1 and metrics.waiting:
            return 0.0  # Untracked requests would overtake this one in the engine's queue.
        if metrics.deferred:
            return 0.0  # Some pending prompts wait for something other than the GPU.
        per_token = model.prefill_time.seconds_per_token * engine.prefill_latency.ratio
        own_seconds, step_seconds = per_token * uncached_tokens, per_token * _STEP_TOKENS
        delay = 0.0
        if load.pending_prefill_tokens:
            elapsed = now - load.prefill_started_at
            remaining = (
                per_token * load.pending_prefill_tokens - elapsed - load.prefill_elapsed_seconds
            )
            # It must arrive before the engine builds the step that could include it.
            lead_time = (
                model.prefill_time.delay
                + TOKENIZING_SHARE * own_seconds
                + (engine.metrics.tpot_seconds or step_seconds)
            )
            delay = remaining - max(lead_time, step_seconds - own_seconds)
        if self._burst_ratio > 0.5 and any(c.pending_prefill_tokens for c in candidate_loads):
            # A long prompt lets the short ones of its burst take the idle engines first.
            delay = max(delay, arrived_at + _BURST_SHARE * own_seconds - now)
        return delay if delay > _MIN_DELAY else 0.0


def find_idle_peers(
    engines: Sequence[Engine], loads: Sequence[InFlightLoad], busy_index: int
) -> list[int]:
    """Return the indexes of the engines with no pending prefill that would decode about as fast."""
    max_request_count = 2 * loads[busy_index].request_count + 4
    return [
        index
        for index, engine in enumerate(engines)
        if not loads[index].pending_prefill_tokens
        and loads[index].request_count + engine.metrics.untracked_request_count <= max_request_count
        and engine.decode_latency.ratio <= engines[busy_index].decode_latency.ratio
    ]
