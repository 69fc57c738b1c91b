"""Builds the report that `inferlane status` and the page show.

Each row starts from its Kubernetes condition. Diagnoses then propagate from pods to servers and
from targets to routes, so that no row is healthier than its dependencies.
"""

from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any

from msgspec.structs import asdict

from datastore.endpoints import EngineAddress
from datastore.gateway.gateway import OTHER_CONTROLLER
from datastore.gateway.http_route import HTTP_ROUTE
from datastore.gateway.pool import INFERENCE_POOL
from datastore.kind import Kind, Resource
from datastore.meta import Key
from datastore.provider import EXTERNAL_MODEL_PROVIDER, ExternalModelProviderSpec
from datastore.route import MODEL_ROUTE, ModelRouteRule, ModelRouteSpec, get_fallback_names
from datastore.server import MODEL_SERVER, Endpoint, ModelServerSpec, get_pool_server_key
from datastore.time_slicing import iter_time_sliced
from router.app import Router
from router.debug.inventory import ResourceInventory
from router.debug.views import (
    GenericObjectView,
    LoadView,
    ObjectView,
    PodView,
    ProviderView,
    RouterStatus,
    RouteView,
    ServerView,
)
from router.engines.backend_diagnosis import (
    TERMINATING,
    PodDiagnosis,
    describe_missing_models,
    diagnose_adapter,
    diagnose_backend,
    diagnose_model,
    diagnose_pods,
)
from router.engines.diagnosis import MIN_ERROR_RATE, diagnose_engine, get_recent_ttft
from router.engines.engine import Engine

DEGRADED = "Degraded"
"""The reason of an object that serves although one of its dependencies has a problem."""
_FAILING = "Failing"
_MAX_BACKEND_PROBLEMS = 10
_TRAFFIC_WINDOW_SECONDS = 30.0
# Higher than `MIN_ERROR_RATE`: some clients always exceed a limit or request an unknown model.
_MIN_REJECTION_RATE = 0.1


async def build_status(router: Router, inventory: ResourceInventory) -> RouterStatus:
    builder, listener = _StatusBuilder(router, inventory), router.listener
    servers = [
        await builder.add_server(server)
        async for server in iter_time_sliced(inventory.list_resources(MODEL_SERVER))
    ]
    providers = [
        builder.add_provider(provider)
        async for provider in iter_time_sliced(inventory.list_resources(EXTERNAL_MODEL_PROVIDER))
    ]
    routes = [
        builder.build_route_view(route)
        async for route in iter_time_sliced(inventory.list_resources(MODEL_ROUTE))
    ]
    specific_kinds = MODEL_ROUTE, MODEL_SERVER, EXTERNAL_MODEL_PROVIDER
    generic_kinds = [kind for kind in inventory.kinds if kind not in specific_kinds]
    # HTTPRoutes come last, because they depend on their pools.
    others = {
        kind.name: await builder.build_generic_views(kind)
        for kind in sorted(generic_kinds, key=lambda k: k is HTTP_ROUTE)
    }
    problems = list(
        filter(None, dict.fromkeys([*_iter_session_problems(router), *builder.problems]))
    )
    if (omitted_count := len(problems) - _MAX_BACKEND_PROBLEMS) > 0:
        problems[_MAX_BACKEND_PROBLEMS:] = [f"And {omitted_count} more problems."]
    return RouterStatus(
        state="draining" if listener.is_draining else "ready" if listener.is_ready else "loading",
        problems=[
            *_iter_traffic_problems(router),
            *router.setup_problems.list_messages(),
            *inventory.problems,
            *_iter_sharing_problems(router, inventory),
            *problems,
        ],
        routes=routes,
        servers=servers,
        providers=providers,
        pods=list(builder.pods.values()),
        others={kind.name: others[kind.name] for kind in generic_kinds},
    )


