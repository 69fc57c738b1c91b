"""Takes a request from admission to its end: where each attempt goes, and what its outcome means.

The proxy calls `begin_request`, `admit_request`, then `get_next_attempt` until an attempt succeeds
or none is left, and always `end_request`. For each attempt it calls `record_first_token` and
`finish_attempt`.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import getrandbits
from typing import Final

from router.clock import Clock
from router.context import (
    Attempt,
    Failure,
    FailureKind,
    Outcome,
    RequestContext,
    UpstreamErrorResponse,
)
from router.flow_control.controller import FlowController
from router.pipeline.billing import compute_billed_usage
from router.pipeline.demand_tracking import finalize_demand, record_demand, record_skipped_demand
from router.pipeline.gateway import apply_route_filters, match_gateway_rule
from router.pipeline.outlier_detection import OutlierDetector
from router.pipeline.retry import RetryPolicy, count_attempts
from router.pipeline.retry_decision import Continue, Fallback, GiveUp, Retry, decide_retry
from router.pipeline.watchdog import Watchdog
from router.policy.auth.authenticator import authorize_request
from router.policy.limits.stage import RateLimitStage
from router.policy.limits.usage import TenantMetrics
from router.policy.request_filter import RequestFilter
from router.policy.sticky.sessions import StickySessions
from router.policy.stored_responses import StoredResponses
from router.protocol.apis import STORED_RESPONSE, ApiDialect
from router.protocol.causes import Cause, Reason
from router.protocol.continuation.eligibility import create_transcript
from router.protocol.errors import RouterError, clear_traceback
from router.protocol.request import Request
from router.routing.matching import CompiledRule, ModelRule, RouteMatcher, Target
from router.routing.targets import TargetSelector
from router.scheduling.result import Defer, Dispatch, Saturated, SchedulingTrace
from router.scheduling.scheduler import Scheduler
from router.selection.candidate_filter import (
    AdapterDrainingError,
    get_candidates,
    get_decode_candidates,
)
from router.selection.selector import DispatchMode, EngineSelector
from router.telemetry.metrics import RequestMetrics
from router.telemetry.traffic import RecentTraffic

log = logging.getLogger(__name__)

RequestHook = Callable[[RequestContext], None]

_CLIENT_DISCONNECTED: Final = Failure(FailureKind.CANCELLED, Cause(Reason.CLIENT_DISCONNECTED))
_CLIENT_CLOSED_STATUS: Final = 499  # As nginx records it. It is never sent.
_NO_RETRY_HEADER: Final = b"x-should-retry: false\r\n"
_MIN_CONTEXT_LENGTH: Final = 1024
_MAX_ADAPTER_HOLD: Final = 10.0
_ADAPTER_POLL_INTERVAL: Final = 0.1


class AdmissionTrace:
    """Makes admission a dry run, which reserves and counts nothing, and records its decisions."""

    def __init__(self, skips_authentication: bool) -> None:
        self.skips_authentication = skips_authentication
        self.evaluated_rules: list[ModelRule] = []
        self.targets: Sequence[Target] = ()
        """The targets to select from. They are set even if a limit then rejects the request."""


@dataclass
class Director:
    clock: Clock
    request_filter: RequestFilter
    matcher: RouteMatcher
    targets: TargetSelector
    responses: StoredResponses
    limits: RateLimitStage
    flow_control: FlowController
    selector: EngineSelector
    sticky: StickySessions
    scheduler: Scheduler
    retries: RetryPolicy
    outliers: OutlierDetector
    watchdog: Watchdog
    metrics: RequestMetrics
    tenant_metrics: TenantMetrics
    traffic: RecentTraffic
    on_begin: list[RequestHook]
    on_end: list[RequestHook]

    def begin_request(self, request: Request) -> RequestContext:
        request_id = request.headers.get("X-Request-Id") or _generate_request_id()
        request.request_id_header = b"x-request-id: %b\r\n" % request_id.encode(
            errors="surrogateescape"
        )
        self.request_filter.filter_head(request)
        context = RequestContext(request, request_id, request.request_id_header, self.clock())
        self.metrics.record_request_start(context)
        self.traffic.record_request_start(context)
        for hook in self.on_begin:
            hook(context)
        return context

    async def admit_request(
        self, context: RequestContext, trace: AdmissionTrace | None = None
    ) -> None:
        """Authorize, match and limit, or raise `RouterError`."""
        request = context.request
        if request.api is STORED_RESPONSE:  # Reading or cancelling one is never limited or queued.
            context.target = await self.responses.locate_target(context)
            authorize_request(context)
            if context.listener_match is not None and context.target.base_model is None:
                apply_route_filters(context, context.listener_match, self.targets, self.clock())
            if trace is not None:
                trace.targets = (context.target,)
            return
        authorize_request(context)
        rule = context.rule = self._match_rule(
            context, None if trace is None else trace.evaluated_rules
        )
        self.request_filter.filter_body(context)  # An HTTPRoute may have changed the path.
        targets: Sequence[Target] = rule.targets
        if request.api.dialect is ApiDialect.RESPONSES:
            targets = await self.responses.follow_previous_response(context, targets)
        if trace is not None:
            trace.targets = targets
            if request.api.runs_model:
                await self.limits.preview_quota(context, rule.rate_limited_route)
            return
        best = self.targets.filter_most_available(targets, request) if len(targets) > 1 else targets
        context.target = self.targets.select_by_weight(best, request) if len(best) > 1 else best[0]
        if request.prompt.token_count > _MIN_CONTEXT_LENGTH and (
            backend := self.targets.get_backend(context.target)
        ):
            request.cap_token_estimate(backend.context_length)
        if (
            rule.rate_limited_route is not None or context.identity.tenant
        ) and request.api.runs_model:
            await self.limits.reserve_quota(context, rule.rate_limited_route)
        if len(best) < len(targets):
            record_skipped_demand(context, targets, best, self.targets)
        if rule.continues_streams:
            context.transcript = create_transcript(request)

    async def get_next_attempt(self, context: RequestContext) -> Attempt | None:
        """Wait for capacity, and reserve an engine. The attempt may be a pair's prefill."""
        target = context.target
        if context.retry.attempt_count and not await self._prepare_retry(context):
            self._give_up(context)
            return None
        while True:
            if context.target is not target:
                target = context.target
                self.flow_control.release(context)
            if target is not None:
                record_demand(context, target, self.targets)
            try:
                if context.rule is not None and self.sticky.servers:
                    await self.sticky.fetch_binding(context)
                result = self.flow_control.admit(context)
                attempt = (
                    result
                    if isinstance(result, Attempt)
                    else await self._wait_in_queue(context, result)
                )
                self._start_attempt(context, attempt)
                if context.retry.attempt_count > 1:
                    await self.retries.check_engine(context, attempt)
                return attempt
            except RouterError as rejection:
                target = context.target
                if self._fall_back(context, rejection):
                    continue
                is_held = isinstance(rejection, AdapterDrainingError)
                if not is_held or self.clock() > context.started_at + _MAX_ADAPTER_HOLD:
                    if not context.retry.attempt_count:
                        raise
                    self._give_up(context)  # The engine's failure is the more useful error.
                    return None
            await asyncio.sleep(_ADAPTER_POLL_INTERVAL)

    async def get_decode_attempt(self, context: RequestContext, prefill: Attempt) -> Attempt | None:
        """Reserve the decode engine of a pair, or record a failure and return None."""
        while engines := get_decode_candidates(context, prefill):
            limit = self.flow_control.pod_limit
            decision = self.selector.schedule_among(context, engines, DispatchMode.IMMEDIATE, limit)
            if isinstance(decision, Dispatch):
                attempt = self.selector.commit(context, decision)
                self.watchdog.open_attempts[attempt] = context
                return attempt
            await self.flow_control.wait_for_engine(context)
        message = f"{prefill.target} lost the last decode pod of a group"
        error = RouterError(502, "upstream_unreachable", message, error_type="proxy")
        failure = Failure(FailureKind.UNREACHABLE, Cause(Reason.NO_DECODE_ENGINE), error)
        context.retry.record_failure(failure)
        if _replaces_outcome(context, failure):
            context.outcome = Outcome(failure)
        return None

    def preview_scheduling(self, context: RequestContext) -> SchedulingTrace:
        """Return how `get_next_attempt` would pick in `context.backend`, and reserve nothing."""
        trace, flow_control = SchedulingTrace(), self.flow_control
        if engines := get_candidates(context):
            mode, limit = flow_control.get_dispatch_mode(context), flow_control.pod_limit
            self.selector.schedule_among(context, engines, mode, limit, trace=trace)
        return trace

    def record_first_token(self, context: RequestContext, attempt: Attempt, data: bytes) -> None:
        """`data` is the first events of a stream, or the start of a unary response."""
        attempt.first_token_at = self.clock()
        attempt.reservation.record_first_token()
        self.flow_control.notify_progress(attempt.backend.key)
        self.outliers.record_first_token(context, attempt)
        if attempt.binding.role != "prefill":
            if context.retry.interruption_reason:
                self.retries.finish_continuation(context, "continued")
                return
            if context.request.stream:
                self.traffic.record_first_token(context, attempt.first_token_at)
            if context.stores_response:
                self.responses.record_response(context, attempt, data)

    def finish_attempt(self, context: RequestContext, attempt: Attempt, outcome: Outcome) -> None:
        attempt.outcome, failure = outcome, outcome.failure
        if failure is None:
            attempt.reservation.record_completion(outcome.usage)
        if failure is None and (usage := outcome.usage) is not None:
            # The usage of a pair, or of a stream that was continued, is not one engine's.
            is_single_engine = len(context.attempts) == 1 and attempt.binding.role != "prefill"
            if is_single_engine and not attempt.backend.is_external:
                api = context.request.api.label
                self.scheduler.record_cache_hit(
                    attempt.reservation, attempt.backend.key, api, usage
                )
        attempt.reservation.release(
            cache_lost=bool(failure and failure.kind is FailureKind.STREAM_INTERRUPTED)
        )
        self.flow_control.notify_progress(attempt.backend.key)
        self.watchdog.open_attempts.pop(attempt, None)
        self.outliers.record_outcome(context, attempt, outcome)
        if attempt.binding.role == "prefill" and (not failure or context.attempts[-1].is_committed):
            return  # The decode engine has what it needs.
        if failure and failure.kind is not FailureKind.CANCELLED:
            context.retry.record_failure(failure)
        if attempt.is_committed or not failure or _replaces_outcome(context, failure):
            if began_at := context.outcome.first_token_at:
                outcome = outcome.with_failure(failure, began_at)
            context.final_attempt, context.outcome = attempt, outcome

    def cancel_attempt(self, context: RequestContext, attempt: Attempt) -> None:
        """Release an attempt if it was reserved and never sent."""
        if attempt.outcome is None:
            self.finish_attempt(context, attempt, Outcome(_CLIENT_DISCONNECTED))

    def fail_request(self, context: RequestContext, error: RouterError | None) -> None:
        """Record the router's own `error`, or with None, that the client has disconnected."""
        failure = _CLIENT_DISCONNECTED
        if error:
            cause = Cause(Reason.REJECTED_BY_ROUTER)
            failure = Failure(FailureKind.LOCAL_REJECT, cause, clear_traceback(error))
        context.outcome = context.outcome.with_failure(failure, context.outcome.first_token_at)

    def end_request(self, context: RequestContext, status: int) -> None:
        for attempt in context.attempts:
            self.cancel_attempt(context, attempt)
        context.status = _get_recorded_status(context, status)
        context.billed_usage = compute_billed_usage(context)
        self.flow_control.release(context)
        finalize_demand(context)
        self.metrics.record_request_end(context)
        if context.identity.tenant:
            self.tenant_metrics.record_request(context)
        for hook in self.on_end:
            hook(context)
        for hook in context.on_end:
            hook(context)

    def _match_rule(
        self, context: RequestContext, evaluated_rules: list[ModelRule] | None = None
    ) -> CompiledRule:
        if context.listener_match is None:
            return self.matcher.match_rule(context.request, evaluated_rules)
        return match_gateway_rule(
            context,
            context.listener_match,
            self.matcher,
            self.targets,
            self.clock(),
            evaluated_rules,
        )

    async def _prepare_retry(self, context: RequestContext) -> bool:
        """Apply `decide_retry` to the last failure, and return whether another attempt follows."""
        retries, backend, failure = self.retries, context.backend, context.retry.pop_failure()
        if backend is None or failure is None:
            return False
        retries.charge_budget(context, backend, failure.kind)
        while True:
            options = await retries.get_options(context, backend, failure)
            match decide_retry(context.retry, failure, options):
                case Continue():
                    if not retries.start_continuation(context, failure):
                        return False
                case Retry(delay):
                    if delay:
                        await asyncio.sleep(delay)
                    if not backend.available_engines:
                        return self._fall_back(context)
                    retries.record_retry(context, backend)
                    return True
                case Fallback(is_retry_denied, crash_count):
                    if is_retry_denied:
                        retries.record_denied_retry(backend)
                    if self._fall_back(context, providers_only=crash_count > 0):
                        return True
                    if crash_count:
                        _fail_after_crashes(context, crash_count)
                    return False
                case GiveUp():
                    return False

    def _fall_back(
        self,
        context: RequestContext,
        rejection: RouterError | None = None,
        providers_only: bool = False,
    ) -> bool:
        """Move the request to its next target, and return whether it has one."""
        target = self.retries.acquire_fallback(context, rejection, providers_only)
        if target is None or context.target is None:
            return False
        context.retry.record_fallback(context.target, count_attempts(context, target))
        context.target = target
        return True

    def _give_up(self, context: RequestContext) -> None:
        self.outliers.record_final_failure(context)
        self.retries.finish_continuation(context, "failed")

    async def _wait_in_queue(self, context: RequestContext, decision: Defer | Saturated) -> Attempt:
        """Queue the request. While its server has no pod, check where else it could go."""
        flow_control, held_since = self.flow_control, self.clock()
        while True:
            if flow_control.has_slot(context):
                await flow_control.wait_for_engine(context)
            else:
                with flow_control.enqueue(context, decision) as item:
                    while True:
                        if attempt := await flow_control.wait_for_dispatch(item):
                            return attempt
                        self._reroute(context)
                        if not await flow_control.wait_for_first_pod(item, held_since):
                            break
            result = flow_control.admit(context)
            if isinstance(result, Attempt):
                return result
            decision = result

    def _reroute(self, context: RequestContext) -> None:
        """Match a held request again, unless it has to stay with its target."""
        request = context.request
        retry = context.retry
        if not (retry.failed_targets or retry.attempt_count or request.references_stored_response):
            context.rule = self._match_rule(context)
            context.target = self.targets.select_target(
                context.rule.targets, request, context.target
            )
            record_demand(context, context.target, self.targets)

    def _start_attempt(self, context: RequestContext, attempt: Attempt) -> None:
        if not context.retry.attempt_count:
            attempt.backend.retry_budget.record_request(context.identity.tenant)
            if not attempt.target.weight:
                self.retries.record_start_on_standby(context)
        context.retry.record_attempt()
        self.watchdog.open_attempts[attempt] = context


