"""A pod leaves the routers' rotation `drainSeconds` before its engine is stopped."""

import pytest

from datastore.pod import Pod
from testkit.statefulset import HOOK, build_in_place_strategy
from testkit.statefulset_cluster import create_converged_set, list_operations, list_recreations

DEFAULT = {"drainSeconds": None}


def create_set_without_hooks(**options):
    """The pods were created without a preStop hook, and the spec has the default drain."""
    cluster = create_converged_set(replicas=2, drainSeconds=0, **options)
    cluster.edit_spec(**DEFAULT)
    return cluster


def get_routable_ordinals(cluster):
    return [
        ordinal for ordinal, pod in sorted(cluster.pods.items()) if Pod.from_document(pod).routable
    ]


def test_new_pod_sleeps_before_sigterm_by_default():
    spec = create_converged_set(replicas=1, **DEFAULT).pods[0]["spec"]
    assert spec["containers"][0]["lifecycle"] == {"preStop": {"sleep": {"seconds": 30}}}
    assert spec["terminationGracePeriodSeconds"] == 60


def test_drain_seconds_changes_no_pod_and_no_revision():
    cluster = create_set_without_hooks()
    pods, revision = dict(cluster.pods), cluster.update_revision
    cluster.converge()
    assert (cluster.pods, cluster.update_revision) == (pods, revision)


@pytest.mark.parametrize(
    ("options", "writes"),
    [
        ({}, list_recreations(1, 0)),
        ({"rolling": build_in_place_strategy()}, list_operations("update", 1, 0)),
    ],
)
def test_pod_with_the_hook_is_not_drained_twice(options, writes):
    cluster = create_converged_set(replicas=2, **DEFAULT, **options)
    cluster.edit_spec(image="engine:2")
    assert cluster.converge() == writes


@pytest.mark.parametrize(
    ("edit", "first_write"),
    [
        ({"image": "engine:2"}, "delete"),
        ({"image": "engine:2", "rolling": build_in_place_strategy()}, "update"),
        ({"image": "engine:2", "rolling": build_in_place_strategy(grace=5)}, "update"),
        ({"replicas": 1}, "delete"),
    ],
)
def test_controller_drains_a_pod_that_has_no_hook(edit, first_write):
    cluster = create_set_without_hooks()
    cluster.edit_spec(**edit)
    assert (cluster.converge(), get_routable_ordinals(cluster)) == ([], [0])
    assert cluster.requeue_after == 30
    cluster.restart_controller()
    cluster.now += 29
    assert cluster.converge() == []
    cluster.now += 1
    assert cluster.converge()[0] == (first_write, 1)


def test_pod_returns_to_rotation_if_edit_is_reverted_during_drain():
    cluster = create_set_without_hooks()
    cluster.edit_spec(image="engine:2")
    cluster.converge()
    cluster.edit_spec(image="engine:1")
    assert (cluster.converge(), get_routable_ordinals(cluster)) == ([], [0, 1])


def test_drain_starts_when_the_pre_delete_hook_releases_the_pod():
    cluster = create_set_without_hooks(labels=HOOK["labelsHandler"], lifecycle={"preDelete": HOOK})
    cluster.edit_spec(replicas=1)
    cluster.converge()
    cluster.now += 60
    assert get_routable_ordinals(cluster) == [0, 1]
    cluster.label_pod(1, dict.fromkeys(HOOK["labelsHandler"]))
    assert (cluster.converge(), get_routable_ordinals(cluster)) == ([], [0])
    cluster.now += 30
    assert cluster.converge() == list_operations("delete", 1)


def test_pod_that_never_started_is_not_drained():
    cluster = create_set_without_hooks(image="bad")
    cluster.edit_spec(image="engine:2")
    assert cluster.converge()[0] == ("delete", 1)
