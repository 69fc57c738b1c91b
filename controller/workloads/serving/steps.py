"""Converts a plan to API writes, ordered so that the controller may crash between any two."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from controller.kube.resources import Json
from controller.workloads import history
from controller.workloads.serving import (
    disruption_budgets,
    in_place,
    manifests,
    names,
    pod_groups,
    recovery,
    role_hashes,
    scale_selector,
    startup,
    unit_drain,
)
from controller.workloads.serving.groups import RoleReplica, ServingGroup, get_pod_revision
from controller.workloads.serving.history import build_revision_data, build_role_settings
from controller.workloads.serving.snapshot import ServingChild, ServingSnapshot
from controller.workloads.steps import (
    Chain,
    ChildKind,
    Create,
    Delete,
    DryRunCreate,
    Patch,
    RecordEvent,
    Step,
)
from datastore.workloads.pod_state import DRAIN_ANNOTATION


def build_revision_chain(snapshot: ServingSnapshot, change_cause: str = "") -> Chain:
    """Record the update revision. No rollout starts before that, so a rejection deletes no pod."""
    serving, revision = snapshot.owner.name, snapshot.history.update_revision
    labels = {names.NAME: serving, names.REVISION: revision}
    recording = history.record_revision(
        snapshot.owner,
        snapshot.history.stored.values(),
        f"{serving}-{revision}",
        lambda: (build_revision_data(snapshot.spec.template.roles), labels),
        change_cause,
    )
    return Chain(chain(_build_dry_runs(snapshot), recording))


def _build_dry_runs(snapshot: ServingSnapshot) -> Iterator[Step]:
    """Dry-run one pod of each template in use, if pods exist and the spec's revision is new."""
    stored = snapshot.history.stored
    update = stored.get(snapshot.history.update_revision)
    is_newest = update and all(revision.number <= update.number for revision in stored.values())
    if is_newest or not snapshot.pods or not snapshot.desired_groups:
        return
    for role, template in snapshot.history.update.items():
        for pod_index in range(
            min(template.role.pods_per_replica, 2) if template.role.replicas else 0
        ):
            identity = names.PodIdentity(snapshot.owner.name, 0, role, 0, pod_index)
            yield DryRunCreate(manifests.build_pod(snapshot, identity, template))


def build_chains(
    snapshot: ServingSnapshot, groups: Sequence[ServingGroup], current_revision: str
) -> Iterator[Chain]:
    yield from build_child_chains(snapshot, groups)
    yield Chain(_sync_revisions(snapshot, groups, current_revision))


def build_child_chains(
    snapshot: ServingSnapshot, groups: Sequence[ServingGroup]
) -> Iterator[Chain]:
    """Yield the writes to all children except the ControllerRevisions."""
    budget_steps = disruption_budgets.plan_budget_steps(snapshot, groups)
    yield from (Chain([step]) for step in budget_steps.independent)
    yield Chain(budget_steps.prerequisites, _build_group_chains(snapshot, groups))


def _build_group_chains(
    snapshot: ServingSnapshot, groups: Sequence[ServingGroup]
) -> Iterator[Chain]:
    stored = {pod_group.name: pod_group for pod_group in snapshot.pod_groups}
    needs_leaders = scale_selector.find_common_role(snapshot, groups) is None
    aliases = role_hashes.collect_aliases(snapshot.history, groups)
    # Surge units come first, so that they do not wait behind the deletions that they compensate
    # for. Only a replacement precedes them, or they would use its share of a full quota.
    surging = any(group.surge for group in groups)
    for group in sorted(groups, key=lambda g: surging and bool(g.pods) and not g.surge):
        name = names.format_group_name(snapshot.owner.name, group.ordinal)
        pod_group = stored.pop(name, None)
        if group.deleting:
            removal = chain(
                _delete_unit(group, f"group {name}"), _delete_child("PodGroup", pod_group)
            )
            yield Chain(unit_drain.drain_before(snapshot, group, removal))
            continue
        retained = [replica for replica in group.replicas if not replica.deleting]
        yield Chain(
            _sync_pod_group(snapshot, group, pod_group),
            [Chain(_create_missing_children(snapshot, group, replica)) for replica in retained],
        )
        # A faulty pod whose replica and group are not recreated is replaced individually.
        faulty = (p for r in retained for p in r.pods if p.uid in snapshot.faults.due_uids)
        yield from (Chain([Delete("Pod", pod, "it is faulty")]) for pod in faulty)
        if group.updating:
            yield _build_in_place_chain(snapshot, group, f"group {name}")
        elif snapshot.spec.rollout_strategy.by_role:
            updating = (replica for replica in retained if replica.updating)
            yield from (_build_in_place_chain(snapshot, r, _describe_replica(r)) for r in updating)
        deletions = [
            Chain(unit_drain.drain_before(snapshot, r, _delete_unit(r, _describe_replica(r))))
            for r in group.replicas
            if r.deleting
        ]
        yield Chain(_sync_pod_metadata(snapshot, group, needs_leaders, aliases), deletions)
    for unused in stored.values():
        yield Chain(_delete_child("PodGroup", unused))


