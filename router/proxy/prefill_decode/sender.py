"""Sends a request to a prefill engine and a decode engine of the same group.

Each half is an attempt like any other, so retries, their budget and health apply unchanged. A retry
starts again from the prefill: a transfer can be claimed only once.
"""

import asyncio

from router.context import Attempt, FailureKind, Outcome, RequestContext
from router.engines.backend import ServerBackend
from router.metrics.families import MetricRegistry
from router.net.server.response_writer import ResponseWriter
from router.pipeline.director import Director
from router.protocol.apis import MESSAGES, RESPONSES
from router.protocol.body import BodyParts
from router.protocol.causes import Cause, Reason
from router.protocol.request import Request
from router.proxy.prefill_decode.connectors import (
    Fields,
    KvConnector,
    NixlConnector,
    build_bootstrap_fields,
)
from router.proxy.prefill_decode.mooncake import MooncakeConnector
from router.proxy.send import AttemptSender
from router.telemetry.metrics import LATENCY_BUCKETS

# SGLang responds to a prefill when its transfer is done, which can be just after a short decode.
_PREFILL_GRACE_SECONDS = 0.5
_DECODE_ONLY_FIELDS = ("stream", "stream_options", "background", "min_tokens")


class DisaggregatedSender:
    def __init__(self, director: Director, sender: AttemptSender, metrics: MetricRegistry) -> None:
        self._director = director
        self._send = sender.send
        self._durations = {
            role: metrics.add_histogram(
                f"kthena_router_request_{role}_duration_seconds",
                f"From sending the {role} of a pair to the end of its response.",
                ("model", "path", "status_code"),
                LATENCY_BUCKETS,
            )
            for role in ("prefill", "decode")
        }
        self._connectors = {"nixl": NixlConnector(), "mooncake": MooncakeConnector(director.clock)}

    async def send_request(
        self, context: RequestContext, prefill: Attempt, writer: ResponseWriter
    ) -> None:
        assert isinstance(prefill.backend, ServerBackend)
        spec = prefill.backend.server.spec
        if prefill.backend.sends_pairs_concurrently:
            await self._send_concurrently(context, prefill, writer)
        else:
            connector = self._connectors.get(spec.kv_connector.type if spec.kv_connector else "")
            await self._send_sequentially(context, prefill, writer, connector or KvConnector())

    async def _send_sequentially(
        self,
        context: RequestContext,
        prefill: Attempt,
        writer: ResponseWriter,
        connector: KvConnector,
    ) -> None:
        request, fields = context.request, dict[str, object]()
        transfer = await connector.prepare_transfer(prefill.engine)

        def on_prefill_response(response: bytes) -> None:
            fields.update(transfer.build_decode_fields(response))

        body = _build_prefill_body(request, prefill, transfer.prefill_fields)
        outcome = await self._send(
            context, prefill, body, on_prefill_response, transfer.prefill_headers
        )
        self._observe_duration(request, prefill, outcome)
        # Selected only now, so that the scheduler sees the current load and pods.
        if not outcome.failure and (
            decode := await self._director.get_decode_attempt(context, prefill)
        ):
            # The decode engine may count all transferred tokens as cached.
            decode.cached_tokens = outcome.usage.cached_tokens if outcome.usage else 0
            body = decode.encode_body(request, fields)
            self._observe_duration(request, decode, await self._send(context, decode, body, writer))

    async def _send_concurrently(
        self, context: RequestContext, prefill: Attempt, writer: ResponseWriter
    ) -> None:
        request, bootstrap_fields = context.request, build_bootstrap_fields(prefill.engine)
        decode = await self._director.get_decode_attempt(context, prefill)
        if decode is None:
            self._director.cancel_attempt(context, prefill)
            return

        async def run_prefill(body: BodyParts) -> None:
            outcome = await self._send(context, prefill, body, len)
            self._observe_duration(request, prefill, outcome)
            if outcome.failure and not decode.is_committed and not _has_timed_out(outcome):
                decode.interrupt(FailureKind.CANCELLED, Cause(Reason.PREFILL_FAILED))

        prefill_body = _build_prefill_body(request, prefill, bootstrap_fields)
        body = decode.encode_body(request, bootstrap_fields)
        async with asyncio.TaskGroup() as group:
            prefill_task = group.create_task(run_prefill(prefill_body))
            outcome = await self._send(context, decode, body, writer)
            self._observe_duration(request, decode, outcome)
            # Each waits for the other, so let both time out: either one may be at fault.
            if not outcome.failure or _has_timed_out(outcome):
                await asyncio.wait([prefill_task], timeout=_PREFILL_GRACE_SECONDS)
            prefill_task.cancel()
        self._director.cancel_attempt(context, prefill)

    def _observe_duration(self, request: Request, attempt: Attempt, outcome: Outcome) -> None:
        """As in Kthena, the status is 200 or 500. A half that is cancelled has neither."""
        if not (outcome.failure and outcome.failure.kind is FailureKind.CANCELLED):
            labels = request.model, request.api.label, "500" if outcome.failure else "200"
            seconds = outcome.ended_at - attempt.started_at
            self._durations[attempt.binding.role or ""].observe(labels, seconds)


def _has_timed_out(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.kind is FailureKind.TIMEOUT


def _must_drop_thinking(request: Request, prefill: Attempt) -> bool:
    """vLLM requires a thinking budget below `max_tokens`. The prompt is the same without it."""
    assert isinstance(prefill.backend, ServerBackend)
    thinking, engine = request.get_field("thinking"), prefill.backend.server.spec.inference_engine
    return engine == "vLLM" and isinstance(thinking, dict) and thinking.get("type") == "enabled"


def _build_prefill_body(request: Request, prefill: Attempt, fields: Fields) -> BodyParts:
    """Return the request as a unary one for one token, with a connector's `fields`."""
    overrides: dict[str, object] = {"max_tokens": 1}
    if request.api is RESPONSES:
        # Only the decode engine's response is the client's, so only that one may be stored.
        overrides = {"max_output_tokens": 1, "store": False}
    if request.get_field("max_completion_tokens") is not None:
        overrides["max_completion_tokens"] = 1
    dropped = [name for name in _DECODE_ONLY_FIELDS if name not in fields]
    if request.api is MESSAGES and _must_drop_thinking(request, prefill):
        dropped.append("thinking")
    return prefill.encode_body(request, {**overrides, **fields}, dropped)
