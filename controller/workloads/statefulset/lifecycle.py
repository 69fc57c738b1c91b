"""A pod's lifecycle state, and the hooks by which another controller can block a transition."""

from enum import StrEnum

from controller.workloads.pods import WorkloadPod
from datastore.workloads.pod_state import STATE_LABEL, UPDATING
from datastore.workloads.statefulset_update import Lifecycle, LifecycleHook

TIMESTAMP_ANNOTATION = "lifecycle.workload.fluid.io/timestamp"
GATE = "FluidPodReady"
GATES = (GATE, "KruisePodReady")


class LifecycleState(StrEnum):
    PREPARING_NORMAL = "PreparingNormal"
    NORMAL = "Normal"
    PREPARING_UPDATE = "PreparingUpdate"
    UPDATING = UPDATING
    UPDATED = "Updated"
    PREPARING_DELETE = "PreparingDelete"


def get_state(pod: WorkloadPod) -> str:
    return pod.labels.get(STATE_LABEL) or LifecycleState.NORMAL


def matches_any_handler(hook: LifecycleHook, pod: WorkloadPod) -> bool:
    return any(_match_handlers(hook, pod))


def _matches_all_handlers(hook: LifecycleHook, pod: WorkloadPod) -> bool:
    return all(_match_handlers(hook, pod))


def _match_handlers(hook: LifecycleHook, pod: WorkloadPod) -> list[bool]:
    return [
        *(pod.labels.get(key) == value for key, value in hook.labels_handler.items()),
        *(finalizer in pod.finalizers for finalizer in hook.finalizers_handler),
    ]


def get_initial_state(lifecycle: Lifecycle) -> LifecycleState:
    hook = lifecycle.pre_normal
    has_handler = hook.labels_handler or hook.finalizers_handler
    return LifecycleState.PREPARING_NORMAL if has_handler else LifecycleState.NORMAL


def get_idle_state(lifecycle: Lifecycle, pod: WorkloadPod) -> LifecycleState:
    """Return the next state of a pod that is neither being updated nor being deleted."""
    state = get_state(pod)
    if state == LifecycleState.NORMAL:
        return LifecycleState.NORMAL
    if state in (LifecycleState.PREPARING_UPDATE, LifecycleState.UPDATING, LifecycleState.UPDATED):
        is_released = _matches_all_handlers(lifecycle.in_place_update, pod)
        return LifecycleState.NORMAL if is_released else LifecycleState.UPDATED
    is_released = _matches_all_handlers(lifecycle.pre_normal, pod)
    return LifecycleState.NORMAL if is_released else LifecycleState.PREPARING_NORMAL


def needs_gate(lifecycle: Lifecycle) -> bool:
    hooks = (lifecycle.pre_normal, lifecycle.in_place_update, lifecycle.pre_delete)
    return any(hook.mark_pod_not_ready for hook in hooks)


def is_gate_open(lifecycle: Lifecycle, state: str) -> bool:
    match state:
        case LifecycleState.PREPARING_NORMAL:
            return not lifecycle.pre_normal.mark_pod_not_ready
        case LifecycleState.PREPARING_UPDATE | LifecycleState.UPDATING:
            return not lifecycle.in_place_update.mark_pod_not_ready
        case LifecycleState.PREPARING_DELETE:
            return not lifecycle.pre_delete.mark_pod_not_ready
    return True