def _build_in_place_chain(
    snapshot: ServingSnapshot, unit: ServingGroup | RoleReplica, name: str
) -> Chain:
    return Chain(
        unit_drain.drain_before(snapshot, unit, in_place.build_update_steps(snapshot, unit, name))
    )


def _describe_replica(replica: RoleReplica) -> str:
    return f"{replica.identity.role_id} in group {replica.identity.group_name}"


def _get_surge_annotation(group: ServingGroup, replica: RoleReplica) -> str | None:
    return "serving-group" if group.surge else "role" if replica.surge else None


def _delete_child(kind: ChildKind, child: ServingChild | None) -> Iterator[Step]:
    if child and not child.terminating:
        yield Delete(kind, child)


def _sync_pod_group(
    snapshot: ServingSnapshot, group: ServingGroup, stored: ServingChild | None
) -> Iterator[Step]:
    if not snapshot.gang_scheduled:
        yield from _delete_child("PodGroup", stored)
        return
    desired = pod_groups.build_pod_group(snapshot, group)
    if stored is None:
        yield Create("PodGroup", desired, batch="PodGroup")
    elif patch := pod_groups.build_drift_patch(stored, desired["spec"]):
        yield Patch("PodGroup", stored, patch, "synced with the spec")


def _create_missing_children(
    snapshot: ServingSnapshot, group: ServingGroup, replica: RoleReplica
) -> Iterator[Step]:
    """Create the missing pods, then the Services. So a Service without pods is obsolete."""
    identity, template = replica.identity, replica.template
    for pod_index in replica.missing_indexes:
        assert template, "recovery deletes an incomplete replica that has no template"
        pod_identity = identity._replace(pod_index=pod_index)
        annotation = _get_surge_annotation(group, replica)
        pod = manifests.build_pod(snapshot, pod_identity, template, annotation)
        yield Create("Pod", pod, batch=f"{template.hash} {'worker' if pod_index else 'entry'}")
        if pod_index == 0 and not replica.pods:
            yield RecordEvent("RoleCreating", f"Creating {_describe_replica(replica)}")
    has_workers = template.role.worker_template is not None if template else replica.size > 1
    for service in manifests.build_services(snapshot, identity) if has_workers else ():
        if all(existing.name != service["metadata"]["name"] for existing in replica.services):
            yield Create("Service", service, batch=f"Service {identity.role}")


def _delete_unit(unit: ServingGroup | RoleReplica, name: str) -> Iterator[Step]:
    """Delete the pods and Services of `unit`.

    Entry pods are first, so that the router removes them. Services are last, because draining
    workers use them.
    """
    unit_type = "group" if isinstance(unit, ServingGroup) else "replica"
    replicas = unit.role_replicas
    live = [
        (pod_index, pod, replica)
        for replica in replicas
        for pod_index, pod in replica.pods_by_index.items()
        if not pod.terminating
    ]
    live.sort(key=lambda item: (item[0], item[2].identity))
    if len(live) > 1 and (last := live[-1][1]).annotations.get(names.RETIRING) != unit_type:
        patch = {"metadata": {"annotations": {names.RETIRING: unit_type}}}
        yield Patch("Pod", last, patch, f"its {unit_type} is about to be deleted")
    announced: set[names.PodIdentity] = set()
    for _, pod, replica in live:
        yield Delete("Pod", pod, unit.reason)
        if unit.recreate_reason and not announced:
            yield RecordEvent(
                "InPlaceUpdateFallback", f"Recreating {name}, as {unit.recreate_reason}"
            )
        if replica.identity not in announced:
            announced.add(replica.identity)
            yield RecordEvent("RoleDeleting", f"Deleting {_describe_replica(replica)}")
    for replica in replicas:
        for service in () if replica.pods else replica.services:
            yield from _delete_child("Service", service)


