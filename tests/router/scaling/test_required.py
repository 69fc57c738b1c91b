"""The value of `inferlane_required_replicas`, in simulated time."""

import heapq
import itertools

import pytest

from router.context import FailureKind
from router.protocol.errors import RouterError
from router.protocol.prompt import BYTES_PER_TOKEN
from router.scaling.capacity import RequestCost
from router.scaling.forecast import estimate_pods_for_arrivals
from router.scaling.history import DemandRate
from testkit.scheduling import (
    InFlightRequest,
    SchedulerHarness,
    generate_prompt,
    run_without_awaiting,
)

PAIRS = [("a", "prefill"), ("a", "decode")] * 4
PER_TOKEN = 1e-3


def get_required_replicas(harness):
    return {
        role: value
        for (_, role), value in harness.collect_metrics()["inferlane_required_replicas"].items()
    }


def simulate_traffic(
    harness, seconds=60, rate=2, tokens=500, decode=2.0, seeds=None, each_second=None
):
    """Send evenly spaced streams to engines that never queue. Return the required replicas."""
    seeds, events, order = seeds or itertools.count(int(harness.now * 1000)), [], itertools.count()

    def schedule_event(delay, action, *arguments):
        heapq.heappush(events, (harness.now + delay, next(order), action, arguments))

    def send_request(size):
        in_flight = harness.dispatch_request(generate_prompt(next(seeds), size * BYTES_PER_TOKEN))
        schedule_event(
            in_flight.attempt.engine.load.pending_prefill_tokens * PER_TOKEN,
            begin_response,
            in_flight,
        )

    def begin_response(in_flight):
        in_flight.report_first_token()
        if in_flight.attempt.binding.role:
            in_flight.complete_attempt()
            attempt = run_without_awaiting(
                harness.director.get_decode_attempt(in_flight.context, in_flight.attempt)
            )
            in_flight = InFlightRequest(harness, in_flight.context, attempt).report_first_token()
        schedule_event(decode, in_flight.complete_request, 100)

    for n in range(seconds * rate):
        schedule_event((n + 0.5) / rate, send_request, tokens * (1 + 2 * (n % 2)) // 2)
    for second in range(seconds):
        schedule_event(second + 1, each_second or (lambda: None))
    end = harness.now + seconds
    while events and events[0][0] <= end:
        harness.now, _, action, arguments = heapq.heappop(events)
        action(*arguments)
    replicas = get_required_replicas(harness)
    for _, _, action, arguments in sorted(events):
        action(*arguments)
    return replicas


def send_rejected_requests(harness, count):
    for _ in range(count):
        context = harness.admit_request(generate_prompt(0, 500 * BYTES_PER_TOKEN))
        with pytest.raises(RouterError):
            InFlightRequest(harness, context)
        harness.director.end_request(context, 503)


def test_estimate_is_proportional_to_uncached_prompt_tokens():
    baseline = simulate_traffic(SchedulerHarness())["none"]
    assert 1.2 < baseline < 2  # One pod would be busy all the time.
    assert simulate_traffic(SchedulerHarness(), tokens=1000)["none"] == pytest.approx(
        2 * baseline, rel=0.1
    )
    assert simulate_traffic(SchedulerHarness(), rate=4)["none"] == pytest.approx(
        2 * baseline, rel=0.1
    )
    assert simulate_traffic(SchedulerHarness(), seeds=itertools.repeat(1))["none"] < baseline / 4


def test_each_role_is_sized_by_its_own_work():
    baseline = simulate_traffic(SchedulerHarness(PAIRS))
    long_prompts, slow_decode = (
        simulate_traffic(SchedulerHarness(PAIRS), tokens=1000),
        simulate_traffic(SchedulerHarness(PAIRS), decode=4.0),
    )

    assert baseline["prefill"] == pytest.approx(
        simulate_traffic(SchedulerHarness())["none"], rel=0.1
    )
    assert long_prompts == pytest.approx(baseline | {"prefill": 2 * baseline["prefill"]}, rel=0.1)
    assert slow_decode == pytest.approx(baseline | {"decode": 2 * baseline["decode"]}, rel=0.1)


@pytest.mark.parametrize(
    ("engine_metrics", "queue", "batch"),
    [
        ({"running": 8, "kv_usage": 0.5}, {}, 12.8),
        ({"running": 8, "waiting": 1}, {}, 5.6),
        ({"running": 8}, {"enabled": True, "maxInFlightPerPod": 20}, 14),
        ({"running": 8}, {}, 80),
    ],
    ids=["memory", "the engine's limit", "the queue's limit", "none"],
)
def test_target_batch_respects_pod_limits(engine_metrics, queue, batch):
    harness = SchedulerHarness(1, queue={"lateBinding": False} | queue)

    def scrape():
        harness.apply_metrics(0, **engine_metrics)
        get_required_replicas(harness)

    # Responses take 3.5 s in a batch of 8, and a step takes twice as long at 24 as at 0.
    seconds = 3.5 * (24 + batch) / (24 + 8)
    replicas = simulate_traffic(harness, 240, tokens=4, decode=3.5, each_second=scrape)
    assert replicas["none"] == pytest.approx(2 * seconds / batch, rel=0.15)


def test_estimate_is_independent_of_scrape_frequency():
    harness = SchedulerHarness()
    with_scrapes = simulate_traffic(
        harness,
        200,
        each_second=lambda: [get_required_replicas(harness), get_required_replicas(harness)],
    )
    assert with_scrapes == pytest.approx(simulate_traffic(SchedulerHarness(), 200), rel=0.02)


def test_series_is_absent_while_unknown_and_zero_after_an_idle_minute():
    harness = SchedulerHarness()
    assert get_required_replicas(harness) == {}
    harness.now = 60
    assert get_required_replicas(harness) == {"none": 0}

    in_flight = harness.dispatch_request().report_first_token()
    assert get_required_replicas(harness) == {}
    harness.now += 1
    harness.run_request()
    for _ in range(3):
        assert get_required_replicas(harness)["none"] > 0
        harness.now += 300
    in_flight.complete_request()
    assert get_required_replicas(harness) == {"none": 0}


def test_abandoned_streams_count_as_demand():
    harness = SchedulerHarness()
    for _ in range(20):
        in_flight = harness.dispatch_request()
        harness.now += 1
        in_flight.report_first_token().fail_request(FailureKind.CANCELLED)
    assert get_required_replicas(harness)["none"] > 0


def test_idle_router_omits_series_while_pods_have_untracked_load():
    """The other routers may have no estimate yet, and the sum would then be 0."""
    harness = SchedulerHarness()
    harness.now = 60
    harness.engines[-1].metrics.untracked_request_count = 1.0
    assert get_required_replicas(harness) == {}
    harness.engines[-1].metrics.untracked_request_count = 0.0
    assert get_required_replicas(harness) == {"none": 0}


@pytest.mark.parametrize("fleet", [0, []], ids=["plain", "paired"])
def test_server_without_history_requests_a_fraction_of_a_pod_per_role(fleet):
    harness = SchedulerHarness(fleet)
    send_rejected_requests(harness, 1)
    replicas = get_required_replicas(harness)
    assert list(replicas) == (["none"] if fleet == 0 else ["prefill", "decode"])
    assert all(0.001 <= value < 0.1 for value in replicas.values())


def test_demand_at_zero_pods_is_sized_by_previous_cost():
    harness = SchedulerHarness(1)
    served = simulate_traffic(harness, rate=1)["none"]
    harness.create_pods(0)
    send_rejected_requests(harness, 600)
    harness.now += 60
    assert get_required_replicas(harness)["none"] == pytest.approx(10 * served, rel=0.05)


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ((4, 4, 4), 4),
        ((3.9, 4, 4.1), 4),
        ((2, 3, 4), 6.5),
        ((6, 5, 4), 3.5),
        ((1, 1, 4), 4),
        ((1, 4, 4), 4),
        ((9, 9, 4), 4),
    ],
)
def test_forecast_follows_steps_and_projects_only_significant_sustained_growth(rates, expected):
    cost = RequestCost(per_token=0, per_request=1, decode=1)
    assert estimate_pods_for_arrivals(
        [DemandRate(n, 0) for n in rates], cost, horizon=120
    ) == pytest.approx(expected)


