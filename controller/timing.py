"""Retry backoff and client-side rate limiting."""

import asyncio
import random
import time
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Backoff:
    """Exponential backoff from `base` to `limit` seconds, with jitter to spread retries."""

    base: float
    limit: float

    def get_delay(self, failure_count: int) -> float:
        max_delay = min(self.limit, self.base * 2.0 ** min(failure_count - 1, 40))
        return random.uniform(max_delay / 2, max_delay)


class TokenBucketRateLimiter:
    """Admits `burst` callers immediately, then `qps` per second in FIFO order."""

    def __init__(self, qps: float, burst: int) -> None:
        self._qps = qps
        self._burst = max(burst, 1)
        self._tokens = float(self._burst)
        self._refilled_at = time.monotonic()

    async def acquire(self) -> None:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._refilled_at) * self._qps) - 1
        self._refilled_at = now
        if self._tokens < 0:
            await asyncio.sleep(-self._tokens / self._qps)
