"""Sends one attempt to a pod or a provider. This is the only module that classifies its outcome."""

import asyncio
from asyncio import CancelledError
from collections.abc import Callable
from dataclasses import dataclass, replace

from router.context import (
    Attempt,
    Failure,
    FailureKind,
    Outcome,
    RequestContext,
    UpstreamErrorResponse,
)
from router.net.client.response import (
    ConnectError,
    LocalAddressError,
    ResourceExhaustedError,
    UpstreamError,
)
from router.net.client.server_pool import LimitedHostPool
from router.net.server.body_reader import BodyReader
from router.net.server.response_writer import ResponseWriter
from router.pipeline.director import Director
from router.protocol.apis import OTHER
from router.protocol.body import BodyParts
from router.protocol.causes import Cause, Reason
from router.protocol.errors import RouterError, clear_traceback, quote_truncated
from router.proxy.relay import ErrorResponseError, RedirectError, Relay
from router.setup_problems import SetupProblems


@dataclass
class AttemptSender:
    director: Director
    body_reader: BodyReader
    problems: SetupProblems
    restores_model_name: bool

    async def send(
        self,
        context: RequestContext,
        attempt: Attempt,
        body: BodyParts,
        destination: ResponseWriter | Callable[[bytes], object],
        extra_headers: bytes = b"",
    ) -> Outcome:
        """Send the attempt. `destination` is the client, or a callback for the whole body.

        The callback may reject the body by raising `UpstreamError`.
        """
        request, backend = context.request, attempt.backend
        relay = Relay(context, attempt, self.director, self.body_reader, self.restores_model_name)
        failure, task = None, asyncio.current_task()
        assert task is not None
        attempt.cancel_callback = task.cancel
        if backend.timeout:
            relay.start_timer(backend.timeout)
        limited_host: LimitedHostPool | None = None
        try:
            path, headers = backend.build_request_head(request, attempt.engine)
            host_pool, headers = attempt.engine.connection_pool, headers + extra_headers
            if backend.pool is not None and (host := backend.pool.hosts.get(host_pool)):
                await host.connection_slots.acquire()
                limited_host, host_pool = host, host.pool
            method, host_header = request.method, request.host_header
            with await host_pool.send_request(method, path, headers, body, host_header) as response:
                body.clear()  # A long stream must not keep its request in memory.
                attempt.cancel_callback = response.abort
                await relay.run(response, destination)
        except UpstreamError as error:
            failure = _build_failure(context, attempt, clear_traceback(error))
            if isinstance(error, LocalAddressError):
                self.problems.report_event(backend.key, f"{attempt.target}: {error}.")
        except BaseException as exception:
            if (
                not (isinstance(exception, CancelledError) and attempt.interruption)
                or task.uncancel()
            ):
                failure = Failure(FailureKind.CANCELLED, Cause(Reason.CANCELLED))
                raise
            failure = _build_local_failure(context, attempt, *attempt.interruption)
        finally:
            if limited_host is not None:
                limited_host.connection_slots.release()
            if relay.timer is not None:
                relay.timer.cancel()
            body.clear()
            attempt.cancel_callback, first_token_at = None, attempt.first_token_at
            usage = relay.get_usage(is_complete=failure is None) if first_token_at else None
            outcome = Outcome(
                failure, usage, relay.status, relay.streamed, first_token_at, self.director.clock()
            )
            self.director.finish_attempt(context, attempt, outcome)
        return outcome


