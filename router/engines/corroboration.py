"""Prevents one tenant from changing the router's estimates of an engine.

A request can fail, be slow or miss the cache because of its own content. So where several tenants
share a backend, such evidence counts only once it has come from two of them.
"""

import math
from typing import Final

_ACTIVE_SECONDS: Final = 600.0


class ActiveTenants:
    """Tracks the last two tenants, to detect whether a backend has more than one."""

    def __init__(self) -> None:
        self._latest = ""
        self._latest_at = self._previous_at = -math.inf

    def record(self, tenant: str, now: float) -> None:
        if tenant != self._latest:
            self._latest, self._previous_at = tenant, self._latest_at
        self._latest_at = now

    def has_other(self, tenant: str, now: float) -> bool:
        last_seen = self._previous_at if tenant == self._latest else self._latest_at
        return now - last_seen < _ACTIVE_SECONDS


class AnomalyStreak:
    """A streak of anomalies, and whether they have come from more than one source."""

    def __init__(self) -> None:
        self.started_at = math.inf
        self.is_corroborated = False
        self.length = 0
        self._first_source: object = None

    @property
    def is_open(self) -> bool:
        return self._first_source is not None

    def add(self, source: object, now: float = 0.0) -> bool:
        """Add an anomaly from `source`, which must not be None. Return `is_corroborated`."""
        self.length += 1
        if self._first_source is None:
            self._first_source, self.started_at = source, now
        elif source != self._first_source:
            self.is_corroborated = True
        return self.is_corroborated

    def reset(self) -> None:
        self._first_source, self.started_at, self.is_corroborated = None, math.inf, False
        self.length = 0
