import json

import pytest

from controller.workloads.statefulset.in_place import GATE
from datastore.pod import Pod
from datastore.workloads.pod_state import GRACE_ANNOTATION, STATE_ANNOTATION
from testkit.cluster import get_condition
from testkit.statefulset import build_in_place_strategy
from testkit.statefulset_cluster import create_converged_set, list_operations, list_recreations


def get_annotations(cluster, ordinal):
    return cluster.pods[ordinal]["metadata"]["annotations"]


def set_container_status(cluster, ordinal, **fields):
    [status] = cluster.pods[ordinal]["status"]["containerStatuses"]
    cluster.patch_pod(ordinal, {"status": {"containerStatuses": [status | fields]}})


def test_gate_closes_then_grace_period_elapses_then_image_changes():
    cluster = create_converged_set(rolling=build_in_place_strategy(grace=20))
    uids, old = cluster.get_uids(), cluster.pods[3]["status"]["containerStatuses"][0]
    cluster.edit_spec(image="engine:2")

    cluster.reconcile()
    assert get_condition(cluster.pods[3], GATE)["reason"] == "StartInPlaceUpdate"
    assert not cluster.has_condition(3, GATE)
    assert not cluster.has_condition(3, "Ready")

    cluster.now += 5.5  # The grace period starts at the next write, however late.
    cluster.converge()
    assert (
        cluster.pods[3]["metadata"]["labels"]["controller-revision-hash"] == cluster.update_revision
    )
    assert json.loads(get_annotations(cluster, 3)[GRACE_ANNOTATION])["containerImages"] == {
        "engine": "engine:2"
    }
    assert cluster.requeue_after == 20
    cluster.now += 19.9
    assert cluster.converge() == []

    cluster.now += 0.2
    assert cluster.converge(sync_pods=False) == list_operations("update", 3)
    assert GRACE_ANNOTATION not in get_annotations(cluster, 3)
    state = json.loads(get_annotations(cluster, 3)[STATE_ANNOTATION])
    assert (state["revision"], state["updateImages"]) == (cluster.update_revision, True)
    assert state["lastContainerStatuses"]["engine"]["imageID"] == old["imageID"]
    assert not cluster.has_condition(3, GATE)

    for _ in range(4):
        cluster.converge()
        cluster.now += 20
    assert set(cluster.get_images().values()) == {"engine:2"}
    assert cluster.get_uids() == uids
    assert cluster.status.fields["updatedAvailableReplicas"] == 4


@pytest.mark.parametrize(
    ("container_status", "is_done"),
    [
        ({}, False),
        ({"imageID": "sha256:other"}, True),
        ({"image": "docker.io/library/next:latest"}, True),
        ({"containerID": "test://same-digest-under-a-new-tag"}, True),
        ({"image": "next", "state": {"waiting": {"reason": "ErrImagePull"}}}, False),
    ],
)
def test_update_completes_when_container_runs_new_image(container_status, is_done):
    cluster = create_converged_set(replicas=1, rolling=build_in_place_strategy())
    cluster.edit_spec(image="next")
    cluster.converge(sync_pods=False)
    set_container_status(cluster, 0, **container_status)
    cluster.converge(sync_pods=False)
    assert cluster.has_condition(0, GATE) == is_done


def test_superseded_image_does_not_complete_update():
    cluster = create_converged_set(replicas=1, rolling=build_in_place_strategy())
    cluster.edit_spec(image="engine:2")
    cluster.converge(sync_pods=False)
    cluster.sync_pods(start=False)
    cluster.edit_spec(image="engine:3")
    cluster.converge(sync_pods=False)
    cluster.sync_pods()
    assert cluster.pods[0]["status"]["containerStatuses"][0]["image"] == "engine:2"
    cluster.converge(sync_pods=False)
    assert not cluster.has_condition(0, GATE)
    cluster.converge()
    assert cluster.has_condition(0, "Ready")


def test_metadata_change_closes_no_gate_and_keeps_foreign_labels():
    cluster = create_converged_set(
        labels={"removed": "1"}, rolling=build_in_place_strategy(grace=60)
    )
    cluster.label_pod(0, {"foreign": "1"})
    cluster.edit_spec(labels={"removed": None, "new": "1"})
    patches = []
    cluster.before_write = lambda write, body: patches.append(body)
    assert cluster.converge() == list_operations("update", 3, 2, 1, 0)
    assert not any("status" in patch for patch in patches)
    assert {"removed", "new", "foreign"} & set(cluster.pods[0]["metadata"]["labels"]) == {
        "new",
        "foreign",
    }


def test_rollback_during_grace_period_restarts_nothing():
    cluster = create_converged_set(rolling=build_in_place_strategy(grace=60))
    cluster.edit_spec(image="engine:2")
    cluster.converge()
    cluster.edit_spec(image="engine:1")
    cluster.converge()
    assert cluster.status.fields["updatedAvailableReplicas"] == 4
    assert cluster.pods[3]["status"]["containerStatuses"][0]["restartCount"] == 0


