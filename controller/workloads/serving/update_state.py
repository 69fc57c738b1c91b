"""The pod annotation that stores the progress of an in-place update.

Kthena uses the same annotation and `expected` field, so the restarts of its updates are not faults
either. An update that Kthena left unfinished is started again.
"""

from datetime import datetime
from functools import lru_cache

import msgspec

from controller.workloads.in_place import LastContainerStatus
from controller.workloads.pods import WorkloadPod
from datastore.workloads.pod_state import SERVING_STATE_ANNOTATION


class InPlaceUpdateState(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    revision: str
    started_at: datetime
    images: dict[str, str] = {}
    """The images that the update has requested, by container name."""
    last_container_statuses: dict[str, LastContainerStatus] | None = None
    """Set until the update is done. Meanwhile the router sends the pod no requests."""
    expected: dict[str, int] = {}
    """By container name, the restart count that is not a fault."""
    timed_out: bool = False
    done: bool = False

    def to_annotation(self) -> dict[str, str]:
        return {SERVING_STATE_ANNOTATION: msgspec.json.encode(self).decode()}


def get_update_state(pod: WorkloadPod) -> InPlaceUpdateState | None:
    text = pod.annotations.get(SERVING_STATE_ANNOTATION)
    return _decode_state(text) if text else None


def get_active_update(pod: WorkloadPod) -> InPlaceUpdateState | None:
    state = get_update_state(pod)
    return state if state and state.last_container_statuses is not None else None


@lru_cache(maxsize=4096)
def _decode_state(text: str) -> InPlaceUpdateState | None:
    try:
        return msgspec.json.decode(text, type=InPlaceUpdateState)
    except msgspec.DecodeError:
        return None
