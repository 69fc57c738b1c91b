"""Identifies pods that are still starting, and the container restarts that are not faults.

The pods of a role replica wait for each other, and exit if a peer does not appear in time.
Recreating the replica for that would repeatedly abort the slow pod's image pull or download.
"""

from collections.abc import Iterable

from controller.workloads.pods import WorkloadPod
from controller.workloads.serving import in_place, names
from controller.workloads.serving.update_state import get_active_update, get_update_state


def has_starting_pod(pods: Iterable[WorkloadPod]) -> bool:
    return any(map(_is_starting, pods))


def _is_starting(pod: WorkloadPod) -> bool:
    """Whether `pod` is being scheduled, pulled or initialized, or switches images in place."""
    if pod.terminating or pod.finished:
        return False
    if not pod.never_started:
        state = get_active_update(pod)
        return bool(state and not state.timed_out and not in_place.runs_new_images(pod))
    failing = pod.exited_containers | get_unexpected_restarts(pod)
    return failing.isdisjoint(pod.unfinished_init_containers)


def get_unexpected_restarts(pod: WorkloadPod) -> set[str]:
    """Return the names of the containers whose restart count is above the expected one."""
    return {
        name for name, count in pod.restarts.items() if count > _get_expected_restarts(pod, name)
    }


def build_restart_annotation(pod: WorkloadPod) -> dict[str, str]:
    """Return the annotation that makes the restarts so far expected, if it has to change.

    A container that has exited counts as restarted, since its backoff may outlast the startup.
    """
    counts = {
        name: pod.restarts.get(name, 0) + (name in pod.exited_containers)
        for name in pod.restarts.keys() | pod.exited_containers
    }
    if all(count <= _get_expected_restarts(pod, name) for name, count in counts.items()):
        return {}
    return {names.STARTUP_RESTARTS: names.format_counts(counts)}


def _get_expected_restarts(pod: WorkloadPod, container_name: str) -> int:
    state = get_update_state(pod)
    recorded = names.parse_counts(pod.annotations.get(names.STARTUP_RESTARTS, ""))
    from_update = state.expected.get(container_name, 0) if state else 0
    return max(from_update, recorded.get(container_name, 0))
