"""`inferlane status`: a running router's objects, and the reason for each that is not ready."""

from operator import attrgetter
from typing import Any

import click

from datastore.gateway.http_route import HTTP_ROUTE
from datastore.text import escape_unprintable
from router.cli.debug_client import call_debug_api, debug_port_option, json_option, print_json
from router.cli.terminal import TableRow, print_table
from router.debug.views import LoadView, ObjectView, PodView, RouterStatus, RouteView
from router.protocol.causes import format_latency

_MAX_SUMMARY_PODS = 5
_SCREEN_HEIGHT = 40
_LOAD_HEADINGS = ("IN-FLIGHT", "TTFT", "ERRORS")


@click.command()
@debug_port_option
@json_option
def status(debug_port: int, as_json: bool) -> None:
    """Show a running router's routes, servers and pods."""
    report = call_debug_api(debug_port, "/debug/status", RouterStatus)
    if as_json:
        print_json(report)
        return
    view_lists: list[list[Any]] = [report.routes, report.servers, report.providers, report.pods]
    for views in (*view_lists, *report.others.values()):
        views.sort(key=attrgetter("urgency"))
    _print_summary(report)
    tables: dict[tuple[str, ...], list[TableRow]] = {
        ("ROUTE", "MODELS", "TARGETS"): [
            _build_row(route, ",".join(route.models), _format_targets(route))
            for route in report.routes
        ],
        ("SERVER", "MODEL", "PODS", *_LOAD_HEADINGS): [
            _build_row(
                server,
                server.model,
                f"{server.ready_pods}/{server.matched_pods}",
                *_format_load(server),
            )
            for server in report.servers
        ],
        ("PROVIDER", "MODEL", "URL", *_LOAD_HEADINGS): [
            _build_row(provider, provider.model, provider.url, *_format_load(provider))
            for provider in report.providers
        ],
        **{
            (kind.upper(),): [_build_row(view)._replace(note=view.message) for view in views]
            for kind, views in report.others.items()
        },
        ("POD", "SERVERS", "ADDRESS", *_LOAD_HEADINGS, "WAITING", "KV-USED", "CACHE-HITS"): [
            _build_pod_row(pod) for pod in report.pods
        ],
    }
    for headings, rows in tables.items():
        if rows:
            click.echo()
            print_table((*headings, "READY", "REASON"), rows)
    if sum(map(len, tables.values())) > _SCREEN_HEIGHT:  # The summary has scrolled off screen.
        click.echo()
        _print_summary(report)


def _print_summary(report: RouterStatus) -> None:
    has_routes = report.routes or report.others.get(HTTP_ROUTE.name)
    ready_count = sum(pod.ready for pod in report.pods)
    pod_summary = f" {ready_count} of {len(report.pods)} pods are ready." if report.pods else ""
    route_summary = "" if has_routes else ", and has no routes"
    click.echo(f"The router is {report.state}{route_summary}.{pod_summary}")
    pods = [pod for pod in report.pods if pod.message]
    lines = [f"Pod {pod.title}: {pod.message}." for pod in pods[:_MAX_SUMMARY_PODS]]
    if pods[_MAX_SUMMARY_PODS:]:
        lines.append(f"And {len(pods) - _MAX_SUMMARY_PODS} more pods, at the top of their table.")
    for problem in (*report.problems, *lines):
        click.secho(f"! {escape_unprintable(problem)}", fg="yellow")


def _build_row(view: ObjectView, *cells: object) -> TableRow:
    return TableRow(
        (view.title, *cells, view.ready, view.reason),
        color="yellow" if view.warning else None if view.ready else "red",
        note=view.message if view.warning or not view.ready else "",
    )


def _format_load(view: LoadView) -> tuple[object, ...]:
    seconds = view.first_token_seconds
    error_rate = _format_optional(view.error_rate, ".0%")
    return view.in_flight, seconds and format_latency(seconds), error_rate


def _format_targets(route: RouteView) -> str:
    return " > ".join([",".join(route.targets), *route.standbys])


def _build_pod_row(pod: PodView) -> TableRow:
    return _build_row(
        pod,
        ",".join(pod.servers) + (f" ({pod.role})" if pod.role else ""),
        pod.address,
        *_format_load(pod),
        _format_optional(pod.waiting, ".0f"),
        _format_optional(pod.kv_usage, ".0%"),
        _format_optional(pod.cache_hit_rate, ".0%"),
    )


def _format_optional(value: float | None, format_spec: str) -> str | None:
    return None if value is None else format(value, format_spec)
