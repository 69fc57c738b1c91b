"""Taking over the objects of Kthena's controller, with its hashes and template serialization."""

import pytest

from controller.kube.client import KubeClient
from controller.workloads.rollouts import ROLLOUT_KINDS, RolloutClient
from datastore.meta import Key
from testkit.cluster import build_rbac_rule
from testkit.controller import run_controllers
from testkit.servings import (
    LABEL,
    build_model_serving,
    build_pod_template,
    build_role,
    get_pod_uids,
    wait_until_available,
)

WRITTEN = {"resources": {"limits": {"cpu": 0.5}}, "ports": [{"containerPort": 8000}], "tty": False}
SERIALIZED = {
    "resources": {"limits": {"cpu": "500m"}},
    "ports": [{"containerPort": 8000, "protocol": "TCP"}],
}


def build_serving(by_role, image="engine:1"):
    decode = build_role(entryTemplate=build_pod_template(image, **WRITTEN), workers=1)
    return build_model_serving(decode, replicas=3, by_role=by_role)


async def create_kthena_children(cluster, owner, revisions):
    """Create a group at each of `revisions`. Only `7d9f8b6c5` has a ControllerRevision."""
    reference = {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": "llm",
        "uid": owner["metadata"]["uid"],
        "controller": True,
    }

    async def create(api_version, kind, name, labels, **body):
        labels = {LABEL + key: value for key, value in {"name": "llm", **labels}.items()}
        metadata = {"name": name, "labels": labels, "ownerReferences": [reference]}
        await cluster.create({"apiVersion": api_version, "kind": kind, "metadata": metadata} | body)

    entry, worker = build_pod_template(**SERIALIZED), build_pod_template(resources={})
    recorded = build_role(replicas=7, workers=1, entryTemplate=entry, workerTemplate=worker)
    data = {"data": [recorded | {"maxUnavailable": 1}]}
    labels = {"revision": "7d9f8b6c5"}
    await create("apps/v1", "ControllerRevision", "llm-7d9f8b6c5", labels, revision=1, data=data)
    for group, revision in enumerate(revisions):
        identity = {"group-name": f"llm-{group}", "role": "decode", "role-id": "decode-0"}
        hashes = {"revision": revision, "role-template-hash": f"go{revision}"}
        await create("v1", "Pod", f"llm-{group}-decode-0-0", identity | hashes, **entry)
        await create("v1", "Pod", f"llm-{group}-decode-0-1", identity | hashes, **worker)
        await create(
            "v1", "Service", f"llm-{group}-decode-0-0", identity, spec={"clusterIP": "None"}
        )


@pytest.mark.parametrize("by_role", [False, True])
async def test_no_pod_restarts_until_template_changes(cluster, kubelet, by_role):
    owner = await cluster.apply(build_serving(by_role))
    await create_kthena_children(cluster, owner, ["7d9f8b6c5", "5c4unsaved", "7d9f8b6c5"])
    uids_before = await get_pod_uids(cluster)
    async with run_controllers(cluster):
        status = (await wait_until_available(cluster))["status"]
        assert (status["updateRevision"], status["updatedReplicas"]) == ("7d9f8b6c5", 3)
        assert await get_pod_uids(cluster) == uids_before
        changes = await cluster.list_writes("pods", "services", "controllerrevisions")
        assert {write["verb"] for write in changes} <= {"patch"}

        await cluster.apply(build_serving(by_role, "engine:2"))
        await wait_until_available(cluster)
        uids_after = await get_pod_uids(cluster)
    kept = [name for name in uids_before if uids_before[name] == uids_after[name]]
    assert kept == ["llm-1-decode-0-0", "llm-1-decode-0-1"]
    key = Key(cluster.namespace, "llm")
    token = await cluster.create_token("no-pods", build_rbac_rule("*", "modelservings"))
    for kubeconfig, suffix in (
        (cluster.kubeconfig, "rolled out"),
        (cluster.write_kubeconfig(token), "rolled out. 3 of 3 groups are ready"),
    ):
        async with KubeClient.connect(kubeconfig) as client:
            _, line = await RolloutClient(client, ROLLOUT_KINDS[0], key).fetch_status()
        assert line.endswith(
            f"{suffix}. Never updated, as their revision is unknown: llm-1-decode-0-0"
        )


@pytest.mark.parametrize(("observed", "is_updated"), [(2, True), (1, False)])
async def test_unrecorded_revision_is_resolved_by_status_of_current_generation(
    cluster, kubelet, observed, is_updated
):
    await cluster.apply(build_serving(by_role=True))
    owner = await cluster.apply(build_serving(by_role=True, image="engine:2"))
    await create_kthena_children(cluster, owner, ["5c4unsaved"] * 3)
    status = {"observedGeneration": observed, "updateRevision": "5c4unsaved"}
    await cluster.patch("ModelServing", "llm", {"status": status}, subresource="status")
    uids_before = await get_pod_uids(cluster)
    async with run_controllers(cluster):
        await wait_until_available(cluster)
        assert await get_pod_uids(cluster) == uids_before
        await cluster.apply(build_serving(by_role=True, image="engine:3"))
        await wait_until_available(cluster)
        uids_after = await get_pod_uids(cluster)
    assert {uids_before[name] != uids_after[name] for name in uids_before} == {is_updated}
