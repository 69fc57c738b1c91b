"""What requests and probes show about one engine: its progress and its latest failures."""

import math

from router.engines.corroboration import AnomalyStreak
from router.engines.request_stats import RequestStatsWindow


class EngineActivity:
    """`OutlierDetector` records the outcomes. Polls, probes and streams also record progress."""

    def __init__(self) -> None:
        self.progress = 0
        """Counts events, responses and polls that show new tokens.

        `EventScanner` increments it directly, which saves a call for each chunk.
        """
        self.last_completed_at = -math.inf
        self.last_completed_start_time = -math.inf
        """When the newest of its completed attempts started."""
        self.last_attempt_failed = False
        """An attempt has failed since its last first token, whether or not it was at fault."""
        self.is_rejecting = False
        """Since its last first token, a client has got a 4xx or a final failure from it."""
        self.reset()

    def reset(self) -> None:
        """Discard what applies only to the engine's previous process."""
        self.stats = RequestStatsWindow()
        self.failure_streak = AnomalyStreak()
        """Its failures since its last complete response, whether or not it was at fault."""
        self._progress_at_core_failure = -1

    @property
    def is_core_stuck(self) -> bool:
        """A probe of its scheduler has failed, and it has made no progress since."""
        return self._progress_at_core_failure == self.progress

    def record_progress(self) -> None:
        self.progress += 1

    def record_first_token(self) -> None:
        self.progress += 1
        self.last_attempt_failed = self.is_rejecting = False

    def record_completion(self, started_at: float, ended_at: float) -> None:
        self.last_completed_at = ended_at
        if started_at > self.last_completed_start_time:
            self.last_completed_start_time = started_at
        if self.failure_streak.is_open:
            self.failure_streak.reset()

    def record_failure(self) -> None:
        self.last_attempt_failed = True

    def record_rejection(self) -> None:
        self.is_rejecting = True

    def record_core_probe(self, progress_at_start: int, *, is_stuck: bool) -> None:
        self._progress_at_core_failure = progress_at_start if is_stuck else -1
