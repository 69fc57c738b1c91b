"""No request and no tenant can get healthy engines ejected, or take down more than a few.

The polls and the watchdog run `SPEED` times faster than real time.
"""

import asyncio
from itertools import count

import pytest

from router.engines.sources import scrape
from router.simulator import engine as simulator
from testkit.engine import Crash, ErrorStatus, Hang, Pause, Reset, StreamError
from testkit.manifests import build_model_route, with_annotations
from testkit.router import build_backend_manifests
from testkit.tenants import build_auth_config, get_auth_headers
from testkit.wait import wait_until

SPEED = 30
POISON = "poison"
EJECTIONS = "inferlane_ejections_total"
HOSTILE, VICTIM = get_auth_headers("hostile"), get_auth_headers("victim")


@pytest.fixture
def start_router(routers):
    def start_router(*documents, **options):
        polls = {"METRICS_SCRAPE_INTERVAL": f"{1000 // SPEED}ms"}
        return routers.start(
            *documents, environment=polls, watchdog_timeout_divisor=SPEED, **options
        )

    return start_router


@pytest.fixture
def config(tmp_path):
    return build_auth_config(tmp_path, hostile={}, victim={})


def inject_poison_fault(pods, fault):
    for pod in pods:
        pod.inject_fault(fault, marker=POISON.encode())


def is_complete(response):
    return response.status == 200 and b'"error"' not in response.body


def count_attempts(pods):
    return sum(len(pod.requests) for pod in pods)


@pytest.mark.parametrize(
    "fault", [StreamError(500, after_events=2), Reset(after_events=2)], ids=str
)
async def test_requests_that_interrupt_their_own_streams_eject_no_pod(start_router, engines, fault):
    pods = await engines.start_pods(2, step=0.01)
    inject_poison_fault(pods, fault)
    router = await start_router(*build_backend_manifests("demo", *pods))
    for number in range(8):
        assert not is_complete(await router.send_chat(content=f"{POISON} {number}", stream=True))
    assert await router.get_metric(EJECTIONS) == 0


@pytest.mark.parametrize("attempts", [0, 2])
async def test_tenant_that_causes_failures_on_one_pod_does_not_eject_it(
    start_router, engines, config, attempts
):
    target, _ = pods = await engines.start_pods(2)
    inject_poison_fault([target], ErrorStatus(500))
    policy = {"retry": {"attempts": attempts}}
    router = await start_router(
        *build_backend_manifests("demo", *pods, trafficPolicy=policy), config=config
    )
    assert (await router.send_chat(headers=VICTIM)).status == 200
    for number in range(20):
        await router.send_chat(content=f"{POISON} {number}", headers=HOSTILE)
    assert len(target.requests) > 3
    assert await router.get_metric(EJECTIONS) == 0


@pytest.mark.parametrize("tenants", [(None,), ("hostile", "victim")], ids=str)
async def test_pod_that_interrupts_every_stream_is_ejected(start_router, engines, config, tenants):
    broken, _ = pods = await engines.start_pods(2, step=0.002)
    broken.inject_fault(StreamError(500, after_events=2))
    router = await start_router(
        *build_backend_manifests("demo", *pods), config=config if tenants[0] else None
    )

    async def is_ejected():
        headers = [tenant and get_auth_headers(tenant) for tenant in tenants]
        await asyncio.gather(*(router.send_chat(stream=True, headers=h) for h in headers * 2))
        return await router.get_metric(EJECTIONS)

    await wait_until(is_ejected)


@pytest.mark.parametrize("case", ["standby", "most pods", "sessions", "idle tenant"])
async def test_broken_pod_is_ejected_by_canary_when_requests_are_inconclusive(
    start_router, engines, config, case
):
    *broken, healthy = await engines.start_pods(3 if case == "most pods" else 2, step=0.002)
    documents = build_backend_manifests("demo", *broken, healthy)
    if case == "standby":
        route = with_annotations(build_model_route("demo"), fallback="spare")
        documents = (
            *build_backend_manifests("demo", *broken),
            *build_backend_manifests("spare", healthy, model="demo"),
            route,
        )
    router = await start_router(*documents, config=config if case == "idle tenant" else None)
    await router.send_chat(headers=VICTIM)
    for pod in broken:
        pod.inject_fault(StreamError(500, after_events=2))
    numbers = count()

    async def are_ejected():
        number = next(numbers)
        headers = HOSTILE | ({"X-Session-ID": f"{number}"} if case == "sessions" else {})
        await router.send_chat(content=f"{number} " * 100, stream=True, headers=headers)
        return await router.get_metric(EJECTIONS) == len(broken)

    await wait_until(are_ejected, timeout=10)


