"""The router's handling of engines that fail, overload, sleep or warm up, over real sockets."""

import asyncio
import re
from itertools import count
from uuid import uuid4

import pytest

from router.simulator import engine as simulator
from router.simulator.options import Hardware
from testkit import manifests
from testkit.disaggregated import deploy_disaggregated
from testkit.engine import ErrorStatus, Hang, StreamError
from testkit.router import build_backend_manifests, build_chat_body
from testkit.wait import wait_until
from testkit.wire import build_sized_response, run_scripted_engine

pytestmark = pytest.mark.compiled_only

FAST_POLLS = {"METRICS_SCRAPE_INTERVAL": "20ms"}
EJECTIONS = "inferlane_ejections_total"
ENTRIES = "kthena_router_prefix_cache_entries"
EVICTIONS = "kthena_router_prefix_cache_evictions_total"
REQUESTS = "kthena_router_requests_total"


async def send_requests(router, requests, clients=6, **fields):
    """Send requests with distinct prompts, and return the responses."""
    numbers, responses = iter(range(requests)), []

    async def run_client():
        for _ in numbers:
            responses.append(await router.send_chat(content=f"{uuid4().hex} " * 20, **fields))

    await asyncio.gather(*(run_client() for _ in range(clients)))
    return responses


def get_failures(responses):
    return [
        response for response in responses if response.status != 200 or b'"error"' in response.body
    ]


async def wait_for_next_poll(engine):
    poll_count = len(engine.polls)
    await wait_until(lambda: len(engine.polls) >= poll_count + 4)


def edit_metrics(monkeypatch, edit):
    original = simulator.render_metrics
    monkeypatch.setattr(simulator, "render_metrics", lambda *a, **k: edit(original(*a, **k)))


async def test_pod_with_dead_core_is_ejected_and_fails_no_request(routers, engines):
    dead, *_ = pods = await engines.start_pods(3, step=0.002)
    await dead.set_failure("dead-core")
    router = await routers.start(*build_backend_manifests("demo", *pods))
    assert not get_failures(await send_requests(router, 300, stream=True, max_tokens=3))
    assert len(dead.requests) < 15
    assert await router.get_metric("inferlane_ejected_pods") == 1
    assert await router.get_metric("inferlane_retries_total", reason="5xx") == len(dead.requests)
    assert "error event (status 500)" in (await router.run_command("status")).output
    engine_state = next(e for e in router.app.fleet.engines if e.endpoint.host == dead.host)
    assert (
        len(engine_state.cache),
        engine_state.prefill_latency.sample_count,
        engine_state.decode_latency.sample_count,
    ) == (
        0,
        0,
        0,
    )


@pytest.mark.parametrize(
    ("after_events", "error_type"),
    [(0, "upstream_response"), (1, "upstream_response"), (3, "response_forwarding")],
)
async def test_relayed_error_event_is_a_failure_in_metrics_and_log(
    routers, engines, after_events, error_type
):
    engine = await engines.start(step=0.05)
    engine.inject_fault(StreamError(500, after_events, "EngineCore died"))
    router = await routers.start(*build_backend_manifests("demo", engine))
    *_, error, done = (await router.send_chat(stream=True)).events
    assert (error["error"]["message"], done) == ("EngineCore died", "[DONE]")
    assert len(engine.requests) == (1 if after_events == 3 else 3)
    [line] = await router.read_access_log()
    assert (line["error"]["type"], line["error_origin"]) == (error_type, "upstream")
    assert await router.get_metric(REQUESTS, error_type=error_type) == await router.get_metric(
        REQUESTS
    )


async def test_pod_missing_the_model_fails_no_request_and_is_reported(routers, engines):
    pods = await engines.start_pods(2)
    wrong = await engines.start("127.0.0.4", pods[0].port, model="other")
    router = await routers.start(*build_backend_manifests("demo", *pods, wrong))
    assert not get_failures(await send_requests(router, 180))
    assert len(wrong.requests) <= 6
    status = (await router.run_command("status")).output
    assert "default/demo-2 of ModelServer default/demo: HTTP 404 for 'demo'" in status


async def test_missing_adapter_mark_clears_when_pod_lists_it(routers, engines):
    engine = await engines.start()
    *documents, _ = build_backend_manifests("demo", engine)
    route = manifests.build_model_route("demo", loraAdapters=["sql"])
    router = await routers.start(*documents, route, environment=FAST_POLLS)
    await wait_for_next_poll(engine)
    assert ((await router.send_chat("sql")).status, len(engine.requests)) == (404, 1)
    assert "HTTP 404 for" in (await router.run_command("status")).output
    engine.adapters.add("sql")
    await wait_for_next_poll(engine)
    assert "HTTP 404 for" not in (await router.run_command("status")).output


