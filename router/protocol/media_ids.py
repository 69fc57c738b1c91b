"""Finds content parts that have a `uuid`.

vLLM uses it as the key of its media caches, which `cache_salt` does not separate. Two tenants that
send the same `uuid` get each other's image.
"""

import re
from collections.abc import Collection
from typing import Final

from router.protocol.body import RequestBody, decode_json
from router.protocol.errors import build_bad_request_error

_find_key: Final = re.compile(rb'"(?:uuid"|[uid]{0,3}\\u00[67])').search
"""Any of its letters may be escaped. It is slow on text with many quotes, such as source code."""
_find_plain_key: Final = re.compile(rb'uuid"').search
_find_escaped_letter: Final = re.compile(rb"00(?<=\\u00)[67]").search
_match_media_name: Final = re.compile(
    r"(?:input_)?(?:image|audio|video)_(?:url|pil|embeds)|input_(?:image|audio|video)"
).fullmatch
_FREE_FORM_KEYS: Final = frozenset(
    {"parameters", "input_schema", "schema", "properties", "arguments"}
)
"""Their values are schemas or a tool's arguments, in which engines read no content parts."""
_MAX_COMMAS: Final = 500_000  # An upper bound on the number of values to decode.


def has_media_id(body: RequestBody, checked_fields: Collection[str]) -> bool:
    """Check all but `checked_fields`. Raise `RouterError` if one has too many values to decode."""
    for name in body.field_names:
        if (
            name in checked_fields
            or (raw := body.get_raw_field(name)) is None
            or not _has_uuid_key(raw)
        ):
            continue
        if bytes(raw).count(b",") > _MAX_COMMAS:
            message = f"{name!r} has too many parts to be checked for a 'uuid'"
            raise build_bad_request_error("invalid_value", message, param=name)
        if contains_media_id(decode_json(raw)):
            return True
    return False


def contains_media_id(value: object) -> bool:
    """Check the decoded value of a top-level field."""
    stack: list[tuple[object, bool]] = [(value, False)]
    while stack:
        value, is_content = stack.pop()
        for item in value if type(value) is list else [value]:
            if type(item) is dict:
                if "uuid" in item and item["uuid"] is not None and (is_content or _is_media(item)):
                    return True
                for key in item:
                    child = item[key]
                    if type(child) is str or key in _FREE_FORM_KEYS:
                        continue
                    if key != "input" or not _is_tool_use(item):
                        stack.append((child, key in ("content", "output")))
            elif type(item) is list:
                stack.append((item, is_content))
    return False


def _has_uuid_key(raw: memoryview) -> bool:
    """Run the slow search only if one of the two faster ones matches."""
    return bool((_find_plain_key(raw) or _find_escaped_letter(raw)) and _find_key(raw))


def _is_media(item: dict[str, object]) -> bool:
    return any(isinstance(n, str) and _match_media_name(n) for n in (item.get("type"), *item))


def _is_tool_use(item: dict[str, object]) -> bool:
    kind = item.get("type")
    return isinstance(kind, str) and kind.endswith("tool_use")
