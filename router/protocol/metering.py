"""Extracts the billing inputs from a request body, which is released before the request ends."""

from typing import Final

import msgspec

from router.protocol.apis import BATCH_CHAT, CHAT, COMPLETIONS, MESSAGES, RESPONSES
from router.protocol.audio import read_duration
from router.protocol.body import is_batch, mask_surrogates
from router.protocol.errors import build_bad_request_error
from router.protocol.multipart import MultipartBody
from router.protocol.request import Request, is_true
from router.protocol.usage import AUDIO_TOKENS_PER_SECOND

_CHAT_OUTPUT_LIMITS: Final = ("max_completion_tokens", "max_tokens")
_OUTPUT_LIMITS: Final = {
    CHAT: _CHAT_OUTPUT_LIMITS,
    BATCH_CHAT: _CHAT_OUTPUT_LIMITS,
    COMPLETIONS: ("max_tokens",),
    MESSAGES: ("max_tokens",),
    RESPONSES: ("max_output_tokens",),
}
"""By API, the fields that an engine reads, in order of precedence."""
_MAX_PROMPTS: Final = 1024
_decode_prompts: Final = msgspec.json.Decoder(
    msgspec.defstruct(
        "Prompts",
        [(f"prompt_{index}", msgspec.Raw, msgspec.Raw()) for index in range(_MAX_PROMPTS)],
        array_like=True,
    )
).decode
"""Skips the items after `_MAX_PROMPTS`, so a huge list allocates nothing for them."""
_AUDIO_BYTES_PER_SECOND: Final = 16_000  # 128 kbit/s.


class Metering:
    """Exists for a request that has a tenant or a token limit."""

    def __init__(self, request: Request, is_output_charged: bool) -> None:
        """Raise `RouterError` for a request whose output could not be charged."""
        self.max_output_tokens = 0
        """For each sequence. 0 if the request sets no limit."""
        self.sequence_count = 0
        """0 if the API generates no tokens."""
        self.is_background = False
        """The response is generated after the request ends, so `max_output_tokens` is charged."""
        self.audio_tokens = 0
        """An estimate from the upload, for a response that has no duration."""
        if request.api.accepts_audio:
            self.audio_tokens = round(_estimate_audio_seconds(request) * AUDIO_TOKENS_PER_SECOND)
        api = request.api
        if api not in _OUTPUT_LIMITS:
            return
        for name in _OUTPUT_LIMITS[api]:
            self.max_output_tokens = self.max_output_tokens or _read_count(request, name)
        self.sequence_count = _count_sequences(request)
        if api is not RESPONSES:
            return
        self.is_background = is_true(request.get_field("background"))
        if self.is_background and is_output_charged and not self.max_output_tokens:
            message = "a background response is charged its max_output_tokens, which it must set"
            raise build_bad_request_error("invalid_value", message, param="max_output_tokens")


def _estimate_audio_seconds(request: Request) -> float:
    body = request.body
    seconds = read_duration(body.get_file("file")) if isinstance(body, MultipartBody) else None
    return seconds or request.reserved_bytes / _AUDIO_BYTES_PER_SECOND


def _count_sequences(request: Request) -> int:
    api, prompt_count = request.api, 1
    if api is MESSAGES or api is RESPONSES:
        return 1
    if api is COMPLETIONS:
        prompt_count = _count_prompts(request, "prompt") + _count_prompts(request, "prompt_embeds")
    elif api is BATCH_CHAT:
        prompt_count = _count_prompts(request, "messages")
    return (prompt_count or 1) * (_read_count(request, "n") or 1)


def _count_prompts(request: Request, name: str) -> int:
    body = request.body
    if body is None or (raw := body.get_raw_field(name)) is None or bytes(raw[:4]) == b"null":
        return 0
    if not is_batch(body, name):
        return 1
    try:
        prompts = msgspec.structs.astuple(_decode_prompts(mask_surrogates(bytes(raw))))
    except msgspec.MsgspecError, RecursionError:
        return 1
    return _MAX_PROMPTS - prompts.count(msgspec.Raw())


def _read_count(request: Request, name: str) -> int:
    """Return 0 unless the field is a positive number. Engines take a numeric string too."""
    value = request.get_field(name)
    if not isinstance(value, int | float | str):
        return 0
    try:
        count = int(float(value))
    except ValueError, OverflowError:
        return 0
    return count if 0 < count < 1 << 32 else 0
