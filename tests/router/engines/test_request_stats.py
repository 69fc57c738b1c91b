from router.engines.request_stats import RequestStatsWindow
from router.protocol.causes import Cause, Reason


def record_failure(stats, now, had_first_token=False, is_engine_wide=True):
    stats.record_failure(
        now,
        Cause(Reason.HTTP_STATUS, 500),
        had_first_token=had_first_token,
        is_engine_wide=is_engine_wide,
    )


def test_failure_is_kept_for_30_to_60_seconds():
    stats = RequestStatsWindow()
    stats.record_response(0.0, 0.5)
    record_failure(stats, 29.0)
    assert stats.get_counts(59.0) == (2, 1)
    assert (stats.consecutive_failures, stats.ttft_samples) == (1, [0.5])
    assert stats.get_counts(61.0) == (0, 0)
    assert (stats.consecutive_failures, stats.ttft_samples) == (0, [])
    record_failure(stats, 70.0)
    assert stats.get_counts(1000.0) == (0, 0)


def test_interrupted_stream_counts_once_and_response_resets_streak():
    stats = RequestStatsWindow()
    stats.record_response(0.0, 0.0)
    record_failure(stats, 1.0, had_first_token=True)
    record_failure(stats, 1.0, is_engine_wide=False)
    assert (stats.get_counts(2.0), stats.consecutive_failures) == ((2, 2), 1)
    for number in range(1, 101):
        stats.record_response(3.0, float(number))
    assert (stats.consecutive_failures, sorted(stats.ttft_samples)) == (0, list(range(86, 101)))
