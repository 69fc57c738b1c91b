"""Schedules a `RequestContext` at its target, and turns a decision into an `Attempt`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from router.context import Attempt, RequestContext
from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.policy.sticky.sessions import StickySessions
from router.routing.targets import TargetSelector
from router.scheduling.planned_load import NO_PLANNED_LOAD, PlannedLoad
from router.scheduling.request import Constraints
from router.scheduling.result import Dispatch, SchedulingResult, SchedulingTrace
from router.scheduling.scheduler import Scheduler
from router.selection.candidate_filter import get_candidates


class DispatchMode(Enum):
    IMMEDIATE = auto()
    DEFERRABLE = auto()
    """Late binding applies."""
    ESTIMATE = auto()
    """The request is about to be queued, and needs only its prefill time."""


@dataclass
class EngineSelector:
    fleet: Fleet
    targets: TargetSelector
    scheduler: Scheduler
    sticky: StickySessions

    def schedule(
        self,
        context: RequestContext,
        mode: DispatchMode,
        max_in_flight: int | None = None,
        planned: PlannedLoad = NO_PLANNED_LOAD,
    ) -> SchedulingResult:
        """Decide among the target's engines, or raise `RouterError` if it has none."""
        assert context.target is not None
        context.backend = self.targets.require_backend(context.target, context.request)
        return self.schedule_among(context, get_candidates(context), mode, max_in_flight, planned)

    def schedule_among(
        self,
        context: RequestContext,
        engines: Sequence[Engine],
        mode: DispatchMode,
        max_in_flight: int | None = None,
        planned: PlannedLoad = NO_PLANNED_LOAD,
        trace: SchedulingTrace | None = None,
    ) -> SchedulingResult:
        target, backend, cached = context.target, context.backend, context.scheduling_request
        assert target is not None
        assert backend is not None
        role = backend.members[engines[0]].role
        model = context.upstream_model = target.get_upstream_model(context.request, backend.model)
        is_adapter = target.is_adapter(context.request)
        # A queued request is scheduled many times, and its prompt is hashed once.
        if (
            cached
            and cached[:2] == (backend, role)
            and cached[2].layout is self.fleet.index.layout
            and (cached[2].upstream_model, cached[2].is_declared_adapter) == (model, is_adapter)
        ):
            request = cached[2]
        else:
            request = self.scheduler.build_request(
                context.request, backend, role, model, is_adapter, context.identity.tenant
            )
            context.scheduling_request = backend, role, request
            if mode is not DispatchMode.IMMEDIATE and not backend.is_external and trace is None:
                self.scheduler.record_arrival(backend, engines[0], request.created_at)
        sticky_engine = (
            self.sticky.get_bound_engine(context, backend, engines) if backend.sticky else None
        )
        constraints = Constraints(sticky_engine, max_in_flight, mode is DispatchMode.DEFERRABLE)
        return self.scheduler.schedule(request, backend, engines, constraints, planned, trace)

    def commit(self, context: RequestContext, decision: Dispatch) -> Attempt:
        """Reserve the engine, and add the attempt to `context.attempts`."""
        target, backend, engine = context.target, context.backend, decision.engine
        assert target is not None
        assert backend is not None
        context.scheduling_request = None
        reservation = self.scheduler.commit(decision, backend)
        if backend.sticky is not None and context.rule is not None:
            self.sticky.bind_session(context, backend, engine)
        if tenant := context.identity.tenant:
            backend.tenants.record(tenant, decision.decided_at)
        attempt = Attempt(target, backend, context.upstream_model, reservation)
        if context.transcript and backend.can_continue_stream(context.request):
            attempt.transcript = context.transcript
        if context.transcript is not None or attempt.binding.role is not None:
            attempt.adapter_version = engine.inventory.get_adapter_version(attempt.model)
        attempt.is_metered = context.metering is not None or attempt.transcript is not None
        context.attempts.append(attempt)
        return attempt
