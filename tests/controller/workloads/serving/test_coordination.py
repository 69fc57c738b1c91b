"""Coordinated role rollouts."""

import pytest

from datastore.workloads.serving import MODEL_SERVING
from testkit.serving_cluster import ServingCluster
from testkit.servings import build_model_serving, build_role


def build_serving(images, roles, skew="25%", calls=None):
    """`roles` has each role's fields, and `images` the images that are not engine:1."""
    dependencies = [
        {"role": name, "dependsOn": list(callees)} for name, callees in (calls or {}).items()
    ]
    coordination = {"maxSkew": skew, "dependencies": dependencies}
    return build_model_serving(
        *(
            build_role(name, image=images.get(name, "engine:1"), **fields)
            for name, fields in roles.items()
        ),
        by_role=True,
        strategy={"roleCoordination": coordination},
    )


def run_rollout(images, roles, **rules):
    cluster = ServingCluster(build_serving({}, roles, **rules)).converge()
    cluster.writes.clear()
    cluster.apply_workload(build_serving(images, roles, **rules))
    return cluster.converge()


def get_deleted_roles(cluster):
    return "".join(
        name.split("-")[2]
        for verb, kind, name in cluster.writes
        if (verb, kind) == ("Delete", "Pod")
    )


def get_blocked_condition(cluster):
    condition = cluster.status.get_condition("CoordinatedRoleRolloutBlocked")
    return condition.status, condition.reason


def build_unlimited_role(replicas, **fields):
    return {"replicas": replicas, "maxUnavailable": replicas, **fields}


NEW_IMAGES = dict.fromkeys("abc", "engine:2")


def test_max_skew_limits_role_while_another_is_stuck():
    cluster = run_rollout(
        NEW_IMAGES | {"b": "bad"}, {"a": build_unlimited_role(8), "b": build_unlimited_role(4)}
    )
    assert (get_deleted_roles(cluster), get_blocked_condition(cluster)) == (
        "aab",
        (True, "MaxSkewLimitReached"),
    )
    assert cluster.status.get_condition("UpdateInProgress").status


def test_unchanged_or_unlisted_role_does_not_count_toward_skew():
    roles = {
        "a": build_unlimited_role(4),
        "b": build_unlimited_role(2),
        "c": build_unlimited_role(2),
    }
    cluster = ServingCluster(build_serving({}, roles)).converge()
    cluster.set_pod_status("llm-0-b-0-0", ready=False)
    cluster.apply_workload(build_serving({"a": "engine:2"}, roles))
    assert get_deleted_roles(cluster.converge()) == "aaaa"

    manifest = build_serving(NEW_IMAGES | {"c": "bad"}, roles)
    manifest["spec"]["rolloutStrategy"]["roleCoordination"]["roles"] = ["a", "b"]
    cluster = ServingCluster(build_serving({}, roles)).converge()
    cluster.apply_workload(manifest)
    assert sorted(get_deleted_roles(cluster.converge())) == list("aaaabbcc")


def test_caller_starts_after_its_dependencies_and_finishes_before_them():
    cluster = run_rollout(
        NEW_IMAGES,
        dict.fromkeys("abc", build_unlimited_role(2)),
        skew="100%",
        calls={"a": "b", "b": "c"},
    )
    assert (get_deleted_roles(cluster), get_blocked_condition(cluster)) == (
        "bcaabc",
        (False, "RolloutComplete"),
    )


def test_caller_waits_for_ready_new_replica_of_dependency():
    cluster = run_rollout(
        NEW_IMAGES | {"c": "bad"},
        dict.fromkeys("abc", build_unlimited_role(2)),
        calls={"a": "b", "b": "c"},
    )
    assert (get_deleted_roles(cluster), get_blocked_condition(cluster)) == (
        "bc",
        (True, "DependencyNotReady"),
    )


@pytest.mark.parametrize("dependency", [build_unlimited_role(2), {"replicas": 1, "maxSurge": 1}])
def test_last_old_replica_of_dependency_does_not_block_caller(dependency):
    cluster = run_rollout(
        NEW_IMAGES, {"a": build_unlimited_role(10), "b": dependency}, skew="10%", calls={"a": "b"}
    )
    assert set(cluster.get_images().values()) == {"engine:2"}
    assert get_deleted_roles(cluster).rstrip("b").endswith("a" * 10)


def test_single_replica_dependency_without_surge_blocks_rollout_and_is_reported():
    cluster = run_rollout(
        NEW_IMAGES, {"a": build_unlimited_role(2), "b": build_unlimited_role(1)}, calls={"a": "b"}
    )
    assert get_deleted_roles(cluster) == ""
    assert (
        "needs a second replica or a maxSurge" in cluster.status.get_condition("Available").message
    )


@pytest.mark.parametrize(
    ("partitions", "calls", "expected"),
    [
        ((2, 2), None, (False, "RolloutComplete")),
        ((3, 0), None, (True, "IncompatiblePartitions")),
        ((1, 0), {"a": "b"}, (True, "IncompatiblePartitions")),
        ((0, 4), {"a": "b"}, (True, "IncompatiblePartitions")),
    ],
)
def test_incompatible_partitions_are_reported(partitions, calls, expected):
    roles = {
        name: build_unlimited_role(4, partition=n) for name, n in zip("ab", partitions, strict=True)
    }
    assert get_blocked_condition(run_rollout(NEW_IMAGES, roles, calls=calls)) == expected


@pytest.mark.parametrize(
    ("rules", "field"),
    [
        ({"skew": "0%"}, "maxSkew"),
        ({"skew": 10}, "maxSkew"),
        ({"calls": {"a": "b", "b": "c", "c": "a"}}, "dependencies[0].dependsOn"),
        ({"calls": {"a": "x"}}, "dependencies[0].dependsOn[0]"),
        ({"calls": {"a": "bb"}}, "dependencies[0].dependsOn[1]"),
        ({"calls": {"x": "a"}}, "dependencies[0].role"),
    ],
)
def test_invalid_coordination_is_rejected(rules, field):
    problems = MODEL_SERVING.find_admission_problems(
        build_serving({}, dict.fromkeys("abc", build_unlimited_role(2)), **rules)
    )
    assert problems[0].field == f"spec.rolloutStrategy.roleCoordination.{field}"


def test_slowest_role_reports_waiting_for_its_own_replicas():
    cluster = run_rollout(
        {"a": "bad"}, {"a": build_unlimited_role(4), "b": build_unlimited_role(4)}
    )
    message = cluster.status.get_condition("CoordinatedRoleRolloutBlocked").message
    assert "a waits for its new replicas" in message
