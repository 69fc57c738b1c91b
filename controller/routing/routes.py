"""Registers each ModelRoute in the store, and reports whether its requests can be served.

`Ready` is computed from the store's current contents, so a request that follows it is served.
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import NamedTuple, Self, override

from controller.kube.resources import Json
from controller.routing.gateway.shared import (
    NO_MATCHING_PARENT,
    NOT_A_GATEWAY,
    GatewayApi,
    ParentAttachment,
    get_gateway_key,
)
from controller.routing.ownership import NameArbiter, NameClaimant, get_outline
from controller.routing.reconciler import RoutingReconciler, build_invalid_spec_condition
from controller.routing.shadowing import RouteMatchSet, ShadowIndex
from controller.runtime.conditions import Condition, Status, format_truncated_list
from controller.runtime.controller import ReconcileContext, Result
from datastore.gateway.listener import MAIN_PORT_SCOPE
from datastore.kind import Resource
from datastore.meta import Key, Meta
from datastore.provider import EXTERNAL_MODEL_PROVIDER, Provider
from datastore.route import (
    MODEL_ROUTE,
    ModelRouteRule,
    ModelRouteSpec,
    ParentReference,
    Route,
    TargetModel,
    get_fallback_names,
)
from datastore.server import MODEL_SERVER, Server, parse_hold_timeout
from datastore.spec import Problem
from datastore.store import StoreObserver
from datastore.time_slicing import TimeSlicer

ACCEPTED = "Accepted"
ROUTE_REGISTERED = "RouteRegistered"
SHADOWED = "Shadowed"
UNSUPPORTED_PARENT_REF = "UnsupportedParentRef"

RESOLVED_REFS = "ResolvedRefs"
BACKEND_NOT_FOUND = "BackendNotFound"

READY = "Ready"
NO_READY_BACKENDS = "NoReadyBackends"
NAME_CONFLICT = "NameConflict"

_CONTROLLER_NAMES = "controllerNames"


class BackendId(NamedTuple):
    kind: str
    key: Key

    @classmethod
    def from_target(cls, namespace: str, target: TargetModel) -> Self:
        if target.model_server_name:
            return cls(MODEL_SERVER.name, Key(namespace, target.model_server_name))
        name = target.external_model_provider_name
        return cls(EXTERNAL_MODEL_PROVIDER.name, Key(namespace, name))

    @override
    def __str__(self) -> str:
        return f"{self.kind} {self.key.name}"


class BackendState(Enum):
    READY = "is ready"
    UNREADY = "is not ready"
    HOLDING = "is not ready, and holds its requests"
    INVALID = "is invalid"
    MISSING = "does not exist"


@dataclass(frozen=True, slots=True)
class _RetractedStatus(Status):
    """The status of a route whose Gateways belong to another controller, possibly an inferlane.

    All controllers share a ModelRoute's status. So this replaces only an `Accepted` condition that
    lists this controller, or one that lists none and predates the route's `parentRefs`.
    """

    controller: str = ""

    @override
    def render(self, generation: int, stored: Json, transient_types: Collection[str] = ()) -> Json:
        outdated = stored.get("observedGeneration") != generation
        for condition in map(Condition.from_json, stored.get("conditions") or ()):
            if condition.type == ACCEPTED and condition.status:
                names = stored.get(_CONTROLLER_NAMES) or _migrate_controller_names(condition)
                if self.controller in names or (outdated and not names):
                    return Status(self.conditions).render(generation, stored, transient_types)
        return stored


def _migrate_controller_names(accepted: Condition) -> list[str]:
    """Read a status stored before `controllerNames` existed, which has them only in its message."""
    return re.findall(r" \(controller ([^)]+)\)", accepted.message)


class RouteReconciler(RoutingReconciler[ModelRouteSpec], StoreObserver):
    @override
    def set_up_watches(self) -> None:
        self._serving: set[BackendId] = set()
        self._by_backend = self.controller.objects.add_index(
            lambda route: (
                _get_referenced_backends(Route(route.meta, route.spec)) if route.spec else ()
            )
        )
        self._shadow_index = ShadowIndex(self.store)
        for kind in MODEL_SERVER.name, EXTERNAL_MODEL_PROVIDER.name:
            self.controller.watches(self.inputs.caches[kind], partial(self._list_route_keys, kind))
        self.store.add_observer(self)
        self._name_arbiter = NameArbiter(self.store)
        self._changed_routes: set[Key] = set()
        """The routes whose claims have not been passed to `_name_arbiter` yet."""
        self.controller.objects.on_change(lambda key, _old, _new: self._changed_routes.add(key))
        if api := self.inputs.gateway_api:
            api.watch_parents(self.controller.objects, _get_references, self._on_parent_change)

    @override
    async def reconcile(
        self, resource: Resource[ModelRouteSpec], context: ReconcileContext
    ) -> Result:
        key, slicer = resource.meta.key, TimeSlicer()
        while self._resolve_ownership_step(
            key
        ):  # A change to a Gateway can affect thousands of routes.
            await slicer.yield_if_due()
        if self.controller.objects.get(key) is not resource:
            return Result()  # It changed, so another reconcile is queued.
        status = self.apply_resource(resource)
        ownership = self._name_arbiter.routes.get(key)
        owned = [
            owned_name.model_dump(by_alias=True, exclude_defaults=True)
            for owned_name in (ownership.list_owned_names() if ownership else ())
        ]
        return Result(replace(status, fields={**status.fields, "ownedNames": owned or None}))

    @override
    def apply(self, meta: Meta, spec: ModelRouteSpec) -> Status:
        ownership = self._name_arbiter.routes.get(meta.key)
        route = Route(meta, spec, scopes=ownership.claimant.scopes if ownership else frozenset())
        if spec.parent_refs:
            return self._attach_to_listeners(route)
        # A shadowed route is stored too, so it takes over as soon as the other route is removed.
        self._register_route(meta.key, route)
        accepted, conflict = self._build_accepted_condition(route)
        return build_status(route, accepted, self._get_backend_state, conflict)

    def _on_parent_change(self, key: Key) -> None:
        self._changed_routes.add(key)
        self.controller.enqueue_key(key)

    def _resolve_ownership_step(self, current_key: Key) -> bool:
        """Do one step of name ownership resolution. Return False if no work was left.

        All changed claims are recorded first, so the result does not depend on queue order.
        """
        if self._changed_routes:
            key = self._changed_routes.pop()
            route = self.controller.objects.get(key)
            self._name_arbiter.put(
                key, build_claimant(route, self.inputs.gateway_api) if route else None
            )
        elif self._name_arbiter.is_resolved:
            return False
        else:
            for key in self._name_arbiter.resolve_next_name():
                if key != current_key:
                    self.controller.enqueue_key(key)
        return True

    def _build_accepted_condition(self, route: Route) -> tuple[Condition, Condition | None]:
        """Return `Accepted`, and a false `Ready` if another namespace owns one of its names."""
        key = route.meta.key
        ownership = self._name_arbiter.routes[key]
        lost_names = ownership.get_fully_lost_names()
        losses = [ownership.describe_loss(name) for name in sorted(ownership.lost)]
        self.log_warnings(key, losses)
        if shadowing_keys := self._shadow_index.find_shadowing_routes(key, lost_names):
            subject = "Its other" if losses else "All of its"
            losses.append(
                f"{subject} requests go to ModelRoute"
                f" {format_truncated_list(list(map(str, shadowing_keys)))}"
            )
        if shadowing_keys or lost_names == route.names:
            return Condition(ACCEPTED, False, SHADOWED, format_truncated_list(losses, ". ")), None
        listed = filter(None, (route.spec.model_name, *route.spec.lora_adapters))
        owned_names = [name for name in listed if name not in lost_names]
        registered = f"Registered for {format_truncated_list(owned_names)}"
        accepted = Condition(ACCEPTED, True, ROUTE_REGISTERED, registered)
        if not losses:
            return accepted, None
        causes = format_truncated_list(losses, ". ")
        # Without parentRefs it requests no specific listener, so one serving listener is enough.
        is_unready = bool(lost_names or route.spec.parent_refs)
        conflict = Condition(READY, False, NAME_CONFLICT, causes) if is_unready else None
        return replace(accepted, message=f"{registered}. {causes}"), conflict

    def _attach_to_listeners(self, route: Route) -> Status:
        """Register a route on the listeners that accept it, and return its status."""
        api, key, references = self.inputs.gateway_api, route.meta.key, route.spec.parent_refs
        parents = api.resolve_parents(MODEL_ROUTE, key.namespace, references) if api else []
        listeners = {listener.id: listener for parent in parents for listener in parent.listeners}
        self._register_route(key, replace(route, listeners=listeners) if listeners else None)
        controllers = api.list_controller_names(key.namespace, references) if api else []
        conflict = None
        if api is None:
            message = "Start the router with --enable-gateway-api, or remove spec.parentRefs"
            accepted = Condition(ACCEPTED, False, UNSUPPORTED_PARENT_REF, message)
        elif not any(get_gateway_key(key.namespace, reference) for reference in references):
            accepted = Condition(ACCEPTED, False, NO_MATCHING_PARENT, NOT_A_GATEWAY)
        elif not parents:
            accepted = api.build_no_parent_condition(ACCEPTED, key.namespace, references)
        else:
            accepted, conflict = self._build_accepted_condition(route)
            # List every controller, so that all that serve the route write the same status.
            message = accepted.message + "".join(f" (controller {name})" for name in controllers)
            accepted = _merge_parent_conditions(replace(accepted, message=message), parents)
        unprogrammed = api.check_programmed(listeners) if api and listeners else None
        status = build_status(route, accepted, self._get_backend_state, unprogrammed or conflict)
        if api and controllers and not parents:
            return _RetractedStatus(status.conditions, controller=api.options.controller_name)
        return replace(status, fields={_CONTROLLER_NAMES: controllers if accepted.status else None})

    @override
    def build_invalid_status(self, problems: tuple[Problem, ...]) -> Status:
        rejected = build_invalid_spec_condition(ACCEPTED, problems)
        unknown = Condition(RESOLVED_REFS, None, rejected.reason, "The targets cannot be parsed")
        return Status((rejected, unknown, replace(rejected, type=READY)))

    @override
    def on_removed(self, key: Key) -> None:
        while self._resolve_ownership_step(key):
            pass
        self._register_route(key, None)
        self.log_warnings(key, ())

    @override
    def on_server_changed(self, key: Key, server: Server | None, pods: Collection[Key]) -> None:
        self._set_serving(BackendId(MODEL_SERVER.name, key), bool(server and server.can_serve))

    @override
    def on_provider_changed(self, key: Key, provider: Provider | None) -> None:
        backend = BackendId(EXTERNAL_MODEL_PROVIDER.name, key)
        self._set_serving(backend, bool(provider and provider.can_serve))

    def _set_serving(self, backend: BackendId, serving: bool) -> None:
        if serving != (backend in self._serving):
            self._serving ^= {backend}
            for key in self._list_route_keys(*backend):
                self.controller.enqueue_key(key)

    def _list_route_keys(self, kind: str, key: Key, _: object = None) -> list[Key]:
        return [route.meta.key for route in self._by_backend[BackendId(kind, key)]]

    def _get_backend_state(self, backend: BackendId) -> BackendState:
        resource = self.inputs.caches[backend.kind].get(backend.key)
        if resource is None:
            return BackendState.MISSING
        if resource.spec is None:
            return BackendState.INVALID
        if backend in self._serving:
            return BackendState.READY
        with suppress(ValueError):
            if backend.kind == MODEL_SERVER.name and parse_hold_timeout(resource.meta):
                return BackendState.HOLDING
        return BackendState.UNREADY

    def _register_route(self, key: Key, route: Route | None) -> None:
        if route != self.store.routes.get(key):
            self.store.routes.put(key, route)
            for other in self._shadow_index.update(key, route):
                self.controller.enqueue_key(other)
            if api := self.inputs.gateway_api:
                api.attached.put((MODEL_ROUTE.name, key), (route.listeners or ()) if route else ())


def build_status(
    route: Route,
    accepted: Condition,
    get_state: Callable[[BackendId], BackendState],
    unready: Condition | None = None,
) -> Status:
    """Build the status. `unready` overrides `Ready` for an accepted route, whatever its targets."""
    ready = replace(accepted, type=READY)
    if accepted.status:
        ready = unready or _build_ready_condition(route, get_state)
    return Status((accepted, _build_resolved_refs_condition(route, get_state), ready))


def _get_target_backends(namespace: str, spec: ModelRouteSpec) -> set[BackendId]:
    return {
        BackendId.from_target(namespace, target)
        for rule in spec.rules
        for target in rule.target_models
    }


def _get_fallback_candidates(route: Route, name: str) -> tuple[BackendId, BackendId]:
    """Return the backends that a fallback name can refer to. The first that exists is used."""
    key = Key(route.meta.key.namespace, name)
    return BackendId(MODEL_SERVER.name, key), BackendId(EXTERNAL_MODEL_PROVIDER.name, key)


def _get_referenced_backends(route: Route) -> set[BackendId]:
    fallbacks = {
        backend
        for name in get_fallback_names(route.meta)
        for backend in _get_fallback_candidates(route, name)
    }
    return fallbacks | _get_target_backends(route.meta.key.namespace, route.spec)


def _resolve_fallbacks(
    route: Route, get_state: Callable[[BackendId], BackendState]
) -> dict[str, BackendId | None]:
    return {
        name: next(
            (
                backend
                for backend in _get_fallback_candidates(route, name)
                if get_state(backend) is not BackendState.MISSING
            ),
            None,
        )
        for name in get_fallback_names(route.meta)
    }


def _find_ready_fallback(
    route: Route, rule: ModelRouteRule, get_state: Callable[[BackendId], BackendState]
) -> BackendId | None:
    targets = {
        BackendId.from_target(route.meta.key.namespace, target) for target in rule.target_models
    }
    for backend in filter(None, _resolve_fallbacks(route, get_state).values()):
        supports_adapters = backend.kind == MODEL_SERVER.name or not route.spec.lora_adapters
        if (
            backend not in targets
            and supports_adapters
            and get_state(backend) is BackendState.READY
        ):
            return backend
    return None


def _merge_parent_conditions(accepted: Condition, parents: Sequence[ParentAttachment]) -> Condition:
    """Merge the parents' conditions. One acceptance suffices, and the message lists rejections."""
    rejections = [parent.accepted for parent in parents if not parent.listeners]
    causes = format_truncated_list([rejection.message for rejection in rejections], "; ")
    if len(rejections) == len(parents):
        return replace(rejections[0], message=causes)
    return replace(accepted, message=f"{accepted.message}, but {causes}") if causes else accepted


