"""A hostile or faulty tenant cannot affect another's latency or errors through shared state.

Health and the retry budget are in test_engine_health.py.
"""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from router.protocol.engine_metrics import SumAndCount
from router.simulator.options import Hardware
from testkit.engine import Hang, Pause, Reset
from testkit.manifests import build_model_route, with_annotations
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.scheduling import SchedulerHarness, generate_prompt
from testkit.tenants import build_auth_config, get_auth_headers
from testkit.wait import wait_until
from testkit.wire import build_raw_request, connect

HOSTILE, VICTIM = get_auth_headers("hostile"), get_auth_headers("victim")
PADDING = "junk " * 600_000
BUDGET = {"max_body_size": 100_000, "body_memory_budget": 400_000}


def build_config(tmp_path, **sections):
    return build_auth_config(tmp_path, sections, hostile={}, victim={"priority": "high"})


def build_padded_fields(location, number):
    """Return body fields with 3 MB that the engine does not read."""
    if location == "field":
        return {"content": f"{number}", "items": f"{number}{PADDING}"}
    return {"messages": [{"role": "user", "content": f"{number}", "junk": PADDING}]}


async def start_trained_router(routers, engines, tmp_path):
    """Return an engine that prefills 8,000 tokens a second, and a router that has learned that."""
    engine = await engines.start(hardware=Hardware(8000, step_seconds=0.005), max_model_len=800_000)
    environment = {"METRICS_SCRAPE_INTERVAL": "100ms"}
    router = await routers.start(
        *build_backend_manifests("demo", engine),
        config=build_config(tmp_path),
        environment=environment,
    )
    for number in range(1, 9):
        await router.send_chat(
            content=f"{number} " * 120 * number, headers=VICTIM, stream=True, max_tokens=1
        )
    return engine, router


@pytest.mark.parametrize(
    ("location", "stream", "fault"),
    [
        ("field", False, None),
        ("message", False, None),
        ("message", True, Hang(after_events=0)),
        ("message", True, Hang()),
    ],
    ids=["ignored field", "inside a message", "output held back", "not yet in the engine's queue"],
)
async def test_inflated_estimate_does_not_defer_other_requests(
    routers, engines, tmp_path, location, stream, fault
):
    engine, router = await start_trained_router(routers, engines, tmp_path)
    if fault:
        engine.inject_fault(fault, marker=b"junk")
    inflated = asyncio.create_task(
        router.send_chat(
            headers=HOSTILE, stream=stream, max_tokens=40_000, **build_padded_fields(location, 0)
        )
    )
    await wait_until(lambda: engine.open_request_count)
    async with asyncio.timeout(30):  # The estimate alone would hold it for over 90 s.
        assert (
            await router.send_chat(content="Hi", headers=VICTIM, stream=True, max_tokens=1)
        ).status == 200
    assert not inflated.done()
    inflated.cancel()


@pytest.mark.parametrize(
    ("location", "stream"), [("field", False), ("message", False), ("message", True)]
)
async def test_inflated_prompts_do_not_flush_the_prefix_index(
    routers, engines, tmp_path, location, stream
):
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()), config=build_config(tmp_path)
    )
    prompt = "The victim's conversation. " * 200
    await router.send_chat(content=prompt, headers=VICTIM)
    for number in range(4):
        await router.send_chat(
            headers=HOSTILE, stream=stream, **build_padded_fields(location, number)
        )
    explained = await router.run_command(
        "explain",
        "--json",
        "-HAuthorization: Bearer sk-victim",
        "--body=-",
        input=json.dumps(build_chat_body(content=prompt)),
    )
    assert json.loads(explained.output)["targets"][0]["candidates"][0]["cachedTokens"] > 1000


async def test_estimate_is_capped_by_the_context_length(routers, engines, tmp_path):
    engine = await engines.start(max_model_len=8192)
    engine.inject_fault(Pause(0.01))
    limit = {"hostile": {"rateLimit": {"inputTokensPerUnit": 10_000, "unit": "day"}}}
    router = await routers.start(
        *build_backend_manifests("demo", engine), config=build_config(tmp_path, tenants=limit)
    )
    await wait_until(lambda: all(state.inventory.models for state in router.app.fleet.engines))
    response = await router.send_chat(headers=HOSTILE, **build_padded_fields("message", 0))
    assert response.headers["x-ratelimit-remaining-tokens"] == str(10_000 - 8192)


def run_request(harness, tenant, seed, prefill=0.1, decode=1.0, size=4096, counted=None, **options):
    request = harness.dispatch_request(generate_prompt(seed, size), tenant=tenant, **options)
    harness.now += prefill
    request.report_first_token()
    harness.now += decode
    return request.complete_request(50, counted=counted)


