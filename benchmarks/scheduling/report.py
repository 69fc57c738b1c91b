"""Formats the results as Markdown: each policy's measurements, compared with the targets."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter

from benchmarks.scheduling.policies import DEFAULT, PEERS, SHARING_REPLICAS, Policy
from benchmarks.scheduling.replay import Comparison, PolicyResult

TTFT_MEASURES = {
    f"{statistic} first token": f"ttft.{statistic}"
    for statistic in ("mean", "median", "p90", "p99")
}
MEASURES = TTFT_MEASURES | {"mean end to end": "end_to_end.mean"}
MEANS = ("mean first token", "mean end to end")
TTFT_OBJECTIVE = 5.0
"""The p90 TTFT objective, in seconds."""
# Above this, CPU contention distorts the comparison.
MAX_CPU_UTILIZATION = 0.6


def format_details(comparisons: Iterable[Comparison]) -> str:
    header = ("Workload", "Policy", *(f"{name.capitalize()}, s" for name in MEASURES))
    rows = (
        (
            _format_title(comparison) if index == 0 else "",
            policy.name,
            *(f"{attrgetter(path)(result):.3g}" for path in MEASURES.values()),
            f"{result.overhead_seconds:.2f}",
            f"{result.cache_hit_rate:.0%}",
            result.failed_count,
        )
        for comparison in comparisons
        for index, (policy, result) in enumerate(comparison.results.items())
    )
    return format_table((*header, "Outside engines, s", "Cache hits", "Failed"), rows)


def format_ratios(
    comparisons: Iterable[Comparison], others: Sequence[Policy], name: str, target: float
) -> str:
    """Tabulate the default policy's mean latencies over the best of `others`."""

    def build_row(comparison: Comparison) -> Sequence[object]:
        measured, reference = comparison.results[DEFAULT], [comparison.results[p] for p in others]
        ratios = [
            max(_compute_ratio(measured, other, MEASURES[mean]) for other in reference)
            for mean in MEANS
        ]
        return (
            _format_title(comparison),
            *(f"{r:.2f}" for r in ratios),
            *_format_target(measured, max(ratios), target),
        )

    return format_table(
        (f"Over {name}", *map(str.capitalize, MEANS), "Target", ""), map(build_row, comparisons)
    )


def format_headline(
    saturated: Comparison, replicated: Comparison | None, baseline: Policy | None
) -> str:
    results, single = saturated.results, saturated.results[DEFAULT]
    targets: dict[Policy, dict[str, float]] = {
        peer: {"mean": 0.5} for peer in PEERS if peer in results
    }
    if baseline:
        targets[baseline] = {"mean": 0.88, "median": 0.7, "p99": 1.15}
    pairs = [(f"{DEFAULT.name} over {p.name}", single, results[p], t) for p, t in targets.items()]
    if replicated:
        shared = replicated.results[SHARING_REPLICAS]
        pairs.append((f"{SHARING_REPLICAS.name} over one replica", shared, single, {"mean": 1.15}))

    def build_rows() -> Iterator[Sequence[object]]:
        for title, measured, reference, limits in pairs:
            for statistic, target in limits.items():
                ratio = _compute_ratio(measured, reference, f"ttft.{statistic}")
                yield (
                    f"{title}, {statistic} first token",
                    f"{ratio:.2f}",
                    *_format_target(measured, ratio, target),
                )

    return format_table((_format_title(saturated), "Ratio", "Target", ""), build_rows())


def find_max_rate(sweep: Sequence[Comparison], policy: Policy) -> float | None:
    """Interpolate the request rate at which the p90 TTFT first crosses `TTFT_OBJECTIVE`."""
    points = [
        (comparison.workload.rate, comparison.results[policy].ttft.p90) for comparison in sweep
    ]
    for (low, below), (high, above) in pairwise(points):
        if below <= TTFT_OBJECTIVE < above:
            return low + (high - low) * math.log(TTFT_OBJECTIVE / below) / math.log(above / below)
    return None


def format_max_rates(sweep: Sequence[Comparison]) -> str:
    lightest, rows, max_rates = sweep[0], [], {}
    for policy, result in lightest.results.items():
        if result.ttft.p90 > TTFT_OBJECTIVE:
            max_rates[policy] = lightest.workload.rate
            rows.append((policy.name, f"under {max_rates[policy]:.2f}"))
        else:
            max_rates[policy] = find_max_rate(sweep, policy) or math.inf
            rows.append((policy.name, f"{max_rates[policy]:.2f}".replace("inf", "past the sweep")))
    default_rate, best_peer_rate = (
        find_max_rate(sweep, DEFAULT),
        max(max_rates[peer] for peer in PEERS),
    )
    if default_rate and best_peer_rate < math.inf:
        rows.append(
            (
                "Over the best peer; the target is 1.5",
                f"at least {default_rate / best_peer_rate:.2f}",
            )
        )
    return format_table(
        ("Policy", f"Requests/s with p90 first token under {TTFT_OBJECTIVE:g} s"), rows
    )


def format_run_conditions(comparisons: Iterable[Comparison]) -> str:
    """Tabulate CPU utilization, since results from an overloaded machine are unreliable."""
    rows = (
        (
            _format_title(comparison),
            len(comparison.workload.requests),
            f"{comparison.speed:.1f}×",
            f"{comparison.cpu_utilization:.0%}"
            + (
                " (too busy: lower --pace)"
                if comparison.cpu_utilization > MAX_CPU_UTILIZATION
                else ""
            ),
        )
        for comparison in comparisons
    )
    return format_table(("Run", "Requests", "Time compressed", "CPU busy"), rows)


def _compute_ratio(measured: PolicyResult, reference: PolicyResult, path: str) -> float:
    return attrgetter(path)(measured) / attrgetter(path)(reference)


def _format_target(measured: PolicyResult, ratio: float, target: float) -> tuple[str, str]:
    return f"≤ {target}", "met" if ratio <= target and not measured.failed_count else "missed"


def _format_title(comparison: Comparison) -> str:
    return f"{comparison.workload.name}, {comparison.workload.rate:.1f} requests/s"


def format_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
