"""Verified tokens, cached by digest, since a signature check is expensive.

A tenant can have any number of tokens issued. So a full cache evicts only from tenants that hold at
least an equal share of it.
"""

import time
from collections import OrderedDict
from typing import NamedTuple

from router.policy.auth.jwks import SigningKey
from router.protocol.identity import Identity

_SWEEP_INTERVAL = 60.0


class VerifiedToken(NamedTuple):
    identity: Identity
    expires_at: int
    key: SigningKey


class TokenCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tokens: dict[bytes, VerifiedToken] = {}
        self._by_tenant: OrderedDict[str, OrderedDict[bytes, None]] = OrderedDict()
        """The digests of each tenant, oldest first."""
        self._next_sweep_at = 0.0

    def get(self, digest: bytes) -> VerifiedToken | None:
        return self._tokens.get(digest)

    def put(self, digest: bytes, verified: VerifiedToken) -> None:
        tenant = verified.identity.tenant
        if digest not in self._tokens and len(self._tokens) >= self._capacity:
            self._remove_expired()
            if len(self._tokens) >= self._capacity:
                self._remove_token(next(iter(self._by_tenant[self._select_victim(tenant)])))
        self._tokens[digest] = verified
        self._by_tenant.setdefault(tenant, OrderedDict())[digest] = None

    def _remove_expired(self) -> None:
        if (now := time.time()) >= self._next_sweep_at:
            self._next_sweep_at = now + _SWEEP_INTERVAL
            for digest in [
                key for key, verified in self._tokens.items() if verified.expires_at <= now
            ]:
                self._remove_token(digest)

    def _select_victim(self, tenant: str) -> str:
        """Return `tenant` if it has its share, else the next tenant that has."""
        share = len(self._tokens) / len(self._by_tenant)
        if len(self._by_tenant.get(tenant, ())) >= share:
            return tenant
        while len(self._by_tenant[victim := next(iter(self._by_tenant))]) < share:
            self._by_tenant.move_to_end(victim)
        return victim

    def _remove_token(self, digest: bytes) -> None:
        tenant = self._tokens.pop(digest).identity.tenant
        del self._by_tenant[tenant][digest]
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
