"""The update strategy and lifecycle hooks of an AdvancedStatefulSet."""

from collections.abc import Iterator
from typing import Annotated, Literal, override

from pydantic import Field

from datastore.fields import Bool, Int32, LabelKey, Labels, LabelValue
from datastore.selector import LabelSelector
from datastore.spec import CelRule, Problem, Spec
from datastore.workloads.int_or_percent import IntOrPercent


class WeightTerm(Spec):
    weight: Annotated[Int32, Field(ge=0, le=100)]
    """Added to the priority of each pod that matches."""
    match_selector: LabelSelector


class OrderTerm(Spec):
    ordered_key: Annotated[LabelKey, Field(min_length=1)]
    """The key of a label whose values end in a number."""


class PriorityStrategy(Spec):
    """Which pods to update first. Ties go to the highest ordinal."""

    weight_priority: Annotated[tuple[WeightTerm, ...], Field(max_length=64)] = ()
    """Pods with the highest sum of matching weights are updated first."""
    order_priority: Annotated[tuple[OrderTerm, ...], Field(max_length=64)] = ()
    """Pods are ordered by the first of these labels that they have, then by the numeric suffix of
    its value, highest first. Pods with none of the labels are updated first."""

    cel = (
        CelRule(
            "!(has(self.weightPriority) && size(self.weightPriority) > 0"
            " && has(self.orderPriority) && size(self.orderPriority) > 0)",
            "cannot be set together with weightPriority",
            ".orderPriority",
        ),
    )

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.weight_priority and self.order_priority:
            yield Problem(("orderPriority",), self.cel[0].message)


class ScatterTerm(Spec):
    key: Annotated[LabelKey, Field(min_length=1)]
    """The label's key."""
    value: LabelValue
    """The label's value."""


class UnorderedUpdate(Spec):
    """Orders updates by label, not ordinal. `partition` is then the number of pods not updated."""

    priority_strategy: PriorityStrategy = Field(default_factory=PriorityStrategy)
    scatter_strategy: tuple[ScatterTerm, ...] = Field(
        default=(),
        max_length=64,
        json_schema_extra={
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["key", "value"],
        },
    )
    """The pods with one of these labels are spread evenly over the rollout."""

    @override
    def find_problems(self) -> Iterator[Problem]:
        for index, term in enumerate(self.scatter_strategy):
            if term in self.scatter_strategy[:index]:
                yield Problem(("scatterStrategy", index), f"repeats {term.key}={term.value}")


class InPlaceUpdateStrategy(Spec):
    """How a pod is updated in place."""

    grace_period_seconds: Annotated[Int32, Field(ge=0)] = 0
    """How long a pod is out of rotation before its image changes, so that its requests end."""


class RollingUpdate(Spec):
    """The budget, order and method of a rolling update."""

    partition: Annotated[Int32, Field(ge=0)] = 0
    """The number of lowest-ordinal pods that keep the current revision."""
    max_unavailable: IntOrPercent = 1
    """The maximum number of unavailable pods during an update. It rounds down, to at least 1."""
    pod_update_policy: Literal["ReCreate", "InPlaceIfPossible", "InPlaceOnly"] = "ReCreate"
    """An in-place update keeps the pod. It can change only metadata and container images."""
    paused: Bool = False
    """Starts no further pod updates. Scaling and updates in progress continue."""
    min_ready_seconds: Annotated[Int32, Field(ge=0, le=300)] = 0
    """How long a pod must be Ready before it counts as available."""
    in_place_update_strategy: InPlaceUpdateStrategy = Field(default_factory=InPlaceUpdateStrategy)
    unordered_update: UnorderedUpdate | None = None


class UpdateStrategy(Spec):
    """How pods are updated to a new template."""

    type: Literal["RollingUpdate", "OnDelete"] = "RollingUpdate"
    """With OnDelete a pod gets the new template only after it is deleted."""
    rolling_update: RollingUpdate = Field(default_factory=RollingUpdate)

    cel = (
        CelRule(
            "self.type != 'OnDelete' || !has(self.rollingUpdate)",
            "cannot be set with type OnDelete",
            ".rollingUpdate",
        ),
    )

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.type == "OnDelete" and "rolling_update" in self.model_fields_set:
            yield Problem(("rollingUpdate",), self.cel[0].message)


class LifecycleHook(Spec):
    """Labels and finalizers that another controller adds to a pod and removes."""

    labels_handler: Labels = Field(default_factory=dict)
    """The labels of this hook."""
    finalizers_handler: tuple[LabelKey, ...] = ()
    """The finalizers of this hook."""
    mark_pod_not_ready: Bool = False
    """Sets the readiness gate FluidPodReady to False while the pod waits for this hook."""


class Lifecycle(Spec):
    """Hooks that let another controller block a pod's lifecycle transitions."""

    pre_normal: LifecycleHook = Field(default_factory=LifecycleHook)
    """A new pod is not available until it has every label and finalizer of this hook."""
    in_place_update: LifecycleHook = Field(default_factory=LifecycleHook)
    """An in-place update starts when the pod has none of this hook's labels and finalizers, and
    completes when it has all."""
    pre_delete: LifecycleHook = Field(default_factory=LifecycleHook)
    """The controller deletes a pod only when it has none of this hook's labels and finalizers."""
