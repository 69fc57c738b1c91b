import asyncio

import pytest

from controller.kube.client import KubeClient
from controller.kube.informer import Informer
from controller.kube.resources import ApiResource
from controller.runtime.conditions import Condition, Status
from controller.runtime.status_writer import StatusWriter
from controller.timing import Backoff
from datastore.meta import Key, Meta
from datastore.server import MODEL_SERVER
from testkit.background import stop_task
from testkit.cluster import get_condition
from testkit.manifests import build_model_server
from testkit.wait import wait_until
from testkit.widgets import WidgetKind

SERVERS = ApiResource.from_kind(MODEL_SERVER)
STATUS = "modelservers/status"


class WriterHarness:
    """A status writer for the object `chat`. The test acts as the reconciler."""

    def __init__(self, cluster, client, metrics, resource, **options):
        self.key = Key(cluster.namespace, "chat")
        short_backoff = Backoff(0.02, 0.1)
        self.informer = Informer(
            client,
            resource,
            Meta.from_document,
            metrics,
            namespace=cluster.namespace,
            backoff=short_backoff,
        )
        self.writer = StatusWriter(client, self.informer, metrics, backoff=short_backoff, **options)
        self._metrics, self._kind = metrics, resource.kind

    def submit(self, count, meta=None):
        meta = meta or self.informer.get(self.key)
        status = Status((Condition("Ready", count > 0, "Counted"),), {"readyReplicas": count})
        self.writer.submit(self.key, meta.uid, meta.generation, status)

    def get_write_count(self, result):
        return self._metrics.get_value("status_writes_total", kind=self._kind, result=result)


@pytest.fixture
def start_harness(cluster, front, background, controller_metrics):
    async def start(resource=SERVERS, document=None, **options):
        await cluster.apply(document or build_model_server("chat"))
        client = await background.enter_manager(KubeClient.connect(front.kubeconfig))
        harness = WriterHarness(cluster, client, controller_metrics, resource, **options)
        harness.informer_task = background.start(harness.informer.run())
        await wait_until(lambda: front.watch_count)
        harness.writer_task = background.start(harness.writer.run())
        return harness

    return start


async def wait_for_ready_replicas(cluster, count, kind="ModelServer"):
    return await cluster.wait_for(
        kind, "chat", lambda stored: stored.get("status", {}).get("readyReplicas") == count
    )


async def test_unchanged_status_is_written_once(cluster, start_harness):
    harness = await start_harness()
    harness.submit(0)
    server = await wait_for_ready_replicas(cluster, 0)
    assert server["status"]["observedGeneration"] == 1
    assert get_condition(server, "Ready")["status"] == "False"

    await wait_until(lambda: harness.get_write_count("written") == 1)
    skipped = harness.get_write_count("skipped")
    harness.submit(0)
    await wait_until(lambda: harness.get_write_count("skipped") > skipped)
    assert len(await cluster.list_writes()) == 1


async def test_burst_is_coalesced_into_first_and_last_write(cluster, front, start_harness):
    harness = await start_harness()
    write = front.block_requests("patch", STATUS)
    harness.submit(1)
    await write.arrived.wait()
    for count in range(2, 101):
        harness.submit(count)
        await asyncio.sleep(0)
    write.release.set()
    await wait_for_ready_replicas(cluster, 100)
    first, last = front.get_calls("patch", STATUS)
    assert last.at - first.at >= 0.099


async def test_simultaneous_changes_cause_one_write(cluster, front, start_harness):
    harness = await start_harness(interval=5)
    for count in range(1, 101):
        harness.submit(count)
        await asyncio.sleep(0)
    await wait_for_ready_replicas(cluster, 100)
    assert len(front.get_calls("patch", STATUS)) == 1


async def edit_spec(cluster):
    await cluster.apply(build_model_server("chat", {"app": "other"}))


async def recreate_server(cluster):
    await cluster.delete("ModelServer", "chat")
    await cluster.apply(build_model_server("chat"))


@pytest.mark.parametrize("change", [edit_spec, recreate_server])
@pytest.mark.parametrize("watch", ["current", "behind"])
async def test_spec_change_between_compute_and_write_aborts_write(
    cluster, front, start_harness, change, watch
):
    harness = await start_harness()
    if watch == "behind":
        await stop_task(harness.informer_task)
    write = front.block_requests("patch", STATUS)
    harness.submit(1)
    await write.arrived.wait()
    await change(cluster)
    write.release.set()

    await wait_until(lambda: harness.get_write_count("stale") == 1)
    assert "status" not in await cluster.get("ModelServer", "chat")
    assert [event["responseStatus"]["code"] for event in await cluster.list_writes()] == [409]


