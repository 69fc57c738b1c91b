"""ModelRoute: which backends serve a model name, and under which conditions."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self, override

import re2
from pydantic import AfterValidator, Field

from datastore.fields import Int32, Int64, Port, validate_host_port
from datastore.gateway.listener import MAIN_PORT_SCOPE, GatewayListener, ListenerId, RouteScope
from datastore.kind import Kind, PrinterColumn, build_condition_column
from datastore.meta import Meta
from datastore.spec import CelRule, PartialSpec, Problem, Spec
from datastore.status import StatusSchema

NETWORKING_GROUP = "networking.serving.volcano.sh"
FALLBACK_ANNOTATION = "inferlane/fallback"
CONTINUE_ANNOTATION = "inferlane/continue-streams"
_MAX_FALLBACKS = 16


def compile_regex(pattern: str) -> re2._Regexp:
    """Compile a user's pattern with RE2, for matching against bytes in linear time."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(f"not an RE2 pattern: {error.args[0].decode(errors='replace')}") from None


def _validate_regex(pattern: str) -> str:
    compile_regex(pattern)
    return pattern


class StringMatch(Spec):
    """Matches a string. Precedence is `exact`, `prefix`, `regex`. With none, any string matches."""

    exact: str | None = None
    """The exact value."""
    prefix: str | None = None
    """A prefix of the value."""
    regex: Annotated[str, AfterValidator(_validate_regex)] | None = None
    """An RE2 pattern, not anchored."""


class BodyMatch(Spec):
    """Matches fields of the request body."""

    model: str | None = None
    """The model name that the client sent."""


class ModelMatch(Spec):
    """Conditions that a request must all match."""

    headers: dict[str, StringMatch] = Field(default_factory=dict)
    """Matchers by case-insensitive header name. The first value is used; a missing header is ""."""
    uri: StringMatch | None = None
    """Matches the path, without the query string."""
    body: BodyMatch | None = None


_ONE_BACKEND_MESSAGE = "set exactly one of modelServerName and externalModelProviderName"


class TargetModel(Spec):
    """A backend in the route's namespace."""

    cel = (
        CelRule(
            "(has(self.modelServerName) && self.modelServerName != '') != "
            "(has(self.externalModelProviderName) && self.externalModelProviderName != '')",
            _ONE_BACKEND_MESSAGE,
        ),
    )

    model_server_name: str = ""
    """A ModelServer. Set this or externalModelProviderName."""
    external_model_provider_name: str = ""
    """An ExternalModelProvider. Set this or modelServerName."""
    weight: Annotated[Int32, Field(ge=0, le=100)] = 100
    """Its share of the rule's traffic, relative to the other targets."""

    @override
    def find_problems(self) -> Iterator[Problem]:
        if bool(self.model_server_name) == bool(self.external_model_provider_name):
            yield Problem((), _ONE_BACKEND_MESSAGE)


class ModelRouteRule(Spec):
    """Sends the requests that match to its targets."""

    name: str = ""
    """Names the rule in status messages and in `inferlane explain`."""
    model_match: ModelMatch | None = None
    """Without it the rule matches every request."""
    target_models: Annotated[tuple[TargetModel, ...], Field(min_length=1, max_length=16)]
    """One target is selected for each request, at random by weight."""

    @override
    def find_problems(self) -> Iterator[Problem]:
        if not any(target.weight for target in self.target_models):
            yield Problem(("targetModels",), "at least one weight must be above 0")


class ParentReference(Spec):
    """A Gateway whose listeners serve the route."""

    name: str
    """The parent's name."""
    group: str = "gateway.networking.k8s.io"
    """The parent's API group."""
    kind: str = "Gateway"
    """The parent's kind."""
    namespace: str | None = None
    """The parent's namespace, by default the route's."""
    section_name: str | None = None
    """The name of one of the parent's listeners."""
    port: Port | None = None
    """The port of the parent's listeners."""


class RedisSpec(Spec):
    """The server that stores the shared rate limit state."""

    address: Annotated[str, AfterValidator(validate_host_port)]
    """host:port of a Valkey or Redis server."""


