"""Writes statuses to the API server asynchronously, skipping stale and unchanged ones.

`submit` only records the desired status, so a slow or forbidden write cannot block a reconciler.
Every replica submits, and only the leader calls `run`. The writer tracks the stored status through
the informer, so it also repairs a status that another client overwrites.
"""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, ConflictError, NotFoundError
from controller.kube.informer import Informer
from controller.kube.resources import Json
from controller.metrics import ControllerMetrics
from controller.runtime.conditions import Condition, Status
from controller.runtime.workqueue import RetryError, WorkQueue
from controller.timing import Backoff
from datastore.meta import Key

log = logging.getLogger(__name__)

_BACKOFF = Backoff(base=0.2, limit=30)
_MAX_CONFLICT_ATTEMPTS = 3
_DEBOUNCE_FRACTION = 0.2
"""The fraction of `interval` by which a write is delayed. Requests that a change unblocks run
first, and simultaneous changes are coalesced.
"""
_CRD_UPGRADE_HINT = "run `inferlane crds | kubectl apply --server-side --force-conflicts -f -`"


@dataclass(frozen=True, slots=True)
class _StoredStatus:
    uid: str
    generation: int
    version: str
    status: Json

    @classmethod
    def from_object(cls, raw: Json) -> Self:
        meta, status = raw["metadata"], raw.get("status") or {}
        return cls(meta["uid"], meta.get("generation", 0), meta["resourceVersion"], status)


@dataclass(frozen=True, slots=True)
class _DesiredStatus:
    uid: str
    generation: int
    status: Status


@dataclass(slots=True)
class _WriteState:
    stored: _StoredStatus
    desired: _DesiredStatus | None = None
    not_before: float = 0
    pruned: tuple[_DesiredStatus, Json] | None = None
    """The last status sent and the status stored for it, if the server pruned fields."""


