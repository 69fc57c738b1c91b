"""The state of one adapter on one pod, and the order in which pods are selected. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Literal

from datastore.server import PDRole

AdapterAction = Literal["load", "trial", "remove_trial", "replace", "unload"]
"""A `trial` loads a new source under another name, and a `replace` then swaps the versions."""

LOADING_ACTIONS = ("load", "trial", "replace")
UNLOADING_ACTIONS = ("replace", "unload")


@dataclass(frozen=True, slots=True, eq=False)
class AdapterPodState:
    """The state of one adapter on one pod."""

    name: str
    eligible: bool = True
    """Whether it is a ready pod of the server. Other pods only get unload calls."""
    role: PDRole | None = None
    group: str | None = None
    version: Literal["nothing", "current", "outdated"] | None = "nothing"
    """The loaded version. None before the first poll, and while `problem` is set."""
    problem: str = ""
    """Why no call can be made to the engine."""
    active_action: AdapterAction | None = None
    failure_count: int = 0
    error: str = ""
    """The error of the last call."""
    is_backoff_over: bool = True
    is_abandoned: bool = False
    """Whether `active_action` is for a source that is no longer desired. Nothing waits for it."""
    source: str = ""
    """The `root` that the engine lists for the adapter."""
    trial_passed: bool = False
    """Whether the spec's source has loaded under the trial name."""
    is_trial_loaded: bool = False
    was_draining: bool = False
    """Whether the stored status lists the pod in `drainingPods`."""

    @property
    def is_unknown(self) -> bool:
        return self.version is None and not self.problem

    @property
    def is_loaded(self) -> bool:
        return self.version in ("current", "outdated")

    @property
    def is_usable(self) -> bool:
        """Whether the pod can serve requests with its loaded version."""
        is_changing = self.active_action in ("load", *UNLOADING_ACTIONS)
        return self.eligible and self.is_loaded and not is_changing

    @property
    def is_serving(self) -> bool:
        return self.is_usable and self.version == "current"

    @property
    def is_replaceable(self) -> bool:
        """Whether `replace` can start, or is in progress."""
        return self.trial_passed and (self.version == "outdated" or self.active_action == "replace")

    @property
    def is_idle(self) -> bool:
        return self.is_backoff_over and not self.active_action


def can_serve(pods: Collection[AdapterPodState]) -> bool:
    """Whether `pods` has a pod with no role, or a prefill and a decode pod of one group."""
    prefill_groups = {pod.group for pod in pods if pod.role == "prefill"}
    return any(not p.role or (p.role == "decode" and p.group in prefill_groups) for p in pods)


def rank_units(adapter: str, pods: Sequence[AdapterPodState]) -> list[tuple[AdapterPodState, ...]]:
    """Rank the units that `replicas` counts, best first: pods, or prefill-decode pairs."""
    ranks = {pod: _rank_pod(adapter, pod) for pod in pods}
    units: list[tuple[AdapterPodState, ...]] = []
    groups: defaultdict[str | None, dict[PDRole, list[AdapterPodState]]] = defaultdict(dict)
    for pod in sorted(pods, key=ranks.__getitem__):
        if pod.role:
            groups[pod.group].setdefault(pod.role, []).append(pod)
        else:
            units.append((pod,))
    for roles in groups.values():
        pair_count = max(map(len, roles.values())) if len(roles) == 2 else 0
        units += (
            tuple(role_pods[n % len(role_pods)] for role_pods in roles.values())
            for n in range(pair_count)
        )

    def rank_unit(unit: tuple[AdapterPodState, ...]) -> tuple[int, ...]:
        *worst, tie_break = map(max, zip(*map(ranks.__getitem__, unit), strict=True))
        return *worst, -sum(pod.is_serving for pod in unit), tie_break

    return sorted(units, key=rank_unit)


def _rank_pod(adapter: str, pod: AdapterPodState) -> tuple[int, ...]:
    """Return the sort key of `pod`. A hash breaks ties, to spread adapters over the pods.

    An empty pod precedes an outdated one, which keeps serving during the load.
    """
    digest = blake2b(f"{adapter} {pod.name}".encode(), digest_size=8).digest()
    penalties = (
        True,
        bool(pod.problem) or pod.active_action == "unload" or pod.is_abandoned,
        not (pod.active_action in LOADING_ACTIONS or pod.is_replaceable),
        pod.version == "outdated",
        pod.failure_count,
    )
    return *((0,) * len(penalties) if pod.is_serving else penalties), int.from_bytes(digest)
