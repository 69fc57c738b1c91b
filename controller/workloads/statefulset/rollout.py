"""Selects the pods that a rollout updates now, and the revision of each new pod."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

from controller.workloads.budget import compute_disruption_budget, resolve_max_unavailable
from controller.workloads.statefulset.in_place import InPlaceChange, compute_in_place_change
from controller.workloads.statefulset.ordering import sort_for_update
from controller.workloads.statefulset.snapshot import StatefulSetSnapshot
from controller.workloads.statefulset.stateful_pod import StatefulPod


@dataclass(frozen=True, slots=True)
class RolloutSelection:
    selected: list[tuple[StatefulPod, InPlaceChange | None]] = field(default_factory=list)
    """Each pod to update, with its in-place change, or None to recreate it."""
    not_updatable: list[StatefulPod] = field(default_factory=list)
    """Outdated pods that InPlaceOnly forbids to recreate."""


def select_revisions(snapshot: StatefulSetSnapshot, missing: Collection[int]) -> Iterator[str]:
    """Select the revision for each `missing` ordinal. The partition applies to new pods too."""
    rolling, update = snapshot.spec.rolling_update, snapshot.history.update_revision
    if rolling.unordered_update:
        old = sum(m.alive and m.revision != update for m in snapshot.get_desired_pods())
        protected = set(list(missing)[: max(0, rolling.partition - old)])
    else:
        protected = set(snapshot.desired_ordinals[: rolling.partition])
    return (snapshot.current_revision if ordinal in protected else update for ordinal in missing)


def plan_rollout(snapshot: StatefulSetSnapshot, create_count: int) -> RolloutSelection:
    """Select the pods to update. `create_count` is the number of pods that the plan creates."""
    spec, pods, rollout = snapshot.spec, snapshot.get_desired_pods(), RolloutSelection()
    if spec.update_strategy.type == "OnDelete":
        return rollout
    stuck, changes = _find_stuck_ordinals(snapshot, pods), _compute_changes(snapshot, pods)
    budget = _UpdateBudget(snapshot, pods, create_count)
    for stateful_pod in _list_candidates(snapshot, pods, stuck):
        change = None if stateful_pod.marked_for_deletion else changes.get(stateful_pod.revision)
        recreate = change is None and not stateful_pod.marked_for_deletion
        if recreate and spec.rolling_update.pod_update_policy == "InPlaceOnly":
            rollout.not_updatable.append(stateful_pod)
        elif stateful_pod.preparing or (
            not spec.rolling_update.paused
            and budget.allows_update(stateful_pod, stateful_pod.ordinal in stuck)
        ):
            budget.consume(stateful_pod)
            rollout.selected.append((stateful_pod, change))
    return rollout


class _UpdateBudget:
    """The remaining availability budget while a rollout iterates over its candidates."""

    def __init__(
        self, snapshot: StatefulSetSnapshot, pods: list[StatefulPod], create_count: int
    ) -> None:
        spec, update = snapshot.spec, snapshot.history.update_revision
        limit = resolve_max_unavailable(spec.rolling_update.max_unavailable, spec.replicas)
        compute_slots = partial(
            compute_disruption_budget,
            existing=len(pods),
            desired=spec.replicas,
            max_unavailable=limit,
        )
        unavailable = [stateful_pod for stateful_pod in pods if not stateful_pod.available]
        self._slots = compute_slots(in_flight=len(unavailable))
        # A pod within minReadySeconds is unavailable but serves requests. If updating it consumed
        # no budget, an edit just after startup would disrupt the whole set at once.
        in_flight = sum(not pod.serving or pod.revision == update for pod in unavailable)
        self._serving_slots = compute_slots(in_flight=in_flight)
        # A stuck pod is already unavailable, so it needs no slot. It waits only for the new
        # revision's pods to become available, or a bad revision would spread to every pod that
        # fails.
        unverified_count = sum(
            stateful_pod.pod.terminating or stateful_pod.revision == update
            for stateful_pod in unavailable
        )
        self._repair_slots = limit - create_count - unverified_count
        # OrderedReady updates only after it has created and removed.
        scaled = not unavailable and len(pods) == spec.replicas == len(snapshot.pods_by_ordinal)
        self._advancing = scaled or not spec.is_ordered

    def allows_update(self, stateful_pod: StatefulPod, stuck: bool) -> bool:
        """Whether the pod may be updated. After one gets no slot, only stuck or marked ones may."""
        if stateful_pod.serving:
            slots = self._slots if stateful_pod.available else self._serving_slots
            self._advancing &= slots > 0
            return self._advancing
        is_repairable = stuck and self._repair_slots > 0
        return self._advancing or stateful_pod.marked_for_deletion or is_repairable

    def consume(self, stateful_pod: StatefulPod) -> None:
        self._slots -= stateful_pod.available
        self._serving_slots -= stateful_pod.serving
        self._repair_slots -= 1


def _list_candidates(
    snapshot: StatefulSetSnapshot, pods: list[StatefulPod], stuck: Collection[int]
) -> list[StatefulPod]:
    """Return the pods marked for deletion, followed by the outdated ones outside the partition."""
    rolling, update = snapshot.spec.rolling_update, snapshot.history.update_revision
    order = sort_for_update(pods, rolling.unordered_update)
    outdated = [pod for pod in order if pod.alive and pod.revision != update]
    if rolling.unordered_update:
        # Here the partition is only a count. It should not protect an unavailable pod.
        prioritized = sorted(outdated, key=lambda m: (not m.preparing, m.ordinal not in stuck))
        protected = {m.ordinal for m in prioritized[max(0, len(prioritized) - rolling.partition) :]}
    else:
        protected = set(snapshot.desired_ordinals[: rolling.partition])
    marked = [m for m in reversed(pods) if m.alive and m.marked_for_deletion]
    return marked + [m for m in outdated if not (m.ordinal in protected or m.marked_for_deletion)]


def _compute_changes(
    snapshot: StatefulSetSnapshot, pods: list[StatefulPod]
) -> dict[str, InPlaceChange | None]:
    """Return, for each old revision of `pods`, the in-place change to the update revision."""
    if snapshot.spec.rolling_update.pod_update_policy == "ReCreate":
        return {}
    templates, update = snapshot.history.templates, snapshot.history.update_revision
    return {
        name: compute_in_place_change(templates[name], templates[update], update)
        for name in {stateful_pod.revision for stateful_pod in pods} - {update}
        if name in templates
    }


def _find_stuck_ordinals(snapshot: StatefulSetSnapshot, pods: list[StatefulPod]) -> set[int]:
    """Return the ordinals of the unavailable pods that are unlikely to recover."""
    is_current_available = any(
        m.available and m.revision == snapshot.current_revision for m in pods
    )
    return {
        p.ordinal
        for p in pods
        if not p.available
        and (p.pod.problem or p.revision != snapshot.current_revision or not is_current_available)
    }
