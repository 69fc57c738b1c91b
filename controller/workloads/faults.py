"""Decides when to replace a faulty pod: after a grace period, with exponential backoff.

Failures are counted by pod name, so the count outlives the pod. The faulty pod and its logs are
kept during the delay. A new revision, or a controller restart, resets all counts and periods.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from controller.runtime.conditions import Condition, format_truncated_list
from controller.workloads.pods import WorkloadPod

BACKING_OFF = "BackingOff"
PODS_KEEP_FAILING = "PodsKeepFailing"

_MAX_BACKOFF_SECONDS = 300
_BACKOFF_RESET_SECONDS = 600


@dataclass(frozen=True, slots=True)
class PodFaults:
    due_uids: frozenset[str] = frozenset()
    """UIDs of the faulty pods whose delay has elapsed."""
    next_due_in: float | None = None
    """Seconds until the next faulty pod is due."""
    repeated_failures: Mapping[str, str] = field(default_factory=dict)
    """By pod name, a message for each pod that has failed repeatedly and is still not ready."""

    def build_conditions(self) -> tuple[Condition, ...]:
        if not self.repeated_failures:
            return ()
        message = format_truncated_list(list(self.repeated_failures.values()), "; ")
        return (Condition(BACKING_OFF, True, PODS_KEEP_FAILING, message),)


@dataclass(slots=True)
class _FailureRecord:
    uid: str
    failure_count: int
    faulty_since: float | None
    """None while the pod is not faulty."""
    last_seen_at: float = 0
    diagnosis: str = ""
    was_due: bool = False

    @property
    def backoff_seconds(self) -> int:
        if self.failure_count < 2:
            return 0
        return min(_MAX_BACKOFF_SECONDS, 1 << min(self.failure_count - 2, 16))


class PodFailureBackoff:
    def __init__(self) -> None:
        self._revision = ""
        self._records: dict[str, _FailureRecord] = {}

    def update(
        self,
        pods: Iterable[WorkloadPod],
        faulty_pods: Sequence[WorkloadPod],
        revision: str,
        grace_seconds: float,
        now: float,
    ) -> PodFaults:
        """Record `faulty_pods`, a subset of `pods`.

        With infinite `grace_seconds`, no pod is ever due.
        """
        if revision != self._revision:
            self._revision = revision
            for record in self._records.values():
                record.failure_count, record.was_due = 1, False
        remaining_seconds = {
            pod.uid: self._record_failure(pod, grace_seconds, now) for pod in faulty_pods
        }
        self._records = {
            n: r for n, r in self._records.items() if now < r.last_seen_at + _BACKOFF_RESET_SECONDS
        }
        if not self._records:
            return PodFaults()
        ready_names = {pod.name for pod in pods if pod.ready}
        for record in self._records.values():
            if record.uid not in remaining_seconds:
                record.faulty_since = None
        return PodFaults(
            frozenset(uid for uid, seconds in remaining_seconds.items() if seconds <= 0),
            min(
                (seconds for seconds in remaining_seconds.values() if 0 < seconds < math.inf),
                default=None,
            ),
            {
                name: f"{name} has failed {record.failure_count} times in a row "
                f"({record.diagnosis}), so it is replaced after "
                f"{max(grace_seconds, record.backoff_seconds):g} s"
                for name, record in sorted(self._records.items())
                if record.failure_count > 1 and name not in ready_names
            },
        )

    def _record_failure(self, pod: WorkloadPod, grace_seconds: float, now: float) -> float:
        """Return the seconds until `pod` is due for replacement."""
        record = self._records.get(pod.name)
        if record is None or (
            record.faulty_since is None and now >= record.last_seen_at + _BACKOFF_RESET_SECONDS
        ):
            record = self._records[pod.name] = _FailureRecord(pod.uid, 1, now)
        elif record.uid != pod.uid:
            record = self._records[pod.name] = _FailureRecord(
                pod.uid, record.failure_count + record.was_due, now
            )
        if record.faulty_since is None:
            record.faulty_since = now
        record.last_seen_at, record.diagnosis = now, pod.diagnosis or pod.phase
        remaining_seconds = record.faulty_since + max(grace_seconds, record.backoff_seconds) - now
        record.was_due = remaining_seconds <= 0
        return remaining_seconds
