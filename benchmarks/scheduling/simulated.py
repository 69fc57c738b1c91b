"""The throughput cost of late binding and the benefit of KV events, in simulated time."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Final

from benchmarks.scheduling.report import format_table
from testkit.simulation.model import (
    SimulationSetup,
    compute_hit_rate,
    measure_throughput,
    replay_workload,
)
from testkit.simulation.workloads import (
    CACHE_MISMATCH_WORKLOADS,
    CHUNKED_PREFILL,
    STANDARD_WORKLOADS,
    TrafficWorkload,
    generate_workload,
    read_trace,
)

ENGINES: dict[str, Mapping[str, float]] = {
    "One at a time": {},
    "Batched": CHUNKED_PREFILL,
    "Batched, fast": {"prefill_chunk_tokens": 8192, "prefill_tokens_per_second": 30_000},
}
OVERLOAD = 1.3
CACHE_MODES: Final = ("guess", "usage", "events", "exact")


def scale_to_overload(workload: TrafficWorkload) -> TrafficWorkload:
    """Scale `workload` beyond the fleet's prefill capacity, given its hit rate at low load."""
    hits = compute_hit_rate(
        replay_workload(workload.scale_to_load(0.5), SimulationSetup(late_binding=False))
    )
    return workload.scale_to_load(OVERLOAD / (1 - hits))


def compare_throughput(workloads: Sequence[TrafficWorkload]) -> Iterator[Sequence[object]]:
    for workload in workloads:
        load, ratios = scale_to_overload(workload).load, []
        for hardware in ENGINES.values():
            offered = workload.with_hardware(**hardware).scale_to_load(load)
            late, early = (
                measure_throughput(offered, SimulationSetup(late)) for late in (True, False)
            )
            ratios.append(f"{late / early:.2f}")
        yield workload.name, *ratios


def compare_hit_rates(requests: int) -> Iterator[Sequence[object]]:
    for name in CACHE_MISMATCH_WORKLOADS:
        workload = generate_workload(name, requests)
        runs = (replay_workload(workload, SimulationSetup(caches=mode)) for mode in CACHE_MODES)
        yield (
            name,
            *(f"{compute_hit_rate(r):.1%}, {fmean(s.first_token for s in r):.2f} s" for r in runs),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="in Mooncake's format, as one more workload")
    parser.add_argument("--requests", type=int, default=3000)
    options = parser.parse_args()
    workloads = [generate_workload(name, options.requests // 2) for name in STANDARD_WORKLOADS]
    workloads += [read_trace(options.trace, options.requests // 2)] if options.trace else []
    title = "Throughput with late binding over that without; the target is at least 0.97"
    print(format_table((title, *ENGINES), compare_throughput(workloads)), end="\n\n", flush=True)
    header = "Hit rate and mean TTFT", "Estimated", "With usage", "With events", "Exact"
    print(format_table(header, compare_hit_rates(options.requests)))


if __name__ == "__main__":
    main()
