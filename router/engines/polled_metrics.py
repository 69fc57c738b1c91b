"""What the polls of one engine's `/metrics` add to the load that the router counts itself."""

import math
from typing import Final

from router.engines.load import InFlightLoad
from router.engines.prefix_cache import DEFAULT_CACHE_TOKENS
from router.protocol.engine_metrics import EngineMetrics, SumAndCount
from router.protocol.prompt import BYTES_PER_TOKEN

_EMPTY: Final = EngineMetrics()
_INITIAL_SLOW_START_WINDOW: Final = 2


class PolledMetrics:
    def __init__(self) -> None:
        self.updated_at = -math.inf
        self.last_work_at = -math.inf
        """The time of the last poll that showed new work done."""
        self.has_token_counters = False
        self.reset()

    def reset(self) -> None:
        """Discard the last poll, and all that was derived from polls."""
        self.latest = _EMPTY
        self.untracked_request_count = 0.0
        """Requests on the engine that no replica accounts for."""
        self.untracked_waiting_count = 0.0
        """An estimate of how many of those wait for their prefill."""
        self.kv_base = self.kv_per_token = 0.0
        """Between polls, KV usage is estimated as `kv_base + prompt_tokens * kv_per_token`."""
        self.max_running_requests: float | None = None
        """The engine queues requests above this. It is unknown until the engine has queued one."""
        self.slow_start_window = _INITIAL_SLOW_START_WINDOW
        """Until then, the limit on streams without a first token, while no other stream runs."""
        self.ttft_seconds: float | None = None
        self.tpot_seconds: float | None = None

    def update(
        self,
        metrics: EngineMetrics,
        load: InFlightLoad,
        tracked_count: int,
        bytes_per_token: float,
        now: float,
    ) -> bool:
        """Apply a poll, and return whether the engine has done work since the last.

        At most `tracked_count` of the replicas' requests were on the engine during the poll.
        """
        previous, self.latest, self.updated_at = self.latest, metrics, now
        running, waiting = metrics.running or 0.0, metrics.waiting or 0.0
        untracked = self.untracked_request_count = max(running + waiting - tracked_count, 0.0)
        self.untracked_waiting_count = (
            (waiting - metrics.deferred) * untracked / (running + waiting or 1)
        )
        self.has_token_counters = metrics.processed_tokens is not None
        if waiting > metrics.deferred and running:
            self.max_running_requests = running
        elif self.max_running_requests is not None and running > self.max_running_requests:
            self.max_running_requests = 2 * running  # Finds the new limit within a few polls.
        elif not waiting and self.is_slow_start_window_full(load):
            self.slow_start_window *= 2

        self.kv_base, self.kv_per_token = metrics.kv_usage or 0.0, 0.0
        if metrics.kv_usage is not None and metrics.cache_tokens:
            # Requests that share a prefix hold it once, so a token may cost less than its size.
            self.kv_per_token = BYTES_PER_TOKEN / bytes_per_token / metrics.cache_tokens
            if load.prompt_tokens:
                self.kv_per_token = min(self.kv_per_token, metrics.kv_usage / load.prompt_tokens)
            self.kv_base -= load.prompt_tokens * self.kv_per_token

        self.ttft_seconds = _get_mean(previous.ttft, metrics.ttft, self.ttft_seconds)
        self.tpot_seconds = _get_mean(previous.tpot, metrics.tpot, self.tpot_seconds)
        if has_worked := metrics.has_progressed_since(previous):
            self.last_work_at = now
        return has_worked

    def impute(self, untracked_request_count: float, kv_base: float, kv_per_token: float) -> None:
        """Use these averages of its peers for whatever the engine does not report."""
        if self.latest.running is None:
            self.untracked_request_count = untracked_request_count
        if self.latest.kv_usage is None:
            self.kv_base, self.kv_per_token = kv_base, kv_per_token

    @property
    def cache_tokens(self) -> int:
        return self.latest.cache_tokens or DEFAULT_CACHE_TOKENS

    def has_free_slot(self, load: InFlightLoad) -> bool:
        """Return whether at most one request would wait in the engine if it got another."""
        limit = self.max_running_requests
        return limit is None or limit + 1 > load.request_count + self.untracked_request_count

    def is_slow_start_window_full(self, load: InFlightLoad) -> bool:
        """Limit an initial burst until a poll shows `max_running_requests`.

        As in TCP's slow start, streams that have started widen the window, by half their number.
        """
        if self.max_running_requests is not None or self.latest.waiting is None:
            return False
        starting = load.starting_stream_count
        return starting >= self.slow_start_window + (load.request_count - starting) // 2


def _get_mean(
    before: SumAndCount | None, after: SumAndCount | None, last_mean: float | None
) -> float | None:
    """Return the mean between two polls, or `last_mean` if the engine was idle."""
    if after is None:
        return None
    before = before or SumAndCount(0.0, 0.0)
    event_count = after.event_count - before.event_count
    return max(after.total - before.total, 0.0) / event_count if event_count > 0 else last_mean
