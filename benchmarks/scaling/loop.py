"""One run in simulated time: real routers, simulated engines, and an autoscaler.

The routers observe only what they would in a cluster: requests, responses, pod readiness and engine
metrics. Every signal is read from those metrics and from the routers' own.
"""

import asyncio
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from benchmarks.scaling.autoscaler import SYNC_PERIOD, Autoscaler
from benchmarks.scaling.scenarios import TPOT_OBJECTIVE, Scenario
from datastore.meta import Key
from datastore.pod import Pod
from router.protocol.engine_metrics import EngineMetrics, SumAndCount
from router.protocol.errors import RouterError
from router.simulator.options import EngineOptions
from router.simulator.rank import Rank
from router.simulator.request import Generation
from testkit import simulated_time
from testkit.scheduling import InFlightRequest, SchedulerHarness
from testkit.simulation.model import (
    MIN_ARRIVAL_GAP_SECONDS,
    NETWORK_SECONDS,
    TOKENIZING_SECONDS,
    connect_replicas,
)
from testkit.simulation.workloads import WorkloadRequest

POD_STARTUP_SECONDS = 100.0


class ScalingSignals(NamedTuple):
    required: float | None
    queue: float
    """Requests that wait in the routers and in the engines."""
    in_flight: float
    """Includes the waiting requests."""


@dataclass(frozen=True)
class ScalingRule:
    signal: str
    """A field of `ScalingSignals`."""
    threshold: float = 1.0
    scrapes: int = 1
    """The number of scrapes that the query averages."""
    routers: int = 1
    valkey: bool = False


class ScalingResult(NamedTuple):
    rule: ScalingRule
    ttft_attainment: float
    """The fraction of all requests that met the TTFT objective."""
    tpot_attainment: float
    """The fraction that met the TPOT objective."""
    pod_seconds: float
    """From each pod's creation to the end of its last request, or of the arrivals."""
    values: list[float | None]
    """The signal's value at each scrape."""


def run_scenario(
    scenario: Scenario, rule: ScalingRule, min_attainment: float = 0.0
) -> ScalingResult | None:
    """Run `scenario`. Return None as soon as TTFT attainment cannot reach `min_attainment`."""

    async def simulate() -> ScalingResult | None:
        return await _ScalingSimulation(scenario, rule).run(min_attainment)

    return simulated_time.run_in_simulated_time(simulate())


@dataclass(eq=False)
class _SimulatedPod:
    key: Key
    rank: Rank
    created_at: float
    ready: bool = False
    deleted_at: float = math.inf
    busy_until: float = 0.0


