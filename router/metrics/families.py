"""Counters, gauges and histograms, and the registry in which they are declared.

prometheus-client takes a lock per update and about 20 µs per scraped line, without yielding. With
1,000 routes that stalls every stream for a second. These classes are plain dictionaries from label
values to numbers, which `MetricsExporter` renders in time slices.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, override

type LabelValues = tuple[str, ...]


class MetricFamily[V](dict[LabelValues, V]):
    type: ClassVar[str]

    def __init__(self, name: str, description: str, labels: Sequence[str] = ()) -> None:
        super().__init__()
        self.name = name
        self.description = description
        self.labels = tuple(labels)

    def format_header(self) -> str:
        return f"# HELP {self.name} {self.description}\n# TYPE {self.name} {self.type}\n"

    def format_series(self, label_values: LabelValues) -> str:
        raise NotImplementedError

    def _format_labels(self, label_values: LabelValues) -> str:
        escaped = (
            v.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"") for v in label_values
        )
        pairs = ",".join(f'{label}="{v}"' for label, v in zip(self.labels, escaped, strict=True))
        return f"{{{pairs}}}" if label_values else ""


class _ScalarFamily(MetricFamily[float]):
    """Update a series with `family[label_values] += amount`."""

    def __init__(self, name: str, description: str, labels: Sequence[str] = ()) -> None:
        super().__init__(name, description, labels)
        if not labels:
            self[()] = 0

    def __missing__(self, label_values: LabelValues) -> float:
        return 0

    @override
    def format_series(self, label_values: LabelValues) -> str:
        return f"{self.name}{self._format_labels(label_values)} {float(self[label_values])}\n"


class Counter(_ScalarFamily):
    type = "counter"


class Gauge(_ScalarFamily):
    type = "gauge"
    value_callback: Callable[[], float] | None = None
    """If set, called at each scrape to get the value."""

    @override
    def format_series(self, label_values: LabelValues) -> str:
        if self.value_callback is not None:
            self[label_values] = self.value_callback()
        return super().format_series(label_values)


class Histogram(MetricFamily[list[float]]):
    """Each series is a list of the bucket counts, followed by the sum."""

    type = "histogram"

    def __init__(
        self, name: str, description: str, labels: Sequence[str], buckets: Sequence[float]
    ) -> None:
        super().__init__(name, description, labels)
        self.buckets = tuple(map(float, buckets))
        # Use Go's number format, so that queries on `le="1"` written for Kthena still match.
        self._bounds = [*(f"{bound:g}" for bound in buckets), "+Inf"]

    def __missing__(self, label_values: LabelValues) -> list[float]:
        return self.setdefault(label_values, [0] * (len(self.buckets) + 2))

    def observe(self, label_values: LabelValues, value: float) -> None:
        series = self[label_values]
        series[bisect_left(self.buckets, value)] += 1
        series[-1] += value

    def merge(self, label_values: LabelValues, series: Sequence[float]) -> None:
        self[label_values] = [
            current + added for current, added in zip(self[label_values], series, strict=True)
        ]

    @override
    def format_series(self, label_values: LabelValues) -> str:
        series, selector = self[label_values], self._format_labels(label_values)
        prefix = f"{self.name}_bucket{selector[:-1] + ',' if selector else '{'}"
        lines, count = [], 0.0
        for bound, observed in zip(self._bounds, series, strict=False):
            count += observed
            lines.append(f'{prefix}le="{bound}"}} {count}\n')
        lines.append(f"{self.name}_sum{selector} {float(series[-1])}\n")
        lines.append(f"{self.name}_count{selector} {count}\n")
        return "".join(lines)


class MetricRegistry:
    def __init__(self) -> None:
        self.families: list[MetricFamily[Any]] = []
        self.pre_scrape_hooks: list[Callable[[], Iterator[None]]] = []
        """Generators that flush batched updates before a scrape, and yield between steps."""

    def add_counter(self, name: str, description: str, labels: Sequence[str] = ()) -> Counter:
        self.families.append(counter := Counter(name, description, labels))
        return counter

    def add_gauge(self, name: str, description: str, labels: Sequence[str] = ()) -> Gauge:
        self.families.append(gauge := Gauge(name, description, labels))
        return gauge

    def add_histogram(
        self, name: str, description: str, labels: Sequence[str], buckets: Sequence[float]
    ) -> Histogram:
        self.families.append(histogram := Histogram(name, description, labels, buckets))
        return histogram
