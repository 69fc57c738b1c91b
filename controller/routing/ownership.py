"""Resolves which namespace owns each model or adapter name that several claim.

The oldest route acquires an unowned name, and its namespace keeps the name while any of its routes
lists it. Age alone would let an old route take a name by an edit. So ownership is recorded in
`status.ownedNames`, which every replica reads, also after a restart. Until it is recorded, or if no
status is stored, a replica uses its own previous decision.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from controller.runtime.conditions import format_truncated_list
from datastore.gateway.listener import MAIN_PORT_SCOPE, RouteScope, iter_hostname_patterns
from datastore.index import MultiMap
from datastore.kind import Resource
from datastore.meta import Key
from datastore.route import ModelRouteSpec, OwnedName, PartialModelRouteSpec, RecordedNames
from datastore.store import Store

_MAX_FORMER_SCOPES = 64
"""Per name, the maximum number of scopes that a route keeps but is no longer served in."""


class NameClaimant(NamedTuple):
    """The fields of a valid or invalid ModelRoute that determine ownership."""

    uid: str
    created: str
    names: frozenset[str] | None
    """None if the spec cannot be parsed. The route then keeps the names that it owns."""
    scopes: frozenset[RouteScope]
    """The scopes in which it would currently be served."""
    recorded: Mapping[str, set[RouteScope]]
    """Its `status.ownedNames`."""

    @classmethod
    def from_route(cls, route: Resource[ModelRouteSpec], scopes: frozenset[RouteScope]) -> Self:
        outline, names = get_outline(route), None
        if outline:
            names = frozenset({outline.model_name, *outline.lora_adapters} - {""})
        recorded: dict[str, set[RouteScope]] = {}
        if isinstance(route.recorded_status, RecordedNames):
            for owned_name in route.recorded_status.owned_names:
                recorded.setdefault(owned_name.name, set()).add(owned_name.scope)
        return cls(route.meta.uid, route.meta.creation_timestamp, names, scopes, recorded)


@dataclass
class NameOwnership:
    """The names that one route owns and has lost."""

    claimant: NameClaimant
    owned: dict[str, frozenset[RouteScope]]
    """The owned scopes, by claimed name."""
    lost: dict[str, dict[RouteScope, Key]] = field(default_factory=dict)
    """By name, the owning route in each current scope that another namespace owns."""
    is_new: bool = True
    """True until its names are resolved for the first time."""

    def list_owned_names(self) -> list[OwnedName]:
        return [
            OwnedName.from_scope(name, scope)
            for name, scopes in sorted(self.owned.items())
            for scope in sorted(scopes)
        ]

    def get_fully_lost_names(self) -> set[str]:
        return {name for name, lost in self.lost.items() if lost.keys() == self.claimant.scopes}

    def describe_loss(self, name: str) -> str:
        lost = self.lost[name]
        owners = format_truncated_list([str(key) for key in sorted(set(lost.values()))])
        location = "" if lost.keys() == {MAIN_PORT_SCOPE} == self.claimant.scopes else " on "
        location += (
            format_truncated_list([str(scope) for scope in sorted(lost)]) if location else ""
        )
        return (
            f"The name {name!r}{location} belongs to ModelRoute {owners}, in another namespace: set"
            " another name in spec.modelName or spec.loraAdapters, or move this route there"
        )


class NameArbiter:
    def __init__(self, store: Store) -> None:
        self.routes: dict[Key, NameOwnership] = {}
        self._store = store
        self._claimants: MultiMap[str, Key] = MultiMap()
        self._unresolved_names: set[str] = set()
        self._updated: list[NameOwnership] = []

    def put(self, key: Key, claimant: NameClaimant | None) -> None:
        """Record a route change. Record every changed route before resolving a name."""
        previous = self.routes.get(key)
        if previous and previous.claimant == claimant:
            return
        for name in self.routes.pop(key).owned if previous else ():
            self._claimants.discard(name, key)
            self._unresolved_names.add(name)
        if claimant is None:
            return
        identity = claimant.uid, claimant.created
        if previous is None or (previous.claimant.uid, previous.claimant.created) != identity:
            previous = NameOwnership(claimant, {})
        names = {*previous.owned, *claimant.recorded} if claimant.names is None else claimant.names
        owned = {name: previous.owned.get(name, frozenset()) for name in names}
        ownership = self.routes[key] = NameOwnership(claimant, owned, is_new=previous.is_new)
        self._updated.append(ownership)
        for name in names:
            self._claimants.add(name, key)
            self._unresolved_names.add(name)

    @property
    def is_resolved(self) -> bool:
        return not self._unresolved_names

    def resolve_next_name(self) -> list[Key]:
        """Store the owners of one name that `put` affected. Return the routes that changed."""
        changed = list(self._resolve_name(self._unresolved_names.pop()))
        while self._updated and not self._unresolved_names:
            self._updated.pop().is_new = False
        return changed

    def _resolve_name(self, name: str) -> Iterator[Key]:
        keys, grants = self._claimants[name], _ScopeGrants()
        is_contested = len({key.namespace for key in keys}) > 1
        owned: dict[Key, set[RouteScope]] = {key: set() for key in keys}
        lost: dict[Key, dict[RouteScope, Key]] = {}
        claims = [claim for key in keys for claim in self._list_claims(key, name)]
        for *_, key, scope in sorted(claims) if is_contested else claims:
            if not is_contested or (owner := grants.acquire(key, scope)) is None:
                owned[key].add(scope)
            elif scope in self.routes[key].claimant.scopes:
                lost.setdefault(key, {})[scope] = owner
        owners = {scope: key.namespace for key, scopes in owned.items() for scope in scopes}
        self._store.set_name_owners(name, owners)
        for key, scopes in owned.items():
            route = self.routes[key]
            if route.owned[name] != scopes or route.lost.get(name) != lost.get(key):
                route.owned[name] = frozenset(scopes)
                route.lost.pop(name, None)
                if key in lost:
                    route.lost[name] = lost[key]
                yield key

    def _list_claims(
        self, key: Key, name: str
    ) -> list[tuple[bool, bool, str, bool, Key, RouteScope]]:
        """Return a tuple for each scope in which the route claims `name`. The lowest wins."""
        route = self.routes[key]
        claimant, owned = route.claimant, route.owned[name]
        recorded = claimant.recorded.get(name, set())
        # Clients may still use a former scope, for example while its Gateway is replaced.
        former = sorted((owned | recorded) - claimant.scopes)[:_MAX_FORMER_SCOPES]
        return [
            (
                scope not in recorded,
                # A route observed late, as in a relist, has claimed its names since its creation.
                not (scope in owned or route.is_new),
                claimant.created,
                route.is_new,
                key,
                scope,
            )
            for scope in (*claimant.scopes, *former)
        ]


class _ScopeGrants:
    """The scopes in which one name is owned. Scopes of different namespaces never overlap."""

    def __init__(self) -> None:
        self._exact: dict[tuple[int, str], Key] = {}
        self._covered: dict[tuple[int, str], dict[str, Key]] = {}
        """By port and hostname, an owner in each namespace of a hostname that it covers."""

    def acquire(self, route: Key, scope: RouteScope) -> Key | None:
        """Grant `scope` to `route`, or return the route of another namespace that prevents it."""
        addresses = [(scope.port, pattern) for pattern in iter_hostname_patterns(scope.hostname)]
        for owner in filter(None, map(self._exact.get, addresses)):
            if owner.namespace != route.namespace:
                return owner
        for owner in self._covered.get(addresses[0], {}).values():
            if owner.namespace != route.namespace:
                return owner
        self._exact.setdefault(addresses[0], route)
        for address in addresses:
            self._covered.setdefault(address, {}).setdefault(route.namespace, route)
        return None


def get_outline(route: Resource[ModelRouteSpec]) -> ModelRouteSpec | PartialModelRouteSpec | None:
    """Return the spec, or the parsable part of an invalid one."""
    return (
        route.partial_spec if isinstance(route.partial_spec, PartialModelRouteSpec) else route.spec
    )
