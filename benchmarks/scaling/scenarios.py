"""The traffic, engines and objectives, which are the same for every signal."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from router.simulator.options import Hardware
from testkit.simulation.workloads import (
    CHUNKED_PREFILL,
    ENGINE_HARDWARE,
    WorkloadRandom,
    WorkloadRequest,
    read_trace,
)

HARDWARE = replace(ENGINE_HARDWARE, **CHUNKED_PREFILL, max_sequences=256)
TTFT_OBJECTIVE = 3.0
TPOT_OBJECTIVE = 0.1

# Duration in seconds, and requests per second at the start and at the end.
LoadStage = tuple[float, float, float]
RAMP = (300, 1, 1), (900, 1, 10), (300, 10, 10), (600, 10, 1), (300, 1, 1)
# The stages of llm-d's autoscaling benchmark.
STEPS = (330, 2, 2), *((360, rate, rate) for rate in (4, 6, 8, 10, 4)), (300, 1, 1)


@dataclass(frozen=True)
class Scenario:
    name: str
    requests: Sequence[WorkloadRequest]
    pods: int
    """The number of pods that are ready at the start."""
    hardware: Hardware = HARDWARE
    excludes_prefill_time: bool = False
    """Add a request's own prefill time to its objective, for prompts too long to meet it at all."""

    def get_ttft_objective(self, request: WorkloadRequest) -> float:
        prefill_seconds = request.prompt_tokens / self.hardware.prefill_tokens_per_second
        return TTFT_OBJECTIVE + prefill_seconds * self.excludes_prefill_time


def build_staged_scenario(
    name: str, stages: Sequence[LoadStage], pods: int, seed: int = 0
) -> Scenario:
    rng = WorkloadRandom(f"{name} {seed}")
    arrivals = _generate_arrivals(rng, stages)
    requests = [
        WorkloadRequest(arrival, (rng.draw_segment(4000),), rng.draw_length(1000))
        for arrival in arrivals
    ]
    return Scenario(name, requests, pods)


def generate_scenarios(seed: int = 0) -> list[Scenario]:
    return [
        build_staged_scenario("ramp", RAMP, 2, seed),
        build_staged_scenario("steps", STEPS, 4, seed),
    ]


def load_trace_scenario(path: Path) -> Scenario:
    return Scenario("trace", read_trace(path, 4000).requests, 8, excludes_prefill_time=True)


def _generate_arrivals(rng: WorkloadRandom, stages: Sequence[LoadStage]) -> Iterator[float]:
    """Yield Poisson arrivals at each stage's peak rate, thinned to the instantaneous rate."""
    starts = itertools.accumulate((seconds for seconds, _, _ in stages), initial=0.0)
    for start, (seconds, start_rate, end_rate) in zip(starts, stages, strict=False):
        arrival, peak_rate = 0.0, max(start_rate, end_rate)
        while (arrival := arrival + rng.expovariate(peak_rate)) < seconds:
            if rng.random() * peak_rate < start_rate + (end_rate - start_rate) * arrival / seconds:
                yield start + arrival
