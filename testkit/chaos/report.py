"""The results of a run, and their targets."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from testkit.chaos.traffic import TrafficStats

MEMORY_ROW_TITLE = "Memory halfway, before the outage and at the end"
# The faults must have exercised each of these code paths, by counter and reason.
_EXPECTED_REASONS = {
    "Fallbacks": ("429", "5xx"),
    "Moves": ("asleep", "port_closed", "wedged"),
    "Continuations": ("connection", "error_event", "silence"),
}


class OutageResult(NamedTuple):
    requests: int
    rejected: int
    attempts: int


class ReportRow(NamedTuple):
    title: str
    value: str
    target: str = ""
    met: bool = True


@dataclass
class ChaosResult:
    stats: TrafficStats
    events: Counter[str]
    rerouted_counts: dict[str, list[int]]
    """By fault name and occurrence, the number of requests rerouted to another engine."""
    continued: dict[str, int]
    counters: Counter[tuple[str, str]]
    """The routers' counters before the outage, by title and reason."""
    standby_requests: int
    outage: OutageResult
    exit_codes: list[int]
    nonzero_gauges: dict[str, float]
    megabytes: tuple[float, float, float]
    """The RSS of the long-lived replica: halfway, before the outage and at the end."""

    def build_rows(self) -> list[ReportRow]:
        return [
            *self._build_response_rows(),
            *self._build_fault_rows(),
            *self._build_counter_rows(),
            *self._build_final_rows(),
        ]

    def _build_response_rows(self) -> Iterator[ReportRow]:
        stats = self.stats
        kinds = f"{stats.unary:,}, {stats.covered_streams:,}, {stats.other_streams:,}"
        yield ReportRow("Requests", f"{stats.sent:,}")
        yield ReportRow("Unary, covered streams, other streams", kinds)
        yield ReportRow(
            "Failed, or different from the reference response",
            f"{stats.failures.total():,}",
            "0",
            not stats.failures,
        )
        yield _build_nonzero_row(
            "Other streams that ended with an error event", stats.interrupted_streams
        )
        for path, count in self.continued.items():
            yield _build_nonzero_row(f"Streams of `{path}` continued in mid-text", count)
        yield ReportRow("Slowest request", f"{stats.max_latency:.1f} s")

    def _build_fault_rows(self) -> Iterator[ReportRow]:
        for name, rerouted_counts in sorted(self.rerouted_counts.items()):
            value = f"{len(rerouted_counts)} ×, {sum(rerouted_counts):,} requests rerouted"
            yield ReportRow(name, value, "some each time", all(rerouted_counts))
        yield _build_nonzero_row("Requests that reached the standby", self.standby_requests)
        for event, count in self.events.items():
            yield ReportRow(event, str(count))

    def _build_counter_rows(self) -> Iterator[ReportRow]:
        for title in dict.fromkeys(
            (*_EXPECTED_REASONS, *(title for title, _ in sorted(self.counters)))
        ):
            counts = {reason: n for (t, reason), n in sorted(self.counters.items()) if t == title}
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in counts.items())
            expected = _EXPECTED_REASONS.get(title, ())
            target = f"some of each of {', '.join(expected)}" if expected else ""
            value = f"{sum(counts.values()):,} ({reasons})"
            yield ReportRow(title, value, target, all(map(counts.get, expected)))

    def _build_final_rows(self) -> Iterator[ReportRow]:
        (requests, rejected, attempts), (half, late, end) = self.outage, self.megabytes
        ratio, codes, gauges = attempts / requests, set(self.exit_codes), self.nonzero_gauges
        yield ReportRow(
            "Requests rejected during the total outage",
            f"{rejected:,}",
            f"{requests:,}",
            rejected == requests,
        )
        yield ReportRow(
            "Attempts for each of them", f"{ratio:.3f}", "at most 1.3", 0 < ratio <= 1.3
        )
        yield ReportRow("Exit codes after SIGTERM", ", ".join(map(str, codes)), "0", codes == {0})
        yield ReportRow("Gauges above 0 afterwards", ", ".join(gauges) or "0", "0", not gauges)
        yield ReportRow(
            MEMORY_ROW_TITLE,
            f"{half:.1f}, {late:.1f}, {end:.1f} MB",
            "+2% in all",
            end <= half * 1.02,
        )


def print_report(result: ChaosResult) -> bool:
    """Print `result` as a Markdown table, and return whether every target was met."""
    rows = result.build_rows()
    print("| | Result | Target |\n|---|---|---|")
    for title, value, target, met in rows:
        target_cell = f"{target}: {'met' if met else 'missed'} " if target else ""
        print(f"| {title} | {value} | {target_cell}|")
    for failure, count in result.stats.failures.most_common(10):
        print(f"\n{count} × {failure}\n    {result.stats.examples[failure]}")
    return all(row.met for row in rows)


def _build_nonzero_row(title: str, count: int) -> ReportRow:
    return ReportRow(title, f"{count:,}", "some", count > 0)
