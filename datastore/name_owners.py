"""An index of the namespace that owns each model or adapter name, for the request path.

A name keeps its owner while no route serves it, for example while the owner's route is invalid.
"""

from collections import Counter
from collections.abc import Mapping

from datastore.gateway.listener import GatewayListener, RouteScope, iter_hostname_patterns

_PortAndHost = tuple[int, str]  # The port and hostname of a scope.
_NamespaceCounts = dict[str, Counter[str]]  # By the Gateway's namespace, then the owner's.


class NameOwners:
    def __init__(self) -> None:
        self._by_name: dict[str, dict[_PortAndHost, _NamespaceCounts]] = {}
        self._across_names: dict[_PortAndHost, _NamespaceCounts] = {}
        self._owners: dict[str, Mapping[RouteScope, str]] = {}

    def get(self, name: str) -> Mapping[RouteScope, str]:
        return self._owners.get(name, {})

    def put(self, name: str, owners: Mapping[RouteScope, str]) -> None:
        """Set the namespace that owns `name` in each scope."""
        _update_counts(self._across_names, self._owners.pop(name, {}), -1)
        self._by_name.pop(name, None)
        if owners:
            self._owners[name] = owners
            _update_counts(self._across_names, owners, 1)
            _update_counts(self._by_name.setdefault(name, {}), owners, 1)

    def is_protected(
        self, name: str | None, listener: GatewayListener, host: str, namespace: str
    ) -> bool:
        """Return whether HTTPRoutes in `namespace` are denied the requests for `name`.

        The requests are for `host` on `listener`. If `name` is None, every name is checked.
        """
        counts = self._across_names if name is None else self._by_name.get(name)
        if not counts or (listener.allows_route_override and listener.in_router_namespace):
            return False
        # Any namespace can create a listener for a host, so the Gateway's namespace is trusted only
        # for ModelRoutes that are in it or attach to one of its Gateways.
        trusted = listener.id.gateway.namespace if listener.allows_route_override else None
        port = listener.scope.port
        for pattern in iter_hostname_patterns(host):
            for gateway_namespace, owners in counts.get((port, pattern), {}).items():
                if gateway_namespace != trusted and any(
                    owner not in (namespace, trusted) for owner in owners
                ):
                    return True
        return False


def _update_counts(
    counts: dict[_PortAndHost, _NamespaceCounts], owners: Mapping[RouteScope, str], delta: int
) -> None:
    for (port, hostname, gateway_namespace), owner in owners.items():
        by_gateway = counts.setdefault((port, hostname), {})
        by_owner = by_gateway.setdefault(gateway_namespace, Counter())
        by_owner[owner] += delta
        if not by_owner[owner]:
            del by_owner[owner]
        if not by_owner:
            del by_gateway[gateway_namespace]
        if not by_gateway:
            del counts[port, hostname]
