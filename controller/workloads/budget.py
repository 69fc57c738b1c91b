"""Availability budgets for a rollout. A unit is a pod, a role replica or a group."""

from datastore.workloads.int_or_percent import resolve_int_or_percent


def resolve_max_unavailable(value: int | str, desired: int) -> int:
    """Resolve `value` against `desired`.

    Rounds down, but to at least 1, so that scaling a workload down cannot block its rollout.
    """
    return max(1, resolve_int_or_percent(value, desired))


def resolve_partition(partition: int | str | None, desired: int) -> int:
    """Return how many units `partition` keeps at the old revision. Percentages round up."""
    return 0 if partition is None else resolve_int_or_percent(partition, desired, round_up=True)


def compute_disruption_budget(
    *, existing: int, desired: int, max_unavailable: int, in_flight: int
) -> int:
    """Return how many more units may be disrupted while `in_flight` of `existing` are down."""
    min_available = max(0, desired - max_unavailable)
    return max(0, existing - min_available - in_flight)
