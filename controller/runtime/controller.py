"""The generic controller. A kind provides a `Reconciler`, and declares what it owns and watches.

    controller = Controller(KIND, objects, reconciler, create_work_queue("widgets", metrics))
    controller.owns(pods)
    controller.watches(secrets, lambda key, secret: get_user_keys(key))

It needs only caches, so the routing reconcilers run on it in every replica, with or without a
cluster. A reconciler that never awaits updates the store atomically, and its status is only
recorded in memory. `enable_writes` adds the API server writes, which only the leader makes.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, override

from controller.kube.client import KubeClient
from controller.kube.informer import Informer
from controller.kube.resources import ApiResource
from controller.metrics import ControllerMetrics
from controller.runtime.children import ChildClient, ChildObject
from controller.runtime.conditions import Condition, Status
from controller.runtime.events import EventRecorder, EventType
from controller.runtime.owners import Owner
from controller.runtime.status_writer import StatusWriter
from controller.runtime.workqueue import DEFAULT_BACKOFF, WorkQueue
from controller.timing import Backoff
from datastore.cache import Cache
from datastore.kind import Kind
from datastore.meta import Key, Meta

log = logging.getLogger(__name__)

POLL_INTERVAL = 1.0
"""Requeue delay in seconds for state that can change without a watch event."""


@dataclass(frozen=True, slots=True)
class Result:
    """The outcome of `Reconciler.reconcile` or `Reconciler.finalize`."""

    status: Status | None = None
    """None leaves the status unchanged."""
    requeue_after: float = math.inf
    """Seconds until the key is reconciled again, unless an event enqueues it earlier."""
    finalized: bool = False
    """Set by `finalize` when the finalizer can be removed."""


class HasMeta(Protocol):
    @property
    def meta(self) -> Meta: ...


class Reconciler[T: HasMeta]:
    """The kind-specific logic. Only `reconcile` is required."""

    readiness_condition = "Ready"
    """The condition type whose transitions are recorded as Events."""
    transient_conditions: Collection[str] = ()
    """The condition types that are removed from the stored status when a new status lacks them."""
    finalizer = ""
    """If set, under `inferlane/`, a deleted object remains until `finalize` returns `finalized`."""

    async def reconcile(self, obj: T, context: ReconcileContext, /) -> Result:
        """Converge on the spec. If this raises, the key is retried with backoff."""
        raise NotImplementedError

    async def finalize(self, obj: T, context: ReconcileContext, /) -> Result:
        """Undo the effects of `reconcile` outside the cluster."""
        return Result(finalized=True)

    def on_removed(self, key: Key) -> None:
        """Clean up after the object's deletion."""

    def get_event_type(self, old: Condition | None, new: Condition, /) -> EventType | None:
        """Return the Event type for a change of a stored condition's status or reason, or None."""
        if new.type != self.readiness_condition or (old is None and new.status):
            return None
        return "Normal" if new.status else "Warning"


class StatusReport(NamedTuple):
    """A status, with the UID and generation that it was computed from."""

    meta: Meta
    status: Status


class ReconcileRequest(NamedTuple):
    controller: Controller[Any]
    key: Key

    @override
    def __str__(self) -> str:
        return str(self.key)


def create_work_queue(
    name: str, metrics: ControllerMetrics, *, workers: int = 1, backoff: Backoff = DEFAULT_BACKOFF
) -> WorkQueue[ReconcileRequest]:
    """Create a queue that controllers can share. With one worker, reconciles run in FIFO order."""
    return WorkQueue(
        name,
        lambda request: request.controller.reconcile_key(request.key),
        metrics,
        workers=workers,
        backoff=backoff,
    )


@dataclass(slots=True)
class _ObjectState:
    uid: str
    by_type: dict[type, Any] = field(default_factory=dict)


class ReconcileContext:
    """The context of one reconcile of one object."""

    __slots__ = ("_object_state", "controller", "meta")

    def __init__(self, controller: Controller[Any], meta: Meta, object_state: _ObjectState) -> None:
        self.controller = controller
        self.meta = meta
        self._object_state = object_state

    @property
    def owner(self) -> Owner:
        return Owner.from_meta(self.controller.kind, self.meta)

    @property
    def is_stale(self) -> bool:
        """True if the spec was edited or the object deleted, so another reconcile is queued."""
        obj = self.controller.objects.get(self.meta.key)
        reconciled_version = self.meta.uid, self.meta.generation
        return obj is None or (obj.meta.uid, obj.meta.generation) != reconciled_version

    @property
    def last_status(self) -> Status | None:
        """The status that this process last reported. It can be newer than the stored status."""
        report = self.controller.reports.get(self.meta.key)
        return report.status if report else None

    def get_state[M](self, state_type: type[M]) -> M:
        """Return the object's `state_type` instance, created lazily and kept until deletion."""
        by_type = self._object_state.by_type
        if state_type not in by_type:
            by_type[state_type] = state_type()
        state: M = by_type[state_type]
        return state

    def report_status(self, status: Status) -> None:
        """Report `status` immediately, before slow work or an exception."""
        self.controller.report_status(self.meta, status)

    def record_event(self, type: EventType, reason: str, message: str) -> None:
        self.controller.record_event(self.owner, type, reason, message)


