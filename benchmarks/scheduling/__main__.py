"""Compares routing policies on simulated engines. A full run takes about half an hour."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import click

from benchmarks.scheduling import report
from benchmarks.scheduling.chart import render_chart
from benchmarks.scheduling.policies import (
    DEFAULT,
    INDEPENDENT_REPLICAS,
    PEERS,
    POLICIES,
    SHARING_REPLICAS,
    Inferlane,
    Policy,
)
from benchmarks.scheduling.replay import Comparison, compare_policies
from testkit.simulation.workloads import (
    CHUNKED_PREFILL,
    STANDARD_WORKLOADS,
    TRACE_SATURATION,
    TrafficWorkload,
    generate_workload,
    read_trace,
)

GENERATED_SATURATION = 1.4
SWEEP = (0.5, 0.75, 1.0, 1.15)
PARTS = ("sweep", "saturation", "replicas", *STANDARD_WORKLOADS)
MAX_SPEED = 12


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A trace in Mooncake's format, to sweep in place of generated conversations.",
)
@click.option(
    "--only",
    type=click.Choice(PARTS),
    multiple=True,
    help="Run just these parts. saturation is one point of the sweep.",
)
@click.option(
    "--baseline", help="An installed inferlane, such as the last release, to compare too."
)
@click.option(
    "--against",
    default="all",
    type=click.Choice(["all", "peers", "baseline"]),
    help="all adds Kthena's plugins to the Rust routers.",
)
@click.option("--batched", is_flag=True, help="Engines mix chunks of prefill with decoding.")
@click.option(
    "--requests",
    default=3000,
    type=click.IntRange(min=20),
    help="Requests in each run of the sweep. Other workloads have 40% as many.",
)
@click.option(
    "--pace",
    "replay_rate",
    default=50.0,
    type=click.FloatRange(min=1),
    help="Maximum requests per wall-clock second for each policy.",
)
@click.option(
    "--at-once",
    "max_concurrency",
    default=2,
    type=click.IntRange(min=1),
    help="Policies to run concurrently.",
)
@click.option("--seed", default=0, help="Varies the generated workloads.")
@click.option(
    "--chart",
    "chart_file",
    type=click.File("w", encoding="utf-8", lazy=True),
    help="Write the sweep here, as SVG.",
)
def main(
    trace: Path | None,
    only: tuple[str, ...],
    baseline: str | None,
    against: str,
    batched: bool,
    requests: int,
    replay_rate: float,
    max_concurrency: int,
    seed: int,
    chart_file: TextIO | None,
) -> None:
    parts = set(only or PARTS)
    if chart_file and "sweep" not in parts:
        raise click.UsageError("--chart needs the sweep")
    if against == "baseline" and not baseline:
        raise click.UsageError("--against baseline needs --baseline")
    saturating = _build_saturating_workload(trace, requests, seed)
    baseline_policy = Inferlane("the baseline", program=baseline) if baseline else None
    groups: dict[str, Sequence[Policy]] = {"all": POLICIES[1:], "peers": PEERS, "baseline": ()}
    others = groups[against]
    policies_to_run = (DEFAULT, *filter(None, [baseline_policy]), *others)
    for policy in PEERS if others else ():
        policy.peer.install()

    def run_comparison(
        workload: TrafficWorkload, policies: Sequence[Policy], group_size: int = max_concurrency
    ) -> Comparison:
        print(f"Replaying {workload.name} at {workload.rate:.1f} requests/s", file=sys.stderr)
        workload = workload.with_hardware(**CHUNKED_PREFILL) if batched else workload
        groups = [
            compare_policies(
                workload,
                policies[start : start + group_size],
                min(replay_rate, MAX_SPEED * workload.rate),
            )
            for start in range(0, len(policies), group_size)
        ]
        results = {policy: result for group in groups for policy, result in group.results.items()}
        return replace(max(groups, key=lambda group: group.cpu_utilization), results=results)

    load_factors = (
        SWEEP if "sweep" in parts else (1.0,) if parts & {"saturation", "replicas"} else ()
    )
    sweep = {
        factor: run_comparison(saturating.scale_to_load(saturating.load * factor), policies_to_run)
        for factor in load_factors
    }
    replicated = (
        run_comparison(saturating, (SHARING_REPLICAS, INDEPENDENT_REPLICAS), 1)
        if "replicas" in parts
        else None
    )
    request_count = requests * 2 // 5
    generated = [
        run_comparison(generate_workload(name, request_count, seed), policies_to_run)
        for name in STANDARD_WORKLOADS
        if name in parts
    ]

    compared = [*sweep.values(), *generated]
    all_comparisons = [*compared, *filter(None, [replicated])]
    tables = [
        sweep and report.format_headline(sweep[1.0], replicated, baseline_policy),
        len(sweep) > 1 and others and report.format_max_rates(list(sweep.values())),
        baseline_policy
        and generated
        and report.format_ratios(generated, [baseline_policy], "the baseline", 1.03),
        others and report.format_ratios(compared, others, "the best other policy", 1.05),
        report.format_details(all_comparisons),
        report.format_run_conditions(all_comparisons),
    ]
    print(*filter(None, tables), sep="\n\n")
    print(f"\nThe peers are {' and '.join(str(policy.peer) for policy in PEERS)}.")
    if chart_file:
        chart_file.write(render_chart(list(sweep.values())))


def _build_saturating_workload(trace: Path | None, requests: int, seed: int) -> TrafficWorkload:
    if trace is None:
        return generate_workload("multi-turn", requests, seed).scale_to_load(GENERATED_SATURATION)
    try:
        return read_trace(trace, requests).scale_to_load(TRACE_SATURATION)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
