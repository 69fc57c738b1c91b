"""Renders a request's prompt as one byte string, in the order in which an engine reads it.

Two requests share a prefix here if they share one in the engine's cache, regardless of their JSON
formatting. An image or an audio clip is replaced by a placeholder: its hash, repeated to its
approximate length in tokens.
"""

import re
from typing import Final

import orjson
from xxhash import xxh3_64_hexdigest

from router.protocol.apis import ALL_PROMPT_FIELDS
from router.protocol.body import RequestBody, decode_json
from router.protocol.media_ids import contains_media_id
from router.protocol.sampling import estimate_text_size, replace_media_with_hashes

BYTES_PER_TOKEN: Final = 4
MAX_TEXT_BYTES: Final = 4 << 20
"""About a million tokens. The rest counts as uncached, which bounds memory and hashing time."""

_MEDIA_KEYS: Final = (
    "image_url",
    "video_url",
    "audio_url",
    "input_audio",
    "source",
    "file",
    "file_data",
)
_TEMPLATED_FIELDS: Final = ("tools", "system", "instructions")
_QUOTE: Final = ord('"')
_TEXT_PART_TYPES: Final = ("text", "input_text", "output_text")
_TOKEN_IDS: Final = re.compile(rb"\[\s*+(?:\[\s*+)?\d")

_MEDIA_PLACEHOLDER_SIZE: Final = 512 * BYTES_PER_TOKEN
_MAX_PADDED_SMALL_MEDIA: Final = 16
"""Above this count, media smaller than the placeholder are rendered as one unrepeated hash."""
_MAX_DECODED_BYTES: Final = 1 << 20
"""Above this total, fields are used as JSON text, since decoding would block the event loop."""
_MAX_PART_COUNT: Final = 4096
_MAX_DEPTH: Final = 8
"""A field is also used as JSON text above `_MAX_PART_COUNT` messages and parts, or this depth."""


def get_max_text_size(tokens: int) -> int:
    """Return the maximum plausible text size, in bytes, of a prompt of `tokens` tokens."""
    return 2 * BYTES_PER_TOKEN * tokens + 1024


def is_estimate_inflated(estimated_tokens: int, reported_tokens: int) -> bool:
    """Return whether an engine's count, unless it is 0, is too small for the estimate."""
    max_size = get_max_text_size(reported_tokens)
    return reported_tokens > 0 and estimated_tokens * BYTES_PER_TOKEN > max_size


class Prompt:
    def __init__(
        self, text: bytes = b"", token_count: int = 0, may_have_media_ids: bool = False
    ) -> None:
        self.text: Final = text
        self.token_count: Final = token_count
        """An estimate: a quarter of the text's UTF-8 bytes, or the number of token ids."""
        self.may_have_media_ids: Final = may_have_media_ids
        """False if its fields passed `contains_media_id`, so they need not be searched again."""


