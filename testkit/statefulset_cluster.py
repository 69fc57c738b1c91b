"""A `FakeCluster` that runs the AdvancedStatefulSet reconciler on the set `web`."""

import re
from typing import override

from controller.runtime.controller import Controller
from controller.workloads.shared import SharedWorkloadState
from controller.workloads.statefulset.reconciler import StatefulSetReconciler
from datastore.workloads.pod_state import STATE_LABEL
from testkit.cluster import get_condition
from testkit.fake_cluster import FakeCluster, apply_patch
from testkit.sandbox import PodSandbox
from testkit.statefulset import build_spec_patch, build_stateful_set

_OPERATIONS_BY_REASON = {
    "SuccessfulCreate": "create",
    "SuccessfulDelete": "delete",
    "SuccessfulUpdatePodInPlace": "update",
}


class StatefulSetCluster(FakeCluster):
    """`options` are those of `build_spec_patch`. Pods are identified by ordinal."""

    def __init__(self, **options):
        self.sandboxes: dict[int, PodSandbox] = {}
        self._manifest = build_stateful_set(**options)
        super().__init__(self._manifest, now=1_000_000.0)

    @override
    def create_controller(self, shared: SharedWorkloadState) -> Controller:
        return StatefulSetReconciler(shared).controller

    def edit_spec(self, **options):
        """Apply `options`. If the result is invalid, raise `InvalidSpecError` instead."""
        manifest = apply_patch(self._manifest, {"spec": build_spec_patch(**options)})
        self.apply_workload(manifest)
        self._manifest = manifest

    @property
    def pods(self):
        return {int(name.removeprefix("web-")): pod for name, pod in self.documents["Pod"].items()}

    @property
    def update_revision(self):
        return self.status.fields["updateRevision"]

    def get_pod(self, ordinal):
        return self.documents["Pod"].get(f"web-{ordinal}")

    def get_images(self):
        return {n: pod["spec"]["containers"][0]["image"] for n, pod in sorted(self.pods.items())}

    def get_uids(self):
        return {ordinal: pod["metadata"]["uid"] for ordinal, pod in self.pods.items()}

    def get_state(self, ordinal):
        return self.get_pod(ordinal)["metadata"]["labels"].get(STATE_LABEL)

    def has_condition(self, ordinal, condition_type):
        return get_condition(self.get_pod(ordinal), condition_type).get("status") == "True"

    def patch_pod(self, ordinal, patch):
        self.patch_object("Pod", f"web-{ordinal}", patch)

    def label_pod(self, ordinal, labels):
        self.patch_pod(ordinal, {"metadata": {"labels": labels}})

    def remove_pod(self, ordinal):
        self.sandboxes.pop(ordinal, None)
        self.remove_object("Pod", f"web-{ordinal}")

    def sync_pods(self, *ordinals, start=True):
        """Simulate one kubelet sync of these pods, by default all.

        Without `start`, no image pull finishes.
        """
        for ordinal in ordinals or self.pods:
            pod = self.get_pod(ordinal)
            if "deletionTimestamp" in pod["metadata"]:
                self.remove_pod(ordinal)
                continue
            if ordinal not in self.sandboxes:
                self.sandboxes[ordinal] = PodSandbox(pod)
            sandbox = self.sandboxes[ordinal]
            sandbox.pull_images(pod)
            if start:
                sandbox.start()
            if (status := sandbox.build_status(pod, self.now)) != pod.get("status"):
                self.patch_pod(ordinal, {"status": status})

    def converge(self, sync_pods=True):
        """Reconcile until nothing changes at the current time.

        Returns the pod operations of that period, each as `(operation, ordinal)`.
        """
        start = len(self.events)
        for _ in range(300):
            self.reconcile()
            if sync_pods:
                self.sync_pods()
            if not self.count_pending_events():
                return [
                    (_OPERATIONS_BY_REASON[event.reason], int(match[1]))
                    for event in self.events[start:]
                    if event.reason in _OPERATIONS_BY_REASON
                    and (match := re.search(r"pod web-(\d+)", event.message))
                ]
        raise AssertionError(f"no convergence; the last writes were {self.writes[-10:]}")


def create_converged_set(**options):
    cluster = StatefulSetCluster(**options)
    cluster.converge()
    cluster.now += 300
    cluster.converge()
    return cluster


def list_operations(operation, *ordinals):
    return [(operation, ordinal) for ordinal in ordinals]


def list_recreations(*ordinals):
    return [(operation, ordinal) for ordinal in ordinals for operation in ("delete", "create")]
