"""etcd is restored from a backup, under a running router and a running controller."""

import asyncio

from datastore.crd import build_crd
from datastore.kinds import KINDS
from testkit.controller import create_controller_spawner
from testkit.manifests import build_model_route
from testkit.servings import build_model_serving, get_pod_uids
from testkit.wait import wait_until


async def test_router_and_controller_recover_from_etcd_restore(
    bare_cluster, routers, background, tmp_path
):
    cluster, plane = bare_cluster, bare_cluster.plane
    await cluster.install_crds(*map(build_crd, KINDS))
    await cluster.apply(build_model_route("kept"), build_model_serving(replicas=0))
    await asyncio.to_thread(plane.back_up)
    spawn_controller = await create_controller_spawner(cluster, background, tmp_path)
    router, _ = await asyncio.gather(
        routers.spawn("serve", f"--kubeconfig={cluster.kubeconfig}"),
        spawn_controller("--leader-elect=false"),
    )

    async def wait_for_routes(*names):
        async def probe_routes():
            return {
                name: (await router.send_chat(name)).status != 404
                for name in ("kept", "lost", "new")
            }

        async def has_expected_routes():
            return {name for name, exists in (await probe_routes()).items() if exists} == set(names)

        await wait_until(has_expected_routes, timeout=60)

    async def wait_for_pod_count(count):
        async def has_count():
            return len(await get_pod_uids(cluster)) == count

        await wait_until(has_count, timeout=60)

    for index in range(200):  # More than the restored cluster will write during this test.
        await cluster.patch(
            "Namespace", cluster.namespace, {"metadata": {"labels": {"n": str(index)}}}
        )
    await cluster.delete("ModelRoute", "kept")
    await cluster.apply(build_model_route("lost"), build_model_serving(replicas=1))
    await wait_for_routes("lost")
    await wait_for_pod_count(1)

    await asyncio.to_thread(plane.restore)
    await cluster.apply(build_model_route("new"), build_model_serving(replicas=2))
    await wait_for_routes("kept", "new")
    await wait_for_pod_count(2)
