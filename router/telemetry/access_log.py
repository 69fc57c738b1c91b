"""One line per request: Kthena's fields, and a few more. Prompts and credentials never appear."""

import json
import os
import time
from collections.abc import Coroutine
from functools import lru_cache
from typing import Final, Self

from router.clock import Clock
from router.context import RequestContext
from router.metrics.families import MetricRegistry
from router.settings import Settings, parse_boolean
from router.telemetry.attempts import describe_attempt
from router.telemetry.line_writer import LineWriter

_STREAMS: Final = ("stdout", "stderr")
_FLUSH_INTERVAL: Final = 0.1
_FLUSH_TIMEOUT: Final = 2
_MAX_BUFFERED_CHARACTERS: Final = 16 << 20
_MAX_FIELD_LENGTH: Final = 256
_DETAIL_FIELDS: Final = (
    *("model_name", "model_route", "model_server", "selected_pod", "request_id", "backend_type"),
    *("backend_name", "upstream_model", "upstream_status_code", "upstream_attempts"),
    *("error_origin", "tenant", "gateway", "http_route", "inference_pool"),
)
_NUMERIC_FIELDS: Final = ("upstream_status_code", "upstream_attempts")
_TIMING_FIELDS: Final = (
    *("duration_total", "duration_request_processing"),
    *("duration_upstream_processing", "duration_response_processing"),
)
_MILLISECOND_SUFFIXES: Final = [f".{number:03d}Z" for number in range(1000)]
_ATTEMPT_FORMAT: Final = "{backend} {pod} {duration_ms}ms {result}"
_REQUEST_ID_INDEX: Final = _DETAIL_FIELDS.index("request_id")


class AccessLog:
    def __init__(
        self, descriptor: int, as_json: bool, metrics: MetricRegistry, clock: Clock
    ) -> None:
        self._clock = clock
        self._as_json = as_json
        self._second, self._second_text = 0, ""
        self._dropped = metrics.add_counter(
            "inferlane_access_log_dropped_total",
            "Access log lines lost because the output was blocked or failing.",
        )
        self._writer = LineWriter(
            descriptor,
            "the access log",
            self._count_dropped_lines,
            max_buffered=_MAX_BUFFERED_CHARACTERS,
            flush_interval=_FLUSH_INTERVAL,
        )

    @classmethod
    def from_settings(
        cls, settings: Settings, metrics: MetricRegistry, clock: Clock
    ) -> Self | None:
        if not settings.read_variable("ACCESS_LOG_ENABLED", parse_boolean, True):
            return None
        format = settings.read_variable("ACCESS_LOG_FORMAT", str.lower, "text")
        output = settings.read_variable("ACCESS_LOG_OUTPUT", str, "stdout")
        if format not in ("text", "json"):
            raise ValueError(f"ACCESS_LOG_FORMAT: {format!r} is neither text nor json")
        try:
            if output in _STREAMS:
                descriptor = os.dup(_STREAMS.index(output) + 1)
            else:
                descriptor = os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        except OSError as error:
            raise ValueError(f"ACCESS_LOG_OUTPUT: cannot open {output}: {error.strerror}") from None
        return cls(descriptor, format == "json", metrics, clock)

    def record_request(self, context: RequestContext) -> None:
        now = self._clock()
        started_at_epoch = time.time() - (now - context.started_at)
        if int(started_at_epoch) != self._second:
            self._second = int(started_at_epoch)
            self._second_text = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(started_at_epoch))
        timestamp = self._second_text + _MILLISECOND_SUFFIXES[int(started_at_epoch % 1 * 1000)]
        timings = _compute_timings(context, now)
        if self._as_json:
            self._writer.write(_format_json_line(context, timestamp, timings))
        else:
            self._writer.write(_format_text_line(context, timestamp, timings))

    def run(self) -> Coroutine[object, object, None]:
        return self._writer.run(_FLUSH_TIMEOUT)

    def _count_dropped_lines(self, line_count: int) -> None:
        self._dropped[()] += line_count


def _needs_quotes(text: str) -> bool:
    return not (text.isascii() and text.isprintable()) or " " in text or '"' in text or "\\" in text


def _quote_if_needed(text: str) -> str:
    return json.dumps(text) if _needs_quotes(text) else text


def _compute_timings(context: RequestContext, now: float) -> tuple[int, int, int, int]:
    """Return milliseconds: in total, and before, during and after the upstream exchange."""
    upstream_start = context.attempts[0].started_at * 1000 if context.attempts else now * 1000
    start, upstream_end, end = (
        context.started_at * 1000,
        (context.outcome.ended_at or now) * 1000,
        now * 1000,
    )
    return (
        int(end - start),
        int(upstream_start - start),
        int(upstream_end - upstream_start),
        int(end - upstream_end),
    )


def _get_first_token_ms(context: RequestContext) -> int | None:
    """Return the TTFT of a stream. The router cannot observe that of a unary response."""
    outcome = context.outcome
    return (
        int((outcome.first_token_at - context.started_at) * 1000) if outcome.is_streamed else None
    )


def _get_queued_ms(context: RequestContext) -> int | None:
    return int(context.queue_seconds * 1000) if context.attempts or context.queue_seconds else None