def test_backlog_requires_pods_after_arrivals_stop():
    harness = SchedulerHarness(1)
    simulate_traffic(harness, rate=1)
    for n in range(240):  # Two minutes of one pod's prefill.
        harness.dispatch_request(generate_prompt(n, 500 * BYTES_PER_TOKEN))
    harness.now += 15
    get_required_replicas(harness)
    harness.now += 200
    assert 1 < get_required_replicas(harness)["none"] < 2


def test_forecast_horizon_grows_with_pod_start_time():
    def estimate_with_start_time(seconds):
        harness = SchedulerHarness()
        harness.create_pods(5, unready={4})
        get_required_replicas(harness)
        harness.now += seconds
        harness.create_pods(5)
        get_required_replicas(harness)
        return [simulate_traffic(harness, rate=rate) for rate in (1, 2, 3)][-1]["none"]

    assert estimate_with_start_time(300) > 1.3 * estimate_with_start_time(10)


def test_spike_is_fully_reflected_within_short_window():
    harness = SchedulerHarness(8)

    def scrape():
        get_required_replicas(harness)

    before = simulate_traffic(harness, 180, each_second=scrape)["none"]
    after = simulate_traffic(harness, 20, rate=8, each_second=scrape)["none"]
    assert after == pytest.approx(4 * before, rel=0.1)
