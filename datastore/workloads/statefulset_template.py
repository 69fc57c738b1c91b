"""The pod and claim templates of an AdvancedStatefulSet."""

from collections.abc import Iterator
from typing import Annotated, Literal, override

from pydantic import Field

from datastore.fields import LabelKey, Opaque
from datastore.spec import InvalidSpecError, Problem, Spec, validate
from datastore.workloads.pod_spec import PartialBuiltinSpec, PodMetadata, PodSpec

DnsLabel = Annotated[str, Field(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]


class _ReadinessGate(PartialBuiltinSpec):
    condition_type: str


class _Volume(PartialBuiltinSpec):
    name: str


class _StatefulPodSpec(PodSpec):
    readiness_gates: tuple[_ReadinessGate, ...] = ()
    volumes: tuple[_Volume, ...] = ()


class TemplateMetadata(PodMetadata):
    finalizers: tuple[LabelKey, ...] = ()
    """The finalizers of each object made from the template."""
    name: str = ""
    """Has no effect on a pod, which is named after the set."""
    creation_timestamp: str = ""
    """Go clients write it as null. It has no effect."""


class StatefulPodTemplate(Spec):
    metadata: TemplateMetadata = Field(default_factory=TemplateMetadata)
    """The pod's labels, which must match the selector, and its annotations and finalizers."""
    spec: Opaque
    """The pod's spec."""

    @override
    def find_problems(self) -> Iterator[Problem]:
        try:
            validate(_StatefulPodSpec, self.spec, path_prefix=("spec",))
        except InvalidSpecError as error:
            yield from error.problems


class ClaimMetadata(TemplateMetadata):
    name: DnsLabel = Field()
    """Names the pod's volume. The claim is called `<name>-<pod>`."""


class ClaimTemplate(Spec):
    api_version: Literal["v1"] | None = None
    """Optional. If set, it must be v1."""
    kind: Literal["PersistentVolumeClaim"] | None = None
    """Optional. If set, it must be PersistentVolumeClaim."""
    metadata: ClaimMetadata
    """The name of the volume, and the claim's labels, annotations and finalizers."""
    spec: Opaque
    """The claim's spec. An edit applies to the claims that are created afterwards."""
    status: Opaque | None = None
    """Go clients write it empty. It has no effect."""
