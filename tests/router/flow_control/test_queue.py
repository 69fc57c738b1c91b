"""The queue and scale from zero, as seen by clients."""

import asyncio
import json
import random
from contextlib import suppress

import pytest

from datastore.route import MODEL_ROUTE, Route
from datastore.server import MODEL_SERVER
from router.protocol.errors import RouterError
from router.simulator.options import Hardware
from testkit.engine import Hang
from testkit.manifests import build_model_route, build_model_server, with_annotations
from testkit.router import build_backend_manifests, build_ready_pod
from testkit.scheduling import SchedulerHarness, in_simulated_time
from testkit.wait import wait_until

WAITING = "inferlane_waiting_requests"
PRIORITIES = {"a": "normal", "b": "normal", "vip": "high", "batch": "low"}


class Scenario:
    """A router whose server has capacity for one request, which is used until `drain_queue`."""

    def __init__(self, router, engine):
        self.router, self.engine = router, engine
        self.requests = {}

    async def send_request(self, name, size=0, headers=None, **fields):
        """Return once the router has received the request. `name` is a tenant and a number."""
        headers = {"x-api-key": name.rstrip("0123456789"), "x-name": name} | (headers or {})
        received_count = await self._get_received_count()
        chat = self.router.send_chat(content="four" * size, headers=headers, **fields)
        self.requests[name] = request = asyncio.create_task(chat)

        async def is_received():
            return await self._get_received_count() > received_count

        await wait_until(is_received)
        return request

    async def _get_received_count(self):
        metric_names = ("kthena_router_active_downstream_requests", "kthena_router_requests_total")
        return sum(s.value for s in await self.router.get_samples() if s.name in metric_names)

    async def block_engine(self):
        self.engine.inject_fault(Hang(), times=1)
        await self.send_request("a")
        await wait_until(lambda: self.engine.open_request_count)
        self._blocked_request_count = len(self.engine.requests)

    async def drain_queue(self):
        """Unblock the engine, and return the requests' names in order of dispatch."""
        self.engine.clear_faults()
        await asyncio.wait(self.requests.values())
        await assert_idle(self.router)
        return [
            request.headers["x-name"]
            for request in self.engine.requests[self._blocked_request_count :]
        ]


async def assert_idle(router):
    await router.wait_until_idle()
    gauges = ("_queue_size", "_queue_inflight", WAITING)
    assert not [s for s in await router.get_samples() if s.name.endswith(gauges) and s.value]


async def wait_for_queue_length(router, count, server="demo"):
    async def has_length():
        return await router.get_metric(WAITING, model_server=f"default/{server}") == count

    await wait_until(has_length)


@pytest.fixture
async def engine(engines):
    return await engines.start()


@pytest.fixture
def start_saturated(routers, engine, tmp_path):
    keys = [{"tenant": name, "key": name, "priority": p} for name, p in PRIORITIES.items()]
    (tmp_path / "keys.json").write_text(json.dumps({"keys": keys}))

    async def start_scenario(environment=None, **queue):
        config = {
            "auth": {"apiKeysFile": str(tmp_path / "keys.json")},
            "queue": queue if environment else {"enabled": True, "maxInFlightPerPod": 1} | queue,
        }
        documents = build_backend_manifests("demo", engine)
        scenario = Scenario(
            await routers.start(*documents, config=config, environment=environment), engine
        )
        await scenario.block_engine()
        return scenario

    return start_scenario


async def test_higher_priorities_go_first_and_tenants_alternate(start_saturated):
    scenario = await start_saturated()
    for name in ("batch1", "a1", "a2", "a3", "b1", "b2", "vip1"):
        await scenario.send_request(name)

    assert await scenario.drain_queue() == ["vip1", "a1", "b1", "a2", "b2", "a3", "batch1"]
    labels = {"model": "demo", "user_id": "_all"}
    assert (
        await scenario.router.get_metric("kthena_router_fairness_queue_dequeue_total", **labels)
        == 7
    )


