"""Handles a request from its headers to its response, executing the director's decisions."""

import asyncio
import logging
from dataclasses import dataclass

from router.context import RequestContext, UpstreamErrorResponse
from router.net.server.body_reader import BodyReader
from router.net.server.http_request import HttpRequest
from router.net.server.response_writer import ResponseWriter
from router.pipeline.director import AdmissionTrace, Director
from router.pipeline.gateway import start_attempt_timer
from router.policy.auth.authenticator import Authenticator
from router.protocol.apis import MODELS, STORED_RESPONSE, get_api
from router.protocol.errors import JSON_CONTENT_TYPE_HEADER, RouterError
from router.protocol.events import parse_error
from router.protocol.request import Request
from router.proxy.gateway import GatewayServer
from router.proxy.keep_alive import KeepAlive, StreamState
from router.proxy.prefill_decode.sender import DisaggregatedSender
from router.proxy.send import AttemptSender
from router.routing.model_list import ModelListBuilder

log = logging.getLogger(__name__)


@dataclass
class RequestHandler:
    model_list: ModelListBuilder
    authenticator: Authenticator
    body_reader: BodyReader
    director: Director
    sender: AttemptSender
    disaggregated_sender: DisaggregatedSender
    keep_alive: KeepAlive
    gateways: GatewayServer | None = None
    is_loaded: bool = False
    """Before the routes are loaded, a 404 could be wrong."""

    async def admit_head(
        self, context: RequestContext, trace: AdmissionTrace | None = None
    ) -> bool:
        """Authenticate and check the path. Return False for a model listing, which is local."""
        request = context.request
        if not self.is_loaded:
            raise RouterError(503, "not_ready", "routes are still loading", error_type="not_ready")
        if self.authenticator.enabled and not (trace is not None and trace.skips_authentication):
            await self.authenticator.authenticate_request(context)
        if request.api is MODELS and request.method in ("GET", "HEAD"):
            return False
        if trace is None:
            self.director.request_filter.check_path(request)
        else:
            request.check_routable()  # `check_path` would also report the path in `status`.
        return True

    async def _serve(
        self, context: RequestContext, http: HttpRequest, writer: ResponseWriter
    ) -> None:
        request, director = context.request, self.director
        if not await self.admit_head(context):
            model_list = self.model_list.build_response(
                request.path, context.identity.can_use_model, context.listener_match
            )
            writer.send_response(
                200, JSON_CONTENT_TYPE_HEADER + context.response_headers, model_list
            )
            return
        if request.api is not STORED_RESPONSE:
            tenant = request.tenant = context.identity.tenant
            if tenant and request.api.runs_model and not http.content.is_eof():
                director.limits.check_upload(
                    context, self.body_reader.budget.get_upload_count(tenant)
                )
            await self.body_reader.read_body(request, http.content, writer)
        if request.stream:
            self.keep_alive.streams[writer] = StreamState(context)
        await director.admit_request(context)
        while attempt := await director.get_next_attempt(context):
            if context.listener_match is not None:
                start_attempt_timer(context.listener_match, attempt)
            if attempt.binding.role == "prefill":
                await self.disaggregated_sender.send_request(context, attempt, writer)
            else:
                await self.sender.send(context, attempt, attempt.encode_body(request), writer)
            if context.outcome.failure is None:
                return

    async def handle_request(self, http: HttpRequest, writer: ResponseWriter) -> None:
        path, director = http.path, self.director
        api = get_api(path)
        request = Request(
            http.method, path, api, http.headers, http.raw_path, http.raw_headers, http.version
        )
        context = director.begin_request(request)
        try:
            if self.gateways is None or not self.is_loaded:
                await self._serve(context, http, writer)
            else:
                await self.gateways.serve(context, http, writer, self._serve)
        except RouterError as rejection:
            director.fail_request(context, rejection)
        except (asyncio.CancelledError, Exception) as error:
            is_cancelled = isinstance(error, asyncio.CancelledError)
            if not (is_cancelled or writer.is_client_disconnected):
                log.exception("request %r failed inside the router", context.id)
            if not writer.is_finished:
                director.fail_request(
                    context,
                    None if writer.is_client_disconnected else _build_internal_error(is_cancelled),
                )
            if is_cancelled:
                raise
        finally:
            if context.outcome.failure and not writer.is_finished:
                _send_error_response(context, context.outcome.failure.client_error, writer)
            if request.stream:
                self.keep_alive.streams.pop(writer, None)
            self.body_reader.release_memory(request)
            director.end_request(context, writer.status)


def _build_internal_error(is_cancelled: bool) -> RouterError:
    if is_cancelled:
        message = "the router shut down before this request had finished"
        return RouterError(503, "shutting_down", message, error_type="shutdown")
    message = "the router failed; its log has the cause"
    return RouterError(500, "internal_error", message, error_type="internal")


def _send_error_response(
    context: RequestContext,
    error: RouterError | UpstreamErrorResponse | None,
    writer: ResponseWriter,
) -> None:
    """Send `error` as a response or as an event, or abort if neither is possible."""
    dialect = context.request.api.dialect
    if error is None or (writer.status and not writer.is_event_stream_open):
        writer.abort_response()
    elif isinstance(error, RouterError) and writer.is_event_stream_open:
        writer.end_response(error.encode_event(dialect))
    elif isinstance(error, RouterError):
        writer.send_response(
            error.status, error.headers + context.response_headers, error.encode_body(dialect)
        )
    elif writer.is_event_stream_open:
        writer.end_response(
            error.body if error.status < 300 else _to_router_error(error).encode_event(dialect)
        )
    else:
        writer.send_response(error.status, error.headers, error.body)


def _to_router_error(response: UpstreamErrorResponse) -> RouterError:
    event = parse_error(response.body)
    message = (event and event.message) or f"upstream error: HTTP {response.status}"
    return RouterError(response.status, "upstream_error", message, error_type="upstream_response")
