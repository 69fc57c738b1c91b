"""The last few minutes of traffic, so that the debug page has charts as soon as it opens.

Each event is counted when it happens, so a long stream is visible from its start.
"""

from array import array
from collections import deque
from dataclasses import dataclass, field
from random import randrange
from typing import Final

from router.clock import Clock
from router.context import RequestContext

STEP_SECONDS: Final = 2
STEP_COUNT: Final = 90
_SAMPLE_SIZE: Final = 200


@dataclass(slots=True)
class TrafficStep:
    number: int
    request_count: int = 0
    error_count: int = 0
    rejection_count: int = 0
    """The errors with a 4xx status, which the client may have caused."""
    stream_count: int = 0
    ttft_samples: array[float] = field(default_factory=lambda: array("d"))
    """A uniform reservoir sample of the streams' TTFTs."""


class RecentTraffic:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.in_flight = 0
        self.last_error = ""
        self._first_step_number = _get_step_number(clock())
        self._step = TrafficStep(self._first_step_number)
        self._steps = deque([self._step], maxlen=STEP_COUNT + 1)

    def record_request_start(self, context: RequestContext) -> None:
        self.in_flight += 1
        self._advance_to_step(context.started_at).request_count += 1

    def record_first_token(self, context: RequestContext, now: float) -> None:
        step = self._advance_to_step(now)
        step.stream_count += 1
        if step.stream_count <= _SAMPLE_SIZE:
            step.ttft_samples.append(now - context.started_at)
        elif (slot := randrange(step.stream_count)) < _SAMPLE_SIZE:
            step.ttft_samples[slot] = now - context.started_at

    def record_request_end(self, context: RequestContext) -> None:
        self.in_flight -= 1
        failure = context.outcome.failure
        if failure is not None and failure.kind.source != "client":
            step = self._advance_to_step(self._clock())
            step.error_count += 1
            step.rejection_count += 1 if 400 <= context.status < 500 else 0
            message, attempt = failure.message, context.final_attempt
            if attempt is not None and failure.kind.source == "upstream":
                message = f"{attempt.engine.name}: {failure.cause}"
            self.last_error = message

    def list_recent_steps(self, seconds: float) -> list[TrafficStep]:
        """Return the non-idle steps of the last `seconds`, including the current one."""
        oldest = _get_step_number(self._clock() - seconds)
        return [step for step in self._steps if step.number > oldest]

    def list_completed_steps(self) -> list[TrafficStep]:
        """Return the completed steps, oldest first, including idle ones."""
        now, steps_by_number = (
            _get_step_number(self._clock()),
            {step.number: step for step in self._steps},
        )
        return [
            steps_by_number.get(n) or TrafficStep(n)
            for n in range(max(self._first_step_number, now - STEP_COUNT), now)
        ]

    def _advance_to_step(self, now: float) -> TrafficStep:
        if (number := _get_step_number(now)) > self._step.number:
            self._step = TrafficStep(number)
            self._steps.append(self._step)
        return self._step


def _get_step_number(timestamp: float) -> int:
    return int(timestamp / STEP_SECONDS)
