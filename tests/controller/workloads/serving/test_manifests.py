"""The pods, Services and PodGroups that are built from a spec."""

import re
from hashlib import sha1, sha256

import pytest

from controller.workloads.serving.snapshot import VolcanoSupport
from testkit.serving_cluster import ServingCluster
from testkit.servings import LABEL, build_model_serving, build_pod_template, build_role


def build_children(serving, kind="Pod", volcano=VolcanoSupport.SUBGROUPS, **metadata):
    cluster = ServingCluster(serving | {"metadata": serving["metadata"] | metadata}, volcano)
    cluster.reconcile()
    return cluster.documents[kind]


def test_pod_identity_overrides_template_labels_and_environment():
    template = build_pod_template(
        env=[{"name": "GROUP_SIZE", "value": "9"}, {"name": "A", "value": "b"}]
    )
    template["spec"] |= {"initContainers": [{"name": "fetch"}], "schedulerName": "mine"}
    template["metadata"] = {
        "labels": {"app": "llm", f"{LABEL}role": "x", f"{LABEL}entry": "true"},
        "annotations": {
            "note": "kept",
            "inferlane/retiring": "group",
            "inferlane/role-hashes": "x",
        },
    }
    pods = build_children(build_model_serving(build_role(workers=2, workerTemplate=template)))
    worker = pods["llm-0-decode-0-2"]

    labels = dict(worker["metadata"]["labels"])
    assert labels.pop(f"{LABEL}revision")
    role_hash = labels.pop(f"{LABEL}role-template-hash")
    assert labels == {
        "app": "llm",
        f"{LABEL}name": "llm",
        f"{LABEL}group-name": "llm-0",
        f"{LABEL}role": "decode",
        f"{LABEL}role-id": "decode-0",
    }
    assert pods["llm-0-decode-0-0"]["metadata"]["labels"][f"{LABEL}entry"] == "true"
    assert worker["metadata"]["annotations"] == {
        "note": "kept",
        "inferlane/role-hashes": role_hash,
        "scheduling.k8s.io/group-name": "llm-0",
        "volcano.sh/task-spec": "decode-0",
    }
    injected = [
        {"name": "GROUP_SIZE", "value": "3"},
        {"name": "ENTRY_ADDRESS", "value": "llm-0-decode-0-0.default"},
        {"name": "WORKER_INDEX", "value": "2"},
    ]
    assert worker["spec"]["containers"][0]["env"] == [*injected, {"name": "A", "value": "b"}]
    assert worker["spec"]["initContainers"][0]["env"] == injected
    assert worker["spec"]["schedulerName"] == "volcano"


@pytest.mark.parametrize("containers", ["containers", "initContainers"])
def test_injected_variables_precede_the_variables_that_reference_them(containers):
    """The kubelet expands `$(NAME)` in `env` only from earlier entries."""
    reference = {"name": "PEER", "value": "$(ENTRY_ADDRESS) $(WORKER_INDEX) $(GROUP_SIZE)"}
    template = build_pod_template()
    template["spec"][containers] = [{"name": "user", "image": "user:1", "env": [reference]}]
    pod = build_children(build_model_serving(build_role(workers=1, workerTemplate=template)))[
        "llm-0-decode-0-1"
    ]
    environment = {}
    for variable in pod["spec"][containers][0]["env"]:
        environment[variable["name"]] = re.sub(
            r"\$\((\w+)\)", lambda match: environment.get(match[1], match[0]), variable["value"]
        )
    assert environment["PEER"] == "llm-0-decode-0-0.default 1 2"


def test_only_role_with_worker_template_gets_headless_service():
    services = build_children(
        build_model_serving(build_role("prefill"), build_role("decode", workers=1)), "Service"
    )
    assert list(services) == ["llm-0-decode-0-0"]
    assert services["llm-0-decode-0-0"]["spec"] == {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {
            f"{LABEL}group-name": "llm-0",
            f"{LABEL}role": "decode",
            f"{LABEL}role-id": "decode-0",
            f"{LABEL}entry": "true",
        },
    }