def _build_failure(context: RequestContext, attempt: Attempt, error: UpstreamError) -> Failure:
    if isinstance(error, RedirectError):
        message = f"{attempt.target}: {error}"
        client_error = RouterError(
            502, "upstream_redirect", message, error_type="upstream_response"
        )
        return Failure(FailureKind.CLIENT_ERROR, error.cause, client_error)
    if attempt.interruption and not isinstance(error, ErrorResponseError):
        return _build_local_failure(context, attempt, *attempt.interruption)
    cause = error.cause
    if isinstance(cause.detail, str):
        detail = attempt.backend.redact(cause.detail.encode(errors="replace"))
        cause = Cause(cause.reason, detail.decode(errors="replace"))
    kind = FailureKind.UNREACHABLE if isinstance(error, ConnectError) else FailureKind.RESET
    if isinstance(error, ErrorResponseError):
        kind = _classify_error_status(context, attempt, error.status, error.error_response)
        if kind is FailureKind.MISSING_MODEL and attempt.backend.has_lost_adapter(attempt.model):
            message = (
                f"no ready pod of {attempt.target} has adapter {quote_truncated(attempt.model)} now"
            )
            return Failure(
                kind,
                cause,
                RouterError(503, "adapter_not_loaded", message, error_type="pod_discovery"),
            )
        if kind is FailureKind.CLIENT_ERROR or (error.error_response and not attempt.is_committed):
            return Failure(kind, cause, error.error_response)
    elif isinstance(error, ResourceExhaustedError):
        kind = FailureKind.RESOURCE_EXHAUSTED
    failure = _build_local_failure(context, attempt, kind, cause)
    is_error_event = isinstance(error, ErrorResponseError) or (
        attempt.transcript and attempt.transcript.interruption_reason
    )
    return replace(failure, is_error_event=True) if is_error_event else failure


def _build_local_failure(
    context: RequestContext, attempt: Attempt, kind: FailureKind, cause: Cause
) -> Failure:
    """Build a failure with the router's own error, as there is no upstream error to relay."""
    if kind is FailureKind.CANCELLED:
        return Failure(kind, cause)
    if attempt.is_committed:
        message = f"stream interrupted: {cause}"
        error = RouterError(502, "stream_interrupted", message, error_type="response_forwarding")
        return Failure(FailureKind.STREAM_INTERRUPTED, cause, error)
    status, code = {
        FailureKind.RESOURCE_EXHAUSTED: (503, "router_overloaded"),
        FailureKind.TIMEOUT: (504, "upstream_timeout"),
        FailureKind.STALLED: (504, "upstream_timeout"),
    }.get(kind, (502, "upstream_unreachable"))
    if attempt.backend.is_external:
        message, error_type = f"{attempt.target}: {cause}", "upstream_transport"
    else:
        message = (
            f"{attempt.target} failed {context.retry.attempt_count} attempt(s); last error: {cause}"
        )
        error_type = "proxy"
    return Failure(kind, cause, RouterError(status, code, message, error_type=error_type))


def _classify_error_status(
    context: RequestContext,
    attempt: Attempt,
    status: int,
    error_response: UpstreamErrorResponse | None,
) -> FailureKind:
    if status in (429, 503, 529):
        return FailureKind.OVERLOADED
    if status >= 500 and status != 501:  # vLLM's status for an unsupported operation.
        return FailureKind.SERVER_ERROR
    if status in (401, 402, 403) and context.target and context.target.is_external:
        return FailureKind.SERVER_ERROR  # The account is the router's, so this is no client error.
    if status == 401 and b"authorization" in context.request.dropped_headers:
        return FailureKind.SERVER_ERROR  # The pod got the router's key, not the client's.
    # Engines also respond with 404 for an unknown path or an unknown stored response.
    request = context.request
    if (
        status == 404
        and error_response
        and request.api is not OTHER
        and not request.references_stored_response
    ):
        body_start = error_response.body[:4096].lower()
        if not request.is_model_unlisted and any(
            word in body_start for word in (b"model", b"adapter", b"lora")
        ):
            return FailureKind.MISSING_MODEL
        if attempt.engine.inventory.models is None and not attempt.backend.is_external:
            return FailureKind.MISSING_MODEL  # It may be a follower, which has no API at all.
    profile = attempt.backend.get_profile(attempt.engine)
    is_adapter = attempt.target.is_adapter(request)
    if (
        error_response
        and is_adapter
        and profile.is_missing_adapter(status, error_response.body[:4096])
    ):
        return FailureKind.MISSING_MODEL
    return FailureKind.CLIENT_ERROR
