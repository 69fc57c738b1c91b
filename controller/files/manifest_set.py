"""Finds and parses manifest files, for both `check` and `serve --manifests`."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, override

from controller.routing import kinds
from datastore.documents import Document, DocumentError, parse_manifests
from datastore.kind import Kind
from datastore.kinds import KINDS
from datastore.manifests import Manifest, read_manifest
from datastore.meta import Key
from datastore.provider import EXTERNAL_MODEL_PROVIDER
from datastore.redaction import redact_problem
from datastore.spec import FieldPath, InvalidSpecError, Problem
from datastore.text import escape_unprintable

_SUFFIXES = (".yaml", ".yml", ".json")
_SENSITIVE_KINDS = ("Secret", EXTERNAL_MODEL_PROVIDER.name)


class Finding(NamedTuple):
    """An error or warning in compiler format, so that editors and CI can link to the line."""

    file: str
    line: int | None
    text: str

    @override
    def __str__(self) -> str:
        location = self.file if self.line is None else f"{self.file}:{self.line}"
        return escape_unprintable(f"{location}: {self.text}")


class LocatedManifest(NamedTuple):
    manifest: Manifest
    file: str
    document: Document

    def build_finding(self, path: FieldPath, cause: str) -> Finding:
        return _build_finding(self.file, self.document, Problem(path, cause))


def get_known_kinds(routed: Iterable[kinds.RoutedKind]) -> dict[str, Kind[Any]]:
    """Return the project's own kinds and the other routed kinds, by name."""
    return {kind.name: kind for kind in (*KINDS, *(entry.kind for entry in routed)) if kind}


@dataclass
class ManifestSet:
    """The objects and errors of a set of manifest files."""

    objects: dict[tuple[str, Key], LocatedManifest] = field(default_factory=dict)
    errors: list[Finding] = field(default_factory=list)
    blank_files: set[str] = field(default_factory=set)
    file_count: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of documents of unsupported kinds, by kind."""
    known_kinds: dict[str, Kind[Any]] = field(
        default_factory=lambda: get_known_kinds(kinds.ROUTED_KINDS)
    )

    def add_paths(self, paths: Iterable[Path], *, recursive: bool = True) -> None:
        for path in list_manifest_files(paths, recursive=recursive):
            try:
                self.add_file(str(path), path.read_bytes())
            except OSError as error:
                self.errors.append(Finding(str(path), None, error.strerror or str(error)))

    def add_file(self, file: str, raw: bytes) -> None:
        self.file_count += 1
        if not raw.strip():
            self.blank_files.add(file)
        try:
            documents = parse_manifests(raw)
        except DocumentError as error:
            self.errors.append(Finding(file, error.line, error.cause))
            return
        for document in documents:
            try:
                manifest = read_manifest(document, self.known_kinds)
            except InvalidSpecError as error:
                findings = (_build_finding(file, document, problem) for problem in error.problems)
                self.errors += sorted(findings)
                continue
            if manifest is None:
                kind = document.children.get("kind")
                self.skipped[str(kind.data) if kind else "without a kind"] += 1
                continue
            located = LocatedManifest(manifest, file, document)
            first = self.objects.setdefault((manifest.kind, manifest.key), located)
            if first.manifest != manifest:
                cause = f"is already defined differently at {first.file}:{first.document.line}"
                self.errors.append(located.build_finding(("metadata", "name"), cause))


def list_manifest_files(paths: Iterable[Path], *, recursive: bool = True) -> list[Path]:
    """List each file in `paths`, and the YAML and JSON files in each directory."""
    visited: set[str] = set()
    return [file for path in paths for file in _walk_path(path, visited, recursive)]


def _walk_path(path: Path, visited: set[str], recursive: bool) -> Iterator[Path]:
    if (real_path := os.path.realpath(path)) in visited:
        return
    visited.add(real_path)
    try:
        names = sorted(os.listdir(path))
    except OSError:
        yield path  # A file, or an unreadable path whose error the read reports.
        return
    for name in names:
        # Hidden entries are editors' temporary files, and the kubelet's ..data directories.
        if name.startswith("."):
            continue
        child = path / name
        is_manifest = name.lower().endswith(_SUFFIXES) and _may_be_file(child)
        if is_manifest or (recursive and os.path.isdir(child)):
            yield from _walk_path(child, visited, recursive)


def _may_be_file(path: Path) -> bool:
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return False
    except OSError:
        return True  # The read reports the error. Skipping it would drop its objects.


def _build_finding(file: str, document: Document, problem: Problem) -> Finding:
    body = document.data if isinstance(document.data, dict) else {}
    metadata = body.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if body.get("kind") in _SENSITIVE_KINDS and len(str(name).split()) > 1:
        name = None  # An over-indented line was folded into it, and may be a secret.
    subject = " ".join(part for part in (body.get("kind"), name) if isinstance(part, str))
    message = redact_problem(problem, document) if body.get("kind") in _SENSITIVE_KINDS else problem
    return Finding(
        file, document.get_line(problem.path), f"{subject}: {message}" if subject else str(message)
    )
