"""Adopts the orphans that match a set, and releases the pods that no longer match it."""

from collections.abc import Iterable, Iterator

from controller.kube.resources import Json
from controller.runtime.owners import Owner
from controller.workloads.history import Revision
from controller.workloads.pods import WorkloadPod
from controller.workloads.shared import SharedWorkloadState
from controller.workloads.statefulset.stateful_pod import split_ordinal
from controller.workloads.steps import ConfirmOwner, Patch, RecordEvent, Step
from datastore.meta import Key
from datastore.selector import LabelSelector


def get_set_key_for_pod(key: Key) -> Key | None:
    parts = split_ordinal(key.name)
    return Key(key.namespace, parts[0]) if parts else None


def get_set_key_for_revision(key: Key) -> Key:
    return Key(key.namespace, key.name.rpartition("-")[0])


class AdoptionPlanner:
    def __init__(self, shared: SharedWorkloadState) -> None:
        self._shared = shared
        self._pods_by_set_name = shared.pods.informer.add_index(
            lambda pod: filter(None, [get_set_key_for_pod(pod.key)])
        )
        self._orphan_revisions = shared.revisions.informer.add_index(_index_orphan_revision)

    def get_pods_by_set_name(self, owner: Owner) -> list[WorkloadPod]:
        """Return the pods named `<set>-<ordinal>`, regardless of their owner."""
        return self._pods_by_set_name[owner.key]

    def build_steps(self, owner: Owner, selector: LabelSelector) -> Iterator[Step]:
        revisions = [r for r in self._orphan_revisions[owner.key] if selector.matches(r.labels)]
        orphans = [
            pod
            for pod in self.get_pods_by_set_name(owner)
            if pod.owner is None and not pod.terminating and selector.matches(pod.labels)
        ]
        pods_to_release = [
            pod
            for pod in self._shared.pods.list_owned_by(owner)
            if not pod.terminating and not selector.matches(pod.labels)
        ]
        if revisions or orphans:
            yield ConfirmOwner()
        for revision in revisions:
            # A strategic patch would reorder the keys of its data, which must not change.
            patch = _build_owner_patch(
                revision, *revision.owner_references, owner.build_reference()
            )
            yield Patch("ControllerRevision", revision, patch, "adopted")
        for pod in orphans:
            patch = _build_owner_patch(pod, owner.build_reference())
            yield Patch("Pod", pod, patch, "adopted", "strategic")
            yield RecordEvent("AdoptedPod", f"Adopted pod {pod.name}")
        for pod in pods_to_release:
            patch = _build_owner_patch(pod, {"$patch": "delete", "uid": owner.uid})
            yield Patch("Pod", pod, patch, "released", "strategic")
            message = f"Released pod {pod.name}, which no longer matches the selector"
            yield RecordEvent("ReleasedPod", message)


def _index_orphan_revision(revision: Revision) -> Iterable[Key]:
    return (
        [] if revision.owner else [get_set_key_for_revision(Key(revision.namespace, revision.name))]
    )


def _build_owner_patch(child: WorkloadPod | Revision, *references: Json) -> Json:
    return {"metadata": {"resourceVersion": child.resource_version, "ownerReferences": references}}
