"""Parses an engine's `/v1/models` response."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import msgspec

_MAX_ENTRIES = 4096
_MAX_TEXT_LENGTH = 256 << 10


class ModelMetadata(NamedTuple):
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class ModelList(NamedTuple):
    names: frozenset[str]
    """All model names that the engine accepts."""
    adapters: frozenset[str] = frozenset()
    """The subset of `names` that are LoRA adapters."""
    is_sglang: bool = False
    metadata: Mapping[str, ModelMetadata] = MappingProxyType({})
    context_length: int = 0
    """The largest `max_model_len`, or 0."""

    def get_metadata(self, name: str, *, allow_any_name: bool) -> ModelMetadata | None:
        """Return the metadata of `name`.

        With `allow_any_name`, fall back to SGLang's base model, which it serves under every name.
        """
        if self.is_sglang and allow_any_name and name not in self.metadata:
            name = min(self.names - self.adapters, default=name)
        return self.metadata.get(name)


class _ModelEntry(msgspec.Struct):
    id: str
    parent: str | None = None
    owned_by: object = None
    root: object = None
    max_model_len: object = None

    @property
    def metadata(self) -> ModelMetadata:
        root, length = self.root, self.max_model_len
        length = length if type(length) is int and 0 < length < 1 << 63 else None
        return ModelMetadata(root if type(root) is str else None, self.parent, length)


class _ModelListDocument(msgspec.Struct):
    data: list[_ModelEntry] | None


def parse_models(body: bytes) -> ModelList:
    """Parse `body`. Raise `ValueError` if it is not a model list, or exceeds a size limit."""
    try:
        entries = msgspec.json.decode(body, type=_ModelListDocument).data or []
    except (ValueError, RecursionError) as error:
        raise ValueError(f"sent what is not a list of models ({error})") from None
    if len(entries) > _MAX_ENTRIES:
        raise ValueError(f"lists {len(entries)} models, over the limit of {_MAX_ENTRIES}")
    texts = (text for entry in entries for text in (entry.id, entry.parent, entry.metadata.root))
    if sum(len(text) for text in texts if text) > _MAX_TEXT_LENGTH:
        raise ValueError(f"lists names and paths over the limit of {_MAX_TEXT_LENGTH} characters")
    return ModelList(
        frozenset(entry.id for entry in entries),
        frozenset(entry.id for entry in entries if entry.parent),
        any(entry.owned_by == "sglang" for entry in entries),
        {entry.id: entry.metadata for entry in entries},
        max((entry.metadata.max_model_len or 0 for entry in entries), default=0),
    )
