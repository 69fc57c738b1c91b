"""Detects engines that have requests and make no progress, and moves those requests.

A hung engine responds to every poll, and a long prefill looks the same from outside. So the stall
timeout is far longer than the prompts at the head of the engine's queue should take, and progress
on any request resets it.

A stall alone does not confirm a hang, since the request may be slow. If it is unconfirmed, the
request is moved and the engine stays: the outlier detector ejects it if the next engine is faster.
"""

import asyncio
import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn
from weakref import WeakKeyDictionary

from router.context import Attempt, FailureKind, RequestContext
from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.engines.health import HealthSignal, HealthState
from router.engines.sources.probe import Prober
from router.pipeline.retry import RetryPolicy, count_stalls
from router.protocol.causes import Cause, Reason
from router.scheduling.scheduler import Scheduler
from router.selection.candidate_filter import has_alternative_engine

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_BASE_TIMEOUT = 3.0
"""The minimum for any request, and the timeout if the engine is asleep or its port is closed."""
_MIN_STALL_TIMEOUT = 20.0
_CLOSED_PORT_STREAM_TIMEOUT, _CLOSED_PORT_UNARY_TIMEOUT = 10.0, 300.0
"""For a request that cannot move, after the port has closed. Some servers still finish it."""
_BACKOFF_FACTOR = 3
"""Multiplies a request's timeout after each move, or if it can only end in an error."""
_CORE_CHECK_INTERVAL = 10.0
_UNOBSERVABLE_TIMEOUT = 600.0
"""For a stream that has started on an engine without token counters."""
# Seconds per prompt token: ten times the learned value, bounded by typical GPU and CPU values.
_SAFETY_FACTOR, _GPU_SECONDS_PER_TOKEN, _CPU_SECONDS_PER_TOKEN = 10, 0.001, 0.01
_BATCH_TOKENS = 2048
_MAX_METRICS_AGE = 10.0


@dataclass(slots=True)
class _StallState:
    progress: int
    seconds: float = 0.0
    """Time with open requests. It accumulates across requests, whose clients may disconnect."""
    stall_timeout: float = 0.0


class Watchdog:
    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        retries: RetryPolicy,
        prober: Prober,
        timeout_divisor: float,
    ) -> None:
        self._prober = prober
        self.open_attempts: dict[Attempt, RequestContext] = {}
        self._fleet = fleet
        self._scheduler = scheduler
        self._retries = retries
        self._timeout_divisor = timeout_divisor
        self._stalls: WeakKeyDictionary[Engine, _StallState] = WeakKeyDictionary()

    async def run(self) -> NoReturn:
        """Count time in ticks, so that an event loop stall counts against no engine."""
        while True:
            await asyncio.sleep(_TICK_SECONDS / self._timeout_divisor)
            self._check_engines()

    def _check_engines(self) -> None:
        """Separate from `run`, whose locals would retain the last attempts while it sleeps."""
        open_attempts: defaultdict[Engine, list[Attempt]] = defaultdict(list)
        for attempt in self.open_attempts:
            open_attempts[attempt.engine].append(attempt)
        for engine, attempts in open_attempts.items():
            stall = self._stalls.get(engine)
            if stall is None or stall.progress != engine.activity.progress:
                self._stalls[engine] = _StallState(engine.activity.progress)
            elif not engine.is_external:  # A provider may show no progress for minutes.
                try:
                    self._check_engine_stall(engine, attempts, stall)
                except Exception:  # No client input may end the process.
                    log.exception("the watchdog failed on %s", engine.endpoint.pod)

    def get_stall_seconds(self, engine: Engine) -> float:
        """Return the seconds for which the engine has had requests since its last progress."""
        stall = self._stalls.get(engine)
        return stall.seconds if stall and stall.progress == engine.activity.progress else 0.0

    def _check_engine_stall(
        self, engine: Engine, open_attempts: list[Attempt], stall: _StallState
    ) -> None:
        is_down = engine.polls.is_port_closed or engine.metrics.latest.is_asleep
        attempts = [
            a for a in open_attempts if self._expects_progress(a, self.open_attempts[a], is_down)
        ]
        if not attempts:
            return
        stall.seconds += _TICK_SECONDS
        if not is_down and stall.seconds % _CORE_CHECK_INTERVAL == 0:
            self._prober.schedule_core_check(engine)
        prefill = max(map(self._estimate_prefill_seconds, (open_attempts, attempts)))
        prefill_timeout = _BASE_TIMEOUT + (0.0 if is_down else prefill)
        stall.stall_timeout = max(stall.stall_timeout, prefill_timeout, _MIN_STALL_TIMEOUT)
        seconds, stall_timeout = stall.seconds, _BASE_TIMEOUT if is_down else stall.stall_timeout
        if engine.polls.is_port_closed:
            seconds = min(seconds, self._get_elapsed(engine.polls.unreachable_since))
        if seconds < stall_timeout or self._get_elapsed(attempts[0].started_at) < prefill_timeout:
            return
        cause = _get_stall_cause(engine, seconds)
        is_confirmed = is_down or _is_hang_confirmed(engine, attempts, self._fleet.clock())
        if is_confirmed and not engine.is_ejected:
            self._fleet.report_health(engine, HealthSignal.DOWN, cause)
        for attempt in attempts:
            context, waited_seconds = (
                self.open_attempts[attempt],
                min(seconds, self._get_elapsed(attempt.started_at)),
            )
            if not is_confirmed and waited_seconds < _get_unconfirmed_timeout(
                attempt, context, prefill_timeout, stall_timeout
            ):
                continue
            if self._retries.can_retry_elsewhere(context, attempt):
                self._retries.record_move(attempt, cause.reason)
            elif seconds < _get_final_timeout(attempt, context, stall.stall_timeout, prefill) or (
                not is_confirmed and waited_seconds < _BACKOFF_FACTOR * stall_timeout
            ):
                continue
            for other in _list_paired_attempts(attempt, context) if not is_down else ():
                if other.engine.activity.progress == other.progress_at_start:
                    other.interrupt(FailureKind.STALLED, cause)  # Each waits for the other.
            attempt.interrupt(FailureKind.STALLED, cause)

    def _expects_progress(self, attempt: Attempt, context: RequestContext, is_down: bool) -> bool:
        """Return whether the engine would show progress if it were processing `attempt`."""
        if attempt.cancel_callback is None or attempt.interruption:
            return False
        if attempt.is_committed:
            return attempt.client is not None and not attempt.client.writing_paused
        request, engine, role = context.request, attempt.engine, attempt.binding.role
        if is_down:
            return True
        for prefill in _list_paired_attempts(attempt, context) if role == "decode" else ():
            if prefill.engine.activity.last_completed_start_time < prefill.started_at:
                return False  # Its prefill may still be in the queue.
        if request.api.generates_tokens and (request.stream or role == "prefill"):
            return True
        # Only the engine's token counters distinguish a long unary response from a hang.
        is_frozen = engine.polls.is_timing_out and engine.metrics.has_token_counters
        return request.api.runs_model and (
            is_frozen or _has_counters_since(engine, attempt.started_at, self._fleet.clock())
        )

    def _estimate_prefill_seconds(self, attempts: list[Attempt]) -> float:
        """Estimate the first batch's prefill. Prompts that arrived well after it are ignored."""
        if not (waiting := [attempt for attempt in attempts if not attempt.is_committed]):
            return 0.0
        first = waiting[0]
        first_batch = (
            a for a in waiting if (a.started_at - first.started_at) * self._timeout_divisor < 1
        )
        sizes = [self.open_attempts[attempt].request.prompt.token_count for attempt in first_batch]
        tokens = max(*sizes, min(sum(sizes), _BATCH_TOKENS))
        learned = self._scheduler.get_seconds_per_token(first.backend, first.engine)
        if learned is None:
            return tokens * _CPU_SECONDS_PER_TOKEN
        learned *= self._timeout_divisor
        upper_bound = max(_CPU_SECONDS_PER_TOKEN, 3 * learned)
        return tokens * max(_GPU_SECONDS_PER_TOKEN, min(_SAFETY_FACTOR * learned, upper_bound))

    def _get_elapsed(self, timestamp: float) -> float:
        return (self._fleet.clock() - timestamp) * self._timeout_divisor


