"""AdvancedStatefulSet: pods with stable names and claims, which can be updated in place."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, override

from pydantic import Field

from datastore.fields import Int32
from datastore.kind import Kind, PrinterColumn, build_condition_column
from datastore.meta import Meta
from datastore.selector import LabelSelector
from datastore.spec import CelRule, Problem, Spec
from datastore.status import StatusSchema
from datastore.workloads.int_or_percent import IntOrPercent
from datastore.workloads.pod_state import (
    DRAIN_ANNOTATION,
    GRACE_ANNOTATION,
    STATE_ANNOTATION,
    STATE_LABEL,
)
from datastore.workloads.rollout import (
    DEFAULT_DEADLINE,
    DEFAULT_DRAIN_SECONDS,
    Count,
    Deadline,
    RolloutProgress,
    client_side_default,
)
from datastore.workloads.statefulset_ordinals import (
    ASCENDING_RANGES_RULE,
    ReservedOrdinals,
    get_desired_ordinals,
)
from datastore.workloads.statefulset_template import ClaimTemplate, StatefulPodTemplate
from datastore.workloads.statefulset_update import Lifecycle, RollingUpdate, UpdateStrategy

REVISION_LABEL = "controller-revision-hash"
POD_NAME_LABEL = "statefulset.kubernetes.io/pod-name"
POD_INDEX_LABEL = "apps.kubernetes.io/pod-index"
SPECIFIED_DELETE_LABEL = "workload.fluid.io/specified-delete"
# In a template, SPECIFIED_DELETE_LABEL would cause every pod to be replaced in a loop.
_RESERVED_LABELS = (
    REVISION_LABEL,
    POD_NAME_LABEL,
    POD_INDEX_LABEL,
    STATE_LABEL,
    SPECIFIED_DELETE_LABEL,
)

_ROLLING_UPDATE_PATH = ("updateStrategy", "rollingUpdate")
_IS_ORDERED_ROLLING = (
    "self.podManagementPolicy != 'Parallel'"
    " && has(self.updateStrategy) && has(self.updateStrategy.rollingUpdate)"
)
_NEEDS_PARALLEL_MESSAGE = "needs podManagementPolicy Parallel"
_MUST_BE_ONE_MESSAGE = f"must be 1; any other value {_NEEDS_PARALLEL_MESSAGE}"

Retention = Literal["Retain", "Delete"]


class Ordinals(Spec):
    """How the pods are numbered."""

    start: Annotated[Int32, Field(ge=0)] = 0
    """The ordinal of the first pod."""


class ScaleStrategy(Spec):
    """Limits the rate of scale-up."""

    max_unavailable: IntOrPercent | None = None
    """With Parallel, no pod is created while this many are unavailable. The minimum is 1."""


class RetentionPolicy(Spec):
    """When the claims made from volumeClaimTemplates are deleted."""

    when_deleted: Retention = "Retain"
    """What happens to the claims when the set is deleted."""
    when_scaled: Retention = "Retain"
    """What happens to a pod's claims when its ordinal is removed by a scale-down."""


class ClaimUpdateStrategy(Spec):
    """How a change to volumeClaimTemplates affects existing claims."""

    type: Literal["OnDelete", "OnPodRollingUpdate"] = "OnDelete"
    """Claims are never resized. OnPodRollingUpdate is reported in the condition FieldsIgnored."""


