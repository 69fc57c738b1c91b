"""The effect of KV events on the prefix index."""

import asyncio
import logging
import socket
import tracemalloc
from contextlib import aclosing
from itertools import count

import msgspec
import pytest

from datastore.server import MODEL_SERVER
from router.engines.sources.evictions import EvictionTracker
from router.net.zeromq import subscribe
from router.protocol.kv_events import parse_message
from router.simulator.kv_events import bind_publisher_socket
from router.simulator.options import Hardware
from testkit.captures import read_kv_event_messages
from testkit.manifests import build_model_server, with_annotations
from testkit.processes import reserve_ports
from testkit.router import build_backend_manifests
from testkit.scheduling import SchedulerHarness, build_scheduler_config, generate_prompt
from testkit.simulation.model import SimulationSetup, compute_hit_rate, replay_workload
from testkit.simulation.workloads import generate_workload
from testkit.wait import wait_until

MESSAGES = "inferlane_kv_event_messages_total"


def build_stored(*hashes, **fields):
    return {"type": "BlockStored", "block_hashes": hashes, "block_size": 256, **fields}


def build_removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, **fields}


class EventHarness:
    """One engine that reports a cache capacity of four prompts."""

    def __init__(self):
        self.harness = SchedulerHarness(1)
        self.harness.apply_metrics(0, cache_tokens=4200)
        self._evictions, self._sequence = EvictionTracker(self.harness.engines[0].cache), count()
        self.send_events()

    def send_events(self, *events, sequence=None):
        number = next(self._sequence) if sequence is None else sequence
        return self._evictions.apply_message(
            [b"", number.to_bytes(8), msgspec.msgpack.encode([0.0, events])]
        )

    def serve(self, *names):
        for name in names:
            self.harness.run_request(generate_prompt(name, 4096))
            self.send_events(build_stored(ord(name)))

    def list_cached(self):
        return "".join(
            n
            for n in "abcdefghijk"
            if self.harness.explain_request(generate_prompt(n, 4096))[0].cached_tokens
        )


@pytest.fixture
def pod():
    return EventHarness()


def test_removal_evicts_prompts_last_used_before_block_was_stored(pod):
    pod.serve("a", "b", "c")
    pod.harness.run_request(generate_prompt("a", 4096))
    pod.send_events(build_removed(ord("b")))
    assert pod.list_cached() == "ac"


def test_running_prompt_is_kept_and_counts_as_used_at_its_end(pod):
    running = pod.harness.dispatch_request(generate_prompt("a", 4096)).report_first_token()
    pod.serve("b")
    pod.send_events(build_removed(ord("b")))
    assert pod.list_cached() == "a"
    pod.serve("c")
    running.complete_request()
    pod.send_events(build_removed(ord("c")))
    assert pod.list_cached() == "a"


@pytest.mark.parametrize(
    "before", [[build_stored(7)] * 20, [build_removed(7)]], ids=["stored", "removed"]
)
def test_duplicate_block_is_ignored(pod, before):
    """Such as a block of an output that is generated repeatedly."""
    pod.send_events(*before)
    pod.serve("a", "b")
    for _ in range(12):
        pod.send_events(build_stored(7), build_removed(7))
    assert pod.list_cached() == "ab"
    pod.send_events(build_removed(ord("a")))
    assert pod.list_cached() == "b"


@pytest.mark.parametrize(
    "other", [{"medium": "CPU"}, {"group_idx": 1, "kv_cache_spec_kind": "sliding_window"}]
)
def test_other_tiers_and_sliding_windows_are_ignored(pod, other):
    pod.serve("a", "b")
    pod.send_events(build_stored(7, **other), build_removed(7, ord("b"), **other))
    assert pod.list_cached() == "ab"


def test_array_events_and_byte_hashes_are_parsed(pod):
    pod.serve("a")
    pod.send_events(["BlockStored", [b"x"], None, [1, 2], 256, None, "GPU"], ["Unknown", 1])
    pod.serve("b")
    pod.send_events(["BlockRemoved", [b"x"]])
    assert pod.list_cached() == "b"
    pod.send_events(["AllBlocksCleared"])
    assert pod.list_cached() == ""


def test_sequence_reset_is_a_restart(pod):
    pod.serve("a")
    assert pod.send_events(sequence=0) == "restart"
    assert pod.list_cached() == ""


@pytest.mark.parametrize("fault", ["gap", "unreadable", "no events"])
def test_capacity_is_enforced_again_after_events_are_lost(pod, fault):
    for number, name in enumerate("abcdefgh"):
        pod.send_events(
            build_stored(number),
            build_removed(number) if name == "a" else build_removed(100 + number),
        )
        pod.send_events(build_stored(*range(101, 110)) if name == "a" else build_stored())
        pod.harness.run_request(generate_prompt(name, 3000))
        pod.harness.run_request(generate_prompt(name, 4096))
    assert pod.list_cached() == "abcdefgh"
    if fault != "no events":
        event = {"type": 1} if fault == "unreadable" else build_stored()
        assert pod.send_events(event, sequence=99) == fault
    for name in "ijk" if fault == "no events" else "i":
        pod.harness.run_request(generate_prompt(name, 4096))
    assert len(pod.list_cached()) <= 5


