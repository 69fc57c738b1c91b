"""The order in which a rollout updates pods."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from string import digits

from controller.workloads.statefulset.stateful_pod import StatefulPod
from datastore.workloads.statefulset_update import PriorityStrategy, UnorderedUpdate

_Predicate = Callable[[StatefulPod], bool]


def sort_for_update(
    pods: Sequence[StatefulPod], strategy: UnorderedUpdate | None
) -> list[StatefulPod]:
    """Sort `pods` in update order. Include updated pods, so that the order stays constant."""
    order = sorted(pods, key=lambda stateful_pod: -stateful_pod.ordinal)
    if strategy is None:
        return order
    order.sort(key=lambda p: _rank_by_priority(strategy.priority_strategy, p.pod.labels))
    terms = [partial(_has_label, term.key, term.value) for term in strategy.scatter_strategy]
    for term in sorted(terms, key=lambda term: -sum(map(term, order))):
        order = _scatter_pods(order, term)
    return order


def _has_label(key: str, value: str, stateful_pod: StatefulPod) -> bool:
    return stateful_pod.pod.labels.get(key) == value


def _rank_by_priority(priority: PriorityStrategy, labels: Mapping[str, str]) -> tuple[int, int]:
    """Return the sort key for a pod's `labels`. The lowest is updated first."""
    for index, term in enumerate(priority.order_priority):
        if (value := labels.get(term.ordered_key)) is not None:
            return index, -int(value[len(value.rstrip(digits)) :] or 0)
    return -1, -sum(t.weight for t in priority.weight_priority if t.match_selector.matches(labels))


def _scatter_pods(order: list[StatefulPod], matches: _Predicate) -> list[StatefulPod]:
    """Distribute the matching pods evenly, with one at each end: MMMuuuu becomes MuuMuuM."""
    matching = [stateful_pod for stateful_pod in order if matches(stateful_pod)]
    others = [stateful_pod for stateful_pod in order if not matches(stateful_pod)]
    if len(matching) < 2 or len(others) < 2:
        return order
    gap_count, scattered, start = len(matching) - 1, [], 0
    for index, stateful_pod in enumerate(matching):
        end = -(-index * len(others) // gap_count)  # Rounded up.
        scattered += [*others[start:end], stateful_pod]
        start = end
    return scattered
