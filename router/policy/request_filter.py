"""Removes or rejects what a client must not send to an engine, and scopes the rest to its tenant.

The rules of all engines apply to every request, since it may fall back to a target of another kind.
"""

import secrets
from typing import Final

from router.context import RequestContext
from router.protocol.apis import RESPONSES
from router.protocol.body import (
    MAX_SMALL_FIELD_SIZE,
    RequestBody,
    build_field_too_large_error,
    decode_json,
    get_small_field,
)
from router.protocol.engines import PROFILES
from router.protocol.engines.vllm import PRIORITY_HEADER
from router.protocol.errors import RouterError, build_bad_request_error, quote_truncated
from router.protocol.headers import DROPPED_FROM_REQUESTS
from router.protocol.identity import hash_salt
from router.protocol.media_ids import has_media_id
from router.protocol.request import Request
from router.settings import Settings
from router.setup_problems import SetupProblems

_MEDIA_ID: Final = "uuid"
_MAX_PRIORITY: Final = 2**31 - 1
_SESSION_HEADER: Final = "x-session-id"  # The router itself acts on it.


class RequestFilter:
    def __init__(self, settings: Settings, problems: SetupProblems) -> None:
        """Raise ValueError if `--extra-fields` has a name that is forwarded anyway."""
        self._problems = problems
        self._extra_paths = settings.extra_paths
        self._isolates_caches = not settings.share_prefix_cache
        owned = frozenset(name for profile in PROFILES for name in profile.reserved_fields)
        self._rejected_fields = frozenset(
            name for profile in PROFILES for name in profile.rejected_fields
        )
        self._rejected_options = {
            name: keys for profile in PROFILES for name, keys in profile.rejected_options.items()
        }
        headers = {name.decode() for profile in PROFILES for name in profile.reserved_headers}
        fields = owned | self._rejected_fields | set(self._rejected_options)
        extra = {name.lower() for name in settings.extra_fields}
        if unknown := extra - fields - headers - {_MEDIA_ID}:
            raise ValueError(f"--extra-fields: {min(unknown)!r} is not a name that can be listed")
        self._filtered_fields = fields - extra
        self._rejects_media_ids = _MEDIA_ID not in extra
        self._dropped_headers = DROPPED_FROM_REQUESTS | {name.encode() for name in headers - extra}
        self._reported_headers = sorted(headers - extra - {_SESSION_HEADER})
        self._tenant_headers = frozenset({PRIORITY_HEADER})

    def filter_head(self, request: Request) -> None:
        request.extra_paths, request.dropped_headers = self._extra_paths, self._dropped_headers

    def check_path(self, request: Request) -> None:
        """Raise `RouterError` unless the method and the path may be forwarded."""
        try:
            request.check_routable()
        except RouterError as error:
            if error.status == 404 and request.method == "POST" and request.path[:4] == "/v1/":
                message = (
                    f"A client posted to {quote_truncated(request.path)}, which is not forwarded."
                    " If it is an inference path, add it to --extra-paths."
                )
                self._problems.report_event("unlisted path", message)
            raise

    def filter_body(self, context: RequestContext) -> None:
        """Edit the parsed request, or raise `RouterError`."""
        request = context.request
        body = request.body
        assert body is not None
        if not self._filtered_fields.isdisjoint(body.field_names):
            for name in sorted(self._filtered_fields.intersection(body.field_names)):
                self._filter_field(context, body, name)
        for name in self._reported_headers:
            if name in request.headers:
                self._report_field(name, "removed")
        if request.api.accepts_audio:
            # When an audio request is cancelled, vLLM aborts all that have its id.
            suffix = secrets.token_hex(8).encode()
            request.request_id_header = b"%b-%b\r\n" % (request.request_id_header.rstrip(), suffix)
        if context.identity.tenant:
            self._scope_to_tenant(context, body)

    def check_rejection(self, request: Request, response_body: bytes) -> None:
        """Report an engine that rejects the `cache_salt` which the router added."""
        if request.cache_salt and b"cache_salt" in response_body[:4096]:
            message = (
                f"An engine of model {quote_truncated(request.model_label)} rejected a request,"
                " naming cache_salt,"
                " which keeps tenants' caches apart. If it does not support that field, set"
                " --share-prefix-cache."
            )
            self._problems.report_event("cache_salt", message)

    def _filter_field(self, context: RequestContext, body: RequestBody, name: str) -> None:
        if name in self._rejected_options:
            if keys := self._rejected_options[name].intersection(_read_option_keys(body, name)):
                raise self._reject_field(name, f"{name!r} cannot have the key {min(keys)!r}")
            return
        if (raw := body.get_raw_field(name)) is None or bytes(raw[:4]) != b"null":
            if name in self._rejected_fields:
                raise self._reject_field(name, f"{name!r} is not forwarded to engines")
            if (
                name == "request_id"
                and context.request.api is RESPONSES
                and context.identity.tenant
            ):
                # It would become the response's id, so the client would notice its removal.
                raise self._reject_field(
                    name, f"{name!r} cannot be chosen while authentication is on"
                )
            self._report_field(name, "removed")
        body.remove_field(name)

    def _scope_to_tenant(self, context: RequestContext, body: RequestBody) -> None:
        request, identity = context.request, context.identity
        request.dropped_headers |= self._tenant_headers
        requested: int | None = None
        if "priority" in body.field_names:
            requested = _parse_priority(get_small_field(body, "priority"))
            body.remove_field("priority")
        if requested is not None or identity.priority != "normal":
            request.priority = identity.priority, requested
        checked_fields = () if request.prompt.may_have_media_ids else request.api.prompt_fields
        if self._rejects_media_ids and has_media_id(body, checked_fields):
            message = "a content part cannot have a 'uuid': it names media that all tenants share"
            raise self._reject_field(_MEDIA_ID, message)
        if self._isolates_caches and request.api.prompt_fields:
            client_salt = get_small_field(body, "cache_salt")
            salt = identity.cache_salt
            request.cache_salt = hash_salt(f"{salt}{client_salt!r}") if client_salt else salt

    def _reject_field(self, name: str, message: str) -> RouterError:
        self._report_field(name, "rejected")
        return build_bad_request_error("invalid_value", message, param=name)

    def _report_field(self, name: str, action: str) -> None:
        message = (
            f"A client sent {name}, which was {action}. If you trust all clients with it,"
            f" add {name} to --extra-fields."
        )
        self._problems.report_event(("field", name), message)


def _read_option_keys(body: RequestBody, name: str) -> list[str]:
    raw = body.get_raw_field(name)
    if raw is not None and len(raw) > MAX_SMALL_FIELD_SIZE:
        raise build_field_too_large_error(name)
    options = body.get_field(name)
    if isinstance(options, str):  # In a form, it is JSON text.
        options = decode_json(options.encode(errors="replace")) if "{" in options else None
    return list(options) if isinstance(options, dict) else []


def _parse_priority(value: object) -> int | None:
    """Engines take a numeric string too. Infinity and NaN are ignored."""
    try:
        return min(int(value), _MAX_PRIORITY) if isinstance(value, int | float | str) else None
    except ValueError, OverflowError:
        return None
