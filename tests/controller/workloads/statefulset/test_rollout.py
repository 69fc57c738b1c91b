import pytest

from datastore.workloads.statefulset import SPECIFIED_DELETE_LABEL
from testkit.statefulset import build_in_place_strategy
from testkit.statefulset_cluster import (
    StatefulSetCluster,
    create_converged_set,
    list_operations,
    list_recreations,
)

DELETE_LABELS = {SPECIFIED_DELETE_LABEL: ""}
POLICIES = ["OrderedReady", "Parallel"]


def fail_readiness_probe(cluster, ordinal):
    cluster.sandboxes[ordinal].healthy = False
    cluster.sync_pods()


def get_update_order(labels, **unordered):
    cluster = create_converged_set(
        replicas=len(labels), rolling=build_in_place_strategy(unorderedUpdate=unordered)
    )
    for ordinal, pod_labels in enumerate(labels):
        cluster.label_pod(ordinal, pod_labels)
    cluster.edit_spec(image="engine:2")
    return [ordinal for _, ordinal in cluster.converge()]


@pytest.mark.parametrize("policy", POLICIES)
def test_default_strategy_recreates_pods_one_by_one_in_descending_order(policy):
    cluster = create_converged_set(podManagementPolicy=policy)
    cluster.edit_spec(image="engine:2")
    assert cluster.converge() == list_recreations(3, 2, 1, 0)
    assert cluster.status.fields["currentRevision"] == cluster.update_revision


@pytest.mark.parametrize(("limit", "expected"), [(2, [3, 2]), ("80%", [3, 2, 1]), ("10%", [3])])
def test_max_unavailable_rounds_down_to_at_least_one(limit, expected):
    cluster = create_converged_set(rolling={"maxUnavailable": limit})
    cluster.edit_spec(image="engine:2")
    assert cluster.converge(sync_pods=False) == list_operations("delete", *expected)


def test_unready_pod_in_partition_consumes_budget():
    cluster = create_converged_set(rolling={"partition": 1})
    fail_readiness_probe(cluster, 0)
    cluster.edit_spec(image="engine:2")
    assert cluster.converge() == []


def test_rollout_stops_at_first_available_pod_when_budget_is_exhausted():
    cluster = create_converged_set()
    fail_readiness_probe(cluster, 3)
    fail_readiness_probe(cluster, 1)
    cluster.edit_spec(image="engine:2")
    assert cluster.converge() == list_recreations(3)


def test_min_ready_seconds_delays_next_update():
    cluster = create_converged_set(rolling={"minReadySeconds": 30})
    cluster.edit_spec(image="engine:2")
    assert cluster.converge() == list_recreations(3)
    cluster.now += 29
    assert cluster.converge() == []
    assert (cluster.status.fields["readyReplicas"], cluster.status.fields["availableReplicas"]) == (
        4,
        3,
    )
    cluster.now += 1
    assert cluster.converge() == list_recreations(2)


def test_pods_within_min_ready_seconds_are_not_all_updated_at_once():
    cluster = StatefulSetCluster(rolling={"minReadySeconds": 30})
    cluster.converge()
    cluster.edit_spec(image="engine:2")
    assert cluster.converge() == list_recreations(3)


def test_partition_counts_desired_pods_and_applies_to_recreated_pods():
    cluster = create_converged_set(
        reserveOrdinals=[1], ordinals={"start": 1}, rolling={"partition": 2}
    )
    old_revision = cluster.update_revision
    cluster.edit_spec(image="engine:2")
    cluster.converge()
    cluster.remove_pod(3)
    cluster.remove_pod(4)
    cluster.converge()
    assert cluster.get_images() == {2: "engine:1", 3: "engine:1", 4: "engine:2", 5: "engine:2"}
    fields = cluster.status.fields
    assert (fields["currentReplicas"], fields["updatedReplicas"]) == (2, 2)
    assert fields["currentRevision"] == old_revision != fields["updateRevision"]


def test_pause_stops_updates_but_not_scaling():
    cluster = create_converged_set()
    cluster.edit_spec(image="engine:2", replicas=5, rolling={"paused": True})
    assert cluster.converge() == list_operations("create", 4)
    cluster.edit_spec(rolling={"paused": False})
    assert cluster.converge() == list_recreations(3, 2, 1, 0)


