"""The exceptions of API server calls."""

import orjson

from controller.kube.resources import Json


class ApiError(Exception):
    """`status` is the HTTP status, or 0 if there was no response."""

    def __init__(self, status: int, message: str, reason: str = "", retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.reason = reason
        self.retry_after = retry_after


class NotFoundError(ApiError):
    """The object, or its whole kind, does not exist."""


class ConflictError(ApiError):
    """A precondition failed, or (`reason == "AlreadyExists"`) the name is taken."""


class ExpiredError(ApiError):
    """The server cannot resume from the requested resource version, so a relist is required."""


def parse_status_error(status: Json, code: int = 500, retry_after: float = 0) -> ApiError:
    """Parse a `Status` object, the body of an error response or of a watch's ERROR event."""
    code = status.get("code") or code
    details = status.get("details") or {}
    causes = {cause.get("reason") for cause in details.get("causes") or ()}
    # A version newer than the server's means that etcd was restored from a backup.
    is_expired = code == 410 or "ResourceVersionTooLarge" in causes
    error_class = (
        ExpiredError if is_expired else {404: NotFoundError, 409: ConflictError}.get(code, ApiError)
    )
    message = status.get("message") or f"HTTP {code}"
    retry_after = retry_after or details.get("retryAfterSeconds", 0)
    return error_class(code, message, status.get("reason", ""), retry_after)


def parse_error_response(code: int, body: bytes, retry_after: str) -> ApiError:
    """Parse an error response, which may be plain text or HTML from a load balancer."""
    try:
        status = orjson.loads(body)
    except orjson.JSONDecodeError:
        status = None
    if not isinstance(status, dict) or status.get("kind") != "Status":
        text = " ".join(body[:200].decode(errors="replace").split())
        status = {"message": f"HTTP {code} {text}".rstrip()}
    return parse_status_error(status, code, int(retry_after) if retry_after.isdecimal() else 0)
