"""The minimums of an `evictionStrategy`, and the eviction webhook's decision for one pod.

`disruption_budgets` enforces the same minimums through Kubernetes, with or without the webhook.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from controller.runtime.conditions import Condition
from controller.workloads.serving import names
from controller.workloads.serving.groups import RoleReplica, ServingGroup, observe_groups
from controller.workloads.serving.snapshot import ServingSnapshot
from datastore.workloads.int_or_percent import resolve_int_or_percent
from datastore.workloads.serving import ModelServingSpec

EVICTIONS_BLOCKED = "EvictionsBlocked"
EVICTION_RECREATES_GROUP = "EvictionRecreatesGroup"


@dataclass(frozen=True, slots=True)
class Protection:
    """One minimum, and the units that count towards it."""

    name: str
    description: str
    selector: Mapping[str, str]
    unit_label: str
    units: Mapping[str, ServingGroup | RoleReplica]
    """By their value of `unit_label`, including those that are being deleted."""
    minimum: int

    @property
    def has_single_pod_units(self) -> bool:
        return all(unit.size == 1 for unit in self.units.values())


def list_protections(
    snapshot: ServingSnapshot, groups: Sequence[ServingGroup]
) -> Iterator[Protection]:
    spec, serving = snapshot.spec, snapshot.owner.name
    if (strategy := spec.rollout_strategy.eviction_strategy) is None:
        return
    by_name = {names.format_group_name(serving, group.ordinal): group for group in groups}
    selector, description = {names.NAME: serving}, f"groups of {serving}"
    if blocks_all_evictions(spec):
        yield Protection(serving, description, selector, names.GROUP_NAME, by_name, len(groups))
    elif strategy.by_role:
        for role, minimum in _get_role_minimums(spec).items():
            for name, group in by_name.items():
                if not group.deleting:
                    yield _build_role_protection(selector, name, group, role, minimum)
    elif minimum := resolve_int_or_percent(
        strategy.min_available or 0, spec.replicas, round_up=True
    ):
        yield Protection(serving, description, selector, names.GROUP_NAME, by_name, minimum)


def _build_role_protection(
    selector: Mapping[str, str], group_name: str, group: ServingGroup, role: str, minimum: int
) -> Protection:
    replicas = {
        replica.identity.role_id: replace(replica, updating=True) if group.updating else replica
        for replica in group.get_role_replicas(role)
    }
    return Protection(
        f"{group_name}-{role}",
        f"{role} replicas of {group_name}",
        {**selector, names.GROUP_NAME: group_name, names.ROLE: role},
        names.ROLE_ID,
        replicas,
        minimum,
    )


def _get_role_minimums(spec: ModelServingSpec) -> dict[str, int]:
    strategy = spec.rollout_strategy.eviction_strategy
    values = strategy.role_min_available if strategy and strategy.by_role else {}
    minimums = {
        role.name: resolve_int_or_percent(values.get(role.name, 0), role.replicas, round_up=True)
        for role in spec.template.roles
    }
    return {name: minimum for name, minimum in minimums.items() if minimum}


def blocks_all_evictions(spec: ModelServingSpec) -> bool:
    """Whether role minimums are unenforceable, because any lost pod recreates its group."""
    return spec.recovery_policy == "ServingGroupRecreate" and bool(_get_role_minimums(spec))


def build_conditions(spec: ModelServingSpec) -> tuple[Condition, ...]:
    if not blocks_all_evictions(spec):
        return ()
    message = (
        "No running pod can be evicted: recoveryPolicy ServingGroupRecreate would recreate its "
        "group, which breaks roleMinAvailable. To allow node drains, set "
        "evictionStrategy.protectionLevel: ServingGroup, or recoveryPolicy: RoleRecreate"
    )
    return (Condition(EVICTIONS_BLOCKED, True, EVICTION_RECREATES_GROUP, message),)


def review_eviction(
    snapshot: ServingSnapshot, uid: str, granted_uids: Collection[str]
) -> str | None:
    """Decide whether the pod `uid` may be evicted.

    Returns the reason for a denial, "" if the eviction is allowed and disrupts a ready unit, or
    None if it disrupts none. `granted_uids` are the pods whose evictions were allowed and may not
    be visible yet.
    """
    for protection in list_protections(snapshot, observe_groups(snapshot)):
        ready = [
            unit
            for unit in protection.units.values()
            if unit.ready and not any(pod.uid in granted_uids for pod in unit.pods)
        ]
        is_in_ready_unit = any(pod.uid == uid for unit in ready for pod in unit.pods)
        if protection.has_single_pod_units or not is_in_ready_unit:
            continue
        if len(ready) > protection.minimum:
            return ""
        return (
            f"{len(ready)} {protection.description} are ready, "
            f"and its evictionStrategy requires {protection.minimum}"
        )
    return None
