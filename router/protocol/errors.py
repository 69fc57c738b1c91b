"""Errors that the router generates, in the format that each API's clients expect."""

from collections.abc import Sequence
from math import ceil

import orjson

from router.protocol.apis import ApiDialect

JSON_CONTENT_TYPE_HEADER = b"Content-Type: application/json\r\n"
_INVALID_REQUEST_TYPE = "invalid_request_error"
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


class RouterError(Exception):
    """Fails a request. Clients get `code` and `message`; metrics and logs get `error_type`."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        error_type: str,
        param: str | None = None,
        retry_after: float | None = None,
        headers: bytes = b"",
    ) -> None:
        # The message may quote client text with lone surrogates, which UTF-8 cannot encode.
        self.message = message.encode(errors="backslashreplace").decode()
        super().__init__(self.message)
        self.status = status
        self.code = code
        self.error_type = error_type
        self.param = param
        self.headers = JSON_CONTENT_TYPE_HEADER + headers
        if retry_after is not None or status in (429, 503):
            self.headers += b"Retry-After: %d\r\n" % max(1, ceil(retry_after or 1))

    def encode_body(self, dialect: ApiDialect) -> bytes:
        return orjson.dumps(self._build_document(dialect))

    def encode_event(self, dialect: ApiDialect) -> bytes:
        """Return the error as the final event of a stream that has started."""
        document = self._build_document(dialect)
        if dialect is ApiDialect.RESPONSES:
            # The top-level fields are the documented event; the SDKs raise on the nested `error`.
            flat = {"type": "error", "code": self.code, "message": self.message, "param": None}
            document = flat | document
        name = b"" if dialect is ApiDialect.OPENAI else b"event: error\n"
        return b"%bdata: %b\n\n" % (name, orjson.dumps(document))

    def _build_document(self, dialect: ApiDialect) -> dict[str, object]:
        is_server_error = self.status >= 500
        if dialect is ApiDialect.ANTHROPIC:
            type_ = _ANTHROPIC_TYPES.get(
                self.status, "api_error" if is_server_error else _INVALID_REQUEST_TYPE
            )
            return {"type": "error", "error": {"type": type_, "message": self.message}}
        type_ = _OPENAI_TYPES.get(
            self.status, "server_error" if is_server_error else _INVALID_REQUEST_TYPE
        )
        error = {"message": self.message, "type": type_, "param": self.param, "code": self.code}
        return {"error": error}


def build_bad_request_error(
    code: str, message: str, *, status: int = 400, param: str | None = None
) -> RouterError:
    return RouterError(status, code, message, error_type="request_parsing", param=param)


def build_method_error(method: str, path: str, allowed: Sequence[str]) -> RouterError:
    message = f"{quote_truncated(path)} takes {' or '.join(allowed)}, not {method}"
    allow = b"Allow: %b\r\n" % ", ".join(allowed).encode()
    return RouterError(
        405, "method_not_allowed", message, error_type="request_parsing", headers=allow
    )


def build_unknown_model_error(model: str) -> RouterError:
    message = f"route not found: no ModelRoute serves model {quote_truncated(model)}"
    return RouterError(404, "model_not_found", message, error_type="route_not_found", param="model")


def clear_traceback[E: BaseException](error: E) -> E:
    """Drop the traceback of a retained `error`, whose frames reference the request body."""
    error.__context__ = None
    return error.with_traceback(None)


def quote_truncated(text: str) -> str:
    """Quote client-supplied `text` for an error message, truncated to 200 characters."""
    return repr(text if len(text) <= 200 else text[:200] + "…")
