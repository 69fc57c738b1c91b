"""A ModelServing's children and status on a real API server."""

import pytest

from controller.kube.errors import ApiError
from testkit.controller import run_controllers
from testkit.manifests import build_model_route
from testkit.servings import (
    LABEL,
    build_model_serving,
    build_pod_template,
    build_role,
    get_pod_uids,
    wait_for_event,
    wait_until_available,
    wait_until_unavailable,
)
from testkit.wait import wait_until

pytestmark = pytest.mark.usefixtures("kubelet")


async def list_sorted_names(cluster, kind):
    return sorted(document["metadata"]["name"] for document in await cluster.list(kind))


async def test_children_status_events_and_scale(cluster, controllers):
    stored = await cluster.apply(
        build_model_serving(build_role("prefill"), build_role("decode", workers=1))
    )
    status = (await wait_until_available(cluster))["status"]
    revision = status["updateRevision"]
    assert await list_sorted_names(cluster, "Pod") == [
        "llm-0-decode-0-0",
        "llm-0-decode-0-1",
        "llm-0-prefill-0-0",
    ]
    assert await list_sorted_names(cluster, "Service") == ["llm-0-decode-0-0"]
    assert await list_sorted_names(cluster, "ControllerRevision") == [f"llm-{revision}"]
    for kind in ("Pod", "Service", "ControllerRevision"):
        for child in await cluster.list(kind):
            (owner,) = child["metadata"]["ownerReferences"]
            assert owner["uid"] == stored["metadata"]["uid"]
            assert owner["controller"]
            assert owner["blockOwnerDeletion"]

    await cluster.run_kubectl("scale", "modelserving/llm", "--replicas=3")
    await wait_until_available(cluster)
    table = (await cluster.run_kubectl("get", "modelservings")).stdout.split()
    assert table[:6] == ["NAME", "REPLICAS", "AVAILABLE", "UPDATED", "REASON", "AGE"]
    assert table[6:11] == ["llm", "3", "3", "3", "AllGroupsReady"]
    await cluster.apply(build_model_route("chat"))
    listed = (await cluster.run_kubectl("get", "inferlane", "--output=name")).stdout.split()
    assert sorted(name.split(".")[0] for name in listed) == ["modelroute", "modelserving"]
    path = (await cluster.get_resource("ModelServing")).build_path(
        cluster.namespace, "llm", "scale"
    )
    selector = (await cluster.client.request("GET", path))["status"]["selector"]
    selected = await cluster.list("Pod", labels=selector)
    assert [pod["metadata"]["labels"][f"{LABEL}group-name"] for pod in selected] == [
        "llm-0",
        "llm-1",
        "llm-2",
    ]

    await cluster.patch("ModelServing", "llm", {"spec": {"replicas": 0}}, subresource="scale")
    assert (await wait_until_available(cluster))["status"]["replicas"] == 0
    assert (
        await list_sorted_names(cluster, "Pod") == await list_sorted_names(cluster, "Service") == []
    )

    async def are_events_recorded():
        reasons = {event["reason"] for event in await cluster.list("Event")}
        return {"RoleCreating", "RoleRunning", "RoleDeleting"} <= reasons

    await wait_until(are_events_recorded)


async def test_converged_object_causes_no_writes_after_restart(cluster):
    serving = build_model_serving(
        build_role(workers=1), replicas=2, recoveryPolicy="ServingGroupRecreate"
    )
    async with run_controllers(cluster):
        await cluster.apply(serving)
        await wait_until_available(cluster)

    async def list_writes():
        return [w for w in await cluster.list_writes() if w["objectRef"]["resource"] != "events"]

    async with run_controllers(cluster) as metrics:

        def count_skipped_writes():
            return metrics.get_value("status_writes_total", kind="ModelServing", result="skipped")

        await wait_until(count_skipped_writes)
        counts_before = len(await list_writes()), len(await cluster.list("Event"))
        for index in range(3):  # Each patch triggers a reconcile.
            skipped_count = count_skipped_writes()
            patch = {"metadata": {"annotations": {"turn": str(index)}}}
            await cluster.patch("Pod", "llm-0-decode-0-0", patch)
            await wait_until(
                lambda skipped_count=skipped_count: count_skipped_writes() > skipped_count
            )
        assert metrics.get_value("status_writes_total", kind="ModelServing", result="written") == 0
    assert (len(await list_writes()), len(await cluster.list("Event"))) == counts_before
    created = [w for w in await list_writes() if w["verb"] == "create"]
    assert len(created) == 1 + 4 + 2  # One revision, and each pod and Service once.


