"""The time and memory that the controller needs to bring up many ModelServings.

    python -m benchmarks.model_serving

Each size gets a new `inferlane controller`, without its rate limit, on one real API server. The
time runs from the first object's creation until the last is Available. This process is the kubelet.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import uvloop

from testkit import tools
from testkit.cluster import Cluster, get_condition
from testkit.control_plane import ControlPlane
from testkit.kubelet import Kubelet, count_ready_pods
from testkit.processes import ServerProcess, fetch_url, reserve_ports, run_server
from testkit.servings import build_model_serving, build_role

PODS_PER_OBJECT = 10
MAX_GROWTH = 1.5
MAX_MEGABYTES = 200
IDLE_SECONDS = 2


@dataclass(frozen=True)
class ConvergenceResult:
    object_count: int
    seconds: float
    cpu_seconds: float
    megabytes: float
    idle_write_count: int


async def measure_convergence(
    cluster: Cluster, controller: ServerProcess, object_count: int
) -> ConvergenceResult:
    peak_rss = 0

    async def watch_memory() -> None:
        nonlocal peak_rss
        while True:
            peak_rss = max(peak_rss, controller.process.memory_info().rss)
            await asyncio.sleep(0.05)

    async def are_all_available() -> bool:
        servings = await cluster.list("ModelServing")
        return all(
            get_condition(serving, "Available").get("status") == "True" for serving in servings
        )

    async def count_writes() -> int:
        events = await cluster.list_writes()
        return sum(write["objectRef"]["resource"] != "events" for write in events)

    async with Kubelet(cluster) as kubelet, asyncio.TaskGroup() as group:
        memory_task = group.create_task(watch_memory())
        started, cpu_before = time.monotonic(), controller.get_cpu_seconds()
        for number in range(object_count):
            roles = build_role("prefill", 2, workers=2), build_role("decode", 4)
            await cluster.create(build_model_serving(*roles, name=f"llm-{number}"))
        async with asyncio.timeout(300):
            while (
                count_ready_pods(kubelet.pods) < object_count * PODS_PER_OBJECT
                or not await are_all_available()
            ):
                await asyncio.sleep(0.05)
        seconds, cpu_seconds = time.monotonic() - started, controller.get_cpu_seconds() - cpu_before

        # Patching one pod of each object makes the controller reconcile all of them again.
        before = await count_writes()
        for number in range(object_count):
            patch_body = {"metadata": {"annotations": {"touched": "true"}}}
            await cluster.patch("Pod", f"llm-{number}-0-decode-0-0", patch_body)
        await asyncio.sleep(IDLE_SECONDS)
        memory_task.cancel()
    return ConvergenceResult(
        object_count, seconds, cpu_seconds, peak_rss / 1e6, await count_writes() - before
    )


async def measure_size(plane: ControlPlane, object_count: int) -> ConvergenceResult:
    async with Cluster.open(plane) as cluster:
        (port,) = reserve_ports(1)
        command = (
            *(sys.executable, "-m", "router", "controller", "--host=127.0.0.1"),
            *(f"--kubeconfig={cluster.kubeconfig}", f"--namespace={cluster.namespace}"),
            *(f"--metrics-port={port}", "--kube-api-qps=0", "--leader-elect=false"),
        )
        with run_server(command, port, lambda url: fetch_url(f"{url}/readyz")) as controller:
            return await measure_convergence(cluster, controller, object_count)


def print_report(results: list[ConvergenceResult]) -> None:
    print("| Objects | Pods | Converged in | Per object | Controller CPU | Peak memory |")
    print("|---|---|---|---|---|---|")
    for result in results:
        print(
            f"| {result.object_count} | {result.object_count * PODS_PER_OBJECT} "
            f"| {result.seconds:.1f} s "
            f"| {result.seconds / result.object_count * 1000:.0f} ms | {result.cpu_seconds:.1f} s "
            f"| {result.megabytes:.0f} MB |"
        )
    small, large = results[0], results[-1]
    growth = (large.seconds / large.object_count) / (small.seconds / small.object_count)
    cpu_growth = (large.cpu_seconds / large.object_count) / (small.cpu_seconds / small.object_count)
    write_count = sum(result.idle_write_count for result in results)
    print("\n| Measure | Result | Target | |\n|---|---|---|---|")
    for name, value, target, met in (
        (
            f"Time per object at {large.object_count} objects, over that at {small.object_count}",
            f"{growth:.2f}×",
            f"≤ {MAX_GROWTH}×",
            growth <= MAX_GROWTH,
        ),
        (
            "The same for the controller's CPU time",
            f"{cpu_growth:.2f}×",
            f"≤ {MAX_GROWTH}×",
            cpu_growth <= MAX_GROWTH,
        ),
        (
            f"Peak memory at {large.object_count} objects",
            f"{large.megabytes:.0f} MB",
            f"< {MAX_MEGABYTES} MB",
            large.megabytes < MAX_MEGABYTES,
        ),
        ("Writes for converged objects", write_count, 0, write_count == 0),
    ):
        print(f"| {name} | {value} | {target} | {'met' if met else 'missed'} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[25, 50, 100])
    sizes = sorted(parser.parse_args().sizes)
    tools.install_missing()
    with tempfile.TemporaryDirectory() as directory, ControlPlane(Path(directory)) as plane:
        uvloop.run(measure_size(plane, 2))  # Warm up: a kind's first use is slow.
        print_report([uvloop.run(measure_size(plane, object_count)) for object_count in sizes])


if __name__ == "__main__":
    main()
