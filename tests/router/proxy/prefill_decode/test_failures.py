"""The prefill or decode request can fail, hang or be cancelled. The other must not leak."""

import asyncio

import pytest

from testkit.engine import ErrorStatus, Hang, Reset
from testkit.wait import wait_until

BOTH_ORDERS = pytest.mark.parametrize("flow", ["nixl", "sglang"])
BOTH_ROLES = pytest.mark.parametrize("role", ["prefill", "decode"])
NO_RETRY = {"retry": {"attempts": 0}}
ONE_RETRY = {"retry": {"attempts": 1, "retryInterval": "0s"}}


async def wait_until_idle(pair):
    await wait_until(lambda: pair.open_requests == 0)
    await pair.router.wait_until_idle()
    assert not any(engine.load.local_request_count for engine in pair.router.app.fleet.engines)


@pytest.mark.parametrize("stream", [False, True])
async def test_prefill_400_is_relayed_and_cancels_waiting_decode(deploy, stream):
    pair = await deploy("sglang")
    pair.prefill.inject_fault(Hang(then=ErrorStatus(400)))
    task = asyncio.create_task(pair.router.send_chat(stream=stream))
    await wait_until(lambda: pair.open_requests == 2)
    pair.prefill.release_hung_requests()

    response = await task
    assert (response.status, response.json["code"]) == (400, 400)
    await wait_until_idle(pair)
    assert [request.cancelled for request in pair.decode.requests] == [True]
    assert len(pair.prefill.requests) == 1
    (line,) = await pair.router.read_access_log()
    assert line["upstream_status_code"] == 400
    assert line["selected_pod"].endswith(pair.prefill.options.name)


async def test_decode_400_is_relayed_and_cancels_waiting_prefill(deploy):
    pair = await deploy("sglang", max_model_len=100)
    pair.decode.inject_fault(Hang())
    task = asyncio.create_task(pair.router.send_chat(max_tokens=200))
    await wait_until(lambda: pair.open_requests == 2)
    pair.decode.release_hung_requests()

    response = await task
    assert response.status == 400
    assert "maximum context length" in response.json["message"]
    await wait_until_idle(pair)
    assert [request.cancelled for request in pair.prefill.requests] == [True]


async def test_rejected_prefill_skips_decode_and_ejects_no_engine(deploy):
    pair = await deploy("nixl", groups=["ppd"])
    for engine in pair.prefills:
        engine.inject_fault(ErrorStatus(400, "too long"))
    for _ in range(8):
        response = await pair.router.send_chat()
        assert (response.status, response.error["message"]) == (400, "too long")
    assert sum(len(engine.requests) for engine in pair.prefills) == 8
    assert not pair.decode.requests
    assert await pair.router.get_metric("inferlane_ejections_total") == 0
    metric_name = "kthena_router_request_prefill_duration_seconds_count"
    assert await pair.router.get_metric(metric_name, status_code="500") == 8


@pytest.mark.parametrize("flow", ["nixl", "mooncake", "sglang"])
@BOTH_ROLES
@pytest.mark.parametrize("fault", [ErrorStatus(503), Reset()], ids=["503", "reset"])
async def test_failed_phase_is_retried_in_another_group(deploy, flow, role, fault):
    pair = await deploy(flow, groups=["pd", "pd"], spec={"trafficPolicy": ONE_RETRY})
    faulty = getattr(pair, role)
    faulty.inject_fault(fault)
    for number in range(200):
        response = await pair.router.send_chat(content=f"{number} " * 500, stream=True)
        assert response.events[-1] == "[DONE]"
        assert response.events[-2]["system_fingerprint"] == pair.decodes[1].options.name
        if faulty.requests:
            break
    assert await pair.router.get_metric("inferlane_retries_total") == 1
    await wait_until_idle(pair)


@BOTH_ORDERS
async def test_retry_uses_new_transfer(deploy, flow):
    pair = await deploy(flow)
    pair.decode.inject_fault(ErrorStatus(500), times=1)
    assert (await pair.router.send_chat()).status == 200
    first, second = (request.json for request in pair.decode.requests)
    assert first != second


@BOTH_ORDERS
@BOTH_ROLES
async def test_last_engine_response_is_relayed_when_attempts_are_exhausted(deploy, flow, role):
    pair = await deploy(flow)
    getattr(pair, role).inject_fault(ErrorStatus(503, "overloaded"))
    response = await pair.router.send_chat()
    assert response.status == 503
    assert b"overloaded" in response.body
    assert len(getattr(pair, role).requests) == 3
    await wait_until_idle(pair)


