"""An engine's KV cache, managed as in vLLM.

Running sequences pin their blocks and share those of a common prefix. Unpinned blocks stay cached
until they are evicted, least recently used first.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

TokenIds = Callable[[int, int], list[int]]
"""Returns a sequence's token IDs for the block range [start, end)."""


class BlocksStored(NamedTuple):
    blocks: Sequence[int]
    parent: int | None
    token_ids: list[int]


class BlocksRemoved(NamedTuple):
    blocks: Sequence[int]


class CacheCleared(NamedTuple):
    pass


CacheEvent = BlocksStored | BlocksRemoved | CacheCleared


def compute_block_hashes(prompt: bytes, block_bytes: int, scope: bytes = b"") -> list[int]:
    """Return a chained hash for each full block, which also covers all preceding blocks."""
    previous = xxh3_64_intdigest(scope)
    return [
        previous := xxh3_64_intdigest(prompt[end - block_bytes : end], previous)
        for end in range(block_bytes, len(prompt) + 1, block_bytes)
    ]


class BlockCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._pinned: dict[int, int] = {}  # reference counts by block hash
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._private_count = 0  # unshared blocks, such as those for output
        self._output_block_ids = count()
        self.journal: list[CacheEvent] | None = None
        """If set, every cache event is appended to it."""

    @property
    def used_block_count(self) -> int:
        return len(self._pinned) + self._private_count

    def __contains__(self, block: int) -> bool:
        return block in self._pinned or block in self._idle

    def has_capacity(self, blocks: Sequence[int], private_count: int) -> bool:
        free_count = self.capacity - self.used_block_count - private_count
        return (
            len(blocks) <= free_count
            or sum(block not in self._pinned for block in blocks) <= free_count
        )

    def acquire(self, blocks: Sequence[int], private_count: int, token_ids: TokenIds) -> int:
        """Pin a sequence's `blocks`, and return the length of their cached prefix."""
        pinned, idle = self._pinned, self._idle
        hits = 0
        for block in blocks:
            if block not in pinned and block not in idle:
                break
            hits += 1
        for block in blocks:
            idle.pop(block, None)
            pinned[block] = pinned.get(block, 0) + 1
        self._private_count += private_count
        eviction_count = min(len(idle), len(idle) + self.used_block_count - self.capacity)
        self._record_removed([idle.popitem(last=False)[0] for _ in range(eviction_count)])
        self._record_stored(blocks, hits, token_ids)
        return hits

    def release(
        self, blocks: Sequence[int], private_count: int, computed_count: int, token_ids: TokenIds
    ) -> None:
        """Unpin `blocks`. The first `computed_count` blocks, output included, stay cached."""
        self._private_count -= private_count
        output_range = range(min(computed_count - len(blocks), private_count))
        output_blocks = [
            xxh3_64_intdigest(b"answer", next(self._output_block_ids)) for _ in output_range
        ]
        self._record_stored([*blocks, *output_blocks], len(blocks), token_ids)
        # In reverse, so that a suffix is evicted before the prefix that it depends on.
        self._idle.update(dict.fromkeys(reversed(output_blocks)))
        for index in reversed(range(len(blocks))):
            block = blocks[index]
            if reference_count := self._pinned.pop(block) - 1:
                self._pinned[block] = reference_count
            elif index < computed_count:
                self._idle[block] = None
            else:
                self._record_removed([block])

    def reset(self) -> None:
        """Evict all unpinned blocks."""
        self._idle.clear()
        if self.journal is not None:
            self.journal.append(CacheCleared())

    def _record_stored(self, blocks: Sequence[int], start: int, token_ids: TokenIds) -> None:
        if self.journal is not None and start < len(blocks):
            parent = blocks[start - 1] if start else None
            self.journal.append(BlocksStored(blocks[start:], parent, token_ids(start, len(blocks))))

    def _record_removed(self, blocks: Sequence[int]) -> None:
        if self.journal is not None and blocks:
            self.journal.append(BlocksRemoved(blocks))
