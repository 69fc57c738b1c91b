"""Matches a model name, headers and a path to a ModelRoute rule and its targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import override

from datastore.meta import Key
from datastore.route import (
    ModelRouteRule,
    Route,
    StringMatch,
    compile_regex,
    get_fallback_names,
    is_stream_continuation_enabled,
)
from datastore.server import format_server_name
from datastore.store import Store, StoreObserver
from router.protocol.errors import RouterError, build_unknown_model_error, quote_truncated
from router.protocol.request import Request

_Predicate = Callable[[str], object]


@dataclass(frozen=True, slots=True)
class Target:
    base_model: str | None
    """The route's `modelName`. Any other name that the route serves is an adapter.

    None for an HTTPRoute, which names no model.
    """
    key: Key
    is_external: bool
    weight: int
    """0 for a standby. A rule's own target with weight 0 gets no `Target`."""
    labels: tuple[str, str, str]
    """The route, backend type and backend name, for metrics and the access log."""

    @override
    def __str__(self) -> str:
        key = self.key
        return f"ExternalModelProvider {key}" if self.is_external else format_server_name(key)

    def is_adapter(self, request: Request) -> bool:
        return request.model != self.base_model and self.base_model is not None

    def get_upstream_model(self, request: Request, backend_model: str | None) -> str:
        """Return `backend_model` if it is set and the request is not for an adapter."""
        return backend_model if backend_model and not self.is_adapter(request) else request.model


class CompiledRule:
    """The part of a rule that ModelRoutes and HTTPRoutes have in common."""

    def __init__(self, owner: Key, name: str, targets: tuple[Target, ...]) -> None:
        self.owner = owner
        self.name = name
        self.targets = targets
        self.rate_limited_route: Route | None = None
        """Its route, if that has a rate limit."""
        self.continues_streams = False


class ModelRule(CompiledRule):
    def __init__(self, route: Route, rule: ModelRouteRule, index: int) -> None:
        match = rule.model_match
        self._model = match.body.model if match and match.body else None
        self._uri = _compile_string_match(match.uri) if match and match.uri else None
        self._headers = (
            [(n, *_compile_string_match(m)) for n, m in match.headers.items()] if match else []
        )
        target_names = [
            (t.model_server_name, t.external_model_provider_name) for t in rule.target_models
        ]
        weighted = zip(target_names, (target.weight for target in rule.target_models), strict=True)
        # A standby's name does not specify its kind, so add a server and a provider target.
        standby_names = [
            names for name in get_fallback_names(route.meta) for names in ((name, ""), ("", name))
        ]
        targets = (
            *(_build_target(route, *names, weight) for names, weight in weighted if weight),
            *(
                _build_target(route, *names, 0)
                for names in standby_names
                if names not in target_names
            ),
        )
        super().__init__(route.meta.key, rule.name or f"rules[{index}]", targets)
        self.rate_limited_route = route if route.spec.rate_limit is not None else None
        self.continues_streams = is_stream_continuation_enabled(route.meta)

    def find_mismatch(self, request: Request) -> str | None:
        """Return the reason why `request` does not match, or None if it matches."""
        if self._model is not None and request.model != self._model:
            return f"the model is not {self._model!r}"
        if self._uri and not self._uri[0](request.path):
            return f"the path does not {self._uri[1]}"
        for name, predicate, expectation in self._headers:
            if not predicate(request.headers.get(name, "")):
                return f"header {name} does not {expectation}"
        return None


class RouteMatcher(StoreObserver):
    def __init__(self, store: Store) -> None:
        self.store = store
        self._rules: dict[Key, list[ModelRule]] = {}
        store.add_observer(self)

    @override
    def on_route_changed(self, key: Key, route: Route | None) -> None:
        if route is None:
            del self._rules[key]
        else:
            self._rules[key] = [ModelRule(route, r, n) for n, r in enumerate(route.spec.rules)]

    def get_rules(self, route: Route) -> Sequence[CompiledRule]:
        return self._rules[route.meta.key]

    def match_rule(
        self,
        request: Request,
        evaluated_rules: list[ModelRule] | None = None,
        candidate_routes: Sequence[Route] | None = None,
    ) -> CompiledRule:
        """Return the first matching rule. Append each rule checked to `evaluated_rules`."""
        model = request.model
        routes = self.store.get_routes(model) if candidate_routes is None else candidate_routes
        for route in routes:
            for rule in self._rules[route.meta.key]:
                if evaluated_rules is not None:
                    evaluated_rules.append(rule)
                if rule.find_mismatch(request) is None:
                    return rule
        if routes:
            message = (
                f"route not found: no rule for model {quote_truncated(model)} matches this request"
            )
            raise RouterError(404, "route_not_found", message, error_type="route_not_found")
        if self.store.discovery_pending:
            name = quote_truncated(model)
            message = f"no engine lists {name} so far, but not all of them have responded"
            raise RouterError(503, "not_ready", message, error_type="not_ready")
        raise build_unknown_model_error(model)


def _build_target(route: Route, server: str, provider: str, weight: int) -> Target:
    backend = Key(route.meta.key.namespace, server or provider)
    backend_type = "model_server" if server else "external_provider"
    labels = str(route.meta.key), backend_type, str(backend)
    return Target(route.spec.model_name, backend, not server, weight, labels)


def _compile_string_match(match: StringMatch) -> tuple[_Predicate, str]:
    if match.exact is not None:
        return match.exact.__eq__, f"equal {match.exact!r}"
    if (prefix := match.prefix) is not None:
        return lambda text: text.startswith(prefix), f"start with {prefix!r}"
    if match.regex is not None:
        search = compile_regex(match.regex).search
        return lambda text: search(text.encode(errors="surrogateescape")), f"match {match.regex!r}"
    return lambda _: True, "exist"
