"""Objects stored by the first release of this controller, and by Kthena 1.1."""

from pathlib import Path

import yaml

from datastore.workloads.serving import MODEL_SERVING
from testkit.cluster import get_condition
from testkit.controller import run_controllers
from testkit.kubelet import Kubelet, count_ready_pods
from testkit.servings import build_model_serving, build_role, get_pod_uids, wait_until_available
from testkit.statefulset import wait_until_rolled_out

RECORDED = Path(__file__).parent / "recorded/first-release.yaml"


async def create_recorded_objects(cluster):
    """Create the recorded objects, with owner references to the new UIDs."""
    uids = {}
    for document in yaml.safe_load_all(RECORDED.read_text()):
        metadata, status = document["metadata"], document.pop("status", None)
        for reference in metadata.get("ownerReferences", ()):
            reference["uid"] = uids[reference["uid"]]
        recorded_uid = metadata.pop("uid", None)
        stored = await cluster.create(document)
        if status:
            # Newer fields must have no CRD default, which an older controller would reject.
            assert stored["spec"] == document["spec"]
            uids[recorded_uid] = stored["metadata"]["uid"]
            patch = {"status": status | {"observedGeneration": 1}}
            await cluster.patch(document["kind"], metadata["name"], patch, subresource="status")


async def test_pods_and_revisions_of_first_release_are_adopted_without_restart(cluster):
    await create_recorded_objects(cluster)
    uids_before, recorded = (
        await get_pod_uids(cluster),
        (await cluster.get("ModelServing", "llm"))["status"],
    )
    async with Kubelet(cluster) as kubelet:
        await kubelet.wait_until(
            lambda pods: count_ready_pods(pods) == 6
        )  # The set's gates are closed.
        async with run_controllers(cluster):
            status = (await wait_until_available(cluster))["status"]
            assert (await wait_until_rolled_out(cluster))["updateRevision"] == "web-e8fee9d3a2"
            for name in ("currentRevision", "updateRevision", "updatedReplicas"):
                assert status[name] == recorded[name]
            assert await get_pod_uids(cluster) == uids_before
            writes = await cluster.list_writes("pods", "services", "persistentvolumeclaims")
            for write in writes:
                [(section, patch)] = write["requestObject"].items()
                assert (section, patch["labels"]) == ("metadata", {})
                assert list(patch["annotations"]) == ["inferlane/role-hashes"]
            numbers = {
                r["metadata"]["name"]: r["revision"]
                for r in await cluster.list("ControllerRevision")
            }
            assert [numbers[f"llm-{status[f'{n}Revision']}"] for n in ("current", "update")] == [
                1,
                2,
            ]
            assert len(numbers) == 4

            # The rollout resumes.
            rolling = {"rollingUpdateConfiguration": {"partition": 0}}
            await cluster.patch("ModelServing", "llm", {"spec": {"rolloutStrategy": rolling}})
            await wait_until_available(cluster)
            uids_after = await get_pod_uids(cluster)
    assert {name[:5] for name in uids_before if uids_before[name] != uids_after[name]} == {"llm-0"}


async def test_model_serving_with_kthena_1_1_defaults_runs(cluster):
    stored = build_model_serving(
        build_role("prefill", workers=1, maxUnavailable=1, maxSurge=0),
        build_role("decode", maxUnavailable=1),
        schedulerName="volcano",
        recoveryPolicy="RoleRecreate",
        revisionHistoryLimit=10,
        plugins=[{"name": "headless-service", "type": "BuiltIn"}],
        template={"restartGracePeriodSeconds": 0},
        rolling={"maxUnavailable": 1},
        strategy={"type": "RoleRollingUpdate", "updateMethod": "Recreate"},
    )
    assert MODEL_SERVING.find_admission_problems(stored) == ()
    async with Kubelet(cluster), run_controllers(cluster):
        await cluster.apply(stored)
        assert not get_condition(await wait_until_available(cluster), "FieldsIgnored")
    worker = (await cluster.get("Pod", "llm-0-prefill-0-1"))["spec"]
    assert await cluster.get("Service", worker["subdomain"])
