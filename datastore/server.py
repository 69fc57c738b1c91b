"""ModelServer: a set of engine pods, and how to connect to them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, NamedTuple, override

from pydantic import Field

from datastore.fields import DnsName, Host, Int32, LabelKey, Labels, Port, parse_duration
from datastore.kind import Kind, PrinterColumn, build_condition_column
from datastore.meta import Key, Meta
from datastore.pod import Pod, PodRevision
from datastore.route import NETWORKING_GROUP
from datastore.spec import CelRule, Problem, Spec
from datastore.status import StatusSchema
from datastore.traffic_policy import TrafficPolicy

PDRole = Literal["prefill", "decode"]
ENDPOINTS_ANNOTATION = "inferlane/endpoints"
HOLD_TIMEOUT_ANNOTATION = "inferlane/hold-timeout"
KV_EVENTS_PORT_ANNOTATION = "inferlane/kv-events-port"
_POOL_PREFIX = "InferencePool/"


class PDGroup(Spec):
    """Splits the pods into prefill and decode roles, which pair up within a group."""

    group_key: LabelKey
    """The label whose value names a pod's group."""
    prefill_labels: Labels
    """The labels that a prefill pod has."""
    decode_labels: Labels
    """The labels that a decode pod has. A pod that matches both roles is a decode pod."""

    @override
    def find_problems(self) -> Iterator[Problem]:
        if not self.prefill_labels:
            yield Problem(("prefillLabels",), "must not be empty")
        if not self.decode_labels:
            yield Problem(("decodeLabels",), "must not be empty")

    def get_role(self, labels: Mapping[str, str]) -> PDRole | None:
        """Return the role that `labels` match. If both match, the role is decode."""
        if self.decode_labels.items() <= labels.items():
            return "decode"
        return "prefill" if self.prefill_labels.items() <= labels.items() else None


class WorkloadSelector(Spec):
    """Selects pods in the server's namespace."""

    match_labels: Labels = Field(default_factory=dict)
    """The labels that a pod must all have. Required, unless the server lists endpoints."""
    pd_group: PDGroup | None = None


class StaticEndpoint(Spec):
    """An engine specified by address. It is ready while it responds to the router's probes."""

    name: DnsName
    """Unique within `endpoints`. Status, logs and metrics show it as <server>:<name>."""
    address: Host
    """An IP address or a DNS name."""
    port: Port | None = None
    """Defaults to workloadPort.port."""
    labels: Labels = Field(default_factory=dict)
    """The labels that determine the endpoint's role and group, with a pdGroup."""


class WorkloadPort(Spec):
    """Where each engine listens."""

    port: Port
    """The port of the engine's HTTP API."""
    protocol: Literal["http", "https"] = "http"
    """With https, the connection to the engine is encrypted."""


class KVConnector(Spec):
    """How a prefill pod transfers its KV cache to a decode pod."""

    type: Literal["http", "lmcache", "nixl", "mooncake"] = "http"
    """With http and lmcache the engines share a store. With the others they transfer directly."""


_HAS_ENDPOINTS = "(has(self.endpoints) && size(self.endpoints) > 0)"
_NO_ENGINES_MESSAGE = "must not be empty, unless endpoints lists the engines"
_SELECTOR_CONFLICT_MESSAGE = "cannot be used together with workloadSelector.matchLabels"
_PORT_REQUIRED_MESSAGE = "is required, unless every one of endpoints has a port"