def test_real_vllm_messages_are_parsed():
    messages = list(map(parse_message, read_kv_event_messages()))
    assert [message.sequence for message in messages] == [*range(8), 0x4F, 0x51]
    assert [event.type for event in messages[7].events] == ["AllBlocksCleared", "BlockStored"]
    two = messages[2].events[0]
    assert two.block_hashes == [0x7A0EEBB7A8EDB2E8, 0xB1F6CB921EAC6C0E]
    assert (two.block_size, two.medium, two.group_idx) == (32, "GPU", 0)
    assert messages[8].events[0].block_hashes == [0xBC2427CE854534DF]


def test_truncated_message_is_rejected():
    topic, sequence, payload = read_kv_event_messages()[5]
    assert not any(parse_message([topic, sequence, payload[:n]]) for n in range(len(payload)))
    assert parse_message([payload]) is None


def test_events_bring_hit_rate_close_to_exact_index():
    workload = generate_workload("decode-pressure", 500)
    events, exact = (
        compute_hit_rate(replay_workload(workload, SimulationSetup(caches=c)))
        for c in ("events", "exact")
    )
    assert events > exact - 0.02


@pytest.mark.parametrize("flavor", ["vllm", "sglang"])
async def test_router_tracks_evictions_and_restarts(routers, engines, flavor, caplog):
    caplog.set_level(logging.DEBUG)
    [port] = reserve_ports(1)
    hardware = Hardware(cache_tokens=8192, block_tokens=256)
    engine = await engines.start(flavor=flavor, hardware=hardware, kv_events_port=port)
    server, *others = sorted(
        build_backend_manifests("demo", engine), key=lambda d: d["kind"] != "ModelServer"
    )
    router = await routers.start(
        with_annotations(server, kv_events_port=str(port)),
        *others,
        config={"scheduler": build_scheduler_config(kvcache_aware=1)},
        environment={"METRICS_SCRAPE_INTERVAL": "1h"},
    )
    [pod], numbers = router.app.fleet.engines, count()

    async def wait_for_message():
        """Messages that are published before the subscriber connects are lost."""
        before = await router.get_metric(MESSAGES)

        async def has_new_message():
            await router.send_chat(content=f"{next(numbers)} secret " * 200)
            return await router.get_metric(MESSAGES) > before

        await wait_until(has_new_message)

    await wait_for_message()
    assert pod.cache.size
    for _ in range(3):  # The router sees only the short prompt of each.
        await router.send_chat(max_tokens=4000)
    await wait_until(lambda: not pod.cache.size)

    await engine.stop()
    await engine.start()
    await wait_for_message()
    assert "secret" not in caplog.text
    await router.apply(build_model_server("demo", port=engine.port))
    await wait_until(lambda: not pod.cache.kv_events_enabled)


async def test_subscription_survives_oversized_message(routers, engines):
    [port], engine = reserve_ports(1), await engines.start()
    server, *others = sorted(
        build_backend_manifests("demo", engine), key=lambda d: d["kind"] != "ModelServer"
    )
    router = await routers.start(with_annotations(server, kv_events_port=str(port)), *others)
    with bind_publisher_socket("127.0.0.1", port) as send:

        async def send_and_count(payload, result):
            send([b"", bytes(8), payload])
            return await router.get_metric(MESSAGES, result=result)

        await wait_until(lambda: send_and_count(b"", "unreadable"))
        send([b"", bytes(8), bytes(9 << 20)])
        await wait_until(lambda: send_and_count(msgspec.msgpack.encode([0.0, []]), "applied"))


@pytest.mark.parametrize("port", ["", "tcp://*:5557", "0", "70000"])
def test_invalid_port_error_names_the_value(port):
    [problem] = MODEL_SERVER.find_admission_problems(
        with_annotations(build_model_server("demo"), kv_events_port=port)
    )
    assert f"{port!r} is not a port number" in str(problem)


def test_memory_is_bounded_for_large_hashes(pod):
    tracemalloc.start()
    for number in range(40):
        pod.send_events(build_stored(*(bytes([number, index]) * 25_000 for index in range(8))))
    retained, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained < 1 << 20


@pytest.mark.parametrize(
    "events",
    [[build_stored(*range(500_000))], [build_stored()] * 100_000],
    ids=["hashes", "events"],
)
def test_message_with_too_many_items_is_not_decoded(pod, events):
    assert pod.send_events(*events) == "unreadable"


@pytest.mark.parametrize("frames", [[bytes(1 << 20)] * 9, [b""] * 100], ids=["bytes", "frames"])
async def test_message_of_many_frames_is_not_buffered(frames):
    [port] = reserve_ports(1)
    with bind_publisher_socket("127.0.0.1", port) as send:
        async with aclosing(subscribe("127.0.0.1", port, 60)) as subscription:
            received = asyncio.create_task(anext(subscription))
            await wait_until(lambda: send(frames) or received.done())
            with pytest.raises(ConnectionError, match="over the limit"):
                await received


async def test_publisher_that_resets_during_the_handshake_is_a_connection_error(monkeypatch):
    open_connection = asyncio.open_connection

    async def open_and_lose_connection(host, port):
        reader, writer = await open_connection(host, port)
        writer.transport.abort()
        await writer.wait_closed()
        return reader, writer

    monkeypatch.setattr(asyncio, "open_connection", open_and_lose_connection)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(ConnectionError):
        await anext(subscribe(*server.getsockname(), 60))
