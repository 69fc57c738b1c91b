"""The session table: a value for each recent session. No tenant can evict another's share.

It has two modes. Soft affinity (`X-Session-ID`) is a hint to the scheduler: its keys come from
`hash_session` and expire after a day. Hard affinity (`sessionSticky`) binds a session to a pod: its
keys come from `build_key`, because Valkey stores them too, and each has its ModelServer's TTL.
"""

from typing import Final

from router.clock import Clock
from router.engines.fair_table import BUCKET_SIZE, TENANT_BYTES, FairTable
from router.engines.prefix_index import compute_stable_hash

type SessionKey = int | bytes

_TENANT_MASK: Final = (1 << 8 * TENANT_BYTES) - 1
_SOFT_TTL_SECONDS: Final = 86_400.0


def hash_session(tenant: str, scope: str, name: str) -> int:
    """Return a 64-bit key that is equal on every replica. The low bits identify the tenant."""
    session = compute_stable_hash(scope, tenant, name)
    return (
        session & ~_TENANT_MASK | compute_stable_hash(tenant) & _TENANT_MASK if tenant else session
    )


class SessionTable[V]:
    def __init__(self, capacity: int, default: V, clock: Clock) -> None:
        self._table = FairTable(-(-capacity // BUCKET_SIZE), default, clock)

    def get(self, key: SessionKey) -> V:
        """Return the session's value, or `default` if it is unknown or has expired."""
        return self._table.get(key.to_bytes(8, "little") if isinstance(key, int) else key)

    def put(self, key: SessionKey, value: V, ttl: float = _SOFT_TTL_SECONDS) -> None:
        self._table.put(key.to_bytes(8, "little") if isinstance(key, int) else key, value, ttl)
