"""Partitions a ModelServing's pods into groups and role replicas, and derives their states."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from controller.runtime.conditions import ConditionCause
from controller.workloads.pods import WorkloadPod
from controller.workloads.serving import names
from controller.workloads.serving.history import RoleTemplate, ServingHistory
from controller.workloads.serving.names import PodIdentity
from controller.workloads.serving.snapshot import ServingChild, ServingSnapshot
from controller.workloads.serving.update_state import get_active_update
from datastore.workloads.pod_state import DRAIN_ANNOTATION
from datastore.workloads.serving_role import MAX_WORKERS


@dataclass(frozen=True, kw_only=True)
class _UnitState:
    """The observed, and then the planned, state of a group or a role replica."""

    outdated: bool = False
    deleting: bool = False
    updating: bool = False
    """Being updated in place. The unit is outdated and not ready until that completes."""
    surge: bool = False
    ends_partition: bool = False
    reason: str = ""
    """Why the plan deletes the unit."""
    recreate_reason: str = ""
    """Why the plan recreates a unit that should have been updated in place."""


@dataclass(frozen=True)
class RoleReplica(_UnitState):
    """An entry pod and its workers. A planned replica that is not created yet has no pods."""

    identity: PodIdentity
    template: RoleTemplate | None
    """None if its revision cannot be resolved."""
    size: int
    pods_by_index: Mapping[int, WorkloadPod] = field(default_factory=dict)
    services: tuple[ServingChild, ...] = ()

    @property
    def ordinal(self) -> int:
        return self.identity.replica

    @cached_property
    def pods(self) -> list[WorkloadPod]:
        return [self.pods_by_index[pod_index] for pod_index in sorted(self.pods_by_index)]

    @property
    def role_replicas(self) -> tuple[RoleReplica, ...]:
        return (self,)

    @cached_property
    def missing_indexes(self) -> list[int]:
        return [pod_index for pod_index in range(self.size) if pod_index not in self.pods_by_index]

    @cached_property
    def ready(self) -> bool:
        draining = any(DRAIN_ANNOTATION in pod.annotations for pod in self.pods)
        is_settled = not (self.deleting or self.updating or self.missing_indexes or draining)
        return is_settled and all(pod.ready for pod in self.pods)


@dataclass(frozen=True, slots=True)
class RoleTarget:
    """The desired replica count of a role in a group, and the template for new replicas."""

    replicas: int
    template: RoleTemplate | None


@dataclass(frozen=True)
class ServingGroup(_UnitState):
    ordinal: int
    layout: Mapping[str, RoleTarget]
    replicas: tuple[RoleReplica, ...] = ()
    block_causes: tuple[ConditionCause, ...] = ()
    """Why role coordination blocks some of its roles."""

    @property
    def size(self) -> int:
        return sum(replica.size for replica in self.replicas)

    @property
    def role_replicas(self) -> tuple[RoleReplica, ...]:
        return self.replicas

    def get_role_replicas(self, role: str) -> list[RoleReplica]:
        return [replica for replica in self.replicas if replica.identity.role == role]

    @cached_property
    def pods(self) -> list[WorkloadPod]:
        return [pod for replica in self.replicas for pod in replica.pods]

    @cached_property
    def ready(self) -> bool:
        if self.deleting or self.updating:
            return False
        desired = Counter({role: target.replicas for role, target in self.layout.items()})
        ready = Counter(replica.identity.role for replica in self.replicas if replica.ready)
        if any(replica.surge for replica in self.replicas):
            return ready >= desired
        return ready == desired and ready.total() == len(self.replicas)


def build_layout(
    templates: Mapping[str, RoleTemplate], history: ServingHistory
) -> dict[str, RoleTarget]:
    """Pair `templates` with the spec's replica counts, which apply at once even to an old group."""
    return {
        role: RoleTarget(history.update.get(role, template).role.replicas, template)
        for role, template in templates.items()
    }


def get_most_common_revision(revisions: Iterable[str]) -> str:
    counts = Counter(revision for revision in revisions if revision)
    return min(counts, key=lambda revision: (-counts[revision], revision), default="")


def get_pod_revision(pod: WorkloadPod) -> str:
    return pod.labels.get(names.REVISION, "")


def observe_groups(snapshot: ServingSnapshot) -> list[ServingGroup]:
    """Return the existing groups, sorted by ordinal.

    A PodGroup without pods counts as a group only while it is terminating.
    """
    serving = snapshot.owner.name
    pods_by_replica: dict[int, dict[PodIdentity, dict[int, WorkloadPod]]] = defaultdict(dict)
    for pod in snapshot.pods:
        if identity := PodIdentity.parse(serving, pod.name):
            pods_by_replica[identity.group].setdefault(identity._replace(pod_index=0), {})[
                identity.pod_index
            ] = pod
    services: dict[PodIdentity, tuple[ServingChild, ...]] = {}
    for service in snapshot.services:
        if identity := PodIdentity.parse(serving, service.name) or PodIdentity.parse(
            serving, service.entry_pod_name
        ):
            services[identity] = (*services.get(identity, ()), service)
            pods_by_replica[identity.group].setdefault(identity, {})
    for pod_group in snapshot.pod_groups:
        ordinal = names.parse_group_ordinal(serving, pod_group.name)
        if pod_group.terminating and ordinal is not None:
            pods_by_replica.setdefault(ordinal, {})
    return [
        _build_group(snapshot, ordinal, pods_by_replica[ordinal], services)
        for ordinal in sorted(pods_by_replica)
    ]


