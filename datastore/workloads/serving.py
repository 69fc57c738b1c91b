"""ModelServing: groups of engine pods, each made of roles such as prefill and decode."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, override

from pydantic import Field

from datastore.fields import Int32, Int64
from datastore.kind import Kind, PrinterColumn, build_condition_column
from datastore.meta import Meta
from datastore.spec import CelRule, FieldPath, Problem, Spec
from datastore.status import StatusSchema
from datastore.workloads.int_or_percent import is_zero, resolve_int_or_percent
from datastore.workloads.rollout import (
    DEFAULT_DRAIN_SECONDS,
    Count,
    RolloutProgress,
    client_side_default,
)
from datastore.workloads.serving_plugin import ServingPlugin
from datastore.workloads.serving_role import DNS_1035_LABEL, ServingRole, TopologyPolicy
from datastore.workloads.serving_rollout import (
    MAX_ROLES,
    ZERO_BUDGET_MESSAGE,
    RollingUpdateConfiguration,
    RolloutStrategy,
    build_zero_budget_expression,
)

_BY_ROLE = "(has(self.rolloutStrategy) && self.rolloutStrategy.type == 'RoleRollingUpdate')"
_ROLE_POLICY_CONFLICT_MESSAGE = (
    "cannot be set together with spec.template.networkTopology.rolePolicy"
)
_GROUP_BUDGET_PATH = ("rolloutStrategy", "rollingUpdateConfiguration")
_EVICTION_PATH = ("rolloutStrategy", "evictionStrategy")


def _build_per_role_rules(
    violation: str, field: str, cause: str, roles_path: str
) -> tuple[CelRule, ...]:
    """Build one rule per role index, since a CEL `fieldPath` cannot index a list."""
    return tuple(
        CelRule(
            f"size(self{roles_path}) <= {i} || "
            f"!({violation.replace('ROLE', f'self{roles_path}[{i}]')})",
            f"spec.template.roles[{i}].{field} {cause}",
            roles_path,
        )
        for i in range(MAX_ROLES)
    )


class GangPolicy(Spec):
    """The minimum part of a group that must be schedulable before any of its pods is scheduled."""

    min_role_replicas: Annotated[dict[str, Count], Field(max_length=MAX_ROLES)] = Field(
        default_factory=dict
    )
    """The minimum schedulable replicas, by role. The default is all of the role's replicas."""

    cel = (
        CelRule(
            "has(self.minRoleReplicas) == has(oldSelf.minRoleReplicas) && "
            "(!has(self.minRoleReplicas) || self.minRoleReplicas == oldSelf.minRoleReplicas)",
            "is immutable",
            ".minRoleReplicas",
        ),
    )


class NetworkTopology(Spec):
    """Network topology constraints for Volcano's placement of the pods."""

    group_policy: TopologyPolicy | None = None
    """Applies to each group as a whole."""
    role_policy: TopologyPolicy | None = None
    """Applies to each replica of every role. Deprecated: set `roles[].networkTopology`."""


class GroupTemplate(Spec):
    """The template of each group."""

    restart_grace_period_seconds: Annotated[Int64, Field(ge=-1)] = 0
    """How long a failed or restarted pod may stay unready before `recoveryPolicy` applies. With -1,
    an unready pod is never deleted."""
    drain_seconds: Count = DEFAULT_DRAIN_SECONDS
    """How long a deleted pod keeps running, out of rotation, so that its requests can finish.
    It becomes a preStop sleep on each new container that has no preStop hook. 0 adds none."""
    gang_policy: GangPolicy | None = None
    network_topology: NetworkTopology = Field(default_factory=NetworkTopology)
    roles: Annotated[tuple[ServingRole, ...], Field(min_length=1, max_length=MAX_ROLES)]
    """One to four roles, such as prefill and decode."""

    cel = (
        CelRule(
            "!has(oldSelf.gangPolicy) || has(self.gangPolicy)",
            "cannot be removed once set",
            ".gangPolicy",
        ),
        CelRule(
            "self.roles.all(a, self.roles.exists_one(b, a.name == b.name))",
            "role names must be unique",
            ".roles",
        ),
        CelRule(
            "!has(self.gangPolicy) || !has(self.gangPolicy.minRoleReplicas) || "
            "self.gangPolicy.minRoleReplicas.all(name, self.roles.exists(role, "
            "role.name == name && self.gangPolicy.minRoleReplicas[name] <= role.replicas))",
            "each entry must name a role, and be at most that role's replicas",
            ".gangPolicy.minRoleReplicas",
        ),
        *_build_per_role_rules(
            "has(ROLE.networkTopology) && has(self.networkTopology) && "
            "has(self.networkTopology.rolePolicy)",
            "networkTopology",
            _ROLE_POLICY_CONFLICT_MESSAGE,
            ".roles",
        ),
    )

    @property
    def gang_minimums(self) -> dict[str, int]:
        return self.gang_policy.min_role_replicas if self.gang_policy else {}

    def get_role(self, name: str) -> ServingRole | None:
        return next((role for role in self.roles if role.name == name), None)

    def get_role_topology(self, name: str) -> TopologyPolicy | None:
        role = self.get_role(name)
        return (role.network_topology if role else None) or self.network_topology.role_policy

    @override
    def find_problems(self) -> Iterator[Problem]:
        for i, role in enumerate(self.roles):
            if self.get_role(role.name) is not role:
                yield Problem(("roles", i, "name"), f"{role.name!r} is used by an earlier role")
            if role.network_topology and self.network_topology.role_policy:
                yield Problem(("roles", i, "networkTopology"), _ROLE_POLICY_CONFLICT_MESSAGE)
        for name in self.gang_minimums:
            if self.get_role(name) is None:
                yield Problem(("gangPolicy", "minRoleReplicas", name), "names no role")


