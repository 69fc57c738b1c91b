"""The generic controller, tested with a minimal kind."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from controller.kube.client import KubeClient
from controller.runtime.conditions import Condition, Status
from controller.runtime.controller import Controller, Reconciler, Result, create_work_queue
from controller.runtime.manager import Manager, ManagerOptions
from datastore.cache import Cache
from datastore.crd import build_crd
from datastore.kind import Kind
from datastore.meta import Key
from datastore.spec import Spec
from datastore.status import StatusSchema
from testkit.background import InspectableMetrics, stop_task
from testkit.manifests import build_manifest
from testkit.wait import wait_until


class LampSpec(Spec):
    on: bool = True
    note: str = ""


LAMP = Kind("example.com", "v1", "Lamp", "lamps", LampSpec, StatusSchema)


class LampReconciler(Reconciler):
    finalizer = "inferlane/lamp"

    def __init__(self):
        self.lit, self.removed_names, self.stale_generations = set(), [], []
        self.can_finalize = self.slow = False

    async def reconcile(self, lamp, context):
        self.lit.add(lamp.meta.key.name)
        if self.slow:
            self.slow = False
            context.report_status(Status((Condition("Ready", False, "Working"),)))
            await wait_until(lambda: context.is_stale)
            self.stale_generations.append(lamp.meta.generation)
            return Result()
        ready = Condition("Ready", lamp.spec.on, "On" if lamp.spec.on else "Off")
        return Result(Status((ready,)))

    async def finalize(self, lamp, context):
        self.lit.discard(lamp.meta.key.name)
        return Result(requeue_after=0.01, finalized=self.can_finalize)

    def on_removed(self, key):
        self.removed_names.append(key.name)


@asynccontextmanager
async def run_manager(cluster, reconciler):
    async with KubeClient.connect(cluster.kubeconfig, qps=0) as client:
        manager = Manager(client, InspectableMetrics(), ManagerOptions(cluster.namespace))
        manager.add_controller(LAMP, LAMP.parse, reconciler)
        task = asyncio.create_task(manager.run())
        try:
            yield
        finally:
            await stop_task(task)


@pytest.fixture
async def apply_lamp(cluster):
    await cluster.install_crds(build_crd(LAMP))

    async def apply(reason, **spec):
        await cluster.apply(build_manifest(LAMP, "desk", spec))
        await cluster.wait_for_condition("Lamp", "desk", "Ready", str(reason == "On"), reason)

    return apply


async def test_readiness_change_records_one_event_across_restart(cluster, apply_lamp):
    async def wait_for_events(count):
        async def get_recorded():
            stored_events = await cluster.list("Event")
            return len(stored_events) >= count and [
                (event["type"], event["reason"], event["count"]) for event in stored_events
            ]

        return await wait_until(get_recorded)

    async with run_manager(cluster, LampReconciler()):
        await apply_lamp("On", on=True)
        await apply_lamp("Off", on=False)
        await wait_for_events(1)
    async with run_manager(cluster, LampReconciler()):
        await apply_lamp("Off", on=False, note="the same readiness")
        await apply_lamp("On", on=True)
        assert await wait_for_events(2) == [("Warning", "Off", 1), ("Normal", "On", 1)]


async def test_reconcile_reports_status_early_and_detects_spec_change(cluster, apply_lamp):
    reconciler = LampReconciler()
    reconciler.slow = True
    async with run_manager(cluster, reconciler):
        await apply_lamp("Working", on=True)
        await apply_lamp("Off", on=False)
    assert reconciler.stale_generations == [1]


async def test_finalizer_blocks_deletion_and_keeps_other_finalizers(cluster, apply_lamp):
    reconciler = LampReconciler()
    async with run_manager(cluster, reconciler):
        await apply_lamp("On", on=True)
        both = [LampReconciler.finalizer, "example.com/other"]
        assert (await cluster.get("Lamp", "desk"))["metadata"]["finalizers"] == both[:1]
        await cluster.patch("Lamp", "desk", {"metadata": {"finalizers": both}})
        await cluster.delete("Lamp", "desk")
        await wait_until(lambda: not reconciler.lit)
        assert (await cluster.get("Lamp", "desk"))["metadata"]["finalizers"] == both

        reconciler.can_finalize = True
        await cluster.wait_for(
            "Lamp", "desk", lambda lamp: lamp["metadata"]["finalizers"] == both[1:]
        )
        await cluster.patch("Lamp", "desk", {"metadata": {"finalizers": None}})
        await wait_until(lambda: reconciler.removed_names)


async def test_controller_without_cluster_keeps_reports_and_handles_watches(background):
    reconciler, objects, sockets, key = LampReconciler(), Cache(), Cache(), Key("default", "desk")
    queue = create_work_queue("lamps", InspectableMetrics())
    controller = Controller(LAMP, objects, reconciler, queue)
    controller.watches(sockets, lambda _, lamp: [Key("default", lamp)])
    background.start(queue.run())

    objects.put(key, LAMP.parse(build_manifest(LAMP, "desk", {"on": False})))
    await queue.wait_until_idle()
    assert controller.reports[key].status.get_condition("Ready").reason == "Off"
    for lamp_name in ("desk", "no-such-lamp"):  # The second change enqueues the old value too.
        reconciler.lit.clear()
        sockets.put(Key("default", "wall"), lamp_name)
        await queue.wait_until_idle()
        assert reconciler.lit == {"desk"}
    objects.put(key, None)
    await queue.wait_until_idle()
    assert (controller.reports, reconciler.removed_names) == ({}, ["desk"])
