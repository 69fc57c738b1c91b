"""The access log and per-pod metrics show a request's latency breakdown and which pod failed."""

import asyncio
import re

import pytest

from testkit.disaggregated import deploy_disaggregated
from testkit.engine import ErrorStatus, Hang, Reset
from testkit.router import build_backend_manifests
from testkit.wait import wait_until
from testkit.wire import build_sized_response, build_write_script, run_scripted_engine

DELAY_MS = 60
LONG_PROMPT = "word " * 200
OPTIONAL_FIELDS = {"queued_ms", "first_token_ms", "cached_tokens", "prefill_pod"}


async def get_metric_by_pod(router, name):
    samples = [s for s in await router.get_samples() if s.name == f"inferlane_pod_{name}"]
    assert {s.labels["model_server"] for s in samples} <= {"default/demo"}
    return {s.labels["engine_pod"].removeprefix("default/"): s.value for s in samples}


async def sleep_past_delay():
    await asyncio.sleep(DELAY_MS / 1000 + 0.005)


async def test_log_distinguishes_slow_prefill_slow_decode_and_queueing(routers, engines):
    engine = await engines.start()
    config = {"queue": {"enabled": True, "maxInFlightPerPod": 1}}
    router = await routers.start(*build_backend_manifests("demo", engine), config=config)

    engine.inject_fault(ErrorStatus(503), times=1)
    engine.inject_fault(Hang(), times=1)
    slow_prefill = asyncio.create_task(router.send_chat(stream=True))
    await wait_until(lambda: len(engine.requests) == 2)
    await sleep_past_delay()
    engine.release_hung_requests()
    await slow_prefill

    engine.inject_fault(Hang(after_events=3), times=1)
    async with router.open_stream() as slow_decode:
        waiting = asyncio.create_task(router.send_chat(stream=True))
        await wait_until(lambda: router.get_metric("inferlane_waiting_requests"))
        await wait_until(lambda: engine.requests[-1].events_sent == 3)
        await sleep_past_delay()
        engine.release_hung_requests()
        await slow_decode.read()
    await waiting

    prefill, decode, waited = await router.read_access_log(3)
    assert prefill["upstream_attempts"] == 2
    assert prefill["first_token_ms"] - prefill["queued_ms"] >= DELAY_MS
    assert decode["duration_total"] - decode["first_token_ms"] >= DELAY_MS
    assert waited["first_token_ms"] >= waited["queued_ms"] >= DELAY_MS


async def test_queue_timeout_logs_queued_time(routers, engines):
    engine = await engines.start()
    config = {"queue": {"enabled": True, "maxInFlightPerPod": 1, "maxWait": f"{DELAY_MS}ms"}}
    router = await routers.start(*build_backend_manifests("demo", engine), config=config)
    engine.inject_fault(Hang(after_events=3))
    async with router.open_stream():
        assert (await router.send_chat(stream=True)).status == 503
        [rejected] = await router.read_access_log()
    assert rejected.keys() & OPTIONAL_FIELDS == {"queued_ms"}
    assert rejected["queued_ms"] >= DELAY_MS


async def test_unknown_fields_are_omitted(routers):
    async with run_scripted_engine(
        build_write_script(build_sized_response(b'{"usage":{"prompt_tokens":5}}'))
    ) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        await router.send_chat()
        await router.send_chat("unrouted")
        unary, unrouted = await router.read_access_log(2)
    assert (unary["input_tokens"], unary.keys() & OPTIONAL_FIELDS) == (5, {"queued_ms"})
    assert not unrouted.keys() & OPTIONAL_FIELDS
    assert await get_metric_by_pod(router, "requests_total") == {"demo-0": 1}
    for name in ("cached_tokens_total", "input_tokens_total", "time_to_first_token_seconds_count"):
        assert not await get_metric_by_pod(router, name)


