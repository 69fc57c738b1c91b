"""End-to-end tests of tenant limits. Units are long, so that refill does not affect counts."""

import asyncio
import json
import signal
from time import monotonic

import pytest

from datastore.store import Store
from router.config import RouterConfig
from router.metrics.families import MetricRegistry
from router.policy.limits.registry import LimiterRegistry
from router.policy.limits.shared import SharedBuckets
from router.settings import Settings
from router.setup_problems import SetupProblems
from testkit.engine import ErrorStatus, Hang
from testkit.issuer import Issuer
from testkit.limits import (
    build_global_config,
    build_rate_limit,
    send_completion,
    wait_for_store_up_gauge,
)
from testkit.manifests import build_model_route
from testkit.router import build_backend_manifests
from testkit.wait import wait_until

KEY = "inferlane:tenant:a"
DAY = 86400
REJECTIONS = "inferlane_tenant_refusals_total"


async def get_statuses(router, *keys):
    return [(await send_completion(router, key)).status for key in keys]


async def get_remaining(router, key="a"):
    """Read the remaining input and requests with an oversized request, which spends nothing."""
    headers = (await send_completion(router, key, 20_000)).headers
    return tuple(int(headers[f"x-ratelimit-remaining-{unit}"]) for unit in ("tokens", "requests"))


def get_leases(valkey):
    """Return each replica's count of requests in flight, and the expiry time of its lease."""
    with valkey.create_client() as client:
        fields = client.hgetall(KEY)
    entries = (value.split() for name, value in fields.items() if name.startswith(b"replica:"))
    return [(int(count), float(expires)) for count, expires in entries]


@pytest.fixture
async def engine(engines):
    return await engines.start()


@pytest.fixture
def start_router(routers, engine, auth):
    def start_router(tenants, *documents, config=None, **settings):
        return routers.start(
            *build_backend_manifests("demo", engine, model="demo"),
            *documents,
            config={"auth": auth, "tenants": tenants} | (config or {}),
            **{
                "shared_limit_timeout": 30,
                "heartbeat_interval": 0.05,
                "in_flight_lease_seconds": 600,
            }
            | settings,
        )

    return start_router


@pytest.fixture(params=["local", "shared"])
def storage(request):
    """The `rateLimit` fields that make a limit local or shared."""
    return (
        build_global_config(request.getfixturevalue("valkey")) if request.param == "shared" else {}
    )


@pytest.fixture
async def hold_request(engine):
    """Starts a request that stays at the engine until `engine.release()`."""
    held = []

    async def hold_request(router, key="a"):
        request_count = len(engine.requests)
        engine.inject_fault(Hang(), times=1)
        held.append(asyncio.create_task(send_completion(router, key)))
        await wait_until(lambda: len(engine.requests) > request_count)
        return held[-1]

    yield hold_request
    for request in held:
        request.cancel()
    await asyncio.gather(*held, return_exceptions=True)


async def test_limit_spans_routes_and_credentials_of_one_tenant(start_router, auth):
    async with Issuer() as issuer:
        tenants = {"a": build_rate_limit(requests=2), "b": {}, "*": build_rate_limit(requests=1)}
        router = await start_router(
            tenants, build_model_route("other", "demo"), config={"auth": auth | issuer.config}
        )
        assert (await send_completion(router, "a", model="demo")).status == 200
        assert (
            await send_completion(router, issuer.create_token(sub="a"), model="other")
        ).status == 200
        assert await get_statuses(router, "a", issuer.create_token(sub="a")) == [429, 429]

        assert await get_statuses(router, "b", "b") == [200, 200]
        unlisted_token = issuer.create_token(sub="stranger")
        assert await get_statuses(router, "c", "c", unlisted_token, unlisted_token) == [
            200,
            429,
            200,
            429,
        ]


async def test_request_limits_are_accepted_outside_rate_limit(start_router, hold_request):
    a = {"rateLimit": {"inputTokensPerUnit": 100, "unit": "month"}, "requestsPerUnit": 2}
    router = await start_router({"a": a, "*": {"maxInFlight": 1}})

    assert await get_statuses(router, "a", "a") == [200, 200]
    assert "2 requests per 720h0m0s" in (await send_completion(router)).error["message"]
    assert await get_remaining(router) == (98, 0)
    await hold_request(router, "b")
    assert await get_statuses(router, "b", "c") == [429, 200]