@BOTH_ORDERS
@BOTH_ROLES
async def test_hanging_phase_times_out(deploy, flow, role):
    pair = await deploy(flow, spec={"trafficPolicy": {"timeout": "200ms", **NO_RETRY}})
    getattr(pair, role).inject_fault(Hang())
    assert (await pair.router.send_chat(stream=True)).status == 504
    await wait_until_idle(pair)


@BOTH_ROLES
async def test_timeout_of_concurrent_phases_is_retried_on_two_other_pods(deploy, role):
    policy = {"timeout": "1s", **ONE_RETRY}
    pair = await deploy("sglang", groups=["ppdd"], spec={"trafficPolicy": policy})
    for engine in getattr(pair, f"{role}s"):
        engine.inject_fault(Hang(), times=1)
    task = asyncio.create_task(pair.router.send_chat())
    await wait_until(lambda: pair.open_requests == 2)
    for engine in pair.pods:
        if not engine.requests:
            engine.clear_faults()
    assert (await task).status == 200
    assert [len(engine.requests) for engine in pair.pods] == [1, 1, 1, 1]


@BOTH_ORDERS
async def test_timeout_does_not_apply_to_started_stream(deploy, flow):
    policy = {"timeout": "500ms"}
    pair = await deploy(flow, step=0.1, spec={"trafficPolicy": policy})
    assert (await pair.router.send_chat(stream=True, max_tokens=8)).events[-1] == "[DONE]"


@BOTH_ORDERS
@BOTH_ROLES
async def test_client_disconnect_cancels_prefill_and_decode(deploy, flow, role):
    pair = await deploy(flow)
    getattr(pair, role).inject_fault(Hang())
    task = asyncio.create_task(pair.router.send_chat(stream=True))
    open_count = 2 if flow == "sglang" else 1
    await wait_until(lambda: getattr(pair, role).requests and pair.open_requests == open_count)
    task.cancel()
    await wait_until_idle(pair)
    cancelled = [r for engine in pair.pods for r in engine.requests if r.cancelled]
    assert len(cancelled) == open_count
    assert (await pair.router.read_access_log())[0]["status_code"] == 499


@BOTH_ORDERS
async def test_prefill_pod_is_released_while_decode_streams(deploy, flow):
    pair = await deploy(flow)
    pair.decode.inject_fault(Hang(after_events=2))
    async with pair.router.open_stream() as stream:
        await stream.content.readuntil(b"\n\n")

        async def has_one_upstream_request():
            return await pair.router.get_metric("kthena_router_active_upstream_requests") == 1

        await wait_until(has_one_upstream_request)
        await pair.prefill.kill()
        pair.decode.release_hung_requests()
        assert (await stream.content.read()).endswith(b"data: [DONE]\n\n")


@BOTH_ORDERS
async def test_decode_failure_after_first_event_is_not_retried(deploy, flow):
    pair = await deploy(flow)
    pair.decode.inject_fault(Reset(after_events=2), times=1)
    response = await pair.router.send_chat(stream=True)
    assert response.events[-1]["error"]["code"] == "stream_interrupted"
    assert len(pair.prefill.requests) == 1
    await wait_until_idle(pair)


async def test_decode_pod_crash_is_detected_before_prefill_ends(deploy):
    pair = await deploy("sglang", spec={"trafficPolicy": NO_RETRY})
    pair.prefill.inject_fault(Hang())
    task = asyncio.create_task(pair.router.send_chat(stream=True))
    await wait_until(lambda: pair.open_requests == 2)
    await pair.decode.kill()
    assert (await task).status == 502
    await wait_until_idle(pair)


@BOTH_ROLES
async def test_pod_deleted_during_prefill_fails_no_request(deploy, role):
    pair = await deploy("nixl", groups=["pd", "pd"])
    for engine in pair.prefills:
        engine.inject_fault(Hang())
    task = asyncio.create_task(pair.router.send_chat())
    await wait_until(lambda: pair.open_requests == 1)
    group = 0 if pair.prefill.requests else 1
    await pair.router.delete(pair.pods[getattr(pair, f"{role}s")[group]])
    for engine in pair.prefills:
        engine.clear_faults()
    # A draining prefill pod still transfers. Without its decode pod, the other group retries.
    served_by = pair.decodes[group if role == "prefill" else 1 - group]
    assert (await task).json["system_fingerprint"] == served_by.options.name
