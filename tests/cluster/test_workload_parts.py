"""The components that both workload controllers share, against a real API server."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, ConflictError
from controller.metrics import ControllerMetrics
from controller.runtime.manager import Manager, ManagerOptions
from controller.runtime.owners import Owner
from controller.workloads.history import parse_revision
from controller.workloads.shared import SharedWorkloadState
from datastore.meta import Key
from testkit.kubelet import Kubelet
from testkit.manifests import build_pod
from testkit.wait import wait_until


@pytest.fixture
def owner(cluster):
    return Owner("workload.fluid.io/v1alpha1", "AdvancedStatefulSet", cluster.namespace, "a", "1")


@pytest.fixture
async def idle_workloads(cluster):
    """The manager does not run, so its caches stay empty."""
    async with KubeClient.connect(cluster.kubeconfig, qps=0) as client:
        yield SharedWorkloadState(
            Manager(
                client, ControllerMetrics(CollectorRegistry()), ManagerOptions(cluster.namespace)
            )
        )


@pytest.fixture
async def workloads(idle_workloads, background):
    background.start(idle_workloads.manager.run())
    return idle_workloads


def build_owned_pod(owner, name="a-0"):
    return build_pod(name, {}, ownerReferences=[owner.build_reference()])


async def wait_for_events(cluster, predicate):
    async with asyncio.timeout(30):
        while not predicate(events := await cluster.list("Event")):
            await asyncio.sleep(0.03)
    return events


async def test_every_write_is_pending_until_cached(idle_workloads, owner):
    async def sync_cache():
        assert idle_workloads.pods.expectations.is_pending(owner.uid)
        watching = asyncio.create_task(idle_workloads.pods.informer.run())
        await wait_until(lambda: not idle_workloads.pods.expectations.is_pending(owner.uid))
        watching.cancel()
        await asyncio.wait([watching])
        return idle_workloads.pods.list_owned_by(owner)

    await idle_workloads.pods.create(owner, build_owned_pod(owner))
    [created] = await sync_cache()
    await idle_workloads.pods.patch(owner, created, {"metadata": {"labels": {"a": "b"}}})
    [patched] = await sync_cache()
    assert patched.labels == {"a": "b"}
    await idle_workloads.pods.delete(owner, patched)
    assert await sync_cache() == []


async def test_write_does_not_affect_replacement_pod_and_deleting_missing_pod_succeeds(
    cluster, workloads, owner
):
    await workloads.pods.create(owner, build_owned_pod(owner))
    await wait_until(lambda: workloads.pods.list_owned_by(owner))
    [first] = workloads.pods.list_owned_by(owner)
    assert await workloads.pods.delete(owner, first)
    assert not await workloads.pods.delete(owner, first)
    replacement = await cluster.create(build_pod("a-0", {}))

    with pytest.raises(ConflictError):
        await workloads.pods.delete(owner, first)
    with pytest.raises(ApiError, match="uid"):
        await workloads.pods.patch(owner, first, {"metadata": {"labels": {"a": "b"}}})
    assert await cluster.get("Pod", "a-0") == replacement


async def test_repeated_warning_increments_event_count(cluster, workloads, owner):
    for _ in range(3):
        workloads.manager.events.record_event(owner, "Warning", "FailedCreate", "quota")

    [event] = await wait_for_events(cluster, lambda events: events and events[0]["count"] == 3)
    assert (event["type"], event["reason"]) == ("Warning", "FailedCreate")
    assert event["involvedObject"]["uid"] == owner.uid


async def test_event_flood_is_rate_limited_per_reason(cluster, workloads, owner):
    for number in range(1000):
        workloads.manager.events.record_event(
            owner, "Normal", "SuccessfulCreate", f"Created pod a-{number}"
        )
    workloads.manager.events.record_event(owner, "Warning", "FailedCreate", "quota")

    events = await wait_for_events(
        cluster, lambda events: any(e["type"] == "Warning" for e in events)
    )
    assert len(events) == 26


@pytest.mark.parametrize("style", ["merge", "strategic"])
async def test_revision_with_any_data_can_be_patched(idle_workloads, owner, style):
    data = {"z": "a && b <c> \u2028 é 😀 \x01\b\f\n\x7f", "a": [0.5, 1, None]}
    revision = parse_revision(
        await idle_workloads.revisions.create(
            owner, {"metadata": {"name": "a-1"}, "revision": 1, "data": data}
        )
    )
    patched = await idle_workloads.revisions.patch(owner, revision, {"revision": 2}, style=style)
    assert (patched["revision"], patched["data"]) == (2, data)


async def test_cached_pod_reflects_kubelet_status(cluster, workloads, owner):
    async def wait_for_pod(predicate):
        key = Key(cluster.namespace, "a-0")
        await wait_until(lambda: (cached := workloads.pods.informer.get(key)) and predicate(cached))
        return workloads.pods.informer.get(key)

    async with Kubelet(cluster, engines={}, stop_delay=20) as kubelet:
        await workloads.pods.create(owner, build_owned_pod(owner))
        assert not (await wait_for_pod(lambda pod: pod.ready)).restarts
        kubelet.crash("a-0")
        await wait_for_pod(lambda pod: pod.restarts and pod.ready)
        assert len(kubelet.engines.started) == 2

        spec = {"containers": [{"name": "engine", "image": "bad"}]}
        await cluster.patch("Pod", "a-0", {"spec": spec}, style="strategic")
        broken = await wait_for_pod(lambda pod: pod.problem)
        assert broken.problem == 'ImagePullBackOff: Back-off pulling image "bad"'
        assert not broken.ready

        kubelet.fail("a-0")
        await wait_for_pod(lambda pod: pod.finished)