async def test_rejection_names_its_limit_and_spends_no_other(
    start_router, engine, hold_request, storage
):
    router = await start_router(
        {
            "a": build_rate_limit(100, None, 3, 1, **storage),
            "b": build_rate_limit(100, 10, 30, **storage),
        },
        build_model_route(
            "demo", rateLimit={"inputTokensPerUnit": 1000, "unit": "month"} | storage
        ),
    )

    served, rejected = (
        await send_completion(router, inputs=60),
        await send_completion(router, inputs=50),
    )
    assert served.headers.getall("x-ratelimit-remaining-tokens") == ["40"]
    assert served.headers["x-ratelimit-limit-requests"] == "3"
    assert served.headers["x-ratelimit-remaining-requests"] == "2"
    assert served.headers["x-ratelimit-reset-requests"] == "240h0m0s"
    assert "100 input tokens per 720h0m0s reached for tenant 'a'" in rejected.error["message"]
    assert int(rejected.headers["Retry-After"]) == pytest.approx(3 * DAY, abs=60)

    request = await hold_request(router)
    rejected = await send_completion(router, inputs=10)
    assert "tenant 'a' has reached its limit of 1 requests in flight" in rejected.error["message"]
    assert (rejected.status, rejected.headers["Retry-After"]) == (429, "1")
    engine.release_hung_requests()
    await request
    assert await get_remaining(router) == (39, 1)

    assert await get_statuses(router, "a") == [200]
    rejected = await send_completion(
        router, inputs=40
    )  # Input is exhausted too, but refills sooner.
    assert "3 requests per 720h0m0s reached for tenant 'a'" in rejected.error["message"]
    assert int(rejected.headers["retry-after-ms"]) == pytest.approx(10 * DAY * 1000, abs=60_000)
    assert await get_remaining(router) == (38, 0)

    await send_completion(router, "b", outputs=12)
    rejected = await send_completion(router, "b")
    assert "10 output tokens" in rejected.error["message"]
    assert rejected.headers["x-ratelimit-limit-tokens"] == "10"
    assert await get_remaining(router, "b") == (99, 29)

    assert (await send_completion(router, "c")).headers["x-ratelimit-remaining-tokens"] == "936"
    for tenant, reason in ("a", "in_flight"), ("a", "requests"), ("b", "output_tokens"):
        assert await router.get_metric(REJECTIONS, tenant=tenant, model="demo", reason=reason) == 1


async def test_rejection_by_route_or_queue_refunds_tenant(start_router, hold_request, storage):
    router = await start_router(
        {"a": build_rate_limit(100, None, 5, 1, **storage)},
        build_model_route("small", "demo", rateLimit={"inputTokensPerUnit": 10, "unit": "month"}),
        config={"queue": {"enabled": True, "maxInFlightPerPod": 1, "maxWait": "10ms"}},
    )
    served = await send_completion(router, inputs=8, model="small")
    assert served.headers.getall("x-ratelimit-remaining-tokens") == ["2"]

    rejected = await send_completion(router, inputs=8, model="small")
    assert "reached for ModelRoute default/small" in rejected.error["message"]
    assert rejected.headers.getall("x-ratelimit-limit-tokens") == ["10"]
    await hold_request(router, "b")
    timed_out = await send_completion(router, inputs=8)

    assert timed_out.status == 503
    assert await get_remaining(router) == (92, 4)
    for reason in "route_input_tokens", timed_out.error["code"]:
        assert await router.get_metric(REJECTIONS, tenant="a", reason=reason) == 1


async def test_slot_is_released_on_every_request_outcome(
    start_router, engine, hold_request, storage
):
    router = await start_router({"a": build_rate_limit(in_flight=1, **storage)})

    (await hold_request(router)).cancel()
    await router.wait_until_idle()
    engine.inject_fault(ErrorStatus(400), times=1)

    assert await get_statuses(router, "a", "a", "a") == [400, 200, 200]


async def test_disconnect_while_waiting_for_valkey_releases_slot(start_router, valkey):
    router = await start_router({"a": build_rate_limit(100, None, 5, 1)}, environment=valkey.env)
    await wait_for_store_up_gauge(router, 1)

    with valkey.suspend_process():
        request = asyncio.create_task(send_completion(router, inputs=30))
        await wait_until(lambda: router.get_metric("kthena_router_active_downstream_requests"))
        request.cancel()
        await router.wait_until_idle()

    async def is_refunded():
        return await get_remaining(router) == (100, 5)

    await wait_until(is_refunded)
    assert get_leases(valkey) == []


async def test_reload_preserves_usage_and_in_flight_count(
    start_router, auth, hold_request, storage
):
    router = await start_router({"*": build_rate_limit(100, None, 10)})
    await send_completion(router, inputs=60)
    await hold_request(router)

    async def reload(tenants):
        await router.app.reconfigure(RouterConfig(auth=auth, tenants=tenants))

    await reload({"a": build_rate_limit(200, None, 5, 1, **storage)})
    assert await get_remaining(router) == (139, 3)
    assert "in flight" in (await send_completion(router)).error["message"]

    with pytest.raises(ValueError, match=r"needs global\.redis\.address, or REDIS_HOST"):
        await reload({"a": build_rate_limit(1, **{"global": {}})})
    assert await get_remaining(router) == (139, 3)

    await reload({})
    assert "x-ratelimit-limit-tokens" not in (await send_completion(router, inputs=500)).headers
    assert not [s for s in await router.get_samples() if s.name == "inferlane_rate_limit_store_up"]


