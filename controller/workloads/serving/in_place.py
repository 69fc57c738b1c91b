"""Updates a unit in place: first the images of all its pods, and then their labels.

A pod whose own images are unchanged is annotated too, so that an entry pod leaves rotation while
its workers restart. The kubelet runs a container's preStop hook before it restarts it, which drains
the pod.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from controller.kube.resources import Json
from controller.workloads import in_place
from controller.workloads.pods import WorkloadPod
from controller.workloads.serving import names, role_hashes
from controller.workloads.serving.groups import (
    RoleReplica,
    ServingGroup,
    get_pod_revision,
    get_pod_template,
)
from controller.workloads.serving.history import RoleTemplate
from controller.workloads.serving.snapshot import ServingSnapshot
from controller.workloads.serving.update_state import (
    InPlaceUpdateState,
    get_active_update,
    get_update_state,
)
from controller.workloads.steps import Patch, RecordEvent, Step
from datastore.workloads.serving_role import PodTemplate

TIMEOUT = "InPlaceUpdateTimeout"


class _PodUpdate(NamedTuple):
    pod: WorkloadPod
    pod_index: int
    source: RoleTemplate | None
    target: RoleTemplate | None


def _get_retained_replicas(unit: ServingGroup | RoleReplica) -> Sequence[RoleReplica]:
    if isinstance(unit, ServingGroup):
        return [replica for replica in unit.replicas if not replica.deleting]
    return [unit]


def _list_pod_updates(
    snapshot: ServingSnapshot, unit: ServingGroup | RoleReplica
) -> list[_PodUpdate]:
    history = snapshot.history
    return [
        _PodUpdate(pod, index, get_pod_template(history, role, pod), history.update.get(role))
        for replica in _get_retained_replicas(unit)
        for role in [replica.identity.role]
        for index, pod in replica.pods_by_index.items()
        if not pod.terminating
    ]


def find_recreate_reason(snapshot: ServingSnapshot, unit: ServingGroup | RoleReplica) -> str:
    """Return why the outdated `unit` must be recreated, or "" if it can be updated in place."""
    history, updates = snapshot.history, _list_pod_updates(snapshot, unit)
    if isinstance(unit, ServingGroup) and unit.layout.keys() != history.update.keys():
        return "a role is added or removed"
    if not updates:
        return "it has no pod to update"
    for pod, index, source, target in updates:
        if source is None or target is None:
            return f"the revision of pod {pod.name} is unknown"
        if pod.finished:
            return f"pod {pod.name} has ended"
        if source.hash != target.hash:
            if source.role.pods_per_replica != target.role.pods_per_replica:
                return "workerReplicas changes"
            old, new = source.role.get_pod_template(index), target.role.get_pod_template(index)
            if cause := _find_incompatibility(pod, old, new):
                return cause
    patched = any(
        (state := get_active_update(update.pod)) and _is_superseded(snapshot, state)
        for update in updates
    )
    if patched and not any(
        update.source and history.is_outdated(update.source) for update in updates
    ):
        return "its unfinished update was undone"
    return ""


def _is_superseded(snapshot: ServingSnapshot, state: InPlaceUpdateState) -> bool:
    return bool(state.images) and state.revision != snapshot.history.update_revision


def _find_incompatibility(pod: WorkloadPod, old: PodTemplate, new: PodTemplate) -> str:
    before, after = (
        template.metadata.model_dump(exclude_defaults=True) if template.metadata else {}
        for template in (old, new)
    )
    images = in_place.get_images(new.spec)
    if before != after or in_place.get_immutable_spec(old.spec) != in_place.get_immutable_spec(
        new.spec
    ):
        return "more than the containers' images changes"
    if not all(images.values()) or not images.keys() <= {
        container.name for container in pod.containers
    }:
        return f"the containers of pod {pod.name} are not those of its template"
    has_container_policy = any(
        container.get("restartPolicy") for container in new.spec["containers"]
    )
    if has_container_policy or (new.spec.get("restartPolicy") or "Always") != "Always":
        return "the pod's restartPolicy is not Always, or a container has its own"
    return ""


def build_update_steps(
    snapshot: ServingSnapshot, unit: ServingGroup | RoleReplica, name: str
) -> Iterator[Step]:
    """Yield the next stage for a `unit` that is `updating` and has no reason to be recreated."""
    updates, revision = _list_pod_updates(snapshot, unit), snapshot.history.update_revision
    if unstarted := [update for update in updates if _get_target_revision(update.pod) != revision]:
        # Entry pods are patched first, so that the router removes them.
        for update in sorted(unstarted, key=lambda update: update.pod_index):
            yield _build_start_patch(snapshot, update)
        yield RecordEvent("InPlaceUpdateStarted", f"Updating {name} in place to {revision}")
        return
    states = [(update, state) for update in updates if (state := get_active_update(update.pod))]
    has_all_pods = not any(replica.missing_indexes for replica in _get_retained_replicas(unit))
    if has_all_pods and all(update.pod.ready and runs_new_images(update.pod) for update in updates):
        for update, state in sorted(states, key=lambda pair: -pair[0].pod_index):
            yield _build_finish_patch(snapshot, update, state)
        if states:
            yield RecordEvent("InPlaceUpdateCompleted", f"Updated {name} in place to {revision}")
        return
    seconds = snapshot.spec.rollout_strategy.progress_deadline_seconds
    for (pod, *_), state in states:
        if _get_deadline(snapshot, pod) <= snapshot.now:
            metadata = {"annotations": replace(state, timed_out=True).to_annotation()}
            yield _build_pod_patch(pod, metadata, "in-place update timed out")
            cause = pod.diagnosis or "not ready"
            message = f"Pod {pod.name} is not ready on its new image after {seconds} s: {cause}"
            yield RecordEvent(TIMEOUT, message, "Warning")


def runs_new_images(pod: WorkloadPod) -> bool:
    state = get_active_update(pod)
    return not (
        state and in_place.find_pending_containers(pod, state.last_container_statuses or {})
    )


def get_next_deadline(snapshot: ServingSnapshot) -> float:
    deadlines = (_get_deadline(snapshot, pod) for pod in snapshot.pods)
    return min((deadline for deadline in deadlines if deadline > snapshot.now), default=math.inf)


def _get_deadline(snapshot: ServingSnapshot, pod: WorkloadPod) -> float:
    state = get_active_update(pod)
    if state is None or state.timed_out or (pod.ready and runs_new_images(pod)):
        return math.inf
    return state.started_at.timestamp() + snapshot.spec.rollout_strategy.progress_deadline_seconds


def _get_target_revision(pod: WorkloadPod) -> str:
    state = get_active_update(pod)
    return state.revision if state else get_pod_revision(pod)


def _build_start_patch(snapshot: ServingSnapshot, update: _PodUpdate) -> Patch:
    pod, index, source, target = update
    assert source, "a pod with an unknown revision is recreated"
    assert target, "a pod of a removed role is deleted"
    active, last_state = get_active_update(pod), get_update_state(pod)
    requested_images = active.images if active else {}
    # Templates are compared with each other, as a webhook may have rewritten the pod's images.
    source_images = in_place.get_images(source.role.get_pod_template(index).spec) | requested_images
    target_images = in_place.get_images(target.role.get_pod_template(index).spec)
    live_images = {container.name: container.image for container in pod.containers}
    changed = {name: image for name, image in target_images.items() if image != source_images[name]}
    images = {name: image for name, image in changed.items() if image != live_images[name]}

    expected_restarts = dict(last_state.expected if last_state else {})
    for name in {*pod.restarts, *images}:
        restart_count = max(expected_restarts.get(name, 0), pod.restarts.get(name, 0))
        expected_restarts[name] = restart_count + (name in images)
    last_statuses = (active and active.last_container_statuses) or {}
    pending = in_place.find_pending_containers(pod, last_statuses)
    state = InPlaceUpdateState(
        target.revision,
        datetime.fromtimestamp(snapshot.now, UTC),
        requested_images | changed,
        in_place.record_container_statuses(pod, pending, images),
        expected_restarts,
    )
    if active and not images:
        state = replace(state, started_at=active.started_at, timed_out=active.timed_out)
    reason = (
        ", ".join(f"{name} gets {image}" for name, image in images.items()) or "its unit restarts"
    )
    return _build_pod_patch(
        pod, {"annotations": state.to_annotation()}, reason, in_place.build_images_patch(images)
    )


def _build_finish_patch(
    snapshot: ServingSnapshot, update: _PodUpdate, state: InPlaceUpdateState
) -> Patch:
    pod, target = update.pod, update.target
    assert target, "a pod of a removed role is deleted"
    final_state = InPlaceUpdateState(
        state.revision, state.started_at, expected=dict(pod.restarts), done=True
    )
    labels = {names.REVISION: target.revision, names.ROLE_HASH: target.hash}
    hashes = role_hashes.build_annotation(snapshot.history, target.revision)
    metadata = {"labels": labels, "annotations": final_state.to_annotation() | hashes}
    return _build_pod_patch(pod, metadata, f"it runs revision {target.revision}")


def _build_pod_patch(
    pod: WorkloadPod, metadata: Json, reason: str, spec: Json | None = None
) -> Patch:
    """Build a patch that fails if `pod` has changed since its container statuses were recorded."""
    patch = {"metadata": metadata | {"resourceVersion": pod.resource_version}} | (spec or {})
    return Patch("Pod", pod, patch, reason, "strategic")