async def test_adapter_reloaded_between_two_polls_is_not_marked_missing(routers, engines):
    engine = await engines.start(adapters=("sql",))
    route = manifests.build_model_route("demo", loraAdapters=["sql"])
    router = await routers.start(
        *build_backend_manifests("demo", engine), route, environment=FAST_POLLS
    )
    await wait_for_next_poll(engine)
    engine.inject_fault(ErrorStatus(404, "no such model"), times=1)
    assert (await router.send_chat("sql")).status == 503
    await wait_for_next_poll(engine)
    assert "HTTP 404 for" not in (await router.run_command("status")).output


@pytest.mark.parametrize("path", ["/v1/chat/completion", "/v1/model/lora", "/v1/messages"])
async def test_404_for_path_does_not_mark_model_missing(routers, engines, path):
    pods = await engines.start_pods(2, model="org/real")  # SGLang accepts any name.
    for pod in pods:
        pod.inject_fault(ErrorStatus(404, f"Cannot POST {path}"))
    router = await routers.start(
        *build_backend_manifests("demo", *pods), environment=FAST_POLLS, extra_paths=(path,)
    )
    await wait_for_next_poll(pods[1])
    assert (await router.post(path, build_chat_body())).status == 404
    assert sum(len(pod.requests) for pod in pods) == 1
    assert "HTTP 404 for" not in (await router.run_command("status")).output


async def test_complete_response_clears_missing_model_mark(routers, engines):
    engine = await engines.start()
    engine.inject_fault(ErrorStatus(404, "no such model"), times=1)
    router = await routers.start(*build_backend_manifests("demo", engine))
    assert [(await router.send_chat()).status for _ in range(2)] == [404, 200]
    assert "HTTP 404 for" not in (await router.run_command("status")).output


async def test_group_whose_decode_pod_is_missing_the_model_is_excluded(routers, engines):
    pairs = await deploy_disaggregated(engines, routers, "nixl", groups=("pd", "pd"))
    pairs.decode.inject_fault(ErrorStatus(404, "The model `demo` does not exist."))
    assert not get_failures(await send_requests(pairs.router, 30, clients=1))
    assert (len(pairs.prefill.requests), len(pairs.decode.requests)) == (1, 1)


async def test_failing_pod_is_ejected_when_retry_budget_is_spent(routers, engines):
    broken, *_ = pods = await engines.start_pods(3)
    router = await routers.start(
        *build_backend_manifests("demo", *pods), base_ejection_seconds=0.001
    )
    for pod in pods:
        pod.inject_fault(ErrorStatus(429))
    await send_requests(router, 60)
    broken.clear_faults()
    broken.inject_fault(ErrorStatus(500), polls=True)
    await send_requests(router, 30, clients=1)
    assert await router.get_metric(EJECTIONS) == 1


@pytest.mark.parametrize("retry", [None, {"attempts": 0}])
async def test_requests_that_time_out_on_every_pod_eject_none(routers, engines, retry):
    pods = await engines.start_pods(3, step=1)
    policy = {"timeout": "50ms", "retry": retry}
    router = await routers.start(*build_backend_manifests("demo", *pods, trafficPolicy=policy))
    assert {response.status for response in await send_requests(router, 10, clients=2)} == {504}
    assert await router.get_metric(EJECTIONS) == 0


async def test_started_request_is_not_resent_without_retries(routers):
    numbers = count()

    async def respond_once_then_reset(writer):
        if next(numbers) == 0:
            writer.write(build_sized_response(b"{}"))
            return True
        await asyncio.sleep(0.3)
        writer.transport.abort()
        return False

    async with run_scripted_engine(respond_once_then_reset) as engine:
        no_retry = {"retry": {"attempts": 0}}
        router = await routers.start(
            *build_backend_manifests("demo", engine, trafficPolicy=no_retry)
        )
        assert [(await router.send_chat()).status for _ in range(2)] == [200, 502]
    assert len(engine.request_heads) == 2


async def test_briefly_unready_pod_keeps_its_load_and_cache(routers, engines, monkeypatch):
    busy, idle = await engines.start_pods(2, step=1000)
    edit_metrics(monkeypatch, lambda page: "")  # So that no poll reports the load.
    busy_pod, idle_pod, *rest = build_backend_manifests("demo", busy, idle)
    router = await routers.start(busy_pod, *rest)
    streams = [await router.open_stream(content=f"{n}" * 2000) for n in range(12)]
    entries = await router.get_metric(ENTRIES)
    await router.apply(idle_pod, busy_pod | manifests.build_pod_status(busy.host, ready=False))
    await router.apply(busy_pod)
    assert await router.get_metric(ENTRIES) == entries > 0
    streams += [await router.open_stream(content=f"new {n}") for n in range(10)]
    assert len(idle.requests) == 10
    for stream in streams:
        stream.close()


