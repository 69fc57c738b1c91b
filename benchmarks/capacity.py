"""The number of 40 token/s streams that one core sustains with at most 20 ms added at p99.

    python -m benchmarks.capacity [--program PATH]

The routers are pinned to one core. This process runs both the engines and the clients on another.
Each token carries its write timestamp. So that this process uses less CPU than the router, only one
stream in ten is timed; the tokens of the others are counted at the end. Concurrent direct streams
measure the delay that the router does not cause.
"""

import argparse
import asyncio
import os
import re
import socket
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import count
from time import monotonic
from typing import override

import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from benchmarks.contenders import parse_options, print_table, run_routers
from benchmarks.cpu import generate_bodies
from router.simulator.engine import SimulatedEngine
from router.simulator.options import EngineOptions
from testkit.processes import ServerProcess

SLOTS, TICK_SECONDS = 25, 0.001
MAX_ADDED_DELAY, MEASURE_SECONDS = 0.020, 2.0
MIN_STREAMS, MAX_STREAMS, BISECTION_STEPS = 200, 6400, 6
_EVENT = (
    b'data: {"id":"cmpl-5f0c2a9e7b1d4c3a8e6f2d9b4a7c1e08","object":"text_completion",'
    b'"created":1700000000,"model":"demo","choices":[{"index":0,"text":"@%.6f@","logprobs":null,'
    b'"finish_reason":null}]}\n\n'
)
_TIMESTAMP = re.compile(rb"@([0-9.]+)@")


class GeneratorBehindError(Exception):
    pass


class TokenPacer:
    """Writes a token to each open stream every `SLOTS` ticks, spread evenly over the ticks."""

    def __init__(self) -> None:
        self.slots: list[set[asyncio.Transport]] = [set() for _ in range(SLOTS)]
        self.stream_counter = count()
        self.ticks = 0

    async def run(self) -> None:
        due = monotonic()
        while True:
            event = _EVENT % monotonic()
            for transport in self.slots[self.ticks % SLOTS]:
                if not transport.is_closing():
                    transport.write(b"%x\r\n%b\r\n" % (len(event), event))
            self.ticks, due = (
                self.ticks + 1,
                max(due + TICK_SECONDS, monotonic() - SLOTS * TICK_SECONDS),
            )
            await asyncio.sleep(max(due - monotonic(), 0))


