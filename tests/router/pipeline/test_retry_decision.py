"""The rules of docs/failures.md, checked on `decide_retry` alone."""

import pytest

from datastore.traffic_policy import RetrySpec as RetrySpec
from router.context import Failure, FailureKind, InterruptionReason, RetryState
from router.pipeline.retry_decision import (
    Continue,
    Fallback,
    GiveUp,
    Retry,
    RetryOptions,
    decide_retry,
)
from router.protocol.causes import Cause, Reason

NO_RETRIES = RetrySpec.model_construct(attempts=0, retry_interval=0.0)
DELAYED_RETRIES = RetrySpec.model_construct(attempts=4, retry_interval=0.05)
OTHER_ENGINE = {"has_unattempted_engine": True}


def build_state(attempt_count):
    state = RetryState()
    for _ in range(attempt_count):
        state.record_attempt()
    return state


def build_failure(kind):
    return Failure(kind, Cause(Reason.CONNECTION_RESET))


@pytest.mark.parametrize(
    ("kind", "attempt_count", "options", "expected"),
    [
        (FailureKind.CLIENT_ERROR, 1, OTHER_ENGINE | {"has_fallback": True}, GiveUp()),
        (FailureKind.CANCELLED, 1, OTHER_ENGINE, GiveUp()),
        (FailureKind.STREAM_INTERRUPTED, 1, OTHER_ENGINE, GiveUp()),
        (FailureKind.STREAM_INTERRUPTED, 1, {"can_continue": True}, Continue()),
        (FailureKind.SERVER_ERROR, 4, OTHER_ENGINE | {"has_fallback": True}, Retry()),
        (FailureKind.SERVER_ERROR, 5, OTHER_ENGINE, Fallback()),
        (FailureKind.SERVER_ERROR, 2, {}, Retry()),
        (FailureKind.SERVER_ERROR, 3, {}, Fallback()),
        (FailureKind.STALLED, 3, {}, Retry()),
        (FailureKind.SERVER_ERROR, 1, {"has_fallback": True}, Fallback()),
        (FailureKind.MISSING_MODEL, 1, OTHER_ENGINE, Retry()),
        (FailureKind.MISSING_MODEL, 1, {}, Fallback()),
        (FailureKind.SERVER_ERROR, 1, OTHER_ENGINE | {"spec": NO_RETRIES}, Fallback()),
        (FailureKind.OVERLOADED, 4, {"spec": DELAYED_RETRIES, "has_fallback": True}, Retry(0.05)),
        (FailureKind.OVERLOADED, 5, {"spec": DELAYED_RETRIES}, Fallback()),
        (FailureKind.TIMEOUT, 1, {"spec": DELAYED_RETRIES, "has_fallback": True}, Fallback()),
        (
            FailureKind.SERVER_ERROR,
            1,
            OTHER_ENGINE | {"has_credit": False},
            Fallback(is_retry_denied=True),
        ),
        (FailureKind.RESET, 3, OTHER_ENGINE | {"crash_count": 3}, Fallback(crash_count=3)),
    ],
)
def test_decision_follows_failure_kind_and_options(kind, attempt_count, options, expected):
    state = build_state(attempt_count)
    assert decide_retry(state, build_failure(kind), RetryOptions(**options)) == expected


def test_continuation_resets_attempt_count():
    state = build_state(5)
    state.record_interruption(InterruptionReason.CONNECTION)
    options = RetryOptions(NO_RETRIES, **OTHER_ENGINE)
    assert decide_retry(state, build_failure(FailureKind.STREAM_INTERRUPTED), options) == Retry()
