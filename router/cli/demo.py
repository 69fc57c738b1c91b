"""`inferlane demo`: the real router over simulated engines, with no setup."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from shutil import which
from typing import Any

import click

from controller.routing.table import RoutingTable
from datastore.meta import Key
from datastore.pod import Pod
from datastore.route import MODEL_ROUTE
from datastore.server import MODEL_SERVER
from router.cli.bool_option import bool_option
from router.cli.options import add_router_options, build_settings
from router.cli.process import run_router
from router.cli.runtime import RouterRuntime, RouteSource
from router.settings import Settings
from router.simulator.engine import SimulatedEngine
from router.simulator.options import GPU, EngineOptions
from router.simulator.traffic import TrafficProfile, generate_traffic

MODEL = "demo"
ADAPTER = "demo-lora"
_ENGINE_COUNT_BY_SERVER = {"demo": 4, "canary": 1}
_ROUTE = {
    "modelName": MODEL,
    "loraAdapters": [ADAPTER],
    "rules": [
        {
            "name": "opted-in",
            "modelMatch": {"headers": {"x-track": {"exact": "canary"}}},
            "targetModels": [{"modelServerName": "canary"}],
        },
        {"name": "everyone", "targetModels": [{"modelServerName": "demo"}]},
    ],
}
_TRAFFIC_PROFILES = (
    TrafficProfile(MODEL, {}, 7),
    TrafficProfile(ADAPTER, {}, 2),
    TrafficProfile(MODEL, {"X-Track": "canary"}, 1),
)


@click.command(context_settings={"show_default": True})
@bool_option(
    "--traffic", help="Also generate client traffic. The access log is then off by default."
)
@add_router_options
def demo(traffic: bool, **flags: Any) -> None:
    """Run the router over simulated engines."""
    environment = {"ACCESS_LOG_ENABLED": str(not traffic), **os.environ}
    flags["drain_delay"] = 0.0
    settings = build_settings(**flags, environment=environment)
    run_router(
        settings, partial(_open_simulated_source, traffic), partial(_print_usage_hints, traffic)
    )


class _SimulatedSource:
    def __init__(self, runtime: RouterRuntime, traffic: bool) -> None:
        self.synced = asyncio.Event()
        self.problems: list[str] = []
        self._runtime = runtime
        self._traffic = traffic

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._runtime.table.run())
            await self._runtime.table.wait_until_idle()
            self.synced.set()
            if self._traffic:
                await generate_traffic(self._runtime.url, _TRAFFIC_PROFILES)


@asynccontextmanager
async def _open_simulated_source(
    traffic: bool, runtime: RouterRuntime
) -> AsyncIterator[RouteSource]:
    async with AsyncExitStack() as stack:
        for server, engine_count in _ENGINE_COUNT_BY_SERVER.items():
            await _add_server(stack, runtime.table, server, engine_count)
        route = MODEL_ROUTE.parse({"metadata": {"name": MODEL}, "spec": _ROUTE})
        runtime.table.get_objects(MODEL_ROUTE).put(route.meta.key, route)
        yield _SimulatedSource(runtime, traffic)


async def _add_server(
    stack: AsyncExitStack, table: RoutingTable, name: str, engine_count: int
) -> None:
    labels = {"app": name}
    for index in range(engine_count):
        key = Key("default", f"{name}-{index}")
        engine = SimulatedEngine(EngineOptions(MODEL, (ADAPTER,), name=key.name, hardware=GPU))
        await stack.enter_async_context(engine)
        pod = Pod(key, key.name, labels, engine.host, "Running", ready=True, port=engine.port)
        table.pods.put(key, pod)
    spec = {
        "model": MODEL,
        "inferenceEngine": "vLLM",
        "workloadSelector": {"matchLabels": labels},
        "workloadPort": {"port": 8000},
    }
    server = MODEL_SERVER.parse({"metadata": {"name": name}, "spec": spec})
    table.get_objects(MODEL_SERVER).put(server.meta.key, server)


def _print_usage_hints(traffic: bool, runtime: RouterRuntime) -> None:
    messages = [{"role": "user", "content": "Hi"}]
    body = json.dumps({"model": MODEL, "stream": True, "messages": messages})
    engine_count = sum(_ENGINE_COUNT_BY_SERVER.values())
    is_default_port = runtime.debug_port == Settings.debug_port
    port_flag = "" if is_default_port else f" --debug-port {runtime.debug_port}"
    # After `make demo` the command is in a virtual environment that is not on PATH.
    program = "inferlane" if which("inferlane") else Path(sys.executable).parent / "inferlane"
    click.echo(
        f"\ninferlane is serving the model {MODEL!r} from {engine_count} simulated engines. "
        "Try:\n\n"
        f"  curl {runtime.url}/v1/chat/completions "
        f"-H 'Content-Type: application/json' -d '{body}'\n\n"
        f"The debug page is at {runtime.debug_url}"
        f"{'' if traffic else ' (start with --traffic to generate load)'}. From a terminal:\n\n"
        f"  {program} status{port_flag}\n"
        f"  {program} explain {MODEL} -H 'X-Track: canary'{port_flag}\n"
    )