class PacedEngine(SimulatedEngine):
    pacer: TokenPacer

    @override
    def get_middlewares(self) -> Sequence[Middleware]:
        @web.middleware
        async def stream_tokens(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.path != "/v1/completions":
                return await handler(request)
            await request.read()
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            await response.write(_EVENT % monotonic())
            slot, transport = (
                self.pacer.slots[next(self.pacer.stream_counter) % SLOTS],
                request.transport,
            )
            assert transport is not None
            slot.add(transport)
            try:
                return await asyncio.Future()
            finally:
                slot.discard(transport)

        return [stream_tokens, *super().get_middlewares()]


async def open_stream(url: URL, body: bytes, clients: list[socket.socket]) -> None:
    """Open a stream. Its socket is added to `clients` first, so it is closed on failure too."""
    loop, client = asyncio.get_running_loop(), socket.socket()
    clients.append(client)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    client.setblocking(False)
    await loop.sock_connect(client, (url.host, url.port))
    head = b"POST /v1/completions HTTP/1.1\r\nHost: router\r\nContent-Type: application/json\r\n"
    await loop.sock_sendall(client, b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
    if not (response_head := await loop.sock_recv(client, 4096)).startswith(b"HTTP/1.1 200"):
        raise SystemExit(f"{url} responded with {response_head!r}")


def drain_socket(client: socket.socket) -> bytes:
    with suppress(BlockingIOError):
        return client.recv(1 << 20)
    return b""


async def can_sustain(url: str, direct_url: str, stream_count: int, pacer: TokenPacer) -> bool:
    loop, bodies = asyncio.get_running_loop(), generate_bodies(1024, max_tokens=10_000, stream=True)
    routed: list[socket.socket] = []
    direct: list[socket.socket] = []
    delays: dict[bool, list[float]] = {True: [], False: []}

    def record_delays(client: socket.socket, samples: list[float]) -> None:
        now = monotonic()
        samples += (
            now - float(timestamp) for timestamp in _TIMESTAMP.findall(drain_socket(client))
        )

    try:
        for clients, target, target_count in (
            (direct, direct_url, 25),
            (routed, url, stream_count),
        ):
            while batch_size := min(target_count - len(clients), 100):
                opening = asyncio.gather(
                    *(open_stream(URL(target), next(bodies), clients) for _ in range(batch_size))
                )
                await asyncio.wait_for(opening, 10)
        await asyncio.sleep(0.5)
        timed, counted = routed[::10], [c for n, c in enumerate(routed) if n % 10]
        for client in (*counted, *timed, *direct):
            drain_socket(client)
        drained_at = pacer.ticks
        await asyncio.sleep(0.2)
        for is_routed, clients in ((True, timed), (False, direct)):
            for client in clients:
                drain_socket(client)
                loop.add_reader(client, record_delays, client, delays[is_routed])
        ticks = pacer.ticks
        await asyncio.sleep(MEASURE_SECONDS)
        ticks = pacer.ticks - ticks
        for client in (*timed, *direct):
            loop.remove_reader(client)
        expected_tokens = (pacer.ticks - drained_at) / SLOTS - 1
        if ticks < 0.97 * MEASURE_SECONDS / TICK_SECONDS:
            raise GeneratorBehindError
        if min(drain_socket(client).count(b"data:") for client in counted) < 0.95 * expected_tokens:
            return False
        routed_p99, direct_p99 = (
            statistics.quantiles(samples, n=100)[98] for samples in delays.values()
        )
        return routed_p99 - direct_p99 <= MAX_ADDED_DELAY
    except TimeoutError:
        return False
    finally:
        for client in (*routed, *direct):
            client.close()
        while any(pacer.slots):
            await asyncio.sleep(0.05)


async def find_capacity(url: str, direct_url: str, pacer: TokenPacer) -> tuple[int, bool]:
    """Bisect the capacity to about 5%. Also return whether the load generator was the limit."""
    low, high, generator_limited = MIN_STREAMS, MAX_STREAMS, False
    for _ in range(BISECTION_STEPS):
        stream_count = round((low * high) ** 0.5)
        try:
            sustained = await can_sustain(url, direct_url, stream_count, pacer)
            generator_limited &= sustained
            print(
                f"{url} {'sustains' if sustained else 'fails at'} {stream_count}", file=sys.stderr
            )
        except GeneratorBehindError:
            sustained, generator_limited = False, True
        low, high = (stream_count, high) if sustained else (low, stream_count)
    return low if low > MIN_STREAMS else 0, generator_limited


async def run_benchmark(options: argparse.Namespace) -> None:
    router_cpu, generator_cpu, *_ = sorted(os.sched_getaffinity(0))
    PacedEngine.pacer = pacer = TokenPacer()
    pacing = asyncio.create_task(pacer.run())
    engines = [PacedEngine(EngineOptions()) for _ in range(4)]
    await asyncio.gather(*(engine.start() for engine in engines))
    urls = [engine.url for engine in engines]

    def start_routers(stack: ExitStack) -> dict[str, ServerProcess]:
        os.sched_setaffinity(0, {router_cpu})  # For this thread and its child processes.
        return stack.enter_context(run_routers(urls, options))

    with ExitStack() as stack:
        servers = await asyncio.to_thread(start_routers, stack)
        os.sched_setaffinity(0, {generator_cpu})
        rounds: dict[str, list[float]] = {name: [] for name in servers if "round_robin" not in name}
        generator_limited: list[str] = []
        for _ in range(options.rounds):
            for name, samples in rounds.items():
                stream_count, is_limited = await find_capacity(servers[name].url, urls[0], pacer)
                samples.append(stream_count)
                generator_limited += [name] * is_limited
    pacing.cancel()
    await asyncio.gather(*(engine.stop() for engine in engines))
    print_table("Streams on one core", rounds, "at least 1.5", select_best=max)
    for name in dict.fromkeys(generator_limited):
        frequency = f"{generator_limited.count(name)} of {options.rounds} rounds"
        print(f"\nIn {frequency}, the load generator saturated before {name} did.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    uvloop.run(run_benchmark(parse_options(parser)))


if __name__ == "__main__":
    main()
