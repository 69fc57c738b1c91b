"""Evictions through the API server, under a PodDisruptionBudget and under the webhook."""

import asyncio
import math

import pytest

from controller.kube.client import KubeClient
from controller.webhook.eviction import EvictionValidator
from datastore.meta import Key
from testkit.controller import run_controllers
from testkit.manifests import build_pod
from testkit.processes import reserve_ports
from testkit.servings import build_model_serving, build_role, evict_pod, wait_until_available
from testkit.wait import wait_until

CONFIGURATION = "ValidatingWebhookConfiguration"


def build_protected_serving(workers):
    strategy = {"evictionStrategy": {"minAvailable": 2}}
    return build_model_serving(build_role(workers=workers), replicas=3, strategy=strategy)


@pytest.fixture(scope="module")
def disruption_controller(control_plane):
    with control_plane.run_controller_manager("disruption"):
        yield


async def wait_until_budget_allows(cluster, name, eviction_count):
    def is_allowed(budget):
        status = budget["status"] if budget else {}
        is_observed = (
            budget and status.get("observedGeneration") == budget["metadata"]["generation"]
        )
        return is_observed and status["disruptionsAllowed"] == eviction_count

    await cluster.wait_for("PodDisruptionBudget", name, is_allowed)


@pytest.mark.parametrize(
    ("level", "policy", "workers"),
    [
        ("ServingGroup", "RoleRecreate", 0),
        ("ServingGroup", "ServingGroupRecreate", 3),
        ("Role", "RoleRecreate", 3),
    ],
)
async def test_budget_alone_keeps_the_minimum_while_a_unit_is_recreated(
    cluster, disruption_controller, kubelet, front, background, level, policy, workers
):
    if level == "Role":
        eviction = {"protectionLevel": level, "roleMinAvailable": {"decode": 2}}
        serving = build_model_serving(
            build_role("decode", 3, workers), strategy={"evictionStrategy": eviction}
        )
        budget, entries = "llm-0-decode-eviction", [f"llm-0-decode-{n}-0" for n in range(3)]
    else:
        serving = build_protected_serving(workers)
        budget, entries = "llm-eviction", [f"llm-{n}-decode-0-0" for n in range(3)]
    serving["spec"]["recoveryPolicy"] = policy
    await background.enter_manager(run_controllers(cluster, front.kubeconfig))
    await cluster.apply(serving)
    await wait_until_available(cluster)
    await wait_until_budget_allows(cluster, budget, 1)

    kubelet.stop_delay = 30
    deletion = front.block_requests("delete", "pods")
    assert await evict_pod(cluster, f"{entries[0].removesuffix('0')}{workers}") == ""
    if workers:  # The controller has updated the budget, and the unit's other pods are Ready.
        await deletion.arrived.wait()
    await wait_until_budget_allows(cluster, budget, 0)
    for entry in entries[1:]:
        assert "disruption budget" in await evict_pod(cluster, entry)
    deletion.release.set()


async def test_webhook_counts_whole_groups_and_allows_unrelated_pods(
    cluster, disruption_controller, kubelet, spawn_controller, background
):
    (port,) = reserve_ports(1)
    hook = {
        "name": "evictions.inferlane.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "NoneOnDryRun",
        "failurePolicy": "Ignore",
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": cluster.namespace}},
        "clientConfig": {"url": f"https://127.0.0.1:{port}/validate-eviction"},
        "rules": [
            {
                "operations": ["CREATE"],
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "resources": ["pods/eviction"],
            }
        ],
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": CONFIGURATION}
    await cluster.apply(head | {"metadata": {"name": cluster.namespace}, "webhooks": [hook]})
    background.push_async_callback(cluster.delete, CONFIGURATION, cluster.namespace)
    flags = f"--webhook-port={port}", f"--webhook-configuration={cluster.namespace}"
    controller = await spawn_controller("--enable-eviction-webhook", "--leader-elect=false", *flags)
    await cluster.apply(build_protected_serving(workers=1), build_pod("unrelated", {}))
    await wait_until_available(cluster)
    await wait_until_budget_allows(cluster, "llm-eviction", 1)
    entries = [f"llm-{group}-decode-0-0" for group in range(3)]

    async def is_webhook_active():
        assert await evict_pod(cluster, entries[0], "?dryRun=All") == ""
        return await controller.get_metric("inferlane_admission_reviews_total", kind="Eviction")

    await wait_until(is_webhook_active)
    assert await evict_pod(cluster, entries[1], deleteOptions={"dryRun": ["All"]}) == ""
    assert "annotations" not in (await cluster.get("ModelServing", "llm"))["metadata"]

    kubelet.stop_delay = 30
    messages = await asyncio.gather(*(evict_pod(cluster, entry) for entry in entries))
    assert sorted("2 groups of llm are ready" in message for message in messages) == [
        False,
        True,
        True,
    ]
    assert await evict_pod(cluster, "unrelated") == ""
    evicted_group = messages.index("")
    await kubelet.wait_until(lambda pods: pods[f"llm-{evicted_group}-decode-0-1"].terminating)

    await controller.stop()  # The API server now skips the webhook.
    await wait_until_budget_allows(cluster, "llm-eviction", 0)
    assert "disruption budget" in await evict_pod(cluster, entries[evicted_group - 1])


async def test_grant_expires_and_failed_count_denies_eviction(
    cluster, controllers, kubelet, front, background
):
    await cluster.apply(build_protected_serving(workers=1))
    await wait_until_available(cluster)
    client = await background.enter_manager(KubeClient.connect(front.kubeconfig))

    async def review_pod_eviction(group, ttl):
        key = Key(cluster.namespace, f"llm-{group}-decode-0-0")
        return await EvictionValidator(client, None, ttl).validate_eviction(key, dry_run=False)

    assert await review_pod_eviction(0, ttl=-1) == ""
    assert await review_pod_eviction(1, ttl=60) == ""
    assert "2 groups of llm are ready" in await review_pod_eviction(2, ttl=60)
    front.reject_requests("list", "pods", 500, times=math.inf)
    assert "cannot count" in await review_pod_eviction(1, ttl=60)
    front.reject_requests("get", "pods", 500)
    assert await review_pod_eviction(2, ttl=60) == ""  # The pod's owner is unknown.
