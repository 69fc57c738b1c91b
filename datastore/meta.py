"""The key of a Kubernetes object, and the metadata fields that decisions depend on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple, Self, override

from datastore.spec import Problem


class Key(NamedTuple):
    namespace: str
    name: str

    @override
    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True)
class Meta:
    key: Key
    uid: str = ""
    generation: int = 0
    creation_timestamp: str = ""
    """RFC 3339 in UTC, so that string order is chronological."""
    annotations: Mapping[str, str] = field(default_factory=dict)
    """Only `inferlane/` annotations. kubectl's last-applied annotation copies the whole object."""
    finalizers: tuple[str, ...] = ()
    """Only `inferlane/` finalizers."""
    terminating: bool = False

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        metadata = document["metadata"]
        annotations = metadata.get("annotations") or {}
        raw_finalizers = metadata.get("finalizers")
        # Finalizers from a manifest file are not validated.
        finalizers = map(str, raw_finalizers) if isinstance(raw_finalizers, list) else ()
        return cls(
            Key(metadata.get("namespace") or "default", metadata["name"]),
            metadata.get("uid") or "",
            metadata.get("generation") or 0,
            metadata.get("creationTimestamp") or "",
            {name: value for name, value in annotations.items() if name.startswith("inferlane/")},
            tuple(name for name in finalizers if name.startswith("inferlane/")),
            bool(metadata.get("deletionTimestamp")),
        )

    def find_misspelled_annotations(self, known_names: Sequence[str]) -> Iterator[Problem]:
        for name in self.annotations:
            if name not in known_names and (
                suggestions := get_close_matches(name, known_names, n=1, cutoff=0.85)
            ):
                cause = f"unknown annotation; did you mean {suggestions[0]!r}?"
                yield Problem(("metadata", "annotations", name), cause)
