"""Quota usage persists through restarts, outages, a full Valkey and evictions."""

import asyncio
from time import monotonic

import pytest

from datastore.store import Store
from router.config import RouterConfig
from router.metrics.families import MetricRegistry
from router.policy.limits import registry as registry_module
from router.policy.limits.registry import LimiterRegistry
from router.protocol.errors import RouterError
from router.settings import Settings
from router.setup_problems import SetupProblems
from testkit.limits import (
    build_rate_limit,
    get_remaining_input,
    get_stored_input,
    send_completion,
    wait_for_replica_count,
    wait_for_store_up_gauge,
    wait_until_cached,
)
from testkit.manifests import build_model_route
from testkit.router import build_backend_manifests
from testkit.valkey import Valkey
from testkit.wait import wait_until

TENANT_KEY = "inferlane:tenant:a"
ROUTE_KEY = "inferlane:ratelimit:default/demo"
PERSISTENT = ("--appendonly", "yes", "--appendfsync", "always")


@pytest.fixture
async def start_router(routers, engines, auth):
    engine = await engines.start()

    def start_router(valkey, tenant_limit=None, *documents, **settings):
        environment = valkey.env if valkey else {}
        return routers.start(
            *build_backend_manifests("demo", engine),
            *documents,
            config={"auth": auth, "tenants": {"*": tenant_limit or {}}},
            environment=environment,
            **{
                "shared_limit_timeout": 30,
                "heartbeat_interval": 0.05,
                "in_flight_lease_seconds": 600,
            }
            | settings,
        )

    return start_router


def create_registry(auth, tenants, problems=None, **settings):
    registry = LimiterRegistry(
        Store(),
        Settings(**{"environment": {}} | settings),
        MetricRegistry(),
        problems or SetupProblems(monotonic),
        monotonic,
    )
    registry.configure(RouterConfig(auth=auth, tenants=tenants).tenants)
    return registry


async def test_route_limit_without_global_is_shared_through_redis_host(start_router, valkey):
    replicas = [
        await start_router(valkey, None, build_model_route("demo", **build_rate_limit(100)))
        for _ in range(2)
    ]

    responses = await asyncio.gather(
        *(send_completion(r, inputs=10) for r in replicas for _ in range(12))
    )

    assert sorted(response.status for response in responses) == [200] * 10 + [429] * 14


@pytest.mark.parametrize("loss", ["restart", "flush"])
async def test_data_loss_between_two_heartbeats_refills_nothing(start_router, valkey, loss):
    router = await start_router(
        valkey,
        build_rate_limit(100),
        build_model_route("demo", **build_rate_limit(150)),
        heartbeat_interval=600,
    )
    await send_completion(router, inputs=90)

    with valkey.create_client() as client:
        valkey.restart() if loss == "restart" else client.flushall()

    assert (await send_completion(router, inputs=20)).status == 429
    assert (await send_completion(router, "b", inputs=70)).status == 429
    assert [get_stored_input(valkey, key) for key in (TENANT_KEY, ROUTE_KEY)] == [10, 60]
    assert await router.get_metric("inferlane_rate_limit_fallbacks_total") == 0


@pytest.mark.parametrize("started", ["before", "after"])
async def test_idle_replica_caches_and_restores_balances(
    start_router, valkey, background, auth, started
):
    if started == "before":
        idle = await start_router(valkey, build_rate_limit(100))
    spender = create_registry(auth, {"*": build_rate_limit(100)}, environment=valkey.env)
    running = background.start(spender.run())
    assert (await spender.get_tenant_limiter("a").acquire(90)).granted
    running.cancel()
    await asyncio.wait([running])
    if started == "after":
        idle = await start_router(valkey, build_rate_limit(100))
    await wait_until_cached(idle, "a", 10)

    valkey.stop()
    assert (await send_completion(idle, inputs=20)).status == 429
    valkey.start()

    await wait_until(lambda: get_stored_input(valkey, TENANT_KEY) == 10)


