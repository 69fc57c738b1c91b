"""The prefill time that the engines' TTFT histograms imply."""

import pytest

from router.protocol.engine_metrics import SumAndCount
from router.scaling.prefill_time import HistogramPrefillEstimator
from testkit.scheduling import SchedulerHarness


def estimate_seconds(*histograms):
    """Return the estimate after one engine has reported `histograms`, 100 s apart."""
    harness, prefill_time = SchedulerHarness(1), HistogramPrefillEstimator()
    for index, histogram in enumerate(histograms):
        harness.apply_metrics(0, ttft=histogram)
        prefill_time.update(harness.engines, 1.0, 100.0 * index)
    return prefill_time.estimate_seconds()


def test_no_estimate_without_requests_between_two_scrapes():
    assert estimate_seconds(None, None) is None
    assert estimate_seconds(SumAndCount(50, 10), SumAndCount(50, 10)) is None


def test_overload_queueing_is_not_counted_as_prefill():
    assert estimate_seconds(SumAndCount(0, 0), SumAndCount(50 * 60, 50)) == pytest.approx(
        2, rel=0.02
    )


def test_engine_restart_does_not_change_estimate():
    histograms = SumAndCount(500, 100), SumAndCount(502, 101)
    assert estimate_seconds(*histograms, SumAndCount(0, 0)) == estimate_seconds(*histograms)
    assert estimate_seconds(*histograms) == pytest.approx(2, rel=0.02)
