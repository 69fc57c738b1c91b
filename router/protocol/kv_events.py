"""vLLM's and SGLang's KV cache events, as maps or in the older form of arrays.

Token ids and salts are skipped, never decoded, and no error quotes a message: they reveal prompts.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from router.protocol.events import DECODE_ERRORS

BLOCK_STORED, BLOCK_REMOVED, ALL_BLOCKS_CLEARED = "BlockStored", "BlockRemoved", "AllBlocksCleared"
BlockHash = int | bytes

# A message's items take far more memory and time once decoded than their bytes suggest.
_MAX_EVENTS = 1 << 16
_MAX_HASHES = 1 << 18
_Hashes = Annotated[list[BlockHash], msgspec.Meta(max_length=_MAX_HASHES)]
_EventArray = Annotated[list[msgspec.Raw], msgspec.Meta(max_length=16)]


class KvEvent(msgspec.Struct):
    type: str
    block_hashes: _Hashes = []
    block_size: int = 0
    medium: str | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class KvEventMessage(NamedTuple):
    sequence: int
    events: list[KvEvent]


class _EventBatch(msgspec.Struct, array_like=True):
    time: float
    events: Annotated[list[KvEvent | _EventArray], msgspec.Meta(max_length=_MAX_EVENTS)]


_BATCH_DECODER = msgspec.msgpack.Decoder(_EventBatch)
_FIELD_INDEXES = {
    BLOCK_STORED: {"block_hashes": 1, "block_size": 4, "medium": 6},
    BLOCK_REMOVED: {"block_hashes": 1, "medium": 2},
}
_FIELD_DECODERS = {
    field.name: msgspec.msgpack.Decoder(field.type) for field in msgspec.structs.fields(KvEvent)
}


def parse_message(frames: Sequence[bytes]) -> KvEventMessage | None:
    """Decode the frames of one message. Return None if it is malformed or exceeds a limit."""
    try:
        _topic, sequence, payload = frames
        events = [_convert_event(event) for event in _BATCH_DECODER.decode(payload).events]
    except (*DECODE_ERRORS, ValueError, TypeError):
        return None
    if sum(len(event.block_hashes) for event in events) > _MAX_HASHES:
        return None
    return KvEventMessage(int.from_bytes(sequence), events)


def _convert_event(event: KvEvent | list[msgspec.Raw]) -> KvEvent:
    if isinstance(event, KvEvent):
        return event
    name, *_ = event
    event_type = msgspec.msgpack.decode(name, type=str)
    indexes = _FIELD_INDEXES.get(event_type, {}).items()
    fields = {
        field: _FIELD_DECODERS[field].decode(event[index])
        for field, index in indexes
        if index < len(event)
    }
    return KvEvent(event_type, **fields)
