import pytest

from datastore.workloads.statefulset import SPECIFIED_DELETE_LABEL
from testkit.statefulset import HOOK, build_in_place_strategy
from testkit.statefulset_cluster import (
    StatefulSetCluster,
    create_converged_set,
    list_operations,
    list_recreations,
)

HOOK_LABELS = HOOK["labelsHandler"]
REMOVED_HOOK_LABELS = dict.fromkeys(HOOK_LABELS)
NOT_READY_HOOK = HOOK | {"markPodNotReady": True}


def test_new_pod_is_unavailable_until_all_pre_normal_handlers_match():
    hook = HOOK | {"finalizersHandler": ["example.com/registered"]}
    cluster = StatefulSetCluster(podManagementPolicy="OrderedReady", lifecycle={"preNormal": hook})
    cluster.converge()
    cluster.label_pod(0, HOOK_LABELS)
    assert cluster.converge() == []
    assert (cluster.get_state(0), cluster.has_condition(0, "Ready")) == ("PreparingNormal", True)
    cluster.patch_pod(0, {"metadata": {"finalizers": ["example.com/registered"]}})
    assert cluster.converge() == list_operations("create", 1)
    cluster.label_pod(0, REMOVED_HOOK_LABELS)
    cluster.converge()
    assert cluster.get_state(0) == "Normal"


def test_pre_normal_hook_can_keep_pod_unready():
    cluster = create_converged_set(lifecycle={"preNormal": NOT_READY_HOOK})
    cluster.label_pod(1, HOOK_LABELS)
    cluster.converge()
    assert [cluster.has_condition(ordinal, "Ready") for ordinal in (0, 1)] == [False, True]


def test_in_place_update_waits_for_hook_before_and_after():
    cluster = create_converged_set(
        labels=HOOK_LABELS,
        lifecycle={"inPlaceUpdate": NOT_READY_HOOK},
        rolling=build_in_place_strategy(),
    )
    cluster.edit_spec(image="engine:2")
    assert cluster.converge() == []
    assert (cluster.get_state(3), cluster.has_condition(3, "Ready")) == ("PreparingUpdate", False)

    cluster.label_pod(3, REMOVED_HOOK_LABELS)
    assert cluster.converge(sync_pods=False) == list_operations("update", 3)
    assert (cluster.get_state(3), cluster.has_condition(3, "FluidPodReady")) == ("Updating", False)
    cluster.converge()
    assert (cluster.get_state(3), cluster.has_condition(3, "Ready"), cluster.get_state(2)) == (
        "Updated",
        True,
        "Normal",
    )

    cluster.label_pod(3, HOOK_LABELS)
    cluster.converge()
    assert (cluster.get_state(3), cluster.get_state(2)) == ("Normal", "PreparingUpdate")


@pytest.mark.parametrize(
    "trigger",
    [
        lambda cluster: cluster.edit_spec(replicas=3),
        lambda cluster: cluster.edit_spec(image="engine:2", rolling={"partition": 3}),
        lambda cluster: cluster.label_pod(3, {SPECIFIED_DELETE_LABEL: "true"}),
        lambda cluster: setattr(cluster.sandboxes[3], "failed", True),
    ],
    ids=["scaling", "rollout", "marked", "failed"],
)
def test_pre_delete_hook_blocks_deletion_while_any_handler_matches(trigger):
    cluster = create_converged_set(
        labels=HOOK_LABELS,
        template={"metadata": {"finalizers": ["example.com/drain"]}},
        lifecycle={"preDelete": HOOK | {"finalizersHandler": ["example.com/drain"]}},
    )
    trigger(cluster)
    cluster.label_pod(3, REMOVED_HOOK_LABELS)
    assert cluster.converge() == []
    assert cluster.get_state(3) == "PreparingDelete"
    cluster.patch_pod(3, {"metadata": {"finalizers": []}})
    assert cluster.converge()[0] == ("delete", 3)


@pytest.mark.parametrize(
    ("readiness_gates", "gate"),
    [([], "FluidPodReady"), ([{"conditionType": "KruisePodReady"}], "KruisePodReady")],
)
def test_pod_returns_to_rotation_when_scale_down_is_reverted(readiness_gates, gate):
    template = {"spec": {"readinessGates": readiness_gates}}
    cluster = create_converged_set(
        labels=HOOK_LABELS, template=template, lifecycle={"preDelete": NOT_READY_HOOK}
    )
    assert cluster.pods[3]["spec"]["readinessGates"] == [{"conditionType": gate}]
    assert cluster.has_condition(3, gate)
    cluster.edit_spec(replicas=3)
    cluster.converge()
    assert not cluster.has_condition(3, gate)
    cluster.edit_spec(replicas=4)
    assert cluster.converge() == []
    assert (cluster.get_state(3), cluster.has_condition(3, "Ready")) == ("Normal", True)


def test_pod_blocked_by_hook_consumes_budget():
    cluster = create_converged_set(labels=HOOK_LABELS, lifecycle={"preDelete": HOOK})
    cluster.edit_spec(image="engine:2")
    cluster.converge()
    assert [cluster.get_state(ordinal) for ordinal in (2, 3)] == ["Normal", "PreparingDelete"]
    cluster.label_pod(3, REMOVED_HOOK_LABELS)
    assert cluster.converge() == list_recreations(3)
