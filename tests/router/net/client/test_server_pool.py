"""The effect of `trafficPolicy.connectionPool` on connections to engines."""

import asyncio

import pytest

from testkit.engine import Hang
from testkit.manifests import build_model_route, build_model_server
from testkit.router import build_backend_manifests
from testkit.wait import wait_until


def build_pool_policy(**limits):
    return {"trafficPolicy": {"connectionPool": limits}}


def count_open_connections(*pods):
    """Return the number of open connections that have carried a request."""
    used = {(pod.host, request.peer_port) for pod in pods for request in pod.requests}
    return sum(
        (pod.host, connection.transport.get_extra_info("peername")[1]) in used
        for pod in pods
        for connection in pod.runner.server.connections
        if connection.transport
    )


async def send_concurrent_requests(router, pods, count):
    for pod in pods:
        pod.inject_fault(Hang())
    responses = asyncio.gather(*(router.send_chat() for _ in range(count)))
    await wait_until(lambda: sum(pod.open_request_count for pod in pods) == count)
    for pod in pods:
        pod.clear_faults()
    assert {response.status for response in await responses} == {200}


async def test_connection_limit_blocks_requests_but_not_polls_or_other_servers(engines, routers):
    engine = await engines.start()
    other = (
        build_model_server("other", {"app": "demo"}, engine.port, model="demo"),
        build_model_route("other"),
    )
    documents = build_backend_manifests(
        "demo", engine, **build_pool_policy(maxConnectionsPerHost=2)
    )
    router = await routers.start(
        *documents, *other, environment={"METRICS_SCRAPE_INTERVAL": "20ms"}
    )
    engine.inject_fault(Hang(), times=2)
    tasks = [asyncio.create_task(router.send_chat()) for _ in range(6)]
    [pod] = router.app.fleet.engines
    await wait_until(lambda: pod.load.local_request_count == 6 and engine.open_request_count == 2)
    poll_count = len(engine.polls)
    await wait_until(lambda: len(engine.polls) > poll_count + 2)
    assert (await router.send_chat("other")).status == 200
    assert len(engine.requests) == 3

    tasks.pop().cancel()
    await wait_until(lambda: pod.load.local_request_count == 5)
    engine.release_hung_requests()
    assert {response.status for response in await asyncio.gather(*tasks)} == {200}
    del engine.requests[2]
    assert len({request.peer_port for request in engine.requests}) == 2
    await send_concurrent_requests(router, [engine], 2)  # The cancelled request leaked no slot.


@pytest.mark.parametrize(
    ("limits", "expected_idle_count"),
    [
        ({}, 8),
        ({"maxIdleConnectionsPerHost": 1}, 2),
        ({"maxIdleConnections": 3}, 3),
        ({"idleTimeout": "10ms"}, 0),
    ],
)
async def test_idle_connections_respect_limits(engines, routers, limits, expected_idle_count):
    pods = await engines.start_pods(2)
    router = await routers.start(
        *build_backend_manifests(
            "demo", *pods, **build_pool_policy(**{"idleTimeout": "0"} | limits)
        )
    )
    await send_concurrent_requests(router, pods, 8)
    await wait_until(lambda: count_open_connections(*pods) == expected_idle_count, timeout=3)
    await router.apply(*build_backend_manifests("demo", *pods))
    await wait_until(lambda: not count_open_connections(*pods), timeout=3)
    assert (await router.send_chat()).status == 200


async def test_connection_closed_by_engine_consumes_no_attempt(engines, routers):
    engine = await engines.start()
    policy = {"connectionPool": {"idleTimeout": "90s", "maxConnectionsPerHost": 1}, "retry": {}}
    router = await routers.start(*build_backend_manifests("demo", engine, trafficPolicy=policy))
    for _ in range(3):
        assert (await router.send_chat()).status == 200
        engine.reset_connections()
