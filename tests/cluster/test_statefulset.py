"""AdvancedStatefulSet on a real API server, with a simulated kubelet."""

import asyncio
import secrets
from collections import Counter

import pytest
import yaml

from controller.kube.errors import ApiError
from datastore.workloads.pod_state import STATE_LABEL
from datastore.workloads.statefulset import ADVANCED_STATEFUL_SET, SPECIFIED_DELETE_LABEL
from testkit.cluster import get_condition
from testkit.controller import run_controllers
from testkit.kubelet import Kubelet, count_ready_pods
from testkit.manifests import build_model_route, build_model_server, build_pod
from testkit.router import ROOT
from testkit.servings import get_pod_uids, wait_for_event
from testkit.statefulset import (
    HOOK,
    KIND,
    build_claim_template,
    build_in_place_strategy,
    build_stateful_set,
    edit_stateful_set,
    list_names,
    wait_until_rolled_out,
)
from testkit.wait import wait_until


@pytest.fixture
async def kubelet(cluster):
    async with Kubelet(cluster) as kubelet, run_controllers(cluster):
        yield kubelet


async def deploy_set(cluster, **options):
    await cluster.apply(build_stateful_set(**options))
    return await wait_until_rolled_out(cluster)


@pytest.mark.parametrize("rolling", [None, build_in_place_strategy()], ids=["recreate", "in place"])
async def test_image_rollout_under_load_fails_no_request(cluster, routers, rolling):
    served = Counter()

    async def stream_until(done, tokens):
        while not done.is_set():
            response = await router.send_chat(
                content=secrets.token_hex(), stream=True, max_tokens=tokens
            )
            assert (response.status, response.events[-1]) == (200, "[DONE]"), response.body
            served[response.events[-2]["system_fingerprint"]] += 1

    def have_all_served(image):
        return all(served[f"web-{ordinal}@{image}"] for ordinal in range(4))

    async with Kubelet(cluster, engines={"step": 0.05}) as kubelet, run_controllers(cluster):
        server = build_model_server("demo", {"app": "web"}, port=kubelet.port)
        # With retries, a request sent to a dead engine would go unnoticed.
        server["spec"]["trafficPolicy"] = {"retry": {"attempts": 0}}
        await cluster.apply(server, build_model_route("demo"))
        await deploy_set(
            cluster, replicas=2
        )  # These two get no readiness gate and no preStop hook.
        await deploy_set(cluster, rolling=(rolling or {}) | {"maxUnavailable": 2}, drainSeconds=3)
        flags = f"--kubeconfig={cluster.kubeconfig}", f"--namespace={cluster.namespace}"
        router = await routers.spawn("serve", *flags)
        uids_before = await get_pod_uids(cluster)
        await kubelet.wait_until(lambda pods: count_ready_pods(pods) == 4)
        kubelet.clear_history()

        done = asyncio.Event()
        async with asyncio.TaskGroup() as clients:
            for tokens in range(12, 24):  # About a second each, with staggered ends.
                clients.create_task(stream_until(done, tokens))
            await wait_until(lambda: have_all_served("engine:1"))
            await edit_stateful_set(cluster, image="engine:2")
            await wait_until_rolled_out(cluster)
            await wait_until(lambda: have_all_served("engine:2"))
            done.set()

    assert (await get_pod_uids(cluster) == uids_before) == bool(rolling)
    assert min(map(count_ready_pods, kubelet.history)) == 2
    assert len(kubelet.engines.started) == 8
    if rolling:
        assert (await wait_for_event(cluster, "NoReadinessGate"))["type"] == "Warning"
    assert not any(r.cancelled for engine in kubelet.engines.started for r in engine.requests)


