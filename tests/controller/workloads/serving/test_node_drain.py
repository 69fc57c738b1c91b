"""No eviction that the PodDisruptionBudgets allow, at any time, violates the minimum.

`is_evictable` models the API server's eviction handler and the disruption controller. The tests in
tests/cluster/serving/test_eviction.py run the real ones.
"""

import random
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from controller.workloads.serving.update_state import get_active_update
from testkit.fake_cluster import ControllerCrashError
from testkit.serving_cluster import ServingCluster
from testkit.servings import LABEL, build_model_serving, build_role

MINIMUM = 2
GROUP_LEVEL = {"minAvailable": MINIMUM}
ROLE_LEVEL = {"protectionLevel": "Role", "roleMinAvailable": {"decode": MINIMUM}}


def build_serving(level, unit_count=3, workers=3, image="engine:1", method="Recreate", **spec):
    by_role = level is ROLE_LEVEL and spec.get("recoveryPolicy") != "ServingGroupRecreate"
    group_count, replica_count = (unit_count, 1) if level is GROUP_LEVEL else (1, unit_count)
    return build_model_serving(
        build_role("decode", replica_count, workers, image),
        *[build_role("prefill")] * bool(workers),
        replicas=group_count,
        by_role=by_role,
        strategy={"evictionStrategy": level, "updateMethod": method},
        **spec,
    )


def selects_pod(budget, pod):
    selector = budget.spec["selector"]
    return selector["matchLabels"].items() <= pod.labels.items() and all(
        (pod.labels[term["key"]] in term["values"]) == (term["operator"] == "In")
        for term in selector.get("matchExpressions", ())
    )


def is_evictable(cluster, name, cached_pods=None):
    """`cached_pods` is the disruption controller's view of the pods, by default the current one."""
    pod = cluster.pods[name]
    budgets = [
        budget for budget in cluster["PodDisruptionBudget"].values() if selects_pod(budget, pod)
    ]
    if not budgets or pod.phase != "Running" or pod.terminating:
        return True
    [budget] = budgets
    pods = (cached_pods or cluster.pods).values()
    allowed = sum(p.ready and selects_pod(budget, p) for p in pods) - budget.spec["minAvailable"]
    if pod.ready:
        return allowed > 0
    return allowed >= 0 or budget.spec["unhealthyPodEvictionPolicy"] == "AlwaysAllow"


def get_evictable_pods(cluster, cached_pods=None):
    return [name for name in sorted(cluster.pods) if is_evictable(cluster, name, cached_pods)]


def count_serving_units(cluster, level):
    """Count the serving decode replicas. At group level, their prefill pod must serve too."""
    units = defaultdict(list)
    for pod in cluster.pods.values():
        if level is GROUP_LEVEL:
            units[pod.labels[f"{LABEL}group-name"]].append(pod)
        elif "decode" in pod.name:
            units[pod.labels[f"{LABEL}role-id"]].append(pod)
    roles = cluster.spec.template.roles
    size = (
        sum(role_spec.pods_per_replica for role_spec in roles)
        if level is GROUP_LEVEL
        else roles[0].pods_per_replica
    )
    return sum(
        sum(p.ready and not get_active_update(p) for p in pods) == size for pods in units.values()
    )


def run_drain(cluster, level, rng):
    """Evict random pods between the controller's writes, and return the eviction count."""
    eviction_count = 0
    for _ in range(60):
        running = [name for name in get_evictable_pods(cluster) if cluster.pods[name].ready]
        if running and rng.random() < 0.7:
            cluster.terminate_pod(rng.choice(running))
            eviction_count += 1
        if rng.random() < 0.5:
            cluster.sync_pods([name for name in cluster.pods if rng.random() < 0.8])
        with suppress(ControllerCrashError):
            cluster.reconcile(write_limit=rng.choice([None, None, 1, 2]))
        assert count_serving_units(cluster, level) >= MINIMUM
    return eviction_count


