"""Ownership of a name is recorded on a real API server, so every replica agrees on it."""

import asyncio
from contextlib import asynccontextmanager

from prometheus_client import CollectorRegistry

from controller.kube.client import KubeClient
from controller.metrics import ControllerMetrics
from controller.routing.cluster import ClusterSource
from controller.routing.table import RoutingTable
from datastore.store import Store
from testkit.cluster import Cluster, get_condition
from testkit.manifests import build_model_route


@asynccontextmanager
async def run_replica(cluster):
    store, metrics = Store(), ControllerMetrics(CollectorRegistry())
    async with KubeClient.connect(cluster.kubeconfig) as client:
        source = ClusterSource(client, RoutingTable(store, metrics), metrics)
        task = asyncio.create_task(source.run())
        try:
            await asyncio.wait_for(source.synced.wait(), 30)
            yield store
        finally:
            task.cancel()
            await asyncio.wait([task])


async def test_older_route_that_adds_a_name_while_no_router_runs_does_not_take_it(
    cluster, monkeypatch
):
    monkeypatch.setenv("POD_NAMESPACE", cluster.namespace)
    async with Cluster.open(cluster.plane) as second:
        # If both routes are created in one second, the namespace's name decides which is older.
        older, owner = sorted((cluster, second), key=lambda tenant: tenant.namespace)
        try:
            await older.apply(build_model_route("chat"))
            await owner.apply(build_model_route("base", loraAdapters=["sql"]))
            async with run_replica(cluster):
                await older.wait_for_condition("ModelRoute", "chat", "Accepted")
                stored = await owner.wait_for_condition("ModelRoute", "base", "Accepted")

            await older.apply(build_model_route("chat", loraAdapters=["sql"]))

            async with run_replica(cluster) as leader, run_replica(cluster) as follower:
                for store in leader, follower:
                    assert [route.meta.key.name for route in store.get_routes("sql")] == ["base"]
                rejected = await older.wait_for_condition(
                    "ModelRoute", "chat", "Ready", "False", "NameConflict"
                )
                assert f"{owner.namespace}/base" in get_condition(rejected, "Ready")["message"]
                assert rejected["status"]["ownedNames"] == [{"name": "chat"}]
                assert stored["status"]["ownedNames"] == [{"name": "base"}, {"name": "sql"}]
                assert await owner.get("ModelRoute", "base") == stored

                await owner.delete("ModelRoute", "base")
                await older.wait_for(
                    "ModelRoute",
                    "chat",
                    lambda route: {"name": "sql"} in route["status"]["ownedNames"],
                )
        finally:
            await second.clear()
