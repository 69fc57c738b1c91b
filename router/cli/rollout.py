"""`inferlane rollout`: `kubectl rollout` for the kinds that kubectl does not support."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, override

import click
import yaml

from controller.kube.client import KubeClient
from controller.kube.credentials import KubeconfigError
from controller.kube.errors import ApiError
from controller.workloads.history import CHANGE_CAUSE
from controller.workloads.rollouts import ROLLOUT_KINDS, RolloutClient
from datastore.meta import Key
from datastore.text import escape_unprintable
from router.cli.options import DURATION, parse_namespace
from router.cli.terminal import TableRow, print_table

_POLL_SECONDS = 0.5
_REVISION_SETTINGS: dict[str, Any] = {"type": click.IntRange(0), "default": 0, "metavar": "N"}


class _KubectlCommand(click.Command):
    """Accepts an optional flag value only after `=`, as kubectl does, so `-w KIND/NAME` works."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        bare_flags = {
            "-w": "--watch=true",
            "--watch": "--watch=true",
            "--dry-run": "--dry-run=client",
        }
        normalized = (re.sub(r"^(-[nw])=", r"\1", bare_flags.get(arg, arg)) for arg in args)
        return super().parse_args(ctx, list(normalized))


class _KubectlGroup(click.Group):
    """Accepts the cluster and namespace flags before the subcommand, as kubectl does."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        index = 0
        while index < len(args) and args[index].startswith("-"):
            index += 2 if args[index] in ("-n", "--namespace", "--kubeconfig", "--context") else 1
        return super().parse_args(
            ctx, [*args[index : index + 1], *args[:index], *args[index + 1 :]]
        )


@click.group(cls=_KubectlGroup)
def rollout() -> None:
    """Watch, list or undo the rollouts of a ModelServing or an AdvancedStatefulSet."""


def _register_subcommand(run: Callable[..., Awaitable[None]]) -> click.Command:
    """Add `run` as a subcommand that takes KIND/NAME, and pass it that object's `RolloutClient`."""

    @click.argument("target", nargs=-1, required=True, metavar="KIND/NAME")
    @click.option(
        "-n",
        "--namespace",
        type=parse_namespace,
        metavar="NAME",
        help="By default the context's namespace.",
    )
    @click.option(
        "--kubeconfig", metavar="FILE", help="By default $KUBECONFIG, else ~/.kube/config."
    )
    @click.option("--context", default="", metavar="NAME", help="By default the current context.")
    @wraps(run)
    def command(
        target: Sequence[str],
        namespace: str | None,
        kubeconfig: str | None,
        context: str,
        **flags: Any,
    ) -> None:
        kind_name, _, name = "/".join(target).partition("/")
        kind = next((kind for kind in ROLLOUT_KINDS if kind_name.lower() in kind.aliases), None)
        if kind is None or not name or "/" in name:
            kinds = " or ".join(f"{known.kind.name.lower()}/NAME" for known in ROLLOUT_KINDS)
            raise click.UsageError(f"{' '.join(target)!r} is not {kinds}")

        kubeconfig_paths = kubeconfig or os.environ.get("KUBECONFIG")
        if not kubeconfig_paths and Path("~/.kube/config").expanduser().exists():
            # As in kubectl, this takes precedence over in-cluster credentials.
            kubeconfig_paths = "~/.kube/config"

        async def connect_and_run() -> None:
            async with KubeClient.connect(kubeconfig_paths, context=context, qps=0) as client:
                await run(
                    RolloutClient(client, kind, Key(namespace or client.namespace, name)), **flags
                )

        try:
            asyncio.run(connect_and_run())
        except (ApiError, KubeconfigError, ValueError) as error:
            raise click.ClickException(escape_unprintable(str(error))) from None

    return rollout.command(cls=_KubectlCommand)(command)


@_register_subcommand
@click.option(
    "--timeout", default="0s", type=DURATION, help="Timeout, such as 30m. 0s disables it."
)
@click.option(
    "-w",
    "--watch",
    default=True,
    metavar="[=BOOL]",
    help="Wait until the rollout completes.",
    type=bool,
    is_flag=False,
)
@click.option(
    "--revision", help="Fail if another revision is being rolled out.", **_REVISION_SETTINGS
)
async def status(rollouts: RolloutClient, timeout: float, watch: bool, revision: int) -> None:
    """Wait for a rollout. Exits with 1 if it stalls or times out, or if the spec is invalid."""
    deadline, last_line = time.monotonic() + timeout, ""
    while True:
        try:
            async with asyncio.timeout(max(deadline - time.monotonic(), 5) if timeout else None):
                done, line = await rollouts.fetch_status(revision)
        except TimeoutError:
            raise ValueError("timed out waiting for the API server") from None
        except ApiError as error:
            if not last_line or (0 < error.status < 500 and error.status != 429):
                raise
            done, line = False, f"Waiting for the API server: {error}"
        if line != last_line:
            click.echo(escape_unprintable(last_line := line))
        if done or not watch:
            return
        if timeout and time.monotonic() >= deadline:
            raise ValueError(f"timed out waiting for the rollout of {rollouts}")
        await asyncio.sleep(_POLL_SECONDS)


@_register_subcommand
@click.option("--revision", help="Print the templates of this revision.", **_REVISION_SETTINGS)
async def history(rollouts: RolloutClient, revision: int) -> None:
    """List the retained revisions, oldest first."""
    entries = await rollouts.fetch_history()
    if revision:
        templates = rollouts.find_entry(entries, revision).templates
        click.echo(yaml.safe_dump(templates, sort_keys=False), nl=False)
        return
    rows = (
        TableRow(
            (
                entry.revision.number,
                ",".join(entry.tags),
                ",".join(entry.images),
                entry.revision.annotations.get(CHANGE_CAUSE),
            )
        )
        for entry in entries
    )
    print_table(("REVISION", "STATUS", "IMAGES", "CHANGE-CAUSE"), rows)


@_register_subcommand
@click.option(
    "--to-revision",
    help="By default the stable revision, or its predecessor if the spec already matches it.",
    **_REVISION_SETTINGS,
)
@click.option(
    "--dry-run",
    type=click.Choice(["none", "client", "server"]),
    default="none",
    help="Change nothing. With `server`, the API server validates the change.",
)
async def undo(rollouts: RolloutClient, to_revision: int, dry_run: str) -> None:
    """Restore an earlier revision's templates in the spec.

    Replica counts and budgets are unchanged. A removed role is restored with its last values.
    """
    number, changed = await rollouts.undo_rollout(to_revision, dry_run)
    if not changed:
        click.echo(f"{rollouts} skipped rollback: its templates are those of revision {number}")
    else:
        note = "" if dry_run == "none" else " (dry run)"
        click.echo(f"{rollouts} rolled back to revision {number}{note}")