def _get_references(route: Resource[ModelRouteSpec]) -> Sequence[ParentReference]:
    return outline.parent_refs if (outline := get_outline(route)) else ()


def build_claimant(route: Resource[ModelRouteSpec], api: GatewayApi | None) -> NameClaimant | None:
    """Return None for a route that only other controllers' Gateways serve."""
    namespace, references = route.meta.key.namespace, _get_references(route)
    if api is None:
        return NameClaimant.from_route(route, frozenset(() if references else {MAIN_PORT_SCOPE}))
    controllers = api.list_controller_names(namespace, references)
    if controllers and api.options.controller_name not in controllers:
        return None
    return NameClaimant.from_route(route, api.list_scopes(namespace, references))


def _build_resolved_refs_condition(
    route: Route, get_state: Callable[[BackendId], BackendState]
) -> Condition:
    backends = sorted(_get_target_backends(route.meta.key.namespace, route.spec))
    missing = [str(backend) for backend in backends if get_state(backend) is BackendState.MISSING]
    missing += [
        f"fallback {name}"
        for name, backend in _resolve_fallbacks(route, get_state).items()
        if not backend
    ]
    if missing:
        message = f"Not found in this namespace: {format_truncated_list(missing)}"
        return Condition(RESOLVED_REFS, False, BACKEND_NOT_FOUND, message)
    return Condition(RESOLVED_REFS, True, RESOLVED_REFS, "Every target exists")