def _get_stall_cause(engine: Engine, stall_seconds: float) -> Cause:
    if engine.polls.is_port_closed:
        return Cause(Reason.PORT_CLOSED)
    if engine.metrics.latest.is_asleep:
        return Cause(Reason.ASLEEP)
    return Cause(Reason.STALL_TIMEOUT, stall_seconds)


def _has_counters_since(engine: Engine, timestamp: float, now: float) -> bool:
    return engine.metrics.has_token_counters and engine.metrics.updated_at > max(
        timestamp, now - _MAX_METRICS_AGE
    )


def _is_hang_confirmed(engine: Engine, attempts: list[Attempt], now: float) -> bool:
    """Return whether the stall is known not to be caused by a request."""
    if (
        engine.health.state in (HealthState.HALF_OPEN, HealthState.EJECTED)
        or engine.activity.is_core_stuck
        or engine.polls.is_timing_out
    ):
        return True
    # A sequence that has started keeps the counters growing, even while its output is held back.
    started = (attempt.first_token_at or attempt.generation_started_at for attempt in attempts)
    return any(timestamp and _has_counters_since(engine, timestamp, now) for timestamp in started)


def _get_unconfirmed_timeout(
    attempt: Attempt, context: RequestContext, prefill_timeout: float, stall_timeout: float
) -> float:
    """Return the stall timeout of `attempt` on an engine that may be working."""
    if attempt.is_committed or attempt.generation_started_at:
        return _UNOBSERVABLE_TIMEOUT
    stall_count = count_stalls(context)
    return (
        stall_timeout * math.pow(_BACKOFF_FACTOR, stall_count) if stall_count else prefill_timeout
    )


def _list_paired_attempts(attempt: Attempt, context: RequestContext) -> list[Attempt]:
    """Return the other open attempt of a pair whose halves run concurrently."""
    return [other for other in context.attempts if other is not attempt and not other.outcome]


def _get_final_timeout(
    attempt: Attempt, context: RequestContext, stall_timeout: float, prefill: float
) -> float:
    """Return the stall duration after which a request that cannot move fails."""
    if attempt.is_committed:
        return 0.0 if attempt.engine.polls.is_port_closed else _BACKOFF_FACTOR * stall_timeout
    if attempt.engine.polls.is_port_closed:
        is_stream = context.request.stream
        return _CLOSED_PORT_STREAM_TIMEOUT + prefill if is_stream else _CLOSED_PORT_UNARY_TIMEOUT
    # Its client's own retry would do better.
    return 0.0 if has_alternative_engine(context) else math.inf
