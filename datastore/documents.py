"""Parses YAML and JSON into documents with line numbers, for use in error messages.

Manifests are parsed as kubectl parses them, which differs from PyYAML's defaults: dates and `12:30`
stay strings, `8e3` is an integer, and keys are always strings. Values are therefore built from
libyaml's events, which also allows rejecting duplicate keys and limiting nesting depth and alias
expansion.

kubectl never reads the config file or the key file, so those use `for_kubectl=False`.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import yaml

from datastore.text import strip_invisible

_MAX_DEPTH = 100
_MAX_DEPTH_MESSAGE = f"nested more than {_MAX_DEPTH} levels deep"
# Alias expansion is limited to about kubectl's ratio, and to an absolute maximum.
_BASE_ALIASED_VALUES = 10_000
_ALIASED_VALUES_PER_LITERAL = 100
_MAX_ALIASED_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 64
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_KEYWORD_SCALARS: dict[str, bool | None] = {
    spelling: value
    for words, value in (("y yes true on", True), ("n no false off", False), ("null ~", None))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(0x[0-9a-fA-F_]+|0o[0-7_]+|0b[01_]+|[0-9][0-9_]{0,30})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?")
_LEADING_ZERO = re.compile(r"[-+]?0[0-9_]+")
_DOT_AS_SEPARATOR = re.compile(r"[1-9][0-9]{0,2}\.000")
_WHITESPACE = re.compile(r"\s*")
# (line pattern, cause) pairs. libyaml reports these errors on the matching line or the next.
_COMMON_SYNTAX_ERRORS = (
    (r" *\t", "indented with a tab; YAML allows only spaces"),
    (r" *```", "a Markdown code fence is not YAML; remove it"),
    (r" *(//|/\*)", "JSON has no comments, and those of YAML start with #"),
    (r" *\* *:", 'a bare * starts a YAML alias; write "*" in quotes'),
    (r"[^#]*[:-]\xa0", "found a no-break space; use a plain space"),
)


class DocumentError(ValueError):
    """The input is not valid YAML or JSON. `cause` never quotes it, since it may hold secrets."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line = line
        self.cause = cause


@dataclass(slots=True)
class Document:
    """A JSON-like value, with its line number and a `Document` for each child."""

    data: object
    line: int
    children: dict[str | int, Document] = field(default_factory=dict)
    size: int = 1
    """The value count with aliases expanded. A long string counts as several values."""
    height: int = 0
    source: str = ""
    """The source text of a YAML scalar."""

    def walk(
        self, path: tuple[str | int, ...] = ()
    ) -> Iterator[tuple[tuple[str | int, ...], Document]]:
        """Yield the path and node of this value and of all its descendants."""
        yield path, self
        for name, child in self.children.items():
            yield from child.walk((*path, name))

    def get_decimal_value(self) -> int | None:
        """Return the decimal value of an integer that was parsed as octal: 10 for `010`."""
        if type(self.data) is not int or not _LEADING_ZERO.fullmatch(self.source):
            return None
        decimal = int(self.source.replace("_", ""))
        return None if decimal == self.data else decimal

    def get_line(self, path: Iterable[str | int]) -> int:
        return self.find_nearest(path).line

    def find_nearest(self, path: Iterable[str | int]) -> Document:
        """Return the node at `path`, or its nearest existing ancestor."""
        node = self
        for segment in path:
            if segment not in node.children:
                break
            node = node.children[segment]
        return node


def parse_documents(raw: bytes, *, for_kubectl: bool = True) -> list[Document]:
    """Parse the non-empty documents of a YAML or JSON file.

    If `for_kubectl` is false, `010` is decimal, invisible characters around a plain scalar are
    stripped, and an unknown tag is an error.
    """
    text = _decode_text(raw)
    try:
        documents = list(_DocumentBuilder(text, for_kubectl).iter_documents())
    except yaml.YAMLError as error:
        # libyaml parses most JSON, but not surrogate escapes or concatenated objects.
        if not re.match(r'[\s\[]*\{\s*"', text) or "\n---" in text:
            raise _to_document_error(error, text) from None
        documents = list(_parse_json_documents(text))
    return [document for document in documents if document.data is not None]


