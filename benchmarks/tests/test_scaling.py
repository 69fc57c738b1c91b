"""The scaling benchmark's parts, and the router's signal in closed loop."""

from statistics import fmean

import pytest

from benchmarks.scaling.autoscaler import Autoscaler
from benchmarks.scaling.loop import ScalingResult, ScalingRule, run_scenario
from benchmarks.scaling.scenarios import build_staged_scenario
from benchmarks.scaling.sweep import ThresholdSweep


def test_autoscaler_limits_scale_up_and_delays_scale_down_five_minutes():
    autoscaler = Autoscaler(threshold=2, replicas=2)
    rising = [autoscaler.compute_replicas(value) for value in (4.3, None, 39, 39, 39, 43)]
    assert rising == [2, 2, 6, 12, 20, 20]
    assert [autoscaler.compute_replicas(0) for _ in range(20)] == [20] * 19 + [1]


def test_sweep_finds_cheapest_threshold_for_each_attainment():
    def run_at(threshold):
        return ScalingResult(
            ScalingRule("queue", threshold), 1 - threshold / 128, 1, 1000 / threshold, []
        )

    sweep = ThresholdSweep(range(1, 17), run_at)
    for attainment in (0.9, 0.96, 1):
        sweep.refine(attainment)
    assert [sweep.get_cheapest(attainment).rule.threshold for attainment in (0.9, 0.96)] == [12, 5]
    assert sweep.get_cheapest(1) is None

    coarse = ThresholdSweep([3, 9, 15], run_at)
    coarse.refine(0.9)
    assert coarse.get_cheapest(0.9).rule.threshold == 11


def test_starting_pods_cost_pod_seconds_and_serve_no_requests():
    overload = build_staged_scenario("overload", [(90, 3, 3)], pods=1)
    fixed, scaled = (
        run_scenario(overload, ScalingRule("in_flight", threshold)) for threshold in (1000, 1)
    )

    assert fixed.pod_seconds == pytest.approx(overload.requests[-1].arrival, abs=0.1)
    assert scaled.pod_seconds > 10 * fixed.pod_seconds
    assert scaled.ttft_attainment == fixed.ttft_attainment < 0.5


def test_required_signal_meets_ttft_objective_and_sums_across_routers():
    growing = build_staged_scenario("growing", [(120, 1, 1), (360, 1, 2.5)], pods=2)
    rules = (
        ScalingRule("required"),
        ScalingRule("required", routers=3, valkey=True),
        ScalingRule("required", routers=3),
    )
    single, shared, independent = (run_scenario(growing, rule) for rule in rules)

    assert single.ttft_attainment > 0.96
    assert single.values[31] > 2 * single.values[4]
    for replicated in (shared, independent):
        assert fmean(replicated.values[4:32]) == pytest.approx(fmean(single.values[4:32]), rel=0.2)
