"""One role of a ModelServing: its pod templates, rollout budget and network topology."""

from collections.abc import Iterator
from typing import Annotated, Literal, override

from pydantic import Field

from datastore.fields import Opaque
from datastore.spec import CelRule, InvalidSpecError, Problem, Spec, validate
from datastore.workloads.int_or_percent import IntOrPercent, Surge
from datastore.workloads.pod_spec import PodMetadata, PodSpec
from datastore.workloads.rollout import Count, client_side_default

DNS_1035_LABEL = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"
MAX_WORKERS = 4096


class PodTemplate(Spec):
    metadata: PodMetadata | None = None
    """The pod's labels and annotations."""
    spec: Opaque
    """The pod's spec."""

    @property
    def partial_spec(self) -> PodSpec:
        return validate(PodSpec, self.spec, path_prefix=("spec",))

    def find_spec_problems(self, field: str) -> Iterator[Problem]:
        try:
            validate(PodSpec, self.spec, path_prefix=(field, "spec"))
        except InvalidSpecError as error:
            yield from error.problems


class TopologyPolicy(Spec):
    """A network topology constraint for Volcano's placement of a set of pods."""

    mode: Literal["hard", "soft"] = "hard"
    """`hard` keeps the pods pending until they fit. `soft` places them anyway."""
    highest_tier_allowed: Count | None = None
    """The highest HyperNode tier that the pods may span."""
    highest_tier_name: Annotated[str, Field(max_length=253)] | None = None
    """The highest HyperNode tier that the pods may span, by name."""

    cel = (
        CelRule(
            "!(has(self.highestTierAllowed) && has(self.highestTierName))",
            "cannot be set together with highestTierAllowed",
            ".highestTierName",
        ),
    )

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.highest_tier_allowed is not None and self.highest_tier_name is not None:
            yield Problem(("highestTierName",), self.cel[0].message)


class RolePods(Spec):
    """The part of a role that a ControllerRevision records."""

    name: Annotated[str, Field(max_length=12, pattern=DNS_1035_LABEL)]
    """Part of each pod's name, and the value of its label `modelserving.volcano.sh/role`."""
    replicas: Count = 1
    """The number of role replicas in each group."""
    entry_template: PodTemplate
    """The template of the entry pod, which receives requests."""
    worker_replicas: Annotated[Count, Field(le=MAX_WORKERS)]
    """The number of worker pods per entry pod."""
    worker_template: PodTemplate | None = None
    """The template of the worker pods. It is not validated if `workerReplicas` is 0."""

    cel = (
        CelRule(
            "self.workerReplicas == 0 || has(self.workerTemplate)",
            "is required when workerReplicas is above 0",
            ".workerTemplate",
        ),
    )

    @property
    def pods_per_replica(self) -> int:
        """The number of pods in one role replica."""
        return 1 + self.worker_replicas

    def get_pod_template(self, index: int) -> PodTemplate:
        return self.worker_template if index and self.worker_template else self.entry_template

    @override
    def find_problems(self) -> Iterator[Problem]:
        yield from self.entry_template.find_spec_problems("entryTemplate")
        if self.worker_replicas and self.worker_template:
            yield from self.worker_template.find_spec_problems("workerTemplate")
        elif self.worker_replicas:
            yield Problem(("workerTemplate",), self.cel[0].message)


class ServingRole(RolePods):
    """One kind of engine in a group, such as prefill or decode."""

    max_unavailable: IntOrPercent = 1
    """With RoleRollingUpdate, the maximum number of this role's unavailable replicas per group."""
    max_surge: Surge = client_side_default(0)
    """With RoleRollingUpdate, the maximum number of extra replicas per group during a rollout. A
    percentage rounds up. The default is 0."""
    partition: IntOrPercent | None = None
    """With RoleRollingUpdate, the number of lowest-ordinal replicas that keep their revision."""
    network_topology: TopologyPolicy | None = None
    """Applies to each replica of this role. Editing it restarts no pod."""
