"""A `FakeCluster` that runs the ModelServing reconciler."""

from types import SimpleNamespace
from typing import override

from controller.runtime.controller import Controller
from controller.runtime.manager import Manager
from controller.workloads.serving.history import ServingHistory
from controller.workloads.serving.pod_groups import POD_GROUPS
from controller.workloads.serving.reconciler import ModelServingReconciler
from controller.workloads.serving.snapshot import ServingChild, ServingSnapshot, VolcanoSupport
from controller.workloads.shared import SharedWorkloadState
from testkit.fake_cluster import FakeCluster
from testkit.sandbox import PodSandbox

CHILD_KINDS = ("Pod", "Service", "PodGroup", "PodDisruptionBudget", "ControllerRevision")


class ServingCluster(FakeCluster):
    def __init__(self, serving, volcano=VolcanoSupport.ABSENT, **options):
        self.volcano = volcano
        self.sandboxes = {}
        """By pod UID."""
        super().__init__(serving, **options)

    @override
    def create_controller(self, shared: SharedWorkloadState) -> Controller:
        reconciler = ModelServingReconciler(shared)
        manager: Manager = shared.manager
        pod_groups = manager.add_child_client(POD_GROUPS, ServingChild.parse)
        reconciler.controller.owns(pod_groups)
        reconciler.volcano = SimpleNamespace(
            support=self.volcano, synced=True, pod_groups=pod_groups
        )
        return reconciler.controller

    @property
    def pods(self):
        return self["Pod"]

    def get_image(self, pod_name):
        return self.pods[pod_name].containers[0].image

    def get_images(self):
        return {name: self.get_image(name) for name in sorted(self.pods)}

    def get_uids(self):
        return {name: pod.uid for name, pod in self.pods.items()}

    def get_terminating_pods(self):
        return sorted(name for name, pod in self.pods.items() if pod.terminating)

    def build_snapshot(self):
        """Build a snapshot of the stored pods and revisions, as the eviction webhook does."""
        revisions = self["ControllerRevision"].values()
        history = ServingHistory(self.owner.name, self.spec.template.roles, revisions)
        return ServingSnapshot(self.owner, self.spec, history, list(self.pods.values()))

    def set_pod_status(self, name, ready, phase="Running", restarts=None):
        stored = self.documents["Pod"][name].get("status", {}).get("containerStatuses")
        first, *others = stored or [{"name": "engine"}]
        if restarts is not None:
            first = first | {"restartCount": restarts}
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": phase, "conditions": conditions, "containerStatuses": [first, *others]}
        self.patch_object("Pod", name, {"status": status})

    def sync_pods(self, names=None, start=True):
        """Simulate one kubelet sync of these pods, by default all.

        It removes terminating pods and pulls new images. Without `start`, no pull finishes.
        """
        for name in list(self.pods if names is None else names):
            pod, document = self.pods[name], self.documents["Pod"][name]
            if pod.terminating:
                self.remove_object("Pod", name)
            elif not pod.finished:
                if pod.uid not in self.sandboxes:
                    self.sandboxes[pod.uid] = PodSandbox(document)
                sandbox: PodSandbox = self.sandboxes[pod.uid]
                if sandbox.pull_images(document) or not sandbox.running:
                    if start:
                        sandbox.start()
                    if (status := sandbox.build_status(document, self.now)) != document.get(
                        "status"
                    ):
                        self.patch_object("Pod", name, {"status": status})

    def converge(self):
        """Alternate kubelet syncs and reconciles until neither changes anything. Returns self."""
        for _ in range(300):
            pods = self.pods
            self.sync_pods()
            if not self.reconcile() and self.pods is pods:
                return self
        raise AssertionError(f"no convergence; the last writes were {self.writes[-5:]}")
