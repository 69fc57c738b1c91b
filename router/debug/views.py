"""The debug port's JSON schema. Each field's name is public, in camelCase as in the manifests."""

from typing import Annotated, Literal

import msgspec


class JsonView(msgspec.Struct, rename="camel"):
    """The base of all requests and responses."""


class Readiness(JsonView, kw_only=True):
    ready: bool
    reason: str
    message: str = ""


class ObjectView(Readiness, kw_only=True):
    namespace: str
    name: str
    warning: bool = False
    """The object is ready, but `reason` and `message` describe a problem."""

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def urgency(self) -> int:
        """Sort key: not ready with a message, warning, not ready without a message, healthy."""
        if self.ready:
            return 1 if self.warning else 3
        return 0 if self.message else 2


class LoadView(ObjectView, kw_only=True):
    """Statistics of this replica's requests. None means unknown."""

    in_flight: int = 0
    first_token_seconds: float | None = None
    error_rate: float | None = None
    """The fraction of attempts that failed in the last 30 to 60 seconds."""


class GenericObjectView(ObjectView, kw_only=True):
    kind: str = ""
    pools: list[str] = msgspec.field(default_factory=list)
    """The InferencePools that an HTTPRoute refers to."""


class RouteView(ObjectView, kw_only=True):
    models: list[str]
    targets: list[str]
    standbys: list[str] = msgspec.field(default_factory=list)


class ServerView(LoadView, kw_only=True):
    model: str | None
    ready_pods: int
    """The pods whose `PodView` is ready, which is stricter than Kubernetes' readiness."""
    matched_pods: int


class ProviderView(LoadView, kw_only=True):
    model: str | None
    url: str | None


class PodView(LoadView, kw_only=True):
    """A metric is None if the engine does not report it."""

    address: str | None
    servers: list[str]
    role: str | None
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    cache_hit_rate: float | None = None


class RouterStatus(JsonView, kw_only=True):
    state: str
    """`loading`, `ready` or `draining`."""
    problems: list[str]
    routes: list[RouteView]
    servers: list[ServerView]
    providers: list[ProviderView]
    pods: list[PodView]
    others: dict[str, list[GenericObjectView]] = msgspec.field(default_factory=dict)
    """By kind, for the kinds that have no dedicated view."""


class TableQuery(JsonView, kw_only=True, forbid_unknown_fields=True):
    sort: Literal[
        "",
        "name",
        "urgency",
        "ready_pods",
        "in_flight",
        "waiting",
        "first_token_seconds",
        "error_rate",
        "kv_usage",
        "cache_hit_rate",
    ] = ""
    descending: bool = False
    rows: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 10


class OverviewQuery(JsonView, kw_only=True, forbid_unknown_fields=True):
    filter: str = ""
    tables: dict[str, TableQuery] = msgspec.field(default_factory=dict)


class TableView(JsonView, kw_only=True):
    rows: list[ObjectView]
    matching: int
    total: int
    ready: int
    """Counted before filtering, like `total`."""


class AttentionItem(JsonView, kw_only=True):
    kind: str
    subject: ObjectView


class Overview(JsonView, kw_only=True):
    """Used only by the page."""

    state: str
    age: float
    """In seconds."""
    problems: list[str]
    in_flight: int
    concerns: list[AttentionItem]
    """The most urgent unhealthy objects. The filter does not apply."""
    concern_count: int
    tables: dict[str, TableView]
    models: list[str]
    has_gateways: bool


class TrafficSample(JsonView, kw_only=True):
    """The request starts, first tokens and failures of one interval. Times are in seconds."""

    age: float
    requests_per_second: float
    errors_per_second: float
    first_token_p50: float | None
    first_token_p95: float | None


class ExplainRequest(JsonView, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Defaults are omitted, because an older router rejects unknown fields."""

    model: str = ""
    path: str = "/v1/chat/completions"
    port: int = 0
    """The port of a Gateway's listener, or 0 for `--port`."""
    headers: list[tuple[str, str]] = msgspec.field(default_factory=list)
    prompt: str = ""
    body: str | None = None
    """A complete JSON request body, instead of `prompt`."""


class RuleView(JsonView, kw_only=True):
    route: str
    rule: str
    mismatch: str | None
    """None for the rule that matches."""


class CandidateView(JsonView, kw_only=True):
    pod: str
    chosen: bool = False
    cost: float | None = None
    terms: dict[str, float] = msgspec.field(default_factory=dict)
    cached_tokens: int = 0
    in_flight: int = 0
    excluded: str | None = None
    trouble: str = ""
    """The problem of a pod that was scored."""


class TargetView(JsonView, kw_only=True):
    kind: str
    name: str
    share: float
    """The current fraction of the rule's requests. It is 0 if the target cannot serve."""
    standby: bool = False
    upstream_model: str | None = None
    note: str = ""
    session: str = ""
    """The request's session binding, if the server has `sessionSticky`."""
    cost_in_seconds: bool = True
    candidates: list[CandidateView] = msgspec.field(default_factory=list)


class Explanation(JsonView, kw_only=True):
    model: str
    prompt_tokens: int
    served: bool
    warning: bool = False
    """The request would probably be served, but `verdict` includes a warning."""
    verdict: str
    rules: list[RuleView]
    targets: list[TargetView]
    error: str | msgspec.UnsetType = msgspec.UNSET
    """Set, with status 400, if the body is malformed or the path is not an API path."""
