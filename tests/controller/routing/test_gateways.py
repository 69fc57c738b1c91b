"""Installations of different controller names share a ModelRoute's one status."""

import asyncio
from types import SimpleNamespace

import pytest

from controller.routing.gateway.defaults import build_default_objects, create_defaults
from controller.routing.gateway.shared import GatewayOptions
from controller.routing.table import RoutingTable
from datastore.gateway.gateway import DEFAULT_CONTROLLER, GATEWAY_CLASS
from datastore.meta import Key
from datastore.store import Store
from testkit.gateway import build_gateway, build_gateway_class, build_listener
from testkit.manifests import build_model_route, build_model_server
from testkit.table import ManifestRoutingTable, build_running_pod

PORTS = SimpleNamespace(open_port=lambda port: "")


class Installation(ManifestRoutingTable):
    def __init__(self, metrics, controller):
        options = GatewayOptions(PORTS, 8080, controller_name=controller)
        RoutingTable.__init__(self, Store(), metrics, gateways=options)

    async def apply(self, *documents):
        for document in documents:
            if document["kind"] == "GatewayClass":
                key = Key("", document["metadata"]["name"])
                self.caches["GatewayClass"].put(key, GATEWAY_CLASS.parse(document))
            else:
                await super().apply(document)

    def render_status(self, stored, generation=1):
        return self.get_route_status("chat").render(generation, stored)


@pytest.fixture
def install(background, controller_metrics):
    async def install(*documents, controller="x.io/a"):
        table = Installation(controller_metrics, controller)
        background.start(table.run())
        for name in "a", "ab", "c":
            await table.apply(
                build_gateway_class(name, f"x.io/{name}"), build_edge_gateway(name, name)
            )
        await table.apply(
            build_model_server("chat"), build_running_pod("a", {"app": "chat"}), *documents
        )
        return table

    return install


def build_edge_gateway(name, class_name):
    return build_gateway(
        name, build_listener("http", 80, f"{name}.test"), gatewayClassName=class_name
    )


def build_route(*parents, **reference):
    return build_model_route("chat", parentRefs=[{"name": name, **reference} for name in parents])


def get_ready_condition(stored):
    return next(
        (entry["status"], entry["reason"])
        for entry in stored["conditions"]
        if entry["type"] == "Ready"
    )


@pytest.mark.parametrize("invalid_reference", [{"kind": "gateway"}, {"group": ""}])
async def test_route_without_gateway_parent_reports_no_matching_parent(install, invalid_reference):
    stored = (await install(build_route("a", **invalid_reference))).render_status({})
    assert get_ready_condition(stored) == ("False", "NoMatchingParent")
    assert (
        await install(build_route("a", **invalid_reference), controller="x.io/ab")
    ).render_status(stored) == stored


async def test_ready_is_retracted_after_gateway_changes_class_across_restart(install):
    stored = (await install(build_route("a"))).render_status({})
    assert get_ready_condition(stored) == ("True", "RouteRegistered")
    restarted = await install(build_route("a"), build_edge_gateway("a", "c"))
    assert get_ready_condition(restarted.render_status(stored)) == ("False", "OtherController")
    assert restarted.render_status({}) == {}


@pytest.mark.parametrize("stored_format", ["field only", "message only"])
async def test_only_the_accepting_controller_retracts_a_stored_status(install, stored_format):
    stored = (await install(build_route("a"))).render_status({})
    if stored_format == "message only":
        del stored["controllerNames"]
    else:
        for condition in stored["conditions"]:
            condition["message"] = "Reworded"
    moved = build_route("a"), build_edge_gateway("a", "c")
    assert (await install(*moved, controller="x.io/ab")).render_status(stored, 2) == stored
    assert get_ready_condition((await install(*moved)).render_status(stored)) == (
        "False",
        "OtherController",
    )


async def test_ready_is_retracted_when_route_moves_to_another_controller(install):
    stored = (await install(build_model_route("chat"))).render_status({})
    assert get_ready_condition((await install(build_route("c"))).render_status(stored, 2)) == (
        "False",
        "OtherController",
    )


@pytest.mark.parametrize("parents", [["ab"], ["ab", "missing"], ["a", "ab"]])
async def test_status_of_route_served_by_another_controller_is_kept(install, parents):
    other = await install(build_route(*parents), controller="x.io/ab")
    first = other.render_status({})
    local = await install(build_route(*parents) | {"status": first})
    stored = local.render_status(first)  # It adds its own listener to `ownedNames`, if it has one.
    await other.apply(build_route(*parents) | {"status": stored})
    assert get_ready_condition(stored) == ("True", "RouteRegistered")
    assert stored["conditions"] == first["conditions"]
    assert local.render_status(stored) == other.render_status(stored) == stored
    assert get_ready_condition(local.render_status(stored, 2)) == get_ready_condition(stored)


@pytest.mark.parametrize("port", [8080, 9090])
async def test_default_gateway_on_another_port_logs_warning(install, caplog, port):
    existing_defaults = build_default_objects(GatewayOptions(PORTS, port)).values()
    table = await install(*existing_defaults, controller=DEFAULT_CONTROLLER)
    task = asyncio.create_task(create_defaults(None, table.gateway_api))
    await asyncio.sleep(0)
    assert task.cancel()
    assert ("has no listener on --port 8080" in caplog.text) == (port != 8080)


@pytest.mark.parametrize(("recorded_generation", "expected"), [(3, "newer"), (2, "older")])
async def test_contested_listener_goes_to_gateway_with_recorded_status_after_restart(
    install, recorded_generation, expected
):
    def build_contender(namespace, year, **status):
        document = build_gateway("edge", build_listener("http", 81), gatewayClassName="a")
        created = f"{year}-01-01T00:00:00Z"
        document["metadata"] |= {"namespace": namespace, "creationTimestamp": created}
        document["metadata"]["generation"] = 3
        return document | {"status": status}

    conflicted = {
        "type": "Conflicted",
        "status": "False",
        "observedGeneration": recorded_generation,
    }
    newer = build_contender("newer", 2021, listeners=[{"name": "http", "conditions": [conflicted]}])
    table = await install()
    await ManifestRoutingTable.apply(table, newer, build_contender("older", 2020))

    served = table.gateway_api.served.items()
    assert [
        key.namespace
        for key, served_gateway in served
        if key.name == "edge" and served_gateway.listeners
    ] == [expected]
