"""A ModelServing's status at each stage."""

import pytest

from testkit.serving_cluster import ServingCluster
from testkit.servings import build_model_serving, build_role

COUNTS = ("replicas", "availableReplicas", "updatedReplicas", "currentReplicas")


def summarize_status(cluster):
    status = cluster.status
    true_types = [condition.type for condition in status.conditions if condition.status]
    return (
        *true_types,
        status.get_condition("Available").reason,
        [status.fields[name] for name in COUNTS],
    )


def test_status_during_creation_and_rollout():
    cluster = ServingCluster(build_model_serving(replicas=2))
    cluster.reconcile()
    assert summarize_status(cluster) == ("Progressing", "PodsNotCreated", [0, 0, 0, 0])
    cluster.reconcile()
    assert summarize_status(cluster) == ("Progressing", "PodsNotReady", [2, 0, 2, 0])
    assert summarize_status(cluster.converge()) == ("Available", "AllGroupsReady", [2, 2, 2, 2])
    first = cluster.status.fields["updateRevision"]

    cluster.apply_workload(build_model_serving(build_role(image="engine:2"), replicas=2))
    cluster.reconcile()
    assert summarize_status(cluster) == ("UpdateInProgress", "PodsTerminating", [2, 1, 0, 1])
    assert (
        cluster.status.fields["currentRevision"] == first != cluster.status.fields["updateRevision"]
    )
    assert summarize_status(cluster.converge()) == ("Available", "AllGroupsReady", [2, 2, 2, 2])
    assert cluster.status.fields["currentRevision"] == cluster.status.fields["updateRevision"]


def test_partitioned_rollout_is_available():
    cluster = ServingCluster(build_model_serving(replicas=3)).converge()
    cluster.apply_workload(
        build_model_serving(build_role(image="engine:2"), replicas=3, rolling={"partition": 1})
    )
    assert summarize_status(cluster.converge()) == ("Available", "AllGroupsReady", [3, 3, 2, 1])


def test_zero_replicas_are_available():
    cluster = ServingCluster(build_model_serving(replicas=0)).converge()
    assert summarize_status(cluster) == ("Available", "AllGroupsReady", [0, 0, 0, 0])


def test_message_lists_unready_pods_with_causes():
    cluster = ServingCluster(build_model_serving(replicas=6)).converge()
    for group in range(1, 6):
        cluster.set_pod_status(f"llm-{group}-decode-0-0", ready=False)
    waiting = {"name": "engine", "state": {"waiting": {"reason": "ImagePullBackOff"}}}
    cluster.patch_object("Pod", "llm-5-decode-0-0", {"status": {"containerStatuses": [waiting]}})
    cluster.reconcile()
    assert cluster.status.get_condition("Available").message == (
        "Not ready: llm-5-decode-0-0 (ImagePullBackOff), llm-1-decode-0-0, llm-2-decode-0-0 "
        "and 2 more"
    )


def get_selected_pods(cluster):
    terms = dict(term.split("=") for term in cluster.status.fields["labelSelector"].split(","))
    return sorted(name for name, pod in cluster.pods.items() if terms.items() <= pod.labels.items())


def test_selector_matches_one_pod_per_group_without_replica_0():
    cluster = ServingCluster(
        build_model_serving(build_role(replicas=3, workers=1), replicas=2)
    ).converge()
    assert get_selected_pods(cluster) == ["llm-0-decode-0-0", "llm-1-decode-0-0"]
    cluster.set_pod_status("llm-1-decode-0-1", ready=False)
    cluster.apply_workload(build_model_serving(build_role(replicas=2, workers=1), replicas=2))
    assert get_selected_pods(cluster.converge()) == ["llm-0-decode-0-0", "llm-1-decode-1-0"]


def get_stalled_condition_at(cluster, now):
    cluster.now = now
    cluster.reconcile()
    return cluster.status.get_condition("Stalled")


def start_rollout(image):
    def build_serving(image):
        return build_model_serving(
            build_role(image=image), replicas=2, strategy={"progressDeadlineSeconds": 60}
        )

    cluster = ServingCluster(build_serving("engine:1")).converge()
    cluster.apply_workload(build_serving(image))
    cluster.reconcile()
    cluster.sync_pods()
    cluster.reconcile()
    return cluster


@pytest.mark.parametrize(
    ("pod_status", "cause"),
    [
        (
            {
                "containerStatuses": [
                    {"name": "engine", "state": {"waiting": {"reason": "ErrImagePull"}}}
                ]
            },
            "ErrImagePull",
        ),
        (
            {"conditions": [{"type": "PodScheduled", "status": "False", "message": "0/3 nodes"}]},
            "Unschedulable: 0/3 nodes",
        ),
        (
            {
                "phase": "Running",
                "containerStatuses": [
                    {
                        "name": "engine",
                        "state": {"terminated": {"reason": "OOMKilled", "exitCode": 137}},
                    }
                ],
            },
            "container engine ended with OOMKilled, exit code 137",
        ),
    ],
)
def test_stalled_condition_reports_pod_and_cause(pod_status, cause):
    cluster = start_rollout("engine:2")
    cluster.patch_object("Pod", "llm-1-decode-0-0", {"status": pod_status})
    assert get_stalled_condition_at(cluster, 59) is None
    assert (
        f"for 60 s. Not ready: llm-1-decode-0-0 ({cause}"
        in get_stalled_condition_at(cluster, 60).message
    )
    assert cluster.converge().status.get_condition("Stalled") is None


