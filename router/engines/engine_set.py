"""A subset of one server's engines, indexed by role and by group.

A change to one engine runs no Python for the others: `filter` and `chain` build the tuples.
"""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from datastore.index import MultiMap
from datastore.server import PDRole
from router.engines.engine import Engine


class DisaggregatedGroup(NamedTuple):
    prefill: tuple[Engine, ...]
    decode: tuple[Engine, ...]


class GroupMembers:
    """All of a group's engines, available or not, in the order in which they were added."""

    def __init__(self) -> None:
        self.by_role: dict[PDRole, dict[Engine, None]] = {"prefill": {}, "decode": {}}
        self.decoders: list[Engine] = []
        """Shared as `Engine.decoders` by its prefill engines, so that one write updates all."""


class EngineSet:
    def __init__(self) -> None:
        self.by_role: MultiMap[PDRole | None, Engine] = MultiMap()
        self.groups: dict[str, DisaggregatedGroup] = {}
        """Only the groups that have both roles."""

    def filter_engines(self, engines: Iterable[Engine], role: PDRole | None) -> tuple[Engine, ...]:
        included = self.by_role[role]
        return tuple(filter(included.__contains__, engines)) if included else ()

    def update_group(self, name: str, members: GroupMembers) -> None:
        prefill = self.filter_engines(members.by_role["prefill"], "prefill")
        decode = self.filter_engines(members.by_role["decode"], "decode")
        if prefill and decode:
            self.groups[name] = DisaggregatedGroup(prefill, decode)
        else:
            self.groups.pop(name, None)


def list_role_engines(groups: dict[str, DisaggregatedGroup], role: PDRole) -> tuple[Engine, ...]:
    return tuple(chain.from_iterable(map(attrgetter(role), groups.values())))
