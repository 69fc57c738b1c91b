"""Workloads that cannot reach their spec: their conditions, and `inferlane rollout`."""

import asyncio
import time

import pytest
from click.testing import CliRunner

from controller.kube.client import KubeClient
from controller.runtime.manager import ManagerOptions
from controller.workload_manager import WorkloadManager
from router.cli.group import main
from testkit.background import InspectableMetrics
from testkit.cluster import get_condition
from testkit.controller import run_controllers
from testkit.kubelet import Kubelet
from testkit.servings import (
    build_model_serving,
    build_role,
    get_pod_uids,
    wait_for_event,
    wait_until_available,
    wait_until_unavailable,
)
from testkit.statefulset import build_stateful_set
from testkit.wait import wait_until


def build_serving(image, replicas=1, deadline=1800):
    strategy = {"progressDeadlineSeconds": deadline}
    return build_model_serving(build_role(image=image), replicas=replicas, strategy=strategy)


def build_set(image, replicas=1, deadline=1800):
    return build_stateful_set("llm", image, replicas=replicas, progressDeadlineSeconds=deadline)


both_kinds = pytest.mark.parametrize(
    ("kind", "build_workload"),
    [("ModelServing", build_serving), ("AdvancedStatefulSet", build_set)],
)


@pytest.fixture
def run_rollout_command(cluster):
    """Runs `inferlane rollout` in the namespace of the kubeconfig."""

    async def run(*arguments):
        arguments = ["rollout", *arguments, f"--kubeconfig={cluster.kubeconfig}"]
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments)
        assert result.exception is None or isinstance(result.exception, SystemExit)
        return result.exit_code, result.output.strip()

    return run


def add_change_cause(manifest, cause):
    manifest["metadata"]["annotations"] = {"kubernetes.io/change-cause": cause}
    return manifest


@both_kinds
async def test_bad_image_is_reported_at_deadline_and_undo_rolls_back(
    cluster, run_rollout_command, kind, build_workload
):
    target = f"{kind.lower()}/llm"
    async with Kubelet(cluster) as kubelet:
        async with run_controllers(cluster):
            await cluster.apply(add_change_cause(build_workload("engine:1"), "first"))
            code, output = await run_rollout_command("status", target, "--timeout=30s")
            assert (code, output.splitlines()[-1]) == (0, f"{target} successfully rolled out")
            assert await run_rollout_command("undo", target) == (
                1,
                f"Error: {target} has no earlier revision",
            )

            await cluster.apply(add_change_cause(build_workload("engine:bad"), "second"))
            started = await cluster.wait_for(
                kind, "llm", lambda document: "ImagePull" in str(document)
            )
            code, output = await run_rollout_command("status", kind, "llm", "--timeout=1ms")
            assert (code, "ImagePullBackOff" in output, "timed out" in output) == (1, True, True)
            assert (await run_rollout_command("status", target, "--watch=false"))[0] == 0

        async with run_controllers(cluster):  # The deadline survives a new leader.
            await cluster.apply(
                add_change_cause(build_workload("engine:bad", deadline=1), "second")
            )
            stalled = await cluster.wait_for_condition(kind, "llm", "Stalled")
            progress_times = {
                item["status"]["rollout"]["lastProgressTime"] for item in (started, stalled)
            }
            assert len(progress_times) == 1
            warning = await wait_for_event(cluster, "ProgressDeadlineExceeded")
            assert warning["type"] == "Warning"
            assert warning["message"] == get_condition(stalled, "Stalled")["message"]
            assert f"{next(iter(kubelet.pods))} (ImagePullBackOff" in warning["message"]
            code, output = await run_rollout_command("status", target)
            assert (code, output.split()[-1]) == (1, "--to-revision=1")

            _, table = await run_rollout_command("history", target)
            assert [line.split() for line in table.splitlines()[1:]] == [
                ["1", "stable", "engine:1", "first"],
                ["2", "current", "engine:bad", "second"],
            ]
            assert (
                "image: engine:1"
                in (await run_rollout_command("history", target, "--revision=1"))[1]
            )
            assert (
                "it has 1, 2" in (await run_rollout_command("undo", target, "--to-revision=7"))[1]
            )
            assert "skipped" in (await run_rollout_command("undo", target, "--to-revision=2"))[1]

            await cluster.apply(
                add_change_cause(build_workload("engine:bad", replicas=2), "second")
            )
            for dry_run in ("--dry-run", "--dry-run=server"):
                assert (
                    "revision 1 (dry run)"
                    in (await run_rollout_command("undo", dry_run, target))[1]
                )
            assert await run_rollout_command("undo", target) == (
                0,
                f"{target} rolled back to revision 1",
            )
            assert (await run_rollout_command("status", target, "--timeout=30s"))[0] == 0
            await kubelet.wait_until(
                lambda pods: [p.image for p in pods.values()] == ["engine:1"] * 2
            )
            _, table = await run_rollout_command("history", target)
            assert table.splitlines()[-1].split() == ["3", "current,stable", "engine:1", "first"]
            assert (await run_rollout_command("status", target, "--revision=2"))[0] == 1
            assert not get_condition(await cluster.get(kind, "llm"), "Stalled")


