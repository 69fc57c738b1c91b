"""The KV cache events of one rank, as vLLM and SGLang publish them over ZeroMQ."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import msgspec

from router.simulator.cache import BlockCache, BlocksRemoved, BlocksStored, CacheCleared, CacheEvent
from router.simulator.options import EngineOptions
from router.simulator.response_builder import Json

SendFrames = Callable[[list[bytes]], object]


@contextmanager
def bind_publisher_socket(host: str, port: int) -> Iterator[SendFrames]:
    import zmq  # An optional dependency.

    with zmq.Context() as context, context.socket(zmq.PUB) as socket:
        socket.linger, socket.ipv6 = 0, ":" in host
        try:
            socket.bind(f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, f"{error.strerror}, for KV events on {port}") from None
        yield socket.send_multipart


class KvEventPublisher:
    def __init__(
        self, options: EngineOptions, rank: int, cache: BlockCache, send: SendFrames
    ) -> None:
        self._options = options
        self._is_sglang = options.flavor == "sglang"
        self._rank = rank
        self._send = send
        self._sequence = count()
        self._journal: list[CacheEvent] = []
        cache.journal = self._journal

    def flush(self) -> None:
        """Publish the pending events. Like vLLM, publish a reset only with the next change."""
        if any(self._is_sglang or not isinstance(change, CacheCleared) for change in self._journal):
            events = [event for change in self._journal for event in self._encode_change(change)]
            self._journal.clear()
            payload = msgspec.msgpack.encode([time.time(), events, self._rank])
            self._send([b"", next(self._sequence).to_bytes(8), payload])

    def _encode_change(self, change: CacheEvent) -> Iterator[Json]:
        group = {} if self._is_sglang else {"group_idx": 0}
        match change:
            case CacheCleared():
                yield {"type": "AllBlocksCleared"}
            case BlocksRemoved(blocks):
                hashes = list(map(self._encode_hash, blocks))
                for event_hashes in (
                    [hashes] if self._is_sglang else ([block_hash] for block_hash in hashes)
                ):
                    yield {
                        "type": "BlockRemoved",
                        "block_hashes": event_hashes,
                        "medium": "GPU",
                        **group,
                    }
            case BlocksStored(blocks, parent, token_ids):
                kind = {"kv_cache_spec_kind": "full_attention"}
                vllm_fields = {"extra_keys": [None] * len(blocks), **group, **kind}
                yield {
                    "type": "BlockStored",
                    "block_hashes": list(map(self._encode_hash, blocks)),
                    "parent_block_hash": parent and self._encode_hash(parent),
                    "token_ids": token_ids,
                    "block_size": self._options.hardware.block_tokens,
                    "lora_id": None,
                    "medium": "GPU",
                    "lora_name": None,
                    **({} if self._is_sglang else vllm_fields),
                }

    def _encode_hash(self, block: int) -> int:
        return int.from_bytes(block.to_bytes(8), signed=self._is_sglang)
