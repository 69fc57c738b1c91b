"""End-to-end tests of route limits. Units are long, so that refill does not affect counts."""

import asyncio

import pytest

from testkit.engine import ErrorStatus, Hang
from testkit.limits import wait_for_store_up_gauge
from testkit.manifests import build_model_route, build_model_server
from testkit.router import build_backend_manifests
from testkit.valkey import Valkey
from testkit.wait import wait_until

KEY = "inferlane:ratelimit:default/demo"
MONTH = 30 * 86400


def build_limited_route(inputs=None, outputs=None, valkey=None, name="demo", **spec):
    limit = {"inputTokensPerUnit": inputs, "outputTokensPerUnit": outputs, "unit": "month"}
    if valkey:
        limit["global"] = {"redis": {"address": valkey.address}}
    return build_model_route(name, "demo", rateLimit=limit, **spec)


async def send_completion(router, inputs=1, outputs=1, model="demo"):
    body = {"model": model, "prompt": "four" * inputs, "max_tokens": outputs}
    return await router.post("/v1/completions", body)


async def get_remaining_tokens(router, model="demo"):
    """Read the remaining input with a request that exceeds any limit, and so spends nothing."""
    response = await send_completion(router, 20_000, model=model)
    assert response.status == 429
    return int(response.headers["x-ratelimit-remaining-tokens"])


@pytest.fixture
async def engine(engines):
    return await engines.start(adapters=("sql",))


@pytest.fixture
def start_router(routers, engine):
    def start_router(*routes, **options):
        long_timeouts = {"shared_limit_timeout": 30, "heartbeat_interval": 0.05}
        return routers.start(
            *build_backend_manifests("demo", engine), *routes, **long_timeouts | options
        )

    return start_router


async def test_input_over_limit_is_rejected_with_openai_headers(start_router, engine):
    router = await start_router(build_limited_route(inputs=100))

    served, rejected = await send_completion(router, 60), await send_completion(router, 50)

    assert served.headers["x-ratelimit-limit-tokens"] == "100"
    assert served.headers["x-ratelimit-remaining-tokens"] == "40"
    assert served.headers["x-ratelimit-reset-tokens"] == "432h0m0s"
    assert (rejected.status, rejected.error["type"]) == (429, "rate_limit_error")
    assert "rate limit of 100 input tokens" in rejected.error["message"]
    assert int(rejected.headers["Retry-After"]) == pytest.approx(3 * 86400, abs=60)
    assert int(rejected.headers["retry-after-ms"]) == pytest.approx(3 * 86400_000, abs=60_000)
    assert len(engine.requests) == 1
    exceeded = "kthena_router_rate_limit_exceeded_total"
    assert await router.get_metric(exceeded, model="demo", limit_type="input_tokens") == 1


