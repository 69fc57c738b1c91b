"""Collects the inputs of `decide_retry`, selects fallback targets, and counts the results."""

from typing import override

from datastore.meta import Key
from router.context import Attempt, Failure, FailureKind, InterruptionReason, RequestContext
from router.engines.backend import Backend, ServerBackend
from router.engines.fleet import Fleet
from router.engines.observer import FleetObserver
from router.engines.sources.probe import Prober
from router.metrics.families import MetricRegistry
from router.pipeline.crash_limit import (
    MAX_CRASHED_ENGINES,
    check_last_engine,
    count_crashes_at_limit,
)
from router.pipeline.retry_decision import RetryOptions, has_attempts_left
from router.protocol.causes import Reason
from router.protocol.errors import RouterError
from router.routing.matching import Target
from router.routing.targets import TargetAvailability, TargetSelector
from router.selection.candidate_filter import has_alternative_engine, has_unattempted_engine

_MOVE_LABELS = {
    Reason.STALL_TIMEOUT: "wedged",
    Reason.ASLEEP: "asleep",
    Reason.PORT_CLOSED: "port_closed",
}
_BUDGET_EXEMPT_FAILURES = (FailureKind.UNREACHABLE, FailureKind.MISSING_MODEL)
"""These put no load on an engine."""


