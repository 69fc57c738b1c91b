"""Claim retention, with the real garbage collector."""

import asyncio
from itertools import product

import pytest

from testkit.controller import run_controllers
from testkit.kubelet import Kubelet
from testkit.statefulset import (
    KIND,
    build_claim_template,
    build_stateful_set,
    edit_stateful_set,
    list_names,
    wait_until_rolled_out,
)
from testkit.wait import wait_until

CLAIM = "PersistentVolumeClaim"
POLICIES = {
    f"{deleted}-{scaled}".lower(): {"whenDeleted": deleted, "whenScaled": scaled}
    for deleted, scaled in product(["Retain", "Delete"], repeat=2)
}


def build_set_with_claims(name, policy):
    return build_stateful_set(
        name,
        replicas=3,
        volumeClaimTemplates=[build_claim_template()],
        persistentVolumeClaimRetentionPolicy=policy,
    )


def get_claim_names(ordinals_by_set):
    return {f"weights-{name}-{n}" for name, ordinals in ordinals_by_set.items() for n in ordinals}


@pytest.fixture
async def gc_cluster(cluster, front):
    """The cluster, with a garbage collector, a kubelet and our controller."""
    with cluster.plane.run_controller_manager("garbagecollector", "pvc-protection"):
        async with Kubelet(cluster), run_controllers(cluster, front.kubeconfig):
            yield cluster


async def wait_for_claims(cluster, expected):
    """Wait for exactly the `expected` claims, and check that none awaits garbage collection."""

    async def has_expected_claims():
        return set(await list_names(cluster, CLAIM)) == expected

    await wait_until(has_expected_claims, timeout=90)
    set_uids = {item["metadata"]["uid"] for item in await cluster.list(KIND)}
    stored = [item["metadata"] for item in await cluster.list(CLAIM)]
    for metadata in stored:
        assert "deletionTimestamp" not in metadata
        assert {owner["uid"] for owner in metadata.get("ownerReferences", ())} <= set_uids
    return {metadata["name"]: metadata["uid"] for metadata in stored}


async def test_retention_policies_keep_and_delete_expected_claims(gc_cluster):
    cluster = gc_cluster

    async def edit_all(**options):
        await asyncio.gather(*(edit_stateful_set(cluster, name, **options) for name in POLICIES))
        await asyncio.gather(*(wait_until_rolled_out(cluster, name) for name in POLICIES))

    for name, policy in POLICIES.items():  # A field that says Retain is left to its default.
        await cluster.apply(
            build_set_with_claims(name, {k: v for k, v in policy.items() if v == "Delete"})
        )
    await edit_all()
    first = await wait_for_claims(cluster, get_claim_names(dict.fromkeys(POLICIES, range(3))))

    await edit_all(image="engine:2", rolling={"maxUnavailable": 3})
    assert await wait_for_claims(cluster, set(first)) == first

    await edit_all(replicas=1, reserveOrdinals=[0])
    kept = {"retain-retain": range(3), "delete-retain": range(3)}
    scaled = await wait_for_claims(
        cluster, get_claim_names(kept | {"retain-delete": [1], "delete-delete": [1]})
    )
    assert scaled.items() <= first.items()

    await edit_all(replicas=2)
    kept |= {"retain-delete": [1, 2], "delete-delete": [1, 2]}
    scaled_up = await wait_for_claims(cluster, get_claim_names(kept))
    created = {name for name, _ in scaled_up.items() - first.items()}
    assert created == get_claim_names({"retain-delete": [2], "delete-delete": [2]})

    for name in POLICIES:
        await cluster.delete(KIND, name)
    remaining = await wait_for_claims(
        cluster, get_claim_names({"retain-retain": range(3), "retain-delete": [1, 2]})
    )
    assert remaining.items() <= scaled_up.items()


async def test_policy_change_and_orphaning_delete_are_applied(gc_cluster, front):
    cluster, delete, retain = gc_cluster, POLICIES["delete-retain"], POLICIES["retain-retain"]
    for name, old_policy, new_policy in (("freed", delete, retain), ("bound", retain, delete)):
        await cluster.apply(build_set_with_claims(name, old_policy))
        await wait_until_rolled_out(cluster, name)
        await edit_stateful_set(
            cluster, name, replicas=2
        )  # The third claim has no pod when the policy changes.
        await wait_until_rolled_out(cluster, name)
        await edit_stateful_set(cluster, name, persistentVolumeClaimRetentionPolicy=new_policy)
        await wait_until_rolled_out(cluster, name)
        await cluster.delete(KIND, name)
    await cluster.apply(build_set_with_claims("web", delete))
    await wait_until_rolled_out(cluster)
    expected = get_claim_names({"freed": range(3), "web": range(3)})
    uids_before = await wait_for_claims(cluster, expected)
    pods = await cluster.list("Pod", "app=web")

    # The controller sees the released children, but not the set's deletion.
    front.pause_watches("advancedstatefulsets")
    get_count = len(front.get_calls("get", "advancedstatefulsets"))
    await cluster.delete(KIND, "web", propagation="Orphan")
    await cluster.wait_for(KIND, "web", lambda document: document is None)
    await wait_until(lambda: len(front.get_calls("get", "advancedstatefulsets")) > get_count)
    assert await wait_for_claims(cluster, expected) == uids_before

    front.resume_watches()
    await cluster.apply(build_set_with_claims("web", delete))
    await wait_until_rolled_out(cluster)
    adopted = await cluster.list("Pod", "app=web")
    assert [p["metadata"]["uid"] for p in adopted] == [p["metadata"]["uid"] for p in pods]