async def test_available_follows_pod_readiness(cluster, controllers, kubelet):
    await cluster.apply(build_model_serving(replicas=2))
    await wait_until_available(cluster)
    kubelet.set_ready("llm-1-decode-0-0", False)
    assert await wait_until_unavailable(cluster, "PodsNotReady") == "Not ready: llm-1-decode-0-0"
    assert (await cluster.get("ModelServing", "llm"))["status"]["availableReplicas"] == 1
    kubelet.set_ready("llm-1-decode-0-0", True)
    await wait_until_available(cluster)


async def test_failed_worker_recreates_replica_after_grace_period(cluster, controllers, kubelet):
    template = {"restartGracePeriodSeconds": 1}
    await cluster.apply(build_model_serving(build_role(replicas=2, workers=1), template=template))
    await wait_until_available(cluster)
    uids_before = await get_pod_uids(cluster)
    kubelet.fail("llm-0-decode-1-1")
    await wait_until_unavailable(cluster, "PodsNotReady")
    await wait_until_available(cluster)
    uids_after = await get_pod_uids(cluster)
    assert [name for name in uids_before if uids_before[name] != uids_after[name]] == [
        "llm-0-decode-1-0",
        "llm-0-decode-1-1",
    ]


async def test_deleted_service_is_recreated(cluster, controllers):
    await cluster.apply(build_model_serving(build_role(workers=1)))
    await wait_until_available(cluster)
    await cluster.delete("Service", "llm-0-decode-0-0")
    await cluster.wait_for("Service", "llm-0-decode-0-0", bool)


async def test_pod_over_quota_is_reported_and_created_when_quota_allows(
    cluster, controllers, kubelet
):
    async def set_pod_quota(pods):
        quota = {"hard": {"pods": str(pods)}}
        head = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "few"}}
        await cluster.apply(head | {"spec": quota})
        status = {"status": quota | {"used": {"pods": "0"}}}
        await cluster.patch("ResourceQuota", "few", status, subresource="status")

    async def is_quota_enforced():
        probe = {"metadata": {"name": "probe"}, **build_pod_template()}
        path = (await cluster.get_resource("Pod")).build_path(cluster.namespace)
        try:
            await cluster.client.request("POST", f"{path}?dryRun=All", probe)
        except ApiError as error:
            return "exceeded quota" in error.message

    await set_pod_quota(0)
    await wait_until(is_quota_enforced)
    await cluster.apply(build_model_serving(build_role(replicas=2)))
    assert "llm-0-decode-0-0" in await wait_until_unavailable(cluster, "QuotaExceeded")
    await set_pod_quota(2)
    await wait_until_available(cluster)

    # A full quota does not block a rollout, because deleting the old pods releases it.
    uids_before = await get_pod_uids(cluster)
    await wait_until(is_quota_enforced)
    await cluster.apply(build_model_serving(build_role(replicas=2, image="engine:2")))
    await kubelet.wait_until(lambda pods: not uids_before.keys() & pods.keys())


@pytest.mark.parametrize(
    ("serving", "cause"),
    [
        (
            build_model_serving(build_role(workers=1), name="llama-3.1"),
            "Cannot create Service llama-3.1-0",
        ),
        (
            build_model_serving(build_role(entryTemplate=build_pod_template(name="No"))),
            "spec.containers[0].name",
        ),
        (
            build_model_serving(build_role(entryTemplate=build_pod_template(resouces={}))),
            "resouces",
        ),
    ],
)
async def test_invalid_child_is_reported(cluster, controllers, serving, cause):
    await cluster.apply(serving)
    assert cause in await wait_until_unavailable(
        cluster, "RefusedAsInvalid", serving["metadata"]["name"]
    )


async def test_invalid_spec_that_passed_admission_changes_no_pod(cluster, controllers):
    await cluster.apply(build_model_serving(replicas=2))
    revision = (await wait_until_available(cluster))["status"]["currentRevision"]
    uids_before = await get_pod_uids(cluster)
    await cluster.apply(build_model_serving(build_role(image="two words"), replicas=1))
    message = await wait_until_unavailable(cluster, "InvalidSpec")
    assert message.startswith("spec.template.roles[0].entryTemplate.spec.containers[0].image: ")
    assert (await wait_for_event(cluster, "InvalidSpec"))["type"] == "Warning"
    status = (await cluster.get("ModelServing", "llm"))["status"]
    assert (status["availableReplicas"], status["currentRevision"]) == (2, revision)
    await cluster.apply(build_model_serving(replicas=2))
    await wait_until_available(cluster)
    assert await get_pod_uids(cluster) == uids_before


