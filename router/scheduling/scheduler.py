"""`schedule` turns a request and its candidates into a decision, and `commit` reserves one."""

from collections.abc import Sequence
from typing import override

from datastore.meta import Key
from datastore.server import PDRole
from router.engines.backend import Backend, ServerBackend
from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.engines.observer import FleetObserver
from router.engines.prefix_index import compute_stable_hash
from router.engines.sessions import hash_session
from router.metrics.families import MetricRegistry
from router.protocol.prompt import get_max_text_size
from router.protocol.request import Request
from router.protocol.usage import Usage
from router.scheduling.candidates import CandidateSet
from router.scheduling.config import SchedulerConfig
from router.scheduling.latency_model import LatencyModel
from router.scheduling.planned_load import NO_PLANNED_LOAD, PlannedLoad
from router.scheduling.plugins import PluginProfile
from router.scheduling.pool import EnginePool
from router.scheduling.request import UNCONSTRAINED, Constraints, SchedulingRequest
from router.scheduling.reservation import Reservation
from router.scheduling.result import Dispatch, SchedulingResult, SchedulingTrace
from router.scheduling.timer_heap import TimerHeap


class Scheduler(FleetObserver):
    def __init__(self, fleet: Fleet, config: SchedulerConfig, metrics: MetricRegistry) -> None:
        self.timers = TimerHeap()
        self._fleet = fleet
        self._pools: dict[Key, dict[PDRole | None, EnginePool]] = {}
        self._candidate_sets: dict[Key, dict[int, CandidateSet]] = {}
        """By the identity of a backend's own tuples of engines, which each entry keeps alive."""
        self._durations = metrics.add_histogram(
            "kthena_router_scheduler_plugin_duration_seconds",
            "Time in each scheduler plugin. The default rule is the plugin 'cost'.",
            ("model", "plugin", "type"),
            (0.001, 0.005, 0.01, 0.05, 0.1, 0.5),
        )
        self._match_ratio = metrics.add_histogram(
            "kthena_router_prefix_cache_match_ratio",
            "The largest share of a prompt that a candidate pod is predicted to have cached.",
            ("model",),
            (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1),
        )
        self._predicted_hits = metrics.add_counter(
            "inferlane_prefix_cache_believed_tokens_total",
            "Prompt tokens that the router predicted to be cached, on pods that report their hits.",
            ("model_server",),
        )
        self._reported_hits = metrics.add_counter(
            "inferlane_prefix_cache_reported_tokens_total",
            "Prompt tokens of the same requests that the pods reported as cached.",
            ("model_server",),
        )
        self.configure(config)
        fleet.add_observer(self)

    def configure(self, config: SchedulerConfig) -> None:
        self._session_header = config.session_header
        self._profile = PluginProfile(config)
        self._fleet.index.set_layout(self._profile.layout, self._profile.max_blocks)

    def build_request(
        self,
        request: Request,
        backend: Backend,
        role: PDRole | None,
        upstream_model: str,
        is_declared_adapter: bool = False,
        tenant: str = "",
    ) -> SchedulingRequest:
        """Describe `request` for the engines of `backend` that have `role`."""
        fleet, prompt, now = self._fleet, request.prompt, self._fleet.clock()
        runs_model = request.api.runs_model and not backend.is_external
        needs_prefill = runs_model and role != "decode"
        text, hashes, session, session_engine = b"", [], None, None
        if needs_prefill:
            salt = request.cache_salt or request.get_field("cache_salt")
            is_salted = salt and isinstance(salt, str)
            scope = (
                compute_stable_hash(upstream_model, str(salt))
                if is_salted
                else compute_stable_hash(upstream_model)
            )
            text, max_size = prompt.text, get_max_text_size(prompt.token_count)
            if len(text) > max_size:  # The estimate was capped.
                text = text[:max_size]
            hashes = fleet.index.layout.compute_hashes(scope, text)
            if name := request.headers.get(self._session_header):
                session = hash_session(tenant, str(backend.key), name)
                session_engine = fleet.by_id.get(fleet.sessions.get(session))
        return SchedulingRequest(
            created_at=now,
            model_label=request.model_label,
            upstream_model=upstream_model,
            is_declared_adapter=is_declared_adapter,
            runs_model=runs_model,
            prompt_tokens=prompt.token_count if runs_model else 0,
            is_streaming=request.stream or role == "prefill" or not runs_model,
            needs_prefill=needs_prefill,
            needs_decode=role is None or not needs_prefill,
            layout=fleet.index.layout,
            block_hashes=hashes,
            text_size=len(text),
            tenant=tenant if tenant and backend.tenants.has_other(tenant, now) else None,
            session=session,
            session_engine=session_engine,
        )

    def schedule(
        self,
        request: SchedulingRequest,
        backend: Backend,
        engines: Sequence[Engine],
        constraints: Constraints = UNCONSTRAINED,
        planned: PlannedLoad = NO_PLANNED_LOAD,
        trace: SchedulingTrace | None = None,
    ) -> SchedulingResult:
        """Decide among `engines`, which have one role in `backend`.

        It brings lazily updated estimates up to date, and records nothing about `request`.
        """
        now = self._fleet.clock()
        if backend.is_external:
            return Dispatch(request, engines[0], engines[0].load, now)
        self.timers.run_due_callbacks(now)
        pool = self._get_pool(backend, engines[0])
        if pool.latency_model.needs_refit:
            pool.refit_model()
        candidates = self._candidate_sets[backend.key].get(id(engines))
        if candidates is None:
            candidates = self._build_candidate_set(self._fleet.servers[backend.key], engines, pool)
        candidates = candidates.filter_by_model(request.upstream_model, request.is_declared_adapter)
        if trace:
            trace.engines = engines
            trace.record_filter(candidates.engines, f"does not have {request.upstream_model}")
        return pool.schedule(request, candidates, constraints, planned, self._profile, now, trace)

    def commit(self, decision: Dispatch, backend: Backend) -> Reservation:
        """Reserve the engine. Nothing may have changed since `schedule` returned `decision`."""
        request, stats = decision.request, decision.stats
        if stats is None:
            return Reservation(self._fleet, decision, None, self.timers)
        pool, label = self._get_pool(backend, decision.engine), request.model_label
        pool.record_pick(decision, stats)
        for plugin, plugin_type, seconds in stats.durations:
            self._durations.observe((label, plugin, plugin_type), seconds)
        if request.needs_prefill:
            ends, block_count = request.layout.ends, len(request.block_hashes)
            ratio = ends[stats.max_cached_block_count] / ends[block_count] if block_count else 0.0
            self._match_ratio.observe((label,), ratio)
        model = pool.latency_model if request.runs_model else None
        return Reservation(self._fleet, decision, model, self.timers)

    def record_arrival(self, backend: Backend, engine: Engine, now: float) -> None:
        """Count a request that late binding may defer, in the pool of `engine`."""
        self._get_pool(backend, engine).dispatch_timer.record_arrival(now)

    def record_cache_hit(
        self, reservation: Reservation, server: Key, api: str, usage: Usage
    ) -> None:
        """Compare the index's prediction for a prompt with the usage of its response."""
        engine = reservation.engine
        if engine.calibration.reports_hits(api, usage):
            predicted, labels = (
                round(reservation.predicted_hit_ratio * usage.input_tokens),
                (str(server),),
            )
            if not engine.cache.kv_events_enabled:
                fill_ratio, tenant = engine.cache.fill_ratio, reservation.request.tenant
                engine.calibration.record_cache_hit(
                    predicted, usage.cached_tokens, fill_ratio, tenant
                )
            self._predicted_hits[labels] += predicted
            self._reported_hits[labels] += usage.cached_tokens

    def get_seconds_per_token(self, backend: Backend, engine: Engine) -> float | None:
        """Return the prefill time of one token on `engine`, or None if it is not yet learned."""
        binding = backend.members.get(engine)
        model = self.get_latency_model(backend.key, binding.role) if binding else None
        if model is None or not model.is_fitted:
            return None
        return model.prefill_seconds_per_token * engine.prefill_latency.ratio

    def get_latency_model(self, server: Key, role: PDRole | None) -> LatencyModel | None:
        """Return None until the server has had a pod in that role."""
        pool = self._pools.get(server, {}).get(role)
        return pool.latency_model if pool else None

    def _get_pool(self, backend: Backend, engine: Engine) -> EnginePool:
        return self._pools[backend.key][backend.members[engine].role]

    def _build_candidate_set(
        self, backend: ServerBackend, engines: Sequence[Engine], pool: EnginePool
    ) -> CandidateSet:
        candidates = CandidateSet(engines, backend, pool.rings)
        group_name = backend.members[engines[0]].group
        group = None if group_name is None else backend.groups.get(group_name)
        if id(engines) in map(
            id, (backend.available_engines, backend.prefill_engines, *(group or ()))
        ):
            self._candidate_sets[backend.key][id(engines)] = candidates
        return candidates

    @override
    def on_member_changed(self, backend: ServerBackend, engine: Engine) -> None:
        pools = self._pools.setdefault(backend.key, {})
        for pool in pools.values():
            pool.rings.discard(engine)
        if binding := backend.members.get(engine):
            if binding.role not in pools:
                pools[binding.role] = EnginePool(self._fleet.index)
            pools[binding.role].rings.add(engine)

    @override
    def on_backend_changed(self, key: Key, backend: ServerBackend | None) -> None:
        if backend is None:
            self._pools.pop(key, None)
            self._candidate_sets.pop(key, None)
            return
        self._candidate_sets[key] = {}
        if backend.groups:
            pools = self._pools[key]
            pools["prefill"].decode_latency_model = pools["decode"].latency_model

    @override
    def on_engine_observed(self, engine: Engine) -> None:
        for backend in self._fleet.engines.get(engine, ()):
            self._get_pool(backend, engine).record_poll()
