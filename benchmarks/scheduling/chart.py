"""Renders TTFT against load as an SVG, without a plotting library."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from operator import attrgetter

from benchmarks.scheduling.policies import Policy
from benchmarks.scheduling.replay import Comparison

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#777777", "#e69f00")
WIDTH, HEIGHT = 860, 400
TOP, BOTTOM, PANEL_WIDTH = 70, 305, 340


def render_chart(sweep: Sequence[Comparison]) -> str:
    """Return the SVG of `sweep`: one workload at two or more loads, in ascending order."""
    workload = sweep[0].workload
    title = f"Time to first token: {workload.name}, {len(workload.fleet)} modelled engines"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#222">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        _render_text(WIDTH / 2, 26, title, extra='font-size="16" font-weight="600"'),
        *_render_panel(sweep, "Mean", "mean", left=65),
        *_render_panel(sweep, "99th percentile", "p99", left=495),
        *_render_legend(sweep[0].results),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _render_panel(
    sweep: Sequence[Comparison], title: str, statistic: str, left: int
) -> Iterator[str]:
    get_latency = attrgetter(f"ttft.{statistic}")
    rates = [comparison.workload.rate for comparison in sweep]
    series = [
        [get_latency(comparison.results[policy]) for comparison in sweep]
        for policy in sweep[0].results
    ]
    ticks = _compute_log_ticks([value for values in series for value in values if value < math.inf])

    def scale_x(rate: float) -> float:
        return left + PANEL_WIDTH * (0.04 + 0.92 * (rate - rates[0]) / (rates[-1] - rates[0]))

    def scale_y(seconds: float) -> float:
        fraction = math.log(seconds / ticks[0]) / math.log(ticks[-1] / ticks[0])
        return BOTTOM - (BOTTOM - TOP) * fraction

    yield _render_text(left + PANEL_WIDTH / 2, TOP - 14, f"{title} (log scale)")
    yield _render_text(left + PANEL_WIDTH / 2, BOTTOM + 40, "requests per second")
    for tick in ticks:
        yield f'<path d="M{left} {scale_y(tick):.1f}h{PANEL_WIDTH}" stroke="#e2e2e2"/>'
        yield _render_text(left - 8, scale_y(tick) + 4, f"{tick:g} s", anchor="end")
    for rate in rates:
        yield _render_text(scale_x(rate), BOTTOM + 20, f"{rate:.1f}")
    for values, color in reversed(list(zip(series, COLORS, strict=False))):
        points = [
            (scale_x(r), scale_y(v)) for r, v in zip(rates, values, strict=True) if v < math.inf
        ]
        path = " ".join(f"{px:.1f},{py:.1f}" for px, py in points)
        yield f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2.5"/>'
        for px, py in points:
            yield f'<circle cx="{px:.1f}" cy="{py:.1f}" r="3.5" fill="{color}"/>'


def _compute_log_ticks(values: Sequence[float]) -> list[float]:
    """Return the shortest range of 1, 2, 5, 10, … that encloses `values`."""
    steps = [digit * 10.0**power for power in range(-6, 7) for digit in (1, 2, 5)]
    low = max(step for step in steps if step <= min(values))
    high = min(step for step in steps if step > max(values))
    return [step for step in steps if low <= step <= high]


def _render_legend(policies: Iterable[Policy]) -> Iterator[str]:
    left = 50.0
    for policy, color in zip(policies, COLORS, strict=False):
        yield f'<path d="M{left} {HEIGHT - 24}h20" stroke="{color}" stroke-width="3"/>'
        yield _render_text(left + 26, HEIGHT - 20, policy.name, anchor="start")
        left += 50 + 7 * len(policy.name)


def _render_text(x: float, y: float, text: str, anchor: str = "middle", extra: str = "") -> str:
    attributes = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {extra}'.rstrip()
    return f"<text {attributes}>{escape(text)}</text>"
