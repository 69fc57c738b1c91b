"""A ModelServing's in-place updates, and their fallback to recreation."""

import json

import pytest

from datastore.pod import Pod
from testkit.fake_cluster import ControllerCrashError
from testkit.serving_cluster import ServingCluster
from testkit.servings import LABEL, build_model_serving, build_pod_template, build_role

STATE = f"{LABEL}inplace-update-state"
IN_PLACE = {"updateMethod": "InPlace", "progressDeadlineSeconds": 60}
POD = "llm-0-decode-0-0"


def build_serving(image="engine:1", strategy=IN_PLACE, fields=None, **spec):
    return build_model_serving(build_role(image=image, **(fields or {})), strategy=strategy, **spec)


def start_update(image, **spec):
    cluster = ServingCluster(build_serving(**spec)).converge()
    cluster.apply_workload(build_serving(image, **spec))
    cluster.reconcile()
    return cluster


def get_in_place_event_reasons(cluster):
    return [event.reason for event in cluster.events if event.reason.startswith("InPlace")]


def get_routable_pods(cluster):
    return sorted(
        name for name, pod in cluster.documents["Pod"].items() if Pod.from_document(pod).routable
    )


def build_two_role_serving(image, by_role):
    roles = (
        build_role("prefill"),
        build_role("decode", 2, workers=1, workerTemplate=build_pod_template(image)),
    )
    return build_model_serving(*roles, replicas=2, by_role=by_role, strategy=IN_PLACE)


@pytest.mark.parametrize(
    ("by_role", "unroutable_count", "unit_count"), [(False, 5, 2), (True, 4, 4)]
)
def test_whole_unit_leaves_rotation_and_keeps_its_pods(by_role, unroutable_count, unit_count):
    cluster = ServingCluster(build_two_role_serving("engine:1", by_role)).converge()
    uids_before, revision = cluster.get_uids(), cluster.status.fields["updateRevision"]
    cluster.apply_workload(build_two_role_serving("engine:2", by_role))
    cluster.reconcile()
    assert len(get_routable_pods(cluster)) == 10 - unroutable_count
    assert cluster.reconcile() == []  # Ready is stale until the kubelet syncs.
    assert {pod.labels[f"{LABEL}revision"] for pod in cluster.pods.values()} == {revision}

    assert cluster.converge().get_uids() == uids_before
    assert len(get_routable_pods(cluster)) == 10
    assert {image for pod, image in cluster.get_images().items() if pod.endswith("1")} == {
        "engine:2"
    }
    assert (
        sorted(get_in_place_event_reasons(cluster))
        == ["InPlaceUpdateCompleted"] * unit_count + ["InPlaceUpdateStarted"] * unit_count
    )
    assert (
        cluster.status.fields["currentRevision"]
        == cluster.status.fields["updateRevision"]
        != revision
    )


@pytest.mark.parametrize("by_role", [False, True])
def test_crash_after_any_write_deletes_no_pod(by_role):
    cluster = ServingCluster(build_two_role_serving("engine:1", by_role)).converge()
    uids_before = cluster.get_uids()
    cluster.apply_workload(build_two_role_serving("engine:2", by_role))
    for _ in range(40):
        try:
            cluster.reconcile(write_limit=1)
        except ControllerCrashError:
            cluster.sync_pods()
    assert cluster.converge().get_uids() == uids_before
    assert cluster.status.fields["updatedReplicas"] == 2


ON_FAILURE_TEMPLATE = {
    "spec": build_pod_template("engine:2")["spec"] | {"restartPolicy": "OnFailure"}
}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            {},
            {"fields": {"entryTemplate": build_pod_template("engine:2", args=["x"])}},
            "more than",
        ),
        (
            {},
            {
                "fields": {
                    "entryTemplate": build_pod_template() | {"metadata": {"labels": {"a": "b"}}}
                }
            },
            "more than",
        ),
        ({}, {"fields": {"workers": 1}}, "workerReplicas"),
        (
            {
                "fields": {
                    "entryTemplate": {
                        "spec": ON_FAILURE_TEMPLATE["spec"] | build_pod_template()["spec"]
                    }
                }
            },
            {"fields": {"entryTemplate": ON_FAILURE_TEMPLATE}},
            "restartPolicy",
        ),
        ({}, {"plugins": [{"name": "headless-service"}]}, "headless-service"),
        ({}, {"rolling": {"maxUnavailable": 0, "maxSurge": 1}}, "maxUnavailable rounds to 0"),
    ],
)
def test_incompatible_change_recreates_pod_and_reports_reason(old, new, cause):
    cluster = ServingCluster(build_serving(**old)).converge()
    uids_before = cluster.get_uids()
    cluster.apply_workload(build_serving("engine:2", **new))
    assert cluster.converge().get_uids()[POD] != uids_before[POD]
    [fallback] = [event for event in cluster.events if event.reason.startswith("InPlace")]
    assert (fallback.reason, cause in fallback.message) == ("InPlaceUpdateFallback", True)


@pytest.mark.parametrize(
    ("edit", "is_kept"),
    [
        (build_serving("engine:3"), True),
        (build_serving("engine:1"), False),
        (build_serving("bad", strategy={}), False),
    ],
)
def test_unfinished_update_continues_in_place_only_for_newer_image(edit, is_kept):
    cluster = start_update("bad").converge()
    uids_before = cluster.get_uids()
    cluster.apply_workload(edit)
    assert (cluster.converge().get_uids() == uids_before) == is_kept


def test_only_restarts_beyond_the_update_are_faults():
    cluster = start_update("engine:2").converge()
    cluster.set_pod_status(POD, ready=False)
    assert (cluster.pods[POD].restarts, cluster.reconcile()) == ({"engine": 1}, [])
    cluster.set_pod_status(POD, ready=False, restarts=2)
    assert cluster.reconcile() == [("Delete", "Pod", POD)]


def test_restart_from_kthena_update_is_not_fault():
    cluster = ServingCluster(build_serving()).converge()
    state = {
        "revision": "x",
        "startedAt": "2026-11-11T00:00:00Z",
        "expected": {"engine": 1},
        "done": True,
    }
    cluster.patch_object("Pod", POD, {"metadata": {"annotations": {STATE: json.dumps(state)}}})
    assert get_routable_pods(cluster) == [POD]
    cluster.set_pod_status(POD, ready=False, restarts=1)
    assert cluster.reconcile() == []


@pytest.mark.parametrize(("policy", "is_recreated"), [("RoleRecreate", True), ("None", False)])
def test_update_timeout_warns_once_then_applies_grace_period_and_recovery_policy(
    policy, is_recreated
):
    cluster = start_update("bad", recoveryPolicy=policy, template={"restartGracePeriodSeconds": 10})
    uids_before = cluster.get_uids()
    for cluster.now, warning_count in ((59, 0), (60, 1), (69, 1)):
        assert cluster.converge().get_uids() == uids_before
        assert get_in_place_event_reasons(cluster).count("InPlaceUpdateTimeout") == warning_count
    assert "ImagePullBackOff" in cluster.events[-1].message
    cluster.now = 70
    assert (cluster.converge().get_uids() != uids_before) == is_recreated
