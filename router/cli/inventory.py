"""Adapts the routing table for `router.debug`, which must not import `controller`."""

from collections.abc import Callable, Sequence
from typing import Any

from controller.routing.cluster import ClusterSource
from controller.routing.table import RoutingTable
from datastore.kind import Kind, Resource
from datastore.meta import Key
from datastore.spec import Spec
from router.debug.views import Readiness


class TableInventory:
    def __init__(
        self,
        table: RoutingTable,
        list_problems: Callable[[], list[str]],
        cluster: ClusterSource | None,
    ) -> None:
        self.kinds: Sequence[Kind[Any]] = [
            controller.kind for controller in table.controllers.values()
        ]
        self._table = table
        self._list_problems = list_problems
        self._cluster = cluster

    @property
    def problems(self) -> list[str]:
        return self._list_problems()

    @property
    def has_peers(self) -> bool:
        return self._cluster is not None and self._cluster.has_peers

    def list_resources[S: Spec](self, kind: Kind[S]) -> Sequence[Resource[S]]:
        return sorted(
            self._table.get_objects(kind).values(), key=lambda resource: resource.meta.key
        )

    def get_readiness[S: Spec](self, kind: Kind[S], key: Key) -> Readiness:
        report = self._table.controllers[kind.name].reports.get(key)
        if report and (
            condition := report.status.get_condition(self._table.readiness_conditions[kind.name])
        ):
            return Readiness(
                ready=bool(condition.status), reason=condition.reason, message=condition.message
            )
        if self._table.get_objects(kind).get(key) is None:
            return Readiness(ready=False, reason="NotFound", message="It does not exist")
        return Readiness(ready=False, reason="Loading", message="It has not been reconciled yet")
