"""Runs the reconcilers of `inferlane controller`, with new state for each leadership term."""

from functools import partial

from controller.adapters.engine import AdapterEngineOptions
from controller.adapters.reconciler import ModelAdapterReconciler
from controller.kube.client import KubeClient
from controller.metrics import ControllerMetrics
from controller.runtime.manager import Manager, ManagerOptions
from controller.workloads.serving.reconciler import ModelServingReconciler
from controller.workloads.shared import SharedWorkloadState
from controller.workloads.statefulset.reconciler import StatefulSetReconciler


class WorkloadManager:
    def __init__(
        self,
        client: KubeClient,
        metrics: ControllerMetrics,
        options: ManagerOptions,
        *,
        eviction_webhook: bool = False,
        engine_options: AdapterEngineOptions | None = None,
    ) -> None:
        self._create_manager = partial(Manager, client, metrics, options)
        self._create_shared = partial(SharedWorkloadState, eviction_webhook=eviction_webhook)
        self._engine_options = engine_options or AdapterEngineOptions()
        self._manager: Manager | None = None

    @property
    def readiness_problems(self) -> list[str]:
        """The problems that block the leader's controllers. Empty on standby."""
        return self._manager.readiness_problems if self._manager else []

    async def run(self) -> None:
        self._manager = self._create_manager()
        shared = self._create_shared(self._manager)
        ModelServingReconciler(shared)
        StatefulSetReconciler(shared)
        ModelAdapterReconciler(shared, self._engine_options)
        try:
            await self._manager.run()
        finally:
            self._manager = None
