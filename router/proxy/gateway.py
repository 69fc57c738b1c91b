"""Serves Gateway listeners: their ports and TLS, redirects, and HTTPRoute timeouts."""

import asyncio
import os
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from weakref import WeakKeyDictionary

from datastore.gateway.gateway import GATEWAY
from datastore.store import Store
from router.context import RequestContext
from router.net.server.acceptor import Acceptor
from router.net.server.http_request import HttpRequest
from router.net.server.http_server import HttpServer
from router.net.server.response_writer import ResponseWriter
from router.pipeline.gateway import apply_response_edit, match_listener
from router.protocol.errors import RouterError
from router.routing.gateway import MAIN_PORT, GatewayTable, get_request_hostname

_ServeFunction = Callable[[RequestContext, HttpRequest, ResponseWriter], Awaitable[None]]
_TlsConnection = ssl.SSLObject | ssl.SSLSocket


class GatewayServer:
    def __init__(self, store: Store, listener: HttpServer, own_port: int) -> None:
        self.table = GatewayTable(store)
        self._listener = listener
        self.main_port = own_port
        self._acceptors: dict[int, Acceptor] = {}
        self._server_names: WeakKeyDictionary[_TlsConnection, str] = WeakKeyDictionary()
        store.get_objects(GATEWAY).on_change(lambda *_: self._sync_ports())

    def open_port(self, port: int) -> str:
        """Listen on `port`, and return an error message or "". Store its listener right after."""
        if port != self.main_port and port not in self._acceptors:
            try:
                self._acceptors[port] = self._listener.open_port(port)
            except OSError as error:
                return f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}"
        return ""

    async def serve(
        self,
        context: RequestContext,
        http: HttpRequest,
        writer: ResponseWriter,
        next_handler: _ServeFunction,
    ) -> None:
        request, connection = context.request, writer.connection
        tls = connection.ssl_context and http.connection.transport.get_extra_info("ssl_object")
        name = self._server_names.get(tls, "") if tls and connection.port != MAIN_PORT else None
        listener_match = context.listener_match = match_listener(
            request, self.table, connection.port, name
        )
        if (rule := listener_match.rule) is None:
            await next_handler(context, http, writer)
        elif rule.redirect is not None:
            scheme, port = "https" if tls else "http", connection.port or self.main_port
            location = rule.build_redirect_location(
                request, scheme, get_request_hostname(request), port
            )
            context.add_response_headers(
                b"Location: %b\r\n" % location.encode(errors="surrogateescape")
            )
            apply_response_edit(context, rule)
            writer.send_response(rule.redirect.status_code, context.response_headers, b"")
        elif not (rule.request_timeout or rule.attempt_timeout):
            await next_handler(context, http, writer)
        else:
            try:
                async with asyncio.timeout(None) as listener_match.deadline:
                    await next_handler(context, http, writer)
            except TimeoutError:
                if not writer.is_finished:
                    message = f"the request exceeded a timeout of HTTPRoute {rule.owner}"
                    raise RouterError(
                        504, "route_timeout", message, error_type="route_timeout"
                    ) from None
            finally:
                listener_match.deadline = None
                if listener_match.attempt_timer is not None:
                    listener_match.attempt_timer.cancel()
                    listener_match.attempt_timer = None

    def _sync_ports(self) -> None:
        for port, acceptor in list(self._acceptors.items()):
            listeners = self.table.listeners.get(port, {}).values()
            if not listeners:
                self._listener.close_port(port)
                del self._acceptors[port]
            elif not any(listener.certificate for listener in listeners):
                acceptor.tls = None
            elif acceptor.tls is None:
                acceptor.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                acceptor.tls.sni_callback = partial(self._select_certificate, port)

    def _select_certificate(
        self, port: int, connection: _TlsConnection, name: str | None, _: object
    ) -> int | None:
        """Use the current certificate in each handshake, so a rotation closes no connection."""
        name = self._server_names[connection] = (name or "").lower()
        listener = self.table.find_listener(port, name)
        if listener is None or listener.certificate is None:
            return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
        connection.context = listener.certificate
        return None
