"""Builds a ModelServing's snapshot, and passes its plan to the executor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import override

from controller.kube.resources import POD_DISRUPTION_BUDGETS, SERVICES
from controller.runtime.conditions import ConditionCause, Status, format_truncated_list
from controller.runtime.controller import POLL_INTERVAL, ReconcileContext
from controller.workloads.executor import Executor, StepFailure
from controller.workloads.faults import PodFailureBackoff
from controller.workloads.reconciler import INVALID_SPEC, Workload, WorkloadReconciler
from controller.workloads.serving import (
    coordination,
    disruption_budgets,
    eviction,
    in_place,
    names,
    recovery,
    status,
    steps,
    unit_drain,
)
from controller.workloads.serving.groups import ServingGroup, observe_groups
from controller.workloads.serving.history import ServingHistory
from controller.workloads.serving.planner import plan_groups
from controller.workloads.serving.rejected_template import revert_templates
from controller.workloads.serving.snapshot import ServingChild, ServingSnapshot
from controller.workloads.serving.volcano import VolcanoWatch
from controller.workloads.shared import SharedWorkloadState
from controller.workloads.steps import DryRunCreate
from datastore.workloads.serving import MODEL_SERVING, ModelServingSpec

WAITING_FOR_VOLCANO = "WaitingForVolcano"

_Serving = Workload[ModelServingSpec]


@dataclass(slots=True)
class _ServingReconcileState:
    """In-memory state. Losing it can drop an Event or cause a delay, but never deletes a pod."""

    running: set[names.PodIdentity] | None = None
    deleted_uids: set[str] = field(default_factory=set)


class ModelServingReconciler(WorkloadReconciler[ModelServingSpec]):
    transient_conditions = (
        *WorkloadReconciler.transient_conditions,
        coordination.BLOCKED,
        eviction.EVICTIONS_BLOCKED,
    )
    warning_reasons = (
        *WorkloadReconciler.warning_reasons,
        coordination.INCOMPATIBLE_PARTITIONS,
        eviction.EVICTION_RECREATES_GROUP,
    )

    def __init__(self, shared: SharedWorkloadState) -> None:
        super().__init__(shared, MODEL_SERVING, annotations=[names.VOLCANO_QUEUE])
        manager = shared.manager
        self._services = manager.add_child_client(SERVICES, ServingChild.parse, labels=names.NAME)
        # Optional, because only an evictionStrategy needs the right to them.
        self._budgets = manager.add_child_client(
            POD_DISRUPTION_BUDGETS, ServingChild.parse, labels=names.NAME, optional=True
        )
        self.controller.owns(self._services)
        self.controller.owns(self._budgets)
        self.volcano = VolcanoWatch(manager, self.controller)
        manager.add_runnable(self.controller, self.volcano.run)

    @override
    def build_invalid_status(self, workload: _Serving, context: ReconcileContext) -> Status:
        message = format_truncated_list([str(problem) for problem in workload.problems], "; ")
        return self.build_halted_status(workload, context, INVALID_SPEC, message)

    @override
    def build_halted_status(
        self, workload: _Serving, context: ReconcileContext, reason: str, message: str
    ) -> Status:
        name, pods = workload.meta.key.name, self.shared.pods.list_owned_by(context.owner)
        return status.build_halted_status(
            name, ConditionCause(reason, message), pods, workload.get_persisted_status(context)
        )

    @override
    async def reconcile_spec(
        self,
        workload: _Serving,
        spec: ModelServingSpec,
        context: ReconcileContext,
        executor: Executor,
    ) -> float:
        snapshot = self._build_snapshot(workload, spec, context)
        state = context.get_state(_ServingReconcileState)
        if spec.scheduler_name == "volcano" and not self.volcano.synced:
            if problem := self.volcano.problem:
                block_cause = ConditionCause(WAITING_FOR_VOLCANO, problem)
                context.report_status(
                    status.build_status(snapshot, observe_groups(snapshot), block_cause)
                )
            return snapshot.now + POLL_INTERVAL
        # Deleting a PodGroup returns no resource version to wait for, and its replacement must be
        # created before its pods.
        if any(c.uid in state.deleted_uids and not c.terminating for c in snapshot.pod_groups):
            return snapshot.now + POLL_INTERVAL

        if await executor.run([steps.build_revision_chain(snapshot, workload.change_cause)]):
            groups = plan_groups(snapshot)
            chains = steps.build_chains(
                snapshot, groups, status.select_current_revision(snapshot, groups)
            )
            self._record_running_events(context, groups, state)
        else:
            groups, chains = observe_groups(snapshot), iter(())
            is_rejected = any(
                isinstance(failure.step, DryRunCreate) for failure in executor.failures
            )
            if is_rejected and (reverted := revert_templates(snapshot)):
                chains = steps.build_child_chains(reverted, plan_groups(reverted))

        def build_status(failures: Sequence[StepFailure]) -> Status:
            block_cause = ConditionCause(failures[0].reason, str(failures[0])) if failures else None
            return status.build_status(snapshot, groups, block_cause)

        next_fault_delay = snapshot.faults.next_due_in or math.inf
        next_deadline = min(
            in_place.get_next_deadline(snapshot), unit_drain.get_next_deadline(snapshot)
        )
        deadline = spec.rollout_strategy.progress_deadline_seconds
        progress_deadline = await self.execute_plan(
            context, executor, chains, build_status, deadline
        )
        state.deleted_uids = executor.deleted_uids
        return min(snapshot.now + next_fault_delay, next_deadline, progress_deadline)

    def _build_snapshot(
        self, workload: _Serving, spec: ModelServingSpec, context: ReconcileContext
    ) -> ServingSnapshot:
        owner, pod_groups = context.owner, self.volcano.pod_groups
        persisted_status = workload.get_persisted_status(context)
        observed = workload.stored_status.get("observedGeneration") == workload.meta.generation
        history = ServingHistory(
            owner.name,
            spec.template.roles,
            self.shared.revisions.list_owned_by(owner),
            workload.stored_status.get("updateRevision", "") if observed else "",
            partial(self.is_revision_name_taken, owner.namespace),
            persisted_status.get("collisionCount", 0),
        )
        snapshot = ServingSnapshot(
            owner,
            spec,
            history,
            pods=self.shared.pods.list_owned_by(owner),
            services=self._services.list_owned_by(owner),
            pod_groups=pod_groups.list_owned_by(owner) if pod_groups else (),
            disruption_budgets=self._budgets.list_owned_by(owner),
            volcano=self.volcano.support,
            eviction_webhook=self.shared.eviction_webhook,
            queue=workload.annotations.get(names.VOLCANO_QUEUE, ""),
            leader_worker_set=workload.owner_names.get("LeaderWorkerSet", ""),
            persisted_status=persisted_status,
            generation=workload.meta.generation,
            now=self.shared.clock(),
        )
        snapshot = recovery.update_faults(snapshot, context.get_state(PodFailureBackoff))
        return disruption_budgets.mark_evicted_pods(snapshot)

    def _record_running_events(
        self,
        context: ReconcileContext,
        groups: Sequence[ServingGroup],
        state: _ServingReconcileState,
    ) -> None:
        running = {r.identity for group in groups for r in group.replicas if r.ready}
        for identity in () if state.running is None else sorted(running - state.running):
            message = f"{identity.role_id} in group {identity.group_name} is running"
            context.record_event("Normal", "RoleRunning", message)
        state.running = running
