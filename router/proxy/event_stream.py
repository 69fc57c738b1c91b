"""Reads one engine's event stream, and relays it to the client."""

from contextlib import suppress
from typing import Final

from router.clock import Clock
from router.context import Attempt
from router.net.client.response import UpstreamError, UpstreamResponse
from router.net.server.body_reader import BodyReader
from router.net.server.response_writer import ResponseWriter
from router.protocol.apis import ApiDialect
from router.protocol.causes import Cause, Reason
from router.protocol.errors import RouterError
from router.protocol.events import ErrorEvent, has_generation_started, has_token
from router.protocol.model_name import ModelNameRewriter
from router.protocol.output_meter import OutputMeter
from router.protocol.request import Request
from router.protocol.sse import MAX_EVENT_SIZE, EventScanner
from router.protocol.usage import Usage, UsageReader

_MAX_PREAMBLE_SIZE: Final = 1 << 20
"""The events before the first token are buffered up to this size."""
_ERROR_DRAIN_TIMEOUT: Final = 1.0
_ABORT_ERROR: Final = RouterError(
    502,
    "stream_interrupted",
    f"stream interrupted: {Cause(Reason.GENERATION_ABORTED)}",
    error_type="response_forwarding",
)
_ABORT_EVENTS: Final = {dialect: _ABORT_ERROR.encode_event(dialect) for dialect in ApiDialect}
_TEXT_OVERRIDE_RATIO: Final = 1.5
"""Unless the engine batches tokens, an event is one token until its text amounts to this many."""


