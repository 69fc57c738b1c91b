"""Lookups of stored responses through Valkey, and the bounds on their records."""

import asyncio
from time import monotonic

import msgspec
import pytest

from router.net.valkey import ValkeyClient, ValkeySettings
from router.policy import response_locations
from router.policy.response_locations import Location, ResponseLocations
from testkit.router import build_backend_manifests
from testkit.tenants import build_auth_config, get_auth_headers
from testkit.valkey import Valkey
from testkit.wait import wait_until

LOCATION = Location("demo", "default/demo", False, "engine")
BODY = {"model": "demo", "input": "hi", "max_output_tokens": 1}


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path) as server:
        yield server


@pytest.fixture
async def client(valkey, background):
    server = ValkeySettings.from_environment(valkey.env)
    return await background.enter_manager(ValkeyClient(server, timeout=30, retry_interval=0.01))


@pytest.fixture
async def writer(client, background):
    locations = ResponseLocations(client, monotonic)
    background.start(locations.run())
    return locations


async def wait_until_shared(client, tenant, response_id):
    return await wait_until(
        lambda: ResponseLocations(client, monotonic).find_location(tenant, response_id), timeout=10
    )


async def test_300_concurrent_lookups_all_succeed(client, writer):
    for index in range(300):
        writer.record_location("ann", f"resp_{index}", LOCATION)
    await wait_until_shared(client, "ann", "resp_299")
    reader = ResponseLocations(client, monotonic)

    locations = await asyncio.gather(
        *(reader.find_location("ann", f"resp_{i}") for i in range(300))
    )

    assert locations == [LOCATION] * 300


async def test_lookup_gets_503_while_valkey_is_down(routers, engines, valkey, tmp_path):
    documents, headers = (
        build_backend_manifests("demo", await engines.start()),
        get_auth_headers("ann"),
    )
    options = {"config": build_auth_config(tmp_path, ann={}), "environment": valkey.env}
    creator, peer = [await routers.start(*documents, **options) for _ in range(2)]
    response_id = (await creator.post("/v1/responses", BODY, headers=headers)).json["id"]
    follow_up = BODY | {"previous_response_id": response_id}

    valkey.stop()

    for response in (
        await peer.post("/v1/responses", follow_up, headers=headers),
        await peer.get(f"/v1/responses/{response_id}", headers=headers),
    ):
        assert (response.status, response.headers.get("Retry-After")) == (503, "1")
    assert (await creator.post("/v1/responses", follow_up, headers=headers)).status == 200


async def test_flood_evicts_only_its_own_local_records(monkeypatch):
    monkeypatch.setattr(response_locations, "_LOCAL_BUCKET_COUNT", 4)
    locations = ResponseLocations(None, monotonic)
    for tenant, count in ("quiet", 10), ("flood", 1000):
        for index in range(count):
            locations.record_location(tenant, f"resp_{index}", LOCATION)

    async def count_records(tenant):
        return sum(
            [await locations.find_location(tenant, f"resp_{i}") is not None for i in range(1000)]
        )

    assert [await count_records(tenant) for tenant in ("quiet", "flood")] == [10, 118]


async def test_flood_neither_fills_valkey_nor_evicts_another_tenants_records(client, writer):
    await client.redis.config_set("maxmemory", "3mb")
    writer.record_location("quiet", "before", LOCATION)
    for burst in range(3):
        for index in range(4000):
            writer.record_location("flood", f"{burst}-{index}", LOCATION)
        await wait_until_shared(client, "flood", f"{burst}-3999")
    writer.record_location("quiet", "after", LOCATION)

    for response_id in "before", "after":
        assert await wait_until_shared(client, "quiet", response_id) == LOCATION
    assert len(await client.redis.keys("inferlane:response:*")) == 3 * 1024
    assert (await client.redis.info("keyspace"))["db0"]["expires"] == await client.redis.dbsize()


async def test_flood_during_an_outage_does_not_drop_another_tenants_records(client, valkey, writer):
    valkey.stop()
    for name in "first", "second":
        for index in range(5000):
            writer.record_location("flood", f"{name}-{index}", LOCATION)
        writer.record_location("quiet", name, LOCATION)
    valkey.start()

    for response_id in "first", "second":
        assert await wait_until_shared(client, "quiet", response_id) == LOCATION


async def test_expired_tenants_are_removed_from_index(client, writer):
    writer.record_location("gone", "resp_1", LOCATION)
    await wait_until_shared(client, "gone", "resp_1")
    [tenant] = await client.redis.zrange("inferlane:response-index:expiries", 0, -1)
    await client.redis.zadd("inferlane:response-index:expiries", {tenant: 0})

    writer.record_location("active", "resp_2", LOCATION)
    await wait_until_shared(client, "active", "resp_2")

    assert await client.redis.get("inferlane:response-index:total") == b"1"
    assert await client.redis.zcard("inferlane:response-index:counts") == 1


async def test_client_cannot_enlarge_a_record_with_its_model_name(client, writer):
    writer.record_location(
        "ann", "resp_1", Location("x" * 100_000, "default/pool", False, "engine")
    )

    location = await wait_until_shared(client, "ann", "resp_1")

    assert location == Location("", "default/pool", False, "engine")


async def test_stored_record_format_is_readable(client):
    await client.redis.set(
        "inferlane:response:2f9f486d4d50934bd2043cb5f8e8067a",
        '["demo","default/demo",false,"engine"]',
    )

    assert await ResponseLocations(client, monotonic).find_location("ann", "resp_1") == LOCATION


def test_record_without_a_token_count_is_read():
    record = b'["demo","default/demo",false,"a"]'
    assert msgspec.json.decode(record, type=Location) == Location(
        "demo", "default/demo", False, "a", 0
    )
