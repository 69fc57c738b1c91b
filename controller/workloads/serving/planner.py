"""Selects the groups and role replicas to create, update and delete, from one snapshot.

The result is the desired state of the groups: a unit to remove is marked `deleting`, one to update
in place `updating`, and a unit to create is present without pods.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from controller.workloads.pods import WorkloadPod
from controller.workloads.serving import in_place
from controller.workloads.serving.coordination import RoleRolloutLimit, compute_rollout_limits
from controller.workloads.serving.groups import (
    RoleReplica,
    RoleTarget,
    ServingGroup,
    build_layout,
    observe_groups,
)
from controller.workloads.serving.history import RoleTemplate, RoleTemplates, ServingHistory
from controller.workloads.serving.names import PodIdentity
from controller.workloads.serving.recovery import apply_recovery_policy
from controller.workloads.serving.selection import RolloutBudget, Unit
from controller.workloads.serving.snapshot import ServingSnapshot

MAX_NEW_PODS = 500
"""The limit per plan, so that a mistyped `replicas` cannot exhaust memory."""


def plan_groups(snapshot: ServingSnapshot) -> list[ServingGroup]:
    budget, history = get_group_budget(snapshot), snapshot.history
    groups = _scale_down(
        [apply_recovery_policy(snapshot, group) for group in observe_groups(snapshot)], budget
    )
    missing_ordinals = islice(budget.get_missing_ordinals(groups), MAX_NEW_PODS)
    by_role = snapshot.spec.rollout_strategy.by_role
    stable = {} if by_role else _get_fallback_templates(snapshot, groups, budget)
    partitioned = history.get_roles(snapshot.current_revision)
    partition_end = budget.get_partition_end(groups)
    groups += [
        _build_new_group(history, n, partitioned if n < partition_end else stable)
        for n in missing_ordinals
    ]
    groups = _mark_partition_end(groups, budget)
    if not by_role:
        groups = _plan_rollout(snapshot, groups, budget, RoleRolloutLimit())
        surge_ordinals = islice(budget.get_missing_surge_ordinals(groups), MAX_NEW_PODS)
        groups += [
            ServingGroup(n, build_layout(history.update, history), surge=True)
            for n in surge_ordinals
        ]

    planned, role_budgets, pod_budget = [], get_role_budgets(snapshot), _PodCreationBudget()
    for group in sorted(groups, key=lambda group: group.ordinal):
        if not group.deleting:
            group = _plan_roles(snapshot, group, role_budgets, pod_budget)
        if group.replicas or group.deleting:
            planned.append(group)
    return planned


def get_group_budget(snapshot: ServingSnapshot) -> RolloutBudget:
    return RolloutBudget.from_policy(
        snapshot.spec, snapshot.desired_groups, snapshot.spec.rollout_strategy.group_budget
    )


def get_role_budgets(snapshot: ServingSnapshot) -> Mapping[str, RolloutBudget]:
    """Return the budget of each role. Empty unless roles roll out independently."""
    spec = snapshot.spec
    if not spec.rollout_strategy.by_role:
        return {}
    return {
        role.name: RolloutBudget.from_policy(spec, role.replicas, role)
        for role in spec.template.roles
    }


def _mark_units[U: (ServingGroup, RoleReplica)](
    units: list[U], ordinals: Iterable[int], **changes: Any
) -> list[U]:
    if not (selected := set(ordinals)):
        return units
    return [replace(unit, **changes) if unit.ordinal in selected else unit for unit in units]


def _scale_down[U: (ServingGroup, RoleReplica)](units: list[U], budget: RolloutBudget) -> list[U]:
    units = _mark_units(units, budget.get_promoted_surge(units), surge=False)
    return _mark_units(
        units, budget.select_for_scale_down(units), deleting=True, reason="scaling down"
    )


def _mark_partition_end[U: (ServingGroup, RoleReplica)](
    units: list[U], budget: RolloutBudget
) -> list[U]:
    last = max(budget.get_protected_ordinals(units), default=-1)
    ends = {u.ordinal for u in units if u.outdated and u.ordinal == last >= budget.partition}
    units = _mark_units(units, (u.ordinal for u in units if u.ends_partition), ends_partition=False)
    return _mark_units(units, ends, ends_partition=True)


def _plan_rollout[U: (ServingGroup, RoleReplica)](
    snapshot: ServingSnapshot, units: list[U], budget: RolloutBudget, limit: RoleRolloutLimit
) -> list[U]:
    if not any(unit.outdated or unit.surge for unit in units):
        return units
    removable = limit.exclude_last_old_replica(units, budget.get_removable_surge(units))
    units = _mark_units(
        units, removable, deleting=True, reason="the surge unit is no longer needed"
    )
    selected = set(
        limit.exclude_last_old_replica(units, budget.select_for_update(units)[: limit.max_starts])
    )
    return [
        _plan_unit_update(snapshot, unit, budget)
        if unit.ordinal in selected or (unit.updating and not unit.deleting)
        else unit
        for unit in units
    ]


def _plan_unit_update[U: (ServingGroup, RoleReplica)](
    snapshot: ServingSnapshot, unit: U, budget: RolloutBudget
) -> U:
    recreate_reason = budget.recreate_reason or in_place.find_recreate_reason(snapshot, unit)
    if not recreate_reason:
        return replace(unit, updating=True)
    is_in_place = snapshot.spec.rollout_strategy.update_method == "InPlace"
    recreate_reason = recreate_reason if is_in_place else ""
    return replace(unit, deleting=True, reason="outdated", recreate_reason=recreate_reason)


def _get_fallback_templates(
    snapshot: ServingSnapshot, units: Sequence[Unit], budget: RolloutBudget
) -> RoleTemplates:
    """Return the stable templates if no new unit is ready and the failing ones use up the budget.

    Otherwise each old unit that is lost during a bad rollout would be recreated broken.
    """
    history, stable = snapshot.history, snapshot.persisted_status.get("stableRevision", "")
    if stable == history.update_revision:
        return {}
    new = [unit for unit in units if (unit.updating or not unit.outdated) and not unit.deleting]
    failing = sum(any(_is_failing(snapshot, pod) for pod in unit.pods) for unit in new)
    stuck = failing and budget.is_exhausted_by(units, failing) and not any(u.ready for u in new)
    return history.get_roles(stable) if stuck else {}


def _is_failing(snapshot: ServingSnapshot, pod: WorkloadPod) -> bool:
    """Whether `pod` has an error. An unschedulable pod may only need the lost unit's capacity."""
    has_error = pod.problem or pod.crash or pod.name in snapshot.faults.repeated_failures
    return bool(has_error) and not pod.unschedulable


