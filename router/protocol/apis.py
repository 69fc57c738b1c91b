"""The inference APIs, by path.

Engines also have control paths, such as `/sleep` and `/v1/fault_tolerance/apply`, so no other path
is forwarded unless `--extra-paths` lists it.
"""

from dataclasses import dataclass
from enum import Enum, auto
from types import MappingProxyType
from typing import Final


class ApiDialect(Enum):
    """The format of an API's errors, usage and final stream event."""

    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()


@dataclass(frozen=True, slots=True, eq=False)
class Api:
    label: str
    """The value of the `path` metric label, from a fixed set."""
    dialect: ApiDialect = ApiDialect.OPENAI
    has_opt_in_usage: bool = False
    """Its streams carry usage only if `stream_options.include_usage` is set."""
    runs_model: bool = True
    """If false, the engine caches nothing, and the latency does not reflect GPU load."""
    generates_tokens: bool = False
    """The response consists of tokens generated from a prompt."""
    prompt_fields: tuple[str, ...] = ()
    """The body fields that form its prompt, in the order in which an engine reads them."""
    accepts_audio: bool = False


_CHAT_FIELDS: Final = ("tools", "messages")
_RESPONSES_FIELDS: Final = ("tools", "instructions", "input")
_MESSAGES_FIELDS: Final = ("tools", "system", "messages")
_POOLING_FIELDS: Final = ("messages", "input", "text", "input_ids")
_RANKING_FIELDS: Final = (
    *("query", "queries", "text_1", "data_1"),
    *("documents", "items", "text_2", "data_2"),
)
_EMBED_FIELDS: Final = ("texts", "inputs", "images")
_DECISION_FIELDS: Final = ("input", "state", "questions", "images")
ALL_PROMPT_FIELDS: Final = (
    *("tools", "system", "instructions", "messages", "prompt", "input", "text", "input_ids"),
    *_EMBED_FIELDS,
    *_RANKING_FIELDS,
)
_OTHER_LABEL: Final = "other"

CHAT: Final = Api(
    "/v1/chat/completions", has_opt_in_usage=True, generates_tokens=True, prompt_fields=_CHAT_FIELDS
)
COMPLETIONS: Final = Api(
    "/v1/completions", has_opt_in_usage=True, generates_tokens=True, prompt_fields=("prompt",)
)
RESPONSES: Final = Api(
    "/v1/responses", ApiDialect.RESPONSES, generates_tokens=True, prompt_fields=_RESPONSES_FIELDS
)
MESSAGES: Final = Api(
    "/v1/messages", ApiDialect.ANTHROPIC, generates_tokens=True, prompt_fields=_MESSAGES_FIELDS
)
BATCH_CHAT: Final = Api(_OTHER_LABEL, prompt_fields=_CHAT_FIELDS)
STORED_RESPONSE: Final = Api("/v1/responses/{id}", ApiDialect.RESPONSES, runs_model=False)
MODELS: Final = Api("/v1/models")
OTHER: Final = Api(_OTHER_LABEL, prompt_fields=ALL_PROMPT_FIELDS)
"""Any path that is not listed here."""

_LABELLED_APIS: Final = (
    *(CHAT, COMPLETIONS, RESPONSES, MESSAGES, MODELS),
    Api("/v1/messages/count_tokens", ApiDialect.ANTHROPIC, runs_model=False),
    Api("/v1/responses/input_tokens", ApiDialect.RESPONSES, runs_model=False),
    Api("/v1/responses/render", ApiDialect.RESPONSES, runs_model=False),
    Api("/v1/responses/compact", ApiDialect.RESPONSES, prompt_fields=_RESPONSES_FIELDS),
    *[Api(path, runs_model=False) for path in ("/tokenize", "/detokenize")],
    *[
        Api(path, prompt_fields=_POOLING_FIELDS)
        for path in ("/v1/embeddings", "/pooling", "/classify")
    ],
    *[
        Api(path, prompt_fields=_RANKING_FIELDS)
        for path in ("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score")
    ],
    Api("/generative_scoring", prompt_fields=_RANKING_FIELDS),
    Api("/v2/embed", prompt_fields=_EMBED_FIELDS),
    Api("/v1/audio/speech", prompt_fields=("instructions", "input")),
    *[Api(f"/v1/audio/{task}", accepts_audio=True) for task in ("transcriptions", "translations")],
)
_APIS_BY_PATH: Final = MappingProxyType(
    {
        **{api.label: api for api in _LABELLED_APIS},
        **dict.fromkeys(
            ("/v1/chat/completions/render", "/v1/completions/render", "/v1/messages/render"),
            Api(_OTHER_LABEL, runs_model=False),
        ),
        **dict.fromkeys(("/v1/tokenize", "/v1/detokenize"), Api(_OTHER_LABEL, runs_model=False)),
        **dict.fromkeys(
            ("/v1/decisions", "/v1/systemone"), Api(_OTHER_LABEL, prompt_fields=_DECISION_FIELDS)
        ),
        **dict.fromkeys(
            ("/v1/images/generations", "/v1/images/edits"),
            Api(_OTHER_LABEL, prompt_fields=("prompt",)),
        ),
        "/v1/chat/completions/batch": BATCH_CHAT,
        "/v1/classify": Api(_OTHER_LABEL, prompt_fields=_POOLING_FIELDS),
    }
)


def get_api(path: str) -> Api:
    if api := _APIS_BY_PATH.get(path.rstrip("/")):
        return api
    if path.startswith("/v1/models/"):
        return MODELS
    return STORED_RESPONSE if path.startswith("/v1/responses/") else OTHER


def matches_extra_path(path: str, patterns: tuple[str, ...]) -> bool:
    """Return whether `path` matches a pattern: an exact path, or a prefix that ends in `/*`."""
    if not {"", ".", ".."}.isdisjoint(path.split("/")[1:]):
        return False
    return any(path.startswith(p[:-1]) if p.endswith("/*") else path == p for p in patterns)
