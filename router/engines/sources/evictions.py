"""Applies an engine's KV events to the prefix index, without a tokenizer.

Events identify blocks by hashes of token ids, which the router cannot compute. But engines evict in
LRU order. So when a block is evicted, so is every prompt that was last used before that block was
stored. A store event records the index's LRU serial, and the block's removal evicts everything up
to that serial.

vLLM stores a block again each time that it computes it, and a removal does not identify the copy.
Copies from before the subscription cannot even be counted. So duplicate blocks are ignored.
"""

from collections.abc import Sequence
from typing import Literal

from router.engines.bounded_map import BoundedMap
from router.engines.prefix_cache import PrefixCache
from router.protocol.kv_events import (
    ALL_BLOCKS_CLEARED,
    BLOCK_REMOVED,
    BLOCK_STORED,
    BlockHash,
    KvEvent,
    parse_message,
)

MessageResult = Literal["applied", "gap", "restart", "unreadable"]

# One block per this many tokens is tracked. It is sampled by hash, so all its copies are tracked.
_SAMPLE_TOKENS = 256
_MAX_TRACKED_BLOCKS = 1 << 17
_MAX_DUPLICATE_BLOCKS = 1024
# Other kinds, such as sliding windows, free a request's blocks while it still runs.
_FULL_ATTENTION_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")


def disable_eviction_tracking(cache: PrefixCache) -> None:
    cache.kv_events_enabled, cache.unconfirmed_byte_budget = False, 0


class EvictionTracker:
    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._next_sequence: int | None = None
        self._group_index: int | None = None
        self._sample_interval = 1
        self._serials: dict[int, int] = {}
        self._duplicates: BoundedMap[int, bool] = BoundedMap(_MAX_DUPLICATE_BLOCKS)
        """Blocks that were stored twice, or removed without a store event."""

    def apply_message(self, frames: Sequence[bytes]) -> MessageResult:
        message = parse_message(frames)
        if message is None:
            self._cache.unconfirmed_byte_budget = 0
            return "unreadable"
        self._cache.kv_events_enabled = True
        expected, self._next_sequence = self._next_sequence, message.sequence + 1
        result: MessageResult = "applied"
        if expected is not None and message.sequence < expected:
            result = "restart"
            self._clear()
        elif expected is not None and message.sequence > expected:
            result = "gap"  # Lost removals leave old serials, which evict too little.
            self._cache.unconfirmed_byte_budget = 0
        for event in message.events:
            if event.type == ALL_BLOCKS_CLEARED:
                self._clear()
            elif event.medium not in (None, "GPU"):
                continue
            elif event.type == BLOCK_STORED and event.kv_cache_spec_kind in _FULL_ATTENTION_KINDS:
                self._on_blocks_stored(event)
            elif event.type == BLOCK_REMOVED and event.group_idx == self._group_index:
                self._on_blocks_removed(event.block_hashes)
        return result

    def _on_blocks_stored(self, event: KvEvent) -> None:
        serials = self._serials
        if not serials:
            self._group_index = event.group_idx
        if event.group_idx == self._group_index:
            self._sample_interval = max(_SAMPLE_TOKENS // max(event.block_size, 1), 1)
            for block in self._sample_blocks(event.block_hashes):
                if len(serials) >= _MAX_TRACKED_BLOCKS:  # Removals have been lost.
                    serials.clear()
                if serials.pop(block, None) is None and not self._duplicates.get(block):
                    serials[block] = self._cache.get_lru_serial()
                else:
                    self._duplicates.put(block, True)

    def _on_blocks_removed(self, blocks: Sequence[BlockHash]) -> None:
        for block in self._sample_blocks(blocks):
            if (serial := self._serials.pop(block, None)) is None:
                self._duplicates.put(block, True)
            else:
                self._cache.evict_before(serial)

    def _sample_blocks(self, blocks: Sequence[BlockHash]) -> list[int]:
        """Return digests, since the pod chooses the size of its hashes."""
        interval = self._sample_interval
        return [digest for digest in map(hash, blocks) if not digest % interval]

    def _clear(self) -> None:
        self._serials.clear()
        self._duplicates = BoundedMap(_MAX_DUPLICATE_BLOCKS)
        self._cache.clear()
