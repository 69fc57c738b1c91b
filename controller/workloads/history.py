"""A workload's revision history: one ControllerRevision for each template that it has had.

Revision numbers are unique, and the spec's revision has the highest. A rollback to an earlier
template reuses its revision under a new number. Each kind defines the format of the data and
matches revisions by content, so that another controller's pods are not outdated because of their
hash.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count
from typing import Any, override

import orjson

from controller.kube.resources import Json
from controller.runtime.children import ChildClient
from controller.runtime.owners import Owner, get_controller_owner
from controller.workloads.steps import Create, Delete, Patch, Step

CHANGE_CAUSE = "kubernetes.io/change-cause"


@dataclass(frozen=True, slots=True)
class Revision:
    name: str
    data: Json = field(default_factory=dict)
    number: int = 1
    uid: str = ""
    resource_version: str = ""
    owner: Owner | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    namespace: str = "default"
    owner_references: tuple[Json, ...] = ()
    created: str = ""
    _decoded: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)

    def decode_with[T](self, decoder: Callable[[Revision], T]) -> T:
        """Return `decoder(self)`, cached because every reconcile reads every revision."""
        if decoder not in self._decoded:
            self._decoded[decoder] = decoder(self)
        decoded: T = self._decoded[decoder]
        return decoded


def parse_revision(document: Json) -> Revision:
    metadata, data = document["metadata"], document.get("data")
    return Revision(
        metadata["name"],
        data if isinstance(data, dict) else {},
        document.get("revision", 0),
        metadata["uid"],
        metadata["resourceVersion"],
        get_controller_owner(metadata),
        metadata.get("labels") or {},
        metadata.get("annotations") or {},
        metadata["namespace"],
        tuple(metadata.get("ownerReferences") or ()),
        metadata.get("creationTimestamp") or "",
    )


def compute_content_hash(value: object) -> str:
    """Return a 10-character hash of the JSON `value`, independent of key order."""
    return sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:10]


def sort_oldest_first(revisions: Iterable[Revision]) -> list[Revision]:
    return sorted(
        revisions, key=lambda revision: (revision.number, revision.created, revision.name)
    )


def find_unused_name(
    build_name: Callable[[int], str], is_name_taken: Callable[[str], bool], collision_count: int
) -> tuple[str, int]:
    """Return an unused revision name, and the collision count that produced it."""
    names = ((build_name(salt), salt) for salt in count(collision_count))
    return next((name, salt) for name, salt in names if not is_name_taken(name))


def record_revision(
    owner: Owner,
    stored: Iterable[Revision],
    name: str,
    build_content: Callable[[], tuple[Json, Mapping[str, str]]],
    change_cause: str = "",
) -> Iterator[Step]:
    """Yield the steps that make `name` the newest revision.

    `build_content` returns the data and labels of a revision that has to be created.
    """
    revisions = sort_oldest_first(stored)
    update = next((revision for revision in revisions if revision.name == name), None)
    number = 0
    for revision in revisions:
        if revision is not update:
            # Kthena and our first release stored every ModelServing revision with the number 1.
            number = max(number + 1, revision.number)
            yield from _renumber_revision(revision, number)
    annotations = {CHANGE_CAUSE: change_cause} if change_cause else {}
    if update is None:
        data, labels = build_content()
        metadata = {
            "name": name,
            "namespace": owner.namespace,
            "labels": dict(labels),
            "annotations": annotations,
            "ownerReferences": [owner.build_reference()],
        }
        manifest = {"metadata": metadata, "revision": number + 1, "data": data}
        yield Create("ControllerRevision", manifest)
        return
    yield from _renumber_revision(update, max(number + 1, update.number))
    if not annotations.items() <= update.annotations.items():
        patch = {"metadata": {"annotations": annotations}}
        yield Patch("ControllerRevision", update, patch, "recorded the change cause")


def _renumber_revision(revision: Revision, number: int) -> Iterator[Step]:
    if number != revision.number:
        yield Patch("ControllerRevision", revision, {"revision": number}, f"renumbered to {number}")


def prune_revisions(
    stored: Iterable[Revision], retained_names: Collection[str], limit: int
) -> Iterator[Step]:
    """Delete the revisions not in `retained_names`, except the newest `limit` of them."""
    unused = sort_oldest_first(
        revision for revision in stored if revision.name not in retained_names
    )
    for revision in unused[: max(0, len(unused) - limit)]:
        yield Delete("ControllerRevision", revision, "exceeds revisionHistoryLimit")


class RevisionChildren(ChildClient[Revision]):
    @override
    async def create(self, owner: Owner, manifest: Json, *, strict: bool = False) -> Json:
        encoded = manifest | {"data": _encode_like_go(manifest["data"])}
        return await super().create(owner, encoded, strict=strict)


def _encode_like_go(data: Json) -> orjson.Fragment:
    """Encode `data` exactly as Go does.

    The API server re-encodes a revision's data on each patch and compares it byte by byte. With any
    other encoding it rejects every patch, even that of `kubectl delete --cascade=orphan`.
    """
    text = orjson.dumps(data, option=orjson.OPT_SORT_KEYS).decode()
    return orjson.Fragment(text.translate({ord(c): f"\\u{ord(c):04x}" for c in "<>&\u2028\u2029"}))
