"""Maps a port, host and path to a Gateway listener and to the matching HTTPRoute rule.

Matches are indexed by listener, hostname, path and one exact header, so a request evaluates only
those that the index selects. The lookup for each port, host and path is cached until a route or a
Gateway changes.
"""

import asyncio
import re
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Final

from datastore.gateway.gateway import GATEWAY, Gateway
from datastore.gateway.http_route import HTTP_ROUTE, MAX_PATH_LENGTH, HttpRoute
from datastore.gateway.listener import (
    ANY_HOST,
    MAIN_PORT_SCOPE,
    GatewayListener,
    ListenerId,
    iter_hostname_patterns,
)
from datastore.meta import Key
from datastore.name_owners import NameOwners
from datastore.route import Route
from datastore.store import Store
from router.protocol.request import Request
from router.routing.http_rule import HttpRule, RouteMatch

MAIN_PORT: Final = MAIN_PORT_SCOPE.port
_MAX_CACHE_ENTRIES: Final = 8192
_MAX_CACHE_KEY_LENGTH: Final = 512
_AUTHORITY: Final = re.compile(r"([-A-Za-z0-9._~]*|\[[0-9A-Fa-f:.]+\])(:[0-9]*)?")

_HostKey = tuple[ListenerId, str]  # The string is a route's hostname.
_RulePredicate = Callable[[HttpRule], bool]


class ListenerMatch:
    """The listener and the HTTPRoute rule of one request, if the Gateway API is enabled."""

    def __init__(self, lookup: RouteLookup, rule: HttpRule | None) -> None:
        self.lookup = lookup
        self.listener = lookup.listener
        """None on `--port`, if no listener on it matches the request's host."""
        self.rule = rule
        """The matching HTTPRoute rule. It serves the request if no ModelRoute does."""
        self.is_rewritten = False
        """The rule has rewritten the request's path, so ModelRoutes no longer apply."""
        self.filters_applied = False
        """All of the rule's filters have been applied."""
        self.deadline: asyncio.Timeout | None = None
        self.attempt_timer: asyncio.TimerHandle | None = None

    def get_model_routes(self, store: Store, model: str) -> Sequence[Route]:
        """Return the ModelRoutes for `model` that may serve the request."""
        return () if self.is_rewritten else store.get_listener_routes(self.listener, model)


class _MatchBucket:
    """The matches that share a listener, a hostname and a path."""

    def __init__(self) -> None:
        self.unkeyed: list[RouteMatch] = []
        self.by_header: dict[str, dict[str | None, list[RouteMatch]]] = {}

    def add(self, match: RouteMatch) -> None:
        matches = self.unkeyed
        if match.indexed_header is not None:
            name, value = match.indexed_header
            matches = self.by_header.setdefault(name, {}).setdefault(value, [])
        insort(matches, match, key=attrgetter("precedence"))

    def remove(self, match: RouteMatch) -> None:
        if match.indexed_header is None:
            self.unkeyed.remove(match)
            return
        name, value = match.indexed_header
        self.by_header[name][value].remove(match)
        if not self.by_header[name][value]:
            del self.by_header[name][value]
        if not self.by_header[name]:
            del self.by_header[name]

    def find_best_match(self, request: Request, skip: _RulePredicate | None) -> RouteMatch | None:
        best: RouteMatch | None = None
        for match in self.unkeyed:
            if (match.is_fully_indexed or match.find_mismatch(request) is None) and (
                skip is None or not skip(match.rule)
            ):
                best = match
                break
        for name, by_value in self.by_header.items():
            for match in by_value.get(request.headers.get(name), ()):
                if (match.is_fully_indexed or match.find_mismatch(request) is None) and (
                    skip is None or not skip(match.rule)
                ):
                    best = match if best is None or match.precedence < best.precedence else best
                    break
        return best


class RouteLookup:
    """The listener and the candidate matches for one port, host and path."""

    def __init__(
        self,
        listener: GatewayListener | None,
        buckets: list[_MatchBucket],
        host: str,
        owners: NameOwners,
    ) -> None:
        self.listener = listener
        self._owners = owners
        self._hostname = _get_hostname(host)
        self.has_invalid_host = bool(buckets) and not _AUTHORITY.fullmatch(host)
        """In a URL that a redirect or an engine builds from the Host, it could be parsed as a path.
        """
        self.host_header = b"Host: %b\r\n" % host.encode(errors="surrogateescape") if host else b""
        self._buckets = buckets
        self._unconditional_rule: HttpRule | None = None
        if buckets and not buckets[0].by_header and buckets[0].unkeyed[0].is_fully_indexed:
            self._unconditional_rule = buckets[0].unkeyed[0].rule

    def find_rule(self, request: Request, skip: _RulePredicate | None = None) -> HttpRule | None:
        """Return the first rule that matches, among those for which `skip` is false."""
        if self._unconditional_rule is not None and skip is None:
            return self._unconditional_rule
        for bucket in self._buckets:
            if (match := bucket.find_best_match(request, skip)) is not None:
                return match.rule
        return None

    def is_protected(self, model: str | None, rule: HttpRule) -> bool:
        """Return whether `rule` is denied the requests for `model`, or for any name if None.

        A name that another namespace owns is protected, unless the Gateway's owner allows the
        access.
        """
        return self.listener is not None and self._owners.is_protected(
            model, self.listener, self._hostname, rule.owner.namespace
        )

    def list_matches(self) -> list[RouteMatch]:
        """Return all candidates of `find_rule`, in order of precedence."""
        matches: list[RouteMatch] = []
        for bucket in self._buckets:
            keyed = [
                m for values in bucket.by_header.values() for ms in values.values() for m in ms
            ]
            matches += sorted(bucket.unkeyed + keyed, key=attrgetter("precedence"))
        return matches


