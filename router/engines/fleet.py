"""All backends and engines, synchronized with the store. Every health change is applied here."""

import logging
from collections import Counter
from collections.abc import Collection
from itertools import count
from typing import override

from datastore.adapter import DrainingAdapter
from datastore.index import MultiMap
from datastore.meta import Key
from datastore.provider import Provider
from datastore.server import Endpoint, Server, build_binding
from datastore.store import Store, StoreObserver
from router.clock import Clock
from router.engines.backend import ServerBackend
from router.engines.engine import Engine
from router.engines.health import HealthSignal, HealthState, compute_next_health
from router.engines.observer import FleetObserver, UpdatePublisher
from router.engines.prefix_index import PrefixIndex
from router.engines.provider import ProviderBackend
from router.engines.sessions import SessionTable
from router.metrics.families import MetricRegistry
from router.net.client.host_pool import HostConnectionPool
from router.net.tls import EngineTls
from router.protocol.causes import Cause
from router.settings import Settings

log = logging.getLogger(__name__)

MAX_SESSIONS = 1 << 17


class Fleet(StoreObserver):
    def __init__(
        self, store: Store, settings: Settings, metrics: MetricRegistry, clock: Clock
    ) -> None:
        self.clock = clock
        self.servers: dict[Key, ServerBackend] = {}
        self.providers: dict[Key, ProviderBackend] = {}
        self.engines: dict[Engine, set[ServerBackend]] = {}
        """Each pod's engine, with the servers that select it."""
        self.by_id: dict[str, Engine] = {}
        self.index = PrefixIndex(metrics)
        self.sessions = SessionTable(MAX_SESSIONS, "", clock)
        """The id of each session's last engine."""
        self.alternative_route_counts: Counter[Key] = Counter()
        """For each backend, the number of routes that have an alternative target."""
        self.draining: MultiMap[str, Key] = MultiMap()
        """By adapter name, the pods that must get no request for that adapter."""
        self.publisher: UpdatePublisher | None = None
        self.engine_key = settings.get_engine_key()
        self._settings = settings
        self._tls = EngineTls(
            settings.engine_ca_file, verify=not settings.engine_insecure_skip_verify
        )
        self._by_address: dict[tuple[object, ...], Engine] = {}
        self._by_stable_id: dict[str, Engine] = {}
        self._retained: set[Engine] = set()
        self._numbers = count()
        self._observers: list[FleetObserver] = []
        self._ejections = metrics.add_counter(
            "inferlane_ejections_total", "Times a failing pod was ejected.", ("model_server",)
        )
        ejected = metrics.add_gauge("inferlane_ejected_pods", "Pods that are ejected now.")
        ejected.value_callback = lambda: sum(
            engine.is_ready and engine.is_ejected for engine in self.engines
        )
        store.add_observer(self)
        store.draining_adapters.on_change(self._on_draining_changed)

    def add_observer(self, observer: FleetObserver) -> None:
        """Register `observer`. Call this before the store is populated."""
        self._observers.append(observer)

    def get_engine(self, endpoint: Endpoint) -> Engine | None:
        return self._by_address.get(_get_address_key(endpoint))

    def retain_engine(self, endpoint: Endpoint) -> Engine:
        """Return the engine for `endpoint`, and keep it even if no server selects it."""
        self._retained.add(engine := self.get_engine(endpoint) or self._add_engine(endpoint))
        return engine

    def release_engine(self, engine: Engine) -> None:
        """Undo `retain_engine`."""
        self._retained.remove(engine)
        if not self.engines[engine]:
            self._remove_engine(engine)

    def find_engine(self, engine_id: str) -> Engine | None:
        """Return the engine that has this `id`, or that had it before a restart."""
        return self._by_stable_id.get(_strip_restart_count(engine_id))

    def report_health(
        self,
        engine: Engine,
        signal: HealthSignal,
        cause: Cause | None = None,
        *,
        may_eject: bool = True,
    ) -> None:
        """Apply `signal` to the engine's health. Failures of an unready pod are ignored."""
        backends, was_ejected = self.engines.get(engine, ()), engine.is_ejected
        was_half_open = engine.health.state is HealthState.HALF_OPEN
        is_failure = signal in (HealthSignal.FAILED, HealthSignal.DOWN)
        if is_failure and not engine.is_ready:
            return
        engine.health = compute_next_health(
            engine.health,
            signal,
            cause,
            in_flight=engine.load.local_request_count,
            now=self.clock(),
            backoff=self._settings.base_ejection_seconds,
            can_eject=is_failure and may_eject and self._can_eject(engine),
        )
        if engine.is_ejected == was_ejected:
            return
        self.refresh_engine(engine)
        if was_ejected:
            log.info("%s responds again, and gets a trial request", engine.name)
            return
        if was_half_open:  # It is still the same ejection.
            log.info("%s failed its trial request: %s", engine.name, cause)
        else:
            log.warning("ejecting %s: %s", engine.name, cause)
            for backend in backends:
                self._ejections[str(backend.key),] += 1
        self.notify_engine_observed(engine)

    def mark_model_missing(self, engine: Engine, model: str) -> None:
        if not engine.is_external:  # A provider is not polled, so the mark would never expire.
            engine.inventory.mark_missing(model, self.clock())
            self.refresh_engine(engine)

    def record_restart(self, engine: Engine, endpoint: Endpoint) -> None:
        self._restart_engine(engine, endpoint)
        self.refresh_engine(engine)

    def notify_engine_observed(self, engine: Engine) -> None:
        for observer in self._observers:
            observer.on_engine_observed(engine)

    def notify_load_decreased(self, engine: Engine) -> None:
        for observer in self._observers:
            observer.on_load_decreased(engine)

    def refresh_engine(self, engine: Engine) -> None:
        """Reindex an engine whose availability or models have changed."""
        for backend in self._reindex_engine(engine):
            self._refresh_backend(backend)

    def close(self) -> None:
        for engine in (*self.engines, *(backend.engine for backend in self.providers.values())):
            engine.connection_pool.close()
        for backend in self.servers.values():
            if backend.pool is not None:
                backend.pool.close()

    @override
    def on_server_changed(self, key: Key, server: Server | None, pods: Collection[Key]) -> None:
        backend = self.servers.get(key)
        if backend is not None and (server is None or server.meta.uid != backend.server.meta.uid):
            del self.servers[key]
            self._bind_pods(backend, None, list(backend.by_pod))
        if server is not None:
            backend = self.servers.get(key) or self.servers.setdefault(
                key, ServerBackend(server, self.draining, self.clock)
            )
            backend.update(server)
            self._ejections[str(key),] += 0  # `rate()` needs a 0 to see the first one.
            self._bind_pods(backend, server, pods)

    @override
    def on_provider_changed(self, key: Key, provider: Provider | None) -> None:
        # A new pool each time, so that no connection outlives the settings that it was opened with.
        if previous := self.providers.pop(key, None):
            previous.engine.is_ready = False
            previous.engine.connection_pool.close()
        if provider is not None:
            tls = self._tls.get_provider_context(verify=not provider.spec.insecure_skip_verify)
            timeout, remote_only = (
                self._settings.connect_timeout,
                not self._settings.allow_local_endpoints,
            )
            self.providers[key] = ProviderBackend(provider, tls, timeout, remote_only)

    def _on_draining_changed(
        self, _: Key, old: DrainingAdapter | None, new: DrainingAdapter | None
    ) -> None:
        if old is not None:
            for pod in old.pods:
                self.draining.discard(old.adapter, pod)
        if new is not None:
            for pod in new.pods:
                self.draining.add(new.adapter, pod)

    def _can_eject(self, engine: Engine) -> bool:
        if engine.is_external:
            return self.alternative_route_counts[engine.endpoint.pod] > 0
        backends = self.engines[engine]
        return any(
            self.alternative_route_counts[b.key] or b.has_healthy_alternative(engine)
            for b in backends
        )

    def _bind_pods(
        self, backend: ServerBackend, server: Server | None, pods: Collection[Key]
    ) -> None:
        changed = {backend}
        for key in pods:
            previous, engine = backend.by_pod.get(key), None
            pod = server.pods.get(key) if server else None
            if server and pod and pod.ip:
                binding = server.bindings.get(key) or build_binding(server.spec, pod)
                engine = self.get_engine(binding.endpoint)
                # An engine is created when its pod is first ready, and kept while it is unready.
                if engine is None and pod.routable:
                    engine = self._add_engine(binding.endpoint)
                if engine is not None and (
                    engine.is_ready != pod.routable or backend.members.get(engine) != binding
                ):
                    engine.is_ready = pod.routable
                    backend.add_member(engine, binding)
                    self.engines[engine].add(backend)
                    if binding.endpoint != engine.endpoint:
                        self._restart_engine(engine, binding.endpoint)
                    changed.update(self._reindex_engine(engine))
            if previous is not None and previous is not engine:
                self._remove_member(backend, previous)
                changed.update(self._reindex_engine(previous))
        for changed_backend in changed:
            self._refresh_backend(changed_backend)

    def _remove_member(self, backend: ServerBackend, engine: Engine) -> None:
        backend.remove_member(engine)
        for observer in self._observers:
            observer.on_member_changed(backend, engine)
        self.engines[engine].remove(backend)
        if not self.engines[engine] and engine not in self._retained:
            self._remove_engine(engine)

    def _restart_engine(self, engine: Engine, endpoint: Endpoint) -> None:
        del self.by_id[engine.id]
        engine.restart(endpoint)
        self.by_id[engine.id] = engine
        self.report_health(engine, HealthSignal.RESTARTED)

    def _reindex_engine(self, engine: Engine) -> Collection[ServerBackend]:
        """Return the engine's backends. Call `_refresh_backend` on each of them."""
        backends = self.engines.get(engine, ())
        for backend in backends:
            backend.reindex_engine(engine)
            for observer in self._observers:
                observer.on_member_changed(backend, engine)
        return backends

    def _add_engine(self, endpoint: Endpoint) -> Engine:
        tls = self._tls.get_engine_context(endpoint.host) if endpoint.tls else None
        timeout = self._settings.connect_timeout
        connection_pool = HostConnectionPool(
            endpoint.host, endpoint.port, tls, timeout, None, endpoint.remote_only
        )
        engine = Engine(endpoint, connection_pool, next(self._numbers) % 0xFFFF + 1)
        if secret := self.engine_key.get_secret(endpoint.pod.namespace):
            engine.credential = b"Authorization: Bearer %b\r\n" % secret.encode()
        self.engines[engine] = set()
        self.index.add_cache(engine.cache)
        self._by_address[_get_address_key(endpoint)] = self.by_id[engine.id] = engine
        self._by_stable_id[_strip_restart_count(engine.id)] = engine
        for observer in self._observers:
            observer.on_engine_added(engine)
        return engine

    def _remove_engine(self, engine: Engine) -> None:
        del (
            self.engines[engine],
            self.by_id[engine.id],
            self._by_address[_get_address_key(engine.endpoint)],
        )
        del self._by_stable_id[_strip_restart_count(engine.id)]
        engine.is_ready = False
        self.index.caches.remove(engine.cache)
        engine.connection_pool.close()
        for observer in self._observers:
            observer.on_engine_removed(engine)

    def _refresh_backend(self, backend: ServerBackend) -> None:
        backend.refresh()
        for observer in self._observers:
            observer.on_backend_changed(backend.key, self.servers.get(backend.key))


def _strip_restart_count(engine_id: str) -> str:
    return engine_id.rpartition(".")[0]


def _get_address_key(endpoint: Endpoint) -> tuple[object, ...]:
    """Return the parts of `endpoint` that a restart does not change."""
    return endpoint.pod, endpoint.uid, endpoint.host, endpoint.port, endpoint.tls
