"""Relays one upstream response to the client.

Nothing is written before a token or a complete JSON response, so until then the request can be
retried. After that, the upstream socket's callback writes to the client's socket, and the request's
task only waits for the end.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Final

from router.context import Attempt, FailureKind, RequestContext, UpstreamErrorResponse
from router.net.client.response import UpstreamError, UpstreamResponse
from router.net.server.body_reader import BodyReader
from router.net.server.response_writer import ResponseWriter
from router.pipeline.director import Director
from router.protocol.causes import Cause, Reason
from router.protocol.events import ErrorEvent, find_response_failure
from router.protocol.headers import encode_forwarded_headers
from router.protocol.model_name import ModelNameRewriter
from router.protocol.prompt import BYTES_PER_TOKEN
from router.protocol.usage import Usage, UsageReader, UsageScanner, set_cached_tokens
from router.proxy.event_stream import EventStream

_MAX_BUFFERED_SIZE: Final = 1 << 20
"""A JSON response is buffered up to this size."""
_MAX_PREFILL_RESPONSE_SIZE: Final = 16 << 20
_BODY_TIMEOUT: Final = 5.0


class ErrorResponseError(UpstreamError):
    """An error status or error event. `error_response` is what to relay, if anything."""

    def __init__(
        self, status_or_event: int | ErrorEvent, error_response: UpstreamErrorResponse | None
    ) -> None:
        if isinstance(status_or_event, int):
            self.status, cause = status_or_event, Cause(Reason.HTTP_STATUS, status_or_event)
        else:
            self.status = status_or_event.status
            cause = (
                Cause(Reason.GENERATION_ABORTED)
                if status_or_event.is_abort
                else Cause(Reason.ERROR_EVENT, status_or_event.status)
            )
        super().__init__(cause)
        self.error_response = error_response


class RedirectError(UpstreamError):
    pass


class _ChunkRelay:
    """Relays a response that is not buffered: audio, or a large document."""

    def __init__(
        self,
        writer: ResponseWriter,
        usage_reader: UsageReader | None,
        name_rewriter: ModelNameRewriter | None,
    ) -> None:
        self._writer = writer
        self._scanner = UsageScanner(usage_reader) if usage_reader else None
        self._name_rewriter = name_rewriter
        self._has_new_data = False

    def forward_chunk(self, data: bytes) -> None:
        self._writer.write_body(
            self._name_rewriter.rewrite_chunk(data) if self._name_rewriter else data
        )
        self._has_new_data = True
        if self._scanner:
            self._scanner.feed(data)

    def is_progressing(self) -> bool:
        """Return whether data arrived since the last call, or the client applies backpressure."""
        has_new_data, self._has_new_data = self._has_new_data, False
        return has_new_data or self._writer.connection.writing_paused


class Relay:
    def __init__(
        self,
        context: RequestContext,
        attempt: Attempt,
        director: Director,
        body_reader: BodyReader,
        restores_model_name: bool,
    ) -> None:
        self._context = context
        self._attempt = attempt
        self._director = director
        self._body_reader = body_reader
        self._restores_model_name = restores_model_name
        self._usage_reader = UsageReader()
        self._stream: EventStream | None = None
        self._chunk_relay: _ChunkRelay | None = None
        self.status = 0
        self.streamed = False
        self.timer: asyncio.TimerHandle | None = None

    def start_timer(self, seconds: float) -> None:
        """Time out the first event or audio chunk, or a whole JSON response."""
        self.timer = asyncio.get_running_loop().call_later(seconds, self._on_timeout, seconds)

    async def run(
        self, response: UpstreamResponse, destination: ResponseWriter | Callable[[bytes], object]
    ) -> None:
        """Relay `response`. Raise `UpstreamError` unless it is complete and successful."""
        self.status = status = response.head.status
        attempt = self._attempt
        if attempt.backend.is_external:
            upstream_id = response.head.get_header(b"x-request-id") or response.head.get_header(
                b"request-id"
            )
            attempt.upstream_request_id = attempt.backend.redact(upstream_id).decode("latin-1")
        if 300 <= status < 400 and status != 304:
            raise RedirectError(Cause(Reason.REDIRECT, status))
        # A pod's 400 can quote all of a large request, and no other pod would do better.
        if status >= 300 and (
            callable(destination)
            or status >= 500
            or status in (401, 404, 429)
            or self._attempt.backend.is_external
            or self._may_be_missing_adapter(response)
        ):
            body = await response.read_body(_MAX_BUFFERED_SIZE, _BODY_TIMEOUT)
            raise ErrorResponseError(status, self._build_error_response(response, body))
        if callable(destination):
            destination(body := await response.read_body(_MAX_PREFILL_RESPONSE_SIZE, _BODY_TIMEOUT))
            self._usage_reader.read_document(body)
            self._record_first_token(body)
            return
        content_type = response.head.get_header(b"content-type").lower()
        # Some servers label the JSON of a 400 as the stream that it would have been.
        if status < 300 and content_type.startswith(b"text/event-stream"):
            await self._relay_events(response, destination)
        else:
            await self._relay_body(response, destination, b"json" in content_type)
        if status >= 300:
            raise ErrorResponseError(status, None)

    def get_usage(self, *, is_complete: bool) -> Usage:
        usage = (
            self._stream.get_usage(is_complete=is_complete)
            if self._stream
            else self._usage_reader.usage
        )
        if usage is None:
            return Usage(self._context.request.estimated_input_tokens, 0, 0)
        if usage.input_tokens:
            return usage
        return Usage(self._context.request.estimated_input_tokens, usage.output_tokens, 0)

    async def _relay_events(self, response: UpstreamResponse, writer: ResponseWriter) -> None:
        attempt = self._attempt
        stream = self._stream = EventStream(
            self._context.request,
            attempt,
            response,
            writer,
            self._body_reader,
            self._usage_reader,
            self._director.clock,
        )
        if self._restores_model_name:
            stream.restore_model_name()
        first_data = await stream.read_until_first_token()
        if error := stream.scanner.error:
            error_response = self._build_error_response(response, first_data)._replace(
                event_status=error.status
            )
            raise ErrorResponseError(error, None if error.is_abort else error_response)
        self._commit_response(first_data, is_open_ended=True)
        self.streamed, attempt.client = True, writer.connection
        writer.send_events(self._build_response_headers(response), first_data, self.status)
        first_data = b""
        if error := await stream.relay_remaining_events():
            raise ErrorResponseError(error, None)

    async def _relay_body(
        self, response: UpstreamResponse, writer: ResponseWriter, is_json: bool
    ) -> None:
        body, usage_reader = await response.read_available(), self._usage_reader
        if is_json and not response.is_complete:
            buffered = bytearray(body)
            while len(buffered) < _MAX_BUFFERED_SIZE and (data := await response.read_available()):
                buffered += data
            body = bytes(buffered)
        if self.status in (400, 422):
            self._director.request_filter.check_rejection(self._context.request, body)
        if writer.is_event_stream_open and self.status >= 300:
            raise ErrorResponseError(self.status, self._build_error_response(response, body))
        if writer.is_event_stream_open:
            raise UpstreamError(Cause(Reason.NOT_A_STREAM))
        if self.status < 300:
            api = self._context.request.api
            if is_json and response.is_complete and api.runs_model:
                if not body and api.generates_tokens:
                    raise UpstreamError(Cause(Reason.EMPTY_RESPONSE))
                if error := find_response_failure(body, api.dialect):
                    error_response = self._build_error_response(response, body)._replace(
                        status=error.status
                    )
                    raise ErrorResponseError(error, None if error.is_abort else error_response)
            self._commit_response(body, is_open_ended=not is_json)
        restores_name = self._restores_model_name and is_json and self.status < 300
        name_rewriter = ModelNameRewriter(self._context.request.model) if restores_name else None
        if response.is_complete:
            if is_json:
                usage_reader.read_document(body)
            if self._context.request.api.accepts_audio and self.status < 300:
                usage_reader.read_transcription(body, BYTES_PER_TOKEN)
            if (cached := self._attempt.cached_tokens) is not None:
                body = set_cached_tokens(body, cached)
            writer.send_response(
                self.status,
                self._build_response_headers(response),
                name_rewriter.rewrite_document(body) if name_rewriter else body,
            )
            return

        self._attempt.is_committed = True
        writer.start_response(self.status, self._build_response_headers(response), b"")
        self._chunk_relay = chunk_relay = _ChunkRelay(
            writer, usage_reader if is_json else None, name_rewriter
        )
        chunk_relay.forward_chunk(body)
        body = b""
        await writer.pipe_response(response, chunk_relay.forward_chunk)
        writer.end_response(name_rewriter.flush_tail() if name_rewriter else b"")

    def _may_be_missing_adapter(self, response: UpstreamResponse) -> bool:
        """SGLang reports a missing adapter in a short 400."""
        attempt, length = self._attempt, response.head.get_header(b"content-length")
        is_short = self.status == 400 and length.isdigit() and int(length) < _MAX_BUFFERED_SIZE
        return is_short and attempt.target.is_adapter(self._context.request)

    def _on_timeout(self, seconds: float) -> None:
        attempt = self._attempt
        if (self._chunk_relay and self._chunk_relay.is_progressing()) or self._may_be_generating():
            self.start_timer(seconds)
        else:
            reason = Reason.BODY_TIMEOUT if attempt.is_committed else Reason.RESPONSE_TIMEOUT
            attempt.interrupt(FailureKind.TIMEOUT, Cause(reason, seconds))

    def _may_be_generating(self) -> bool:
        """Return whether the stream has its first token, which the engine is holding back.

        This is false once a poll shows that the engine's counters have stopped.
        """
        attempt, engine = self._attempt, self._attempt.engine
        if engine.is_external:
            return bool(attempt.generation_started_at)
        started_at = attempt.generation_started_at or attempt.reservation.decode_started_at
        if self._stream is None or started_at == math.inf or engine.polls.is_timing_out:
            return False
        return not engine.metrics.has_token_counters or engine.metrics.updated_at <= max(
            started_at, engine.metrics.last_work_at
        )

    def _commit_response(self, first_data: bytes, *, is_open_ended: bool) -> None:
        self._attempt.is_committed = True
        if is_open_ended and self.timer is not None:
            self.timer.cancel()
        self._record_first_token(first_data)

    def _record_first_token(self, first_data: bytes) -> None:
        attempt = self._attempt
        self._director.record_first_token(self._context, attempt, first_data)
        if attempt.binding.role != "prefill" and attempt.transcript is None:
            self._body_reader.release_memory(self._context.request)  # No attempt can follow.

    def _build_response_headers(self, response: UpstreamResponse) -> bytes:
        local_headers, dropped = (
            self._context.response_headers,
            self._context.dropped_response_headers,
        )
        upstream_headers = self._attempt.backend.filter_response_headers(
            response.head.headers, local_headers
        )
        return encode_forwarded_headers(upstream_headers, dropped) + local_headers

    def _build_error_response(
        self, response: UpstreamResponse, body: bytes
    ) -> UpstreamErrorResponse:
        return UpstreamErrorResponse(
            self.status, self._build_response_headers(response), self._attempt.backend.redact(body)
        )