class _ScalingSimulation:
    def __init__(self, scenario: Scenario, rule: ScalingRule) -> None:
        self._scenario, self._rule = scenario, rule
        self._loop = asyncio.get_running_loop()
        self._now: Callable[[], float] = self._loop.time
        self._routers = [
            SchedulerHarness(0, queue={}, clock=self._now) for _ in range(rule.routers)
        ]
        self._peers = connect_replicas(self._routers) if rule.valkey else []
        self._options = EngineOptions(hardware=scenario.hardware, stream_interval=1 << 20)
        self._pods: dict[str, _SimulatedPod] = {}
        self._live_pods: list[_SimulatedPod] = []
        self._values: list[float | None] = []
        self._ttft_miss_count = self._tpot_met_count = 0

    async def run(self, min_attainment: float) -> ScalingResult | None:
        requests = self._scenario.requests
        self._scale_pods(self._scenario.pods, start_seconds=0)
        background_tasks = [
            asyncio.create_task(self._poll_engines()),
            asyncio.create_task(self._autoscale()),
        ]
        request_tasks = []
        for router, request in zip(itertools.cycle(self._routers), requests):
            await asyncio.sleep(max(request.arrival - self._now(), MIN_ARRIVAL_GAP_SECONDS))
            request_tasks.append(asyncio.create_task(self._send_request(router, request)))
            if 1 - self._ttft_miss_count / len(requests) < min_attainment:
                return None
        end = self._now()
        await asyncio.gather(*request_tasks)
        for task in background_tasks:
            if not task.cancel():
                task.result()
        pod_seconds = sum(
            max(min(max(pod.deleted_at, pod.busy_until), end) - pod.created_at, 0)
            for pod in self._pods.values()
        )
        ttft_attainment, tpot_attainment = (
            1 - self._ttft_miss_count / len(requests),
            self._tpot_met_count / len(requests),
        )
        return ScalingResult(
            self._rule, ttft_attainment, tpot_attainment, pod_seconds, self._values
        )

    async def _send_request(self, router: SchedulerHarness, request: WorkloadRequest) -> None:
        prompt, sent_at = request.build_prompt().encode(), self._now()
        context = router.admit_request(prompt)
        try:
            in_flight = InFlightRequest(
                router, context, await router.director.get_next_attempt(context)
            )
        except RouterError as error:
            router.director.fail_request(context, error)
            router.director.end_request(context, error.status)
            self._ttft_miss_count += 1
            return
        pod = self._pods[in_flight.attempt.engine.name]
        await asyncio.sleep(NETWORK_SECONDS + TOKENIZING_SECONDS * request.prompt_tokens)
        generation = Generation("demo", prompt, request.output_tokens, stream=True)
        with pod.rank.open_job(generation) as progress:
            pod.rank.submit(job := progress.job)
            await progress.wait_for_tokens(1)
            first_token_at = self._now()
            self._ttft_miss_count += first_token_at - sent_at > self._scenario.get_ttft_objective(
                request
            )
            in_flight.report_first_token()
            await progress.wait_for_tokens(request.output_tokens)
        in_flight.complete_request(job.generated_tokens, job.cached_tokens)
        pod.busy_until = self._now()
        self._tpot_met_count += self._now() - first_token_at <= TPOT_OBJECTIVE * (
            job.generated_tokens - 1
        )

    async def _autoscale(self) -> None:
        """Scale once per sync period, on a scrape that is half a period old."""
        rule, autoscaler = self._rule, Autoscaler(self._rule.threshold, self._scenario.pods)
        while True:
            await asyncio.sleep(SYNC_PERIOD / 2)
            self._values.append(getattr(self._scrape_signals(), rule.signal))
            values = self._values[-rule.scrapes :]
            await asyncio.sleep(SYNC_PERIOD / 2)
            known = [value for value in values if value is not None]
            mean = fmean(known) if len(known) == len(values) else None
            self._scale_pods(autoscaler.compute_replicas(mean))

    def _scrape_signals(self) -> ScalingSignals:
        def get_series(name: str) -> list[float]:
            return [value for page in pages for value in page[name].values()]

        pages = [router.collect_metrics() for router in self._routers]
        required = get_series("inferlane_required_replicas")
        queue = sum(get_series("inferlane_waiting_requests"))
        queue += sum(pod.rank.batch.waiting_count for pod in self._live_pods)
        in_flight = sum(get_series("kthena_router_active_downstream_requests"))
        return ScalingSignals(sum(required) if required else None, queue, in_flight)

    def _scale_pods(self, replicas: int, start_seconds: float = POD_STARTUP_SECONDS) -> None:
        """Add pods, or delete the newest like a ReplicaSet. Deleted pods finish their requests."""
        while len(self._live_pods) > replicas:
            self._live_pods.pop().deleted_at = self._now()
        while len(self._live_pods) < replicas:
            pod = _SimulatedPod(
                Key("default", f"pod-{len(self._pods)}"), Rank(self._options), self._now()
            )
            self._pods[str(pod.key)] = pod
            self._live_pods.append(pod)
            pod.ready = not start_seconds
            self._loop.call_later(start_seconds, self._mark_ready, pod)
        self._bind_pods()

    def _mark_ready(self, pod: _SimulatedPod) -> None:
        pod.ready = True
        self._bind_pods()

    def _bind_pods(self) -> None:
        pods = [Pod(pod.key, "", {}, "127.0.0.1", "Running", pod.ready) for pod in self._live_pods]
        for router in self._routers:
            router.bind_pods(pods)

    async def _poll_engines(self) -> None:
        while True:
            for pod in (pod for pod in self._live_pods if pod.ready):
                pod.rank.advance_batch()
                batch = pod.rank.batch
                per_token = batch.totals.inter_token
                metrics = EngineMetrics(
                    running=batch.running_count,
                    waiting=batch.waiting_count,
                    kv_usage=batch.kv_usage,
                    cache_tokens=batch.hardware.cache_tokens,
                    tpot=SumAndCount(per_token.sum, per_token.counts.total()),
                )
                for router in self._routers:
                    engine = router.backend.by_pod[pod.key]
                    engine.apply_metrics(metrics, engine.load.request_count, self._now())
                    router.fleet.notify_engine_observed(engine)
            for peers in self._peers:
                peers.expire_peers(before=self._now() - 3)
            await asyncio.sleep(1)
