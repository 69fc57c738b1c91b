"""Binds each InferencePool to its pods, and reports the Gateways whose routes reference it."""

from collections.abc import Collection
from dataclasses import replace
from typing import override

from controller.routing import servers
from controller.routing.gateway.status import (
    ACCEPTED,
    READY,
    RESOLVED_REFS,
    ConditionsEntry,
    ParentsStatus,
    build_true_condition,
)
from controller.routing.reconciler import RoutingReconciler, build_invalid_spec_condition
from controller.runtime.conditions import Condition
from controller.runtime.controller import ReconcileContext, Result
from datastore.gateway.gateway import GATEWAY
from datastore.gateway.pool import INFERENCE_POOL, InferencePoolSpec
from datastore.index import SelectorIndex
from datastore.kind import Resource
from datastore.meta import Key, Meta
from datastore.pod import Pod
from datastore.server import get_pool_server_key
from datastore.spec import Problem

NOT_SUPPORTED_BY_PARENT = "NotSupportedByParent"
HTTP_ROUTE_NOT_ACCEPTED = "HTTPRouteNotAccepted"


class PoolReconciler(RoutingReconciler[InferencePoolSpec]):
    @override
    def set_up_watches(self) -> None:
        assert self.inputs.gateway_api
        self._api = self.inputs.gateway_api
        self._api.pool_parents.on_change(self.controller.enqueue_key)
        self._selectors = SelectorIndex()
        self._changed_pods: dict[Key, set[Key]] = {}
        """The pods changed since each pool's last reconcile. No entry means a full rebind."""
        self.controller.objects.on_change(self._on_pool_change)
        self.inputs.pods.on_change(self._on_pod_change)

    @override
    async def reconcile(
        self, resource: Resource[InferencePoolSpec], context: ReconcileContext
    ) -> Result:
        key, spec = resource.meta.key, resource.spec
        if spec and not spec.unsupported_reason:
            ready, rejection = self._bind_pods(resource.meta, spec), ""
        else:
            self.on_removed(key)
            problems = (Problem((), spec.unsupported_reason),) if spec else resource.problems
            ready = replace(
                build_invalid_spec_condition(READY, problems), reason=NOT_SUPPORTED_BY_PARENT
            )
            rejection = ready.message
        parents = build_parent_entries(spec, rejection, self._api.pool_parents[key])
        return Result(ParentsStatus((ready,), {}, self._api.options.controller_name, parents))

    @override
    def on_removed(self, key: Key) -> None:
        self._selectors.remove(key)
        self._changed_pods.pop(key, None)
        super().on_removed(key)
        self.store.servers.put(get_pool_server_key(key), None)

    def _bind_pods(self, meta: Meta, spec: InferencePoolSpec) -> Condition:
        key, selector, pods = meta.key, spec.selector.match_labels, self.store.pods
        changed, name = self._changed_pods.pop(key, None), get_pool_server_key(key)
        engines: dict[Key, Pod | None] = {}
        if changed is None:
            self._selectors.put(key, selector)
            for pod in pods.list_matching(key.namespace, selector):
                engines |= spec.expand_pod_ports(pod.key, pod)
            members = list(filter(None, engines.values()))
            server = self.store.put_server(replace(meta, key=name), spec.to_server_spec(), members)
            self.store.get_objects(INFERENCE_POOL).put(key, Resource(meta, spec))
        else:
            for pod_key in sorted(changed):
                engines |= spec.expand_pod_ports(pod_key, pods.get(pod_key))
            server = (
                self.store.update_server_pods(name, engines)
                if engines
                else self.store.servers[name]
            )
        self._changed_pods[key] = set()
        return servers.build_status(server).conditions[0]

    def _on_pool_change(self, key: Key, _old: object, _new: object) -> None:
        self._changed_pods.pop(key, None)

    def _on_pod_change(self, key: Key, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (new, old)):
            for pool in self._selectors.find_matching_owners(key.namespace, pod.labels):
                self._changed_pods.get(pool, set()).add(key)
                self.controller.enqueue_key(pool)


def build_parent_entries(
    spec: InferencePoolSpec | None, rejection: str, links: Collection[tuple[Key, bool]]
) -> list[ConditionsEntry]:
    """Build `status.parents`. `links` are pairs of a Gateway and whether it accepts a route."""
    picker_note = "; endpointPickerRef is never called" if spec and spec.endpoint_picker_ref else ""
    resolved = build_true_condition(RESOLVED_REFS, f"The router picks each pod itself{picker_note}")
    parents = []
    for gateway in sorted({gateway for gateway, _ in links}):
        accepted = build_true_condition(ACCEPTED, "An accepted HTTPRoute references it")
        if rejection:
            accepted = Condition(ACCEPTED, False, NOT_SUPPORTED_BY_PARENT, rejection)
        elif (gateway, True) not in links:
            message = "The Gateway accepts none of the HTTPRoutes that name it"
            accepted = Condition(ACCEPTED, False, HTTP_ROUTE_NOT_ACCEPTED, message)
        reference = {"group": GATEWAY.group, "kind": GATEWAY.name, **gateway._asdict()}
        parents.append(ConditionsEntry(reference, (accepted, resolved)))
    return parents
