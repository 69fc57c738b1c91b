"""Which units a rollout deletes, and the revision of their replacements."""

import pytest

from controller.workloads.serving import names
from controller.workloads.serving.planner import get_group_budget, get_role_budgets
from testkit.fake_cluster import ControllerCrashError
from testkit.serving_cluster import ServingCluster
from testkit.servings import build_model_serving, build_role


def build_serving(level, image, desired, **policy):
    """Build `desired` groups of one pod, or one group of `desired` role replicas."""
    if level == "group":
        return build_model_serving(build_role(image=image), replicas=desired, rolling=policy)
    decode = build_role(replicas=desired, image=image, **policy)
    return build_model_serving(decode, by_role=True)


def get_pod_name(level, ordinal):
    return f"llm-{ordinal}-decode-0-0" if level == "group" else f"llm-0-decode-{ordinal}-0"


def create_cluster_in_state(state, level, desired, **policy):
    """`state` has a letter per unit.

    O and o: old, ready or not. N and n: new. x: terminating. ?: unknown revision.
    """
    units = state.split()
    new = ServingCluster(build_serving(level, "engine:2", len(units))).converge()
    cluster = ServingCluster(build_serving(level, "engine:1", len(units))).converge()
    for manifest in new.documents["ControllerRevision"].values():
        cluster.create_object("ControllerRevision", manifest)
    for ordinal, unit in enumerate(units):
        pod = get_pod_name(level, ordinal)
        if unit in "Nn":
            cluster.create_object("Pod", new.documents["Pod"][pod])
        if unit in "on":
            cluster.set_pod_status(pod, ready=False)
        if unit == "x":
            cluster.terminate_pod(pod)
        if unit == "?":
            labels = {names.ROLE_HASH: None, names.REVISION: "lost"}
            cluster.patch_object("Pod", pod, {"metadata": {"labels": labels}})
    cluster.apply_workload(build_serving(level, "engine:2", desired, **policy))
    return cluster


def get_deleted_pods(writes):
    return sorted(name for verb, kind, name in writes if (verb, kind) == ("Delete", "Pod"))


@pytest.mark.parametrize(
    ("level", "desired", "unavailable", "partition", "state", "ordinals"),
    [
        ("group", 4, 2, 0, "O O O O", [3, 2]),
        ("group", 4, 1, 0, "O O O n", []),
        ("group", 5, "50%", "30%", "O O O n N", [2]),
        ("role", 4, 3, 0, "O O O o", [3, 2, 1]),
        ("role", 4, 2, 0, "O o O o", [3, 1]),
        ("role", 4, 1, 0, "O O x n", []),
        ("role", None, 1, 0, "O", [0]),
        ("role", 3, 1, 0, "O O ?", [1]),
    ],
)
def test_rollout_deletes_expected_ordinals(level, desired, unavailable, partition, state, ordinals):
    cluster = create_cluster_in_state(
        state, level, desired, maxUnavailable=unavailable, partition=partition
    )
    assert get_deleted_pods(cluster.reconcile()) == sorted(
        get_pod_name(level, ordinal) for ordinal in ordinals
    )