class GlobalRateLimit(Spec):
    """Shares one rate limit among all router replicas."""

    redis: RedisSpec | None = None


_UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "month": 30 * 86400}
_TokenCount = Annotated[Int64, Field(ge=1, le=2**32 - 1)]


class RateLimit(Spec):
    """Tokens allowed per unit of time. An omitted limit is unlimited."""

    input_tokens_per_unit: _TokenCount | None = None
    """The maximum number of prompt tokens, over all of the route's requests."""
    output_tokens_per_unit: _TokenCount | None = None
    """The maximum number of output tokens, over all of the route's requests."""
    unit: Literal["second", "minute", "hour", "day", "month"] = "second"
    """The period of both limits. A month is 30 days."""
    global_: GlobalRateLimit | None = Field(default=None, alias="global")

    @property
    def unit_seconds(self) -> int:
        return _UNIT_SECONDS[self.unit]


_NAME_REQUIRED_MESSAGE = "set modelName, loraAdapters or both"


class ModelRouteSpec(Spec):
    """Routes the requests for a model name, or for LoRA adapters, to backends."""

    cel = (
        CelRule(
            "(has(self.modelName) && self.modelName != '') || "
            "(has(self.loraAdapters) && size(self.loraAdapters) > 0)",
            _NAME_REQUIRED_MESSAGE,
        ),
        CelRule(
            "(has(self.modelName) ? self.modelName : '') == "
            "(has(oldSelf.modelName) ? oldSelf.modelName : '')",
            "modelName is immutable",
        ),
    )

    model_name: str = ""
    """The name that clients send as `model`."""
    lora_adapters: Annotated[tuple[str, ...], Field(max_length=10)] = ()
    """Adapter names that clients may send as `model`. They reach the engine unchanged."""
    parent_refs: tuple[ParentReference, ...] = ()
    """Only these Gateways serve the route. Requires a router with --enable-gateway-api."""
    rules: Annotated[tuple[ModelRouteRule, ...], Field(max_length=16)]
    """Evaluated in order. The first matching rule handles the request."""
    rate_limit: RateLimit | None = None

    @override
    def find_problems(self) -> Iterator[Problem]:
        if not self.model_name and not self.lora_adapters:
            yield Problem(("modelName",), _NAME_REQUIRED_MESSAGE)
        for index, adapter in enumerate(self.lora_adapters):
            if not adapter.strip():
                yield Problem(("loraAdapters", index), "must not be empty")
        for index, rule in enumerate(self.rules if self.lora_adapters else ()):
            for target_index, target in enumerate(rule.target_models):
                if target.external_model_provider_name:
                    yield Problem(
                        ("rules", index, "targetModels", target_index, "externalModelProviderName"),
                        "a route with loraAdapters cannot target an external provider",
                    )


class PartialModelRouteSpec(PartialSpec):
    """A route's names and parents. It keeps ownership of the names while its spec is invalid."""

    model_name: str = ""
    lora_adapters: tuple[str, ...] = ()
    parent_refs: tuple[ParentReference, ...] = ()


class OwnedName(Spec):
    """A name that the route's namespace owns on one port, excluding other namespaces' routes."""

    name: str
    """The model or adapter name."""
    port: Port | None = None
    """The port of a Gateway's listener. Absent for the router's --port."""
    hostname: str = ""
    """The listener's hostname. Absent for every host."""
    gateway_namespace: str = ""
    """The namespace of the listener's Gateway."""

    @classmethod
    def from_scope(cls, name: str, scope: RouteScope) -> Self:
        fields = {"hostname": scope.hostname, "gatewayNamespace": scope.gateway_namespace}
        return cls.model_validate({"name": name, "port": scope.port or None, **fields})

    @property
    def scope(self) -> RouteScope:
        return RouteScope(self.port or MAIN_PORT_SCOPE.port, self.hostname, self.gateway_namespace)


class RecordedNames(PartialSpec):
    owned_names: tuple[OwnedName, ...] = ()


