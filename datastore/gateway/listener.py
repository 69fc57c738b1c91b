"""Gateway listeners as the request path uses them, and hostname matching."""

import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, override

from datastore.meta import Key

ANY_HOST = ""
MAIN_PORT = 0
"""The placeholder for the value of `--port`."""
_MAX_HOSTNAME_LENGTH = 253


class ListenerId(NamedTuple):
    """A route's attachment point. It is stable when the listener's port or certificate changes."""

    gateway: Key
    name: str

    @override
    def __str__(self) -> str:
        return f"listener {self.name} of Gateway {self.gateway}"


class RouteScope(NamedTuple):
    """The port and the hosts on which a ModelRoute is served."""

    port: int = MAIN_PORT
    hostname: str = ANY_HOST
    gateway_namespace: str = ""
    """The namespace of the Gateway that serves the route, or "" if no Gateway is involved."""

    @override
    def __str__(self) -> str:
        port = "--port" if self.port == MAIN_PORT else f"port {self.port}"
        return f"{port} for {self.hostname}" if self.hostname else port


MAIN_PORT_SCOPE = RouteScope()


@dataclass(frozen=True, slots=True)
class GatewayListener:
    id: ListenerId
    port: int
    hostname: str = ANY_HOST
    on_main_port: bool = False
    """Whether it shares `--port`, which serves every ModelRoute without `parentRefs`."""
    allows_same_namespace_routes: bool = False
    """Whether it serves ModelRoutes in its Gateway's namespace that have no `parentRefs`."""
    allows_route_override: bool = True
    """Whether a user configured its `allowedRoutes`. False for the router's default listener."""
    in_router_namespace: bool = False
    certificate: ssl.SSLContext | None = field(default=None, repr=False)
    """Set if it terminates TLS."""

    @property
    def scope(self) -> RouteScope:
        port = MAIN_PORT if self.on_main_port else self.port
        return RouteScope(port, self.hostname, self.id.gateway.namespace)


def iter_hostname_patterns(host: str) -> Iterator[str]:
    """Yield each hostname pattern that matches `host`, the most specific first."""
    yield host
    suffix = host[-_MAX_HOSTNAME_LENGTH - 1 :]
    while suffix := suffix[1:].partition(".")[2]:
        yield f"*.{suffix}"
    yield ANY_HOST


def hostnames_intersect(first: str, second: str) -> bool:
    """Return whether any host matches both hostname patterns."""
    return first in iter_hostname_patterns(second) or second in iter_hostname_patterns(first)