async def test_template_rejected_by_dry_run_starts_no_rollout(cluster, controllers):
    await cluster.apply(build_model_serving(build_role(workers=1)))
    await wait_until_available(cluster)
    uids_before = await get_pod_uids(cluster)
    with_priority = {"spec": build_pod_template()["spec"] | {"priorityClassName": "ghost"}}
    for edited, reason, cause in (
        ({"entryTemplate": build_pod_template(comand=["serve"])}, "RefusedAsInvalid", "comand"),
        (
            {"workerTemplate": build_pod_template(imagePullPolicy="Yes")},
            "RefusedAsInvalid",
            '"Yes"',
        ),
        ({"entryTemplate": with_priority}, "Refused", "no PriorityClass with name ghost"),
    ):
        await cluster.apply(build_model_serving(build_role(workers=1, **edited)))
        assert cause in await wait_until_unavailable(cluster, reason)
        assert await get_pod_uids(cluster) == uids_before
    await cluster.apply(build_model_serving(build_role(workers=1, image="engine:2")))
    await wait_until_available(cluster)
    assert not uids_before.items() & (await get_pod_uids(cluster)).items()


@pytest.mark.parametrize("by_role", [False, True])
async def test_lost_pod_is_replaced_while_new_template_is_rejected(
    cluster, controllers, kubelet, by_role
):
    await cluster.apply(build_model_serving(build_role(workers=1), replicas=2, by_role=by_role))
    await wait_until_available(cluster)
    uids_before = await get_pod_uids(cluster)
    misspelled = build_role(
        workers=1, entryTemplate=build_pod_template("engine:2", comand=["serve"])
    )
    await cluster.apply(build_model_serving(misspelled, replicas=2, by_role=by_role))
    await wait_until_unavailable(cluster, "RefusedAsInvalid")
    await cluster.delete("Pod", "llm-0-decode-0-1")

    def is_recovered(pods):
        kept = {name[:5] for name, pod in pods.items() if pod.uid == uids_before[name]}
        return kept == {"llm-1"} and [p.image for p in pods.values() if p.ready] == ["engine:1"] * 4

    await kubelet.wait_until(is_recovered)


async def test_pods_of_deleted_object_with_same_name_are_not_adopted(cluster, controllers):
    await cluster.apply(build_model_serving())
    await wait_until_available(cluster)
    uids_before = await get_pod_uids(cluster)
    await cluster.delete("ModelServing", "llm")  # No garbage collector runs here.
    await cluster.apply(build_model_serving(build_role(image="engine:2")))
    assert "llm-0-decode-0-0" in await wait_until_unavailable(cluster, "NameInUse")
    assert await get_pod_uids(cluster) == uids_before
    await cluster.delete("Pod", "llm-0-decode-0-0")
    await wait_until_available(cluster)


async def test_terminating_object_gets_no_new_pods(cluster, controllers, kubelet):
    serving = build_model_serving()
    serving["metadata"]["finalizers"] = ["example.com/hold"]
    await cluster.apply(serving)
    await wait_until_available(cluster)
    await cluster.delete("ModelServing", "llm")
    await cluster.apply(build_model_serving(name="witness"))  # Its event follows that deletion's.
    await wait_until_available(cluster, "witness")
    await cluster.delete("Pod", "llm-0-decode-0-0")
    await kubelet.wait_until(lambda pods: "llm-0-decode-0-0" not in pods)
    await cluster.apply(build_model_serving(name="witness", replicas=2))
    await wait_until_available(cluster, "witness")
    assert "llm-0-decode-0-0" not in await get_pod_uids(cluster)
    await cluster.patch("ModelServing", "llm", {"metadata": {"finalizers": None}})


async def test_role_without_workers_may_have_empty_worker_template(cluster, controllers):
    await cluster.apply(
        build_model_serving(build_role(workerTemplate={"spec": {"containers": []}}))
    )
    await wait_until_available(cluster)
