"""An engine's health, and the pure function that computes its transitions.

An engine that fails immediately has no load, so without ejection every scheduler would favour it.
"""

import math
from enum import Enum, auto
from typing import Final, NamedTuple

from router.protocol.causes import Cause

_FAILURES_TO_EJECT: Final = 3
_MAX_BACKOFF_DOUBLINGS: Final = 3


class HealthState(Enum):
    SERVING = auto()
    OVERLOADED = auto()
    """For a while it gets no more requests than it had when it reported the overload."""
    EJECTED = auto()
    HALF_OPEN = auto()
    """It was ejected and has passed a probe. One trial request decides its next state."""


class HealthSignal(Enum):
    COMPLETED = auto()
    FIRST_TOKEN = auto()
    OVERLOADED = auto()
    FAILED = auto()
    """A failure that is attributed to the engine, not to the request."""
    DOWN = auto()
    """The engine is known to be unable to serve."""
    PROBE_PASSED = auto()
    RESTARTED = auto()


class Health(NamedTuple):
    state: HealthState = HealthState.SERVING
    failures: int = 0
    """Since its last complete response."""
    cause: Cause | None = None
    limit: int = 0
    """The maximum of this replica's in-flight requests, until the time `until`."""
    until: float = -math.inf

    @property
    def is_failing(self) -> bool:
        """It has reached the ejection threshold, and has completed no response since."""
        return self.failures >= _FAILURES_TO_EJECT

    def accepts_request(self, in_flight: int, now: float) -> bool:
        """Return whether an engine with `in_flight` requests of this replica may get another."""
        return now >= self.until or in_flight < self.limit


HEALTHY: Final = Health()


def compute_next_health(
    health: Health,
    signal: HealthSignal,
    cause: Cause | None,
    *,
    in_flight: int,
    now: float,
    backoff: float,
    can_eject: bool,
) -> Health:
    """Apply `signal`. Without `can_eject` the engine stays: trying it is better than rejecting."""
    state, failures = health.state, health.failures
    if state is HealthState.EJECTED:
        # The outcomes of requests that it got before the ejection are ignored.
        if signal in (HealthSignal.PROBE_PASSED, HealthSignal.RESTARTED):
            return health._replace(state=HealthState.HALF_OPEN, limit=in_flight + 1, until=math.inf)
        return health._replace(cause=cause) if signal is HealthSignal.DOWN else health
    is_still_overloaded = state is HealthState.OVERLOADED and now < health.until
    match signal:
        case HealthSignal.COMPLETED:
            return health._replace(failures=0) if is_still_overloaded else HEALTHY
        case HealthSignal.FIRST_TOKEN if not is_still_overloaded:
            return Health(HealthState.SERVING, failures, health.cause) if failures else HEALTHY
        case HealthSignal.RESTARTED:
            return HEALTHY
        case HealthSignal.OVERLOADED:
            return Health(HealthState.OVERLOADED, failures, cause, in_flight, now + backoff)
        case HealthSignal.FAILED | HealthSignal.DOWN:
            failures = max(failures + 1, _FAILURES_TO_EJECT if signal is HealthSignal.DOWN else 0)
            if failures < _FAILURES_TO_EJECT or not can_eject:
                return Health(HealthState.SERVING, min(failures, _FAILURES_TO_EJECT), cause)
            # The failure count is kept, so one more failure ejects it again, for twice as long.
            doublings = min(failures - _FAILURES_TO_EJECT, _MAX_BACKOFF_DOUBLINGS)
            return Health(HealthState.EJECTED, failures, cause, 0, now + backoff * 2**doublings)
    return health
