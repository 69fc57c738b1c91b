"""Inspects JSON text by sampling it, without decoding it."""

import re

from xxhash import xxh3_64_hexdigest

_DATA_KEY = re.compile(rb'data"\s*:\s*"\Z')
_MIN_MEDIA_SIZE = 4096
_MAX_PROBES = 2048

_WINDOW_COUNT, _WINDOW_SIZE = 32, 1024
_TWO_BYTE_ESCAPE = re.compile(rb"\\u(?:0[0-7]|[dD][89a-fA-F])")


def replace_media_with_hashes(raw: bytes) -> tuple[bytes, int]:
    """Replace each long data URL or `data` string with its hash. Return the JSON and the count."""
    view = memoryview(raw)
    parts: list[bytes | memoryview] = []
    stride, copied_until = max(_MIN_MEDIA_SIZE, len(raw) // _MAX_PROBES), 0
    probe = stride
    while (end := raw.find(b'"', probe)) >= 0:
        start = raw.rfind(b'"', 0, probe) + 1
        if end - start >= _MIN_MEDIA_SIZE and _is_media(raw, start, end):
            parts += view[copied_until:start], xxh3_64_hexdigest(view[start:end]).encode()
            copied_until = end
        probe = end + stride
    return b"".join([*parts, view[copied_until:]]) if parts else raw, len(parts) // 2


def _is_media(raw: bytes, start: int, end: int) -> bool:
    """Return whether `raw[start:end]` is a complete JSON string that contains encoded data."""
    preceding, head = raw[max(start - 32, 0) : start], raw[start : start + 1024]
    if start == 0 or preceding.endswith(b'\\"') or raw[end - 1 : end] == b"\\" or b" " in head:
        return False
    return head.startswith(b"data:") or _DATA_KEY.search(preceding) is not None


def estimate_text_size(raw: bytes) -> int:
    """Estimate the UTF-8 size of `raw` after unescaping."""
    stride = max(len(raw) // _WINDOW_COUNT, _WINDOW_SIZE)
    sampled_size = escape_overhead = 0
    for start in range(0, len(raw), stride):
        window = raw[start : start + _WINDOW_SIZE]
        sampled_size += len(window)
        # `\n` is one byte shorter, `\u4e2d` three, `\u00e9` and half of a surrogate pair four.
        escape_overhead += window.count(b"\\") - window.count(b"\\\\") + 2 * window.count(b"\\u")
        escape_overhead += len(_TWO_BYTE_ESCAPE.findall(window))
    return len(raw) - len(raw) * escape_overhead // sampled_size
