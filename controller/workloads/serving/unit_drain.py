"""Drains a unit whose pods have no preStop hook, before it is deleted or updated in place.

A draining unit is not ready, so the next plan selects it again and counts it against the budget.
"""

import math
from collections.abc import Iterator

from controller.workloads import drain
from controller.workloads.in_place import get_images
from controller.workloads.pods import WorkloadPod
from controller.workloads.serving.groups import RoleReplica, ServingGroup
from controller.workloads.serving.snapshot import ServingSnapshot
from controller.workloads.serving.update_state import get_active_update
from controller.workloads.steps import Patch, Step


def drain_before(
    snapshot: ServingSnapshot, unit: ServingGroup | RoleReplica, steps: Iterator[Step]
) -> Iterator[Step]:
    """Yield `steps`, which stop the unit's engines, once the unit needs no further drain."""
    seconds = snapshot.spec.template.drain_seconds
    unhooked = list(_find_pods_without_hook(unit)) if seconds else []
    deadlines = [drain.get_deadline(pod) or math.inf for pod in unhooked]
    if all(deadline <= snapshot.now for deadline in deadlines):
        yield from steps
        return
    patch = {"metadata": {"annotations": drain.build_annotation(seconds, snapshot.now)}}
    for pod in unit.pods:
        if not pod.terminating and drain.get_deadline(pod) is None:
            yield Patch("Pod", pod, patch, f"it drains for {seconds} s")


def get_next_deadline(snapshot: ServingSnapshot) -> float:
    deadlines = filter(None, map(drain.get_deadline, snapshot.pods))
    return min((deadline for deadline in deadlines if deadline > snapshot.now), default=math.inf)


def _find_pods_without_hook(unit: ServingGroup | RoleReplica) -> Iterator[WorkloadPod]:
    for replica in unit.role_replicas:
        for index, pod in replica.pods_by_index.items():
            container_names = [container.name for container in pod.containers]
            if replica.template:
                container_names = list(
                    get_images(replica.template.role.get_pod_template(index).spec)
                )
            # A pod whose update has started is out of rotation, and has been drained.
            if drain.is_missing_pre_stop_hook(pod, container_names) and not get_active_update(pod):
                yield pod
