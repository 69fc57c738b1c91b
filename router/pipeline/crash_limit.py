"""Stops the retries of a request that crashes each engine that gets it."""

import asyncio

from router.context import AMBIGUOUS_FAILURES, Attempt, FailureKind, RequestContext
from router.engines.sources.probe import Prober

MAX_CRASHED_ENGINES = 3


async def count_crashes_at_limit(context: RequestContext, prober: Prober) -> int:
    """Return how many engines the request has crashed, if another attempt could exceed the limit.

    Otherwise return 0. An engine counts if it was healthy when it got the request and is not now.
    """
    failed = {attempt.engine: attempt for attempt in context.attempts if _may_have_crashed(attempt)}
    if not _is_at_limit(len(failed), context.retry.attempt_count):
        return 0
    crash_count = sum(await asyncio.gather(*(_has_crashed(a, prober) for a in failed.values())))
    return crash_count if _is_at_limit(crash_count, context.retry.attempt_count) else 0


async def check_last_engine(context: RequestContext, attempt: Attempt, prober: Prober) -> None:
    """Probe the engine of an attempt that could reach the limit, before it gets the request.

    If a whole server has just died, a request can find three dead engines and have crashed none.
    """
    failed_count = len({a.engine for a in context.attempts if _may_have_crashed(a)})
    could_reach_limit = failed_count + (2 if attempt.binding.role else 1) >= MAX_CRASHED_ENGINES
    if could_reach_limit and not (attempt.backend.is_external or attempt.had_failed_checks):
        attempt.had_failed_checks = not await prober.check_health(attempt.engine)


def _is_at_limit(crash_count: int, attempt_count: int) -> bool:
    """One attempt of a pair can crash both of its engines."""
    return crash_count + (2 if crash_count > attempt_count else 1) > MAX_CRASHED_ENGINES


def _may_have_crashed(attempt: Attempt) -> bool:
    if attempt.failure is None or attempt.backend.is_external or attempt.had_failed_checks:
        return False
    return attempt.failure.kind in AMBIGUOUS_FAILURES


async def _has_crashed(attempt: Attempt, prober: Prober) -> bool:
    """A dying engine's `/health` may still pass, so a reset or a stall counts too."""
    failure = attempt.failure
    assert failure is not None
    is_lost = failure.kind is FailureKind.RESET or attempt.has_stalled
    is_healthy = await prober.check_health(attempt.engine)
    return not is_healthy or (is_lost and not attempt.followed_failed_attempt)
