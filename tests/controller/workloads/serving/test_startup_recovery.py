"""A recovery must not delete a pod that is still being scheduled, pulled or initialized."""

import pytest

from testkit.serving_cluster import ServingCluster
from testkit.servings import build_model_serving, build_role

ENTRY, WORKER = "llm-0-decode-0-0", "llm-0-decode-0-1"
POLICIES = ["RoleRecreate", "ServingGroupRecreate"]

RUNNING = {"running": {}}
BACK_OFF = {"waiting": {"reason": "CrashLoopBackOff"}}
COMPLETED = {"terminated": {"exitCode": 0}}


def build_container_status(state, restart_count=0, name="engine"):
    return {"name": name, "state": state, "restartCount": restart_count, "containerID": "id"}


def build_pending_status(reason, *init_statuses):
    containers = [{"name": "engine", "state": {"waiting": {"reason": reason}}}]
    return {
        "phase": "Pending",
        "containerStatuses": containers,
        "initContainerStatuses": list(init_statuses),
    }


def build_init_status(state, restart_count=0):
    init_status = build_container_status(state, restart_count, "download")
    return build_pending_status("PodInitializing", init_status)


STARTUP_STATUSES = {
    "unscheduled": {"phase": "Pending"},
    "pulling": build_pending_status("ContainerCreating"),
    "retrying the pull": build_pending_status("ImagePullBackOff"),
    "running an init container": build_init_status(RUNNING),
    "pulling after an init container's retry": build_init_status(COMPLETED, 1),
}


def set_status(cluster, pod, status):
    cluster.patch_object("Pod", pod, {"status": None})
    cluster.patch_object("Pod", pod, {"status": status})


def set_running(cluster, pod, state=RUNNING, restart_count=0):
    containers = [build_container_status(state, restart_count)]
    set_status(cluster, pod, {"phase": "Running", "containerStatuses": containers})


def create_cluster(policy, *roles):
    cluster = ServingCluster(
        build_model_serving(*roles or [build_role(workers=1)], recoveryPolicy=policy)
    )
    cluster.reconcile()
    cluster.reconcile()
    return cluster


def get_deleted_pods(cluster):
    cluster.reconcile()
    cluster.reconcile()
    return cluster.get_terminating_pods()


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("startup", STARTUP_STATUSES)
def test_restarts_during_a_siblings_startup_are_never_faults(policy, startup):
    cluster = create_cluster(policy)
    set_status(cluster, WORKER, STARTUP_STATUSES[startup])
    set_running(cluster, ENTRY, BACK_OFF, restart_count=2)
    assert get_deleted_pods(cluster) == []

    cluster.restart_controller()
    set_running(cluster, WORKER)
    set_running(cluster, ENTRY, restart_count=3)  # The restart that was in back-off.
    assert get_deleted_pods(cluster) == []

    set_running(cluster, ENTRY, restart_count=4)
    assert get_deleted_pods(cluster) == [ENTRY, WORKER]


@pytest.mark.parametrize("policy", POLICIES)
def test_init_container_may_retry_while_the_entry_pod_pulls(policy):
    cluster = create_cluster(policy)
    set_status(cluster, WORKER, build_init_status(BACK_OFF, 3))
    assert get_deleted_pods(cluster) == []
    set_status(cluster, WORKER, build_init_status(RUNNING, 4))
    set_running(cluster, ENTRY, restart_count=1)
    assert get_deleted_pods(cluster) == []


@pytest.mark.parametrize("state", [RUNNING, BACK_OFF])
def test_init_container_restart_is_a_fault_if_no_other_pod_is_starting(state):
    cluster = create_cluster("RoleRecreate")
    set_running(cluster, ENTRY)
    set_status(cluster, WORKER, build_init_status(state, 1))
    assert get_deleted_pods(cluster) == [ENTRY, WORKER]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "fail",
    [
        ServingCluster.terminate_pod,
        lambda cluster, pod: cluster.set_pod_status(pod, ready=False, phase="Failed"),
    ],
)
def test_lost_pod_is_replaced_alone_while_its_sibling_pulls(policy, fail):
    cluster = create_cluster(policy)
    uids = cluster.get_uids()
    fail(cluster, ENTRY)
    assert get_deleted_pods(cluster) == [ENTRY]
    cluster.remove_object("Pod", ENTRY)
    cluster.reconcile()
    assert dict(cluster.converge().get_uids().items() & uids.items()) == {WORKER: uids[WORKER]}


def test_group_is_not_recreated_while_another_role_pulls():
    cluster = create_cluster("ServingGroupRecreate", build_role("prefill"), build_role(workers=1))
    set_running(cluster, ENTRY, restart_count=1)
    set_running(cluster, WORKER)
    assert get_deleted_pods(cluster) == [ENTRY, WORKER]
    prefill_uid = cluster.get_uids()["llm-0-prefill-0-0"]
    assert cluster.converge().get_uids()["llm-0-prefill-0-0"] == prefill_uid


def test_losing_a_replica_that_never_started_does_not_recreate_its_group():
    cluster = create_cluster("ServingGroupRecreate", build_role(replicas=1)).converge()
    uids = cluster.get_uids()
    cluster.apply_workload(
        build_model_serving(build_role(replicas=2), recoveryPolicy="ServingGroupRecreate")
    )
    assert get_deleted_pods(cluster) == []
    cluster.remove_object("Pod", "llm-0-decode-1-0")
    assert uids.items() < cluster.converge().get_uids().items()


def test_restart_is_not_a_fault_while_a_sibling_pulls_for_an_in_place_update():
    def build_serving(image):
        return build_model_serving(
            build_role(workers=1, image=image), strategy={"updateMethod": "InPlace"}
        )

    cluster = ServingCluster(build_serving("engine:1")).converge()
    cluster.apply_workload(build_serving("engine:2"))
    cluster.reconcile()
    cluster.sync_pods([ENTRY])
    cluster.sync_pods([WORKER], start=False)
    cluster.set_pod_status(ENTRY, ready=False, restarts=2)
    assert get_deleted_pods(cluster) == []
    cluster.sync_pods([WORKER])
    assert get_deleted_pods(cluster) == []
