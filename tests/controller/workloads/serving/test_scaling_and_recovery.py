"""Scaling, and the units that each recovery policy recreates after a fault."""

from itertools import pairwise

import pytest

from controller.workloads.serving.planner import MAX_NEW_PODS, plan_groups
from controller.workloads.serving.snapshot import VolcanoSupport
from testkit.fake_cluster import ControllerCrashError
from testkit.serving_cluster import ServingCluster
from testkit.servings import build_model_serving, build_role

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
GROUP_PODS = ["decode-0-0", "decode-0-1", "decode-1-0", "decode-1-1", "prefill-0-0"]


def set_cost(cluster, pod, cost):
    cluster.patch_object("Pod", pod, {"metadata": {"annotations": {DELETION_COST: cost}}})


def test_scale_down_orders_by_partition_readiness_deletion_cost_and_ordinal():
    def build_serving(group_count):
        return build_model_serving(
            build_role(workers=1), replicas=group_count, rolling={"partition": 1}
        )

    cluster = ServingCluster(build_serving(6)).converge()
    cluster.set_pod_status("llm-0-decode-0-0", ready=False)
    cluster.set_pod_status("llm-2-decode-0-1", ready=False)
    set_cost(cluster, "llm-1-decode-0-0", "5")
    set_cost(cluster, "llm-1-decode-0-1", "-6")
    set_cost(cluster, "llm-5-decode-0-0", "1")
    set_cost(cluster, "llm-4-decode-0-0", "not a number")
    order = []
    for group_count in reversed(range(6)):
        cluster.apply_workload(build_serving(group_count))
        cluster.reconcile()
        order.append(int(cluster.get_terminating_pods()[0].split("-")[1]))
        cluster.converge()
    assert order == [2, 1, 4, 3, 5, 0]
    assert not cluster["Service"]


def test_scale_up_fills_lowest_ordinals_without_waiting_for_readiness():
    cluster = ServingCluster(build_model_serving(build_role(replicas=3))).converge()
    set_cost(cluster, "llm-0-decode-1-0", "-1")
    cluster.apply_workload(build_model_serving(build_role(replicas=2)))
    assert sorted(cluster.converge().pods) == ["llm-0-decode-0-0", "llm-0-decode-2-0"]
    cluster.apply_workload(build_model_serving(build_role(replicas=4)))
    created = [name for verb, _, name in cluster.reconcile() if verb == "Create"]
    assert created == ["llm-0-decode-1-0", "llm-0-decode-3-0"]


def test_deleted_unit_is_recreated_only_after_its_pods_and_service_are_gone():
    cluster = ServingCluster(build_model_serving(build_role(replicas=2, workers=1))).converge()
    cluster.terminate_pod("llm-0-decode-1-0")
    cluster.reconcile()
    assert cluster.reconcile() == []
    cluster.sync_pods()
    assert cluster.reconcile() == [("Delete", "Service", "llm-0-decode-1-0")]
    assert [kind for _, kind, _ in cluster.reconcile()] == ["Pod", "Pod", "Service"]


def test_role_scales_to_zero_and_back_under_role_strategy():
    def build_serving(replicas):
        return build_model_serving(
            build_role("prefill", replicas), build_role("decode"), by_role=True
        )

    cluster = ServingCluster(build_serving(2)).converge()
    cluster.apply_workload(build_serving(0))
    assert list(cluster.converge().pods) == ["llm-0-decode-0-0"]
    assert cluster.status.get_condition("Available").status
    cluster.apply_workload(build_serving(1))
    assert len(cluster.converge().pods) == 2


def test_huge_replica_count_is_created_in_batches():
    cluster = ServingCluster(
        build_model_serving(build_role(replicas=2**31 - 1), replicas=2**31 - 1)
    )
    assert sum(group.size for group in plan_groups(cluster.build_snapshot())) == MAX_NEW_PODS
    assert len(cluster.reconcile()) == 200
    assert cluster.status.get_condition("Available").reason == "PodsNotCreated"


def build_two_group_serving(policy, decode=2, **template):
    roles = build_role("prefill"), build_role("decode", decode, workers=1)
    return build_model_serving(*roles, replicas=2, recoveryPolicy=policy, template=template)


def get_replaced_pods(cluster, uids_before):
    uids_after = cluster.converge().get_uids()
    assert uids_after.keys() == uids_before.keys()
    return sorted(
        name.removeprefix("llm-0-") for name in uids_after if uids_after[name] != uids_before[name]
    )


FAULTS = {
    "deleted": ServingCluster.terminate_pod,
    "removed while the controller was down": lambda cluster, pod: cluster.remove_object("Pod", pod),
    "failed": lambda cluster, pod: cluster.set_pod_status(pod, ready=False, phase="Failed"),
    "exited": lambda cluster, pod: cluster.set_pod_status(pod, ready=False, phase="Succeeded"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("policy", "pod", "expected"),
    [
        ("RoleRecreate", "decode-1-0", ["decode-1-0", "decode-1-1"]),
        ("RoleRecreate", "decode-1-1", ["decode-1-0", "decode-1-1"]),
        ("ServingGroupRecreate", "decode-1-1", GROUP_PODS),
        ("ServingGroupRecreate", "prefill-0-0", GROUP_PODS),
        ("None", "decode-1-0", ["decode-1-0"]),
        ("None", "decode-1-1", ["decode-1-1"]),
    ],
)
def test_lost_pod_recreates_unit_of_recovery_policy(policy, pod, expected, fault):
    cluster = ServingCluster(build_two_group_serving(policy)).converge()
    uids_before = cluster.get_uids()
    FAULTS[fault](cluster, f"llm-0-{pod}")
    assert get_replaced_pods(cluster, uids_before) == expected


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("RoleRecreate", GROUP_PODS[:2]), ("ServingGroupRecreate", GROUP_PODS), ("None", [])],
)
def test_restarted_unready_pod_is_faulty_except_under_none(policy, expected):
    cluster = ServingCluster(build_two_group_serving(policy)).converge()
    uids_before = cluster.get_uids()
    cluster.set_pod_status("llm-0-decode-0-1", ready=False, restarts=1)
    assert get_replaced_pods(cluster, uids_before) == expected


