"""Wires one router together: its route source, data plane, metrics port and debug port."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from controller.files.watcher import FileWatcher, ReloadMetrics
from controller.metrics import ControllerMetrics
from controller.routing.cluster import ClusterSource
from controller.routing.gateway.shared import GatewayOptions
from controller.routing.table import RoutingTable
from datastore.endpoints import EngineAddress
from datastore.fields import parse_duration
from datastore.store import Store
from router.app import Router, Service
from router.cli.inventory import TableInventory
from router.cli.kthena import warn_about_inert_variables
from router.cli.ports import bind_port, serve_app
from router.config import load_config
from router.debug.app import build_debug_app
from router.net.tls import ServerCertificate
from router.settings import Settings

logger = logging.getLogger(__name__)


class RouteSource(Protocol):
    """Populates the routing table from a cluster, manifest files or `--backend` engines."""

    synced: asyncio.Event

    @property
    def problems(self) -> list[str]:
        """The reasons why the table is incomplete or stale."""

    async def run(self) -> None: ...


class RouterRuntime:
    """Owns a router's components. `__init__` and `serve` raise ValueError for a bad setting."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.drain_timeout = settings.read_variable("DRAIN_TIMEOUT", parse_duration, 300.0)
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.controller_metrics = ControllerMetrics(self.registry)
        self.reload_metrics = ReloadMetrics(self.registry)
        self.store = Store()
        self.stopping = asyncio.Event()
        """Set when a drain begins."""
        self.port = self.metrics_port = self.debug_port = 0
        self._watchers: list[FileWatcher] = []

        make_watcher = partial(FileWatcher, metrics=self.reload_metrics)
        if settings.config:
            self._watchers.append(make_watcher("config", [settings.config], self._reload_config))
        self._config = load_config(settings.config)
        if settings.config:
            self._watchers.append(make_watcher("API keys", self._list_key_files, self._reload_keys))
        self.router = Router(self.store, settings, self._config, self.registry)
        warn_about_inert_variables(settings)
        self.table = RoutingTable(
            self.store, self.controller_metrics, self.router.scraper, self._build_gateway_options()
        )
        self._tls = None
        if settings.tls_cert and settings.tls_key:
            certificate = ServerCertificate(settings.tls_cert, settings.tls_key)
            self._tls = certificate.context
            self._watchers.append(
                make_watcher("TLS certificate", certificate.paths, certificate.reload)
            )

    @property
    def url(self) -> str:
        address = EngineAddress(self.settings.host or "localhost", self.port, None)
        return f"http{'s' if self._tls else ''}://{address}"

    @property
    def debug_url(self) -> str:
        return f"http://127.0.0.1:{self.debug_port}"

    @asynccontextmanager
    async def serve(self, source: RouteSource) -> AsyncIterator[None]:
        """Bind the ports and run all background services. A service's exception ends the block."""
        settings, router = self.settings, self.router
        async with AsyncExitStack() as stack:
            stack.callback(router.fleet.close)
            stack.callback(router.listener.close)
            router.listener.get_readiness_errors = lambda: source.problems
            binding = router.listener.start(settings.host, settings.port, self._tls)
            self.port = await bind_port(binding, "--port", settings.port)
            metrics, address = web.Application(), (settings.host, settings.metrics_port)
            metrics.router.add_get("/metrics", router.metrics_exporter.handle_scrape)
            self.metrics_port = await serve_app(stack, metrics, address, "--metrics-port")
            cluster = source if isinstance(source, ClusterSource) else None
            inventory = TableInventory(self.table, lambda: self._list_problems(source), cluster)
            debug = build_debug_app(router, inventory)
            address = "127.0.0.1", settings.debug_port
            self.debug_port = await serve_app(stack, debug, address, "--debug-port")

            async def mark_ready_when_synced() -> None:
                await source.synced.wait()
                router.handler.is_loaded = router.listener.is_ready = True

            services: list[Service] = [source.run, mark_ready_when_synced, *router.services]
            services += [watcher.run for watcher in self._watchers]
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(service()) for service in services]
                try:
                    yield
                finally:
                    await router.listener.cancel_requests()
                    for task in tasks:
                        task.cancel()

    async def drain(self, delay: float) -> None:
        logger.info("draining: accepting new requests for another %gs", delay)
        self.stopping.set()
        await self.router.listener.drain(delay, self.drain_timeout)

    def _build_gateway_options(self) -> GatewayOptions | None:
        settings, ports = self.settings, self.router.handler.gateways
        if ports is None:
            return None
        namespace = settings.namespace or settings.environment.get("POD_NAMESPACE") or "default"
        return GatewayOptions(
            ports,
            settings.port,
            settings.enable_gateway_api_inference_extension,
            settings.gateway_controller_name,
            settings.gateway_address,
            router_namespace=namespace,
        )

    def _list_problems(self, source: RouteSource) -> list[str]:
        return source.problems + [
            problem for watcher in self._watchers for problem in watcher.problems
        ]

    async def _reload_config(self) -> None:
        config = await asyncio.to_thread(load_config, self.settings.config)
        await self.router.reconfigure(config)
        self._config = config

    def _list_key_files(self) -> list[Path]:
        key_file = self._config.auth.resolve_key_file(self.settings.config)
        return [key_file] if key_file else []

    async def _reload_keys(self) -> None:
        await self.router.authenticator.reload_keys()