async def test_reserved_ordinals_are_skipped_and_invalid_entry_deletes_nothing(cluster, kubelet):
    await deploy_set(cluster, reserveOrdinals=[1, "3-4"])
    uids_before = await get_pod_uids(cluster)
    assert list(uids_before) == ["web-0", "web-2", "web-5", "web-6"]

    with pytest.raises(ApiError, match=r'spec.reserveOrdinals\[1\]: Invalid value: "3"'):
        await edit_stateful_set(cluster, reserveOrdinals=[1, "3"])
    for reversed_range in ("5-3", "10-9", " 100 - 099 "):
        with pytest.raises(ApiError, match=r"spec.reserveOrdinals: .* ends before it starts"):
            await edit_stateful_set(cluster, reserveOrdinals=[1] * 29 + [reversed_range])
    await edit_stateful_set(cluster, reserveOrdinals=[1, "3-3", "04 - 4", "9-10"])
    await edit_stateful_set(
        cluster, reserveOrdinals=[0] * 30 + ["4-3"]
    )  # Beyond what the CRD reads.
    invalid = await cluster.wait_for_condition(KIND, "web", "Available", "False", "InvalidSpec")
    cause = "spec.reserveOrdinals[30]: '4-3' ends before it starts"
    assert get_condition(invalid, "Available")["message"] == cause
    assert invalid["status"]["readyReplicas"] == 4
    assert (await wait_for_event(cluster, "InvalidSpec"))["message"] == cause
    assert await get_pod_uids(cluster) == uids_before

    await edit_stateful_set(cluster, replicas=2, reserveOrdinals=["1-2000000000"])
    await wait_until_rolled_out(cluster)
    assert await list_names(cluster, "Pod") == ["web-0", "web-2000000001"]


ORDERED = {"podManagementPolicy": "OrderedReady"}
TERM = {"key": "a", "value": "b"}
WEIGHT = {"weight": 1, "matchSelector": {"matchLabels": {"a": "b"}}}
BOTH = {"weightPriority": [WEIGHT], "orderPriority": [{"orderedKey": "a"}]}
INVALID_OPTIONS = [
    ({"name": "a" * 53}, "metadata.name"),
    ({"replicas": -1}, "spec.replicas"),
    ({"reserveOrdinals": [-1]}, "spec.reserveOrdinals[0]"),
    ({"selector": {"matchLabels": None}}, "spec.selector"),
    ({"selector": {"matchLabels": {"app": "other"}}}, "spec.selector"),
    ({"rolling": {"maxUnavailable": "101%"}}, "rollingUpdate.maxUnavailable"),
    ({"rolling": {"minReadySeconds": 301}}, "rollingUpdate.minReadySeconds"),
    ({"rolling": {"podUpdatePolicy": "InPlace"}}, "rollingUpdate.podUpdatePolicy"),
    ({"rolling": {"maxUnavailable": 2}, **ORDERED}, "rollingUpdate.maxUnavailable"),
    ({"rolling": {"maxUnavailable": "50%"}, **ORDERED}, "rollingUpdate.maxUnavailable"),
    ({"rolling": {"unorderedUpdate": {}}, **ORDERED}, "rollingUpdate.unorderedUpdate"),
    ({"rolling": {"unorderedUpdate": {"scatterStrategy": [TERM] * 2}}}, "scatterStrategy[1]"),
    ({"rolling": {"unorderedUpdate": {"priorityStrategy": BOTH}}}, "orderPriority"),
    ({"updateStrategy": {"type": "OnDelete", "rollingUpdate": {}}}, "updateStrategy.rollingUpdate"),
]


async def test_crd_and_model_reject_same_specs_at_same_field(cluster):
    for options, field in INVALID_OPTIONS:
        document = build_stateful_set(**options)
        with pytest.raises(ApiError) as rejection:
            await cluster.create(document)
        assert field in str(rejection.value)
        [problem] = ADVANCED_STATEFUL_SET.find_admission_problems(document)
        assert problem.field.endswith(field)


async def test_selector_and_service_name_are_immutable(cluster):
    await cluster.apply(build_stateful_set(labels={"a": "b"}))
    for change in ({"serviceName": "web"}, {"selector": {"matchLabels": {"a": "b"}}}):
        with pytest.raises(ApiError, match="cannot be changed"):
            await edit_stateful_set(cluster, **change)


async def test_kubectl_scales_and_lists_minimal_set(cluster, kubelet):
    status = await deploy_set(cluster, replicas=None, podManagementPolicy=None)
    assert (status["replicas"], status["labelSelector"]) == (1, "app=web")
    await cluster.run_kubectl("scale", "asts/web", "--replicas=3")
    await wait_until_rolled_out(cluster)
    header, row = (await cluster.run_kubectl("get", "fluid", "-o", "wide")).stdout.splitlines()
    assert header.split()[:6] == ["NAME", "DESIRED", "CURRENT", "UPDATED", "READY", "REASON"]
    assert row.split()[:8] == ["web", *"3333", "AllPodsAvailable", "engine", "engine:1"]


