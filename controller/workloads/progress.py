"""Tracks a rollout's progress against its deadline.

Progress is a new maximum of ready pods at the update revision, so a flapping pod makes none. The
record is stored in `status.rollout`, so the deadline survives a change of leader.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from controller.kube.resources import Json
from controller.runtime.conditions import Condition, format_timestamp

STALLED = "Stalled"
DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"


@dataclass(frozen=True, slots=True)
class RolloutState:
    """The state of a workload's pods in one reconcile."""

    revision: str
    generation: int
    ready_pods: int
    """The number of ready pods at `revision`."""
    outdated: bool
    """Some pod is still to be replaced."""
    settled: bool
    """No action is pending, and nothing is being waited for."""
    stable: bool
    """`revision` is the stable revision, so waiting for its pods is scaling or recovery."""
    paused: bool = False


def track_progress(
    state: RolloutState, persisted_status: Mapping[str, Any], now: float
) -> Json | None:
    """Return the next `status.rollout`, or None if no rollout is in progress."""
    previous = persisted_status.get("rollout")
    is_new_revision = persisted_status.get("updateRevision") != state.revision
    if state.settled or (state.stable and not (previous or is_new_revision or state.outdated)):
        return None
    max_ready, last_progress_time = state.ready_pods, format_timestamp(math.ceil(now))
    if previous and not is_new_revision and max_ready <= previous.get("readyPods", 0):
        last_progress_time = previous.get("lastProgressTime", last_progress_time)
        # An edit may have scaled the workload below `readyPods`. That is not progress either.
        if previous.get("observedGeneration") == state.generation:
            max_ready = previous.get("readyPods", 0)
    record: Json = {"observedGeneration": state.generation, "readyPods": max_ready}
    return record if state.paused else record | {"lastProgressTime": last_progress_time}


def get_remaining_seconds(record: Json | None, deadline_seconds: int, now: float) -> float:
    if not record or "lastProgressTime" not in record:
        return math.inf
    return datetime.fromisoformat(record["lastProgressTime"]).timestamp() + deadline_seconds - now


def build_conditions(
    record: Json | None, deadline_seconds: int, now: float, cause: str
) -> tuple[Condition, ...]:
    if get_remaining_seconds(record, deadline_seconds, now) > 0:
        return ()
    message = f"The rollout has made no progress for {deadline_seconds} s. {cause}"
    return (Condition(STALLED, True, DEADLINE_EXCEEDED, message),)
