"""The PodDisruptionBudgets of an evictionStrategy, and the eviction webhook's decisions."""

import pytest

from controller.workloads.serving.eviction import review_eviction
from testkit.serving_cluster import ServingCluster
from testkit.servings import build_model_serving, build_role


def create_protected_cluster(*roles, webhook=False, replicas=3, **eviction):
    if "roleMinAvailable" in eviction:
        eviction["protectionLevel"] = "Role"
    cluster = ServingCluster(
        build_model_serving(*roles, replicas=replicas, strategy={"evictionStrategy": eviction}),
        eviction_webhook=webhook,
    )
    return cluster.converge()


def get_budgets(cluster):
    """Return each budget's `minAvailable`, and the number of pods that it selects."""
    return {
        name: (
            budget.spec["minAvailable"],
            sum(
                budget.spec["selector"]["matchLabels"].items() <= p.labels.items()
                for p in cluster.pods.values()
            ),
        )
        for name, budget in cluster["PodDisruptionBudget"].items()
    }


@pytest.mark.parametrize("webhook", [False, True])
def test_single_pod_units_get_exact_budget_that_follows_spec(webhook):
    cluster = create_protected_cluster(minAvailable="50%", webhook=webhook)
    assert get_budgets(cluster) == {"llm-eviction": (2, 3)}
    cluster.apply_workload(
        build_model_serving(replicas=5, strategy={"evictionStrategy": {"minAvailable": "50%"}})
    )
    assert get_budgets(cluster.converge()) == {"llm-eviction": (3, 5)}
    cluster.apply_workload(build_model_serving(replicas=5))
    assert get_budgets(cluster.converge()) == {}


@pytest.mark.parametrize("webhook", [False, True])
def test_multi_pod_units_get_budget_that_enforces_minimum_without_webhook(webhook):
    roles = build_role("prefill", 2), build_role("decode", 3, workers=2), build_role("unlisted", 2)
    minimums = {"prefill": 1, "decode": 1}
    cluster = create_protected_cluster(
        *roles, replicas=1, roleMinAvailable=minimums, webhook=webhook
    )
    assert get_budgets(cluster) == {
        "llm-0-prefill-eviction": (1, 2),
        "llm-0-decode-eviction": (7, 9),
    }


def review_pod_eviction(cluster, pod, *granted_pods):
    uids = cluster.get_uids()
    return review_eviction(
        cluster.build_snapshot(), uids[pod], {uids[name] for name in granted_pods}
    )


def test_ready_unit_is_evictable_only_above_minimum_and_disrupted_unit_always():
    cluster = create_protected_cluster(build_role(workers=1), minAvailable=2)
    assert review_pod_eviction(cluster, "llm-0-decode-0-0") == ""
    assert review_pod_eviction(cluster, "llm-0-decode-0-1", "llm-0-decode-0-0") is None
    assert "2 groups of llm are ready" in review_pod_eviction(
        cluster, "llm-1-decode-0-0", "llm-0-decode-0-0"
    )

    cluster.remove_object("Pod", "llm-2-decode-0-1")
    assert review_pod_eviction(cluster, "llm-0-decode-0-0")
    assert review_pod_eviction(cluster, "llm-2-decode-0-0") is None


def test_role_minimum_applies_per_group():
    roles = build_role("decode", 2, workers=1), build_role("prefill", workers=1)
    cluster = create_protected_cluster(*roles, replicas=2, roleMinAvailable={"decode": 1})
    cluster.set_pod_status("llm-0-decode-0-1", ready=False)
    assert review_pod_eviction(cluster, "llm-0-decode-1-0")
    assert review_pod_eviction(cluster, "llm-1-decode-1-0") == ""
    assert review_pod_eviction(cluster, "llm-0-prefill-0-0") is None


@pytest.mark.parametrize(
    "edit",
    [
        {"selector": {"matchLabels": {"x": "y"}}},
        {"selector": {"matchExpressions": [{"key": "x", "operator": "Exists"}]}},
        {"selector": None},
        {"minAvailable": None, "maxUnavailable": 3},
        {"unhealthyPodEvictionPolicy": "IfHealthyBudget"},
    ],
)
def test_edited_budget_is_repaired(edit):
    cluster = create_protected_cluster(minAvailable=1)
    expected = cluster["PodDisruptionBudget"]["llm-eviction"].spec
    cluster.patch_object("PodDisruptionBudget", "llm-eviction", {"spec": edit})
    assert cluster.converge()["PodDisruptionBudget"]["llm-eviction"].spec == expected
