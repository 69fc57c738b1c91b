"""The immutable input of one AdvancedStatefulSet plan."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from controller.runtime.owners import Owner
from controller.workloads.faults import PodFailureBackoff, PodFaults
from controller.workloads.pods import WorkloadPod
from controller.workloads.statefulset.claim import Claim
from controller.workloads.statefulset.history import (
    StatefulSetHistory,
    select_current_revision,
    select_stable_revision,
)
from controller.workloads.statefulset.stateful_pod import StatefulPod, split_ordinal
from datastore.workloads.statefulset import StatefulSetSpec


@dataclass(frozen=True, slots=True)
class StatefulSetSnapshot:
    owner: Owner
    spec: StatefulSetSpec
    desired_ordinals: Sequence[int]
    """Ascending."""
    pods_by_ordinal: Mapping[int, StatefulPod]
    claims: Mapping[str, Claim]
    """By name: every claim that ends in `-<set>-<ordinal>`."""
    conflicting_pods: Mapping[int, WorkloadPod]
    """Pods named `<set>-<ordinal>` that the set does not own."""
    history: StatefulSetHistory
    current_revision: str
    stable_revision: str
    now: float
    faults: PodFaults = field(default_factory=PodFaults)
    persisted_status: Mapping[str, Any] = field(default_factory=dict)
    """The fields carried over from the last status."""
    generation: int = 0

    @classmethod
    def build(
        cls,
        owner: Owner,
        spec: StatefulSetSpec,
        history: StatefulSetHistory,
        persisted_status: Mapping[str, Any],
        pods: Iterable[WorkloadPod],
        claims: Iterable[Claim],
        now: float,
        backoff: PodFailureBackoff,
        generation: int = 0,
    ) -> Self:
        """Build a snapshot. `pods` are all those named `<set>-<ordinal>`, regardless of owner."""
        pods_by_ordinal, conflicting_pods = {}, {}
        min_ready_seconds = spec.rolling_update.min_ready_seconds
        for pod in pods:
            if parts := split_ordinal(pod.name):
                if pod.owner and pod.owner.uid == owner.uid:
                    pods_by_ordinal[parts[1]] = StatefulPod.from_pod(
                        parts[1], pod, min_ready_seconds, now
                    )
                else:
                    conflicting_pods[parts[1]] = pod
        desired_ordinals = spec.get_desired_ordinals()
        current_revision = select_current_revision(
            history, persisted_status.get("currentRevision", ""), pods_by_ordinal, desired_ordinals
        )
        stable_revision = select_stable_revision(
            history, persisted_status, pods_by_ordinal, desired_ordinals
        )
        by_name = {claim.name: claim for claim in claims}
        owned = [stateful_pod.pod for stateful_pod in pods_by_ordinal.values()]
        finished = [pod for pod in owned if pod.finished and not pod.terminating]
        faults = backoff.update(owned, finished, history.update_revision, 0, now)
        fields = (
            owner,
            spec,
            desired_ordinals,
            pods_by_ordinal,
            by_name,
            conflicting_pods,
            history,
            current_revision,
            stable_revision,
            now,
        )
        return cls(*fields, faults, persisted_status, generation)

    def get_pod_name(self, ordinal: int) -> str:
        return f"{self.owner.name}-{ordinal}"

    def get_desired_pods(self) -> list[StatefulPod]:
        pods = self.pods_by_ordinal
        return [pods[ordinal] for ordinal in self.desired_ordinals if ordinal in pods]

    def get_surplus_pods(self) -> list[StatefulPod]:
        """Return the pods whose ordinals are not desired, in descending order."""
        ordinals = self.pods_by_ordinal.keys() - self.desired_ordinals
        return [self.pods_by_ordinal[ordinal] for ordinal in sorted(ordinals, reverse=True)]
