"""The caches that a source (cluster or files) fills, and the routing reconcilers that read them.

All kinds share one queue with one worker. A key that is already queued keeps its position, so a
source that needs two store updates in order calls `wait_until_idle` between them.
"""

from typing import Any

from controller.metrics import ControllerMetrics
from controller.routing import kinds
from controller.routing.gateway.shared import GatewayOptions
from controller.routing.reconciler import RoutingInputs
from controller.routing.static import Poller, StaticEndpoints
from controller.runtime.controller import Controller, create_work_queue
from datastore.adapter import MODEL_ADAPTER
from datastore.kind import Resource
from datastore.store import Store


class RoutingTable(RoutingInputs):
    """The source owns the task that calls `run`."""

    def __init__(
        self,
        store: Store,
        metrics: ControllerMetrics,
        poller: Poller | None = None,
        gateways: GatewayOptions | None = None,
    ) -> None:
        super().__init__(store, StaticEndpoints(poller), gateways)
        self.kinds = {
            routed.name: routed for routed in kinds.ROUTED_KINDS if routed.is_enabled(gateways)
        }
        self.caches[MODEL_ADAPTER.name].on_change(
            lambda key, _, new: store.draining_adapters.put(key, new)
        )
        self._queue = create_work_queue("routing", metrics)
        # In registry order, so that a backend is enqueued before the routes that reference it.
        self.controllers: dict[str, Controller[Resource[Any]]] = {}
        self.readiness_conditions: dict[str, str] = {}
        """The readiness condition type of each kind."""
        for routed in self.kinds.values():
            if routed.kind and routed.reconciler:
                reconciler = routed.reconciler(routed.kind, self, self._queue)
                self.controllers[routed.name] = reconciler.controller
                self.readiness_conditions[routed.name] = reconciler.readiness_condition

    async def run(self) -> None:
        await self._queue.run()

    async def wait_until_idle(self) -> None:
        """Wait until the store and the status reports reflect every cache update so far."""
        await self._queue.wait_until_idle()

    async def wait_until_loaded(self) -> None:
        """Like `wait_until_idle`, and wait up to a timeout for static endpoints' first polls."""
        await self.wait_until_idle()
        await self.static.wait_for_first_polls()
        await self.wait_until_idle()