@pytest.mark.parametrize("level", ["group", "role"])
class TestAtBothLevels:
    def test_broken_unit_is_replaced_first_after_image_fix(self, level):
        cluster = ServingCluster(build_serving(level, "engine:1", 4)).converge()
        cluster.apply_workload(build_serving(level, "bad", 4))
        assert list(cluster.converge().get_images().values()) == ["engine:1"] * 3 + ["bad"]
        cluster.apply_workload(build_serving(level, "engine:2", 4))
        assert get_deleted_pods(cluster.reconcile()) == [get_pod_name(level, 3)]
        assert set(cluster.converge().get_images().values()) == {"engine:2"}

    def test_unready_protected_unit_consumes_budget(self, level):
        cluster = create_cluster_in_state("o O O O", level, 4, maxUnavailable=2, partition=1)
        assert get_deleted_pods(cluster.reconcile()) == [get_pod_name(level, 3)]

    def test_unready_outdated_unit_is_kept_at_zero_budget(self, level):
        assert get_deleted_pods(create_cluster_in_state("o O O n", level, 4).reconcile()) == []

    def test_deletion_cost_does_not_affect_rollout_order(self, level):
        cluster = create_cluster_in_state("O O O", level, 3)
        cost = {"controller.kubernetes.io/pod-deletion-cost": "-100"}
        cluster.patch_object("Pod", get_pod_name(level, 0), {"metadata": {"annotations": cost}})
        assert get_deleted_pods(cluster.reconcile()) == [get_pod_name(level, 2)]

    def test_max_unavailable_percentage_resolves_to_at_least_one(self, level):
        cluster = create_cluster_in_state("O O", level, 2, maxUnavailable="10%")
        snapshot = cluster.build_snapshot()
        assert (
            get_role_budgets(snapshot).get("decode", get_group_budget(snapshot)).max_unavailable
            == 1
        )
        assert set(cluster.converge().get_images().values()) == {"engine:2"}

    def test_lost_protected_unit_is_recreated_at_old_revision(self, level):
        cluster = create_cluster_in_state("O O O", level, 3, partition=1).converge()
        cluster.terminate_pod(get_pod_name(level, 0))
        cluster.reconcile()
        cluster.exceeds_quota = lambda manifest: True  # No pod has the old revision now.
        cluster.converge()
        cluster.exceeds_quota = lambda manifest: False
        assert list(cluster.converge().get_images().values()) == [
            "engine:1",
            "engine:2",
            "engine:2",
        ]

    @pytest.mark.parametrize("surge", [0, 1])
    def test_ordinal_gap_in_partition_deletes_no_protected_unit(self, level, surge):
        cluster = create_cluster_in_state("O O O O", level, 3, partition=2, maxSurge=surge)
        cluster.remove_object("Pod", get_pod_name(level, 0))
        kept = {get_pod_name(level, n): cluster.get_uids()[get_pod_name(level, n)] for n in (1, 2)}
        assert kept.items() <= cluster.converge().get_uids().items()
        assert list(cluster.get_images().values()) == ["engine:1", "engine:1", "engine:2"]
        cluster.remove_object("Pod", get_pod_name(level, 1))
        assert list(cluster.converge().get_images().values()) == [
            "engine:1",
            "engine:1",
            "engine:2",
        ]
        assert cluster.get_uids()[get_pod_name(level, 2)] == kept[get_pod_name(level, 2)]

    def test_protected_unit_lost_during_rollout_is_not_treated_as_gap(self, level):
        cluster = create_cluster_in_state("O O n", level, 3, partition=1)
        cluster.reconcile()
        cluster.remove_object("Pod", get_pod_name(level, 0))
        cluster.reconcile()
        assert cluster.get_image(get_pod_name(level, 0)) == "engine:1"

    def test_lowering_the_partition_finishes_the_rollout(self, level):
        cluster = create_cluster_in_state("O O O", level, 3, partition=2).converge()
        cluster.apply_workload(build_serving(level, "engine:2", 3))
        assert set(cluster.converge().get_images().values()) == {"engine:2"}

    def test_third_revision_is_kept_while_in_use(self, level):
        cluster = create_cluster_in_state("O O O", level, 3, partition=1).converge()
        third = build_serving(level, "engine:3", 3, partition=2)
        third["spec"]["revisionHistoryLimit"] = 0
        cluster.apply_workload(third)
        assert list(cluster.converge().get_images().values()) == [
            "engine:1",
            "engine:2",
            "engine:3",
        ]
        assert len(cluster["ControllerRevision"]) == 3

    def test_unit_with_unknown_revision_is_kept_and_reported(self, level):
        cluster = create_cluster_in_state("O O ?", level, 3).converge()
        assert list(cluster.get_images().values()) == ["engine:2", "engine:2", "engine:1"]
        available = cluster.status.get_condition("Available")
        assert available.status
        assert get_pod_name(level, 2) in available.message


