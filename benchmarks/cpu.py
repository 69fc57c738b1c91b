"""The CPU time that each router spends per request and per streamed chunk, and its memory.

    python -m benchmarks.cpu [--program PATH]

All routers run at once in front of the same four engines, and receive the same load in turn.
inferlane has its default settings: metrics, the access log, usage accounting and its scheduler.
"""

import argparse
import asyncio
import io
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

import aiohttp
import orjson
import uvloop

from benchmarks.agent_turns import BYTES_PER_MESSAGE, TURNS_PER_SESSION, AgentTurns
from benchmarks.contenders import parse_options, print_table, run_routers
from benchmarks.engines import run_engines
from testkit.processes import ServerProcess

STREAMS, STREAM_TOKENS, TOKEN_SECONDS = 200, 150, 0.025
CONNECTIONS = (16, 64)
PARTS = ("chunks", "64k", "1k", "lines", "agent", "memory")
AGENT_COUNT = 16
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_JSON_HEADERS = {"Content-Type": "application/json"}
_WORDS = ["".join(random.Random(n).choices("etaoinshrdlu", k=n % 7 + 2)) for n in range(2000)]

LoadGenerator = Callable[[aiohttp.ClientSession, str], Awaitable[int]]
"""Sends traffic to a router's base URL, and returns the number of requests or chunks."""


def generate_bodies(size: int, line_breaks: bool = False, **fields: object) -> Iterator[bytes]:
    """Yield completion bodies: half is one of eight shared prefixes, and half is unique.

    With `line_breaks` the prompt has JSON escapes, which a router has to decode.
    """
    rng = random.Random(size)
    texts = [" ".join(rng.choices(_WORDS, k=size))[: size // 2] for _ in range(8)]
    texts = [text.replace(" e", "\ne") for text in texts] if line_breaks else texts
    while True:
        prompt = f"{rng.choice(texts)} {random.getrandbits(64)} {rng.choice(texts)}"
        yield orjson.dumps({"model": "demo", "prompt": prompt, **fields})


async def send_requests(
    size: int,
    count: int,
    session: aiohttp.ClientSession,
    url: str,
    concurrency: int = 16,
    line_breaks: bool = False,
) -> int:
    bodies, remaining = generate_bodies(size, line_breaks, max_tokens=16), iter(range(count))

    async def run_client() -> None:
        for _ in remaining:
            async with session.post(
                url + _COMPLETIONS, data=next(bodies), headers=_JSON_HEADERS
            ) as response:
                await response.read()

    await asyncio.gather(*(run_client() for _ in range(concurrency)))
    return count


async def send_agent_turns(
    turns: AgentTurns, sessions_per_agent: int, session: aiohttp.ClientSession, url: str
) -> int:
    async def run_agent() -> None:
        for _ in range(sessions_per_agent):
            for body in turns.iter_session():
                data = io.BytesIO(body)  # aiohttp warns about a large body of bytes.
                async with session.post(url + _CHAT, data=data, headers=_JSON_HEADERS) as response:
                    await response.read()

    await asyncio.gather(*(run_agent() for _ in range(AGENT_COUNT)))
    return AGENT_COUNT * sessions_per_agent * TURNS_PER_SESSION


async def send_streams(session: aiohttp.ClientSession, url: str) -> int:
    bodies = generate_bodies(1024, max_tokens=STREAM_TOKENS, stream=True)

    async def run_client() -> int:
        async with session.post(
            url + _COMPLETIONS, data=next(bodies), headers=_JSON_HEADERS
        ) as response:
            body = await response.read()
        if not body.endswith(b"data: [DONE]\n\n"):
            raise SystemExit(f"{url} ended a stream without [DONE]")
        return body.count(b"data:")

    return sum(await asyncio.gather(*(run_client() for _ in range(STREAMS))))


def create_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)


async def measure_cpu(
    servers: dict[str, ServerProcess], load: LoadGenerator, rounds: int
) -> dict[str, list[float]]:
    """Return the CPU µs per request or chunk in each round, after one warm-up round."""
    costs: dict[str, list[float]] = {name: [] for name in servers}
    for _ in range(rounds + 1):
        for name, server in servers.items():
            async with create_session() as session:
                before = server.get_cpu_seconds()
                units = await load(session, server.url)
                costs[name].append((server.get_cpu_seconds() - before) / units * 1e6)
    return {name: samples[1:] for name, samples in costs.items()}


async def measure_stream_memory(
    server: ServerProcess, count: int, max_tokens: int, wait_seconds: float
) -> float:
    """Return the growth of RSS in KB per stream, with `count` streams open and unread."""
    bodies = generate_bodies(1024, max_tokens=max_tokens, stream=True)
    async with create_session() as session:
        post = partial(session.post, server.url + _COMPLETIONS, headers=_JSON_HEADERS)
        (await post(data=next(bodies))).close()
        before = server.process.memory_info().rss
        responses: list[aiohttp.ClientResponse] = []
        for _ in range(10):
            responses += await asyncio.gather(
                *(post(data=next(bodies)) for _ in range(count // 10))
            )
        await asyncio.sleep(wait_seconds)
        growth = server.process.memory_info().rss - before
        for response in responses:
            response.close()
    return growth / count / 1000


async def run_benchmark(options: argparse.Namespace) -> None:
    @contextmanager
    def start_routers(token_seconds: float) -> Iterator[dict[str, ServerProcess]]:
        with run_engines(4, token_seconds) as urls, run_routers(urls, options) as servers:
            yield servers

    parts = options.part or PARTS
    if "chunks" in parts:
        with start_routers(TOKEN_SECONDS) as servers:
            costs = await measure_cpu(servers, send_streams, options.rounds)
        print_table(f"µs per chunk, of {STREAMS} paced streams", costs, "0.8")
    for part, size, count, target in (("64k", 65536, 1000, "0.6"), ("1k", 1024, 3000, "0.9")):
        for connections in CONNECTIONS if part in parts else ():
            with start_routers(0) as servers:
                load = partial(send_requests, size, count, concurrency=connections)
                costs = await measure_cpu(servers, load, options.rounds)
            print_table(f"µs per {size // 1024} KB request, {connections} at a time", costs, target)
    if "lines" in parts:
        with start_routers(0) as servers:
            load = partial(send_requests, 65536, 1000, concurrency=64, line_breaks=True)
            costs = await measure_cpu(servers, load, options.rounds)
        print_table("µs per 64 KB request with line breaks, 64 at a time", costs, "none")
    for message_count, sessions_per_agent, target in ((200, 2, "0.35"), (1000, 1, "none")):
        if "agent" in parts:
            with start_routers(0) as servers:
                load = partial(send_agent_turns, AgentTurns(message_count), sessions_per_agent)
                costs = await measure_cpu(servers, load, options.rounds)
            kilobytes = message_count * BYTES_PER_MESSAGE // 1000
            title = f"µs per agent turn of {message_count:,} messages and {kilobytes:,} KB"
            print_table(title, costs, target)
    for title, token_seconds, shape, target in (
        ("KB per open stream, of 2,000", 0.25, (2000, 10_000, 1), "25 KB"),
        ("KB per client that stops reading", 0.0001, (10, 100_000, 10), "none"),
    ):
        if "memory" in parts:
            with start_routers(token_seconds) as servers:
                usage = {
                    name: [await measure_stream_memory(server, *shape)]
                    for name, server in servers.items()
                }
            print_table(title, usage, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--part", action="append", choices=PARTS, help="by default all")
    parser.add_argument("--rounds", type=int, default=5)
    uvloop.run(run_benchmark(parse_options(parser)))


if __name__ == "__main__":
    main()