class EventStream:
    """Both reading methods raise `UpstreamError` if the stream is interrupted."""

    def __init__(
        self,
        request: Request,
        attempt: Attempt,
        response: UpstreamResponse,
        writer: ResponseWriter,
        body_reader: BodyReader,
        usage_reader: UsageReader,
        clock: Clock,
    ) -> None:
        self._request = request
        self._clock = clock
        self._attempt = attempt
        self._transcript = transcript = attempt.transcript
        self._response = response
        self._writer = writer
        self._body_reader = body_reader
        self._name_rewriter: ModelNameRewriter | None = None
        hides_usage = request.stream_options is not None
        self._usage_reader = usage_reader
        self._has_multiple_sequences = (
            hides_usage or attempt.is_metered
        ) and request.has_multiple_sequences
        self.scanner = scanner = EventScanner(
            usage_reader, hides_usage, not self._has_multiple_sequences
        )
        scanner.abort_event = _ABORT_EVENTS[request.api.dialect]
        scanner.cached_tokens = attempt.cached_tokens
        if attempt.is_metered:
            scanner.meter = OutputMeter(
                clock,
                request.api,
                attempt.hides_running_usage,
                self._has_multiple_sequences,
                transcript is not None and transcript.is_continuation,
            )
        if transcript:
            transcript.start_attempt()
            self.scanner.transform_events = transcript.process_events

    def restore_model_name(self) -> None:
        self._name_rewriter = ModelNameRewriter(self._request.model)

    async def read_until_first_token(self) -> bytes:
        """Return the events up to the first token, or all if `scanner.error` comes first."""
        buffered, generates = bytearray(), self._request.api.generates_tokens
        response, scanner, transcript = self._response, self.scanner, self._transcript
        while data := await response.read_available():
            buffered += (events := self._scan_events(data))
            if scanner.error:
                with suppress(UpstreamError):
                    buffered += self._scan_events(
                        await response.read_body(_MAX_PREAMBLE_SIZE, _ERROR_DRAIN_TIMEOUT)
                    )
                return bytes(buffered)
            if transcript and transcript.interruption_reason and not has_token(events):
                raise UpstreamError(transcript.interruption_reason)
            if transcript and transcript.is_continuation and scanner.has_deferred_finish:
                return bytes(buffered)  # The transcript counts it as sent, so no retry may follow.
            if len(buffered) > _MAX_PREAMBLE_SIZE or (has_token(events) if generates else events):
                return bytes(buffered)
            if not self._attempt.generation_started_at and has_generation_started(events):
                self._attempt.generation_started_at = self._clock()
        buffered += (final_events := self._rewrite_model_name(scanner.release_deferred_event()))
        if not final_events:
            raise UpstreamError(Cause(Reason.NO_TOKEN))
        return bytes(buffered)

    async def relay_remaining_events(self) -> ErrorEvent | None:
        """Relay the events after the first token. Return the final error event, if any."""
        writer, scanner, transcript = self._writer, self.scanner, self._transcript
        scanner.progress_tracker = self._attempt.engine.activity
        writer.scanner, forward_chunk = scanner, None
        if transcript:
            transcript.has_relayed_events = True
            self._forward_events(b"")
        elif not self._name_rewriter and (write_chunk := writer.chunk_writer):
            scanner.write_chunk, forward_chunk = write_chunk, scanner.forward_chunk
        try:
            await writer.pipe_response(self._response, self._forward_events, forward_chunk)
            # Not every server ends a chat stream with `[DONE]`.
            api = self._request.api
            needs_final_event = transcript or (
                api.generates_tokens and (not api.has_opt_in_usage or scanner.is_mid_generation)
            )
            if scanner.flush() is None or needs_final_event or self._response.ends_at_close:
                raise UpstreamError(Cause(Reason.NO_FINAL_EVENT))
        except UpstreamError:
            if not (scanner.has_final_event or scanner.error or self._write_missing_end()):
                writer.write_body(self._rewrite_model_name(scanner.release_deferred_event()))
                if transcript and transcript.interruption_reason:
                    raise UpstreamError(transcript.interruption_reason) from None
                raise
        writer.end_response(
            self._rewrite_model_name(scanner.release_deferred_event()) + (scanner.flush() or b"")
        )
        return scanner.error

    def get_usage(self, *, is_complete: bool) -> Usage:
        """Return the reported usage, or else the best estimate. An `input` of 0 is unknown."""
        reported, meter, engine = self._usage_reader.usage, self.scanner.meter, self._attempt.engine
        if reported is not None and is_complete:
            if meter is not None and meter.text_event_count:
                engine.calibration.record_stream(meter.text_event_count, reported.output_tokens)
            return reported
        transcript, output = self._transcript, self.scanner.event_count
        running = meter.get_running_usage() if meter is not None else None
        if meter is not None:
            self._attempt.last_event_at = meter.last_event_at
            output = meter.text_event_count or output
            # OpenAI's tokenizers put up to three digits in a token.
            digit_count = 0 if engine.is_external else meter.digit_count
            other_bytes = meter.text_bytes - digit_count
            text_estimate = digit_count + round(other_bytes / engine.calibration.bytes_per_token)
            if text_estimate > output * (
                1.0 if engine.calibration.batches_tokens else _TEXT_OVERRIDE_RATIO
            ):
                output = text_estimate
        output += transcript.previous_output_tokens if transcript else 0
        if running is not None:
            output = max(running.output_tokens, reported.output_tokens if reported else 0)
            return Usage(running.input_tokens, output, 0)
        if reported is None:
            return Usage(0, output, 0)
        # Anthropic's streams start with a usage count, which is too low for an interrupted stream.
        output = max(reported.output_tokens, output)
        return Usage(reported.input_tokens, output, reported.cached_tokens, reported.reports_cached)

    def _scan_events(self, data: bytes) -> bytes:
        if len(self.scanner.partial_event) > MAX_EVENT_SIZE:
            self._response.abort(UpstreamError(Cause(Reason.EVENT_TOO_LARGE, MAX_EVENT_SIZE)))
        events = self._rewrite_model_name(self.scanner.feed(data))
        return self._attempt.backend.redact(events) if self.scanner.error else events

    def _rewrite_model_name(self, events: bytes) -> bytes:
        return self._name_rewriter.rewrite_events(events) if self._name_rewriter else events

    def _forward_events(self, data: bytes) -> None:
        if events := self._scan_events(data):
            self._writer.write_body(events)
        if transcript := self._transcript:
            if not (
                transcript.is_usable
                and self._body_reader.reserve_memory(self._request, transcript.size)
            ):
                transcript.disable_continuation()
                self._body_reader.release_memory(self._request)
            if transcript.interruption_reason:
                self._response.abort()

    def _write_missing_end(self) -> bool:
        """Write the final events if only they are missing, and return whether it did."""
        if not (self._transcript and (ending := self._transcript.build_final_events())):
            return False
        self.scanner.transform_events = None
        self.scanner.partial_event.clear()
        self._writer.write_body(self._scan_events(ending))
        return True