def _get_detail_values(context: RequestContext) -> list[str]:
    """Return the values of `_DETAIL_FIELDS`. A line omits those that are empty or absent."""
    route, backend_type, backend = context.target.labels if context.target else ("", "", "")
    attempt = context.final_attempt
    values = [
        context.request.model[:_MAX_FIELD_LENGTH],
        route,
        backend if backend_type == "model_server" else "",
        attempt.engine.endpoint.pod.name if attempt and not attempt.backend.is_external else "",
        context.id[:_MAX_FIELD_LENGTH],
        backend_type,
        backend,
        context.upstream_model,
        str(context.outcome.status or ""),
        str(context.retry.attempt_count or ""),
        failure.kind.source if (failure := context.outcome.failure) else "",
        context.identity.tenant[:_MAX_FIELD_LENGTH],
    ]
    if (match := context.listener_match) is not None and match.listener is not None:
        is_pool = backend_type == "inference_pool"
        rule = match.rule if is_pool or context.target is None else None
        values.append(str(match.listener.id.gateway))
        values += (str(rule.owner) if rule else "", backend if is_pool else "")
    return values


def _format_json_line(
    context: RequestContext, timestamp: str, timings: tuple[int, int, int, int]
) -> str:
    request = context.request
    entry: dict[str, object] = {
        "timestamp": timestamp,
        "method": request.method,
        "path": request.path[:_MAX_FIELD_LENGTH],
        "protocol": f"HTTP/{request.version[0]}.{request.version[1]}",
        "status_code": context.status,
        "model_name": "",
    }
    if failure := context.outcome.failure:
        entry["error"] = {"type": failure.error_type, "message": failure.message}
    for name, value in zip(_DETAIL_FIELDS, _get_detail_values(context), strict=False):
        if value:
            entry[name] = int(value) if name in _NUMERIC_FIELDS else value
    if context.retry.attempt_count > 1:
        entry["attempts"] = list(map(describe_attempt, context.attempts))
    if usage := context.billed_usage:
        entry["input_tokens"], entry["output_tokens"] = usage.input_tokens, usage.output_tokens
    entry.update(zip(_TIMING_FIELDS, timings, strict=True))
    if (prefill := context.prefill) is not None:
        entry["prefill_pod"] = prefill.engine.endpoint.pod.name
    if context.final_attempt is not None and context.final_attempt.upstream_request_id:
        entry["upstream_request_id"] = context.final_attempt.upstream_request_id[:_MAX_FIELD_LENGTH]
    if (queued := _get_queued_ms(context)) is not None:
        entry["queued_ms"] = queued
    if (first_token := _get_first_token_ms(context)) is not None:
        entry["first_token_ms"] = first_token
    if (cached := context.cached_tokens) is not None:
        entry["cached_tokens"] = cached
    return json.dumps(entry, separators=(",", ":")) + "\n"


@lru_cache(maxsize=1024)
def _format_detail_pairs(*values: str) -> tuple[str, str]:
    """Return the text before and after the request id. Many requests share it, so it is cached."""
    pairs = [
        value and f" {name}={_quote_if_needed(value)}"
        for name, value in zip(_DETAIL_FIELDS, values, strict=False)
    ]
    return "".join(pairs[:_REQUEST_ID_INDEX]), "".join(pairs[_REQUEST_ID_INDEX:])


def _format_text_line(
    context: RequestContext, timestamp: str, timings: tuple[int, int, int, int]
) -> str:
    request, version = context.request, context.request.version
    path = request.path[:_MAX_FIELD_LENGTH]
    if _needs_quotes(path):
        path = json.dumps(path)[1:-1].replace(" ", "%20")
    line = (
        f'[{timestamp}] "{request.method} {path} HTTP/{version[0]}.{version[1]}" {context.status}'
    )
    if failure := context.outcome.failure:
        line += f" error={failure.error_type}:{json.dumps(failure.message)}"
    values = _get_detail_values(context)
    request_id, values[_REQUEST_ID_INDEX] = values[_REQUEST_ID_INDEX], ""
    before_id, after_id = _format_detail_pairs(*values)
    line += f"{before_id} request_id={_quote_if_needed(request_id)}{after_id}"
    if context.retry.attempt_count > 1:
        attempts = (
            _ATTEMPT_FORMAT.format_map({"pod": "-"} | describe_attempt(attempt))
            for attempt in context.attempts
        )
        line += f" attempts={json.dumps('; '.join(attempts))}"
    # Parsers expect `tokens` and `timings` last, and may match any name with those suffixes.
    if (prefill := context.prefill) is not None:
        line += f" prefill_pod={_quote_if_needed(prefill.engine.endpoint.pod.name)}"
    if context.final_attempt is not None and context.final_attempt.upstream_request_id:
        upstream_id = context.final_attempt.upstream_request_id[:_MAX_FIELD_LENGTH]
        line += f" upstream_request_id={_quote_if_needed(upstream_id)}"
    if (queued := _get_queued_ms(context)) is not None:
        line += f" queued={queued}ms"
    if (first_token := _get_first_token_ms(context)) is not None:
        line += f" first_token={first_token}ms"
    if (cached := context.cached_tokens) is not None:
        line += f" cached={cached}"
    if usage := context.billed_usage:
        line += f" tokens={usage.input_tokens}/{usage.output_tokens}"
    total, before, upstream, after = timings
    return f"{line} timings={total}ms({before}+{upstream}+{after})\n"