def parse_manifests(raw: bytes) -> list[Document]:
    """Parse documents, and replace each `kind: List` with its items."""
    return [item for document in parse_documents(raw) for item in _flatten_lists(document)]


def _flatten_lists(document: Document) -> Iterator[Document]:
    data = document.data
    if isinstance(data, list):
        for item in document.children.values():
            yield from _flatten_lists(item)
    elif isinstance(data, dict) and str(data.get("kind")).endswith("List") and "items" in data:
        for item in _flatten_lists(document.children["items"]):
            if isinstance(item.data, dict) and data["kind"] != "List":
                # The API server omits these from the items of a typed list such as PodList.
                item.data.setdefault("kind", data["kind"].removesuffix("List"))
                item.data.setdefault("apiVersion", data.get("apiVersion"))
            yield item
    elif data is not None:
        yield document


def _decode_text(raw: bytes) -> str:
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        cause = f"byte 0x{error.object[error.start]:02x} cannot be decoded; save the file as UTF-8"
        raise DocumentError(line, cause) from None
    # Files joined with `cat` keep a byte order mark each; DOS tools end a file with Ctrl-Z.
    text = re.sub(r"\r\n?", "\n", text).replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _to_document_error(error: yaml.YAMLError, text: str) -> DocumentError:
    if isinstance(error, yaml.reader.ReaderError):
        character = chr(error.character) if isinstance(error.character, int) else error.character
        line = text.count("\n", 0, max(text.find(character), 0)) + 1
        return DocumentError(line, f"the control character {character!r} is not allowed")
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return DocumentError(1, f"not valid YAML: {error}")
    lines = text.rstrip("\n").split("\n")
    index = min(error.problem_mark.line, len(lines) - 1)
    for line_index in (index, max(index - 1, 0)):
        for pattern, cause in _COMMON_SYNTAX_ERRORS:
            if re.match(pattern, lines[line_index]):
                return DocumentError(line_index + 1, cause)
    cause = f"not valid YAML: {error.problem}"
    if error.context_mark is not None and error.context_mark.line != index:
        cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return DocumentError(index + 1, cause)


def _parse_json_documents(text: str) -> Iterator[Document]:
    decoder = json.JSONDecoder()
    position, line = 0, 1
    while (whitespace := _WHITESPACE.match(text, position)) and whitespace.end() < len(text):
        line += whitespace.group().count("\n")
        try:
            data, position = decoder.raw_decode(text, whitespace.end())
            yield _build_json_document(data, line)
        except json.JSONDecodeError as error:
            raise DocumentError(error.lineno, f"not valid JSON: {error.msg}") from None
        except DocumentError:
            raise
        except RecursionError, ValueError:
            raise DocumentError(line, "a value is too deeply nested or too long") from None
        line += text.count("\n", whitespace.end(), position)


def _build_json_document(data: object, line: int, depth: int = 0) -> Document:
    if depth > _MAX_DEPTH:
        raise DocumentError(line, _MAX_DEPTH_MESSAGE)
    document = Document(data, line)
    if isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            document.children[key] = _build_json_document(value, line, depth + 1)
    return document


def _parse_scalar(event: yaml.ScalarEvent, for_kubectl: bool) -> object:
    text = (
        event.value if for_kubectl or event.style else strip_invisible(event.value) or event.value
    )
    if not for_kubectl and event.tag not in (None, "!") and not str(event.tag).startswith("tag:"):
        # `key: !env NAME` would make NAME the key.
        raise DocumentError(
            _get_event_line(event), "tags are not supported; quote a value that starts with !"
        )
    if event.tag in ("!", "tag:yaml.org,2002:str") or (event.style and event.tag is None):
        return text
    if text in _KEYWORD_SCALARS:
        return _KEYWORD_SCALARS[text]
    if _INTEGER.fullmatch(text):
        digits = text.replace("_", "")
        try:
            if not _LEADING_ZERO.fullmatch(digits):
                return int(digits, 0)
            return int(digits, 8 if for_kubectl else 10)
        except ValueError:
            pass
    if not _FLOAT.fullmatch(text):
        return text
    number = float(text)
    # `10.000` may mean ten thousand. It stays a float, so that integer fields reject it.
    return int(number) if number.is_integer() and not _DOT_AS_SEPARATOR.fullmatch(text) else number


