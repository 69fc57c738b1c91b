"""The ModelAdapter controller.

A reconcile never waits for an engine. It plans from the last polls and starts each call in a
separate task, which enqueues the adapter again when it ends.
"""

import asyncio
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, override

from controller.adapters import status
from controller.adapters.engine import AdapterEngineClient, AdapterEngineOptions
from controller.adapters.holders import EngineAddress, encode_holders, resolve_holders
from controller.adapters.instance import AdapterInstance
from controller.adapters.placement import UNLOADING_ACTIONS, AdapterAction, AdapterPodState
from controller.adapters.plan import build_plan, plan_trial_removals, plan_unloads
from controller.adapters.stored_status import StoredStatuses
from controller.kube.resources import ApiResource, Json
from controller.runtime.conditions import Condition, ConditionCause, Status, format_truncated_list
from controller.runtime.controller import ReconcileContext, Reconciler, Result
from controller.runtime.events import EventType
from controller.workloads.shared import SharedWorkloadState
from datastore.adapter import MODEL_ADAPTER, ModelAdapterSpec
from datastore.index import PodIndex, SelectorIndex
from datastore.kind import Resource
from datastore.meta import Key, Meta
from datastore.pod import Pod
from datastore.server import MODEL_SERVER, Endpoint, EndpointBinding, ModelServerSpec, build_binding

Adapter = Resource[ModelAdapterSpec]


@dataclass(slots=True)
class _DeletionState:
    started_at: float = field(default_factory=monotonic)


@dataclass(slots=True)
class _AdapterReconcileState:
    serving_source: str = ""
    """That of the last plan that had one. It is ahead of the stored status."""
    created_at: float = field(default_factory=monotonic)


