"""Builds the PodDisruptionBudgets that enforce an `evictionStrategy`.

A PodDisruptionBudget counts Ready pods, so it allows one pod eviction per spare unit:
`minAvailable` is the number of selected pods minus the spare units. That is correct for any pod
state, even while the controller is down, provided that each unavailable unit has a pod that is not
Ready. A unit that the plan disrupts has none yet, so the write that lowers `minAvailable` also
excludes it from the selector.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from controller.kube.resources import POD_DISRUPTION_BUDGETS, Json
from controller.workloads.serving import eviction, manifests
from controller.workloads.serving.eviction import Protection
from controller.workloads.serving.groups import RoleReplica, ServingGroup
from controller.workloads.serving.snapshot import ServingSnapshot
from controller.workloads.steps import Create, Delete, Patch, Step

_POLICY_FIELD = "unhealthyPodEvictionPolicy"


class BudgetSteps(NamedTuple):
    prerequisites: list[Step]
    """Steps that must succeed before the plan disrupts a ready unit.

    Each fails if its budget has changed since the snapshot, as it does when the API server grants
    an eviction.
    """
    independent: list[Step]


def mark_evicted_pods(snapshot: ServingSnapshot) -> ServingSnapshot:
    """Mark as not ready each pod whose eviction is granted but whose deletion is not cached yet."""
    granted_at = {
        name: time
        for budget in snapshot.disruption_budgets
        for name, time in budget.disrupted_pods.items()
    }
    if not granted_at:
        return snapshot
    pods = [
        replace(pod, ready=False) if pod.ready_since <= granted_at.get(pod.name, -1) else pod
        for pod in snapshot.pods
    ]
    return replace(snapshot, pods=pods)


def plan_budget_steps(snapshot: ServingSnapshot, groups: Sequence[ServingGroup]) -> BudgetSteps:
    stored = {budget.name: budget for budget in snapshot.disruption_budgets}
    steps = BudgetSteps([], [])
    for protection in eviction.list_protections(snapshot, groups):
        name, spec = f"{protection.name}-eviction", _build_spec(snapshot, protection)
        if (budget := stored.pop(name, None)) is None:
            manifest = {
                "apiVersion": POD_DISRUPTION_BUDGETS.api_version,
                "kind": POD_DISRUPTION_BUDGETS.kind,
                "metadata": manifests.build_metadata(
                    snapshot, name, protection.selector, block=False
                ),
                "spec": spec,
            }
            steps.independent.append(Create("PodDisruptionBudget", manifest, "PodDisruptionBudget"))
        elif _spec_differs(budget.spec, spec):
            reason = f"minAvailable is {spec['minAvailable']} of its pods"
            patch = {"spec": _build_replacement_patch(budget.spec, spec)}
            destination = steps.independent
            if any(map(_disrupts_ready_pods, protection.units.values())):
                patch["metadata"] = {"resourceVersion": budget.resource_version}
                destination = steps.prerequisites
            destination.append(Patch("PodDisruptionBudget", budget, patch, reason))
    for budget in stored.values():
        if not budget.terminating:
            steps.independent.append(Delete("PodDisruptionBudget", budget))
    return steps


def _build_spec(snapshot: ServingSnapshot, protection: Protection) -> Json:
    has_minimum = sum(unit.ready for unit in protection.units.values()) >= protection.minimum
    # The webhook decides for the pods of unready units. If it is down, the other units still
    # satisfy the minimum.
    omits_unready = snapshot.eviction_webhook and has_minimum
    selected, excluded = [], []
    for label_value, unit in protection.units.items():
        if unit.deleting or unit.updating or (omits_unready and unit.size > 1 and not unit.ready):
            excluded.append(label_value)
        else:
            selected.append(unit)
    selector: Json = {"matchLabels": dict(protection.selector)}
    if excluded:
        exclusion = {"key": protection.unit_label, "operator": "NotIn", "values": excluded}
        selector["matchExpressions"] = [exclusion]
    spare_count = sum(map(_is_ready_if_pods_are_ready, selected)) - protection.minimum
    # Evicting an unready pod recreates its whole group, whose other replicas may be serving.
    protects_unready_pods = eviction.blocks_all_evictions(snapshot.spec) or (
        snapshot.spec.recovery_policy == "ServingGroupRecreate"
        and not has_minimum
        and any(len(unit.role_replicas) > 1 for unit in selected)
    )
    return {
        "minAvailable": sum(unit.size for unit in selected) - spare_count,
        "selector": selector,
        _POLICY_FIELD: "IfHealthyBudget" if protects_unready_pods else "AlwaysAllow",
    }


def _is_being_disrupted(unit: ServingGroup | RoleReplica) -> bool:
    """Whether the plan deletes or updates the unit, or a role replica in it."""
    return any(part.deleting or part.updating for part in (unit, *unit.role_replicas))


def _disrupts_ready_pods(unit: ServingGroup | RoleReplica) -> bool:
    return _is_being_disrupted(unit) and bool(unit.pods) and all(pod.ready for pod in unit.pods)


def _is_ready_if_pods_are_ready(unit: ServingGroup | RoleReplica) -> bool:
    """Whether the unit is ready whenever its `size` pods are."""
    layout = unit.layout if isinstance(unit, ServingGroup) else {}
    roles = [replica.identity.role for replica in unit.role_replicas]
    is_complete = all(roles.count(role) >= target.replicas for role, target in layout.items())
    return is_complete and not _is_being_disrupted(unit)


def _spec_differs(stored: Mapping[str, Any], expected: Json) -> bool:
    """An API server before 1.27 does not store the policy, so its absence is no difference."""
    actual = {_POLICY_FIELD: expected[_POLICY_FIELD], **stored}
    return any(actual.get(name) != value for name, value in expected.items())


def _build_replacement_patch(actual: Any, expected: Any) -> Any:
    """Return the merge patch that turns `actual` into exactly `expected`."""
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        return expected
    return {
        name: _build_replacement_patch(actual.get(name), expected.get(name))
        for name in actual | expected
    }
