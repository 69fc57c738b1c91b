"""The workload controllers for a test's namespace, in this process or as a subprocess."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager
from itertools import count

import aiohttp
import pytest

from controller.kube.client import KubeClient
from controller.runtime.manager import ManagerOptions
from controller.timing import Backoff
from controller.workload_manager import WorkloadManager
from testkit.background import InspectableMetrics, stop_task
from testkit.router import ROOT, RouterProcess


@asynccontextmanager
async def run_controllers(cluster, kubeconfig=None, engines=None):
    """Run the controllers in this process, and yield their metrics."""
    metrics = InspectableMetrics()
    async with KubeClient.connect(kubeconfig or cluster.kubeconfig, qps=0) as client:
        options = ManagerOptions(cluster.namespace, backoff=Backoff(0.005, 0.2))
        task = asyncio.create_task(
            WorkloadManager(client, metrics, options, engine_options=engines).run()
        )
        try:
            yield metrics
        finally:
            await stop_task(task)


@pytest.fixture
async def spawn_controller(cluster, background, tmp_path):
    """`await spawn_controller(*flags)` runs `inferlane controller`. Its `url` serves the probes."""
    return await create_controller_spawner(cluster, background, tmp_path)


async def create_controller_spawner(cluster, background, tmp_path):
    session = await background.enter_manager(aiohttp.ClientSession())
    counter = count()

    async def spawn(*flags):
        log = tmp_path / f"controller-{next(counter)}.log"
        with log.open("w") as output:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "router", "controller", "--host=127.0.0.1"),
                *(f"--kubeconfig={cluster.kubeconfig}", f"--namespace={cluster.namespace}"),
                *("--metrics-port=0", *map(str, flags)),
                cwd=ROOT,
                env=os.environ | {"POD_NAMESPACE": cluster.namespace},
                stdout=output,
                stderr=output,
            )
        controller = RouterProcess(process, session, log, log)
        background.push_async_callback(controller.stop)
        port = (await controller.wait_for_log(r"metrics and health on port (\d+)"))[1]
        controller.url = f"http://127.0.0.1:{port}"
        controller.metrics_url = f"{controller.url}/metrics"
        return controller

    return spawn
