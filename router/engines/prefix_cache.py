"""An estimate of one engine's prefix cache, with the engine's LRU eviction."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import takewhile
from typing import Final

from mypy_extensions import mypyc_attr

from router.protocol.prompt import BYTES_PER_TOKEN

# Assumed for an engine that does not report the size of its cache.
DEFAULT_CACHE_TOKENS: Final = 1 << 20
MAX_BLOCKS_PER_POD: Final = 1 << 16

_Run = tuple[int, int, tuple[int, ...]]
"""A serial number, the index of its first block in the prompt, and its block hashes."""


@mypyc_attr(allow_interpreted_subclasses=True)
class PrefixCache:
    """A radix tree of block hashes, within the size of the engine's own cache.

    A run is a sequence of blocks that were last used together. Using a prompt makes all of it the
    newest run, and leaves the runs that it overlaps with only their tails. So a prompt's tail is
    evicted before its head, as in the engines, and a match costs one lookup per run.

    A hash covers the whole prefix, so runs need no links: the hash of a prompt's next block finds
    the next run.
    """

    def __init__(self) -> None:
        self._runs: dict[int, _Run] = {}
        """By serial number, the oldest first."""
        self._by_first_block: dict[int, _Run] = {}
        self._pending_blocks: set[int] = set()
        self._ends: Sequence[int] = ()
        self._serial = self._block_count = self.size = 0
        self.capacity = DEFAULT_CACHE_TOKENS * BYTES_PER_TOKEN
        self.max_blocks = self.max_runs = MAX_BLOCKS_PER_POD
        self.is_full = False
        self.kv_events_enabled = False
        """The router receives the engine's KV events."""
        self.unconfirmed_byte_budget = 0
        """Bytes that can be inserted without a KV eviction event before `capacity` is enforced."""
        self.unverified_size = 0
        """Bytes that were added by estimate, and that no usage has confirmed since."""
        self.running_prompts: dict[object, list[int]] = {}
        """With KV events: the prompts of running requests, which the engine cannot evict."""

    def __len__(self) -> int:
        return self._block_count

    @property
    def fill_ratio(self) -> float:
        return self.size / max(self.capacity, 1)

    def count_matching_blocks(self, hashes: list[int]) -> int:
        """Return how many of a prompt's leading blocks are cached or pending."""
        matched, count = 0, len(hashes)
        while matched < count and hashes[matched] in self._by_first_block:
            matched += _count_shared_blocks(
                self._by_first_block[hashes[matched]][2], hashes, matched
            )
        while matched < count and hashes[matched] in self._pending_blocks:
            matched += 1
        return matched

    def add_pending_blocks(self, hashes: list[int]) -> None:
        """Add blocks that match, so that a burst follows them, but that use no capacity yet."""
        self._pending_blocks.update(hashes)

    def remove_pending_blocks(self, hashes: list[int]) -> None:
        """Undo `add_pending_blocks`. Pass the blocks that were prefilled to `add_prompt`."""
        self._pending_blocks.difference_update(hashes)

    def reserve_unverified(self, size: int) -> bool:
        """Return whether `size` bytes may be added before usage confirms them.

        A body can be far larger than its prompt, so estimates may evict only a part of the index.
        """
        if self.unverified_size + size > self.capacity >> 2:
            return False
        self.unverified_size += size
        return True

    def mark_verified(self, size: int) -> None:
        self.unverified_size = max(self.unverified_size - size, 0)

    def add_prompt(self, hashes: list[int], ends: Sequence[int]) -> int:
        """Record a prompt as most recently used, and return the number of evicted blocks.

        `ends[n]` is the size of n blocks. It may change only after `clear`.
        """
        self._ends, previous_size = ends, self.size
        # Check all blocks: `remove_prompt` may have separated a run from its head.
        for block in self._by_first_block.keys() & hashes:
            serial, start, blocks = self._by_first_block[block]
            self._shorten_run(serial, _count_shared_blocks(blocks, hashes, start), len(blocks))
        self._serial += 1
        self._put_run(self._serial, 0, tuple(hashes))
        self.unconfirmed_byte_budget -= self.size - previous_size
        return self._evict_to_limits()

    def remove_prompt(self, hashes: list[int], *, kept_blocks: int) -> None:
        """Remove a prompt, except for its first `kept_blocks` blocks."""
        matched = 0
        while matched < len(hashes) and hashes[matched] in self._by_first_block:
            serial, _, blocks = self._by_first_block[hashes[matched]]
            shared = _count_shared_blocks(blocks, hashes, matched)
            if matched + shared > kept_blocks:
                self._shorten_run(serial, 0, kept_blocks - matched)
            matched += shared

    def get_lru_serial(self) -> int:
        """Return the current LRU position, for `evict_before`."""
        return self._serial

    def evict_before(self, max_serial: int) -> None:
        """Evict all runs that were last used at or before `max_serial`."""
        for serial in list(takewhile(max_serial.__ge__, self._runs)):
            self._shorten_run(serial, 0, 0)
        self.is_full, self.unconfirmed_byte_budget = True, max(self.size, self.capacity) >> 2
        for hashes in self.running_prompts.values():
            if self.count_matching_blocks(hashes) < len(hashes):
                self.add_prompt(hashes, self._ends)

    def clear(self) -> None:
        self._runs.clear()
        self._by_first_block.clear()
        self._pending_blocks.clear()
        self.running_prompts.clear()
        self._block_count = self.size = self.unconfirmed_byte_budget = 0
        self.is_full = False

    def _put_run(self, serial: int, start: int, blocks: tuple[int, ...]) -> None:
        self._runs[serial] = self._by_first_block[blocks[0]] = serial, start, blocks
        self._block_count += len(blocks)
        self.size += self._ends[start + len(blocks)] - self._ends[start]

    def _shorten_run(self, serial: int, low: int, high: int) -> None:
        """Reduce a run to `blocks[low:high]`, and keep its LRU position."""
        _, start, blocks = self._runs[serial]
        del self._by_first_block[blocks[0]]
        self._block_count -= len(blocks)
        self.size -= self._ends[start + len(blocks)] - self._ends[start]
        if low < high:
            self._put_run(serial, start + low, blocks[low:high])
        else:
            del self._runs[serial]

    def _evict_to_limits(self) -> int:
        """Evict to slightly below the limits, since finding a dict's oldest key is slow."""
        capacity = self.capacity if self.unconfirmed_byte_budget <= 0 else self.size << 1
        size, count = self.size - capacity, self._block_count - self.max_blocks
        runs = len(self._runs) - self.max_runs
        if size <= 0 and count <= 0 and runs <= 0:
            return 0
        size += capacity >> 5
        count += self.max_blocks >> 5
        runs += self.max_runs >> 5
        ends, previous_count, cuts = self._ends, self._block_count, []
        for serial, start, blocks in self._runs.values():
            if size <= 0 and count <= 0 and runs <= 0:
                break
            end = start + len(blocks)
            cut = min(bisect_right(ends, ends[end] - size) - 1, end - count)
            cut = start if runs > 0 else max(cut, start)
            cuts.append((serial, cut - start))
            size, count, runs = size - (ends[end] - ends[cut]), count - (end - cut), runs - 1
        for serial, kept_count in cuts:
            self._shorten_run(serial, 0, kept_count)
        self.is_full = True
        return previous_count - self._block_count


def _count_shared_blocks(blocks: tuple[int, ...], hashes: list[int], start: int) -> int:
    """Return how many leading `blocks` equal `hashes[start:]`. The first must be equal."""
    low, high = 1, len(hashes) - start
    if high > len(blocks):
        high = len(blocks)
    if blocks[high - 1] == hashes[start + high - 1]:
        return high
    while low < high:
        middle = (low + high) >> 1
        if blocks[middle] == hashes[start + middle]:
            low = middle + 1
        else:
            high = middle
    return low
