"""Estimates each engine's prefix cache from the prompts that it has served.

A prompt is split into blocks, and each block's hash covers everything before it, so one hash
identifies a whole prefix. Blocks grow with the offset: a short prompt is matched to 128 bytes,
while a 64 KB one costs 47 hashes and not 512.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Final, Self

from xxhash import xxh3_64_intdigest

from router.engines.prefix_cache import MAX_BLOCKS_PER_POD, PrefixCache
from router.metrics.families import MetricRegistry
from router.protocol.prompt import MAX_TEXT_BYTES

# Over all engines. A block costs about 50 bytes, and a run of them 300 more.
MAX_BLOCKS = 1 << 20
_BLOCKS_PER_RUN: Final = 4
MAX_FULL_SCAN_ENGINES: Final = 24
"""Up to this many engines are all scored in each pick. Above it, `BlockHints` is used."""
_SLOT_MASK: Final = (1 << 22) - 1
_WAYS: Final = 8


class BlockLayout:
    """The offsets at which prompts are split into blocks."""

    def __init__(self, sizes: Iterable[int]) -> None:
        ends = list(accumulate(sizes, initial=0))
        # ends[n] is the length of a prefix of n blocks.
        self.ends = ends[: bisect_right(ends, MAX_TEXT_BYTES)]
        self._slices = [slice(start, end) for start, end in pairwise(self.ends)]

    @classmethod
    def build_default(cls) -> Self:
        first = [128] * 2 + [256] * 3 + [512] * 6 + [1024] * 12 + [2048] * 56
        return cls(first + [size << 12 for size in (1, 2, 4, 8, 16) for _ in range(32)])

    def compute_hashes(self, scope: int, prompt: bytes) -> list[int]:
        """Return one hash per complete block. Prompts with a different `scope` share none."""
        blocks = self._slices[: bisect_right(self.ends, len(prompt)) - 1]
        # At these sizes, a copy costs less than a memoryview.
        return [scope := xxh3_64_intdigest(prompt[block], scope) for block in blocks]


def compute_stable_hash(*parts: str) -> int:
    """Return a hash of `parts` that is the same on every replica."""
    scope = 0
    for part in parts:
        scope = xxh3_64_intdigest(part.encode(errors="surrogatepass"), scope)
    return scope


class BlockHints:
    """Maps a block hash to the numbers of the engines that got the block, in a fixed 8 MB.

    It stores no keys, and writes overwrite each other, so callers must verify each hint.
    """

    def __init__(self) -> None:
        self._slots = array("H", bytes(2 * (_SLOT_MASK + _WAYS)))

    def add_blocks(self, hashes: Sequence[int], number: int) -> None:
        slots, way = self._slots, number % _WAYS
        for block in hashes:
            slots[(block & _SLOT_MASK) + way] = number

    def get_engine_numbers(self, block: int) -> Sequence[int]:
        start = block & _SLOT_MASK
        return self._slots[start : start + _WAYS]


class PrefixIndex:
    """The state that all engines' caches share: the layout, a memory limit, and hints."""

    def __init__(self, metrics: MetricRegistry) -> None:
        self.layout = BlockLayout.build_default()
        self.hints: BlockHints | None = None
        self.caches: set[PrefixCache] = set()
        self._blocks_per_engine = MAX_BLOCKS_PER_POD
        self._evictions = metrics.add_counter(
            "kthena_router_prefix_cache_evictions_total",
            "Blocks dropped from the prefix index, by the model whose prompt took their place.",
            ("model",),
        )
        metrics.add_gauge(
            "kthena_router_prefix_cache_entries", "Blocks in the prefix index, over all pods."
        ).value_callback = lambda: sum(map(len, self.caches))

    def set_layout(self, layout: BlockLayout, blocks_per_engine: int) -> None:
        self._blocks_per_engine = blocks_per_engine
        if layout.ends != self.layout.ends:
            self.layout = layout
            for cache in self.caches:
                cache.clear()

    def add_cache(self, cache: PrefixCache) -> None:
        self.caches.add(cache)
        if self.hints is None and len(self.caches) > MAX_FULL_SCAN_ENGINES:
            self.hints = BlockHints()

    def record_prompt(
        self, cache: PrefixCache, hashes: list[int], model: str | None = None
    ) -> None:
        """Add a prompt to `cache`. `model` is None if a peer reported it, and counts evictions."""
        share = MAX_BLOCKS // (len(self.caches) or 1)
        cache.max_blocks = min(share, self._blocks_per_engine)
        cache.max_runs = share // _BLOCKS_PER_RUN
        if (evicted := cache.add_prompt(hashes, self.layout.ends)) and model:
            self._evictions[model,] += evicted
