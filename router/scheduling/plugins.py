"""Kthena's scheduler plugins, for users who bring its config file.

The formulas are Kthena's, except for an engine without metrics: Kthena treats that as idle, and
these as average.
"""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from datastore.server import KV_EVENTS_PORT_ANNOTATION
from router.engines.engine import Engine
from router.engines.prefix_cache import MAX_BLOCKS_PER_POD
from router.engines.prefix_index import BlockLayout
from router.scheduling.config import (
    KVCacheAwareArgs,
    LeastLatencyArgs,
    LeastRequestArgs,
    PrefixCacheArgs,
    SchedulerConfig,
)
from router.scheduling.cost import CostInputs

log = logging.getLogger(__name__)

type _Durations = list[tuple[str, str, float]]


class FilterPlugin(Protocol):
    def accepts_engine(self, engine: Engine, adapter: str | None) -> bool: ...


class ScorePlugin(Protocol):
    def score_engines(self, inputs: CostInputs) -> list[float]:
        """Return a score from 0 to 100 for each engine."""
        ...


@dataclass(frozen=True)
class LeastRequest:
    max_waiting: int

    def accepts_engine(self, engine: Engine, adapter: str | None) -> bool:
        return (engine.metrics.latest.waiting or 0) < self.max_waiting

    def score_engines(self, inputs: CostInputs) -> list[float]:
        loads = [self._compute_load(engine) for engine in inputs.engines]
        max_load = max(loads)
        return [100 * (max_load - load) / max_load if max_load else 100.0 for load in loads]

    @staticmethod
    def _compute_load(engine: Engine) -> float:
        request_count = engine.load.request_count
        return request_count + 100 * max(request_count - (engine.metrics.latest.running or 0), 0)


class LoraAffinity:
    def accepts_engine(self, engine: Engine, adapter: str | None) -> bool:
        return adapter is None or engine.inventory.has_model(adapter)


class GpuUsage:
    def score_engines(self, inputs: CostInputs) -> list[float]:
        usages = [engine.metrics.latest.kv_usage for engine in inputs.engines]
        known = [usage for usage in usages if usage is not None]
        average = sum(known) / len(known) if known else 0.0
        return [100 * (1 - (average if usage is None else usage)) for usage in usages]


@dataclass(frozen=True)
class LeastLatency:
    ttft_weight: float

    def score_engines(self, inputs: CostInputs) -> list[float]:
        weight = self.ttft_weight
        ttft_scores = self._normalize([engine.metrics.ttft_seconds for engine in inputs.engines])
        tpot_scores = self._normalize([engine.metrics.tpot_seconds for engine in inputs.engines])
        return [
            50.0 if ttft is None or tpot is None else weight * ttft + (1 - weight) * tpot
            for ttft, tpot in zip(ttft_scores, tpot_scores, strict=True)
        ]

    @staticmethod
    def _normalize(times: list[float | None]) -> list[float | None]:
        known = [time for time in times if time is not None]
        low, high = min(known, default=0.0), max(known, default=0.0)
        return [
            None if time is None else 100 * (high - time) / (high - low) if high > low else 100
            for time in times
        ]


@dataclass(frozen=True)
class PrefixMatch:
    top_k: int | None

    def score_engines(self, inputs: CostInputs) -> list[float]:
        counts, scores = inputs.cached_block_counts, [0.0] * len(inputs.engines)
        holders = [index for index, count in enumerate(counts) if count]
        holders.sort(key=lambda index: (-counts[index], inputs.loads[index].request_count))
        for index in holders[: self.top_k]:
            scores[index] = 100 * counts[index] / len(inputs.request.block_hashes)
        return scores


class RandomScore:
    def score_engines(self, inputs: CostInputs) -> list[float]:
        return [random.randint(0, 100) for _ in inputs.engines]


class PluginProfile:
    """The plugins that a config enables, and the shape of the prefix index that they need."""

    def __init__(self, config: SchedulerConfig) -> None:
        max_waiting = config.get_plugin_args("least-request", LeastRequestArgs).max_waiting_requests
        least_request = LeastRequest(max_waiting or 10)
        prefix = config.get_plugin_args("prefix-cache", PrefixCacheArgs)
        latency = config.get_plugin_args("least-latency", LeastLatencyArgs)
        filters: dict[str, FilterPlugin] = {
            "least-request": least_request,
            "lora-affinity": LoraAffinity(),
        }
        scorers: dict[str, ScorePlugin] = {
            "gpu-usage": GpuUsage(),
            "kvcache-aware": PrefixMatch(top_k=None),
            "least-latency": LeastLatency(latency.ttft_weight),
            "least-request": least_request,
            "prefix-cache": PrefixMatch(prefix.top_k_matches),
            "random": RandomScore(),
        }
        weights = {plugin.name: max(plugin.weight, 0) for plugin in config.plugins.score.enabled}
        if "random" in weights and len(weights) > 1:
            log.warning("the random plugin is left out, because other score plugins are enabled")
            del weights["random"]
        if "kvcache-aware" in weights:
            log.warning(
                "the kvcache-aware plugin scores by the router's own prefix index. It follows the"
                " KV events of servers that have the annotation %s, not those in Redis",
                KV_EVENTS_PORT_ANNOTATION,
            )
            if unused := config.get_plugin_args(
                "kvcache-aware", KVCacheAwareArgs
            ).describe_ignored_args():
                log.warning(
                    "these arguments of kvcache-aware have no effect: %s", "; ".join(unused)
                )
        for name in (name for name, weight in weights.items() if not weight):
            log.warning("the %s plugin has no effect, because its weight is not above 0", name)
        self.filters = {name: filters[name] for name in config.plugins.filter.enabled}
        self.scorers = [(name, scorers[name], weight) for name, weight in weights.items()]
        self.layout, self.max_blocks = BlockLayout.build_default(), MAX_BLOCKS_PER_POD
        if "prefix-cache" in weights:
            self.layout = BlockLayout([prefix.block_size_to_hash] * prefix.max_blocks_to_match)
            self.max_blocks = prefix.max_hash_cache_size

    def run_filter(
        self, name: str, engines: Sequence[Engine], adapter: str | None, durations: _Durations
    ) -> Sequence[Engine]:
        """Return the engines that pass, or all if none does: queueing beats a rejection."""
        started_at, plugin = perf_counter(), self.filters[name]
        accepted = [engine for engine in engines if plugin.accepts_engine(engine, adapter)]
        durations.append((name, "filter", perf_counter() - started_at))
        return accepted or engines

    def run_scorers(self, inputs: CostInputs, durations: _Durations) -> dict[str, list[int]]:
        """Return each plugin's weighted scores. The session's engine gets more than their sum."""
        scores = {}
        for name, scorer, weight in self.scorers:
            started_at = perf_counter()
            scores[name] = [weight * int(score) for score in scorer.score_engines(inputs)]
            durations.append((name, "score", perf_counter() - started_at))
        if session_engine := inputs.request.session_engine:
            bonus = 100 * sum(weight for _, _, weight in self.scorers) + 1
            scores["session"] = [bonus * (engine is session_engine) for engine in inputs.engines]
        return scores
