"""Selects the pods that should load an adapter, and the next action for each. No I/O.

No placement is stored: pods that have loaded the adapter rank first, so a new leader moves nothing.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from controller.adapters.cutover import is_draining, plan_cutover
from controller.adapters.placement import AdapterAction, AdapterPodState, rank_units
from datastore.adapter import ModelAdapterSpec


class AdapterPlan(NamedTuple):
    desired: list[AdapterPodState]
    actions: dict[AdapterPodState, AdapterAction]
    serving_source: str
    """The version that serves requests. Empty if none can."""
    draining: list[AdapterPodState]
    """The pods with another version, which must get no requests."""
    has_too_few_pods: bool
    """Whether there are fewer units than `replicas`."""


def build_plan(
    spec: ModelAdapterSpec, pods: Sequence[AdapterPodState], last_source: str = ""
) -> AdapterPlan:
    """Plan one reconcile. `last_source` is the last non-empty `serving_source`."""
    desired = [pod for pod in pods if pod.eligible]
    units = rank_units(spec.adapter_name, desired)
    if spec.replicas:
        desired = list(dict.fromkeys(pod for unit in units[: spec.replicas] for pod in unit))
    source, replacements = plan_cutover(spec, pods, desired, last_source)
    draining = [pod for pod in pods if is_draining(pod, spec, source)]
    if spec.replicas and any(pod.is_unknown for pod in pods):
        return AdapterPlan(
            desired, {}, source, draining, has_too_few_pods=False
        )  # It may already have the adapter.
    loads: dict[AdapterPodState, AdapterAction] = {
        p: "load" for p in desired if p.version == "nothing" and p.is_idle
    }
    # The adapter is unloaded from a pod of the server only after the desired pods serve it.
    is_fully_loaded = (
        bool(desired) and source in ("", spec.source) and all(pod.is_serving for pod in desired)
    )
    kept = set(desired)
    surplus = (p for p in pods if p not in kept and (is_fully_loaded or not p.eligible))
    actions = replacements | plan_trial_removals(pods) | loads | plan_unloads(surplus)
    return AdapterPlan(desired, actions, source, draining, len(units) < (spec.replicas or 0))


def plan_unloads(pods: Iterable[AdapterPodState]) -> dict[AdapterPodState, AdapterAction]:
    return {pod: "unload" for pod in pods if pod.is_loaded and pod.is_idle}


def plan_trial_removals(pods: Iterable[AdapterPodState]) -> dict[AdapterPodState, AdapterAction]:
    """A trial leaves its name loaded if its controller stops, or if its unload fails."""
    return {pod: "remove_trial" for pod in pods if pod.is_trial_loaded and pod.is_idle}
