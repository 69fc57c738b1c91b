"""Edge cases of claim ownership. tests/cluster runs the real garbage collector on the claims."""

from dataclasses import replace

import pytest

from controller.runtime.owners import Owner
from datastore.workloads.statefulset import ADVANCED_STATEFUL_SET
from testkit.fake_cluster import NAMESPACE, OWNER_UID
from testkit.statefulset import build_claim_template
from testkit.statefulset_cluster import StatefulSetCluster, create_converged_set

CLAIM = "PersistentVolumeClaim"
DELETE_BOTH = {"whenDeleted": "Delete", "whenScaled": "Delete"}
OWNER = Owner(
    ADVANCED_STATEFUL_SET.api_version, ADVANCED_STATEFUL_SET.name, NAMESPACE, "web", OWNER_UID
)
FOREIGN_OWNER = Owner("v1", "ConfigMap", NAMESPACE, "backup", "foreign")


def build_claim(ordinal, *owners, template="weights", app="web", **fields):
    metadata = {
        "name": f"{template}-web-{ordinal}",
        "namespace": NAMESPACE,
        "labels": {"app": app},
        "ownerReferences": [owner.build_reference() for owner in owners],
    }
    return {"metadata": metadata | fields}


def build_pod_owner(ordinal, uid):
    return Owner("v1", "Pod", NAMESPACE, f"web-{ordinal}", uid)


def create_set_with_claims(policy, *claims):
    """The set has one running pod, and only these `claims`."""
    cluster = create_converged_set(replicas=1, volumeClaimTemplates=[build_claim_template()])
    cluster.edit_spec(persistentVolumeClaimRetentionPolicy=policy)
    cluster.remove_object(CLAIM, "weights-web-0")
    for claim in claims:
        cluster.create_object(CLAIM, claim)
    return cluster


def get_owner_uids(cluster, claim_name):
    return [owner.uid for owner in cluster[CLAIM][claim_name].owners]


def test_claims_are_created_before_their_pod():
    templates = [build_claim_template("a"), build_claim_template("b")]
    writes = StatefulSetCluster(replicas=1, volumeClaimTemplates=templates).reconcile()
    assert [write.kind for write in writes] == ["ControllerRevision", CLAIM, CLAIM, "Pod"]


def test_surplus_pod_becomes_sole_claim_owner_before_deletion():
    cluster = create_set_with_claims(DELETE_BOTH, build_claim(0, OWNER))
    cluster.edit_spec(replicas=0)
    assert cluster.reconcile() == [("Patch", CLAIM, "weights-web-0"), ("Delete", "Pod", "web-0")]
    assert get_owner_uids(cluster, "weights-web-0") == [cluster.get_uids()[0]]


def test_terminating_pod_releases_claim_if_its_ordinal_is_desired_again():
    cluster = create_set_with_claims({"whenScaled": "Delete"})
    cluster.create_object(CLAIM, build_claim(0, build_pod_owner(0, cluster.get_uids()[0])))
    cluster.terminate_pod("web-0")
    assert cluster.reconcile() == [("Patch", CLAIM, "weights-web-0")]
    assert get_owner_uids(cluster, "weights-web-0") == []


@pytest.mark.parametrize(
    "claim", [build_claim(7, OWNER), build_claim(0, OWNER, template="removed")]
)
def test_retain_releases_claim_without_pod_or_template(claim):
    cluster, name = create_set_with_claims({}, claim), claim["metadata"]["name"]
    assert cluster.reconcile() == [("Patch", CLAIM, name)]
    assert get_owner_uids(cluster, name) == []


@pytest.mark.parametrize(
    "claim",
    [
        build_claim(0, FOREIGN_OWNER),
        build_claim(7, app="other"),
        build_claim(0, template="unknown"),
    ],
)
def test_foreign_claim_is_not_adopted(claim):
    assert create_set_with_claims(DELETE_BOTH, claim).reconcile() == []


def test_when_scaled_does_not_apply_to_previously_retained_claim():
    assert create_set_with_claims({"whenScaled": "Delete"}, build_claim(7)).reconcile() == []


@pytest.mark.parametrize(
    "claim",
    [
        build_claim(1, deletionTimestamp="2030-01-01T00:00:00Z"),
        build_claim(1, build_pod_owner(1, "earlier")),
        build_claim(1, replace(OWNER, uid="earlier")),
    ],
)
def test_pod_waits_for_claim_that_is_about_to_be_deleted(claim):
    cluster = create_set_with_claims(DELETE_BOTH, build_claim(0, OWNER), claim)
    cluster.edit_spec(replicas=2)
    assert cluster.reconcile() == []
    assert "weights-web-1" in cluster.status.get_condition("FailedCreatePod").message
