"""Selects the headers to forward. Both parsers reject line breaks, so values are safe to copy."""

from collections.abc import Sequence
from typing import Final

from router.protocol.engines.sglang import OVERRIDE_HEADER_PREFIX

RawHeaders = Sequence[tuple[bytes, bytes]]

_HOP_BY_HOP: Final = frozenset(
    {
        *(b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"),
        *(b"transfer-encoding", b"proxy-authenticate", b"proxy-authorization"),
        *(b"content-length", b"x-request-id"),  # The router writes these itself.
    }
)
# A client that followed an upstream's address would bypass the router.
DROPPED_FROM_RESPONSES: Final = _HOP_BY_HOP | {b"location", b"content-location", b"alt-svc"}
# The body is forwarded decompressed, and the response must be uncompressed to read its usage.
DROPPED_FROM_REQUESTS: Final = _HOP_BY_HOP | {
    b"host",
    b"expect",
    b"content-encoding",
    b"accept-encoding",
}
_MAX_CONNECTION_HEADER_SIZE: Final = 1024
"""The rest of a `Connection` header is ignored, which bounds the parsing time."""


def encode_forwarded_headers(headers: RawHeaders, dropped: frozenset[bytes]) -> bytes:
    """Return header lines, without `dropped`, SGLang's overrides and those `Connection` lists."""
    forwarded, connection_values = [], []
    for header in headers:
        name = header[0].lower()
        if name not in dropped and not name.startswith(OVERRIDE_HEADER_PREFIX):
            forwarded.append(header)
        elif name == b"connection" and header[1] not in (b"keep-alive", b"close"):
            connection_values.append(header[1][:_MAX_CONNECTION_HEADER_SIZE].lower())
    if connection_values:
        tokens = {token.strip() for token in b",".join(connection_values).split(b",")}
        forwarded = [header for header in forwarded if header[0].lower() not in tokens]
    return b"\r\n".join([*map(b": ".join, forwarded), b""])
