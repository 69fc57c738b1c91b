"""Requests move off stalled engines, and stay on engines that are only slow.

The engines, the polls and the watchdog all run `SPEED` times faster than real time.
"""

import asyncio

import pytest

from router.engines.sources import scrape
from router.simulator import engine as simulator
from router.simulator.options import Hardware
from testkit.disaggregated import deploy_disaggregated
from testkit.engine import ErrorStatus, Hang
from testkit.manifests import with_annotations
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wait import wait_until
from testkit.wire import build_sized_response, run_scripted_engine

pytestmark = pytest.mark.compiled_only

SPEED = 30
MOVES, EJECTIONS = "inferlane_moves_total", "inferlane_ejections_total"


@pytest.fixture
def start_router(routers):
    def start_router(*documents):
        polls = {"METRICS_SCRAPE_INTERVAL": f"{1000 // SPEED}ms"}
        return routers.start(*documents, environment=polls, watchdog_timeout_divisor=SPEED)

    return start_router


async def send_burst(router, count=6, **fields):
    return await asyncio.gather(*(router.send_chat(content=f"{n}", **fields) for n in range(count)))


async def close_port(engine):
    """Close the port, like a server that finishes its requests after SIGTERM."""
    await engine.set_failure("sigterm")
    engine.inference.set_failure(None)


def is_complete(response):
    return response.status == 200 and b'"error"' not in response.body


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("flavor", "policy"),
    [("vllm", None), ("sglang", None), ("vllm", {"timeout": "400ms"})],
    ids=str,
)
async def test_requests_move_off_hung_pod_and_it_is_ejected(
    start_router, engines, flavor, policy, stream
):
    hung, _ = pods = await engines.start_pods(2, flavor=flavor)
    await hung.set_failure("wedge")
    router = await start_router(*build_backend_manifests("demo", *pods, trafficPolicy=policy))
    while not await router.get_metric(EJECTIONS):
        assert all(map(is_complete, await send_burst(router, stream=stream)))
    await wait_until(lambda: hung.open_request_count == 0)
    await router.wait_until_idle()


async def test_hang_is_detected_although_clients_disconnect_before_stall_timeout(
    start_router, engines
):
    hung, _ = pods = await engines.start_pods(2)
    await hung.set_failure("wedge")
    router = await start_router(*build_backend_manifests("demo", *pods))

    async def is_ejected():
        chats = [asyncio.create_task(router.send_chat(stream=True)) for _ in range(4)]
        await asyncio.wait(chats, timeout=8 / SPEED)
        for chat in chats:
            chat.cancel()
        return await router.get_metric(EJECTIONS)

    assert await wait_until(is_ejected)


async def test_request_moves_from_only_pod_to_standby(start_router, engines):
    hung, spare = await engines.start(), await engines.start(name="spare", model="spare")
    await hung.set_failure("wedge")
    *documents, route = build_backend_manifests("demo", hung)
    standby = build_backend_manifests("spare", spare, model="spare")
    router = await start_router(*documents, *standby, with_annotations(route, fallback="spare"))
    assert (await router.send_chat(stream=True)).events[1]["model"] == "spare"


async def test_request_without_alternative_waits_for_its_pod(start_router, engines):
    engine = await engines.start()
    await engine.set_failure("wedge")
    router = await start_router(*build_backend_manifests("demo", engine))
    response = asyncio.create_task(router.send_chat(stream=True))

    async def is_stall_reported():
        return "no token for any request" in (await router.run_command("status")).output

    await wait_until(is_stall_reported)
    await engine.set_failure(None)
    assert (is_complete(await response), len(engine.requests)) == (True, 1)


@pytest.mark.parametrize(("rate", "learned"), [(8000, True), (500, True), (500, False)])
async def test_60_second_prefill_and_requests_behind_it_are_not_moved(
    start_router, engines, rate, learned
):
    hardware = Hardware(prefill_tokens_per_second=rate)
    pods = await engines.start_pods(2, hardware=hardware, speed=SPEED)
    router = await start_router(*build_backend_manifests("demo", *pods))
    for number in range(4 * learned):
        await router.send_chat(content=f"{number}" * rate * number, stream=True)
    long_requests = asyncio.gather(
        *(router.send_chat(content=f"{t}.. " * 60 * rate, stream=True) for t in "ab")
    )
    await wait_until(lambda: long_requests.done() or all(pod.open_request_count for pod in pods))
    responses = await send_burst(router, stream=True) + await long_requests
    assert all(map(is_complete, responses))
    assert (await router.get_metric(MOVES), await router.get_metric(EJECTIONS)) == (0, 0)


async def test_request_behind_untracked_long_prefill_is_not_moved(start_router, engines):
    hardware = Hardware(prefill_tokens_per_second=500, prefill_chunk_tokens=256)
    pods = await engines.start_pods(2, hardware=hardware, speed=SPEED)
    router = await start_router(*build_backend_manifests("demo", *pods))
    body = build_chat_body(content="a" * 4 * 60 * 500, stream=True)
    direct = [await router.session.post(pod.url + CHAT, json=body) for pod in pods]
    assert all(map(is_complete, await send_burst(router, stream=True)))
    assert (await router.get_metric(MOVES), await router.get_metric(EJECTIONS)) == (0, 0)
    for response in direct:
        response.close()


@pytest.mark.parametrize(("flavor", "metrics"), [("vllm", True), ("sglang", True), ("vllm", False)])
async def test_long_unary_response_is_not_moved(
    start_router, engines, monkeypatch, flavor, metrics
):
    if not metrics:
        monkeypatch.setattr(simulator, "render_metrics", lambda *_: "")
    pods = await engines.start_pods(2, step=0.1, speed=SPEED, flavor=flavor)
    router = await start_router(*build_backend_manifests("demo", *pods))
    assert is_complete(await router.send_chat(max_tokens=600))
    assert sum(len(pod.requests) for pod in pods) == 1


