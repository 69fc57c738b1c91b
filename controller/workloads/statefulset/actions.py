"""A plan's actions on pods and claims. `manifests` converts them to executor steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from controller.runtime.owners import Owner
from controller.workloads.pods import WorkloadPod
from controller.workloads.statefulset.claim import Claim
from datastore.workloads.statefulset_template import ClaimTemplate


@dataclass(frozen=True, slots=True)
class CreatePod:
    ordinal: int
    revision: str


@dataclass(frozen=True, slots=True)
class DeletePod:
    pod: WorkloadPod
    reason: str


@dataclass(frozen=True, slots=True)
class PatchPod:
    """None removes a label or an annotation, and False a finalizer."""

    pod: WorkloadPod
    labels: Mapping[str, str | None]
    annotations: Mapping[str, str | None]
    finalizers: Mapping[str, bool] = field(default_factory=dict)
    images: Mapping[str, str] = field(default_factory=dict)
    revision: str = ""
    """Set if the patch applies an in-place update."""


@dataclass(frozen=True, slots=True)
class SetGates:
    """Sets readiness gates.

    A False gate also clears Ready, so routers need not await the kubelet.
    """

    pod: WorkloadPod
    gates: Mapping[str, bool]
    reason: str = ""


@dataclass(frozen=True, slots=True)
class CreateClaim:
    template: ClaimTemplate
    ordinal: int


@dataclass(frozen=True, slots=True)
class SetClaimOwner:
    """Changes a claim's owners. Only the garbage collector deletes claims, with their owner."""

    claim: Claim
    removed_owner_uids: tuple[str, ...]
    added_owner: Owner | None


Action = CreatePod | DeletePod | PatchPod | SetGates | CreateClaim | SetClaimOwner
