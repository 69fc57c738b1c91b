"""The routing reconcilers, driven by manifests instead of a cluster."""

import pytest

from controller.routing.table import RoutingTable
from datastore.meta import Key, Meta
from datastore.store import Store
from testkit.manifests import build_pod, build_pod_status


def build_running_pod(name, labels, ip="127.0.0.1", ready=True, phase="Running", **metadata):
    return build_pod(name, labels, **metadata) | build_pod_status(ip, ready, phase)


class ManifestRoutingTable(RoutingTable):
    """Its methods take object names in the namespace `default`."""

    def __init__(self, metrics):
        super().__init__(Store(), metrics)

    async def apply(self, *documents):
        for document in documents:
            kind = document["kind"]
            self.caches[kind].put(
                Meta.from_document(document).key, self.kinds[kind].parse(document)
            )
        await self.wait_until_idle()

    async def delete(self, kind, name):
        self.caches[kind].put(Key("default", name), None)
        await self.wait_until_idle()

    def get_reports(self, kind):
        return self.controllers[kind].reports

    def add_report_listener(self, kind, listener):
        """Call `listener(key)` just before each status of `kind` is reported."""
        controller = self.controllers[kind]
        report = controller.report_status
        controller.report_status = lambda meta, status: (listener(meta.key), report(meta, status))

    def get_server_status(self, name):
        return self.get_reports("ModelServer")[Key("default", name)].status

    def get_route_status(self, name):
        return self.get_reports("ModelRoute")[Key("default", name)].status

    def get_bound_pods(self, name):
        """Return the IP of each pod that is bound to the server `name`, by pod name."""
        bindings = self.store.servers[Key("default", name)].bindings.values()
        return {binding.endpoint.pod.name: binding.endpoint.host for binding in bindings}


def get_condition_reasons(status):
    return {condition.type: (condition.status, condition.reason) for condition in status.conditions}


@pytest.fixture
async def table(background, controller_metrics):
    table = ManifestRoutingTable(controller_metrics)
    background.start(table.run())
    return table
