"""A model name belongs to one namespace. The namespaces `owner` and `other` have an engine each."""

import json

import pytest
import yaml

from controller.files.manifests import ManifestSource
from datastore.meta import Key
from testkit.gateway import build_gateway, build_gateway_class, build_listener
from testkit.manifests import build_model_route, with_namespace
from testkit.processes import reserve_ports
from testkit.router import build_backend_manifests, build_chat_body
from testkit.wait import wait_until

AS_MODEL, AS_ADAPTER = {"modelName": "sql"}, {"modelName": "", "loraAdapters": ["sql"]}
TARGETS = [{"modelServerName": "demo"}]
GOLD_ONLY = [{"modelMatch": {"headers": {"x-tier": {"exact": "gold"}}}, "targetModels": TARGETS}]
INVALID = [{"modelMatch": {"uri": {"regex": "("}}, "targetModels": TARGETS}]


def build_route(namespace, year, name="route", **spec):
    [route] = with_namespace(namespace, build_model_route(name, "demo", **AS_MODEL | spec))
    if year:
        route["metadata"]["creationTimestamp"] = f"{year}-01-01T00:00:00Z"
    return route


def build_shared_gateway(namespace, *listeners, year=2020):
    [document] = with_namespace(namespace, build_gateway("edge", *listeners))
    document["metadata"]["creationTimestamp"] = f"{year}-01-01T00:00:00Z"
    return document


class NamespaceHarness:
    def __init__(self, routers, engines):
        self._routers, self.engines = routers, engines
        self.backends = [
            document
            for namespace, engine in engines.items()
            for document in with_namespace(namespace, *build_backend_manifests("demo", engine)[:-1])
        ]

    async def start(self, *documents, gateways=False):
        settings = {"enable_gateway_api": True, "port": reserve_ports(1)[0]} if gateways else {}
        classes = [build_gateway_class()] * gateways
        self.router = await self._routers.start(*classes, *self.backends, *documents, **settings)
        return self.router

    async def get_receiver(self, port=None, model="sql", **headers):
        """Return the namespace whose engine got a request, else the router's status code."""
        counts = {name: len(engine.requests) for name, engine in self.engines.items()}
        url = f"http://127.0.0.1:{port or self.router.port}/v1/chat/completions"
        body = build_chat_body(model, max_tokens=1)
        async with self.router.session.post(url, json=body, headers=headers) as response:
            await response.read()
        receivers = (n for n, engine in self.engines.items() if len(engine.requests) > counts[n])
        return next(receivers, response.status)

    def get_condition(self, namespace, type="Ready", name="route"):
        reports = self.router.runtime.table.controllers["ModelRoute"].reports
        return reports[Key(namespace, name)].status.get_condition(type)


@pytest.fixture
async def namespaces(routers, engines):
    # SGLang responds to any model name.
    started = {name: await engines.start(flavor="sglang") for name in ("owner", "other")}
    return NamespaceHarness(routers, started)


@pytest.mark.parametrize(
    ("older", "newer"), [(AS_ADAPTER, AS_MODEL), (AS_MODEL, AS_ADAPTER), (AS_MODEL, AS_MODEL)]
)
async def test_newer_foreign_route_is_shadowed_until_owner_is_deleted(
    namespaces, caplog, older, newer
):
    owner = build_route("owner", 2020, rules=GOLD_ONLY, **older)
    router = await namespaces.start(build_route("other", 2021, **newer), owner)

    assert await namespaces.get_receiver(**{"x-tier": "gold"}) == "owner"
    assert await namespaces.get_receiver() == 404
    assert (await router.run_command("explain", "sql")).output.startswith("404: no rule matches")
    assert namespaces.get_condition("owner").status is True
    condition = namespaces.get_condition("other", "Accepted")
    assert (condition.status, condition.reason) == (False, "Shadowed")
    assert "The name 'sql' belongs to ModelRoute owner/route" in condition.message
    assert condition.message in " ".join((await router.run_command("status")).output.split())
    assert caplog.text.count(f"ModelRoute other/route: {condition.message}") == 1

    await router.delete(owner)
    assert await namespaces.get_receiver() == "other"
    assert namespaces.get_condition("other").status is True


@pytest.mark.parametrize(
    "edit",
    [{"rules": INVALID}, {"rules": []}, {"loraAdapters": 1}, {"parentRefs": [{"name": "missing"}]}],
)
async def test_owner_keeps_its_name_while_an_edit_stops_it_from_serving(namespaces, edit):
    owner = build_route("owner", 2020)
    router = await namespaces.start(owner, build_route("other", 2021))

    await router.apply(build_route("owner", 2020, **edit))

    assert await namespaces.get_receiver() == 404
    assert namespaces.get_condition("other").reason == "Shadowed"
    await router.apply(owner)
    assert await namespaces.get_receiver() == "owner"


async def test_route_that_is_invalid_at_start_owns_its_name_and_is_not_listed(namespaces):
    invalid = build_route("owner", 2020, rules=INVALID)
    router = await namespaces.start(build_route("other", 2021), invalid)

    assert await namespaces.get_receiver() == 404
    assert (await router.get("/v1/models")).json["data"] == []


