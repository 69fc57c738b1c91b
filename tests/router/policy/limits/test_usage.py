"""Tenants' billed usage, compared with the usage that responses and engines report."""

import asyncio

import pytest
from aiohttp import web

from testkit.disaggregated import deploy_disaggregated
from testkit.engine import ErrorStatus, Hang, Reset
from testkit.issuer import Issuer
from testkit.manifests import build_model_route, build_model_server, with_annotations
from testkit.router import build_backend_manifests
from testkit.wait import wait_until

TENANT_A_HEADERS = {"x-api-key": "a"}
PROMPT = "four" * 100
REQUESTS = "inferlane_tenant_requests_total"


async def get_billed_tokens(router):
    await router.wait_until_idle()
    tokens, labels = "inferlane_tenant_tokens_total", {"tenant": "a", "model": "demo"}
    return tuple(
        [await router.get_metric(tokens, direction=d, **labels) for d in ("input", "output")]
    )


def get_reported_usage(response):
    return response.json["usage"]["prompt_tokens"], response.json["usage"]["completion_tokens"]


@pytest.fixture
async def pods(engines):
    return await engines.start_pods(2)


@pytest.fixture
async def router(routers, pods, auth):
    route = with_annotations(build_model_route("demo"), continue_streams="true")
    return await routers.start(
        *build_backend_manifests("demo", *pods), route, config={"auth": auth}
    )


@pytest.mark.parametrize(
    "fault", [None, ErrorStatus(500), Reset(), Reset(after_events=4)], ids=repr
)
async def test_stream_without_usage_is_billed_once_across_retries(router, pods, fault):
    inputs, outputs = get_reported_usage(
        await router.send_chat(content=PROMPT, headers={"x-api-key": "b"}, max_tokens=9)
    )
    if fault:
        for pod in pods:
            pod.inject_fault(fault, times=1)
        retries = {"retry": {"attempts": 3}}
        await router.apply(build_model_server("demo", port=pods[0].port, trafficPolicy=retries))

    response = await router.send_chat(
        content=PROMPT, headers=TENANT_A_HEADERS, stream=True, max_tokens=9
    )

    assert (response.events[-1], b'"usage"' in response.body) == ("[DONE]", False)
    assert (sum(len(pod.requests) for pod in pods) > 2) == bool(fault)
    assert await get_billed_tokens(router) == (inputs, outputs)
    assert await router.get_metric(REQUESTS, tenant="a", model="demo", status_code="200") == 1


async def test_disconnected_client_is_billed_for_input_and_received_output(router, pods):
    for pod in pods:
        pod.inject_fault(Hang(after_events=6))
    async with router.open_stream(
        content=PROMPT, headers=TENANT_A_HEADERS, max_tokens=50
    ) as response:
        for _ in range(6):
            await response.content.readuntil(b"\n\n")
        response.close()
    inputs, outputs = await get_billed_tokens(router)
    assert (inputs, outputs) == (pytest.approx(100, abs=10), 5)  # The first event has the role.

    for pod in pods:
        pod.clear_faults()
        pod.inject_fault(Hang())
    request = asyncio.create_task(router.send_chat(content=PROMPT, headers=TENANT_A_HEADERS))
    await wait_until(lambda: sum(len(pod.requests) for pod in pods) == 2)
    request.cancel()

    assert (await get_billed_tokens(router))[0] == pytest.approx(2 * inputs, abs=10)
    assert await router.get_metric(REQUESTS, tenant="a", status_code="499") == 2


async def test_disconnect_between_attempts_is_not_billed(router, pods):
    slow_retry = {"retry": {"attempts": 1, "retryInterval": "10m"}}
    await router.apply(build_model_server("demo", port=pods[0].port, trafficPolicy=slow_retry))
    for pod in pods:
        pod.inject_fault(ErrorStatus(500))
    request = asyncio.create_task(router.send_chat(content=PROMPT, headers=TENANT_A_HEADERS))

    async def has_failed():
        sent = any(pod.requests for pod in pods)
        return sent and not await router.get_metric("kthena_router_active_upstream_requests")

    await wait_until(has_failed)
    request.cancel()

    assert await get_billed_tokens(router) == (0, 0)


async def test_errors_and_non_inference_requests_are_counted_but_not_billed(router, pods):
    created = await router.post(
        "/v1/responses", {"model": "demo", "input": PROMPT}, headers=TENANT_A_HEADERS
    )
    usage = created.json["usage"]

    read = await router.get(f"/v1/responses/{created.json['id']}", headers=TENANT_A_HEADERS)
    counted = await router.post(
        "/tokenize", {"model": "demo", "prompt": PROMPT}, headers=TENANT_A_HEADERS
    )
    assert (read.json["usage"], counted.status) == (usage, 200)
    for code in 400, 500:
        for pod in pods:
            pod.clear_faults()
            pod.inject_fault(ErrorStatus(code))
        assert (await router.send_chat(headers=TENANT_A_HEADERS)).status == code
    assert (await router.send_chat("absent", headers=TENANT_A_HEADERS)).status == 404
    assert (await router.send_chat()).status == 401

    assert await get_billed_tokens(router) == (usage["input_tokens"], usage["output_tokens"])
    assert await router.get_metric(REQUESTS) == 6
    assert await router.get_metric(REQUESTS, model="unknown", status_code="404") == 1
    assert await router.get_metric("inferlane_tenant_refusals_total") == 0


