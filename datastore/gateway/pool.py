"""InferencePool. It is stored as a `Server`, so the request path needs no special case."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from datastore.fields import Labels, Port
from datastore.kind import Kind
from datastore.meta import Key
from datastore.pod import Pod
from datastore.server import ModelServerSpec
from datastore.spec import Spec, validate
from datastore.status import StatusSchema


class PoolSelector(Spec):
    match_labels: Annotated[Labels, Field(min_length=1)]


class PortNumber(Spec):
    number: Port


class EndpointPickerRef(Spec):
    group: str = ""
    kind: str = "Service"
    name: str
    port: PortNumber | None = None
    failure_mode: Literal["FailOpen", "FailClose"] = "FailClose"


class InferencePoolSpec(Spec):
    selector: PoolSelector
    target_ports: Annotated[tuple[PortNumber, ...], Field(min_length=1, max_length=8)]
    app_protocol: Literal["http", "kubernetes.io/h2c"] = "http"
    endpoint_picker_ref: EndpointPickerRef | None = None

    @property
    def unsupported_reason(self) -> str:
        """Why the router cannot serve this pool, or ""."""
        limitation = "the router supports only HTTP/1.1 to engines"
        return "" if self.app_protocol == "http" else f"appProtocol is h2c, and {limitation}"

    def to_server_spec(self) -> ModelServerSpec:
        """Convert to a vLLM server. A pool names no engine; SGLang is detected from /v1/models."""
        spec = {
            "inferenceEngine": "vLLM",
            "workloadSelector": {"matchLabels": self.selector.match_labels},
            "workloadPort": {"port": self.target_ports[0].number},
        }
        return validate(ModelServerSpec, spec)

    def expand_pod_ports(self, key: Key, pod: Pod | None) -> dict[Key, Pod | None]:
        """Return a copy of `pod` for each target port, or None where the port is not served.

        The first port keeps `key`, so a ModelServer that selects the pod shares that engine.
        """
        if pod and (pod.finished or not self.selector.match_labels.items() <= pod.labels.items()):
            pod = None
        engines: dict[Key, Pod | None] = {}
        for port in (target.number for target in self.target_ports):
            name = Key(key.namespace, f"{key.name}:{port}") if engines else key
            active = pod is not None and (pod.active_ports is None or port in pod.active_ports)
            engines[name] = replace(pod, key=name, port=port) if pod and active else None
        return engines


INFERENCE_POOL = Kind(
    "inference.networking.k8s.io",
    "v1",
    "InferencePool",
    "inferencepools",
    InferencePoolSpec,
    StatusSchema,
    upstream_versions=("v1",),
)
