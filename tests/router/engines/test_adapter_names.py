"""SGLang lists an adapter by its bare name, but selects it only as `<base>:<name>`."""

import asyncio
from dataclasses import replace

import pytest

from testkit.manifests import build_model_adapter, build_model_route
from testkit.router import build_backend_manifests
from testkit.wait import wait_until


async def start_router(engines, routers, flavor, route, base="real", **server):
    engine = await engines.start(model=base, adapters=("sql", "v:2"), flavor=flavor)
    router = await routers.start(
        *build_backend_manifests("demo", engine, **server), build_model_route("demo", **route)
    )
    await wait_until(lambda: all(e.inventory.models for e in router.app.fleet.engines))
    return engine, router


@pytest.mark.parametrize(
    ("flavor", "requested", "sent"),
    [
        ("sglang", "sql", "s3://real:sql"),
        ("sglang", "v:2", "s3://real:v:2"),
        ("sglang", "unlisted", "s3://real:unlisted"),
        ("sglang", "s3://real:sql", "s3://real:sql"),
        ("sglang", "s3://real", "s3://real"),
        ("sglang", "demo", "s3://real"),
        ("vllm", "sql", "sql"),
    ],
)
async def test_engine_gets_name_that_selects_adapter(engines, routers, flavor, requested, sent):
    route = {"loraAdapters": ["sql", "v:2", "unlisted", "s3://real:sql", "s3://real"]}
    server = {"model": "s3://real", "inferenceEngine": "SGLang" if flavor == "sglang" else "vLLM"}
    engine, router = await start_router(engines, routers, flavor, route, "s3://real", **server)
    assert (await router.send_chat(requested)).status == (400 if requested == "unlisted" else 200)
    assert engine.requests[0].json["model"] == sent


async def test_listed_adapter_is_selected_without_route_declaration(engines, routers):
    _, router = await start_router(engines, routers, "sglang", {"modelName": "sql"})
    assert (await router.send_chat("sql")).json["model"] == "real:sql"


async def test_simulated_sglang_treats_bare_name_as_base_model(engines, routers):
    engine = await engines.start(adapters=("sql",), flavor="sglang")
    session = (await routers.start()).session

    async def is_cached(model, **fields):
        body = {"model": model, "prompt": "word" * 100, **fields}
        async with session.post(engine.url + "/v1/completions", json=body) as response:
            return bool((await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"])

    assert [await is_cached(name) for name in ("demo", "sql", "demo:sql")] == [False, True, False]
    assert await is_cached("demo", lora_path="sql")


@pytest.mark.parametrize("path", ["/v1/responses", "/classify", "/v1/rerank"])
async def test_request_is_rejected_where_sglang_would_ignore_adapter(engines, routers, path):
    engine, router = await start_router(engines, routers, "sglang", {"loraAdapters": ["sql"]})
    response = await router.post(path, {"model": "sql", "input": "a"})
    assert (response.status, engine.requests) == (400, [])
    assert "would use the base model" in response.error["message"]
    await router.wait_until_idle()


async def test_sglang_400_for_missing_adapter_is_retried_on_another_pod(engines, routers):
    emptied, holder = pods = await engines.start_pods(2, adapters=("sql",), flavor="sglang")
    route = build_model_route("demo", loraAdapters=["sql"])
    documents = *build_backend_manifests("demo", *pods, inferenceEngine="SGLang"), route
    router = await routers.start(*documents, environment={"METRICS_SCRAPE_INTERVAL": "1h"})
    await wait_until(lambda: all(e.inventory.models for e in router.app.fleet.engines))
    assert (await router.send_chat(lora_path="typo")).status == 400
    assert len(emptied.requests + holder.requests) == 1

    await emptied.kill()
    emptied.options = replace(emptied.options, adapters=())
    await emptied.start()
    emptied.requests.clear()

    async def has_reached_emptied_pod():
        assert (await router.send_chat("sql", str(len(holder.requests)))).status == 200
        return emptied.requests

    await wait_until(has_reached_emptied_pod)


async def test_draining_pod_gets_all_requests_except_for_that_adapter(engines, routers):
    draining, other = pods = await engines.start_pods(2, adapters=("sql",))
    adapter = build_model_adapter("sql") | {"status": {"drainingPods": ["demo-0", "gone"]}}
    router = await routers.start(
        *build_backend_manifests("demo", *pods), build_model_route("demo", loraAdapters=["sql"])
    )
    await wait_until(lambda: all(e.inventory.models for e in router.app.fleet.engines))
    await router.send_chat("sql")
    await router.apply(adapter)
    for pod in pods:
        pod.requests.clear()
    await asyncio.gather(*(router.send_chat("sql", str(n)) for n in range(12)))
    assert (len(draining.requests), len(other.requests)) == (0, 12)

    async def reaches_draining_pod(model):
        await router.send_chat(model, str(len(other.requests)))
        return model in [request.json["model"] for request in draining.requests]

    await wait_until(lambda: reaches_draining_pod("demo"))
    await router.delete(adapter)
    await wait_until(lambda: reaches_draining_pod("sql"))