def test_drain_extends_grace_period_and_keeps_user_pre_stop_hook():
    custom = {"preStop": {"exec": {"command": ["drain"]}}}
    template = build_pod_template(lifecycle=custom)
    template["spec"]["containers"].append({"name": "proxy", "image": "proxy"})
    template["spec"]["terminationGracePeriodSeconds"] = 100
    serving = build_model_serving(build_role(entryTemplate=template), template={"drainSeconds": 45})
    spec = build_children(serving)["llm-0-decode-0-0"]["spec"]
    hooks = [container["lifecycle"] for container in spec["containers"]]
    assert hooks == [custom, {"preStop": {"sleep": {"seconds": 45}}}]
    assert spec["terminationGracePeriodSeconds"] == 145


def test_zero_drain_seconds_adds_no_hook():
    spec = build_children(build_model_serving(template={"drainSeconds": 0}))["llm-0-decode-0-0"][
        "spec"
    ]
    assert "lifecycle" not in spec["containers"][0]
    assert "terminationGracePeriodSeconds" not in spec


def test_plugins_run_in_order_within_their_scope():
    def build_tweak(scope, **config):
        return {"name": "demo-pod-tweaks", "scope": scope, "config": config}

    plugins = [
        build_tweak({}, runtimeClassName="first", annotations={"a": "b"}),
        build_tweak({"roles": ["decode"], "target": "Worker"}, runtimeClassName="second"),
        build_tweak({"target": "Entry"}, env=[{"name": "X", "value": "1"}]),
    ]
    pods = build_children(
        build_model_serving(
            build_role("prefill", 1, 1), build_role("decode", 1, 1), plugins=plugins
        )
    )
    assert {
        name: (pod["spec"]["runtimeClassName"], pod["spec"]["containers"][0]["env"][-1]["name"])
        for name, pod in pods.items()
    } == {
        "llm-0-prefill-0-0": ("first", "X"),
        "llm-0-prefill-0-1": ("first", "WORKER_INDEX"),
        "llm-0-decode-0-0": ("first", "X"),
        "llm-0-decode-0-1": ("second", "WORKER_INDEX"),
    }
    assert all(pod["metadata"]["annotations"]["a"] == "b" for pod in pods.values())


def test_leader_worker_set_labels_require_leader_worker_set_owner():
    def get_lws_labels(owner):
        serving = build_model_serving(
            build_role(workers=1), plugins=[{"name": "lws-standard-labels"}]
        )
        owners = [{"kind": "LeaderWorkerSet", "name": owner}] if owner else []
        pod = build_children(serving, ownerReferences=owners)["llm-0-decode-0-1"]
        prefix = "leaderworkerset.sigs.k8s.io/"
        pod_labels = pod["metadata"]["labels"].items()
        return {name.removeprefix(prefix): v for name, v in pod_labels if name.startswith(prefix)}

    key = sha1(b"lws-0").hexdigest()
    assert get_lws_labels("lws") == {
        "name": "lws",
        "group-index": "0",
        "worker-index": "1",
        "group-key": key,
    }
    assert get_lws_labels("") == {}


def build_pod_group_spec(serving, **options):
    return build_children(serving, "PodGroup", **options)["llm-0"]["spec"]


def test_pod_group_uses_minimum_of_each_role():
    gpu = build_pod_template(
        resources={"limits": {"nvidia.com/gpu": 8, "cpu": 9}, "requests": {"cpu": 1}}
    )
    small = build_pod_template(resources={"requests": {"cpu": "250m", "memory": "512Mi"}})
    serving = build_model_serving(
        build_role("prefill", 4, 2, entryTemplate=small, workerTemplate=gpu),
        build_role("decode", 3, entryTemplate=small),
        template={"gangPolicy": {"minRoleReplicas": {"prefill": 2}}},
    )
    spec = build_pod_group_spec(serving, annotations={"scheduling.volcano.sh/queue-name": "gold"})
    subgroups = spec.pop("subGroupPolicy")
    assert spec == {
        "minMember": 2 * 3 + 3,
        "minResources": {"cpu": "5250m", "memory": "2560Mi", "nvidia.com/gpu": "32"},
        "queue": "gold",
    }
    assert subgroups == [
        {
            "name": name,
            "labelSelector": {"matchLabels": {f"{LABEL}name": "llm", f"{LABEL}role": name}},
            "matchLabelKeys": [f"{LABEL}role-id"],
            "subGroupSize": size,
            "minSubGroups": minimum,
        }
        for name, size, minimum in (("prefill", 3, 2), ("decode", 1, 3))
    ]
    assert "subGroupPolicy" not in build_pod_group_spec(serving, volcano=VolcanoSupport.GANGS)