async def test_replicas_admit_one_limit_in_total_during_an_outage_and_sync_usage(
    start_router, tmp_path
):
    with Valkey(tmp_path, arguments=PERSISTENT) as valkey:
        replicas = [await start_router(valkey, build_rate_limit(200)) for _ in range(2)]
        await send_completion(replicas[0], inputs=78)
        for replica in replicas:
            await wait_until_cached(replica, "a", 122)
            await wait_for_replica_count(replica, 2)

        valkey.stop()
        statuses = [
            (await send_completion(r, inputs=10)).status for r in replicas for _ in range(8)
        ]
        assert statuses == ([200] * 6 + [429] * 2) * 2
        valkey.start()

        await wait_until(lambda: get_stored_input(valkey, TENANT_KEY) == 2)


async def test_usage_of_a_replica_started_during_an_outage_is_charged_afterwards(
    start_router, tmp_path
):
    with Valkey(tmp_path, arguments=PERSISTENT) as valkey:
        await send_completion(await start_router(valkey, build_rate_limit(100)), inputs=60)
        valkey.stop()
        await send_completion(
            await start_router(valkey, build_rate_limit(100), first_contact_timeout=0), inputs=30
        )
        valkey.start()

        await wait_until(lambda: get_stored_input(valkey, TENANT_KEY) == 10)


async def test_spent_quota_admits_nothing_when_a_replica_starts_before_valkey(
    start_router, tmp_path
):
    with Valkey(tmp_path, arguments=PERSISTENT) as valkey:
        await send_completion(await start_router(valkey, build_rate_limit(100)), inputs=100)
        await wait_until(lambda: get_stored_input(valkey, TENANT_KEY) == 0)
        valkey.stop()
        replica = await start_router(valkey, build_rate_limit(100))
        response = await send_completion(replica, inputs=30)
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert "valkey.persistence" in (await replica.run_command("status")).output
        valkey.start()

        await wait_for_store_up_gauge(replica, 1)
        assert (await send_completion(replica, inputs=30)).status == 429


async def test_restart_with_persistence_does_not_undo_a_refill(start_router, tmp_path):
    with Valkey(tmp_path, arguments=PERSISTENT) as valkey:
        router = await start_router(valkey, build_rate_limit(100))
        await send_completion(router, inputs=90)
        with valkey.create_client() as client:
            client.delete(TENANT_KEY)
        valkey.stop()
        await wait_for_store_up_gauge(router, 0)
        valkey.start()
        await wait_for_store_up_gauge(router, 1)

        assert await get_remaining_input(router) == 100


@pytest.mark.parametrize("action", ["take", "charge"])
@pytest.mark.parametrize("delivered", ["before the failure", "after the resumption", "never"])
async def test_batch_whose_reply_is_lost_is_charged_once(
    auth, valkey, background, monkeypatch, action, delivered
):
    settings = {"environment": valkey.env, "heartbeat_interval": 600, "shared_limit_timeout": 30}
    registry = create_registry(auth, {"a": build_rate_limit(100)}, **settings)
    background.start(registry.run())
    limiter, lost_commands = registry.get_tenant_limiter("a"), []
    await limiter.acquire(10)

    async def send_and_fail(*command):
        monkeypatch.undo()
        lost_commands.append(command)
        if delivered == "before the failure":
            client.execute_command(*command)
        raise ConnectionResetError

    with valkey.create_client() as client:
        monkeypatch.setattr(limiter.shared.session._connection, "send_command", send_and_fail)
        if action == "take":
            assert (await limiter.acquire(30)).granted
        else:
            limiter.release(30, 0, 0)
        await limiter.acquire(0)
        [command] = lost_commands
        if delivered == "after the resumption":
            client.execute_command(*command)

    assert (
        int((await limiter.preview_balance(0)).input) == get_stored_input(valkey, TENANT_KEY) == 60
    )


async def test_quota_is_written_above_maxmemory(start_router, valkey):
    router = await start_router(valkey, build_rate_limit(100))
    with valkey.create_client() as client:
        client.config_set("maxmemory", 1)

    await send_completion(router, inputs=90)

    assert get_stored_input(valkey, TENANT_KEY) == 10
    problems = await wait_until(router.app.setup_problems.list_messages)
    assert "Raise valkey.maxMemory" in problems[0]


