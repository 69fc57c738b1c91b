"""ModelAdapter: a LoRA adapter that the pods of a ModelServer should keep loaded."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field

from datastore.fields import DnsName, Int32
from datastore.kind import Kind, PrinterColumn, build_condition_column
from datastore.meta import Key, Meta
from datastore.spec import CelRule, Spec
from datastore.status import StatusSchema

MAX_STATUS_PODS = 100


def _build_pattern_constraints(
    pattern: str, rule: str, max_length: int
) -> tuple[Any, AfterValidator]:
    def validate_text(text: str) -> str:
        if not (re.fullmatch(pattern, text) and text.isprintable()):
            raise ValueError(f"{text!r} must be {rule}")
        return text

    schema: dict[str, Any] = {"pattern": f"^{pattern}$"}
    return Field(max_length=max_length, json_schema_extra=schema), AfterValidator(validate_text)


def _build_immutability_rule(field: str) -> CelRule:
    message = "cannot be changed; create another ModelAdapter, and delete this one"
    return CelRule(f"self.{field} == oldSelf.{field}", message, f".{field}")


_Name = Annotated[str, *_build_pattern_constraints(r"\S+", "one word of printable characters", 256)]
_Source = Annotated[
    str,
    *_build_pattern_constraints(
        r"\S(.*\S)?", "one printable line, with no space at either end", 1024
    ),
]


class ModelAdapterSpec(Spec):
    """A LoRA adapter that `inferlane controller` keeps loaded on the pods of a ModelServer."""

    # Immutable, because a new leader needs both to find the pods that may have the adapter.
    cel = (_build_immutability_rule("modelServerName"), _build_immutability_rule("adapterName"))

    model_server_name: DnsName
    """A ModelServer in this namespace that selects pods. It cannot be changed."""
    adapter_name: _Name
    """The adapter's name in the engines and in a route's loraAdapters. It cannot be changed."""
    source: _Source
    """A directory in the engines' containers, or a Hugging Face repository ID."""
    replicas: Annotated[Int32, Field(ge=1)] | None = None
    """The number of pods that load it, by default all. With a pdGroup, the number of prefill/decode
    pairs."""


class AdapterPodSet(Spec):
    """Pods that may have the adapter loaded, and how the controller connects to their engines."""

    inference_engine: Literal["vLLM", "SGLang"]
    """The inference engine that the pods run."""
    port: Int32
    """The port of the engine's HTTP API."""
    protocol: Literal["http", "https"]
    """The protocol of the engine's HTTP API."""
    pods: tuple[str, ...]
    """The names of the pods."""


class ModelAdapterStatus(StatusSchema):
    """The pods that have the adapter loaded."""

    desired_replicas: Int32 | None = None
    """The number of ready pods that should have the adapter loaded."""
    ready_replicas: Int32 | None = None
    """The number of ready pods that list the adapter, loaded from `spec.source`."""
    pods: tuple[str, ...] = ()
    """The names of the first 100 pods counted in `readyReplicas`."""
    serving_source: str = ""
    """The source of the version that serves requests. During an update it is the old source, until
    traffic switches."""
    draining_pods: tuple[str, ...] = ()
    """The pods that are unloading or replacing the adapter, or have a version other than
    `servingSource`. Routers send them no requests for the adapter."""
    holders: tuple[AdapterPodSet, ...] = ()
    """The pods that may have the adapter loaded. A new leader uses this list to unload it from pods
    that the server no longer selects."""


class DrainingAdapter(NamedTuple):
    """The pods that must get no requests for `adapter`. Routers read no other ModelAdapter data."""

    server: Key
    adapter: str
    pods: tuple[Key, ...]

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self | None:
        if not (names := (document.get("status") or {}).get("drainingPods")):
            return None
        namespace, spec = Meta.from_document(document).key.namespace, document["spec"]
        pods = tuple(Key(namespace, name) for name in names)
        return cls(Key(namespace, spec["modelServerName"]), spec["adapterName"], pods)


MODEL_ADAPTER = Kind(
    "inferlane.local",
    "v1alpha1",
    "ModelAdapter",
    "modeladapters",
    ModelAdapterSpec,
    ModelAdapterStatus,
    columns=(
        PrinterColumn("Adapter", ".spec.adapterName"),
        PrinterColumn("Server", ".spec.modelServerName"),
        build_condition_column("Ready", "Ready"),
        PrinterColumn("Loaded", ".status.readyReplicas", "integer"),
        PrinterColumn("Desired", ".status.desiredReplicas", "integer"),
        build_condition_column("Reason", "Ready", "reason"),
        PrinterColumn("Source", ".spec.source", priority=1),
    ),
)
