"""Checks an engine's long pending prefills against its polls.

Pending load is an estimate from the request's size. A body can be far larger than the prompt that
the engine builds from it, and its first token can be invisible, so an estimate that is never
corrected would keep other requests from an idle engine.
"""

from typing import Final, Protocol

from router.engines.prefix_cache import DEFAULT_CACHE_TOKENS
from router.protocol.engine_metrics import EngineMetrics

MIN_LONG_PREFILL_SECONDS: Final = 0.5
"""A shorter prefill is not tracked. It is also the time that an engine gets to report one."""
_MIN_PREFILL_TOKENS_PER_POLL: Final = 1024


class PendingPrefill(Protocol):
    def cancel_estimate(self, now: float, has_first_token: bool) -> None: ...


class LongPrefills:
    def __init__(self) -> None:
        self.deadlines: dict[PendingPrefill, float] = {}
        """In order of dispatch, with the time by which the engine should report each as running."""
        self.dispatch_count = 0
        """Since the last poll: this replica's prompts, less those that were abandoned."""
        self.remote_first_token_count = 0
        """Since the last poll."""
        self._unstarted_count = 0.0
        """This replica's prompts for which the engine has counted no first token."""

    def reconcile(
        self,
        before: EngineMetrics,
        after: EngineMetrics,
        request_count: int,
        has_untracked: bool,
        now: float,
    ) -> None:
        """Apply a poll. The replicas have `request_count` requests on the engine."""
        first_token_count = 0.0
        if before.ttft is not None and after.ttft is not None:
            first_token_count = after.ttft.event_count - before.ttft.event_count
        first_token_count = max(first_token_count - self.remote_first_token_count, 0.0)
        unstarted_count = max(self._unstarted_count + self.dispatch_count - first_token_count, 0.0)
        waiting = after.waiting or 0.0
        if self.deadlines and not (has_untracked and waiting):
            for prefill in list(self.deadlines)[
                : max(len(self.deadlines) - int(unstarted_count), 0)
            ]:
                prefill.cancel_estimate(now, True)
            if (
                after.waiting == 0
                and after.running is not None
                and not _is_kv_cache_growing(before, after)
            ):
                self._cancel_absent(request_count - int(after.running), now)
        # A short prompt that is not waiting has its first token by the next poll.
        upper_bound = len(self.deadlines) + waiting + max(self.dispatch_count, 0)
        self._unstarted_count = min(unstarted_count, upper_bound)
        self.dispatch_count = self.remote_first_token_count = 0

    def _cancel_absent(self, absent_count: int, now: float) -> None:
        """Cancel prefills that have not reached the scheduler, as during a media fetch."""
        overdue = [prefill for prefill, due_at in self.deadlines.items() if due_at <= now]
        for prefill in overdue[: max(absent_count, 0)]:
            prefill.cancel_estimate(now, False)


def _is_kv_cache_growing(before: EngineMetrics, after: EngineMetrics) -> bool:
    """Return whether KV usage grew by more than the counted tokens, as in a chunked prefill."""
    growth = (after.kv_usage or 0.0) - (before.kv_usage or 0.0)
    processed_tokens = (after.processed_tokens or 0.0) - (before.processed_tokens or 0.0)
    unexplained = growth * (after.cache_tokens or DEFAULT_CACHE_TOKENS) - processed_tokens
    return unexplained > _MIN_PREFILL_TOKENS_PER_POLL