async def test_background_response_is_billed_max_output_tokens_only_without_usage(
    router, pods, monkeypatch
):
    body = {"model": "demo", "input": "Hi", "max_output_tokens": 300}
    queued = {"id": "resp_1", "object": "response", "status": "queued", "output": []}  # No usage.
    for pod in pods:
        pod.inject_fault(ErrorStatus(200))
        monkeypatch.setattr(pod, "build_error_response", lambda *_: web.json_response(queued))
    for background in "false", True:
        await router.post(
            "/v1/responses", body | {"background": background}, headers=TENANT_A_HEADERS
        )
    assert (await get_billed_tokens(router))[1] == 300

    for pod in pods:
        pod.clear_faults()
    # This engine ignores `background`, and now ends its response before the limit.
    monkeypatch.setattr(
        "router.simulator.responses.ResponsesApiBuilder.OUTPUT_LIMIT_FIELDS", ("absent",)
    )
    response = await router.post(
        "/v1/responses", body | {"background": True}, headers=TENANT_A_HEADERS
    )
    output_tokens = response.json["usage"]["output_tokens"]
    assert 0 < output_tokens < 300
    assert (await get_billed_tokens(router))[1] == 300 + output_tokens


async def test_configured_tenant_series_start_at_zero(routers, pods, auth):
    config = {"auth": auth, "tenants": {"named": {}, "*": {}}}
    route = build_model_route("demo", loraAdapters=["sql"])
    router = await routers.start(
        *build_backend_manifests("demo", *pods), route, config=config, max_initialized_pairs=5
    )

    async def get_series():
        await router.wait_until_idle()
        samples = (s for s in await router.get_samples() if s.name.startswith("inferlane_tenant_"))
        return {
            (s.labels["tenant"], s.labels["model"], s.name, str(s.labels)): s.value for s in samples
        }

    before = await get_series()
    await router.send_chat(headers=TENANT_A_HEADERS)
    after = await get_series()

    pairs = {("named", "demo"), ("named", "sql"), ("a", "demo"), ("a", "sql"), ("b", "demo")}
    assert ({key[:2] for key in before}, set(before.values())) == (pairs, {0})
    assert after.keys() == before.keys()
    assert {key[:2] for key, value in after.items() if value} == {("a", "demo")}


@pytest.mark.parametrize("flow", ["nixl", "sglang"])
async def test_prefill_decode_pair_is_billed_as_one_request(engines, routers, auth, flow):
    pair = await deploy_disaggregated(engines, routers, flow, settings={"config": {"auth": auth}})
    router = pair.router
    inputs, outputs = get_reported_usage(
        await router.send_chat(content=PROMPT, headers=TENANT_A_HEADERS, max_tokens=9)
    )

    await router.send_chat(content=PROMPT, headers=TENANT_A_HEADERS, max_tokens=9, stream=True)

    assert await get_billed_tokens(router) == (2 * inputs, 2 * outputs)


async def test_pair_reports_prefill_pods_cached_tokens(engines, routers, auth):
    pair = await deploy_disaggregated(
        engines, routers, "nixl", ["ppd"], settings={"config": {"auth": auth}}
    )
    router, (first, second) = pair.router, (pair.pods[engine] for engine in pair.prefills)
    await router.delete(second)
    await router.send_chat(content=PROMPT, headers=TENANT_A_HEADERS)
    await router.apply(second)
    await router.delete(first)

    async def get_cached_tokens():
        """Return the cached tokens in the response, and the total billed so far."""
        usage = (await router.send_chat(content=PROMPT, headers=TENANT_A_HEADERS)).json["usage"]
        await router.wait_until_idle()
        billed = await router.get_metric("inferlane_tenant_cached_tokens_total", tenant="a")
        return usage["prompt_tokens_details"]["cached_tokens"], billed

    assert await get_cached_tokens() == (0, 0)
    assert await get_cached_tokens() == (96, 96)
    assert await router.get_metric("inferlane_cached_tokens_total") == 96


async def test_only_unconfigured_tenants_overflow_into_shared_label(routers, pods, auth):
    async with Issuer() as issuer:
        config = {"auth": auth | issuer.config, "tenants": {"named": {}}}
        router = await routers.start(
            *build_backend_manifests("demo", *pods), config=config, max_tenant_labels=2
        )

        for name in "one", "two", "three", "four", "named", "a", "one":
            await router.send_chat(headers={"x-api-key": issuer.create_token(sub=name)})
        await router.wait_until_idle()

    samples = await router.get_samples()
    counts = {s.labels["tenant"]: s.value for s in samples if s.name == REQUESTS and s.value}
    assert counts == {"one": 2, "two": 1, "*": 2, "named": 1, "a": 1}
