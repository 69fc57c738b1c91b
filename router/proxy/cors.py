"""Lets pages on the allowed origins call the router from a browser."""

from collections.abc import Collection

from router.context import RequestContext
from router.net.server.http_request import HttpRequest
from router.net.server.http_server import HttpHandler
from router.net.server.response_writer import ResponseWriter
from router.protocol.apis import ApiDialect
from router.protocol.errors import RouterError, quote_truncated

_VARY = b"vary: Origin\r\n"
_PREFLIGHT_HEADERS = (
    b"access-control-allow-methods: GET, POST, DELETE\r\naccess-control-max-age: 600\r\n"
)
# Engines allow every origin by default.
_UPSTREAM_CORS_HEADERS = frozenset(
    b"access-control-" + name for name in (b"allow-origin", b"allow-credentials", b"expose-headers")
)


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._allow_headers = {
            o: b"access-control-allow-origin: %b\r\n" % o.encode() for o in origins
        }

    def wrap_handler(self, handler: HttpHandler) -> HttpHandler:
        """Handle preflight requests before `handler`, since they carry no credentials."""

        async def handle(http: HttpRequest, writer: ResponseWriter) -> None:
            if http.method == "OPTIONS" and "Access-Control-Request-Method" in http.headers:
                self._respond_to_preflight(http, writer)
            else:
                await handler(http, writer)

        return handle

    def add_response_headers(self, context: RequestContext) -> None:
        context.add_response_headers(_VARY)
        if allow_header := self._get_allow_header(context.request.headers.get("Origin", "")):
            context.add_response_headers(allow_header + b"access-control-expose-headers: *\r\n")
        context.drop_upstream_headers(_UPSTREAM_CORS_HEADERS)

    def _get_allow_header(self, origin: str) -> bytes | None:
        return self._allow_headers.get(origin) or self._allow_headers.get("*")

    def _respond_to_preflight(self, http: HttpRequest, writer: ResponseWriter) -> None:
        origin = http.headers.get("Origin", "")
        if allow_header := self._get_allow_header(origin):
            requested_headers = http.headers.get("Access-Control-Request-Headers", "")
            echo = b"access-control-allow-headers: %b\r\n" % requested_headers.encode(
                errors="surrogateescape"
            )
            writer.send_response(204, allow_header + echo + _PREFLIGHT_HEADERS + _VARY, b"")
        else:
            message = f"the origin {quote_truncated(origin)} is not in --cors-allow-origin"
            error = RouterError(403, "origin_not_allowed", message, error_type="authorization")
            writer.send_response(403, error.headers + _VARY, error.encode_body(ApiDialect.OPENAI))
