"""Which template differences produce a new revision, and how revisions are stored."""

import pytest

from controller.workloads.history import Revision
from controller.workloads.serving.history import ServingHistory, compute_role_hash
from datastore.spec import validate
from datastore.workloads.serving_role import ServingRole
from testkit.serving_cluster import ServingCluster
from testkit.servings import LABEL, build_model_serving, build_pod_template, build_role


def hash_role(container=None, **fields):
    entry = build_pod_template(**(container or {}))
    return compute_role_hash(validate(ServingRole, build_role(entryTemplate=entry, **fields)))


@pytest.mark.parametrize(
    ("written", "serialized_by_go"),
    [
        ({}, {"resources": {}}),
        ({"args": [], "tty": False}, {}),
        ({"env": [{"name": "A", "value": ""}]}, {"env": [{"name": "A"}]}),
        ({"ports": [{"containerPort": 1}]}, {"ports": [{"containerPort": 1, "protocol": "TCP"}]}),
        (
            {"resources": {"limits": {"cpu": 0.5, "memory": "1024Mi", "nvidia.com/gpu": 1}}},
            {"resources": {"limits": {"cpu": "500m", "memory": "1Gi", "nvidia.com/gpu": "1"}}},
        ),
        (
            {"env": [{"name": "A", "valueFrom": {"resourceFieldRef": {"resource": "r"}}}]},
            {
                "env": [
                    {
                        "name": "A",
                        "valueFrom": {"resourceFieldRef": {"resource": "r", "divisor": "0"}},
                    }
                ]
            },
        ),
    ],
)
def test_equivalent_serializations_have_same_hash(written, serialized_by_go):
    assert hash_role(written) == hash_role(serialized_by_go)


@pytest.mark.parametrize(
    "container",
    [
        {"image": "engine:2"},
        {"args": [""]},
        {"securityContext": {"runAsUser": 0}},
        {"securityContext": {"allowPrivilegeEscalation": False}},
        {"resources": {"limits": {"nvidia.com/gpu": 0}}},
    ],
)
def test_significant_zero_value_changes_hash(container):
    assert hash_role(container) != hash_role()


def test_replicas_budgets_and_topology_do_not_change_hash():
    assert hash_role(replicas=9, maxUnavailable=3, partition=1, networkTopology={}) == hash_role()


@pytest.mark.parametrize("data", [{}, {"data": "text"}, {"data": [1]}, {"data": [{"name": "a"}]}])
def test_unparseable_revision_has_no_roles(data):
    history = ServingHistory(
        "llm", [validate(ServingRole, build_role())], [Revision("llm-odd", data)]
    )
    assert history.get_roles("odd") == {}
    assert history.update_revision != "odd"


def get_images_by_revision_number(cluster):
    return {
        revision.number: revision.data["data"][0]["entryTemplate"]["spec"]["containers"][0]["image"]
        for revision in cluster["ControllerRevision"].values()
    }


def roll_through_images(images, **spec):
    cluster = ServingCluster(build_model_serving(**spec)).converge()
    for image in images:
        cluster.apply_workload(build_model_serving(build_role(image=image), **spec))
        cluster.converge()
    return cluster


def test_rollback_reuses_revision_with_next_number():
    assert get_images_by_revision_number(roll_through_images(["engine:2", "engine:1"])) == {
        2: "engine:2",
        3: "engine:1",
    }


def test_history_limit_prunes_oldest_revisions_but_keeps_stable_one():
    cluster = roll_through_images(["engine:2", "bad:3", "bad:4", "bad:5"], revisionHistoryLimit=1)
    assert get_images_by_revision_number(cluster) == {2: "engine:2", 4: "bad:4", 5: "bad:5"}


def test_name_in_use_increments_collision_count():
    roles = [validate(ServingRole, build_role())]
    default_name = ServingHistory("llm", roles, []).update_revision
    history = ServingHistory(
        "llm", roles, [Revision(f"llm-{default_name}", {"data": "something else"})]
    )
    assert (history.update_revision != default_name, history.collision_count) == (True, 1)


@pytest.mark.parametrize("by_role", [False, True])
def test_pods_of_kthena_v1_revision_are_kept_until_template_changes(by_role):
    def build_serving(image):
        entry = build_pod_template(image, env=[{"name": "WORKER_INDEX", "value": "7"}])
        return build_model_serving(build_role(replicas=2, entryTemplate=entry), by_role=by_role)

    cluster = ServingCluster(build_serving("engine:1")).converge()
    [(name, revision)] = cluster.documents["ControllerRevision"].items()
    serialized = {"spec": build_pod_template(resources={})["spec"] | {"schedulerName": "volcano"}}
    roles = [{"name": "decode", "entryTemplate": serialized, "workerReplicas": 0}]
    spec = {"schedulerName": "volcano", "plugins": [], "template": {"roles": roles}}
    cluster.remove_object("ControllerRevision", name)
    cluster.create_object("ControllerRevision", revision | {"data": {"spec": spec}})
    for pod in cluster.pods:
        cluster.patch_object(
            "Pod", pod, {"metadata": {"labels": {f"{LABEL}role-template-hash": "go"}}}
        )
    cluster.remove_status_fields(*cluster.status.fields)
    uids_before = cluster.get_uids()

    assert cluster.converge().get_uids() == uids_before
    assert list(cluster["ControllerRevision"]) == [name]
    cluster.apply_workload(build_serving("engine:2"))
    assert set(cluster.converge().get_images().values()) == {"engine:2"}
