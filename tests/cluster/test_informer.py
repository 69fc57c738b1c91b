import asyncio
import json
import math
from itertools import pairwise

import pytest

from controller.kube.client import KubeClient
from controller.kube.informer import Informer
from controller.kube.resources import PODS, ApiResource
from controller.runtime.children import ChildClient
from controller.timing import Backoff
from datastore.cache import Cache
from datastore.meta import Key
from datastore.pod import Pod
from testkit.cluster import build_rbac_rule
from testkit.manifests import build_pod
from testkit.tcp_proxy import TcpProxy
from testkit.wait import wait_until
from testkit.widgets import WidgetKind

CONFIG_MAPS = ApiResource("v1", "ConfigMap", "configmaps")
EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}


@pytest.fixture
def start_informer(cluster, front, background, controller_metrics):
    """Start an informer, by default on pods and through the fault-injecting proxy."""

    async def start(resource=PODS, parse=Pod.from_document, kubeconfig=None, **options):
        client = await background.enter_manager(KubeClient.connect(kubeconfig or front.kubeconfig))
        options = {"namespace": cluster.namespace, "backoff": Backoff(0.02, 0.1), **options}
        informer = Informer(client, resource, parse, controller_metrics, **options)
        background.start(informer.run())
        return informer

    return start


async def wait_for_names(informer, *names):
    await wait_until(lambda: {key.name for key in informer} == set(names))


def build_config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


async def test_handlers_are_notified_only_of_parsed_changes(cluster, start_informer):
    await cluster.create(build_pod("a", {"app": "one"}))
    informer, events = await start_informer(parse=lambda raw: raw["metadata"]["labels"]["app"]), []
    informer.on_change(lambda _key, old, new: events.append([old, new]))
    await informer.synced.wait()

    await cluster.patch("Pod", "a", {"metadata": {"annotations": {"noise": "1"}}})
    await cluster.patch("Pod", "a", {"metadata": {"labels": {"app": "two"}}})
    deleted = await cluster.delete("Pod", "a")
    await wait_for_names(informer)
    await wait_until(lambda: informer.resource_version == deleted["metadata"]["resourceVersion"])
    assert events == [[None, "one"], ["one", "two"], ["two", None]]


async def test_object_that_leaves_label_selector_is_removed(cluster, start_informer):
    await cluster.apply(build_pod("a", {"app": "selected"}), build_pod("b", {"app": "other"}))
    informer = await start_informer(labels="app=selected")
    await wait_for_names(informer, "a")
    await cluster.patch("Pod", "a", {"metadata": {"labels": {"app": None}}})
    await wait_for_names(informer)


async def test_list_is_paginated_and_restarts_on_expired_page(
    cluster, front, start_informer, monkeypatch
):
    monkeypatch.setattr("controller.kube.client._PAGE_SIZE", 2)
    await cluster.apply(*(build_pod(name, {}) for name in "abcde"))
    front.reject_requests("list", "pods", 410, after=1)
    informer = await start_informer()
    await informer.synced.wait()
    assert len(informer.values()) == 5
    assert len(front.get_calls("list", "pods")) == 2 + 3


@pytest.mark.parametrize("form", ["event", "status"])
async def test_410_gone_causes_one_relist_that_finds_missed_changes(
    cluster, front, start_informer, form, controller_metrics
):
    await cluster.apply(build_pod("deleted", {}), build_pod("recreated", {}), build_pod("kept", {}))
    informer, events = await start_informer(), []
    await wait_until(lambda: front.watch_count)
    informer.on_change(lambda key, _old, new: events.append((key.name, new is not None)))
    events.clear()  # The handler is first called for the cached objects.

    relist = front.block_requests("list", "pods")
    if form == "status":
        front.reject_requests("watch", "pods", 410)
    await front.end_watches(json.dumps(EXPIRED).encode() + b"\n" if form == "event" else b"")
    await relist.arrived.wait()
    await cluster.delete("Pod", "deleted")
    await cluster.delete("Pod", "recreated")
    await cluster.create(build_pod("recreated", {}))
    assert len(informer.values()) == 3

    relist.release.set()
    await wait_for_names(informer, "recreated", "kept")
    await wait_until(lambda: front.watch_count)
    assert events == [("recreated", False), ("recreated", True), ("deleted", False)]
    assert controller_metrics.get_value("watch_lists_total", resource="pods") == 2


