"""Detects routes that are shadowed: other routes of the namespace match all their requests first.

The check is conservative: a route is shadowed only if that is provable for each rule. One model may
have a route for each of a thousand tenants, so rules are normalized once for fast comparison, and a
route change returns only the routes whose result it could affect.
"""

from collections.abc import Collection, Iterator, Mapping

from datastore.index import MultiMap
from datastore.meta import Key
from datastore.route import ModelMatch, Route, StringMatch, compile_regex
from datastore.store import Store

_Predicate = tuple[str, str]  # exact, prefix or regex; and its operand
_Predicates = Mapping[str, _Predicate]  # By header name or _PATH. Omits match-all predicates.
_PATH = ":path"


class RouteMatchSet:
    """The requests that a route matches, ignoring other routes."""

    def __init__(self, route: Route) -> None:
        spec = route.spec
        self.route = route
        self.key = route.meta.key
        self.model = spec.model_name
        self.precedence = route.precedence
        matches = [rule.model_match or ModelMatch() for rule in spec.rules]
        self.rules = {
            name: [
                _build_predicates(match)
                for match in matches
                if not match.body or match.body.model in (None, name)
            ]
            for name in route.names
        }
        """By model or adapter name, the rules that a request for that name can match."""

    def shadows_rule(self, other: RouteMatchSet, name: str, rule: _Predicates) -> bool:
        """Return whether this route gets every request for `name` that matches `rule`."""
        if (self.route.listeners or other.route.listeners) and not self.route.covers(other.route):
            return False
        if (self.model == name) != (other.model == name):
            # A name that is some route's model is never looked up as an adapter.
            return self.model == name
        if self.precedence < other.precedence:
            for own_rule in self.rules[name]:
                for field, predicate in own_rule.items():
                    if not _implies(rule.get(field), predicate):
                        break
                else:
                    return True
        return False


class ShadowIndex:
    """Indexes the match sets of the routes in the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._match_sets: dict[Key, RouteMatchSet] = {}
        self._by_name: MultiMap[tuple[str, str], RouteMatchSet] = MultiMap()
        """By namespace and name."""

    def update(self, key: Key, route: Route | None) -> set[Key]:
        """Apply a store change. Return the routes that it may shadow or unshadow."""
        affected: set[Key] = set()
        if previous := self._match_sets.pop(key, None):
            for name in previous.rules:
                self._by_name.discard((key.namespace, name), previous)
            affected.update(self._iter_shadowed_by(previous))
        if route is not None:
            match_set = self._match_sets[key] = RouteMatchSet(route)
            affected.update(self._iter_shadowed_by(match_set))
            for name in match_set.rules:
                self._by_name.add((key.namespace, name), match_set)
        return affected

    def find_shadowing_routes(self, key: Key, lost_names: Collection[str]) -> list[Key]:
        """Return the routes that together shadow the route `key`, or [] if it is not shadowed.

        `lost_names` are owned by another namespace, so the route gets no requests for them.
        """
        if (match_set := self._match_sets.get(key)) is None:
            return []
        shadowing_keys = set()
        for name, rules in match_set.rules.items():
            for rule in () if name in lost_names else rules:
                shadowing_key = self._find_shadowing_route(match_set, name, rule)
                if shadowing_key is None:
                    return []
                shadowing_keys.add(shadowing_key)
        return sorted(shadowing_keys)

    def _find_shadowing_route(
        self, match_set: RouteMatchSet, name: str, rule: _Predicates
    ) -> Key | None:
        for route in self._store.get_routes(name):
            key = route.meta.key
            if key.namespace == match_set.key.namespace and self._match_sets[key].shadows_rule(
                match_set, name, rule
            ):
                return key
        return None

    def _iter_shadowed_by(self, match_set: RouteMatchSet) -> Iterator[Key]:
        for name in match_set.rules:
            for other in self._by_name[match_set.key.namespace, name]:
                for rule in other.rules[name]:
                    if match_set.shadows_rule(other, name, rule):
                        yield other.key


def _build_predicates(match: ModelMatch) -> _Predicates:
    matches = {name.lower(): predicate for name, predicate in match.headers.items()}
    if len(matches) < len(match.headers):  # One header in two spellings: keep both predicates.
        matches = dict(match.headers)
    if match.uri:
        matches[_PATH] = match.uri
    return {
        field: predicate
        for field, string_match in matches.items()
        if (predicate := _normalize_match(string_match))
    }


def _normalize_match(match: StringMatch) -> _Predicate | None:
    if match.exact is not None:
        return "exact", match.exact
    if match.prefix is not None:
        return ("prefix", match.prefix) if match.prefix else None
    return ("regex", match.regex) if match.regex and match.regex != ".*" else None


def _implies(premise: _Predicate | None, predicate: _Predicate) -> bool:
    """Return whether every string that satisfies `premise` also satisfies `predicate`."""
    if premise is None or premise == predicate:
        return premise is not None
    if predicate[0] == "prefix":
        return premise[0] != "regex" and premise[1].startswith(predicate[1])
    if predicate[0] == "regex" and premise[0] == "exact":
        return compile_regex(predicate[1]).search(premise[1].encode()) is not None
    return False
