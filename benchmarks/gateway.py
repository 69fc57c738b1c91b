"""The matching cost per request and the latency of a route edit, with many HTTPRoutes.

    python -m benchmarks.gateway [--routes 1000 --samples 200 --only matching]

Each result is shown next to that for the same number of ModelRoutes, in the same run.
"""

import argparse
import asyncio
import math
import os
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from multidict import CIMultiDict

from controller.routing.gateway.defaults import build_default_objects
from router.cli.process import freeze_garbage_collector
from router.cli.runtime import RouterRuntime
from router.context import RequestContext
from router.pipeline.gateway import match_gateway_rule, match_listener
from router.protocol.apis import get_api
from router.protocol.request import Request
from router.routing.gateway import MAIN_PORT
from router.settings import Settings
from testkit.cluster import Cluster
from testkit.control_plane import ControlPlane
from testkit.engine import EngineFactory
from testkit.gateway import (
    GATEWAY_FLAGS,
    build_http_route,
    build_match,
    build_pool,
    build_route_rule,
    load_upstream_crds,
)
from testkit.manifests import build_model_route, build_model_server, start_pod
from testkit.processes import reserve_ports
from testkit.router import CHAT, LocalRouter, Routers, build_chat_body

ROUNDS = 3
PASSES = 8  # Consecutive, because the first few warm the CPU caches.
PARENTS = [{"name": "default", "namespace": "default"}]
SAMPLE_INTERVAL = 0.03

type Manifest = dict[str, Any]
type MatchStep = Callable[[RequestContext], Any]


def build_tenant_route(name: str, tenant: str, model: str = "demo") -> Manifest:
    rules: list[Manifest] = [{"targetModels": [{"modelServerName": "demo"}]}]
    rules[0]["modelMatch"] = {"headers": {"x-tenant": {"exact": tenant}}}
    return build_model_route(name, modelName=model, rules=rules)


def build_pool_route(name: str, hostnames: Sequence[str] = (), **conditions: object) -> Manifest:
    pool_rule = build_route_rule("demo", when=build_match(**conditions))
    return build_http_route(name, pool_rule, parents=PARENTS, hostnames=list(hostnames))


# By the field that distinguishes the routes: a function from a name to its route, and to the model,
# path and headers of a request that matches it.
LAYOUTS: dict[str, Callable[[str], tuple[Manifest, str, str, dict[str, str]]]] = {
    "ModelRoutes, by model": lambda n: (build_model_route(n, "demo"), n, CHAT, {}),
    "ModelRoutes, by header": lambda n: (build_tenant_route(n, n), "demo", CHAT, {"x-tenant": n}),
    "ModelRoutes, on a Gateway": lambda n: (build_model_route(n, "demo"), n, CHAT, {}),
    "HTTPRoutes, by host": lambda n: (build_pool_route(n, [n]), "demo", CHAT, {"Host": n}),
    "HTTPRoutes, by path": lambda n: (
        build_pool_route(n, prefix=f"/v1/{n}"),
        "demo",
        f"/v1/{n}/a",
        {},
    ),
    "HTTPRoutes, by header": lambda n: (
        build_pool_route(n, headers={"x": n}),
        "demo",
        CHAT,
        {"x": n},
    ),
}


async def build_matchers(layout: str, count: int) -> tuple[list[RequestContext], list[MatchStep]]:
    """Return a request per route, and the functions to time: rule lookup, and full matching."""
    gateway_enabled = not layout.startswith("ModelRoutes, by")
    flags: dict[str, Any] = {
        "enable_gateway_api": gateway_enabled,
        "enable_gateway_api_inference_extension": gateway_enabled,
    }
    runtime = RouterRuntime(Settings(environment={"ACCESS_LOG_OUTPUT": os.devnull}, **flags))
    director, routes = runtime.router.director, [LAYOUTS[layout](f"r{n}") for n in range(count)]
    documents = [route for route, *_ in routes]
    if gateway_api := runtime.table.gateway_api:
        documents += *build_default_objects(gateway_api.options).values(), build_pool("demo", 1)
    table_task = asyncio.create_task(runtime.table.run())
    await LocalRouter(runtime, None, None).apply(*documents)
    table_task.cancel()
    contexts = []
    for _, model, path, headers in routes:
        request_headers = CIMultiDict({"Host": "router"} | headers)
        request = Request("POST", path, get_api(path), request_headers, path, model=model)
        contexts.append(RequestContext(request, "", b"", 0.0))
    matcher, targets = director.matcher, director.targets
    gateways = runtime.router.handler.gateways
    table: Any = gateways and gateways.table

    def match_model_rule(context: RequestContext) -> object:
        return matcher.match_rule(context.request)

    def match_http_rule(context: RequestContext) -> object:
        return table.get_route_lookup(MAIN_PORT, context.request).find_rule(context.request)

    def match_with_filters(context: RequestContext) -> object:
        return match_gateway_rule(
            context, match_listener(context.request, table, MAIN_PORT, None), matcher, targets, 0.0
        )

    steps: list[MatchStep] = [
        match_http_rule if layout.startswith("HTTP") else match_model_rule,
        *[match_with_filters] * gateway_enabled,
    ]
    for step in steps:
        assert [step(context).owner.name for context in contexts] == [f"r{n}" for n in range(count)]
    random.Random(0).shuffle(contexts)
    return contexts, steps