def test_new_ready_pod_resets_deadline_but_flapping_pod_does_not():
    cluster, first = start_rollout("engine:2"), "llm-1-decode-0-0"
    cluster.sync_pods()
    assert get_stalled_condition_at(cluster, 50) is None
    for now, ready in ((70, False), (100, True)):
        cluster.set_pod_status(first, ready=ready)
        assert get_stalled_condition_at(cluster, now) is None
    assert get_stalled_condition_at(cluster, 110)


def test_unready_pod_after_rollout_is_not_stalled():
    cluster = start_rollout("engine:2").converge()
    cluster.set_pod_status("llm-0-decode-0-0", ready=False)
    assert not any(get_stalled_condition_at(cluster, now) for now in (1, 1000))


def test_ignored_fields_are_reported():
    ignored = build_model_serving(
        build_role(maxUnavailable=2, maxSurge=1, partition=1),
        rolling={"maxSurge": 1},
        strategy={
            "updateMethod": "InPlace",
            "evictionStrategy": {"minAvailable": 1, "roleMinAvailable": {"x": 1}},
        },
    )
    message = ServingCluster(ignored).converge().status.get_condition("FieldsIgnored").message
    assert [part.split(":")[0].removeprefix("spec.") for part in message.split("; ")] == [
        *(f"template.roles[0].{name}" for name in ("maxUnavailable", "maxSurge", "partition")),
        "rolloutStrategy.rollingUpdateConfiguration.maxSurge",
        "rolloutStrategy.evictionStrategy.roleMinAvailable",
    ]
    defaults = build_model_serving(
        build_role(maxUnavailable=1), by_role=True, rolling={"maxUnavailable": 1}
    )
    assert ServingCluster(defaults).converge().status.get_condition("FieldsIgnored") is None


@pytest.mark.parametrize("by_role", [False, True])
@pytest.mark.parametrize("zero", [{"groups": 0}, {"decode": 0}])
def test_template_applied_at_zero_replicas_is_not_stable_until_it_runs(zero, by_role):
    def build_serving(image, groups=1, decode=1):
        roles = build_role("prefill"), build_role("decode", decode, image=image)
        return build_model_serving(*roles, replicas=groups, by_role=by_role, revisionHistoryLimit=0)

    cluster = ServingCluster(build_serving("engine:1")).converge()
    stable_revision = cluster.status.fields["stableRevision"]
    for edit in (
        build_serving("engine:1", **zero),
        build_serving("bad", **zero),
        build_serving("bad"),
    ) * 2:
        cluster.apply_workload(edit)
        assert cluster.converge().status.fields["stableRevision"] == stable_revision
        assert f"llm-{stable_revision}" in cluster["ControllerRevision"]
        assert bool(get_stalled_condition_at(cluster, cluster.now + 1800)) == (
            edit == build_serving("bad")
        )


def test_unchanged_role_without_replicas_does_not_block_stable_revision():
    cluster = ServingCluster(build_model_serving(build_role("idle", 0), build_role())).converge()
    assert cluster.status.fields["stableRevision"]
    cluster.apply_workload(build_model_serving(build_role("idle", 0), build_role(image="engine:2")))
    assert (
        cluster.converge().status.fields["stableRevision"]
        == cluster.status.fields["updateRevision"]
    )


def test_progress_deadline_applies_to_first_scale_up():
    cluster = ServingCluster(build_model_serving(build_role(image="bad"), replicas=0)).converge()
    cluster.apply_workload(build_model_serving(build_role(image="bad")))
    assert get_stalled_condition_at(cluster.converge(), 1800)


def test_changed_role_without_replicas_does_not_block_stable_revision():
    def build_serving(image):
        return build_model_serving(build_role("idle", 0, image=image), build_role(image=image))

    cluster = ServingCluster(build_serving("engine:1")).converge()
    cluster.apply_workload(build_serving("engine:2"))
    assert (
        cluster.converge().status.fields["stableRevision"]
        == cluster.status.fields["updateRevision"]
    )


def test_unready_pod_is_not_stalled_with_status_of_first_release():
    cluster = ServingCluster(build_model_serving(build_role(), replicas=3)).converge()
    cluster.set_pod_status("llm-1-decode-0-0", ready=False)
    cluster.remove_status_fields("stableRevision")
    cluster.reconcile()
    assert not get_stalled_condition_at(cluster, cluster.now + 1900)
