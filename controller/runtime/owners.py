"""Owner references. Ownership is by UID, so a recreated owner inherits no children."""

from collections.abc import Mapping
from dataclasses import dataclass
from sys import intern
from typing import Any, Self

from datastore.kind import Kind
from datastore.meta import Key, Meta


@dataclass(frozen=True, slots=True)
class Owner:
    api_version: str
    kind: str
    namespace: str
    name: str
    uid: str

    @classmethod
    def from_meta(cls, kind: Kind[Any], meta: Meta) -> Self:
        return cls(kind.api_version, kind.name, *meta.key, meta.uid)

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)

    def build_reference(self, block: bool = True) -> dict[str, str | bool]:
        """Build the controller entry for a child's `ownerReferences`."""
        return {
            "apiVersion": self.api_version,
            "kind": self.kind,
            "name": self.name,
            "uid": self.uid,
            "controller": True,
            "blockOwnerDeletion": block,
        }


def get_controller_owner(metadata: Mapping[str, Any]) -> Owner | None:
    for reference in metadata.get("ownerReferences") or ():
        if reference.get("controller"):
            return Owner(
                intern(reference["apiVersion"]),
                intern(reference["kind"]),
                intern(metadata["namespace"]),
                intern(reference["name"]),
                intern(reference["uid"]),
            )
    return None
