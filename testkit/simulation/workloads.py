"""Workloads to replay, each a recorded trace or seeded synthetic traffic, and their engines.

Times are simulated seconds. Arrivals are open-loop, so a slow policy does not reduce its load.
"""

import hashlib
import itertools
import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from router.simulator.options import GPU, Hardware
from router.simulator.request import BYTES_PER_TOKEN

ENGINE_COUNT = 8
# Blocks are larger than vLLM's 16 tokens only to make the engines cheap to simulate.
ENGINE_HARDWARE = replace(GPU, block_tokens=256)
CHUNKED_PREFILL = {"prefill_chunk_tokens": 2048}
"""For `with_hardware`: chunked prefill shares each step with decoding, as in vLLM."""
TRACE_BLOCK_TOKENS = 512
TRACE_SATURATION = 1.03
"""The `load` at which a policy that ignores the cache falls behind."""

# A segment of a prompt: an id that determines its text, and a length in tokens.
PromptSegment = tuple[int, int]


@dataclass(frozen=True)
class WorkloadRequest:
    arrival: float
    segments: tuple[PromptSegment, ...]
    output_tokens: int

    @property
    def prompt_tokens(self) -> int:
        return sum(tokens for _, tokens in self.segments)

    def build_prompt(self) -> str:
        return "".join(_build_text(*segment) for segment in self.segments)


@dataclass(frozen=True)
class TrafficWorkload:
    name: str
    requests: tuple[WorkloadRequest, ...]
    fleet: tuple[Hardware, ...] = (ENGINE_HARDWARE,) * ENGINE_COUNT
    reported_cache_tokens: int | None = None
    """The cache size that the engines report, if it differs from the real size."""
    cache_resets: tuple[tuple[float, int], ...] = ()
    """Pairs of time and engine index."""

    @property
    def seconds(self) -> float:
        return self.requests[-1].arrival

    @property
    def rate(self) -> float:
        return len(self.requests) / self.seconds

    @property
    def load(self) -> float:
        """The offered prompt token rate, over the fleet's prefill capacity without cache hits."""
        capacity = sum(engine.prefill_tokens_per_second for engine in self.fleet)
        return sum(request.prompt_tokens for request in self.requests) / self.seconds / capacity

    def scale_to_load(self, load: float) -> TrafficWorkload:
        time_scale = self.load / load
        requests = (replace(r, arrival=r.arrival * time_scale) for r in self.requests)
        return replace(self, requests=tuple(requests))

    def with_hardware(self, **hardware: float) -> TrafficWorkload:
        return replace(self, fleet=tuple(replace(engine, **hardware) for engine in self.fleet))


def read_trace(path: Path, count: int) -> TrafficWorkload:
    """Read the first `count` requests of a trace in Mooncake's format (JSON Lines)."""
    requests = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        for number, line in itertools.islice(numbered, count):
            try:
                requests.append(_parse_trace_line(line))
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(
                    f"{path}:{number}: expected an object with timestamp, input_length, "
                    f"output_length and hash_ids ({type(error).__name__}: {error})"
                ) from None
    if len({request.arrival for request in requests}) < 2:
        raise ValueError(f"{path}: a trace needs requests at two or more different times")
    requests.sort(key=lambda request: request.arrival)
    start = requests[0].arrival
    return TrafficWorkload("trace", tuple(replace(r, arrival=r.arrival - start) for r in requests))


def _parse_trace_line(line: str) -> WorkloadRequest:
    record = json.loads(line)
    starts = range(0, length := record["input_length"], TRACE_BLOCK_TOKENS)
    segments = tuple(
        (int(block), min(TRACE_BLOCK_TOKENS, length - start))
        for block, start in zip(record["hash_ids"], starts, strict=False)
    )
    return WorkloadRequest(
        record["timestamp"] / 1000, segments, max(1, int(record["output_length"]))
    )


def _build_text(segment: int, tokens: int) -> str:
    word = hashlib.blake2s(str(segment).encode()).hexdigest()[:63] + " "
    length = tokens * BYTES_PER_TOKEN
    return (word * math.ceil(length / len(word)))[:length]


class WorkloadRandom(random.Random):
    def draw_arrivals(self, per_second: float, count: int) -> Iterator[float]:
        return itertools.accumulate(self.expovariate(per_second) for _ in range(count))

    def draw_length(self, mean: int, sigma: float = 0.6) -> int:
        """Draw a log-normal length, which approximates real prompt and response lengths."""
        drawn = self.lognormvariate(math.log(mean) - sigma**2 / 2, sigma)
        return max(1, round(min(drawn, 8 * mean)))

    def draw_segment(self, mean: int, sigma: float = 0.6) -> PromptSegment:
        """Draw a segment with unique text."""
        return self.getrandbits(60), self.draw_length(mean, sigma)


def generate_shared_prefix(rng: WorkloadRandom, count: int) -> TrafficWorkload:
    """Short questions on 300 long documents with Zipf popularity, too many for one cache."""
    documents = [rng.draw_segment(10_000, sigma=0.3) for _ in range(300)]
    popularity = [1 / rank for rank in range(1, len(documents) + 1)]
    requests = (
        WorkloadRequest(
            arrival,
            (*rng.choices(documents, popularity), rng.draw_segment(300)),
            rng.draw_length(150),
        )
        for arrival in rng.draw_arrivals(12, count)
    )
    return TrafficWorkload("shared-prefix", tuple(requests))


