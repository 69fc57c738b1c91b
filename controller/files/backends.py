"""Feeds the routing table from engine URLs, with a route and a server for each listed model.

A backend that goes down keeps its models, so that clients get a retryable 503 and not a 404. A
backend whose polls only time out stays ready, since a busy engine often responds slowly.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain

from controller.files.snapshot import SourceSnapshot
from controller.routing.table import RoutingTable
from datastore.endpoints import EngineAddress
from datastore.meta import Key
from datastore.polling import ModelListObserver, PollFailure
from datastore.route import MODEL_ROUTE
from datastore.server import MODEL_SERVER, Endpoint

log = logging.getLogger(__name__)

_NAMESPACE = "default"
_FAILURE_THRESHOLD = 2
# Any other failure is a misconfiguration, which waiting does not fix.
_TRANSIENT_FAILURES = (PollFailure.TIMEOUT, PollFailure.UNAVAILABLE)


@dataclass
class _PolledBackend:
    """Tracks a backend's models and readiness from the polls of its `/v1/models`."""

    address: EngineAddress
    on_change: Callable[[], None]
    models: dict[str, str] = field(default_factory=dict)
    """The engine type, by model name."""
    failure_count: int = 0
    problem: str | None = None
    has_listed_models: bool = False
    is_starting: bool = True
    """True until its first model list, unless it is misconfigured. It may be loading a model."""
    polled: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def url(self) -> str:
        return f"{'https' if self.address.tls else 'http'}://{self.address}"

    @property
    def ready(self) -> bool:
        return self.failure_count < _FAILURE_THRESHOLD

    def on_models_listed(self, names: Collection[str], *, sglang: bool) -> None:
        models = {name: "SGLang" if sglang else "vLLM" for name in names if name.strip()}
        if self.problem or models != self.models or not self.has_listed_models:
            self.has_listed_models, self.is_starting = True, False
            log.info("%s serves %r", self.url, sorted(models))
            self.models, self.failure_count, self.problem = models, 0, None
            self.on_change()
        self.polled.set()

    def on_poll_failed(self, failure: PollFailure, detail: str) -> None:
        problem = f"Cannot list the models of {self.url}: {detail}"
        if failure is PollFailure.TLS:
            problem += "; --engine-ca-file can name its CA, or is it plain http?"
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem, previous = problem, (self.ready, self.is_starting)
        self.failure_count += failure is not PollFailure.TIMEOUT
        self.is_starting = not self.has_listed_models and failure in _TRANSIENT_FAILURES
        if previous != (self.ready, self.is_starting):
            self.on_change()
        self.polled.set()


class BackendSource:
    """`synced` is set once every backend has been polled, and one has listed its models."""

    def __init__(
        self,
        addresses: Iterable[EngineAddress],
        table: RoutingTable,
        watch: Callable[[Endpoint, ModelListObserver], None],
    ) -> None:
        self.synced = asyncio.Event()
        self._table = table
        self._snapshot = SourceSnapshot()
        self._any_listed = asyncio.Event()
        self._backends: dict[Endpoint, _PolledBackend] = {}
        for host, port, tls in addresses:
            address = EngineAddress(host, port or 80, bool(tls))
            endpoint = Endpoint(address.to_pod(_NAMESPACE).key, "", host, port or 80, bool(tls))
            self._backends[endpoint] = _PolledBackend(address, self._update_table)
        for endpoint, backend in self._backends.items():
            watch(endpoint, backend)

    @property
    def problems(self) -> list[str]:
        return [backend.problem for backend in self._backends.values() if backend.problem]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._table.run())
            for backend in self._backends.values():
                await backend.polled.wait()
            await self._any_listed.wait()
            await self._table.wait_until_idle()
            self.synced.set()

    def _update_table(self) -> None:
        previous, self._snapshot = self._snapshot, _build_snapshot(self._backends.values())
        for step in chain(*self._snapshot.diff_from(previous, self._table)):
            step()
        backends = self._backends.values()
        self._table.store.discovery_pending = any(backend.is_starting for backend in backends)
        if any(backend.has_listed_models for backend in backends):
            self._any_listed.set()


def _build_snapshot(backends: Iterable[_PolledBackend]) -> SourceSnapshot:
    snapshot = SourceSnapshot()
    servers, routes = snapshot.objects[MODEL_SERVER.name], snapshot.objects[MODEL_ROUTE.name]
    for backend in backends:
        pod = backend.address.to_pod(_NAMESPACE, ready=backend.ready)
        for model, engine in backend.models.items():
            key = Key(_NAMESPACE, model)
            snapshot.own_pods[key] = (*snapshot.own_pods.get(key, ()), pod)
            if key in servers:
                continue
            metadata = {"namespace": _NAMESPACE, "name": model}
            server = {
                "inferenceEngine": engine,
                "workloadSelector": {"matchLabels": {"inferlane/backend": "true"}},
                "workloadPort": {"port": backend.address.port},
            }
            route = {"modelName": model, "rules": [{"targetModels": [{"modelServerName": model}]}]}
            servers[key] = MODEL_SERVER.parse({"metadata": metadata, "spec": server})
            routes[key] = MODEL_ROUTE.parse({"metadata": metadata, "spec": route})
    return snapshot
