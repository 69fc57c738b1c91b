"""Feeds the routing table from an API server. The leader writes statuses and Events."""

import asyncio
import os
from collections.abc import Collection
from functools import partial
from typing import Any

from controller.kube.client import KubeClient
from controller.kube.informer import WATCH_IDLE_TIMEOUT, Informer
from controller.kube.resources import SECRETS
from controller.metrics import ControllerMetrics
from controller.routing.gateway.defaults import create_defaults
from controller.routing.kinds import RoutedKind
from controller.routing.table import RoutingTable
from controller.runtime.election import LEASE_DURATION, LeaderElector
from controller.runtime.events import EventRecorder
from controller.runtime.manager import Runnable
from datastore.engine_access import ALL_NAMESPACES
from datastore.meta import Key

LEASE_NAME = "inferlane-router"


class ClusterSource:
    """`synced` is set once the store reflects the initial list of every kind."""

    def __init__(
        self,
        client: KubeClient,
        table: RoutingTable,
        metrics: ControllerMetrics,
        *,
        namespace: str | None = None,
        secret_namespaces: Collection[str] = (ALL_NAMESPACES,),
        allow_local_endpoints: bool = False,
        lease_duration: float = LEASE_DURATION,
        watch_idle_timeout: float = WATCH_IDLE_TIMEOUT,
        release_lease: asyncio.Event | None = None,
    ) -> None:
        """Setting `release_lease` releases the Lease, while the table continues to be updated."""
        self._release_lease = release_lease or asyncio.Event()
        self.synced = asyncio.Event()
        own_namespace = os.environ.get("POD_NAMESPACE") or "default"
        self._own_pod = Key(own_namespace, os.environ.get("HOSTNAME", ""))
        # Routers that watch the same objects must share a Lease, and others must not.
        lease = Key(namespace or own_namespace, LEASE_NAME)
        self.election = LeaderElector(client, lease, metrics, lease_duration=lease_duration)
        self._table = table
        table.static.allow_local = allow_local_endpoints
        secret_access = table.secret_access
        secret_access.namespaces = secret_namespaces
        events = EventRecorder(client)
        self._informers: list[tuple[Informer[Any], RoutedKind]] = []
        self._leader_runnables: list[Runnable] = [events.run]

        def add_informer(routed: RoutedKind, scope: str | None) -> Informer[Any]:
            name = routed.watch_name or str(routed.resource)
            informer = Informer(
                client,
                routed.resource,
                routed.parse,
                metrics,
                namespace=scope,
                labels=routed.labels,
                fields=routed.fields,
                optional=routed.optional,
                watch_idle_timeout=watch_idle_timeout,
                name=name if scope == namespace else f"{name} in {scope}",
            )
            cache = table.caches[routed.name]
            informer.on_change(lambda key, _old, new: cache.put(key, new))
            self._informers.append((informer, routed))
            if controller := table.controllers.get(routed.name):
                self._leader_runnables.append(
                    controller.enable_writes(client, informer, events, metrics).run
                )
            return informer

        for routed in table.kinds.values():
            if routed.resource != SECRETS:
                add_informer(routed, namespace)
                continue
            for scope in secret_access.list_watch_scopes(namespace):
                set_forbidden = partial(secret_access.set_forbidden, routed.name, scope)
                add_informer(routed, scope).on_forbidden(set_forbidden)
        if table.gateway_api:
            self._leader_runnables.append(partial(create_defaults, client, table.gateway_api))

    @property
    def problems(self) -> list[str]:
        """The reasons that the store is incomplete or stale, each with its remedy."""
        return [
            informer.problem
            for informer, routed in self._informers
            if informer.problem and not routed.advisory
        ]

    @property
    def has_peers(self) -> bool:
        """True if another router holds the Lease, or another ready pod has this pod's labels."""
        pods = self._table.store.pods
        own_pod = pods.get(self._own_pod)
        same_label_pods = (
            pods.list_matching(own_pod.key.namespace, own_pod.labels) if own_pod else []
        )
        return self.election.has_other_leader or any(
            pod.routable and pod is not own_pod for pod in same_label_pods
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for informer, _ in self._informers:
                group.create_task(informer.run())
            # Reconciling before all kinds have synced would report missing pods and servers.
            for informer, _ in self._informers:
                await informer.synced.wait()
            group.create_task(self._table.run())
            await self._table.wait_until_loaded()
            self.synced.set()
            election_task = group.create_task(self.election.run(*self._leader_runnables))
            await self._release_lease.wait()
            election_task.cancel()
