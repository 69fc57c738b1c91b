"""Replays a workload in simulated time: real directors and simulated engines, with no sockets.

A run takes seconds and is deterministic, and a router can be given the exact cache contents.
"""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from router.engines.prefix_cache import PrefixCache
from router.engines.prefix_index import compute_stable_hash
from router.engines.sources.evictions import EvictionTracker
from router.engines.sources.replicas import PeerReplicas
from router.protocol.engine_metrics import SumAndCount
from router.simulator.batch import BatchModel
from router.simulator.cache import compute_block_hashes
from router.simulator.kv_events import KvEventPublisher
from router.simulator.options import EngineOptions
from router.simulator.rank import Rank
from router.simulator.request import BYTES_PER_TOKEN, Generation
from testkit import simulated_time
from testkit.scheduling import SchedulerHarness
from testkit.simulation.workloads import TrafficWorkload, WorkloadRequest

NETWORK_SECONDS = 0.002
# A trace gives all requests of a burst the same arrival time.
MIN_ARRIVAL_GAP_SECONDS = 0.002
# vLLM's API server tokenizes a prompt before the engine sees it.
TOKENIZING_SECONDS = 3e-6


@dataclass(frozen=True)
class SimulationSetup:
    late_binding: bool = True
    queue: bool = False
    stream: bool = True
    replicas: int = 1
    valkey: bool = True
    caches: Literal["guess", "usage", "events", "exact"] = "usage"
    """The router's source of cache state. `events` and `exact` include usage."""
    bypass: int = 0
    """One request in every `bypass` goes directly to an engine. 0 means none."""
    delay: Callable[[int], float] | None = None
    """Maps a request's index to the extra delay before its first token reaches the router."""
    choose: Callable[[Sequence[BatchModel]], int] | None = None
    """Selects the pod's index in place of the router's scheduler."""


class ServedRequest(NamedTuple):
    pod: int
    first_token: float
    end_to_end: float
    ended_at: float
    prompt_tokens: int
    cached_tokens: int


def replay_workload(workload: TrafficWorkload, setup: SimulationSetup) -> list[ServedRequest]:
    """Replay `workload`, and return the results in the order of its requests."""

    async def run() -> list[ServedRequest]:
        return await _Simulation(workload, setup).run()

    return simulated_time.run_in_simulated_time(run())


def compute_hit_rate(served: Sequence[ServedRequest]) -> float:
    return sum(s.cached_tokens for s in served) / sum(s.prompt_tokens for s in served)


def measure_throughput(workload: TrafficWorkload, setup: SimulationSetup) -> float:
    """Return requests per second until the last first token. Use a load above saturation."""
    served = replay_workload(workload, setup)
    return len(served) / max(s.ended_at - s.end_to_end + s.first_token for s in served)


def connect_replicas(routers: Sequence[SchedulerHarness]) -> list[PeerReplicas]:
    """Exchange load updates between routers, as Valkey does. The caller must expire peers."""
    loop = asyncio.get_running_loop()

    def connect(router: SchedulerHarness) -> PeerReplicas:
        def publish_update() -> None:
            update = peers.encode_update(complete=False)
            for receiver in all_peers:
                loop.call_later(NETWORK_SECONDS, receiver.apply_update, update)

        peers = router.fleet.publisher = PeerReplicas(
            router.fleet, lambda: loop.call_soon(publish_update)
        )
        peers._id = str(routers.index(router))  # Breaks ties between replicas.
        return peers

    all_peers = list(map(connect, routers))
    return all_peers


class _ExactCache(PrefixCache):
    def __init__(self, has_block: Callable[[int], bool]) -> None:
        super().__init__()
        self._has_block = has_block

    def count_matching_blocks(self, hashes: list[int]) -> int:
        return len(hashes) - bisect_left(hashes[::-1], True, key=self._has_block)