def _build_new_group(
    history: ServingHistory, ordinal: int, old_templates: RoleTemplates
) -> ServingGroup:
    layout = build_layout(old_templates, history)
    if any(target.replicas for target in layout.values()):
        hashes = [
            {template.hash for template in r.values()} for r in (old_templates, history.update)
        ]
        if hashes[0] != hashes[1]:
            return ServingGroup(ordinal, layout, outdated=True)
    return ServingGroup(ordinal, build_layout(history.update, history))


class _PodCreationBudget:
    """The approximate number of pods that the plan may still add."""

    remaining = MAX_NEW_PODS


def _plan_roles(
    snapshot: ServingSnapshot,
    group: ServingGroup,
    role_budgets: Mapping[str, RolloutBudget],
    pod_budget: _PodCreationBudget,
) -> ServingGroup:
    """Plan the scaling and the rollout of each role of a retained `group`."""

    def add_replica(
        role: str, ordinal: int, template: RoleTemplate | None, surge: bool = False
    ) -> bool:
        if template is None or pod_budget.remaining <= 0:
            return False
        identity = PodIdentity(snapshot.owner.name, group.ordinal, role, ordinal)
        size = template.role.pods_per_replica
        outdated = snapshot.history.is_outdated(template)
        replicas[role].append(RoleReplica(identity, template, size, outdated=outdated, surge=surge))
        pod_budget.remaining -= size
        return True

    replicas: dict[str, list[RoleReplica]] = {}
    for role, target in group.layout.items():
        budget = role_budgets.get(role) or RolloutBudget(target.replicas)
        replicas[role] = _scale_down(group.get_role_replicas(role), budget)
        partition_end = budget.get_partition_end(replicas[role])
        partitioned = _select_partitioned_template(
            snapshot, role, replicas[role], partition_end, target
        )
        unpartitioned = (
            _select_unpartitioned_template(snapshot, role, replicas[role], budget)
            if role_budgets
            else target.template
        )
        for ordinal in budget.get_missing_ordinals(replicas[role]):
            if not add_replica(
                role, ordinal, partitioned if ordinal < partition_end else unpartitioned
            ):
                break
        replicas[role] = _mark_partition_end(replicas[role], budget)

    limits = compute_rollout_limits(snapshot, role_budgets, replicas)
    for role, budget in role_budgets.items():
        limit = limits.get(role) or RoleRolloutLimit()
        replicas[role] = _plan_rollout(snapshot, replicas[role], budget, limit)
        for ordinal in (
            budget.get_missing_surge_ordinals(replicas[role]) if limit.allows_surge else ()
        ):
            if not add_replica(role, ordinal, group.layout[role].template, surge=True):
                break

    # A role that the spec no longer has is deleted regardless of any budget.
    planned = [
        replica
        if _awaits_successor(snapshot, replica, role_budgets, replicas)
        else replace(replica, deleting=True, reason="its role is removed")
        for replica in group.replicas
        if replica.identity.role not in group.layout
    ]
    for role_replicas in replicas.values():
        planned += sorted(role_replicas, key=lambda replica: replica.ordinal)
    return replace(
        group,
        replicas=tuple(planned),
        outdated=group.outdated or any(replica.outdated for replica in planned),
        block_causes=tuple(limit.block_cause for limit in limits.values() if limit.block_cause),
    )


