"""Compares the default rule with simpler ones, on modelled engines in simulated time."""

import random
from dataclasses import replace
from statistics import fmean

import pytest

from testkit.simulation.model import SimulationSetup, measure_throughput, replay_workload
from testkit.simulation.workloads import (
    CHUNKED_PREFILL,
    ENGINE_HARDWARE,
    TrafficWorkload,
    WorkloadRequest,
    generate_workload,
)

pytestmark = pytest.mark.plain_only

HARDWARE = {
    "parallel": {},
    "chunked": {
        **CHUNKED_PREFILL,
        "step_seconds_per_context_token": 2e-8,
        "cache_tokens": 300_000,
    },
}


def measure_latencies(workload, **setup):
    """Return the mean TTFT and the mean end-to-end latency."""
    served = replay_workload(workload, SimulationSetup(**setup))
    return fmean(s.first_token for s in served), fmean(s.end_to_end for s in served)


def pick_least_request(batches):
    return min(
        range(len(batches)), key=lambda n: batches[n].running_count + batches[n].waiting_count
    )


@pytest.mark.parametrize("hardware", HARDWARE)
@pytest.mark.parametrize(
    ("name", "max_ttft_ratio"),
    [
        ("shared-prefix", 0.75),
        ("multi-turn", 0.6),
        ("unequal-pods", 0.5),
        ("long-output", 1.05),
        ("nothing-shared", 1.0),
        ("short-prompts", 1.05),
    ],
)
def test_the_default_rule_beats_or_ties_the_best_simple_one(name, max_ttft_ratio, hardware):
    workload = generate_workload(name, 300).with_hardware(**HARDWARE[hardware])
    baseline_ttft, baseline_latency = measure_latencies(workload, choose=pick_least_request)
    ttft, latency = measure_latencies(workload)
    assert ttft <= max_ttft_ratio * baseline_ttft
    assert latency <= 1.05 * baseline_latency
    assert measure_latencies(workload, stream=False)[1] <= 1.05 * baseline_latency


@pytest.mark.parametrize("hardware", [{}, CHUNKED_PREFILL], ids=["parallel", "batched"])
def test_late_binding_reduces_ttft_of_a_busy_fleet(hardware):
    workload = generate_workload("nothing-shared", 400).scale_to_load(0.9).with_hardware(**hardware)
    assert (
        measure_latencies(workload)[0] < 0.92 * measure_latencies(workload, late_binding=False)[0]
    )


@pytest.mark.parametrize(
    "setup",
    [{}, {"stream": False}, {"replicas": 2}, {"replicas": 2, "valkey": False}, {"bypass": 3}],
)
def test_late_binding_keeps_overloaded_engines_busy(setup):
    workload = generate_workload("nothing-shared", 200).with_hardware(**CHUNKED_PREFILL)
    workload = replace(workload, fleet=workload.fleet[:2]).scale_to_load(1.5)
    late, early = (
        measure_throughput(workload, SimulationSetup(late, **setup)) for late in (True, False)
    )
    assert late > 0.97 * early


DELAYS = {
    "short": lambda number: 0.2,
    "long": lambda number: 2.0,
    "new": lambda number: 0.5 * (number > 100),
    "varying": lambda number: random.Random(number).expovariate(1),
}


@pytest.mark.parametrize("spread", [0, 2400], ids=["equal prompts", "unequal prompts"])
@pytest.mark.parametrize("delay", DELAYS)
def test_delay_before_first_tokens_is_not_counted_as_prefill(delay, spread):
    rng = random.Random(1)
    arrivals = sorted(rng.uniform(0, 100) for _ in range(200))
    requests = (
        WorkloadRequest(arrival_time, ((n, 3000 + rng.randint(-spread, spread)),), 2)
        for n, arrival_time in enumerate(arrivals)
    )
    workload = TrafficWorkload("delayed", tuple(requests), (ENGINE_HARDWARE,) * 2).scale_to_load(
        0.8
    )
    late, early = (
        measure_latencies(workload, late_binding=b, delay=DELAYS[delay])[0] for b in (True, False)
    )
    assert late < 1.1 * early


@pytest.mark.parametrize("stream", [True, False])
def test_conversations_under_one_long_system_prompt_spread_and_return_to_their_pods(stream):
    conversation_count, turn_count, system = 64, 4, ("system", 10_000)
    requests = tuple(
        WorkloadRequest(
            20 * turn + conversation / 8,
            (system, *((f"{conversation} {t}", 1000) for t in range(turn + 1))),
            99,
        )
        for turn in range(turn_count)
        for conversation in range(conversation_count)
    )
    pods = [
        served.pod
        for served in replay_workload(
            TrafficWorkload("conversations", requests), SimulationSetup(stream=stream)
        )
    ]
    assert pods == pods[:conversation_count] * turn_count
    assert len(set(pods)) == 8
    assert max(map(pods.count, pods)) <= len(pods) / 4