class ModelServerSpec(Spec):
    """A set of engines that serve one model: pods that it selects, or endpoints that it lists."""

    cel = (
        CelRule(
            f"{_HAS_ENDPOINTS} || has(self.workloadSelector)",
            _NO_ENGINES_MESSAGE,
            ".workloadSelector",
        ),
        CelRule(
            f"!{_HAS_ENDPOINTS} || !has(self.workloadSelector)"
            " || !has(self.workloadSelector.matchLabels)"
            " || size(self.workloadSelector.matchLabels) == 0",
            _SELECTOR_CONFLICT_MESSAGE,
            ".endpoints",
        ),
        CelRule(
            f"has(self.workloadPort) || ({_HAS_ENDPOINTS} && self.endpoints.all(e, has(e.port)))",
            _PORT_REQUIRED_MESSAGE,
            ".workloadPort",
        ),
    )

    model: Annotated[str, Field(max_length=256)] | None = None
    """The model's name in the engines. It replaces `model` in the request."""
    inference_engine: Literal["vLLM", "SGLang"]
    """Determines how adapters are named, and how prefill and decode pods are paired."""
    workload_selector: WorkloadSelector = Field(default_factory=WorkloadSelector)
    endpoints: tuple[StaticEndpoint, ...] = Field(
        default=(),
        max_length=1024,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    """Static engine addresses, instead of workloadSelector.matchLabels."""
    workload_port: WorkloadPort | None = None
    traffic_policy: TrafficPolicy | None = None
    kv_connector: KVConnector | None = None

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.endpoints and self.workload_selector.match_labels:
            yield Problem(("endpoints",), _SELECTOR_CONFLICT_MESSAGE)
        if not (self.endpoints or self.workload_selector.match_labels):
            yield Problem(("workloadSelector", "matchLabels"), _NO_ENGINES_MESSAGE)
        if not (
            self.workload_port
            or (self.endpoints and all(endpoint.port for endpoint in self.endpoints))
        ):
            yield Problem(("workloadPort",), _PORT_REQUIRED_MESSAGE)
        first_index_by_name: dict[str, int] = {}
        for index, endpoint in enumerate(self.endpoints):
            if first_index_by_name.setdefault(endpoint.name, index) != index:
                cause = f"duplicates endpoints[{first_index_by_name[endpoint.name]}].name"
                yield Problem(("endpoints", index, "name"), cause)


class RoleCounts(Spec):
    """The pod counts of one role, with a pdGroup."""

    matched_replicas: Int32
    """The number of pods that have the role's labels."""
    ready_replicas: Int32
    """The number of matched pods that are ready."""


class ModelServerStatus(StatusSchema):
    """The observed state of the server's engines."""

    matched_replicas: Int32 | None = None
    """The number of endpoints, or of selected pods that are not Succeeded or Failed."""
    ready_replicas: Int32 | None = None
    """The number of matched engines that the router sends requests to."""
    prefill: RoleCounts | None = None
    decode: RoleCounts | None = None
    ready_groups: Int32 | None = None
    """The number of groups with both a ready prefill pod and a ready decode pod."""


class Endpoint(NamedTuple):
    """One engine process. A new pod, address or container restart is a new endpoint."""

    pod: Key
    uid: str
    host: str
    port: int
    tls: bool = False
    restart_count: int = 0
    remote_only: bool = False


class EndpointBinding(NamedTuple):
    """An endpoint's membership in one server. The other fields are set only with a `pdGroup`."""

    endpoint: Endpoint
    role: PDRole | None = None
    group: str | None = None
    revision: PodRevision = PodRevision()


class Server:
    """A valid ModelServer with its pods, as stored in `Store`.

    Pods and counts are updated incrementally, so the cost of a pod event does not depend on the
    number of pods.
    """

    def __init__(self, meta: Meta, spec: ModelServerSpec) -> None:
        self.meta = meta
        self.spec = spec
        self.pods: dict[Key, Pod] = {}
        self.bindings: dict[Key, EndpointBinding] = {}
        """The bindings of the routable pods."""
        self.unready_pods: list[Key] = []
        """The keys of the pods that are not routable, sorted."""
        self.matched_count_by_role: Counter[PDRole | None] = Counter()
        self.ready_count_by_role: Counter[PDRole | None] = Counter()
        self.groups: dict[str, Counter[PDRole]] = {}
        """Ready pod counts by group and role. Groups with no ready pod are omitted."""
        self.incomplete_groups: list[str] = []
        """The sorted names of the groups with ready pods in only one role."""

    @property
    def ready_group_count(self) -> int:
        """The number of groups with ready pods in both roles."""
        return len(self.groups) - len(self.incomplete_groups)

    @property
    def can_serve(self) -> bool:
        return bool(
            self.ready_group_count if self.spec.workload_selector.pd_group else self.bindings
        )

    def set_pod(self, key: Key, pod: Pod | None) -> None:
        """Add or replace a pod, or remove it if `pod` is None. Only `Store` may call this."""
        if previous := self.pods.pop(key, None):
            self._update_counts(build_binding(self.spec, previous), previous.routable, -1)
            self.bindings.pop(key, None)
        if pod:
            self.pods[key], binding = pod, build_binding(self.spec, pod)
            self._update_counts(binding, pod.routable, 1)
            if pod.routable:
                self.bindings[key] = binding
        _update_sorted_list(self.unready_pods, key, bool(pod and not pod.routable))

    def _update_counts(self, binding: EndpointBinding, ready: bool, delta: int) -> None:
        role, group = binding.role, binding.group
        self.matched_count_by_role[role] += delta
        self.ready_count_by_role[role] += delta * ready
        if ready and role is not None and group is not None:
            if roles := self.groups.pop(group, Counter()) + Counter({role: delta}):
                self.groups[group] = roles
            _update_sorted_list(self.incomplete_groups, group, len(roles) == 1)


def _update_sorted_list[Name: (Key, str)](names: list[Name], name: Name, include: bool) -> None:
    index = bisect_left(names, name)
    is_present = names[index : index + 1] == [name]
    names[index : index + is_present] = [name] * include


def build_binding(spec: ModelServerSpec, pod: Pod) -> EndpointBinding:
    workload_port = spec.workload_port
    port = pod.port or (workload_port.port if workload_port else 0)
    tls = bool(workload_port and workload_port.protocol == "https") if pod.tls is None else pod.tls
    endpoint = Endpoint(pod.key, pod.uid, pod.ip, port, tls, pod.restart_count, pod.remote_only)
    if pd_group := spec.workload_selector.pd_group:
        role, group = pd_group.get_role(pod.labels), pod.labels.get(pd_group.group_key)
        return EndpointBinding(endpoint, role, group, pod.revision)
    return EndpointBinding(endpoint)


def get_pool_server_key(pool: Key) -> Key:
    """Return a pool's key in `Store.servers`. Its name is not a valid ModelServer name."""
    return Key(pool.namespace, _POOL_PREFIX + pool.name)


def get_pool_key(server: Key) -> Key | None:
    """Return the key of the InferencePool stored as `server`, or None for a ModelServer."""
    is_pool = server.name.startswith(_POOL_PREFIX)
    return Key(server.namespace, server.name.removeprefix(_POOL_PREFIX)) if is_pool else None


def format_server_name(server: Key) -> str:
    """Format a stored server's kind and key, for messages."""
    return f"InferencePool {pool}" if (pool := get_pool_key(server)) else f"ModelServer {server}"


def parse_hold_timeout(meta: Meta) -> float:
    """Return the seconds that a request may wait for the first ready pod. Raises `ValueError`."""
    return parse_duration(meta.annotations.get(HOLD_TIMEOUT_ANNOTATION, "0"))


def parse_kv_events_port(meta: Meta) -> int | None:
    """Return the port on which the pods publish KV cache events. Raises `ValueError`."""
    text = meta.annotations.get(KV_EVENTS_PORT_ANNOTATION)
    if text is not None and not (
        text.strip().isdecimal() and len(text) < 9 and 0 < int(text) < 65536
    ):
        raise ValueError(f"{text!r} is not a port number")
    return None if text is None else int(text)


def _find_annotation_problems(meta: Meta, _spec: ModelServerSpec) -> Iterator[Problem]:
    parsers = {
        HOLD_TIMEOUT_ANNOTATION: parse_hold_timeout,
        KV_EVENTS_PORT_ANNOTATION: parse_kv_events_port,
    }
    yield from meta.find_misspelled_annotations((ENDPOINTS_ANNOTATION, *parsers))
    for name, parse in parsers.items():
        try:
            parse(meta)
        except ValueError as error:
            yield Problem(("metadata", "annotations", name), str(error))


MODEL_SERVER = Kind(
    NETWORKING_GROUP,
    "v1alpha1",
    "ModelServer",
    "modelservers",
    ModelServerSpec,
    ModelServerStatus,
    columns=(
        PrinterColumn("Model", ".spec.model"),
        build_condition_column("Ready", "Ready"),
        PrinterColumn("Ready-Pods", ".status.readyReplicas", "integer"),
        PrinterColumn("Matched", ".status.matchedReplicas", "integer"),
        build_condition_column("Reason", "Ready", "reason"),
        PrinterColumn("Engine", ".spec.inferenceEngine", priority=1),
    ),
    admission_rules=_find_annotation_problems,
)
