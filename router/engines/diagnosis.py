"""Diagnoses one engine from its polls, its health, its recent requests and its peers.

`inferlane status`, `explain` and the debug page print the result, and have no rules of their own.
"""

from collections.abc import Iterable
from enum import StrEnum
from statistics import median_low
from typing import NamedTuple

from router.engines.engine import Engine
from router.engines.health import HealthState
from router.protocol.causes import Cause, Reason, format_latency, format_names

MIN_ERROR_RATE = 0.01
"""A lower error rate is shown, but is not a problem."""
_MIN_CONSECUTIVE_FAILURES = 3
_OVERLOAD_DISPLAY_SECONDS = 10
_MIN_STALL_SECONDS = 5
_MIN_LATENCY_RATIO = 3
_MIN_TTFT_EXCESS_SECONDS = 0.05
_MIN_SAMPLE_COUNT = 5


class EngineProblem(StrEnum):
    """Each value is a reason in `status`."""

    UNREACHABLE = "Unreachable"
    ASLEEP = "Asleep"
    NO_API = "NoApi"
    EJECTED = "Ejected"
    FAILING = "Failing"
    UNRESPONSIVE = "Unresponsive"
    STALLED = "Silent"
    MISSING_MODEL = "MissingModel"
    OVERLOADED = "Full"
    ERRORS = "Errors"
    UNAUTHORIZED = "Unauthorized"
    POLLS_FAIL = "PollsFail"
    SLOW = "Slow"


class Diagnosis(NamedTuple):
    reason: EngineProblem
    detail: str
    can_serve: bool = False
    """A request that is sent to the engine now would probably still succeed."""


class PeerMedians(NamedTuple):
    """The medians of the engines that have one role in a server."""

    ttft: float = 0.0
    prefill_latency_ratio: float = 1.0
    decode_latency_ratio: float = 1.0


def diagnose_engine(
    engine: Engine, now: float, peers: PeerMedians | None = None, stall_seconds: float = 0.0
) -> Diagnosis | None:
    """Return the engine's most severe problem. `stall_seconds` is as the watchdog counts it."""
    health, polls, stats = engine.health, engine.polls, engine.activity.stats
    request_count, error_count = stats.get_counts(now)
    if polls.connection_error:
        detail = "; ".join(filter(None, (str(polls.connection_error), polls.remedy)))
        return Diagnosis(EngineProblem.UNREACHABLE, detail)
    if engine.metrics.latest.is_asleep:
        return Diagnosis(EngineProblem.ASLEEP, str(Cause(Reason.ASLEEP)))
    if polls.has_no_api:
        detail = "no inference API (HTTP 404 for /v1/models); if it is a follower, do not select it"
        return Diagnosis(EngineProblem.NO_API, detail)
    if health.is_failing:
        reason = EngineProblem.EJECTED if engine.is_ejected else EngineProblem.FAILING
        return Diagnosis(reason, str(health.cause))
    # A busy engine may respond slowly to polls, but then it completes requests.
    if polls.is_timing_out and engine.activity.last_completed_at < now - _MIN_STALL_SECONDS:
        return Diagnosis(EngineProblem.UNRESPONSIVE, "the last poll timed out")
    if error_count and stats.consecutive_failures >= _MIN_CONSECUTIVE_FAILURES:
        detail = f"{stats.last_failure} ({stats.consecutive_failures} consecutive failures)"
        return Diagnosis(EngineProblem.FAILING, detail)

    if stall_seconds >= _MIN_STALL_SECONDS:
        reason, detail = EngineProblem.STALLED, f"no token for any request in {stall_seconds:.0f}s"
    elif missing := engine.inventory.missing_models:
        reason, detail = EngineProblem.MISSING_MODEL, f"HTTP 404 for {format_names(missing)}"
    elif health.state is HealthState.OVERLOADED and health.until > now - _OVERLOAD_DISPLAY_SECONDS:
        reason, detail = EngineProblem.OVERLOADED, str(health.cause)
    elif error_count and error_count >= MIN_ERROR_RATE * request_count:
        reason = EngineProblem.ERRORS
        detail = f"{error_count} of {request_count} recent requests failed"
        detail += f"; last error: {stats.last_failure}"
    elif (status := polls.model_list_status) in (401, 403):
        reason, detail = EngineProblem.UNAUTHORIZED, f"HTTP {status} for polls; {polls.remedy}"
    elif status >= 500:
        reason, detail = EngineProblem.POLLS_FAIL, f"HTTP {status} for polls of /v1/models"
    elif request_count >= _MIN_SAMPLE_COUNT and (detail := _describe_slowness(engine, peers)):
        reason = EngineProblem.SLOW
    else:
        return None
    return Diagnosis(reason, detail, can_serve=True)


def get_recent_ttft(engine: Engine, now: float) -> float | None:
    """Return the median TTFT of recent streams, or else the mean that the engine last reported."""
    stats = engine.activity.stats
    if stats.get_counts(now)[0] and stats.ttft_samples:
        return median_low(stats.ttft_samples)
    return engine.metrics.ttft_seconds


def compute_peer_medians(engines: Iterable[Engine], now: float) -> PeerMedians:
    active = [engine for engine in engines if engine.activity.stats.get_counts(now)[0]]
    if not active:
        return PeerMedians()
    ttfts = [median_low(samples) for e in active if (samples := e.activity.stats.ttft_samples)]
    return PeerMedians(
        median_low(ttfts or [0.0]),
        median_low([engine.prefill_latency.ratio for engine in active]),
        median_low([engine.decode_latency.ratio for engine in active]),
    )


def _describe_slowness(engine: Engine, peers: PeerMedians | None) -> str:
    """Compare TTFT, then the learned ratios, which allow for prompt length and need no stream."""
    peers = peers or PeerMedians()
    if len(samples := engine.activity.stats.ttft_samples) >= _MIN_SAMPLE_COUNT:
        ttft = median_low(samples)
        if ttft >= max(_MIN_LATENCY_RATIO * peers.ttft, peers.ttft + _MIN_TTFT_EXCESS_SECONDS):
            return (
                f"TTFT is {format_latency(ttft)}; the peer median is {format_latency(peers.ttft)}"
            )
    for phase, ratio in (
        ("decode", engine.decode_latency.ratio / peers.decode_latency_ratio),
        ("prefill", engine.prefill_latency.ratio / peers.prefill_latency_ratio),
    ):
        if ratio >= _MIN_LATENCY_RATIO:
            return f"{phase} is about {ratio:.0f} times slower than the peer median"
    return ""
