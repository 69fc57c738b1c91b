"""When requests are dispatched, on engines that prefill 1,000 tokens a second."""

import asyncio
from itertools import count
from unittest.mock import Mock

import pytest

from datastore.meta import Key
from datastore.route import MODEL_ROUTE, Route
from datastore.server import MODEL_SERVER
from router.context import FailureKind
from router.engines.sources.replicas import PeerReplicas
from router.protocol.engine_metrics import SumAndCount
from router.protocol.errors import RouterError
from router.scheduling.result import SATURATED
from router.simulator.options import Hardware
from testkit.manifests import build_model_route, build_model_server, with_annotations
from testkit.router import build_backend_manifests
from testkit.scheduling import (
    InFlightRequest,
    SchedulerHarness,
    build_scheduler_config,
    generate_prompt,
    in_simulated_time,
)
from testkit.wait import wait_until


class Scenario:
    def __init__(self, pods=1, queue=None, **options):
        self.now = asyncio.get_running_loop().time
        self.harness = SchedulerHarness(pods, queue=queue or {}, clock=self.now, **options)
        self.dispatch_times, self._seeds = {}, count()
        self.apply_metrics()

    def apply_metrics(self, **metrics):
        for pod in range(len(self.harness.engines)):
            idle = {"running": 0, "waiting": 0, "tpot": SumAndCount(0.02, 1)}
            self.harness.apply_metrics(pod, **idle | metrics)

    async def warm_up(self, stream=True):
        for seconds in range(1, 17):
            request = await self.harness.dispatch_through_queue(
                self.build_prompt(seconds), stream=stream
            )
            await asyncio.sleep(seconds)
            request.report_first_token().complete_request()
        self.started_at = self.now()
        return self

    def build_prompt(self, seconds):
        return generate_prompt(next(self._seeds), int(4000 * seconds))

    def submit_request(self, name, seconds, **options):
        """Send a prompt with `seconds` of prefill. Only the test reports its first token."""

        async def dispatch_request():
            request = await self.harness.dispatch_through_queue(
                self.build_prompt(seconds), **options
            )
            self.dispatch_times[name] = self.now() - self.started_at
            return request

        return asyncio.create_task(dispatch_request())


@in_simulated_time
async def test_idle_pod_gets_a_request_immediately_and_a_busy_one_just_in_time():
    scenario = await Scenario(2).warm_up()
    await asyncio.gather(
        scenario.submit_request("a", 10),
        scenario.submit_request("b", 20),
        scenario.submit_request("c", 10),
    )
    assert scenario.dispatch_times["a"] == scenario.dispatch_times["b"] == 0
    assert 9.5 < scenario.dispatch_times["c"] < 10


@in_simulated_time
async def test_request_goes_to_the_pod_that_becomes_idle_first():
    scenario = await Scenario(2).warm_up()
    _, long = await scenario.submit_request("a", 10), await scenario.submit_request("b", 20)
    waiting = scenario.submit_request("c", 10)
    await asyncio.sleep(1)
    long.fail_request()
    assert (await waiting).pod == long.pod
    assert scenario.dispatch_times["c"] == pytest.approx(1)


@in_simulated_time
async def test_short_prompts_go_first_until_a_long_one_has_aged():
    scenario = await Scenario().warm_up()
    requests = [scenario.submit_request("first", 5), scenario.submit_request("long", 9)]
    for number in range(12):
        requests.append(scenario.submit_request(number, 3))
        await asyncio.sleep(2.9)
    await asyncio.gather(*requests)
    assert list(scenario.dispatch_times).index("long") == 8


@in_simulated_time
async def test_tenant_fairness_takes_precedence_over_prompt_size():
    scenario = await Scenario().warm_up()
    names = {"a0": 5, "a1": 4, "a2": 3, "a3": 5, "b1": 9}
    await asyncio.gather(
        *(scenario.submit_request(name, s, tenant=name[0]) for name, s in names.items())
    )
    assert list(scenario.dispatch_times) == ["a0", "a2", "b1", "a1", "a3"]


