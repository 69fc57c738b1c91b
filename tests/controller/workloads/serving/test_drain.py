"""The controller drains pods that have no preStop hook, such as those adopted from Kthena."""

import pytest

from datastore.pod import Pod
from testkit.serving_cluster import ServingCluster
from testkit.servings import build_model_serving, build_role

EDITS = {
    "rollout": {"image": "engine:2"},
    "in-place update": {"image": "engine:2", "method": "InPlace"},
    "scale-down": {"group_count": 1},
}


def build_serving(image="engine:1", method="Recreate", group_count=2, drain_seconds=30):
    return build_model_serving(
        build_role(workers=1, image=image),
        replicas=group_count,
        strategy={"updateMethod": method},
        template={"drainSeconds": drain_seconds},
    )


def get_routable_groups(cluster):
    pods = map(Pod.from_document, cluster.documents["Pod"].values())
    return sorted({pod.key.name[:5] for pod in pods if pod.routable})


def get_stopped_pods(cluster):
    return [
        name
        for name, pod in cluster.pods.items()
        if pod.terminating or cluster.get_image(name) != "engine:1"
    ]


@pytest.mark.parametrize("edit", EDITS)
def test_unit_without_hooks_leaves_rotation_before_it_is_stopped(edit):
    cluster = ServingCluster(build_serving(drain_seconds=0)).converge()
    cluster.apply_workload(build_serving(**EDITS[edit]))
    for cluster.now in (0, 29):
        cluster.converge()
        assert (get_routable_groups(cluster), get_stopped_pods(cluster)) == (["llm-0"], [])
    cluster.now = 30
    cluster.reconcile()
    assert get_stopped_pods(cluster) == ["llm-1-decode-0-0", "llm-1-decode-0-1"]

    for cluster.now in (30, 60):
        cluster.converge()
    assert cluster.status.get_condition("Available").status
    assert len(get_routable_groups(cluster)) == cluster.spec.replicas


@pytest.mark.parametrize("edit", EDITS)
def test_unit_returns_to_rotation_if_edit_is_reverted_during_drain(edit):
    cluster = ServingCluster(build_serving(drain_seconds=0)).converge()
    uids = cluster.get_uids()
    cluster.apply_workload(build_serving(**EDITS[edit]))
    cluster.converge().apply_workload(build_serving())
    assert (cluster.converge().get_uids(), get_routable_groups(cluster)) == (
        uids,
        ["llm-0", "llm-1"],
    )


@pytest.mark.parametrize("edit", EDITS)
def test_unit_with_hooks_is_not_drained_twice(edit):
    cluster = ServingCluster(build_serving()).converge()
    cluster.apply_workload(build_serving(**EDITS[edit]))
    cluster.reconcile()
    assert get_stopped_pods(cluster) == ["llm-1-decode-0-0", "llm-1-decode-0-1"]
