"""The flags that `serve` and `demo` share, each named after the `Settings` field that it sets."""

import re
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any, override

import click

from controller.kube.credentials import is_in_cluster
from datastore.engine_access import ALL_NAMESPACES
from datastore.fields import parse_duration, validate_dns_name
from router.cli.bool_option import bool_option
from router.settings import Settings


class _PortType(click.IntRange):
    name = "port"


class _OptionalFileType(click.Path):
    """Converts an empty value to None, since Helm charts write an unset flag as `--flag=`."""

    @override
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(value, param, ctx) if value else None


DURATION = click.types.FuncParamType(parse_duration)
DURATION.name = "duration"
PORT = _PortType(0, 65535)
FILE = _OptionalFileType(exists=True, dir_okay=False, path_type=Path)
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_namespace(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?", text):
        raise ValueError(f"{text!r} is not the name of one namespace")
    return text


def split_list(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def parse_namespaces(text: str) -> tuple[str, ...]:
    """Parse a comma-separated list of namespaces, in which `*` stands for all."""
    names = split_list(text)
    return tuple(name if name == ALL_NAMESPACES else parse_namespace(name) for name in names)


def parse_paths(text: str) -> tuple[str, ...]:
    paths = tuple(path.rstrip("/") for path in split_list(text))
    for path in paths:
        if not re.fullmatch(r"(/[^/*?\s]+)+(/\*)?", path):
            raise ValueError(f"{path!r} is not a path such as /generate or /v1/custom/*")
    return paths


def parse_controller_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?/[-A-Za-z0-9/._~%!$&'()*+,;=:]+", text):
        raise ValueError(f"{text!r} is not a domain and a path, such as example.com/inferlane")
    return text


def parse_host(text: str) -> str:
    with suppress(ValueError):
        return str(ip_address(text))
    return validate_dns_name(text.lower())


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]*) ?([kmg]i?|)b?", text.lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 65536, 512Ki or 64Mi")
    return int(match[1]) * _SIZE_UNITS[match[2]]


def parse_origin(text: str) -> str:
    """Normalize `text` to the form of an Origin header: lower case, without a default port."""
    url = r"[a-z][-+.a-z0-9]*://(?:[-_.a-z0-9]+|\[[:0-9a-f]+\])(?::[0-9]+)?"
    match = re.fullmatch(rf"\*|({url})/?", text.lower())
    if match is None:
        raise ValueError(f"{text!r} is not an origin such as https://app.example, or *")
    return re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", match[1] or "*")


_ENGINE_OPTIONS = (
    click.option(
        "--engine-key-namespaces",
        type=parse_namespaces,
        default="",
        show_default=False,
        metavar="NAMES",
        help="Send ENGINE_API_KEY only to these namespaces, separated by commas, or * for all."
        "  [default: --namespace, else this pod's]",
    ),
    click.option(
        "--engine-ca-file",
        type=FILE,
        help="Verify HTTPS engines with this CA instead of the system's.",
    ),
    bool_option(
        "--engine-insecure-skip-verify", help="Do not verify the certificates of HTTPS engines."
    ),
)
_ROUTER_OPTIONS = (
    click.option(
        "--host",
        help="Address to listen on.  [default: every interface in a cluster, else 127.0.0.1]",
    ),
    click.option(
        "--port", type=PORT, default=Settings.port, help="Port for requests and health checks."
    ),
    click.option(
        "--metrics-port", type=PORT, default=Settings.metrics_port, help="Port for /metrics."
    ),
    bool_option("--expose-metrics-on-router-port", help="Serve /metrics on --port as well."),
    bool_option("--pod-metrics", default=True, help="Export series for each engine pod."),
    click.option(
        "--debug-port",
        type=PORT,
        default=Settings.debug_port,
        help="Port for the debug page, `status` and `explain`. Always on loopback.",
    ),
    click.option("--config", type=FILE, help="Config file, reloaded when it changes."),
    click.option("--tls-cert", type=FILE, help="Serve HTTPS. Reloaded when it changes."),
    click.option("--tls-key", type=FILE, help="Private key of --tls-cert."),
    *_ENGINE_OPTIONS,
    click.option(
        "--extra-paths",
        type=parse_paths,
        default="",
        show_default=False,
        metavar="PATHS",
        help="Forward these paths too, separated by commas. A trailing /* matches a prefix.",
    ),
    click.option(
        "--extra-fields",
        type=split_list,
        default="",
        show_default=False,
        metavar="NAMES",
        help="Forward these reserved body fields and headers, separated by commas.",
    ),
    bool_option("--share-prefix-cache", help="Share the engines' prefix cache between tenants."),
    click.option(
        "--max-body-size",
        type=parse_size,
        metavar="SIZE",
        default="64Mi",
        help="Maximum size of a request body.",
    ),
    click.option(
        "--body-memory-budget",
        type=parse_size,
        metavar="SIZE",
        default="512Mi",
        help="Maximum total size of the request bodies in memory.",
    ),
    click.option(
        "--connect-timeout",
        type=DURATION,
        default="3s",
        help="Timeout for connecting to an engine.",
    ),
    click.option(
        "--stream-keep-alive",
        type=DURATION,
        default="15s",
        help="Send an SSE comment on a stream that is idle for this long. 0 disables it.",
    ),
    click.option(
        "--cors-allow-origin",
        type=parse_origin,
        metavar="ORIGIN",
        multiple=True,
        help="Allow CORS requests from this origin, or * for any. Repeatable.",
    ),
    bool_option(
        "--restore-model-name",
        help="Set the model field of responses to the name that the client requested.",
    ),
    click.option(
        "--drain-delay",
        type=DURATION,
        default="5s",
        help="How long new requests are still accepted after SIGTERM.",
    ),
)


def add_router_options[Command: Callable[..., object]](command: Command) -> Command:
    for option in reversed(_ROUTER_OPTIONS):
        command = option(command)
    return command


def add_engine_options[Command: Callable[..., object]](command: Command) -> Command:
    for option in reversed(_ENGINE_OPTIONS):
        command = option(command)
    return command


def resolve_listen_host(host: str | None) -> str | None:
    """Validate `--host` and apply its default. None means every interface."""
    try:
        (host or "").encode("idna")
    except UnicodeError:
        raise click.ClickException(f"--host {host!r} is not an address or a host name") from None
    return host or (None if is_in_cluster() else "127.0.0.1")


def build_settings(host: str | None, **flags: Any) -> Settings:
    settings = Settings(host=resolve_listen_host(host), **flags)
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise click.ClickException("--tls-cert and --tls-key must be specified together")
    if settings.max_body_size > settings.body_memory_budget:
        raise click.ClickException("--max-body-size must not exceed --body-memory-budget")
    if not settings.connect_timeout:
        raise click.ClickException("--connect-timeout must be above 0")
    if settings.enable_gateway_api_inference_extension and not settings.enable_gateway_api:
        raise click.ClickException(
            "--enable-gateway-api-inference-extension needs --enable-gateway-api"
        )
    if settings.enable_gateway_api and not settings.port:
        raise click.ClickException("--enable-gateway-api needs a --port that Gateways can name")
    return settings
