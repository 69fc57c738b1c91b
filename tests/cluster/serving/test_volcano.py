"""PodGroups, while Volcano's CRD is installed, changed and removed under a running controller."""

import pytest

from testkit.cluster import build_rbac_rule
from testkit.controller import run_controllers
from testkit.servings import (
    build_model_serving,
    build_pod_group_crd,
    build_role,
    get_pod_uids,
    wait_until_available,
    wait_until_unavailable,
)

GROUP = "scheduling.k8s.io/group-name"
QUEUE = "scheduling.volcano.sh/queue-name"

pytestmark = pytest.mark.usefixtures("kubelet")


@pytest.fixture(autouse=True)
async def remove_pod_group_crd(cluster):
    yield
    if await cluster.get("CustomResourceDefinition", "podgroups.scheduling.volcano.sh"):
        await cluster.clear()
        await cluster.remove_crd("PodGroup")


async def wait_for_pod_group(cluster, predicate=lambda spec: True):
    document = await cluster.wait_for(
        "PodGroup", "llm-0", lambda document: document and predicate(document["spec"])
    )
    return document["metadata"]["uid"], document["spec"]


async def test_crd_installation_upgrade_and_removal_restart_no_pod(cluster, controllers):
    await cluster.apply(build_model_serving(build_role(replicas=2)))
    await wait_until_available(cluster)
    uids_before = await get_pod_uids(cluster)
    metadata = (await cluster.get("Pod", "llm-0-decode-0-0"))["metadata"]
    assert list(metadata["annotations"]) == ["inferlane/role-hashes"]

    await cluster.install_crds(build_pod_group_crd(subgroups=False))
    assert (await wait_for_pod_group(cluster))[1] == {"minMember": 2, "queue": "default"}
    await cluster.wait_for(
        "Pod", "llm-0-decode-1-0", lambda pod: GROUP in pod["metadata"].get("annotations", {})
    )
    await cluster.install_crds(build_pod_group_crd())
    await wait_for_pod_group(cluster, lambda spec: "subGroupPolicy" in spec)

    await cluster.remove_crd("PodGroup")
    await cluster.apply(build_model_serving(build_role(replicas=3)))
    await wait_until_available(cluster)
    assert uids_before.items() < (await get_pod_uids(cluster)).items()


async def test_topology_and_queue_edits_update_pod_group_and_restart_no_pod(cluster):
    def build_serving(role_policy=None, group_policy=None):
        topology = {"networkTopology": {"groupPolicy": group_policy}} if group_policy else {}
        return build_model_serving(
            build_role(**{"networkTopology": role_policy} if role_policy else {}), template=topology
        )

    await cluster.install_crds(build_pod_group_crd())
    async with run_controllers(cluster):
        await cluster.apply(build_serving({"highestTierAllowed": 1}, {"highestTierAllowed": 2}))
        await wait_until_available(cluster)
        uids_before, (uid, spec) = await get_pod_uids(cluster), await wait_for_pod_group(cluster)
        assert spec["subGroupPolicy"][0]["networkTopology"]["highestTierAllowed"] == 1

        await cluster.apply(build_serving({"mode": "soft"}, {"highestTierName": "spine"}))
        spine = {"mode": "hard", "highestTierName": "spine"}
        _, spec = await wait_for_pod_group(cluster, lambda spec: spec["networkTopology"] == spine)
        assert spec["subGroupPolicy"][0]["networkTopology"] == {"mode": "soft"}
        await cluster.apply(build_serving())
        _, spec = await wait_for_pod_group(cluster, lambda spec: "networkTopology" not in spec)
        assert "networkTopology" not in spec["subGroupPolicy"][0]
        for queue in ("gold", None):
            await cluster.patch(
                "ModelServing", "llm", {"metadata": {"annotations": {QUEUE: queue}}}
            )
            await wait_for_pod_group(
                cluster, lambda spec, q=queue: spec["queue"] == (q or "default")
            )

        assert (await wait_for_pod_group(cluster))[0] == uid
        await cluster.delete("PodGroup", "llm-0")
        await wait_for_pod_group(cluster)
    assert await get_pod_uids(cluster) == uids_before
    writes = [
        (w["verb"], w["objectRef"]["resource"])
        for w in await cluster.list_writes("podgroups", "pods")
    ]
    assert writes[:6] == [
        ("create", "podgroups"),
        ("create", "pods"),
        *[("patch", "podgroups")] * 4,
    ]
    assert writes[6:] == [("create", "podgroups")]


async def test_queue_set_by_volcano_is_kept(cluster):
    await cluster.install_crds(build_pod_group_crd())
    async with run_controllers(cluster):
        await cluster.apply(build_model_serving())
        await wait_until_available(cluster)
        await cluster.patch("PodGroup", "llm-0", {"spec": {"queue": "team", "minMember": 9}})
        assert (await wait_for_pod_group(cluster, lambda spec: spec["minMember"] == 1))[1][
            "queue"
        ] == "team"


async def test_missing_crd_permission_blocks_only_volcano_servings(cluster):
    token = await cluster.create_token("narrow", build_rbac_rule("*", "*"))
    async with run_controllers(cluster, cluster.write_kubeconfig(token)):
        await cluster.apply(
            build_model_serving(), build_model_serving(name="plain", schedulerName="other")
        )
        await wait_until_available(cluster, "plain")
        assert "customresourcedefinitions" in await wait_until_unavailable(
            cluster, "WaitingForVolcano"
        )
    assert list(await get_pod_uids(cluster)) == ["plain-0-decode-0-0"]
