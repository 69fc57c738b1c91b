"""This replica's cached copy of one route's or tenant's token buckets. It does no I/O.

While the server of a shared limit is down, each of N replicas may spend 1/N of the last known
balance and of the refill. The outage buckets model that: they start as a copy, and every charge is
multiplied by N. Their difference from the copy, divided by N, is the usage to charge to the server,
less what has refilled since.
"""

from dataclasses import replace

from router.clock import Clock
from router.policy.limits.buckets import Amounts, Balance, Buckets, Quota


class Account:
    __slots__ = (
        "_buckets",
        "_clock",
        "_outage_buckets",
        "_replica_count",
        "connection_epoch",
        "dataset",
        "in_flight",
        "key",
        "quota",
    )

    def __init__(self, key: str, quota: Quota, clock: Clock) -> None:
        self._clock = clock
        self.key = key
        self.quota = quota
        self.in_flight = 0
        """This replica's requests that were admitted and have not ended."""
        self.dataset: object = None
        """The `SharedBuckets.dataset` that contains all usage in this copy, if any."""
        self.connection_epoch: object = None
        """The `SharedBuckets.connection_epoch` in which it was last synchronized."""
        self._buckets = Buckets.create_full(quota, self._clock())
        self._outage_buckets: Buckets | None = None
        self._replica_count = 1

    @property
    def has_unsynced_usage(self) -> bool:
        return self._outage_buckets is not None

    def get_levels(self) -> Amounts:
        """Return the levels without the unsynced usage."""
        return self._buckets.get_levels(self.quota, self._clock())

    def is_full(self) -> bool:
        """Whether the buckets equal those of a new account."""
        quota = self.quota
        levels = (self._outage_buckets or self._buckets).get_levels(quota, self._clock())
        return levels == self.get_levels() == (quota.input, quota.output, quota.requests)

    def record_balance(self, quota: Quota, balance: Balance, dataset: object) -> None:
        """Replace the copy with the levels that a server reported under `quota`."""
        if self._outage_buckets is None:  # Otherwise their difference from the copy would change.
            levels = balance.input, balance.output, balance.requests
            self._buckets, self.dataset = Buckets(quota, *levels, self._clock()), dataset

    def evaluate_request(self, tokens: int, replica_count: int) -> Balance:
        """Check a request of `tokens` against 1/`replica_count` of each limit. Spend nothing.

        A full bucket admits a request larger than that share, which otherwise could never pass.
        """
        quota, count = self.quota, replica_count
        buckets = self._outage_buckets or self._buckets
        inputs, outputs, requests = buckets.get_levels(quota, self._clock())
        has_slot = not quota.in_flight or self.in_flight < max(1, quota.in_flight // count)
        granted = (
            has_slot
            and (not quota.input or inputs >= max(tokens, min(tokens * count, quota.input)))
            and outputs >= min(count, quota.output)
            and requests >= min(count, quota.requests)
        )
        return Balance(
            granted,
            inputs / count - (tokens if granted and quota.input else 0),
            outputs / count,
            requests / count - (1 if granted and quota.requests else 0),
            self.in_flight if has_slot else max(self.in_flight, quota.in_flight),
        )

    def acquire_locally(self, tokens: int) -> Balance:
        self.dataset = None
        balance = self._buckets.acquire(self.quota, tokens, self._clock(), self.in_flight)
        self.in_flight += balance.granted
        return balance

    def charge_locally(self, amounts: Amounts) -> None:
        self.dataset = None
        self._buckets.charge(*amounts, self._clock())

    def add_unsynced_usage(self, amounts: Amounts, replica_count: int) -> None:
        if self._outage_buckets is None:
            self._outage_buckets, self._replica_count = replace(self._buckets), replica_count
        (inputs, outputs, requests), count = amounts, self._replica_count
        self._outage_buckets.charge(
            inputs * count, outputs * count, requests * count, self._clock()
        )

    def pop_unsynced_usage(self) -> Amounts:
        assert self._outage_buckets is not None
        quota, now, count = self.quota, self._clock(), self._replica_count
        before = self._buckets.get_levels(quota, now)
        after = self._outage_buckets.get_levels(quota, now)
        self._outage_buckets = None
        inputs, outputs, requests = ((b - a) / count for b, a in zip(before, after, strict=True))
        return inputs, outputs, requests
