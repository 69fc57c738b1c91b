"""The token buckets of a route or a tenant. They do no I/O, and the caller supplies the time.

A bucket holds at most its limit and refills by that limit per unit. Its level may be negative:
output tokens are known only after the response, and are charged regardless of the level.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

MAX_AMOUNT = 2**53
"""Bounds a charge and a debt, so that a float holds either exactly."""

Amounts = tuple[float, float, float]
"""Input tokens, output tokens and requests."""


class Quota(NamedTuple):
    """Tokens and requests allowed per `seconds`, and concurrent requests. 0 is unlimited."""

    input: int
    output: int
    seconds: int
    requests: int = 0
    in_flight: int = 0


class Balance(NamedTuple):
    """Whether a request was admitted, the levels afterwards, and the other requests in flight."""

    granted: bool
    input: float
    output: float
    requests: float = 0
    in_flight: int = 0


@dataclass(slots=True)
class Buckets:
    """`buckets.lua` is the same algorithm for Valkey, and a test compares the two."""

    quota: Quota
    input: float
    output: float
    requests: float
    updated: float
    input_waived: float = 0
    output_waived: float = 0
    requests_waived: float = 0
    """The usage that exceeded a lowered limit. Raising the limit repays it first."""

    @classmethod
    def create_full(cls, quota: Quota, now: float) -> Self:
        return cls(quota, quota.input, quota.output, quota.requests, now)

    def acquire(self, quota: Quota, tokens: int, now: float, in_flight: int = 0) -> Balance:
        """Spend one request and `tokens` of input if every limit allows it, otherwise nothing."""
        self._refill(quota, now)
        granted = (
            (not quota.input or self.input >= tokens)
            and (not quota.output or self.output >= 1)
            and (not quota.requests or self.requests >= 1)
            and (not quota.in_flight or in_flight < quota.in_flight)
        )
        if granted and quota.input:
            self.input -= tokens
        if granted and quota.requests:
            self.requests -= 1
        return Balance(granted, self.input, self.output, self.requests, in_flight)

    def charge(
        self, input_tokens: float, output_tokens: float, requests: float, now: float
    ) -> None:
        """Spend unconditionally. A negative amount is a refund."""
        self._refill(quota := self.quota, now)
        if quota.input:
            self.input = min(quota.input, self.input - input_tokens)
        if quota.output:
            self.output = min(quota.output, self.output - output_tokens)
        if quota.requests:
            self.requests = min(quota.requests, self.requests - requests)

    def get_levels(self, quota: Quota, now: float) -> Amounts:
        self._refill(quota, now)
        return self.input, self.output, self.requests

    def _refill(self, quota: Quota, now: float) -> None:
        """Refill up to `now` under the current quota, then switch to `quota`."""
        old = self.quota
        units = (now - self.updated) / old.seconds
        self.updated = now
        self.input += units * old.input
        self.output += units * old.output
        self.requests += units * old.requests
        if self.input >= old.input:
            self.input, self.input_waived = old.input, 0
        if self.output >= old.output:
            self.output, self.output_waived = old.output, 0
        if self.requests >= old.requests:
            self.requests, self.requests_waived = old.requests, 0
        if quota != old:
            self.input, self.input_waived = _resize_bucket(
                self.input, self.input_waived, old.input, quota.input
            )
            self.output, self.output_waived = _resize_bucket(
                self.output, self.output_waived, old.output, quota.output
            )
            self.requests, self.requests_waived = _resize_bucket(
                self.requests, self.requests_waived, old.requests, quota.requests
            )
            self.quota = quota


def _resize_bucket(
    level: float, waived: float, old_limit: int, new_limit: int
) -> tuple[float, float]:
    """Return the level and the waived amount under `new_limit`. Usage is kept, but adds no debt.

    The reverse edit restores both exactly. While an edit propagates, replicas alternate between the
    old and the new limit, and each alternation would otherwise add tokens.
    """
    if not new_limit:
        return 0, 0
    exact = level - waived + new_limit - old_limit
    level = max(exact, min(level, 0))
    return level, level - exact
