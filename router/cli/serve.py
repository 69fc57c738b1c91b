"""`inferlane serve`: the router, with routes from a cluster, manifest files or engines."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from controller.files.backends import BackendSource
from controller.files.manifests import ManifestSource
from controller.files.watcher import FILE_POLL_INTERVAL
from controller.kube.client import DEFAULT_BURST, DEFAULT_QPS, KubeClient
from controller.kube.credentials import KubeconfigError, is_in_cluster
from controller.kube.profile import get_own_namespace
from controller.routing.cluster import ClusterSource
from datastore.endpoints import EngineAddress
from datastore.engine_access import ALL_NAMESPACES
from router.cli.bool_option import bool_option
from router.cli.kthena import KTHENA_CONFIG, add_kthena_options, pop_file_source
from router.cli.options import (
    add_router_options,
    build_settings,
    parse_controller_name,
    parse_host,
    parse_namespace,
    parse_namespaces,
)
from router.cli.process import SourceFactory, run_router
from router.cli.runtime import RouterRuntime, RouteSource
from router.settings import Settings


@click.command(context_settings={"show_default": True})
@click.option(
    "--kubeconfig",
    metavar="FILE",
    help="By default in-cluster credentials, else $KUBECONFIG, else ~/.kube/config.",
)
@click.option(
    "--namespace", type=parse_namespace, metavar="NAME", help="Watch only this namespace."
)
@click.option(
    "--secret-namespaces",
    type=parse_namespaces,
    default=ALL_NAMESPACES,
    metavar="NAMES",
    help="Read a cluster's Secrets only in these namespaces, separated by commas."
    " * is every watched namespace, and an empty value is none.",
)
@bool_option(
    "--allow-local-endpoints",
    help="Allow objects in a cluster to refer to loopback and link-local addresses.",
)
@click.option(
    "--manifests",
    multiple=True,
    type=click.Path(path_type=Path),
    help="No cluster: read this file or directory, and reload it when it changes. Repeatable.",
)
@click.option(
    "--backend",
    "backends",
    multiple=True,
    type=EngineAddress.parse,
    metavar="URL",
    help="No YAML: route each model that this engine lists to it. Repeatable.",
)
@bool_option("--enable-gateway-api", help="Serve Gateways, and the ModelRoutes attached to them.")
@bool_option(
    "--enable-gateway-api-inference-extension", help="Also serve HTTPRoutes to InferencePools."
)
@click.option(
    "--gateway-controller-name",
    type=parse_controller_name,
    default=Settings.gateway_controller_name,
    metavar="NAME",
    help="Serve the Gateways whose class has this controllerName.",
)
@click.option(
    "--gateway-address",
    type=parse_host,
    multiple=True,
    metavar="ADDRESS",
    help="An IP address or DNS name of the router, for the status of Gateways. Repeatable.",
)
@add_router_options
@click.option(
    "--kube-api-qps",
    type=click.FloatRange(0),
    default=DEFAULT_QPS,
    metavar="N",
    help="Rate limit for requests to the API server, per second.",
)
@click.option(
    "--kube-api-burst",
    type=click.IntRange(0),
    default=DEFAULT_BURST,
    metavar="N",
    help="Burst size for --kube-api-qps.",
)
@add_kthena_options
def serve(kubeconfig: str | None, namespace: str | None, **flags: Any) -> None:
    """Run the router, with routes from a cluster, manifest files or engines' model lists."""
    manifests, backends = flags.pop("manifests"), flags.pop("backends")
    allow_local = flags.pop("allow_local_endpoints")
    secret_namespaces = flags.pop("secret_namespaces")
    # As in Kthena, 0 selects the default.
    rate_limit = (
        flags.pop("kube_api_qps") or DEFAULT_QPS,
        flags.pop("kube_api_burst") or DEFAULT_BURST,
    )
    cluster_flag = "--kubeconfig" if kubeconfig else "--namespace"
    source_flags = {
        cluster_flag: kubeconfig or namespace,
        "--manifests": manifests,
        "--backend": backends,
    }
    source_flags["--config-source=file"] = file_source = pop_file_source(flags)
    if len(modes := [flag for flag, value in source_flags.items() if value]) > 1:
        raise click.ClickException(f"{' and '.join(modes)} cannot be used together")
    if backends and flags["enable_gateway_api"]:
        raise click.ClickException("--backend and --enable-gateway-api cannot be used together")
    if flags["config"] is None and os.path.isfile(KTHENA_CONFIG):
        flags["config"] = KTHENA_CONFIG

    source: SourceFactory
    # Objects in files are in `default` unless they specify a namespace.
    key_namespaces = {"default", get_own_namespace()}
    if manifests:
        source = partial(_open_manifest_source, manifests)
    elif file_source:
        directory, period = file_source
        interval = period or FILE_POLL_INTERVAL
        source = partial(_open_manifest_source, [directory], recursive=False, interval=interval)
    elif backends:
        source, key_namespaces = partial(_open_backend_source, backends), {ALL_NAMESPACES}
    else:
        source = partial(_open_cluster_source, kubeconfig, secret_namespaces, *rate_limit)
        key_namespaces = {namespace or get_own_namespace()}
        flags["allow_local_endpoints"] = allow_local
    flags["engine_key_namespaces"] = flags["engine_key_namespaces"] or tuple(key_namespaces)
    run_router(build_settings(**flags, namespace=namespace or None), source)


@asynccontextmanager
async def _open_cluster_source(
    kubeconfig: str | None,
    secret_namespaces: Sequence[str],
    qps: float,
    burst: int,
    runtime: RouterRuntime,
) -> AsyncIterator[RouteSource]:
    try:
        async with KubeClient.connect(kubeconfig, qps=qps, burst=burst) as client:
            yield ClusterSource(
                client,
                runtime.table,
                runtime.controller_metrics,
                namespace=runtime.settings.namespace,
                secret_namespaces=secret_namespaces,
                allow_local_endpoints=runtime.settings.allow_local_endpoints,
                release_lease=runtime.stopping,
            )
    except KubeconfigError as error:
        has_cluster = kubeconfig or is_in_cluster()
        hint = "" if has_cluster else "; with no cluster, use --manifests or --backend"
        raise click.ClickException(f"{error}{hint}") from None


@asynccontextmanager
async def _open_manifest_source(
    paths: Sequence[Path], runtime: RouterRuntime, **options: Any
) -> AsyncIterator[RouteSource]:
    yield ManifestSource(paths, runtime.table, runtime.reload_metrics, **options)


@asynccontextmanager
async def _open_backend_source(
    addresses: Sequence[EngineAddress], runtime: RouterRuntime
) -> AsyncIterator[RouteSource]:
    yield BackendSource(addresses, runtime.table, runtime.router.scraper.watch)
