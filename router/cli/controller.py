"""`inferlane controller`: the leader-elected controllers, and the optional admission webhooks."""

import asyncio
import logging
import os
import signal
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import uvloop
from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler

from controller.adapters.engine import AdapterEngineOptions
from controller.files.watcher import FileWatcher, ReloadMetrics
from controller.kube.client import KubeClient
from controller.kube.credentials import KubeconfigError
from controller.kube.profile import get_own_namespace
from controller.metrics import ControllerMetrics
from controller.runtime.election import LeaderElector
from controller.runtime.manager import ManagerOptions, Runnable
from controller.timing import Backoff
from controller.webhook.eviction import EvictionValidator
from controller.webhook.review import create_admission_app
from controller.webhook.rotation import CertificateRotation
from controller.workload_manager import WorkloadManager
from datastore.engine_access import EngineKey
from datastore.meta import Key
from router.cli.bool_option import bool_option
from router.cli.options import (
    DURATION,
    FILE,
    PORT,
    add_engine_options,
    parse_namespace,
    resolve_listen_host,
)
from router.cli.ports import serve_app
from router.cli.stderr_log import log_to_stderr
from router.net.tls import EngineTls, ServerCertificate

log = logging.getLogger(__name__)

LEASE_NAME = "inferlane-controller"

type _ReadinessSource = WorkloadManager | LeaderElector | CertificateRotation


@dataclass(frozen=True)
class _ControllerFlags:
    kubeconfig: str | None
    namespace: str | None
    host: str | None
    metrics_port: int
    leader_elect: bool
    workers: int
    backoff_base: float
    backoff_max: float
    kube_api_qps: float
    kube_api_burst: int
    expectation_timeout: float
    engine_key_namespaces: tuple[str, ...]
    engine_ca_file: Path | None
    engine_insecure_skip_verify: bool
    enable_webhook: bool
    enable_eviction_webhook: bool
    eviction_tracker_ttl: float
    webhook_port: int
    webhook_configuration: str
    cert_secret_name: str
    webhook_tls_cert_file: Path | None
    webhook_tls_private_key_file: Path | None


@click.command(context_settings={"show_default": True})
@click.option(
    "--kubeconfig", help="By default in-cluster credentials, else $KUBECONFIG, else ~/.kube/config."
)
@click.option(
    "--namespace", type=parse_namespace, metavar="NAME", help="Manage only this namespace."
)
@click.option(
    "--host", help="Address to listen on.  [default: every interface in a cluster, else 127.0.0.1]"
)
@click.option(
    "--metrics-port", default=9090, type=PORT, help="Port for /metrics, /healthz and /readyz."
)
@bool_option("--leader-elect", default=True, help="Reconcile only while holding the Lease.")
@click.option(
    "--workers", default=3, type=click.IntRange(1), help="Concurrent reconciles per kind."
)
@click.option(
    "--backoff-base", default="5ms", type=DURATION, help="Retry delay after the first failure."
)
@click.option(
    "--backoff-max",
    default="1000s",
    type=DURATION,
    help="Maximum retry delay. The delay doubles on each failure.",
)
@click.option(
    "--kube-api-qps",
    default=10.0,
    type=click.FloatRange(0),
    help="Rate limit for writes to the API server, per second. 0 disables it.",
)
@click.option(
    "--kube-api-burst", default=100, type=click.IntRange(1), help="Burst size for --kube-api-qps."
)
@click.option(
    "--expectation-timeout",
    default="5m",
    type=DURATION,
    help="Timeout for the controller's own write to appear in a watch. Reconciling then resumes.",
)
@add_engine_options
@bool_option("--enable-webhook", help="Serve the admission webhook, on every replica.")
@bool_option(
    "--enable-eviction-webhook",
    help="Serve the webhook that counts whole groups and role replicas for evictionStrategy.",
)
@click.option(
    "--eviction-tracker-ttl",
    default="60s",
    type=DURATION,
    help="How long a unit counts as unavailable after an allowed eviction, if its pod remains.",
)
@click.option("--webhook-port", default=8443, type=PORT, help="Port of the webhooks.")
@click.option(
    "--webhook-configuration",
    default="inferlane",
    help="The ValidatingWebhookConfiguration whose caBundle is kept up to date.",
)
@click.option(
    "--cert-secret-name",
    default="inferlane-webhook-certs",
    help="The Secret for the self-signed certificate.",
)
@click.option(
    "--webhook-tls-cert-file", type=FILE, help="Serve this certificate instead of generating one."
)
@click.option(
    "--webhook-tls-private-key-file", type=FILE, help="Private key of --webhook-tls-cert-file."
)
def controller(**flags: Any) -> None:
    """Run ModelServings and AdvancedStatefulSets, and keep ModelAdapters loaded."""
    options = _ControllerFlags(**flags)
    if bool(options.webhook_tls_cert_file) != bool(options.webhook_tls_private_key_file):
        raise click.ClickException(
            "specify both --webhook-tls-cert-file and --webhook-tls-private-key-file, or neither"
        )
    if not 0 < options.backoff_base <= options.backoff_max:
        raise click.ClickException("--backoff-base must be above 0 and at most --backoff-max")
    if not options.expectation_timeout:
        raise click.ClickException("--expectation-timeout must be above 0")
    if not options.eviction_tracker_ttl:
        raise click.ClickException("--eviction-tracker-ttl must be above 0")
    try:
        with log_to_stderr() as dropped_lines:
            uvloop.run(_run_controllers(options, dropped_lines))
    except (KubeconfigError, ValueError) as error:
        raise click.ClickException(str(error)) from None