def test_second_edit_during_grace_period_keeps_first_change():
    cluster = create_converged_set(replicas=1, rolling=build_in_place_strategy(grace=60))
    cluster.edit_spec(image="engine:2")
    cluster.converge()
    cluster.edit_spec(labels={"new": "1"})
    cluster.converge()
    cluster.now += 60
    cluster.converge()
    assert (cluster.get_images(), cluster.pods[0]["metadata"]["labels"]["new"]) == (
        {0: "engine:2"},
        "1",
    )


@pytest.mark.parametrize("reconcile_count", [1, 2])
def test_pause_lets_started_update_finish(reconcile_count):
    cluster = create_converged_set(rolling=build_in_place_strategy(grace=5))
    cluster.edit_spec(image="engine:2")
    for _ in range(reconcile_count):
        cluster.reconcile()
    cluster.edit_spec(rolling={"paused": True})
    cluster.converge()
    cluster.now += 5
    assert cluster.converge() == list_operations("update", 3)
    assert cluster.status.fields["availableReplicas"] == 4


NOT_IN_PLACE = [
    {"containers": [{"name": "engine", "image": "e:2", "env": [{"name": "A", "value": "1"}]}]},
    {"containers": [{"name": "engine", "image": "e:2", "resources": {"limits": {"cpu": 2}}}]},
    {"containers": [{"name": "renamed", "image": "engine:1"}]},
    {"initContainers": [{"name": "download", "image": "download:2"}]},
]
WITH_INIT = {"spec": {"initContainers": [{"name": "download", "image": "download:1"}]}}


@pytest.mark.parametrize("spec", NOT_IN_PLACE)
def test_other_changes_recreate_the_pod_or_are_reported_under_in_place_only(spec):
    cluster = create_converged_set(template=WITH_INIT, rolling={"podUpdatePolicy": "InPlaceOnly"})
    cluster.edit_spec(template={"spec": spec})
    assert cluster.converge() == []
    assert (
        "web-3, web-2, web-1 and 1 more" in cluster.status.get_condition("FailedUpdatePod").message
    )
    cluster.edit_spec(rolling=build_in_place_strategy())
    assert cluster.converge() == list_recreations(3, 2, 1, 0)
    assert cluster.status.get_condition("FailedUpdatePod") is None


@pytest.mark.parametrize(
    "metadata",
    [
        {"labels": {"controller-revision-hash": "unknown"}},
        {"annotations": {GRACE_ANNOTATION: "{not json"}},
        {"annotations": {STATE_ANNOTATION: "[]"}},
    ],
)
def test_pod_with_unknown_revision_or_malformed_state_is_recreated(metadata):
    cluster = create_converged_set(rolling=build_in_place_strategy())
    cluster.patch_pod(1, {"metadata": metadata})
    assert cluster.converge() == list_recreations(1)


def test_pod_without_gate_consumes_budget_until_restarted():
    cluster = create_converged_set()
    assert cluster.pods[0]["spec"]["readinessGates"] == []
    cluster.edit_spec(image="engine:2", rolling=build_in_place_strategy())
    assert cluster.converge(sync_pods=False) == list_operations("update", 3)
    assert cluster.converge() == list_operations("update", 2, 1, 0)


def get_ready_ordinals(cluster):
    return [
        ordinal for ordinal, pod in sorted(cluster.pods.items()) if Pod.from_document(pod).ready
    ]


def test_pod_without_gate_is_not_routable_until_restarted():
    cluster = create_converged_set(replicas=2)
    cluster.edit_spec(image="engine:2", rolling=build_in_place_strategy(grace=20))
    cluster.converge()
    assert (get_ready_ordinals(cluster), cluster.get_images()[1]) == ([0], "engine:1")
    cluster.now += 20
    cluster.converge(sync_pods=False)
    assert (get_ready_ordinals(cluster), cluster.get_images()[1]) == ([0], "engine:2")
    cluster.edit_spec(labels={"new": "1"})
    cluster.reconcile()
    assert get_ready_ordinals(cluster) == [0]
    cluster.converge()
    assert get_ready_ordinals(cluster) == [1]


def test_metadata_change_keeps_pod_routable():
    cluster = create_converged_set(replicas=1, rolling=build_in_place_strategy())
    cluster.edit_spec(labels={"new": "1"})
    cluster.reconcile()
    assert (cluster.get_state(0), get_ready_ordinals(cluster)) == ("Updating", [0])


def test_rollback_before_kubelet_sync_reopens_gate_of_digest_pinned_image():
    cluster = create_converged_set(
        replicas=1, image="engine@sha256:1", rolling=build_in_place_strategy()
    )
    set_container_status(
        cluster, 0, image="sha256:config"
    )  # As containerd reports an image without a tag.
    cluster.edit_spec(image="engine@sha256:2")
    cluster.converge(sync_pods=False)
    assert not cluster.has_condition(0, GATE)
    cluster.edit_spec(image="engine@sha256:1")
    cluster.converge(sync_pods=False)
    assert cluster.has_condition(0, GATE)
