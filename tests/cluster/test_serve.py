"""`inferlane serve` as a subprocess on a real API server."""

import asyncio
import json
import signal

from controller.routing.cluster import LEASE_NAME
from datastore.crd import render_crd_yaml
from datastore.kinds import KINDS
from testkit.manifests import build_model_route, build_model_server, start_pod
from testkit.tcp_proxy import TcpProxy
from testkit.wait import wait_until

DEMO = {"app": "demo"}


async def test_router_starts_without_crds_and_serves_through_api_server_outage(
    bare_cluster, background, engines, routers
):
    cluster, plane = bare_cluster, bare_cluster.plane
    kept, deleted = await engines.start_pods(2)
    proxy = await background.enter_manager(TcpProxy(plane.port))
    kubeconfig = cluster.write_kubeconfig(proxy=proxy)
    router = await routers.spawn("serve", "--kubeconfig", kubeconfig, ready=False)

    # Without CRDs it logs the remedy, and needs no restart once they are installed.
    await router.wait_for_log(
        r"modelroutes\.networking\S+ its CRD is not installed.*inferlane crds"
    )
    assert (await router.get("/readyz")).status == 503
    crds = "\n---\n".join(map(render_crd_yaml, KINDS))
    await cluster.run_kubectl("apply", "--server-side", "-f", "-", input=crds)
    await cluster.run_kubectl("wait", "--for=condition=Established", "crds", "--all")
    objects = [build_model_route("demo"), build_model_server("demo", port=kept.port)]
    await cluster.run_kubectl("apply", "-f", "-", input="\n".join(map(json.dumps, objects)))
    await start_pod(cluster, "deleted", DEMO, deleted.host)
    await cluster.run_kubectl("wait", "--for=condition=Ready", "modelroute/demo", "--timeout=60s")
    assert (await router.send_chat()).status == 200
    row = (await cluster.run_kubectl("get", "modelserver/demo", "--no-headers")).stdout.split()
    assert row[:5] == ["demo", "True", "1", "1", "PodsReady"]

    # A pod is deleted while the watch is cut, and an API server restart loses that event.
    proxy.abort_connections()
    await start_pod(cluster, "kept", DEMO, kept.host)
    await cluster.delete("Pod", "deleted")
    await cluster.apply(build_model_server("moves-the-version-on"))
    plane.kill_apiserver()
    restart = asyncio.create_task(asyncio.to_thread(plane.start_apiserver))
    age = await router.get_metric("inferlane_watch_age_seconds", resource="pods")
    lists = await router.get_metric("inferlane_watch_lists_total", resource="pods")
    while not restart.done():
        assert (await router.send_chat()).status == (await router.get("/readyz")).status == 200
        await asyncio.wait([restart], timeout=0.1)
    await restart
    assert await router.get_metric("inferlane_watch_age_seconds", resource="pods") > age
    proxy.clear_faults()

    async def has_relisted():
        return await router.get_metric("inferlane_watch_lists_total", resource="pods") > lists

    await wait_until(has_relisted)
    served = len(deleted.requests)
    burst = await asyncio.gather(*(router.send_chat(content=str(n)) for n in range(20)))
    assert {response.status for response in burst} == {200}
    assert (len(deleted.requests), len(kept.requests)) == (served, 20)
    assert await router.get_metric("inferlane_watch_errors_total", resource="pods", code="0") >= 1
    assert "Traceback" not in router.stderr


async def test_idle_replicas_write_nothing_and_standby_replaces_killed_leader(
    cluster, engines, routers
):
    async def get_holder():
        return (await cluster.get("Lease", LEASE_NAME))["spec"]["holderIdentity"]

    engine = await engines.start()
    await cluster.apply(build_model_route("demo"), build_model_server("demo", port=engine.port))
    await start_pod(cluster, "first", DEMO)
    command = ("serve", "--kubeconfig", cluster.kubeconfig, "--namespace", cluster.namespace)
    replicas = await asyncio.gather(routers.spawn(*command), routers.spawn(*command))
    route = await cluster.wait_for_condition("ModelRoute", "demo", "Ready")
    await cluster.wait_for_condition("ModelServer", "demo", "Ready")

    renewals = len(await cluster.list_writes("leases"))

    async def has_renewed():
        return len(await cluster.list_writes("leases")) > renewals

    await wait_until(has_renewed)
    assert len(await cluster.list_writes()) == 2
    assert [(await replica.send_chat()).status for replica in replicas] == [200, 200]

    [leader] = [replica for replica in replicas if await replica.get_metric("inferlane_leader")]
    [standby] = [replica for replica in replicas if replica is not leader]
    killed = await get_holder()
    await leader.stop()
    # Shorten the wait for its Lease to expire.
    await cluster.patch("Lease", LEASE_NAME, {"spec": {"leaseDurationSeconds": 1}})
    await start_pod(cluster, "second", DEMO, ready=False)
    await cluster.wait_for_condition("ModelServer", "demo", "AllPodsReady", "False", "PodsNotReady")
    assert await get_holder() not in (killed, "")
    assert await cluster.get("ModelRoute", "demo") == route
    assert len(await cluster.list_writes("modelroutes/status")) == 1

    assert await standby.stop(signal.SIGINT) == 0
    assert await get_holder() == ""