def test_each_role_of_each_group_has_its_own_budget():
    def build_revision(image):
        roles = (
            build_role("prefill", 2, image=image),
            build_role("decode", 4, image=image, maxUnavailable=2),
        )
        return build_model_serving(*roles, replicas=2, by_role=True)

    cluster = ServingCluster(build_revision("engine:1")).converge()
    cluster.apply_workload(build_revision("engine:2"))
    assert get_deleted_pods(cluster.reconcile()) == [
        f"llm-{group}-{replica}-0"
        for group in (0, 1)
        for replica in ("decode-2", "decode-3", "prefill-1")
    ]


def test_role_rollout_and_strategy_change_leave_other_roles_unchanged():
    def build_revision(image, by_role=True):
        return build_model_serving(
            build_role("prefill"), build_role("decode", 2, image=image), by_role=by_role
        )

    cluster = ServingCluster(build_revision("engine:1")).converge()
    prefill = cluster.pods["llm-0-prefill-0-0"]
    cluster.apply_workload(build_revision("engine:2"))
    assert cluster.converge().pods["llm-0-prefill-0-0"] == prefill
    assert cluster.status.fields["updatedReplicas"] == 1
    cluster.apply_workload(build_revision("engine:2", by_role=False))
    assert cluster.reconcile() == []


def test_partly_updated_group_is_outdated_regardless_of_pod_order():
    cluster = create_cluster_in_state("N O", "role", 2)
    cluster.apply_workload(build_model_serving(build_role(replicas=2, image="engine:2")))
    assert set(cluster.converge().get_images().values()) == {"engine:2"}


def test_removed_role_is_deleted_immediately_under_role_strategy():
    cluster = ServingCluster(
        build_model_serving(build_role("prefill", 3), build_role("decode"), by_role=True)
    ).converge()
    cluster.apply_workload(build_model_serving(build_role("decode"), by_role=True))
    assert get_deleted_pods(cluster.reconcile()) == [f"llm-0-prefill-{r}-0" for r in range(3)]


@pytest.mark.parametrize("surge", [0, 1])
def test_renamed_role_is_kept_until_successor_with_surge_is_ready(surge):
    cluster = ServingCluster(build_model_serving(build_role("a"), by_role=True)).converge()
    for name in "bc":
        cluster.apply_workload(
            build_model_serving(build_role(name, image="bad", maxSurge=surge), by_role=True)
        )
        assert sorted(cluster.converge().pods) == ["llm-0-a-0-0"] * surge + [f"llm-0-{name}-0-0"]
    cluster.apply_workload(build_model_serving(build_role("c", maxSurge=surge), by_role=True))
    assert cluster.converge().get_images() == {"llm-0-c-0-0": "engine:1"}
    assert cluster.status.get_condition("Available").status


def test_removed_role_does_not_wait_for_role_from_earlier_edit():
    cluster = ServingCluster(build_model_serving(build_role("a"), by_role=True)).converge()
    cluster.apply_workload(
        build_model_serving(build_role("a"), build_role("b", maxSurge=1), by_role=True)
    )
    cluster.converge()
    cluster.exceeds_quota = lambda manifest: (
        manifest.get("kind") == "Pod" and len(cluster.pods) >= 2
    )
    cluster.apply_workload(build_model_serving(build_role("b", 2, maxSurge=1), by_role=True))
    assert sorted(cluster.converge().pods) == ["llm-0-b-0-0", "llm-0-b-1-0"]