def _awaits_successor(
    snapshot: ServingSnapshot,
    removed: RoleReplica,
    role_budgets: Mapping[str, RolloutBudget],
    replicas: Mapping[str, Sequence[RoleReplica]],
) -> bool:
    """Whether `removed` is kept until a new role is ready.

    Only a role with `maxSurge` is awaited. Any other may need the capacity of the removed one.
    """
    if not (removed.ready and removed.template):
        return False
    recorded = map(snapshot.history.get_roles, reversed(snapshot.history.stored))
    former = next((roles for roles in recorded if removed.identity.role in roles), role_budgets)
    return any(
        sum(replica.ready for replica in replicas[role]) < budget.desired
        for role, budget in role_budgets.items()
        if budget.max_surge and role not in former
    )


def _select_unpartitioned_template(
    snapshot: ServingSnapshot, role: str, replicas: Sequence[RoleReplica], budget: RolloutBudget
) -> RoleTemplate:
    """Select the template for new replicas of `role` outside its partition."""
    history, coordination = snapshot.history, snapshot.spec.rollout_strategy.role_coordination
    stable = _get_fallback_templates(snapshot, replicas, budget).get(role)
    # The old replicas of its dependencies may already be deleted.
    has_dependencies = coordination and coordination.get_transitive_dependencies(role)
    if stable and history.is_outdated(stable) and not has_dependencies:
        return stable
    return history.update[role]


def _select_partitioned_template(
    snapshot: ServingSnapshot,
    role: str,
    replicas: Sequence[RoleReplica],
    partition_end: int,
    target: RoleTarget,
) -> RoleTemplate | None:
    """Select the template for new replicas of `role` inside its partition."""
    history = snapshot.history
    siblings = (replica.template for replica in replicas if replica.ordinal < partition_end)
    templates = (*siblings, history.get_roles(snapshot.current_revision).get(role))
    return next((t for t in templates if t and history.is_outdated(t)), target.template)