@in_simulated_time
async def test_short_prompts_fill_up_a_batch():
    scenario = await Scenario().warm_up()
    await asyncio.gather(*(scenario.submit_request(number, 0.2) for number in range(12)))
    assert list(scenario.dispatch_times.values()).count(0) == 10


@pytest.mark.parametrize(
    "case",
    [
        {"queue": {"lateBinding": False}},
        {"config": build_scheduler_config(least_request=1)},
        {"stream": False},
        {"metrics": {"rank_count": 2}},
        {"metrics": {"waiting": None}},
        {"metrics": {"running": 3, "waiting": 2}},
        {"metrics": {"deferred": 1}},
    ],
    ids=["off", "plugins", "only unary", "data parallel", "no metrics", "bypassed", "deferred"],
)
@in_simulated_time
async def test_no_request_is_deferred_unless_deferral_is_known_to_be_safe(case):
    scenario = Scenario(queue=case.get("queue"), config=case.get("config"))
    await scenario.warm_up(stream := case.get("stream", True))
    scenario.apply_metrics(**case.get("metrics", {}))
    await asyncio.gather(
        *(scenario.submit_request(number, 10, stream=stream) for number in range(3))
    )
    assert set(scenario.dispatch_times.values()) == {0}


@pytest.mark.parametrize(
    ("options", "expected_times"),
    [
        ({"queue": {"maxRequests": 1}}, [0, 0, 60]),
        ({"queue": {"maxBytes": 1}}, [0, 0, 0]),
        ({"queue": {"maxWait": "7s"}}, [0, 7, 7]),
        ({"queue": {"maxWait": "7s", "enabled": True}}, [0, 7, 7]),
        ({"policy": {"timeout": "3s"}}, [0, 3, 3]),
    ],
)
@in_simulated_time
async def test_request_at_a_queue_limit_is_dispatched_instead_of_rejected(options, expected_times):
    scenario = await Scenario(**options).warm_up()
    scenario.harness.engines[0].metrics.slow_start_window = 8
    await asyncio.gather(*(scenario.submit_request(number, 100) for number in range(3)))
    assert list(scenario.dispatch_times.values()) == pytest.approx(expected_times, abs=0.01)


@in_simulated_time
async def test_retry_is_not_deferred():
    scenario = await Scenario(2).warm_up()
    failing, _ = await scenario.submit_request("a", 10), await scenario.submit_request("b", 20)
    failing.fail_attempt(FailureKind.SERVER_ERROR)
    assert InFlightRequest(scenario.harness, failing.context).pod != failing.pod


@in_simulated_time
async def test_idle_pod_gets_a_request_from_beyond_the_horizon():
    scenario = await Scenario(2).warm_up()
    scenario.harness.set_model_list(0, ["demo", "sql"])
    scenario.harness.set_model_list(1, ["demo"])
    for number in range(100):
        scenario.submit_request(number, 3, model="sql")
    await scenario.submit_request("base", 5)
    assert scenario.dispatch_times["base"] < 1


@in_simulated_time
async def test_a_pair_waits_for_its_prefill_pod():
    scenario = Scenario([("a", "prefill"), ("a", "decode")])
    await scenario.warm_up()
    await asyncio.gather(
        *(scenario.submit_request(name, s) for name, s in (("a", 10), ("b", 9), ("c", 5)))
    )
    assert list(scenario.dispatch_times) == ["a", "c", "b"]


@in_simulated_time
async def test_request_cancelled_in_the_queue_leaves_no_load():
    scenario = await Scenario().warm_up()
    running, waiting = await scenario.submit_request("a", 10), scenario.submit_request("b", 10)
    await asyncio.sleep(1)
    waiting.cancel()
    running.report_first_token().complete_request()
    await asyncio.sleep(20)
    [engine] = scenario.harness.engines
    assert list(scenario.dispatch_times) == ["a"]
    assert (
        engine.load.request_count,
        engine.load.pending_prefill_tokens,
        engine.load.prompt_tokens,
        engine.load.starting_stream_count,
    ) == (0, 0, 0, 0)


