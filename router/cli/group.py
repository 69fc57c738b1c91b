"""The command group. A command's module is imported only when that command is invoked."""

import platform
from importlib import import_module
from importlib.util import find_spec
from typing import Any, override

import click

# Each key is a module of this package that defines a command of the same name. Each value repeats
# the first line of that command's help, so that `inferlane --help` imports none of them.
COMMAND_SUMMARIES = {
    "demo": "Run the router over simulated engines.",
    "serve": "Run the router, with routes from a cluster, manifest files or engines' model lists.",
    "controller": "Run ModelServings and AdvancedStatefulSets, and keep ModelAdapters loaded.",
    "rollout": "Watch, list or undo the rollouts of a ModelServing or an AdvancedStatefulSet.",
    "crds": "Print every CRD, for `kubectl apply --server-side -f -`.",
    "check": "Validate manifests offline.",
    "simulate": "Run one simulated inference engine.",
    "status": "Show a running router's routes, servers and pods.",
    "explain": "Show where a request for MODEL would be routed, and why.",
}


class _LazyGroup(click.Group):
    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_SUMMARIES)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_SUMMARIES:
            return None
        command: click.Command = getattr(import_module(f"router.cli.{cmd_name}"), cmd_name)
        return command

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMAND_SUMMARIES.items()))

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            # Without a context, click omits the usage text and prints one line, as for any error.
            raise click.UsageError(error.format_message()) from None


def _describe_build() -> str:
    director = find_spec("router.pipeline.director")
    is_plain = director is None or (director.origin or "").endswith(".py")
    build = "plain" if is_plain else "compiled"
    return f"{build} build, on Python {platform.python_version()}"


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    package_name="inferlane", message=f"%(prog)s, version %(version)s\n{_describe_build()}"
)
def main() -> None:
    """An OpenAI-compatible router for LLM engines on Kubernetes."""