async def test_older_route_cannot_acquire_owned_name_by_edit(namespaces):
    older = build_route("other", 2019, modelName="chat")
    router = await namespaces.start(older, build_route("owner", 2020, **AS_ADAPTER))

    await router.apply(build_route("other", 2019, modelName="chat", loraAdapters=["sql"]))

    assert await namespaces.get_receiver() == "owner"
    assert await namespaces.get_receiver(model="chat") == "other"
    assert namespaces.get_condition("other", "Accepted").status is True
    assert namespaces.get_condition("other").reason == "NameConflict"

    await router.apply(build_route("owner", 2020, modelName="", loraAdapters=["math"]))
    assert await namespaces.get_receiver() == "other"


async def test_route_created_in_same_second_does_not_acquire_name(namespaces):
    router = await namespaces.start(build_route("owner", 2020))

    await router.apply(build_route("other", 2020))

    assert await namespaces.get_receiver() == "owner"


async def test_namespace_keeps_a_name_while_its_routes_replace_each_other(namespaces):
    first = build_route("owner", 2020, "first", rules=GOLD_ONLY)
    router = await namespaces.start(first, build_route("other", 2021))

    await router.apply(build_route("owner", 2022, "second"))
    assert await namespaces.get_receiver() == "owner"
    await router.delete(first)
    assert await namespaces.get_receiver() == "owner"


async def test_stored_response_of_a_route_that_lost_its_name_is_not_served(namespaces):
    router = await namespaces.start(build_route("other", 2021))
    response_id = (await router.post("/v1/responses", {"model": "sql", "input": "Hi"})).json["id"]

    await router.apply(build_route("owner", 2020))

    assert (await router.get(f"/v1/responses/{response_id}")).status == 404
    assert len(namespaces.engines["other"].requests) == 1


async def test_manifest_without_timestamp_does_not_acquire_served_name(
    namespaces, routers, tmp_path
):
    (tmp_path / "a.yaml").write_text(
        yaml.safe_dump_all([*namespaces.backends, build_route("owner", None)])
    )
    router = namespaces.router = await routers.start(
        create_source=lambda runtime: ManifestSource(
            [tmp_path], runtime.table, runtime.reload_metrics, interval=0.01
        )
    )
    await wait_until(lambda: router.app.listener.is_ready)

    (tmp_path / "b.tmp").write_text(json.dumps(build_route("other", None)))
    (tmp_path / "b.tmp").rename(tmp_path / "b.json")
    await wait_until(lambda: len(router.app.store.routes) == 2)

    assert await namespaces.get_receiver() == "owner"


async def test_namespaces_share_name_on_disjoint_listeners(namespaces):
    first, second = reserve_ports(2)
    attached = {"parentRefs": [{"name": "edge"}]}
    await namespaces.start(
        build_shared_gateway("owner", build_listener("a", first, "a.test")),
        build_shared_gateway(
            "other", build_listener("a", first, "b.test"), build_listener("b", second)
        ),
        build_route("owner", 2020, **attached),
        build_route("other", 2021, **attached),
        gateways=True,
    )

    assert await namespaces.get_receiver(first, Host="a.test") == "owner"
    assert await namespaces.get_receiver(first, Host="b.test") == "other"
    assert await namespaces.get_receiver(second, Host="a.test") == "other"
    assert [namespaces.get_condition(name).status for name in ("owner", "other")] == [True, True]


@pytest.mark.parametrize(("owner_host", "other_host"), [("*.test", "a.test"), ("a.test", None)])
async def test_overlapping_foreign_listener_receives_no_owner_requests(
    namespaces, owner_host, other_host
):
    port, spare_port = reserve_ports(2)
    attached = {"parentRefs": [{"name": "edge"}]}
    owner_gateway = build_shared_gateway("owner", build_listener("a", port, owner_host))
    router = await namespaces.start(
        owner_gateway,
        build_shared_gateway("other", build_listener("a", spare_port)),
        build_route("owner", 2020, **attached),
        build_route("other", 2019, **attached),
        gateways=True,
    )

    await router.apply(build_shared_gateway("other", build_listener("a", port, other_host)))

    assert await namespaces.get_receiver(port, Host="a.test") != "other"
    assert "belongs to ModelRoute owner/route" in namespaces.get_condition("other").message
    await router.delete(owner_gateway)
    assert await namespaces.get_receiver(port, Host="a.test") == 404


@pytest.mark.parametrize("protocol", ["HTTP", "HTTPS"])
@pytest.mark.parametrize("year", [2019, 2021])
async def test_gateway_of_another_namespace_does_not_stop_a_listener(namespaces, year, protocol):
    port, spare_port = reserve_ports(2)
    router = await namespaces.start(
        build_shared_gateway("owner", build_listener("a", port)),
        build_shared_gateway("other", build_listener("a", spare_port), year=year),
        build_route("owner", 2020),
        gateways=True,
    )

    await router.apply(
        build_shared_gateway("other", build_listener("a", port, protocol=protocol), year=year)
    )

    assert await namespaces.get_receiver(port) == "owner"
    assert "in listener a of Gateway owner/edge" in (await router.run_command("status")).output