def _build_group(
    snapshot: ServingSnapshot,
    ordinal: int,
    pods_by_replica: Mapping[PodIdentity, Mapping[int, WorkloadPod]],
    services: Mapping[PodIdentity, tuple[ServingChild, ...]],
) -> ServingGroup:
    history = snapshot.history
    pods = [pod for replica in pods_by_replica.values() for pod in replica.values()]
    revision = get_most_common_revision(map(get_pod_revision, pods))
    replicas = tuple(
        _build_replica(
            history, identity, pods_by_replica[identity], services.get(identity, ()), revision
        )
        for identity in sorted(pods_by_replica)
    )
    outdated = any(replica.outdated for replica in replicas)
    layout = build_layout(history.update, history)
    by_role = snapshot.spec.rollout_strategy.by_role
    if not by_role:
        outdated = outdated or _is_missing_role(history, replicas)
        if outdated:
            layout = _build_outdated_layout(history, revision, replicas)
    return ServingGroup(
        ordinal,
        layout,
        replicas,
        outdated=outdated,
        deleting=_is_deleting(pods, "group"),
        updating=not by_role and any(replica.updating for replica in replicas),
        surge=any(pod.annotations.get(names.SURGE) == "serving-group" for pod in pods),
        ends_partition=any(pod.annotations.get(names.PARTITION_END) == "group" for pod in pods),
    )


def _build_replica(
    history: ServingHistory,
    identity: PodIdentity,
    pods_by_index: Mapping[int, WorkloadPod],
    services: tuple[ServingChild, ...],
    group_revision: str,
) -> RoleReplica:
    pods = [pods_by_index[pod_index] for pod_index in sorted(pods_by_index)]
    templates = [
        t for pod in pods if (t := get_pod_template(history, identity.role, pod, group_revision))
    ]
    updating = any(map(get_active_update, pods))
    if templates:
        size = templates[0].role.pods_per_replica
    else:
        declared_size = (pods[0].group_size or 0) if pods else 0
        size = min(max(declared_size, max(pods_by_index, default=0) + 1), 1 + MAX_WORKERS)
    return RoleReplica(
        identity,
        templates[0] if templates else None,
        size,
        pods_by_index,
        services,
        outdated=updating
        or identity.role not in history.update
        or any(map(history.is_outdated, templates)),
        updating=updating,
        surge=any(pod.annotations.get(names.SURGE) == "role" for pod in pods),
        ends_partition=any(pod.annotations.get(names.PARTITION_END) == "replica" for pod in pods),
        deleting=_is_deleting(pods, "replica"),
    )


def get_pod_template(
    history: ServingHistory, role: str, pod: WorkloadPod, group_revision: str = ""
) -> RoleTemplate | None:
    """Return the template that the labels of `pod` identify."""
    update, revision = history.update.get(role), get_pod_revision(pod) or group_revision
    if update and pod.labels.get(names.ROLE_HASH) == update.hash:
        return update if revision in ("", update.revision) else replace(update, revision=revision)
    return history.get_roles(revision).get(role)


def _is_deleting(pods: list[WorkloadPod], unit: str) -> bool:
    return all(pod.terminating for pod in pods) or any(
        pod.annotations.get(names.RETIRING) == unit for pod in pods
    )


def _is_missing_role(history: ServingHistory, replicas: tuple[RoleReplica, ...]) -> bool:
    """Whether the spec has a role that is neither in `replicas` nor in their revisions."""
    if any(replica.template is None for replica in replicas if replica.pods):
        return False
    templates = [replica.template for replica in replicas if replica.template]
    hashes = {template.hash for template in templates}
    for revision in {template.revision for template in templates}:
        if not (roles := history.get_roles(revision)):
            return False
        hashes.update(template.hash for template in roles.values())
    return bool(templates) and any(t.hash not in hashes for t in history.update.values())


def _build_outdated_layout(
    history: ServingHistory, revision: str, replicas: tuple[RoleReplica, ...]
) -> dict[str, RoleTarget]:
    """Build the layout of an outdated group, repaired and scaled from old templates."""
    templates = dict(history.get_roles(revision))
    for replica in reversed(replicas):
        role = replica.identity.role
        if template := replica.template or templates.get(role) or history.update.get(role):
            templates[role] = template
    unresolved_counts = Counter(
        r.identity.role for r in replicas if r.identity.role not in templates
    )
    return build_layout(templates, history) | {
        role: RoleTarget(count, None) for role, count in unresolved_counts.items()
    }