async def test_initial_burst_stays_in_the_queue_before_any_scrape_shows_it(routers, engines):
    engine = await engines.start(hardware=Hardware(step_seconds=1000, max_sequences=4))
    router = await routers.start(
        *build_backend_manifests("demo", engine),
        config={"queue": {"enabled": True}},
        environment={"METRICS_SCRAPE_INTERVAL": "1h"},
    )
    await wait_until(lambda: all(pod.metrics.updated_at > 0 for pod in router.app.fleet.engines))
    flood = [asyncio.create_task(router.send_chat(stream=True)) for _ in range(30)]

    async def is_backlog_queued():
        return await router.get_metric("inferlane_waiting_requests") == 22

    await wait_until(is_backlog_queued)
    await wait_until(lambda: engine.open_request_count == 8)
    for request in flood:
        request.cancel()
    await router.wait_until_idle()


@in_simulated_time
async def test_missing_first_token_delays_other_requests_only_once():
    scenario = await Scenario().warm_up()
    await scenario.submit_request("stuck", 10)
    for number in range(3):
        request = await scenario.submit_request(number, 3)
        await asyncio.sleep(3)
        request.report_first_token()
    assert scenario.dispatch_times[2] < 16


@in_simulated_time
async def test_request_waits_behind_the_load_of_a_peer_replica():
    scenario, other = await Scenario().warm_up(), SchedulerHarness(1)
    local_peers, remote_peers = (
        PeerReplicas(harness.fleet, lambda: None) for harness in (scenario.harness, other)
    )
    other.dispatch_request(scenario.build_prompt(10))
    local_peers.apply_update(remote_peers.encode_update(complete=True))
    first = await scenario.submit_request("a", 10)
    assert scenario.dispatch_times["a"] > 9
    first.fail_request()
    local_peers.expire_peers(before=scenario.now() + 1)
    await asyncio.gather(scenario.submit_request("b", 10), scenario.submit_request("c", 10))
    assert scenario.dispatch_times["c"] - scenario.dispatch_times["b"] > 9


@in_simulated_time
async def test_path_that_runs_no_model_bypasses_an_enabled_queue():
    scenario = await Scenario(queue={"enabled": True}).warm_up()
    await scenario.submit_request("long", 50)
    scenario.submit_request("aged", 1)
    await asyncio.sleep(10)
    await scenario.submit_request("tokenize", 1, path="/tokenize")
    assert scenario.dispatch_times["tokenize"] == pytest.approx(10)


@in_simulated_time
async def test_short_prompts_go_first_when_pods_are_at_their_in_flight_limit():
    scenario = await Scenario(queue={"enabled": True, "maxInFlightPerPod": 1}).warm_up()
    running = await scenario.submit_request("a", 1)
    waiting = [scenario.submit_request("long", 9), scenario.submit_request("short", 3)]
    await asyncio.sleep(1)
    running.report_first_token().complete_request()
    await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
    assert list(scenario.dispatch_times) == ["a", "short"]


@in_simulated_time
async def test_dispatchable_request_does_not_displace_one_that_has_no_pod():
    scenario = await Scenario(queue={"maxRequests": 2}).warm_up()
    server = MODEL_SERVER.parse(with_annotations(build_model_server("cold"), hold_timeout="1m"))
    route = MODEL_ROUTE.parse(build_model_route("cold"))
    scenario.harness.store.put_server(server.meta, server.spec, [])
    scenario.harness.store.routes.put(route.meta.key, Route(route.meta, route.spec))
    cold = [scenario.submit_request(number, 1, model="cold") for number in range(2)]
    await asyncio.gather(scenario.submit_request("a", 10), scenario.submit_request("b", 10))
    assert not any(request.done() for request in cold)