async def test_sample_runs_with_empty_fields_that_go_adds(cluster, kubelet):
    sample = ROOT / "config/samples/advanced-statefulset.yaml"
    document = next(yaml.safe_load_all(sample.read_text()))
    [claim] = document["spec"]["volumeClaimTemplates"]
    claim["status"] = {}
    for template in (claim, document["spec"]["template"]):
        template["metadata"]["creationTimestamp"] = None
    await cluster.run_kubectl("apply", "-f", "-", input=yaml.safe_dump(document))
    status = await wait_until_rolled_out(cluster, "qwen-warm")
    assert [item["type"] for item in status["conditions"]] == ["Available"]
    assert len(await list_names(cluster, "PersistentVolumeClaim")) == 4


async def test_converged_set_causes_no_writes_after_restart(cluster):
    options = {
        "rolling": build_in_place_strategy(),
        "volumeClaimTemplates": [build_claim_template()],
    }
    async with Kubelet(cluster):
        async with run_controllers(cluster):
            await deploy_set(cluster, **options)
            await edit_stateful_set(cluster, image="engine:2")
            await wait_until_rolled_out(cluster)
        resources = "pods", "pods/status", "controllerrevisions", "persistentvolumeclaims"
        writes = await cluster.list_writes(*resources, "advancedstatefulsets/status")
        async with run_controllers(cluster) as metrics:
            await wait_until(
                lambda: metrics.get_value("status_writes_total", kind=KIND, result="skipped")
            )
        assert await cluster.list_writes(*resources, "advancedstatefulsets/status") == writes


async def test_history_is_limited_and_rollback_reuses_revision(cluster, kubelet):
    revisions = [(await deploy_set(cluster, replicas=1, revisionHistoryLimit=1))["updateRevision"]]
    for image in ("engine:2", "engine:3", "engine:2"):
        await edit_stateful_set(cluster, image=image)
        revisions.append((await wait_until_rolled_out(cluster))["updateRevision"])
    assert revisions[3] == revisions[1]

    async def is_pruned():
        stored = await cluster.list("ControllerRevision")
        numbers = {item["metadata"]["name"]: item["revision"] for item in stored}
        return numbers == {revisions[2]: 3, revisions[1]: 4}

    await wait_until(is_pruned)


async def test_revision_name_in_use_increments_collision_count(cluster, kubelet):
    first = await deploy_set(cluster, replicas=0)
    await cluster.delete(KIND, "web")  # With no garbage collector, its revision stays.
    second = await deploy_set(cluster, replicas=1)
    assert (first["collisionCount"], second["collisionCount"]) == (0, 1)
    assert second["updateRevision"] != first["updateRevision"]


async def test_fluid_pods_and_revision_are_adopted_without_restart(cluster, kubelet):
    container = {"name": "engine", "image": "engine:1", "resources": {"limits": {"cpu": "500m"}}}
    serialized = {
        "$patch": "replace",
        "metadata": {"creationTimestamp": None, "labels": {"app": "web"}},
        "spec": {"containers": [container]},
    }
    await cluster.create(
        {
            "apiVersion": "apps/v1",
            "kind": "ControllerRevision",
            "metadata": {"name": "web-5d4f", "labels": {"app": "web"}},
            "revision": 7,
            "data": {"spec": {"template": serialized}},
        }
    )
    for name in ("web-0", "web-1", "web-canary", "webs-0"):
        await cluster.create(
            build_pod(name, {"app": "web", "controller-revision-hash": "web-5d4f"})
        )
    uids_before = await get_pod_uids(cluster)

    written = {"spec": {"containers": [container | {"resources": {"limits": {"cpu": 0.5}}}]}}
    status = await deploy_set(cluster, replicas=2, template=written)

    assert status["updateRevision"] == "web-5d4f"
    assert await get_pod_uids(cluster) == uids_before
    owned = [p["metadata"] for p in await cluster.list("Pod") if "ownerReferences" in p["metadata"]]
    assert [metadata["name"] for metadata in owned] == ["web-0", "web-1"]


