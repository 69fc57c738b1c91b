"""Simulated engines in a separate process, so that they do not slow the load generator."""

import asyncio
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import uvloop

from router.simulator.engine import SimulatedEngine
from router.simulator.options import EngineOptions, Hardware


@contextmanager
def run_engines(count: int, token_seconds: float = 0.0) -> Iterator[list[str]]:
    """Yield the URLs of `count` engines with no prefix cache and unlimited KV memory."""
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    hardware = Hardware(step_seconds=token_seconds, cache_tokens=1 << 30)
    options = EngineOptions(hardware=hardware, prefix_caching=False)
    process = context.Process(target=_serve_engines, args=(options, count, child_pipe), daemon=True)
    process.start()
    child_pipe.close()
    try:
        yield parent_pipe.recv()
    finally:
        process.kill()
        process.join()


def _serve_engines(options: EngineOptions, count: int, parent: Connection) -> None:
    async def serve() -> None:
        engines = [SimulatedEngine(options) for _ in range(count)]
        for engine in engines:
            await engine.start()
        parent.send([engine.url for engine in engines])
        await asyncio.to_thread(parent.poll, None)  # Returns if the parent dies.

    uvloop.run(serve())
