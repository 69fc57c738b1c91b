"""During a role rollout of the sample, a real router pairs the controller's pods."""

import asyncio
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

from datastore.pod import ROLE_HASHES_ANNOTATION
from testkit.manifests import build_pod_status
from testkit.serving_cluster import ServingCluster
from testkit.servings import LABEL

SAMPLE = Path(__file__).parents[4] / "config/samples/model-serving.yaml"
SERVING, SERVER, ROUTE = yaml.safe_load_all(SAMPLE.read_text())
REQUEST_COUNT = 60


def build_serving(versions, update_method="Recreate"):
    """Return the sample with the image tags `versions` for its prefill and decode roles."""
    serving = deepcopy(SERVING)
    serving["spec"]["rolloutStrategy"]["updateMethod"] = update_method
    for role, version in zip(serving["spec"]["template"]["roles"], versions, strict=True):
        role["entryTemplate"] = deepcopy(role["entryTemplate"])  # The sample uses a YAML alias.
        role["entryTemplate"]["spec"]["containers"][0]["image"] = f"engine:{version}"
    return serving


def roll_first_replicas(cluster, serving):
    """Apply `serving`, and stop when the first replica of each changed role is updated."""
    cluster.apply_workload(serving)
    for _ in range(2):
        cluster.reconcile()
        cluster.sync_pods()
    # The partition freezes the rollout, so that the controller's other writes can converge.
    for role in serving["spec"]["template"]["roles"]:
        role["partition"] = role["replicas"] - 1
    cluster.apply_workload(serving)
    cluster.converge()


def remove_role_hashes(cluster):
    for name in cluster.pods:
        cluster.patch_object(
            "Pod", name, {"metadata": {"annotations": {ROLE_HASHES_ANNOTATION: None}}}
        )


@pytest.fixture
def list_version_pairs(routers, engines):
    async def send_requests(cluster):
        """Return the image tags of each prefill and decode pair that the router used."""
        pods, port = [], 0
        for index, pod in enumerate(cluster.documents["Pod"].values(), start=1):
            role = pod["metadata"]["labels"][f"{LABEL}role"]
            engine = await engines.start(
                f"127.0.0.{index}",
                port,
                model=SERVER["spec"]["model"],
                role=role,
                connector="nixl",
                step=0.01,
            )
            port = engine.port
            pods.append(pod | build_pod_status(engine.host))
        server = SERVER | {"spec": SERVER["spec"] | {"workloadPort": {"port": port}}}
        router = await routers.start(*pods, server, ROUTE)
        model = ROUTE["spec"]["modelName"]
        chats = (
            router.send_chat(model, content=f"{n}", max_tokens=3) for n in range(REQUEST_COUNT)
        )
        assert {response.status for response in await asyncio.gather(*chats)} == {200}
        versions = {name: int(image[-1]) for name, image in cluster.get_images().items()}
        return {
            (versions[line["prefill_pod"]], versions[line["selected_pod"]])
            for line in await router.read_access_log(REQUEST_COUNT)
        }

    return send_requests


@pytest.mark.parametrize("update_method", ["Recreate", "InPlace"])
@pytest.mark.parametrize("versions", [(2, 2), (1, 2), (2, 1)], ids=["both", "decode", "prefill"])
async def test_pairs_use_both_revisions_and_never_mix_them(
    list_version_pairs, versions, update_method
):
    cluster = ServingCluster(build_serving((1, 1), update_method)).converge()
    roll_first_replicas(cluster, build_serving(versions, update_method))
    assert await list_version_pairs(cluster) == {(1, 1), versions}


@pytest.mark.parametrize("has_kthena_hashes", [False, True])
@pytest.mark.parametrize("versions", [(3, 3), (1, 3), (3, 2)], ids=["both", "decode", "prefill"])
async def test_pods_of_an_earlier_controller_are_paired_without_a_restart(
    list_version_pairs, versions, has_kthena_hashes
):
    """After a rollout of one role, the two roles have different revision labels."""
    cluster = ServingCluster(build_serving((1, 1))).converge()
    cluster.apply_workload(build_serving((1, 2)))
    remove_role_hashes(cluster.converge())
    for name, pod in cluster.pods.items() if has_kthena_hashes else ():
        label = f"{LABEL}role-template-hash"
        cluster.patch_object(
            "Pod", name, {"metadata": {"labels": {label: f"go{pod.labels[label]}"}}}
        )
    uids, revisions = cluster.get_uids(), deepcopy(cluster.documents["ControllerRevision"])
    assert cluster.converge().get_uids() == uids
    assert cluster.documents["ControllerRevision"] == revisions

    roll_first_replicas(cluster, build_serving(versions))
    assert await list_version_pairs(cluster) == {(1, 2), versions}


@pytest.mark.parametrize("update_method", ["Recreate", "InPlace"])
def test_role_hashes_and_revision_label_are_written_together(update_method):
    cluster = ServingCluster(build_serving((1, 1), update_method)).converge()
    cluster.apply_workload(build_serving((1, 2), update_method))
    pods = []
    cluster.before_write = lambda write, body: pods.extend(cluster.pods.values())
    cluster.converge()
    pods.extend(cluster.pods.values())
    prefill_hash = cluster.pods["qwen-split-0-prefill-0-0"].labels[f"{LABEL}role-template-hash"]
    decode_pods = [pod for pod in pods if pod.labels[f"{LABEL}role"] == "decode"]
    assert len({pod.labels[f"{LABEL}revision"] for pod in decode_pods}) == 2
    for pod in decode_pods:
        expected = {prefill_hash, pod.labels[f"{LABEL}role-template-hash"]}
        assert set(pod.annotations[ROLE_HASHES_ANNOTATION].split(",")) == expected
