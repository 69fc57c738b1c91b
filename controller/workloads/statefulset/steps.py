"""Selects the next write to one pod.

A pod gets one write per plan, and the next plan observes its effect. So a crash between two writes
loses nothing, and a grace period cannot start before the readiness gate is False.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from controller.runtime.conditions import format_timestamp
from controller.workloads import drain
from controller.workloads.statefulset import in_place, lifecycle
from controller.workloads.statefulset.actions import Action, DeletePod, PatchPod, SetGates
from controller.workloads.statefulset.in_place import InPlaceChange
from controller.workloads.statefulset.lifecycle import TIMESTAMP_ANNOTATION, LifecycleState
from controller.workloads.statefulset.snapshot import StatefulSetSnapshot
from controller.workloads.statefulset.stateful_pod import StatefulPod
from datastore.workloads.pod_state import DRAIN_ANNOTATION, STATE_LABEL
from datastore.workloads.statefulset import REVISION_LABEL


def plan_deletion(
    snapshot: StatefulSetSnapshot, stateful_pod: StatefulPod, reason: str
) -> Action | None:
    if lifecycle.matches_any_handler(snapshot.spec.lifecycle.pre_delete, stateful_pod.pod):
        return _wait_for_hook(snapshot, stateful_pod, LifecycleState.PREPARING_DELETE)
    template = snapshot.history.templates.get(stateful_pod.revision)
    container_names = template.images if template else [c.name for c in stateful_pod.pod.containers]
    if seconds := _get_drain_seconds(snapshot, stateful_pod, container_names):
        if (deadline := drain.get_deadline(stateful_pod.pod)) is None:
            patch = PatchPod(stateful_pod.pod, {}, drain.build_annotation(seconds, snapshot.now))
            return _add_state_transition(patch, LifecycleState.PREPARING_DELETE, snapshot.now)
        if deadline > snapshot.now:
            return None
    return DeletePod(stateful_pod.pod, reason)


def _get_drain_seconds(
    snapshot: StatefulSetSnapshot, stateful_pod: StatefulPod, container_names: Collection[str]
) -> int:
    """Return how long the controller must drain the pod, or 0 if the kubelet will."""
    is_missing_hook = drain.is_missing_pre_stop_hook(stateful_pod.pod, container_names)
    return snapshot.spec.drain_seconds if is_missing_hook else 0


def plan_in_place_update(
    snapshot: StatefulSetSnapshot, stateful_pod: StatefulPod, change: InPlaceChange
) -> Action | None:
    pod, progress = stateful_pod.pod, stateful_pod.progress
    hook = snapshot.spec.lifecycle.in_place_update
    in_service = stateful_pod.state not in (
        LifecycleState.PREPARING_NORMAL,
        LifecycleState.UPDATING,
    )
    if in_service and lifecycle.matches_any_handler(hook, pod):
        return _wait_for_hook(snapshot, stateful_pod, LifecycleState.PREPARING_UPDATE)
    change = progress.merge_pending_change(pod, change)
    if change.container_images and pod.gates.get(in_place.GATE, False) is not False:
        return SetGates(pod, {in_place.GATE: False}, "StartInPlaceUpdate")
    grace_seconds = max(
        snapshot.spec.rolling_update.in_place_update_strategy.grace_period_seconds,
        _get_drain_seconds(snapshot, stateful_pod, change.container_images),
    )
    if change.container_images and grace_seconds:
        annotations = progress.build_grace_annotations(change, grace_seconds, snapshot.now)
        patch = PatchPod(pod, {REVISION_LABEL: change.revision}, annotations)
    else:
        patch = _apply_change(snapshot, stateful_pod, change)
    return (
        _add_state_transition(patch, LifecycleState.UPDATING, snapshot.now) if in_service else patch
    )


def sync_pod_lifecycle(snapshot: StatefulSetSnapshot, stateful_pod: StatefulPod) -> Action | None:
    """Finish the pod's current update, or revert preparations that are no longer needed."""
    progress = stateful_pod.progress
    gates = _diff_lifecycle_gates(snapshot, stateful_pod)
    if not progress.active and not stateful_pod.pod.gates.get(in_place.GATE, True):
        gates[in_place.GATE] = True
    if gates:
        return SetGates(stateful_pod.pod, gates, stateful_pod.state)
    if progress.pending_change and progress.grace_deadline <= snapshot.now:
        return _apply_change(snapshot, stateful_pod, progress.pending_change)
    if progress.active and stateful_pod.state == LifecycleState.UPDATING:
        return None
    state = lifecycle.get_idle_state(snapshot.spec.lifecycle, stateful_pod.pod)
    if state == stateful_pod.state:
        return None
    return _build_state_patch(stateful_pod, state, snapshot.now)


def _apply_change(
    snapshot: StatefulSetSnapshot, stateful_pod: StatefulPod, change: InPlaceChange
) -> PatchPod:
    applied = stateful_pod.progress.build_apply_annotations(stateful_pod.pod, change, snapshot.now)
    return PatchPod(
        stateful_pod.pod,
        {**change.labels, REVISION_LABEL: change.revision or stateful_pod.revision},
        {**change.annotations, **applied},
        change.finalizers,
        change.container_images,
        change.revision,
    )


def _wait_for_hook(
    snapshot: StatefulSetSnapshot, stateful_pod: StatefulPod, state: LifecycleState
) -> Action | None:
    if stateful_pod.state != state:
        return _build_state_patch(stateful_pod, state, snapshot.now)
    gates = _diff_lifecycle_gates(snapshot, stateful_pod)
    return SetGates(stateful_pod.pod, gates, state) if gates else None


def _diff_lifecycle_gates(
    snapshot: StatefulSetSnapshot, stateful_pod: StatefulPod
) -> dict[str, bool]:
    """Return the lifecycle gates that differ from what the pod's state requires."""
    gates: Mapping[str, bool | None] = stateful_pod.pod.gates
    is_open = lifecycle.is_gate_open(snapshot.spec.lifecycle, stateful_pod.state)
    return {gate: is_open for gate in lifecycle.GATES if gates.get(gate, is_open) != is_open}


def _build_state_patch(stateful_pod: StatefulPod, state: LifecycleState, now: float) -> PatchPod:
    return _add_state_transition(PatchPod(stateful_pod.pod, {}, {}), state, now)


def _add_state_transition(patch: PatchPod, state: LifecycleState, now: float) -> PatchPod:
    annotations = {**patch.annotations, TIMESTAMP_ANNOTATION: format_timestamp(now)}
    if state != LifecycleState.PREPARING_DELETE and DRAIN_ANNOTATION in patch.pod.annotations:
        annotations[DRAIN_ANNOTATION] = None
    return replace(patch, labels={**patch.labels, STATE_LABEL: state}, annotations=annotations)
