"""One pod of a set, with the derived state that the plan and the status share."""

from dataclasses import dataclass
from typing import Self

from controller.workloads.pods import WorkloadPod
from controller.workloads.statefulset import in_place, lifecycle
from controller.workloads.statefulset.in_place import InPlaceProgress
from controller.workloads.statefulset.lifecycle import LifecycleState
from datastore.workloads.statefulset import REVISION_LABEL, SPECIFIED_DELETE_LABEL

_MANAGED_GATES = (in_place.GATE, *lifecycle.GATES)


def split_ordinal(name: str) -> tuple[str, int] | None:
    """Split `web-3` into `("web", 3)`. Return None for a name that no set generates (`web-03`)."""
    stem, _, digits = name.rpartition("-")
    if stem and digits.isdecimal() and digits == str(ordinal := int(digits)):
        return stem, ordinal
    return None


@dataclass(frozen=True, slots=True)
class StatefulPod:
    ordinal: int
    pod: WorkloadPod
    revision: str
    """Empty if unknown."""
    state: str
    progress: InPlaceProgress
    settled: bool
    """Ready, and not about to restart or to leave rotation."""
    available: bool

    @classmethod
    def from_pod(cls, ordinal: int, pod: WorkloadPod, min_ready_seconds: int, now: float) -> Self:
        try:
            progress, revision = InPlaceProgress.from_pod(pod), pod.labels.get(REVISION_LABEL, "")
        except ValueError:
            progress, revision = InPlaceProgress({}), ""
        state = lifecycle.get_state(pod)
        # The Ready condition reflects a gate only after the kubelet's next sync.
        gated = not all(pod.gates.get(gate, True) for gate in _MANAGED_GATES)
        settled = pod.ready and not gated and not progress.active
        min_ready_elapsed = not min_ready_seconds or pod.ready_since + min_ready_seconds <= now
        available = settled and min_ready_elapsed and state == LifecycleState.NORMAL
        return cls(ordinal, pod, revision, state, progress, settled, available)

    @property
    def alive(self) -> bool:
        return not (self.pod.terminating or self.pod.finished)

    @property
    def serving(self) -> bool:
        """Whether the pod is available, ignoring `minReadySeconds`."""
        return self.settled and self.state == LifecycleState.NORMAL

    @property
    def marked_for_deletion(self) -> bool:
        return SPECIFIED_DELETE_LABEL in self.pod.labels

    @property
    def preparing(self) -> bool:
        """Whether an earlier plan selected the pod and began to take it out of service."""
        if self.state == LifecycleState.NORMAL:
            return self.pod.gates.get(in_place.GATE) is False
        return self.state in (LifecycleState.PREPARING_UPDATE, LifecycleState.PREPARING_DELETE)
