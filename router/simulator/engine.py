"""The simulated engine's HTTP server: lifecycle, failure modes and management endpoints."""

import asyncio
import hmac
import logging
import ssl
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from http import HTTPStatus
from typing import Self, get_args

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from router.simulator.adapters import LoraAdapters
from router.simulator.connectors import create_connector
from router.simulator.inference import STREAM_KEY, InferenceHandlers, build_json_response
from router.simulator.kv_events import KvEventPublisher, bind_publisher_socket
from router.simulator.metrics import render_metrics
from router.simulator.options import EngineOptions, FailureMode
from router.simulator.request import EngineHttpError, JsonFields
from router.simulator.response_builder import Json, encode_data_event, encode_named_event

_MAX_BODY_BYTES = 256 << 20
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication",
    404: "not_found",
    429: "rate_limit",
    503: "overloaded",
}


def _is_server_error(record: logging.LogRecord) -> bool:
    """Filter out HTTP parse errors, such as those from routers that probe for gRPC."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


log = logging.getLogger(__name__)
log.addFilter(_is_server_error)


class SimulatedEngine:
    """Serves inside `async with`, or from `start` to `stop`. Port 0 takes any free port."""

    def __init__(
        self,
        options: EngineOptions,
        host: str = "127.0.0.1",
        port: int = 0,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.options = options
        self.host = host
        self.port = port
        self._tls = tls
        self._event_sockets = ExitStack()

    @property
    def url(self) -> str:
        scheme = "https" if self._tls else "http"
        return str(URL.build(scheme=scheme, host=self.host, port=self.port))

    async def start(self) -> None:
        """Listen, with an empty cache. After `stop`, this is a restart on the same port."""
        self.adapters = LoraAdapters(self.options)
        self._started_at = time.time()
        self._connector = create_connector(self.options)
        self.inference = InferenceHandlers(
            self.options, self.adapters, self._connector, self.send_event
        )
        is_sglang = self.options.flavor == "sglang"
        app = web.Application(middlewares=self.get_middlewares(), client_max_size=_MAX_BODY_BYTES)
        app.add_routes(self.inference.build_routes())
        app.add_routes(self.adapters.build_routes(self.inference.ranks))
        app.router.add_get("/health", self._handle_health)
        if self.options.flavor == "vllm":
            app.router.add_get("/health_generate", self._handle_health_generate)
        app.router.add_get("/metrics", self._handle_metrics)
        app.router.add_get("/v1/models", self._handle_models)
        app.router.add_post(
            "/flush_cache" if is_sglang else "/reset_prefix_cache", self._handle_reset_cache
        )
        app.router.add_put("/simulator/failure", self._handle_put_failure)
        self.runner = web.AppRunner(
            app,
            logger=log,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=self.options.keep_alive_seconds,
            shutdown_timeout=0.05,
        )
        await self.runner.setup()
        site = web.TCPSite(self.runner, self.host, self.port, ssl_context=self._tls, backlog=4096)
        try:
            await site.start()
            if self.options.role == "prefill":
                await self._connector.channel.start(self.host)
            if self.options.kv_events_port:
                self._start_publishers(self.options.kv_events_port)
        except OSError, ModuleNotFoundError:
            await self.runner.cleanup()
            raise
        self.port = self.runner.addresses[0][1]

    async def stop(self) -> None:
        """Stop listening, and abort in-flight requests."""
        if self.runner.server:
            await self.runner.cleanup()
            for rank in self.inference.ranks:
                rank.publisher = None
            self._event_sockets.close()
            if self.options.role == "prefill":
                await self._connector.channel.stop()

    async def set_failure(self, failure: FailureMode | None) -> None:
        """Set the failure mode, or clear it with None. Restart the engine if its port is closed."""
        if not self.runner.sites:
            await self.stop()
            await self.start()
        self.inference.set_failure(failure)
        exits = failure == "dead-core" and self.options.flavor == "sglang"
        if (exits or failure == "sigterm") and self.runner.server:
            for site in self.runner.sites:
                await site.stop()
            for connection in self.runner.server.connections:
                connection.close()  # after its current response
                if exits or not connection._request_in_progress:
                    connection.force_close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    def _start_publishers(self, port: int) -> None:
        for index, rank in enumerate(self.inference.ranks):
            send = self._event_sockets.enter_context(bind_publisher_socket(self.host, port + index))
            rank.publisher = KvEventPublisher(self.options, index, rank.batch.cache, send)

    def get_middlewares(self) -> Sequence[Middleware]:
        return [self._handle_errors]

    @web.middleware
    async def _handle_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        with suppress(ConnectionError):
            try:
                self._authenticate(request)
                return await handler(request)
            except EngineHttpError as error:
                if STREAM_KEY in request:
                    return await self._abort_stream(request, error)
                return self.build_error_response(request, error)
        return web.Response(status=499)  # The client disconnected during a write.

    async def send_event(
        self, request: web.Request, response: web.StreamResponse, event: bytes
    ) -> None:
        await response.write(event)

    def build_error_response(self, request: web.Request, error: EngineHttpError) -> web.Response:
        return build_json_response(self._build_error_body(request, error), error.status)

    async def _abort_stream(
        self, request: web.Request, error: EngineHttpError
    ) -> web.StreamResponse:
        body, is_sglang = self._build_error_body(request, error), self.options.flavor == "sglang"
        if request.path == "/v1/messages":
            await request[STREAM_KEY].write(encode_named_event("error", **body))
        elif request.path == "/v1/responses" and not is_sglang:
            request.protocol.force_close()
        else:
            if is_sglang:  # SGLang's error is flat in a body, but nested in an event.
                body = {"error": {**body, "type": HTTPStatus(error.status).name}}
            await request[STREAM_KEY].write(encode_data_event(body) + b"data: [DONE]\n\n")
        return request[STREAM_KEY]

    def _build_error_body(self, request: web.Request, error: EngineHttpError) -> Json:
        status, message = error.status, str(error)
        if request.path.startswith("/v1/messages"):
            error_type = _ANTHROPIC_ERROR_TYPES.get(
                status, "api" if status >= 500 else "invalid_request"
            )
            return {"type": "error", "error": {"type": f"{error_type}_error", "message": message}}
        error_type = HTTPStatus(status).phrase
        if status != 503:
            error_type = error_type.replace(" ", "").removesuffix("Error") + "Error"
        body: Json = {"message": message, "type": error_type, "param": error.param, "code": status}
        return {"object": "error", **body} if self.options.flavor == "sglang" else {"error": body}

    def _authenticate(self, request: web.Request) -> None:
        requires_key = request.path.startswith("/v1")
        if self.options.flavor == "sglang":
            requires_key = not request.path.startswith(("/health", "/metrics", "/simulator"))
        if (key := self.options.api_key) and requires_key:
            authorization = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(authorization, f"Bearer {key}".encode()):
                raise EngineHttpError(401, "Unauthorized")

    async def _handle_put_failure(self, request: web.Request) -> web.Response:
        failure = JsonFields.parse(await request.read()).data.get("failure")
        if failure not in (None, *get_args(FailureMode)):
            raise EngineHttpError(
                400, f"`failure` must be null or one of {get_args(FailureMode)}.", "failure"
            )
        # Respond first, because the failure may close this connection.
        response = web.Response(status=204)
        await response.prepare(request)
        await response.write_eof()
        await self.set_failure(failure)
        return response

    async def _handle_reset_cache(self, request: web.Request) -> web.Response:
        """Reset the cache unless a request is running. Only SGLang's status shows a rejection."""
        if any(rank.batch.cache.used_block_count for rank in self.inference.ranks):
            return web.Response(status=400 if self.options.flavor == "sglang" else 200)
        for rank in self.inference.ranks:
            rank.batch.cache.reset()
            rank.advance_batch()
        return web.Response()

    async def _handle_health(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self.inference.failure == "dead-core" else 200)

    async def _handle_health_generate(self, request: web.Request) -> web.Response:
        """Check health with one engine step, which `/health` does not run."""
        if self.inference.failure == "wedge":
            await asyncio.sleep(float(request.query.get("timeout_s", 20)) / self.options.speed)
        is_stopped = self.inference.failure in ("wedge", "dead-core", "sleep")
        return web.Response(status=503 if is_stopped else 200)

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        ranks, asleep = self.inference.ranks, self.inference.failure == "sleep"
        page = render_metrics(self.options, ranks, self.adapters, self._started_at, asleep)
        return web.Response(text=page)

    async def _handle_models(self, request: web.Request) -> web.Response:
        base_model = self.options.model
        models = [
            {
                "id": name,
                "object": "model",
                "created": int(self._started_at),
                "owned_by": self.options.flavor.removesuffix("-v0"),
                "root": self.adapters.paths.get(name, name),
                "parent": None if name == base_model else base_model,
                "max_model_len": self.options.max_model_len if name == base_model else None,
            }
            for name in (base_model, *sorted(self.adapters))
        ]
        return build_json_response({"object": "list", "data": models})
