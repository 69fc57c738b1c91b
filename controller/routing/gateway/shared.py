"""State shared by the Gateway API reconcilers: Gateway ownership, route attachment and grants.

Attachment depends only on a Gateway's spec, not on whether the listener is programmed. So no
reconciler waits for another's result, and an expired certificate detaches no route.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from controller.kube.resources import ApiResource
from controller.routing.gateway.status import ACCEPTED, READY, build_true_condition
from controller.runtime.conditions import Condition, format_truncated_list
from datastore.cache import Cache, Notifier
from datastore.gateway.gateway import (
    DEFAULT_CONTROLLER,
    GATEWAY,
    GATEWAY_CLASS,
    GROUP,
    OTHER_CONTROLLER,
    PROTOCOLS,
    REFERENCE_GRANT,
    Gateway,
    GatewayClassSpec,
    GatewaySpec,
    ListenerSpec,
    ObjectReference,
    PartialGatewaySpec,
    ReferenceGrantSpec,
)
from datastore.gateway.http_route import HTTP_ROUTE
from datastore.gateway.listener import (
    MAIN_PORT_SCOPE,
    GatewayListener,
    ListenerId,
    RouteScope,
    hostnames_intersect,
)
from datastore.kind import Kind, Resource
from datastore.meta import Key
from datastore.route import MODEL_ROUTE, ParentReference
from datastore.store import Store

NO_MATCHING_PARENT = "NoMatchingParent"
NOT_ALLOWED_BY_LISTENERS = "NotAllowedByListeners"
NO_MATCHING_LISTENER_HOSTNAME = "NoMatchingListenerHostname"
LISTENER_NOT_PROGRAMMED = "ListenerNotProgrammed"

DEFAULT_CLASS = "kthena-router"
DEFAULT_NAME = "default"
"""The name of the default Gateway and of its listener."""

NOT_A_GATEWAY = f"A parent must have the kind {GATEWAY.name} and the group {GROUP}"

NAMESPACES = ApiResource("v1", "Namespace", "namespaces", namespaced=False)


class PortOpener(Protocol):
    def open_port(self, port: int) -> str:
        """Listen on `port` if not yet listening. Return the error message, or "" on success."""


@dataclass(frozen=True)
class GatewayOptions:
    ports: PortOpener
    own_port: int
    inference_extension: bool = False
    controller_name: str = DEFAULT_CONTROLLER
    addresses: Sequence[str] = ()
    router_namespace: str = "default"
    """The namespace of the default Gateway."""


class LinkCounter[T: Hashable]:
    """Counts the routes that link to each object, by link type."""

    def __init__(self) -> None:
        self.on_change: Notifier[[Key]] = Notifier()
        self._links: dict[Hashable, frozenset[tuple[Key, T]]] = {}
        self._counts: dict[Key, Counter[T]] = {}

    def __getitem__(self, target: Key) -> Counter[T]:
        return self._counts.get(target) or Counter()

    def put(self, route: Hashable, links: Iterable[tuple[Key, T]]) -> None:
        old_links, new_links = self._links.pop(route, frozenset()), frozenset(links)
        if new_links:
            self._links[route] = new_links
        for target, link_type in old_links ^ new_links:
            counts = self._counts.pop(target, None) or Counter()
            counts[link_type] += 1 if (target, link_type) in new_links else -1
            if counts := +counts:
                self._counts[target] = counts
            self.on_change.notify(target)


class ParentAttachment(NamedTuple):
    """The result of attaching a route to one `parentRefs` entry that this controller manages."""

    reference: ParentReference
    gateway: Key
    accepted: Condition
    listeners: Sequence[GatewayListener] = ()


class GatewayApi:
    def __init__(
        self, options: GatewayOptions, store: Store, caches: Mapping[str, Cache[Any]]
    ) -> None:
        self.options = options
        self.route_kinds: list[Kind[Any]] = [HTTP_ROUTE] if options.inference_extension else []
        self.route_kinds.append(MODEL_ROUTE)
        self.classes: Cache[Resource[GatewayClassSpec]] = caches[GATEWAY_CLASS.name]
        self.gateways: Cache[Resource[GatewaySpec]] = caches[GATEWAY.name]
        self.grants: Cache[Resource[ReferenceGrantSpec]] = caches[REFERENCE_GRANT.name]
        self.namespaces: Cache[Mapping[str, str]] = caches[NAMESPACES.kind]
        self.served: Cache[Gateway] = store.get_objects(GATEWAY)
        self.attached: LinkCounter[str] = LinkCounter()
        """Attached routes per Gateway, by listener name."""
        self.pool_parents: LinkCounter[tuple[Key, bool]] = LinkCounter()
        """Routes per pool, by Gateway and whether that Gateway accepts the route."""
        self.gateways_by_class = self.gateways.add_index(lambda gateway: [get_class_name(gateway)])
        self._gateways_by_namespace = self.gateways.add_index(
            lambda gateway: [gateway.meta.key.namespace]
        )
        self._grants_by_namespace = self.grants.add_index(lambda grant: [grant.meta.key.namespace])

    def get_class(self, gateway: Resource[GatewaySpec]) -> GatewayClassSpec | None:
        gateway_class = self.classes.get(Key("", get_class_name(gateway)))
        return gateway_class.spec if gateway_class else None

    def is_managed(self, gateway: Resource[GatewaySpec]) -> bool:
        gateway_class = self.get_class(gateway)
        return (
            gateway_class is not None
            and gateway_class.controller_name == self.options.controller_name
        )

    def permits(self, kind: Kind[Any], namespace: str, target: ObjectReference) -> bool:
        """Return whether an object of `kind` in `namespace` may reference `target`."""
        target_namespace = target.get_key(namespace).namespace
        grants = (grant.spec for grant in self._grants_by_namespace[target_namespace] if grant.spec)
        return target_namespace == namespace or any(
            grant.allows_reference(kind, namespace, target) for grant in grants
        )

    def get_allowed_kinds(self, listener: ListenerSpec) -> list[Kind[Any]]:
        """Return the route kinds that `listener` allows."""
        allowed_kinds = {
            (route_kind.group, route_kind.kind) for route_kind in listener.allowed_routes.kinds
        }
        kinds = self.route_kinds if listener.protocol in PROTOCOLS else ()
        return [
            kind for kind in kinds if not allowed_kinds or (kind.group, kind.name) in allowed_kinds
        ]

    def allows_route(
        self, gateway: Key, listener: ListenerSpec, kind: Kind[Any], namespace: str
    ) -> bool:
        allowed = listener.allowed_routes.namespaces
        if not any(kind is allowed_kind for allowed_kind in self.get_allowed_kinds(listener)):
            return False
        if allowed.from_ == "Selector":
            labels = self.namespaces.get(Key("", namespace))
            return allowed.selector is not None and allowed.selector.matches_namespace(
                namespace, labels
            )
        return allowed.from_ == "All" or (
            allowed.from_ == "Same" and namespace == gateway.namespace
        )

    def build_listener(self, gateway: Key, spec: ListenerSpec) -> GatewayListener:
        # A default Gateway that an earlier release stored has no marker, so identify it by name.
        is_default = gateway.name == spec.name == DEFAULT_NAME
        return GatewayListener(
            ListenerId(gateway, spec.name),
            spec.port,
            spec.hostname,
            on_main_port=spec.port == self.options.own_port,
            allows_same_namespace_routes=self.allows_route(
                gateway, spec, MODEL_ROUTE, gateway.namespace
            ),
            allows_route_override=not (
                is_default and spec.allowed_routes.namespaces.from_ == "All"
            ),
            in_router_namespace=gateway.namespace == self.options.router_namespace,
        )

    def list_scopes(
        self, namespace: str, references: Sequence[ParentReference]
    ) -> frozenset[RouteScope]:
        """Return where a ModelRoute of `namespace` with these `parentRefs` is served."""
        if references:
            parents = self.resolve_parents(MODEL_ROUTE, namespace, references)
            return frozenset(listener.scope for parent in parents for listener in parent.listeners)
        listeners = (
            self.build_listener(gateway.meta.key, spec)
            for gateway in self._gateways_by_namespace[namespace]
            if gateway.spec and self.is_managed(gateway)
            for spec in gateway.spec.listeners
        )
        scopes = (
            listener.scope
            for listener in listeners
            if listener.allows_same_namespace_routes and not listener.on_main_port
        )
        return frozenset({MAIN_PORT_SCOPE, *scopes})

    def resolve_parents(
        self,
        kind: Kind[Any],
        namespace: str,
        references: Iterable[ParentReference],
        hostnames: Sequence[str] = (),
    ) -> list[ParentAttachment]:
        """Attach a route to its parents. Missing Gateways and other controllers' are omitted."""
        parents = []
        for reference in references:
            key = get_gateway_key(namespace, reference)
            if key and (gateway := self.gateways.get(key)) and self.is_managed(gateway):
                parents.append(self.attach_route(kind, namespace, reference, gateway, hostnames))
        return parents

    def list_controller_names(
        self, namespace: str, references: Iterable[ParentReference]
    ) -> list[str]:
        """Return the controller names of a route's Gateways, including other controllers."""
        keys = filter(None, (get_gateway_key(namespace, entry) for entry in references))
        classes = map(self.get_class, filter(None, map(self.gateways.get, keys)))
        return sorted({entry.controller_name for entry in classes if entry})

    def build_no_parent_condition(
        self, type: str, namespace: str, references: Iterable[ParentReference]
    ) -> Condition:
        """Build the condition of a route for which `resolve_parents` is empty."""
        keys = list(
            filter(None, (get_gateway_key(namespace, reference) for reference in references))
        )
        for key in keys:
            if (gateway := self.gateways.get(key)) is None:
                return Condition(type, False, NO_MATCHING_PARENT, f"Gateway {key} does not exist")
            if self.get_class(gateway) is None:
                message = f"The GatewayClass of Gateway {key} does not exist"
                return Condition(type, False, NO_MATCHING_PARENT, message)
        message = f"No parent is a Gateway of the controller {self.options.controller_name}"
        return Condition(type, False, OTHER_CONTROLLER, message)

    def check_programmed(self, listeners: Iterable[ListenerId]) -> Condition | None:
        """Return a false `Ready` condition if none of `listeners` is programmed."""
        ids = sorted(listeners)
        for id in ids:
            gateway = self.served.get(id.gateway)
            if gateway and any(listener.id == id for listener in gateway.listeners):
                return None
        message = f"Not programmed: {format_truncated_list(list(map(str, ids)))}"
        return Condition(READY, False, LISTENER_NOT_PROGRAMMED, message)

    def watch_parents(
        self,
        routes: Cache[Any],
        get_references: Callable[[Any], Iterable[ParentReference]],
        enqueue_key: Callable[[Key], None],
    ) -> None:
        """Call `enqueue_key` with a route's key on each change that could attach or detach it."""

        def get_index_terms(route: Resource[Any]) -> list[Key]:
            namespace = route.meta.key.namespace
            keys = (get_gateway_key(namespace, reference) for reference in get_references(route))
            gateways = list(filter(None, keys))
            return [*gateways, Key("", namespace)]

        by_term = routes.add_index(get_index_terms)

        def enqueue_routes(term: Key, *_: object) -> None:
            for route in by_term[term]:
                enqueue_key(route.meta.key)

        def on_gateway_change(key: Key, *_: object) -> None:
            enqueue_routes(key)
            enqueue_routes(Key("", key.namespace))

        def on_class_change(key: Key, *_: object) -> None:
            for gateway in self.gateways_by_class[key.name]:
                on_gateway_change(gateway.meta.key)

        def on_served_change(key: Key, old: Gateway | None, new: Gateway | None) -> None:
            if _strip_certificates(old) != _strip_certificates(new):
                on_gateway_change(key)

        self.gateways.on_change(on_gateway_change)
        self.namespaces.on_change(enqueue_routes)
        self.classes.on_change(on_class_change)
        self.served.on_change(on_served_change)

    def attach_route(
        self,
        kind: Kind[Any],
        namespace: str,
        reference: ParentReference,
        gateway: Resource[GatewaySpec],
        hostnames: Sequence[str],
    ) -> ParentAttachment:
        key = gateway.meta.key

        def build_rejection(reason: str, detail: str) -> ParentAttachment:
            return ParentAttachment(
                reference, key, Condition(ACCEPTED, False, reason, f"Gateway {key} {detail}")
            )

        if gateway.spec is None:
            return build_rejection(NO_MATCHING_PARENT, "has an invalid spec")
        name, port = reference.section_name, reference.port
        matching = [
            listener
            for listener in gateway.spec.listeners
            if name in (None, listener.name) and port in (None, listener.port)
        ]
        no_listener = (
            f"has no listener{f' named {name}' if name else ''}{f' on port {port}' if port else ''}"
        )
        if not matching:
            return build_rejection(NO_MATCHING_PARENT, no_listener)
        if not (
            matching := [
                listener
                for listener in matching
                if self.allows_route(key, listener, kind, namespace)
            ]
        ):
            detail = f"{no_listener} that allows {kind.name}s from the namespace {namespace}"
            return build_rejection(NOT_ALLOWED_BY_LISTENERS, detail)
        if hostnames:
            matching = [
                listener
                for listener in matching
                if any(hostnames_intersect(listener.hostname, hostname) for hostname in hostnames)
            ]
        if not matching:
            return build_rejection(
                NO_MATCHING_LISTENER_HOSTNAME,
                f"{no_listener} for {format_truncated_list(hostnames)}",
            )
        names = format_truncated_list([listener.name for listener in matching])
        message = f"Attached to {names} of Gateway {key}"
        listeners = [self.build_listener(key, listener) for listener in matching]
        return ParentAttachment(reference, key, build_true_condition(ACCEPTED, message), listeners)


def get_class_name(gateway: Resource[GatewaySpec]) -> str:
    spec = gateway.spec or gateway.partial_spec
    return spec.gateway_class_name if isinstance(spec, PartialGatewaySpec) else ""


def _strip_certificates(gateway: Gateway | None) -> list[GatewayListener]:
    return (
        [replace(listener, certificate=None) for listener in gateway.listeners] if gateway else []
    )


def get_gateway_key(namespace: str, reference: ParentReference) -> Key | None:
    if (reference.group, reference.kind) != (GROUP, GATEWAY.name):
        return None
    return Key(reference.namespace or namespace, reference.name)
