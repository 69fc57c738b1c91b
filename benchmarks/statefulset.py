"""How the time of one reconcile grows with the size of an AdvancedStatefulSet.

    python -m benchmarks.statefulset

One set with a claim per pod grows on a real API server, with this process as both its controller
and its kubelet. At each size, a full reconcile is timed when idle, and in a rollout that a bad
image stalls at maxUnavailable. There the planner sorts and visits every pod, and makes no API call.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop

from controller.kube.client import KubeClient
from controller.runtime.controller import Controller
from controller.runtime.manager import Manager, ManagerOptions
from controller.workloads.shared import SharedWorkloadState
from controller.workloads.statefulset.reconciler import StatefulSetReconciler
from datastore.meta import Key
from testkit import tools
from testkit.background import BackgroundTasks, InspectableMetrics
from testkit.cluster import Cluster
from testkit.control_plane import ControlPlane
from testkit.kubelet import Kubelet, count_ready_pods
from testkit.statefulset import (
    build_claim_template,
    build_in_place_strategy,
    build_stateful_set,
    edit_stateful_set,
    wait_until_rolled_out,
)
from testkit.wait import wait_until

MAX_GROWTH = 1.5
SAMPLE_COUNT = 100
MAX_UNAVAILABLE = 5
READY_TIMEOUT = 600


@dataclass(frozen=True)
class ReconcileTimes:
    pods: int
    idle: float
    in_rollout: float


def build_ordered_set() -> object:
    weights = [{"weight": 1, "matchSelector": {"matchLabels": {"app": "web"}}}]
    order = {
        "priorityStrategy": {"weightPriority": weights},
        "scatterStrategy": [{"key": "app", "value": "web"}],
    }
    rolling = build_in_place_strategy(maxUnavailable=MAX_UNAVAILABLE, unorderedUpdate=order)
    return build_stateful_set(
        replicas=0, rolling=rolling, volumeClaimTemplates=[build_claim_template()]
    )


async def time_reconcile(controller: Controller[Any], key: Key) -> float:
    """Return the median CPU time of the reconciles that ran to completion."""
    samples: list[float] = []
    while len(samples) < SAMPLE_COUNT:
        await asyncio.sleep(0.001)
        before, started = controller.reports[key], time.process_time()
        await controller.reconcile_key(key)
        if controller.reports[key] is not before:
            samples.append(time.process_time() - started)
    return statistics.median(samples)


async def measure_sizes(plane: ControlPlane, sizes: list[int]) -> list[ReconcileTimes]:
    async with Cluster.open(plane) as cluster, BackgroundTasks() as background:
        client = await background.enter_manager(KubeClient.connect(cluster.kubeconfig, qps=0))
        kubelet = await background.enter_manager(Kubelet(cluster))
        manager = Manager(client, InspectableMetrics(), ManagerOptions(cluster.namespace))
        controller, key = (
            StatefulSetReconciler(SharedWorkloadState(manager)).controller,
            Key(cluster.namespace, "web"),
        )
        background.start(manager.run())
        await cluster.apply(build_ordered_set())

        async def is_stalled() -> bool:
            pods = await cluster.list("Pod", "lifecycle.workload.fluid.io/state=Updating")
            return str(pods).count("ImagePullBackOff") == MAX_UNAVAILABLE

        results = []
        for size in sizes:
            await edit_stateful_set(cluster, replicas=size, image="engine:1")
            await kubelet.wait_until(
                lambda pods, size=size: count_ready_pods(pods) == size, READY_TIMEOUT
            )
            await wait_until_rolled_out(cluster)
            idle = await time_reconcile(controller, key)
            await edit_stateful_set(cluster, image="bad")
            await wait_until(is_stalled)
            results.append(ReconcileTimes(size, idle, await time_reconcile(controller, key)))
        return results


def print_report(results: list[ReconcileTimes]) -> None:
    print("| Pods | Idle reconcile | Per pod | Reconcile in a rollout | Per pod |")
    print("|---|---|---|---|---|")
    for result in results:
        cells = (
            f"{seconds * 1e3:.2f} ms | {seconds / result.pods * 1e6:.1f} µs"
            for seconds in (result.idle, result.in_rollout)
        )
        print(f"| {result.pods:,} | {' | '.join(cells)} |")
    small, large = results[0], results[-1]
    print(f"\n| Time per pod at {large.pods:,}, over that at {small.pods:,} | Result | Target | |")
    print("|---|---|---|---|")
    for name, ratio in (
        ("Idle", large.idle / small.idle),
        ("In a rollout", large.in_rollout / small.in_rollout),
    ):
        growth = ratio * small.pods / large.pods
        target_cell = "met" if growth <= MAX_GROWTH else "missed"
        print(f"| {name} | {growth:.2f}× | ≤ {MAX_GROWTH}× | {target_cell} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 300, 1000])
    sizes = sorted(parser.parse_args().sizes)
    if sizes[0] < MAX_UNAVAILABLE:
        parser.error(f"each size must be at least {MAX_UNAVAILABLE}")
    tools.install_missing()
    with tempfile.TemporaryDirectory() as directory, ControlPlane(Path(directory)) as plane:
        print_report(uvloop.run(measure_sizes(plane, sizes)))


if __name__ == "__main__":
    main()
