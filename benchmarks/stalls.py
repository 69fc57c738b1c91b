"""The longest gap in a stream while the router does expensive work.

    python -m benchmarks.stalls

A router on a real API server has 1,000 routes and 10,000 pods. A separate process reads two streams
of one token every 2 ms: one through the router, and one directly from the engine, which shows the
gaps that the machine itself causes.
"""

import argparse
import asyncio
import base64
import multiprocessing
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import aiohttp
import orjson
import uvloop

from benchmarks.cluster_load import populate_cluster
from benchmarks.engines import run_engines
from testkit.api_proxy import ApiProxy
from testkit.cluster import Cluster
from testkit.control_plane import ControlPlane
from testkit.manifests import build_model_route, build_model_server, start_pod
from testkit.processes import reserve_ports
from testkit.router import CHAT, RouterProcess, Routers, build_chat_body
from testkit.wait import wait_until

TARGET_MS = 50
TOKEN_SECONDS = 0.002


def watch_streams(urls: list[str], parent: Connection) -> None:
    """Reply to each message from `parent` with each stream's longest gap since the last one."""
    max_gaps = [0.0] * len(urls)
    last_chunk_at = [time.perf_counter()] * len(urls)

    async def read_stream(session: aiohttp.ClientSession, index: int) -> None:
        body = build_chat_body("demo" if index else "watched", stream=True, max_tokens=200_000)
        async with session.post(urls[index] + CHAT, json=body) as response:
            response.raise_for_status()
            async for _ in response.content.iter_any():
                now = time.perf_counter()
                max_gaps[index], last_chunk_at[index] = (
                    max(max_gaps[index], now - last_chunk_at[index]),
                    now,
                )
        raise RuntimeError("a watched stream ended")

    async def main() -> None:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            asyncio.TaskGroup() as group,
        ):
            for index in range(len(urls)):
                group.create_task(read_stream(session, index))
            while True:
                await asyncio.to_thread(parent.recv)
                now = time.perf_counter()
                parent.send(
                    [max(gap, now - at) for gap, at in zip(max_gaps, last_chunk_at, strict=True)]
                )
                max_gaps[:] = [0.0] * len(urls)

    uvloop.run(main())


def build_large_bodies() -> dict[str, bytes]:
    url = "data:image/png;base64," + base64.b64encode(os.urandom(15_000_000)).decode()
    turn = {"role": "user", "content": "A short turn, of a very long conversation."}
    return {
        name: orjson.dumps(build_chat_body("large", stream=True, max_tokens=1) | fields)
        for name, fields in {
            "an image": build_chat_body(
                "large", [{"type": "image_url", "image_url": {"url": url}}]
            ),
            "text": build_chat_body("large", "Some words, and a line break.\n" * 650_000),
            "280,000 messages": {"messages": [turn] * 280_000},
        }.items()
    }


async def scrape_metrics(router: RouterProcess) -> None:
    for _ in range(3):
        async with router.session.get(router.metrics_url) as response:
            await response.read()


async def send_body(router: RouterProcess, body: bytes) -> None:
    for _ in range(3):
        response = await router.post(CHAT, data=body)
        assert response.status == 200, response.body


async def force_relist(api_proxy: ApiProxy) -> None:
    watch_count = len(api_proxy.get_calls("watch", "pods"))
    api_proxy.reject_requests("watch", "pods", 410)
    await api_proxy.end_watches()
    # The rejected watch, and then the one that follows the relist.
    await wait_until(lambda: len(api_proxy.get_calls("watch", "pods")) >= watch_count + 2, 120)


async def create_objects(cluster: Cluster, models: int, paced_url: str, instant_url: str) -> None:
    await populate_cluster(cluster, range(models), 10, port=reserve_ports(1)[0])
    await start_pod(cluster, "engine", {"app": "engine"})
    for name, url in (("watched", paced_url), ("large", instant_url)):
        server = build_model_server(
            name, {"app": "engine"}, int(url.rpartition(":")[2]), model="demo"
        )
        await cluster.apply(server, build_model_route(name))
    for number in range(models):  # Use a live engine, so that every route has series.
        await cluster.apply(build_model_route(f"model-{number}", "large"))


async def run_benchmark(directory: Path, models: int) -> None:
    async with AsyncExitStack() as stack:
        [paced_url] = stack.enter_context(run_engines(1, TOKEN_SECONDS))
        [instant_url] = stack.enter_context(run_engines(1))
        plane = stack.enter_context(ControlPlane(directory))
        cluster = await stack.enter_async_context(Cluster.open(plane))
        api_proxy = await stack.enter_async_context(ApiProxy(cluster))
        routers = await stack.enter_async_context(Routers(directory))
        await create_objects(cluster, models, paced_url, instant_url)
        router = await routers.spawn("serve", "--kubeconfig", api_proxy.kubeconfig)
        for number in range(models):
            assert (
                await router.send_chat(f"model-{number}", stream=True, max_tokens=2)
            ).status == 200
        series_count = len(await router.get_samples())
        actions: dict[str, Callable[[], Awaitable[None]]] = {
            "Nothing else": partial(asyncio.sleep, 5),
            f"A scrape of {models:,} routes, {series_count:,} series": partial(
                scrape_metrics, router
            ),
            f"A relist of {models * 10:,} pods": partial(force_relist, api_proxy),
        }
        for name, body in build_large_bodies().items():
            actions[f"A {len(body) / 1e6:.0f} MB request: {name}"] = partial(
                send_body, router, body
            )

        context = multiprocessing.get_context("spawn")
        parent_pipe, child_pipe = context.Pipe()
        watcher = context.Process(target=watch_streams, args=([router.url, paced_url], child_pipe))
        watcher.start()
        stack.callback(watcher.kill)
        child_pipe.close()

        async def get_max_gaps() -> list[float]:
            parent_pipe.send(None)
            return [seconds * 1000 for seconds in await asyncio.to_thread(parent_pipe.recv)]

        await wait_until(lambda: router.get_metric("kthena_router_active_requests"))
        await asyncio.sleep(1)
        print("| During | Through the router | Direct | Target |\n|---|---|---|---|")
        for title, action in actions.items():
            await get_max_gaps()
            await action()
            routed, direct = await get_max_gaps()
            target_cell = f"≤ {TARGET_MS} ms: {'met' if routed <= TARGET_MS else 'missed'}"
            print(f"| {title} | {routed:.0f} ms | {direct:.0f} ms | {target_cell} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--models", type=int, default=1000, help="number of routes, each with 10 pods"
    )
    with tempfile.TemporaryDirectory() as directory:
        uvloop.run(run_benchmark(Path(directory), parser.parse_args().models))


if __name__ == "__main__":
    main()
