"""Parses and validates requests as a real engine does.

It shares no code with the router's parsers, so that their bugs are not reproduced here.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest

BYTES_PER_TOKEN = 4
_MEDIA_TOKENS = 256
_SENTENCE = "This answer comes from a simulated inference engine."  # 13 whole tokens


class EngineHttpError(Exception):
    """An error that the engine returns as an HTTP response or a stream event."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


@dataclass(frozen=True, slots=True)
class Generation:
    model: str
    prompt: bytes
    output_tokens: int = 1
    # The number of output tokens that the prompt already ends with, in a continuation.
    resume_offset: int = 0
    # Whether output ends at the request's token limit, rather than with an end-of-text token.
    has_token_limit: bool = False
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    return_token_ids: bool = False
    cache_salt: str = ""
    adapter: str | None = None

    @property
    def prompt_tokens(self) -> int:
        return count_tokens(self.prompt)

    def get_output_text(self, start: int, end: int) -> str:
        """Return output tokens [start, end) as text. The end-of-text token has no text."""
        end = min(end, self.output_tokens - (not self.has_token_limit))
        return generate_text(self.resume_offset + start, self.resume_offset + end)


class JsonFields:
    """A JSON object whose fields are type-checked on access. Null counts as absent."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.data = data

    @classmethod
    def parse(cls, body: bytes) -> JsonFields:
        try:
            data = orjson.loads(body)
        except orjson.JSONDecodeError:
            try:
                data = json.loads(body)  # As in the engines, this accepts lone surrogates.
            except (ValueError, RecursionError) as error:
                raise EngineHttpError(400, f"The body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise EngineHttpError(400, "The body must be a JSON object.")
        return cls(data)

    def get_optional[T](self, name: str, value_type: type[T]) -> T | None:
        value = self.data.get(name)
        if value is None or type(value) is value_type:
            return value
        raise EngineHttpError(400, f"`{name}` must be of type {value_type.__name__}.", name)

    def get_flag(self, name: str) -> bool:
        return self.data.get(name) == "true" or bool(self.get_optional(name, bool))

    def get_required[T](self, name: str, value_type: type[T]) -> T:
        value = self.get_optional(name, value_type)
        if value is None:
            raise EngineHttpError(400, f"`{name}` is required.", name)
        return value

    def get_object(self, name: str) -> JsonFields:
        return JsonFields(self.get_optional(name, dict) or {})

    def get_prompt_bytes(self, name: str) -> bytes:
        """Return the required field `name`, flattened to prompt bytes."""
        if self.data.get(name) is None:
            raise EngineHttpError(400, f"`{name}` is required.", name)
        return flatten_prompt(self.data[name])


def count_tokens(prompt: bytes) -> int:
    return math.ceil(len(prompt) / BYTES_PER_TOKEN)


def tokenize(text: bytes) -> list[int]:
    starts = range(0, len(text), BYTES_PER_TOKEN)
    return [int.from_bytes(text[start : start + BYTES_PER_TOKEN]) for start in starts]


def generate_text(start: int, end: int) -> str:
    """Return tokens [start, end) of a fixed text. They are numbered, to expose gaps and repeats."""
    numbered = range(max(start, len(_SENTENCE) // BYTES_PER_TOKEN), end)
    numbers = "".join(f" {(index + 1) % 1000:03}" for index in numbered)
    return _SENTENCE[start * BYTES_PER_TOKEN : end * BYTES_PER_TOKEN] + numbers


def render_chat_prompt(preamble: object, messages: object, continued: bool = False) -> bytes:
    """Apply the chat template. If `continued`, leave the last message open."""
    prompt = flatten_prompt([preamble, messages])
    return prompt.removesuffix(b"\n") if continued else prompt + b"<|assistant|>\n"


def flatten_prompt(value: object) -> bytes:
    """Convert text, token IDs, messages or content parts to prompt bytes."""
    match value:
        case None:
            return b""
        case str():
            return value.encode(errors="surrogatepass")
        case int():
            return (value & 0xFFFF_FFFF).to_bytes(BYTES_PER_TOKEN)
        case list():
            return b"".join(map(flatten_prompt, value))
        case {"role": role, **message}:
            content = flatten_prompt([message.get("content"), message.get("tool_calls")])
            return b"<|%b|>\n%b\n" % (flatten_prompt(role), content)
        case {"text": str(text)}:
            return flatten_prompt(text)
        case {"type": str(kind)} if any(media in kind for media in ("image", "audio", "video")):
            digest = xxh3_64_hexdigest(json.dumps(value).encode()).encode()
            return digest * (_MEDIA_TOKENS * BYTES_PER_TOKEN // len(digest))
        case _:
            return json.dumps(value).encode()


def parse_generation(
    fields: JsonFields,
    base: Generation,
    limit_fields: tuple[str, ...],
    default_tokens: int,
    is_sglang: bool,
) -> Generation:
    """Add the request's parameters to `base`. `limit_fields` is in order of precedence."""
    name = next(
        (name for name in limit_fields if fields.data.get(name) is not None), limit_fields[0]
    )
    if (limit := fields.get_optional(name, int)) is not None and limit < 1:
        raise EngineHttpError(400, f"{name} must be at least 1, got {limit}.", name)
    min_tokens = fields.get_optional("min_tokens", int) or 0
    if limit is not None and min_tokens > limit:
        raise EngineHttpError(400, f"min_tokens must not exceed {name}={limit}.", "min_tokens")
    stream = fields.get_flag("stream")
    options = fields.get_object("stream_options")
    if options.data and not stream:
        raise EngineHttpError(400, "Stream options need `stream: true`.", "stream_options")
    include_usage = options.get_flag("include_usage")
    tail = base.prompt[base.prompt.rfind(generate_text(0, 1).encode()) :]
    count = count_tokens(tail)
    # Compare the last token first, to avoid a full comparison for most long prompts.
    resumes = all(tail.endswith(generate_text(start, count).encode()) for start in (count - 1, 0))
    resume_offset = count if resumes else 0
    return replace(
        base,
        output_tokens=limit or max(default_tokens - resume_offset, min_tokens, 1),
        resume_offset=resume_offset,
        has_token_limit=limit is not None,
        stream=stream,
        include_usage=include_usage,
        continuous_usage=(include_usage or is_sglang)
        and options.get_flag("continuous_usage_stats"),
        return_token_ids=fields.get_flag("return_token_ids"),
        cache_salt=fields.get_optional("cache_salt", str) or "",
    )
