"""The CRD, with no webhook running, and `inferlane check` reject the same specs."""

import pytest

from controller.kube.errors import ApiError
from datastore.workloads.serving import MODEL_SERVING
from testkit.servings import build_model_serving, build_role

BOTH_TIERS = {"highestTierAllowed": 1, "highestTierName": "spine"}
ROLES = "spec.template.roles"


def build_topology(**policies):
    return {"networkTopology": policies}


def build_gang_policy(**minimums):
    return {"gangPolicy": {"minRoleReplicas": minimums}}


INVALID_SPECS = [
    (
        build_model_serving(
            build_role("a"),
            build_role("b", networkTopology={}),
            template=build_topology(rolePolicy={"mode": "soft"}),
        ),
        f"{ROLES}[1].networkTopology",
    ),
    (
        build_model_serving(build_role(networkTopology=BOTH_TIERS)),
        f"{ROLES}[0].networkTopology.highestTierName",
    ),
    (
        build_model_serving(template=build_topology(rolePolicy=BOTH_TIERS)),
        "rolePolicy.highestTierName",
    ),
    (
        build_model_serving(template=build_topology(groupPolicy=BOTH_TIERS)),
        "groupPolicy.highestTierName",
    ),
    (build_model_serving(replicas=-1), "spec.replicas"),
    (build_model_serving(build_role(replicas=-1)), f"{ROLES}[0].replicas"),
    (build_model_serving(build_role("Upper")), f"{ROLES}[0].name"),
    (build_model_serving(build_role("thirteenchars")), f"{ROLES}[0].name"),
    (build_model_serving(build_role(), build_role()), ROLES),
    (build_model_serving(*map(build_role, "abcde")), ROLES),
    (build_model_serving(build_role(workerReplicas=1)), f"{ROLES}[0].workerTemplate"),
    (build_model_serving(build_role(maxUnavailable=0), by_role=True), f"{ROLES}[0].maxUnavailable"),
    (build_model_serving(rolling={"partition": "101%"}), "rollingUpdateConfiguration.partition"),
    (
        build_model_serving(rolling={"maxUnavailable": 0}),
        "rollingUpdateConfiguration.maxUnavailable",
    ),
    (
        build_model_serving(rolling={"maxUnavailable": "0%", "maxSurge": 0}),
        "Configuration.maxUnavailable",
    ),
    (build_model_serving(rolling={"maxSurge": "one"}), "rollingUpdateConfiguration.maxSurge"),
    (build_model_serving(strategy={"roleCoordination": {"maxSkew": "10%"}}), "roleCoordination"),
    (build_model_serving(by_role=True, strategy={"roleCoordination": {"maxSkew": 1}}), "maxSkew"),
    (build_model_serving(strategy={"evictionStrategy": {}}), "evictionStrategy.minAvailable"),
    (
        build_model_serving(strategy={"evictionStrategy": {"protectionLevel": "Role"}}),
        "roleMinAvailable",
    ),
    (build_model_serving(revisionHistoryLimit=-1), "spec.revisionHistoryLimit"),
    (build_model_serving(template={"restartGracePeriodSeconds": -2}), "restartGracePeriodSeconds"),
    (
        build_model_serving(plugins=[{"name": "headless-service", "scope": {"target": "Entry"}}]),
        "spec.plugins[0].scope.target",
    ),
    (
        build_model_serving(by_role=True, recoveryPolicy="ServingGroupRecreate"),
        "spec.recoveryPolicy",
    ),
    (build_model_serving(template=build_gang_policy(ghost=1)), "gangPolicy.minRoleReplicas"),
    (build_model_serving(template=build_gang_policy(decode=2)), "gangPolicy.minRoleReplicas"),
    (build_model_serving(plugins=[{"name": "unknown"}]), "spec.plugins[0].name"),
    (
        build_model_serving(plugins=[{"name": "demo-pod-tweaks", "scope": {"target": "Leader"}}]),
        "spec.plugins[0].scope.target",
    ),
]


async def test_crd_and_check_reject_same_specs_with_field_path(cluster):
    for serving, field in INVALID_SPECS:
        with pytest.raises(ApiError) as rejection:
            await cluster.create(serving)
        assert field in rejection.value.message
        assert any(
            field in problem.field for problem in MODEL_SERVING.find_admission_problems(serving)
        )


async def test_valid_edge_cases_are_accepted(cluster):
    for serving in (
        build_model_serving(
            build_role(replicas=0), build_role("b"), name="empty-role", by_role=True
        ),
        build_model_serving(
            build_role(replicas=4, maxUnavailable="25%", partition="1%"), by_role=True
        ),
        build_model_serving(build_role(maxUnavailable=0, partition=1), name="ignored-budget"),
        build_model_serving(name="ignored-too", by_role=True, rolling={"maxUnavailable": 0}),
        build_model_serving(
            build_role(maxUnavailable=9, partition=9), name="scaled-down", by_role=True
        ),
        build_model_serving(
            build_role(maxUnavailable=0, maxSurge="200%"), name="surge", by_role=True
        ),
        build_model_serving(name="none", replicas=0, rolling={"maxUnavailable": "10%"}),
    ):
        assert MODEL_SERVING.find_admission_problems(await cluster.create(serving)) == ()


async def test_gang_policy_is_immutable(cluster):
    await cluster.apply(
        build_model_serving(build_role(replicas=2), template=build_gang_policy(decode=1))
    )
    for template, cause in (
        (build_gang_policy(decode=2), "immutable"),
        ({"gangPolicy": {"minRoleReplicas": None}}, "immutable"),
        ({"gangPolicy": None}, "cannot be removed"),
    ):
        with pytest.raises(ApiError, match=cause):
            await cluster.patch("ModelServing", "llm", {"spec": {"template": template}})