async def test_request_larger_than_limit_gets_no_retry_header(start_router):
    response = await send_completion(await start_router(build_limited_route(inputs=100)), 101)

    assert (response.status, response.headers["x-should-retry"]) == (429, "false")
    assert "must be made shorter" in response.error["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_estimate_is_corrected_by_reported_usage(start_router, stream):
    router = await start_router(build_limited_route(inputs=1000))
    image = {"type": "image_url", "image_url": {"url": "a"}}  # Estimated at 512, counted as 256.

    response = await router.send_chat(content=[image], stream=stream)

    assert response.headers["x-ratelimit-remaining-tokens"] == "481"
    assert await get_remaining_tokens(router) == 738


@pytest.mark.parametrize("shared", [False, True])
async def test_output_can_overdraw_and_its_rejection_spends_no_input(start_router, valkey, shared):
    router = await start_router(build_limited_route(1000, 10, valkey if shared else None))

    assert (await send_completion(router, 100, outputs=30)).status == 200
    rejected = await send_completion(router, 100)

    assert "10 output tokens" in rejected.error["message"]
    assert int(rejected.headers["Retry-After"]) == pytest.approx(2.1 * 30 * 86400, abs=60)
    assert await get_remaining_tokens(router) == 900


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
async def test_mid_stream_disconnect_is_charged_for_received_output(start_router, engine, path):
    router = await start_router(build_limited_route(outputs=1000))
    engine.inject_fault(Hang(after_events=50), times=1)
    body = {"model": "demo", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 500}

    async with router.session.post(router.url + path, json=body | {"stream": True}) as response:
        for _ in range(50):
            await response.content.readuntil(b"\n\n")
        response.close()
    await router.wait_until_idle()

    opening_events = 2 if path == "/v1/messages" else 1
    remaining_tokens = (await send_completion(router)).headers["x-ratelimit-remaining-tokens"]
    assert remaining_tokens == str(950 + opening_events)


async def test_disconnect_before_response_is_charged_for_input(start_router, engine):
    router = await start_router(build_limited_route(inputs=100))
    engine.inject_fault(Hang())
    request = asyncio.create_task(send_completion(router, 30))
    await wait_until(lambda: engine.requests)

    request.cancel()
    await router.wait_until_idle()

    assert await get_remaining_tokens(router) == 70


async def test_background_response_is_charged_max_output_tokens_or_rejected(start_router, engine):
    router = await start_router(build_limited_route(outputs=1000))
    body = {"model": "demo", "input": "Hi", "background": True}
    assert (await router.post("/v1/responses", body)).error["param"] == "max_output_tokens"

    engine.inject_fault(ErrorStatus(200), times=1)  # No usage, like a queued response.
    await router.post("/v1/responses", body | {"max_output_tokens": 300})

    assert (await send_completion(router)).headers["x-ratelimit-remaining-tokens"] == "700"


async def test_unserved_request_spends_nothing(start_router, engine):
    router = await start_router(build_limited_route(inputs=100))
    engine.inject_fault(ErrorStatus(400))
    assert (await send_completion(router, 30)).status == 400

    empty = build_model_server("demo", {"app": "none"})
    await router.apply(empty)
    assert (await send_completion(router, 30)).error["code"] == "no_ready_pods"

    empty["metadata"]["annotations"] = {"inferlane/hold-timeout": "10ms"}
    await router.apply(empty)
    assert (await send_completion(router, 30)).error["code"] == "hold_timeout"

    assert await get_remaining_tokens(router) == 100


async def test_limit_is_per_route_and_includes_adapters(start_router):
    same_name_route = build_limited_route(inputs=500, modelName="other")
    same_name_route["metadata"]["namespace"] = "elsewhere"
    router = await start_router(
        build_limited_route(inputs=100, loraAdapters=["sql"]), same_name_route
    )

    assert (await send_completion(router, 30, model="sql")).status == 200
    assert await get_remaining_tokens(router, "other") == 500
    await router.delete(same_name_route)
    assert await get_remaining_tokens(router) == 70


async def test_limit_edit_preserves_usage_and_removal_disables_limit(start_router):
    router = await start_router(build_limited_route(inputs=100))
    await send_completion(router, 80)

    await router.apply(build_limited_route(inputs=100, loraAdapters=["sql"]))
    assert await get_remaining_tokens(router) == 20
    await router.apply(build_limited_route(inputs=150))
    assert await get_remaining_tokens(router) == 70

    await router.apply(build_model_route("demo"))
    response = await send_completion(router, 1000)
    assert response.status == 200
    assert "x-ratelimit-limit-tokens" not in response.headers


async def test_three_replicas_admit_one_limit_in_total(start_router, tmp_path):
    with Valkey(tmp_path, password="secret", tls=True) as valkey:
        route = build_limited_route(inputs=1000, valkey=valkey)
        replicas = [await start_router(route, environment=valkey.env) for _ in range(3)]
        for replica in replicas:
            await wait_for_store_up_gauge(replica, 1)

        responses = await asyncio.gather(
            *(send_completion(r, 10) for r in replicas for _ in range(60))
        )

        assert sorted(response.status for response in responses) == [200] * 100 + [429] * 80


async def test_outage_uses_last_known_balance_and_recovers_automatically(start_router, valkey):
    router = await start_router(build_limited_route(inputs=100, valkey=valkey))
    await send_completion(router, 60)

    valkey.stop()
    assert [(await send_completion(router, 30)).status for _ in range(2)] == [200, 429]
    await wait_for_store_up_gauge(router, 0)
    assert (
        await router.get_metric("inferlane_rate_limit_fallbacks_total", address=valkey.address) == 2
    )

    valkey.start()
    await wait_for_store_up_gauge(router, 1)
    await send_completion(router, 5)
    with valkey.create_client() as client:
        assert int(float(client.hget(KEY, "input"))) == 5  # Although the server restarted empty.
        assert client.ttl(KEY) == pytest.approx(0.95 * MONTH, abs=60)


async def test_stored_hash_format_is_stable(start_router, valkey):
    router = await start_router(build_limited_route(100, 50, valkey))
    with valkey.create_client() as client:
        stored = {"input": 40, "input_limit": 100, "input_waived": 0, "seconds": MONTH}
        stored |= {"output": 20, "output_limit": 50, "output_waived": 0}
        client.hset(KEY, mapping=stored | {"updated": client.time()[0]})

        await send_completion(router, 10, outputs=3)
        assert await get_remaining_tokens(router) == 30

        actual = {name.decode(): float(value) for name, value in client.hgetall(KEY).items()}
        assert actual.pop("updated") == pytest.approx(client.time()[0], abs=60)
        assert actual == pytest.approx(stored | {"input": 30, "output": 17}, abs=0.01)


async def test_usage_is_preserved_when_limit_becomes_global_and_on_new_replica(
    start_router, valkey
):
    router = await start_router(build_limited_route(inputs=100))
    await send_completion(router, 80)

    await router.apply(route := build_limited_route(inputs=100, valkey=valkey))

    assert await get_remaining_tokens(router) == 20
    assert await get_remaining_tokens(await start_router(route)) == 20


async def test_unresponsive_server_times_out_to_local_buckets(start_router, valkey):
    router = await start_router(
        build_limited_route(inputs=100, valkey=valkey), shared_limit_timeout=0.3
    )
    await wait_for_store_up_gauge(router, 1)

    with valkey.suspend_process():
        responses = await asyncio.gather(*(send_completion(router, 30) for _ in range(4)))

    assert sorted(response.status for response in responses) == [200, 200, 200, 429]


async def test_disconnect_while_waiting_for_valkey_refunds_tokens(start_router, valkey):
    router = await start_router(build_limited_route(inputs=100, valkey=valkey))
    await wait_for_store_up_gauge(router, 1)

    with valkey.suspend_process():
        request = asyncio.create_task(send_completion(router, 30))
        await wait_until(lambda: router.get_metric("kthena_router_active_downstream_requests"))
        request.cancel()
        await router.wait_until_idle()

    async def is_refunded():
        return await get_remaining_tokens(router) == 100

    await wait_until(is_refunded)


async def test_each_route_uses_its_own_server_and_closes_it_when_unused(
    start_router, valkey, tmp_path
):
    with Valkey(tmp_path) as other, other.create_client() as client:
        router = await start_router(
            build_limited_route(100, valkey=valkey),
            build_limited_route(100, valkey=other, name="sql"),
        )
        await send_completion(router, 10, model="sql")
        assert client.exists("inferlane:ratelimit:default/sql")

        await router.apply(build_limited_route(100, name="sql"))
        await wait_until(lambda: len(client.client_list()) == 1)
        await wait_for_store_up_gauge(router, 1)
        assert await get_remaining_tokens(router, "sql") == 90


async def test_image_in_tool_output_is_not_estimated_as_text(start_router):
    router = await start_router(build_limited_route(inputs=1000))
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 400_000}
    body = {"model": "demo", "input": [{"type": "function_call_output", "output": [image]}]}
    assert (await router.post("/v1/responses", body)).status == 200


@pytest.mark.parametrize(
    ("path", "field", "status"),
    [
        ("/classify", "text", 429),
        ("/v2/embed", "inputs", 429),
        ("/generative_scoring", "query", 429),
        ("/tokenize", "prompt", 200),
    ],
)
async def test_prompt_is_charged_on_every_path_that_runs_a_model(start_router, path, field, status):
    router = await start_router(build_limited_route(inputs=100))
    assert (await router.post(path, {"model": "demo", field: "four" * 200})).status == status