class _StatusBuilder:
    """Backends must be added before the views of their routes are built."""

    def __init__(self, router: Router, inventory: ResourceInventory) -> None:
        self.pods: dict[Endpoint, PodView] = {}
        self.problems: list[str | None] = []
        self._router = router
        self._fleet = router.fleet
        self._watchdog = router.director.watchdog
        self._inventory = inventory
        self._servers: dict[Key, ObjectView] = {}
        self._providers: dict[Key, ObjectView] = {}
        self._model_problems: dict[tuple[Key, str, bool], str | None] = {}

    async def add_server(self, server: Resource[ModelServerSpec]) -> ServerView:
        view = ServerView(
            **self._get_common_fields(MODEL_SERVER, server.meta.key),
            model=server.spec.model if server.spec else None,
            ready_pods=0,
            matched_pods=0,
        )
        await self._apply_pod_health(view, server.meta.key)
        return view

    def add_provider(self, provider: Resource[ExternalModelProviderSpec]) -> ProviderView:
        key, spec = provider.meta.key, provider.spec
        view = self._providers[key] = ProviderView(
            **self._get_common_fields(EXTERNAL_MODEL_PROVIDER, key),
            model=spec.model if spec else None,
            url=spec.base_url if spec else None,
        )
        if backend := self._fleet.providers.get(key):
            _set_load(view, backend.engine, now := self._fleet.clock())
            self.problems.append(failure := diagnose_backend(backend, now))
            if failure:
                _set_problem(view, failure)
            elif diagnosis := diagnose_engine(backend.engine, now):
                _set_problem(view, diagnosis.detail, can_serve=True, reason=diagnosis.reason)
        return view

    def build_route_view(self, route: Resource[ModelRouteSpec]) -> RouteView:
        spec, namespace = route.spec, route.meta.key.namespace
        names = (spec.model_name, *spec.lora_adapters) if spec else ()
        targets = (
            target.model_server_name or target.external_model_provider_name
            for rule in (spec.rules if spec else ())
            for target in rule.target_models
        )
        view = RouteView(
            **self._get_common_fields(MODEL_ROUTE, route.meta.key),
            models=[name for name in names if name],
            targets=list(dict.fromkeys(targets)),
            standbys=list(get_fallback_names(route.meta)),
        )
        if spec is None:
            return view
        standby_keys = [Key(namespace, name) for name in view.standbys]
        for rule in spec.rules:
            dependencies = [
                self._servers.get(key) or self._providers.get(key) for key in standby_keys
            ]
            for target in rule.target_models:
                if target.model_server_name:
                    key = Key(namespace, target.model_server_name)
                    target_view = self._get_target_view(key, spec, rule)
                else:
                    target_view = self._providers.get(
                        Key(namespace, target.external_model_provider_name)
                    )
                if target.weight:
                    dependencies.append(target_view)
            _apply_target_health(view, list(filter(None, dependencies)))
        return view

    async def build_generic_views(self, kind: Kind[Any]) -> list[GenericObjectView]:
        """Omit the Gateways and routes that belong to other controllers."""
        views = []
        async for resource in iter_time_sliced(self._inventory.list_resources(kind)):
            key = resource.meta.key
            view = GenericObjectView(**self._get_common_fields(kind, key), kind=kind.name)
            if kind is INFERENCE_POOL:
                await self._apply_pod_health(view, get_pool_server_key(key))
            elif kind is HTTP_ROUTE and (
                route := self._router.store.get_objects(HTTP_ROUTE).get(key)
            ):
                rules = [[pool for pool, _ in rule.pools] for rule in route.rule_backends]
                view.pools = list(dict.fromkeys(str(pool) for pools in rules for pool in pools))
                for pools in rules:
                    dependencies = map(self._servers.get, map(get_pool_server_key, pools))
                    _apply_target_health(view, list(filter(None, dependencies)))
            if view.reason != OTHER_CONTROLLER:
                views.append(view)
        return views

    def _get_common_fields(self, kind: Kind[Any], key: Key) -> dict[str, Any]:
        return key._asdict() | asdict(self._inventory.get_readiness(kind, key))

    async def _apply_pod_health(self, view: ObjectView, key: Key) -> None:
        self._servers[key] = view
        if (backend := self._fleet.servers.get(key)) is None:
            return
        diagnoses = await diagnose_pods(backend, self._fleet, self._watchdog.get_stall_seconds)
        pods, now = [], self._fleet.clock()
        async for diagnosis in iter_time_sliced(diagnoses):
            endpoint = diagnosis.binding.endpoint
            pod = self.pods.get(endpoint) or self.pods.setdefault(
                endpoint, _build_pod_view(diagnosis, now)
            )
            pod.servers.append(key.name)
            pods.append(pod)
        ready_count = sum(pod.ready for pod in pods)
        if isinstance(view, ServerView):
            view.ready_pods, view.matched_pods = ready_count, len(pods)
            await _aggregate_load(view, pods, diagnoses, now)
        failure = diagnose_backend(backend, now)
        self.problems += (failure, *describe_missing_models(backend))
        unhealthy = [p for p in pods if p.warning or not (p.ready or p.reason == TERMINATING)]
        if failure:
            _set_problem(view, failure)
        elif unhealthy:
            worst = min(unhealthy, key=lambda pod: pod.urgency)
            message = f"{ready_count} of {len(pods)} pods ready; {worst.name}: {worst.reason}"
            if len(unhealthy) > 1:
                message += f", and {len(unhealthy) - 1} more"
            _set_problem(view, message, can_serve=ready_count > 0)

    def _get_target_view(
        self, key: Key, spec: ModelRouteSpec, rule: ModelRouteRule
    ) -> ObjectView | None:
        """Return the server's view, with a problem if it lacks a model that `rule` matches."""
        view, backend = self._servers.get(key), self._fleet.servers.get(key)
        if view is None or backend is None:
            return view
        for name in _list_matched_models(spec, rule):
            cache_key = key, name, (is_adapter := name != spec.model_name)
            if cache_key not in self._model_problems:
                self._model_problems[cache_key] = (
                    diagnose_adapter(backend, name)
                    if is_adapter
                    else diagnose_model(backend, backend.server.spec.model or name)
                )
                self.problems.append(self._model_problems[cache_key])
            if view.ready and (problem := self._model_problems[cache_key]):
                view = ObjectView(**key._asdict(), ready=True, reason="")
                _set_problem(view, problem, can_serve=is_adapter)
        return view