@pytest.mark.plain_only  # It wraps a method.
@in_simulated_time
async def test_dispatch_cycles_of_a_large_fleet_are_rate_limited():
    scenario = await Scenario(30).warm_up()
    await asyncio.gather(*(scenario.submit_request(number, 10) for number in range(30)))
    contexts = [scenario.harness.admit_request(scenario.build_prompt(3)) for _ in range(20)]
    selector = scenario.harness.director.selector
    selector.schedule = Mock(wraps=selector.schedule)
    waiting = [
        asyncio.create_task(scenario.harness.director.get_next_attempt(context))
        for context in contexts
    ]
    for _ in range(200):
        await asyncio.sleep(0.0005)
        scenario.harness.director.flow_control.notify_progress(scenario.harness.backend.key)
    assert 1 < sum(call.args[0] is contexts[0] for call in selector.schedule.call_args_list) < 40
    await asyncio.gather(*waiting)
    assert scenario.now() - scenario.started_at < 10.5


@pytest.mark.parametrize("queue", [{"maxWait": "10s"}, {"maxRequests": 8}], ids=str)
@in_simulated_time
async def test_low_priority_never_overtakes_a_higher_one_at_a_queue_limit(queue):
    scenario = await Scenario(queue=queue).warm_up()
    low = [
        scenario.submit_request(number, 2, tenant="batch", priority="low") for number in range(9)
    ]
    for number in range(8):
        await asyncio.sleep(2)
        low += [
            scenario.submit_request(f"low {number} {n}", 2, tenant="batch", priority="low")
            for n in range(2)
        ]
        arrived_at = scenario.now() - scenario.started_at
        await scenario.submit_request("high", 0.1, tenant="chat", priority="high")
        engine = scenario.harness.engines[0]
        backlog = engine.load.pending_prefill_tokens / 1000 - (
            scenario.now() - engine.load.prefill_started_at
        )
        assert scenario.dispatch_times["high"] - arrived_at + backlog < 2.5
    results = await asyncio.gather(*low, return_exceptions=True)
    assert any(isinstance(result, Exception) for result in results) == ("maxRequests" in queue)


@in_simulated_time
async def test_dispatch_from_beyond_the_horizon_does_not_flush_the_queue():
    scenario = await Scenario(2).warm_up()
    scenario.harness.set_model_list(0, ["demo", "sql"])
    scenario.harness.set_model_list(1, ["demo"])
    waiting = [
        scenario.submit_request(number, 3, model="sql", tenant="batch") for number in range(100)
    ]
    await scenario.submit_request("base", 5, tenant="batch")
    assert sum(task.done() for task in waiting) <= 2


@in_simulated_time
async def test_enabled_queue_times_out_a_deferred_request():
    scenario = await Scenario(queue={"enabled": True, "maxWait": "2s"}).warm_up()
    await scenario.submit_request("long", 10, tenant="a")
    with pytest.raises(RouterError, match="queue timeout"):
        await scenario.submit_request("deferred", 3, tenant="a", stream=False)


@in_simulated_time
async def test_low_priority_request_at_a_full_queue_is_dispatched_if_its_server_has_no_backlog():
    scenario = await Scenario(queue={"maxRequests": 1}).warm_up()
    await scenario.submit_request("long", 10, tenant="a", priority="low")
    queue, other_context = (
        scenario.harness.director.flow_control,
        scenario.harness.admit_request(tenant="b"),
    )
    queue._queues.add(other_context, Key("default", "other"), SATURATED, queue._config)
    await scenario.submit_request("next", 3, tenant="a", priority="low")
    assert scenario.dispatch_times["next"] < 1


@in_simulated_time
async def test_deferred_request_uses_the_model_that_its_server_has_at_dispatch():
    scenario = await Scenario().warm_up()
    await scenario.submit_request("running", 10)
    deferred = scenario.submit_request("deferred", 10)
    await asyncio.sleep(1)
    server = MODEL_SERVER.parse(build_model_server("demo", model="renamed"))
    pods = list(scenario.harness.backend.server.pods.values())
    scenario.harness.store.put_server(server.meta, server.spec, pods)
    assert (await deferred).attempt.model == "renamed"
