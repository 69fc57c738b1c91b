"""The fault schedule. The faults of a round overlap, since detecting a wedge takes 20 s."""

import asyncio
import random
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

import psutil

from testkit.chaos.deployment import SERVERS, STANDBY, ChaosDeployment
from testkit.chaos.faults import FaultInjector, count_mid_text_continuations
from testkit.chaos.report import ChaosResult, OutageResult
from testkit.chaos.traffic import SHAPES, TrafficGenerator
from testkit.cluster import Cluster
from testkit.engine import EngineFactory, ErrorStatus
from testkit.router import Routers
from testkit.wait import wait_until

CLIENT_COUNT = 48
OUTAGE_REQUESTS = 5000
_ROUND_TIMEOUT = 300


class ChaosRunner:
    def __init__(
        self, cluster: Cluster, engines: EngineFactory, routers: Routers, directory: Path
    ) -> None:
        self._engines = engines
        self._deployment = ChaosDeployment(cluster, engines, routers, directory)
        self._traffic = TrafficGenerator(self._deployment.replicas)
        self._faults = FaultInjector(self._traffic)
        self._megabytes_by_request_count: dict[int, float] = {}

    async def run(self, requests: int) -> ChaosResult:
        """Run whole rounds until `requests` have completed, and then a total outage."""
        deployment, traffic, rounds = self._deployment, self._traffic, 0
        reference = await self._engines.start()
        await asyncio.gather(traffic.record_references(reference.url), deployment.start())
        async with asyncio.TaskGroup() as group:
            for _ in range(CLIENT_COUNT):
                group.create_task(traffic.run_client())
            group.create_task(self._watch_memory())
            while not rounds or traffic.stats.sent < requests:
                async with asyncio.timeout(_ROUND_TIMEOUT):
                    await self._run_round(SERVERS[rounds % 2], SERVERS[1 - rounds % 2])
                rounds += 1
            traffic.stopped = True
        routed_engines = [engine for engine in self._engines.started if engine is not reference]
        rerouted_counts, continued = (
            self._faults.count_rerouted(routed_engines),
            count_mid_text_continuations(routed_engines),
        )
        counters, standby = (
            await deployment.get_counters(),
            len(deployment.pods[STANDBY][0].requests),
        )
        before_outage = self._get_rss_megabytes()
        outage = await self._run_outage()
        await asyncio.gather(*map(traffic.send_and_check, SHAPES))
        with suppress(AssertionError):
            await wait_until(self._is_idle)
        halfway = next(
            mb
            for sent, mb in self._megabytes_by_request_count.items()
            if sent >= traffic.stats.sent / 2
        )
        return ChaosResult(
            stats=traffic.stats,
            events=deployment.events,
            rerouted_counts=rerouted_counts,
            continued=continued,
            counters=counters,
            standby_requests=standby,
            outage=outage,
            exit_codes=deployment.exit_codes,
            nonzero_gauges=await deployment.get_nonzero_gauges(),
            megabytes=(halfway, before_outage, self._get_rss_megabytes()),
        )

    async def _run_round(self, first: str, second: str) -> None:
        deployment, inject_and_recover = self._deployment, self._faults.inject_and_recover
        await _run_concurrently(
            inject_and_recover("Wedge", ("wedge", deployment.pods[first][:1])),
            self._disrupt_cluster(first),
            self._inject_engine_faults(second),
            inject_and_recover("Provider returns 429", ("429", [deployment.provider])),
        )
        await inject_and_recover(
            "All but the standby fail",
            ("kill", deployment.pods[first]),
            ("dead-core", deployment.pods[second]),
            ("429", [deployment.provider]),
        )

    async def _disrupt_cluster(self, server: str) -> None:
        deployment = self._deployment
        await deployment.edit_route()
        await deployment.restart_api_server()
        await _run_concurrently(
            self._replace_engine(server), deployment.edit_route(), deployment.replace_replica()
        )

    async def _inject_engine_faults(self, server: str) -> None:
        inject_and_recover, pods = self._faults.inject_and_recover, self._deployment.pods[server]
        one, other, last = ([pod] for pod in random.sample(pods, len(pods)))
        await _run_concurrently(
            inject_and_recover("Sleep", ("sleep", one)),
            inject_and_recover("Dead core", ("dead-core", other)),
        )
        await _run_concurrently(
            inject_and_recover("SIGTERM", ("sigterm", last)),
            inject_and_recover("Overload", ("overload", one)),
        )
        await inject_and_recover("A whole server fails", ("dead-core", pods))

    async def _replace_engine(self, server: str) -> None:
        engine = self._deployment.pods[server][-1]
        await self._faults.inject_fault("Killed and replaced", ("kill", [engine]))
        replacement = await self._deployment.replace_pod(server, engine)

        def is_used_by_every_replica() -> bool:
            records = filter(self._faults.is_client_request, replacement.requests)
            replicas = {self._faults.get_sent_request(record).replica for record in records}
            return replicas.issuperset(self._deployment.replicas)

        await wait_until(is_used_by_every_replica, 90)

    async def _run_outage(self) -> OutageResult:
        """Make every engine return 500. Attempts include retries from the routers' full budgets."""
        engines, shapes = self._deployment.engines, iter(random.choices(SHAPES, k=OUTAGE_REQUESTS))
        before, rejected = sum(len(engine.requests) for engine in engines), 0

        async def run_client() -> None:
            nonlocal rejected
            for shape in shapes:
                response = await self._traffic.send(shape)
                rejected += response.status >= 500

        for engine in engines:
            engine.inject_fault(ErrorStatus(500))
        await _run_concurrently(*(run_client() for _ in range(CLIENT_COUNT)))
        for engine in engines:
            engine.clear_faults()
        attempts = sum(len(engine.requests) for engine in engines) - before
        return OutageResult(OUTAGE_REQUESTS, rejected, attempts)

    async def _is_idle(self) -> bool:
        return not await self._deployment.get_nonzero_gauges()

    async def _watch_memory(self) -> None:
        while not self._traffic.stopped:
            await asyncio.sleep(0.5)
            self._megabytes_by_request_count[self._traffic.stats.sent] = self._get_rss_megabytes()

    def _get_rss_megabytes(self) -> float:
        return psutil.Process(self._deployment.replicas[0].process.pid).memory_info().rss / 1e6


async def _run_concurrently(*steps: Coroutine[object, object, None]) -> None:
    async with asyncio.TaskGroup() as group:
        for step in steps:
            group.create_task(step)
