"""The default rule: send a request where it adds the least latency, to itself and to all others.

Every term is in seconds, from the pool's `LatencyModel`, so the weights below are plain ratios.
"""

import math
from collections.abc import Sequence
from typing import Final

from router.engines.engine import Engine
from router.engines.load import InFlightLoad
from router.protocol.prompt import BYTES_PER_TOKEN
from router.scheduling.latency_model import HALF_BATCH, LatencyModel
from router.scheduling.request import SchedulingRequest

TERM_NAMES: Final = ("queue", "prefill", "miss", "decode", "memory", "affinity")

# Prefill that another engine could skip counts this many times: it also delays later requests, and
# the second copy evicts another prompt.
_MISS_WEIGHT: Final = 6.0
# Prefill costs this much more where the cache is full, so that empty caches are used.
_EVICTION_WEIGHT: Final = 0.25
KV_PRESSURE_THRESHOLD: Final = 0.8
"""Above this KV cache usage, an engine will soon queue requests for memory."""
_KV_PRESSURE_WEIGHT: Final = 4.0
# No client sees a unary request's first token, so its decode weighs at least this much.
_MIN_UNARY_DECODE_WEIGHT: Final = 0.1
# Replicas that pick at the same time would all pick the same engine. So each has priority on some
# engines, and the others assume this many prefills there that have not been published yet.
_COLLISION_WEIGHT: Final = 1.5
# A session stays on its engine through a queue of this many mean TTFTs, and as many extra decodes.
_SESSION_SLACK: Final = 8.0
# A slow engine that is due for a retest counts as slightly faster than the fastest.
_RETEST_FACTOR: Final = 0.9
# A backlog that should have ended, and has not been seen to, counts as this share of its length.
_OVERDUE_SHARE: Final = 0.02


class CostInputs:
    """One request and the engines to score. The sequences are parallel."""

    def __init__(
        self,
        request: SchedulingRequest,
        engines: Sequence[Engine],
        loads: list[InFlightLoad],
        adapter: str | None,
        now: float,
    ) -> None:
        self.request: Final = request
        self.engines: Final = engines
        self.loads: Final = loads
        self.adapter: Final = adapter
        self.now: Final = now
        hashes = request.block_hashes
        self.cached_block_counts: Final = [
            engine.cache.count_matching_blocks(hashes) for engine in engines
        ]
        self.max_cached_block_count: Final = max(self.cached_block_counts)


def compute_backlog_seconds(load: InFlightLoad, seconds_per_token: float, now: float) -> float:
    """Return the time until an engine has prefilled its pending tokens."""
    total = seconds_per_token * load.pending_prefill_tokens
    remaining = total - (now - load.prefill_started_at)
    return remaining if remaining > _OVERDUE_SHARE * total else _OVERDUE_SHARE * total


