"""Decides what follows a failed attempt, by the rules in docs/failures.md. It changes nothing."""

from dataclasses import dataclass

from datastore.traffic_policy import RetrySpec as RetrySpec
from router.context import Failure, FailureKind, RetryState
from router.engines.backend import DEFAULT_RETRY

_DEFAULT_MAX_ATTEMPTS = 5
"""On different engines. It is enough to get past several failing ones."""
_TRANSIENT_FAILURES = (FailureKind.SERVER_ERROR, FailureKind.RESET, FailureKind.OVERLOADED)
"""After `retryInterval`, the same engine may succeed."""


@dataclass(frozen=True, slots=True)
class RetryOptions:
    """What is available to a request after a failure."""

    spec: RetrySpec = DEFAULT_RETRY
    can_continue: bool = False
    """The client is reading a stream, on a route that continues streams."""
    has_unattempted_engine: bool = False
    has_fallback: bool = False
    has_credit: bool = True
    crash_count: int = 0
    """The engines that the request has crashed, if another crash would exceed the limit."""


@dataclass(frozen=True, slots=True)
class Retry:
    """Make another attempt at the same target."""

    delay: float = 0.0


@dataclass(frozen=True, slots=True)
class Fallback:
    """Move to another target. If none accepts the request, it fails."""

    is_retry_denied: bool = False
    """The request would be retried if the retry budget had credit."""
    crash_count: int = 0
    """If it is above 0, only a provider may get the request."""


@dataclass(frozen=True, slots=True)
class Continue:
    """Resume the interrupted stream: reset the attempt counts, and decide again."""


@dataclass(frozen=True, slots=True)
class GiveUp:
    """Fail the request."""


def decide_retry(
    state: RetryState, failure: Failure, options: RetryOptions
) -> Retry | Fallback | Continue | GiveUp:
    if not state.is_retryable(failure):
        is_interrupted = failure.kind is FailureKind.STREAM_INTERRUPTED
        return Continue() if is_interrupted and options.can_continue else GiveUp()
    if options.crash_count:
        return Fallback(crash_count=options.crash_count)
    if not _should_keep_target(state.target_attempt_count, failure.kind, options):
        return Fallback()
    if not options.has_credit:
        return Fallback(is_retry_denied=True)
    return Retry(options.spec.retry_interval or 0.0)


def has_attempts_left(spec: RetrySpec, attempt_count: int) -> bool:
    """Return whether a request may try another engine after `attempt_count` at its target."""
    if spec is DEFAULT_RETRY:
        return attempt_count < _DEFAULT_MAX_ATTEMPTS
    return attempt_count <= spec.attempts


def _should_keep_target(attempt_count: int, kind: FailureKind, options: RetryOptions) -> bool:
    spec = options.spec
    may_try_other_engine = has_attempts_left(spec, attempt_count)
    if options.has_unattempted_engine and may_try_other_engine:
        return True
    # The retry may go to an engine that has failed the request already.
    if kind is FailureKind.MISSING_MODEL:
        return False
    if options.has_fallback and not (kind in _TRANSIENT_FAILURES and spec.retry_interval):
        return False
    return max(attempt_count, 1) <= spec.attempts or (
        kind is FailureKind.STALLED and may_try_other_engine
    )