@pytest.mark.parametrize("rejection", [ErrorStatus(400), StreamError(400)], ids=str)
async def test_rejected_prompts_leave_prefix_index_unchanged(routers, engines, rejection):
    engine = await engines.start(hardware=Hardware(cache_tokens=4096))
    router = await routers.start(*build_backend_manifests("demo", engine), environment=FAST_POLLS)
    await wait_for_next_poll(engine)
    await router.send_chat(content="a conversation " * 300)
    entries = await router.get_metric(ENTRIES)
    engine.inject_fault(rejection)
    for number in range(5):
        await router.send_chat(content=f"{number}" * 40_000, stream=True)
    assert (await router.get_metric(ENTRIES), await router.get_metric(EVICTIONS)) == (entries, 0)
    assert len(engine.requests) == 6


async def test_rendered_prompt_is_not_indexed(routers, engines):
    router = await routers.start(*build_backend_manifests("demo", await engines.start()))
    response = await router.post("/v1/chat/completions/render", build_chat_body(content="x" * 4000))
    assert (response.status, await router.get_metric(ENTRIES)) == (200, 0)


async def test_in_flight_limit_holds_when_all_prompts_share_a_prefix(routers, engines):
    pods = await engines.start_pods(4, step=0.01)
    config = {"queue": {"enabled": True, "maxInFlightPerPod": 4}}
    router = await routers.start(*build_backend_manifests("demo", *pods), config=config)
    await router.send_chat(content="shared " * 8000)
    chats = (router.send_chat(content=f"{'shared ' * 8000}{n}", stream=True) for n in range(60))
    responses, max_open_requests = asyncio.gather(*chats), 0
    while not responses.done():
        max_open_requests = max(max_open_requests, *(pod.open_request_count for pod in pods))
        await asyncio.sleep(0)
    assert (max_open_requests, get_failures(await responses)) == (4, [])


async def test_requests_queued_for_one_pod_do_not_block_other_pods(routers, engines):
    holder, *_ = pods = await engines.start_pods(3)
    holder.adapters.add("sql")
    holder.inject_fault(Hang(), times=2)
    *documents, _ = build_backend_manifests("demo", *pods)
    route = manifests.build_model_route("demo", loraAdapters=["sql"])
    config = {"queue": {"enabled": True, "maxInFlightPerPod": 2}}
    router = await routers.start(*documents, route, environment=FAST_POLLS, config=config)
    await wait_for_next_poll(holder)
    adapter_requests = asyncio.gather(*(router.send_chat("sql") for _ in range(12)))

    async def has_ten_queued():
        return await router.get_metric("inferlane_waiting_requests") == 10

    await wait_until(has_ten_queued, timeout=10)
    assert (await router.send_chat()).status == 200
    holder.release_hung_requests()
    assert not get_failures(await adapter_requests)
    await router.wait_until_idle()


async def test_stored_response_is_readable_from_pod_at_in_flight_limit(routers, engines):
    engine = await engines.start()
    config = {"queue": {"enabled": True, "maxInFlightPerPod": 1, "maxWait": "1s"}}
    router = await routers.start(*build_backend_manifests("demo", engine), config=config)
    stored = await router.post("/v1/responses", {"model": "demo", "input": "hi"})
    engine.inject_fault(Hang(after_events=2), times=1)
    async with router.open_stream():
        assert (await router.get(f"/v1/responses/{stored.json['id']}")).status == 200


@pytest.mark.parametrize("flavor", ["vllm", "sglang"])
async def test_overloaded_pod_gets_fewer_requests_and_is_not_ejected(routers, engines, flavor):
    overloaded, *_ = pods = await engines.start_pods(3, flavor=flavor)
    await overloaded.set_failure("overload")
    router = await routers.start(*build_backend_manifests("demo", *pods), base_ejection_seconds=0.2)

    async def has_five_rejections():
        assert not get_failures(await send_requests(router, 30, clients=1, stream=True))
        return len(overloaded.requests) > 4

    await wait_until(has_five_rejections)
    assert len(overloaded.requests) < await router.get_metric(REQUESTS) / 4
    assert await router.get_metric(EJECTIONS) == 0


