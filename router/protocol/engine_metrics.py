"""Parses the metrics that scheduling needs from an engine's Prometheus exposition.

It has hundreds of lines, mostly histogram buckets, and a general parser would take milliseconds.
One regular expression finds the required lines; the rest are never split.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from router.protocol.engines import PROFILES, SGLANG, VLLM
from router.protocol.engines.profile import MetricNames


class SumAndCount(NamedTuple):
    """A pair of monotonic counters: seconds and requests, or hits and lookups."""

    total: float
    event_count: float


@dataclass(frozen=True, slots=True)
class EngineMetrics:
    """The result of one scrape. None means that the engine did not report the metric."""

    waiting: float | None = None
    deferred: float = 0.0
    """The part of `waiting` that waits for a KV transfer or an adapter, not for capacity."""
    running: float | None = None
    rank_count: int = 1
    """The number of data-parallel replicas."""
    is_asleep: bool = False
    processed_tokens: float | None = None
    """The total of computed tokens, if the engine updates it at each step."""
    kv_usage: float | None = None
    cache_tokens: int | None = None
    ttft: SumAndCount | None = None
    tpot: SumAndCount | None = None
    hit_rate: float | None = None
    active_adapters: frozenset[str] = frozenset()
    adapter_slots: int | None = None
    started_at: float | None = None

    def has_progressed_since(self, previous: EngineMetrics) -> bool:
        """Compare tokens and KV usage: during a long prefill, only the KV usage grows."""
        if (
            previous.processed_tokens is not None
            and (self.processed_tokens or 0) > previous.processed_tokens
        ):
            return True
        return previous.kv_usage is not None and (self.kv_usage or 0) > previous.kv_usage

    def has_restarted_since(self, previous: EngineMetrics) -> bool:
        if (
            previous.started_at
            and self.started_at
            and abs(self.started_at - previous.started_at) > 1e-3
        ):
            return True
        ttft_counts = [
            metrics.ttft.event_count if metrics.ttft else 0 for metrics in (previous, self)
        ]
        return ttft_counts[1] < ttft_counts[0]


_WAITING_BY_REASON, _SLEEP_STATE = b"num_requests_waiting_by_reason", b"engine_sleep_state"
_TTFT_NAMES = ((b"time_to_first_token_seconds_sum", b"time_to_first_token_seconds_count"),)
_METRIC_NAMES = {
    *(
        _WAITING_BY_REASON,
        _SLEEP_STATE,
        b"cache_config_info",
        b"max_total_num_tokens",
        b"lora_requests_info",
    ),
    *_TTFT_NAMES[0],
    *chain.from_iterable(profile.metric_names.list_all() for profile in PROFILES),
}
_SAMPLE_LINE = re.compile(
    rb"\n(vllm|sglang)[:_](%b)(\{.*\})?[ \t]+(\S+)" % b"|".join(_METRIC_NAMES)
)
_START_TIME_LINE = re.compile(rb"\nprocess_start_time_seconds[ \t]+(\S+)")
_LABEL = re.compile(rb'[{,] ?(\w+)="([^"\\]*(?:\\.[^"\\]*)*)"')

# No valid value is larger, and sums of smaller values cannot overflow.
_MAX_VALUE = 1e18


def parse_metrics(exposition: bytes) -> EngineMetrics:
    """Parse the metrics of vLLM or SGLang. Invalid lines are skipped."""
    exposition = b"\n" + exposition
    samples = _SampleIndex(exposition)
    active_adapters, adapter_slots = samples.get_adapters()
    names = samples.get_metric_names()
    deferred = [value for name in names.in_transfer for value in samples.get_replica_values(name)]
    waiting = [
        value for name in names.waiting for value in samples.get_replica_values(name)
    ] + deferred
    running = samples.get_replica_values(*names.running)
    kv_usage = samples.get_replica_values(*names.kv_usage)
    hit_rate = samples.get_replica_values(*names.hit_rate)
    if (hits := samples.get_sum_and_count(names.prefix_hits)) and hits.event_count:
        hit_rate = [hits.total / hits.event_count]
    if capacity := samples.get_values((_WAITING_BY_REASON,), b'reason="capacity"'):
        deferred = [max(sum(waiting) - sum(capacity), 0.0)]
    tokens = samples.get_values(names.tokens)
    start_time = _START_TIME_LINE.search(exposition)
    return EngineMetrics(
        waiting=sum(waiting) if waiting else None,
        deferred=sum(deferred),
        running=sum(running) if running else None,
        rank_count=len(running) or 1,
        is_asleep=0 in samples.get_values((_SLEEP_STATE,), b'sleep_state="awake"'),
        processed_tokens=sum(tokens) if tokens else None,
        kv_usage=min(fmean(kv_usage), 1.0) if kv_usage else None,
        cache_tokens=samples.get_cache_tokens() or None,
        ttft=samples.get_sum_and_count(_TTFT_NAMES),
        tpot=samples.get_sum_and_count(names.per_token),
        hit_rate=fmean(hit_rate) if hit_rate else None,
        active_adapters=active_adapters,
        adapter_slots=adapter_slots,
        started_at=_parse_number(start_time[1]) if start_time else None,
    )


class _SampleIndex:
    """The labels and values of the required samples, by metric name."""

    def __init__(self, exposition: bytes) -> None:
        self._samples: defaultdict[bytes, list[tuple[bytes, float]]] = defaultdict(list)
        self._is_sglang = False
        for prefix, name, labels, text in _SAMPLE_LINE.findall(exposition):
            if (value := _parse_number(text)) is not None:
                self._samples[name].append((labels, value))
                self._is_sglang = prefix == b"sglang"

    def get_metric_names(self) -> MetricNames:
        return (SGLANG if self._is_sglang else VLLM).metric_names

    def get_values(self, names: tuple[bytes, ...], label: bytes = b"") -> list[float]:
        lines = (line for name in names for line in self._samples.get(name, ()))
        return [value for labels, value in lines if label in labels]

    def get_replica_values(self, *names: bytes) -> list[float]:
        """Return one value per data-parallel replica, for the first of `names` that is present."""
        lines = next((self._samples[name] for name in names if name in self._samples), [])
        if len(lines) < 2:
            return [value for _, value in lines]
        # SGLang repeats a replica's value for each rank, and adds a series per priority.
        replicas: dict[tuple[bytes | None, ...], float] = {}
        for text, value in lines:
            labels = _parse_labels(text)
            replica = labels.get(b"model_name"), labels.get(b"engine"), labels.get(b"dp_rank")
            replicas[replica] = max(value, replicas.get(replica, 0.0))
        return list(replicas.values())

    def get_sum_and_count(self, pairs: tuple[tuple[bytes, bytes], ...]) -> SumAndCount | None:
        for pair in pairs:
            if all(name in self._samples for name in pair):
                return SumAndCount(
                    *(sum(value for _, value in self._samples[name]) for name in pair)
                )
        return None

    def get_cache_tokens(self) -> int:
        if sizes := self.get_replica_values(b"max_total_num_tokens"):
            return int(sum(sizes))
        replicas: dict[tuple[bytes | None, ...], float] = {}
        for text, _ in self._samples.get(b"cache_config_info", ()):
            labels = _parse_labels(text)
            size = _parse_number(labels.get(b"block_size") or labels.get(b"page_size", b""))
            count = _parse_number(labels.get(b"num_gpu_blocks") or labels.get(b"num_pages", b""))
            if tokens := _parse_number(labels.get(b"kv_cache_size_tokens", b"")):
                replicas[labels.get(b"engine"), labels.get(b"dp_rank")] = tokens
            elif size and count:  # Each of vLLM's engines repeats the blocks of all of them.
                replicas[None, labels.get(b"dp_rank")] = size * count
        return int(sum(replicas.values()))

    def get_adapters(self) -> tuple[frozenset[str], int | None]:
        """Return the active adapters, and the number of adapter slots on the GPU."""
        if b"lora_requests_info" not in self._samples:
            return frozenset(), None
        # The value is a timestamp, and older series are still exported.
        labels = _parse_labels(
            max(self._samples[b"lora_requests_info"], key=lambda line: line[1])[0]
        )
        names = b",".join(
            labels.get(key, b"") for key in (b"running_lora_adapters", b"waiting_lora_adapters")
        )
        active = frozenset(name.strip() for name in names.decode(errors="replace").split(","))
        slots = _parse_number(labels.get(b"max_lora", b""))
        return active - {""}, int(slots) if slots else None


def _parse_labels(text: bytes) -> dict[bytes, bytes]:
    return dict(_LABEL.findall(text))


def _parse_number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and 0 <= value <= _MAX_VALUE else None
