"""Serves `/metrics` in time slices, so that a scrape never delays a stream."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any, NamedTuple, NoReturn

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, generate_latest

from datastore.gateway.http_route import HTTP_ROUTE
from datastore.meta import Key
from datastore.store import Store
from router.metrics.families import Gauge, LabelValues, MetricFamily, MetricRegistry

_SLICE_SECONDS = 0.002
_LAG_INTERVAL = 0.1
_LAG_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)


class _SingleMetricCollector(NamedTuple):
    metric: Metric

    def collect(self) -> Iterable[Metric]:
        return (self.metric,)


class MetricsExporter:
    """Renders `metrics` and `process`, the registry of the process and informer metrics."""

    def __init__(self, metrics: MetricRegistry, process: CollectorRegistry, store: Store) -> None:
        self._metrics = metrics
        self._process_registry = process
        self._loop_lag = metrics.add_histogram(
            "inferlane_event_loop_lag_seconds",
            "How late the event loop runs a timer, sampled ten times a second.",
            (),
            _LAG_BUCKETS,
        )
        self.is_pool_model: Callable[[str], bool] = lambda _: False
        """Whether an InferencePool's engine lists a model."""
        routes = store.routes, store.get_objects(HTTP_ROUTE)
        self._existence_checks: dict[str, Callable[[str], bool]] = {
            "model": lambda name: bool(store.get_routes(name)) or self.is_pool_model(name),
            "model_route": lambda name: any(Key(*name.split("/", 1)) in table for table in routes),
            "model_server": lambda name: Key(*name.split("/", 1)) in store.servers,
        }

    async def handle_scrape(self, request: web.BaseRequest) -> web.StreamResponse:
        return await self._send_metrics(request, self._metrics.families)

    async def handle_scrape_without_tenants(self, request: web.BaseRequest) -> web.StreamResponse:
        """Omit per-tenant series: no network policy can limit the client port to scrapers."""
        families = [family for family in self._metrics.families if "tenant" not in family.labels]
        return await self._send_metrics(request, families)

    async def _send_metrics(
        self, request: web.BaseRequest, families: Iterable[MetricFamily[Any]]
    ) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )
        await response.prepare(request)
        fragments: list[str] = []
        yield_at = monotonic() + _SLICE_SECONDS
        for fragment in self._render_fragments(families):
            fragments.append(fragment)
            if monotonic() > yield_at:
                await response.write("".join(fragments).encode())
                fragments.clear()
                await asyncio.sleep(0)
                yield_at = monotonic() + _SLICE_SECONDS
        await response.write_eof("".join(fragments).encode())
        return response

    async def watch_loop_lag(self) -> NoReturn:
        while True:
            due_at = monotonic() + _LAG_INTERVAL
            await asyncio.sleep(_LAG_INTERVAL)
            self._loop_lag.observe((), max(monotonic() - due_at, 0))

    def _render_fragments(self, families: Iterable[MetricFamily[Any]]) -> Iterator[str]:
        for metric in self._process_registry.collect():
            metric.samples = [s for s in metric.samples if not s.name.endswith("_created")]
            yield generate_latest(_SingleMetricCollector(metric)).decode()
        for flush in self._metrics.pre_scrape_hooks:
            yield from ("" for _ in flush())
        for family in families:
            yield family.format_header()
            for label_values in list(family):
                if label_values in family:
                    lines = family.format_series(label_values)
                    if self._is_obsolete(family, label_values):  # Its final scrape.
                        del family[label_values]
                    yield lines

    def _is_obsolete(self, family: MetricFamily[Any], label_values: LabelValues) -> bool:
        """Return whether the series' route or server is deleted, and any gauge value is 0."""
        if isinstance(family, Gauge) and family[label_values]:
            return False
        return any(
            label in self._existence_checks
            and value not in ("none", "unknown")
            and not self._existence_checks[label](value)
            for label, value in zip(family.labels, label_values, strict=True)
        )
