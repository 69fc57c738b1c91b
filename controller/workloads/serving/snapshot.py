"""The immutable input of one ModelServing reconcile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from typing import Any, Self

from controller.runtime.owners import Owner, get_controller_owner
from controller.workloads.faults import PodFaults
from controller.workloads.pods import WorkloadPod
from controller.workloads.serving import names
from controller.workloads.serving.history import ServingHistory
from datastore.workloads.serving import ModelServingSpec


class VolcanoSupport(Enum):
    """The features of the cluster's PodGroup CRD."""

    ABSENT = auto()
    GANGS = auto()
    SUBGROUPS = auto()


@dataclass(frozen=True, slots=True)
class ServingChild:
    """A Service, a PodGroup or a PodDisruptionBudget."""

    name: str
    uid: str = ""
    owner: Owner | None = None
    terminating: bool = False
    spec: Mapping[str, Any] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    entry_pod_name: str = ""
    """The entry pod of the role replica that its labels identify."""
    resource_version: str = ""
    """Only for a PodDisruptionBudget.

    For other kinds, each status change would cause a reconcile.
    """
    disrupted_pods: Mapping[str, float] = field(default_factory=dict)
    """Only for a PodDisruptionBudget: by pod name, when the API server granted its eviction."""

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> Self:
        metadata = document["metadata"]
        labels = metadata.get("labels") or {}
        disrupted = (document.get("status") or {}).get("disruptedPods") or {}
        return cls(
            metadata["name"],
            metadata["uid"],
            get_controller_owner(metadata),
            bool(metadata.get("deletionTimestamp")),
            (document.get("spec") or {}) if document["kind"] != "Service" else {},
            metadata.get("annotations") or {},
            f"{labels.get(names.GROUP_NAME)}-{labels.get(names.ROLE_ID)}-0",
            metadata["resourceVersion"] if document["kind"] == "PodDisruptionBudget" else "",
            {name: datetime.fromisoformat(time).timestamp() for name, time in disrupted.items()},
        )


@dataclass(frozen=True, slots=True)
class ServingSnapshot:
    owner: Owner
    spec: ModelServingSpec
    history: ServingHistory
    pods: Sequence[WorkloadPod] = ()
    services: Sequence[ServingChild] = ()
    pod_groups: Sequence[ServingChild] = ()
    disruption_budgets: Sequence[ServingChild] = ()
    volcano: VolcanoSupport = VolcanoSupport.ABSENT
    eviction_webhook: bool = False
    queue: str = ""
    leader_worker_set: str = ""
    """The name of the LeaderWorkerSet that owns this object, if one does."""
    persisted_status: Mapping[str, Any] = field(default_factory=dict)
    """The fields carried over from the last status."""
    generation: int = 0
    now: float = 0
    faults: PodFaults = field(default_factory=PodFaults)

    @property
    def current_revision(self) -> str:
        """The revision of the units inside a partition."""
        return str(self.persisted_status.get("currentRevision", ""))

    @property
    def desired_groups(self) -> int:
        """`spec.replicas`, or 0 if every role has 0 replicas: a group exists only through pods."""
        return self.spec.replicas if any(r.replicas for r in self.spec.template.roles) else 0

    @property
    def gang_scheduled(self) -> bool:
        return self.spec.scheduler_name == "volcano" and self.volcano is not VolcanoSupport.ABSENT