def test_min_resources_include_init_containers_sidecars_and_overhead():
    template = build_pod_template(resources={"requests": {"cpu": 2, "memory": "1Gi"}})
    template["spec"]["overhead"] = {"cpu": "100m"}
    template["spec"]["initContainers"] = [
        {"name": "side", "restartPolicy": "Always", "resources": {"requests": {"cpu": 1}}},
        {"name": "fetch", "resources": {"limits": {"cpu": 1.5, "memory": "4Gi", "disk": "1k"}}},
    ]
    assert build_pod_group_spec(build_model_serving(build_role(entryTemplate=template)))[
        "minResources"
    ] == {
        "cpu": "3100m",
        "memory": "4Gi",
        "disk": "1000",
    }


@pytest.mark.parametrize(
    ("custom", "shared", "expected"),
    [
        ({"highestTierAllowed": 0}, {}, [{"mode": "hard", "highestTierAllowed": 0}, None]),
        (None, {"rolePolicy": {"mode": "soft"}}, [{"mode": "soft"}] * 2),
        (None, {}, [None, None]),
    ],
)
def test_subgroup_uses_role_topology_or_shared_default(custom, shared, expected):
    topology = shared | {"groupPolicy": {"highestTierName": "spine"}}
    roles = build_role("prefill", networkTopology=custom), build_role("decode")
    spec = build_pod_group_spec(build_model_serving(*roles, template={"networkTopology": topology}))
    assert [subgroup.get("networkTopology") for subgroup in spec["subGroupPolicy"]] == expected
    assert spec["networkTopology"] == {"mode": "hard", "highestTierName": "spine"}


def test_old_group_keeps_min_member_of_its_revision():
    def build_serving(workers):
        return build_model_serving(
            build_role(workers=workers), replicas=2, rolling={"partition": 1}
        )

    cluster = ServingCluster(build_serving(1), VolcanoSupport.SUBGROUPS).converge()
    cluster.apply_workload(build_serving(3))
    sizes = {
        name: group.spec["minMember"] for name, group in cluster.converge()["PodGroup"].items()
    }
    assert sizes == {"llm-0": 2, "llm-1": 4}


def test_min_member_never_exceeds_pod_count_while_role_size_grows():
    cluster = ServingCluster(
        build_model_serving(build_role(replicas=3, workers=1), by_role=True),
        VolcanoSupport.SUBGROUPS,
    )
    cluster.converge().apply_workload(
        build_model_serving(build_role(replicas=3, workers=3), by_role=True)
    )
    for _ in range(20):
        if ("Create", "Pod") in [write[:2] for write in cluster.reconcile()]:
            assert cluster["PodGroup"]["llm-0"].spec["minMember"] <= len(cluster.pods)
        cluster.sync_pods()
    assert cluster["PodGroup"]["llm-0"].spec["minMember"] == 12


def test_pod_group_is_created_before_pods_and_deleted_with_group():
    cluster = ServingCluster(build_model_serving(replicas=2), VolcanoSupport.SUBGROUPS)
    assert [kind for _, kind, _ in cluster.reconcile()[1:]] == ["PodGroup", "Pod"] * 2
    cluster.apply_workload(build_model_serving(replicas=1))
    assert list(cluster.converge()["PodGroup"]) == ["llm-0"]


