"""Switches an adapter to a new source, so that only one version serves at a time. No I/O.

Pods that have loaded any other version are listed in `status.drainingPods`. The old version serves
while the new one loads on half of the pods. One status write then swaps the halves.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from controller.adapters.placement import (
    LOADING_ACTIONS,
    AdapterAction,
    AdapterPodState,
    can_serve,
    rank_units,
)
from datastore.adapter import ModelAdapterSpec


class Cutover(NamedTuple):
    serving_source: str
    """The version that serves requests. Empty if none can."""
    actions: dict[AdapterPodState, AdapterAction]


def plan_cutover(
    spec: ModelAdapterSpec,
    pods: Sequence[AdapterPodState],
    desired: Sequence[AdapterPodState],
    last_source: str,
) -> Cutover:
    """Plan the trials and replacements.

    `desired` are the pods that should load the adapter. `last_source` was serving until now.
    """
    holders = _group_by_source(spec, pods)
    source = max(
        holders, key=lambda s: (s == last_source, len(holders[s]), s == spec.source), default=""
    )
    if any(pod.is_unknown for pod in pods):
        return Cutover(source, {})
    actions: dict[AdapterPodState, AdapterAction] = dict.fromkeys(
        _select_trials(pods, desired), "trial"
    )
    if source not in ("", spec.source):
        if any(_is_first_attempt_pending(pod, pod in actions) for pod in desired):
            return Cutover(source, actions)
        batch = _select_first_batch(spec.adapter_name, desired, holders[source])
        if batch is None or batch:
            return Cutover(source, actions | {p: "replace" for p in batch or () if p.is_idle})
        source = spec.source
    return Cutover(
        source, actions | {p: "replace" for p in desired if p.is_replaceable and p.is_idle}
    )


def is_draining(pod: AdapterPodState, spec: ModelAdapterSpec, serving_source: str) -> bool:
    """Whether `pod` has loaded, or is loading, a version other than `serving_source`."""
    if not serving_source:
        return False
    if pod.active_action == "load":
        return pod.is_abandoned or spec.source != serving_source
    if pod.version is None:
        return pod.was_draining
    return pod.is_loaded and _get_source(spec, pod) != serving_source


def _get_source(spec: ModelAdapterSpec, pod: AdapterPodState) -> str:
    return spec.source if pod.version == "current" else pod.source


def _group_by_source(
    spec: ModelAdapterSpec, states: Sequence[AdapterPodState]
) -> dict[str, list[AdapterPodState]]:
    """Return the usable pods of each version that can serve a request."""
    holders = defaultdict(list)
    for state in states:
        if state.is_usable:
            holders[_get_source(spec, state)].append(state)
    return {source: pods for source, pods in holders.items() if can_serve(pods)}


def _select_trials(
    pods: Sequence[AdapterPodState], desired: Sequence[AdapterPodState]
) -> list[AdapterPodState]:
    """Select the pods to start a trial on.

    A new source may crash an engine, so only one pod tries it until it has loaded once.
    """
    candidates = [pod for pod in desired if not (pod.is_abandoned or pod.trial_passed)]
    outdated = sorted((p for p in candidates if p.version == "outdated"), key=lambda p: p.name)
    if any(pod.is_serving or pod.trial_passed for pod in pods):
        return [pod for pod in outdated if pod.is_idle]
    if any(
        p.version == "nothing" or (p.active_action == "trial" and not p.problem) for p in candidates
    ):
        return []
    trial_pod = max(outdated, key=lambda pod: pod.failure_count, default=None)
    return [trial_pod] if trial_pod and trial_pod.is_idle else []


def _is_first_attempt_pending(pod: AdapterPodState, starts_trial: bool) -> bool:
    """Whether the cutover waits for the first attempt of `pod`, to keep both halves complete."""
    is_loading = pod.active_action in LOADING_ACTIONS or (pod.version == "nothing" and pod.is_idle)
    return (is_loading or starts_trial) and not (
        pod.failure_count or pod.problem or pod.is_abandoned
    )


def _select_first_batch(
    adapter: str, desired: Sequence[AdapterPodState], old_holders: Sequence[AdapterPodState]
) -> list[AdapterPodState] | None:
    """Return the pods to replace before the cutover, or None if too few can load the new source."""
    candidates = [pod for pod in desired if pod.is_serving or pod.is_replaceable]
    target_count = min(sum(not pod.problem for pod in desired) // 2, len(old_holders))
    if len(candidates) < target_count or not can_serve(candidates):
        return None
    # A pod whose replacement has begun stays in the batch.
    batch = {pod for pod in candidates if pod.is_serving or pod.active_action == "replace"}
    for unit in sorted(rank_units(adapter, candidates), key=lambda unit: unit[0].group or ""):
        if can_serve(batch) and len(batch) >= target_count:
            break
        extended = batch.union(unit)
        if not can_serve(batch) or can_serve([p for p in old_holders if p not in extended]):
            batch = extended
    return [pod for pod in candidates if pod in batch and not pod.is_serving]
