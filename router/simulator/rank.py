"""One data-parallel rank: a `BatchModel` driven by the event loop's clock, with one timer."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from router.simulator.batch import BatchModel, Job
from router.simulator.cache import compute_block_hashes
from router.simulator.kv_events import KvEventPublisher
from router.simulator.options import EngineOptions
from router.simulator.request import BYTES_PER_TOKEN, EngineHttpError, Generation, tokenize


class JobHandle:
    """Lets a request's task wait for the tokens of its job."""

    def __init__(self, generation: Generation, blocks: list[int], options: EngineOptions) -> None:
        self.adapter = generation.adapter
        self.error: EngineHttpError | None = None
        self.ended = asyncio.Event()
        self.changed = changed = asyncio.Event()
        prompt, output = generation.prompt_tokens, generation.output_tokens
        interval = options.stream_interval if generation.stream else output
        self.job = Job(prompt, output, blocks, lambda job: changed.set(), interval)
        if options.kv_events_port:
            self.job.token_ids = partial(
                _get_block_token_ids, generation, options.hardware.block_tokens
            )

    async def wait_for_tokens(self, tokens: int) -> None:
        while self.job.generated_tokens < tokens:
            if self.error:
                raise self.error
            self.changed.clear()
            await self.changed.wait()


def _get_block_token_ids(
    generation: Generation, block_tokens: int, start: int, end: int
) -> list[int]:
    size = block_tokens * BYTES_PER_TOKEN
    text = generation.prompt + generation.get_output_text(0, generation.output_tokens).encode()
    return tokenize(text[start * size : end * size].ljust((end - start) * size))


class Rank:
    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self.batch = BatchModel(options.hardware, options.speed, options.prefix_caching)
        self.publisher: KvEventPublisher | None = None
        self.requests: set[JobHandle] = set()
        # Submits and cancels. A paused rank applies none, so its gauges do not change either.
        self._pending_actions: deque[tuple[Callable[[Job, float], None], Job]] = deque()
        self._loop = asyncio.get_running_loop()
        self._started_at = self._loop.time()
        self._paused_at: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def open_job(self, generation: Generation) -> Iterator[JobHandle]:
        """Create a job to `submit`. On exit, cancel it if unfinished and free its blocks."""
        handle = JobHandle(generation, self._hash_prompt_blocks(generation), self._options)
        self.requests.add(handle)
        try:
            yield handle
        finally:
            self.requests.remove(handle)
            handle.ended.set()
            self._pending_actions.append((self.batch.cancel, handle.job))
            self.advance_batch()

    def submit(self, job: Job) -> None:
        self._pending_actions.append((self.batch.submit, job))
        self.advance_batch()

    def set_paused(self, paused: bool) -> None:
        """Pause or resume the rank. Modelled time does not advance while it is paused."""
        if self._paused_at is not None:
            self._started_at += self._loop.time() - self._paused_at
        self._paused_at = self._loop.time() if paused else None
        self.advance_batch()

    def _hash_prompt_blocks(self, generation: Generation) -> list[int]:
        if not self._options.prefix_caching:
            return []
        hardware = self._options.hardware
        return compute_block_hashes(
            generation.prompt[: hardware.cache_tokens * BYTES_PER_TOKEN],
            hardware.block_tokens * BYTES_PER_TOKEN,
            scope=f"{generation.adapter or ''}\0{generation.cache_salt}".encode(errors="replace"),
        )

    def advance_batch(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._paused_at is not None:
            return
        now = (self._loop.time() - self._started_at) * self._options.speed
        while self._pending_actions:
            action, job = self._pending_actions.popleft()
            action(job, now)
        self.batch.advance(now)
        if self.publisher:
            self.publisher.flush()
        if (due := self.batch.next_event_at) < math.inf:
            # uvloop's clock moves in milliseconds, so a shorter timer would spin.
            delay = max(0.001, (due - now) / self._options.speed)
            self._timer = self._loop.call_later(delay, self.advance_batch)
