"""Runs the leader-only controllers and their shared informers."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from controller.kube.client import KubeClient
from controller.kube.informer import Informer
from controller.kube.resources import ApiResource, Json
from controller.metrics import ControllerMetrics
from controller.runtime.children import ChildClient, ChildObject
from controller.runtime.controller import Controller, HasMeta, Reconciler, create_work_queue
from controller.runtime.events import EventRecorder
from controller.runtime.expectations import DEFAULT_TIMEOUT
from controller.timing import Backoff
from datastore.kind import Kind
from datastore.meta import Key

Runnable = Callable[[], Coroutine[object, object, None]]


@dataclass(frozen=True, slots=True)
class ManagerOptions:
    namespace: str | None = None
    workers: int = 3
    backoff: Backoff = Backoff(base=0.005, limit=1000)  # noqa: RUF009
    expectation_timeout: float = DEFAULT_TIMEOUT


class Manager:
    """Valid for one leadership term, so that each term starts with a relist.

    A cache kept warm on standby could lack the previous leader's last writes, and a plan made from
    it would spend an availability budget twice.
    """

    def __init__(
        self, client: KubeClient, metrics: ControllerMetrics, options: ManagerOptions
    ) -> None:
        self.client = client
        self.metrics = metrics
        self.options = options
        self.events = EventRecorder(client)
        self.informers: list[Informer[Any]] = []
        self._runnables: dict[Controller[Any], list[Runnable]] = {}
        self._task_group = asyncio.TaskGroup()

    def add_informer[U](
        self,
        resource: ApiResource,
        parse: Callable[[Json], U | None],
        *,
        labels: str = "",
        optional: bool = False,
    ) -> Informer[U]:
        """Create an informer, which `run` starts."""
        scope: dict[str, Any] = {"namespace": self.options.namespace, "labels": labels}
        informer = Informer(self.client, resource, parse, self.metrics, optional=optional, **scope)
        self.informers.append(informer)
        return informer

    def add_child_client[C: ChildObject](
        self,
        resource: ApiResource,
        parse: Callable[[Json], C | None],
        *,
        labels: str = "",
        optional: bool = False,
    ) -> ChildClient[C]:
        informer = self.add_informer(resource, parse, labels=labels, optional=optional)
        return ChildClient(self.client, informer, self.options.expectation_timeout)

    def add_controller[T: HasMeta](
        self,
        kind: Kind[Any],
        parse: Callable[[Json], T],
        reconciler: Reconciler[T],
        *,
        optional: bool = False,
        on_raw: Callable[[Key, Json | None], None] | None = None,
    ) -> Controller[T]:
        """Create a controller for `kind`. An `optional` one waits for its CRD with no warning.

        `on_raw` receives every version of an object, including status-only changes.
        """
        options = self.options
        objects = self.add_informer(ApiResource.from_kind(kind), parse, optional=optional)
        if on_raw:
            objects.on_raw(on_raw)
        queue = create_work_queue(
            kind.plural, self.metrics, workers=options.workers, backoff=options.backoff
        )
        controller = Controller(kind, objects, reconciler, queue)
        writer = controller.enable_writes(self.client, objects, self.events, self.metrics)
        self._runnables[controller] = [writer.run, queue.run]
        return controller

    def add_runnable(self, controller: Controller[Any], runnable: Runnable) -> None:
        """Run `runnable` for as long as `controller` runs."""
        self._runnables[controller].append(runnable)

    def start_task(self, coroutine: Coroutine[object, object, None]) -> asyncio.Task[None]:
        """Start a task that a reconcile must not wait for. It is cancelled when the term ends."""
        return self._task_group.create_task(coroutine)

    @property
    def readiness_problems(self) -> list[str]:
        """The problems of informers that have not synced or are forbidden."""
        return [
            informer.problem or f"Listing {informer.resource}"
            for informer in self.informers
            if not informer.synced.is_set() or informer.forbidden
        ]

    async def run(self) -> None:
        async with self._task_group as group:
            for informer in self.informers:
                group.create_task(informer.run())
            group.create_task(self.events.run())
            for controller in self._runnables:
                group.create_task(self._run_when_synced(controller))

    async def _run_when_synced(self, controller: Controller[Any]) -> None:
        """Wait only for this controller's caches, so one missing CRD blocks no other kind."""
        for informer in self.informers:
            if any(informer is cache for cache in controller.caches):
                await informer.synced.wait()
        async with asyncio.TaskGroup() as group:
            for runnable in self._runnables[controller]:
                group.create_task(runnable())
