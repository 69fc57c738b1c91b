"""A rule of an HTTPRoute: its matches with their precedence, its filters and its targets.

Paths are compared after percent-decoding, as engines read them, so no encoding bypasses a rule.
"""

from collections.abc import Callable, Iterable
from typing import Final
from urllib.parse import parse_qsl, quote, unquote

from datastore.gateway.http_route import (
    HeaderModifier,
    HttpMatch,
    HttpRoute,
    PathModifier,
    RequestRedirect,
    ValueMatch,
)
from datastore.route import compile_regex
from datastore.server import get_pool_server_key
from router.protocol.request import Request
from router.routing.matching import CompiledRule, Target

_Predicate = Callable[[str], object]
_SAFE_PATH_CHARACTERS: Final = "/:@!$&'()*+,;="
_DEFAULT_PORTS: Final = {"http": 80, "https": 443}


class HeaderEdit:
    def __init__(self, spec: HeaderModifier) -> None:
        names = (*spec.remove, *(header.name for header in spec.set))
        self.dropped_names = frozenset(name.lower().encode(errors="replace") for name in names)
        headers = (*spec.set, *spec.add)
        self._added_lines = "".join(
            [f"{header.name}: {header.value}\r\n" for header in headers]
        ).encode()

    def apply_to_lines(self, lines: bytes) -> bytes:
        """Return `lines`, the headers that the router adds to a message, with this edit applied."""
        kept = [
            line
            for line in lines.splitlines(keepends=True)
            if line.partition(b":")[0].lower() not in self.dropped_names
        ]
        return b"".join(kept) + self._added_lines


class HttpRule(CompiledRule):
    def __init__(self, route: HttpRoute, index: int) -> None:
        spec, (pools, failing_share) = route.spec.rules[index], route.rule_backends[index]
        owner = str(route.meta.key)
        targets = [
            Target(
                None, get_pool_server_key(pool), False, weight, (owner, "inference_pool", str(pool))
            )
            for pool, weight in pools
        ]
        super().__init__(route.meta.key, spec.name or f"rules[{index}]", tuple(targets))
        self.invalid_backend_share = failing_share
        self.request_timeout = spec.timeouts.request
        self.attempt_timeout = spec.timeouts.backend_request
        self.request_edit: HeaderEdit | None = None
        self.response_edit: HeaderEdit | None = None
        self.redirect: RequestRedirect | None = None
        self.hostname = ""
        self.path_modifier: PathModifier | None = None
        for rule_filter in spec.filters if failing_share < 1 else ():
            if rule_filter.request_header_modifier:
                self.request_edit = HeaderEdit(rule_filter.request_header_modifier)
            if rule_filter.response_header_modifier:
                self.response_edit = HeaderEdit(rule_filter.response_header_modifier)
            if modifier := rule_filter.url_modifier:
                self.redirect = rule_filter.request_redirect
                self.hostname, self.path_modifier = modifier.hostname or "", modifier.path
        self.host_header = b"Host: %b\r\n" % self.hostname.encode() if self.hostname else b""
        tie_breaker = (route.meta.creation_timestamp, owner, index)
        matches = spec.matches or (HttpMatch(),)
        self.matches = [RouteMatch(self, m, tie_breaker) for m in matches if not m.regex_error]

    def rewrite_path(self, request: Request) -> tuple[str, str]:
        """Return the rewritten path: decoded, and percent-encoded with the query."""
        modifier = self.path_modifier
        if modifier is None:
            return request.path, request.raw_path
        path = unquote(modifier.value)
        if modifier.type == "ReplacePrefixMatch":
            path = path.rstrip("/") + request.path[len(self.matches[0].path) :]
        path = path or "/"
        _, separator, query = request.raw_path.partition("?")
        return path, quote(
            path, _SAFE_PATH_CHARACTERS, errors="surrogateescape"
        ) + separator + query

    def build_redirect_location(self, request: Request, scheme: str, host: str, port: int) -> str:
        """Return the redirect URL for a request received with `scheme`, `host` and `port`."""
        assert self.redirect is not None
        if self.redirect.scheme:
            scheme, port = self.redirect.scheme, _DEFAULT_PORTS[self.redirect.scheme]
        port = self.redirect.port or port
        suffix = "" if port == _DEFAULT_PORTS[scheme] else f":{port}"
        return f"{scheme}://{self.hostname or host}{suffix}{self.rewrite_path(request)[1]}"


class RouteMatch:
    """One of a rule's matches. The index checks its hostname, and its path unless a regex."""

    def __init__(self, rule: HttpRule, spec: HttpMatch, tie_breaker: tuple[str, str, int]) -> None:
        self.rule = rule
        self.path_type: str = spec.path.type
        self.path = unquote(spec.path.value)
        self._pattern: _Predicate | None = None
        if self.path_type == "PathPrefix":
            self.path = self.path.rstrip("/")
        elif self.path_type == "RegularExpression":
            self.path, self._pattern = "", _compile_search(spec.path.value)
        self._method: str | None = spec.method
        headers = _deduplicate_by_name(spec.headers, str.lower)
        query = _deduplicate_by_name(spec.query_params, str)
        exact = [
            (header.name.lower(), header.value) for header in headers if header.type == "Exact"
        ]
        self.indexed_header: tuple[str, str] | None = exact[0] if exact else None
        """The name and value of its first exact header match."""
        self._headers = [(header.name, _compile_predicate(header)) for header in headers]
        self._query = [(param.name, _compile_predicate(param)) for param in query]
        self.is_fully_indexed = len(headers) == len(exact[:1]) and not (
            self._pattern or spec.method or query
        )
        """It has no condition besides its hostname, its path and `indexed_header`."""
        specificity = not spec.method, -len(headers), -len(query)
        self.precedence: tuple[bool, int, int, str, str, int] = (*specificity, *tie_breaker)
        """Among matches with the same hostname and path, the lowest value wins."""

    def find_mismatch(self, request: Request) -> str | None:
        """Return the reason why `request` does not match, or None if it matches."""
        if self._method is not None and request.method != self._method:
            return f"the method is not {self._method}"
        if self._pattern is not None and not self._pattern(request.path):
            return "the path does not match"
        for name, predicate in self._headers:
            if (value := request.headers.get(name)) is None or not predicate(value):
                return f"header {name} does not match"
        if self._query:
            pairs = parse_qsl(request.raw_path.partition("?")[2], keep_blank_values=True)
            first_values = dict(reversed(pairs))
            for name, predicate in self._query:
                if name not in first_values or not predicate(first_values[name]):
                    return f"query parameter {name} does not match"
        return None


def _deduplicate_by_name(
    matches: Iterable[ValueMatch], normalize_name: Callable[[str], str]
) -> list[ValueMatch]:
    by_name: dict[str, ValueMatch] = {}
    for match in matches:
        by_name.setdefault(normalize_name(match.name), match)
    return list(by_name.values())


def _compile_predicate(spec: ValueMatch) -> _Predicate:
    return spec.value.__eq__ if spec.type == "Exact" else _compile_search(spec.value)


def _compile_search(pattern: str) -> _Predicate:
    search = compile_regex(pattern).search
    return lambda text: search(text.encode(errors="surrogateescape"))
