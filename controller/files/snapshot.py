"""A snapshot of a source that has no watch events, and the diff between two snapshots."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from controller.routing.table import RoutingTable
from datastore.cache import Cache
from datastore.meta import Key
from datastore.pod import Pod

UpdateStage = list[Callable[[], None]]


@dataclass
class SourceSnapshot:
    objects: defaultdict[str, dict[Key, object]] = field(default_factory=lambda: defaultdict(dict))
    """By kind name."""
    own_pods: dict[Key, tuple[Pod, ...]] = field(default_factory=dict)

    def diff_from(self, old: SourceSnapshot, table: RoutingTable) -> list[UpdateStage]:
        """Return the stages that update `table` from `old`: backends before routes, removals last.

        Wait until the table is idle after each stage, or an already queued route may be reconciled
        before its backend.
        """
        stages: list[UpdateStage] = [[]]
        removals: UpdateStage = []

        def diff_cache(
            cache: Cache[Any], old_objects: Mapping[Key, object], new_objects: Mapping[Key, object]
        ) -> None:
            stages[-1] += [
                partial(cache.put, key, value)
                for key, value in new_objects.items()
                if old_objects.get(key) != value
            ]
            removals[:0] = [
                partial(cache.put, key, None) for key in old_objects if key not in new_objects
            ]

        diff_cache(table.own_pods, old.own_pods, self.own_pods)
        for name, routed in table.kinds.items():
            if routed.has_references:
                stages.append([])
            diff_cache(table.caches[name], old.objects[name], self.objects[name])
        return [*stages, removals]