class Controller[T: HasMeta]:
    """The creator of `queue` runs it, once the caches have synced."""

    def __init__(
        self,
        kind: Kind[Any],
        objects: Cache[T],
        reconciler: Reconciler[T],
        queue: WorkQueue[ReconcileRequest],
    ) -> None:
        self.kind = kind
        self.objects = objects
        self.reports: dict[Key, StatusReport] = {}
        """The latest status of each object. Every replica has these, with or without a cluster."""
        self.children: dict[str, ChildClient[Any]] = {}
        """The owned resources, by kind."""
        self.caches: list[Cache[Any]] = [objects]
        """Every cache that the reconciler reads."""
        self._reconciler = reconciler
        self._queue = queue
        self._object_states: dict[Key, _ObjectState] = {}
        self._client: KubeClient | None = None
        self._writer: StatusWriter | None = None
        self._events: EventRecorder | None = None
        objects.on_change(lambda key, _old, _new: self.enqueue_key(key))

    def watches[U](self, cache: Cache[U], get_keys: Callable[[Key, U], Iterable[Key]]) -> None:
        """On a change in `cache`, enqueue `get_keys` of both the old and the new value."""

        def enqueue_affected(key: Key, old: U | None, new: U | None) -> None:
            for value in (old, new):
                for affected_key in () if value is None else get_keys(key, value):
                    if self.objects.get(affected_key) is not None:
                        self.enqueue_key(affected_key)

        cache.on_change(enqueue_affected)
        self.caches.append(cache)

    def owns(self, children: ChildClient[Any]) -> None:
        """Enqueue a changed child's owner, and defer reconciles until its writes are cached."""
        own_kind = self.kind.api_version, self.kind.name

        def get_owner_keys(_: Key, child: ChildObject) -> Iterable[Key]:
            owner = child.owner
            return [owner.key] if owner and (owner.api_version, owner.kind) == own_kind else ()

        self.children[children.informer.resource.kind] = children
        self.watches(children.informer, get_owner_keys)

    def remove_owned(self, children: ChildClient[Any]) -> None:
        """Undo `owns`, for a child resource whose CRD was removed."""
        del self.children[children.informer.resource.kind]
        self.caches = [cache for cache in self.caches if cache is not children.informer]

    def enable_writes(
        self,
        client: KubeClient,
        informer: Informer[Any],
        events: EventRecorder,
        metrics: ControllerMetrics,
    ) -> StatusWriter:
        """Write statuses and their Events. The leader must run the returned writer and `events`.

        `informer` is the one that feeds `objects`, and must not have started.
        """
        self._client, self._events = client, events
        self._writer = StatusWriter(
            client,
            informer,
            metrics,
            transient_types=self._reconciler.transient_conditions,
            on_change=self._record_transition,
        )
        return self._writer

    def enqueue_key(self, key: Key) -> None:
        self._queue.add(ReconcileRequest(self, key))

    def enqueue_all(self) -> None:
        for obj in self.objects.values():
            self.enqueue_key(obj.meta.key)

    def report_status(self, meta: Meta, status: Status) -> None:
        self.reports[meta.key] = StatusReport(meta, status)
        if self._writer:
            self._writer.submit(meta.key, meta.uid, meta.generation, status)

    def record_event(self, owner: Owner, type: EventType, reason: str, message: str) -> None:
        """Record an Event and log it, since Events expire and are rate-limited."""
        level = logging.INFO if type == "Normal" else logging.WARNING
        log.log(level, "%s %s: %s: %s", owner.kind, owner.key, reason, " ".join(message.split()))
        if self._events:
            self._events.record_event(owner, type, reason, message)

    async def reconcile_key(self, key: Key) -> float:
        """Reconcile `key` once, and return its requeue delay in seconds."""
        obj, object_state = self.objects.get(key), self._object_states.get(key)
        if object_state and (obj is None or obj.meta.uid != object_state.uid):
            self._forget_object(key, object_state)
            object_state = None
        if obj is None:
            self._reconciler.on_removed(key)
            return math.inf
        meta, reconciler = obj.meta, self._reconciler
        if object_state is None:
            object_state = self._object_states[key] = _ObjectState(meta.uid)
        context, result = ReconcileContext(self, meta, object_state), Result()
        if any(children.expectations.is_pending(meta.uid) for children in self.children.values()):
            # The write's watch event enqueues the owner, but a relist can skip that event.
            return POLL_INTERVAL
        if reconciler.finalizer and meta.terminating:
            if reconciler.finalizer in meta.finalizers:
                result = await reconciler.finalize(obj, context)
            if result.finalized:
                await self._set_finalizer(meta, present=False)
        elif reconciler.finalizer and self._client and reconciler.finalizer not in meta.finalizers:
            # The resulting watch event triggers the first reconcile.
            await self._set_finalizer(meta, present=True)
        else:
            result = await reconciler.reconcile(obj, context)
        if result.status:
            self.report_status(meta, result.status)
        return result.requeue_after

    def _forget_object(self, key: Key, object_state: _ObjectState) -> None:
        del self._object_states[key]
        self.reports.pop(key, None)
        for children in self.children.values():
            children.expectations.forget(object_state.uid)

    async def _set_finalizer(self, meta: Meta, *, present: bool) -> None:
        """Add or remove the finalizer. A merge patch replaces the whole list, so read it first."""
        assert self._client, "only an object in a cluster has finalizers"
        resource, finalizer = ApiResource.from_kind(self.kind), self._reconciler.finalizer
        stored = (await self._client.get(resource, *meta.key))["metadata"]
        finalizers = stored.get("finalizers") or []
        if stored["uid"] == meta.uid and (finalizer in finalizers) != present:
            updated = (
                [*finalizers, finalizer]
                if present
                else [name for name in finalizers if name != finalizer]
            )
            patch = {"resourceVersion": stored["resourceVersion"], "finalizers": updated}
            await self._client.patch(resource, *meta.key, {"metadata": patch})

    def _record_transition(self, key: Key, uid: str, old: Condition | None, new: Condition) -> None:
        if type := self._reconciler.get_event_type(old, new):
            owner = Owner(self.kind.api_version, self.kind.name, *key, uid)
            self.record_event(owner, type, new.reason, new.message or new.type)
