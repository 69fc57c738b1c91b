"""An in-memory API server on which a real workload reconciler runs, one reconcile at a time.

The reconciler, its executor, its caches and its expectations are the production ones. The test
controls the clock, the delivery of watch events, and the write at which the controller crashes.
There is no event loop, and no validation, defaulting or garbage collection: tests/cluster covers
those.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import NamedTuple, override

import orjson
from prometheus_client import CollectorRegistry

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, ConflictError, NotFoundError
from controller.kube.informer import Informer
from controller.kube.resources import ApiResource
from controller.metrics import ControllerMetrics
from controller.runtime.conditions import Status
from controller.runtime.controller import Controller
from controller.runtime.events import EventRecorder
from controller.runtime.manager import Manager, ManagerOptions
from controller.runtime.owners import Owner
from controller.runtime.workqueue import RetryError
from controller.workloads.shared import SharedWorkloadState
from datastore.meta import Key
from datastore.spec import InvalidSpecError

NAMESPACE = "default"
OWNER_UID = "owner"
_MERGE_KEYS = {"containers": "name", "conditions": "type", "ownerReferences": "uid"}
_DELETE_FINALIZERS = "$deleteFromPrimitiveList/finalizers"
_VERBS = {"POST": "Create", "PATCH": "Patch", "DELETE": "Delete"}
_METRICS = ControllerMetrics(CollectorRegistry())


class ControllerCrashError(Exception):
    """The controller reached the `write_limit` of a reconcile."""


class Write(NamedTuple):
    verb: str
    kind: str
    name: str


class RecordedEvent(NamedTuple):
    type: str
    reason: str
    message: str


def apply_patch(document, patch, strategic=False):
    """Return `document` with a merge patch applied. Unchanged values are shared, not copied."""
    if not isinstance(patch, dict):
        return patch
    result = dict(document) if isinstance(document, dict) else {}
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        elif strategic and name in _MERGE_KEYS:
            result[name] = _merge_list(result.get(name, ()), value, _MERGE_KEYS[name])
        elif strategic and name == "finalizers":
            result[name] = list(dict.fromkeys([*result.get(name, ()), *value]))
        elif name == _DELETE_FINALIZERS:
            result["finalizers"] = [f for f in result.get("finalizers", ()) if f not in value]
        else:
            result[name] = apply_patch(result.get(name), value, strategic)
    return result


def _merge_list(items, patches, key):
    merged = {item[key]: item for item in items}
    for patch in patches:
        if patch.get("$patch") == "delete":
            merged.pop(patch[key], None)
        else:
            merged[patch[key]] = apply_patch(merged.get(patch[key]), patch)
    return list(merged.values())


class _FakeClient(KubeClient):
    def __init__(self, handle_request):
        self._handle_request = handle_request

    @override
    def without_rate_limit(self):
        return self

    @override
    async def request(self, method, path, body=None, headers=None):
        path, _, query = path.partition("?")
        plural, name, *_ = [*path.partition(f"/namespaces/{NAMESPACE}/")[2].split("/"), ""]
        strategic = "strategic" in (headers or {}).get("Content-Type", "")
        body = orjson.loads(orjson.dumps(body))
        return self._handle_request(method, plural, name, body, strategic, "dryRun" in query)


class _FakeEventRecorder(EventRecorder):
    def __init__(self, on_event):
        self._on_event = on_event

    @override
    def record_event(self, owner, type, reason, message):
        self._on_event(RecordedEvent(type, reason, message))


class _Watch(NamedTuple):
    informer: Informer
    parse: Callable


class _FakeManager(Manager):
    """Never runs. `FakeCluster` fills its informers, and calls its controller."""

    def __init__(self, client, record_event):
        super().__init__(client, _METRICS, ManagerOptions())
        self.events = _FakeEventRecorder(record_event)
        self.watches_by_kind: dict[str, _Watch] = {}

    @override
    def add_informer(self, resource: ApiResource, parse, **options):
        informer = super().add_informer(resource, parse, **options)
        self.watches_by_kind[resource.kind] = _Watch(informer, parse)
        return informer


class FakeCluster:
    """Stores one workload and its children. A subclass creates the reconciler and syncs pods."""

    def __init__(self, workload, *, now=0, eviction_webhook=False):
        metadata = workload["metadata"]
        self.owner = Owner(
            workload["apiVersion"], workload["kind"], NAMESPACE, metadata["name"], OWNER_UID
        )
        self.now = now
        self.documents = defaultdict(dict)
        """By kind and name. A write replaces a document, and never mutates it."""
        self.writes: list[Write] = []
        self.duplicate_creations: list[Write] = []
        self.events: list[RecordedEvent] = []
        self.status: Status | None = None
        self.requeue_after = 0.0
        self.exceeds_quota = lambda manifest: False
        self.before_write = lambda write, body: None
        """Called for each write of the controller that is about to succeed."""
        self.on_event = lambda event: None
        self._eviction_webhook = eviction_webhook
        self._objects = defaultdict(dict)
        self._pending_events = defaultdict(deque)
        self._versions = count(1)
        self._max_write_count = None
        self._requeue_at = now
        self._workload = None
        self.restart_controller()
        self.apply_workload(workload)

    def create_controller(self, shared: SharedWorkloadState) -> Controller:
        raise NotImplementedError

    # The API server.

    def __getitem__(self, kind):
        """Return the objects of `kind` by name, parsed. Later writes do not change the result."""
        return self._objects[kind]

    def apply_workload(self, workload):
        """Create or replace the workload. Its watch event is delivered at once."""
        previous = self._workload
        generation = previous["metadata"]["generation"] + 1 if previous else 1
        metadata = {"namespace": NAMESPACE, "uid": self.owner.uid, "generation": generation}
        document = workload | {
            "metadata": workload["metadata"] | metadata,
            "status": previous["status"] if previous else {},
        }
        informer, parse = self._watches[self.owner.kind]
        parsed = parse(document)
        if parsed.spec is None:
            raise InvalidSpecError(parsed.problems)
        self._workload, self._parsed_workload, self.spec = document, parsed, parsed.spec
        informer.put(self.owner.key, parsed)
        self._requeue_at = self.now

    def remove_status_fields(self, *names):
        """Restart the controller with a stored status that has none of these fields."""
        self._workload = apply_patch(self._workload, {"status": dict.fromkeys(names)})
        self.restart_controller()

    def create_object(self, kind, manifest):
        metadata = manifest["metadata"] | {"uid": f"uid-{next(self._versions)}"}
        return self._store(kind, metadata["name"], manifest | {"kind": kind, "metadata": metadata})

    def patch_object(self, kind, name, patch, strategic=False):
        return self._store(kind, name, apply_patch(self.documents[kind][name], patch, strategic))

    def remove_object(self, kind, name):
        self._store(kind, name, None)

    def terminate_pod(self, name):
        patch = {"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}
        return self.patch_object("Pod", name, patch)

    def _store(self, kind, name, document):
        version, objects = str(next(self._versions)), dict(self._objects[kind])
        if document is None:
            del self.documents[kind][name], objects[name]
        else:
            document = document | {"metadata": document["metadata"] | {"resourceVersion": version}}
            self.documents[kind][name] = document
            objects[name] = self._watches[kind].parse(document)
        self._objects[kind] = objects
        self._pending_events[kind].append((version, name, objects.get(name)))
        return document

    def _handle_request(self, method, plural, name, body, strategic, dry_run):
        if method == "GET":
            return self._workload
        kind = self._kinds_by_plural[plural]
        write = Write(_VERBS[method], kind, name or body["metadata"]["name"])
        self._check_preconditions(write, body)
        if dry_run:
            return body
        if len(self.writes) == self._max_write_count:
            raise ControllerCrashError
        self.before_write(write, body)
        self.writes.append(write)
        if method == "POST":
            return self.create_object(kind, body)
        if method == "PATCH":
            return self.patch_object(kind, name, body, strategic)
        if kind == "Pod":
            return self.terminate_pod(name)
        self.remove_object(kind, name)
        return {"kind": "Status", "metadata": {}}

    def _check_preconditions(self, write, body):
        stored = self.documents[write.kind].get(write.name)
        if write.verb == "Create":
            if self.exceeds_quota(body):
                raise ApiError(403, f"{write.name} is forbidden: exceeded quota")
            if stored:
                self.duplicate_creations.append(write)
                raise ConflictError(409, f"{write.name} already exists", "AlreadyExists")
            return
        if stored is None:
            raise NotFoundError(404, f"{write.name} not found")
        preconditions = body["preconditions" if write.verb == "Delete" else "metadata"]
        for field in ("uid", "resourceVersion"):
            if preconditions.get(field) not in (None, stored["metadata"][field]):
                raise ConflictError(409, f"the {field} of {write.name} has changed")

    # The watches.

    def count_pending_events(self, kind=None):
        kinds = [kind] if kind else self._pending_events
        return sum(len(self._pending_events[kind]) for kind in kinds)

    def deliver_events(self, kind=None, max_count=None):
        """Apply the pending watch events of `kind`, or of all kinds, to the controller's caches."""
        for watched_kind in [kind] if kind else self._pending_events:
            pending, informer = self._pending_events[watched_kind], self._watches[watched_kind][0]
            for _ in range(len(pending) if max_count is None else min(max_count, len(pending))):
                informer.resource_version, name, parsed = pending.popleft()
                informer.put(Key(NAMESPACE, name), parsed)
                self._requeue_at = self.now

    def get_cached_pods(self):
        return {pod.name: pod for pod in self._watches["Pod"].informer.values()}

    # The controller.

    def restart_controller(self):
        """Start a new controller, with new lists and no in-memory state."""
        manager = _FakeManager(_FakeClient(self._handle_request), self._record_event)
        self._controller: Controller = self.create_controller(
            SharedWorkloadState(
                manager, eviction_webhook=self._eviction_webhook, clock=lambda: self.now
            )
        )
        self._watches = manager.watches_by_kind
        self._kinds_by_plural = {}
        self._pending_events.clear()
        self._requeue_at = self.now
        for kind, (informer, _) in self._watches.items():
            self._kinds_by_plural[informer.resource.plural] = kind
            for name, parsed in self._objects[kind].items():
                informer.put(Key(NAMESPACE, name), parsed)
        if self._workload:
            workload = replace(self._parsed_workload, stored_status=self._workload["status"])
            self._watches[self.owner.kind].informer.put(self.owner.key, workload)

    def reconcile(self, *, deliver_events=True, only_if_queued=False, write_limit=None):
        """Run one reconcile, and return its writes.

        With `only_if_queued`, it runs only after a watch event or once the requeue delay has
        elapsed, as under a work queue.

        If it attempts more than `write_limit` writes, the controller restarts, its status is not
        stored, and this raises `ControllerCrashError`.
        """
        if deliver_events:
            self.deliver_events()
        if only_if_queued and self.now < self._requeue_at:
            return []
        start = len(self.writes)
        self._max_write_count = None if write_limit is None else start + write_limit
        try:
            with suppress(RetryError):
                self.requeue_after = _run_synchronously(
                    self._controller.reconcile_key(self.owner.key)
                )
                self._requeue_at = self.now + self.requeue_after
        except ControllerCrashError:
            self.restart_controller()
            raise
        if report := self._controller.reports.get(self.owner.key):
            self.status = report.status
            stored = {"observedGeneration": report.meta.generation, **report.status.fields}
            self._workload = self._workload | {"status": stored}
        return self.writes[start:]

    def _record_event(self, event):
        self.events.append(event)
        self.on_event(event)


def _run_synchronously(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the reconcile awaited something other than the fake client")