def test_unready_pod_is_reported_but_not_recreated():
    cluster = ServingCluster(build_two_group_serving("RoleRecreate")).converge()
    cluster.set_pod_status("llm-0-decode-0-1", ready=False)
    assert cluster.reconcile() == []
    assert cluster.status.fields["availableReplicas"] == 1


def test_grace_period_resets_when_pod_recovers():
    cluster = ServingCluster(
        build_two_group_serving("RoleRecreate", restartGracePeriodSeconds=60)
    ).converge()
    for cluster.now, ready in ((0, False), (59, False), (59.5, True), (70, False), (129, False)):
        cluster.set_pod_status("llm-0-prefill-0-0", ready=ready, restarts=1)
        assert cluster.reconcile() == []
        assert cluster.status.get_condition("Available").status == ready
    cluster.now = 130
    assert cluster.reconcile() == [("Delete", "Pod", "llm-0-prefill-0-0")]


def test_rejected_worker_does_not_delete_entry_pod():
    cluster = ServingCluster(build_model_serving(build_role(workers=2)))
    cluster.exceeds_quota = lambda manifest: manifest["metadata"]["name"] == "llm-0-decode-0-2"
    uids_before = cluster.converge().get_uids()
    cluster.exceeds_quota = lambda manifest: False
    assert uids_before.items() < cluster.converge().get_uids().items()


@pytest.mark.parametrize("write_limit", range(6))
def test_scaling_role_down_and_up_is_not_treated_as_lost_replica(write_limit):
    cluster = ServingCluster(build_two_group_serving("ServingGroupRecreate", decode=3)).converge()
    prefill = {name: uid for name, uid in cluster.get_uids().items() if "prefill" in name}
    cluster.apply_workload(build_two_group_serving("ServingGroupRecreate", decode=1))
    with pytest.raises(ControllerCrashError):
        cluster.reconcile(write_limit=write_limit)
    cluster.sync_pods()
    cluster.apply_workload(build_two_group_serving("ServingGroupRecreate", decode=4))
    assert prefill.items() < cluster.converge().get_uids().items()
    assert len(cluster.pods) == 2 * 9


@pytest.mark.parametrize("policy", ["RoleRecreate", "ServingGroupRecreate", "None"])
def test_negative_grace_period_recreates_only_deleted_pods(policy):
    cluster = ServingCluster(
        build_two_group_serving(policy, restartGracePeriodSeconds=-1)
    ).converge()
    uids_before = cluster.get_uids()
    cluster.set_pod_status("llm-0-prefill-0-0", ready=False, phase="Failed")
    for cluster.now in (0, 10**9):
        assert get_replaced_pods(cluster, uids_before) == []
    cluster.terminate_pod("llm-0-prefill-0-0")
    assert "prefill-0-0" in get_replaced_pods(cluster, uids_before)


def test_repeated_failures_back_off_exponentially_and_reset():
    cluster, pod, replaced_at = (
        ServingCluster(build_model_serving()).converge(),
        "llm-0-decode-0-0",
        [],
    )
    for cluster.now in range(1200):
        uid = cluster.pods[pod].uid
        cluster.set_pod_status(pod, ready=False, phase="Failed")
        if cluster.converge().pods[pod].uid != uid:
            replaced_at.append(cluster.now)
    delays = [later - earlier - 1 for earlier, later in pairwise(replaced_at)]
    assert delays == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert cluster.status.get_condition("BackingOff").message == (
        f"{pod} has failed 13 times in a row (Failed), so it is replaced after 300 s"
    )

    cluster.now += 300
    assert cluster.converge().status.get_condition("BackingOff") is None
    cluster.now += 600
    cluster.set_pod_status(pod, ready=False, phase="Failed")
    assert cluster.reconcile() == [("Delete", "Pod", pod)]


@pytest.mark.parametrize("former", ["default-schedular", "volcano"])
def test_pod_waiting_for_former_scheduler_is_replaced(former):
    cluster = ServingCluster(
        build_model_serving(replicas=2, schedulerName=former), VolcanoSupport.GANGS
    )
    cluster.reconcile()
    cluster.sync_pods(["llm-0-decode-0-0"])
    cluster.reconcile()
    assert cluster.get_terminating_pods() == []
    cluster.apply_workload(build_model_serving(replicas=2, schedulerName="default-scheduler"))
    cluster.reconcile()
    assert cluster.get_terminating_pods() == ["llm-1-decode-0-0"]


def test_scheduler_injected_by_webhook_is_not_fault():
    cluster = ServingCluster(build_model_serving(schedulerName="ours"))
    cluster.reconcile()
    cluster.patch_object("Pod", "llm-0-decode-0-0", {"spec": {"schedulerName": "injected"}})
    cluster.reconcile()
    assert (cluster.pods["llm-0-decode-0-0"].pending_scheduler, cluster.get_terminating_pods()) == (
        "injected",
        [],
    )