def _set_problem(view: ObjectView, message: str, can_serve: bool = False, reason: str = "") -> None:
    """Set the problem of `view`, unless it already has one that is at least as severe."""
    if view.ready and not (can_serve and view.warning):
        view.ready = view.warning = can_serve
        view.reason, view.message = reason or (DEGRADED if can_serve else _FAILING), message


def _apply_target_health(route: ObjectView, targets: Sequence[ObjectView]) -> None:
    """Apply one rule's targets. The route's condition already covers targets without pods."""
    unhealthy = [target for target in targets if target.warning or target.reason == _FAILING]
    if unhealthy:
        worst, can_serve = min(unhealthy, key=lambda t: t.urgency), any(t.ready for t in targets)
        message = f"{worst.name}: {worst.message}" if worst.ready else worst.message
        _set_problem(route, message, can_serve=can_serve)


def _set_load(view: LoadView, engine: Engine, now: float) -> None:
    requests, errors = engine.activity.stats.get_counts(now)
    view.in_flight = engine.load.local_request_count
    view.first_token_seconds = get_recent_ttft(engine, now)
    view.error_rate = errors / requests if requests else None


async def _aggregate_load(
    view: ServerView, pods: Sequence[PodView], diagnoses: Sequence[PodDiagnosis], now: float
) -> None:
    requests, errors, ttfts = 0, 0, []
    async for pod, diagnosis in iter_time_sliced(zip(pods, diagnoses, strict=True)):
        view.in_flight += pod.in_flight
        pod_requests, pod_errors = (
            diagnosis.engine.activity.stats.get_counts(now) if diagnosis.engine else (0, 0)
        )
        requests, errors = requests + pod_requests, errors + pod_errors
        # A decode pod's TTFT excludes the prefill.
        if pod.first_token_seconds is not None and pod.role != "decode":
            ttfts.append(pod.first_token_seconds)
    view.first_token_seconds = median_low(ttfts) if ttfts else None
    view.error_rate = errors / requests if requests else None


