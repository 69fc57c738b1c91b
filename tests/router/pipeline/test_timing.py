"""Stall timeouts and retry intervals, in simulated time and without sockets."""

import asyncio
from functools import wraps

import pytest

from router.context import FailureKind
from router.net.client.response import PortClosedError
from router.protocol.causes import Cause, Reason
from testkit import simulated_time
from testkit.scheduling import InFlightRequest, SchedulerHarness, generate_prompt

PREFILL_TOKENS_PER_SECOND = 8000


def in_simulated_time(test):
    @wraps(test)
    def run_test(**arguments):
        simulated_time.run_in_simulated_time(test(**arguments))

    return run_test


def get_time():
    return asyncio.get_running_loop().time()


async def create_harness(pod_count=2, **options):
    await asyncio.sleep(1)  # A timestamp of 0 means that an event has not happened.
    return SchedulerHarness(pod_count, clock=get_time, **options)


async def calibrate_prefill_speed(harness):
    for number in range(1, 9):
        request = harness.dispatch_request(generate_prompt(number, 4000 * number))
        await asyncio.sleep(1000 * number / PREFILL_TOKENS_PER_SECOND)
        request.report_first_token().complete_request()


async def measure_stall_timeout(harness, request, max_seconds=3600):
    """Return the seconds until the watchdog interrupts `request`, or None."""
    started_at, interrupted = get_time(), asyncio.Event()
    request.attempt.cancel_callback = interrupted.set
    watchdog = asyncio.create_task(harness.director.watchdog.run())
    try:
        await asyncio.wait_for(interrupted.wait(), max_seconds)
    except TimeoutError:
        return None
    finally:
        watchdog.cancel()
    return get_time() - started_at


@pytest.mark.parametrize(("prompt_tokens", "expected"), [(100, 20), (20_000, 28), (100_000, 128)])
@in_simulated_time
async def test_stall_timeout_grows_with_learned_prefill_time(prompt_tokens, expected):
    harness = await create_harness()
    await calibrate_prefill_speed(harness)
    request = harness.dispatch_request(generate_prompt(0, 4 * prompt_tokens))
    assert await measure_stall_timeout(harness, request) == pytest.approx(expected, rel=0.05)
    assert request.attempt.interruption[1].reason is Reason.STALL_TIMEOUT


@in_simulated_time
async def test_stall_timeout_triples_after_a_move():
    harness = await create_harness(3)
    first = harness.dispatch_request()
    assert await measure_stall_timeout(harness, first) == pytest.approx(20, abs=1)
    first.fail_attempt(FailureKind.STALLED)
    second = InFlightRequest(harness, first.context)
    assert await measure_stall_timeout(harness, second) == pytest.approx(60, abs=1)


@in_simulated_time
async def test_stall_timeout_is_3_seconds_behind_closed_port():
    harness = await create_harness()
    request = harness.dispatch_request()
    error = PortClosedError(Cause(Reason.CONNECT_FAILED, "Connection refused"))
    request.attempt.engine.polls.record_error(error, get_time())
    assert await measure_stall_timeout(harness, request) == pytest.approx(3, abs=1)
    assert request.attempt.engine.is_ejected


@in_simulated_time
async def test_request_on_only_pod_is_never_interrupted():
    harness = await create_harness(1)
    assert await measure_stall_timeout(harness, harness.dispatch_request()) is None


@in_simulated_time
async def test_exception_in_stall_check_is_logged_and_watchdog_continues(monkeypatch, caplog):
    harness = await create_harness()

    def fail_once(*_):
        monkeypatch.undo()
        raise ValueError("a bug")

    monkeypatch.setattr(harness.director.retries, "can_retry_elsewhere", fail_once)
    assert await measure_stall_timeout(harness, harness.dispatch_request()) == pytest.approx(
        21, abs=1
    )
    assert "a bug" in caplog.text


@in_simulated_time
async def test_retries_are_retry_interval_apart():
    harness = await create_harness(1, policy={"retry": {"attempts": 3, "retryInterval": "5s"}})
    context = harness.admit_request()
    while attempt := await harness.director.get_next_attempt(context):
        InFlightRequest(harness, context, attempt).fail_attempt(FailureKind.OVERLOADED)
    assert [attempt.started_at - context.started_at for attempt in context.attempts] == [
        0,
        5,
        10,
        15,
    ]