@pytest.mark.parametrize(
    "large_request", [{"size": 500}, {"max_tokens": 250}], ids=["input", "output"]
)
async def test_shares_are_by_tokens_not_by_requests(start_saturated, large_request):
    scenario = await start_saturated()
    for name in ("a1", "a2"):
        await scenario.send_request(name, **large_request)
    for name in ("b1", "b2", "b3"):
        await scenario.send_request(name)

    assert await scenario.drain_queue() == ["a1", "b1", "b2", "b3", "a2"]


async def test_request_is_not_dispatched_if_its_client_disconnects_while_queued(start_saturated):
    scenario = await start_saturated()
    cancelled = await scenario.send_request("a1")
    await scenario.send_request("a2")

    cancelled.cancel()
    await wait_for_queue_length(scenario.router, 1)

    assert await scenario.drain_queue() == ["a2"]
    assert await scenario.router.get_metric("kthena_router_fairness_queue_cancelled_total") == 1


async def test_slot_is_released_when_its_client_disconnects(start_saturated):
    scenario = await start_saturated()
    waiting = await scenario.send_request("b1")

    scenario.requests["a"].cancel()

    assert (await waiting).status == 200
    await assert_idle(scenario.router)


async def test_queue_timeout_returns_503_with_retry_after(start_saturated):
    scenario = await start_saturated(maxWait="30ms")

    response = await (await scenario.send_request("b1"))

    assert (response.status, response.error["code"]) == (503, "queue_timeout")
    assert response.headers["Retry-After"] == "1"
    assert await scenario.drain_queue() == []
    assert (
        await scenario.router.get_metric("inferlane_queue_refusals_total", reason="queue_timeout")
        == 1
    )


@pytest.mark.parametrize("limit", [{"maxRequests": 3}, {"maxBytes": 14_000}])
async def test_full_queue_rejects_the_tenant_that_filled_it(start_saturated, limit):
    scenario = await start_saturated(**limit)
    for name in ("a1", "a2", "a3", "a4", "batch1", "b1", "b2"):
        await scenario.send_request(name, size=1000)

    assert await scenario.drain_queue() == ["a1", "b1", "a2"]
    for name in ("a3", "a4", "batch1", "b2"):
        response = await scenario.requests[name]
        assert (response.status, response.error["code"]) == (503, "queue_full")
        assert response.headers["Retry-After"] == "1"


async def test_a_higher_priority_displaces_a_lower_one_unless_it_could_never_fit(start_saturated):
    scenario = await start_saturated(maxRequests=1, maxBytes=1000)
    await scenario.send_request("batch1")
    await scenario.send_request("b1")
    await scenario.send_request("vip1", size=1000)

    assert await scenario.drain_queue() == ["b1"]


async def test_kthenas_fairness_variables_enable_the_queue(start_saturated):
    scenario = await start_saturated(
        {"ENABLE_FAIRNESS_SCHEDULING": "true", "FAIRNESS_MAX_CONCURRENT": "1"}
    )
    for name in ("a1", "a2", "b1"):
        await scenario.send_request(name)

    assert await scenario.router.get_metric("kthena_router_fairness_queue_size", model="demo") == 3
    assert (
        await scenario.router.get_metric("kthena_router_fairness_queue_inflight", model="demo") == 1
    )
    assert await scenario.drain_queue() == ["a1", "b1", "a2"]


async def test_next_turn_of_a_session_overtakes_its_tenants_other_requests(start_saturated):
    scenario = await start_saturated(
        {"ENABLE_SESSION_BOOST": "true", "SESSION_BOOST_INFLIGHT_PER_POD": "1"}
    )
    await scenario.send_request("b0", headers={"X-Session-ID": "of b"})
    await scenario.send_request("a0", headers={"X-Session-ID": "known"})
    await scenario.drain_queue()
    await scenario.block_engine()

    await scenario.send_request("a1", headers={"X-Session-ID": "new"})
    await scenario.send_request("a2", headers={"X-Session-ID": "of b"})
    await scenario.send_request("a3", headers={"X-Session-ID": "known"})

    assert await scenario.router.get_metric("kthena_router_session_boost_queue_size") == 3
    assert await scenario.drain_queue() == ["a3", "a1", "a2"]


