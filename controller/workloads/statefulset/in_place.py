"""A set's in-place updates: the change, and its pod annotations in Fluid's format.

Two annotations store all of an update's progress, so a new controller can resume it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

import msgspec

from controller.workloads import in_place
from controller.workloads.in_place import LastContainerStatus
from controller.workloads.pods import WorkloadPod
from controller.workloads.statefulset.revision_template import RevisionTemplate
from datastore.workloads.pod_state import GRACE_ANNOTATION, STATE_ANNOTATION

GATE = "InPlaceUpdateReady"


class InPlaceChange(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The diff of two templates, and the value of the grace annotation. None removes a key."""

    revision: str = ""
    container_images: dict[str, str] = {}
    labels: dict[str, str | None] = {}
    annotations: dict[str, str | None] = {}
    finalizers: dict[str, bool] = {}
    """True adds a finalizer, and False removes it."""
    grace_seconds: int = 0


class _FluidUpdateState(msgspec.Struct, frozen=True, rename="camel"):
    revision: str
    update_timestamp: datetime
    update_images: bool = False
    last_container_statuses: dict[str, LastContainerStatus] | None = None


def compute_in_place_change(
    old: RevisionTemplate, new: RevisionTemplate, revision: str
) -> InPlaceChange | None:
    """Return the diff, or None if more than metadata and container images differ."""
    if old.immutable_spec != new.immutable_spec or not all(new.images.values()):
        return None
    added_or_removed = sorted(set(old.finalizers) ^ set(new.finalizers))
    return InPlaceChange(
        revision,
        {name: image for name, image in new.images.items() if old.images[name] != image},
        _diff_metadata(old.labels, new.labels),
        _diff_metadata(old.annotations, new.annotations),
        {finalizer: finalizer in new.finalizers for finalizer in added_or_removed},
    )


def _diff_metadata(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    return {key: new.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}


@dataclass(frozen=True, slots=True)
class InPlaceProgress:
    """The progress of a pod's last in-place update."""

    pending_containers: Mapping[str, LastContainerStatus]
    """The containers that do not run their new image yet."""
    pending_change: InPlaceChange | None = None
    """The change to apply when the grace period ends."""
    started_at: float = 0.0

    @classmethod
    def from_pod(cls, pod: WorkloadPod) -> Self:
        """Parse the annotations of `pod`. Raise `ValueError` if one is malformed."""
        state, grace = (pod.annotations.get(name) for name in (STATE_ANNOTATION, GRACE_ANNOTATION))
        pending_change = msgspec.json.decode(grace, type=InPlaceChange) if grace else None
        if not state:
            return cls({}, pending_change)
        decoded = msgspec.json.decode(state, type=_FluidUpdateState)
        pending_containers = in_place.find_pending_containers(
            pod, decoded.last_container_statuses or {}
        )
        return cls(pending_containers, pending_change, decoded.update_timestamp.timestamp())

    @property
    def active(self) -> bool:
        return bool(self.pending_change or self.pending_containers)

    @property
    def grace_deadline(self) -> float:
        return self.started_at + (self.pending_change.grace_seconds if self.pending_change else 0)

    def merge_pending_change(self, pod: WorkloadPod, change: InPlaceChange) -> InPlaceChange:
        """Merge `change` with the unapplied pending change. Omit images that `pod` already has."""
        pending_change = self.pending_change or InPlaceChange()
        images = pending_change.container_images | change.container_images
        changed_names = [c.name for c in pod.containers if images.get(c.name, c.image) != c.image]
        return InPlaceChange(
            change.revision,
            {name: images[name] for name in changed_names},
            pending_change.labels | change.labels,
            pending_change.annotations | change.annotations,
            pending_change.finalizers | change.finalizers,
        )

    def build_grace_annotations(
        self, change: InPlaceChange, grace_seconds: int, now: float
    ) -> dict[str, str | None]:
        """Build the annotations that defer `change` by `grace_seconds`."""
        pending_change = msgspec.structs.replace(change, grace_seconds=grace_seconds)
        return _build_annotations(change, now, dict(self.pending_containers), pending_change)

    def build_apply_annotations(
        self, pod: WorkloadPod, change: InPlaceChange, now: float
    ) -> dict[str, str | None]:
        """Build the annotations to write in the same patch as `change`."""
        last_statuses = in_place.record_container_statuses(
            pod, self.pending_containers, change.container_images
        )
        return _build_annotations(
            change, self.started_at if change is self.pending_change else now, last_statuses, None
        )


def _build_annotations(
    change: InPlaceChange,
    started_at: float,
    last_statuses: dict[str, LastContainerStatus],
    pending_change: InPlaceChange | None,
) -> dict[str, str | None]:
    update_time = datetime.fromtimestamp(started_at, UTC)
    state = _FluidUpdateState(
        change.revision, update_time, bool(change.container_images or last_statuses), last_statuses
    )
    return {
        STATE_ANNOTATION: msgspec.json.encode(state).decode(),
        GRACE_ANNOTATION: msgspec.json.encode(pending_change).decode() if pending_change else None,
    }
