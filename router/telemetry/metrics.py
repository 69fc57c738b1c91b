"""The request path's metrics. Those that Kthena has keep its names, labels and buckets.

A request updates one aggregate, and a scrape expands the aggregates into their many series.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Final

from router.clock import Clock
from router.context import RequestContext
from router.metrics.families import LabelValues, MetricRegistry

_Bounds = tuple[float, ...]

LATENCY_BUCKETS: _Bounds = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_TPOT_BUCKETS: _Bounds = (0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1)
_DESTINATION_LABELS: Final = ("model_route", "backend_type", "backend_name", "upstream_model")
_UNRESOLVED_LABEL_VALUES: Final = ("none", "unresolved", "none")


class _RequestAggregate:
    """The requests with the same labels that have ended since the last scrape."""

    def __init__(self) -> None:
        self.buckets = [0] * (len(LATENCY_BUCKETS) + 1)
        self.seconds = 0.0
        self.has_usage = False
        self.input = self.output = self.cached = 0


class RequestMetrics:
    def __init__(self, metrics: MetricRegistry, clock: Clock) -> None:
        self._clock = clock
        self.requests = metrics.add_counter(
            "kthena_router_requests_total",
            "Completed requests, by outcome.",
            ("model", "path", "status_code", "error_type", *_DESTINATION_LABELS),
        )
        self.duration = metrics.add_histogram(
            "kthena_router_request_duration_seconds",
            "From a request's headers to the end of its response.",
            ("model", "path", "status_code", *_DESTINATION_LABELS),
            LATENCY_BUCKETS,
        )
        self.tokens = metrics.add_counter(
            "kthena_router_tokens_total",
            "Tokens as engines report them, else as estimated.",
            ("model", "path", "token_type", *_DESTINATION_LABELS),
        )
        self.active = metrics.add_gauge("kthena_router_active_requests", "Requests in the router.")
        self.downstream = metrics.add_gauge(
            "kthena_router_active_downstream_requests",
            "Requests that have matched a route and not ended.",
            ("model",),
        )
        self.upstream = metrics.add_gauge(
            "kthena_router_active_upstream_requests",
            "Requests open towards engines and providers.",
            ("model_server", *_DESTINATION_LABELS),
        )
        by_backend = ("model", "backend_name")
        self.first_token = metrics.add_histogram(
            "inferlane_time_to_first_token_seconds",
            "From a streamed request's headers to its first token.",
            by_backend,
            LATENCY_BUCKETS,
        )
        self.inter_token = metrics.add_histogram(
            "inferlane_inter_token_latency_seconds",
            "The mean time between output tokens, observed once per stream.",
            by_backend,
            _TPOT_BUCKETS,
        )
        self.cached_tokens = metrics.add_counter(
            "inferlane_cached_tokens_total",
            "Input tokens that engines report as cached.",
            by_backend,
        )
        self._active_requests: dict[RequestContext, None] = {}
        self._aggregates: dict[LabelValues, _RequestAggregate] = {}
        metrics.pre_scrape_hooks.append(self._flush_aggregates)

    def record_request_start(self, context: RequestContext) -> None:
        self._active_requests[context] = None

    def record_request_end(self, context: RequestContext) -> None:
        del self._active_requests[context]
        target, outcome, started_at = context.target, context.outcome, context.started_at
        # A name becomes a label only if a route serves it, so clients cannot add series.
        is_routed = target is not None and not context.request.is_model_unlisted
        model = context.request.model if is_routed else "unknown"
        route, backend_type, backend = target.labels if target else _UNRESOLVED_LABEL_VALUES
        upstream = (context.upstream_model if is_routed else "") or "none"
        path, status = context.request.api.label, str(context.status)
        labels = model, path, status, context.error_type, route, backend_type, backend, upstream
        if (aggregate := self._aggregates.get(labels)) is None:
            aggregate = self._aggregates[labels] = _RequestAggregate()
        for attempt in context.attempts if context.retry.failed_targets and is_routed else ():
            self.upstream[_build_upstream_labels(*attempt.target.labels, attempt.model)] += 0
        seconds = self._clock() - started_at
        aggregate.seconds += seconds
        aggregate.buckets[bisect_left(LATENCY_BUCKETS, seconds)] += 1
        if (usage := context.billed_usage) is not None:
            aggregate.has_usage = True
            aggregate.input += usage.input_tokens
            aggregate.output += usage.output_tokens
            is_single_attempt = len(context.attempts) == 1
            aggregate.cached += (
                usage.cached_tokens if is_single_attempt else context.cached_tokens or 0
            )
            if outcome.is_streamed:
                self.first_token.observe((model, backend), outcome.first_token_at - started_at)
                if usage.output_tokens > 1:
                    decode_seconds = outcome.ended_at - outcome.first_token_at
                    self.inter_token.observe(
                        (model, backend), decode_seconds / (usage.output_tokens - 1)
                    )

    def _flush_aggregates(self) -> Iterator[None]:
        for key in list(self._aggregates):
            # A concurrent scrape may have taken it.
            if aggregate := self._aggregates.pop(key, None):
                self._add_aggregate(key, aggregate)
                yield
        for gauge in (self.downstream, self.upstream):
            gauge.update(dict.fromkeys(gauge, 0))
        self.active[()] = len(self._active_requests)
        for context in self._active_requests:
            if context.target is not None:
                self.downstream[context.request.model_label,] += 1
            for attempt in context.attempts:
                model = "none" if context.request.is_model_unlisted else attempt.model
                labels = _build_upstream_labels(*attempt.target.labels, model)
                self.upstream[labels] += attempt.outcome is None

    def _add_aggregate(self, labels: LabelValues, aggregate: _RequestAggregate) -> None:
        model, path, status, _, route, backend_type, backend, upstream = labels
        destination = route, backend_type, backend, upstream
        self.requests[labels] += sum(aggregate.buckets)
        self.duration.merge(
            (model, path, status, *destination), [*aggregate.buckets, aggregate.seconds]
        )
        if route != "none":
            self.downstream[model,] += 0
        if upstream != "none":
            self.upstream[_build_upstream_labels(*destination)] += 0
        if aggregate.has_usage:
            self.tokens[(model, path, "input", *destination)] += aggregate.input
            self.tokens[(model, path, "output", *destination)] += aggregate.output
            self.cached_tokens[model, backend] += aggregate.cached


def _build_upstream_labels(route: str, backend_type: str, backend: str, model: str) -> LabelValues:
    return (
        backend if backend_type == "model_server" else "none",
        route,
        backend_type,
        backend,
        model,
    )