class ModelServingSpec(Spec):
    """Runs groups of engine pods, and rolls them within an availability budget."""

    replicas: Count = 1
    """The number of groups."""
    scheduler_name: str = "volcano"
    """The scheduler of every pod. With `volcano`, each group gets a PodGroup."""
    recovery_policy: Literal["RoleRecreate", "ServingGroupRecreate", "None"] = "RoleRecreate"
    """What is recreated when a pod is lost: its role replica, its group, or only that pod."""
    rollout_strategy: RolloutStrategy = Field(default_factory=RolloutStrategy)
    revision_history_limit: Count = client_side_default(10)
    """The number of ControllerRevisions to keep, in addition to those in use and the last that was
    fully available. The default is 10."""
    plugins: tuple[ServingPlugin, ...] = ()
    """Plugins that modify each pod before it is created, applied in order."""
    template: GroupTemplate

    cel = (
        CelRule(
            f"!{_BY_ROLE} || self.recoveryPolicy != 'ServingGroupRecreate'",
            "ServingGroupRecreate cannot be used with RoleRollingUpdate",
            ".recoveryPolicy",
        ),
        *_build_per_role_rules(
            f"{_BY_ROLE} && ROLE.replicas > 0 && type(ROLE.maxUnavailable) == int && "
            f"{build_zero_budget_expression('ROLE')}",
            "maxUnavailable",
            ZERO_BUDGET_MESSAGE,
            ".template.roles",
        ),
    )

    def has_headless_services(self, role: str | None = None) -> bool:
        """Return whether the `headless-service` plugin applies to `role`, or to any if None."""
        return any(
            plugin.name == "headless-service"
            and (role is None or plugin.scope.includes_pod(role, 0))
            for plugin in self.plugins
        )

    @override
    def find_problems(self) -> Iterator[Problem]:
        strategy, names = self.rollout_strategy, [role.name for role in self.template.roles]
        if strategy.by_role and self.recovery_policy == "ServingGroupRecreate":
            yield Problem(("recoveryPolicy",), self.cel[0].message)
        if strategy.role_coordination:
            for path, cause in strategy.role_coordination.find_role_problems(names):
                yield Problem(("rolloutStrategy", "roleCoordination", *path), cause)
        if (eviction := strategy.eviction_strategy) and eviction.by_role:
            for name in eviction.role_min_available:
                if name not in names:
                    yield Problem((*_EVICTION_PATH, "roleMinAvailable", name), "names no role")

    def find_ignored_fields(self) -> Iterator[Problem]:
        """Yield the fields that are set but have no effect. Kthena accepts them all."""
        strategy = self.rollout_strategy
        budgets: dict[FieldPath, ServingRole | RollingUpdateConfiguration] = {
            ("template", "roles", i): role for i, role in enumerate(self.template.roles)
        }
        if group_budget := strategy.rolling_update_configuration:
            budgets[_GROUP_BUDGET_PATH] = group_budget
        for budget_path, budget in budgets.items():
            has_surge = not is_zero(budget.max_surge)
            if isinstance(budget, ServingRole) != strategy.by_role:
                required_level = "ServingGroup" if strategy.by_role else "Role"
                for name, is_set in (
                    ("maxUnavailable", budget.max_unavailable != 1),
                    ("maxSurge", has_surge),
                    ("partition", not is_zero(budget.partition or 0)),
                ):
                    if is_set:
                        cause = f"needs rolloutStrategy.type {required_level}RollingUpdate"
                        yield Problem((*budget_path, name), cause)
            elif has_surge and not self.get_in_place_blocker(budget):
                yield Problem(
                    (*budget_path, "maxSurge"), "InPlace does not surge, unless maxUnavailable is 0"
                )
        if eviction := strategy.eviction_strategy:
            if eviction.by_role and eviction.min_available is not None:
                yield Problem(
                    (*_EVICTION_PATH, "minAvailable"), "needs protectionLevel ServingGroup"
                )
            if not eviction.by_role and eviction.role_min_available:
                yield Problem((*_EVICTION_PATH, "roleMinAvailable"), "needs protectionLevel Role")
        for i, plugin in enumerate(self.plugins):
            if plugin.config and plugin.name != "demo-pod-tweaks":
                yield Problem(("plugins", i, "config"), f"{plugin.name} has no settings")

    def get_in_place_blocker(self, budget: ServingRole | RollingUpdateConfiguration) -> str:
        """Return why `budget` allows no in-place update, or "" if eligible units get one."""
        desired = budget.replicas if isinstance(budget, ServingRole) else self.replicas
        if self.rollout_strategy.update_method != "InPlace":
            return "updateMethod is Recreate"
        if self.has_headless_services():
            return "the plugin headless-service is enabled"
        if not resolve_int_or_percent(budget.max_unavailable, desired) and not is_zero(
            budget.max_surge
        ):
            return "maxUnavailable rounds to 0"
        return ""


