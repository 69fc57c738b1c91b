"""Client for the debug API of a running router."""

from contextlib import closing
from http.client import HTTPConnection, HTTPException

import click
import msgspec

from datastore.text import escape_unprintable

_TIMEOUT_SECONDS = 30

debug_port_option = click.option(
    "--debug-port",
    type=click.IntRange(1, 65535),
    default=15000,
    metavar="PORT",
    help="The router's debug port on 127.0.0.1.  [default: 15000]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _DebugApiError(msgspec.Struct):
    error: str


def call_debug_api[T](port: int, path: str, response_type: type[T], request: object = None) -> T:
    """GET `path`, or POST `request` to it, and decode the JSON response as `response_type`."""
    address = f"127.0.0.1:{port}"
    try:
        body = None if request is None else msgspec.json.encode(request)
        with closing(HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            data = response.read()
        if response.status == 400:
            raise click.ClickException(
                escape_unprintable(msgspec.json.decode(data, type=_DebugApiError).error)
            )
        if response.status == 413:
            raise click.ClickException("the request is too large to explain")
        return msgspec.json.decode(data, type=response_type)
    except UnicodeError:
        raise click.ClickException("the arguments must be UTF-8 text") from None
    except OSError as error:
        raise click.ClickException(
            f"cannot connect to a router at {address} ({error.strerror or error}); "
            "for one in a cluster, run: "
            f"kubectl -n inferlane port-forward deploy/inferlane-router {port}:15000"
        ) from None
    except HTTPException, msgspec.DecodeError:
        raise click.ClickException(
            f"{address} is not the debug port of an inferlane router"
        ) from None


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))