async def test_timeout_covers_unary_response_that_stalls_after_headers(start_router):
    async def send_headers_only(writer):
        writer.write(build_sized_response(b'{"choices":[]}')[:-5])
        return True

    async with run_scripted_engine(send_headers_only) as engine:
        router = await start_router(
            *build_backend_manifests("demo", engine, trafficPolicy={"timeout": "200ms"})
        )
        assert ((await router.send_chat()).status, len(engine.request_heads)) == (504, 3)


async def test_after_sigterm_requests_move_and_streams_end_with_error(routers, engines):
    terminating, remaining = await engines.start_pods(2)
    terminating_pod, remaining_pod, *rest = build_backend_manifests("demo", terminating, remaining)
    polls = {"METRICS_SCRAPE_INTERVAL": "50ms"}
    router = await routers.start(
        terminating_pod, *rest, environment=polls, watchdog_timeout_divisor=4
    )
    terminating.inject_fault(Hang(after_events=3), times=1)
    terminating.inject_fault(Hang())
    async with router.open_stream() as stream:
        waiting = asyncio.gather(router.send_chat(), router.send_chat(stream=True))
        await wait_until(lambda: terminating.open_request_count == 3)
        await router.apply(remaining_pod)
        await terminating.set_failure("sigterm")
        assert all(map(is_complete, await waiting))
        assert b"stream interrupted: port closed" in await stream.read()
    assert await router.get_metric(MOVES, reason="port_closed") == 2


async def test_stream_behind_closed_port_finishes(start_router, engines):
    draining, other = await engines.start_pods(2, step=0.1, speed=SPEED)
    draining_pod, other_pod, *rest = build_backend_manifests("demo", draining, other)
    router = await start_router(draining_pod, *rest)
    responses = asyncio.gather(router.send_chat(stream=True, max_tokens=300))
    await wait_until(lambda: draining.requests)
    await router.apply(other_pod)
    await close_port(draining)
    assert all(map(is_complete, await responses))
    assert not other.requests


async def test_unary_request_without_alternative_finishes_behind_closed_port(start_router, engines):
    engine = await engines.start(step=0.1, speed=SPEED)
    router = await start_router(*build_backend_manifests("demo", engine))
    response = asyncio.create_task(router.send_chat(max_tokens=300))
    await wait_until(lambda: engine.requests)
    await close_port(engine)
    assert is_complete(await response)


@pytest.mark.parametrize("standby", [False, True])
async def test_request_returns_from_hung_pod_to_pod_that_failed_it_once(
    start_router, engines, standby
):
    flaky, hung = await engines.start_pods(2)
    await hung.set_failure("wedge")
    flaky.inject_fault(ErrorStatus(503), times=1)
    *documents, route = build_backend_manifests("demo", *([flaky] if standby else [flaky, hung]))
    spare = build_backend_manifests("spare", hung)[:-1] if standby else ()
    router = await start_router(*documents, *spare, with_annotations(route, fallback="spare"))
    assert all(map(is_complete, await send_burst(router, 2, stream=True)))


async def test_request_on_hung_pod_gets_504_without_retries(start_router, engines):
    hung, _ = pods = await engines.start_pods(2)
    await hung.set_failure("wedge")
    router = await start_router(
        *build_backend_manifests("demo", *pods, trafficPolicy={"retry": {"attempts": 0}})
    )
    assert {response.status for response in await send_burst(router, stream=True)} == {200, 504}


async def test_unary_requests_move_off_frozen_pod(start_router, engines, monkeypatch):
    monkeypatch.setattr(scrape, "_TIMEOUT", 0.3)
    frozen, _ = pods = await engines.start_pods(2)
    router = await start_router(*build_backend_manifests("demo", *pods))
    await wait_until(
        lambda: all(
            engine.metrics.latest.processed_tokens == 0 for engine in router.app.fleet.engines
        )
    )
    frozen.inject_fault(Hang(), polls=True)
    assert all(map(is_complete, await send_burst(router)))
    assert await router.get_metric(MOVES) == len(frozen.requests) > 0


@pytest.mark.parametrize("groups", [("pdd",), ("pd", "pd"), ("ppdd",)], ids=str)
async def test_requests_move_off_hung_decode_pod_that_blocks_its_prefill(routers, engines, groups):
    pairs = await deploy_disaggregated(
        engines, routers, "sglang", groups, settings={"watchdog_timeout_divisor": SPEED}
    )
    pairs.decode.inject_fault(Hang(), polls=True)
    assert all(map(is_complete, await send_burst(pairs.router, stream=True)))
    [hung] = [e for e in pairs.router.app.fleet.engines if e.endpoint.host == pairs.decode.host]
    assert hung.is_ejected


async def test_streams_behind_long_unary_prefill_are_not_moved(start_router, engines, monkeypatch):
    monkeypatch.setattr(simulator, "render_metrics", lambda *_: "")
    hardware = Hardware(prefill_tokens_per_second=500)
    pods = await engines.start_pods(2, hardware=hardware, speed=SPEED)
    router = await start_router(*build_backend_manifests("demo", *pods))
    long_requests = asyncio.gather(*(router.send_chat(content=f"{t}.. " * 40 * 500) for t in "ab"))
    await wait_until(lambda: long_requests.done() or all(pod.open_request_count for pod in pods))
    assert all(map(is_complete, await send_burst(router, stream=True) + await long_requests))
    assert await router.get_metric(EJECTIONS) == 0
