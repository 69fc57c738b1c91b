"""Which requests count as demand for which server, through a real router."""

import asyncio
import re

import openai
import pytest

from datastore.documents import parse_documents
from datastore.meta import Key
from router.protocol.errors import RouterError
from testkit.engine import ErrorStatus, Hang
from testkit.manifests import build_model_route, build_model_server, with_annotations
from testkit.router import ROOT, build_backend_manifests, build_chat_body, build_ready_pod
from testkit.scheduling import InFlightRequest, SchedulerHarness
from testkit.wait import wait_until

REQUIRED = "inferlane_required_replicas"


async def get_demand_counts(router, *names):
    """Return each server's demand in requests, once all have ended."""
    await router.wait_until_idle()
    demands = [router.app.fleet.servers[Key("default", n)].demand for n in names]
    assert not any(demand.open_request_count for demand in demands)
    return [demand.request_count for demand in demands]


@pytest.mark.parametrize(
    ("fault", "status", "requests"),
    [
        (None, 200, 1),
        (ErrorStatus(429), 429, 1),
        (ErrorStatus(503), 503, 1),
        (ErrorStatus(400), 400, 0),
    ],
)
async def test_valid_request_counts_once_across_retries(routers, engines, fault, status, requests):
    pods = await engines.start_pods(2)
    for engine in pods if fault else ():
        engine.inject_fault(fault)
    router = await routers.start(*build_backend_manifests("demo", *pods))

    assert (await router.send_chat()).status == status
    assert (sum(len(engine.requests) for engine in pods) > 1) == (status > 400)
    assert await get_demand_counts(router, "demo") == [requests]


async def test_sdk_retries_of_rejected_request_are_not_counted(routers):
    router = await routers.start(*build_backend_manifests("demo"))
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="-", max_retries=1) as sdk:
        with pytest.raises(openai.InternalServerError):
            await sdk.chat.completions.create(**build_chat_body())

    assert await get_demand_counts(router, "demo") == [1]
    assert await router.get_metric("kthena_router_requests_total") == 2
    assert 0 < await router.get_metric(REQUIRED, model_server="default/demo", role="none") < 1


async def test_rate_limited_and_non_inference_requests_are_not_counted(routers, engines):
    engine = await engines.start()
    pod, server, _ = build_backend_manifests("demo", engine)
    route = build_model_route("demo", "demo", "empty", rateLimit={"inputTokensPerUnit": 10})
    router = await routers.start(pod, server, build_model_server("empty"), route)

    assert (await router.send_chat(content="four" * 100)).status == 429
    await router.post("/tokenize", {"model": "demo", "prompt": "Hello"})
    assert len(engine.requests) == 1
    assert await get_demand_counts(router, "demo", "empty") == [0, 0]


async def test_fallback_request_counts_for_both_servers(routers, engines):
    full, spare = await engines.start(), await engines.start()
    full.inject_fault(ErrorStatus(503))
    router = await routers.start(
        *build_backend_manifests("full", full, model="demo")[:2],
        *build_backend_manifests("spare", spare, model="demo")[:2],
        *(build_model_server("empty"), build_model_server("half")),
        with_annotations(build_model_route("full"), fallback="spare"),
        with_annotations(build_model_route("empty"), fallback="spare"),
        build_model_route("half", "half", "spare"),
    )

    for model in ("full", "empty", "half"):
        assert (await router.send_chat(model)).status == 200
    assert await get_demand_counts(router, "full", "empty", "half", "spare") == [1, 1, 0.5, 3]


@pytest.mark.parametrize(
    ("status", "headers"),
    [(400, {}), (503, {"x-stainless-retry-count": "1"})],
    ids=["4xx", "retry"],
)
async def test_uncounted_request_adds_no_demand_to_skipped_or_failed_servers(
    routers, engines, status, headers
):
    full, spare = await engines.start(), await engines.start()
    full.inject_fault(ErrorStatus(503))
    router = await routers.start(
        *build_backend_manifests("full", full, model="demo")[:2],
        *build_backend_manifests("spare", spare, model="demo")[:2],
        *(build_model_server("a"), build_model_server("b")),
        with_annotations(build_model_route("full"), fallback="spare"),
        build_model_route("thirds", "a", "b", "spare"),
    )
    for model in ("full", "thirds", "thirds"):
        assert (await router.send_chat(model)).status == 200
    before = await get_demand_counts(router, "full", "a", "b", "spare")

    spare.inject_fault(ErrorStatus(status))
    for model in ("full", "thirds"):
        assert (await router.send_chat(model, headers=headers)).status == status
    assert await get_demand_counts(router, "full", "a", "b", "spare") == before


def test_demand_of_prompt_that_no_engine_accepted_is_capped():
    harness = SchedulerHarness(0)
    context = harness.admit_request(bytes(16 << 20))
    with pytest.raises(RouterError):
        InFlightRequest(harness, context)
    harness.director.end_request(context, 503)
    [pods] = harness.collect_metrics()[REQUIRED].values()
    assert 0 < pods < 2

    harness.create_pods(1)
    before = harness.backend.demand.prompt_tokens
    harness.run_request(bytes(1 << 20))
    assert harness.backend.demand.prompt_tokens - before == 1 << 18


async def test_queued_and_queue_rejected_requests_are_counted(routers, engines):
    engine = await engines.start()
    engine.inject_fault(Hang(), times=1)
    queue = {"enabled": True, "maxInFlightPerPod": 1, "maxRequests": 1, "maxWait": "50ms"}
    router = await routers.start(*build_backend_manifests("demo", engine), config={"queue": queue})
    running = asyncio.create_task(router.send_chat())
    await wait_until(lambda: engine.open_request_count)

    rejected = await asyncio.gather(router.send_chat(), router.send_chat())
    engine.clear_faults()
    assert [response.status for response in (*rejected, await running)] == [503, 503, 200]
    assert await get_demand_counts(router, "demo") == [3]


async def test_deleted_servers_series_is_removed(routers):
    server, route = build_backend_manifests("demo")
    router = await routers.start(server, route)
    await router.send_chat()
    assert await router.get_metric(REQUIRED)

    await router.delete(server)
    assert REQUIRED not in {sample.name for sample in await router.get_samples()}


async def test_scale_from_zero_sample_metric_is_positive_while_held_and_after_serving(
    routers, engines
):
    sample = parse_documents((ROOT / "config/samples/scale-from-zero.yaml").read_bytes())
    route, server, scaler = (document.data for document in sample)
    query = scaler["spec"]["triggers"][0]["metadata"]["query"]
    [(name, key)] = re.findall(r'(\w+)\{model_server="([^"]+)"\}', query)
    engine = await engines.start()
    server["spec"] |= {"model": "demo", "workloadPort": {"port": engine.port}}
    router = await routers.start(route, server)

    request = asyncio.create_task(router.send_chat(route["spec"]["modelName"]))
    await wait_until(lambda: router.get_metric(name, model_server=key))
    labels = server["spec"]["workloadSelector"]["matchLabels"]
    await router.apply(build_ready_pod("pod", labels, engine.host))
    assert (await request).status == 200
    assert await get_demand_counts(router, "phi") == [1]
    assert await router.get_metric(name, model_server=key) > 0