async def _run_controllers(options: _ControllerFlags, dropped_lines: Counter) -> None:
    stopping, registry = asyncio.Event(), CollectorRegistry()
    host = resolve_listen_host(options.host)
    own_namespace = os.environ.get("POD_NAMESPACE") or options.namespace or "default"
    key_namespaces = options.engine_key_namespaces or (options.namespace or get_own_namespace(),)
    engine_tls = EngineTls(options.engine_ca_file, verify=not options.engine_insecure_skip_verify)
    engine_key = EngineKey.from_environment(os.environ, key_namespaces)
    engines = AdapterEngineOptions(engine_key, engine_tls.get_engine_context)
    ProcessCollector(registry=registry)
    registry.register(dropped_lines)
    qps, burst = options.kube_api_qps, options.kube_api_burst
    connection = KubeClient.connect(options.kubeconfig, qps=qps, burst=burst)
    async with connection as client, AsyncExitStack() as stack:
        # Installed late, so that Ctrl-C still aborts a startup blocked on a credential plugin.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stopping.set)
        metrics = ControllerMetrics(registry)
        backoff = Backoff(options.backoff_base, options.backoff_max)
        manager_options = ManagerOptions(
            options.namespace, options.workers, backoff, options.expectation_timeout
        )
        manager = WorkloadManager(
            client,
            metrics,
            manager_options,
            eviction_webhook=options.enable_eviction_webhook,
            engine_options=engines,
        )
        components: list[_ReadinessSource] = [manager]
        services: list[Runnable] = [manager.run]
        if options.leader_elect:
            # Controllers that manage the same objects must share a Lease, and others must not.
            election = LeaderElector(
                client, Key(options.namespace or own_namespace, LEASE_NAME), metrics
            )
            services = [partial(election.run, manager.run)]
            components.append(election)
        if options.enable_webhook or options.enable_eviction_webhook:
            if options.webhook_tls_cert_file and options.webhook_tls_private_key_file:
                paths = options.webhook_tls_cert_file, options.webhook_tls_private_key_file
                reload_metrics = ReloadMetrics(registry)
                watcher = FileWatcher(
                    "webhook certificate", paths, lambda: certificate.reload(), reload_metrics
                )
                certificate = ServerCertificate(*paths)
                tls, services = certificate.context, [*services, watcher.run]
            else:
                secret = Key(own_namespace, options.cert_secret_name)
                rotation = CertificateRotation(client, secret, options.webhook_configuration)
                components.append(rotation)
                tls, services = rotation.ssl_context, [*services, rotation.run]
            eviction_validator = EvictionValidator(
                client, options.namespace, options.eviction_tracker_ttl
            )
            app = create_admission_app(
                registry, eviction_validator if options.enable_eviction_webhook else None
            )
            address = host, options.webhook_port
            port = await serve_app(stack, app, address, "--webhook-port", tls, shutdown_timeout=5)
            log.info("Serving the webhook on port %d", port)
        app = web.Application()
        app.router.add_get("/metrics", make_aiohttp_handler(registry))
        app.router.add_get("/healthz", _handle_healthz)
        app.router.add_get("/readyz", partial(_handle_readyz, components))
        port = await serve_app(stack, app, (host, options.metrics_port), "--metrics-port")
        log.info("Serving metrics and health on port %d", port)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(service()) for service in services]
            await stopping.wait()
            for task in tasks:
                task.cancel()


async def _handle_readyz(components: list[_ReadinessSource], _: object) -> web.Response:
    """Report readiness. A non-leader is ready: it serves webhooks and must not block a rollout."""
    if reasons := [reason for component in components for reason in component.readiness_problems]:
        return web.json_response({"message": "; ".join(reasons)}, status=503)
    return web.json_response({"message": "controller is ready"})


async def _handle_healthz(_: web.Request) -> web.Response:
    return web.json_response({"message": "ok"})
