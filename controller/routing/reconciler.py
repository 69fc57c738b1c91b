"""The base class and the inputs of the routing reconcilers.

A reconcile updates its object in the store without awaiting, and before its status is reported.
"""

import logging
from collections import defaultdict
from collections.abc import Collection
from typing import Any, override

from controller.kube.resources import PODS, SECRETS
from controller.routing.gateway.shared import GatewayApi, GatewayOptions
from controller.routing.secret_access import SecretAccess
from controller.routing.static import StaticEndpoints
from controller.runtime.conditions import Condition, Status, format_truncated_list
from controller.runtime.controller import (
    Controller,
    ReconcileContext,
    Reconciler,
    ReconcileRequest,
    Result,
)
from controller.runtime.workqueue import WorkQueue
from datastore.cache import Cache
from datastore.kind import Kind, Resource
from datastore.meta import Key, Meta
from datastore.pod import Pod
from datastore.secret import Secret
from datastore.spec import Problem, Spec
from datastore.store import Store

log = logging.getLogger(__name__)


class RoutingInputs:
    """A source calls `put(key, value or None)` on these caches."""

    def __init__(
        self, store: Store, static: StaticEndpoints, gateways: GatewayOptions | None
    ) -> None:
        self.store = store
        self.static = static
        self.caches: defaultdict[str, Cache[Any]] = defaultdict(Cache, {PODS.kind: store.pods})
        """By kind name."""
        self.pods = store.pods
        self.secrets: Cache[Secret] = self.caches[SECRETS.kind]
        self.secret_access = SecretAccess()
        self.own_pods: Cache[tuple[Pod, ...]] = Cache()
        """By server key: pods that belong only to that server, regardless of their labels."""
        self.gateway_api = GatewayApi(gateways, store, self.caches) if gateways else None

    def get_objects[S: Spec](self, kind: Kind[S]) -> Cache[Resource[S]]:
        return self.caches[kind.name]


class RoutingReconciler[S: Spec](Reconciler[Resource[S]]):
    def __init__(
        self, kind: Kind[S], inputs: RoutingInputs, queue: WorkQueue[ReconcileRequest]
    ) -> None:
        self.inputs = inputs
        self.store = inputs.store
        self.controller = Controller(kind, inputs.get_objects(kind), self, queue)
        self._warnings: dict[Key, set[str]] = {}
        self.set_up_watches()

    def set_up_watches(self) -> None:
        """Register additional watches and indexes."""

    def apply(self, meta: Meta, spec: S) -> Status:
        """Update the store from a valid object, and return its status."""
        raise NotImplementedError

    def build_invalid_status(self, problems: tuple[Problem, ...]) -> Status:
        return Status((build_invalid_spec_condition(self.readiness_condition, problems),))

    @override
    def on_removed(self, key: Key) -> None:
        """Remove a deleted or invalid object from the store."""
        self.store.get_objects(self.controller.kind).put(key, None)
        self.log_warnings(key, ())

    def log_warnings(self, key: Key, messages: Collection[str]) -> None:
        """Log each of `messages` that the last call for this object lacked.

        Unlike an Event, this reaches the log of every replica, with or without a cluster.
        """
        for message in sorted(set(messages) - self._warnings.pop(key, set())):
            log.warning("%s %s: %s", self.controller.kind.name, key, message)
        if messages:
            self._warnings[key] = set(messages)

    @override
    async def reconcile(self, resource: Resource[S], context: ReconcileContext) -> Result:
        return Result(self.apply_resource(resource))

    def apply_resource(self, resource: Resource[S]) -> Status:
        if resource.spec is not None:
            return self.apply(resource.meta, resource.spec)
        self.on_removed(resource.meta.key)
        return self.build_invalid_status(resource.problems)


def build_invalid_spec_condition(type: str, problems: tuple[Problem, ...]) -> Condition:
    message = format_truncated_list([str(problem) for problem in problems], "; ")
    return Condition(type, False, "InvalidSpec", message)
