"""The scheduler's CPU time per request: hashing, scheduling, reservation and model updates."""

import argparse
import random
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from router.cli.process import freeze_garbage_collector
from router.protocol.usage import Usage
from router.scheduling.result import Dispatch
from testkit.scheduling import SchedulerHarness

KB = 1024
# Pods, prompt bytes, whether to time the pick alone, and the target in µs.
CASES = (
    (8, KB, False, None),
    (8, 64 * KB, False, None),
    (1000, KB, True, 100),
    (1000, 16 * KB, True, 100),
    (8, 20 * KB * KB, False, None),
)
IN_FLIGHT_PER_POD = 4
ROUNDS = 7
REQUESTS_PER_SECOND = 2000


def generate_prompts(size: int) -> Iterator[bytes]:
    """Yield prompts that start with a shared system prompt. Half extend an earlier prompt."""
    rng = random.Random(0)
    system_prompts = [rng.randbytes(size // 10) for _ in range(4)]
    history: deque[bytes] = deque(maxlen=max(1, min(200, (32 * KB * KB) // size)))
    while True:
        if history and rng.random() < 0.5:
            prefix = rng.choice(history)[: size * 9 // 10]
        else:
            prefix = rng.choice(system_prompts)
        history.append(prefix + rng.randbytes(size - len(prefix)))
        yield history[-1]


def measure_scheduling(pods: int, size: int, pick_only: bool, requests: int) -> float:
    """Return the median over rounds of the mean µs per request, with full caches and load."""
    harness = SchedulerHarness(pods)
    prompts = generate_prompts(size)
    in_flight: deque[Any] = deque()
    for pod in range(pods):
        harness.apply_metrics(pod, running=0, waiting=0, kv_usage=0.1, cache_tokens=250_000)
    scheduler, backend, clock = harness.director.scheduler, harness.backend, time.perf_counter
    count = max(1, min(requests, (64 * KB * KB) // size))
    warm_up_rounds = 1 + min(pods * IN_FLIGHT_PER_POD // count, 2 * ROUNDS)
    rounds = []
    for _ in range(warm_up_rounds + ROUNDS):
        pick_seconds = update_seconds = 0.0
        for _ in range(count):
            request = harness.admit_request(next(prompts)).request
            harness.now += 1 / REQUESTS_PER_SECOND
            started_at = clock()
            scheduling_request = scheduler.build_request(request, backend, None, "demo")
            decision = scheduler.schedule(scheduling_request, backend, backend.available_engines)
            assert isinstance(decision, Dispatch)
            in_flight.append(scheduler.commit(decision, backend))
            committed_at = clock()
            if len(in_flight) > pods // 2:
                in_flight[-1 - pods // 2].record_first_token()
            if len(in_flight) > pods * IN_FLIGHT_PER_POD:
                in_flight[0].record_completion(Usage(size // 4, 100, 0))
                in_flight[0].release()
            update_seconds += clock() - committed_at
            pick_seconds += committed_at - started_at
            if len(in_flight) > pods * IN_FLIGHT_PER_POD:
                in_flight.popleft()
        rounds.append((pick_seconds if pick_only else pick_seconds + update_seconds) / count * 1e6)
    return statistics.median(rounds[warm_up_rounds:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000, help="in each round")
    requests = parser.parse_args().requests
    freeze_garbage_collector()
    print("| Pods | Prompt | Timed | µs | Target |\n|---|---|---|---|---|")
    for pods, size, pick_only, target in CASES:
        microseconds = measure_scheduling(pods, size, pick_only, requests)
        prompt = f"{size // KB} KB" if size < KB * KB else f"{size // KB // KB} MB"
        timed = "the pick" if pick_only else "all scheduling"
        target_cell = (
            f"≤ {target}: {'met' if microseconds <= target else 'missed'}" if target else ""
        )
        print(f"| {pods:,} | {prompt} | {timed} | {microseconds:,.0f} | {target_cell} |")


if __name__ == "__main__":
    main()