class ModelRouteStatus(StatusSchema):
    """The observed state of the route."""

    owned_names: tuple[OwnedName, ...] = ()
    """The names that this route's namespace owns for as long as the route lists them."""
    controller_names: tuple[str, ...] = ()
    """The controllers of this route's Gateways, if one of those Gateways accepts it."""


@dataclass(frozen=True, slots=True)
class Route:
    """A valid ModelRoute, as stored in `Store`."""

    meta: Meta
    spec: ModelRouteSpec
    listeners: Mapping[ListenerId, GatewayListener] | None = None
    """The listeners that accepted the route. None if it has no `parentRefs`."""
    scopes: frozenset[RouteScope] = frozenset({MAIN_PORT_SCOPE})
    """The scopes that serve the route, for the names that its namespace owns in each."""

    @property
    def names(self) -> set[str]:
        return {self.spec.model_name, *self.spec.lora_adapters} - {""}

    def get_scope(self, listener: GatewayListener | None) -> RouteScope:
        """Return the scope in which `listener` serves the route."""
        if listener is None or (self.listeners is None and listener.on_main_port):
            return MAIN_PORT_SCOPE
        return listener.scope

    def is_served_by(self, listener: GatewayListener | None) -> bool:
        """Return whether `listener` serves the route. None is `--port` with no listener match."""
        if self.listeners is not None:
            return listener is not None and listener.id in self.listeners
        if listener is None or listener.on_main_port:
            return True
        return (
            listener.allows_same_namespace_routes
            and listener.id.gateway[0] == self.meta.key.namespace
        )

    def covers(self, other: Route) -> bool:
        """Return whether every listener that serves `other` also serves this route."""
        if other.listeners is None:
            return self.listeners is None
        return all(map(self.is_served_by, other.listeners.values()))

    @property
    def precedence(self) -> tuple[str, ...]:
        """The sort key: creation time, then namespace and name. Lower takes precedence.

        `resourceVersion` is excluded, since a status write would then reorder routes.
        """
        return (self.meta.creation_timestamp, *self.meta.key)


def get_fallback_names(meta: Meta) -> tuple[str, ...]:
    """Return the ModelServer and ExternalModelProvider names in the fallback annotation."""
    names = meta.annotations.get(FALLBACK_ANNOTATION, "").replace(",", " ").split()
    return tuple(dict.fromkeys(names))[:_MAX_FALLBACKS]


def is_stream_continuation_enabled(meta: Meta) -> bool:
    return meta.annotations.get(CONTINUE_ANNOTATION, "").strip().lower() == "true"


def _find_annotation_problems(meta: Meta, _spec: ModelRouteSpec) -> Iterator[Problem]:
    yield from meta.find_misspelled_annotations((FALLBACK_ANNOTATION, CONTINUE_ANNOTATION))
    path = ("metadata", "annotations", FALLBACK_ANNOTATION)
    names = set(meta.annotations.get(FALLBACK_ANNOTATION, "").replace(",", " ").split())
    if len(names) > _MAX_FALLBACKS:
        yield Problem(path, f"must name at most {_MAX_FALLBACKS} fallbacks")
    for name in get_fallback_names(meta):
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", name):
            yield Problem(path, f"{name!r} is not a name; write them as 'first, second'")
    if meta.annotations.get(CONTINUE_ANNOTATION, "true").strip().lower() not in ("true", "false"):
        yield Problem(("metadata", "annotations", CONTINUE_ANNOTATION), "must be true or false")


MODEL_ROUTE = Kind(
    NETWORKING_GROUP,
    "v1alpha1",
    "ModelRoute",
    "modelroutes",
    ModelRouteSpec,
    ModelRouteStatus,
    columns=(
        PrinterColumn("Model", ".spec.modelName"),
        build_condition_column("Accepted", "Accepted"),
        build_condition_column("Ready", "Ready"),
        build_condition_column("Reason", "Ready", "reason"),
    ),
    admission_rules=_find_annotation_problems,
    partial_spec=PartialModelRouteSpec,
    recorded_status=RecordedNames,
)
