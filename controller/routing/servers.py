"""Binds each ModelServer to its selected or listed pods, and reports its readiness."""

from collections.abc import Mapping
from typing import override

from controller.routing.reconciler import RoutingReconciler, build_invalid_spec_condition
from controller.runtime.conditions import MAX_LISTED_ITEMS, Condition, Status, format_truncated_list
from datastore.index import SelectorIndex
from datastore.meta import Key, Meta
from datastore.pod import Pod
from datastore.server import ModelServerSpec, PDGroup, Server
from datastore.spec import Problem

READY = "Ready"
PODS_READY = "PodsReady"
NO_READY_PODS = "NoReadyPods"
NO_COMPLETE_PD_GROUP = "NoCompletePDGroup"

ALL_PODS_READY = "AllPodsReady"
PODS_NOT_READY = "PodsNotReady"
NO_MATCHING_PODS = "NoMatchingPods"


class ServerReconciler(RoutingReconciler[ModelServerSpec]):
    @override
    def set_up_watches(self) -> None:
        self._selectors = SelectorIndex()
        self._changed_pods: dict[Key, set[Key]] = {}
        """The pods changed since each server's last reconcile. No entry means a full rebind."""
        self.controller.objects.on_change(self._on_server_change)
        self.inputs.own_pods.on_change(self._on_server_change)
        self.inputs.pods.on_change(self._on_pod_change)
        self.inputs.static.on_change(self._on_member_change)

    @override
    def apply(self, meta: Meta, spec: ModelServerSpec) -> Status:
        key, selector = meta.key, spec.workload_selector.match_labels
        if (changed := self._changed_pods.pop(key, None)) is None:
            self._selectors.put(key, selector)
            pods = self.store.pods.list_matching(key.namespace, selector)
            pods += (
                *self.inputs.static.sync_endpoints(key, spec),
                *(self.inputs.own_pods.get(key) or ()),
            )
            server = self.store.put_server(meta, spec, [pod for pod in pods if not pod.finished])
        else:
            members = {pod: self._get_member_pod(key, pod, selector) for pod in sorted(changed)}
            server = self.store.update_server_pods(key, members)
        self._changed_pods[key] = set()
        return build_status(server)

    @override
    def build_invalid_status(self, problems: tuple[Problem, ...]) -> Status:
        no_pods = Condition(
            ALL_PODS_READY, False, NO_MATCHING_PODS, "An invalid spec selects no pod"
        )
        return Status(
            (build_invalid_spec_condition(READY, problems), no_pods), _build_replica_counts(0, 0)
        )

    @override
    def on_removed(self, key: Key) -> None:
        self._selectors.remove(key)
        self.inputs.static.sync_endpoints(key, None)
        super().on_removed(key)

    def _get_member_pod(self, server: Key, key: Key, selector: Mapping[str, str]) -> Pod | None:
        if not selector:
            return self.inputs.static.get_pod(server, key)
        pod = self.store.pods.get(key)
        return pod if pod and not pod.finished and selector.items() <= pod.labels.items() else None

    def _on_server_change(self, key: Key, _old: object, _new: object) -> None:
        self._changed_pods.pop(key, None)
        self.controller.enqueue_key(key)

    def _on_pod_change(self, key: Key, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (new, old)):
            for server in self._selectors.find_matching_owners(key.namespace, pod.labels):
                self._on_member_change(server, key)

    def _on_member_change(self, server: Key, pod: Key) -> None:
        if server in self._changed_pods:
            self._changed_pods[server].add(pod)
        self.controller.enqueue_key(server)


def build_status(server: Server) -> Status:
    """Build the status. Ready counts come from the bindings, so they match what is routed to."""
    pods, all_ready = server.pods, _build_all_pods_ready_condition(server)
    fields: dict[str, object] = _build_replica_counts(len(pods), len(server.bindings))
    pd_group = server.spec.workload_selector.pd_group
    if pd_group:
        for role in ("prefill", "decode"):
            fields[role] = _build_replica_counts(
                server.matched_count_by_role[role], server.ready_count_by_role[role]
            )
        fields["readyGroups"] = server.ready_group_count

    if server.can_serve:
        ready = Condition(
            READY, True, PODS_READY, _format_ready_count(len(server.bindings), len(pods))
        )
    elif pd_group and server.bindings:
        ready = Condition(
            READY, False, NO_COMPLETE_PD_GROUP, _describe_incomplete_groups(server, pd_group)
        )
    else:
        ready = Condition(READY, False, NO_READY_PODS, all_ready.message)
    return Status((ready, all_ready), fields)


def _build_replica_counts(matched: int, ready: int) -> dict[str, object]:
    return {"matchedReplicas": matched, "readyReplicas": ready}


def _format_ready_count(ready: int, matched: int) -> str:
    return f"{ready} of {matched} pods ready"


def _build_all_pods_ready_condition(server: Server) -> Condition:
    pods = server.pods
    if not pods:
        labels = server.spec.workload_selector.match_labels
        selector = ",".join(f"{name}={value}" for name, value in sorted(labels.items()))
        return Condition(ALL_PODS_READY, False, NO_MATCHING_PODS, f"No pod matches {selector}")
    ready_summary = _format_ready_count(len(server.bindings), len(pods))
    if len(server.bindings) == len(pods):
        return Condition(ALL_PODS_READY, True, ALL_PODS_READY, ready_summary)
    descriptions = [
        f"{key.name} {_describe_unready_pod(pods[key])}"
        for key in server.unready_pods[:MAX_LISTED_ITEMS]
    ]
    unready = format_truncated_list(descriptions, total_count=len(server.unready_pods))
    message = f"{ready_summary}: {unready}"
    return Condition(ALL_PODS_READY, False, PODS_NOT_READY, message)


def _describe_unready_pod(pod: Pod) -> str:
    if pod.unready_reason:
        return f"({pod.unready_reason})"
    if pod.terminating:
        return "is terminating"
    if pod.phase != "Running":
        return f"is {pod.phase or 'Pending'}"
    return "has no IP" if pod.ready else "is not Ready"


def _describe_incomplete_groups(server: Server, pd_group: PDGroup) -> str:
    groups = server.incomplete_groups
    if not groups:
        return f"No ready pod has both a prefill or decode role and the label {pd_group.group_key}"
    descriptions = []
    for group in groups[:MAX_LISTED_ITEMS]:
        role = "decode" if "prefill" in server.groups[group] else "prefill"
        descriptions.append(f"group {group} has no ready {role} pod")
    return f"No group is complete: {format_truncated_list(descriptions, total_count=len(groups))}"