def build_prompt(body: RequestBody, fields: tuple[str, ...] = ALL_PROMPT_FIELDS) -> Prompt:
    renderer, prompt_text, size = _PromptRenderer(), b"", 0
    for name in fields:
        if (raw := body.get_raw_field(name)) is not None:
            text, field_size = renderer.render_field(name, raw)
            # Under mypyc, a slice or a concatenation copies even if the result is unchanged.
            if len(prompt_text) + len(text) > MAX_TEXT_BYTES:
                text = text[: MAX_TEXT_BYTES - len(prompt_text)]
            prompt_text = prompt_text + text if prompt_text else text
            size += field_size
    return Prompt(prompt_text, -(-size // BYTES_PER_TOKEN), renderer.may_have_media_ids)


class _TooManyPartsError(Exception):
    pass


class _PromptRenderer:
    """Renders the prompt fields of one request, within limits that they share.

    Each string is encoded separately. In a joined `str`, one non-ASCII character would widen all
    the text, and make every copy and the encoding slower.
    """

    def __init__(self) -> None:
        self.remaining_bytes = _MAX_DECODED_BYTES
        self.remaining_parts = _MAX_PART_COUNT
        self.remaining_padded_media = _MAX_PADDED_SMALL_MEDIA
        self.may_have_media_ids = False
        self.omitted_padding = 0
        """The placeholder bytes that were omitted from the current field's text."""

    def render_field(self, name: str, raw: bytes | memoryview) -> tuple[bytes, int]:
        """Return the field's text, and its size in bytes for the token estimate."""
        if raw[0] == _QUOTE and name not in _TEMPLATED_FIELDS and len(raw) <= self.remaining_bytes:
            unquoted = bytes(raw[1:-1])
            if unquoted.find(b"\\") < 0 and unquoted.isascii():  # Decoding would change nothing.
                self.remaining_bytes -= len(raw)
                return unquoted, len(unquoted)
        elif _TOKEN_IDS.match(raw):
            ids = bytes(raw).rstrip(b"]")
            self.may_have_media_ids |= ids.find(b"{") >= 0
            return ids, (ids.count(b",") + 1) * BYTES_PER_TOKEN
        media_count = self.omitted_padding = 0
        if len(raw) > self.remaining_bytes:
            raw, media_count = replace_media_with_hashes(bytes(raw))
        if len(raw) <= self.remaining_bytes:
            self.remaining_bytes -= len(raw)
            try:
                value = decode_json(raw)
                text = self._render_value(name, value)
                self.may_have_media_ids |= contains_media_id(value)
                return text, len(text) + self.omitted_padding
            except _TooManyPartsError, RecursionError:
                pass
        self.may_have_media_ids = True
        if isinstance(raw, memoryview):
            raw, media_count = replace_media_with_hashes(bytes(raw))
        return raw, estimate_text_size(raw) + media_count * _MEDIA_PLACEHOLDER_SIZE

    def _render_value(self, name: str, value: object) -> bytes:
        if not value:
            return b""
        if name == "tools":
            return _encode_canonical_json(value)
        if name in ("system", "instructions"):
            role = "system" if name == "system" else "developer"
            return self._render_message({"role": role, "content": value}, 0)
        return b"".join(self._render_items(value if type(value) is list else [value], 0))

    def _render_items(self, items: list[object], depth: int) -> list[bytes]:
        """Render `items`, each of which is a string, a message, a part, or a list of those."""
        self.remaining_parts -= len(items)
        if self.remaining_parts < 0 or depth > _MAX_DEPTH:
            raise _TooManyPartsError
        texts = []
        for item in items:
            if type(item) is dict and "role" in item:
                texts.append(self._render_message(item, depth))
            elif type(item) is dict:
                texts.append(self._render_part(item, depth))
            elif type(item) is list:
                texts.append(b"".join(self._render_items(item, depth + 1)))
            elif type(item) is str:
                texts.append(_encode_text(item))
            else:
                texts.append(_encode_canonical_json(item))
        return texts

    def _render_message(self, message: dict[str, object], depth: int) -> bytes:
        role, content = message["role"], message.get("content")
        if type(content) is str:
            text = _encode_text(content)
            if role == "system" and _is_billing_header(text):
                return b""
        elif type(content) is list:
            texts = self._render_items(content, depth + 1)
            if role == "system":
                texts = [part for part in texts if not _is_billing_header(part)]
            text = b"\n".join(texts)
        else:
            text = _encode_canonical_json(content) if content else b""
        calls = message.get("tool_calls")
        calls_json = _encode_canonical_json(calls) if calls else b""
        return b"".join([_encode_text(f"<|im_start|>{role}\n"), text, calls_json, b"<|im_end|>\n"])

    def _render_part(self, part: dict[str, object], depth: int) -> bytes:
        if part.get("type") in _TEXT_PART_TYPES and isinstance(text := part.get("text"), str):
            return _encode_text(text)
        for key in _MEDIA_KEYS:
            if key in part:
                return self._render_media(_encode_canonical_json(part[key]))
        # A tool result may contain images.
        if isinstance(nested := part.get("content") or part.get("output"), list | dict):
            items = nested if isinstance(nested, list) else [nested]
            return b"\n".join(self._render_items(items, depth + 1))
        # Clients move their cache marker from turn to turn, and it is not part of the prompt.
        part.pop("cache_control", None)
        return _encode_canonical_json(part)

    def _render_media(self, data: bytes) -> bytes:
        digest: bytes = xxh3_64_hexdigest(data).encode()
        if len(data) < _MEDIA_PLACEHOLDER_SIZE:
            self.remaining_padded_media -= 1
            if self.remaining_padded_media < 0:
                self.omitted_padding += _MEDIA_PLACEHOLDER_SIZE - len(digest)
                return digest
        return digest * (_MEDIA_PLACEHOLDER_SIZE // len(digest))


def _is_billing_header(text: bytes) -> bool:
    """Detect the block that Claude Code changes in each turn, and that vLLM drops."""
    is_header = text.startswith(b"x-anthropic-billing-header")
    return is_header and len(text.decode("utf-8", "surrogatepass")) < 1024


def _encode_text(text: str) -> bytes:
    try:
        return text.encode()  # Under mypyc, only this form is a direct C call.
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")


def _encode_canonical_json(value: object) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:
        return repr(value).encode()
