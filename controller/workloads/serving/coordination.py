"""Coordinates the rollouts of one group's roles. It only restricts the roles' own budgets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from controller.runtime.conditions import ConditionCause
from controller.workloads.serving.groups import RoleReplica
from controller.workloads.serving.selection import RolloutBudget, Unit
from controller.workloads.serving.snapshot import ServingSnapshot
from datastore.workloads.serving_rollout import RoleCoordination

BLOCKED = "CoordinatedRoleRolloutBlocked"
INCOMPATIBLE_PARTITIONS = "IncompatiblePartitions"
DEPENDENCY_NOT_READY = "DependencyNotReady"
MAX_SKEW_REACHED = "MaxSkewLimitReached"
OLD_DEPENDENT = "OldVersionDependencyPresent"
PROGRESS_AVAILABLE = "ProgressAvailable"
ROLLOUT_COMPLETE = "RolloutComplete"

REASONS_BY_PRIORITY = (
    INCOMPATIBLE_PARTITIONS,
    DEPENDENCY_NOT_READY,
    MAX_SKEW_REACHED,
    OLD_DEPENDENT,
)


@dataclass(frozen=True, slots=True)
class RoleRolloutLimit:
    """The limits that coordination imposes on one role's rollout."""

    max_starts: int | None = None
    """How many more replicas may start to update. None means no limit."""
    allows_surge: bool = True
    keeps_old_replica: bool = False
    block_cause: ConditionCause | None = None
    """Why no replica may start to update."""

    def exclude_last_old_replica(self, units: Sequence[Unit], ordinals: list[int]) -> list[int]:
        """Return `ordinals`, without the last old replica if one must be kept."""
        old = {u.ordinal for u in units if u.outdated and not (u.deleting or u.updating)}
        if self.keeps_old_replica and old and old <= set(ordinals):
            last = next(ordinal for ordinal in reversed(ordinals) if ordinal in old)
            return [ordinal for ordinal in ordinals if ordinal != last]
        return ordinals


@dataclass(frozen=True, slots=True)
class _RoleProgress:
    name: str
    budget: RolloutBudget
    replicas: Sequence[RoleReplica]

    @property
    def updated_count(self) -> int:
        return sum(r.ready and not r.outdated and not r.surge for r in self.replicas)

    @property
    def unstarted_count(self) -> int:
        return sum(r.outdated and not (r.surge or r.deleting or r.updating) for r in self.replicas)

    @property
    def progress(self) -> Fraction:
        return Fraction(self.updated_count, self.budget.desired)

    @property
    def is_blocked_by_partition(self) -> bool:
        is_idle = self.updated_count + self.unstarted_count >= self.budget.desired
        if not (self.unstarted_count and is_idle):
            return False
        return not self.budget.get_update_candidates(self.replicas)


def compute_rollout_limits(
    snapshot: ServingSnapshot,
    role_budgets: Mapping[str, RolloutBudget],
    replicas: Mapping[str, Sequence[RoleReplica]],
) -> dict[str, RoleRolloutLimit]:
    """Return the limit of each coordinated role that the rollout changes."""
    coordination, history = snapshot.spec.rollout_strategy.role_coordination, snapshot.history
    if coordination is None:
        return {}
    roles = {
        name: _RoleProgress(name, role_budgets[name], replicas[name])
        for name in coordination.roles or role_budgets
        if role_budgets[name].desired
    }
    # A role with no old replica left still counts toward the skew until its new ones are ready.
    stable = history.get_roles(snapshot.persisted_status.get("stableRevision", ""))
    changed = [
        role
        for name, role in roles.items()
        if any(r.outdated for r in role.replicas)
        or (name in stable and history.is_outdated(stable[name]))
    ]
    # A role that keeps its last old replica for its callers must not block them.
    skew_roles = [
        role
        for role in changed
        if not (
            _find_outdated_callers(coordination, roles, role)
            and role.updated_count >= role.budget.desired - 1
            and role.budget.get_update_candidates(role.replicas)
        )
    ]
    slowest = min(skew_roles, key=lambda role: role.progress, default=None)
    return {
        role.name: _compute_rollout_limit(coordination, roles, role, slowest) for role in changed
    }


def _find_outdated_callers(
    coordination: RoleCoordination, roles: Mapping[str, _RoleProgress], role: _RoleProgress
) -> list[_RoleProgress]:
    callers = (roles[name] for name in coordination.get_dependents(role.name) if name in roles)
    return [caller for caller in callers if any(r.outdated for r in caller.replicas)]


def _compute_rollout_limit(
    coordination: RoleCoordination,
    roles: Mapping[str, _RoleProgress],
    role: _RoleProgress,
    slowest: _RoleProgress | None,
) -> RoleRolloutLimit:
    callers, desired = _find_outdated_callers(coordination, roles, role), role.budget.desired
    candidate_count = len(role.budget.get_update_candidates(role.replicas))
    if not candidate_count:
        return RoleRolloutLimit(keeps_old_replica=bool(callers))
    for name in (
        ()
        if coordination.get_dependents(role.name)
        else coordination.get_transitive_dependencies(role.name)
    ):
        if name in roles and not any(r.ready and not r.outdated for r in roles[name].replicas):
            return RoleRolloutLimit(
                0, allows_surge=False, block_cause=_describe_unready_dependency(role, roles[name])
            )

    max_starts = block_cause = None
    if slowest:
        allowed = math.ceil(desired * (slowest.progress + Fraction(coordination.skew_percent, 100)))
        max_starts = max(0, allowed - (desired - role.unstarted_count))
    if callers and role.unstarted_count == 1:
        message = f"{role.name} keeps an old replica while {callers[0].name} has one"
        is_permanent = any(caller.is_blocked_by_partition for caller in callers)
        block_cause = ConditionCause(
            INCOMPATIBLE_PARTITIONS if is_permanent else OLD_DEPENDENT, message
        )
    elif slowest and max_starts == 0:
        awaited = "its new replicas" if slowest is role else slowest.name
        message = f"{role.name} waits for {awaited}, under maxSkew {coordination.max_skew}"
        block_cause = ConditionCause(MAX_SKEW_REACHED, message)
        if slowest.is_blocked_by_partition:
            block_cause = ConditionCause(
                INCOMPATIBLE_PARTITIONS, f"{message}, which its partition holds back"
            )
    return RoleRolloutLimit(max_starts, keeps_old_replica=bool(callers), block_cause=block_cause)


def _describe_unready_dependency(role: _RoleProgress, dependency: _RoleProgress) -> ConditionCause:
    message = f"{role.name} waits for a ready new replica of {dependency.name}"
    budget = dependency.budget
    if budget.partition >= budget.desired:
        return ConditionCause(INCOMPATIBLE_PARTITIONS, f"{message}, whose partition allows none")
    if budget.desired + budget.max_surge < 2 and dependency.unstarted_count:
        message += ", which needs a second replica or a maxSurge to run one beside its old one"
    return ConditionCause(DEPENDENCY_NOT_READY, message)