async def measure_matching(count: int) -> None:
    cases = {layout: await build_matchers(layout, count) for layout in LAYOUTS}
    freeze_garbage_collector()
    best = {layout: [math.inf] * len(steps) for layout, (_, steps) in cases.items()}
    for _ in range(ROUNDS):
        for layout, (contexts, steps) in cases.items():
            for column, step in enumerate(steps):
                for _ in range(PASSES):
                    started_at = time.perf_counter()
                    for context in contexts:
                        step(context)
                    microseconds = (time.perf_counter() - started_at) / count * 1e6
                    best[layout][column] = min(best[layout][column], microseconds)
    print(f"| {count:,} routes | Rule lookup | Over the first row | With checks and filters |")
    print("|---|---|---|---|")
    baseline = next(iter(best.values()))[0]
    for layout, costs in best.items():
        lookup, total = costs[0], costs[-1]
        print(f"| {layout} | {lookup:.2f} µs | {lookup / baseline:.2f} × | {total:.2f} µs |")


async def measure_edits(directory: Path, count: int, samples: int) -> None:
    kinds: dict[str, Callable[[str, str], Manifest]] = {
        "ModelRoute": lambda name, tenant: build_tenant_route(name, tenant, name),
        "HTTPRoute": lambda name, tenant: build_pool_route(name, headers={"x-tenant": tenant}),
    }
    latencies: dict[str, list[tuple[float, float]]] = {kind: [] for kind in kinds}
    with ControlPlane(directory) as plane:
        async with (
            Cluster.open(plane) as cluster,
            EngineFactory() as engines,
            Routers(directory) as routers,
        ):
            await cluster.install_crds(*load_upstream_crds())
            engine = await engines.start()
            await start_pod(cluster, "demo", {"app": "demo"})
            server = build_model_server("demo", port=engine.port, model="demo")
            await cluster.apply(build_pool("demo", engine.port), server)
            names = [f"r{number}" for number in range(count)]
            for start in range(0, count, 10):
                batch = (
                    build_route(n, n)
                    for build_route in kinds.values()
                    for n in names[start : start + 10]
                )
                await asyncio.gather(*map(cluster.create, batch))
            flags = f"--kubeconfig={cluster.kubeconfig}", f"--port={reserve_ports(1)[0]}"
            router = await routers.spawn("serve", *GATEWAY_FLAGS, *flags, "--kube-api-qps=500")
            while not all(map(_is_attached, await cluster.list("HTTPRoute"))):
                await asyncio.sleep(2)
            for number in range(samples):
                name = names[number * 7 % count]
                for kind, build_route in kinds.items():
                    tenant = f"{kind}-{number}"
                    body = build_chat_body(name if kind == "ModelRoute" else "demo", max_tokens=1)
                    edit = {"spec": build_route(name, tenant)["spec"]}
                    request_options = {"json": body, "headers": {"x-tenant": tenant}}
                    assert (await router.post(CHAT, **request_options)).status == 404
                    await asyncio.sleep(SAMPLE_INTERVAL)
                    sent = time.perf_counter()
                    await cluster.patch(kind, name, edit)
                    stored = time.perf_counter()
                    async with asyncio.timeout(30):
                        while (await router.post(CHAT, **request_options)).status != 200:
                            await asyncio.sleep(0.001)
                    served = time.perf_counter()
                    latencies[kind].append((served - stored, served - sent))
    print(f"| An edit among {count:,} | From stored to served, p50 | p99 | From sent, p50 | p99 |")
    print("|---|---|---|---|---|")
    for kind, pairs in latencies.items():
        columns = map(sorted, zip(*pairs, strict=True))
        cells = (c[math.ceil(samples * quantile) - 1] for c in columns for quantile in (0.5, 0.99))
        print(f"| {kind}s | {' | '.join(f'{cell * 1000:.1f} ms' for cell in cells)} |")


def _is_attached(route: Manifest) -> bool:
    return bool(route.get("status", {}).get("parents"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--routes", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=200, help="edits of each kind")
    parser.add_argument("--only", choices=("matching", "edits"))
    options = parser.parse_args()
    if options.only != "edits":
        asyncio.run(measure_matching(options.routes))
    if options.only != "matching":
        print()
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(measure_edits(Path(directory), options.routes, options.samples))


if __name__ == "__main__":
    main()