def compute_costs(
    inputs: CostInputs,
    model: LatencyModel,
    decode_model: LatencyModel,
    replication_credit: float,
    retest_engine: Engine | None,
    terms: list[Sequence[float]] | None,
) -> tuple[list[float], float]:
    """Return each engine's cost, and the minimum cost if all had the same part of the prompt.

    `decode_model` is that of the pool that decodes. `terms` gets each cost's `TERM_NAMES`. This
    runs for every engine on every request, so it is one loop with few calls.
    """
    request, engines, now, adapter = inputs.request, inputs.engines, inputs.now, inputs.adapter
    ends, max_cached_count = request.layout.ends, inputs.max_cached_block_count
    mean_ttft, tokens, overhead = model.mean_ttft, request.prompt_tokens, model.ttft_overhead
    per_token = model.prefill_seconds_per_token if request.needs_prefill else 0.0
    max_cached_size = ends[max_cached_count]
    new_tokens = tokens - max_cached_size // BYTES_PER_TOKEN
    base_prefill = per_token * new_tokens if new_tokens > 0 else per_token
    session_engine, needs_decode = request.session_engine, request.needs_decode
    # A shorter prompt than the mean has less TTFT to trade for a smaller batch.
    ttft = mean_ttft
    if request.needs_prefill and not (session_engine or model.has_slow_engines):
        ttft = min(base_prefill + overhead, mean_ttft)
    slot_cost = _compute_marginal_decode_cost(ttft, decode_model, request.is_streaming)
    per_missed_byte = per_token * (_MISS_WEIGHT / BYTES_PER_TOKEN)

    costs, min_cost = [], math.inf
    for index, engine in enumerate(engines):
        load, metrics = inputs.loads[index], engine.metrics
        cached_count, slowness = inputs.cached_block_counts[index], engine.prefill_latency.ratio
        if needs_decode:
            decode = _compute_decode_cost(engine, load, slot_cost)
        else:
            decode = _compute_min_decode_cost(engine.decoders, slot_cost)
        if engine is retest_engine:
            slowness = _RETEST_FACTOR * min(other.prefill_latency.ratio for other in engines)
            fastest = _RETEST_FACTOR * min(other.decode_latency.ratio for other in engines)
            decode *= fastest / engine.decode_latency.ratio if needs_decode else 1.0
        prefill = base_prefill * slowness
        queue = metrics.untracked_waiting_count * model.mean_prefill_seconds
        miss = affinity = 0.0
        if load.pending_prefill_tokens:
            queue += compute_backlog_seconds(load, per_token * slowness, now)
            # After twice its expected time, a first token is delayed by something invisible.
            expected = per_token * slowness * load.pending_prefill_tokens + overhead
            lateness = now - load.prefill_started_at - 2.0 * expected
            if lateness > 0.0:
                queue += min(lateness / 2, 4 * mean_ttft)
        if cached_count < max_cached_count:
            missed_size = max_cached_size - ends[cached_count]
            miss = per_missed_byte * slowness * missed_size - replication_credit
            if miss < 0.0:
                miss = 0.0
        memory = _EVICTION_WEIGHT * prefill if engine.cache.is_full else 0.0
        kv_usage = metrics.kv_base + metrics.kv_per_token * (load.prompt_tokens + tokens)
        if kv_usage > KV_PRESSURE_THRESHOLD:
            pressure = min(kv_usage - KV_PRESSURE_THRESHOLD, 1.0)
            memory += _KV_PRESSURE_WEIGHT * pressure**2 * (mean_ttft + model.mean_decode_seconds)
        if engine is session_engine:
            tolerated_queue = min(queue, _SESSION_SLACK * mean_ttft)
            affinity = -(mean_ttft + miss + tolerated_queue + 2 * _SESSION_SLACK * slot_cost)
        elif load.collision_probability:
            affinity = _COLLISION_WEIGHT * load.collision_probability * model.mean_prefill_seconds
        if adapter and _must_swap_adapter(engine, adapter):
            affinity += mean_ttft
        cost = queue + prefill + decode + memory + affinity
        if cost < min_cost:
            min_cost = cost
        costs.append(cost + miss)
        if terms is not None:
            terms.append((queue, prefill, miss, decode, memory, affinity))
    return costs, min_cost


def get_prefill_first_key(terms: Sequence[float]) -> tuple[float, float]:
    """Return a sort key in which the decode term only breaks ties."""
    queue, prefill, miss, decode, memory, affinity = terms
    return queue + prefill + miss + memory + affinity, decode


def _compute_marginal_decode_cost(ttft: float, model: LatencyModel, is_streaming: bool) -> float:
    """Return what one more sequence in a batch costs each of the others.

    A delay is weighted by its share of what it delays. Before the first token it delays both TTFT
    and the total latency, and after it only the latter.
    """
    weight = ttft / (ttft + model.mean_decode_seconds) if ttft else 1.0
    if not is_streaming and weight < _MIN_UNARY_DECODE_WEIGHT:
        weight = _MIN_UNARY_DECODE_WEIGHT
    return weight * model.mean_decode_seconds / (HALF_BATCH + model.mean_batch_size)


def _compute_decode_cost(engine: Engine, load: InFlightLoad, slot_cost: float) -> float:
    """Return the cost of the request's own steps, and of what it adds to every other's."""
    batch_size = engine.metrics.untracked_request_count + load.request_count
    return slot_cost * (HALF_BATCH + 2.0 * batch_size) * engine.decode_latency.ratio


def _compute_min_decode_cost(decoders: Sequence[Engine], slot_cost: float) -> float:
    return min((_compute_decode_cost(e, e.load, slot_cost) for e in decoders), default=0.0)


def _must_swap_adapter(engine: Engine, adapter: str) -> bool:
    """Whether other adapters occupy all of the GPU's slots."""
    metrics = engine.metrics.latest
    slot_count, active = metrics.adapter_slots, metrics.active_adapters
    return bool(slot_count and len(active) >= slot_count and adapter not in active)