@pytest.mark.parametrize("abruptly", [False, True])
async def test_watch_cut_mid_event_resumes_without_relist(
    cluster, front, start_informer, abruptly, controller_metrics
):
    informer = await start_informer()
    await wait_until(lambda: front.watch_count)
    await front.end_watches(b'{"type":"ADDED","object":{"kind":"Po', abruptly)
    await cluster.create(build_pod("a", {}))
    await wait_for_names(informer, "a")
    assert controller_metrics.get_value("watch_lists_total", resource="pods") == 1
    assert len(front.get_calls("watch", "pods")) == 2


async def test_stalled_watch_is_replaced_and_age_metric_grows(
    cluster, background, start_informer, controller_metrics
):
    def get_watch_age():
        return controller_metrics.get_value("watch_age_seconds", resource="pods")

    proxy = await background.enter_manager(TcpProxy(cluster.plane.port))
    informer = await start_informer(
        kubeconfig=cluster.write_kubeconfig(proxy=proxy), watch_idle_timeout=2
    )
    await informer.synced.wait()
    await cluster.create(build_pod("before", {}))
    await wait_for_names(informer, "before")

    proxy.blackhole_connections()
    await cluster.create(build_pod("after", {}))
    await wait_until(lambda: get_watch_age() > 1)
    await wait_for_names(informer, "before", "after")
    assert controller_metrics.get_value("watch_errors_total", resource="pods", code="0") >= 1


async def test_idle_watch_is_renewed_without_error(front, start_informer, controller_metrics):
    await start_informer(watch_idle_timeout=2.9)
    await wait_until(lambda: len(front.get_calls("watch", "pods")) == 2)
    assert controller_metrics.get_value("watch_errors_total", resource="pods", code="0") == 0
    assert controller_metrics.get_value("watch_lists_total", resource="pods") == 1


async def test_retry_after_is_honoured(front, start_informer):
    front.reject_requests("list", "pods", 429, headers={"Retry-After": "1"})
    await (await start_informer()).synced.wait()
    rejected, accepted = front.get_calls("list", "pods")
    assert accepted.at - rejected.at >= 0.99


async def test_server_errors_keep_cache_and_are_retried_with_backoff(
    cluster, front, start_informer
):
    await cluster.create(build_pod("a", {}))
    informer = await start_informer()
    await wait_until(lambda: front.watch_count)
    for verb in ("list", "watch"):
        front.reject_requests(verb, "pods", 503, times=math.inf)
    await front.end_watches()
    await cluster.delete("Pod", "a")
    await wait_until(lambda: len(front.calls) >= 8)
    assert front.calls[7].at - front.calls[6].at >= 0.049
    assert len(informer.values()) == 1
    assert informer.problem == "Cannot watch pods: HTTP 503 injected fault"

    front.clear_faults()
    await wait_for_names(informer)
    await wait_until(lambda: informer.problem is None)


async def test_watch_from_future_version_causes_relist(cluster, front, start_informer):
    informer = await start_informer()
    await wait_until(lambda: front.watch_count)
    informer.resource_version = str(int(informer.resource_version) + 10**9)
    await front.end_watches()
    await cluster.create(build_pod("a", {}))
    await wait_for_names(informer, "a")
    await wait_until(lambda: informer.version_rollback_count == 1)


async def test_forbidden_list_logs_remedy_once_and_recovers(
    cluster, start_informer, controller_metrics, caplog
):
    informer = await start_informer(
        kubeconfig=cluster.write_kubeconfig(await cluster.create_token("reader"))
    )
    error_labels = {"resource": "pods", "code": "403"}
    await wait_until(
        lambda: controller_metrics.get_value("watch_errors_total", **error_labels) >= 3
    )
    assert not informer.synced.is_set()
    assert caplog.text.count("Cannot watch pods: grant the verbs list and watch on it") == 1

    await cluster.grant_rules("reader", build_rbac_rule("list watch", "pods"))
    await wait_until(lambda: informer.synced.is_set() and informer.problem is None)


