"""Builds the data plane over a store, from its parts."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Iterable
from time import monotonic

from prometheus_client import CollectorRegistry

from datastore.gateway.pool import INFERENCE_POOL
from datastore.server import get_pool_server_key
from datastore.store import Store
from router.clock import Clock
from router.config import RouterConfig
from router.engines.fleet import Fleet
from router.engines.sources.kv_events import KvEventSubscriber
from router.engines.sources.probe import Prober
from router.engines.sources.replica_channel import ReplicaChannel
from router.engines.sources.scrape import Scraper
from router.flow_control.controller import FlowController
from router.flow_control.environment import read_queue_config
from router.metrics.exposition import MetricsExporter
from router.metrics.families import MetricRegistry
from router.net.server.body_reader import BodyReader
from router.net.server.http_server import HttpServer
from router.net.valkey import ValkeyClient, ValkeySettings
from router.pipeline.director import Director, RequestHook
from router.pipeline.outlier_detection import OutlierDetector
from router.pipeline.retry import RetryPolicy
from router.pipeline.watchdog import Watchdog
from router.policy.auth.authenticator import Authenticator
from router.policy.limits.registry import LimiterRegistry
from router.policy.limits.stage import RateLimitStage
from router.policy.limits.usage import TenantMetrics
from router.policy.request_filter import RequestFilter
from router.policy.response_locations import ResponseLocations
from router.policy.sticky.sessions import StickySessions
from router.policy.stored_responses import StoredResponses
from router.proxy.cors import Cors
from router.proxy.gateway import GatewayServer
from router.proxy.handler import RequestHandler
from router.proxy.keep_alive import KeepAlive
from router.proxy.prefill_decode.sender import DisaggregatedSender
from router.proxy.send import AttemptSender
from router.routing.matching import RouteMatcher
from router.routing.model_list import ModelListBuilder
from router.routing.targets import TargetSelector
from router.scaling.required import RequiredReplicas
from router.scheduling.scheduler import Scheduler
from router.selection.selector import EngineSelector
from router.settings import Settings
from router.setup_problems import SetupProblems
from router.telemetry.access_log import AccessLog
from router.telemetry.metrics import RequestMetrics
from router.telemetry.otlp import create_tracing
from router.telemetry.pod_metrics import PodMetrics
from router.telemetry.traffic import RecentTraffic

Service = Callable[[], Coroutine[object, object, object]]


class Router:
    """Raises ValueError, naming the cause, if a setting is unusable."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        config: RouterConfig,
        process: CollectorRegistry,
        clock: Clock = monotonic,
    ) -> None:
        self.store = store
        self.metrics = metrics = MetricRegistry()
        self.setup_problems = problems = SetupProblems(clock)
        self.metrics_exporter = MetricsExporter(metrics, process, store)
        self.fleet = fleet = Fleet(store, settings, metrics, clock)
        self.scraper = Scraper(fleet, settings, metrics)
        self.authenticator = Authenticator(settings, config.auth, metrics, problems, clock)
        self.recent_traffic = RecentTraffic(clock)
        matcher = RouteMatcher(store)
        self.limiters = limiters = LimiterRegistry(store, settings, metrics, problems, clock)
        scheduler, requests = (
            Scheduler(fleet, config.scheduler, metrics),
            RequestMetrics(metrics, clock),
        )
        self.valkey_settings = valkey = ValkeySettings.from_environment(settings.environment)
        self._valkey = (
            ValkeyClient(valkey, retry_interval=settings.heartbeat_interval)
            if valkey.host
            else None
        )
        self._locations = ResponseLocations(self._valkey, clock)
        self.channel = ReplicaChannel(
            fleet, metrics, settings.heartbeat_interval, scheduler.timers.run_due_callbacks
        )
        access_log = AccessLog.from_settings(settings, metrics, clock)
        tracing = create_tracing(settings.environment, clock)
        recorders: list[RequestHook] = [self.recent_traffic.record_request_end]
        if settings.pod_metrics:
            recorders.append(PodMetrics(fleet, metrics).record_attempts)
        targets = TargetSelector(store, matcher, fleet)
        self.prober = prober = Prober(
            fleet, settings.base_ejection_seconds, settings.watchdog_timeout_divisor
        )
        retries = RetryPolicy(fleet, targets, prober, metrics)
        watchdog = Watchdog(fleet, scheduler, retries, prober, settings.watchdog_timeout_divisor)
        cors = Cors(settings.cors_allow_origin) if settings.cors_allow_origin else None
        sticky = StickySessions(fleet, settings, metrics)
        selector = EngineSelector(fleet, targets, scheduler, sticky)
        self.director = director = Director(
            clock=clock,
            request_filter=RequestFilter(settings, problems),
            matcher=matcher,
            targets=targets,
            responses=StoredResponses(store, matcher, fleet, self._locations),
            limits=RateLimitStage(limiters, metrics),
            flow_control=FlowController(fleet, selector, metrics),
            selector=selector,
            sticky=sticky,
            scheduler=scheduler,
            retries=retries,
            watchdog=watchdog,
            outliers=OutlierDetector(fleet, prober),
            metrics=requests,
            tenant_metrics=TenantMetrics(store, settings, metrics, self._get_configured_tenants),
            traffic=self.recent_traffic,
            on_begin=[part.add_response_headers for part in (tracing, cors) if part],
            on_end=[*recorders, access_log.record_request] if access_log else recorders,
        )
        RequiredReplicas(fleet, scheduler, lambda: director.flow_control.pod_limit, metrics)
        self._queue_defaults = read_queue_config(settings)
        self._apply_config(config)
        body_reader = BodyReader(settings)
        buffered = metrics.add_gauge(
            "inferlane_buffered_body_bytes", "Request bodies held in memory."
        )
        buffered.value_callback = lambda: body_reader.budget.used_bytes
        sender = AttemptSender(director, body_reader, problems, settings.restore_model_name)
        pairs = DisaggregatedSender(director, sender, metrics)
        keep_alive = KeepAlive(settings.stream_keep_alive)
        model_list = ModelListBuilder(store, matcher, targets)
        self.handler = RequestHandler(
            model_list, self.authenticator, body_reader, director, sender, pairs, keep_alive
        )
        handle = (
            cors.wrap_handler(self.handler.handle_request) if cors else self.handler.handle_request
        )
        self.listener = HttpServer(handle, settings.header_timeout)
        if settings.expose_metrics_on_router_port:
            self.listener.metrics_handler = self.metrics_exporter.handle_scrape_without_tenants
        if settings.enable_gateway_api:
            self.handler.gateways = GatewayServer(store, self.listener, settings.port)
            self.metrics_exporter.is_pool_model = self._is_in_pool

        self.services: list[Service] = [self.scraper.run, self.authenticator.run, limiters.run]
        """Each runs for as long as the router does."""
        self.services += prober.run, self.metrics_exporter.watch_loop_lag
        self.services += KvEventSubscriber(fleet, metrics).run, watchdog.run
        self.services += keep_alive.run, director.sticky.run
        self.services += [self._share_state, *(part.run for part in (access_log, tracing) if part)]

    async def reconfigure(self, config: RouterConfig) -> None:
        """Apply an edited config file, or raise ValueError and change nothing."""
        # The steps that can fail come first.
        config.session_sticky.resolve_server(self.valkey_settings)
        self.limiters.resolve_tenant_limits(config.tenants)
        await self.authenticator.reconfigure(config.auth)
        self.director.scheduler.configure(config.scheduler)
        self._apply_config(config)

    def _apply_config(self, config: RouterConfig) -> None:
        self.limiters.configure(config.tenants)
        self.director.flow_control.configure(config.queue.apply_to(self._queue_defaults))
        self.director.sticky.set_shared_server(
            config.session_sticky.resolve_server(self.valkey_settings)
        )
        self.director.targets.session_header = config.scheduler.session_header

    def _get_configured_tenants(self) -> Iterable[Collection[str]]:
        return self.limiters.configured_tenants, self.authenticator.api_key_tenants

    def _is_in_pool(self, model: str) -> bool:
        pools = (
            self.fleet.servers[get_pool_server_key(key)]
            for key in self.store.get_objects(INFERENCE_POOL)
        )
        return any(pool.model_index.by_model[model] for pool in pools)

    async def _share_state(self) -> None:
        if self._valkey is not None:
            async with self._valkey, asyncio.TaskGroup() as group:
                group.create_task(self.channel.run(self._valkey))
                group.create_task(self._locations.run())
