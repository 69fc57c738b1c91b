"""A fixed-size table for client-chosen keys, in which no tenant can evict another's share.

A key belongs to one small bucket. A full bucket evicts an expired entry if it has one. Otherwise it
evicts from the tenant with the most entries, earliest expiry first, so a flood of keys displaces
only its own tenant's.
"""

from collections import Counter, defaultdict
from hashlib import blake2b
from typing import Final

from router.clock import Clock

BUCKET_SIZE: Final = 32
TENANT_BYTES: Final = 4
"""A key starts with this many bytes that identify its tenant, and ends with a hash."""


def build_key(tenant: str, name: str, hash_bytes: int) -> bytes:
    """Return a fixed-size key that no tenant can make collide with another's.

    Replicas of several releases share these keys through Valkey, so their form cannot change.
    """
    return _hash_text(tenant, TENANT_BYTES) + _hash_text(
        f"{len(tenant)}:{tenant}{name}", hash_bytes
    )


def _hash_text(text: str, size: int) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()


def get_bucket_index(key: bytes, bucket_count: int) -> int:
    return int.from_bytes(key[-2:]) % bucket_count


class FairTable[V]:
    def __init__(self, bucket_count: int, default: V, clock: Clock) -> None:
        self._bucket_count = bucket_count
        self._default = default
        self._clock = clock
        self._buckets: defaultdict[int, dict[bytes, tuple[float, V]]] = defaultdict(dict)

    def get(self, key: bytes) -> V:
        entry = self._buckets[get_bucket_index(key, self._bucket_count)].get(key)
        return entry[1] if entry and self._clock() < entry[0] else self._default

    def put(self, key: bytes, value: V, ttl: float) -> None:
        bucket, now = self._buckets[get_bucket_index(key, self._bucket_count)], self._clock()
        if key not in bucket and len(bucket) >= BUCKET_SIZE:
            entry_counts = Counter(other[:TENANT_BYTES] for other in (*bucket, key))
            *_, evicted = min(
                (expiry > now, -entry_counts[other[:TENANT_BYTES]], expiry, other)
                for other, (expiry, _) in bucket.items()
            )
            del bucket[evicted]
        bucket[key] = now + ttl, value
