"""The startup time of `inferlane serve` on a large cluster, and its pod update latency.

    python -m benchmarks.control_plane [--case one-server --samples 20]

A real etcd and kube-apiserver share the machine with the router. Each result is shown next to the
API server's own time: a plain list of the same objects, or storing the same pod. Nothing listens at
the addresses of the bulk pods, so the router's polls of them get connection refused.

A timed pod has its own server and route, so that a response proves that it is routed. In the
one-server case it also belongs to the server of all pods, whose update is processed first.
"""

import argparse
import asyncio
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.cluster_load import (
    COMMON_POD_LABELS,
    build_engine_pod,
    build_engine_status,
    populate_cluster,
)
from controller.kube.resources import LEASES
from controller.routing.cluster import LEASE_NAME
from testkit.cluster import Cluster, get_condition
from testkit.control_plane import ControlPlane
from testkit.engine import EngineFactory
from testkit.manifests import build_model_route, build_model_server
from testkit.processes import reserve_ports
from testkit.router import RouterProcess, Routers

PODS_PER_MODEL = 10
CASES = ("small", "large", "one-server")
KINDS = ("Pod", "ModelServer", "ModelRoute")
# Each sample causes four status writes, so this interval stays within the default rate limit.
SAMPLE_INTERVAL = 0.1
PROBE_POD_COUNT = 10
CASE_TIMEOUT = 600


class PodTimestamps(NamedTuple):
    """The timestamps of one pod's transition to Ready."""

    sent: float
    ready: float
    """The first evidence that the API server stored it: the patch response or a watch event."""
    routed: float
    written: float


@dataclass
class CaseResult:
    title: str
    startup_seconds: float
    listing_seconds: float
    """Seconds from the router's first request to the API server until it was ready."""
    plain_list_seconds: float
    megabytes: float
    samples: list[PodTimestamps]

    def get_latency_ms(self, since: str, until: str, quantile: float) -> float:
        latencies = sorted(
            getattr(sample, until) - getattr(sample, since) for sample in self.samples
        )
        return latencies[math.ceil(len(latencies) * quantile) - 1] * 1000


async def measure_case(cluster: Cluster, routers: Routers, title: str, samples: int) -> CaseResult:
    started_at = time.perf_counter()
    for kind in KINDS:
        async for _ in cluster.client.list_pages(await cluster.get_resource(kind), None, {}):
            pass
    plain_list_seconds = time.perf_counter() - started_at

    started_at = time.perf_counter()
    router = await routers.spawn("serve", "--kubeconfig", cluster.kubeconfig, ready=False)
    listening = time.perf_counter()
    while (await router.get("/readyz")).status != 200:
        await asyncio.sleep(0.02)
    ready = time.perf_counter()

    log_progress(f"ready in {ready - started_at:.1f} s; waiting for the first statuses")
    await wait_for_statuses(cluster)
    log_progress(f"timing {samples} pods")
    timings = [await time_pod_update(cluster, router, n % PROBE_POD_COUNT) for n in range(samples)]
    megabytes = get_peak_memory(router.process.pid) / 1e6
    await router.stop()
    await cluster.client.delete(LEASES, "default", LEASE_NAME)  # Release it for the next case.
    return CaseResult(
        title, ready - started_at, ready - listening, plain_list_seconds, megabytes, timings
    )


async def wait_for_statuses(cluster: Cluster) -> None:
    for kind in KINDS[1:]:
        while not all("status" in document for document in await cluster.list(kind)):
            await asyncio.sleep(2)


async def time_pod_update(cluster: Cluster, router: RouterProcess, probe: int) -> PodTimestamps:
    name = f"probe-{probe}"
    while (await router.send_chat(name)).status != 503:
        await asyncio.sleep(0.01)
    await cluster.wait_for_condition("ModelRoute", name, "Ready", "False")
    await cluster.wait_for_condition("ModelServer", name, "Ready", "False")

    async def wait_for_ready_event(kind: str) -> float:
        resource, selector = (
            await cluster.get_resource(kind),
            {"fieldSelector": f"metadata.name={name}"},
        )
        [page] = [
            page async for page in cluster.client.list_pages(resource, cluster.namespace, selector)
        ]
        since = page.metadata.version
        watch = cluster.client.watch(resource, cluster.namespace, selector, since, idle_timeout=120)
        async with aclosing(watch):
            while get_condition((await anext(watch))[1], "Ready").get("status") != "True":
                pass
        return time.perf_counter()

    async def wait_until_served() -> float:
        while (await router.send_chat(name, max_tokens=1)).status != 200:
            await asyncio.sleep(0.002)
        return time.perf_counter()

    async with asyncio.TaskGroup() as group:
        watched, *written = (group.create_task(wait_for_ready_event(kind)) for kind in KINDS)
        await asyncio.sleep(SAMPLE_INTERVAL)
        sent = time.perf_counter()
        routed = group.create_task(wait_until_served())
        await set_ready(cluster, name, True)
        patched_at = time.perf_counter()
    await set_ready(cluster, name, False)
    ready = min(patched_at, watched.result())
    return PodTimestamps(sent, ready, routed.result(), max(task.result() for task in written))


