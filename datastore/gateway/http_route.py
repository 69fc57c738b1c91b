"""HTTPRoute. The spec declares every upstream field, so that unsupported ones can be reported."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, override

from pydantic import Field, OnErrorOmit

from datastore.fields import DnsName, Duration, Int32, Opaque, Port
from datastore.gateway.gateway import GROUP, Hostname, ObjectReference
from datastore.gateway.listener import ListenerId
from datastore.gateway.pool import INFERENCE_POOL
from datastore.kind import Kind
from datastore.meta import Key, Meta
from datastore.route import ParentReference, compile_regex
from datastore.spec import FieldPath, PartialSpec, Problem, Spec
from datastore.status import StatusSchema

MAX_PATH_LENGTH = 1024
_HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+\-.^_`|~]+$")]
_URL_PATH = r"(/([-A-Za-z0-9/._~!$&'()*+,;=:@]|%[0-9a-fA-F]{2})*)"
# Filters cannot modify these: they control message framing, body encoding or the request ID.
_RESERVED_HEADERS = frozenset(
    {
        *("host", "connection", "keep-alive", "upgrade", "te", "trailer", "transfer-encoding"),
        *("content-length", "content-encoding", "accept-encoding", "expect", "x-request-id"),
    }
)
_FIELD_BY_FILTER_TYPE = {
    "RequestHeaderModifier": "requestHeaderModifier",
    "ResponseHeaderModifier": "responseHeaderModifier",
    "RequestRedirect": "requestRedirect",
    "URLRewrite": "urlRewrite",
    "ExtensionRef": "extensionRef",
}


class PathMatch(Spec):
    type: Literal["Exact", "PathPrefix", "RegularExpression"] = "PathPrefix"
    value: Annotated[str, Field(max_length=MAX_PATH_LENGTH)] = "/"

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.type != "RegularExpression" and not re.fullmatch(_URL_PATH, self.value):
            yield Problem(("value",), "must be a URL's path, which starts with /")


class ValueMatch(Spec):
    type: Literal["Exact", "RegularExpression"] = "Exact"
    name: _HeaderName
    value: str


Method = Literal["GET", "HEAD", "POST", "PUT", "DELETE", "CONNECT", "OPTIONS", "TRACE", "PATCH"]


class HttpMatch(Spec):
    path: PathMatch = Field(default_factory=PathMatch)
    method: Method | None = None
    headers: tuple[ValueMatch, ...] = ()
    query_params: tuple[ValueMatch, ...] = ()

    @property
    def regex_error(self) -> str:
        """The error of the first invalid regular expression, or ""."""
        matchers: tuple[PathMatch | ValueMatch, ...] = (
            self.path,
            *self.headers,
            *self.query_params,
        )
        try:
            for matcher in matchers:
                if matcher.type == "RegularExpression":
                    compile_regex(matcher.value)
        except ValueError as error:
            return str(error)
        return ""


class HttpHeader(Spec):
    name: _HeaderName
    value: str


class HeaderModifier(Spec):
    set: tuple[HttpHeader, ...] = ()
    add: tuple[HttpHeader, ...] = ()
    remove: tuple[str, ...] = ()

    def find_unsupported_features(self) -> Iterator[str]:
        for name in (*(header.name for header in self.set + self.add), *self.remove):
            if name.lower() in _RESERVED_HEADERS:
                yield f"the header {name} is reserved for the router"
        for header in self.set + self.add:
            if not header.value.replace("\t", "").isprintable():
                yield f"the value of {header.name} contains non-printable characters"


class PathModifier(Spec):
    type: Literal["ReplaceFullPath", "ReplacePrefixMatch"]
    replace_full_path: str | None = None
    replace_prefix_match: str | None = None

    @override
    def find_problems(self) -> Iterator[Problem]:
        for type, value in (
            ("ReplaceFullPath", self.replace_full_path),
            ("ReplacePrefixMatch", self.replace_prefix_match),
        ):
            if (self.type == type) != (value is not None):
                yield Problem((f"r{type[1:]}",), f"must be set exactly when the type is {type}")

    @property
    def value(self) -> str:
        return self.replace_full_path or self.replace_prefix_match or ""


class UrlRewrite(Spec):
    hostname: DnsName | None = None
    path: PathModifier | None = None


class RequestRedirect(UrlRewrite):
    scheme: Literal["http", "https"] | None = None
    port: Port | None = None
    status_code: Literal[301, 302, 303, 307, 308] = 302


class HttpRouteFilter(Spec):
    type: Literal[
        "RequestHeaderModifier",
        "ResponseHeaderModifier",
        "RequestRedirect",
        "URLRewrite",
        "ExtensionRef",
        "RequestMirror",
        "CORS",
        "ExternalAuth",
    ]
    request_header_modifier: HeaderModifier | None = None
    response_header_modifier: HeaderModifier | None = None
    request_redirect: RequestRedirect | None = None
    url_rewrite: UrlRewrite | None = None
    extension_ref: ObjectReference | None = None
    request_mirror: Opaque | None = None
    cors: Opaque | None = None
    external_auth: Opaque | None = None

    @override
    def find_problems(self) -> Iterator[Problem]:
        set_fields = self.model_dump(by_alias=True, exclude_none=True)
        for type, field_name in _FIELD_BY_FILTER_TYPE.items():
            if (self.type == type) != (field_name in set_fields):
                yield Problem((field_name,), f"must be set exactly when the type is {type}")

    @property
    def url_modifier(self) -> UrlRewrite | None:
        return self.url_rewrite or self.request_redirect

    def find_unsupported_features(self) -> Iterator[str]:
        if self.type not in _FIELD_BY_FILTER_TYPE:
            yield f"the filter {self.type} is not supported"
        if modifier := self.request_header_modifier or self.response_header_modifier:
            yield from modifier.find_unsupported_features()
        path = self.url_modifier.path if self.url_modifier else None
        if path and not re.fullmatch(f"{_URL_PATH}?", path.value):
            yield "the new path must be a URL's path, which starts with /"


class BackendRef(ObjectReference):
    kind: str = "Service"
    port: Port | None = None
    """Ignored for an InferencePool, whose `targetPorts` apply."""
    weight: Annotated[Int32, Field(ge=0, le=1_000_000)] = 1
    filters: tuple[HttpRouteFilter, ...] = ()

    @property
    def is_pool(self) -> bool:
        return (self.group, self.kind) == (INFERENCE_POOL.group, INFERENCE_POOL.name)


class HttpRouteTimeouts(Spec):
    """A timeout of 0 is disabled."""

    request: Duration = 0.0
    backend_request: Duration = 0.0


class HttpRuleSpec(Spec):
    name: str = ""
    matches: Annotated[tuple[HttpMatch, ...], Field(max_length=64)] = ()
    filters: tuple[HttpRouteFilter, ...] = ()
    backend_refs: Annotated[tuple[BackendRef, ...], Field(max_length=16)] = ()
    timeouts: HttpRouteTimeouts = Field(default_factory=HttpRouteTimeouts)
    retry: Opaque | None = None
    session_persistence: Opaque | None = None

    @override
    def find_problems(self) -> Iterator[Problem]:
        types: list[str] = [rule_filter.type for rule_filter in self.filters]
        for type in _FIELD_BY_FILTER_TYPE:
            if type != "ExtensionRef" and types.count(type) > 1:
                yield Problem(("filters",), f"can have only one {type}")
        if "RequestRedirect" in types and (self.backend_refs or "URLRewrite" in types):
            yield Problem(("filters",), "RequestRedirect excludes backendRefs and URLRewrite")
        paths = (f.url_modifier.path for f in self.filters if f.url_modifier)
        if any(path and path.type == "ReplacePrefixMatch" for path in paths) and (
            [match.path.type for match in self.matches] not in ([], ["PathPrefix"])
        ):
            yield Problem(("matches",), "must be one PathPrefix, for ReplacePrefixMatch to replace")

    def find_unsupported_features(self, rule_path: FieldPath) -> Iterator[Problem]:
        """Yield a problem for each valid field that the router does not support."""
        for index, match in enumerate(self.matches):
            if cause := match.regex_error:
                yield Problem((*rule_path, "matches", index), cause)
        for index, rule_filter in enumerate(self.filters):
            yield from (
                Problem((*rule_path, "filters", index), cause)
                for cause in rule_filter.find_unsupported_features()
            )
        for index, backend in enumerate(self.backend_refs):
            if backend.filters:
                cause = "only the filters of a rule are supported"
                yield Problem((*rule_path, "backendRefs", index, "filters"), cause)
        for name, value in ("retry", self.retry), ("sessionPersistence", self.session_persistence):
            if value is not None:
                yield Problem((*rule_path, name), "is not supported")


class HttpRouteSpec(Spec):
    parent_refs: Annotated[tuple[ParentReference, ...], Field(max_length=32)] = ()
    hostnames: Annotated[tuple[Hostname, ...], Field(max_length=16)] = ()
    rules: Annotated[tuple[HttpRuleSpec, ...], Field(min_length=1, max_length=16)] = Field(
        default_factory=lambda: (HttpRuleSpec(),)
    )
    use_default_gateways: Literal["All", "None"] = "None"


class _PartialRule(PartialSpec):
    matches: tuple[HttpMatch, ...] = ()


class PartialHttpRouteSpec(PartialSpec):
    """The fields that identify which requests an invalid HTTPRoute would match."""

    parent_refs: tuple[ParentReference, ...] = ()
    hostnames: tuple[str, ...] = ()
    rules: tuple[OnErrorOmit[_PartialRule], ...] = (_PartialRule(),)

    def build_spec(self) -> HttpRouteSpec:
        """Return a spec with the same matches, and no filter or backend."""
        rules = tuple(HttpRuleSpec.model_construct(matches=rule.matches) for rule in self.rules)
        return HttpRouteSpec.model_construct(
            parent_refs=self.parent_refs, hostnames=self.hostnames, rules=rules
        )


class RuleBackends(NamedTuple):
    """The resolved backends of one rule."""

    pools: tuple[tuple[Key, int], ...] = ()
    """(pool key, weight) pairs. Every weight is above 0."""
    invalid_fraction: float = 0.0
    """The fraction of requests that get a 500: the invalid backends' share, or 1 for a bad rule."""


@dataclass(frozen=True, slots=True)
class HttpRoute:
    """An HTTPRoute that a managed listener has accepted, as stored in `Store`."""

    meta: Meta
    spec: HttpRouteSpec
    listeners: frozenset[ListenerId]
    rule_backends: tuple[RuleBackends, ...]
    """One entry per rule in `spec.rules`."""


HTTP_ROUTE = Kind(
    GROUP,
    "v1",
    "HTTPRoute",
    "httproutes",
    HttpRouteSpec,
    StatusSchema,
    upstream_versions=("v1", "v1beta1"),
    partial_spec=PartialHttpRouteSpec,
)
