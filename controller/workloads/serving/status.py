"""Builds a ModelServing's status from the planned groups.

A unit that the plan deletes or has yet to create counts as unready, so the first status of a new
generation never reports the old pods as satisfying it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from controller.runtime.conditions import (
    MAX_LISTED_ITEMS,
    Condition,
    ConditionCause,
    Status,
    format_truncated_list,
)
from controller.workloads import progress
from controller.workloads.pods import WorkloadPod
from controller.workloads.reconciler import build_ignored_fields_conditions
from controller.workloads.serving import coordination, eviction, names, recovery
from controller.workloads.serving.groups import (
    ServingGroup,
    get_most_common_revision,
    get_pod_revision,
)
from controller.workloads.serving.names import PodIdentity
from controller.workloads.serving.planner import get_group_budget, get_role_budgets
from controller.workloads.serving.scale_selector import build_label_selector
from controller.workloads.serving.snapshot import ServingSnapshot
from datastore.workloads.pod_state import DRAIN_ANNOTATION

AVAILABLE = "Available"
UPDATE_IN_PROGRESS = "UpdateInProgress"
PROGRESSING = "Progressing"

ALL_GROUPS_READY = "AllGroupsReady"
GROUPS_UPDATING = "GroupsUpdating"
GROUP_PROGRESSING = "GroupProgressing"
NO_GROUPS_TO_UPDATE = "NoGroupsToUpdate"
PODS_NOT_READY = "PodsNotReady"
PODS_NOT_CREATED = "PodsNotCreated"
PODS_TERMINATING = "PodsTerminating"


def build_status(
    snapshot: ServingSnapshot, groups: Sequence[ServingGroup], blocker: ConditionCause | None = None
) -> Status:
    """Build the status. `blocker` is what blocked the reconcile, such as a rejected pod."""
    running = [group for group in groups if group.pods and not group.deleting]
    updated = sum(not group.outdated for group in running)
    cause = blocker or next(_iter_unavailable_causes(snapshot, groups), None)
    unpartitioned = not any(
        budget.partition
        for budget in (get_group_budget(snapshot), *get_role_budgets(snapshot).values())
    )
    complete = cause is None and updated == len(running) and unpartitioned
    history, spec, persisted_status = snapshot.history, snapshot.spec, snapshot.persisted_status
    stable = persisted_status.get("stableRevision") or _infer_stable_revision(snapshot, running)
    if cause is None and updated == len(running) and _runs_changed_template(snapshot, running):
        stable = history.update_revision
    outdated_ordinals = _get_outdated_ordinals(snapshot, groups)
    rollout_state = progress.RolloutState(
        history.update_revision,
        snapshot.generation,
        _count_ready_updated_pods(snapshot, running),
        outdated=bool(outdated_ordinals),
        settled=cause is None,
        stable=stable == history.update_revision,
    )
    rollout = progress.track_progress(rollout_state, persisted_status, snapshot.now)
    backing_off = snapshot.faults.build_conditions() if cause else ()
    stall_message = backing_off[0].message if backing_off else cause.message if cause else ""
    deadline_seconds = spec.rollout_strategy.progress_deadline_seconds
    return Status(
        (
            *_build_conditions(snapshot, groups, cause, outdated_ordinals),
            *_build_coordination_conditions(snapshot, groups, rolling=rollout is not None),
            *backing_off,
            *progress.build_conditions(rollout, deadline_seconds, snapshot.now, stall_message),
            *eviction.build_conditions(spec),
            *build_ignored_fields_conditions(spec.find_ignored_fields()),
        ),
        {
            "replicas": sum(bool(group.pods) or group.deleting for group in groups),
            "availableReplicas": sum(group.ready for group in running),
            "updatedReplicas": updated,
            "currentReplicas": updated if complete else len(running) - updated,
            "currentRevision": select_current_revision(snapshot, groups),
            "updateRevision": history.update_revision,
            "stableRevision": stable,
            "collisionCount": history.collision_count or None,
            "labelSelector": build_label_selector(snapshot, groups),
            "rollout": rollout,
        },
    )


def _get_ready_hashes(groups: Sequence[ServingGroup]) -> set[str]:
    return {r.template.hash for group in groups for r in group.replicas if r.template and r.ready}


def _infer_stable_revision(
    snapshot: ServingSnapshot, running: Sequence[ServingGroup]
) -> str | None:
    """Migrate a status of the first release, which has neither `stableRevision` nor `rollout`."""
    current_revision = snapshot.current_revision
    hashes = {template.hash for template in snapshot.history.get_roles(current_revision).values()}
    if not snapshot.persisted_status.get("rollout") and hashes & _get_ready_hashes(running):
        return current_revision
    return None


def _runs_changed_template(snapshot: ServingSnapshot, ready: Sequence[ServingGroup]) -> bool:
    """Whether the `ready` groups run a template that has changed since the stable revision.

    A role with no replicas must not keep the stable revision from advancing, or lost pods of other
    roles would be recreated at an ever older one.
    """
    history = snapshot.history
    stable = history.get_roles(snapshot.persisted_status.get("stableRevision", ""))
    changed = {t.hash for t in history.update.values()} - {t.hash for t in stable.values()}
    return bool(changed & _get_ready_hashes(ready) if changed else ready)


def _count_ready_updated_pods(snapshot: ServingSnapshot, running: Sequence[ServingGroup]) -> int:
    by_role = snapshot.spec.rollout_strategy.by_role
    return sum(
        pod.ready
        for group in running
        if by_role or not group.outdated
        for replica in group.replicas
        if not (replica.outdated or replica.deleting)
        for pod in replica.pods
    )


def _get_block_cause(groups: Sequence[ServingGroup]) -> ConditionCause | None:
    causes = (
        ConditionCause(reason, f"In group {group.ordinal}, {message}")
        for group in groups
        for reason, message in group.block_causes
    )
    order = coordination.REASONS_BY_PRIORITY
    return min(causes, key=lambda block_cause: order.index(block_cause.reason), default=None)


def _build_coordination_conditions(
    snapshot: ServingSnapshot, groups: Sequence[ServingGroup], *, rolling: bool
) -> Iterator[Condition]:
    if block_cause := _get_block_cause(groups):
        yield Condition(coordination.BLOCKED, True, *block_cause)
    elif snapshot.spec.rollout_strategy.role_coordination:
        reason = coordination.PROGRESS_AVAILABLE if rolling else coordination.ROLLOUT_COMPLETE
        yield Condition(coordination.BLOCKED, False, reason)


def build_halted_status(
    serving: str,
    cause: ConditionCause,
    pods: Sequence[WorkloadPod],
    persisted_status: Mapping[str, object],
) -> Status:
    """Build a status without a plan, from pod counts and the unchanged `persisted_status`."""
    ready = defaultdict(list)
    for pod in pods:
        if identity := PodIdentity.parse(serving, pod.name):
            ready[identity.group].append(pod.ready)
    types = (AVAILABLE, UPDATE_IN_PROGRESS, PROGRESSING)
    counts = {"replicas": len(ready), "availableReplicas": sum(map(all, ready.values()))}
    conditions = tuple(Condition(type, False, *cause) for type in types)
    return Status(conditions, {**counts, **persisted_status})


def select_current_revision(snapshot: ServingSnapshot, groups: Sequence[ServingGroup]) -> str:
    """Select the revision that the rollout replaces, or that a partition keeps."""
    history, previous = snapshot.history, snapshot.current_revision
    old = [
        revision
        for group in groups
        if group.outdated
        for replica in group.replicas
        for revision in [*map(get_pod_revision, replica.pods)]
        or [replica.template.revision if replica.template else ""]
        if revision != history.update_revision and history.get_roles(revision)
    ]
    if previous in old or (history.get_roles(previous) and _has_partition_gap(snapshot, groups)):
        return previous
    return get_most_common_revision(old) or history.update_revision


def _has_partition_gap(snapshot: ServingSnapshot, groups: Sequence[ServingGroup]) -> bool:
    """Whether a unit in a partition may be missing, so that no pod has its revision label."""
    running = [group for group in groups if group.pods]
    is_missing_groups = len(running) < snapshot.desired_groups
    if get_group_budget(snapshot).partition:
        return is_missing_groups
    return any(
        is_missing_groups
        or any(
            sum(bool(r.pods) for r in group.get_role_replicas(role)) < budget.desired
            for group in running
        )
        for role, budget in get_role_budgets(snapshot).items()
        if budget.partition
    )


def _build_conditions(
    snapshot: ServingSnapshot,
    groups: Sequence[ServingGroup],
    cause: ConditionCause | None,
    outdated_ordinals: Sequence[int],
) -> tuple[Condition, ...]:
    idle = Condition(UPDATE_IN_PROGRESS, False, NO_GROUPS_TO_UPDATE)
    if cause is None:
        return (
            Condition(AVAILABLE, True, ALL_GROUPS_READY, _build_ready_message(groups)),
            idle,
            Condition(PROGRESSING, False, ALL_GROUPS_READY),
        )
    unavailable = Condition(AVAILABLE, False, *cause)
    if outdated_ordinals:
        listed = format_truncated_list(
            [names.format_group_name(snapshot.owner.name, g) for g in outdated_ordinals]
        )
        return (
            unavailable,
            Condition(UPDATE_IN_PROGRESS, True, GROUPS_UPDATING, f"Still to update: {listed}"),
            Condition(PROGRESSING, False, GROUPS_UPDATING),
        )
    return unavailable, idle, Condition(PROGRESSING, True, GROUP_PROGRESSING, cause.message)


def _get_outdated_ordinals(snapshot: ServingSnapshot, groups: Sequence[ServingGroup]) -> list[int]:
    role_budgets = get_role_budgets(snapshot)
    if not role_budgets:
        return [group.ordinal for group in get_group_budget(snapshot).get_outdated_units(groups)]
    return [
        group.ordinal
        for group in groups
        if any(replica.identity.role not in role_budgets for replica in group.replicas)
        or any(
            budget.get_outdated_units(group.get_role_replicas(role))
            for role, budget in role_budgets.items()
        )
    ]


def _build_ready_message(groups: Sequence[ServingGroup]) -> str:
    return f"{len(groups)} of {len(groups)} groups are ready{describe_unknown_revisions(groups)}"


def describe_unknown_revisions(groups: Sequence[ServingGroup]) -> str:
    """Return a message suffix that lists the replicas with an unknown revision, or ""."""
    unknown = [r.identity.name for group in groups for r in group.replicas if r.template is None]
    if not unknown:
        return ""
    return f". Never updated, as their revision is unknown: {format_truncated_list(unknown)}"


def _iter_unavailable_causes(
    snapshot: ServingSnapshot, groups: Sequence[ServingGroup]
) -> Iterator[ConditionCause]:
    """Yield every reason why the ModelServing is not available, the most specific first."""
    serving = snapshot.owner.name
    retained = [group for group in groups if not group.deleting]
    replicas = [r for group in retained for r in group.replicas if not r.deleting]
    unready = [p for r in replicas for p in r.pods if not p.ready and not p.terminating]
    if unready:
        unready.sort(key=lambda pod: not pod.diagnosis)
        listed = [_describe_unready_pod(snapshot, pod) for pod in unready[:MAX_LISTED_ITEMS]]
        yield ConditionCause(
            PODS_NOT_READY, f"Not ready: {format_truncated_list(listed, total_count=len(unready))}"
        )

    missing = [
        r.identity._replace(pod_index=pod_index).name
        for r in replicas
        for pod_index in r.missing_indexes
    ]
    missing += [
        f"more {role} pods in {names.format_group_name(serving, group.ordinal)}"
        for group in retained
        for role, target in group.layout.items()
        if sum(not r.surge for r in group.get_role_replicas(role)) < target.replicas
    ]
    if (
        missing_group_count := snapshot.desired_groups - sum(not group.surge for group in groups)
    ) > 0:
        missing.append(f"{missing_group_count} more groups")
    if missing:
        yield ConditionCause(PODS_NOT_CREATED, f"Not created yet: {format_truncated_list(missing)}")

    deleting = [
        names.format_group_name(serving, group.ordinal) for group in groups if group.deleting
    ]
    deleting += [r.identity.name for group in retained for r in group.replicas if r.deleting]
    deleting += [pod.name for replica in replicas for pod in replica.pods if pod.terminating]
    if deleting:
        yield ConditionCause(PODS_TERMINATING, f"Being deleted: {format_truncated_list(deleting)}")

    updating = [
        pod.name for g in retained for r in g.replicas if g.updating or r.updating for pod in r.pods
    ]
    if updating:
        yield ConditionCause(
            GROUPS_UPDATING, f"Being updated in place: {format_truncated_list(updating)}"
        )
    if draining := [p.name for r in replicas for p in r.pods if DRAIN_ANNOTATION in p.annotations]:
        yield ConditionCause(
            PODS_NOT_READY, f"Out of rotation after a drain: {format_truncated_list(draining)}"
        )
    if block_cause := _get_block_cause(groups):
        yield ConditionCause(GROUPS_UPDATING, block_cause.message)
    if _get_outdated_ordinals(snapshot, groups):
        yield ConditionCause(GROUPS_UPDATING, "Pods are still outdated")


def _describe_unready_pod(snapshot: ServingSnapshot, pod: WorkloadPod) -> str:
    diagnosis = pod.diagnosis
    if recovery.awaits_missing_volcano(snapshot, pod):
        diagnosis += ", which is not installed: install it, or set schedulerName: default-scheduler"
    return f"{pod.name} ({diagnosis})" if diagnosis else pod.name
