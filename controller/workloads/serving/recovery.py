"""Decides when a faulty or missing pod causes its role replica or group to be recreated.

A unit with a starting pod is never recreated: recovery applies to the next smaller unit.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from controller.workloads.faults import PodFailureBackoff
from controller.workloads.pods import WorkloadPod
from controller.workloads.serving import in_place, names, startup
from controller.workloads.serving.groups import RoleReplica, ServingGroup
from controller.workloads.serving.snapshot import ServingSnapshot, VolcanoSupport
from controller.workloads.serving.update_state import get_update_state

_RECOVERY_REASON = "its unit has a faulty or missing pod"


def update_faults(snapshot: ServingSnapshot, backoff: PodFailureBackoff) -> ServingSnapshot:
    grace_seconds = snapshot.spec.template.restart_grace_period_seconds
    faults = backoff.update(
        snapshot.pods,
        list(_find_faulty_pods(snapshot)),
        snapshot.history.update_revision,
        math.inf if grace_seconds < 0 else grace_seconds,
        snapshot.now,
    )
    return replace(snapshot, faults=faults)


def awaits_missing_volcano(snapshot: ServingSnapshot, pod: WorkloadPod) -> bool:
    return pod.pending_scheduler == "volcano" and snapshot.volcano is VolcanoSupport.ABSENT


def _awaits_former_scheduler(snapshot: ServingSnapshot, pod: WorkloadPod) -> bool:
    """Whether `pod` waits for a scheduler that the spec no longer names.

    That scheduler may be misspelled or missing. If it is Volcano, the edit deletes the PodGroup.
    """
    if not (pod.pending_scheduler or pod.unschedulable):
        return False
    is_in_gang = pod.annotations.get(names.VOLCANO_GROUP) == pod.labels.get(names.GROUP_NAME, "")
    for_volcano = is_in_gang or awaits_missing_volcano(snapshot, pod)
    requested_scheduler = pod.annotations.get(names.SCHEDULER, "volcano" if for_volcano else None)
    return requested_scheduler not in (None, snapshot.spec.scheduler_name)


def _find_faulty_pods(snapshot: ServingSnapshot) -> Iterator[WorkloadPod]:
    """Yield the faulty pods.

    Under `recoveryPolicy: None`, the kubelet handles restarts, but a terminated pod is faulty.
    """
    by_replica = defaultdict(list)
    for pod in snapshot.pods:
        if not pod.terminating:
            by_replica[pod.name.rpartition("-")[0]].append(pod)
    for pods in by_replica.values():
        checks_restarts = _may_recreate(snapshot, pods)
        for pod in pods:
            if (
                pod.finished
                or _awaits_former_scheduler(snapshot, pod)
                or (checks_restarts and _has_failed_container(pod))
            ):
                yield pod


def _may_recreate(snapshot: ServingSnapshot, pods: Sequence[WorkloadPod]) -> bool:
    """Whether a recovery may delete all `pods` of a unit."""
    return snapshot.spec.recovery_policy != "None" and not startup.has_starting_pod(pods)


def _has_failed_container(pod: WorkloadPod) -> bool:
    state = get_update_state(pod)
    if state and state.timed_out and not (pod.ready and in_place.runs_new_images(pod)):
        return True
    return not pod.ready and bool(startup.get_unexpected_restarts(pod))


def apply_recovery_policy(snapshot: ServingSnapshot, group: ServingGroup) -> ServingGroup:
    """Return `group`, with the units that `recoveryPolicy` recreates marked `deleting`."""
    replicas = (
        replace(replica, deleting=True, reason=_RECOVERY_REASON)
        if not replica.deleting and _must_recreate(snapshot, replica)
        else replica
        for replica in group.replicas
    )
    group = replace(group, replicas=tuple(replicas))
    recreates_group = snapshot.spec.recovery_policy == "ServingGroupRecreate"
    if not (recreates_group and _may_recreate(snapshot, group.pods)):
        return group
    started = _count_started_replicas(group)
    has_lost_replica = any(
        started[role] < count for role, count in _get_recorded_replica_counts(group).items()
    )
    if has_lost_replica or any(pod.uid in snapshot.faults.due_uids for pod in group.pods):
        return replace(group, deleting=True, reason=_RECOVERY_REASON)
    return group


def _must_recreate(snapshot: ServingSnapshot, replica: RoleReplica) -> bool:
    if replica.missing_indexes and replica.template is None:
        return True  # The missing pod has no template.
    if not _may_recreate(snapshot, replica.pods):
        return False
    if any(pod.terminating or pod.uid in snapshot.faults.due_uids for pod in replica.pods):
        return True
    # Pods are created in index order, so only the last ones can be missing because they are not
    # created yet.
    return bool(replica.missing_indexes) and (
        replica.missing_indexes[0] < max(replica.pods_by_index, default=0)
        or any(names.COMPLETE in pod.annotations for pod in replica.pods)
    )


def build_started_replicas_annotation(snapshot: ServingSnapshot, group: ServingGroup) -> str | None:
    """Return the `STARTED_REPLICAS` value, which distinguishes a lost replica from a scale-up."""
    if snapshot.spec.recovery_policy != "ServingGroupRecreate":
        return None
    started, recorded = _count_started_replicas(group), _get_recorded_replica_counts(group)
    counts = {
        role: target.replicas
        if started[role] >= target.replicas
        else min(started[role], recorded.get(role, 0))
        for role, target in group.layout.items()
    }
    return names.format_counts({role: count for role, count in counts.items() if count}) or None


def _count_started_replicas(group: ServingGroup) -> dict[str, int]:
    """Count each role's started replicas. The loss of any other does not affect the group."""
    return {role: sum(map(_has_started, group.get_role_replicas(role))) for role in group.layout}


def _has_started(replica: RoleReplica) -> bool:
    is_complete = bool(replica.pods) and not (replica.deleting or replica.missing_indexes)
    return is_complete and not any(pod.never_started for pod in replica.pods)


def _get_recorded_replica_counts(group: ServingGroup) -> dict[str, int]:
    """Return the minimum count over all pods: a scale-down may have patched only some of them."""
    texts = {p.annotations.get(names.STARTED_REPLICAS) for p in group.pods if not p.terminating}
    records = [names.parse_counts(text) for text in texts if text is not None]
    return {
        role: min(target.replicas, *(record.get(role, 0) for record in records))
        for role, target in group.layout.items()
        if records
    }
