"""Defers an owner's next reconcile until the cache reflects its last write.

A plan from a cache that lacks the previous plan's writes would spend the same budget twice. A watch
delivers the changes of one resource in resourceVersion order, so one version per owner covers
creates, patches and deletes, and survives a relist.
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 300.0


class _ExpectedVersion(NamedTuple):
    version: int
    deadline: float


class Expectations:
    """One per cache. `cache_version` returns the last resourceVersion that the cache applied."""

    def __init__(
        self,
        cache_version: Callable[[], str],
        timeout: float = DEFAULT_TIMEOUT,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._cache_version = cache_version
        self._timeout = timeout
        self._clock = clock
        self._expected: dict[str, _ExpectedVersion] = {}

    def expect_write(self, owner_uid: str, resource_version: str) -> None:
        """Record a write, by the resourceVersion in the API server's response."""
        previous = self._expected.get(owner_uid)
        version = max(int(resource_version or 0), previous.version if previous else 0)
        self._expected[owner_uid] = _ExpectedVersion(version, self._clock() + self._timeout)

    def is_pending(self, owner_uid: str) -> bool:
        expected = self._expected.get(owner_uid)
        if expected is None:
            return False
        if int(self._cache_version() or 0) < expected.version:
            if self._clock() < expected.deadline:
                return True
            log.warning(
                "the cache still lacks a write for %s after %g s; planning without it",
                owner_uid,
                self._timeout,
            )
        self.forget(owner_uid)
        return False

    def forget(self, owner_uid: str) -> None:
        self._expected.pop(owner_uid, None)

    def forget_before(self, moment: float) -> None:
        """Forget the owners whose last write was recorded before `moment`."""
        min_deadline = moment + self._timeout
        self._expected = {uid: e for uid, e in self._expected.items() if e.deadline >= min_deadline}