async def test_server_that_may_evict_quota_is_reported_until_it_is_fixed(start_router, valkey):
    with valkey.create_client() as client:
        client.config_set("maxmemory", "64mb", "maxmemory-policy", "volatile-lru")
        router = await start_router(valkey, build_rate_limit(100))
        await wait_until(router.app.setup_problems.list_messages)
        assert "maxmemory-policy to noeviction" in (await router.run_command("status")).output

        client.config_set("maxmemory-policy", "noeviction")
    await wait_until(lambda: not router.app.setup_problems.list_messages())


@pytest.mark.parametrize("interruption", ["deleted", "invalid", "unlimited"])
async def test_unshared_route_limit_is_not_refilled_by_an_interruption(start_router, interruption):
    route = build_model_route("demo", **build_rate_limit(100))
    router = await start_router(None, None, route)
    await send_completion(router, inputs=90)

    if interruption == "deleted":
        await router.delete(route)
        route["metadata"]["uid"] = "another"
    elif interruption == "invalid":
        await router.apply(build_model_route("demo", **build_rate_limit(100, unit="fortnight")))
    else:
        await router.apply(build_model_route("demo"))
    await router.apply(route)

    assert await get_remaining_input(router) == 10


async def test_only_tenants_with_full_buckets_are_evicted(auth):
    registry = create_registry(auth, {"*": build_rate_limit(100)}, max_cached_tenants=3)
    spent, unused = registry.get_tenant_limiter("spent"), registry.get_tenant_limiter("unused")
    await spent.acquire(90)
    spent.release(0, 0, 0)

    for index in range(100):
        registry.get_tenant_limiter(f"flood-{index}")

    assert registry.get_tenant_limiter("unused") is not unused
    assert not (await registry.get_tenant_limiter("spent").acquire(20)).granted


@pytest.mark.parametrize("shared", [False, True])
async def test_full_tenant_table_evicts_only_tenants_stored_in_valkey(
    auth, valkey, background, monkeypatch, shared
):
    monkeypatch.setattr(registry_module, "MAX_LIMITERS", 4)
    environment, problems = valkey.env if shared else {}, SetupProblems(monotonic)
    tenants = {"*": build_rate_limit(100), "named": build_rate_limit(100)}
    registry = create_registry(
        auth, tenants, problems, environment=environment, shared_limit_timeout=30
    )
    background.start(registry.run())

    async def acquire_tokens(tenant):
        limiter = registry.get_tenant_limiter(tenant)
        if granted := (await limiter.acquire(90)).granted:
            limiter.release(0, 0, 0)
        return granted

    assert [await acquire_tokens(f"tenant-{index}") for index in range(6)] == [True] * 6
    if shared:
        assert await acquire_tokens("new")
    else:
        with pytest.raises(RouterError, match="cannot track"):
            await acquire_tokens("new")
        assert "Set REDIS_HOST" in problems.list_messages()[0]
    assert await acquire_tokens("named")
    assert not await acquire_tokens("tenant-0")
    assert len(registry._tenants) <= 7


async def test_cached_balance_spends_nothing_and_follows_a_refill(auth, valkey, background):
    settings = {"environment": valkey.env, "heartbeat_interval": 0.01, "shared_limit_timeout": 30}
    registry = create_registry(auth, {"a": build_rate_limit(100, in_flight=1)}, **settings)
    background.start(registry.run())
    limiter = registry.get_tenant_limiter("a")
    assert [limiter.get_cached_balance(90).granted for _ in range(2)] == [True, True]

    await limiter.acquire(90)
    assert not limiter.get_cached_balance(0).granted
    limiter.release(0, 0, 0)
    assert [limiter.get_cached_balance(tokens).granted for tokens in (10, 11)] == [True, False]

    with valkey.create_client() as client:
        client.delete(TENANT_KEY)
    await wait_until(lambda: limiter.get_cached_balance(100).granted)


async def test_out_of_range_usage_from_an_engine_does_not_stop_sharing(auth, valkey, background):
    tenants = {"*": build_rate_limit(100, 100)}
    registry = create_registry(auth, tenants, environment=valkey.env, shared_limit_timeout=30)
    background.start(registry.run())
    limiter = registry.get_tenant_limiter("b")
    for _ in range(2):
        await limiter.acquire(1)
    for _ in range(2):
        limiter.release(10**400, 10**400, 0)

    assert not (await limiter.acquire(1)).granted
    await registry.get_tenant_limiter("a").acquire(90)
    assert get_stored_input(valkey, TENANT_KEY) == 10
