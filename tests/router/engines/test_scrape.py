import asyncio
import json

import pytest

from router.engines.sources.poll_schedule import POLLS_PER_INTERVAL, PollSchedule
from router.protocol.models import parse_models
from router.simulator.options import Hardware
from testkit import manifests
from testkit.engine import ErrorStatus, Hang
from testkit.router import build_backend_manifests
from testkit.wait import wait_until

FAST_POLLS = {"METRICS_SCRAPE_INTERVAL": "20ms"}
ENTRIES = "kthena_router_prefix_cache_entries"


def get_engine(router):
    [engine] = router.app.fleet.engines
    return engine


async def wait_for_next_poll(engine):
    """Wait until a complete poll that started after this call has been applied."""
    poll_count = len(engine.polls)
    await wait_until(lambda: len(engine.polls) >= poll_count + 4)


@pytest.mark.parametrize("data_parallel", [1, 2])
@pytest.mark.parametrize("flavor", ["vllm", "vllm-v0", "sglang"])
async def test_load_is_read_from_every_engine_flavor(routers, engines, flavor, data_parallel):
    engine = await engines.start(flavor=flavor, data_parallel=data_parallel, step=1000)
    router = await routers.start(*build_backend_manifests("demo", engine), environment=FAST_POLLS)
    streams = [await router.open_stream(content=f"{n}" * 400) for n in range(3)]
    await wait_until(lambda: get_engine(router).metrics.latest.running == 3)
    engine_state = get_engine(router)
    assert engine_state.metrics.latest.waiting == 0
    assert engine_state.metrics.latest.kv_usage > 0
    assert engine_state.metrics.ttft_seconds is not None
    assert engine_state.inventory.models.names == {"demo"}
    for stream in streams:
        stream.close()


async def test_metrics_expire_when_polls_fail(routers, engines):
    engine = await engines.start()
    router = await routers.start(*build_backend_manifests("demo", engine), environment=FAST_POLLS)
    await wait_until(lambda: get_engine(router).metrics.latest.running == 0)
    engine.inject_fault(ErrorStatus(500), polls=True)
    await wait_until(
        lambda: (
            get_engine(router).metrics.latest.running is None
            and not get_engine(router).inventory.models
        )
    )
    assert await router.get_metric("inferlane_engine_polls_total", result="failure")
    engine.clear_faults()
    await wait_until(lambda: get_engine(router).metrics.latest.running == 0)


async def test_hung_pod_does_not_delay_polls_of_other_pods(routers, engines):
    hung, healthy = await engines.start_pods(2)
    hung.inject_fault(Hang(), polls=True)
    await routers.start(*build_backend_manifests("demo", hung, healthy), environment=FAST_POLLS)
    await wait_until(lambda: len(healthy.polls) >= 6)
    assert len(hung.polls) < 3


async def test_deleted_pod_is_no_longer_polled(routers, engines):
    deleted, remaining = await engines.start_pods(2)
    documents = build_backend_manifests("demo", deleted, remaining)
    router = await routers.start(*documents, environment=FAST_POLLS)
    await wait_until(lambda: deleted.polls)
    await router.delete(documents[0])
    await wait_for_next_poll(remaining)
    polls = len(deleted.polls)
    await wait_for_next_poll(remaining)
    assert len(deleted.polls) == polls


async def test_model_list_is_polled_with_engine_key(routers, engines):
    engine = await engines.start(api_key="secret", adapters=("sql",))
    environment = FAST_POLLS | {"ENGINE_API_KEY": "secret\n"}
    router = await routers.start(*build_backend_manifests("demo", engine), environment=environment)
    await wait_until(lambda: get_engine(router).inventory.has_model("sql"))


async def test_missing_engine_key_is_logged_once(routers, engines, caplog):
    engine = await engines.start(api_key="secret")
    await routers.start(*build_backend_manifests("demo", engine), environment=FAST_POLLS)
    await wait_for_next_poll(engine)
    await wait_for_next_poll(engine)
    assert caplog.text.count("ENGINE_API_KEY") == 1


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("METRICS_SCRAPE_INTERVAL", "0s"),
        ("METRICS_SCRAPE_INTERVAL", "often"),
        ("ENGINE_API_KEY", "two\nlines"),
    ],
)
async def test_invalid_variable_is_named_in_error(routers, variable, value):
    with pytest.raises(ValueError, match=variable):
        await routers.start(environment={variable: value})


@pytest.mark.parametrize("has_metrics", [True, False])
async def test_restart_at_same_address_clears_cache(routers, engines, has_metrics, monkeypatch):
    if not has_metrics:
        monkeypatch.setattr("router.simulator.engine.render_metrics", lambda *_, **__: "")
    engine = await engines.start()
    router = await routers.start(*build_backend_manifests("demo", engine), environment=FAST_POLLS)
    await router.send_chat(content="x" * 4000)
    await wait_for_next_poll(engine)
    assert await router.get_metric(ENTRIES)
    await engine.kill()
    if not has_metrics:
        await wait_until(lambda: get_engine(router).inventory.models is None)
    await engine.start()

    async def is_cache_empty():
        return not await router.get_metric(ENTRIES)

    await wait_until(is_cache_empty)


async def test_index_capacity_equals_reported_cache_size(routers, engines):
    engine = await engines.start(hardware=Hardware(cache_tokens=4096))
    router = await routers.start(*build_backend_manifests("demo", engine), environment=FAST_POLLS)
    await wait_for_next_poll(engine)
    for n in range(3):
        await router.send_chat(content=f"{n}" * 4000)
    assert not await router.get_metric("kthena_router_prefix_cache_evictions_total")
    await router.send_chat(content="x" * 8000)
    assert await router.get_metric("kthena_router_prefix_cache_evictions_total", model="demo")


async def test_routing_follows_adapter_between_pods_without_pod_event(routers, engines):
    pods = await engines.start_pods(3)
    *documents, _ = build_backend_manifests("demo", *pods)
    route = manifests.build_model_route("demo", loraAdapters=["sql"])
    router = await routers.start(*documents, route, environment=FAST_POLLS)
    for holder in pods[1], pods[2]:
        for pod in pods:
            pod.adapters.clear()
            pod.requests.clear()
        holder.adapters.add("sql")
        await asyncio.gather(*map(wait_for_next_poll, pods))
        responses = await asyncio.gather(*(router.send_chat("sql", f"{n}") for n in range(6)))
        assert {response.status for response in responses} == {200}
        assert len(holder.requests) == 6


@pytest.mark.parametrize("busy", [0, 100, 1000])
def test_1000_pods_stay_within_poll_budget_and_idle_ones_are_polled_less(busy):
    schedule, pods = PollSchedule(interval=1), range(1000)
    for pod in pods:
        schedule.set_busy(pod, busy=pod < busy)
    periods = [schedule.get_period(pod) for pod in pods]
    assert sum(1 / period for period in periods) == pytest.approx(POLLS_PER_INTERVAL)
    assert (periods[0] < periods[-1]) == (busy == 100)


@pytest.mark.parametrize(
    "entries", [[{"id": "m" * 300_000}], [{"id": f"{n}"} for n in range(5000)]]
)
def test_oversized_model_list_is_rejected(entries):
    with pytest.raises(ValueError, match="limit"):
        parse_models(json.dumps({"data": entries}).encode())
