"""The rollout and eviction strategies of a ModelServing."""

from collections.abc import Collection, Iterator
from typing import Annotated, Literal, override

from pydantic import Field

from datastore.spec import CelRule, Problem, Spec
from datastore.workloads.int_or_percent import IntOrPercent, Surge, is_zero
from datastore.workloads.rollout import DEFAULT_DEADLINE, Deadline, client_side_default

MAX_ROLES = 4
ZERO_BUDGET_MESSAGE = "must be above 0 unless maxSurge is, or no rollout can progress"

_RoleName = Annotated[str, Field(max_length=63)]
_RoleNames = Annotated[
    tuple[_RoleName, ...],
    Field(max_length=MAX_ROLES, json_schema_extra={"x-kubernetes-list-type": "set"}),
]


def build_zero_budget_expression(budget: str) -> str:
    """Build a CEL expression: `maxUnavailable` and `maxSurge` at the path `budget` are both 0."""
    zero = "(type({0}) == int ? {0} == 0 : {0} == '0%')"
    no_unavailable, no_surge = (
        zero.format(f"{budget}.{name}") for name in ("maxUnavailable", "maxSurge")
    )
    return f"{no_unavailable} && (!has({budget}.maxSurge) || {no_surge})"


class RollingUpdateConfiguration(Spec):
    """The budget of ServingGroupRollingUpdate."""

    max_unavailable: IntOrPercent = 1
    """The maximum number of unavailable groups. A percentage rounds down."""
    max_surge: Surge = client_side_default(0)
    """The maximum number of extra groups in a rollout. A percentage rounds up. The default is 0."""
    partition: IntOrPercent | None = None
    """The number of lowest-ordinal groups that keep their revision. A percentage rounds up."""


class RoleDependency(Spec):
    role: _RoleName
    """The dependent role, which sends requests to the roles in `dependsOn`."""
    depends_on: _RoleNames
    """The roles that `role` sends requests to."""


class RoleCoordination(Spec):
    """Under RoleRollingUpdate, keeps the roles of each group at about the same progress."""

    roles: _RoleNames = ()
    """At least two roles. Empty means all."""
    max_skew: Annotated[str, Field(max_length=4, pattern=r"^(100|0?[1-9][0-9]?)%$")]
    """How far a role may be ahead of the slowest, as a percentage of its replicas: 1% to 100%."""
    dependencies: tuple[RoleDependency, ...] = Field(
        default=(),
        max_length=MAX_ROLES,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["role"]},
    )
    """A role starts updating after its dependencies, which keep an old replica while it has one."""

    @property
    def skew_percent(self) -> int:
        return int(self.max_skew.removesuffix("%"))

    def get_dependents(self, role: str) -> list[str]:
        return [
            dependency.role for dependency in self.dependencies if role in dependency.depends_on
        ]

    def get_transitive_dependencies(self, role: str) -> list[str]:
        """Return the direct and indirect dependencies of `role`."""
        direct = {dependency.role: dependency.depends_on for dependency in self.dependencies}
        transitive = list(direct.get(role, ()))
        for name in transitive:
            transitive += [other for other in direct.get(name, ()) if other not in transitive]
        return transitive

    def find_role_problems(self, roles: Collection[str]) -> Iterator[Problem]:
        coordinated = self.roles or tuple(roles)
        if len(set(coordinated)) < 2:
            yield Problem(("roles",), "needs at least two roles")
        for i, name in enumerate(self.roles):
            if name not in roles or name in self.roles[:i]:
                cause = f"repeats {name!r}" if name in roles else "names no role"
                yield Problem(("roles", i), cause)
        for i, dependency in enumerate(self.dependencies):
            path = ("dependencies", i)
            if dependency.role not in coordinated:
                yield Problem((*path, "role"), "names no coordinated role")
            elif any(dependency.role == earlier.role for earlier in self.dependencies[:i]):
                yield Problem((*path, "role"), f"repeats {dependency.role!r}")
            elif dependency.role in self.get_transitive_dependencies(dependency.role):
                yield Problem((*path, "dependsOn"), f"makes {dependency.role!r} depend on itself")
            for j, name in enumerate(dependency.depends_on):
                if name not in coordinated:
                    yield Problem((*path, "dependsOn", j), "names no coordinated role")
                elif name in dependency.depends_on[:j]:
                    yield Problem((*path, "dependsOn", j), f"repeats {name!r}")


