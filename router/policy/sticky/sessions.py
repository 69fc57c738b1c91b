"""Binds sessions to pods under a ModelServer's `sessionSticky` (hard affinity).

Only `fetch_binding` awaits. `get_bound_engine` changes nothing, so scheduling may be tried any
number of times, and `bind_session` follows the decision that is committed.
"""

import asyncio
from collections.abc import Sequence
from typing import NoReturn, override

from datastore.meta import Key
from router.context import RequestContext
from router.engines.backend import Backend, ServerBackend
from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.engines.observer import FleetObserver
from router.engines.sessions import SessionTable
from router.metrics.families import MetricRegistry
from router.net.valkey import ValkeySettings
from router.policy.replaceable import run_current
from router.policy.sticky.keys import build_session_key
from router.policy.sticky.shared import MAX_BINDINGS, UNBOUND, BoundPods, SharedBindings
from router.settings import Settings


class StickySessions(FleetObserver):
    def __init__(self, fleet: Fleet, settings: Settings, metrics: MetricRegistry) -> None:
        self.servers: set[Key] = set()
        """The ModelServers that have `sessionSticky`."""
        self.shared: SharedBindings | None = None
        self._fleet = fleet
        self._settings = settings
        self._table = SessionTable(MAX_BINDINGS, UNBOUND, fleet.clock)
        self._shared_changed = asyncio.Event()
        self._picks = metrics.add_counter(
            "inferlane_sticky_picks_total",
            "Picks for requests with a session key, by their binding: new, kept or moved.",
            ("model_server", "result"),
        )
        fleet.add_observer(self)

    def set_shared_server(self, server: ValkeySettings | None) -> None:
        if server != (self.shared.server if self.shared else None):
            if self.shared:
                self.shared.close()
            self.shared = SharedBindings(server, self._table, self._settings) if server else None
            self._shared_changed.set()

    async def run(self) -> NoReturn:
        await run_current(lambda: self.shared, self._shared_changed)

    @override
    def on_backend_changed(self, key: Key, backend: ServerBackend | None) -> None:
        (self.servers.add if backend and backend.sticky else self.servers.discard)(key)

    async def fetch_binding(self, context: RequestContext) -> None:
        """Read the session's binding at the request's target from Valkey, once per target."""
        target, cached_key = context.target, context.sticky_key
        if self.shared and target and not target.is_external and target.key in self.servers:
            backend = self._fleet.servers[target.key]
            if not (cached_key and cached_key[0] is backend) and (
                key := self.get_session_key(context, backend)
            ):
                await self.shared.fetch_binding(key)

    def get_session_key(self, context: RequestContext, backend: Backend) -> bytes | None:
        if backend.sticky is None:
            return None
        if context.sticky_key is None or context.sticky_key[0] is not backend:
            context.sticky_key = backend, build_session_key(context, backend.key, backend.sticky)
        return context.sticky_key[1]

    def get_bound_pods(self, context: RequestContext, backend: Backend) -> BoundPods:
        key = self.get_session_key(context, backend)
        return self._table.get(key) if key else UNBOUND

    def get_bound_engine(
        self, context: RequestContext, backend: Backend, engines: Sequence[Engine]
    ) -> Engine | None:
        """Return the session's engine in the role of `engines`. It need not be one of them."""
        pods = self.get_bound_pods(context, backend)
        if not (engines and any(pods)):
            return None
        primary = self._find_engine(backend, pods.primary)
        if backend.members[engines[0]].role != "prefill":
            return primary
        prefill = self._find_engine(backend, pods.prefill)
        if prefill is None or not pods.primary:
            return prefill
        # If the decode pod is unavailable, both pods are selected again.
        group = backend.groups.get(backend.members[prefill].group or "")
        failed_engines = (
            attempt.engine
            for attempt in context.attempts
            if attempt.outcome and attempt.outcome.failure
        )
        return (
            prefill if group and primary in group.decode and primary not in failed_engines else None
        )

    def bind_session(self, context: RequestContext, backend: Backend, engine: Engine) -> None:
        """Bind the session to the engine that was reserved for it, or renew its binding."""
        if not (key := self.get_session_key(context, backend)) or backend.sticky is None:
            return
        current, name = self._table.get(key), engine.endpoint.pod.name
        if backend.members[engine].role == "prefill":
            previous_pod, is_kept = (
                current.prefill,
                self.get_bound_engine(context, backend, (engine,)) is engine,
            )
            pods = current if is_kept else BoundPods("", name)
        else:
            previous_pod, last_attempt = (
                current.primary,
                context.attempts[-1] if context.attempts else None,
            )
            is_kept = name == previous_pod
            if (
                last_attempt
                and last_attempt.backend is backend
                and last_attempt.binding.role == "prefill"
            ):
                if last_attempt.engine.endpoint.pod.name != current.prefill:
                    return  # A concurrent request has bound the session, and its binding wins.
                pods = BoundPods(name, current.prefill)
            else:
                pods = current if is_kept else BoundPods(name)
        result = "kept" if is_kept else "moved" if previous_pod else "new"
        self._picks[str(backend.key), result] += 1
        ttl = backend.sticky.session_affinity_seconds
        self._table.put(key, pods, ttl)
        if self.shared:
            self.shared.write_binding(key, current, pods, ttl)

    def _find_engine(self, backend: Backend, pod: str) -> Engine | None:
        assert isinstance(backend, ServerBackend)
        return backend.by_pod.get(Key(backend.key.namespace, pod))
