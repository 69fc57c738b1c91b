"""Records which backend holds each stored response, in memory and in Valkey.

Records are keyed by tenant, so no tenant can look up another's. Every table here is bounded, and
evicts from the tenant that has the most records in it.
"""

import asyncio
import logging
from collections import deque
from functools import partial
from importlib.resources import files
from typing import NoReturn

import msgspec

from router.clock import Clock
from router.engines.bounded_map import BoundedMap
from router.engines.fair_table import TENANT_BYTES, FairTable, build_key
from router.net.valkey import UNAVAILABLE, OutageTracker, ValkeyClient
from router.protocol.errors import RouterError
from router.protocol.events import DECODE_ERRORS

log = logging.getLogger(__name__)

KEY_PREFIX = b"inferlane:response:"
_INDEX_PREFIX = "inferlane:response-index:"
_INDEX_KEYS = [_INDEX_PREFIX + name for name in ("counts", "expiries", "total")]
_TTL_SECONDS = 30 * 24 * 3600
_HASH_BYTES = 16
_LOCAL_BUCKET_COUNT = 4096
_MAX_INTERNED_LOCATIONS = 4096
_MAX_MODEL_BYTES = 256
_MAX_BACKLOG_RECORDS = 4096
_BATCH_SIZE = 128
# A client's next request can reach another replica before this replica's write reaches Valkey.
_WRITE_PROPAGATION_DELAY = 0.1


class Location(msgspec.Struct, frozen=True, array_like=True, gc=False):
    model: str
    """The model name in the request."""
    backend: str
    external: bool
    engine: str
    """The engine's id, or "" for a provider."""
    token_count: int = 0
    """The tokens that a follow-up inherits as input. It is missing from older stored records."""


_Record = tuple[bytes, Location]


class _WriteBacklog:
    """The records not yet written to Valkey, by tenant."""

    def __init__(self) -> None:
        self._queues: dict[bytes, deque[_Record]] = {}
        self._size = 0
        self._not_empty = asyncio.Event()

    def add_record(self, record: _Record) -> None:
        self._queues.setdefault(record[0][:TENANT_BYTES], deque()).append(record)
        self._size += 1
        self._not_empty.set()
        if self._size > _MAX_BACKLOG_RECORDS:
            self._pop_oldest(max(self._queues.values(), key=len))

    async def pop_batch(self) -> list[_Record]:
        """Pop records round-robin by tenant, so that one tenant's burst does not delay another."""
        await self._not_empty.wait()
        batch: list[_Record] = []
        while self._queues and len(batch) < _BATCH_SIZE:
            batch.append(self._pop_oldest(next(iter(self._queues.values()))))
        if not self._queues:
            self._not_empty.clear()
        return batch

    def _pop_oldest(self, queue: deque[_Record]) -> _Record:
        record = queue.popleft()
        self._size -= 1
        del self._queues[tenant := record[0][:TENANT_BYTES]]
        if queue:
            self._queues[tenant] = queue
        return record


class ResponseLocations:
    def __init__(self, client: ValkeyClient | None, clock: Clock) -> None:
        self._client = client
        self._local: FairTable[Location | None] = FairTable(_LOCAL_BUCKET_COUNT, None, clock)
        self._interned: BoundedMap[Location, Location] = BoundedMap(_MAX_INTERNED_LOCATIONS)
        """Interned locations. Their strings are most of a record's memory."""
        self._backlog = _WriteBacklog()

    def record_location(self, tenant: str, response_id: str, location: Location) -> None:
        """Store `location`, unless the tenant's `response_id` already has one."""
        key = build_key(tenant, response_id, _HASH_BYTES)
        if self._local.get(key) is not None:
            return
        # An InferencePool takes any model name, so a client chooses its size.
        if len(msgspec.json.encode(location.model[: _MAX_MODEL_BYTES + 1])) > _MAX_MODEL_BYTES:
            location = msgspec.structs.replace(location, model="")
        interned = msgspec.structs.replace(location, token_count=0)
        interned = self._interned.get(interned) or interned
        self._interned.put(interned, interned)
        location = msgspec.structs.replace(interned, token_count=location.token_count)
        self._local.put(key, location, _TTL_SECONDS)
        if self._client is not None:
            self._backlog.add_record((key, location))

    async def find_location(self, tenant: str, response_id: str) -> Location | None:
        """Raises a 503 `RouterError` if the id is not known locally and Valkey is unavailable."""
        key = build_key(tenant, response_id, _HASH_BYTES)
        location = self._local.get(key)
        if location is not None or self._client is None:
            return location
        shared_key = KEY_PREFIX + _encode_record_key(key)
        try:
            stored = await self._client.redis.get(shared_key)
            if stored is None:
                await asyncio.sleep(_WRITE_PROPAGATION_DELAY)
                stored = await self._client.redis.get(shared_key)
        except UNAVAILABLE as error:
            log.debug("looking up a stored response: %s", error)
            message = "the stored response cannot be looked up now, because Valkey is unavailable"
            raise RouterError(
                503, "response_lookup_unavailable", message, error_type="response_lookup"
            ) from None
        try:
            return msgspec.json.decode(stored, type=Location) if stored else None
        except DECODE_ERRORS:
            return None

    async def run(self) -> NoReturn:
        """Write records to Valkey. During an outage they stay in the bounded backlog."""
        client = self._client
        assert client is not None
        outage = OutageTracker(client.server, "response locations", "new records are queued")
        source = files(__package__).joinpath("response_locations.lua").read_bytes()
        script = client.redis.register_script(source)
        while True:
            tenant_prefix = f"{_INDEX_PREFIX}tenant:"
            arguments: list[bytes | str | int] = [KEY_PREFIX, tenant_prefix, _TTL_SECONDS]
            for key, location in await self._backlog.pop_batch():
                tenant = key[:TENANT_BYTES].hex()
                arguments += tenant, _encode_record_key(key), msgspec.json.encode(location)
            await client.retry_until_success(partial(script, _INDEX_KEYS, arguments), outage)


def _encode_record_key(key: bytes) -> bytes:
    return key[TENANT_BYTES:].hex().encode()