async def test_relabeled_pod_is_released_and_name_conflict_is_reported(cluster, kubelet):
    await deploy_set(cluster)
    await cluster.patch("Pod", "web-1", {"metadata": {"labels": {"app": "debugging"}}})
    blocked = await cluster.wait_for_condition(KIND, "web", "FailedCreatePod", reason="NameInUse")
    assert "web-1 has no owner" in get_condition(blocked, "Available")["message"]
    assert "ownerReferences" not in (await cluster.get("Pod", "web-1"))["metadata"]

    await cluster.delete("Pod", "web-1")
    recovered = await cluster.wait_for_condition(KIND, "web", "Available")
    assert [item["type"] for item in recovered["status"]["conditions"]] == ["Available"]


async def test_unknown_pod_spec_field_is_reported(cluster, kubelet):
    await cluster.apply(build_stateful_set(template={"spec": {"nodeSelectr": {"gpu": "h100"}}}))
    failed = await cluster.wait_for_condition(KIND, "web", "FailedCreatePod")
    assert 'unknown field "spec.nodeSelectr"' in get_condition(failed, "Available")["message"]
    assert "nodeSelectr" in (await wait_for_event(cluster, "FailedCreate"))["message"]
    assert {
        write["objectRef"].get("name", "web-0") for write in await cluster.list_writes("pods")
    } == {"web-0"}


async def test_rejected_update_is_reported_until_it_succeeds(cluster, front):
    async with Kubelet(cluster), run_controllers(cluster, front.kubeconfig):
        await deploy_set(cluster, rolling=build_in_place_strategy())
        front.reject_requests("patch", "pods", 403, times=10_000)
        await edit_stateful_set(cluster, labels={"a": "b"})
        failed = await cluster.wait_for_condition(KIND, "web", "FailedUpdatePod")
        assert get_condition(failed, "FailedUpdatePod")["message"] == (
            "Cannot update pod web-3: HTTP 403 injected fault"
        )
        await wait_for_event(cluster, "FailedUpdate")
        front.clear_faults()
        assert not get_condition(
            {"status": await wait_until_rolled_out(cluster)}, "FailedUpdatePod"
        )


async def test_ignored_field_gets_condition_and_event(cluster, kubelet):
    status = await deploy_set(cluster, volumeClaimUpdateStrategy={"type": "OnPodRollingUpdate"})
    message = get_condition({"status": status}, "FieldsIgnored")["message"]
    assert message.startswith("spec.volumeClaimUpdateStrategy: ")
    assert (await wait_for_event(cluster, "NoEffect"))["message"] == message


async def test_annotations_and_finalizers_change_in_place(cluster, kubelet):
    old = {"annotations": {"old": "1"}, "finalizers": ["example.com/old"]}
    await deploy_set(
        cluster, replicas=1, template={"metadata": old}, rolling=build_in_place_strategy(grace=600)
    )
    uids_before = await get_pod_uids(cluster)
    for finalizers in (["example.com/new"], []):
        new = {"annotations": {"old": None, "new": "1"}, "finalizers": finalizers}
        await edit_stateful_set(cluster, template={"metadata": new})
        await wait_until_rolled_out(cluster)
        metadata = (await cluster.get("Pod", "web-0"))["metadata"]
        assert metadata.get("finalizers", []) == finalizers
        assert {"old", "new"} & set(metadata["annotations"]) == {"new"}
    assert await get_pod_uids(cluster) == uids_before


async def test_marked_pod_leaves_rotation_and_waits_for_pre_delete_hook(cluster, kubelet):
    lifecycle = {"preDelete": HOOK | {"markPodNotReady": True}}
    await deploy_set(cluster, labels=HOOK["labelsHandler"], lifecycle=lifecycle)
    uids_before = await get_pod_uids(cluster)

    await cluster.patch("Pod", "web-1", {"metadata": {"labels": {SPECIFIED_DELETE_LABEL: ""}}})
    blocked = await cluster.wait_for(
        "Pod", "web-1", lambda p: get_condition(p, "Ready")["status"] != "True"
    )
    assert blocked["metadata"]["labels"][STATE_LABEL] == "PreparingDelete"
    assert get_condition(blocked, "FluidPodReady")["status"] == "False"

    released = dict.fromkeys(HOOK["labelsHandler"])
    await cluster.patch("Pod", "web-1", {"metadata": {"labels": released}})
    await kubelet.wait_until(
        lambda pods: count_ready_pods(pods) == 4 and pods["web-1"].uid != uids_before["web-1"]
    )
    assert [name for name, _ in uids_before.items() - (await get_pod_uids(cluster)).items()] == [
        "web-1"
    ]
