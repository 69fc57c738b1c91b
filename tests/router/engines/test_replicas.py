"""Several routers over the same pods, with a real Valkey between them."""

import asyncio
from time import monotonic

import msgspec
import pytest
import yaml

from router.engines.sources.replica_channel import CHANNEL
from router.engines.sources.replicas import PeerReplicas
from router.net.valkey import ValkeyClient, ValkeySettings
from router.policy.response_locations import Location, ResponseLocations
from router.protocol.errors import RouterError
from testkit.engine import Hang
from testkit.router import build_backend_manifests
from testkit.scheduling import SchedulerHarness, generate_prompt
from testkit.valkey import Valkey
from testkit.wait import wait_until

ERRORS = "inferlane_scheduler_sharing_errors_total"


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path, password="secret") as server:
        yield server


@pytest.fixture
async def pods(engines):
    return await engines.start_pods(3)


async def wait_for_peers(router, count):
    async def has_peer_count():
        return await router.get_metric("inferlane_scheduler_peers") == count

    await wait_until(has_peer_count)


@pytest.fixture
async def replicas(routers, pods, valkey):
    documents = build_backend_manifests("demo", *pods)
    pair = [
        await routers.start(*documents, environment=valkey.env, heartbeat_interval=0.2)
        for _ in "ab"
    ]
    for router in pair:
        await wait_for_peers(router, 1)
    return pair


def count_known_requests(router):
    return sum(engine.load.request_count for engine in router.app.fleet.engines)


async def test_replicas_share_load_and_placements(replicas, pods):
    first, second = replicas
    for pod in pods:
        pod.inject_fault(Hang(), times=1)
    pending_request = asyncio.create_task(first.send_chat(content="x" * 8000, stream=True))
    await wait_until(
        lambda: (
            sum(engine.load.pending_prefill_tokens for engine in second.app.fleet.engines) > 2000
        )
    )
    await wait_until(lambda: any(pod.requests for pod in pods))
    for pod in pods:
        pod.clear_faults()
    await pending_request
    await wait_until(lambda: count_known_requests(second) == 0)
    await second.send_chat(content="x" * 8000)
    assert await second.get_metric("kthena_router_prefix_cache_match_ratio_sum") == 1
    assert sorted(len(pod.requests) for pod in pods) == [0, 0, 2]


async def test_load_of_killed_replica_expires(routers, pods, valkey, tmp_path):
    documents = build_backend_manifests("demo", *pods)
    path = tmp_path / "manifests.yaml"
    path.write_text(yaml.safe_dump_all(documents))
    survivor = await routers.start(*documents, environment=valkey.env, heartbeat_interval=0.5)
    victim = await routers.spawn("serve", "--manifests", path, environment=valkey.env)
    for pod in pods:
        pod.inject_fault(Hang(after_events=2))
    async with victim.open_stream():
        await wait_until(lambda: count_known_requests(survivor) == 1)
        await victim.stop()
        await wait_until(lambda: count_known_requests(survivor) == 0)
        await wait_for_peers(survivor, 0)


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
async def test_replicas_work_alone_during_outage_and_then_resync(replicas, pods, valkey, outage):
    first, second = replicas

    async def check_isolated():
        for router in replicas:
            await wait_for_peers(router, 0)
            assert (await router.send_chat(content="y" * 4000)).status == 200
        assert count_known_requests(second) == 0

    pods[0].inject_fault(Hang(after_events=2), times=1)
    streams = []
    while not pods[0].requests:
        streams.append(await first.open_stream())
    await wait_until(lambda: count_known_requests(second) == 1)
    if outage == "frozen":
        with valkey.suspend_process():
            await check_isolated()
    else:
        valkey.stop()
        await check_isolated()
        valkey.start()
    await wait_until(lambda: count_known_requests(second) == 1)
    for stream in streams:
        stream.close()


async def test_router_starts_without_valkey_and_logs_once(routers, pods, valkey, caplog):
    valkey.stop()
    router = await routers.start(
        *build_backend_manifests("demo", *pods), environment=valkey.env, heartbeat_interval=0.01
    )

    async def has_retried():
        return await router.get_metric(ERRORS) > 3

    await wait_until(has_retried)
    created = await router.post("/v1/responses", {"model": "demo", "input": "hi"})
    assert (await router.get(f"/v1/responses/{created.json['id']}")).status == 200
    assert caplog.text.count("scheduling uses local state only") == 1