def _compute_text_size(text: str) -> int:
    return 1 + len(text) // _CHARACTERS_PER_VALUE


def _get_event_line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


class _DocumentBuilder:
    def __init__(self, text: str, for_kubectl: bool) -> None:
        self._for_kubectl = for_kubectl
        self._events: Iterator[yaml.Event] = yaml.parse(text, _LOADER)
        self._anchors: dict[str | None, Document] = {}
        self._literal_size = self._aliased_size = 0

    def iter_documents(self) -> Iterator[Document]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._build_value(event, _get_event_line(event), 0)

    def _iter_children(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _build_value(self, event: yaml.NodeEvent, line: int, depth: int) -> Document:
        if depth > _MAX_DEPTH:
            raise DocumentError(line, _MAX_DEPTH_MESSAGE)
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event, line, depth)
        if isinstance(event, yaml.ScalarEvent):
            data = _parse_scalar(event, self._for_kubectl)
            document = Document(
                data, line, size=_compute_text_size(event.value), source=event.value
            )
            self._literal_size += document.size
        else:
            if isinstance(event, yaml.MappingStartEvent):
                parts = self._build_fields(depth + 1, bool(event.flow_style))
                document = Document({key: child.data for key, child in parts.items()}, line, parts)
            else:
                items = [
                    self._build_value(item, _get_event_line(item), depth + 1)
                    for item in self._iter_children()
                ]
                document = Document([item.data for item in items], line, dict(enumerate(items)))
            for name, child in document.children.items():
                document.size += child.size + _compute_text_size(str(name)) - 1
                document.height = max(document.height, child.height + 1)
        if event.anchor:
            self._anchors[event.anchor] = document
        return document

    def _resolve_alias(self, event: yaml.AliasEvent, line: int, depth: int) -> Document:
        target = self._anchors.get(event.anchor)
        if target is None:
            cause = "an alias has no complete anchor before it; quote a value that starts with *"
            raise DocumentError(line, cause)
        if depth + target.height > _MAX_DEPTH:
            raise DocumentError(line, _MAX_DEPTH_MESSAGE)
        self._aliased_size += target.size
        limit = min(
            _BASE_ALIASED_VALUES + _ALIASED_VALUES_PER_LITERAL * self._literal_size,
            _MAX_ALIASED_VALUES,
        )
        if self._aliased_size > limit:
            raise DocumentError(line, f"aliases expand to over {limit:,} values")
        return replace(target, line=line)

    def _build_fields(self, depth: int, is_flow: bool) -> dict[str | int, Document]:
        fields: dict[str | int, Document] = {}
        merged: dict[str | int, Document] = {}
        children, follows_integer = self._iter_children(), False
        for event in children:
            key = self._build_value(event, _get_event_line(event), depth)
            if isinstance(key.data, dict | list):
                raise DocumentError(
                    key.line, "a key must be a string; is this an unrendered template?"
                )
            name = event.value if isinstance(event, yaml.ScalarEvent) else str(key.data)
            if name.startswith("\xa0"):
                raise DocumentError(key.line, "indented with no-break spaces; use plain spaces")
            value = self._build_value(next(children), key.line, depth)
            if is_flow and follows_integer and name[:1].isdigit() and value.data is None:
                cause = "inside { }, a comma ends a number; write it without separators"
                raise DocumentError(key.line, cause)
            follows_integer = type(value.data) is int
            if name == "<<":
                for base in value.children.values() if isinstance(value.data, list) else [value]:
                    if not isinstance(base.data, dict):
                        raise DocumentError(key.line, "only mappings can be merged with <<")
                    merged = base.children | merged
            elif name in fields:
                hint = "; is a --- missing?" if name in ("apiVersion", "kind") else ""
                cause = f"this field is already set on line {fields[name].line}{hint}"
                raise DocumentError(key.line, cause)
            else:
                fields[name] = value
        return merged | fields
