"""Computes a request's billed usage, which limits, metrics and the access log all read."""

from typing import Final

from router.context import Attempt, FailureKind, RequestContext
from router.protocol.metering import Metering
from router.protocol.usage import Usage

_DEFAULT_SECONDS_PER_TOKEN: Final = 0.025
_MIN_BILLED_GAP_SECONDS: Final = 1.0
"""A shorter pause after a stream's last event is not charged."""
_POLL_LAG_SECONDS: Final = 2.0


def compute_billed_usage(context: RequestContext) -> Usage | None:
    """Return None if the request is free. Only one of its attempts is billed."""
    request, outcome, metering = context.request, context.outcome, context.metering
    usage, failure = outcome.usage, outcome.failure
    if not request.api.runs_model:  # A stored response that is read repeats its usage.
        return None
    if usage is not None and usage.input_tokens and failure is None:
        is_complete = metering is None or not metering.is_background
        # An engine that ignores `background` responds with its count.
        if is_complete or outcome.is_streamed or usage.output_tokens:
            return usage
    abandoned = _get_abandoned_attempt(context)
    if usage is None and abandoned is None:
        return None
    input_tokens, output_tokens, cached = (
        (usage.input_tokens, usage.output_tokens, usage.cached_tokens) if usage else (0, 0, 0)
    )
    input_tokens = input_tokens or request.estimated_input_tokens
    if metering is not None:
        input_tokens = input_tokens or metering.audio_tokens
        if metering.is_background:
            output_tokens = max(output_tokens, metering.max_output_tokens)
        elif abandoned is not None:
            output_tokens += _estimate_unrelayed_output(abandoned, metering, output_tokens)
    return Usage(input_tokens, output_tokens, cached, usage is not None and usage.reports_cached)


def _get_abandoned_attempt(context: RequestContext) -> Attempt | None:
    """Return the attempt that was running when the client disconnected, if it had not failed."""
    failure = context.outcome.failure
    if failure is None or failure.kind is not FailureKind.CANCELLED or not context.attempts:
        return None
    attempt = context.attempts[-1]
    failure = attempt.failure
    return attempt if failure is None or failure.kind is FailureKind.CANCELLED else None


def _estimate_unrelayed_output(attempt: Attempt, metering: Metering, relayed_tokens: int) -> int:
    """Estimate by time the tokens that were generated and never relayed."""
    engine, outcome = attempt.engine, attempt.outcome
    if outcome is None or attempt.binding.role == "prefill":
        return 0
    start = attempt.last_event_at or min(
        attempt.generation_started_at or outcome.ended_at, attempt.reservation.decode_started_at
    )
    end = outcome.ended_at
    if (
        engine.metrics.has_token_counters
        and engine.metrics.updated_at > max(start, engine.metrics.last_work_at) + _POLL_LAG_SECONDS
    ):
        end = engine.metrics.last_work_at  # Its counters have stopped since.
    if end - start < (_MIN_BILLED_GAP_SECONDS if attempt.last_event_at else 0.0):
        return 0
    tokens = round((end - start) / (engine.metrics.tpot_seconds or _DEFAULT_SECONDS_PER_TOKEN))
    limit = metering.max_output_tokens or attempt.backend.context_length or tokens
    count = metering.sequence_count
    return max(min(tokens * count, limit * count - relayed_tokens), 0)