@pytest.mark.parametrize("stream", [True, False])
async def test_pod_that_was_slow_during_warm_up_regains_its_share(routers, engines, stream):
    cold, warm = await engines.start_pods(2, step=0.002)
    cold.inject_fault(Hang(), times=4)
    router = await routers.start(*build_backend_manifests("demo", cold, warm))

    async def warm_up():
        for number in range(1, 5):
            await wait_until(lambda n=number: len(cold.requests) >= n)
            await asyncio.sleep(0.3)
            cold.release_hung_requests()

    warming = asyncio.create_task(warm_up())
    while not warming.done():
        await send_requests(router, 1, stream=stream, max_tokens=4)
    await send_requests(router, 20, clients=1, stream=stream, max_tokens=4)
    before = len(cold.requests)
    await send_requests(router, 60, clients=1, stream=stream, max_tokens=4)
    assert len(cold.requests) - before >= 15


async def test_request_waiting_for_transfer_does_not_indicate_saturation(
    routers, engines, monkeypatch
):
    def add_deferred_request(page):
        page = re.sub(r"(num_requests_waiting\{.*\}) .*", r"\1 1.0", page)
        return re.sub(r'(reason="deferred".*\}) .*', r"\1 1.0", page)

    edit_metrics(monkeypatch, add_deferred_request)
    engine = await engines.start(step=1000)
    config = {"queue": {"enabled": True}}
    router = await routers.start(
        *build_backend_manifests("demo", engine), config=config, environment=FAST_POLLS
    )
    streams = [await router.open_stream() for _ in range(2)]
    await wait_for_next_poll(engine)
    async with asyncio.timeout(10):
        streams += await asyncio.gather(*(router.open_stream() for _ in range(40)))
    assert engine.open_request_count == 42
    for stream in streams:
        stream.close()


@pytest.mark.parametrize("reports_size", [True, False])
async def test_cache_of_data_parallel_engines_is_counted_once(
    routers, engines, monkeypatch, reports_size
):
    if not reports_size:
        edit_metrics(monkeypatch, lambda page: page.replace("kv_cache_size_tokens", "other"))
    engine = await engines.start(data_parallel=8, hardware=Hardware(cache_tokens=2048))
    router = await routers.start(*build_backend_manifests("demo", engine), environment=FAST_POLLS)
    await wait_for_next_poll(engine)
    evicted = []
    for number in range(20):  # About 1,000 tokens each, and 16,384 fit.
        await router.send_chat(content=f"{number:04}" * 1024, max_tokens=1)
        evicted.append(await router.get_metric(EVICTIONS) > 0)
    assert evicted.index(True) == 16


async def test_sleeping_pod_gets_no_request_until_it_wakes(routers, engines):
    sleeper, awake = await engines.start_pods(2)
    await sleeper.set_failure("sleep")
    documents = build_backend_manifests("demo", sleeper, awake)
    router = await routers.start(*documents, environment=FAST_POLLS, base_ejection_seconds=0.01)
    await wait_for_next_poll(sleeper)
    async with asyncio.timeout(10):
        assert not get_failures(await send_requests(router, 40))
    assert not sleeper.requests
    await sleeper.set_failure(None)

    async def has_recovered():
        assert not get_failures(await send_requests(router, 6))
        return len(sleeper.requests) > 3

    await wait_until(has_recovered)


async def test_last_pod_gets_no_request_while_asleep(routers, engines):
    engine = await engines.start()
    await engine.set_failure("sleep")
    router = await routers.start(*build_backend_manifests("demo", engine), environment=FAST_POLLS)
    await wait_for_next_poll(engine)
    response = await router.send_chat()
    assert (response.status, engine.requests) == (503, [])
    assert "no ready pod that is awake" in response.error["message"]
    await engine.set_failure(None)
    await wait_for_next_poll(engine)
    assert (await router.send_chat()).status == 200


async def test_follow_up_to_sleeping_pod_is_rejected_immediately(routers, engines):
    pods = await engines.start_pods(2)
    router = await routers.start(*build_backend_manifests("demo", *pods), environment=FAST_POLLS)
    body = {"model": "demo", "input": "hi"}
    id = (await router.post("/v1/responses", body)).json["id"]
    holder = next(pod for pod in pods if pod.requests)
    await holder.set_failure("sleep")
    await wait_for_next_poll(holder)
    async with asyncio.timeout(5):
        response = await router.post("/v1/responses", body | {"previous_response_id": id})
    assert (response.status, sum(len(pod.requests) for pod in pods)) == (503, 1)
    assert "asleep" in response.error["message"]
