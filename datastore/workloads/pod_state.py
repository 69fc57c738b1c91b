"""Pod labels and annotations for drains and in-place updates, which the router also reads."""

from collections.abc import Mapping

STATE_LABEL = "lifecycle.workload.fluid.io/state"
STATE_ANNOTATION = "workload.fluid.io/inplace-update-state"
GRACE_ANNOTATION = "workload.fluid.io/inplace-update-grace"
UPDATING = "Updating"
SERVING_STATE_ANNOTATION = "modelserving.volcano.sh/inplace-update-state"
DRAIN_ANNOTATION = "inferlane/drain-until"
"""The time when the controller will delete or update a pod that has no preStop hook."""


def is_draining_or_updating(labels: Mapping[str, str], annotations: Mapping[str, str]) -> bool:
    """Return True from the start of a drain until the pod is deleted or its new container runs.

    A ModelServing's pod stays Ready at first. So does a pod created before its set's in-place
    policy, since it cannot gain a readiness gate. Both must still stop receiving requests.
    """
    if DRAIN_ANNOTATION in annotations:
        return True
    if '"lastContainerStatuses"' in annotations.get(SERVING_STATE_ANNOTATION, ""):
        return True
    state = annotations.get(STATE_ANNOTATION, "")
    return labels.get(STATE_LABEL) == UPDATING and '"updateImages":true' in state
