"""The base of the workload reconcilers: reports a plan's status and executes its steps."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, override

from controller.kube.resources import Json
from controller.runtime.conditions import Condition, Status
from controller.runtime.controller import POLL_INTERVAL, ReconcileContext, Reconciler, Result
from controller.runtime.events import EventType
from controller.runtime.workqueue import RetryError
from controller.workloads import faults, progress
from controller.workloads.executor import NAME_IN_USE, Executor, StepFailure
from controller.workloads.history import CHANGE_CAUSE
from controller.workloads.shared import SharedWorkloadState
from controller.workloads.steps import Chain
from datastore.kind import Kind
from datastore.meta import Key, Meta
from datastore.spec import Problem, Spec

FIELDS_IGNORED = "FieldsIgnored"
NO_EFFECT = "NoEffect"
INVALID_SPEC = "InvalidSpec"
TERMINATING = "Terminating"

_PERSISTED_FIELDS = (
    "currentRevision",
    "updateRevision",
    "stableRevision",
    "collisionCount",
    "labelSelector",
    "rollout",
)


@dataclass(frozen=True, slots=True)
class Workload[S: Spec]:
    meta: Meta
    spec: S | None
    problems: tuple[Problem, ...]
    annotations: Mapping[str, str]
    """The subset of the object's annotations that its reconciler reads."""
    owner_names: Mapping[str, str]
    """The names in `ownerReferences`, by kind."""
    stored_status: Json = field(compare=False)
    """The status as of the last change to another field. Status writes trigger no reconcile."""

    @property
    def change_cause(self) -> str:
        return self.annotations.get(CHANGE_CAUSE, "")

    def get_persisted_status(self, context: ReconcileContext) -> dict[str, Any]:
        """Return the fields of the last status that carry over to the next reconcile."""
        fields = last_status.fields if (last_status := context.last_status) else self.stored_status
        return {name: fields[name] for name in _PERSISTED_FIELDS if fields.get(name) is not None}


def build_ignored_fields_conditions(ignored: Iterable[Problem]) -> tuple[Condition, ...]:
    message = "; ".join(f"spec.{problem}" for problem in ignored)
    return (Condition(FIELDS_IGNORED, True, NO_EFFECT, message),) if message else ()


@dataclass(slots=True)
class _LastReconcile:
    failed_generation: int | None = None
    """Set if the API server rejected a step."""


class WorkloadReconciler[S: Spec](Reconciler[Workload[S]]):
    transient_conditions: Sequence[str] = (FIELDS_IGNORED, faults.BACKING_OFF, progress.STALLED)
    warning_reasons: Sequence[str] = (
        INVALID_SPEC,
        NAME_IN_USE,
        NO_EFFECT,
        faults.PODS_KEEP_FAILING,
        progress.DEADLINE_EXCEEDED,
    )
    """Condition reasons that emit a Warning. Readiness changes with every pod, and emits none."""

    def __init__(
        self,
        shared: SharedWorkloadState,
        kind: Kind[S],
        *,
        annotations: Sequence[str] = (),
        optional: bool = False,
    ) -> None:
        def parse(document: Json) -> Workload[S]:
            resource, metadata = kind.parse(document), document["metadata"]
            all_annotations = metadata.get("annotations") or {}
            kept_names = (CHANGE_CAUSE, *annotations)
            references = metadata.get("ownerReferences") or ()
            return Workload(
                resource.meta,
                resource.spec,
                resource.problems,
                {name: all_annotations[name] for name in kept_names if name in all_annotations},
                {reference["kind"]: reference["name"] for reference in references},
                document.get("status") or {},
            )

        self.shared = shared
        self.controller = shared.manager.add_controller(kind, parse, self, optional=optional)
        self.controller.owns(shared.pods)
        self.controller.owns(shared.revisions)

    @override
    async def reconcile(self, workload: Workload[S], context: ReconcileContext) -> Result:
        if workload.meta.terminating:
            # The garbage collector removes the children.
            return Result(
                self.build_halted_status(workload, context, TERMINATING, "It is being deleted")
            )
        if workload.spec is None:
            return Result(self.build_invalid_status(workload, context))
        executor = Executor(self.shared.manager.client, context)
        requeue_after = (
            await self.reconcile_spec(workload, workload.spec, context, executor)
            - self.shared.clock()
        )
        failures = executor.failures
        rejected = [failure for failure in failures if not failure.is_stale]
        context.get_state(_LastReconcile).failed_generation = (
            workload.meta.generation if rejected else None
        )
        if rejected := [failure for failure in rejected if failure.reason != NAME_IN_USE]:
            raise RetryError(str(rejected[-1]), max_delay=requeue_after) from rejected[-1].error
        if executor.request_count or failures:
            # Some changes, such as the removal of a same-named object's children, produce no event
            # for this object.
            requeue_after = min(requeue_after, POLL_INTERVAL)
        return Result(requeue_after=requeue_after)

    def build_invalid_status(self, workload: Workload[S], context: ReconcileContext) -> Status:
        raise NotImplementedError

    def build_halted_status(
        self, workload: Workload[S], context: ReconcileContext, reason: str, message: str
    ) -> Status:
        """Build the status of an object that gets no plan. Its pods are only counted."""
        raise NotImplementedError

    async def reconcile_spec(
        self, workload: Workload[S], spec: S, context: ReconcileContext, executor: Executor
    ) -> float:
        """Build a plan and call `execute_plan`. Return the Unix time to requeue at."""
        raise NotImplementedError

    async def execute_plan(
        self,
        context: ReconcileContext,
        executor: Executor,
        chains: Iterable[Chain],
        build_status: Callable[[Sequence[StepFailure]], Status],
        deadline_seconds: int,
        *,
        status_first: bool = True,
    ) -> float:
        """Run `chains`, and return the Unix time at which to check the progress deadline.

        The status is reported before the steps, which may be slow, unless that hides a rejection.
        """
        status = None
        rejected = (
            executor.failures
            or context.get_state(_LastReconcile).failed_generation == context.meta.generation
        )
        if status_first and not rejected:
            context.report_status(status := build_status(()))
        await executor.run(chains)
        if status is None or executor.failures:
            context.report_status(
                status := build_status([f for f in executor.failures if not f.is_stale])
            )
        record: Any = status.fields.get("rollout")
        now = self.shared.clock()
        remaining_seconds = progress.get_remaining_seconds(record, deadline_seconds, now)
        # A deadline that passed during the steps is not in the status yet: requeue immediately.
        if remaining_seconds <= 0 and status.get_condition(progress.STALLED):
            return math.inf
        return now + remaining_seconds

    def is_revision_name_taken(self, namespace: str, revision: str) -> bool:
        return self.shared.revisions.informer.get(Key(namespace, revision)) is not None

    @override
    def get_event_type(self, before: Condition | None, now: Condition) -> EventType | None:
        # A ModelServing has InvalidSpec as the reason of three conditions.
        repeated = now.reason == INVALID_SPEC and now.type != "Available"
        return "Warning" if now.reason in self.warning_reasons and not repeated else None
