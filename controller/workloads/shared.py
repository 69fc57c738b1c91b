"""State that the leader's controllers share, so that each resource has only one watch."""

import time
from collections.abc import Callable

from controller.kube.resources import CONTROLLER_REVISIONS, PODS, Json
from controller.runtime.manager import Manager
from controller.runtime.owners import Owner, get_controller_owner
from controller.workloads.history import Revision, RevisionChildren, parse_revision
from controller.workloads.pods import WorkloadPod, parse_pod

_MANAGED_API_GROUPS = ("workload.serving.volcano.sh/", "workload.fluid.io/")


class SharedWorkloadState:
    def __init__(
        self,
        manager: Manager,
        *,
        eviction_webhook: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.manager = manager
        self.clock = clock
        """Returns the Unix time, because deadlines are stored in the cluster."""
        self.eviction_webhook = eviction_webhook
        # No label selector: an orphan that a set should adopt may have none of our labels.
        self.pods = manager.add_child_client(PODS, _parse_cached_pod)
        revisions = manager.add_informer(CONTROLLER_REVISIONS, _parse_cached_revision)
        self.revisions = RevisionChildren(
            manager.client, revisions, manager.options.expectation_timeout
        )


def _get_foreign_owner(document: Json) -> Owner | None:
    owner = get_controller_owner(document["metadata"])
    return None if owner is None or owner.api_version.startswith(_MANAGED_API_GROUPS) else owner


def _parse_cached_pod(document: Json) -> WorkloadPod:
    """Parse a pod. Most pods belong to other controllers, and only their names are needed."""
    if owner := _get_foreign_owner(document):
        return WorkloadPod(document["metadata"]["name"], owner.namespace, owner=owner)
    return parse_pod(document)


def _parse_cached_revision(document: Json) -> Revision:
    if owner := _get_foreign_owner(document):
        return Revision(document["metadata"]["name"], owner=owner)
    return parse_revision(document)