async def test_aborted_stale_write_keeps_newer_submitted_status(cluster, front, start_harness):
    harness = await start_harness()
    write, reread = (
        front.block_requests("patch", STATUS),
        front.block_responses("get", "modelservers"),
    )
    harness.submit(1)
    await write.arrived.wait()
    await edit_spec(cluster)
    write.release.set()
    await reread.arrived.wait()

    await cluster.apply(build_model_server("chat", {"app": "third"}))
    await wait_until(lambda: harness.informer.get(harness.key).generation == 3)
    harness.submit(3)
    reread.release.set()
    assert (await wait_for_ready_replicas(cluster, 3))["status"]["observedGeneration"] == 3


async def test_stale_status_is_never_sent(cluster, start_harness):
    harness = await start_harness()
    old = harness.informer.get(harness.key)
    await edit_spec(cluster)
    await wait_until(lambda: harness.informer.get(harness.key) != old)
    harness.submit(1, old)
    await wait_until(lambda: harness.get_write_count("stale") == 1)
    assert not await cluster.list_writes()


async def test_status_conflict_is_retried_and_keeps_foreign_condition(
    cluster, front, start_harness
):
    harness = await start_harness()
    await stop_task(harness.informer_task)
    foreign_condition = {"type": "Audited", "status": "True", "reason": "Checked"}
    patch = {"status": {"conditions": [foreign_condition]}}
    await cluster.patch("ModelServer", "chat", patch, subresource="status")

    harness.submit(1)
    server = await wait_for_ready_replicas(cluster, 1)
    assert get_condition(server, "Audited") == foreign_condition
    assert len(front.get_calls("patch", STATUS)) == 2
    assert harness.get_write_count("stale") == harness.get_write_count("failed") == 0


async def test_write_to_deleted_object_is_not_retried(cluster, start_harness, controller_metrics):
    def get_sync_count():
        return controller_metrics.get_value(
            "workqueue_work_seconds_count", queue="modelservers-status"
        )

    harness = await start_harness()
    await stop_task(harness.informer_task)
    await wait_until(get_sync_count)
    await cluster.delete("ModelServer", "chat")
    harness.submit(1)
    await wait_until(lambda: get_sync_count() == 2)
    assert [event["responseStatus"]["code"] for event in await cluster.list_writes()] == [404]
    assert harness.get_write_count("failed") == 0


async def test_overwritten_status_is_repaired(cluster, start_harness):
    harness = await start_harness()
    harness.submit(1)
    await wait_for_ready_replicas(cluster, 1)
    overwrite = {"status": {"readyReplicas": 9, "readyGroups": 9}}
    await cluster.patch("ModelServer", "chat", overwrite, subresource="status")
    assert "readyGroups" not in (await wait_for_ready_replicas(cluster, 1))["status"]


async def test_failed_writes_are_counted_logged_once_and_retried(
    cluster, front, start_harness, caplog
):
    harness = await start_harness()
    front.reject_requests("patch", STATUS, 500, times=3)
    harness.submit(1)
    await wait_for_ready_replicas(cluster, 1)
    assert harness.get_write_count("failed") == 3
    assert caplog.text.count("Cannot write the status of ModelServer") == 1


async def test_new_status_does_not_shorten_retry_after(cluster, front, start_harness):
    harness = await start_harness()
    front.reject_requests("patch", STATUS, 429, headers={"Retry-After": "1"})
    harness.submit(1)
    await wait_until(lambda: harness.get_write_count("failed"))
    harness.submit(2)
    await wait_for_ready_replicas(cluster, 2)
    rejected, accepted = front.get_calls("patch", STATUS)
    assert accepted.at - rejected.at >= 0.99


async def test_status_submitted_on_standby_is_written_after_takeover(
    cluster, background, start_harness
):
    harness = await start_harness()
    await stop_task(harness.writer_task)
    harness.submit(3)
    background.start(harness.writer.run())
    await wait_for_ready_replicas(cluster, 3)


async def test_pruning_crd_warns_once_without_write_loop_and_recovers_when_replaced(
    cluster, start_harness, caplog
):
    widgets = WidgetKind()
    await cluster.install_crds(widgets.build_crd(status={"type": "object"}))
    harness = await start_harness(widgets.resource, widgets.build_object("chat"), interval=0)
    for count in (1, 2):
        harness.submit(count)
        await wait_until(lambda count=count: harness.get_write_count("written") == count)
        skipped = harness.get_write_count("skipped")
        harness.submit(count)
        await wait_until(lambda skipped=skipped: harness.get_write_count("skipped") > skipped)
    assert len(await cluster.list_writes()) == 2
    assert caplog.text.count("drops part or all of the status") == 1

    await cluster.install_crds(widgets.build_crd())
    await wait_for_ready_replicas(cluster, 2, widgets.kind)