@pytest.mark.parametrize("status", [403, 404, 500])
async def test_unlistable_optional_kind_counts_as_synced(front, start_informer, status):
    front.reject_requests("list", "pods", status, times=math.inf)
    informer = await start_informer(optional=True)
    await informer.synced.wait()
    assert not informer.available


@pytest.mark.parametrize("status", [403, 404])
async def test_unavailable_optional_kind_resets_age_metric(
    front, start_informer, controller_metrics, status
):
    front.reject_requests("list", "pods", status, times=math.inf)
    await start_informer(optional=True)
    ages = [0]

    def has_reset_twice():
        ages.append(controller_metrics.get_value("watch_age_seconds", resource="pods"))
        return sum(later < earlier for earlier, later in pairwise(ages)) > 1

    await wait_until(has_reset_twice)


async def test_added_view_is_populated_and_synced_without_duplicate_events(
    cluster, start_informer, controller_metrics
):
    await cluster.create(build_pod("a", {"app": "one"}))
    informer, events, view = await start_informer(watch_idle_timeout=600), [], Cache()
    await informer.synced.wait()
    informer.on_raw(lambda key, _: events.append(key.name))
    await cluster.create(build_pod("b", {"app": "two"}))
    await wait_for_names(informer, "a", "b")

    await informer.add_view(view, lambda raw: raw["metadata"]["labels"]["app"])
    assert sorted(view.values()) == ["one", "two"]
    await cluster.create(build_pod("c", {"app": "three"}))
    await wait_for_names(view, "a", "b", "c")
    assert events == ["b", "c"]
    assert controller_metrics.get_value("watch_lists_total", resource="pods") == 2


async def test_optional_kind_can_be_installed_and_removed(cluster, start_informer):
    widgets, states = WidgetKind(), []
    informer = await start_informer(widgets.resource, lambda raw: raw["kind"], optional=True)
    informer.on_reset(lambda: states.append(informer.available))
    await informer.synced.wait()

    await cluster.install_crds(widgets.build_crd())
    await cluster.create(widgets.build_object("a"))
    await wait_for_names(informer, "a")
    await cluster.remove_crd(widgets.kind)
    await wait_until(lambda: not informer.available)
    assert not informer.values()
    assert (states[0], states[1], states[-1]) == (False, True, False)


async def test_unparsable_or_large_object_does_not_affect_others(cluster, start_informer, caplog):
    informer = await start_informer(
        CONFIG_MAPS, lambda raw: len(raw["data"]["text"]), kubeconfig=cluster.kubeconfig
    )
    await informer.synced.wait()
    await cluster.create(build_config_map("unreadable"))
    await cluster.create(build_config_map("huge", text="<" * 1_000_000))  # JSON escapes it to 6 MB
    await cluster.create(build_config_map("small", text="x"))
    await wait_for_names(informer, "huge", "small")
    assert informer.get(Key(cluster.namespace, "huge")) == 1_000_000
    assert f"Ignoring ConfigMap {cluster.namespace}/unreadable" in caplog.text


async def test_rate_limit_delays_requests_but_not_watches(cluster, background, controller_metrics):
    client = await background.enter_manager(
        KubeClient.connect(cluster.kubeconfig, qps=0.001, burst=1)
    )
    await client.create(PODS, cluster.namespace, build_pod("first", {}))
    second = background.start(client.create(PODS, cluster.namespace, build_pod("second", {})))
    informer = Informer(
        client, PODS, Pod.from_document, controller_metrics, namespace=cluster.namespace
    )
    background.start(informer.run())
    await asyncio.gather(informer.synced.wait(), cluster.create(build_pod("third", {})))
    await wait_for_names(informer, "first", "third")
    assert not second.done()


async def test_relist_satisfies_the_expectation_of_a_write_that_etcd_lost(start_informer):
    informer = await start_informer()
    await informer.synced.wait()
    expectations = ChildClient(None, informer, timeout=300).expectations
    expectations.expect_write("owner", str(1 << 40))
    assert expectations.is_pending("owner")

    await informer.add_view(Cache(), lambda raw: raw)
    assert not expectations.is_pending("owner")