def _build_ready_condition(
    route: Route, get_state: Callable[[BackendId], BackendState]
) -> Condition:
    if not any(RouteMatchSet(route).rules.values()):
        message = "No rule can match a request for the route's model or adapters"
        return Condition(READY, False, NO_READY_BACKENDS, message)
    reason, errors, fallback_notes = NO_READY_BACKENDS, [], []
    for index, rule in enumerate(route.spec.rules):
        backends = (
            BackendId.from_target(route.meta.key.namespace, target)
            for target in rule.target_models
            if target.weight
        )
        states = {backend: get_state(backend) for backend in backends}
        if BackendState.READY not in states.values():
            causes = format_truncated_list(
                [f"{backend} {backend_state.value}" for backend, backend_state in states.items()]
            )
            error = f"{f'Rule {rule.name}' if rule.name else f'rules[{index}]'}: {causes}"
            fallback = _find_ready_fallback(route, rule, get_state)
            if fallback and BackendState.HOLDING not in states.values():
                fallback_notes.append(f"{error}, so the fallback {fallback} serves it")
                continue
            errors.append(error)
            if BackendState.MISSING in states.values():
                reason = BACKEND_NOT_FOUND
    if errors:
        return Condition(READY, False, reason, format_truncated_list(errors, "; "))
    message = format_truncated_list(fallback_notes, "; ") or "Every rule has a ready target"
    return Condition(READY, True, ROUTE_REGISTERED, message)
