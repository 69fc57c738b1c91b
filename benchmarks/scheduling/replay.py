"""Replays a workload over real HTTP in compressed time, and times it at the client.

Each policy gets its own process with the client and new engines. The processes run concurrently and
are mostly idle.

A latency is the client's whole wait, scaled to simulated time, so queueing in a router counts in
full. Routers and sockets are not sped up, so their time is scaled up too.
"""

import asyncio
import gc
import math
import multiprocessing
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from threading import Barrier, BrokenBarrierError
from time import perf_counter
from typing import NamedTuple, override

import aiohttp
import orjson
import psutil
import uvloop
from aiohttp import web

from benchmarks.scheduling.policies import MODEL, Policy
from router.simulator.batch import Job
from router.simulator.engine import SimulatedEngine
from router.simulator.inference import RESPONSE_BUILDER_KEY
from router.simulator.options import EngineOptions
from testkit.simulation.workloads import TrafficWorkload, WorkloadRequest

# Tokens per streamed event. Only the first and last are timed, and each event costs CPU.
STREAM_INTERVAL = 1024
REQUEST_TIMEOUT = 120


@dataclass(frozen=True)
class LatencyStats:
    """Latency statistics in simulated seconds."""

    mean: float
    median: float
    p90: float
    p99: float

    @classmethod
    def from_samples(cls, samples: Sequence[float]) -> LatencyStats:
        if len(samples) < 2:
            return cls(*[math.inf] * 4)
        percentiles = statistics.quantiles(samples, n=100, method="inclusive")
        return cls(statistics.fmean(samples), percentiles[49], percentiles[89], percentiles[98])


@dataclass(frozen=True)
class PolicyResult:
    ttft: LatencyStats
    end_to_end: LatencyStats
    failed_count: int
    cache_hit_rate: float
    # The mean part of the TTFT that was spent outside the engine.
    overhead_seconds: float


class RequestTiming(NamedTuple):
    """Wall-clock seconds from sending a request to the first and last byte of its response."""

    response_id: str
    first_byte: float
    last_byte: float


class RecordingEngine(SimulatedEngine):
    def __init__(self, options: EngineOptions, jobs: dict[str, Job]) -> None:
        super().__init__(options)
        self._jobs = jobs

    @override
    async def send_event(
        self, request: web.Request, response: web.StreamResponse, event: bytes
    ) -> None:
        self._jobs[request[RESPONSE_BUILDER_KEY].id] = request[RESPONSE_BUILDER_KEY].job
        await super().send_event(request, response, event)


@dataclass(frozen=True)
class Comparison:
    workload: TrafficWorkload
    speed: float
    cpu_utilization: float
    results: dict[Policy, PolicyResult]


def compare_policies(
    workload: TrafficWorkload, policies: Sequence[Policy], replay_rate: float
) -> Comparison:
    """Replay `workload`, sped up so that each policy gets `pace` requests per real second."""
    speed = replay_rate / workload.rate
    # A trace arrives in bursts. Stagger the policies across the gap between two bursts.
    burst_count = len({request.arrival for request in workload.requests})
    stagger = workload.seconds / speed / burst_count / len(policies)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Manager() as manager, ProcessPoolExecutor(len(policies), context) as pool:
        ready = manager.Barrier(len(policies) + 1)
        runs = {
            policy: pool.submit(_run_policy, workload, policy, speed, ready, index * stagger)
            for index, policy in enumerate(policies)
        }
        try:
            ready.wait()
        except BrokenBarrierError:
            errors = [run.exception() for run in runs.values()]
            raise next(e for e in errors if e and not isinstance(e, BrokenBarrierError)) from None
        cpu_utilization = psutil.cpu_percent(interval=workload.seconds / speed) / 100
        return Comparison(
            workload, speed, cpu_utilization, {p: run.result() for p, run in runs.items()}
        )


def _run_policy(
    workload: TrafficWorkload, policy: Policy, speed: float, ready: Barrier, delay: float
) -> PolicyResult:
    try:
        return uvloop.run(_measure_policy(workload, policy, speed, ready, delay))
    except BaseException:
        ready.abort()
        raise


async def _measure_policy(
    workload: TrafficWorkload, policy: Policy, speed: float, ready: Barrier, delay: float
) -> PolicyResult:
    async with AsyncExitStack() as stack:
        engines: list[SimulatedEngine] = []
        jobs: dict[str, Job] = {}
        for hardware in workload.fleet:
            options = EngineOptions(
                MODEL, hardware=hardware, speed=speed, stream_interval=STREAM_INTERVAL
            )
            engines.append(await stack.enter_async_context(RecordingEngine(options, jobs)))
        routers = await asyncio.to_thread(
            stack.enter_context(ExitStack()).enter_context,
            policy.serve([engine.url for engine in engines], speed),
        )
        gc.freeze()
        await asyncio.to_thread(ready.wait)
        await asyncio.sleep(delay)
        timings = await _replay_workload(workload, [router.url for router in routers], speed)

    return _summarize_timings(timings, jobs, speed)


def _summarize_timings(
    timings: Sequence[RequestTiming | None], jobs: dict[str, Job], speed: float
) -> PolicyResult:
    ttfts, latencies, overheads, prompt_tokens, cached_tokens = [], [], [], 0, 0
    for timing in filter(None, timings):
        job = jobs[timing.response_id]
        ttfts.append(timing.first_byte * speed)
        overheads.append(ttfts[-1] - (job.first_token_at - job.arrived_at))
        latencies.append(timing.last_byte * speed)
        prompt_tokens += job.prompt_tokens
        cached_tokens += job.cached_tokens
    return PolicyResult(
        ttft=LatencyStats.from_samples(ttfts),
        end_to_end=LatencyStats.from_samples(latencies),
        failed_count=timings.count(None),
        cache_hit_rate=cached_tokens / max(1, prompt_tokens),
        overhead_seconds=LatencyStats.from_samples(overheads).mean,
    )


async def _replay_workload(
    workload: TrafficWorkload, urls: Sequence[str], speed: float
) -> list[RequestTiming | None]:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT),
        headers={"Content-Type": "application/json"},
    )
    start, tasks = perf_counter(), []
    async with session, asyncio.TaskGroup() as group:
        for index, request in enumerate(workload.requests):
            await asyncio.sleep(start + request.arrival / speed - perf_counter())
            tasks.append(
                group.create_task(_time_request(session, urls[index % len(urls)], request))
            )
    return [task.result() for task in tasks]


async def _time_request(
    session: aiohttp.ClientSession, url: str, request: WorkloadRequest
) -> RequestTiming | None:
    """Send `request` and time it. Return None if the response is incomplete."""
    # sglang-router reads the whole prompt of a completion, but not of a chat.
    body = orjson.dumps(
        {
            "model": MODEL,
            "prompt": request.build_prompt(),
            "max_tokens": request.output_tokens,
            "stream": True,
        }
    )
    start = perf_counter()
    try:
        async with session.post(f"{url}/v1/completions", data=body) as response:
            # Keep-alive comments may come first.
            while (head := await response.content.readline()) and not head.startswith(b"data:"):
                pass
            first_byte = perf_counter() - start
            stream = head + await response.content.read()
    except aiohttp.ClientError, TimeoutError:
        return None
    last_byte = perf_counter() - start
    if not stream.endswith(b"data: [DONE]\n\n"):
        return None
    first_event = stream.partition(b"\n")[0].removeprefix(b"data: ")
    return RequestTiming(orjson.loads(first_event)["id"], first_byte, last_byte)
