"""Per-pod metrics of attempts: count, failures, TTFT and cached tokens.

A pod's totals last while it belongs to its server, and a scrape copies them to its series.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Final, override

from datastore.meta import Key
from router.context import FailureKind, RequestContext
from router.engines.backend import ServerBackend
from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.engines.observer import FleetObserver
from router.metrics.families import MetricRegistry
from router.telemetry.metrics import LATENCY_BUCKETS

# Prometheus would rename a `pod` label, since it gives the router's own pod that one.
_LABELS: Final = ("model_server", "engine_pod")


class _PodTotals:
    def __init__(self) -> None:
        self.requests = self.failures = 0
        self.ttft_buckets = [0] * (len(LATENCY_BUCKETS) + 1)
        self.seconds = 0.0
        self.input = self.cached = 0
        self.reports_cached = False


class PodMetrics(FleetObserver):
    def __init__(self, fleet: Fleet, metrics: MetricRegistry) -> None:
        self._requests = metrics.add_counter(
            "inferlane_pod_requests_total", "Attempts sent to a pod.", _LABELS
        )
        self._failures = metrics.add_counter(
            "inferlane_pod_failures_total",
            "Attempts that a pod failed, whether or not a retry succeeded.",
            _LABELS,
        )
        self._first_token = metrics.add_histogram(
            "inferlane_pod_time_to_first_token_seconds",
            "From sending a stream, or the prefill of a pair, to its first token.",
            _LABELS,
            LATENCY_BUCKETS,
        )
        self._input = metrics.add_counter(
            "inferlane_pod_input_tokens_total",
            "Input tokens of a pod's completed responses.",
            _LABELS,
        )
        self._cached = metrics.add_counter(
            "inferlane_pod_cached_tokens_total",
            "Input tokens of a pod's completed responses that it reports as cached.",
            _LABELS,
        )
        self._totals: dict[tuple[Key, str], _PodTotals] = {}
        metrics.pre_scrape_hooks.append(self._export_totals)
        fleet.add_observer(self)

    @override
    def on_member_changed(self, backend: ServerBackend, engine: Engine) -> None:
        key = backend.key, engine.name
        if engine.endpoint.pod not in backend.by_pod:
            self._totals.pop(key, None)
            counters = self._requests, self._failures, self._input, self._cached
            for family in (*counters, self._first_token):
                family.pop((str(backend.key), engine.name), None)
        elif key not in self._totals:
            self._totals[key] = (
                _PodTotals()
            )  # `rate()` misses a first failure unless it has seen a 0.

    def record_attempts(self, context: RequestContext) -> None:
        for attempt in context.attempts:
            outcome, role = attempt.outcome, attempt.binding.role
            totals = self._totals.get((attempt.backend.key, attempt.engine.name))
            # An attempt that was reserved and never sent has no end.
            if totals is None or outcome is None or not outcome.ended_at:
                continue
            totals.requests += 1
            if outcome.first_token_at and (outcome.is_streamed or role == "prefill"):
                ttft = outcome.first_token_at - attempt.started_at
                totals.ttft_buckets[bisect_left(LATENCY_BUCKETS, ttft)] += 1
                totals.seconds += ttft
            if (failure := outcome.failure) is not None:
                if (
                    failure.kind.source == "upstream"
                    and failure.kind is not FailureKind.CLIENT_ERROR
                ):
                    totals.failures += 1
            elif (usage := outcome.usage) is not None and role != "decode":
                totals.input += usage.input_tokens
                totals.cached += usage.cached_tokens
                totals.reports_cached |= usage.reports_cached

    def _export_totals(self) -> Iterator[None]:
        for key in list(self._totals):
            # The pod may have been removed since the last yield.
            if totals := self._totals.get(key):
                labels = str(key[0]), key[1]
                self._requests[labels], self._failures[labels] = totals.requests, totals.failures
                if any(totals.ttft_buckets):
                    self._first_token[labels] = [*totals.ttft_buckets, totals.seconds]
                if totals.reports_cached:
                    self._input[labels], self._cached[labels] = totals.input, totals.cached
                yield
