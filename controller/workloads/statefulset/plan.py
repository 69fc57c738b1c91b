"""The planner: computes the writes that move a set's snapshot toward its spec."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from controller.workloads import drain
from controller.workloads.budget import resolve_max_unavailable
from controller.workloads.statefulset import retention, steps
from controller.workloads.statefulset.actions import Action, CreatePod
from controller.workloads.statefulset.lifecycle import LifecycleState
from controller.workloads.statefulset.rollout import plan_rollout, select_revisions
from controller.workloads.statefulset.snapshot import StatefulSetSnapshot
from controller.workloads.statefulset.stateful_pod import StatefulPod


@dataclass(frozen=True, slots=True)
class StatefulSetPlan:
    steps: tuple[tuple[Action, ...], ...]
    """The writes, grouped by ordinal. Within a group, each depends on those before it."""
    blocked: tuple[str, ...]
    """Why missing pods cannot be created."""
    not_updatable: tuple[str, ...]
    """The pods that InPlaceOnly leaves outdated."""
    requeue_at: float | None
    """The next deadline at which the plan changes without any event."""


def build_plan(snapshot: StatefulSetSnapshot) -> StatefulSetPlan:
    blockers = {
        ordinal: _find_creation_blocker(snapshot, ordinal)
        for ordinal in _iter_creatable_ordinals(snapshot)
    }
    missing = [ordinal for ordinal, blocker in blockers.items() if blocker is None]
    rollout = plan_rollout(snapshot, len(missing))

    actions = {
        m.ordinal: steps.plan_deletion(snapshot, m, reason)
        for m, reason in _iter_removals(snapshot)
    }
    for stateful_pod, change in rollout.selected:
        if change:
            actions[stateful_pod.ordinal] = steps.plan_in_place_update(
                snapshot, stateful_pod, change
            )
        else:
            reason = "marked for deletion" if stateful_pod.marked_for_deletion else "outdated"
            actions[stateful_pod.ordinal] = steps.plan_deletion(snapshot, stateful_pod, reason)

    # Claims come first: a pod must not be deleted while its claims have the wrong owner.
    writes: defaultdict[int, list[Action]] = defaultdict(list)
    for ordinal, ownership in retention.plan_ownership_changes(snapshot):
        writes[ordinal].append(ownership)
    for stateful_pod in snapshot.get_desired_pods():
        if stateful_pod.alive and stateful_pod.pod.phase == "Pending":  # Its claim may be deleted.
            writes[stateful_pod.ordinal] += retention.list_missing_claims(
                snapshot, stateful_pod.ordinal
            )
    for ordinal, stateful_pod in snapshot.pods_by_ordinal.items():
        needs_sync = stateful_pod.alive and ordinal not in actions
        if needs_sync and (action := steps.sync_pod_lifecycle(snapshot, stateful_pod)):
            writes[ordinal].append(action)
    for ordinal, action in actions.items():
        if action:
            writes[ordinal] = [*writes.pop(ordinal, ()), action]
    for ordinal, revision in zip(missing, select_revisions(snapshot, missing), strict=True):
        writes[ordinal] += [
            *retention.list_missing_claims(snapshot, ordinal),
            CreatePod(ordinal, revision),
        ]

    deadlines = (deadline for deadline in _iter_deadlines(snapshot) if deadline > snapshot.now)
    return StatefulSetPlan(
        tuple(tuple(step) for step in writes.values() if step),
        tuple(blocker for blocker in blockers.values() if blocker),
        tuple(stateful_pod.pod.name for stateful_pod in rollout.not_updatable),
        min(deadlines, default=None),
    )


def _iter_creatable_ordinals(snapshot: StatefulSetSnapshot) -> Iterator[int]:
    """Yield the missing ordinals that may be created now, in ascending order."""
    spec, limit = snapshot.spec, snapshot.spec.scale_strategy.max_unavailable
    if spec.is_ordered:
        unavailable_budget = 1
    else:
        unavailable_budget = (
            spec.replicas if limit is None else resolve_max_unavailable(limit, spec.replicas)
        )
    for ordinal in snapshot.desired_ordinals:
        stateful_pod = snapshot.pods_by_ordinal.get(ordinal)
        if stateful_pod is None:
            yield ordinal
        unavailable_budget -= stateful_pod is None or not stateful_pod.available
        if unavailable_budget == 0:
            return


def _find_creation_blocker(snapshot: StatefulSetSnapshot, ordinal: int) -> str | None:
    if conflicting_pod := snapshot.conflicting_pods.get(ordinal):
        if owner := conflicting_pod.owner:
            return f"pod {conflicting_pod.name} belongs to another owner, {owner.kind} {owner.name}"
        cause = "is terminating" if conflicting_pod.terminating else "does not match the selector"
        return f"pod {conflicting_pod.name} has no owner and {cause}"
    if claim := retention.find_terminating_claim(snapshot, ordinal):
        return f"pod {snapshot.get_pod_name(ordinal)} waits for claim {claim.name} to be deleted"
    return None


def _iter_removals(snapshot: StatefulSetSnapshot) -> Iterator[tuple[StatefulPod, str]]:
    desired_pods = snapshot.get_desired_pods()
    for stateful_pod in desired_pods:
        if stateful_pod.pod.uid in snapshot.faults.due_uids:
            yield stateful_pod, f"its phase is {stateful_pod.pod.phase}"
    complete = (
        sum(stateful_pod.available for stateful_pod in desired_pods) == snapshot.spec.replicas
    )
    surplus = snapshot.get_surplus_pods()
    is_removing = any(
        m.pod.terminating or m.state == LifecycleState.PREPARING_DELETE for m in surplus
    )
    for index, stateful_pod in enumerate(surplus):
        is_next = not snapshot.spec.is_ordered or (complete and index == 0 and not is_removing)
        if not stateful_pod.pod.terminating and (
            is_next or stateful_pod.state == LifecycleState.PREPARING_DELETE
        ):
            yield stateful_pod, "its ordinal is no longer desired"


def _iter_deadlines(snapshot: StatefulSetSnapshot) -> Iterator[float]:
    if snapshot.faults.next_due_in:
        yield snapshot.now + snapshot.faults.next_due_in
    min_ready_seconds = snapshot.spec.rolling_update.min_ready_seconds
    for stateful_pod in snapshot.pods_by_ordinal.values():
        if deadline := drain.get_deadline(stateful_pod.pod):
            yield deadline
        if stateful_pod.progress.pending_change:
            yield stateful_pod.progress.grace_deadline
        elif min_ready_seconds and stateful_pod.settled:
            yield stateful_pod.pod.ready_since + min_ready_seconds