def get_speeds(harness):
    model = harness.director.scheduler.get_latency_model(harness.backend.key, None)
    slowness = [
        (engine.prefill_latency.ratio, engine.decode_latency.ratio) for engine in harness.engines
    ]
    return (
        model.prefill_seconds_per_token,
        model.ttft_overhead,
        *(value for pair in slowness for value in pair),
    )


@pytest.mark.parametrize(
    "attack",
    [
        {"prefill": 30},
        {"decode": 300},
        {"prefill": 30, "stream": False},
        {"size": 400_000, "counted": 9},
    ],
    ids=["slow first token", "slow reader", "slow unary", "inflated prompt"],
)
def test_one_tenant_does_not_skew_the_latency_model(attack):
    harness = SchedulerHarness(2)
    for number in range(60):
        size = 2048 * (1 + number % 3)
        run_request(
            harness, "victim", number, prefill=size / 40_960, size=size, pod_index=number % 2
        )
    before = get_speeds(harness)
    for number in range(100, 110):
        run_request(harness, "hostile", number, pod_index=0, **attack)
        run_request(harness, "victim", -number, pod_index=1)
    for number in range(200, 230):
        run_request(harness, "victim", number + 1000, pod_index=1)
    assert get_speeds(harness) == pytest.approx(before, rel=0.1, abs=1e-6)


def test_slow_engine_is_still_learned_from_two_tenants():
    harness = SchedulerHarness(2)
    for number in range(120):
        is_slow = number >= 40 and number % 2 == 0
        run_request(
            harness,
            "ab"[number // 2 % 2],
            number,
            prefill=1.0 if is_slow else 0.1,
            pod_index=number % 2,
        )
    assert harness.engines[0].prefill_latency.ratio > 2 * harness.engines[1].prefill_latency.ratio


def test_false_cache_hits_of_one_tenant_do_not_shrink_the_index():
    harness = SchedulerHarness(1)
    for _ in range(2):
        harness.dispatch_request(generate_prompt(0, 40_000), tenant="victim").complete_request(
            cached=9000
        )
    for _ in range(30):
        harness.dispatch_request(generate_prompt(1, 40_000), tenant="hostile").complete_request(
            cached=0
        )
    assert harness.engines[0].calibration.capacity_factor == 1


def test_small_dense_prompts_do_not_shrink_the_index():
    harness = SchedulerHarness(1)
    for number in range(20):
        run_request(harness, "victim", number, size=200_000)
    for number in range(300):
        run_request(harness, "hostile", 100 + number, size=256, counted=256)
    assert harness.engines[0].calibration.bytes_per_token > 3


def test_flood_of_sessions_does_not_evict_another_tenants(monkeypatch):
    monkeypatch.setattr("router.engines.fleet.MAX_SESSIONS", 64)
    harness = SchedulerHarness(4)
    session_pod = harness.run_request(session="mine", tenant="victim", pod_index=3)
    for number in range(300):
        harness.dispatch_request(session=f"{number}", tenant="hostile").complete_request()
    assert (
        harness.explain_request(session="mine", tenant="victim")[session_pod].terms["affinity"] < 0
    )


async def stall_uploads(stack, router, count, headers=b""):
    """Send all but the end of large bodies. Return a reader for each."""
    readers = []
    for _ in range(count):
        reader, writer = await stack.enter_async_context(connect(router))
        writer.write(build_raw_request(headers=headers, padding="x" * 99_000)[:-5])
        readers.append(reader)
    await wait_until(lambda: router.get_metric("inferlane_buffered_body_bytes"))
    return readers


@pytest.mark.parametrize(
    "limit", [{"maxInFlight": 1}, {}, None], ids=["limited", "unlimited", "no authentication"]
)
async def test_stalled_uploads_do_not_exhaust_the_body_budget(routers, engines, tmp_path, limit):
    config = None if limit is None else build_config(tmp_path, tenants={"hostile": limit})
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()), config=config, **BUDGET
    )
    async with AsyncExitStack() as stack:
        readers = await stall_uploads(stack, router, 16, b"Authorization: Bearer sk-hostile\r\n")
        status_line = await readers[-1].readline() if limit else b""
        for _ in range(10):
            assert (await router.send_chat(headers=VICTIM, padding="x" * 20_000)).status == 200
    assert (b" 429 " in status_line) == bool(limit)
    await router.wait_until_idle()


