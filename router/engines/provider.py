"""The backend of an ExternalModelProvider: its paths, its URL and its headers.

Headers are allow-listed, because the request leaves the cluster and a client's cookies, credentials
and internal routing headers must not.
"""

import re
import ssl
from typing import Final, override
from urllib.parse import urlsplit

from datastore.provider import Provider
from datastore.server import Endpoint, EndpointBinding
from datastore.traffic_policy import RetrySpec
from router.engines.backend import Backend
from router.engines.engine import Engine
from router.net.client.host_pool import HostConnectionPool
from router.protocol.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, STORED_RESPONSE, Api
from router.protocol.errors import RouterError, quote_truncated
from router.protocol.headers import RawHeaders
from router.protocol.request import Request

_FORWARDED_HEADERS: Final = frozenset(
    {
        *(b"content-type", b"accept", b"traceparent", b"tracestate", b"baggage"),
        *(b"x-b3-traceid", b"x-b3-spanid", b"x-b3-parentspanid", b"x-b3-sampled", b"x-b3-flags"),
    }
)
_ANTHROPIC_FORWARDED_HEADERS: Final = _FORWARDED_HEADERS | {b"anthropic-version", b"anthropic-beta"}
# A provider's other response headers describe its host, or the account that all tenants share.
_RELAYED_HEADERS: Final = frozenset(
    {
        *(b"content-type", b"content-encoding", b"content-disposition", b"cache-control", b"date"),
        *(b"retry-after", b"retry-after-ms", b"x-should-retry", b"x-accel-buffering"),
    }
)
_RELAYED_PREFIXES: Final = (b"x-ratelimit-", b"anthropic-ratelimit-")
# In error messages: OpenAI's organization and project ids, and Anthropic's organization UUID.
_ACCOUNT_ID: Final = re.compile(
    rb"\b(?:org[-_]|proj_)[0-9A-Za-z]{16,}|(?:(?<=organization \()|(?<=org: ))[-0-9a-f]{36}"
)


class ProviderBackend(Backend):
    def __init__(
        self, provider: Provider, tls: ssl.SSLContext, connect_timeout: float, remote_only: bool
    ) -> None:
        super().__init__(provider.meta.key)
        # A provider bills for each attempt, and has its own failover behind its address.
        self.is_external, self.retry = True, RetrySpec()
        spec, url = provider.spec, urlsplit(provider.spec.base_url)
        endpoint = Endpoint(self.key, provider.meta.uid, url.hostname or "", url.port or 443, True)
        connection_pool = HostConnectionPool(
            endpoint.host, endpoint.port, tls, connect_timeout, None, remote_only
        )
        self.engine = Engine(endpoint, connection_pool)
        self.members = {self.engine: EndpointBinding(endpoint)}
        self.engine.is_ready, self.model = provider.can_serve, spec.model

        is_anthropic = spec.provider_type == "Anthropic"
        self._apis: tuple[Api, ...] = (
            (MESSAGES,) if is_anthropic else (CHAT, COMPLETIONS, RESPONSES, STORED_RESPONSE)
        )
        base_path = url.path.rstrip("/")
        # The vendors' SDKs differ in whether a base URL includes the version.
        has_version = base_path.endswith("/v1") if is_anthropic else bool(base_path)
        self._path_prefix = base_path if has_version else f"{base_path}/v1"

        static_headers = {
            name.lower().encode(): value.encode() for name, value in spec.headers.items()
        }
        self._overridden_headers = frozenset(static_headers)
        self._forwarded_headers = (
            _ANTHROPIC_FORWARDED_HEADERS if is_anthropic else _FORWARDED_HEADERS
        ) - self._overridden_headers
        self._credential = (provider.credential or "").encode()
        if spec.auth and (spec.auth.scheme or ("APIKey" if is_anthropic else "Bearer")) == "APIKey":
            static_headers[b"x-api-key"] = self._credential
        elif spec.auth:
            static_headers[b"authorization"] = b"Bearer " + self._credential
        self._static_header_lines = b"".join(
            b"%b: %b\r\n" % header for header in static_headers.items()
        )

    @override
    def get_rejection(self, request: Request) -> RouterError | None:
        if request.api not in self._apis:
            paths = ", ".join(api.label for api in self._apis if api is not STORED_RESPONSE)
            path = quote_truncated(request.path)
            message = f"ExternalModelProvider {self.key} serves {paths}, not {path}"
            return RouterError(400, "unsupported_path", message, error_type="request_protocol")
        if self.engine.is_ready:
            return None
        message = f"ExternalModelProvider {self.key} has no usable credential; its status says why"
        return RouterError(503, "provider_not_ready", message, error_type="provider_config")

    @override
    def build_request_head(self, request: Request, engine: Engine) -> tuple[str, bytes]:
        forwarded = self._forwarded_headers
        lines = [b"%b: %b\r\n" % h for h in request.raw_headers if h[0].lower() in forwarded]
        if b"x-request-id" not in self._overridden_headers:
            lines.append(request.request_id_header)
        return self._path_prefix + request.raw_path.removeprefix("/v1"), b"".join(
            lines
        ) + self._static_header_lines

    @override
    def filter_response_headers(self, headers: RawHeaders, local_headers: bytes) -> RawHeaders:
        return [  # The route's own x-ratelimit-* replace the provider's.
            (name, self.redact(value))
            for name, value in headers
            if (name in _RELAYED_HEADERS or name.startswith(_RELAYED_PREFIXES))
            and b"\n%b:" % name not in local_headers
        ]

    @override
    def redact(self, text: bytes) -> bytes:
        """Remove the credential and the account's ids, which providers quote in errors."""
        text = _ACCOUNT_ID.sub(b"[redacted]", text)
        if not self._credential:
            return text
        for encoded_credential in (self._credential, self._credential.replace(b"/", b"\\/")):
            text = text.replace(encoded_credential, b"[redacted]")
        return text
