"""`inferlane_required_replicas`: a server's offered load divided by one pod's capacity.

Each router counts only its own requests and does not round, so the routers' values can be summed
whether or not they share state. They are computed at a scrape, and depend on elapsed time, not on
the number of scrapes.
"""

from collections.abc import Callable, Iterator
from typing import override

from datastore.meta import Key
from datastore.server import PDRole
from router.engines.backend import ServerBackend
from router.engines.fleet import Fleet
from router.engines.observer import FleetObserver
from router.metrics.families import MetricRegistry
from router.scaling.capacity import CapacityModel, RequestCost
from router.scaling.forecast import (
    estimate_pods_for_arrivals,
    estimate_pods_for_backlog,
    estimate_pods_for_spike,
)
from router.scaling.history import PERIOD_SECONDS, DemandHistory
from router.scheduling.latency_model import LatencyModel
from router.scheduling.scheduler import Scheduler

_DEFAULT_START_SECONDS = 120.0
# A slower start means that the pod waited for a node, and no trend lasts that long.
_MAX_START_SECONDS = 300.0
# From a scrape to the autoscaler's next decision.
_AUTOSCALER_DELAY = 15.0
# An HPA counts in thousandths, and must not round a small load to 0.
_MIN_REPLICAS = 0.001
_AGGREGATED_ROLES: tuple[PDRole | None, ...] = (None,)
_DISAGGREGATED_ROLES: tuple[PDRole | None, ...] = ("prefill", "decode")


class _ServerScalingState:
    def __init__(self, backend: ServerBackend, now: float) -> None:
        self.backend = backend
        self.history = DemandHistory(backend.demand, now)
        self.capacities: dict[PDRole | None, CapacityModel] = {}
        self.prompt_tokens = 0.0
        self.start_seconds = _DEFAULT_START_SECONDS
        self._starting: dict[Key, float] = {}

    def update_start_time(self, now: float) -> None:
        """Update `start_seconds`, the time from a pod's first appearance to its first readiness."""
        ready_pods = self.backend.by_pod
        if durations := [now - since for pod, since in self._starting.items() if pod in ready_pods]:
            self.start_seconds += (min(max(durations), _MAX_START_SECONDS) - self.start_seconds) / 2
        starting = (pod for pod in self.backend.server.unready_pods if pod not in ready_pods)
        self._starting = {pod: self._starting.get(pod, now) for pod in starting}


class RequiredReplicas(FleetObserver):
    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        get_max_in_flight: Callable[[], int | None],
        metrics: MetricRegistry,
    ) -> None:
        """`get_max_in_flight` returns the queue's limit on requests per pod."""
        self._clock = fleet.clock
        self._scheduler = scheduler
        self._get_max_in_flight = get_max_in_flight
        self._servers: dict[Key, _ServerScalingState] = {}
        self._gauge = metrics.add_gauge(
            "inferlane_required_replicas",
            "Pods needed for the work offered to this router. Sum it over the routers.",
            ("model_server", "role"),
        )
        metrics.pre_scrape_hooks.append(self._update_gauges)
        fleet.add_observer(self)

    @override
    def on_backend_changed(self, key: Key, backend: ServerBackend | None) -> None:
        if backend is None:
            self._servers.pop(key, None)
            self._set_gauges(key, {})
        elif key not in self._servers:
            self._servers[key] = _ServerScalingState(backend, self._clock())

    def _update_gauges(self) -> Iterator[None]:
        for key in list(self._servers):
            if server := self._servers.get(key):
                self._set_gauges(key, self._estimate_replicas(server, self._clock()))
                yield

    def _set_gauges(self, key: Key, pods: dict[PDRole | None, float]) -> None:
        name = str(key)
        for role in _AGGREGATED_ROLES + _DISAGGREGATED_ROLES:
            if role in pods:
                self._gauge[name, role or "none"] = pods[role]
            else:
                self._gauge.pop((name, role or "none"), None)

    def _estimate_replicas(
        self, server: _ServerScalingState, now: float
    ) -> dict[PDRole | None, float]:
        """Return the required pods by role. Omit a role whose cost is unknown."""
        backend, rates = server.backend, server.history.get_period_rates(now)
        is_disaggregated = backend.server.spec.workload_selector.pd_group
        roles = _DISAGGREGATED_ROLES if is_disaggregated else _AGGREGATED_ROLES
        server.update_start_time(now)
        rate, open_count = rates[-1], backend.demand.open_request_count
        if not (rate.requests or open_count):
            # Other users of the pods may report nothing, and this 0 would then be the sum.
            is_in_use = any(
                engine.load.request_count or engine.metrics.untracked_request_count
                for engine in backend.members
            )
            is_new = now < server.history.started_at + PERIOD_SECONDS
            return {} if is_in_use or is_new else dict.fromkeys(roles, 0.0)
        if rate.requests:
            server.prompt_tokens = rate.tokens / rate.requests
        costs = {
            role: cost for role in roles if (cost := self._estimate_role_cost(server, role, now))
        }
        tokens, horizon = server.prompt_tokens, server.start_seconds + _AUTOSCALER_DELAY
        duration = sum(cost.per_token * tokens + cost.decode for cost in costs.values())
        latest, replicas = server.history.get_short_window_rate(now), {}
        for role, cost in costs.items():
            pods = max(
                estimate_pods_for_arrivals(rates, cost, horizon),
                estimate_pods_for_spike(rates, latest, cost),
            )
            pods += estimate_pods_for_backlog(open_count, tokens, rate, cost, duration)
            replicas[role] = max(pods, _MIN_REPLICAS)
        return replicas

    def _estimate_role_cost(
        self, server: _ServerScalingState, role: PDRole | None, now: float
    ) -> RequestCost | None:
        backend = server.backend
        engines = backend.prefill_engines if role == "prefill" else backend.available_engines
        latency_model = self._scheduler.get_latency_model(backend.key, role) or LatencyModel()
        capacity = server.capacities.setdefault(role, CapacityModel(role))
        return capacity.estimate_cost(engines, latency_model, self._get_max_in_flight(), now)
