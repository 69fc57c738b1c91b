"""Surge units during a rollout, for groups and for role replicas."""

import pytest

from testkit.serving_cluster import ServingCluster
from testkit.servings import LABEL, build_model_serving, build_role

pytestmark = pytest.mark.parametrize("level", ["serving-group", "role"])


def build_serving(level, image, desired, **policy):
    policy = {"maxSurge": 1, "maxUnavailable": 0} | policy
    if level == "role":
        return build_model_serving(
            build_role(replicas=desired, image=image, **policy), by_role=True
        )
    return build_model_serving(build_role(image=image), replicas=desired, rolling=policy)


def start_rollout(level, image, desired, **policy):
    cluster = ServingCluster(build_serving(level, "engine:1", desired, **policy)).converge()
    cluster.writes.clear()
    cluster.apply_workload(build_serving(level, image, desired, **policy))
    return cluster


def get_ordinal(level, pod):
    return int(pod.split("-")[3 if level == "role" else 1])


def format_pod_writes(level, cluster):
    signs = {"Create": "+", "Delete": "-"}
    pod_writes = [
        (verb, name) for verb, kind, name in cluster.writes if kind == "Pod" and verb in signs
    ]
    return " ".join(f"{signs[verb]}{get_ordinal(level, name)}" for verb, name in pod_writes)


def get_surge_ordinals(level, cluster):
    return [
        get_ordinal(level, n)
        for n, p in cluster.pods.items()
        if p.annotations.get(f"{LABEL}surge") == level
    ]


@pytest.mark.parametrize(
    ("desired", "policy", "expected"),
    [
        (1, {}, "+1 -0 +0 -1"),
        (1, {"maxUnavailable": 1}, "+1 -0 +0 -1"),
        (3, {}, "+3 -2 +2 -1 +1 -0 +0 -3"),
        (3, {"partition": 2, "maxSurge": "300%"}, "+3 -2 +2 -3"),
    ],
)
def test_surge_unit_is_created_first_and_deleted_last(level, desired, policy, expected):
    cluster = start_rollout(level, "engine:2", desired, **policy).converge()
    assert format_pod_writes(level, cluster) == expected
    assert cluster.status.get_condition("Available").status


def test_max_surge_percentage_rounds_up(level):
    cluster = start_rollout(level, "bad", 4, maxSurge="26%").converge()
    assert get_surge_ordinals(level, cluster) == [4, 5]


def test_unready_surge_unit_adds_no_budget_and_rollback_deletes_it(level):
    cluster = start_rollout(level, "bad", 2).converge()
    assert format_pod_writes(level, cluster) == "+2"
    assert cluster.status.fields["availableReplicas"] == (1 if level == "role" else 2)
    cluster.apply_workload(build_serving(level, "engine:1", 2))
    assert format_pod_writes(level, cluster.converge()) == "+2 -2"


def test_surge_unit_is_kept_until_last_replacement_is_ready(level):
    cluster = start_rollout(level, "engine:2", 1)
    for _ in range(2):
        cluster.reconcile()
        cluster.sync_pods()
    for _ in range(3):
        cluster.reconcile()
    assert format_pod_writes(level, cluster) == "+1 -0 +0"


def test_scale_up_promotes_surge_unit(level):
    cluster = start_rollout(level, "engine:2", 2)
    cluster.reconcile()
    [uid] = [uid for name, uid in cluster.get_uids().items() if get_ordinal(level, name) == 2]
    cluster.apply_workload(build_serving(level, "engine:2", 3))
    assert uid in cluster.converge().get_uids().values()
    assert (
        get_surge_ordinals(level, cluster),
        sorted(get_ordinal(level, pod) for pod in cluster.pods),
    ) == (
        [],
        [0, 1, 2],
    )


def test_lost_surge_unit_is_recreated_as_surge_unit(level):
    cluster = start_rollout(level, "bad", 2).converge()
    cluster.remove_object("Pod", max(cluster.pods))
    assert get_surge_ordinals(level, cluster.converge()) == [2]


def test_lowering_max_surge_deletes_excess_surge_unit(level):
    cluster = start_rollout(level, "engine:2", 2)
    cluster.reconcile()
    cluster.apply_workload(build_serving(level, "engine:2", 2, maxSurge=0, maxUnavailable=1))
    cluster.reconcile()
    assert format_pod_writes(level, cluster) == "+2 -1 -2"


def test_surge_unit_is_deleted_when_last_replacement_is_unschedulable(level):
    cluster = start_rollout(level, "engine:2", 3, maxUnavailable=1)
    unschedulable = {"conditions": [{"type": "PodScheduled", "status": "False"}]}
    for _ in range(30):
        cluster.sync_pods(cluster.get_terminating_pods())
        scheduled = list(cluster.pods)[:3]  # In the order of their creation.
        for name, pod in cluster.pods.items():
            if not pod.ready:
                cluster.patch_object(
                    "Pod", name, {"status": None if name in scheduled else unschedulable}
                )
        cluster.sync_pods(scheduled)
        cluster.reconcile()
        assert sum(pod.ready for pod in cluster.pods.values()) >= 2
    assert cluster.status.get_condition("Available").status
    assert sorted(get_ordinal(level, pod) for pod in cluster.pods) == [0, 1, 2]


def test_replacement_precedes_surge_unit_under_full_quota(level):
    cluster = start_rollout(level, "engine:2", 3, maxUnavailable=1)
    cluster.exceeds_quota = lambda manifest: "spec" in manifest and len(cluster.pods) >= 3
    assert format_pod_writes(level, cluster.converge()) == "-2 +2 -1 +1 -0 +0"


@pytest.mark.parametrize(
    ("desired", "policy"), [(1, {}), (3, {"maxSurge": 0, "maxUnavailable": 1})]
)
def test_old_unit_lost_during_bad_rollout_is_recreated_at_stable_revision(level, desired, policy):
    cluster = start_rollout(level, "bad", desired, **policy).converge()
    images_before = cluster.get_images()
    cluster.terminate_pod("llm-0-decode-0-0")
    cluster.reconcile()
    assert cluster.converge().get_images() == images_before
    cluster.apply_workload(build_serving(level, "engine:2", desired, **policy))
    assert list(cluster.converge().get_images().values()) == ["engine:2"] * desired