async def test_replicas_share_request_and_in_flight_limits_through_redis_host(
    start_router, engine, valkey
):
    tenants = {"a": build_rate_limit(in_flight=3), "*": build_rate_limit(requests=7)}
    replicas = [await start_router(tenants, environment=valkey.env) for _ in range(2)]

    responses = await asyncio.gather(
        *(send_completion(r, "b") for r in replicas for _ in range(10))
    )
    assert sorted(response.status for response in responses) == [200] * 7 + [429] * 13

    engine.inject_fault(Hang())
    burst = [asyncio.create_task(send_completion(r)) for r in replicas for _ in range(10)]
    await wait_until(lambda: sum(r.done() for r in burst) == 17 and len(engine.requests) == 10)
    engine.release_hung_requests()
    assert sorted(a.status for a in await asyncio.gather(*burst)) == [200] * 3 + [429] * 17
    await wait_until(lambda: not get_leases(valkey))


async def test_acquire_retries_for_slot_that_a_peer_is_releasing(start_router, valkey, monkeypatch):
    """A client can send its next request before Valkey has the release of its last one."""
    router = await start_router(
        {"a": build_rate_limit(requests=5, in_flight=1)}, environment=valkey.env
    )
    acquire = SharedBuckets.acquire

    async def acquire_then_release_peer_slot(*arguments):
        balance = await acquire(*arguments)
        client.hdel(KEY, "replica:other")
        return balance

    monkeypatch.setattr(SharedBuckets, "acquire", acquire_then_release_peer_slot)
    with valkey.create_client() as client:
        client.hset(KEY, "replica:other", f"1 {client.time()[0] + 600}")
        response = await send_completion(router)

    assert (response.status, response.headers["x-ratelimit-remaining-requests"]) == (200, "4")


async def test_running_replica_renews_its_leases(start_router, valkey, hold_request):
    router = await start_router(
        {"a": build_rate_limit(in_flight=1)}, environment=valkey.env, in_flight_lease_seconds=0.5
    )
    await hold_request(router)
    [(_, first)] = await wait_until(lambda: get_leases(valkey))

    await wait_until(
        lambda: [1 for count, expires in get_leases(valkey) if count and expires > first]
    )


async def test_killed_replicas_slots_are_released_when_its_lease_expires(
    start_router, routers, engine, auth, valkey, hold_request, tmp_path
):
    tenants, config = {"a": build_rate_limit(in_flight=1)}, tmp_path / "config.json"
    config.write_text(json.dumps({"auth": auth, "tenants": tenants}))
    arguments = f"--backend=http://{engine.address}", f"--config={config}"
    killed = await routers.spawn("serve", *arguments, environment=valkey.env)
    survivor = await start_router(tenants, environment=valkey.env)
    await wait_for_store_up_gauge(killed, 1)
    await hold_request(killed)
    await wait_until(lambda: get_leases(valkey))

    await killed.stop(signal.SIGKILL)

    with valkey.create_client() as client:
        [(_, expires)], now = get_leases(valkey), client.time()[0]
        assert expires <= now + 16
        assert 0 < client.ttl(KEY) <= 17
        [field] = (name for name in client.hkeys(KEY) if name.startswith(b"replica:"))
        for seconds, status in (600, 429), (-1, 200):  # Instead of waiting.
            client.hset(KEY, field, f"1 {now + seconds}")
            assert await get_statuses(survivor, "a") == [status]
        assert not client.hexists(KEY, field)


async def test_request_ending_just_before_shutdown_is_charged_and_released(auth, valkey):
    settings = Settings(
        environment=valkey.env, shared_limit_timeout=30, in_flight_lease_seconds=600
    )
    registry = LimiterRegistry(
        Store(), settings, MetricRegistry(), SetupProblems(monotonic), monotonic
    )
    registry.configure(
        RouterConfig(auth=auth, tenants={"a": build_rate_limit(None, 100, None, 1)}).tenants
    )
    running = asyncio.create_task(registry.run())
    limiter = registry.get_tenant_limiter("a")
    assert (await limiter.acquire(1)).granted
    assert get_leases(valkey)

    running.cancel()
    await asyncio.sleep(0)  # The cancellation reaches the task that sends the batches.
    limiter.release(0, 30, 0)
    await asyncio.wait([running])

    assert get_leases(valkey) == []
    with valkey.create_client() as client:
        assert int(float(client.hget(KEY, "output"))) == 70


