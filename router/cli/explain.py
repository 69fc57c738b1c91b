"""`inferlane explain`: a dry run of routing and scheduling for one request."""

import sys
from typing import BinaryIO

import click

from datastore.text import escape_unprintable
from router.cli.debug_client import call_debug_api, debug_port_option, json_option, print_json
from router.cli.terminal import TableRow, print_table
from router.debug.views import CandidateView, ExplainRequest, Explanation, TargetView


def _parse_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon or not name.strip():
        raise ValueError(f"{text!r} is not a header such as 'X-Track: canary'")
    return name.strip(), value.strip()


@click.command()
@click.argument("model", required=False)
@click.option(
    "-H",
    "--header",
    "headers",
    multiple=True,
    type=_parse_header,
    metavar="'NAME: VALUE'",
    help="A request header. Repeatable.",
)
@click.option("--prompt", help="The text of one user message.")
@click.option(
    "--body",
    type=click.File("rb"),
    help="A complete JSON request body, instead of --prompt; - is standard input.",
)
@click.option(
    "--path", default=ExplainRequest().path, show_default=True, help="The request's path."
)
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="The port of a Gateway's listener. Specify its host as -H 'Host: NAME'.",
)
@debug_port_option
@json_option
def explain(
    model: str | None,
    headers: tuple[tuple[str, str], ...],
    prompt: str | None,
    body: BinaryIO | None,
    path: str,
    port: int | None,
    debug_port: int,
    as_json: bool,
) -> None:
    """Show where a request for MODEL would be routed, and why.

    Nothing is sent to an engine. Exits with 1 if the request would not be served.
    """
    if body and prompt is not None:
        raise click.UsageError("--prompt and --body cannot be used together")
    if not model and not body:
        raise click.UsageError("specify a MODEL, or a --body with a model field")
    request = ExplainRequest(
        model=model or "", path=path, headers=list(headers), prompt=prompt or ""
    )
    request.port = port or 0
    if body:
        request.body = body.read().decode("utf-8-sig", "replace")
    explanation = call_debug_api(debug_port, "/debug/explain", Explanation, request)
    if as_json:
        print_json(explanation)
    else:
        _print_explanation(explanation)
    sys.exit(0 if explanation.served else 1)


def _print_explanation(explanation: Explanation) -> None:
    color = "red" if not explanation.served else "yellow" if explanation.warning else "green"
    click.secho(escape_unprintable(explanation.verdict), fg=color)
    if explanation.rules:
        click.echo()
        rows = (
            TableRow((rule.route, rule.rule, f"no: {rule.mismatch}" if rule.mismatch else "yes"))
            for rule in explanation.rules
        )
        print_table(("ROUTE", "RULE", "MATCHES"), rows)
    for target in explanation.targets:
        model = f", as model {target.upstream_model}" if target.upstream_model else ""
        click.echo()
        name = f"{target.kind} {target.name}{' (standby)' * target.standby}"
        click.echo(escape_unprintable(f"{name}: {target.share:.0%} of requests{model}"))
        for note in filter(None, (target.note, target.session)):
            click.echo(escape_unprintable(note))
        if target.candidates:
            terms = list(target.candidates[0].terms)
            prompt_tokens = explanation.prompt_tokens
            rows = (_build_candidate_row(view, target, prompt_tokens) for view in target.candidates)
            print_table(("  POD", "IN-FLIGHT", "CACHED", "COST", *map(str.upper, terms)), rows)


def _build_candidate_row(
    candidate: CandidateView, target: TargetView, prompt_tokens: int
) -> TableRow:
    if candidate.cost is None:
        return TableRow((f"  {candidate.pod}",), note=candidate.excluded or "")
    costs = (candidate.cost, *candidate.terms.values())
    return TableRow(
        (
            f"{'*' if candidate.chosen else ' '} {candidate.pod}",
            candidate.in_flight,
            f"{candidate.cached_tokens}/{prompt_tokens}",
            *(
                f"{cost * 1000:z.1f}ms" if target.cost_in_seconds else f"{cost:z.0f}"
                for cost in costs
            ),
        ),
        color="yellow" if candidate.trouble else "green" if candidate.chosen else None,
        note=candidate.trouble,
    )
