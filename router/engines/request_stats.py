"""Statistics of this replica's recent requests on one engine, for `inferlane status` and the page.

No routing decision reads them. They count every failure, whatever caused it, so they also show an
engine that is never ejected, such as one that rejects clients' keys. A successful request writes
to them once.
"""

import math
from typing import Final

from router.protocol.causes import Cause

_BUCKET_SECONDS: Final = 30.0
_MAX_TTFT_SAMPLES: Final = 15


class RequestStatsWindow:
    """Counts over two buckets, which cover the last 30 to 60 seconds."""

    def __init__(self) -> None:
        self.last_failure: Cause | None = None
        self.consecutive_failures = 0
        """Since the engine last started a response."""
        self.ttft_samples: list[float] = []
        """A ring buffer, in seconds."""
        self._next_sample_index = 0
        self._bucket_ends_at = -math.inf
        self._requests = self._errors = self._previous_requests = self._previous_errors = 0

    def record_response(self, now: float, ttft: float) -> None:
        """Record the start of a response. `ttft` is 0 if it is unknown, as for a unary request."""
        if now >= self._bucket_ends_at:
            self._rotate_buckets(now)
        self._requests += 1
        self.consecutive_failures = 0
        if ttft and len(self.ttft_samples) < _MAX_TTFT_SAMPLES:
            self.ttft_samples.append(ttft)
        elif ttft:
            self.ttft_samples[self._next_sample_index] = ttft
            self._next_sample_index = (self._next_sample_index + 1) % _MAX_TTFT_SAMPLES

    def record_failure(
        self, now: float, cause: Cause, *, had_first_token: bool, is_engine_wide: bool
    ) -> None:
        """Record a failure. `is_engine_wide` is false if it concerns only one model or API key."""
        if now >= self._bucket_ends_at:
            self._rotate_buckets(now)
        self._requests += 0 if had_first_token else 1
        self._errors += 1
        self.consecutive_failures += 1 if is_engine_wide else 0
        self.last_failure = cause

    def get_counts(self, now: float) -> tuple[int, int]:
        """Drop expired data, and return the request count and the error count."""
        if now >= self._bucket_ends_at:
            self._rotate_buckets(now)
        errors = self._errors + self._previous_errors
        return max(self._requests + self._previous_requests, errors), errors

    def _rotate_buckets(self, now: float) -> None:
        if now < self._bucket_ends_at + _BUCKET_SECONDS:
            self._bucket_ends_at += _BUCKET_SECONDS
        else:
            self._bucket_ends_at, self._requests, self._errors = now + _BUCKET_SECONDS, 0, 0
        self._previous_requests, self._previous_errors = self._requests, self._errors
        self._requests = self._errors = 0
        if not (self._previous_requests or self._previous_errors):
            self.consecutive_failures = self._next_sample_index = 0
            self.ttft_samples.clear()