def _fail_after_crashes(context: RequestContext, crash_count: int) -> None:
    """Set an error that the SDKs do not retry."""
    message = f"the request is not retried, since {crash_count} engines crashed while serving it"
    error = RouterError(
        502, "engines_crashed", message, error_type="proxy", headers=_NO_RETRY_HEADER
    )
    first_token_at = context.outcome.first_token_at
    kind = FailureKind.STREAM_INTERRUPTED if first_token_at else FailureKind.RESET
    failure = Failure(kind, Cause(Reason.ENGINES_CRASHED, crash_count), error)
    context.outcome = context.outcome.with_failure(failure, first_token_at)
    log.warning("request %r crashed %d engines, and is not retried", context.id[:256], crash_count)


def _get_recorded_status(context: RequestContext, sent_status: int) -> int:
    """A failure before any token counts with its own status, even if 200 had to be sent."""
    outcome = context.outcome
    failure = outcome.failure
    if failure is None:
        return sent_status
    if failure is _CLIENT_DISCONNECTED:
        return _CLIENT_CLOSED_STATUS
    if sent_status != 200 or outcome.first_token_at:
        return sent_status
    return failure.status or 502


def _replaces_outcome(context: RequestContext, failure: Failure) -> bool:
    """Whether a failure before any token becomes the request's, unless another attempt follows."""
    previous = context.outcome.failure
    if previous is None:
        return True
    # The client has part of a response, or this is the other half of a pair that failed.
    if previous.kind is FailureKind.STREAM_INTERRUPTED or failure.kind is FailureKind.CANCELLED:
        return False
    # An engine's error response is more useful than the router's report that another sent none.
    is_local = isinstance(failure.client_error, RouterError)
    has_upstream_error = isinstance(previous.client_error, UpstreamErrorResponse)
    return not (is_local and failure.kind.is_retryable and has_upstream_error)


def _generate_request_id() -> str:
    """Return a version 4 UUID, at a third of the cost of `uuid.uuid4`."""
    h = getrandbits(120).to_bytes(15).hex()
    return f"{h[:8]}-{h[8:12]}-4{h[12:15]}-8{h[15:18]}-{h[18:]}"
