"""Builds an AdvancedStatefulSet's snapshot, and passes its plan to the executor."""

import math
from collections.abc import Iterator
from functools import partial
from typing import override

from controller.kube.resources import PERSISTENT_VOLUME_CLAIMS
from controller.runtime.conditions import Status
from controller.runtime.controller import ReconcileContext
from controller.workloads import history
from controller.workloads.executor import Executor
from controller.workloads.faults import PodFailureBackoff
from controller.workloads.reconciler import INVALID_SPEC, Workload, WorkloadReconciler
from controller.workloads.shared import SharedWorkloadState
from controller.workloads.statefulset import status
from controller.workloads.statefulset.actions import SetClaimOwner
from controller.workloads.statefulset.adoption import (
    AdoptionPlanner,
    get_set_key_for_pod,
    get_set_key_for_revision,
)
from controller.workloads.statefulset.claim import Claim
from controller.workloads.statefulset.history import StatefulSetHistory
from controller.workloads.statefulset.manifests import build_steps
from controller.workloads.statefulset.plan import StatefulSetPlan, build_plan
from controller.workloads.statefulset.revision_template import RevisionTemplate
from controller.workloads.statefulset.snapshot import StatefulSetSnapshot
from controller.workloads.steps import Chain
from datastore.workloads.statefulset import ADVANCED_STATEFUL_SET, REVISION_LABEL, StatefulSetSpec

_Set = Workload[StatefulSetSpec]


class StatefulSetReconciler(WorkloadReconciler[StatefulSetSpec]):
    transient_conditions = (
        *WorkloadReconciler.transient_conditions,
        status.FAILED_CREATE,
        status.FAILED_UPDATE,
    )
    warning_reasons = (*WorkloadReconciler.warning_reasons, status.NOT_IN_PLACE)

    def __init__(self, shared: SharedWorkloadState) -> None:
        # Optional, because a cluster that only runs ModelServings need not install this CRD.
        super().__init__(shared, ADVANCED_STATEFUL_SET, optional=True)
        claims = shared.manager.add_child_client(PERSISTENT_VOLUME_CLAIMS, Claim.parse)
        self._claims_by_set = claims.informer.add_index(Claim.get_candidate_set_keys)
        self._adoption = AdoptionPlanner(shared)
        controller = self.controller
        controller.owns(claims)
        # Children also enqueue a set by their names, which covers orphans and other owners' pods.
        controller.watches(claims.informer, lambda _, claim: claim.get_candidate_set_keys())
        controller.watches(
            shared.pods.informer, lambda key, _: filter(None, [get_set_key_for_pod(key)])
        )
        controller.watches(
            shared.revisions.informer, lambda key, _: [get_set_key_for_revision(key)]
        )

    @override
    def build_invalid_status(self, workload: _Set, context: ReconcileContext) -> Status:
        return self.build_halted_status(
            workload, context, INVALID_SPEC, "; ".join(map(str, workload.problems))
        )

    @override
    async def reconcile_spec(
        self, workload: _Set, spec: StatefulSetSpec, context: ReconcileContext, executor: Executor
    ) -> float:
        owner, persisted_status = context.owner, workload.get_persisted_status(context)
        template = RevisionTemplate.from_template(spec.template)
        stored = self.shared.revisions.list_owned_by(owner)
        is_name_taken = partial(self.is_revision_name_taken, owner.namespace)
        revisions = StatefulSetHistory.build(
            owner.name, template, stored, is_name_taken, persisted_status.get("collisionCount", 0)
        )
        # After an adoption or a release, the next reconcile plans from the new ownership.
        adoption = list(self._adoption.build_steps(owner, spec.selector))
        prerequisites = adoption or history.record_revision(
            owner,
            stored,
            revisions.update_revision,
            lambda: (template.to_payload(), template.labels),
            workload.change_cause,
        )
        if not await executor.run([Chain(prerequisites)]) or adoption:
            if rejected := [str(failure) for failure in executor.failures if not failure.is_stale]:
                context.report_status(
                    self.build_halted_status(workload, context, status.REQUEST_FAILED, rejected[0])
                )
            return math.inf

        snapshot = StatefulSetSnapshot.build(
            owner,
            spec,
            revisions,
            persisted_status,
            self._adoption.get_pods_by_set_name(owner),
            self._claims_by_set[owner.key],
            self.shared.clock(),
            context.get_state(PodFailureBackoff),
            workload.meta.generation,
        )
        plan = build_plan(snapshot)
        progress_deadline = await self.execute_plan(
            context,
            executor,
            _build_chains(snapshot, plan, stored),
            partial(status.build_status, snapshot, plan),
            spec.progress_deadline_seconds,
            # A client that sees a new retention policy as observed may delete the set at once.
            status_first=not any(isinstance(step[0], SetClaimOwner) for step in plan.steps),
        )
        return (
            progress_deadline
            if plan.requeue_at is None
            else min(plan.requeue_at, progress_deadline)
        )

    @override
    def build_halted_status(
        self, workload: _Set, context: ReconcileContext, reason: str, message: str
    ) -> Status:
        pods = self.shared.pods.list_owned_by(context.owner)
        return status.build_halted_status(
            reason, message, pods, workload.get_persisted_status(context)
        )


def _build_chains(
    snapshot: StatefulSetSnapshot, plan: StatefulSetPlan, stored: list[history.Revision]
) -> Iterator[Chain]:
    for actions in plan.steps:
        yield Chain(step for action in actions for step in build_steps(snapshot, action))
    limit = snapshot.spec.revision_history_limit
    if len(stored) > limit:
        in_use = {
            stateful_pod.pod.labels.get(REVISION_LABEL, "")
            for stateful_pod in snapshot.pods_by_ordinal.values()
        }
        retained_names = {
            snapshot.current_revision,
            snapshot.stable_revision,
            snapshot.history.update_revision,
            *in_use,
        }
        yield Chain(history.prune_revisions(stored, retained_names, limit))
