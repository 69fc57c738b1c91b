import pytest

from testkit.statefulset import build_claim_template
from testkit.statefulset_cluster import (
    StatefulSetCluster,
    create_converged_set,
    list_operations,
    list_recreations,
)

ORDERED = {"podManagementPolicy": "OrderedReady"}


def test_parallel_creates_every_pod_without_waiting():
    assert StatefulSetCluster().converge(sync_pods=False) == list_operations("create", 0, 1, 2, 3)


def test_ordered_creates_pod_only_when_lower_ordinals_are_available():
    cluster = StatefulSetCluster(**ORDERED, rolling={"minReadySeconds": 10})
    assert cluster.converge() == list_operations("create", 0)
    assert cluster.requeue_after == 10
    cluster.now += 10
    assert cluster.converge() == list_operations("create", 1)
    cluster.now += 10
    cluster.sandboxes[0].healthy = False
    cluster.sync_pods()
    assert cluster.converge() == []


@pytest.mark.parametrize(("limit", "expected"), [(2, [0, 1]), ("30%", [0, 1, 2]), ("1%", [0])])
def test_scale_strategy_limits_concurrently_starting_pods(limit, expected):
    cluster = StatefulSetCluster(replicas=10, scaleStrategy={"maxUnavailable": limit})
    assert cluster.converge(sync_pods=False) == list_operations("create", *expected)
    cluster.converge()
    assert len(cluster.pods) == 10


def test_parallel_removes_all_surplus_pods_at_once_highest_first():
    cluster = create_converged_set()
    cluster.edit_spec(replicas=1)
    assert cluster.converge(sync_pods=False) == list_operations("delete", 3, 2, 1)


def test_ordered_creates_then_removes_one_at_a_time_then_updates():
    cluster = create_converged_set(**ORDERED)
    cluster.edit_spec(image="engine:2", replicas=3, reserveOrdinals=["1-2"])
    assert cluster.converge(sync_pods=False) == list_operations("create", 4)
    cluster.sync_pods()
    assert cluster.converge(sync_pods=False) == list_operations("delete", 2)
    assert cluster.converge() == [("delete", 1), *list_recreations(3, 0)]


def test_changing_start_ordinal_replaces_only_pods_out_of_range():
    cluster = create_converged_set()
    cluster.edit_spec(ordinals={"start": 2})
    assert cluster.converge() == list_operations("delete", 1, 0) + list_operations("create", 4, 5)


@pytest.mark.parametrize("phase", ["Failed", "Succeeded"])
def test_finished_pod_is_replaced_while_paused(phase):
    cluster = create_converged_set(rolling={"paused": True})
    cluster.patch_pod(1, {"status": {"phase": phase}})
    assert cluster.converge() == list_recreations(1)


def test_pod_has_identity_and_claims_replace_volumes_of_same_name():
    volumes = [{"name": "weights", "emptyDir": {}}, {"name": "shm", "emptyDir": {}}]
    cluster = create_converged_set(
        serviceName="engines",
        volumeClaimTemplates=[build_claim_template()],
        template={"spec": {"volumes": volumes}},
    )
    metadata, spec = cluster.pods[2]["metadata"], cluster.pods[2]["spec"]
    assert (metadata["name"], spec["hostname"], spec["subdomain"]) == ("web-2", "web-2", "engines")
    assert metadata["labels"] == {
        "app": "web",
        "statefulset.kubernetes.io/pod-name": "web-2",
        "apps.kubernetes.io/pod-index": "2",
        "controller-revision-hash": cluster.update_revision,
        "lifecycle.workload.fluid.io/state": "Normal",
    }
    assert spec["volumes"] == [
        {"name": "weights", "persistentVolumeClaim": {"claimName": "weights-web-2"}},
        volumes[1],
    ]


def test_available_lists_unavailable_pods_and_is_false_at_zero_replicas():
    cluster = StatefulSetCluster(image="bad", **ORDERED)
    cluster.converge()
    available = cluster.status.get_condition("Available")
    assert available.status is False
    assert available.message == (
        'Not available: web-0 (ImagePullBackOff: Back-off pulling image "bad"), '
        "web-1 (not created yet), web-2 (not created yet) and 1 more"
    )
    cluster.edit_spec(replicas=0)
    cluster.converge()
    available = cluster.status.get_condition("Available")
    assert (available.status, available.reason) == (False, "NoReplicas")