class GatewayTable:
    def __init__(self, store: Store) -> None:
        self.listeners: dict[int, dict[str, GatewayListener]] = {}
        """By port and hostname."""
        self._buckets: dict[_HostKey, dict[tuple[str, str], _MatchBucket]] = {}
        self._matches: dict[Key, list[RouteMatch]] = {}
        self._lookup_cache: dict[tuple[int, str, str], RouteLookup] = {}
        self._owners = store.name_owners
        self._gateways = store.get_objects(GATEWAY)
        self._gateways.on_change(self._on_gateway_changed)
        store.get_objects(HTTP_ROUTE).on_change(self._on_route_changed)

    def get_route_lookup(self, port: int, request: Request) -> RouteLookup:
        cache_key = port, request.headers.get("Host", ""), request.path
        if (lookup := self._lookup_cache.get(cache_key)) is None:
            host, path = get_request_hostname(request), request.path
            listener = self.find_listener(port, host)
            buckets = self._find_buckets(listener.id, host, path) if listener else []
            lookup = RouteLookup(listener, buckets, cache_key[1], self._owners)
            if len(self._lookup_cache) >= _MAX_CACHE_ENTRIES:
                self._lookup_cache.clear()
            if len(cache_key[1]) + len(path) <= _MAX_CACHE_KEY_LENGTH:
                self._lookup_cache[cache_key] = lookup
        return lookup

    def find_listener(self, port: int, host: str) -> GatewayListener | None:
        by_hostname = self.listeners.get(port, {})
        for pattern in iter_hostname_patterns(host):
            if pattern in by_hostname:
                return by_hostname[pattern]
        return None

    def _find_buckets(self, listener: ListenerId, host: str, path: str) -> list[_MatchBucket]:
        buckets: list[_MatchBucket] = []
        for hostname in dict.fromkeys(iter_hostname_patterns(host)):
            if by_path := self._buckets.get((listener, hostname)):
                buckets += [by_path[key] for key in _iter_path_keys(path) if key in by_path]
        return buckets

    def _on_gateway_changed(self, _key: Key, _old: Gateway | None, _new: Gateway | None) -> None:
        self._lookup_cache.clear()
        self.listeners = {}
        for gateway in self._gateways.values():
            for listener in gateway.listeners:
                port = MAIN_PORT if listener.on_main_port else listener.port
                self.listeners.setdefault(port, {})[listener.hostname] = listener

    def _on_route_changed(self, key: Key, old: HttpRoute | None, new: HttpRoute | None) -> None:
        self._lookup_cache.clear()
        if old is not None:
            self._unindex_route(old, self._matches.pop(key))
        if new is not None:
            rules = [HttpRule(new, index) for index in range(len(new.spec.rules))]
            self._matches[key] = [match for rule in rules for match in rule.matches]
            self._index_route(new, self._matches[key])

    def _index_route(self, route: HttpRoute, matches: list[RouteMatch]) -> None:
        for host_key in _list_host_keys(route):
            for match in matches:
                by_path = self._buckets.setdefault(host_key, {})
                by_path.setdefault((match.path_type, match.path), _MatchBucket()).add(match)

    def _unindex_route(self, route: HttpRoute, matches: list[RouteMatch]) -> None:
        for host_key in _list_host_keys(route):
            for match in matches:
                by_path, path = self._buckets[host_key], (match.path_type, match.path)
                by_path[path].remove(match)
                if not (by_path[path].unkeyed or by_path[path].by_header):
                    del by_path[path]
                if not by_path:
                    del self._buckets[host_key]


def get_request_hostname(request: Request) -> str:
    """Return the Host header in lowercase, without the port."""
    return _get_hostname(request.headers.get("Host", ""))


def _get_hostname(authority: str) -> str:
    host = authority.lower()
    name, colon, port = host.rpartition(":")
    return name if colon and not port.endswith("]") else host


def _list_host_keys(route: HttpRoute) -> list[_HostKey]:
    hostnames = set(route.spec.hostnames) or {ANY_HOST}
    return [(listener, hostname) for listener in route.listeners for hostname in hostnames]


def _iter_path_keys(path: str) -> Iterator[tuple[str, str]]:
    """Yield index keys in order of precedence. Regexes come last, as in Kthena."""
    yield "Exact", path
    prefix = path[: MAX_PATH_LENGTH + 1]
    while prefix:
        yield "PathPrefix", prefix
        prefix = prefix.rpartition("/")[0]
    yield "PathPrefix", ""
    yield "RegularExpression", ""