async def test_complete_bodies_of_one_tenant_do_not_exhaust_the_body_budget(
    routers, engines, tmp_path
):
    engine = await engines.start()
    engine.inject_fault(Hang(), marker=b"hold")
    router = await routers.start(
        *build_backend_manifests("demo", engine), config=build_config(tmp_path), **BUDGET
    )
    pending = [
        asyncio.create_task(router.send_chat(headers=HOSTILE, hold="x" * 49_000)) for _ in range(10)
    ]
    await wait_until(lambda: sum(task.done() for task in pending) + engine.open_request_count == 10)
    assert (await router.send_chat(headers=VICTIM, padding="x" * 90_000)).status == 200
    engine.release_hung_requests()
    assert {response.status for response in await asyncio.gather(*pending)} == {200, 503}


async def test_exhausted_quota_rejects_a_request_before_its_body_is_sent(
    routers, engines, tmp_path
):
    limit = {"hostile": {"rateLimit": {"requestsPerUnit": 1, "unit": "day"}}}
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()),
        config=build_config(tmp_path, tenants=limit),
    )
    assert (await router.post(CHAT, build_chat_body(), headers=HOSTILE)).status == 200
    async with connect(router) as (reader, writer), asyncio.timeout(20):
        writer.write(build_raw_request(headers=b"Authorization: Bearer sk-hostile\r\n")[:-5])
        assert b" 429 " in await reader.readline()


def poll_pending_tokens(harness, first_token_count, **metrics):
    harness.now += 1
    harness.apply_metrics(0, ttft=SumAndCount(0, first_token_count), **metrics)
    return harness.engines[0].load.pending_prefill_tokens


def test_polls_cancel_a_long_prefill_only_once_its_own_first_token_is_counted():
    harness = SchedulerHarness(1)
    poll_pending_tokens(harness, 0, running=0, waiting=0)
    short = [
        harness.dispatch_request(generate_prompt(seed, 400), stream=False) for seed in range(3)
    ]
    harness.dispatch_request(generate_prompt(9, 400_000))
    short.pop().fail_request()
    assert poll_pending_tokens(harness, 2, running=3, waiting=0) >= 100_000
    assert poll_pending_tokens(harness, 2, running=3, waiting=0) >= 100_000
    assert poll_pending_tokens(harness, 3, running=3, waiting=0) < 1000


def test_long_prefill_that_fills_the_kv_cache_is_kept_despite_a_stale_running_count():
    harness = SchedulerHarness(1)
    poll_pending_tokens(harness, 0, running=0, waiting=0, kv_usage=0.0)
    harness.dispatch_request(generate_prompt(9, 400_000))
    assert poll_pending_tokens(harness, 0, running=0, waiting=0, kv_usage=0.1) == 100_000
    assert poll_pending_tokens(harness, 0, running=0, waiting=0, kv_usage=0.1) == 0


def test_kv_growth_of_a_decoding_stream_does_not_keep_an_absent_prefill():
    harness = SchedulerHarness(1)
    harness.dispatch_request().report_first_token()
    poll_pending_tokens(harness, 1, running=1, waiting=0, kv_usage=0.1)
    harness.dispatch_request(generate_prompt(9, 400_000))
    assert poll_pending_tokens(harness, 1, running=1, waiting=0, kv_usage=0.1005) == 0


def test_slow_engine_is_learned_from_one_tenant_if_its_polls_agree():
    harness = SchedulerHarness(2)
    for number in range(40):
        run_request(harness, "ab"[number // 2 % 2], number, pod_index=number % 2)
    harness.apply_metrics(0, tpot=SumAndCount(10, 100))
    for number in range(100, 140):
        run_request(harness, "a", number, prefill=1.0, decode=5.0, pod_index=0)
        run_request(harness, "a", -number, pod_index=1)
    assert harness.engines[0].decode_latency.ratio > 2 * harness.engines[1].decode_latency.ratio


async def test_bodies_of_one_tenant_do_not_stop_anothers_continuation(routers, engines, tmp_path):
    pods = await engines.start_pods(2, step=0.01)
    route = with_annotations(build_model_route("demo"), continue_streams="true")
    router = await routers.start(
        *build_backend_manifests("demo", *pods), route, config=build_config(tmp_path), **BUDGET
    )
    for pod in pods:
        pod.inject_fault(Hang(), marker=b"hold")
        pod.inject_fault(Reset(after_events=4), times=1, marker=b"Continue")
    pending = [
        asyncio.create_task(router.send_chat(headers=HOSTILE, hold="x" * 49_000)) for _ in range(5)
    ]
    await wait_until(lambda: sum(pod.open_request_count for pod in pods) == len(pending))
    response = await router.send_chat(
        content="Continue", stream=True, headers=VICTIM, max_tokens=20
    )
    assert response.events[-1] == "[DONE]"
    for task in pending:
        task.cancel()
