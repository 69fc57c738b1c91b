"""Extracts the session key from a request."""

from urllib.parse import unquote_plus

import jwt

from datastore.meta import Key
from datastore.traffic_policy import SessionSource, SessionStickySpec
from router.context import RequestContext
from router.engines.fair_table import build_key


def build_session_key(
    context: RequestContext, server: Key, sticky: SessionStickySpec
) -> bytes | None:
    for source in sticky.sources:
        if value := _read_source(context, source).strip():
            return build_key(context.identity.tenant, f"{server} {value}", 12)
    return None


def _read_source(context: RequestContext, source: SessionSource) -> str:
    request, name = context.request, source.name
    match source.type:
        case "Header":
            return request.headers.get(name, "")
        case "Query":
            pairs = (pair.partition("=") for pair in request.raw_path.partition("?")[2].split("&"))
            values = (value for key, _, value in pairs if unquote_plus(key) == name)
            return unquote_plus(next(values, ""), errors="surrogateescape")
        case "Cookie":
            # `http.cookies` discards all cookies at the first malformed one.
            lines = (line for header, line in request.headers.items() if header.lower() == "cookie")
            pairs = (pair.partition("=") for line in lines for pair in line.split(";"))
            return next(
                (value.strip().strip('"') for key, _, value in pairs if key.strip() == name), ""
            )
        case "JWTClaim":
            if not context.verified_token:
                return ""
            claim = jwt.decode(context.verified_token, options={"verify_signature": False}).get(
                name
            )
            return str(claim) if type(claim) in (str, int) else ""