async def test_invalid_message_is_counted_and_skipped(replicas, valkey):
    negative = msgspec.msgpack.encode(["other", True, {"pod": [-1, 0, 0, 0]}, []])
    deep = b"\x95\xa1x\xc3\x80\x90" + b"\x91" * 1_000_000 + b"\xc0"
    with valkey.create_client() as client:
        for message in b"\xc1", b"", negative, deep:
            client.publish(CHANNEL, message)

    async def are_errors_counted():
        return await replicas[0].get_metric(ERRORS) >= 4

    await wait_until(are_errors_counted)
    await wait_for_peers(replicas[0], 1)


async def test_stored_response_is_found_through_another_replica(replicas, pods, valkey):
    first, second = replicas
    body = {"model": "demo", "input": "hi"}
    created = await first.post("/v1/responses", body)
    with valkey.create_client() as client:
        [key] = await wait_until(lambda: client.keys("inferlane:response:*"))
        assert client.ttl(key) > 0
    assert (await second.get(f"/v1/responses/{created.json['id']}")).json == created.json
    for _ in range(3):
        await second.post("/v1/responses", body | {"previous_response_id": created.json["id"]})
    assert sorted(len(pod.requests) for pod in pods) == [0, 0, 5]


async def test_response_locations_survive_outage_and_are_scoped_to_tenant(valkey):
    location, other_location = (
        Location("demo", "default/demo", False, "a"),
        Location("demo", "other", True, ""),
    )
    async with ValkeyClient(ValkeySettings.from_environment(valkey.env)) as client:
        writer, reader = ResponseLocations(client, monotonic), ResponseLocations(client, monotonic)
        writing = asyncio.create_task(writer.run())
        valkey.stop()
        writer.record_location("ann", "resp_1", location)
        writer.record_location("ann", "resp_1", other_location)
        with pytest.raises(RouterError, match="Valkey is unavailable"):
            await reader.find_location("ann", "resp_1")
        valkey.start()
        assert await wait_until(lambda: reader.find_location("ann", "resp_1")) == location
        writing.cancel()
        for tenant, response_id in ("bob", "resp_1"), ("", "resp_1"), ("an", "nresp_1"):
            assert await writer.find_location(tenant, response_id) is None


async def test_invalid_response_location_is_ignored(valkey):
    async with ValkeyClient(ValkeySettings.from_environment(valkey.env)) as client:
        writer = ResponseLocations(client, monotonic)
        writing = asyncio.create_task(writer.run())
        writer.record_location("", "resp_1", Location("demo", "default/demo", False, "a"))
        [key] = await wait_until(lambda: client.redis.keys("inferlane:response:*"))
        writing.cancel()
        for stored in b"{", b'["\xff","",true,""]', b'["","",true,"",' + b"[" * 5000:
            await client.redis.set(key, stored)
            assert await ResponseLocations(client, monotonic).find_location("", "resp_1") is None


def create_replicas(count, pods):
    harnesses = [SchedulerHarness(pods) for _ in range(count)]
    for harness in harnesses:
        harness.peers = harness.fleet.publisher = PeerReplicas(harness.fleet, lambda: None)
    return harnesses


def exchange_updates(harnesses, complete=False):
    for message in [harness.peers.encode_update(complete=complete) for harness in harnesses]:
        for harness in harnesses:
            harness.peers.apply_update(message)


def test_update_keeps_the_array_layout_that_older_replicas_decode():
    (harness,) = create_replicas(1, pods=1)
    _, *fields = msgspec.msgpack.decode(harness.peers.encode_update(complete=True))
    assert fields == [True, {}, [], True]  # complete, loads, placed, binds_late


def test_next_heartbeat_corrects_lost_message():
    first, second = harnesses = create_replicas(2, pods=1)
    request = first.dispatch_request()
    second.dispatch_request()
    exchange_updates(harnesses)
    assert (first.engines[0].load.request_count, second.engines[0].load.request_count) == (2, 2)
    request.complete_request()
    first.peers.encode_update(complete=False)
    exchange_updates(harnesses, complete=True)
    assert (first.engines[0].load.request_count, second.engines[0].load.request_count) == (1, 1)


def test_sessions_are_shared_between_replicas():
    first, second = harnesses = create_replicas(2, pods=8)
    for pod in range(8):
        first.run_request(session=f"s{pod}", pod_index=pod)
    exchange_updates(harnesses)
    assert [second.run_request(session=f"s{pod}") for pod in range(8)] == list(range(8))


def test_replicas_that_pick_concurrently_pick_different_pods():
    harnesses = create_replicas(3, pods=6)
    for harness in harnesses:
        harness.run_request(generate_prompt("warm", 4000))
    exchange_updates(harnesses)
    for harness in harnesses:
        harness.peers.expire_peers(before=0)
    picks = [
        harness.dispatch_request(generate_prompt(f"{n} {k}", 4000)).pod
        for n, harness in enumerate(harnesses)
        for k in range(2)
    ]
    assert sorted(picks) == list(range(6))