def test_other_scheduler_gets_no_pod_group_or_volcano_annotations():
    serving = build_model_serving(schedulerName="default-scheduler")
    assert build_children(serving, "PodGroup") == {}
    annotations = build_children(serving)["llm-0-decode-0-0"]["metadata"]["annotations"]
    assert list(annotations) == ["inferlane/role-hashes"]


def test_pod_group_reserialized_by_volcano_is_not_patched():
    template = build_pod_template(resources={"requests": {"memory": "2G"}})
    cluster = ServingCluster(
        build_model_serving(build_role(entryTemplate=template)), VolcanoSupport.SUBGROUPS
    ).converge()
    rewritten = {"minResources": {"memory": "2G"}, "queue": "default", "priorityClassName": "high"}
    cluster.patch_object("PodGroup", "llm-0", {"spec": rewritten})
    assert cluster.reconcile() == []


@pytest.mark.parametrize("name", ["llm", "x" * 45])
def test_headless_service_selects_every_pod_of_role_with_workers(name):
    roles = build_role("decode", workers=1), build_role("other", workers=1), build_role("prefill")
    plugin = {"name": "headless-service", "scope": {"roles": ["decode", "prefill"]}}
    cluster = ServingCluster(build_model_serving(*roles, name=name, plugins=[plugin])).converge()
    entry, services = f"{name}-0-decode-0-0", cluster.documents["Service"]
    hashed = f"discovery-{sha256(entry.encode()).hexdigest()[:48]}"
    discovery = f"{entry}-discovery" if name == "llm" else hashed
    assert set(services) == {entry, discovery, f"{name}-0-other-0-0"}
    assert services[discovery]["metadata"]["labels"][f"{LABEL}plugin"] == "headless-service"
    assert services[discovery]["spec"]["publishNotReadyAddresses"]
    selector = services[discovery]["spec"]["selector"].items()
    for pod, manifest in cluster.documents["Pod"].items():
        dns_names = manifest["spec"].get("hostname"), manifest["spec"].get("subdomain")
        assert (selector <= cluster.pods[pod].labels.items()) == ("decode" in pod)
        assert dns_names == ((pod, discovery) if "decode" in pod else (None, None))

    cluster.apply_workload(build_model_serving(*roles, name=name, plugins=[plugin], replicas=0))
    assert not cluster.converge()["Service"]


def test_unused_worker_template_does_not_count_toward_min_member():
    serving = build_model_serving(build_role(workerTemplate={"spec": {"containers": []}}))
    assert (
        ServingCluster(serving, VolcanoSupport.GANGS)
        .converge()["PodGroup"]["llm-0"]
        .spec["minMember"]
        == 1
    )


def build_priority_template(priority_class):
    return {"spec": build_pod_template()["spec"] | {"priorityClassName": priority_class}}


def get_priority_class(cluster):
    return cluster.converge()["PodGroup"]["llm-0"].spec.get("priorityClassName")


@pytest.mark.parametrize("template_name", ["entryTemplate", "workerTemplate"])
def test_pod_group_follows_the_priority_class_of_a_template(template_name):
    def build_serving(priority_class):
        templates = {template_name: build_priority_template(priority_class)}
        return build_model_serving(
            build_role("prefill"), build_role(workers=1, **templates), by_role=True
        )

    cluster = ServingCluster(build_serving("high"), VolcanoSupport.GANGS)
    cluster.reconcile()
    assert cluster["PodGroup"]["llm-0"].spec["priorityClassName"] == "high"
    cluster.converge().apply_workload(build_serving("low"))
    assert get_priority_class(cluster) == "low"
    cluster.apply_workload(build_serving(None))
    assert get_priority_class(cluster) is None


def test_pod_group_uses_highest_priority_class():
    priorities = {"low": -5, "high": 100, "middle": 10}
    roles = (build_role(name, entryTemplate=build_priority_template(name)) for name in priorities)
    cluster = ServingCluster(build_model_serving(*roles), VolcanoSupport.GANGS).converge()
    for name, priority in priorities.items():  # As the API server's Priority admission does.
        cluster.patch_object("Pod", f"llm-0-{name}-0-0", {"spec": {"priority": priority}})
    assert get_priority_class(cluster) == "high"
