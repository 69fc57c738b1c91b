"""The planner's view of a PersistentVolumeClaim."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from controller.kube.resources import Json
from controller.runtime.owners import Owner, get_controller_owner
from controller.workloads.statefulset.stateful_pod import split_ordinal
from datastore.meta import Key


@dataclass(frozen=True, slots=True)
class Claim:
    name: str
    namespace: str = "default"
    uid: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    owner: Owner | None = None
    """The controller among the `owners`."""
    owners: tuple[Owner, ...] = ()
    terminating: bool = False

    @classmethod
    def parse(cls, document: Json) -> Self | None:
        """Parse a claim. Return None if its name has no ordinal, so that no set can use it."""
        metadata = document["metadata"]
        if split_ordinal(metadata["name"]) is None:
            return None
        namespace = metadata["namespace"]
        owners = tuple(
            Owner(ref["apiVersion"], ref["kind"], namespace, ref["name"], ref["uid"])
            for ref in metadata.get("ownerReferences") or ()
        )
        return cls(
            metadata["name"],
            namespace,
            metadata["uid"],
            metadata.get("labels") or {},
            get_controller_owner(metadata),
            owners,
            bool(metadata.get("deletionTimestamp")),
        )

    def get_candidate_set_keys(self) -> list[Key]:
        """Return every set that `<template>-<set>-<ordinal>` can name. Both may contain dashes."""
        parts = self.name.split("-")[:-1]
        return [Key(self.namespace, "-".join(parts[start:])) for start in range(1, len(parts))]
