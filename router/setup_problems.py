"""Problems that only the operator can fix. Each is logged, and listed by `inferlane status`."""

import logging
import math
from collections.abc import Hashable

from router.clock import Clock

log = logging.getLogger(__name__)

_MAX_PROBLEMS = 256
_EVENT_TTL = 300.0


class SetupProblems:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._problems: dict[Hashable, tuple[str, float]] = {}
        """The message and the expiry time, by key."""

    def report(self, key: Hashable, message: str, *, ttl: float = math.inf) -> None:
        """List `message` until `resolve(key)` is called, or for `ttl` seconds.

        `message` names the flag or value to set. It is logged unless `key` is already listed, so a
        client must not be able to choose `key`.
        """
        now, previous = self._clock(), self._problems.get(key)
        if previous is None or previous[1] <= now:
            log.warning("%s", message)
        if previous is None and len(self._problems) >= _MAX_PROBLEMS:
            del self._problems[next(iter(self._problems))]
        self._problems[key] = message, now + ttl

    def report_event(self, key: Hashable, message: str) -> None:
        """Report a problem that is detected only when a request triggers it, for 5 minutes."""
        self.report(key, message, ttl=_EVENT_TTL)

    def resolve(self, key: Hashable) -> None:
        self._problems.pop(key, None)

    def list_messages(self) -> list[str]:
        now = self._clock()
        return [message for message, expires_at in self._problems.values() if expires_at > now]
