"""Builds a set's status. A failure condition is present only while the failure lasts."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from controller.runtime.conditions import MAX_LISTED_ITEMS, Condition, Status, format_truncated_list
from controller.workloads import progress
from controller.workloads.executor import NAME_IN_USE, StepFailure
from controller.workloads.pods import WorkloadPod
from controller.workloads.reconciler import build_ignored_fields_conditions
from controller.workloads.statefulset.lifecycle import LifecycleState
from controller.workloads.statefulset.plan import StatefulSetPlan
from controller.workloads.statefulset.snapshot import StatefulSetSnapshot
from controller.workloads.statefulset.stateful_pod import StatefulPod

AVAILABLE = "Available"
FAILED_CREATE = "FailedCreatePod"
FAILED_UPDATE = "FailedUpdatePod"

ALL_AVAILABLE = "AllPodsAvailable"
NOT_AVAILABLE = "PodsNotAvailable"
NO_REPLICAS = "NoReplicas"
REQUEST_FAILED = "RequestFailed"
NOT_IN_PLACE = "InPlaceNotPossible"


def build_status(
    snapshot: StatefulSetSnapshot, plan: StatefulSetPlan, failures: Sequence[StepFailure] = ()
) -> Status:
    pods, history = snapshot.pods_by_ordinal.values(), snapshot.history
    retained = [stateful_pod for stateful_pod in pods if not stateful_pod.pod.terminating]
    updated = [pod for pod in retained if pod.revision == history.update_revision]
    # NameInUse means that the cache is stale. The next plan sees the conflicting pod.
    reported_failures = [failure for failure in failures if failure.reason != NAME_IN_USE]
    failure_conditions = tuple(_build_failure_conditions(plan, reported_failures))
    available, spec = _build_available_condition(snapshot, failure_conditions), snapshot.spec
    rollout_state = _get_rollout_state(snapshot, updated, available)
    rollout = progress.track_progress(rollout_state, snapshot.persisted_status, snapshot.now)
    backing_off = () if rollout_state.settled else snapshot.faults.build_conditions()
    cause = (
        _describe_stall(snapshot, (*backing_off, *failure_conditions), available) if rollout else ""
    )
    return Status(
        (
            available,
            *failure_conditions,
            *backing_off,
            *progress.build_conditions(
                rollout, spec.progress_deadline_seconds, snapshot.now, cause
            ),
            *build_ignored_fields_conditions(spec.find_ignored_fields()),
        ),
        {
            "replicas": len(pods),
            "readyReplicas": sum(stateful_pod.pod.ready for stateful_pod in pods),
            "availableReplicas": sum(stateful_pod.available for stateful_pod in pods),
            "currentReplicas": sum(
                stateful_pod.revision == snapshot.current_revision for stateful_pod in retained
            ),
            "updatedReplicas": len(updated),
            "updatedReadyReplicas": sum(stateful_pod.settled for stateful_pod in updated),
            "updatedAvailableReplicas": sum(stateful_pod.available for stateful_pod in updated),
            "currentRevision": snapshot.current_revision,
            "stableRevision": snapshot.stable_revision or None,
            "updateRevision": history.update_revision,
            "collisionCount": history.collision_count,
            "labelSelector": str(spec.selector),
            "rollout": rollout,
        },
    )


def build_halted_status(
    reason: str, message: str, pods: Collection[WorkloadPod], persisted_status: Mapping[str, object]
) -> Status:
    """Build the status of a set that gets no plan. Its pods are only counted."""
    counts = {"replicas": len(pods), "readyReplicas": sum(pod.ready for pod in pods)}
    return Status((Condition(AVAILABLE, False, reason, message),), {**persisted_status, **counts})


def _get_rollout_state(
    snapshot: StatefulSetSnapshot, updated: Sequence[StatefulPod], available: Condition
) -> progress.RolloutState:
    spec, update = snapshot.spec, snapshot.history.update_revision
    outdated = False
    if len(updated) < len(snapshot.pods_by_ordinal) and spec.update_strategy.type != "OnDelete":
        partition, pods_by_ordinal = spec.rolling_update.partition, snapshot.pods_by_ordinal
        if spec.rolling_update.unordered_update:
            outdated = sum(m.revision != update for m in snapshot.get_desired_pods()) > partition
        else:
            unprotected = snapshot.desired_ordinals[partition:]
            outdated = any(
                n in pods_by_ordinal and pods_by_ordinal[n].revision != update for n in unprotected
            )
    scaled = len(snapshot.pods_by_ordinal) == spec.replicas and bool(
        available.status or not spec.replicas
    )
    return progress.RolloutState(
        update,
        snapshot.generation,
        sum(stateful_pod.available for stateful_pod in updated),
        outdated,
        settled=scaled and not outdated,
        stable=snapshot.stable_revision == update,
        paused=spec.rolling_update.paused,
    )


def _describe_stall(
    snapshot: StatefulSetSnapshot, failure_conditions: Sequence[Condition], available: Condition
) -> str:
    if failure_conditions:
        return failure_conditions[0].message
    if not available.status and snapshot.desired_ordinals:
        return available.message
    surplus = [f"{m.pod.name} ({_describe_unavailability(m)})" for m in snapshot.get_surplus_pods()]
    if surplus:
        return f"Still to be removed: {format_truncated_list(surplus)}"
    return "Pods are still outdated"


def _build_failure_conditions(
    plan: StatefulSetPlan, failures: Sequence[StepFailure]
) -> Iterator[Condition]:
    creates = [str(failure) for failure in failures if failure.is_create]
    updates = [str(failure) for failure in failures if not failure.is_create]
    if creates:
        yield Condition(FAILED_CREATE, True, REQUEST_FAILED, format_truncated_list(creates, "; "))
    elif plan.blocked:
        yield Condition(FAILED_CREATE, True, NAME_IN_USE, format_truncated_list(plan.blocked, "; "))
    if updates:
        yield Condition(FAILED_UPDATE, True, REQUEST_FAILED, format_truncated_list(updates, "; "))
    elif plan.not_updatable:
        message = (
            f"InPlaceOnly leaves {format_truncated_list(plan.not_updatable)} outdated:"
            " more than metadata and "
            "container images would have to change, or the pod's revision is unknown"
        )
        yield Condition(FAILED_UPDATE, True, NOT_IN_PLACE, message)


def _build_available_condition(
    snapshot: StatefulSetSnapshot, failure_conditions: Sequence[Condition]
) -> Condition:
    if not snapshot.desired_ordinals:
        return Condition(AVAILABLE, False, NO_REPLICAS, "spec.replicas is 0")
    for condition in failure_conditions:
        if condition.type == FAILED_CREATE:
            return Condition(AVAILABLE, False, FAILED_CREATE, condition.message)
    unavailable = [
        (not (stateful_pod and stateful_pod.pod.problem), ordinal, stateful_pod)
        for ordinal in snapshot.desired_ordinals
        if not ((stateful_pod := snapshot.pods_by_ordinal.get(ordinal)) and stateful_pod.available)
    ]
    if unavailable:
        unavailable.sort(key=lambda entry: entry[0])  # Pods with a known cause come first.
        descriptions = [
            f"{snapshot.get_pod_name(n)} ({_describe_unavailability(m)})"
            for _, n, m in unavailable[:MAX_LISTED_ITEMS]
        ]
        message = (
            f"Not available: {format_truncated_list(descriptions, total_count=len(unavailable))}"
        )
        return Condition(AVAILABLE, False, NOT_AVAILABLE, message)
    return Condition(AVAILABLE, True, ALL_AVAILABLE, "Every desired pod is available")


def _describe_unavailability(stateful_pod: StatefulPod | None) -> str:
    if stateful_pod is None:
        return "not created yet"
    if stateful_pod.pod.terminating:
        return "terminating"
    if diagnosis := stateful_pod.pod.diagnosis:
        return diagnosis
    if stateful_pod.state != LifecycleState.NORMAL:
        return stateful_pod.state
    return "ready for less than minReadySeconds" if stateful_pod.settled else "not ready"
