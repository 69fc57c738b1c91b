"""Engines in the orders that shortlists are drawn from, maintained so that no request sorts."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Final

from router.engines.engine import Engine

_UINT64_MASK: Final = (1 << 64) - 1
_SHUFFLE_MULTIPLIER: Final = 0xD6E8FEB86659FD93


class HashRing:
    def __init__(self) -> None:
        self.engines: list[Engine] = []
        """In the order of `seeds`."""
        self.seeds: list[int] = []
        self.sample_order: list[Engine] = []
        """Shuffled, so that samples correlate with neither the ring nor the engines' nodes."""
        self.by_number: dict[int, Engine] = {}
        self._sample_keys: list[int] = []
        self._indexed_seeds: dict[Engine, int] = {}
        """Each engine's seed when it was added, since a restart changes that."""

    def add(self, engine: Engine) -> None:
        seed = self._indexed_seeds[engine] = engine.seed
        _insert_sorted(self.seeds, self.engines, seed, engine)
        _insert_sorted(self._sample_keys, self.sample_order, _get_sample_key(seed), engine)
        self.by_number[engine.number] = engine

    def discard(self, engine: Engine) -> None:
        if engine in self._indexed_seeds:
            seed = self._indexed_seeds.pop(engine)
            _delete_sorted(self.seeds, self.engines, seed, engine)
            _delete_sorted(self._sample_keys, self.sample_order, _get_sample_key(seed), engine)
            if self.by_number.get(engine.number) is engine:
                del self.by_number[engine.number]

    def contains_all(self, engines: Sequence[Engine]) -> bool:
        return all(map(self._indexed_seeds.__contains__, engines))

    def get_subset(self, engines: Sequence[Engine]) -> HashRing:
        """Return a read-only ring of `engines`, all of which must be in this one."""
        if len(engines) == len(self.engines):
            return self
        ring, is_included = HashRing(), set(engines).__contains__
        mask = list(map(is_included, self.engines))
        ring.engines = list(compress(self.engines, mask))
        ring.seeds = list(compress(self.seeds, mask))
        ring.sample_order = list(filter(is_included, self.sample_order))
        ring.by_number = dict(zip(map(attrgetter("number"), engines), engines, strict=True))
        return ring


class PoolRings:
    """Of all a pool's engines, and of its healthy ones. Most candidate sets equal one of them."""

    def __init__(self) -> None:
        self.members = HashRing()
        self._healthy = HashRing()

    def add(self, engine: Engine) -> None:
        self.members.add(engine)
        if engine.is_awake and not engine.is_ejected:
            self._healthy.add(engine)

    def discard(self, engine: Engine) -> None:
        self.members.discard(engine)
        self._healthy.discard(engine)

    def get_ring(self, engines: Sequence[Engine]) -> HashRing:
        superset = self._healthy if self._healthy.contains_all(engines) else self.members
        return superset.get_subset(engines)


def _get_sample_key(seed: int) -> int:
    return seed * _SHUFFLE_MULTIPLIER & _UINT64_MASK


def _insert_sorted(keys: list[int], engines: list[Engine], key: int, engine: Engine) -> None:
    index = bisect_left(keys, key)
    keys.insert(index, key)
    engines.insert(index, engine)


def _delete_sorted(keys: list[int], engines: list[Engine], key: int, engine: Engine) -> None:
    index = engines.index(engine, bisect_left(keys, key))
    del keys[index], engines[index]