def generate_multi_turn(rng: WorkloadRandom, count: int) -> TrafficWorkload:
    """Conversations under one system prompt. Each turn sends the whole history again."""
    system = rng.draw_segment(2000, sigma=0)
    requests = []
    for arrival in rng.draw_arrivals(2, count):
        history = (system, rng.draw_segment(4000, sigma=1))
        for _ in range(rng.randint(1, 9)):
            response = rng.draw_segment(250)
            requests.append(WorkloadRequest(arrival, history, response[1]))
            history += (response, rng.draw_segment(800, sigma=1))
            arrival += 10 + rng.expovariate(1 / 10)
    requests.sort(key=lambda request: request.arrival)
    return TrafficWorkload("multi-turn", tuple(requests[:count]))


def generate_long_output(rng: WorkloadRandom, count: int) -> TrafficWorkload:
    """Reasoning: a few system prompts, and responses much longer than the prompts."""
    systems = [rng.draw_segment(1000, sigma=0) for _ in range(3)]
    requests = (
        WorkloadRequest(
            arrival, (rng.choice(systems), rng.draw_segment(400)), rng.draw_length(1500, sigma=0.5)
        )
        for arrival in rng.draw_arrivals(5, count)
    )
    return TrafficWorkload("long-output", tuple(requests))


def generate_nothing_shared(rng: WorkloadRandom, count: int) -> TrafficWorkload:
    requests = (
        WorkloadRequest(arrival, (rng.draw_segment(5000, sigma=0.8),), rng.draw_length(250))
        for arrival in rng.draw_arrivals(10, count)
    )
    return TrafficWorkload("nothing-shared", tuple(requests))


def generate_short_prompts(rng: WorkloadRandom, count: int) -> TrafficWorkload:
    requests = (
        WorkloadRequest(arrival, (rng.draw_segment(200),), rng.draw_length(150))
        for arrival in rng.draw_arrivals(50, count)
    )
    return TrafficWorkload("short-prompts", tuple(requests))


def generate_unequal_pods(rng: WorkloadRandom, count: int) -> TrafficWorkload:
    """Conversations on a fleet in which every other engine runs at 40% of the speed."""
    slow = replace(
        ENGINE_HARDWARE,
        prefill_tokens_per_second=ENGINE_HARDWARE.prefill_tokens_per_second * 0.4,
        step_seconds=ENGINE_HARDWARE.step_seconds / 0.4,
        step_seconds_per_sequence=ENGINE_HARDWARE.step_seconds_per_sequence / 0.4,
    )
    fleet = (ENGINE_HARDWARE, slow) * (ENGINE_COUNT // 2)
    requests = generate_multi_turn(rng, count).requests
    return TrafficWorkload("unequal-pods", requests, fleet).scale_to_load(1.0)


def generate_decode_pressure(rng: WorkloadRandom, count: int) -> TrafficWorkload:
    """Documents, and responses long enough to fill much of a small KV cache."""
    documents = [rng.draw_segment(4000, sigma=0.3) for _ in range(300)]
    popularity = [rank**-0.5 for rank in range(1, len(documents) + 1)]
    requests = (
        WorkloadRequest(
            arrival,
            (*rng.choices(documents, popularity), rng.draw_segment(200)),
            rng.draw_length(2000),
        )
        for arrival in rng.draw_arrivals(2.5, count)
    )
    return TrafficWorkload("decode-pressure", tuple(requests)).with_hardware(cache_tokens=200_000)


def generate_smaller_cache(rng: WorkloadRandom, count: int) -> TrafficWorkload:
    """Documents, on engines whose caches are a sixth of what they report."""
    workload = (
        generate_shared_prefix(rng, count)
        .scale_to_load(1.0)
        .with_hardware(cache_tokens=ENGINE_HARDWARE.cache_tokens // 6)
    )
    return replace(
        workload, name="smaller-cache", reported_cache_tokens=ENGINE_HARDWARE.cache_tokens
    )


def generate_cache_reset(rng: WorkloadRandom, count: int) -> TrafficWorkload:
    """Documents, on engines that lose their caches in turn."""
    workload = generate_shared_prefix(rng, count).scale_to_load(1.2)
    resets = tuple((workload.seconds * (n + 1) / 17, n % ENGINE_COUNT) for n in range(16))
    return replace(workload, name="cache-reset", cache_resets=resets)


CACHE_MISMATCH_WORKLOADS = ("decode-pressure", "smaller-cache", "cache-reset")
"""The workloads in which the router's estimate of the caches is wrong."""
GENERATORS: dict[str, Callable[[WorkloadRandom, int], TrafficWorkload]] = {
    generator.__name__.removeprefix("generate_").replace("_", "-"): generator
    for generator in (
        generate_shared_prefix,
        generate_multi_turn,
        generate_long_output,
        generate_nothing_shared,
        generate_short_prompts,
        generate_unequal_pods,
        generate_decode_pressure,
        generate_smaller_cache,
        generate_cache_reset,
    )
}

STANDARD_WORKLOADS = tuple(name for name in GENERATORS if name not in CACHE_MISMATCH_WORKLOADS)


def generate_workload(name: str, count: int, seed: int = 0) -> TrafficWorkload:
    return GENERATORS[name](WorkloadRandom(f"{name} {seed}"), count)