async def test_outage_continues_from_last_balance_and_restores_it_to_server(
    start_router, valkey, hold_request
):
    router = await start_router({"*": build_rate_limit(100, None, 5, 2)}, environment=valkey.env)
    await send_completion(router, inputs=50)
    await hold_request(router)

    valkey.stop()
    await hold_request(router)
    assert "in flight" in (await send_completion(router)).error["message"]
    assert await get_remaining(router) == (48, 2)
    await wait_for_store_up_gauge(router, 0)

    valkey.start()
    await wait_until(lambda: [count for count, _ in get_leases(valkey)] == [2])
    new_replica = await start_router(
        {"*": build_rate_limit(100, None, 5, 2)}, environment=valkey.env
    )

    async def is_restored():
        return await get_remaining(new_replica) == (48, 2)

    await wait_until(is_restored)
    assert "in flight" in (await send_completion(new_replica)).error["message"]


@pytest.mark.parametrize(
    ("refilled", "spent", "lost", "expected"),
    [(True, 0, False, 100), (True, 10, False, 85), (False, 10, False, 25), (True, 0, True, 40)],
)
async def test_outage_undoes_refill_only_after_data_loss(
    auth, valkey, background, refilled, spent, lost, expected
):
    settings = Settings(environment=valkey.env, shared_limit_timeout=30, heartbeat_interval=0.01)
    registry = LimiterRegistry(
        Store(), settings, MetricRegistry(), SetupProblems(monotonic), monotonic
    )
    registry.configure(RouterConfig(auth=auth, tenants={"a": build_rate_limit(100)}).tenants)
    background.start(registry.run())
    limiter = registry.get_tenant_limiter("a")
    await limiter.acquire(60)
    epoch = limiter.shared.connection_epoch
    with valkey.create_client() as client:
        client.execute_command("ACL", "SETUSER", "default", "-evalsha")  # An immediate outage.
        if refilled:
            client.delete(KEY)
        limiter.release(spent / 2, 0, 0)  # The charge is sent, and lost.
        assert (await limiter.acquire(spent)).granted
        limiter.release(0, 0, 0)
        if lost:
            valkey.restart()
        else:
            client.execute_command("ACL", "SETUSER", "default", "+evalsha")
    await wait_until(lambda: limiter.shared.connection_epoch is not epoch)

    assert int((await limiter.preview_balance(0)).input) == expected


async def test_any_tenant_name_in_a_token_has_its_own_limit(start_router, auth, valkey):
    async with Issuer() as issuer:
        config = {"auth": auth | issuer.config}
        router = await start_router(
            {"*": build_rate_limit(requests=1)}, config=config, environment=valkey.env
        )

        for name in "\ud800", "\ud801", "x" * 3000, 'a"\r\nb', "équipe", "*":
            assert await get_statuses(router, *[issuer.create_token(sub=name)] * 2) == [200, 429]

        assert await router.get_metric("inferlane_rate_limit_fallbacks_total") == 0
        assert await router.get_metric(REJECTIONS, tenant="*") == 5
        assert await router.get_metric(REJECTIONS, tenant="équipe") == 1


async def test_explain_reports_each_limits_rejection_and_spends_nothing(
    start_router, hold_request, storage
):
    tenants = {
        "a": build_rate_limit(requests=1, **storage),
        "b": build_rate_limit(in_flight=1, **storage),
    }
    route = build_model_route(
        "demo", rateLimit={"inputTokensPerUnit": 100, "unit": "month"} | storage
    )
    router = await start_router(tenants, route)
    other = await start_router(tenants, route) if storage else router

    async def get_explain_summary(key, tokens=1):
        flags = "--path=/v1/completions", f"-Hx-api-key: {key}", f"--prompt={'four' * tokens}"
        return (await other.run_command("explain", "demo", *flags)).output.splitlines()[0]

    for key in "aabb":
        assert (await get_explain_summary(key, 60)).startswith("The request would be routed to pod")
    assert (await send_completion(router, "a", inputs=60)).status == 200
    await hold_request(router, "b")
    for key, tokens, expected_prefix in (
        ("a", 1, "429: rate limit of 1 requests per 720h0m0s reached for tenant 'a'"),
        ("b", 1, "429: tenant 'b' has reached its limit of 1 requests in flight"),
        ("c", 60, "429: rate limit of 100 input tokens per 720h0m0s reached for ModelRoute"),
    ):
        assert (await get_explain_summary(key, tokens)).startswith(expected_prefix)
    assert await other.get_metric(REJECTIONS) == 0
