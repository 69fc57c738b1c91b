"""Bindings that replicas share through Valkey, and the bounds on both tables."""

import asyncio
from contextlib import asynccontextmanager
from time import monotonic

import pytest

from router.engines.fair_table import BUCKET_SIZE
from router.engines.sessions import SessionTable
from router.net.valkey import ValkeySettings
from router.policy.sticky.shared import MAX_BINDINGS, UNBOUND, BoundPods, SharedBindings
from router.settings import Settings
from testkit.router import build_backend_manifests
from testkit.valkey import Valkey
from testkit.wait import wait_until

POLICY = {"sessionSticky": {"sources": [{"type": "Header", "name": "X-User"}]}}


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path, password="secret") as server:
        yield server


@asynccontextmanager
async def start_replica(valkey):
    table = SessionTable(MAX_BINDINGS, UNBOUND, monotonic)
    shared = SharedBindings(ValkeySettings.from_environment(valkey.env), table, Settings())
    task = asyncio.create_task(shared.run())
    yield table, shared
    task.cancel()
    await asyncio.wait([task])
    assert shared.problem is None


def build_key(tenant, number):
    """Return a session key. All such keys fall into one bucket."""
    return tenant * 4 + number.to_bytes(10) + b"\0\0"


async def get_selected_pod(router, user, content="Hello"):
    before = await router.get_metric("kthena_router_requests_total")
    assert (await router.send_chat(content=content, headers={"X-User": user})).status == 200
    return (await router.read_access_log(before + 1))[-1]["selected_pod"]


async def test_replicas_send_a_session_to_the_same_pod(engines, routers, valkey):
    documents = build_backend_manifests("demo", *await engines.start_pods(3), trafficPolicy=POLICY)
    section = {"backend": "redis", "redis": {"address": valkey.address}}
    by_address = await routers.start(
        *documents, config={"sessionSticky": section}, environment=valkey.env
    )
    by_default = await routers.start(*documents, environment=valkey.env)
    unshared = await routers.start(
        *documents, config={"sessionSticky": {"backend": "memory"}}, environment=valkey.env
    )
    for user in "abcdef":
        bound_pod = await get_selected_pod(by_address, user, f"{user} " * 300)
        assert await get_selected_pod(by_default, user) == bound_pod
        await get_selected_pod(unshared, user)
    assert await by_default.get_metric("inferlane_sticky_picks_total", result="kept") == 6
    assert await unshared.get_metric("inferlane_sticky_picks_total", result="new") == 6


async def test_replica_binds_locally_during_valkey_outage(engines, routers, valkey):
    documents = build_backend_manifests("demo", *await engines.start_pods(3), trafficPolicy=POLICY)
    valkey.stop()
    router = await routers.start(
        *documents, environment=valkey.env, heartbeat_interval=0.05, shared_limit_timeout=0.3
    )
    [bound_pod] = {await get_selected_pod(router, "ann", f"{n} " * 300) for n in range(4)}
    assert f"not shared through {valkey.address}" in (await router.run_command("status")).output

    valkey.start()
    await wait_until(lambda: not router.app.director.sticky.shared.problem)
    assert await get_selected_pod(router, "ann") == bound_pod
    other = await routers.start(*documents, environment=valkey.env)
    assert await get_selected_pod(other, "ann") == bound_pod
    assert await other.get_metric("inferlane_sticky_picks_total", result="kept") == 1
    with valkey.suspend_process():
        assert await get_selected_pod(router, "ann") == bound_pod


async def test_redis_backend_requires_a_server(routers):
    with pytest.raises(ValueError, match=r"needs redis\.address, or REDIS_HOST"):
        await routers.start(config={"sessionSticky": {"backend": "redis"}})


async def test_first_write_wins_until_compare_and_set_replaces_it(valkey):
    session, one, two = build_key(b"a", 1), BoundPods("one", "prefill"), BoundPods("two")
    async with (
        start_replica(valkey) as (first_table, first),
        start_replica(valkey) as (table, second),
    ):
        first.write_binding(session, UNBOUND, one, 60)
        await first.fetch_binding(session)
        second.write_binding(session, UNBOUND, two, 60)
        await second.fetch_binding(session)
        assert table.get(session) == one
        second.write_binding(session, one, two, 2**31 - 1)
        await second.fetch_binding(session)
        await first.fetch_binding(session)
        assert first_table.get(session) == two

        second.write_binding(session, two, two, 0.01)
        await second.fetch_binding(session)
        await wait_until(lambda: table.get(session) == UNBOUND)
        await asyncio.sleep(0.002)  # Valkey rounds to milliseconds.
        first.write_binding(session, UNBOUND, one, 60)
        await first.fetch_binding(session)
        assert first_table.get(session) == one


async def test_key_flood_is_bounded_and_evicts_only_its_own_tenant(valkey):
    quiet, flood = [build_key(b"q", n) for n in range(5)], [build_key(b"f", n) for n in range(300)]
    local_table = SessionTable(MAX_BINDINGS, UNBOUND, monotonic)
    async with start_replica(valkey) as (_, writer), start_replica(valkey) as (table, reader):
        for n, session in enumerate(quiet + flood):
            local_table.put(session, BoundPods("pod"), 60 + n)
            writer.write_binding(session, UNBOUND, BoundPods("pod"), 60 + n)
        await writer.fetch_binding(flood[-1])
        await asyncio.gather(*map(reader.fetch_binding, quiet + flood))
    for checked_table in local_table, table:
        bound = [session for session in quiet + flood if checked_table.get(session) != UNBOUND]
        assert bound == quiet + flood[5 - BUCKET_SIZE :]
    with valkey.create_client() as client:
        [bucket] = client.keys()
        assert client.hlen(bucket) == BUCKET_SIZE
        assert client.ttl(bucket) > 0
