"""An HTTPRoute in the namespace `other` against the ModelRoute `demo` in the namespace `owner`."""

import pytest

from controller.routing.gateway.defaults import build_default_objects
from controller.routing.gateway.shared import GatewayOptions
from testkit.gateway import (
    build_filter,
    build_full_path_modifier,
    build_gateway,
    build_http_route,
    build_listener,
    build_match,
    build_name_values,
    build_pool,
    build_route_rule,
)
from testkit.manifests import build_model_route, with_namespace
from testkit.processes import reserve_ports
from testkit.router import CHAT, build_backend_manifests, build_chat_body, build_ready_pod
from testkit.wait import wait_until

ALL_NAMESPACES = {"from": "All"}
DEFAULT_PARENT = {"name": "default", "namespace": "default"}
REDIRECT = build_filter("RequestRedirect", hostname="other.test", statusCode=307)
TARGETS = [{"modelServerName": "demo"}]


class DiversionHarness:
    """A router with the default Gateway, and a pool `a` in the namespace `other`."""

    async def start(self, routers, engines):
        self.owner, self.other = await engines.start(), await engines.start()
        self.port, self.spare_port = reserve_ports(2)
        self.defaults = list(build_default_objects(GatewayOptions(None, self.port)).values())
        pod = build_ready_pod("a", {"app": "a"}, self.other.host)
        self.router = await routers.start(
            *self.defaults,
            *with_namespace("owner", *build_backend_manifests("demo", self.owner)),
            *with_namespace("other", build_pool("a", self.other.port), pod),
            port=self.port,
            enable_gateway_api=True,
            enable_gateway_api_inference_extension=True,
        )
        return self

    async def attach_route(self, *rules, parent=DEFAULT_PARENT, namespace="other"):
        await self.router.apply(
            *with_namespace(namespace, build_http_route("r", *rules, parents=[parent]))
        )

    async def send_request(self, path=CHAT, method="POST", port=None, **headers):
        """Return the status code. Redirects are not followed."""
        url = f"http://127.0.0.1:{port or self.port}{path}"
        options = {
            "json": build_chat_body(max_tokens=2),
            "headers": headers,
            "allow_redirects": False,
        }
        async with self.router.session.request(method, url, **options) as response:
            await response.read()
            return response.status


@pytest.fixture
async def harness(routers, engines):
    return await DiversionHarness().start(routers, engines)


async def test_no_rule_on_the_default_gateway_diverts_a_model_route(harness, subtests):
    to_stored = build_filter("URLRewrite", path=build_full_path_modifier("/v1/responses/x"))
    header = build_filter("RequestHeaderModifier", set=build_name_values({"x-marked": "1"}))
    rules = {
        "redirect": build_route_rule(filters=[REDIRECT]),
        "redirect by path": build_route_rule(when=build_match(exact=CHAT), filters=[REDIRECT]),
        "redirect by header": build_route_rule(
            when=build_match(headers={"x-api-key": "k"}), filters=[REDIRECT]
        ),
        "rewrite to a path without a body": build_route_rule("a", filters=[to_stored]),
        "missing backend": build_route_rule("missing", filters=[to_stored]),
        "timeouts": build_route_rule("a", filters=[header], timeouts={"request": "1ms"}),
    }
    for name, http_rule in rules.items():
        with subtests.test(name):
            await harness.attach_route(http_rule)
            assert await harness.send_request(**{"x-api-key": "k"}) == 200
            assert await harness.send_request(Host="not a host") == 200
            assert await harness.send_request("/v1/models", "GET") == 200
            assert "x-marked" not in harness.owner.requests[-1].headers
    assert not harness.other.requests


async def test_skipped_redirect_serves_other_paths_and_reports_fix(harness, caplog):
    await harness.attach_route(build_route_rule(filters=[REDIRECT]))

    assert [
        await harness.send_request("/docs", "GET"),
        await harness.send_request("/old/chat"),
    ] == [307, 307]
    assert await harness.send_request("/v1/responses/resp_1", "GET") == 404
    hint = "change allowedRoutes.namespaces.from of listener default of Gateway default/default"
    assert hint in " ".join((await harness.router.run_command("status")).output.split())
    assert caplog.text.count(hint) == 1
    assert (
        "of ModelServer owner/demo" in (await harness.router.run_command("explain", "demo")).output
    )

    await harness.router.delete(*with_namespace("owner", build_model_route("demo")))
    assert await harness.send_request() == 307