class ModelServingStatus(StatusSchema):
    """The observed state of the ModelServing."""

    replicas: Int32 | None = None
    """Groups that exist, including those being deleted."""
    available_replicas: Int32 | None = None
    """Groups whose pods are all ready."""
    updated_replicas: Int32 | None = None
    """Groups with no outdated pod."""
    current_replicas: Int32 | None = None
    """Groups that are not updated; all groups once a rollout is complete."""
    current_revision: str = ""
    """The revision before the rollout, which groups below the partition keep."""
    update_revision: str = ""
    """The revision of the spec."""
    stable_revision: str = ""
    """The last revision at which every group was ready. Its ControllerRevision is always kept."""
    collision_count: Int32 | None = None
    """The number of hash collisions in ControllerRevision names."""
    rollout: RolloutProgress | None = None
    label_selector: str = ""
    """Selects one pod of each group, for autoscalers."""


def _find_admission_problems(meta: Meta, spec: ModelServingSpec) -> Iterator[Problem]:
    """Check the rules that scaling can break. They apply only at admission, so that an autoscaler
    cannot stop reconciliation."""
    strategy, template = spec.rollout_strategy, spec.template
    surge_groups = resolve_int_or_percent(
        strategy.group_budget.max_surge, spec.replicas, round_up=True
    )
    if spec.replicas and not surge_groups + resolve_int_or_percent(
        strategy.group_budget.max_unavailable, spec.replicas
    ):
        cause = f"rounds to 0 of {spec.replicas} groups, which blocks every rollout"
        yield Problem(("spec", *_GROUP_BUDGET_PATH, "maxUnavailable"), cause)
    for i, role in enumerate(template.roles):
        surge = (
            resolve_int_or_percent(role.max_surge, role.replicas, round_up=True)
            if strategy.by_role
            else 0
        )
        unavailable = resolve_int_or_percent(role.max_unavailable, role.replicas)
        if strategy.by_role and role.replicas and not surge + unavailable:
            cause = f"rounds to 0 of {role.replicas} replicas, which blocks every rollout"
            yield Problem(("spec", "template", "roles", i, "maxUnavailable"), cause)
        if template.gang_minimums.get(role.name, 0) > role.replicas:
            path = ("spec", "template", "gangPolicy", "minRoleReplicas", role.name)
            yield Problem(path, f"must be at most the role's replicas, {role.replicas}")
        group_count, replica_count = spec.replicas + surge_groups, role.replicas + surge
        pod_name = (
            f"{meta.key.name}-{group_count}-{role.name}-{replica_count}-{role.worker_replicas}"
        )
        if len(pod_name) > 63 or not re.fullmatch(DNS_1035_LABEL, pod_name):
            yield Problem(
                ("metadata", "name"),
                f"gives pod names such as {pod_name!r}, which must be at most 63 lower-case "
                "letters, digits or '-', and start with a letter",
            )
    for i, plugin in enumerate(spec.plugins):
        for j, name in enumerate(plugin.scope.roles):
            if template.get_role(name) is None:
                yield Problem(("spec", "plugins", i, "scope", "roles", j), "names no role")


MODEL_SERVING = Kind(
    "workload.serving.volcano.sh",
    "v1alpha1",
    "ModelServing",
    "modelservings",
    ModelServingSpec,
    ModelServingStatus,
    columns=(
        PrinterColumn("Replicas", ".status.replicas", "integer"),
        PrinterColumn("Available", ".status.availableReplicas", "integer"),
        PrinterColumn("Updated", ".status.updatedReplicas", "integer"),
        build_condition_column("Reason", "Available", "reason"),
    ),
    scalable=True,
    admission_rules=_find_admission_problems,
)
