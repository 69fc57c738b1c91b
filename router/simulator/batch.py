"""The timing model of one engine: a prefill queue, and decode steps that slow with batch size.

The model reads no clock. The caller passes `now`, so it runs both on an event loop and in a
discrete-event simulation, and a late timer never slows the engine. It jumps between events, so its
CPU cost does not depend on the number of decode steps.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from router.simulator.cache import BlockCache, TokenIds
from router.simulator.counters import EngineCounters
from router.simulator.options import Hardware

_EPSILON = 1e-9


class JobStage(Enum):
    NEW, WAITING, PREFILL, DECODE, DONE = range(5)


@dataclass(eq=False, slots=True)
class Job:
    """One sequence to generate."""

    prompt_tokens: int
    output_tokens: int
    blocks: list[int]
    # Called at the first token, then every `interval` tokens.
    on_progress: Callable[[Job], None]
    interval: int = 1
    # Another engine has computed the prompt, so there is nothing to prefill.
    transferred: bool = False
    token_ids: TokenIds = lambda start, end: []

    stage: JobStage = JobStage.NEW
    cached_tokens: int = 0
    generated_tokens: int = 0
    arrived_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0


class BatchModel:
    def __init__(self, hardware: Hardware, speed: float = 1.0, prefix_caching: bool = True) -> None:
        self.hardware = hardware
        self.totals = EngineCounters()
        self._speed = speed  # Converts modelled latencies to the real seconds in metrics.
        self.cache = BlockCache(hardware.cache_tokens // hardware.block_tokens)
        self.now = 0.0
        self._queue: deque[Job] = deque()
        self._prefix_caching = prefix_caching
        self._prefilling: dict[Job, int] = {}  # remaining prompt tokens
        # The prompt tokens per job in the current prefill step.
        self._chunk: dict[Job, int] | None = None
        self._chunk_seconds = self._chunk_remaining_seconds = 0.0
        self._decoding_count = self._max_generated_tokens = 0
        self._context_tokens = 0
        self._step = 0.0
        self._progress_heap: list[tuple[float, int, Job]] = []  # by next progress step
        self._tie_breaker = itertools.count()

    @property
    def waiting_count(self) -> int:
        return len(self._queue)

    @property
    def running_count(self) -> int:
        return self._decoding_count + len(self._prefilling)

    @property
    def kv_usage(self) -> float:
        unallocated = self._pending_chunked_tokens // self.hardware.block_tokens
        return min(1.0, (self.cache.used_block_count - unallocated) / self.cache.capacity)

    @property
    def prefilled_tokens(self) -> int:
        return self.totals.prompt_tokens - self._pending_chunked_tokens

    @property
    def _pending_chunked_tokens(self) -> int:
        """Prompt tokens without KV memory yet, since a chunked prefill allocates per chunk."""
        return sum(self._prefilling.values()) if self.hardware.prefill_chunk_tokens else 0

    @property
    def generated_tokens(self) -> int:
        """The output token count. As in real engines, it includes non-streaming jobs' progress."""
        total = self.totals.output_tokens + sum(
            int(self._get_progress_tokens(job) - (due_step - self._step))
            for due_step, _, job in self._progress_heap
            if job.stage is JobStage.DECODE
        )
        self._max_generated_tokens = max(self._max_generated_tokens, total)
        return self._max_generated_tokens

    @property
    def next_event_at(self) -> float:
        """The time of the next event, or infinity while idle."""
        return self.now + min(self._get_seconds_to_chunk_end(), self._get_seconds_to_progress())

    def submit(self, job: Job, now: float) -> None:
        self.advance(now)
        job.stage, job.arrived_at = JobStage.WAITING, self.now
        self._queue.append(job)
        self._start_next_chunk()

    def cancel(self, job: Job, now: float) -> None:
        self.advance(now)
        if job.stage is JobStage.WAITING:
            self._queue.remove(job)
            job.stage = JobStage.DONE
        elif job.stage in (JobStage.PREFILL, JobStage.DECODE):
            self._finish_job(job)
        self._start_next_chunk()

    def advance(self, now: float) -> None:
        """Process every event up to `now`, each at its own timestamp."""
        now = max(now, self.now)
        while True:
            until_chunk_end = self._get_seconds_to_chunk_end()
            until_progress = self._get_seconds_to_progress()
            if self.now + min(until_chunk_end, until_progress) > now:
                self._advance_clock(max(0.0, now - self.now))
                return
            self._advance_clock(min(until_chunk_end, until_progress))
            if until_progress > until_chunk_end + _EPSILON:
                self._end_chunk()
            else:
                self._step, _, job = heapq.heappop(self._progress_heap)
                if job.stage is JobStage.DECODE:
                    self._emit_tokens(job, self._get_progress_tokens(job))
            self._start_next_chunk()

    def _compute_step_seconds(self) -> float:
        hardware = self.hardware
        if self._chunk and hardware.prefill_chunk_tokens:
            return self._chunk_seconds
        return (
            hardware.step_seconds
            + hardware.step_seconds_per_sequence * self._decoding_count
            + hardware.step_seconds_per_context_token * self._context_tokens
        )

    def _get_seconds_to_chunk_end(self) -> float:
        return math.inf if self._chunk is None else max(0.0, self._chunk_remaining_seconds)

    def _get_seconds_to_progress(self) -> float:
        if not self._progress_heap:
            return math.inf
        return max(0.0, self._progress_heap[0][0] - self._step) * self._compute_step_seconds()

    def _advance_clock(self, seconds: float) -> None:
        self.now += seconds
        self._chunk_remaining_seconds -= seconds
        if self._progress_heap and (step := self._compute_step_seconds()):
            self._step += seconds / step

    def _count_private_blocks(self, job: Job) -> int:
        total = math.ceil((job.prompt_tokens + job.output_tokens) / self.hardware.block_tokens)
        return total - len(job.blocks)

    def _start_next_chunk(self) -> None:
        """Start a prefill chunk: one whole prompt, or `prefill_chunk_tokens` of several."""
        if self._chunk is not None or not (self._prefilling or self._can_start_prefill()):
            return
        hardware, chunk, seconds = self.hardware, {}, 0.0
        if not (budget := hardware.prefill_chunk_tokens):
            job = self._start_prefill()
            chunk[job] = self._prefilling[job]
        elif self._decoding_count and _EPSILON < (step_remainder := -self._step % 1) < 1 - _EPSILON:
            # No prompt joins a step in progress.
            seconds = step_remainder * self._compute_step_seconds()
        else:
            started, seconds = iter(list(self._prefilling)), self._compute_step_seconds()
            while budget and (next_job := next(started, None) or self._try_start_prefill()):
                chunk[next_job] = min(self._prefilling[next_job], budget)
                budget -= chunk[next_job]
        seconds += sum(chunk.values()) / hardware.prefill_tokens_per_second
        self._chunk, self._chunk_seconds, self._chunk_remaining_seconds = chunk, seconds, seconds

    def _can_start_prefill(self) -> bool:
        if not self._queue or self.running_count >= self.hardware.max_sequences:
            return False
        job = self._queue[0]
        # A job larger than the KV cache runs alone instead of waiting forever.
        return not self.running_count or self.cache.has_capacity(
            job.blocks, self._count_private_blocks(job)
        )

    def _try_start_prefill(self) -> Job | None:
        return self._start_prefill() if self._can_start_prefill() else None

    def _start_prefill(self) -> Job:
        job, block_tokens = self._queue.popleft(), self.hardware.block_tokens
        hit_blocks = self.cache.acquire(job.blocks, self._count_private_blocks(job), job.token_ids)
        # The last token is always computed, since its logits give the first output token.
        job.cached_tokens = (
            min(hit_blocks, max(0, job.prompt_tokens - 1) // block_tokens) * block_tokens
        )
        job.stage = JobStage.PREFILL
        self._prefilling[job] = 0 if job.transferred else job.prompt_tokens - job.cached_tokens
        self.totals.prompt_tokens += job.prompt_tokens
        self.totals.cached_tokens += job.cached_tokens
        return job

    def _end_chunk(self) -> None:
        chunk, self._chunk = self._chunk or {}, None
        if self.hardware.prefill_chunk_tokens:
            self._step = round(self._step)
        for job, tokens in chunk.items():
            if job.stage is JobStage.PREFILL:
                self._prefilling[job] -= tokens
                if not self._prefilling[job]:
                    self._start_decoding(job)

    def _start_decoding(self, job: Job) -> None:
        del self._prefilling[job]
        job.stage = JobStage.DECODE
        self._decoding_count += 1
        self._context_tokens += job.prompt_tokens
        self._emit_tokens(job, 1)

    def _get_progress_tokens(self, job: Job) -> int:
        return min(job.interval, job.output_tokens - job.generated_tokens)

    def _emit_tokens(self, job: Job, tokens: int) -> None:
        if job.generated_tokens:
            seconds = (self.now - job.last_token_at) / self._speed
            self.totals.inter_token.observe(seconds / tokens, tokens)
        else:
            job.first_token_at = self.now
            self.totals.first_token.observe((self.now - job.arrived_at) / self._speed, 1)
        job.generated_tokens += tokens
        job.last_token_at = self.now
        self._context_tokens += tokens
        self.totals.output_tokens += tokens
        if job.generated_tokens < job.output_tokens:
            due_step = self._step + self._get_progress_tokens(job)
            heapq.heappush(self._progress_heap, (due_step, next(self._tie_breaker), job))
        else:
            self._finish_job(job)
        job.on_progress(job)

    def _finish_job(self, job: Job) -> None:
        computed, hardware = job.prompt_tokens + job.generated_tokens, self.hardware
        if job.stage is JobStage.DECODE:
            self._decoding_count -= 1
            self._context_tokens -= computed
        elif hardware.prefill_chunk_tokens:
            computed -= self._prefilling.pop(job)
        else:
            remaining_fraction = self._get_seconds_to_chunk_end() / (self._chunk_seconds or 1)
            computed -= round(remaining_fraction * self._prefilling.pop(job))
            self._chunk = None
        job.stage = JobStage.DONE
        cached_blocks = computed // hardware.block_tokens if self._prefix_caching else 0
        self.cache.release(
            job.blocks, self._count_private_blocks(job), cached_blocks, job.token_ids
        )