async def test_hung_pod_is_ejected_while_second_tenant_is_idle(start_router, engines, config):
    hung, _ = pods = await engines.start_pods(2, flavor="vllm-v0")
    router = await start_router(*build_backend_manifests("demo", *pods), config=config)
    await router.send_chat(headers=VICTIM)
    await hung.set_failure("wedge")

    async def is_ejected():
        await router.send_chat(stream=True, headers=HOSTILE)
        return await router.get_metric(EJECTIONS)

    await wait_until(is_ejected, timeout=15)


async def test_404_of_one_tenant_does_not_mark_model_missing(start_router, engines, config):
    pods = await engines.start_pods(3)
    inject_poison_fault(
        pods[:2], ErrorStatus(404, "Cannot fetch https://example.invalid/model.png")
    )
    router = await start_router(*build_backend_manifests("demo", *pods), config=config)
    await wait_until(lambda: all(engine.inventory.models for engine in router.app.fleet.engines))
    await router.send_chat(headers=VICTIM)
    for _ in range(4):
        assert (await router.send_chat(content=POISON, headers=HOSTILE)).status == 200
    assert "MissingModel" not in (await router.run_command("status")).output


async def test_tenant_cannot_spend_another_tenants_retries(start_router, engines, config):
    engine = await engines.start()
    inject_poison_fault([engine], ErrorStatus(500))
    router = await start_router(*build_backend_manifests("demo", engine), config=config)
    for _ in range(70):
        await router.send_chat(content=POISON, headers=HOSTILE)
    assert await router.get_metric("inferlane_retries_denied_total") > 0
    engine.inject_fault(ErrorStatus(500), times=2)
    assert (await router.send_chat(headers=VICTIM)).status == 200


async def test_404_that_a_request_causes_does_not_divert_others_to_a_standby(start_router, engines):
    pods, spare = await engines.start_pods(2), await engines.start(name="spare")
    inject_poison_fault(
        [*pods, spare], ErrorStatus(404, "Cannot fetch https://example.invalid/model.png")
    )
    route = with_annotations(build_model_route("demo"), fallback="spare")
    router = await start_router(
        *build_backend_manifests("demo", *pods), *build_backend_manifests("spare", spare), route
    )
    await wait_until(lambda: all(engine.inventory.models for engine in router.app.fleet.engines))
    assert (await router.send_chat(content=POISON)).status == 404
    assert "HTTP 404 for" not in (await router.run_command("status")).output
    assert (await router.send_chat()).json["system_fingerprint"] != "spare"


@pytest.mark.parametrize("fault", [Crash(), Crash(core_only=True), Crash(after_events=2)], ids=str)
@pytest.mark.parametrize("primary_pods", [2, 5])
async def test_one_request_crashes_at_most_three_engines(
    start_router, engines, fault, primary_pods
):
    pods = await engines.start_pods(6, step=0.01)
    inject_poison_fault(pods, fault)
    route = with_annotations(build_model_route("demo"), fallback="spare", continue_streams="true")
    router = await start_router(
        *build_backend_manifests("demo", *pods[:primary_pods]),
        *build_backend_manifests("spare", *pods[primary_pods:], model="demo"),
        route,
    )
    response = await router.send_chat(content=POISON, stream=True)
    assert sum(pod.has_crashed for pod in pods) == 3
    assert b"3 engines crashed" in response.body
    if fault.after_events is None:
        assert (response.status, response.headers["x-should-retry"]) == (502, "false")
    assert is_complete(await router.send_chat())