async def test_disabling_the_queue_dispatches_queued_requests(start_saturated):
    scenario = await start_saturated()
    waiting = await scenario.send_request("b1")

    config = scenario.router.runtime.settings.config
    config.write_text(config.read_text().replace("true", "false"))

    assert (await waiting).status == 200


async def test_no_request_is_queued_while_a_pod_has_capacity(routers, engine):
    router = await routers.start(
        *build_backend_manifests("demo", engine), config={"queue": {"enabled": True}}
    )
    engine.inject_fault(Hang())

    requests = asyncio.gather(*(router.send_chat() for _ in range(50)))
    await wait_until(lambda: engine.open_request_count == 50)
    engine.clear_faults()

    assert {response.status for response in await requests} == {200}
    assert not await router.get_metric("kthena_router_fairness_queue_duration_seconds_count")


async def test_engine_that_reports_a_backlog_gets_no_requests_until_it_has_capacity(
    routers, engines
):
    engine = await engines.start(hardware=Hardware(step_seconds=0.01, max_sequences=2))
    router = await routers.start(
        *build_backend_manifests("demo", engine),
        config={"queue": {"enabled": True}},
        environment={"METRICS_SCRAPE_INTERVAL": "20ms"},
    )
    long_streams = [await router.open_stream(max_tokens=10**5) for _ in range(2)]
    backlog = [asyncio.create_task(router.send_chat(max_tokens=1)) for _ in range(2)]
    (pod,) = router.app.fleet.engines
    await wait_until(lambda: not pod.metrics.has_free_slot(pod.load))

    held = asyncio.create_task(router.send_chat(content="held", max_tokens=1))
    await wait_until(lambda: router.get_metric(WAITING))
    assert not any(b"held" in request.body for request in engine.requests)
    for stream in long_streams:
        stream.close()

    assert {response.status for response in await asyncio.gather(held, *backlog)} == {200}
    await assert_idle(router)


async def test_random_arrivals_disconnects_and_pod_changes_leak_no_slot(routers, engines):
    engine, rng = await engines.start(step=0.002), random.Random(3)
    queue = {"enabled": True, "maxInFlightPerPod": 3, "maxRequests": 20, "maxWait": "40ms"}
    pod = build_ready_pod("pod", {"app": "demo"}, engine.host)
    documents = pod, build_server_with_hold(engine, "60ms"), build_model_route("demo")
    router = await routers.start(*documents, config={"queue": queue})

    async def run_client():
        for _ in range(8):
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.uniform(0.005, 0.15)):
                    assert (await router.send_chat(max_tokens=3)).status in (200, 503)
            if rng.random() < 0.05:
                await router.delete(pod)
                await asyncio.sleep(rng.uniform(0, 0.02))
                await router.apply(pod)

    await asyncio.gather(*(run_client() for _ in range(30)))
    await wait_until(lambda: not engine.open_request_count)
    await assert_idle(router)

    engine.inject_fault(Hang())
    requests = asyncio.gather(*(router.send_chat(max_tokens=1) for _ in range(3)))
    await wait_until(lambda: engine.open_request_count == 3)
    engine.clear_faults()
    assert {response.status for response in await requests} == {200}


def build_server_with_hold(engine, timeout="1m", name="demo"):
    server = build_model_server(name, port=engine.port)
    server["metadata"]["annotations"] = {"inferlane/hold-timeout": timeout}
    return server


async def test_held_requests_are_served_each_time_a_server_scales_from_zero(routers, engine):
    router = await routers.start(build_server_with_hold(engine), build_model_route("demo"))
    assert [s.value for s in await router.get_samples() if s.name == WAITING] == [0]

    for name, count in (("first", 80), ("second", 1)):
        requests = asyncio.gather(*(router.send_chat() for _ in range(count)))
        await wait_for_queue_length(router, count)
        await router.apply(pod := build_ready_pod(name, {"app": "demo"}, engine.host))

        assert {response.status for response in await requests} == {200}
        await assert_idle(router)
        await router.delete(pod)


