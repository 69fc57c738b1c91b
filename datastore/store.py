"""The routing state. Reconcilers write it, and requests read it without locking.

Every update is synchronous, so a request never sees a partial update.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from datastore.adapter import MODEL_ADAPTER, DrainingAdapter
from datastore.cache import Cache
from datastore.gateway.listener import GatewayListener, RouteScope
from datastore.index import PodIndex
from datastore.kind import Kind
from datastore.meta import Key, Meta
from datastore.name_owners import NameOwners
from datastore.pod import Pod
from datastore.provider import EXTERNAL_MODEL_PROVIDER, Provider
from datastore.route import MODEL_ROUTE, Route
from datastore.server import MODEL_SERVER, ModelServerSpec, Server


class StoreObserver:
    """Notified synchronously of each change. `None` means that the object was removed."""

    def on_route_changed(self, key: Key, route: Route | None) -> None:
        return None

    def on_server_changed(self, key: Key, server: Server | None, pods: Collection[Key]) -> None:
        """Handle a server change. Only the keys in `pods` were added, removed or updated."""
        return

    def on_provider_changed(self, key: Key, provider: Provider | None) -> None:
        return None


class Store:
    def __init__(self) -> None:
        self.pods = PodIndex()
        self.discovery_pending = False
        """Whether an engine's model list is still unknown, so an unknown name may be valid."""
        self._kinds: defaultdict[str, Cache[Any]] = defaultdict(Cache)
        self.routes: Cache[Route] = self.get_objects(MODEL_ROUTE)
        self.servers: Cache[Server] = self.get_objects(MODEL_SERVER)
        self.providers: Cache[Provider] = self.get_objects(EXTERNAL_MODEL_PROVIDER)
        self.draining_adapters: Cache[DrainingAdapter] = self.get_objects(MODEL_ADAPTER)
        self.name_owners = NameOwners()
        self._owners_by_contested_name: dict[str, Mapping[RouteScope, str]] = {}
        """The owners of each name that several namespaces claim."""
        self._by_name: dict[str, list[Route]] = {}
        """All routes by name. The next two indexes omit routes that own the name in no scope."""
        self._by_model: dict[str, tuple[Route, ...]] = {}
        self._by_adapter: dict[str, tuple[Route, ...]] = {}
        self._observers: list[StoreObserver] = []
        self.routes.on_change(self._reindex_route)

    def get_objects(self, kind: Kind[Any]) -> Cache[Any]:
        return self._kinds[kind.name]

    def add_observer(self, observer: StoreObserver) -> None:
        """Notify `observer` of each stored object, and of every later change."""

        def notify_server_changed(key: Key, old: Server | None, new: Server | None) -> None:
            observer.on_server_changed(
                key, new, (old.pods if old else {}) | (new.pods if new else {})
            )

        self._observers.append(observer)
        self.servers.on_change(notify_server_changed)
        self.providers.on_change(lambda key, _old, new: observer.on_provider_changed(key, new))
        self.routes.on_change(lambda key, _old, new: observer.on_route_changed(key, new))

    def get_routes(self, model: str) -> tuple[Route, ...]:
        """Return the routes with this `modelName`, else those with this adapter, oldest first.

        Routes in a namespace that does not own the name are excluded.
        """
        return self._by_model.get(model) or self._by_adapter.get(model, ())

    def get_listener_routes(self, listener: GatewayListener | None, model: str) -> Sequence[Route]:
        """Return the routes for `model`, as `get_routes` does, among those `listener` serves."""
        for index in self._by_model, self._by_adapter:
            if model in index:
                routes = [route for route in index[model] if route.is_served_by(listener)]
                if (owners := self._owners_by_contested_name.get(model)) is not None:
                    routes = [
                        r for r in routes if owners.get(r.get_scope(listener)) == r.meta.key[0]
                    ]
                if routes:
                    return routes
        return ()

    def set_name_owners(self, name: str, owners: Mapping[RouteScope, str]) -> None:
        """Set the namespace that owns `name` in each scope."""
        if owners != self.name_owners.get(name):
            self.name_owners.put(name, owners)
            self._index_name(name)

    def list_model_names(self) -> list[str]:
        return sorted(self._by_model.keys() | self._by_adapter.keys())

    def put_server(self, meta: Meta, spec: ModelServerSpec, pods: Sequence[Pod]) -> Server:
        """Store a server with all of its pods."""
        server = Server(meta, spec)
        for pod in pods:
            server.set_pod(pod.key, pod)
        self.servers.put(meta.key, server)
        return server

    def update_server_pods(self, key: Key, pods: Mapping[Key, Pod | None]) -> Server:
        """Update `pods` of a stored server. A None value removes that pod."""
        server = self.servers[key]
        for pod_key, pod in pods.items():
            server.set_pod(pod_key, pod)
        for observer in self._observers:
            observer.on_server_changed(key, server, pods)
        return server

    def _reindex_route(self, _: Key, old: Route | None, new: Route | None) -> None:
        for name in old.names if old else ():
            self._by_name[name] = [other for other in self._by_name[name] if other is not old]
        if new is not None:
            for name in new.names:
                insort(self._by_name.setdefault(name, []), new, key=lambda route: route.precedence)
        for name in (old.names if old else set()) | (new.names if new else set()):
            self._index_name(name)

    def _index_name(self, name: str) -> None:
        if not (routes := self._by_name.get(name, [])):
            self._by_name.pop(name, None)
        self._owners_by_contested_name.pop(name, None)
        owners = self.name_owners.get(name)
        if owners and len({*owners.values(), *(route.meta.key.namespace for route in routes)}) > 1:
            self._owners_by_contested_name[name] = owners
            routes = [r for r in routes if r.meta.key.namespace in map(owners.get, r.scopes)]
        for index, matching in (
            (self._by_model, [route for route in routes if route.spec.model_name == name]),
            (self._by_adapter, [route for route in routes if name in route.spec.lora_adapters]),
        ):
            if matching:
                index[name] = tuple(matching)
            else:
                index.pop(name, None)