@pytest.mark.parametrize("flow", ["nixl", "sglang"])
async def test_retried_pair_logs_successful_prefill_pod(routers, engines, flow):
    text = {"environment": {"ACCESS_LOG_FORMAT": "text"}}
    pair = await deploy_disaggregated(engines, routers, flow, ["ppd"], settings=text)
    for prefill in pair.prefills:
        prefill.inject_fault(Hang(then=ErrorStatus(500)), times=1)
    response = asyncio.create_task(pair.router.send_chat(stream=True))
    [failing] = await wait_until(lambda: [p for p in pair.prefills if p.requests])
    for prefill in pair.prefills:
        prefill.clear_faults()
    assert (await response).status == 200
    failed_pod, serving_pod = (
        p.options.name for p in sorted(pair.prefills, key=lambda p: p is not failing)
    )
    [line] = await pair.router.read_access_log_lines()
    added = rf"prefill_pod={serving_pod} queued=\d+ms first_token=\d+ms( cached=0)?"
    assert re.search(rf" selected_pod=decode-3 .* {added} tokens=\S+ timings=\S+$", line)
    assert await get_metric_by_pod(pair.router, "failures_total") == {
        failed_pod: 1,
        serving_pod: 0,
        "decode-3": 0,
    }


async def test_pair_logs_prefill_pods_cached_tokens(routers, engines):
    pair = await deploy_disaggregated(engines, routers, "nixl")
    pair.decode.inject_fault(
        ErrorStatus(400), times=1
    )  # So only the prefill pod caches the prompt.
    await pair.router.send_chat(content=LONG_PROMPT)
    response = await pair.router.send_chat(content=LONG_PROMPT)
    _, line = await pair.router.read_access_log(2)
    assert response.json["usage"]["prompt_tokens_details"]["cached_tokens"] == line["cached_tokens"]
    assert line["prefill_pod"] == "prefill-1"
    assert line["cached_tokens"] > line["input_tokens"] / 2
    assert await get_metric_by_pod(pair.router, "cached_tokens_total") == {
        "prefill-1": line["cached_tokens"]
    }
    assert await get_metric_by_pod(pair.router, "time_to_first_token_seconds_count") == {
        "prefill-1": 2
    }


async def test_failures_count_per_pod_and_series_are_removed_with_pod(routers, engines):
    first, second = await engines.start_pods(2)
    pod, other, *rest = build_backend_manifests("demo", first, second)
    router = await routers.start(pod, *rest)
    first.inject_fault(ErrorStatus(503), times=1)
    await router.send_chat(content=LONG_PROMPT, stream=True)
    await router.send_chat(content=LONG_PROMPT)
    first.inject_fault(ErrorStatus(400), times=1)
    await router.send_chat()
    first.inject_fault(Reset(after_events=3), times=1)
    await router.send_chat(stream=True)
    first.inject_fault(Hang(after_events=3), times=1)
    async with router.open_stream():
        await router.apply(other)
    cold, warm, *_ = await router.read_access_log(5)

    assert await get_metric_by_pod(router, "requests_total") == {"demo-0": 6, "demo-1": 0}
    assert await get_metric_by_pod(router, "failures_total") == {"demo-0": 2, "demo-1": 0}
    assert await get_metric_by_pod(router, "time_to_first_token_seconds_count") == {"demo-0": 3}
    assert await get_metric_by_pod(router, "input_tokens_total") == {
        "demo-0": 2 * cold["input_tokens"]
    }
    assert await get_metric_by_pod(router, "cached_tokens_total") == {
        "demo-0": warm["cached_tokens"]
    }
    assert warm["cached_tokens"] > cold["cached_tokens"] == 0

    await router.delete(pod)
    second.inject_fault(Hang(after_events=3))
    # It ends after its pod is deleted, and must not recreate series.
    async with router.open_stream():
        await router.delete(other)
    await router.read_access_log(6)
    assert not [sample for sample in await router.get_samples() if "engine_pod" in sample.labels]


async def test_disabled_pod_metrics_export_no_series(routers, engines):
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()), pod_metrics=False
    )
    assert (await router.send_chat(stream=True)).status == 200
    assert not [sample for sample in await router.get_samples() if "_pod_" in sample.name]
