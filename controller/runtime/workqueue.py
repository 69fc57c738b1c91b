"""A deduplicating work queue with per-key backoff.

A reconciler receives a key and not an event, so a burst of changes costs one reconcile. A key is
never processed concurrently, and a key added during its reconcile is processed again.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from controller.kube.errors import ApiError, ConflictError
from controller.metrics import ControllerMetrics
from controller.timing import Backoff
from datastore.time_slicing import TimeSlicer

log = logging.getLogger(__name__)


DEFAULT_BACKOFF = Backoff(base=0.05, limit=60)


class RetryError(Exception):
    """Requests a retry with backoff, for a failure that has already been reported.

    `max_delay` caps the backoff, in seconds, so that the reconciler's next deadline is not missed.
    """

    def __init__(self, message: str = "", max_delay: float = math.inf) -> None:
        super().__init__(message)
        self.max_delay = max_delay


class WorkQueue[K]:
    """`reconcile` returns the key's requeue delay in seconds, or None or infinity for no requeue.

    If it raises, the key is retried with a backoff that grows until it succeeds. Keys may be added
    before `run`, and `run` may be cancelled and restarted without losing any.
    """

    def __init__(
        self,
        name: str,
        reconcile: Callable[[K], Awaitable[float | None]],
        metrics: ControllerMetrics,
        *,
        workers: int = 1,
        backoff: Backoff = DEFAULT_BACKOFF,
    ) -> None:
        self._name = name
        self._reconcile = reconcile
        self._worker_count = workers
        self._backoff = backoff
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._enqueued_at: dict[K, float] = {}
        self._active: set[K] = set()
        self._timers: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._failure_counts: dict[K, int] = {}
        self._wait_histogram = metrics.queue_wait.labels(name)
        self._work_histogram = metrics.queue_work.labels(name)
        self._retry_counter = metrics.queue_retries.labels(name)
        metrics.queue_depth.labels(name).set_function(self.__len__)

    def __len__(self) -> int:
        return len(self._enqueued_at)

    def add(self, key: K) -> None:
        if key not in self._enqueued_at:
            self._enqueued_at[key] = time.monotonic()
            if key not in self._active:
                self._ready.put_nowait(key)

    def add_after(self, key: K, delay: float) -> None:
        """Add `key` after `delay` seconds. Of several delays for one key, the earliest wins."""
        if delay <= 0:
            self.add(key)
            return
        deadline = time.monotonic() + delay
        if key in self._timers:
            pending_deadline, timer = self._timers[key]
            if pending_deadline <= deadline:
                return
            timer.cancel()
        self._timers[key] = (
            deadline,
            asyncio.get_running_loop().call_later(delay, self._on_timer, key),
        )

    async def wait_until_idle(self) -> None:
        """Wait until no key is queued or being processed. Delayed keys do not count."""
        await self._ready.join()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(self._worker_count):
                group.create_task(self._run_worker())

    def _on_timer(self, key: K) -> None:
        del self._timers[key]
        self.add(key)

    async def _run_worker(self) -> None:
        slicer = TimeSlicer()
        while True:
            key = await self._ready.get()
            started_at = time.monotonic()
            self._wait_histogram.observe(started_at - self._enqueued_at.pop(key))
            self._active.add(key)
            try:
                await self._process_key(key)
            except asyncio.CancelledError:
                self.add(key)
                raise
            finally:
                self._active.remove(key)
                if key in self._enqueued_at:
                    self._ready.put_nowait(key)
                self._ready.task_done()
            self._work_histogram.observe(time.monotonic() - started_at)
            await slicer.yield_if_due()

    async def _process_key(self, key: K) -> None:
        try:
            delay = await self._reconcile(key)
        except Exception as error:
            self._log_error(key, error)
            self._retry_counter.inc()
            self._failure_counts[key] = self._failure_counts.get(key, 0) + 1
            cause = error.__cause__ if isinstance(error, RetryError) else error
            retry_after = cause.retry_after if isinstance(cause, ApiError) else 0
            delay = max(retry_after, self._backoff.get_delay(self._failure_counts[key]))
            if isinstance(error, RetryError):
                delay = min(delay, error.max_delay)
        else:
            self._failure_counts.pop(key, None)
        if delay is not None and delay < math.inf:
            self.add_after(key, delay)

    def _log_error(self, key: K, error: Exception) -> None:
        if isinstance(error, RetryError | ConflictError):  # A conflict only means a stale cache.
            log.debug("Will retry %s %s: %s", self._name, key, error)
        elif isinstance(error, ApiError):
            log.warning("Will retry %s %s: %s", self._name, key, error)
        else:
            log.error("Will retry %s %s", self._name, key, exc_info=error)