async def test_hold_timeout_returns_503(routers, engine):
    router = await routers.start(build_server_with_hold(engine, "30ms"), build_model_route("demo"))

    response = await router.send_chat()

    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert "had no ready pod within its hold timeout (30ms)" in response.error["message"]
    await assert_idle(router)


async def test_hold_ignores_max_wait_but_counts_toward_max_requests(routers, engine):
    queue = {"enabled": True, "maxWait": "1ms", "maxRequests": 1}
    router = await routers.start(
        build_server_with_hold(engine), build_model_route("demo"), config={"queue": queue}
    )
    held = asyncio.create_task(router.send_chat())
    await wait_for_queue_length(router, 1)

    assert (await router.send_chat()).error["code"] == "queue_full"
    await router.apply(build_ready_pod("pod", {"app": "demo"}, engine.host))
    assert (await held).status == 200


@pytest.mark.parametrize("deleted", ["server", "annotation", "route"])
async def test_hold_ends_when_its_server_annotation_or_route_is_deleted(routers, engine, deleted):
    router = await routers.start(
        server := build_server_with_hold(engine), route := build_model_route("demo")
    )
    held = asyncio.create_task(router.send_chat())
    await wait_for_queue_length(router, 1)

    if deleted == "annotation":
        await router.apply(build_model_server("demo"))
    else:
        await router.delete(server if deleted == "server" else route)

    expected_codes = {
        "server": "backend_not_found",
        "annotation": "no_ready_pods",
        "route": "model_not_found",
    }
    assert (await held).error["code"] == expected_codes[deleted]
    await assert_idle(router)


async def test_held_request_moves_to_another_target_that_gets_a_pod_first(routers, engine):
    spare = build_model_server("spare", port=engine.port)
    router = await routers.start(
        build_server_with_hold(engine), spare, build_model_route("demo", "demo", "spare")
    )
    requests = asyncio.gather(*(router.send_chat() for _ in range(10)))
    await wait_for_queue_length(router, 10)

    await router.apply(build_ready_pod("pod", {"app": "spare"}, engine.host))

    assert {response.status for response in await requests} == {200}
    await assert_idle(router)


@in_simulated_time
async def test_max_wait_restarts_when_a_held_request_moves_to_a_saturated_target():
    clock = asyncio.get_running_loop().time
    harness = SchedulerHarness(
        0, queue={"enabled": True, "maxInFlightPerPod": 1, "maxWait": "10s"}, clock=clock
    )
    server = MODEL_SERVER.parse(with_annotations(build_model_server("cold"), hold_timeout="2m"))
    route = MODEL_ROUTE.parse(build_model_route("cold", "cold", "demo"))
    harness.store.put_server(server.meta, server.spec, [])
    harness.store.routes.put(route.meta.key, Route(route.meta, route.spec))
    requests = [asyncio.create_task(harness.dispatch_through_queue(model="cold")) for _ in range(2)]
    await asyncio.sleep(30.5)

    harness.create_pods(1)
    with pytest.raises(RouterError, match="queue timeout"):
        await asyncio.gather(*requests)

    assert clock() == pytest.approx(31 + 10, abs=0.1)  # A held request is rerouted once a second.
    assert sum(request.exception() is None for request in requests) == 1


async def test_queued_request_fails_when_the_last_pod_of_a_server_without_hold_is_deleted(
    start_saturated,
):
    scenario = await start_saturated()
    waiting = await scenario.send_request("b1")

    await scenario.router.delete(build_ready_pod("demo-0", {}, ""))

    assert (await waiting).error["code"] == "no_ready_pods"


async def test_invalid_hold_annotation_is_reported_and_ignored(routers, engine, caplog):
    server = build_server_with_hold(engine, "2 minutes")
    router = await routers.start(server, build_model_route("demo"))

    assert (await router.send_chat()).error["code"] == "no_ready_pods"
    assert "'2 minutes' is not a duration" in caplog.text
    assert "hold-timeout" in str(*MODEL_SERVER.find_admission_problems(server))