async def set_ready(cluster: Cluster, name: str, ready: bool) -> None:
    await cluster.patch("Pod", name, build_engine_status("127.0.0.1", ready), subresource="status")


def get_peak_memory(pid: int) -> int:
    """Return the peak RSS in bytes where the system records it, and otherwise the current RSS."""
    status = Path(f"/proc/{pid}/status")
    if status.exists() and (match := re.search(r"VmHWM:\s+(\d+)", status.read_text())):
        return int(match[1]) * 1024
    return psutil.Process(pid).memory_info().rss


async def run_cases(
    directory: Path, cases: list[str], models: int, samples: int
) -> list[CaseResult]:
    results, loaded, [closed_port] = [], 0, reserve_ports(1)
    with ControlPlane(directory) as plane:
        async with (
            Cluster.open(plane) as cluster,
            EngineFactory() as engines,
            Routers(directory) as routers,
        ):
            engine = await engines.start()
            for name in (f"probe-{n}" for n in range(PROBE_POD_COUNT)):
                server = build_model_server(name, port=engine.port, model="demo")
                await cluster.apply(server, build_model_route(name), build_engine_pod(name, name))
                await set_ready(cluster, name, False)
            for case in cases:
                size = models // 10 if case == "small" else models
                log_progress(f"{case}: filling up to {size * PODS_PER_MODEL:,} pods")
                await populate_cluster(cluster, range(loaded, size), PODS_PER_MODEL, closed_port)
                loaded, servers = size, f"{size:,} routes and servers"
                if case == "one-server":
                    await merge_servers(cluster, size, closed_port)
                    servers = "One server"
                title = f"{servers}, {size * PODS_PER_MODEL:,} pods"
                async with asyncio.timeout(CASE_TIMEOUT):
                    results.append(await measure_case(cluster, routers, title, samples))
    return results


async def merge_servers(cluster: Cluster, models: int, port: int) -> None:
    for number in range(models):
        await asyncio.gather(*(cluster.delete(kind, f"model-{number}") for kind in KINDS[1:]))
    await cluster.apply(
        build_model_server("all", COMMON_POD_LABELS, port), build_model_route("all")
    )


def log_progress(message: str) -> None:
    print(time.strftime("%T"), message, file=sys.stderr)


def print_report(results: list[CaseResult]) -> None:
    def print_row(
        title: str, unit: str, get_value: Callable[[CaseResult], float], target: float | None = None
    ) -> None:
        digits = 0 if unit == "MB" else 1
        cells = [f"{get_value(result):.{digits}f} {unit}" for result in results]
        met = target and max(map(get_value, results)) <= target
        target_cell = f"≤ {target} {unit}: {'met' if met else 'missed'}" if target else ""
        print(f"| {title} | {' | '.join(cells)} | {target_cell} |")

    print(f"| | {' | '.join(result.title for result in results)} | Target |")
    print("|---" * (len(results) + 2) + "|")
    print_row("Start to ready", "s", lambda r: r.startup_seconds, 10)
    print_row("Of that, reading the cluster", "s", lambda r: r.listing_seconds)
    print_row("A plain list of the same objects", "s", lambda r: r.plain_list_seconds)
    print_row(
        "Reading, over the plain list", "×", lambda r: r.listing_seconds / r.plain_list_seconds
    )
    print_row("Peak memory", "MB", lambda r: r.megabytes, 250)
    for title, since, until, target in (
        ("Pod Ready to first response", "ready", "routed", 10),
        ("Pod Ready to server and route status seen", "ready", "written", 250),
        ("The API server's own time to store Ready", "sent", "ready", None),
        ("Kubelet's write sent to first response", "sent", "routed", None),
    ):
        get_latency = partial(CaseResult.get_latency_ms, since=since, until=until)
        print_row(f"{title}, p50", "ms", partial(get_latency, quantile=0.5))
        print_row(f"{title}, p99", "ms", partial(get_latency, quantile=0.99), target)
    print_row(
        "That, over the API server's own time, p50",
        "×",
        lambda r: r.get_latency_ms("sent", "routed", 0.5) / r.get_latency_ms("sent", "ready", 0.5),
    )
    print(
        f"\n{len(results[0].samples)} samples each. A pod is Ready once the API server stores it."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--models", type=int, default=1000, help="number of routes, each with 10 pods"
    )
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--case", choices=CASES, help="run only this one")
    options = parser.parse_args()
    cases = [options.case] if options.case else list(CASES)
    with tempfile.TemporaryDirectory() as directory:
        print_report(
            asyncio.run(run_cases(Path(directory), cases, options.models, options.samples))
        )


if __name__ == "__main__":
    main()