async def test_request_reaches_standby_when_whole_server_is_dead(routers, engines):
    *pods, spare = await engines.start_pods(5)
    router = await routers.start(
        *build_backend_manifests("demo", *pods),
        *build_backend_manifests("spare", spare, model="demo"),
        with_annotations(build_model_route("demo"), fallback="spare"),
        environment={"METRICS_SCRAPE_INTERVAL": "1h"},
    )
    await wait_until(lambda: all(engine.inventory.models for engine in router.app.fleet.engines))
    for pod in pods:
        await pod.set_failure("dead-core")
    assert is_complete(await router.send_chat(stream=True))


@pytest.mark.parametrize("flavor", ["vllm", "vllm-v0", "sglang"])
@pytest.mark.parametrize("stream", [True, False])
async def test_request_that_is_slow_on_every_pod_is_served(start_router, engines, flavor, stream):
    pods = await engines.start_pods(3, flavor=flavor)
    inject_poison_fault(pods, Pause(28 / SPEED))
    router = await start_router(*build_backend_manifests("demo", *pods))
    assert is_complete(await router.send_chat(content=POISON, stream=stream))
    assert count_attempts(pods) <= (1 if flavor == "vllm" else 2)
    assert await router.get_metric(EJECTIONS) == 0


@pytest.mark.parametrize("after_events", [1, 3], ids=["after the role", "after tokens"])
async def test_buffered_output_without_metrics_is_not_a_hang(
    start_router, engines, monkeypatch, after_events
):
    monkeypatch.setattr(simulator, "render_metrics", lambda *_: "")
    pods = await engines.start_pods(2, flavor="sglang")
    inject_poison_fault(pods, Pause(70 / SPEED, after_events))
    router = await start_router(*build_backend_manifests("demo", *pods, inferenceEngine="SGLang"))
    assert is_complete(await router.send_chat(content=POISON, stream=True))
    assert (count_attempts(pods), await router.get_metric(EJECTIONS)) == (1, 0)


async def test_timeout_applies_to_stopped_engine_but_not_hidden_reasoning(start_router, engines):
    engine = await engines.start(step=0.01)
    engine.inject_fault(Pause(0.8, after_events=1), times=1)
    router = await start_router(
        *build_backend_manifests("demo", engine, trafficPolicy={"timeout": "300ms"})
    )
    assert is_complete(await router.send_chat(stream=True, max_tokens=100))
    assert len(engine.requests) == 1
    engine.inject_fault(Hang(after_events=1))
    assert (await router.send_chat(stream=True, max_tokens=1)).status == 504


async def test_pod_gets_no_request_once_its_poll_has_timed_out(start_router, engines, monkeypatch):
    monkeypatch.setattr(scrape, "_TIMEOUT", 0.5)
    frozen, *_ = pods = await engines.start_pods(3)
    router = await start_router(*build_backend_manifests("demo", *pods))
    frozen.inject_fault(Hang(), polls=True)
    await wait_until(lambda: router.get_metric("inferlane_ejected_pods"))
    assert all(map(is_complete, await asyncio.gather(*(router.send_chat() for _ in range(12)))))
    assert not frozen.requests


@pytest.mark.parametrize("flavor", ["vllm", "vllm-v0"])
async def test_one_hang_causes_one_ejection(start_router, engines, flavor, caplog):
    hung, _ = pods = await engines.start_pods(2, flavor=flavor)
    await hung.set_failure("wedge")
    router = await start_router(*build_backend_manifests("demo", *pods), base_ejection_seconds=0.01)

    async def has_been_probed_often():
        responses = await asyncio.gather(*(router.send_chat(stream=True) for _ in range(4)))
        assert all(map(is_complete, responses))
        return sum(poll.path == "/health" for poll in hung.polls) >= 4

    await wait_until(has_been_probed_often)
    assert (await router.get_metric(EJECTIONS), caplog.text.count("ejecting")) == (1, 1)
    await hung.set_failure(None)

    async def has_recovered():
        responses = await asyncio.gather(*(router.send_chat() for _ in range(4)))
        return any(r.json["system_fingerprint"] == hung.options.name for r in responses)

    await wait_until(has_recovered)