class EvictionStrategy(Spec):
    """The minimum number of ready units that must remain after an eviction, as in a node drain."""

    protection_level: Literal["ServingGroup", "Role"] = "ServingGroup"
    """Whether the units are groups, or the replicas of a role within each group."""
    min_available: IntOrPercent | None = None
    """For ServingGroup: the minimum number of ready groups. A percentage rounds up."""
    role_min_available: Annotated[dict[str, IntOrPercent], Field(max_length=MAX_ROLES)] = Field(
        default_factory=dict
    )
    """For Role: the minimum number of ready replicas, by role. Unlisted roles are not protected."""

    cel = (
        CelRule(
            "self.protectionLevel != 'ServingGroup' || has(self.minAvailable)",
            "is required with protectionLevel ServingGroup",
            ".minAvailable",
        ),
        CelRule(
            "self.protectionLevel != 'Role' || "
            "(has(self.roleMinAvailable) && size(self.roleMinAvailable) > 0)",
            "is required with protectionLevel Role",
            ".roleMinAvailable",
        ),
    )

    @property
    def by_role(self) -> bool:
        return self.protection_level == "Role"

    @override
    def find_problems(self) -> Iterator[Problem]:
        if not self.by_role and self.min_available is None:
            yield Problem(("minAvailable",), self.cel[0].message)
        if self.by_role and not self.role_min_available:
            yield Problem(("roleMinAvailable",), self.cel[1].message)


class RolloutStrategy(Spec):
    """How a change to the roles' pods is rolled out."""

    type: Literal["ServingGroupRollingUpdate", "RoleRollingUpdate"] = "ServingGroupRollingUpdate"
    """Replace whole groups, or replace role replicas inside every group."""
    update_method: Literal["Recreate", "InPlace"] = client_side_default("Recreate")
    """InPlace keeps the pods if only their containers' images change. The default is Recreate."""
    progress_deadline_seconds: Deadline = client_side_default(DEFAULT_DEADLINE)
    """A rollout in which no new pod becomes ready for this long gets the condition Stalled, and a
    pod whose in-place update takes this long counts as failed. The default is 1800."""
    rolling_update_configuration: RollingUpdateConfiguration | None = None
    role_coordination: RoleCoordination | None = None
    eviction_strategy: EvictionStrategy | None = None

    cel = (
        CelRule(
            "self.type == 'RoleRollingUpdate' || !has(self.rollingUpdateConfiguration) || "
            f"!({build_zero_budget_expression('self.rollingUpdateConfiguration')})",
            ZERO_BUDGET_MESSAGE,
            ".rollingUpdateConfiguration.maxUnavailable",
        ),
        CelRule(
            "self.type == 'RoleRollingUpdate' || !has(self.roleCoordination)",
            "needs type RoleRollingUpdate",
            ".roleCoordination",
        ),
    )

    @property
    def by_role(self) -> bool:
        return self.type == "RoleRollingUpdate"

    @property
    def group_budget(self) -> RollingUpdateConfiguration:
        """The effective rollout budget for groups."""
        return (
            None if self.by_role else self.rolling_update_configuration
        ) or _DEFAULT_GROUP_BUDGET

    @override
    def find_problems(self) -> Iterator[Problem]:
        if is_zero(self.group_budget.max_unavailable) and is_zero(self.group_budget.max_surge):
            yield Problem(("rollingUpdateConfiguration", "maxUnavailable"), ZERO_BUDGET_MESSAGE)
        if self.role_coordination and not self.by_role:
            yield Problem(("roleCoordination",), self.cel[1].message)


_DEFAULT_GROUP_BUDGET = RollingUpdateConfiguration()
