"""GatewayClass, Gateway and ReferenceGrant, and the built-in kinds that they refer to.

The specs declare every upstream field, so that unsupported ones can be reported by name.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, override

from pydantic import AfterValidator, ConfigDict, Field

from datastore.fields import DnsName, Opaque, Port, validate_dns_name
from datastore.gateway.listener import ANY_HOST, GatewayListener
from datastore.kind import Kind
from datastore.meta import Key, Meta
from datastore.secret import decode_secret_data
from datastore.selector import LabelSelector
from datastore.spec import PartialSpec, Problem, Spec
from datastore.status import StatusSchema

GROUP = "gateway.networking.k8s.io"
DEFAULT_CONTROLLER = "volcano.sh/kthena-router"
PROTOCOLS = ("HTTP", "HTTPS")
TLS_SECRET = "kubernetes.io/tls"
OTHER_CONTROLLER = "OtherController"
"""The condition reason of an object that belongs to another Gateway controller."""
CONFLICTED = "Conflicted"
_NAME_LABEL = "kubernetes.io/metadata.name"


def _validate_hostname(text: str) -> str:
    validate_dns_name(text.removeprefix("*."))
    return text


Hostname = Annotated[str, AfterValidator(_validate_hostname)]


class ObjectReference(Spec):
    group: str = ""
    kind: str = "Secret"
    name: str
    namespace: str | None = None

    def get_key(self, namespace: str) -> Key:
        """Return the referent's key. `namespace` is the referring object's, and the default."""
        return Key(self.namespace or namespace, self.name)


class GatewayClassSpec(Spec):
    controller_name: str
    description: str = ""
    parameters_ref: ObjectReference | None = None


class NamespaceSelector(LabelSelector):
    @override
    def find_problems(self) -> Iterator[Problem]:
        """Accept an empty selector, which selects every namespace."""
        return iter(())

    def matches_namespace(self, name: str, labels: Mapping[str, str] | None) -> bool:
        """Test a namespace. If `labels` is None (not observed yet), only `name` can match."""
        if labels is None and any(term.key != _NAME_LABEL for term in self.match_expressions):
            return False
        return self.matches({**(labels or {}), _NAME_LABEL: name})


class RouteNamespaces(Spec):
    from_: Literal["All", "Selector", "Same", "None"] = Field(default="Same", alias="from")
    selector: NamespaceSelector | None = None


class RouteKind(Spec):
    group: str = GROUP
    kind: str


class AllowedRoutes(Spec):
    namespaces: RouteNamespaces = Field(default_factory=RouteNamespaces)
    kinds: Annotated[tuple[RouteKind, ...], Field(max_length=8)] = ()


class ListenerTls(Spec):
    mode: Literal["Terminate", "Passthrough"] = "Terminate"
    certificate_refs: tuple[ObjectReference, ...] = ()
    options: dict[str, str] = Field(default_factory=dict)


class ListenerSpec(Spec):
    name: DnsName
    hostname: Hostname = ANY_HOST
    port: Port
    protocol: str
    tls: ListenerTls | None = None
    allowed_routes: AllowedRoutes = Field(default_factory=AllowedRoutes)

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.protocol == "HTTP" and self.tls:
            yield Problem(("tls",), "needs the protocol HTTPS")


class GatewayAddress(Spec):
    type: str = "IPAddress"
    value: str = ""


class Infrastructure(Spec):
    """`labels` and `annotations` are unused, since no object is created for a Gateway."""

    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    parameters_ref: ObjectReference | None = None


class AllowedListeners(Spec):
    namespaces: RouteNamespaces | None = None


class PartialGatewaySpec(PartialSpec):
    gateway_class_name: str


class GatewaySpec(PartialGatewaySpec):
    model_config = ConfigDict(extra="forbid")

    listeners: Annotated[tuple[ListenerSpec, ...], Field(min_length=1, max_length=64)]
    addresses: tuple[GatewayAddress, ...] = ()
    infrastructure: Infrastructure = Field(default_factory=Infrastructure)
    allowed_listeners: AllowedListeners | None = None
    tls: Opaque | None = None
    default_scope: Literal["All", "None"] = "None"

    @override
    def find_problems(self) -> Iterator[Problem]:
        names = [listener.name for listener in self.listeners]
        for index, name in enumerate(names):
            if (first := names.index(name)) != index:
                yield Problem(("listeners", index, "name"), f"duplicates listeners[{first}].name")

    def find_unsupported_features(self) -> Iterator[Problem]:
        """Yield a problem for each valid field that the router does not support."""
        if self.tls:
            yield Problem(("spec", "tls"), "client certificates are not supported")
        allowed_namespaces = self.allowed_listeners.namespaces if self.allowed_listeners else None
        if (
            allowed_namespaces
            and allowed_namespaces.model_fields_set
            and allowed_namespaces.from_ != "None"
        ):
            yield Problem(("spec", "allowedListeners"), "ListenerSets are not supported")
        if self.default_scope != "None":
            yield Problem(("spec", "defaultScope"), "default Gateways are not supported")


@dataclass(frozen=True, slots=True)
class Gateway:
    """A Gateway that this controller manages, as stored in `Store`."""

    meta: Meta
    spec: GatewaySpec
    listeners: tuple[GatewayListener, ...]
    """The listeners that serve requests."""


class _RecordedCondition(PartialSpec):
    type: str
    status: str
    observed_generation: int = 0


class _RecordedListener(PartialSpec):
    name: str
    conditions: tuple[_RecordedCondition, ...] = ()


class RecordedListeners(PartialSpec):
    """The listener conditions in a Gateway's status, which record port and hostname conflicts."""

    listeners: tuple[_RecordedListener, ...] = ()

    def is_unconflicted(self, name: str, generation: int) -> bool:
        return any(
            (condition.type, condition.status, condition.observed_generation)
            == (CONFLICTED, "False", generation)
            for listener in self.listeners
            if listener.name == name
            for condition in listener.conditions
        )


