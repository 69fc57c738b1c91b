"""Retries, timeouts, the retry budget and ejection."""

import asyncio
import time
from contextlib import nullcontext

import aiohttp
import pytest

from testkit.engine import ErrorStatus, Hang, Reset
from testkit.manifests import build_model_route
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wait import wait_until
from testkit.wire import (
    SSE_HEAD,
    build_sized_response,
    build_write_script,
    encode_chunk,
    run_scripted_engine,
)

pytestmark = pytest.mark.compiled_only

EJECTED = "inferlane_ejected_pods"


async def send_burst(router, count):
    """Send concurrent requests with distinct prompts, and return their statuses."""
    responses = (router.send_chat(content=f"{time.monotonic()} {n}") for n in range(count))
    return {response.status for response in await asyncio.gather(*responses)}


async def send_until_tried(router, engine, times=1):
    async def has_been_tried():
        assert await send_burst(router, 4) == {200}
        return len(engine.requests) >= times

    await wait_until(has_been_tried)


async def test_400_is_relayed_after_one_attempt_and_ejects_no_pod(routers, engines):
    pods = await engines.start_pods(2)
    for pod in pods:
        pod.inject_fault(ErrorStatus(400, "too long", {"X-Why": "length"}))
    router = await routers.start(*build_backend_manifests("demo", *pods))
    for _ in range(20):
        response = await router.send_chat()
        assert (response.status, response.error["message"]) == (400, "too long")
    assert response.headers["X-Why"] == "length"
    assert sum(len(pod.requests) for pod in pods) == 20
    assert await router.get_metric("inferlane_ejections_total") == 0


@pytest.fixture
def router_key_options(tmp_path):
    """Options with which the router replaces the client's key with its own."""
    (tmp_path / "keys.yaml").write_text("keys: [{tenant: a, key: sk-a}]")
    config = {"auth": {"apiKeysFile": str(tmp_path / "keys.yaml")}}
    return {
        "config": config,
        "environment": {"ENGINE_API_KEY": "new"},
        "base_ejection_seconds": 600.0,
    }


async def test_pod_that_rejects_router_key_is_skipped_and_ejected(
    routers, engines, router_key_options
):
    failing = await engines.start(api_key="old")
    healthy = await engines.start("127.0.0.2", failing.port, api_key="new")
    router = await routers.start(
        *build_backend_manifests("demo", failing, healthy), **router_key_options
    )

    async def is_ejected():
        response = await router.send_chat(
            content=f"{time.monotonic()}", headers={"X-Api-Key": "sk-a"}
        )
        assert response.status == 200
        return await router.get_metric(EJECTED)

    await wait_until(is_ejected)
    assert await router.get_metric("inferlane_retries_total", reason="401") == len(failing.requests)


async def test_key_that_every_pod_rejects_ejects_no_pod(routers, engines, router_key_options):
    pods = await engines.start_pods(2, api_key="old")
    router = await routers.start(*build_backend_manifests("demo", *pods), **router_key_options)
    for _ in range(8):
        assert (await router.send_chat(headers={"X-Api-Key": "sk-a"})).status == 401
    assert await router.get_metric("inferlane_ejections_total") == 0


async def test_client_key_that_one_pod_rejects_ejects_no_pod(routers, engines):
    renewed = await engines.start(api_key="new")
    other = await engines.start("127.0.0.2", renewed.port, api_key="old")
    router = await routers.start(*build_backend_manifests("demo", renewed, other))
    statuses = []

    async def has_five_rejections():
        key = {"Authorization": "Bearer old"}
        response = await router.send_chat(content=f"{len(statuses)}", headers=key)
        statuses.append(response.status)
        return statuses.count(401) == 5

    await wait_until(has_five_rejections)
    assert len(renewed.requests) == 5
    assert await router.get_metric("inferlane_ejections_total") == 0


@pytest.mark.parametrize(
    "fault", [ErrorStatus(429), ErrorStatus(500), ErrorStatus(503), Reset(), Hang()], ids=str
)
async def test_failure_before_first_byte_is_retried_on_another_pod(routers, engines, fault):
    failing, healthy = await engines.start_pods(2)
    failing.inject_fault(fault, polls=True)
    router = await routers.start(
        *build_backend_manifests("demo", failing, healthy, trafficPolicy={"timeout": "500ms"})
    )
    await send_until_tried(router, failing)
    served = {request.headers["X-Request-Id"] for request in healthy.requests}
    assert {request.headers["X-Request-Id"] for request in failing.requests} <= served
    assert await router.get_metric("inferlane_retries_total") >= 1
    await router.wait_until_idle()


