"""Selects one of a rule's targets, by weight among the most available ones."""

import math
from collections.abc import Sequence
from enum import IntEnum, auto
from random import choices
from typing import override

from datastore.gateway.http_route import HTTP_ROUTE, HttpRoute
from datastore.meta import Key
from datastore.route import Route
from datastore.server import get_pool_server_key
from datastore.store import Store, StoreObserver
from router.engines.backend import Backend
from router.engines.fleet import Fleet
from router.engines.prefix_index import compute_stable_hash
from router.protocol.errors import RouterError
from router.protocol.request import Request
from router.routing.matching import RouteMatcher, Target


class TargetAvailability(IntEnum):
    AVAILABLE = auto()
    SATURATED = auto()
    FAILING = auto()
    """All its engines are ejected or do not list the model. An attempt beats a rejection."""
    SCALING_FROM_ZERO = auto()
    """It has no pod, and requests may queue until one is ready."""
    NO_ENGINES = auto()
    """Ranks above `UNSUPPORTED`: a server's 503 is retryable, unlike a provider's 400."""
    UNSUPPORTED = auto()


class TargetSelector(StoreObserver):
    def __init__(self, store: Store, matcher: RouteMatcher, fleet: Fleet) -> None:
        self.session_header = ""
        self._matcher = matcher
        self._fleet = fleet
        self._replaceable: dict[Key, set[Key]] = {}
        store.add_observer(self)
        store.get_objects(HTTP_ROUTE).on_change(self._on_http_route_changed)

    @override
    def on_route_changed(self, key: Key, route: Route | None) -> None:
        """Update `fleet.alternative_route_counts` for the backends that share a rule."""
        self._fleet.alternative_route_counts.subtract(self._replaceable.pop(key, ()))
        if route is not None:
            rules = (rule.targets for rule in self._matcher.get_rules(route))
            self._replaceable[key] = {t.key for targets in rules if targets[1:] for t in targets}
            self._fleet.alternative_route_counts.update(self._replaceable[key])

    def _on_http_route_changed(self, _: Key, old: HttpRoute | None, new: HttpRoute | None) -> None:
        self._fleet.alternative_route_counts.subtract(_get_replaceable_pools(old))
        self._fleet.alternative_route_counts.update(_get_replaceable_pools(new))

    def select_target(
        self, targets: Sequence[Target], request: Request, current: Target | None = None
    ) -> Target:
        """Select a target. A request queued at `current` stays unless another is more available."""
        if len(targets) == 1:
            return targets[0]
        return self.select_by_weight(self.filter_most_available(targets, request), request, current)

    def select_by_weight(
        self, candidates: Sequence[Target], request: Request, current: Target | None = None
    ) -> Target:
        candidates = [
            target for target in candidates if current and target.labels == current.labels
        ] or candidates
        if len(candidates) == 1:
            return candidates[0]
        if session := request.headers.get(self.session_header):
            return max(candidates, key=lambda target: _compute_rendezvous_score(target, session))
        return choices(candidates, [target.weight for target in candidates])[0]

    def filter_most_available(self, targets: Sequence[Target], request: Request) -> list[Target]:
        """Return the most available weighted targets, or one standby that is more available."""
        weighted = [
            (self.get_availability(target, request), target) for target in targets if target.weight
        ]
        best = min(
            (availability for availability, _ in weighted),
            default=TargetAvailability.UNSUPPORTED + 1,
        )
        # An autoscaler starts the first pod only if requests are queued.
        if best not in (TargetAvailability.AVAILABLE, TargetAvailability.SCALING_FROM_ZERO):
            standbys = [(self.get_availability(t, request), t) for t in targets if not t.weight]
            availability, standby = min(standbys, key=lambda pair: pair[0], default=(best, None))
            if standby and availability < best:
                return [standby]
        return [target for availability, target in weighted if availability == best]

    def get_availability(self, target: Target, request: Request) -> TargetAvailability:
        backend = self.get_backend(target)
        rejection = backend.get_rejection(request) if backend is not None else None
        if rejection is not None and rejection.status < 500:
            return TargetAvailability.UNSUPPORTED
        if backend is None or rejection is not None:
            if backend is not None and backend.hold_timeout:
                return TargetAvailability.SCALING_FROM_ZERO
            if target.weight and not target.is_external:
                return TargetAvailability.NO_ENGINES
            return TargetAvailability.UNSUPPORTED
        if target.is_adapter(request) and not backend.supports_adapters(request):
            return TargetAvailability.UNSUPPORTED
        model, now = target.get_upstream_model(request, backend.model), self._fleet.clock()
        result = TargetAvailability.AVAILABLE
        for engines in filter(None, (backend.available_engines, backend.prefill_engines)):
            role_best = TargetAvailability.FAILING
            for engine in engines:
                if not engine.is_ejected and model not in engine.inventory.missing_models:
                    if engine.health.accepts_request(engine.load.local_request_count, now):
                        role_best = TargetAvailability.AVAILABLE
                        break
                    role_best = TargetAvailability.SATURATED
            result = max(result, role_best)
        return result

    def get_backend(self, target: Target) -> Backend | None:
        if not target.is_external:
            return self._fleet.servers.get(target.key)
        refers_to_server = not target.weight and target.key in self._fleet.servers
        return None if refers_to_server else self._fleet.providers.get(target.key)

    def require_backend(self, target: Target, request: Request) -> Backend:
        """Return the backend of `target`. Raise `RouterError` if it cannot accept `request`."""
        backend = self.get_backend(target)
        if backend is None:
            message = f"{target} does not exist, or its spec is invalid"
            kind = "provider_discovery" if target.is_external else "pod_discovery"
            raise RouterError(503, "backend_not_found", message, error_type=kind)
        if rejection := backend.get_rejection(request):
            raise rejection
        return backend


def _get_replaceable_pools(route: HttpRoute | None) -> set[Key]:
    rules = [destination.pools for destination in route.rule_backends] if route else []
    return {get_pool_server_key(pool) for pools in rules if pools[1:] for pool, _ in pools}


def _compute_rendezvous_score(target: Target, session: str) -> float:
    """Return a weighted rendezvous hash: equal on all replicas, and stable under reweighting."""
    return math.log((compute_stable_hash(*target.labels, session) + 1) / 2**64) / target.weight
