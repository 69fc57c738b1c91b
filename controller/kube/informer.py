"""Synchronizes a cache with the API server by list and watch, and retries every `ApiError`.

A failure never empties the cache, because stale routing is better than none. Only the result of
`parse` is kept, so a pod costs a few fields and not its whole manifest.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import orjson

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, ExpiredError, NotFoundError
from controller.kube.resources import ApiResource, Json
from controller.metrics import ControllerMetrics
from controller.timing import Backoff
from datastore.cache import Cache, Notifier
from datastore.meta import Key
from datastore.time_slicing import TimeSlicer

log = logging.getLogger(__name__)


WATCH_IDLE_TIMEOUT = 45.0
_BACKOFF = Backoff(base=0.2, limit=10)
_MAX_RETRY_AFTER = 60
_MAX_OPTIONAL_SYNC_ATTEMPTS = 3
_UNREACHABLE_STATUSES = (0, 502, 503)


@dataclass(eq=False)
class _InformerView:
    cache: Cache[Any]
    parse: Callable[[Json], object]


class Informer[T](Cache[T]):
    """`synced` is set after the first list, and `problem` describes why the cache is stale.

    An `optional` kind that is not installed or not permitted counts as synced and empty, with
    `available` false, and is watched once it appears. Handlers always see the replacement of an
    object by another of the same name as a removal and then an addition.
    """

    def __init__(
        self,
        client: KubeClient,
        resource: ApiResource,
        parse: Callable[[Json], T | None],
        metrics: ControllerMetrics,
        *,
        namespace: str | None = None,
        labels: str = "",
        fields: str = "",
        optional: bool = False,
        watch_idle_timeout: float = WATCH_IDLE_TIMEOUT,
        backoff: Backoff = _BACKOFF,
        name: str = "",
    ) -> None:
        """`name` replaces the resource's name in metrics and logs, if it has several watches."""
        super().__init__()
        self.resource = resource
        self._name = name = name or str(resource)
        self.synced = asyncio.Event()
        self.available = False
        self.problem: str | None = None
        self.forbidden = False
        """True if the kind is required and the last request got 401 or 403."""
        self.version_rollback_count = 0
        """The number of lists that were older than the cache, as after an etcd restore."""
        self.list_started_at = 0.0
        """The cache reflects every surviving write that was acknowledged before this time."""
        self.resource_version = ""
        """The cache reflects every change up to this version."""
        self._views = [_InformerView(self, parse)]
        """The caches to populate, each with its parser."""
        self._pending_views: dict[_InformerView, asyncio.Event] = {}
        self._watch_interrupt: asyncio.Timeout | None = None
        self._client = client
        self._metrics = metrics
        self._namespace = namespace
        self._selectors = {"labelSelector": labels, "fieldSelector": fields}
        self._optional = optional
        self._watch_idle_timeout = watch_idle_timeout
        self._backoff = backoff
        self._versions: dict[Key, tuple[str, str]] = {}  # UID and resource version
        self.on_raw: Notifier[[Key, Json | None]] = Notifier()
        """Notified with each new version of an object, before it is parsed."""
        self.on_reset: Notifier[[]] = Notifier()
        """Notified after each full list, and when an optional kind becomes unavailable."""
        self.on_forbidden: Notifier[[bool]] = Notifier()
        """Notified with True on each 403, and with False whenever a watch opens."""
        self._must_list = True
        self._must_verify_version = False
        """The last watch had no event, so the server's version may be behind the cache's."""
        self._failure_count = 0
        self._last_synced_at = time.monotonic()
        metrics.watch_age.labels(name).set_function(lambda: time.monotonic() - self._last_synced_at)
        metrics.watch_objects.labels(name).set_function(lambda: len(self._versions))

    async def add_view[U](self, view: Cache[U], parse: Callable[[Json], U | None]) -> None:
        """Synchronize `view` too, with its own `parse`. Forces a relist, and waits for it."""
        self._views.append(new_view := _InformerView(view, parse))
        populated = self._pending_views[new_view] = asyncio.Event()
        if self._watch_interrupt and not self._watch_interrupt.expired():
            self._watch_interrupt.reschedule(0)
        await populated.wait()

    async def run(self) -> None:
        while True:
            try:
                if self._must_verify_version and not self._must_list:
                    await self._verify_version()
                while self._must_list or self._pending_views:
                    await self._list_objects()
                await self._watch_until_interrupted()
            except ApiError as error:
                self._failure_count += 1
                self._metrics.watch_errors.labels(self._name, error.status).inc()
                await self._handle_error(error)
                retry_after = min(error.retry_after, _MAX_RETRY_AFTER)
                await asyncio.sleep(max(retry_after, self._backoff.get_delay(self._failure_count)))

    async def _verify_version(self) -> None:
        """Relist if the server is behind the cache, since a watch would hang with no error."""
        server_version = await self._client.get_list_version(
            self.resource, self._namespace, self._selectors
        )
        if int(server_version) < int(self.resource_version):
            self._must_list = True

    async def _list_objects(self) -> None:
        slicer, started_at = TimeSlicer(), time.monotonic()
        deleted_keys, pending_views = set(self._versions), list(self._pending_views)
        async for page in self._client.list_pages(self.resource, self._namespace, self._selectors):
            for item in page.items or ():
                raw = orjson.loads(memoryview(item))
                # List items of built-in kinds omit these fields.
                raw.update(apiVersion=self.resource.api_version, kind=self.resource.kind)
                key = _get_key(raw)
                deleted_keys.discard(key)
                self._apply_object(key, raw)
                self._update_views(pending_views, key, raw)
                await slicer.yield_if_due()
        await self._remove_objects(deleted_keys)
        if int(page.metadata.version) < int(self.resource_version or 0):
            self.version_rollback_count += 1
            log.warning("The resource version of %s decreased; relisted them", self._name)
        self.resource_version, self.list_started_at = page.metadata.version, started_at
        self._must_list = False
        self._metrics.watch_lists.labels(self._name).inc()
        self._last_synced_at = time.monotonic()
        self._mark_synced(available=True)
        for view in pending_views:
            self._pending_views.pop(view).set()

    async def _watch_until_interrupted(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._watch_interrupt:
                    await self._watch_objects()
        finally:
            self._watch_interrupt = None

    async def _watch_objects(self) -> None:
        slicer = TimeSlicer()
        started_at, version = time.monotonic(), self.resource_version
        events = self._client.watch(
            self.resource,
            self._namespace,
            self._selectors,
            version,
            self._watch_idle_timeout,
            self._set_problem,
        )
        self._must_verify_version = True
        async with aclosing(events):
            async for event_type, raw in events:
                self._must_verify_version = False
                self.resource_version = raw["metadata"]["resourceVersion"]
                if event_type != "BOOKMARK":
                    self._apply_object(_get_key(raw), None if event_type == "DELETED" else raw)
                self._record_success()
                await slicer.yield_if_due()
        if self.resource_version == version and time.monotonic() - started_at < 0.5:
            raise ApiError(0, "the watch was closed immediately")
        self._record_success()

    def _apply_object(self, key: Key, raw: Json | None) -> None:
        if raw is None:
            self._versions.pop(key, None)
        else:
            old_version = self._versions.get(key)
            new_version = raw["metadata"]["uid"], raw["metadata"]["resourceVersion"]
            if new_version == old_version:
                return
            if old_version and old_version[0] != new_version[0]:
                self._apply_object(key, None)
            self._versions[key] = new_version
        self.on_raw.notify(key, raw)
        self._update_views(self._views, key, raw)

    def _update_views(self, views: Iterable[_InformerView], key: Key, raw: Json | None) -> None:
        for view in views:
            try:
                parsed = None if raw is None else view.parse(raw)
            except Exception:
                log.exception("Ignoring %s %s, which cannot be parsed", self.resource.kind, key)
                parsed = None
            view.cache.put(key, parsed)

    async def _remove_objects(self, keys: set[Key]) -> None:
        slicer = TimeSlicer()
        for key in keys:
            self._apply_object(key, None)
            await slicer.yield_if_due()

    def _mark_synced(self, *, available: bool) -> None:
        self.available = available
        self.synced.set()
        self.on_reset.notify()

    def _record_success(self) -> None:
        self._last_synced_at = time.monotonic()
        self._failure_count = 0

    async def _handle_error(self, error: ApiError) -> None:
        if isinstance(error, ExpiredError):
            self._must_list = True
            log.info("Listing %s again: %s", self._name, error)
            return
        is_not_found = isinstance(error, NotFoundError)
        # During an outage, etcd may have been restored and have passed the cached version again.
        self._must_list |= is_not_found or (
            error.status in _UNREACHABLE_STATUSES and self._failure_count == 2
        )
        self.forbidden = not self._optional and error.status in (401, 403)
        if error.status == 403:
            self.on_forbidden.notify(True)
        is_optional_missing = self._optional and is_not_found
        self._set_problem(
            self._describe_error(error), logging.INFO if is_optional_missing else logging.WARNING
        )
        if is_optional_missing or (self._optional and error.status == 403 and not self.available):
            self._last_synced_at = time.monotonic()  # An empty cache is up to date.
        if is_optional_missing:
            await self._remove_objects(set(self._versions))
            if self.available or not self.synced.is_set():
                self._mark_synced(available=False)
        elif self._optional and not self.synced.is_set():
            is_failing = error.status >= 500 and self._failure_count >= _MAX_OPTIONAL_SYNC_ATTEMPTS
            if error.status == 403 or is_failing:
                self._mark_synced(available=False)

    def _describe_error(self, error: ApiError) -> str:
        match error.status:
            case 404 if not self.resource.group:
                return f"check that the server's URL is that of a Kubernetes API ({error})"
            case 404 if self._optional:
                return "its CRD is not installed; it will be used as soon as it is"
            case 404:
                return (
                    "its CRD is not installed; "
                    "run `inferlane crds | kubectl apply --server-side -f -`"
                )
            case 403:
                scope = f"namespace {self._namespace}" if self._namespace else "all namespaces"
                return f"grant the verbs list and watch on it in {scope} ({error})"
            case 401:
                return "the API server rejects the credentials; check the token or kubeconfig"
        return str(error)

    def _set_problem(self, cause: str | None = None, level: int = logging.INFO) -> None:
        if cause is None:
            self.forbidden = False
            self.on_forbidden.notify(False)
        problem = cause and f"Cannot watch {self._name}: {cause}"
        if problem != self.problem:
            log.log(level, "%s", problem or f"Watching {self._name} now")
            self.problem = problem


def _get_key(raw: Json) -> Key:
    return Key(raw["metadata"].get("namespace", ""), raw["metadata"]["name"])
