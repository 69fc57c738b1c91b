"""The limit of one route or tenant, enforced by its Valkey server, or locally if it has none."""

import asyncio

from router.clock import Clock
from router.policy.limits.account import Account
from router.policy.limits.buckets import MAX_AMOUNT, Balance, Quota
from router.policy.limits.shared import SharedBuckets

_RELEASE_PROPAGATION_DELAY = 0.05
"""A client can send its next request to another replica before Valkey has the last release."""


class RateLimiter(Account):
    __slots__ = ("owner_name", "shared")

    def __init__(self, owner_name: str, key: str, quota: Quota, clock: Clock) -> None:
        super().__init__(key, quota, clock)
        self.owner_name = owner_name
        """The route or tenant, as error messages name it."""
        self.shared: SharedBuckets | None = None

    def configure(self, quota: Quota, shared: SharedBuckets | None) -> None:
        """Change the quota or the server. Recorded usage is preserved."""
        self.quota = quota
        if shared is self.shared:
            return
        if self.shared is not None:
            self.shared.remove_account(self)
        self.shared = shared
        if shared is not None:
            shared.add_account(self)
        elif self.has_unsynced_usage:
            self.charge_locally(self.pop_unsynced_usage())

    async def acquire(self, tokens: int) -> Balance:
        """Reserve `tokens` and a slot. If granted, call `release` when the request ends."""
        if self.shared is None:
            return self.acquire_locally(tokens)
        quota = self.quota  # A reload may replace it while this call waits.
        balance = await self.shared.acquire(self, tokens)
        if self.in_flight < quota.in_flight <= balance.in_flight:
            await asyncio.sleep(_RELEASE_PROPAGATION_DELAY)  # Another replica holds a slot.
            if self.quota == quota and self.shared is not None:
                balance = await self.shared.acquire(self, tokens)
        return balance

    async def preview_balance(self, tokens: int) -> Balance:
        """Return what `acquire` would return, without spending anything."""
        quota = self.quota
        stored = await self.shared.read_balance(self) if self.shared else None
        balance = self.get_cached_balance(tokens)
        if stored is not None and 0 < quota.in_flight <= stored.in_flight:
            return stored
        return balance

    def get_cached_balance(self, tokens: int) -> Balance:
        """Evaluate a request against the cached copy, with no round trip. Spend nothing.

        Only this replica's requests count as in flight. A rejection schedules a refresh of the
        copy, so rejections stop soon after an operator refills the limit.
        """
        shared = self.shared
        balance = self.evaluate_request(tokens, shared.get_share_divisor() if shared else 1)
        if shared is not None and not balance.granted:
            shared.schedule_refresh(self)
        return balance

    def release(self, input_tokens: int, output_tokens: int, requests: int) -> None:
        """Free the slot, and charge the usage beyond the reservation. Negative amounts refund."""
        self.in_flight -= 1
        # An engine reports the amounts, and one that Valkey cannot parse would fail the batch.
        amounts = min(input_tokens, MAX_AMOUNT), min(output_tokens, MAX_AMOUNT), requests
        if self.shared is not None:
            self.shared.charge(self, amounts)
        elif any(amounts):
            self.charge_locally(amounts)
