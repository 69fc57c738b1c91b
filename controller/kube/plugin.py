"""Runs a kubeconfig's `exec` credential plugin with client-go's protocol.

kubernetes-asyncio's runner passes no cluster info, does not resolve a relative command, accepts a
token or a certificate but not both, and does not kill the plugin on cancellation.
"""

import asyncio
import os
from contextlib import suppress
from datetime import datetime
from subprocess import DEVNULL, PIPE
from typing import Annotated, Literal

import msgspec

from controller.kube.resources import Json


class _ExecEnvVar(msgspec.Struct):
    name: str
    value: str = ""


class ExecPlugin(msgspec.Struct, rename="camel"):
    """The `exec` section of a user."""

    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_ExecEnvVar] | None = None
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always", ""] = ""


class ExecCredentialStatus(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: ExecCredentialStatus


async def run_plugin(plugin: ExecPlugin, cluster: Json) -> ExecCredentialStatus:
    """Run `plugin` and return its credential. A ValueError never quotes its standard output."""
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise ValueError("the credential plugin needs a terminal (interactiveMode: Always)")
    spec: Json = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = cluster
    exec_info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    environment = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
    environment["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(exec_info).decode()
    return _parse_credential(plugin, await _run_process(plugin, environment, interactive))


async def _run_process(plugin: ExecPlugin, environment: dict[str, str], interactive: bool) -> bytes:
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args or (),
            env=environment,
            stdin=None if interactive else DEVNULL,
            stdout=PIPE,
            stderr=None if os.isatty(2) else PIPE,  # The user must see login prompts.
        )
    except OSError as error:
        cause = f"{plugin.command}: {error.strerror}. {plugin.install_hint}"
        raise ValueError(f"cannot run the credential plugin {cause}") from None
    try:
        output, stderr_output = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        detail = f": {stderr_output[-1000:].decode(errors='replace')}" if stderr_output else ""
        raise ValueError(f"the credential plugin exited with {process.returncode}{detail}")
    return output


def _parse_credential(plugin: ExecPlugin, output: bytes) -> ExecCredentialStatus:
    try:
        # client-go also accepts YAML, but the protocol specifies JSON.
        credential = msgspec.json.decode(output, type=_ExecCredential)
    except msgspec.DecodeError as error:
        raise ValueError(f"the credential plugin returned no ExecCredential: {error}") from None
    status = credential.status
    if credential.api_version != plugin.api_version:
        raise ValueError(f"the credential plugin did not return apiVersion {plugin.api_version}")
    if bool(status.client_certificate_data) != bool(status.client_key_data):
        raise ValueError("the credential plugin returned only one of a certificate and its key")
    if not (status.token or status.client_certificate_data):
        raise ValueError("the credential plugin returned neither a token nor a certificate")
    return status
