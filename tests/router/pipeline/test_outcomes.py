"""The effect of each outcome on the request, the engine and the prefix index. No sockets."""

import pytest

from router.context import FailureKind
from router.engines.health import HealthState
from testkit.scheduling import (
    InFlightRequest,
    SchedulerHarness,
    build_scheduler_config,
    generate_prompt,
)

PROMPT = generate_prompt(1, 4096)


def fail_and_retry(harness, request, kind):
    """Fail the attempt, and return the request's next attempt, if any."""
    request.fail_attempt(kind)
    request.context.pinned_engine = None
    retry = InFlightRequest(harness, request.context)
    return retry if retry.attempt else None


@pytest.mark.parametrize(
    ("kind", "retried", "failures"),
    [
        (FailureKind.CLIENT_ERROR, False, 0),
        (FailureKind.CANCELLED, False, 0),
        (FailureKind.MISSING_MODEL, True, 0),
        (FailureKind.OVERLOADED, True, 0),
        (FailureKind.RESOURCE_EXHAUSTED, True, 0),
        (FailureKind.SERVER_ERROR, True, 1),
        (FailureKind.RESET, True, 1),
        (FailureKind.TIMEOUT, True, 1),
        (FailureKind.UNREACHABLE, True, 1),
    ],
)
def test_failure_before_first_token_decides_retry_and_health(kind, retried, failures):
    harness = SchedulerHarness(2)
    second = fail_and_retry(harness, harness.dispatch_request(PROMPT, pod_index=0), kind)
    assert (second and second.complete_request().pod) == (1 if retried else None)
    assert harness.engines[0].health.failures == failures
    assert (len(harness.engines[0].cache), harness.engines[0].load.request_count) == (0, 0)


@pytest.mark.parametrize("kind", [FailureKind.SERVER_ERROR, FailureKind.RESET, FailureKind.TIMEOUT])
async def test_request_that_fails_on_all_engines_counts_against_none(kind):
    harness = SchedulerHarness(3)
    context = harness.admit_request()
    while attempt := await harness.director.get_next_attempt(context):
        InFlightRequest(harness, context, attempt).fail_attempt(kind)
    assert [
        (engine.load.total_dispatch_count, engine.health.failures) for engine in harness.engines
    ] == [(1, 0)] * 3


def test_timeout_does_not_count_against_engine_that_made_progress():
    harness = SchedulerHarness(2)
    slow = harness.dispatch_request(pod_index=0)
    harness.dispatch_request(pod_index=0).report_first_token()
    fail_and_retry(harness, slow, FailureKind.TIMEOUT).complete_request()
    assert harness.engines[0].health.failures == 0


def test_only_complete_response_clears_failures():
    harness = SchedulerHarness(2)
    for _ in range(2):
        harness.dispatch_request(pod_index=0).fail_request(FailureKind.UNREACHABLE)
    request = harness.dispatch_request(pod_index=0).report_first_token()
    assert harness.engines[0].health.failures == 2
    request.complete_request()
    assert harness.engines[0].health.failures == 0


def test_overloaded_engine_is_limited_to_its_load_until_backoff_ends():
    harness = SchedulerHarness(2)
    running = [harness.dispatch_request(pod_index=0).report_first_token() for _ in range(2)]
    harness.dispatch_request(pod_index=0).fail_request(FailureKind.OVERLOADED)
    assert {harness.dispatch_request().report_first_token().pod for _ in range(10)} == {1}
    running[0].complete_request()
    assert sorted(harness.dispatch_request().report_first_token().pod for _ in range(4)) == [
        0,
        1,
        1,
        1,
    ]
    harness.now += 1
    assert 0 in {harness.dispatch_request().pod for _ in range(2)}


@pytest.mark.parametrize("passes", [True, False])
def test_trial_request_decides_health_of_restarted_engine(passes):
    harness = SchedulerHarness(2)
    for _ in range(3):
        harness.dispatch_request(pod_index=0).fail_request(FailureKind.UNREACHABLE)
    assert {harness.dispatch_request().pod for _ in range(5)} == {1}
    harness.create_pods(2, restarts=1)
    [trial] = [
        request for request in [harness.dispatch_request() for _ in range(5)] if request.pod == 0
    ]
    if passes:
        trial.complete_request()
    else:
        trial.fail_request(FailureKind.UNREACHABLE)
    assert harness.engines[0].health.state is (
        HealthState.SERVING if passes else HealthState.EJECTED
    )


@pytest.mark.parametrize(
    "config", [None, build_scheduler_config(least_request=1)], ids=["cost", "plugins"]
)
@pytest.mark.parametrize("pods", [4, 40])
def test_engine_that_rejects_immediately_gets_at_most_its_share(pods, config):
    harness, rejected = SchedulerHarness(pods, config), 0
    for number in range(20 * pods):
        request = harness.dispatch_request(generate_prompt(number, 512))
        if request.pod == 0:
            request.fail_request(FailureKind.CLIENT_ERROR)
            rejected += 1
        else:
            request.report_first_token()
    assert 0 < rejected <= 21


def test_rejected_requests_do_not_move_other_sessions():
    harness = SchedulerHarness(4)
    home_pod = harness.run_request(PROMPT, session="a")
    for follow_up in ({"prompt": PROMPT + b"more"}, {"prompt": b"short", "session": "a"}):
        for _ in range(2):
            harness.dispatch_request(generate_prompt(2, 512), pod_index=home_pod).fail_request(
                FailureKind.CLIENT_ERROR
            )
        assert "throttled" in harness.explain_request(generate_prompt(3, 512))[home_pod].excluded
        assert harness.run_request(**follow_up) == home_pod
        assert harness.explain_request(generate_prompt(3, 512))[home_pod].excluded is None