@pytest.mark.parametrize(
    ("retry", "attempts"), [(None, 3), ({"attempts": 0}, 1), ({"attempts": 4}, 5)]
)
async def test_last_response_is_relayed_when_attempts_are_exhausted(
    routers, engines, retry, attempts
):
    engine = await engines.start()
    engine.inject_fault(ErrorStatus(500, "first"), times=attempts - 1)
    engine.inject_fault(ErrorStatus(429, "last", {"Retry-After": "7"}))
    router = await routers.start(
        *build_backend_manifests("demo", engine, trafficPolicy={"retry": retry})
    )
    response = await router.send_chat()
    assert (response.status, response.error["message"]) == (429, "last")
    assert (response.headers["Retry-After"], len(engine.requests)) == ("7", attempts)
    await router.wait_until_idle()


async def test_unreachable_pods_return_502(routers, engines):
    engine = await engines.start()
    await engine.kill()
    router = await routers.start(*build_backend_manifests("demo", engine))
    response = await router.send_chat()
    assert response.status == 502
    assert "Connection refused" in response.error["message"]
    assert engine.host not in response.error["message"]


async def test_hung_pod_returns_504_and_is_cancelled(routers, engines):
    engine = await engines.start()
    engine.inject_fault(Hang(), polls=True)
    router = await routers.start(
        *build_backend_manifests("demo", engine, trafficPolicy={"timeout": "100ms"})
    )
    assert (await router.send_chat()).status == 504
    await wait_until(lambda: engine.requests and all(r.cancelled for r in engine.requests))
    await router.wait_until_idle()


@pytest.mark.parametrize(("end", "is_complete"), [(b'"}', True), (b"", False)])
async def test_large_response_times_out_for_stalled_engine_but_not_slow_client(
    routers, end, is_complete
):
    start = b'{"data":"' + b"x" * (30 << 20)

    async def respond(writer):
        writer.write(build_sized_response(start + b'"}')[:-2] + end)
        return True

    async with run_scripted_engine(respond) as engine:
        router = await routers.start(
            *build_backend_manifests("demo", engine, trafficPolicy={"timeout": "500ms"})
        )
        async with router.session.post(router.url + CHAT, json=build_chat_body()) as response:
            await asyncio.sleep(0.7)
            with nullcontext() if is_complete else pytest.raises(aiohttp.ClientPayloadError):
                assert await response.read() == start + end


async def test_404_for_unknown_adapter_does_not_spend_retry_budget(routers, engines):
    pods = await engines.start_pods(4)
    *documents, _ = build_backend_manifests("demo", *pods)
    router = await routers.start(*documents, build_model_route("demo", loraAdapters=["sql"]))
    assert {(await router.send_chat("sql")).status for _ in range(60)} == {404}
    assert sum(len(pod.requests) for pod in pods) < 70
    assert await router.get_metric("inferlane_retries_denied_total") == 0


async def test_one_dead_pod_fails_no_request_in_a_burst(routers, engines):
    dead, alive = await engines.start_pods(2)
    await dead.kill()
    router = await routers.start(*build_backend_manifests("demo", dead, alive), connect_timeout=60)
    assert await send_burst(router, 400) == {200}


async def test_retry_budget_stops_retry_storm_and_refills(routers, engines):
    engine = await engines.start()
    engine.inject_fault(ErrorStatus(503))
    router = await routers.start(*build_backend_manifests("demo", engine))
    for _ in range(200):
        await router.send_chat()
    assert 200 < len(engine.requests) <= 200 * 1.2 + 51
    assert await router.get_metric("inferlane_retries_denied_total") > 100
    engine.clear_faults()
    assert await send_burst(router, 10) == {200}
    engine.inject_fault(ErrorStatus(503), times=1)
    assert (await router.send_chat()).status == 200


async def test_failing_pod_is_ejected_probed_and_restored(routers, engines):
    failing, healthy = await engines.start_pods(2)
    failing.inject_fault(ErrorStatus(500), polls=True)
    router = await routers.start(
        *build_backend_manifests("demo", failing, healthy), base_ejection_seconds=0.01
    )
    await send_until_tried(router, failing, times=3)
    assert await router.get_metric(EJECTED) == 1
    request_count = len(failing.requests)
    await wait_until(lambda: sum(poll.path == "/health" for poll in failing.polls) >= 2)
    assert await send_burst(router, 20) == {200}
    assert len(failing.requests) == request_count
    failing.clear_faults()
    await send_until_tried(router, failing, times=request_count + 1)
    assert await router.get_metric(EJECTED) == 0


async def test_last_pod_is_never_ejected(routers, engines):
    pods = await engines.start_pods(2)
    for pod in pods:
        pod.inject_fault(Reset(), polls=True)
    router = await routers.start(*build_backend_manifests("demo", *pods))
    assert await send_burst(router, 10) == {502}
    assert await router.get_metric(EJECTED) == 1


async def test_prompt_that_fails_on_every_pod_ejects_none(routers, engines):
    pods = await engines.start_pods(3)
    for pod in pods:
        pod.inject_fault(ErrorStatus(500), marker=b"poison")
    router = await routers.start(*build_backend_manifests("demo", *pods))
    for _ in range(60):
        assert (await router.send_chat(content="poison")).status == 500
    assert await router.get_metric("inferlane_retries_denied_total") > 20
    assert await router.get_metric("inferlane_ejections_total") == 0