def test_old_group_keeps_its_roles_sizes_and_templates():
    def build_revision(*roles):
        return build_model_serving(*roles, replicas=2, rolling={"partition": 1})

    cluster = ServingCluster(
        build_revision(build_role("prefill", 1), build_role("decode", workers=1))
    ).converge()
    cluster.apply_workload(
        build_revision(build_role("prefill", 2), build_role("decode", workers=1))
    )
    cluster.converge()
    cluster.apply_workload(
        build_revision(
            build_role("encode", image="engine:2"), build_role("decode", 2, image="engine:2")
        )
    )
    cluster.converge()
    cluster.terminate_pod("llm-0-prefill-1-0")
    old = ["decode-0-0", "decode-0-1", "decode-1-0", "decode-1-1", "prefill-0-0", "prefill-1-0"]
    assert cluster.converge().get_images() == {
        **{f"llm-0-{pod}": "engine:1" for pod in old},
        **{f"llm-1-{pod}": "engine:2" for pod in ("decode-0-0", "decode-1-0", "encode-0-0")},
    }
    assert cluster.status.fields["availableReplicas"] == 2


def test_adding_role_recreates_groups():
    cluster = ServingCluster(build_model_serving(build_role("decode"), replicas=2)).converge()
    cluster.apply_workload(
        build_model_serving(build_role("decode"), build_role("prefill"), replicas=2)
    )
    assert [write for write in cluster.reconcile() if write[1] == "Pod"] == [
        ("Delete", "Pod", "llm-1-decode-0-0")
    ]
    assert len(cluster.converge().pods) == 4


def test_group_with_unready_pod_is_replaced_first_when_all_groups_are_unready():
    cluster = ServingCluster(build_model_serving(build_role(replicas=1), replicas=3)).converge()
    cluster.set_pod_status("llm-0-decode-0-0", ready=False)
    cluster.apply_workload(
        build_model_serving(build_role(replicas=2, image="engine:2"), replicas=3)
    )
    assert get_deleted_pods(cluster.reconcile()) == ["llm-0-decode-0-0"]


@pytest.mark.parametrize(
    "change",
    [
        {"schedulerName": "other"},
        {"recoveryPolicy": "None"},
        {"plugins": [{"name": "demo-pod-tweaks", "config": {"runtimeClassName": "nvidia"}}]},
        {"template": {"drainSeconds": 5, "restartGracePeriodSeconds": 9}},
    ],
)
def test_change_outside_roles_starts_no_rollout(change):
    cluster = ServingCluster(build_model_serving()).converge()
    cluster.apply_workload(build_model_serving(**change))
    assert cluster.reconcile() == []


@pytest.mark.parametrize("policy", ["RoleRecreate", "ServingGroupRecreate", "None"])
@pytest.mark.parametrize("by_role", [False, True])
def test_crash_before_any_write_does_not_change_pod_writes(by_role, policy):
    if by_role and policy == "ServingGroupRecreate":
        policy = "RoleRecreate"

    def run_rollout(crash_index):
        def build_revision(image):
            roles = build_role("prefill", 2, 2, image), build_role("decode", 2, 0, image)
            return build_model_serving(*roles, replicas=2, by_role=by_role, recoveryPolicy=policy)

        cluster = ServingCluster(build_revision("engine:1")).converge()
        cluster.apply_workload(build_revision("engine:2"))
        cluster.writes.clear()
        while crash_index is not None:
            try:
                assert (
                    cluster.reconcile(write_limit=crash_index - len(cluster.writes)) or cluster.pods
                )
            except ControllerCrashError:
                break
            cluster.sync_pods()
        return cluster.converge().writes

    def get_pod_writes(writes):
        return sorted(w for w in writes if w[1] == "Pod" and w[0] != "Patch")

    baseline = run_rollout(None)
    assert len(get_pod_writes(baseline)) == 2 * 16
    last = max(i for i, write in enumerate(baseline) if write[1] == "Pod")
    for crash_index in range(1, last + 1):
        assert get_pod_writes(run_rollout(crash_index)) == get_pod_writes(baseline), crash_index
