"""A client's inference request, and the edits to its body for the upstream request."""

from collections.abc import Mapping, Sequence
from typing import Final
from urllib.parse import quote

from python_multipart.multipart import parse_options_header

from router.protocol.apis import (
    MODELS,
    OTHER,
    RESPONSES,
    STORED_RESPONSE,
    Api,
    get_api,
    matches_extra_path,
)
from router.protocol.body import BodyParts, JsonBody, RequestBody, get_small_field, is_batch
from router.protocol.errors import (
    RouterError,
    build_bad_request_error,
    build_method_error,
    quote_truncated,
)
from router.protocol.headers import DROPPED_FROM_REQUESTS, RawHeaders
from router.protocol.identity import Priority
from router.protocol.multipart import MultipartBody
from router.protocol.prompt import Prompt

# Engines validate with pydantic, which coerces these strings to true.
_TRUE_STRINGS: Final = ("1", "on", "t", "true", "y", "yes")
_EMPTY_PROMPT: Final = Prompt()


def is_true(value: object) -> bool:
    return value == 1 or (isinstance(value, str) and value.lower() in _TRUE_STRINGS)


class Request:
    def __init__(
        self,
        method: str,
        path: str,
        api: Api,
        headers: Mapping[str, str],
        raw_path: str = "",
        raw_headers: RawHeaders = (),
        version: tuple[int, int] = (1, 1),
        model: str = "",
    ) -> None:
        self.method = method
        self.path = path
        self.api = api
        self.headers = headers
        """Must be a case-insensitive mapping."""
        self.raw_path = raw_path
        """The path and the query, as the client sent them."""
        self.raw_headers = raw_headers
        self.version = version

        self.model = model
        self.tenant = ""
        """The tenant whose share of the memory budget the body uses."""
        self.is_model_unlisted = False
        """The target is a pool whose engines do not list `model`, so the name is arbitrary."""
        self.stream = False
        self.body: RequestBody | None = None
        """Released, with the prompt text, when no further attempt is possible."""
        self.reserved_bytes = 0
        """The bytes counted against the memory budget, in addition to the prompt text."""
        self.retained_response_size = 0
        """The part of `reserved_bytes` that is relayed response data, not the body."""
        self.prompt = _EMPTY_PROMPT
        self.inherited_tokens = 0
        """The input that an engine adds to the prompt for `previous_response_id`."""
        self.stream_options: Mapping[str, object] | None = None
        """Set if the router requests the usage event itself, and hides it from the client."""

        self.cache_salt = ""
        """The tenant's salt combined with the client's own. If set, it replaces the client's."""
        self.priority: tuple[Priority, int | None] | None = None
        """The credential's class and the client's `priority`, if the engine must receive one."""

        self.extra_paths: tuple[str, ...] = ()
        self.request_id_header = b""
        self.dropped_headers = DROPPED_FROM_REQUESTS
        self.uses_engine_key = False
        """The client's credential was removed, so pods get ENGINE_API_KEY in its place."""
        self.added_headers = b""
        """Header lines that an HTTPRoute adds."""
        self.host_header = b""
        """The Host line to send instead of the engine's address."""

    @property
    def model_label(self) -> str:
        """The `model` metric label. Clients cannot create series with arbitrary names."""
        return "unknown" if self.is_model_unlisted else self.model

    @property
    def estimated_input_tokens(self) -> int:
        return self.prompt.token_count + self.inherited_tokens

    @property
    def has_inference_path(self) -> bool:
        api = self.api
        return api is not OTHER or matches_extra_path(self.path.rstrip("/"), self.extra_paths)

    def set_path(self, path: str, raw_path: str) -> None:
        """Change the path and the API, before or after the body is read."""
        self.path, self.raw_path, self.api = path, raw_path, get_api(path)
        # The new API may have prompt fields that have not been read.
        self.prompt = Prompt(self.prompt.text, self.prompt.token_count, may_have_media_ids=True)
        self.stream_options = None
        if self.body is not None and self.stream and self.api.has_opt_in_usage:
            self._enable_stream_usage(self.body)

    def check_routable(self) -> None:
        """Raise `RouterError` unless the path and method are routable. Needs no body."""
        path = self.path
        if path.endswith("/") and path != "/":  # An engine would redirect to its own address.
            _, separator, query = self.raw_path.partition("?")
            path = self.path = path.rstrip("/")
            self.raw_path = quote(path, errors="surrogateescape") + separator + query
        if not self.has_inference_path:
            message = (
                f"{quote_truncated(path)} is not an inference path, and is not in --extra-paths"
            )
            raise RouterError(404, "unknown_path", message, error_type="route_not_found")
        if self.api is MODELS and self.method not in ("GET", "HEAD"):
            raise build_method_error(self.method, path, ("GET", "HEAD"))
        if self.method != "POST" and self.api is not STORED_RESPONSE:
            raise build_method_error(self.method, path, ("POST",))

    def parse_body(self, data: bytes) -> RequestBody:
        """Parse the body, except for its prompt. A `model` that is already set takes precedence."""
        content_type = self.headers.get("Content-Type", "")
        is_json = content_type.startswith("application/json")
        body = JsonBody(data) if is_json else self._parse_by_content_type(content_type, data)
        model = self.model or get_small_field(body, "model")
        if not isinstance(model, str) or not model.strip():
            cause = "is required" if model is None else "must be a string that names a model"
            raise build_bad_request_error("invalid_model", f"'model' {cause}", param="model")
        stream = get_small_field(body, "stream")
        self.body, self.model = body, model
        self.stream = stream is not None and is_true(stream)
        if self.stream and self.api.has_opt_in_usage:
            self._enable_stream_usage(body)
        return body

    def _enable_stream_usage(self, body: RequestBody) -> None:
        options = get_small_field(body, "stream_options")
        options = {} if options is None else options
        if isinstance(options, dict) and not is_true(options.get("include_usage")):
            self.stream_options = options | {"include_usage": True}

    def _parse_by_content_type(self, content_type: str, data: bytes) -> RequestBody:
        header = content_type.encode(errors="surrogateescape")
        media_type = parse_options_header(header)[0]
        if media_type == b"multipart/form-data":
            return MultipartBody(data, header)
        if media_type == b"application/x-www-form-urlencoded":
            # `curl -d` sends JSON with this type. Parsed as a form, it could name another model.
            other_headers = [h for h in self.raw_headers if h[0].lower() != b"content-type"]
            self.raw_headers = [*other_headers, (b"Content-Type", b"application/json")]
        return JsonBody(data)

    def get_field(self, name: str) -> object:
        """Return the value of a small body field, or None."""
        return self.body and get_small_field(self.body, name)

    @property
    def references_stored_response(self) -> bool:
        """Whether the request needs a response that one specific engine has stored."""
        return self.api is STORED_RESPONSE or (
            self.api is RESPONSES and bool(self.get_field("previous_response_id"))
        )

    @property
    def has_multiple_sequences(self) -> bool:
        """Whether an engine may run more than one sequence for the request."""
        return self.body is not None and (
            any(self.get_field(name) not in (None, 1) for name in ("n", "best_of"))
            or bool(self.get_field("use_beam_search"))
            or self.body.get_raw_field("prompt_embeds") not in (None, b"null")
            or is_batch(self.body, "prompt")
        )

    def cap_token_estimate(self, context_length: int) -> None:
        """Cap the token estimate of a single prompt at `context_length`, unless that is 0."""
        prompt, body = self.prompt, self.body
        exceeds_context = 0 < context_length < prompt.token_count and self.api.generates_tokens
        if exceeds_context and body is not None and not is_batch(body, "prompt"):
            self.prompt = Prompt(prompt.text, context_length, prompt.may_have_media_ids)

    def encode_body(
        self,
        model: str,
        fields: Mapping[str, object] | None = None,
        omitted_fields: Sequence[str] = (),
    ) -> BodyParts:
        """Return the upstream body: with `model` and `fields` set, without `omitted_fields`."""
        changes: dict[str, object] = {} if model == self.model else {"model": model}
        if self.stream_options:
            changes["stream_options"] = self.stream_options
        if fields:
            changes.update(fields)
        return self.body.encode(changes, omitted_fields) if self.body else []

    def release_body(self) -> None:
        self.body, self.reserved_bytes, self.prompt = None, 0, Prompt(b"", self.prompt.token_count)
