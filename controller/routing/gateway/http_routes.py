"""Attaches each HTTPRoute to its listeners, and resolves its backends.

A rule that uses an unsupported feature still matches, and responds with 500. If it were omitted,
its requests would reach another rule and bypass its filters. The same applies to a route that is
not accepted because none of its rules is usable.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, override

from controller.routing.gateway.shared import ParentAttachment
from controller.routing.gateway.status import (
    ACCEPTED,
    PARTIALLY_INVALID,
    READY,
    REF_NOT_PERMITTED,
    RESOLVED_REFS,
    UNSUPPORTED_PROTOCOL,
    UNSUPPORTED_VALUE,
    ConditionsEntry,
    ParentsStatus,
    build_true_condition,
)
from controller.routing.reconciler import RoutingReconciler
from controller.runtime.conditions import Condition, Status, format_truncated_list
from controller.runtime.controller import ReconcileContext, Result
from datastore.gateway.http_route import (
    HTTP_ROUTE,
    BackendRef,
    HttpRoute,
    HttpRouteSpec,
    PartialHttpRouteSpec,
    RuleBackends,
)
from datastore.gateway.listener import GatewayListener
from datastore.gateway.pool import INFERENCE_POOL
from datastore.kind import Resource
from datastore.meta import Key
from datastore.route import ParentReference

BACKEND_NOT_FOUND = "BackendNotFound"
INVALID_KIND = "InvalidKind"


class ResolvedRules(NamedTuple):
    """A route's resolved rules, independent of its parents."""

    destinations: tuple[RuleBackends, ...]
    resolved: Condition
    dropped: str = ""
    """Why some rules cannot be served."""
    usable: bool = True
    """True if at least one rule can be served."""


class HttpRouteReconciler(RoutingReconciler[HttpRouteSpec]):
    @override
    def set_up_watches(self) -> None:
        assert self.inputs.gateway_api
        self._api = api = self.inputs.gateway_api
        self._pools, routes = self.inputs.get_objects(INFERENCE_POOL), self.controller
        by_pool = routes.objects.add_index(lambda route: [key for key, _ in _iter_pool_refs(route)])
        by_grant = routes.objects.add_index(
            lambda route: {key[0] for key, _ in _iter_pool_refs(route)} - {route.meta.key.namespace}
        )
        routes.watches(self._pools, lambda key, _: (route.meta.key for route in by_pool[key]))
        routes.watches(
            api.grants, lambda key, _: (route.meta.key for route in by_grant[key.namespace])
        )
        api.watch_parents(routes.objects, _get_parent_refs, routes.enqueue_key)

    @override
    async def reconcile(
        self, resource: Resource[HttpRouteSpec], context: ReconcileContext
    ) -> Result:
        api, spec, key = self._api, _get_spec(resource), resource.meta.key
        references, hostnames = _get_parent_refs(resource), spec.hostnames if spec else ()
        if not (parents := api.resolve_parents(HTTP_ROUTE, key.namespace, references, hostnames)):
            self.on_removed(key)
            orphaned = api.build_no_parent_condition(READY, key.namespace, references)
            return Result(ParentsStatus((orphaned,), {}, api.options.controller_name))
        rules = resolve_rules(resource, partial(self._validate_backend, key.namespace))
        allowed_listeners = frozenset(
            listener.id for parent in parents for listener in parent.listeners
        )
        if not rules.usable:
            rejected = Condition(ACCEPTED, False, UNSUPPORTED_VALUE, rules.dropped)
            parents = [parent._replace(accepted=rejected, listeners=()) for parent in parents]
        parents = self._annotate_restrictions(key, parents)
        listeners = frozenset(listener.id for parent in parents for listener in parent.listeners)
        route = (
            HttpRoute(resource.meta, spec, allowed_listeners, rules.destinations) if spec else None
        )
        self.store.get_objects(HTTP_ROUTE).put(key, route if allowed_listeners else None)
        api.attached.put((HTTP_ROUTE.name, key), listeners)
        pools = {
            pool
            for pool, ref in _iter_pool_refs(resource)
            if api.permits(HTTP_ROUTE, key.namespace, ref)
        }
        links = (
            (pool, (parent.gateway, bool(parent.listeners))) for pool in pools for parent in parents
        )
        api.pool_parents.put(key, links)
        unprogrammed = api.check_programmed(listeners) if listeners else None
        return Result(build_status(api.options.controller_name, parents, rules, unprogrammed))

    @override
    def on_removed(self, key: Key) -> None:
        super().on_removed(key)
        self._api.attached.put((HTTP_ROUTE.name, key), ())
        self._api.pool_parents.put(key, ())

    def _annotate_restrictions(
        self, key: Key, parents: Sequence[ParentAttachment]
    ) -> list[ParentAttachment]:
        annotated, warnings = [], []
        for parent in parents:
            if restrictions := list(filter(None, map(describe_restriction, parent.listeners))):
                warnings.append(restrictions[0])
                accepted = replace(
                    parent.accepted, message=f"{parent.accepted.message}. {restrictions[0]}"
                )
                parent = parent._replace(accepted=accepted)
            annotated.append(parent)
        self.log_warnings(key, warnings)
        return annotated

    def _validate_backend(self, namespace: str, backend: BackendRef) -> Condition | None:
        key = backend.get_key(namespace)
        if not backend.is_pool:
            reason = INVALID_KIND
            cause = f"is not served: only InferencePools of {INFERENCE_POOL.group} are"
        elif not self._api.permits(HTTP_ROUTE, namespace, backend):
            reason, cause = REF_NOT_PERMITTED, "is in a namespace where no ReferenceGrant allows it"
        elif (pool := self._pools.get(key)) is None:
            reason, cause = BACKEND_NOT_FOUND, "does not exist"
        elif pool.spec is None:
            reason, cause = BACKEND_NOT_FOUND, "has an invalid spec"
        elif pool.spec.unsupported_reason:
            reason = UNSUPPORTED_PROTOCOL
            cause = f"is not served: its {pool.spec.unsupported_reason}"
        else:
            return None
        return Condition(RESOLVED_REFS, False, reason, f"{backend.kind} {key} {cause}")


