"""Escaping of untrusted text, and detection of invisible characters."""

import stringprep
import unicodedata

# The Hangul fillers and the empty Braille pattern: letters and symbols that render as blanks.
_BLANK_GLYPHS = "\u115f\u1160\u3164\uffa0\u2800"


def escape_unprintable(text: str) -> str:
    """Escape non-printable characters, such as newlines and terminal control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _is_blank(character: str) -> bool:
    return character.isspace() or character in _BLANK_GLYPHS


def _is_zero_width(character: str) -> bool:
    return unicodedata.category(character) == "Cf" or stringprep.in_table_b1(character)


def _list_invisible(text: str) -> list[str]:
    """Return the non-ASCII characters that render as a space or have zero width."""
    if text.isascii():
        return []
    return [c for c in text if c > "~" and (_is_blank(c) or _is_zero_width(c))]


def strip_invisible(text: str) -> str:
    """Remove invisible characters from both ends, with any spaces among them."""
    return text.strip(" " + "".join(invisible)) if (invisible := _list_invisible(text)) else text


def describe_invisible(text: str) -> str:
    """Return a clause that names the first invisible character in `text`, or ""."""
    for character in _list_invisible(text):
        return f"contains U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()
    return ""


def normalize_name(text: str) -> str:
    """Return the canonical form of `text`: NFC, no zero-width characters, single plain spaces."""
    if not text.isascii():
        visible = (" " if _is_blank(c) else c for c in text if not _is_zero_width(c))
        text = unicodedata.normalize("NFC", "".join(visible))
    return " ".join(text.split())
