"""The scheduling benchmark parses its input and evaluates its results correctly."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks.scheduling import report
from benchmarks.scheduling.chart import render_chart
from benchmarks.scheduling.policies import DEFAULT, POLICIES
from benchmarks.scheduling.replay import Comparison, LatencyStats, PolicyResult, compare_policies
from testkit.simulation.workloads import (
    GENERATORS,
    TrafficWorkload,
    WorkloadRequest,
    generate_workload,
    read_trace,
)


def encode_record(timestamp, length, *hash_ids):
    fields = {"input_length": length, "output_length": 5, "hash_ids": hash_ids}
    return json.dumps({"timestamp": timestamp, **fields})


def build_comparison(default_seconds, other_seconds=1.0, failed_count=0, load=1.0):
    def build_result(seconds, failed_count=0):
        return PolicyResult(
            LatencyStats(*[seconds] * 4), LatencyStats(*[9] * 4), failed_count, 0.0, 0.0
        )

    results = dict.fromkeys(POLICIES, build_result(other_seconds)) | {
        DEFAULT: build_result(default_seconds, failed_count)
    }
    return Comparison(generate_workload("multi-turn", 20).scale_to_load(load), 1.0, 0.5, results)


def test_equal_hash_ids_in_trace_give_equal_prefix(tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text(f"{encode_record(500, 600, 1, 2)}\n\n{encode_record(2500, 1000, 1, 3)}\n")
    first, second = read_trace(trace, 10).requests
    assert (first.arrival, second.arrival) == (0, 2)
    assert (len(first.build_prompt()), len(second.build_prompt())) == (2400, 4000)
    assert first.build_prompt()[:2048] == second.build_prompt()[:2048]
    assert first.build_prompt()[2048:2060] != second.build_prompt()[2048:2060]


def test_invalid_trace_is_rejected_with_line_number(tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text(f'{encode_record(0, 10, 1)}\n{{"timestamp": 1}}\n')
    with pytest.raises(ValueError, match=r"trace.jsonl:2: .*input_length"):
        read_trace(trace, 10)


@pytest.mark.parametrize("name", GENERATORS)
def test_workload_is_deterministic_for_a_seed(name):
    assert (
        generate_workload(name, 30, seed=1)
        == generate_workload(name, 30, seed=1)
        != generate_workload(name, 30, seed=2)
    )


@pytest.mark.parametrize(
    ("default_seconds", "failed_count", "expected"),
    [(1.04, 0, "met"), (1.06, 0, "missed"), (0.1, 1, "missed")],
)
def test_slow_or_failed_request_misses_target(default_seconds, failed_count, expected):
    table = report.format_ratios(
        [build_comparison(default_seconds, failed_count=failed_count)],
        POLICIES[1:],
        "the best",
        1.05,
    )
    assert table.endswith(f"| {expected} |")


def test_max_rate_is_interpolated_at_objective():
    sweep = [build_comparison(2.5, 6, load=1), build_comparison(10, 7, load=2)]
    assert report.find_max_rate(sweep, DEFAULT) == pytest.approx(1.5 * sweep[0].workload.rate)
    assert report.find_max_rate(sweep, POLICIES[1]) is None
    assert report.format_max_rates(sweep).endswith("| at least 1.50 |")


def test_chart_draws_slower_policy_higher():
    svg = ElementTree.fromstring(
        render_chart([build_comparison(0.5, 2, load=0.5), build_comparison(1, 30)])
    )
    lines = svg.findall("{*}polyline")[: len(POLICIES)]
    *other_ys, default_y = (float(line.get("points").rpartition(",")[2]) for line in lines)
    assert all(other_y < default_y for other_y in other_ys)


def test_replay_reports_simulated_time_and_cache_hits():
    # One second of prefill each, far enough apart that the second request hits the cache.
    requests = (WorkloadRequest(0, ((1, 8000),), 2), WorkloadRequest(20, ((1, 8000), (2, 8000)), 2))
    workload = TrafficWorkload("two", requests)
    result = compare_policies(workload, [DEFAULT], replay_rate=2).results[DEFAULT]
    assert result.failed_count == 0
    assert result.cache_hit_rate == pytest.approx(1 / 3, abs=0.01)
    assert result.ttft.mean - result.overhead_seconds == pytest.approx(1, abs=0.01)