class StatefulSetSpec(Spec):
    """Pods with stable names and volumes, which can move to a new image without being recreated."""

    replicas: Annotated[Int32, Field(ge=0, le=10_000)] = 1
    """The number of pods."""
    selector: LabelSelector
    """Must match the template's labels. It cannot be changed."""
    template: StatefulPodTemplate
    """The pod template. A change starts a rollout."""
    service_name: Annotated[
        str, Field(max_length=63, pattern=r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$")
    ] = ""
    """The pods' DNS subdomain. The Service is not created. It cannot be changed."""
    pod_management_policy: Literal["OrderedReady", "Parallel"] = "OrderedReady"
    """OrderedReady creates, removes and updates one pod at a time. Parallel does not wait."""
    ordinals: Ordinals = Field(default_factory=Ordinals)
    reserve_ordinals: tuple[ReservedOrdinals, ...] = ()
    """Ordinals to skip: integers, or inclusive ranges such as "3-5"."""
    revision_history_limit: Annotated[Int32, Field(ge=0)] = 10
    """The number of ControllerRevisions to keep, in addition to those in use."""
    progress_deadline_seconds: Deadline = client_side_default(DEFAULT_DEADLINE)
    """A rollout in which no new pod becomes available for this long gets the condition Stalled. The
    default is 1800."""
    drain_seconds: Count = client_side_default(DEFAULT_DRAIN_SECONDS)
    """How long a pod keeps running, out of rotation, before it is deleted or restarts on a new
    image, so that its requests can finish. It becomes a preStop sleep on each new container that
    has no preStop hook. 0 adds none. The default is 30."""
    scale_strategy: ScaleStrategy = Field(default_factory=ScaleStrategy)
    update_strategy: UpdateStrategy = Field(default_factory=UpdateStrategy)
    lifecycle: Lifecycle = Field(default_factory=Lifecycle)
    volume_claim_templates: tuple[ClaimTemplate, ...] = ()
    """Each pod gets one claim per template, as the volume of the same name."""
    volume_claim_update_strategy: ClaimUpdateStrategy = Field(default_factory=ClaimUpdateStrategy)
    persistent_volume_claim_retention_policy: RetentionPolicy = Field(
        default_factory=RetentionPolicy
    )

    cel = (
        ASCENDING_RANGES_RULE,
        CelRule("self.selector == oldSelf.selector", "cannot be changed", ".selector"),
        CelRule(
            "(has(self.serviceName) ? self.serviceName : '')"
            " == (has(oldSelf.serviceName) ? oldSelf.serviceName : '')",
            "cannot be changed",
            ".serviceName",
        ),
        CelRule(
            "!has(self.selector.matchLabels) || self.selector.matchLabels.all(key,"
            " has(self.template.metadata) && has(self.template.metadata.labels)"
            " && key in self.template.metadata.labels"
            " && self.template.metadata.labels[key] == self.selector.matchLabels[key])",
            "must match the template's labels",
            ".selector",
        ),
        CelRule(
            f"!({_IS_ORDERED_ROLLING}) || self.updateStrategy.rollingUpdate.maxUnavailable == 1",
            _MUST_BE_ONE_MESSAGE,
            ".updateStrategy.rollingUpdate.maxUnavailable",
        ),
        CelRule(
            f"!({_IS_ORDERED_ROLLING}) || !has(self.updateStrategy.rollingUpdate.unorderedUpdate)",
            _NEEDS_PARALLEL_MESSAGE,
            ".updateStrategy.rollingUpdate.unorderedUpdate",
        ),
    )

    @property
    def rolling_update(self) -> RollingUpdate:
        return self.update_strategy.rolling_update

    @property
    def is_ordered(self) -> bool:
        return self.pod_management_policy == "OrderedReady"

    def get_desired_ordinals(self) -> list[int]:
        return get_desired_ordinals(self.replicas, self.ordinals.start, self.reserve_ordinals)

    @override
    def find_problems(self) -> Iterator[Problem]:
        labels = self.template.metadata.labels
        if not self.selector.matches(labels):
            yield Problem(("selector",), "must match the template's labels")
        selector_keys = {requirement.key for requirement in self.selector.match_expressions}
        for label in _RESERVED_LABELS:
            if label in labels:
                yield Problem(("template", "metadata", "labels"), f"must not contain {label}")
            elif label in selector_keys:
                yield Problem(("selector",), f"must not depend on {label}")
        for annotation in (STATE_ANNOTATION, GRACE_ANNOTATION, DRAIN_ANNOTATION):
            if annotation in self.template.metadata.annotations:
                path = ("template", "metadata", "annotations")
                yield Problem(path, f"must not contain {annotation}")
        if self.is_ordered and self.rolling_update.max_unavailable != 1:
            yield Problem((*_ROLLING_UPDATE_PATH, "maxUnavailable"), _MUST_BE_ONE_MESSAGE)
        if self.is_ordered and self.rolling_update.unordered_update:
            yield Problem((*_ROLLING_UPDATE_PATH, "unorderedUpdate"), _NEEDS_PARALLEL_MESSAGE)
        names = [claim.metadata.name for claim in self.volume_claim_templates]
        for index, name in enumerate(names):
            if name in names[:index]:
                field = ("volumeClaimTemplates", index, "metadata", "name")
                yield Problem(field, f"repeats {name!r}")

    def find_ignored_fields(self) -> Iterator[Problem]:
        """Yield the fields that are set but have no effect. Fluid manifests may contain them."""
        if self.volume_claim_update_strategy.type != "OnDelete":
            yield Problem(("volumeClaimUpdateStrategy",), "existing claims are never changed")
        if self.is_ordered and self.scale_strategy.max_unavailable is not None:
            yield Problem(("scaleStrategy",), _NEEDS_PARALLEL_MESSAGE)
        if self.rolling_update.pod_update_policy == "ReCreate":
            cause = "needs a podUpdatePolicy that updates in place"
            if self.rolling_update.in_place_update_strategy.grace_period_seconds:
                yield Problem((*_ROLLING_UPDATE_PATH, "inPlaceUpdateStrategy"), cause)
            if self.lifecycle.in_place_update.model_dump(exclude_defaults=True):
                yield Problem(("lifecycle", "inPlaceUpdate"), cause)
        hooks = {"preNormal": self.lifecycle.pre_normal, "preDelete": self.lifecycle.pre_delete}
        for name, hook in hooks.items():
            if hook.mark_pod_not_ready and not (hook.labels_handler or hook.finalizers_handler):
                yield Problem(("lifecycle", name), "needs a labelsHandler or a finalizersHandler")
        if self.template.metadata.name:
            yield Problem(("template", "metadata", "name"), "a pod is named after its set")
        if self.template.spec.get("hostname"):
            yield Problem(("template", "spec", "hostname"), "a pod's hostname is its name")
        subdomain = self.template.spec.get("subdomain")
        if subdomain and self.service_name not in ("", subdomain):
            yield Problem(("template", "spec", "subdomain"), "serviceName replaces it")


class StatefulSetStatus(StatusSchema):
    """The observed state of the AdvancedStatefulSet."""

    replicas: Int32 | None = None
    """The set's pods, including those that are being deleted."""
    ready_replicas: Int32 | None = None
    """Pods that are Ready."""
    available_replicas: Int32 | None = None
    """Pods that have been Ready for `minReadySeconds`, and wait for no update or hook."""
    current_replicas: Int32 | None = None
    """Pods at `currentRevision`."""
    updated_replicas: Int32 | None = None
    """Pods at `updateRevision`."""
    updated_ready_replicas: Int32 | None = None
    """Pods at `updateRevision` that are Ready."""
    updated_available_replicas: Int32 | None = None
    """Pods at `updateRevision` that are available."""
    current_revision: str = ""
    """The last revision that every pod was ready at. The partition keeps pods on it."""
    update_revision: str = ""
    """The revision of `spec.template`."""
    stable_revision: str = ""
    """Like `currentRevision`, but set only after pods ran it. Its ControllerRevision is kept."""
    collision_count: Int32 | None = None
    """The number of hash collisions in ControllerRevision names."""
    label_selector: str = ""
    """`spec.selector` as text, for autoscalers."""
    rollout: RolloutProgress | None = None


# A revision is named `<set>-<ten characters>`, and that must fit in a label value.
_NAME_RULE = CelRule(
    "self.metadata.name.size() <= 52 && !self.metadata.name.contains('.')",
    "metadata.name must have at most 52 characters and no dot",
)


def _find_admission_problems(meta: Meta, _: StatefulSetSpec) -> Iterator[Problem]:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,50}[a-z0-9])?", meta.key.name):
        yield Problem(("metadata", "name"), "must be a DNS label of at most 52 characters")


ADVANCED_STATEFUL_SET = Kind(
    "workload.fluid.io",
    "v1alpha1",
    "AdvancedStatefulSet",
    "advancedstatefulsets",
    StatefulSetSpec,
    StatefulSetStatus,
    columns=(
        PrinterColumn("Desired", ".spec.replicas", "integer"),
        PrinterColumn("Current", ".status.replicas", "integer"),
        PrinterColumn("Updated", ".status.updatedReplicas", "integer"),
        PrinterColumn("Ready", ".status.readyReplicas", "integer"),
        build_condition_column("Reason", "Available", "reason"),
        PrinterColumn("Containers", ".spec.template.spec.containers[*].name", priority=1),
        PrinterColumn("Images", ".spec.template.spec.containers[*].image", priority=1),
    ),
    short_names=("asts",),
    categories=("fluid",),
    scalable=True,
    cel=(_NAME_RULE,),
    admission_rules=_find_admission_problems,
)