class RetryPolicy(FleetObserver):
    def __init__(
        self, fleet: Fleet, targets: TargetSelector, prober: Prober, metrics: MetricRegistry
    ) -> None:
        self._prober = prober
        self._clock = fleet.clock
        self._targets = targets
        self._retries = metrics.add_counter(
            "inferlane_retries_total",
            "Retries, by how the previous attempt failed.",
            ("model_server", "reason"),
        )
        self._denied = metrics.add_counter(
            "inferlane_retries_denied_total",
            "Retries not made because the retry budget was spent.",
            ("model_server",),
        )
        self._fallbacks = metrics.add_counter(
            "inferlane_fallbacks_total",
            "Requests that fell back from one target to another, by reason.",
            ("model_route", "backend_name", "fallback_name", "reason"),
        )
        self._continuations = metrics.add_counter(
            "inferlane_continuations_total",
            "Interrupted streams on routes that continue them, by reason and result.",
            ("model_route", "reason", "result"),
        )
        self._moves = metrics.add_counter(
            "inferlane_moves_total",
            "Requests moved off a stalled engine, by reason.",
            ("model_server", "reason"),
        )
        fleet.add_observer(self)

    @override
    def on_backend_changed(self, key: Key, backend: ServerBackend | None) -> None:
        """Retries are rare, and `rate()` misses the first one unless it has seen a 0 before."""
        for reason in ("connection", "timeout", "401", "404", "429", "5xx") if backend else ():
            self._retries[str(key), reason] += 0
        for reason in _MOVE_LABELS.values() if backend else ():
            self._moves[str(key), reason] += 0

    def charge_budget(self, context: RequestContext, backend: Backend, kind: FailureKind) -> None:
        """Charge the retry budget if the attempt that failed was a retry or a fallback."""
        if (
            context.retry.attempt_count > 1
            and kind.is_retryable
            and kind not in _BUDGET_EXEMPT_FAILURES
        ):
            backend.retry_budget.record_failed_retry(context.identity.tenant, self._clock())

    async def get_options(
        self, context: RequestContext, backend: Backend, failure: Failure
    ) -> RetryOptions:
        """Return the inputs of `decide_retry`. Near the crash limit, this probes engines."""
        if not context.retry.is_retryable(failure):
            rule, attempt = context.rule, context.final_attempt
            can_continue = bool(rule and rule.continues_streams and attempt and attempt.client)
            return RetryOptions(can_continue=can_continue)
        crash_count = await count_crashes_at_limit(context, self._prober)
        return RetryOptions(
            backend.retry,
            has_unattempted_engine=has_unattempted_engine(context),
            has_fallback=bool(self._list_fallbacks(context)),
            has_credit=backend.retry_budget.has_credit(context.identity.tenant),
            crash_count=crash_count,
        )

    def can_retry_elsewhere(self, context: RequestContext, attempt: Attempt) -> bool:
        """Return whether the request would get a healthy engine if `attempt` were interrupted."""
        if attempt.is_committed and not (attempt.transcript and attempt.transcript.is_resumable):
            return False
        if count_stalls(context) + 1 >= MAX_CRASHED_ENGINES:
            return False
        backend, tenant = attempt.backend, context.identity.tenant
        attempt_count = context.retry.target_attempt_count
        may_retry = attempt.is_committed or has_attempts_left(backend.retry, attempt_count)
        if (
            may_retry
            and backend.retry_budget.has_credit(tenant)
            and has_alternative_engine(context)
        ):
            return True
        worst = TargetAvailability.SATURATED
        return bool(self._list_fallbacks(context, worst, is_continuation=attempt.is_committed))

    def acquire_fallback(
        self, context: RequestContext, rejection: RouterError | None, providers_only: bool
    ) -> Target | None:
        """Select and count the next target, after failed attempts or the router's `rejection`."""
        # A request that has been queued once is not also held for a first pod.
        targets = self._list_fallbacks(
            context,
            TargetAvailability.FAILING if rejection else TargetAvailability.SCALING_FROM_ZERO,
        )
        targets = [target for target in targets if target.is_external or not providers_only]
        tenant, is_first_attempt = context.identity.tenant, not context.retry.attempt_count
        while targets and context.target is not None:
            target = self._targets.select_target(targets, context.request)
            backend = self._targets.get_backend(target)
            if backend and (
                is_first_attempt or backend.retry_budget.acquire_fallback(tenant, self._clock())
            ):
                reason = rejection.code if rejection else _get_failure_label(context)
                self._record_fallback(context.target, target, reason)
                return target
            targets.remove(target)
        return None

    def start_continuation(self, context: RequestContext, failure: Failure) -> bool:
        """Prepare to resume the interrupted stream, and return whether its transcript allows it."""
        attempt = context.final_attempt
        assert attempt is not None
        is_event = failure.is_error_event
        reason = InterruptionReason.ERROR_EVENT if is_event else InterruptionReason.CONNECTION
        if attempt.interruption:
            reason = InterruptionReason.STALL
        if attempt.transcript is None or not attempt.transcript.try_resume():
            self._record_continuation(context, reason, "unsupported")
            return False
        context.retry.record_interruption(reason)
        return True

    def finish_continuation(self, context: RequestContext, result: str) -> None:
        """Count the request's pending continuation, if any, with the label `result`."""
        if reason := context.retry.pop_interruption():
            self._record_continuation(context, reason, result)

    async def check_engine(self, context: RequestContext, attempt: Attempt) -> None:
        """Call this before a retry is sent."""
        await check_last_engine(context, attempt, self._prober)

    def record_retry(self, context: RequestContext, backend: Backend) -> None:
        self._retries[str(backend.key), _get_failure_label(context)] += 1

    def record_denied_retry(self, backend: Backend) -> None:
        self._denied[str(backend.key),] += 1

    def record_start_on_standby(self, context: RequestContext) -> None:
        if (
            context.rule
            and context.target
            and not (context.retry.failed_targets or context.pinned_engine)
        ):
            self._record_fallback(context.rule.targets[0], context.target, "unavailable")

    def record_move(self, attempt: Attempt, reason: Reason) -> None:
        self._moves[str(attempt.backend.key), _MOVE_LABELS[reason]] += 1

    def _list_fallbacks(
        self,
        context: RequestContext,
        worst_availability: TargetAvailability = TargetAvailability.SCALING_FROM_ZERO,
        *,
        is_continuation: bool = False,
    ) -> list[Target]:
        request, rule, fallbacks = context.request, context.rule, []
        if rule is None or len(rule.targets) == 1 or request.references_stored_response:
            return []
        failed = [target.labels for target in context.retry.failed_targets]
        for target in rule.targets:
            backend = self._targets.get_backend(target)
            if backend is None or (context.target and target.labels == context.target.labels):
                continue
            # The request may return once to a target where it has retries left.
            if (visit_count := failed.count(target.labels)) and not (
                visit_count == 1 and 0 < count_attempts(context, target) <= backend.retry.attempts
            ):
                continue
            # Only the same model can continue a partial response.
            if (is_continuation or context.retry.interruption_reason) and not (
                backend.can_continue_stream(request)
                and target.get_upstream_model(request, backend.model) == context.upstream_model
            ):
                continue
            if self._targets.get_availability(target, request) <= worst_availability:
                fallbacks.append(target)
        return [target for target in fallbacks if target.labels not in failed] or fallbacks

    def _record_continuation(
        self, context: RequestContext, reason: InterruptionReason, result: str
    ) -> None:
        assert context.target is not None
        self._continuations[context.target.labels[0], reason.value, result] += 1

    def _record_fallback(self, source: Target, target: Target, reason: str) -> None:
        self._fallbacks[source.labels[0], source.labels[2], target.labels[2], reason] += 1


def count_stalls(context: RequestContext) -> int:
    """Count the attempts that the watchdog has interrupted. A pair counts as one."""
    stalled = [attempt for attempt in context.attempts if attempt.has_stalled]
    prefill_count = sum(attempt.binding.role == "prefill" for attempt in stalled)
    return max(prefill_count, len(stalled) - prefill_count)


def count_attempts(context: RequestContext, target: Target) -> int:
    """Count the request's attempts at `target`. A pair counts as one."""
    attempts = (attempt for attempt in context.attempts if attempt.target.labels == target.labels)
    return sum(attempt.binding.role != "decode" for attempt in attempts)


def _get_failure_label(context: RequestContext) -> str:
    """Return the `reason` label for the request's last failure."""
    for attempt in reversed(context.attempts):
        outcome, failure = attempt.outcome, attempt.failure
        if outcome is None or failure is None or failure.kind is FailureKind.CANCELLED:
            continue
        if 400 < outcome.status < 500:
            return str(outcome.status)
        if (
            failure.kind in (FailureKind.SERVER_ERROR, FailureKind.OVERLOADED)
            or failure.is_error_event
        ):
            return "5xx"
        return "timeout" if attempt.interruption else "connection"
    return "connection"