def describe_restriction(listener: GatewayListener) -> str:
    """Return what the HTTPRoutes of `listener` may not do and how to allow it, or ""."""
    if not listener.allows_route_override:
        remedy = f"change allowedRoutes.namespaces.from of {listener.id} from All to Selector"
    elif listener.on_main_port and not listener.in_router_namespace:
        remedy = (
            f"name Gateway {listener.id.gateway} in their spec.parentRefs, or move it to the"
            " router's namespace"
        )
    else:
        return ""
    return (
        "Where ModelRoutes of other namespaces are served, this route redirects no inference path"
        f" and gets no request for their names. To allow that, {remedy}"
    )


def resolve_rules(
    route: Resource[HttpRouteSpec], validate_backend: Callable[[BackendRef], Condition | None]
) -> ResolvedRules:
    if route.spec is None:
        unknown = Condition(RESOLVED_REFS, None, UNSUPPORTED_VALUE, "The backends cannot be parsed")
        spec = _get_spec(route)
        failing = (RuleBackends((), 1.0),) * len(spec.rules if spec else ())
        message = format_truncated_list(list(map(str, route.problems)), "; ")
        return ResolvedRules(failing, unknown, message, usable=False)
    destinations, errors, dropped = [], [], []
    for index, rule in enumerate(route.spec.rules):
        pools: dict[Key, int] = {}
        for backend in rule.backend_refs:
            if error := validate_backend(backend):
                errors.append(error)
            elif backend.weight:
                key = backend.get_key(route.meta.key.namespace)
                pools[key] = pools.get(key, 0) + backend.weight
        extensions = [f.extension_ref for f in rule.filters if f.extension_ref]
        for extension in extensions:
            message = f"The filter {extension.kind} {extension.name} has an unsupported kind"
            errors.append(Condition(RESOLVED_REFS, False, INVALID_KIND, message))
        if problem := next(rule.find_unsupported_features(("spec", "rules", index)), None):
            dropped.append(str(problem))
        if problem or extensions:
            destinations.append(RuleBackends((), 1.0))
        elif any(route_filter.request_redirect for route_filter in rule.filters):
            destinations.append(RuleBackends())
        else:
            total = sum(backend.weight for backend in rule.backend_refs) or 1
            destinations.append(RuleBackends(tuple(pools.items()), 1 - sum(pools.values()) / total))
    resolved = build_true_condition(RESOLVED_REFS, "Every reference is resolved")
    if errors:
        causes = list(dict.fromkeys(error.message for error in errors))
        resolved = replace(errors[0], message=format_truncated_list(causes, "; "))
    usable = len(dropped) < len(destinations)
    return ResolvedRules(
        tuple(destinations), resolved, format_truncated_list(dropped, "; "), usable
    )


def build_status(
    controller: str,
    parents: Sequence[ParentAttachment],
    rules: ResolvedRules,
    unprogrammed: Condition | None,
) -> Status:
    partially_invalid = Condition(
        PARTIALLY_INVALID, True, UNSUPPORTED_VALUE, f"Dropped Rule {rules.dropped}"
    )
    entries = [
        ConditionsEntry(
            parent.reference.model_dump(by_alias=True, exclude_none=True),
            (
                parent.accepted,
                rules.resolved,
                *[partially_invalid] * bool(rules.dropped and parent.listeners),
            ),
        )
        for parent in parents
    ]
    errors = [parent.accepted for parent in parents if not parent.accepted.status]
    errors += filter(None, (unprogrammed, None if rules.resolved.status else rules.resolved))
    errors += [partially_invalid] * bool(rules.dropped)
    # The longest message is one that names a restriction, if any does.
    accepted = max(
        (parent.accepted for parent in parents), key=lambda condition: len(condition.message)
    )
    ready = replace(errors[0] if errors else accepted, type=READY, status=not errors)
    return ParentsStatus((ready,), {}, controller, entries)


def _iter_pool_refs(route: Resource[HttpRouteSpec]) -> Iterator[tuple[Key, BackendRef]]:
    for rule in route.spec.rules if route.spec else ():
        for backend in rule.backend_refs:
            if backend.is_pool:
                yield backend.get_key(route.meta.key.namespace), backend


def _get_parent_refs(route: Resource[HttpRouteSpec]) -> Sequence[ParentReference]:
    return spec.parent_refs if (spec := _get_spec(route)) else ()


def _get_spec(route: Resource[HttpRouteSpec]) -> HttpRouteSpec | None:
    """Return the spec, or the parents and matches of an invalid one if they can be parsed."""
    if isinstance(route.partial_spec, PartialHttpRouteSpec):
        return route.partial_spec.build_spec()
    return route.spec
