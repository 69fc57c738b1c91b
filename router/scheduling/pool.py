"""The engines of one server in one role, and the choice among them."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from statistics import fmean
from time import perf_counter
from typing import Final

from router.engines.engine import Engine
from router.engines.health import HEALTHY
from router.engines.prefix_index import MAX_FULL_SCAN_ENGINES, PrefixIndex
from router.protocol.prompt import BYTES_PER_TOKEN
from router.scheduling.candidates import CandidateSet
from router.scheduling.cost import TERM_NAMES, CostInputs, compute_costs, get_prefill_first_key
from router.scheduling.late_binding import DispatchTimer, find_idle_peers
from router.scheduling.latency_model import LatencyModel, get_rounds_to_retest
from router.scheduling.planned_load import PlannedLoad
from router.scheduling.plugins import PluginProfile
from router.scheduling.prefix_replication import PrefixReplicationTracker
from router.scheduling.request import Constraints, SchedulingRequest
from router.scheduling.result import (
    SATURATED,
    Defer,
    Dispatch,
    PickStats,
    SchedulingResult,
    SchedulingTrace,
)
from router.scheduling.ring import PoolRings

# Costs that differ by less than this share of the mean prefill are a tie.
_TIE_TOLERANCE: Final = 0.001
_UINT64_MASK: Final = (1 << 64) - 1
_HASH_MULTIPLIER: Final = 0x9E3779B97F4A7C15


class EnginePool:
    def __init__(self, index: PrefixIndex) -> None:
        self.rings = PoolRings()
        self.engines = self.rings.members.engines
        self.latency_model = LatencyModel()
        self.decode_latency_model = self.latency_model
        """In a prefill pool, that of the decode pool."""
        self.dispatch_timer = DispatchTimer(self.latency_model)
        self._index = index
        self._replication = PrefixReplicationTracker()
        self._pick_count = 0
        self._poll_count = 0
        self._slow_engines: dict[Engine, int] = {}
        """Each engine that is avoided for being slow, with the index of its last pick."""
        self._throttled_engines: dict[Engine, int] = {}
        """Each engine that was picked after a 4xx, with the index of its next allowed pick."""

    def refit_model(self) -> None:
        self.latency_model.refit(self.engines)
        self._slow_engines = {
            engine: self._slow_engines.get(engine, self._pick_count)
            for engine in self.engines
            if get_rounds_to_retest(engine) < math.inf
        }

    def schedule(
        self,
        request: SchedulingRequest,
        candidates: CandidateSet,
        constraints: Constraints,
        planned: PlannedLoad,
        profile: PluginProfile,
        now: float,
        trace: SchedulingTrace | None,
    ) -> SchedulingResult:
        """Choose an engine and a time. It changes nothing but `trace`."""
        started_at = perf_counter()
        durations: list[tuple[str, str, float]] = []
        pick_index = self._pick_count + planned.pick_offset
        engines, hashed = candidates.build_shortlist(request, self._index.hints, pick_index)
        sticky_engine, limit = constraints.sticky_engine, constraints.max_in_flight
        if sticky_engine and sticky_engine not in engines and sticky_engine in candidates.engines:
            engines = [sticky_engine, *engines]
        if trace:
            trace.record_filter(engines, "is not in this pick's sample")
        if limit or [engine for engine in engines if engine.health is not HEALTHY]:
            engines = candidates.filter_by_capacity(engines, limit, planned, now)
            if trace:
                trace.record_filter(engines, "is at its limit of requests in flight")
            if not engines:
                return SATURATED
        for name in profile.filters:
            engines = profile.run_filter(name, engines, candidates.adapter, durations)
            if trace:
                trace.record_filter(engines, f"fails the {name} filter")
        if sticky_engine is not None and sticky_engine in engines:
            engines = (sticky_engine,)
            if trace:
                trace.record_filter(engines, "is not the pod that the session is bound to")
        if self._throttled_engines:
            engines = self._filter_throttled(engines, request)
            if trace:
                trace.record_filter(engines, "is throttled after a 4xx response")

        if planned.loads:
            loads = [planned.get_load(engine) for engine in engines]
        else:
            loads = [engine.load for engine in engines]
        inputs = CostInputs(request, engines, loads, candidates.adapter, now)
        regret = delay = 0.0
        if profile.scorers:
            index = self._pick_by_score(profile.run_scorers(inputs, durations), trace)
        else:
            index, regret = self._pick_by_cost(inputs, hashed, trace)
            if constraints.may_defer:
                index, delay = self._apply_late_binding(inputs, index)
            durations.append(("cost", "score", perf_counter() - started_at))
        if trace:
            sizes = (request.layout.ends[count] for count in inputs.cached_block_counts)
            trace.cached_tokens = [min(s // BYTES_PER_TOKEN, request.prompt_tokens) for s in sizes]
            trace.chosen = engines[index]
        uncached_tokens = _get_uncached_tokens(inputs, index)
        decision = Dispatch(
            request,
            engines[index],
            loads[index],
            now,
            inputs.cached_block_counts[index],
            uncached_tokens,
            uncached_tokens * self.latency_model.prefill_seconds_per_token,
            sticky_engine is not None,
            PickStats(len(candidates.engines), inputs.max_cached_block_count, regret, durations),
        )
        return Defer(decision, delay) if delay else decision

    def record_pick(self, decision: Dispatch, stats: PickStats) -> None:
        engine, throttled = decision.engine, self._throttled_engines
        if max_count := stats.max_cached_block_count:
            self._replication.record_pick(
                decision.request.block_hashes[max_count - 1],
                self._pick_count,
                stats.candidate_count,
                stats.regret,
                decision.cached_block_count < max_count,
            )
        if engine.activity.is_rejecting:
            throttled.pop(engine, None)  # The dict stays in order of expiry.
            throttled[engine] = self._pick_count + len(self.engines)
        self._pick_count += 1
        while throttled and throttled[oldest := next(iter(throttled))] <= self._pick_count:
            del throttled[oldest]
        if engine in self._slow_engines:
            self._slow_engines[engine] = self._pick_count

    def record_poll(self) -> None:
        """Give engines without metrics the pool's averages. As idle ones they would be flooded."""
        self._poll_count += 1
        if self._poll_count * MAX_FULL_SCAN_ENGINES < len(self.engines):
            return
        self._poll_count = 0
        all_metrics = [engine.metrics for engine in self.engines]
        with_count = [metrics for metrics in all_metrics if metrics.latest.running is not None]
        with_usage = [metrics for metrics in all_metrics if metrics.latest.kv_usage is not None]
        if len(with_count) == len(with_usage) == len(all_metrics):
            return
        untracked = fmean([metrics.untracked_request_count for metrics in with_count] or [0.0])
        kv_base = fmean([metrics.kv_base for metrics in with_usage] or [0.0])
        kv_per_token = fmean([metrics.kv_per_token for metrics in with_usage] or [0.0])
        for metrics in all_metrics:
            metrics.impute(untracked, kv_base, kv_per_token)

    def _filter_throttled(
        self, engines: Sequence[Engine], request: SchedulingRequest
    ) -> Sequence[Engine]:
        """An engine that rejects requests at once has no load, so it would win most picks.

        One client may cause the rejections, so the engine keeps its sessions and cached prompts.
        """
        throttled = [e for e in engines if e.activity.is_rejecting and e in self._throttled_engines]
        if not throttled or len(throttled) == len(engines):
            return engines
        others = [engine for engine in engines if engine not in throttled]
        hashes = request.block_hashes
        cached_count = max(engine.cache.count_matching_blocks(hashes) for engine in others)
        return others + [
            engine
            for engine in throttled
            if engine.cache.count_matching_blocks(hashes) > cached_count
            or engine is request.session_engine
        ]

    def _pick_by_score(
        self, scores: Mapping[str, Sequence[int]], trace: SchedulingTrace | None
    ) -> int:
        rows = list(zip(*scores.values(), strict=True))
        totals = list(map(sum, rows))
        if trace:
            trace.term_names, trace.is_in_seconds = list(scores), False
            trace.terms = [[-score for score in row] for row in rows]
        max_total = max(totals)
        tied = [index for index, total in enumerate(totals) if total == max_total]
        return tied[self._pick_count % len(tied)]

    def _pick_by_cost(
        self, inputs: CostInputs, hashed: Sequence[Engine], trace: SchedulingTrace | None
    ) -> tuple[int, float]:
        """Return the engine's index, and the pick's `PickStats.regret`."""
        if trace:
            trace.term_names = TERM_NAMES
        costs, min_cost = self._compute_costs(inputs, trace.terms if trace else None)
        ranked = sorted(costs)
        tie_limit = ranked[0] + _TIE_TOLERANCE * self.latency_model.mean_prefill_seconds
        if bisect_right(ranked, tie_limit) == 1:
            index = costs.index(ranked[0])
        else:
            tied = [index for index, cost in enumerate(costs) if cost <= tie_limit]
            index = self._break_tie(inputs, tied, hashed)
        is_contended = inputs.loads[index].request_count or inputs.engines[index].cache.is_full
        return index, costs[index] - min_cost if is_contended else 0.0

    def _compute_costs(
        self, inputs: CostInputs, terms: list[Sequence[float]] | None
    ) -> tuple[list[float], float]:
        credit = 0.0
        if count := inputs.max_cached_block_count:
            credit = self._replication.get_credit(inputs.request.block_hashes[count - 1])
        retest_engine = self._find_retest_engine(inputs) if self._slow_engines else None
        model, decode_model = self.latency_model, self.decode_latency_model
        return compute_costs(inputs, model, decode_model, credit, retest_engine, terms)

    def _find_retest_engine(self, inputs: CostInputs) -> Engine | None:
        """Return an idle slow engine that is due for a request, which may show its recovery."""
        for engine, load in zip(inputs.engines, inputs.loads, strict=True):
            if engine in self._slow_engines and not load.request_count:
                rounds = (self._pick_count - self._slow_engines[engine]) / len(self.engines)
                if rounds >= get_rounds_to_retest(engine):
                    return engine
        return None

    def _break_tie(self, inputs: CostInputs, tied: list[int], hashed: Sequence[Engine]) -> int:
        """Use rendezvous hashing, so that replicas without shared state agree on a new prefix."""
        engines = inputs.engines
        key = inputs.request.get_affinity_key(inputs.max_cached_block_count)
        if key is None:
            return tied[self._pick_count % len(tied)]
        if hashed:
            tied = [index for index in tied if engines[index] in hashed] or tied
        weights = [(engines[i].seed ^ key) * _HASH_MULTIPLIER & _UINT64_MASK for i in tied]
        return tied[weights.index(max(weights))]

    def _apply_late_binding(self, inputs: CostInputs, index: int) -> tuple[int, float]:
        """Return the final index and its delay. A smaller decode batch does not justify a delay."""
        delay = self._compute_delay(inputs, index)
        if (
            delay
            and inputs.loads[index].pending_prefill_tokens
            and (idle := find_idle_peers(inputs.engines, inputs.loads, index))
        ):
            terms: list[Sequence[float]] = []
            self._compute_costs(inputs, terms)
            index = min([index, *idle], key=list(map(get_prefill_first_key, terms)).__getitem__)
            delay = self._compute_delay(inputs, index)
        return index, delay

    def _compute_delay(self, inputs: CostInputs, index: int) -> float:
        return self.dispatch_timer.compute_delay(
            inputs.engines[index],
            inputs.loads[index],
            inputs.loads,
            _get_uncached_tokens(inputs, index),
            inputs.request.created_at,
            inputs.now,
        )


def _get_uncached_tokens(inputs: CostInputs, index: int) -> int:
    request = inputs.request
    cached_tokens = request.layout.ends[inputs.cached_block_counts[index]] // BYTES_PER_TOKEN
    return max(request.prompt_tokens - cached_tokens, 1) if request.needs_prefill else 0