class StatusWriter:
    """Must be created before the informer starts.

    `transient_types` are condition types to remove when a status lacks them. `interval` is the
    minimum time between two writes to one object.

    `on_change(key, uid, old, new)` is called after each write that changes a condition's status or
    reason. It compares with the stored status, so a restart or a new leader repeats no call.
    """

    def __init__(
        self,
        client: KubeClient,
        informer: Informer[Any],
        metrics: ControllerMetrics,
        *,
        transient_types: Collection[str] = (),
        on_change: Callable[[Key, str, Condition | None, Condition], None] = lambda *_: None,
        interval: float = 0.1,
        workers: int = 4,
        backoff: Backoff = _BACKOFF,
    ) -> None:
        self._rate_limited_client = client
        self._client = client.without_rate_limit()
        self._resource = resource = informer.resource
        self._transient_types = transient_types
        self._on_change = on_change
        self._interval = interval
        self._entries: dict[Key, _WriteState] = {}
        self._queue = WorkQueue(
            f"{resource.plural}-status",
            self._sync_status,
            metrics,
            workers=workers,
            backoff=backoff,
        )
        self._running = False
        self._last_error_status: int | None = None
        self._warned_of_pruning = False
        self._written_counter, self._skipped_counter, self._stale_counter, self._failed_counter = (
            metrics.status_writes.labels(resource.kind, result)
            for result in ("written", "skipped", "stale", "failed")
        )
        informer.on_raw(self._observe_object)
        # Replacing a CRD forces a relist, and the new schema may keep the pruned fields.
        informer.on_reset(self._retry_pruned)

    def submit(self, key: Key, uid: str, generation: int, status: Status) -> None:
        """Set the desired `status`, computed from this `uid` and `generation` of the object."""
        if entry := self._entries.get(key):
            entry.desired = _DesiredStatus(uid, generation, status)
            self._enqueue_key(key)

    async def run(self) -> None:
        """Write until cancelled. First check every object, in case the previous leader crashed."""
        self._running = True
        try:
            for key in self._entries:
                self._enqueue_key(key)
            await self._queue.run()
        finally:
            self._running = False

    def _enqueue_key(self, key: Key) -> None:
        if self._running:
            self._queue.add_after(key, self._interval * _DEBOUNCE_FRACTION)

    def _observe_object(self, key: Key, raw: Json | None) -> None:
        if raw is None:
            self._entries.pop(key, None)
        elif entry := self._entries.get(key):
            previous, entry.stored = entry.stored, _StoredStatus.from_object(raw)
            if entry.stored.status != previous.status:
                self._enqueue_key(key)
        else:
            self._entries[key] = _WriteState(_StoredStatus.from_object(raw))

    def _retry_pruned(self) -> None:
        for key, entry in self._entries.items():
            if entry.pruned:
                entry.pruned = None
                self._enqueue_key(key)

    async def _sync_status(self, key: Key) -> float | None:
        entry = self._entries.get(key)
        if not (
            entry and entry.desired and self._compute_update(entry, entry.desired, entry.stored)
        ):
            return None
        if (remaining := entry.not_before - time.monotonic()) > 0:
            return remaining
        # Wait before reading the desired status, so that the latest one is written.
        await self._rate_limited_client.wait_for_rate_limit()
        min_delay = self._interval
        try:
            await self._write_status(key, entry, entry.desired)
        except NotFoundError:
            pass
        except ConflictError as error:
            raise RetryError(str(error)) from error
        except ApiError as error:
            self._failed_counter.inc()
            self._log_error(key, error)
            min_delay = max(min_delay, error.retry_after)
            raise RetryError(str(error)) from error
        finally:
            entry.not_before = time.monotonic() + min_delay
        return None

    def _compute_update(
        self, entry: _WriteState, desired: _DesiredStatus, stored: _StoredStatus
    ) -> Json | None:
        """Return the status to write over `stored`, or None if it is stale or unchanged."""
        if (desired.uid, desired.generation) != (stored.uid, stored.generation):
            # The watch event that made it stale triggers another reconcile, or already has.
            if entry.desired is desired:
                entry.desired = None
            self._stale_counter.inc()
            return None
        status = desired.status.render(desired.generation, stored.status, self._transient_types)
        if status == stored.status or entry.pruned == (desired, stored.status):
            self._skipped_counter.inc()
            return None
        return status

    async def _write_status(self, key: Key, entry: _WriteState, desired: _DesiredStatus) -> None:
        cached = stored = entry.stored
        for attempts_left in reversed(range(_MAX_CONFLICT_ATTEMPTS)):
            if not (status := self._compute_update(entry, desired, stored)):
                return
            old_status = stored.status
            try:
                stored = await self._patch_status(key, stored.version, status)
                break
            except ConflictError:
                if not attempts_left:
                    raise
                stored = _StoredStatus.from_object(await self._client.get(self._resource, *key))
        self._written_counter.inc()
        self._last_error_status = None
        self._notify_transitions(key, entry, old_status, desired)
        if entry.stored is cached:  # Otherwise a watch event has arrived since, and may be newer.
            entry.stored = stored
        entry.pruned = None if stored.status == status else (desired, stored.status)
        if entry.pruned and not self._warned_of_pruning:
            self._warned_of_pruning = True
            is_upstream = self._resource.group.endswith(".k8s.io")
            log.warning(
                "The installed CRD of %s drops part or all of the status. To get all of it, %s",
                self._resource,
                "upgrade that CRD" if is_upstream else _CRD_UPGRADE_HINT,
            )

    def _notify_transitions(
        self, key: Key, entry: _WriteState, old_status: Json, desired: _DesiredStatus
    ) -> None:
        stored_conditions = map(Condition.from_json, old_status.get("conditions") or ())
        pruned = entry.pruned[0].status.conditions if entry.pruned else ()
        by_type = {condition.type: condition for condition in (*stored_conditions, *pruned)}
        for new in desired.status.conditions:
            old = by_type.get(new.type)
            if old is None or (old.status, old.reason) != (new.status, new.reason):
                self._on_change(key, desired.uid, old, new)

    async def _patch_status(self, key: Key, version: str, status: Json) -> _StoredStatus:
        operations: list[Json] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status},
        ]
        return _StoredStatus.from_object(
            await self._client.patch(
                self._resource, *key, operations, style="json", subresource="status"
            )
        )

    def _log_error(self, key: Key, error: ApiError) -> None:
        """Log one warning per consecutive HTTP status, and not one per object."""
        if error.status != self._last_error_status:
            self._last_error_status = error.status
            grant = f"; grant the verb patch on {self._resource.plural}/status, and get on the kind"
            remedy = grant if error.status == 403 else ""
            kind = self._resource.kind
            log.warning("Cannot write the status of %s %s: %s%s", kind, key, error, remedy)