@pytest.mark.parametrize("webhook", [False, True], ids=["no webhook", "unreachable webhook"])
@pytest.mark.parametrize("policy", ["RoleRecreate", "ServingGroupRecreate", "None"])
@pytest.mark.parametrize("level", [GROUP_LEVEL, ROLE_LEVEL], ids=["ServingGroup", "Role"])
def test_drain_keeps_the_minimum(level, policy, webhook):
    for unit_count in (3, 4):
        cluster = ServingCluster(
            build_serving(level, unit_count, recoveryPolicy=policy), eviction_webhook=webhook
        )
        eviction_count = run_drain(cluster.converge(), level, random.Random(unit_count))
        is_blocked = level is ROLE_LEVEL and policy == "ServingGroupRecreate"
        assert (eviction_count == 0) == is_blocked
        assert bool(cluster.status.get_condition("EvictionsBlocked")) == is_blocked


EDITS = {
    "scale-down": {"unit_count": 2},
    "rollout": {"image": "engine:2"},
    "in-place update": {"image": "engine:2", "method": "InPlace"},
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("level", [GROUP_LEVEL, ROLE_LEVEL], ids=["ServingGroup", "Role"])
def test_disrupted_unit_is_not_counted_while_its_pods_are_ready(level, workers, edit):
    cluster = ServingCluster(build_serving(level, workers=workers)).converge()
    first_pod, stale_pods = "llm-0-decode-0-0", cluster.pods
    assert is_evictable(cluster, first_pod)
    cluster.apply_workload(build_serving(level, workers=workers, **EDITS[edit]))
    results = []

    def record_evictability(write, body):
        if write.kind == "Pod":
            results.append(is_evictable(cluster, first_pod, stale_pods))

    cluster.before_write = record_evictability
    cluster.reconcile()
    cluster.reconcile()
    assert set(results) == {False}
    assert not is_evictable(cluster, first_pod, stale_pods)


def test_role_rollout_in_every_group_allows_no_eviction_at_group_level():
    def build_role_rollout(image):
        strategy = {"evictionStrategy": GROUP_LEVEL}
        decode = build_role(replicas=2, image=image)
        return build_model_serving(decode, replicas=3, by_role=True, strategy=strategy)

    cluster = ServingCluster(build_role_rollout("engine:1")).converge()
    stale_pods = cluster.pods
    cluster.apply_workload(build_role_rollout("engine:2"))
    cluster.reconcile()
    assert get_evictable_pods(cluster, stale_pods) == cluster.get_terminating_pods()


def test_rollout_does_not_race_with_uncached_eviction():
    cluster = ServingCluster(build_serving(GROUP_LEVEL)).converge()
    evicted = {"llm-0-decode-0-0": datetime.fromtimestamp(cluster.now, UTC).isoformat()}
    cluster.patch_object(
        "PodDisruptionBudget", "llm-eviction", {"status": {"disruptedPods": evicted}}
    )
    cluster.apply_workload(build_serving(GROUP_LEVEL, image="engine:2"))
    cluster.reconcile(deliver_events=False)
    assert cluster.get_terminating_pods() == []
    cluster.reconcile()
    assert {name[:5] for name in cluster.get_terminating_pods()} == {"llm-0"}


def test_unready_pod_is_not_evicted_if_that_recreates_a_group_that_still_serves():
    def build_groups(replica_count):
        return build_model_serving(
            build_role(replicas=replica_count),
            replicas=3,
            recoveryPolicy="ServingGroupRecreate",
            strategy={"evictionStrategy": GROUP_LEVEL},
        )

    cluster = ServingCluster(build_groups(1)).converge()
    cluster.apply_workload(build_groups(2))
    cluster.reconcile()
    for group in range(3):
        cluster.set_pod_status(f"llm-{group}-decode-1-0", ready=False)
    assert get_evictable_pods(cluster) == []


@pytest.mark.parametrize("webhook", [False, True])
def test_webhook_allows_evicting_remaining_pods_of_unready_unit(webhook):
    cluster = ServingCluster(
        build_serving(GROUP_LEVEL, workers=1, recoveryPolicy="None"), eviction_webhook=webhook
    )
    cluster.converge().terminate_pod("llm-0-decode-0-0")
    cluster.reconcile()
    siblings = ["llm-0-decode-0-1", "llm-0-prefill-0-0"]
    assert get_evictable_pods(cluster) == ["llm-0-decode-0-0", *siblings * webhook]
