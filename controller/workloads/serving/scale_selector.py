"""The selector in `status.labelSelector`. An autoscaler needs it to match one pod in each group."""

from collections.abc import Sequence

from controller.workloads.pods import WorkloadPod
from controller.workloads.serving import names
from controller.workloads.serving.groups import ServingGroup
from controller.workloads.serving.snapshot import ServingSnapshot


def find_common_role(snapshot: ServingSnapshot, groups: Sequence[ServingGroup]) -> str | None:
    """Return the first role, or None if a scale-down has removed its replica 0 from some group."""
    role = snapshot.spec.template.roles[0].name
    retained = (group for group in groups if not group.deleting)
    is_common = all(any(r.ordinal == 0 for r in g.get_role_replicas(role)) for g in retained)
    return role if is_common else None


def build_label_selector(snapshot: ServingSnapshot, groups: Sequence[ServingGroup]) -> str:
    terms = {names.NAME: snapshot.owner.name, names.ENTRY: "true"}
    if role := find_common_role(snapshot, groups):
        terms |= {names.ROLE: role, names.ROLE_ID: f"{role}-0"}
    else:
        terms[names.GROUP_LEADER] = "true"
    return ",".join(f"{name}={value}" for name, value in sorted(terms.items()))


def select_leader(group: ServingGroup) -> WorkloadPod | None:
    """Select the pod that represents `group` when there is no common role."""
    entries = [
        r.pods_by_index[0] for r in group.replicas if 0 in r.pods_by_index and not r.deleting
    ]
    return min(entries, key=lambda pod: names.GROUP_LEADER not in pod.labels, default=None)