def _sync_pod_metadata(
    snapshot: ServingSnapshot, group: ServingGroup, needs_leader: bool, aliases: dict[str, set[str]]
) -> Iterator[Step]:
    """Update the metadata that is unknown at a pod's creation, or missing on an adopted pod."""
    started_replicas = recovery.build_started_replicas_annotation(snapshot, group)
    leader = scale_selector.select_leader(group) if needs_leader else None
    for replica in group.replicas:
        is_starting = startup.has_starting_pod(replica.pods)
        for pod_index, pod in replica.pods_by_index.items():
            if replica.deleting or pod.terminating:
                continue
            partition_end = (
                "group" if group.ends_partition else "replica" if replica.ends_partition else None
            )
            annotations = {
                names.SURGE: _get_surge_annotation(group, replica),
                names.PARTITION_END: partition_end,
            }
            if snapshot.gang_scheduled and names.VOLCANO_GROUP not in pod.annotations:
                annotations |= replica.identity.volcano_annotations  # Volcano was installed later.
            if not (group.updating or replica.updating):
                annotations[DRAIN_ANNOTATION] = None
                revision = get_pod_revision(pod)
                annotations |= role_hashes.build_annotation(snapshot.history, revision, aliases)
            if is_starting and snapshot.spec.recovery_policy != "None":
                annotations |= startup.build_restart_annotation(pod)
            if pod_index == 0:
                annotations[names.STARTED_REPLICAS] = started_replicas
                if replica.size > 1 and not replica.missing_indexes:
                    annotations[names.COMPLETE] = "true"
            labels = {names.GROUP_LEADER: "true"} if pod is leader else {}
            changes = {
                "annotations": _diff_metadata(pod.annotations, annotations),
                "labels": _diff_metadata(pod.labels, labels),
            }
            if any(changes.values()):
                changed_keys = ", ".join(name for part in changes.values() for name in part)
                yield Patch("Pod", pod, {"metadata": changes}, f"set {changed_keys}")


def _diff_metadata(stored: Mapping[str, str], desired: Mapping[str, str | None]) -> Json:
    return {name: value for name, value in desired.items() if stored.get(name) != value}


def _sync_revisions(
    snapshot: ServingSnapshot, groups: Sequence[ServingGroup], current_revision: str
) -> Iterator[Step]:
    serving_history = snapshot.history
    used = {serving_history.update_revision, current_revision, snapshot.current_revision}
    used.update(pod.labels.get(names.REVISION, "") for pod in snapshot.pods)
    used.update(r.template.revision for group in groups for r in group.replicas if r.template)
    for name, revision in serving_history.stored.items():
        if name in used and (counts := serving_history.build_replica_counts(name)):
            patch = {"metadata": {"annotations": {names.ROLE_REPLICAS: counts}}}
            yield Patch("ControllerRevision", revision, patch, f"its roles have {counts} replicas")
        settings = {
            names.ROLE_SETTINGS: build_role_settings(revision, snapshot.spec.template.roles)
        }
        if name in used and (changes := _diff_metadata(revision.annotations, settings)):
            patch = {"metadata": {"annotations": changes}}
            yield Patch("ControllerRevision", revision, patch, "recorded the role settings")
    used.add(snapshot.persisted_status.get("stableRevision", ""))
    retained_names = {
        revision.name for name, revision in serving_history.stored.items() if name in used
    }
    yield from history.prune_revisions(
        serving_history.stored.values(), retained_names, snapshot.spec.revision_history_limit
    )
