"""A new kind needs only a spec, a reconciler and a `ROUTED_KINDS` entry to work everywhere."""

import pytest
import yaml

from controller.files.manifests import ManifestSource
from controller.kube.client import KubeClient
from controller.routing import kinds
from controller.routing.cluster import ClusterSource
from controller.routing.reconciler import RoutingReconciler
from controller.runtime.conditions import Condition, Status
from datastore.kind import Kind
from datastore.spec import Spec
from testkit.wait import wait_until
from testkit.widgets import WidgetKind


class WidgetSpec(Spec):
    size: int


class WidgetReconciler(RoutingReconciler):
    readiness_condition = "Programmed"

    def apply(self, meta, spec):
        self.store.get_objects(self.controller.kind).put(meta.key, spec.size)
        return Status((Condition("Programmed", True, "Sized"),))


@pytest.fixture
def widgets(monkeypatch):
    widgets = WidgetKind()
    widgets.kind_spec = Kind(
        "example.com", "v1", widgets.kind, widgets.resource.plural, WidgetSpec, Spec
    )
    entry = kinds.RoutedKind.from_kind(widgets.kind_spec, WidgetReconciler, optional=True)
    monkeypatch.setattr(kinds, "ROUTED_KINDS", (*kinds.ROUTED_KINDS, entry))
    return widgets


async def test_new_kind_is_loaded_from_files(widgets, routers, tmp_path):
    path = tmp_path / "widget.yaml"
    path.write_text(yaml.safe_dump(widgets.build_object("one") | {"spec": {"size": 3}}))
    router = await routers.start(
        create_source=lambda runtime: ManifestSource([path], runtime.table, runtime.reload_metrics)
    )
    await wait_until(lambda: router.app.listener.is_ready)
    assert list(router.app.store.get_objects(widgets.kind_spec).values()) == [3]
    output = (await router.run_command("status")).output.split()
    assert output[-6:] == [widgets.kind.upper(), "READY", "REASON", "default/one", "True", "Sized"]


async def test_new_kind_is_loaded_from_cluster_after_crd_install(
    widgets, cluster, background, routers
):
    client = await background.enter_manager(KubeClient.connect(cluster.kubeconfig))
    router = await routers.start(
        create_source=lambda runtime: ClusterSource(
            client, runtime.table, runtime.controller_metrics, namespace=cluster.namespace
        )
    )
    await wait_until(lambda: router.app.listener.is_ready)
    await cluster.install_crds(widgets.build_crd())
    await cluster.apply(widgets.build_object("one") | {"spec": {"size": 3}})
    await cluster.wait_for_condition(widgets.kind, "one", "Programmed")
    assert list(router.app.store.get_objects(widgets.kind_spec).values()) == [3]
    await cluster.apply(widgets.build_object("one") | {"spec": {"size": "large"}})
    await cluster.wait_for_condition(widgets.kind, "one", "Programmed", "False", "InvalidSpec")
    assert not router.app.store.get_objects(widgets.kind_spec)
