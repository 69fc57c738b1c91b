"""Applies the reconcilers' conflict and attachment rules to manifests, for `inferlane check`.

An object that is missing from the files may exist in the cluster, so it causes no warning.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from controller.routing.gateway.conflicts import PortListeners
from controller.routing.gateway.defaults import build_default_objects
from controller.routing.gateway.gateways import check_listener_support
from controller.routing.gateway.shared import (
    DEFAULT_NAME,
    NAMESPACES,
    NO_MATCHING_PARENT,
    NOT_A_GATEWAY,
    GatewayApi,
    GatewayOptions,
    get_gateway_key,
)
from controller.routing.routes import build_claimant
from datastore.cache import Cache
from datastore.gateway.gateway import GATEWAY, GATEWAY_CLASS, ListenerSpec, get_namespace_labels
from datastore.gateway.http_route import HTTP_ROUTE
from datastore.gateway.listener import MAIN_PORT_SCOPE, ListenerId, RouteScope
from datastore.kind import Resource
from datastore.manifests import Manifest
from datastore.meta import Key
from datastore.route import MODEL_ROUTE, ModelRouteSpec
from datastore.spec import Problem
from datastore.store import Store


class _NoPorts:
    def open_port(self, port: int) -> str:
        raise NotImplementedError


class OfflineGateways:
    def __init__(self, manifests: Iterable[Manifest]) -> None:
        options = GatewayOptions(_NoPorts(), own_port=0, inference_extension=True)
        caches = defaultdict[str, Cache[Any]](Cache)
        self._api = api = GatewayApi(options, Store(), caches)
        for (kind, key), body in build_default_objects(options).items():
            if kind == GATEWAY_CLASS.name:  # The default Gateway may have been edited.
                api.classes.put(key, GATEWAY_CLASS.parse(body))
        for manifest in manifests:
            if manifest.kind == GATEWAY_CLASS.name:
                api.classes.put(manifest.key, GATEWAY_CLASS.parse(manifest.body))
            elif manifest.kind == GATEWAY.name:
                api.gateways.put(manifest.key, GATEWAY.parse(manifest.body))
            elif manifest.kind == NAMESPACES.kind:
                api.namespaces.put(manifest.key, get_namespace_labels(manifest.body))
        self._conflicts: dict[ListenerId, str] = {}
        self._find_conflicts()

    def iter_warnings(self, manifest: Manifest) -> Iterator[Problem]:
        if manifest.kind == GATEWAY.name:
            yield from self._iter_conflicts(manifest.key)
        elif manifest.kind in (HTTP_ROUTE.name, MODEL_ROUTE.name):
            yield from self._iter_parent_rejections(manifest)

    def list_scopes(self, route: Resource[ModelRouteSpec]) -> frozenset[RouteScope]:
        """Return the scopes of `route`. The default Gateway is assumed to listen on `--port`."""
        claimant = build_claimant(route, self._api)
        references = route.spec.parent_refs if route.spec else ()
        keys = filter(
            None, (get_gateway_key(route.meta.key.namespace, reference) for reference in references)
        )
        on_default = any(
            key.name == DEFAULT_NAME and not self._api.gateways.get(key) for key in keys
        )
        return frozenset((*(claimant.scopes if claimant else ()), *[MAIN_PORT_SCOPE] * on_default))

    def _find_conflicts(self) -> None:
        api = self._api
        by_port: defaultdict[tuple[Key | None, int], dict[ListenerId, ListenerSpec]]
        by_port = defaultdict(dict)
        for gateway in api.gateways.values():
            # Another implementation may give each Gateway an address of its own.
            address = None if api.is_managed(gateway) else gateway.meta.key
            for listener_spec in gateway.spec.listeners if gateway.spec else ():
                if not check_listener_support(listener_spec, api.options.own_port):
                    by_port[address, listener_spec.port][
                        ListenerId(gateway.meta.key, listener_spec.name)
                    ] = listener_spec
        for listeners in by_port.values():
            port = PortListeners(listeners)
            for id, listener in listeners.items():
                if (conflict := port.find_conflict(id, listener)).status:
                    self._conflicts[id] = conflict.message

    def _iter_conflicts(self, key: Key) -> Iterator[Problem]:
        gateway = self._api.gateways.get(key)
        for index, listener in enumerate(
            gateway.spec.listeners if gateway and gateway.spec else ()
        ):
            if message := self._conflicts.get(ListenerId(key, listener.name)):
                yield Problem(("spec", "listeners", index), message)

    def _iter_parent_rejections(self, route: Manifest) -> Iterator[Problem]:
        api, namespace = self._api, route.key.namespace
        kind = HTTP_ROUTE if route.kind == HTTP_ROUTE.name else MODEL_ROUTE
        spec = kind.parse(route.body).spec
        hostnames = route.body["spec"].get("hostnames") or ()
        for index, reference in enumerate(spec.parent_refs if spec else ()):
            path, key = ("spec", "parentRefs", index), get_gateway_key(namespace, reference)
            if key is None:
                yield Problem(path, NOT_A_GATEWAY)
            elif (gateway := api.gateways.get(key)) and gateway.spec:
                accepted = api.attach_route(kind, namespace, reference, gateway, hostnames).accepted
                are_labels_unknown = api.namespaces.get(Key("", namespace)) is None and any(
                    listener_spec.allowed_routes.namespaces.from_ == "Selector"
                    for listener_spec in gateway.spec.listeners
                )
                is_undecidable = are_labels_unknown and accepted.reason != NO_MATCHING_PARENT
                if not (accepted.status or is_undecidable):
                    yield Problem(path, accepted.message)