def _build_pod_view(diagnosis: PodDiagnosis, now: float) -> PodView:
    engine, endpoint = diagnosis.engine, diagnosis.binding.endpoint
    view = PodView(
        namespace=diagnosis.pod.key.namespace,
        name=diagnosis.pod.key.name,
        ready=diagnosis.can_serve,
        warning=diagnosis.can_serve and bool(diagnosis.reason),
        reason=diagnosis.reason or "Ready",
        message=diagnosis.detail,
        address=str(EngineAddress(endpoint.host, endpoint.port, None)) if endpoint.host else None,
        servers=[],
        role=diagnosis.binding.role,
    )
    if engine:
        _set_load(view, engine, now)
        metrics = engine.metrics.latest
        view.running, view.waiting = metrics.running, metrics.waiting
        view.kv_usage, view.cache_hit_rate = metrics.kv_usage, metrics.hit_rate
    return view


def _iter_traffic_problems(router: Router) -> Iterator[str]:
    traffic = router.recent_traffic
    steps = traffic.list_recent_steps(_TRAFFIC_WINDOW_SECONDS)
    requests, errors = (
        sum(step.request_count for step in steps),
        sum(step.error_count for step in steps),
    )
    server_errors = errors - sum(step.rejection_count for step in steps)
    if errors and (
        server_errors >= MIN_ERROR_RATE * requests or errors >= _MIN_REJECTION_RATE * requests
    ):
        yield (
            f"{errors} of {max(requests, errors)} requests failed in the last"
            f" {_TRAFFIC_WINDOW_SECONDS:g}s. Last error: {traffic.last_error}."
        )


def _list_matched_models(spec: ModelRouteSpec, rule: ModelRouteRule) -> list[str]:
    body = rule.model_match.body if rule.model_match else None
    names = filter(None, (spec.model_name, *spec.lora_adapters))
    return [name for name in names if body is None or body.model in (None, name)]


def _iter_sharing_problems(router: Router, inventory: ResourceInventory) -> Iterator[str]:
    valkey, channel = router.valkey_settings, router.channel
    server = EngineAddress(valkey.host or "", valkey.port, None)
    if channel.problem:
        yield f"This replica shares no state, because Valkey at {server} fails: {channel.problem}"
    elif not channel.has_peers and inventory.has_peers:
        remedy = "Set REDIS_HOST, or enable the chart's Valkey"
        if valkey.host:
            remedy = f"Check that they all use Valkey at {server}"
        yield (
            "This router has other replicas and shares nothing with them, so TTFT is"
            f" higher under load. {remedy}."
        )


def _iter_session_problems(router: Router) -> Iterator[str]:
    sticky = router.director.sticky
    if sticky.servers and sticky.shared and sticky.shared.problem:
        server = EngineAddress(sticky.shared.server.host or "", sticky.shared.server.port, None)
        yield f"Sticky sessions are not shared through {server}: {sticky.shared.problem}"
    for key in () if router.authenticator.verifies_tokens else sorted(sticky.servers):
        spec = router.fleet.servers[key].sticky
        if spec and any(source.type == "JWTClaim" for source in spec.sources):
            yield (
                f"ModelServer {key} reads sessions from a JWT claim, which is always empty"
                " without auth.jwksUri in the config."
            )
