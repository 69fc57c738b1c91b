"""Selects the units to add and to delete. The rules are the same for groups and role replicas.

A surge unit is a temporary unit that a rollout adds above the desired ordinals. It counts only
toward the ready units.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice, takewhile
from typing import Protocol, Self

from controller.workloads.budget import (
    compute_disruption_budget,
    resolve_max_unavailable,
    resolve_partition,
)
from controller.workloads.pods import WorkloadPod
from datastore.workloads.int_or_percent import resolve_int_or_percent
from datastore.workloads.serving import ModelServingSpec
from datastore.workloads.serving_role import ServingRole
from datastore.workloads.serving_rollout import RollingUpdateConfiguration


class Unit(Protocol):
    @property
    def ordinal(self) -> int: ...
    @property
    def pods(self) -> Sequence[WorkloadPod]: ...
    @property
    def ready(self) -> bool: ...
    @property
    def outdated(self) -> bool: ...
    @property
    def deleting(self) -> bool: ...
    @property
    def updating(self) -> bool: ...
    @property
    def surge(self) -> bool: ...
    @property
    def ends_partition(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class RolloutBudget:
    """The desired count and rollout limits of all groups, or of one role's replicas in a group."""

    desired: int
    max_unavailable: int = 1
    partition: int = 0
    max_surge: int = 0
    recreate_reason: str = ""
    """Why no unit can be updated in place, or "" if units can be."""

    @classmethod
    def from_policy(
        cls, spec: ModelServingSpec, desired: int, policy: ServingRole | RollingUpdateConfiguration
    ) -> Self:
        recreate_reason = spec.get_in_place_blocker(policy)
        surge = (
            resolve_int_or_percent(policy.max_surge, desired, round_up=True)
            if recreate_reason and desired
            else 0
        )
        if surge:  # With a surge, the default maxUnavailable of 1 must not remove the only unit.
            unavailable_count = min(
                resolve_int_or_percent(policy.max_unavailable, desired), desired - 1
            )
        else:
            unavailable_count = resolve_max_unavailable(policy.max_unavailable, desired)
        partition = resolve_partition(policy.partition, desired)
        return cls(desired, unavailable_count, partition, surge, recreate_reason)

    def get_protected_ordinals(self, units: Sequence[Unit]) -> set[int]:
        if not self.partition:
            return set()
        return set(sorted(unit.ordinal for unit in units if not unit.surge)[: self.partition])

    def get_partition_end(self, units: Sequence[Unit]) -> int:
        """Return the first ordinal outside the partition.

        After the rollout has deleted a unit, only the `PARTITION_END` annotation distinguishes an
        old gap from a lost unit.
        """
        marked = self.get_protected_ordinals(units) & {
            unit.ordinal for unit in units if unit.ends_partition
        }
        return max([self.partition, *(ordinal + 1 for ordinal in marked)])

    def get_promoted_surge(self, units: Sequence[Unit]) -> list[int]:
        """Return the surge units that become regular, after a scale-up or a lower `maxSurge`."""
        surge_units = sorted(
            (u for u in units if u.surge), key=lambda u: (-_rank_health(u), u.ordinal)
        )
        kept = [unit.ordinal for unit in surge_units if unit.ordinal >= self.desired][
            : self.max_surge
        ]
        return [unit.ordinal for unit in surge_units if unit.ordinal not in kept]

    def get_missing_ordinals(self, units: Sequence[Unit]) -> Iterator[int]:
        """Return the lowest unused ordinals, except any that pushes a unit out of the partition.

        A unit that is being deleted still occupies its ordinal.
        """
        end = self.get_partition_end(units)
        regular_ordinals = [u.ordinal for u in units if not u.surge]
        inside = _iter_unused_ordinals(
            units, 0, self.partition - sum(ordinal < end for ordinal in regular_ordinals)
        )
        unused = chain(
            takewhile(lambda n: n < end, inside), _iter_unused_ordinals(units, end, self.desired)
        )
        return islice(unused, max(0, self.desired - len(regular_ordinals)))

    def get_missing_surge_ordinals(self, units: Sequence[Unit]) -> Iterator[int]:
        if not self.max_surge:
            return iter(())
        missing_count = min(self.max_surge, len(self.get_update_candidates(units))) - sum(
            u.surge for u in units
        )
        return _iter_unused_ordinals(
            units, self.desired, min(missing_count, self.desired + self.max_surge - len(units))
        )

    def is_exhausted_by(self, units: Sequence[Unit], unavailable_count: int) -> bool:
        """Whether `unavailable_count` units use up the budget once all missing units exist."""
        existing = self.desired + sum(unit.surge for unit in units)
        return not compute_disruption_budget(
            existing=existing,
            desired=self.desired,
            max_unavailable=self.max_unavailable,
            in_flight=unavailable_count,
        )

    def select_for_scale_down(self, units: Sequence[Unit]) -> list[int]:
        live = [unit for unit in units if not unit.deleting and not unit.surge]
        if len(live) <= self.desired:
            return []
        protected = self.get_protected_ordinals(units)
        live.sort(
            key=lambda unit: (
                unit.ordinal in protected,
                _rank_health(unit),
                sum(pod.deletion_cost for pod in unit.pods),
                -unit.ordinal,
            )
        )
        return [unit.ordinal for unit in live[: len(live) - self.desired]]

    def get_removable_surge(self, units: Sequence[Unit]) -> list[int]:
        """Return the surge units that are outdated or no longer needed, and can be deleted now."""
        surge_units = [unit for unit in units if unit.surge and not unit.deleting]
        if surge_units and self.get_update_candidates(units):
            surge_units = [unit for unit in surge_units if unit.outdated]
        spare_count, selected = sum(unit.ready for unit in units) - self.desired, []
        if surge_units and not self.get_update_candidates(units):
            # In a full cluster, a surge unit holds the capacity that the last replacement needs.
            replacements = (u for u in units if not (u.surge or u.outdated or u.deleting))
            unschedulable_count = sum(
                any(pod.unschedulable for pod in unit.pods) for unit in replacements
            )
            spare_count += min(unschedulable_count, self.max_unavailable)
        for unit in sorted(surge_units, key=lambda unit: (_rank_health(unit), -unit.ordinal)):
            if spare_count >= unit.ready or (unit.outdated and _rank_health(unit) == 0):
                spare_count -= unit.ready
                selected.append(unit.ordinal)
        return selected

    def get_outdated_units(self, units: Sequence[Unit]) -> list[Unit]:
        protected = self.get_protected_ordinals(units)
        return [u for u in units if u.outdated and not u.surge and u.ordinal not in protected]

    def get_update_candidates(self, units: Sequence[Unit]) -> list[Unit]:
        """Return the outdated units whose update has not started."""
        return [
            unit for unit in self.get_outdated_units(units) if not (unit.deleting or unit.updating)
        ]

    def select_for_update(self, units: Sequence[Unit]) -> list[int]:
        """Return the ordinals of the outdated units that the budget allows to update now."""
        candidates = sorted(
            self.get_update_candidates(units), key=lambda unit: (_rank_health(unit), -unit.ordinal)
        )
        # An unready candidate is selected first, and consumes budget then. Any other unready unit,
        # even a protected one, has consumed it already.
        unavailable_count = sum(not unit.ready for unit in units) - sum(
            not unit.ready for unit in candidates
        )
        allowed_count = compute_disruption_budget(
            existing=len(units),
            desired=self.desired,
            max_unavailable=self.max_unavailable,
            in_flight=unavailable_count,
        )
        return [unit.ordinal for unit in candidates[:allowed_count]]


def _iter_unused_ordinals(units: Sequence[Unit], start: int, limit: int) -> Iterator[int]:
    used = {unit.ordinal for unit in units}
    return islice((ordinal for ordinal in count(start) if ordinal not in used), max(0, limit))


def _rank_health(unit: Unit) -> int:
    """Rank `unit`: 2 if it is ready, 1 if all its existing pods are, and otherwise 0.

    Scaling a role makes every group unready at once, but those of rank 1 still serve.
    """
    if unit.ready:
        return 2
    return int(bool(unit.pods) and not unit.updating and all(pod.ready for pod in unit.pods))
