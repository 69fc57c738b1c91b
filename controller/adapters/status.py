"""Builds a ModelAdapter's status from the engines' model lists, never from call results."""

from collections.abc import Sequence

from controller.adapters.placement import AdapterPodState, can_serve
from controller.adapters.plan import AdapterPlan
from controller.runtime.conditions import Condition, ConditionCause, Status, format_truncated_list
from datastore.adapter import MAX_STATUS_PODS

READY = "Ready"
LOADED = "Loaded"
LOADING = "Loading"
LOAD_FAILED = "LoadFailed"
NO_READY_PODS = "NoReadyPods"
UNLOADING = "Unloading"
INVALID_SPEC = "InvalidSpec"
SERVER_NOT_FOUND = "ModelServerNotFound"
UNSUPPORTED_SERVER = "UnsupportedModelServer"
NAME_CONFLICT = "NameConflict"

UP_TO_DATE = "UpToDate"
PROGRESSING = "Progressing"
PODS_FAILING = "PodsFailing"
NOT_ENOUGH_PODS = "NotEnoughPods"


def build_status(source: str, pods: Sequence[AdapterPodState], plan: AdapterPlan) -> Status:
    serving, desired = [pod for pod in pods if pod.is_serving], set(plan.desired)
    summary = f"{sum(pod.is_serving for pod in desired)} of {len(desired)} pods hold the adapter"
    serves_old_source = plan.serving_source not in ("", source)
    if serves_old_source:
        summary += f", and {plan.serving_source} still takes its requests"
    missing = [pod for pod in plan.desired if not pod.is_serving]
    surplus = [pod for pod in pods if pod not in desired and (pod.is_loaded or pod.active_action)]
    # While desired pods are missing the adapter, report every pod that has rejected it.
    not_serving = [p for p in pods if not p.is_serving and (p in desired or p.error)]
    failing = _describe_errors(not_serving if missing else surplus)

    if can_serve(serving) and not serves_old_source:
        ready = Condition(READY, True, LOADED, summary)
    elif failing and missing:
        ready = Condition(READY, False, LOAD_FAILED, failing)
    elif missing or serves_old_source:
        ready = Condition(READY, False, LOADING, summary)
    else:
        detail = "no ready pod, or no group with a ready pod of each role"
        ready = Condition(READY, False, NO_READY_PODS, f"The ModelServer has {detail}")

    if failing:
        up_to_date = Condition(UP_TO_DATE, False, PODS_FAILING, f"{summary}: {failing}")
    elif missing or surplus:
        waiting = format_truncated_list([pod.name for pod in (*missing, *surplus)])
        up_to_date = Condition(UP_TO_DATE, False, PROGRESSING, f"{summary}; waiting for {waiting}")
    elif plan.has_too_few_pods or not ready.status:
        message = "The ModelServer has too few ready pods"
        up_to_date = Condition(UP_TO_DATE, False, NOT_ENOUGH_PODS, message)
    else:
        up_to_date = Condition(UP_TO_DATE, True, UP_TO_DATE, summary)

    fields = {
        "desiredReplicas": len(desired),
        "readyReplicas": len(serving),
        "pods": [pod.name for pod in serving[:MAX_STATUS_PODS]] or None,
        "servingSource": plan.serving_source or None,
        "drainingPods": [pod.name for pod in plan.draining] or None,
    }
    return Status((ready, up_to_date), fields)


def build_halted_status(cause: ConditionCause) -> Status:
    conditions = tuple(Condition(type, False, *cause) for type in (READY, UP_TO_DATE))
    return Status(conditions, {"desiredReplicas": 0, "readyReplicas": 0})


def describe_pending_pods(pods: Sequence[AdapterPodState]) -> str:
    """Describe the `pods` that a deletion waits for, with the errors if any are known."""
    return _describe_errors(pods) or format_truncated_list([pod.name for pod in pods])


def _describe_errors(pods: Sequence[AdapterPodState]) -> str:
    return format_truncated_list(
        [f"{p.name} {cause}" for p in pods if (cause := p.problem or p.error)], "; "
    )
