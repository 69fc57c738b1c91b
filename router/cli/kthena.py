"""Kthena's flags and environment variables that have no effect here, or another spelling.

They are accepted so that a Kthena deployment's arguments still work. A flag that enables an
unsupported feature is rejected by name: ignoring it would imply that the feature is active.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from datastore.fields import parse_duration
from router.cli.bool_option import GO_BOOL_SETTINGS
from router.settings import Settings, parse_boolean

log = logging.getLogger(__name__)

KTHENA_CONFIG = Path("/etc/config/routerConfiguration.yaml")
KTHENA_RESOURCES = Path("/etc/kthena/resources")

_UNSUPPORTED_FLAGS = {
    "--enable-webhook": "the webhook is served by `inferlane controller --enable-webhook`",
}
_IGNORED_FLAGS = (
    # These only configure the webhook.
    *("--webhook-port", "--webhook-tls-cert-file", "--webhook-tls-private-key-file"),
    *("--cert-secret-name", "--webhook-service-name"),
    # These configure klog's output.
    *("--log_backtrace_at", "--log_dir", "--log_file", "--log_file_max_size"),
    *("--stderrthreshold", "--vmodule"),
)
_IGNORED_BOOL_FLAGS = (
    *("--add_dir_header", "--alsologtostderr", "--one_output"),
    *("--skip_headers", "--skip_log_headers"),
)
_INERT_QUEUE_VARIABLES = (
    "FAIRNESS_WINDOW_SIZE",
    "FAIRNESS_MAX_QPS",
    "FAIRNESS_PRIORITY_REFRESH_RETRIES",
    "FAIRNESS_REBUILD_THRESHOLD",
    "SESSION_BOOST_GRACE_PERIOD",
)
_DEBUG_VERBOSITY = 4


def add_kthena_options[Command: Callable[..., object]](command: Command) -> Command:
    """Add Kthena's flags, hidden from --help. Only the file source's are passed to `command`."""

    def add_hidden_option(*names: str, **settings: Any) -> None:
        click.option(*names, hidden=True, expose_value=False, **settings)(command)

    for name in _UNSUPPORTED_FLAGS:
        add_hidden_option(name, callback=_reject_if_enabled, **GO_BOOL_SETTINGS)
    for name in _IGNORED_FLAGS:
        add_hidden_option(name)
    for name in _IGNORED_BOOL_FLAGS:
        add_hidden_option(name, **GO_BOOL_SETTINGS)
    add_hidden_option("--logtostderr", callback=_reject_log_files, **GO_BOOL_SETTINGS)
    add_hidden_option("-v", "--v", type=_parse_verbosity, callback=_set_verbosity)
    # Eager, because the handling of --enable-webhook depends on it.
    sources = click.Choice(("kubernetes", "file"))
    click.option("--config-source", type=sources, hidden=True, is_eager=True)(command)
    click.option("--config-dir", type=click.Path(path_type=Path), hidden=True)(command)
    click.option("--config-sync-period", type=_parse_period, hidden=True)(command)
    return command


def pop_file_source(flags: dict[str, Any]) -> tuple[Path, float | None] | None:
    """Remove the file source's `flags`. Return its directory and sync period if it is enabled."""
    directory, period = flags.pop("config_dir"), flags.pop("config_sync_period")
    if flags.pop("config_source") == "file":
        return directory or KTHENA_RESOURCES, period
    if directory or period:
        log.warning("--config-dir and --config-sync-period apply only with --config-source=file")
    return None


def warn_about_inert_variables(settings: Settings) -> None:
    """Log the queue variables that are set but have no effect, if a Kthena queue is enabled."""
    queue_variables = "ENABLE_FAIRNESS_SCHEDULING", "ENABLE_SESSION_BOOST"
    inert = [name for name in _INERT_QUEUE_VARIABLES if settings.environment.get(name)]
    if inert and any(
        settings.read_variable(name, parse_boolean, False) for name in queue_variables
    ):
        log.warning("these variables have no effect on the admission queue: %s", ", ".join(inert))


def _parse_period(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("must be above 0")
    return seconds


def _reject_if_enabled(
    context: click.Context, option: click.Parameter, enabled: bool | None
) -> None:
    name = option.opts[0]
    if enabled and name == "--enable-webhook" and context.params.get("config_source") == "file":
        log.warning("--config-source=file disables the webhook")
    elif enabled:
        raise click.ClickException(
            f"{name} is not supported: {_UNSUPPORTED_FLAGS[name]}; set {name}=false"
        )


def _reject_log_files(_: click.Context, option: click.Parameter, enabled: bool | None) -> None:
    if enabled is False:
        raise click.ClickException(f"{option.opts[0]}=false is not supported: logs go to stderr")


def _parse_verbosity(text: str) -> int:
    # Go's flag package accepts -v=4, which click parses as the value "=4".
    if not (digits := text.removeprefix("=")).isdecimal():
        raise ValueError(f"{digits!r} is not a non-negative integer")
    return int(digits)


def _set_verbosity(_: click.Context, _option: click.Parameter, verbosity: int | None) -> None:
    if verbosity and verbosity >= _DEBUG_VERBOSITY:
        for package in ("controller", "router"):
            logging.getLogger(package).setLevel(logging.DEBUG)