def test_on_delete_updates_only_deleted_pods():
    cluster = create_converged_set(updateStrategy={"type": "OnDelete"})
    cluster.edit_spec(image="engine:2")
    cluster.label_pod(2, DELETE_LABELS)
    cluster.remove_pod(1)
    assert cluster.converge() == list_operations("create", 1)
    assert list(cluster.get_images().values()) == ["engine:1", "engine:2", "engine:1", "engine:1"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("rolling", [{"podUpdatePolicy": "ReCreate"}, build_in_place_strategy()])
@pytest.mark.parametrize("fix", ["engine:1", "engine:3"])
def test_bad_image_stalls_at_budget_and_fix_completes_rollout(policy, rolling, fix):
    cluster = create_converged_set(podManagementPolicy=policy, rolling=rolling)
    cluster.edit_spec(image="bad")
    cluster.converge()
    cluster.remove_pod(1)  # It is recreated with the bad image, below a ready pod.
    cluster.converge()
    assert cluster.get_images() == {0: "engine:1", 1: "bad", 2: "engine:1", 3: "bad"}
    cluster.edit_spec(image=fix)
    cluster.converge()
    assert set(cluster.get_images().values()) == {fix}
    assert cluster.status.get_condition("Available").status


def test_bad_image_does_not_spread_to_unready_old_pods():
    cluster = create_converged_set()
    cluster.edit_spec(image="bad")
    cluster.converge()
    cluster.patch_pod(0, {"status": {"conditions": [{"type": "PodScheduled", "status": "False"}]}})
    assert cluster.converge() == []


def test_ordered_set_that_was_never_ready_is_updated():
    cluster = StatefulSetCluster(podManagementPolicy="OrderedReady")
    cluster.reconcile()
    cluster.sync_pods(start=False)
    fail_readiness_probe(cluster, 0)
    cluster.edit_spec(image="engine:2")
    assert cluster.converge() == list_recreations(0) + list_operations("create", 1, 2, 3)


def test_marked_pods_are_deleted_first_within_budget_despite_partition():
    cluster = create_converged_set(rolling={"partition": 2, "paused": True})
    cluster.edit_spec(image="engine:2")
    cluster.label_pod(0, DELETE_LABELS)
    cluster.label_pod(1, DELETE_LABELS)
    assert cluster.converge() == []
    cluster.edit_spec(rolling={"paused": False})
    assert cluster.converge() == list_recreations(1, 0, 3, 2)
    assert list(cluster.get_images().values()) == ["engine:1", "engine:1", "engine:2", "engine:2"]


def test_marked_unready_pod_is_recreated_under_in_place_only():
    cluster = create_converged_set(
        podManagementPolicy="OrderedReady", rolling={"podUpdatePolicy": "InPlaceOnly"}
    )
    fail_readiness_probe(cluster, 1)
    cluster.label_pod(1, DELETE_LABELS)
    assert cluster.converge() == list_recreations(1)


def test_weight_priority_sums_weights_and_breaks_ties_by_highest_ordinal():
    weights = [
        {"weight": 50, "matchSelector": {"matchLabels": {"a": "1"}}},
        {"weight": 30, "matchSelector": {"matchExpressions": [{"key": "b", "operator": "Exists"}]}},
    ]
    labels = [{"b": "x"}, {"a": "1", "b": "x"}, {"a": "1"}, {}, {"a": "2"}]
    assert get_update_order(labels, priorityStrategy={"weightPriority": weights}) == [1, 2, 0, 4, 3]


def test_order_priority_sorts_unlabeled_pods_first_then_by_trailing_number():
    keys = [{"orderedKey": "a"}, {"orderedKey": "b"}]
    labels = [{}, {"a": "z-10"}, {"a": "z-9", "b": "99"}, {"a": "none"}, {"b": "50"}]
    assert get_update_order(labels, priorityStrategy={"orderPriority": keys}) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("before", "after"),
    [("MMMuuu", "MuuMuM"), ("uuuuMM", "MuuuuM"), ("MMMMMuu", "MuMMuMM"), ("uuuM", "uuuM")],
)
def test_scatter_spreads_matching_pods_over_the_rollout(before, after):
    kinds = before[::-1]
    terms = [{"key": "kind", "value": "M"}]
    order = get_update_order([{"kind": kind} for kind in kinds], scatterStrategy=terms)
    assert "".join(kinds[ordinal] for ordinal in order) == after


