"""Encodes and applies the updates that replicas exchange through `replica_channel`.

Load is sent as totals, not as deltas, so the next message corrects a lost one.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec

from router.engines.engine import Engine
from router.engines.fleet import Fleet

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
_Age = Annotated[float, msgspec.Meta(ge=0)]
_Placement = tuple[str, list[int], int | None]

# Keeps one message from blocking a receiver's event loop. Further placements are not shared.
_MAX_BLOCKS_PER_MESSAGE = 8192


class ReplicaUpdate(msgspec.Struct, array_like=True):
    replica: str
    complete: bool
    """If true, this replica has no request on the engines that `loads` omits."""
    loads: dict[str, tuple[_Count, _Count, _Count, _Age]]
    """By engine id: the fields of `_PeerLoad`, and the age of its pending prefill."""
    placed: list[_Placement]
    """Engine id, block hashes, session hash. The hashes are sent only with the first token."""
    binds_late: bool = True
    """For older replicas, which disable late binding on the engines of a peer that omits it."""


class _PeerLoad(NamedTuple):
    request_count: int = 0
    pending_tokens: int = 0
    prompt_tokens: int = 0


@dataclass(slots=True)
class _Peer:
    last_update_at: float
    last_placement_at: float | None = None
    loads: dict[Engine, _PeerLoad] = field(default_factory=dict)


class PeerReplicas:
    def __init__(self, fleet: Fleet, on_change: Callable[[], None]) -> None:
        """`on_change` is called when there is an update to publish."""
        self._fleet = fleet
        self._on_change = on_change
        self._id = secrets.token_hex(8)
        self._peers: dict[str, _Peer] = {}
        self._changed: set[Engine] = set()
        self._placements: list[_Placement] = []
        self._block_count = 0
        self._unacknowledged_picks = 0
        self._collision_rate = 0.5
        self._decoder = msgspec.msgpack.Decoder(ReplicaUpdate)

    def __len__(self) -> int:
        return len(self._peers)

    def publish_load(self, engine: Engine) -> None:
        if not self._changed:
            self._on_change()
        self._changed.add(engine)

    def publish_placement(self, engine: Engine, hashes: list[int], session: int | None) -> None:
        if self._block_count < _MAX_BLOCKS_PER_MESSAGE:
            self._block_count += len(hashes) + 1
            self._placements.append((engine.id, hashes, session))
        self.publish_load(engine)

    def encode_update(self, *, complete: bool) -> bytes:
        """Return this replica's changes since the last call."""
        now = self._fleet.clock()
        engines = (
            {e for e in self._fleet.engines if e.load.request_count} if complete else self._changed
        )
        loads = {
            e.id: (*self._get_local_load(e), max(now - e.load.prefill_started_at, 0.0))
            for e in engines
        }
        update = ReplicaUpdate(self._id, complete, loads, self._placements)
        self._unacknowledged_picks += _has_pick(self._placements)
        self._changed, self._placements, self._block_count = set(), [], 0
        return msgspec.msgpack.encode(update)

    def apply_update(self, message: bytes) -> None:
        """Apply any replica's update. Raise `msgspec.DecodeError` if `message` is invalid."""
        update = self._decoder.decode(message)
        if update.replica == self._id:
            self._unacknowledged_picks = max(
                self._unacknowledged_picks - _has_pick(update.placed), 0
            )
            return
        fleet, index, now = self._fleet, self._fleet.index, self._fleet.clock()
        peer = self._peers.setdefault(update.replica, _Peer(now))
        peer.last_update_at = now
        if update.complete:
            for idle_engine in [engine for engine in peer.loads if engine.id not in update.loads]:
                self._set_load(peer, idle_engine, _PeerLoad(), now)
        for engine_id, (request_count, pending_tokens, prompt_tokens, age) in update.loads.items():
            if engine := fleet.by_id.get(engine_id):
                self._set_load(
                    peer, engine, _PeerLoad(request_count, pending_tokens, prompt_tokens), now - age
                )
                if pending_tokens:
                    engine.load.prefill_started_at = max(engine.load.prefill_started_at, now - age)
        # If a local pick has not been echoed yet, both replicas picked concurrently.
        has_collided = bool(self._unacknowledged_picks) or _has_pick(self._placements)
        for engine_id, hashes, session in update.placed:
            if engine := fleet.by_id.get(engine_id):
                peer.last_placement_at, hashes = now, hashes[: len(index.layout.ends) - 1]
                if session is not None and session >= 0:
                    fleet.sessions.put(session, engine_id)
                if not hashes:
                    self._collision_rate += (has_collided - self._collision_rate) / 32
                    continue
                index.record_prompt(engine.cache, hashes)
                if index.hints:
                    index.hints.add_blocks(hashes, engine.number)

    def expire_peers(self, before: float) -> None:
        """Drop the load of peers with no update since `before`, and reassign engine priorities."""
        now = self._fleet.clock()
        for replica, peer in list(self._peers.items()):
            if peer.last_update_at < before:
                del self._peers[replica]
                for engine in list(peer.loads):
                    self._set_load(peer, engine, _PeerLoad(), now)
        if not self._peers:
            self._unacknowledged_picks = 0
        active_replicas = [
            replica
            for replica, peer in self._peers.items()
            if peer.last_placement_at is not None and peer.last_placement_at >= before
        ]
        rank = sum(replica < self._id for replica in active_replicas)
        for index, engine_id in enumerate(
            sorted(engine_id for engine_id, e in self._fleet.by_id.items() if e.is_ready)
        ):
            has_priority = index % (len(active_replicas) + 1) == rank
            self._fleet.by_id[engine_id].load.collision_probability = (
                0.0 if has_priority else self._collision_rate
            )

    def _set_load(self, peer: _Peer, engine: Engine, load: _PeerLoad, changed_at: float) -> None:
        previous = peer.loads.pop(engine, None) or _PeerLoad()
        request_delta = load.request_count - previous.request_count
        engine.load.peer_request_count += request_delta
        engine.load.add(
            request_delta,
            load.pending_tokens - previous.pending_tokens,
            load.prompt_tokens - previous.prompt_tokens,
            changed_at,
        )
        if any(load):
            peer.loads[engine] = load
        engine.load.long_prefills.remote_first_token_count += (
            load.pending_tokens < previous.pending_tokens
        )
        if request_delta < 0 or load.pending_tokens < previous.pending_tokens:
            self._fleet.notify_load_decreased(engine)

    def _get_local_load(self, engine: Engine) -> tuple[int, int, int]:
        peer_loads = [peer.loads[engine] for peer in self._peers.values() if engine in peer.loads]
        pending_tokens = engine.load.pending_prefill_tokens - sum(
            load.pending_tokens for load in peer_loads
        )
        prompt_tokens = engine.load.prompt_tokens - sum(load.prompt_tokens for load in peer_loads)
        return engine.load.local_request_count, pending_tokens, prompt_tokens


def _has_pick(placed: list[_Placement]) -> bool:
    return any(not hashes for _, hashes, _ in placed)
