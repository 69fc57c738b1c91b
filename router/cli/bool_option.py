"""Boolean flags in the syntax of Go's flag package, since Helm charts write `--flag=false`."""

from collections.abc import Callable
from typing import Any

import click

GO_BOOL_SETTINGS: dict[str, Any] = {"type": bool, "is_flag": False, "flag_value": True}


def bool_option[Command: Callable[..., object]](
    name: str, *, help: str, default: bool = False
) -> Callable[[Command], Command]:
    """Declare an option that accepts `--name`, `--name=true` and `--name=false`."""
    return click.option(name, default=default, metavar="[=BOOL]", help=help, **GO_BOOL_SETTINGS)