def test_most_common_scatter_term_is_applied_first():
    labels = [{"kind": kind} for kind in "AAABBcc"]
    terms = [{"key": "kind", "value": value} for value in "BA"]
    order = get_update_order(labels, scatterStrategy=terms)
    assert "".join(labels[ordinal]["kind"] for ordinal in order) == "BAccAAB"


def test_unordered_partition_is_count_of_old_pods():
    priority = {"weightPriority": [{"weight": 1, "matchSelector": {"matchLabels": {"a": "1"}}}]}
    cluster = create_converged_set(
        rolling={"partition": 2, "unorderedUpdate": {"priorityStrategy": priority}}
    )
    cluster.label_pod(0, {"a": "1"})
    cluster.edit_spec(image="engine:2")
    assert cluster.converge() == list_recreations(0, 3)
    for ordinal in (0, 2):
        cluster.remove_pod(ordinal)
        cluster.converge()
    assert list(cluster.get_images().values()) == ["engine:2", "engine:1", "engine:1", "engine:2"]


def get_stalled_condition_after(cluster, seconds):
    cluster.now += seconds
    cluster.converge()
    return cluster.status.get_condition("Stalled")


def test_progress_deadline_is_suspended_while_paused_and_restarts_on_resume():
    cluster = create_converged_set(progressDeadlineSeconds=60)
    cluster.edit_spec(image="bad")
    assert not get_stalled_condition_after(cluster, 0)
    cluster.edit_spec(rolling={"paused": True})
    assert not get_stalled_condition_after(cluster, 1000)
    cluster.edit_spec(rolling={"paused": False})
    assert not any(get_stalled_condition_after(cluster, seconds) for seconds in (0, 59))
    assert "web-3 (ImagePullBackOff" in get_stalled_condition_after(cluster, 1).message


@pytest.mark.parametrize(
    "options",
    [
        {"rolling": {"partition": 2}},
        {"rolling": {"partition": 2, "unorderedUpdate": {}}},
        {"updateStrategy": {"type": "OnDelete"}},
    ],
)
def test_partition_and_on_delete_do_not_stall(options):
    cluster = create_converged_set(progressDeadlineSeconds=60, **options)
    cluster.edit_spec(image="engine:2")
    assert not any(get_stalled_condition_after(cluster, seconds) for seconds in (0, 1000))
    assert ("engine:1" in cluster.get_images().values(), cluster.status.fields["rollout"]) == (
        True,
        None,
    )


@pytest.mark.parametrize("edits", [({"replicas": 0}, {"image": "bad"}), ({"image": "bad"},)])
def test_scaling_to_zero_does_not_make_bad_image_stable(edits):
    cluster = create_converged_set(progressDeadlineSeconds=60)
    stable_revision = cluster.update_revision
    for edit in (*edits, {"replicas": 0}, {"replicas": 2}):
        cluster.edit_spec(**edit)
        cluster.converge()
        assert cluster.status.fields["stableRevision"] == stable_revision
    assert get_stalled_condition_after(cluster, 60)


def test_set_that_was_never_ready_stalls_without_stable_revision():
    cluster = StatefulSetCluster(replicas=0, progressDeadlineSeconds=60)
    for edit in ({}, {"image": "bad"}, {"replicas": 1}):
        cluster.edit_spec(**edit)
        cluster.converge()
        assert cluster.status.fields["stableRevision"] is None
        assert cluster.status.fields["currentRevision"]
    assert get_stalled_condition_after(cluster, 60)


@pytest.mark.parametrize("rolling", [False, True])
def test_current_revision_is_stable_with_status_of_first_release(rolling):
    cluster = create_converged_set(progressDeadlineSeconds=60)
    stable_revision = cluster.update_revision
    if rolling:
        cluster.edit_spec(image="bad")
        cluster.converge()
    else:
        cluster.sandboxes[1].healthy = False
        cluster.sync_pods()
    cluster.remove_status_fields("stableRevision", "rollout")
    cluster.converge()
    assert cluster.status.fields["stableRevision"] == stable_revision
    assert bool(get_stalled_condition_after(cluster, 61)) == rolling