class ModelAdapterReconciler(Reconciler[Adapter]):
    finalizer = "inferlane/unload-adapter"

    def __init__(self, shared: SharedWorkloadState, options: AdapterEngineOptions) -> None:
        self._manager = manager = shared.manager
        self._options = options
        self._engines: dict[EngineAddress, tuple[AdapterEngineClient, asyncio.Task[None]]] = {}
        self._instances: dict[Key, dict[EngineAddress, AdapterInstance]] = {}
        self._pods, self._selectors = PodIndex(), SelectorIndex()
        self._stored = StoredStatuses()
        # Both are optional: an upgrade may come before its CRD or its RBAC.
        self._controller = controller = manager.add_controller(
            MODEL_ADAPTER, MODEL_ADAPTER.parse, self, optional=True, on_raw=self._stored.observe
        )
        self._servers = manager.add_informer(
            ApiResource.from_kind(MODEL_SERVER), MODEL_SERVER.parse, optional=True
        )
        self._by_server = controller.objects.add_index(
            lambda a: [Key(a.meta.key.namespace, a.spec.model_server_name)] if a.spec else []
        )
        self._by_name = controller.objects.add_index(
            lambda a: [(a.meta.key.namespace, a.spec.adapter_name)] if a.spec else []
        )
        self._list_pods = partial(shared.pods.informer.add_view, self._pods, _parse_running_pod)
        self._pod_list_task: asyncio.Task[None] | None = None
        controller.objects.on_change(self._on_adapter_change)
        self._servers.on_change(self._on_server_change)
        self._servers.on_reset(controller.enqueue_all)
        controller.watches(
            controller.objects, lambda _, adapter: self._list_same_name_keys([adapter])
        )
        controller.watches(
            self._servers, lambda key, _: self._list_same_name_keys(self._by_server[key])
        )
        controller.watches(self._pods, self._list_affected_keys)

    @override
    async def reconcile(self, adapter: Adapter, context: ReconcileContext) -> Result:
        if not self._ensure_pods_listed():
            return Result()
        meta, spec = adapter.meta, adapter.spec
        if spec is None:
            problems = format_truncated_list([str(problem) for problem in adapter.problems], "; ")
            halted = status.build_halted_status(ConditionCause(status.INVALID_SPEC, problems))
            return Result(self._add_instance_fields(meta.key, halted))
        if cause := self._find_blocker(meta, spec):
            self._sync_instances(meta, spec, {})  # Keeps the loaded pods for `finalize`.
            return Result(self._add_instance_fields(meta.key, status.build_halted_status(cause)))
        pods = self._sync_instances(meta, spec, self._get_server_bindings(meta.key, spec))
        state, stored = context.get_state(_AdapterReconcileState), self._stored.get_status(meta.key)
        if context.last_status is None:
            if any(pod.is_unknown for pod in pods):
                return Result()  # The last leader's stored status is better than a partial view.
            remaining = state.created_at + self._options.propagation_delay - monotonic()
            if stored.draining_pods and remaining > 0:  # Its last call may have just ended.
                return Result(requeue_after=remaining)
        planned = build_plan(spec, list(pods), state.serving_source or stored.serving_source)
        state.serving_source = planned.serving_source or state.serving_source
        requeue_after = self._start_actions(context, spec, pods, planned.actions)
        if planned.actions:
            return Result(requeue_after=0)  # For a status that shows the calls.
        base = status.build_status(spec.source, list(pods), planned)
        return Result(self._add_instance_fields(meta.key, base), requeue_after)

    @override
    async def finalize(self, adapter: Adapter, context: ReconcileContext) -> Result:
        if (spec := adapter.spec) is None:
            return Result(finalized=True)
        if not self._ensure_pods_listed():
            return Result()
        bindings = dict.fromkeys(
            self._get_server_bindings(adapter.meta.key, spec, include_unready=True)
        )
        pods = self._sync_instances(adapter.meta, spec, bindings)
        for instance in pods.values():
            instance.abandon_action()
        requeue_after = self._start_actions(
            context, spec, pods, actions := plan_trial_removals(pods) | plan_unloads(pods)
        )
        pending = [
            pod
            for pod, instance in pods.items()
            # A pod that is neither ready nor responding is starting, and so has no adapter.
            if pod.active_action
            or pod.is_loaded
            or pod.is_trial_loaded
            or pod.is_unknown
            or (pod.problem and self._is_pod_ready(instance))
        ]
        if not pending and self._servers.available:
            return Result(finalized=True)
        awaited = status.describe_pending_pods(pending) or self._servers.problem
        deadline = context.get_state(_DeletionState).started_at + self._options.deletion_timeout
        remaining_seconds = deadline - monotonic()
        if remaining_seconds > 0:
            requeue_after = min(requeue_after, remaining_seconds)
        elif not (actions or any(pod.active_action and not pod.problem for pod in pending)):
            context.record_event(
                "Warning", "UnloadAbandoned", f"The adapter may stay loaded: {awaited}"
            )
            return Result(finalized=True)
        halted = status.build_halted_status(
            ConditionCause(status.UNLOADING, f"Waiting for: {awaited}")
        )
        return Result(self._add_instance_fields(adapter.meta.key, halted), requeue_after)

    @override
    def get_event_type(self, before: Condition | None, now: Condition) -> EventType | None:
        if now.reason in (status.LOADING, status.UNLOADING) and now.type == status.READY:
            return "Warning" if before and before.status and now.reason == status.LOADING else None
        return (
            "Warning" if now.reason == status.PODS_FAILING else super().get_event_type(before, now)
        )

    def _add_instance_fields(self, key: Key, base: Status) -> Status:
        """Add the fields that every status needs: the unloading pods, and the holders."""
        instances = self._instances.get(key, {})
        planned: Any = base.fields.get("drainingPods") or ()
        unloading = (i for i in instances.values() if i.active_action in UNLOADING_ACTIONS)
        draining = {*planned, *(instance.engine.endpoint.pod.name for instance in unloading)}
        holders = self._list_inherited_holders(key) + [
            address
            for address, instance in instances.items()
            if instance.active_action
            or instance.engine.models is None
            or instance.engine.subscribers[key] in instance.engine.models
        ]
        fields = {
            "drainingPods": sorted(draining) or None,
            "holders": encode_holders(holders) or None,
        }
        return Status(base.conditions, {**base.fields, **fields})

    def _list_inherited_holders(self, key: Key) -> list[EngineAddress]:
        """Return the holders that the previous leader stored, until this one tracks them."""
        stored = () if key in self._instances else self._stored.get_status(key).holders
        return list(resolve_holders(stored, key.namespace, self._pods))

    def _ensure_pods_listed(self) -> bool:
        """Start listing pods on first use, and return whether the list is complete.

        The list is a second copy of every pod, which a cluster without adapters does not need.
        """
        if self._pod_list_task is None:
            self._pod_list_task = self._manager.start_task(self._list_pods())
            self._pod_list_task.add_done_callback(lambda _: self._controller.enqueue_all())
        return self._pod_list_task.done()

    def _find_blocker(self, meta: Meta, spec: ModelAdapterSpec) -> ConditionCause | None:
        name, server = spec.model_server_name, self._get_server(meta.key, spec)
        if not self._servers.available:
            return ConditionCause(status.SERVER_NOT_FOUND, self._servers.problem or "")
        if server is None:
            return ConditionCause(
                status.SERVER_NOT_FOUND, f"ModelServer {name} is missing, or invalid"
            )
        if server.endpoints:
            message = f"ModelServer {name} lists endpoints, and adapters are loaded only on pods"
            return ConditionCause(status.UNSUPPORTED_SERVER, message)
        for other, other_spec in self._list_same_name_adapters(meta, spec):
            if (other.creation_timestamp, other.key) < (meta.creation_timestamp, meta.key) and (
                other_spec.model_server_name == name
                or self._get_selected_endpoints(other.key, other_spec)
                & self._get_selected_endpoints(meta.key, spec)
            ):
                message = f"ModelAdapter {other.key.name} is older, and has that name on these pods"
                return ConditionCause(status.NAME_CONFLICT, message)
        return None

    def _get_server(self, key: Key, spec: ModelAdapterSpec) -> ModelServerSpec | None:
        server = self._servers.get(Key(key.namespace, spec.model_server_name))
        return server.spec if server else None

    def _get_server_bindings(
        self, key: Key, spec: ModelAdapterSpec, *, include_unready: bool = False
    ) -> dict[EngineAddress, EndpointBinding]:
        """Return the server's routable pods, or with `include_unready` all of its running pods."""
        if (server := self._get_server(key, spec)) is None:
            return {}
        selector, sglang = server.workload_selector, server.inference_engine == "SGLang"
        pods = self._pods.list_matching(key.namespace, selector.match_labels)
        bindings = (build_binding(server, pod) for pod in pods if include_unready or pod.routable)
        return {
            (binding.endpoint, sglang): binding
            for binding in bindings
            if not selector.pd_group or (binding.role and binding.group is not None)
        }

    def _list_same_name_adapters(
        self, meta: Meta, spec: ModelAdapterSpec
    ) -> list[tuple[Meta, ModelAdapterSpec]]:
        others = self._by_name[meta.key.namespace, spec.adapter_name]
        active = (a for a in others if a.meta.key != meta.key and not a.meta.terminating)
        return sorted(((a.meta, a.spec) for a in active if a.spec), key=lambda other: other[0].key)

    def _get_selected_endpoints(self, key: Key, spec: ModelAdapterSpec) -> set[Endpoint]:
        return {
            endpoint for endpoint, _ in self._get_server_bindings(key, spec, include_unready=True)
        }

    def _sync_instances(
        self,
        meta: Meta,
        spec: ModelAdapterSpec,
        bindings: Mapping[EngineAddress, EndpointBinding | None],
    ) -> dict[AdapterPodState, AdapterInstance]:
        """Track the pods in `bindings`, and deselected pods while they still have the adapter."""
        key = meta.key
        inherited = self._list_inherited_holders(key)
        instances = self._instances.setdefault(key, {})
        draining = set(self._stored.get_status(key).draining_pods)
        for address in {*bindings, *inherited} - instances.keys():
            instances[address] = self._acquire_instance(key, address, spec.adapter_name)
        contested = {
            e
            for r, other in self._list_same_name_adapters(meta, spec)
            for e in self._get_selected_endpoints(r.key, other)
        }
        unready_addresses = (
            self._get_server_bindings(key, spec, include_unready=True).keys() - bindings.keys()
        )
        states = {}
        for address, instance in sorted(instances.items()):
            endpoint, binding = address[0], bindings.get(address)
            state = instance.get_pod_state(
                spec, meta.generation, binding, was_draining=endpoint.pod.name in draining
            )
            pod = self._pods.get(endpoint.pod)
            is_in_use = state.is_loaded or state.is_unknown or state.active_action
            if binding or (
                pod
                and (pod.uid, pod.ip) == (endpoint.uid, endpoint.host)
                and pod.restart_count == endpoint.restart_count
                and endpoint not in contested
                and (address in bindings or is_in_use)
            ):
                if address not in unready_addresses:  # An unready pod keeps its adapter.
                    states[state] = instance
            else:
                self._release_instance(key, address, instances.pop(address))
        return states

    def _start_actions(
        self,
        context: ReconcileContext,
        spec: ModelAdapterSpec,
        pods: Mapping[AdapterPodState, AdapterInstance],
        actions: Mapping[AdapterPodState, AdapterAction],
    ) -> float:
        """Start `actions`. Return the seconds until the backoff of another instance ends."""
        key, requeue_after = context.meta.key, math.inf
        for pod, instance in pods.items():
            if action := actions.get(pod):
                drain = partial(
                    self._stored.wait_until_drained, key, pod.name, self._options.propagation_delay
                )
                instance.task = self._manager.start_task(instance.execute_action(spec, drain))
                instance.active_action = action
                instance.task.add_done_callback(lambda _: self._controller.enqueue_key(key))
            elif not pod.is_backoff_over:
                requeue_after = min(requeue_after, instance.backoff_remaining)
        return requeue_after

    def _acquire_instance(self, key: Key, address: EngineAddress, name: str) -> AdapterInstance:
        if address not in self._engines:
            engine = AdapterEngineClient(*address, self._options, self._controller.enqueue_key)
            self._engines[address] = engine, self._manager.start_task(engine.run_poll_loop())
        engine, _ = self._engines[address]
        engine.subscribers[key] = name
        return AdapterInstance(engine, self._options)

    def _release_instance(
        self, key: Key, address: EngineAddress, instance: AdapterInstance
    ) -> None:
        if instance.task:
            instance.task.cancel()
        del instance.engine.subscribers[key]
        if not instance.engine.subscribers:
            self._engines.pop(address)[1].cancel()

    def _is_pod_ready(self, instance: AdapterInstance) -> bool:
        pod = self._pods.get(instance.engine.endpoint.pod)
        return pod is not None and pod.routable

    def _on_adapter_change(self, key: Key, _old: Adapter | None, new: Adapter | None) -> None:
        """Release a deleted adapter now. By the next reconcile, a new object may have its key."""
        if new is None:
            for address, instance in self._instances.pop(key, {}).items():
                self._release_instance(key, address, instance)

    def _on_server_change(self, key: Key, _: object, new: Resource[ModelServerSpec] | None) -> None:
        self._selectors.put(
            key, new.spec.workload_selector.match_labels if new and new.spec else {}
        )

    def _list_affected_keys(self, key: Key, pod: Pod) -> list[Key]:
        servers = self._selectors.find_matching_owners(key.namespace, pod.labels)
        return self._list_same_name_keys(
            adapter for server in servers for adapter in self._by_server[server]
        )

    def _list_same_name_keys(self, adapters: Iterable[Adapter]) -> list[Key]:
        """Return the keys of `adapters`, and of those with the same name, which may conflict."""
        names = {(a.meta.key.namespace, a.spec.adapter_name) for a in adapters if a.spec}
        return [adapter.meta.key for name in names for adapter in self._by_name[name]]


def _parse_running_pod(document: Json) -> Pod | None:
    pod = Pod.from_document(document)
    return pod if pod.ip and pod.phase == "Running" and not pod.terminating else None