class _Simulation:
    def __init__(self, workload: TrafficWorkload, setup: SimulationSetup) -> None:
        self._workload, self._setup = workload, setup
        self._loop = asyncio.get_running_loop()
        self._options = [EngineOptions(hardware=h, stream_interval=1 << 20) for h in workload.fleet]
        self._ranks = list(map(Rank, self._options))
        self._batches = [rank.batch for rank in self._ranks]
        queue = {"lateBinding": setup.late_binding, "enabled": setup.queue}
        pods, clock = len(self._ranks), self._loop.time
        self._routers = [
            SchedulerHarness(pods, queue=queue, clock=clock) for _ in range(setup.replicas)
        ]
        self._peers = connect_replicas(self._routers) if setup.replicas > 1 and setup.valkey else []
        self._engine_block: dict[int, int] = {}
        self._pending_blocks: defaultdict[int, list[set[int]]] = defaultdict(list)
        for pod in range(pods):
            if setup.caches == "events":
                self._subscribe_to_events(pod)
            elif setup.caches == "exact":
                self._install_exact_cache(pod)

    async def run(self) -> list[ServedRequest]:
        background_tasks = [
            asyncio.create_task(self._poll_engines()),
            asyncio.create_task(self._reset_caches()),
        ]
        request_tasks = []
        for index, request in enumerate(self._workload.requests):
            await asyncio.sleep(max(request.arrival - self._loop.time(), MIN_ARRIVAL_GAP_SECONDS))
            request_tasks.append(asyncio.create_task(self._send_request(index, request)))
        served = await asyncio.gather(*request_tasks)
        for task in background_tasks:
            task.cancel()
        return served

    async def _send_request(self, index: int, request: WorkloadRequest) -> ServedRequest:
        setup, prompt = self._setup, request.build_prompt().encode()
        sent_at = self._loop.time()
        router, in_flight = self._routers[index % len(self._routers)], None
        if setup.bypass and not index % setup.bypass:
            pod = index // setup.bypass % len(self._ranks)
        elif setup.choose:
            pod = setup.choose(self._batches)
        else:
            hashes = self._map_blocks(prompt) if setup.caches == "exact" else set()
            in_flight = await router.dispatch_through_queue(prompt, stream=setup.stream)
            self._pending_blocks[pod := in_flight.pod].append(hashes)
        await asyncio.sleep(NETWORK_SECONDS + TOKENIZING_SECONDS * request.prompt_tokens)
        rank = self._ranks[pod]
        with rank.open_job(
            Generation("demo", prompt, request.output_tokens, stream=True)
        ) as progress:
            rank.submit(job := progress.job)
            await progress.wait_for_tokens(1)
            if setup.delay:
                await asyncio.sleep(setup.delay(index))
            first_token = self._loop.time() - sent_at
            if in_flight:
                self._pending_blocks[pod].remove(hashes)
                in_flight.report_first_token()
            await progress.wait_for_tokens(request.output_tokens)
        if in_flight:
            in_flight.complete_request(
                job.generated_tokens, 0 if setup.caches == "guess" else job.cached_tokens
            )
        now = self._loop.time()
        return ServedRequest(
            pod, first_token, now - sent_at, now, job.prompt_tokens, job.cached_tokens
        )

    async def _poll_engines(self) -> None:
        while True:
            for pod, (rank, batch) in enumerate(zip(self._ranks, self._batches, strict=True)):
                rank.advance_batch()
                size = self._workload.reported_cache_tokens or batch.hardware.cache_tokens
                load = {"running": batch.running_count, "waiting": batch.waiting_count}
                for router in self._routers:
                    router.apply_metrics(
                        pod,
                        kv_usage=batch.kv_usage,
                        cache_tokens=size,
                        tpot=SumAndCount(
                            batch.totals.inter_token.sum, batch.totals.inter_token.counts.total()
                        ),
                        **load,
                    )
            for peers in self._peers:
                peers.expire_peers(before=self._loop.time() - 3)
            await asyncio.sleep(1)

    async def _reset_caches(self) -> None:
        for reset_at, pod in self._workload.cache_resets:
            await asyncio.sleep(reset_at - self._loop.time())
            self._batches[pod].cache.reset()

    def _subscribe_to_events(self, pod: int) -> None:
        subscribers = [EvictionTracker(router.engines[pod].cache) for router in self._routers]

        def send(frames: list[bytes]) -> None:
            for subscriber in subscribers:
                self._loop.call_later(NETWORK_SECONDS, subscriber.apply_message, frames)

        self._ranks[pod].publisher = KvEventPublisher(
            self._options[pod], 0, self._batches[pod].cache, send
        )

    def _install_exact_cache(self, pod: int) -> None:
        cache, pending_blocks = self._batches[pod].cache, self._pending_blocks[pod]

        def has_block(block: int) -> bool:
            return self._engine_block[block] in cache or any(
                block in blocks for blocks in pending_blocks
            )

        for router in self._routers:
            router.engines[pod].cache = _ExactCache(has_block)

    def _map_blocks(self, prompt: bytes) -> set[int]:
        """Map each router block to the engine block in which it ends. Return the router hashes."""
        layout, size = self._routers[0].fleet.index.layout, self._options[0].hardware.block_tokens
        router_hashes = layout.compute_hashes(compute_stable_hash("demo"), prompt)
        engine_hashes = compute_block_hashes(prompt, size * BYTES_PER_TOKEN, scope=b"\0") or [0]
        for block, end in zip(router_hashes, layout.ends[1:], strict=False):
            self._engine_block[block] = engine_hashes[max(end // (size * BYTES_PER_TOKEN) - 1, 0)]
        return set(router_hashes)