async def test_deleted_pod_is_no_longer_counted_as_ejected(routers, engines):
    failing, healthy = await engines.start_pods(2)
    failing.inject_fault(Reset(), polls=True)
    failing_pod, *_ = documents = build_backend_manifests("demo", failing, healthy)
    router = await routers.start(*documents, base_ejection_seconds=0.01)

    async def is_ejected():
        await send_burst(router, 4)
        return await router.get_metric(EJECTED)

    await wait_until(is_ejected)
    await router.delete(failing_pod)

    async def has_no_ejected_pod():
        return await router.get_metric(EJECTED) == 0

    await wait_until(has_no_ejected_pod)


@pytest.mark.parametrize(
    ("status", "relayed", "attempts"), [(999, 502, 3), (600, 502, 3), (501, 501, 1)]
)
async def test_invalid_status_becomes_502_and_501_is_relayed(routers, status, relayed, attempts):
    raw_response = b"HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}" % status
    async with run_scripted_engine(build_write_script(raw_response)) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        assert ((await router.send_chat()).status, len(engine.request_heads)) == (relayed, attempts)


@pytest.mark.parametrize(
    ("pods", "failing_count", "stream"), [(4, 3, False), (6, 3, False), (6, 3, True)]
)
async def test_several_failing_pods_fail_no_request(routers, engines, pods, failing_count, stream):
    started = await engines.start_pods(pods, step=0.01)
    for pod in started[:failing_count]:
        pod.inject_fault(ErrorStatus(500), polls=True)
    router = await routers.start(*build_backend_manifests("demo", *started))

    async def run_client(name):
        chats = (
            router.send_chat(content=f"{name} {n}", stream=stream, max_tokens=4) for n in range(8)
        )
        return {(await chat).status for chat in chats}

    assert await asyncio.gather(*map(run_client, range(16))) == [{200}] * 16
    assert await router.get_metric(EJECTED) == failing_count


async def test_request_is_tried_on_at_most_five_pods_by_default(routers, engines):
    pods = await engines.start_pods(7)
    for pod in pods:
        pod.inject_fault(ErrorStatus(500))
    assert (
        await (await routers.start(*build_backend_manifests("demo", *pods))).send_chat()
    ).status == 500
    assert sorted(len(pod.requests) for pod in pods) == [0, 0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("stream", [False, True])
async def test_abort_before_first_token_is_retried(routers, stream):
    async def respond(writer):
        reason = b"abort" if len(engine.request_heads) == 1 else b"stop"
        body = b'{"choices":[{"delta":{"content":""},"finish_reason":"%b"}]}' % reason
        events = SSE_HEAD + encode_chunk(b"data: %b\n\ndata: [DONE]\n\n" % body) + encode_chunk(b"")
        writer.write(events if stream else build_sized_response(body))
        return True

    async with run_scripted_engine(respond) as engine:
        response = await (await routers.start(*build_backend_manifests("demo", engine))).send_chat(
            stream=stream
        )
    assert (response.status, b"stop" in response.body, len(engine.request_heads)) == (200, True, 2)


@pytest.mark.parametrize("stream", [False, True])
async def test_response_that_quotes_an_abort_is_a_success(routers, stream):
    body = b'{"metadata":{"finish_reason":"abort"},"usage":{"input_tokens":3,"output_tokens":5}}'
    event = b'data: {"type":"response.completed","response":%b}\n\n' % body
    raw_response = (
        SSE_HEAD + encode_chunk(event) + encode_chunk(b"") if stream else build_sized_response(body)
    )
    async with run_scripted_engine(build_write_script(raw_response)) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        await router.post("/v1/responses", {"model": "demo", "input": "a", "stream": stream})
    [line] = await router.read_access_log()
    assert (len(engine.request_heads), line["output_tokens"], line.get("error")) == (1, 5, None)


ROLE = b'data: {"choices":[{"delta":{"role":"assistant"}}]}\n\n'


@pytest.mark.parametrize(
    ("stream", "invalid_response"),
    [
        (True, SSE_HEAD + encode_chunk(ROLE + b"data: [DONE]\n\n") + encode_chunk(b"")),
        (True, build_sized_response(b'{"error":{"message":"the core died","code":500}}')),
        (
            False,
            build_sized_response(b'{"object": "error", "message": "the core died", "code": 500}'),
        ),
        (False, build_sized_response(b"")),
    ],
    ids=["no token", "an error to a stream", "an error", "an empty body"],
)
async def test_200_without_valid_body_is_retried(routers, stream, invalid_response):
    async def respond(writer):
        writer.write(
            invalid_response
            if len(engine.request_heads) == 1
            else build_sized_response(b'{"error":{},"choices":[]}')
        )
        return True

    async with run_scripted_engine(respond) as engine:
        response = await (await routers.start(*build_backend_manifests("demo", engine))).send_chat(
            stream=stream
        )
    assert (response.json["choices"], len(engine.request_heads)) == ([], 2)