class GrantFrom(Spec):
    group: str
    kind: str
    namespace: str


class GrantTo(Spec):
    group: str
    kind: str
    name: str | None = None


class ReferenceGrantSpec(Spec):
    from_: Annotated[tuple[GrantFrom, ...], Field(min_length=1, alias="from")]
    to: Annotated[tuple[GrantTo, ...], Field(min_length=1)]

    def allows_reference(self, kind: Kind[Any], namespace: str, target: ObjectReference) -> bool:
        """Return whether a `kind` in `namespace` may refer to `target` in the grant's namespace."""
        referrer, referent = (kind.group, kind.name, namespace), (target.group, target.kind)
        return any(
            (source.group, source.kind, source.namespace) == referrer for source in self.from_
        ) and any(
            (allowed.group, allowed.kind) == referent and allowed.name in (None, target.name)
            for allowed in self.to
        )


@dataclass(frozen=True, slots=True)
class KeyPair:
    """The certificate and private key of a kubernetes.io/tls Secret."""

    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self | None:
        if document.get("type") != TLS_SECRET:
            return None
        data = decode_secret_data(document)
        return cls(data.get("tls.crt", b""), data.get("tls.key", b""))


def get_namespace_labels(document: Mapping[str, Any]) -> Mapping[str, str]:
    return document["metadata"].get("labels") or {}


GATEWAY_CLASS = Kind(
    GROUP,
    "v1",
    "GatewayClass",
    "gatewayclasses",
    GatewayClassSpec,
    StatusSchema,
    namespaced=False,
    upstream_versions=("v1", "v1beta1"),
)
GATEWAY = Kind(
    GROUP,
    "v1",
    "Gateway",
    "gateways",
    GatewaySpec,
    StatusSchema,
    upstream_versions=("v1", "v1beta1"),
    partial_spec=PartialGatewaySpec,
    recorded_status=RecordedListeners,
)
# Only the newest CRDs serve it as v1.
REFERENCE_GRANT = Kind(
    GROUP,
    "v1beta1",
    "ReferenceGrant",
    "referencegrants",
    ReferenceGrantSpec,
    Spec,
    upstream_versions=("v1", "v1beta1"),
)
