"""Scale simulated engines on three signals, and compare the pod-seconds that each needs."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.scaling.loop import ScalingResult, ScalingRule, run_scenario
from benchmarks.scaling.scenarios import Scenario, generate_scenarios, load_trace_scenario
from benchmarks.scaling.sweep import THRESHOLDS, ThresholdSweep
from benchmarks.scheduling.report import format_table

TARGET_ATTAINMENT = 0.96
SIGNAL_NAMES = {"required": "Required replicas", "queue": "Queue length", "in_flight": "In flight"}
HEADER = "Workload", "Signal", "Threshold", "TTFT met", "Pod-seconds", "TPOT met"


def compare_signals(scenario: Scenario, scrapes: int) -> Iterator[Sequence[object]]:
    """Yield the table rows of `scenario`.

    The `required` signal is not swept. Each other signal gets its cheapest threshold that reaches
    `TARGET_ATTAINMENT`, and its cheapest that reaches the attainment of `required`.
    """
    required = run_and_log(scenario, ScalingRule("required"))
    assert required is not None
    yield scenario.name, SIGNAL_NAMES["required"], *format_cells(required)
    yield (
        "",
        "The same, with fewer pods",
        *format_cells(run_and_log(scenario, ScalingRule("required", 1.1))),
    )
    replicated = run_and_log(scenario, ScalingRule("required", routers=3, valkey=True))
    yield "", "The same, from three routers with Valkey", *format_cells(replicated)
    attainments = sorted({TARGET_ATTAINMENT, required.ttft_attainment})
    for signal, thresholds in THRESHOLDS.items():

        def run_at_threshold(threshold: float, signal: str = signal) -> ScalingResult | None:
            return run_and_log(
                scenario, ScalingRule(signal, threshold, scrapes), min_attainment=attainments[0]
            )

        sweep = ThresholdSweep(thresholds, run_at_threshold)
        for attainment in attainments:
            sweep.refine(attainment)
        for attainment in attainments:
            yield (
                "",
                f"{SIGNAL_NAMES[signal]}, for {attainment:.1%}",
                *format_cells(sweep.get_cheapest(attainment)),
            )


def run_and_log(
    scenario: Scenario, rule: ScalingRule, min_attainment: float = 0.0
) -> ScalingResult | None:
    result = run_scenario(scenario, rule, min_attainment)
    outcome = format_cells(result)[1:] if result else [f"below {min_attainment:.1%}"]
    print(scenario.name, rule.signal, rule.threshold, *outcome, file=sys.stderr)
    return result


def format_cells(result: ScalingResult | None) -> Sequence[str]:
    if result is None:
        return "none reaches it", "", "", ""
    rule, ttft_attainment, tpot_attainment, pod_seconds, _ = result
    return (
        f"{rule.threshold:.3g}",
        f"{ttft_attainment:.1%}",
        f"{pod_seconds:,.0f}",
        f"{tpot_attainment:.0%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="in Mooncake's format, as one more workload")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--mean", action="store_true", help="average the other signals over one minute"
    )
    options = parser.parse_args()
    try:
        trace = [load_trace_scenario(options.trace)] if options.trace else []
    except (OSError, ValueError) as error:
        parser.error(str(error))
    scenarios, scrapes = generate_scenarios(options.seed) + trace, 4 if options.mean else 1
    print(
        format_table(
            HEADER, [row for scenario in scenarios for row in compare_signals(scenario, scrapes)]
        )
    )


if __name__ == "__main__":
    main()
