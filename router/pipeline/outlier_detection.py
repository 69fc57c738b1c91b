"""Decides which failures count against an engine.

A 5xx, a reset, a timeout or a broken stream may be caused by the request, and then every engine
would fail it. Such a failure is attributed to its engine only on further evidence:

- another engine has served the same request, or
- the engine fails unrelated requests in a row while its peers succeed, or
- it fails its `/health` or a canary request of the router's own.
"""

from itertools import islice
from typing import Final

from router.context import (
    AMBIGUOUS_FAILURES,
    Attempt,
    Failure,
    FailureKind,
    Outcome,
    RequestContext,
)
from router.engines.fleet import Fleet
from router.engines.health import HEALTHY, HealthSignal
from router.engines.prefix_index import MAX_FULL_SCAN_ENGINES
from router.engines.sources.probe import Prober

_AFFINITY_SOURCE: Final = "steered"
_CANARY_STREAK_LENGTH: Final = 3


class OutlierDetector:
    def __init__(self, fleet: Fleet, prober: Prober) -> None:
        self._fleet = fleet
        self._prober = prober

    def record_first_token(self, context: RequestContext, attempt: Attempt) -> None:
        engine, request, now = attempt.engine, context.request, attempt.first_token_at
        has_ttft = request.stream or attempt.binding.role == "prefill"
        engine.activity.stats.record_response(now, now - attempt.started_at if has_ttft else 0.0)
        attempt.backend.retry_budget.record_success(context.identity.tenant)
        if request.api.runs_model:
            engine.activity.record_first_token()
            if engine.health is not HEALTHY:
                self._fleet.report_health(engine, HealthSignal.FIRST_TOKEN)
        if context.unattributed_failures and request.stream and attempt.binding.role != "prefill":
            # The request may still interrupt this stream, as it did the others.
            failed = [other for other in context.unattributed_failures if not other.is_committed]
            context.unattributed_failures = tuple(
                [other for other in context.unattributed_failures if other.is_committed]
            )
            self._attribute_failures(context, failed, now - attempt.started_at)

    def record_outcome(self, context: RequestContext, attempt: Attempt, outcome: Outcome) -> None:
        engine, failure, report = attempt.engine, outcome.failure, self._fleet.report_health
        if failure is None:
            self._record_success(context, attempt, outcome)
            return
        _record_failure_stats(attempt, outcome, failure)
        is_ambiguous = failure.kind in AMBIGUOUS_FAILURES
        if failure.kind is FailureKind.CLIENT_ERROR:
            engine.activity.record_rejection()
        elif failure.kind is FailureKind.OVERLOADED:
            report(engine, HealthSignal.OVERLOADED, failure.cause)
        elif failure.kind is FailureKind.MISSING_MODEL:
            if engine.inventory.models is not None and not engine.inventory.has_model(
                attempt.model
            ):
                self._fleet.mark_model_missing(engine, attempt.model)
            else:  # The 404 may be for something else that the request names.
                engine.activity.record_rejection()
                context.unattributed_failures += (attempt,)
        elif failure.kind is FailureKind.UNREACHABLE or (
            is_ambiguous and engine.polls.connection_error
        ):
            report(engine, HealthSignal.FAILED, failure.cause)
        elif is_ambiguous:
            engine.activity.record_failure()
            if (
                failure.kind is not FailureKind.TIMEOUT
                or engine.activity.progress == attempt.progress_at_start
            ):
                engine.activity.failure_streak.add(
                    self._get_source(context, attempt), outcome.ended_at
                )
                context.unattributed_failures += (attempt,)

    def record_final_failure(self, context: RequestContext) -> None:
        """Handle a request that no engine served, so that its failures cannot be attributed."""
        failed = {attempt.engine: attempt for attempt in context.unattributed_failures}
        context.unattributed_failures = ()
        for engine, attempt in failed.items():
            failure = attempt.failure
            if failure is None or failure.kind is FailureKind.MISSING_MODEL:
                continue
            # An engine that fails immediately would otherwise win most picks.
            engine.activity.record_rejection()
            if not engine.is_external:
                self._prober.schedule_health_check(engine)
            if len(failed) == 1 and _is_outlier(attempt):
                self._fleet.report_health(engine, HealthSignal.FAILED, failure.cause)
            is_slow = failure.kind is FailureKind.TIMEOUT or attempt.has_stalled
            if engine.activity.failure_streak.length >= _CANARY_STREAK_LENGTH and not is_slow:
                self._schedule_canary(attempt)

    def _record_success(self, context: RequestContext, attempt: Attempt, outcome: Outcome) -> None:
        engine = attempt.engine
        if context.request.api.runs_model:
            engine.activity.record_completion(attempt.started_at, outcome.ended_at)
            if engine.health is not HEALTHY:
                self._fleet.report_health(engine, HealthSignal.COMPLETED)
            if attempt.model in engine.inventory.missing_models:
                engine.inventory.clear_missing(attempt.model)
                self._fleet.refresh_engine(engine)
        if context.unattributed_failures and attempt.binding.role != "prefill":
            tokens = outcome.usage.output_tokens if outcome.usage is not None else 0
            decode_seconds = tokens * (engine.metrics.tpot_seconds or 0.0)
            failed, context.unattributed_failures = list(context.unattributed_failures), ()
            self._attribute_failures(
                context, failed, outcome.ended_at - attempt.started_at - decode_seconds
            )

    def _attribute_failures(
        self, context: RequestContext, failed: list[Attempt], ttft: float
    ) -> None:
        """Another engine has served the request, with a first token after `ttft` seconds."""
        serving = [a.engine for a in context.attempts if a.first_token_at and a.failure is None]
        for engine, attempt in {attempt.engine: attempt for attempt in failed}.items():
            outcome, failure = attempt.outcome, attempt.failure
            if outcome is None or failure is None or engine in serving:
                continue
            is_shared = self._is_shared(context, attempt)
            if failure.kind is FailureKind.MISSING_MODEL:
                if not (is_shared and engine.inventory.has_model(attempt.model)):
                    self._fleet.mark_model_missing(engine, attempt.model)
                continue
            is_stall = failure.kind is FailureKind.STALLED
            is_request_slow = is_stall and ttft >= outcome.ended_at - attempt.started_at
            if is_request_slow or engine.activity.last_completed_at >= outcome.ended_at:
                continue
            may_eject = engine.activity.failure_streak.is_corroborated or not is_shared
            signal = HealthSignal.DOWN if is_stall else HealthSignal.FAILED
            self._fleet.report_health(engine, signal, failure.cause, may_eject=may_eject)
            if engine.health.is_failing:
                self._schedule_canary(attempt)

    def _schedule_canary(self, attempt: Attempt) -> None:
        """Skip half of a pair, which cannot generate alone, and a provider, which would bill it."""
        engine = attempt.engine
        if attempt.binding.role is None and not engine.is_external:
            models = engine.inventory.models
            base_models = models.names - models.adapters if models else ()
            self._prober.schedule_canary(engine, min(base_models, default=attempt.model))

    def _get_source(self, context: RequestContext, attempt: Attempt) -> object:
        """Return the failure's source. Failures of one source may share a client-side cause."""
        if self._is_shared(context, attempt):
            return context.identity.tenant
        if context.pinned_engine is not None or attempt.reservation.has_session:
            return _AFFINITY_SOURCE
        return attempt.reservation.prompt_hash or context.started_at

    def _is_shared(self, context: RequestContext, attempt: Attempt) -> bool:
        return attempt.backend.tenants.has_other(context.identity.tenant, self._fleet.clock())