@pytest.mark.parametrize("uri_match", [{"exact": "/v1/completions"}, {"regex": "("}])
async def test_request_that_its_model_route_does_not_serve_reaches_no_foreign_pool(
    harness, uri_match
):
    await harness.attach_route(build_route_rule("a"))
    await wait_until(
        lambda: all(engine.inventory.models for engine in harness.router.app.fleet.engines)
    )
    rules = [{"modelMatch": {"uri": uri_match}, "targetModels": TARGETS}]
    await harness.router.apply(*with_namespace("owner", build_model_route("demo", rules=rules)))

    assert await harness.send_request() == 404
    assert (await harness.router.run_command("explain", "demo")).output.startswith("404: ")
    model_names = [entry["id"] for entry in (await harness.router.get("/v1/models")).json["data"]]
    assert model_names == (["demo"] if "exact" in uri_match else [])
    assert not harness.other.requests

    await harness.router.delete(*with_namespace("owner", build_model_route("demo")))
    assert (await harness.send_request(), len(harness.other.requests)) == (200, 1)


async def test_own_gateway_on_main_port_cannot_divert(harness):
    edge = build_gateway(
        "edge", build_listener("http", harness.port, "router.test", namespaces=ALL_NAMESPACES)
    )
    await harness.router.apply(*with_namespace("other", edge))
    await harness.attach_route(build_route_rule(filters=[REDIRECT]), parent={"name": "edge"})

    assert await harness.send_request(Host="router.test") == 200


async def test_own_gateway_under_wildcard_listener_cannot_divert(harness):
    port, attached = harness.spare_port, build_model_route("demo", parentRefs=[{"name": "edge"}])
    await harness.router.apply(
        *with_namespace(
            "owner", build_gateway("edge", build_listener("http", port, "*.test")), attached
        ),
        *with_namespace("other", build_gateway("edge", build_listener("http", port, "a.test"))),
    )
    for http_rule in build_route_rule(filters=[REDIRECT]), build_route_rule("a"):
        await harness.attach_route(http_rule, parent={"name": "edge"})
        assert await harness.send_request(port=port, Host="a.test") == 404


async def test_redirect_applies_in_the_model_routes_own_namespace(harness):
    await harness.attach_route(build_route_rule(filters=[REDIRECT]), namespace="owner")

    assert await harness.send_request() == 307


async def test_redirect_applies_on_a_port_that_serves_no_model_route(harness):
    edge = build_gateway("edge", build_listener("http", harness.spare_port))
    await harness.router.apply(*with_namespace("other", edge))
    await harness.attach_route(build_route_rule(filters=[REDIRECT]), parent={"name": "edge"})

    assert await harness.send_request(port=harness.spare_port) == 307


async def test_redirect_applies_once_the_default_gateway_selects_its_namespace(harness):
    await harness.attach_route(build_route_rule(filters=[REDIRECT]))
    selector = {"matchLabels": {"kubernetes.io/metadata.name": "other"}}
    allowed = {"namespaces": {"from": "Selector", "selector": selector}}
    harness.defaults[1]["spec"]["listeners"][0]["allowedRoutes"] = allowed
    await harness.router.apply(harness.defaults[1])

    assert await harness.send_request() == 307


async def test_redirect_applies_on_parent_gateway_of_model_route(harness):
    edge = build_gateway(
        "edge", build_listener("http", harness.spare_port, namespaces=ALL_NAMESPACES)
    )
    parent = {"name": "edge", "namespace": "infra"}
    await harness.router.apply(
        *with_namespace("infra", edge),
        *with_namespace("owner", build_model_route("demo", parentRefs=[parent])),
    )
    await harness.attach_route(build_route_rule(filters=[REDIRECT]), parent=parent)

    assert await harness.send_request(port=harness.spare_port) == 307
