"""One OpenTelemetry span for each request, sent over OTLP/HTTP. Needs the `tracing` extra.

The router's span replaces the caller's in `traceparent`, so an engine's spans become its children.
The SDK reads its own OTEL_* variables, and exports from a thread.
"""

import asyncio
import threading
import time
from functools import partial

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from datastore.text import escape_unprintable
from router.clock import Clock
from router.context import FailureKind, RequestContext
from router.telemetry.attempts import describe_attempt

_FLUSH_TIMEOUT = 3
_MAX_ATTRIBUTE_LENGTH = 256


class Tracing:
    def __init__(self, endpoint: str, clock: Clock) -> None:
        self._clock = clock
        resource = Resource.create({"service.name": "inferlane"})
        resource = resource.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("inferlane")
        self._propagator = TraceContextTextMapPropagator()

    def add_response_headers(self, context: RequestContext) -> None:
        request = context.request
        parent = self._propagator.extract(request.headers)
        span = self._tracer.start_span(
            f"{request.method} {request.api.label}", parent, SpanKind.SERVER
        )
        ids = span.get_span_context()
        request.dropped_headers |= {b"traceparent"}
        fields = ids.trace_id, ids.span_id, ids.trace_flags
        request.added_headers += b"traceparent: 00-%032x-%016x-%02x\r\n" % fields
        if span.is_recording():
            context.on_end.append(partial(_end_span, span, self._clock))

    async def run(self) -> None:
        """Flush the remaining spans when cancelled, for at most `_FLUSH_TIMEOUT` seconds."""
        try:
            await asyncio.Future()
        finally:
            flush_thread = threading.Thread(target=self._provider.shutdown, daemon=True)
            flush_thread.start()
            await asyncio.to_thread(flush_thread.join, _FLUSH_TIMEOUT)


def _end_span(span: Span, clock: Clock, context: RequestContext) -> None:
    outcome, failure = context.outcome, context.outcome.failure
    route, _, backend = context.target.labels if context.target else ("", "", "")
    text_attributes = {
        "http.request.method": context.request.method,
        "http.route": context.request.api.label,
        "error.type": failure.error_type if failure else "",
        "gen_ai.request.model": context.request.model,
        "inferlane.request_id": context.id,
        "inferlane.route": route,
        "inferlane.backend": backend,
        "inferlane.pod": context.pod,
    }
    # Client text may contain lone surrogates, and one such span would fail the whole batch.
    span.set_attributes(
        {
            name: escape_unprintable(text[:_MAX_ATTRIBUTE_LENGTH])
            for name, text in text_attributes.items()
            if text
        }
    )
    span.set_attribute("http.response.status_code", context.status)
    span.set_attribute("inferlane.attempts", context.retry.attempt_count)
    if usage := context.billed_usage:
        span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
        span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
    epoch = time.time() - clock()
    dispatched_at = context.attempts[0].started_at if context.attempts else 0.0
    for name, event_time in (("dispatched", dispatched_at), ("first byte", outcome.first_token_at)):
        if event_time:
            span.add_event(name, timestamp=int((epoch + event_time) * 1e9))
    for attempt in context.attempts:
        attributes = {
            f"inferlane.{name}": value for name, value in describe_attempt(attempt).items()
        }
        span.add_event("attempt", attributes, int((epoch + attempt.started_at) * 1e9))
    # A 4xx is a client error. An interrupted stream has status 200 and is a server error.
    if failure and failure.kind is not FailureKind.CLIENT_ERROR and not 400 <= context.status < 500:
        span.set_status(StatusCode.ERROR, escape_unprintable(failure.message))
    span.end()