def _is_outlier(attempt: Attempt) -> bool:
    """Return whether its engine fails unrelated requests while most active peers succeed."""
    engine, streak = attempt.engine, attempt.engine.activity.failure_streak
    members = islice(attempt.backend.members, MAX_FULL_SCAN_ENGINES)
    peers = [peer for peer in members if peer is not engine]
    failing = [
        peer for peer in peers if peer.activity.failure_streak.is_open and not peer.is_ejected
    ]
    serving = [
        p
        for p in peers
        if p.activity.last_completed_at > streak.started_at
        and not p.activity.failure_streak.is_open
    ]
    return streak.is_corroborated and len(serving) > len(failing)


def _record_failure_stats(attempt: Attempt, outcome: Outcome, failure: Failure) -> None:
    """A 4xx is specific to one request, so only a rejected credential is recorded."""
    kind, stats = failure.kind, attempt.engine.activity.stats
    had_first_token = bool(attempt.first_token_at)
    if kind is FailureKind.CLIENT_ERROR and outcome.status not in (401, 403):
        if not had_first_token:
            stats.record_response(outcome.ended_at, 0.0)
    elif kind.source == "upstream":
        is_engine_wide = (
            kind is not FailureKind.MISSING_MODEL and kind is not FailureKind.CLIENT_ERROR
        )
        stats.record_failure(
            outcome.ended_at,
            failure.cause,
            had_first_token=had_first_token,
            is_engine_wide=is_engine_wide,
        )