async def test_undo_rejects_revision_that_makes_spec_invalid(cluster, run_rollout_command):
    settings = {"maxSurge": "50%", "networkTopology": {"mode": "soft", "highestTierAllowed": 2}}
    eviction = {"protectionLevel": "Role", "roleMinAvailable": {"renamed": 1}}
    renamed = build_model_serving(
        build_role("renamed"), replicas=0, strategy={"evictionStrategy": eviction}
    )

    async def is_annotated():
        return "role-settings" in str(await cluster.list("ControllerRevision"))

    async with run_controllers(cluster):
        for manifest in (build_model_serving(build_role(**settings), replicas=0), renamed):
            await cluster.apply(manifest)
            await wait_until_available(cluster)
            await wait_until(is_annotated)
    code, output = await run_rollout_command("undo", "modelserving/llm")
    assert (code, "roleMinAvailable.renamed: names no role" in output) == (1, True), output
    assert (await cluster.get("ModelServing", "llm"))["metadata"]["generation"] == 2

    await cluster.apply(build_model_serving(build_role("renamed"), replicas=0))
    assert (await run_rollout_command("undo", "modelserving/llm"))[0] == 0
    [restored] = (await cluster.get("ModelServing", "llm"))["spec"]["template"]["roles"]
    assert {name: restored.get(name) for name in settings} == settings


@both_kinds
async def test_undo_after_two_bad_images_returns_to_the_stable_revision(
    cluster, run_rollout_command, kind, build_workload
):
    async with Kubelet(cluster), run_controllers(cluster):
        for image, status in ("engine:1", "True"), ("bad:2", "False"), ("bad:3", "False"):
            await cluster.apply(build_workload(image))
            await cluster.wait_for_condition(kind, "llm", "Available", status)
    assert (await run_rollout_command("undo", kind, "llm"))[1].endswith("rolled back to revision 1")


@both_kinds
async def test_terminating_workload_is_not_available(
    cluster, run_rollout_command, kind, build_workload
):
    async with Kubelet(cluster), run_controllers(cluster):
        await cluster.apply(build_workload("engine:1"))
        await cluster.wait_for_condition(kind, "llm", "Available")
        await cluster.patch(kind, "llm", {"metadata": {"finalizers": ["inferlane.test/hold"]}})
        await cluster.delete(kind, "llm")
        document = await cluster.wait_for_condition(kind, "llm", "Available", "False")
        assert get_condition(document, "Available")["reason"] == "Terminating"
        code, output = await run_rollout_command("status", kind, "llm")
        assert (code, "is being deleted" in output) == (1, True)
        await cluster.patch(kind, "llm", {"metadata": {"finalizers": None}})


async def test_command_reports_unknown_kind_name_and_context(cluster, run_rollout_command):
    await cluster.apply(build_serving("engine:1"))
    for arguments, code, cause in (
        (["status", "deployment/llm"], 2, "is not modelserving/NAME or advancedstatefulset/NAME"),
        (["status", "modelserving"], 2, "is not modelserving/NAME"),
        (["status", "-w", "asts/llm"], 1, '"llm" not found'),
        (["history", "modelservings/llm", "-n=default"], 1, '"llm" not found'),
        (["-n", "status", "history", "modelserving/llm"], 1, '"llm" not found'),
        (["--context=other", "undo", "modelserving/llm"], 1, "no context named 'other'"),
        (["history", "modelserving/llm", "--context=other"], 1, "no context named 'other'"),
        (["status", "modelserving/llm", "--timeout=1ms"], 1, "Waiting for the controller"),
    ):
        exit_code, output = await run_rollout_command(*arguments)
        assert (exit_code, cause in output) == (code, True), output


@both_kinds
async def test_immediately_failing_pods_are_replaced_with_backoff(cluster, kind, build_workload):
    async with Kubelet(cluster), run_controllers(cluster):
        started = time.monotonic()
        await cluster.apply(build_workload("crashing"))
        await cluster.wait_for(
            kind,
            "llm",
            lambda document: "3 times" in get_condition(document, "BackingOff").get("message", ""),
        )
        create_count = sum(write["verb"] == "create" for write in await cluster.list_writes("pods"))
        assert 3 <= create_count <= 2 + (time.monotonic() - started)
        assert (await wait_for_event(cluster, "PodsKeepFailing"))["type"] == "Warning"

        await cluster.apply(build_workload("engine:1"))
        assert not get_condition(
            await cluster.wait_for_condition(kind, "llm", "Available"), "BackingOff"
        )


@both_kinds
async def test_huge_replica_count_gets_status_first_and_stops_when_corrected(
    cluster, front, background, kind, build_workload
):
    client = await background.enter_manager(KubeClient.connect(front.kubeconfig, qps=0))
    background.start(
        WorkloadManager(client, InspectableMetrics(), ManagerOptions(cluster.namespace)).run()
    )
    first_pod = front.block_requests("post", "pods")
    await cluster.apply(build_workload("engine:1", replicas=10_000))
    await first_pod.arrived.wait()
    await cluster.wait_for_condition(kind, "llm", "Available", "False")

    await cluster.apply(build_workload("engine:1", replicas=1))
    await cluster.apply(build_workload("engine:1", replicas=0) | {"metadata": {"name": "witness"}})
    await cluster.wait_for(kind, "witness", lambda document: "status" in document)
    first_pod.release.set()
    await cluster.wait_for_condition(kind, "llm", "Available", "False")
    assert len(front.get_calls("post", "pods")) == 1


async def test_missing_volcano_is_reported_and_default_scheduler_fixes_it(cluster):
    async with run_controllers(cluster):
        await cluster.apply(build_model_serving())
        message = await wait_until_unavailable(cluster, "PodsNotReady")
        assert "scheduler volcano, which is not installed" in message
        uids_before = await get_pod_uids(cluster)
        await cluster.apply(build_model_serving(schedulerName="default-scheduler"))

        async def is_replaced():
            return (await get_pod_uids(cluster)) not in ({}, uids_before)

        await wait_until(is_replaced)
        async with Kubelet(cluster):
            await wait_until_available(cluster)
