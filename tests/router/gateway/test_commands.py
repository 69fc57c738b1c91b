"""Gateway API support in `check`, `status`, `explain` and `--manifests`."""

import pytest
import trustme
import yaml
from click.testing import CliRunner

from controller.files.manifests import ManifestSource
from router.cli import main
from testkit.gateway import (
    build_filter,
    build_gateway,
    build_gateway_class,
    build_http_route,
    build_listener,
    build_match,
    build_name_values,
    build_pool,
    build_pool_ref,
    build_prefix_modifier,
    build_route_rule,
    build_tls_secret,
)
from testkit.manifests import build_model_route
from testkit.processes import reserve_ports
from testkit.router import build_backend_manifests, build_ready_pod
from testkit.wait import wait_until


def run_check(*documents):
    return CliRunner().invoke(main, ["check", "-"], yaml.safe_dump_all(documents))


def build_filtered_route(type, **spec):
    return build_http_route("route", build_route_rule(filters=[build_filter(type, **spec)]))


@pytest.mark.parametrize(
    ("document", "exit_code", "expected_text"),
    [
        (build_http_route("route", build_route_rule(timeout="1s")), 1, "did you mean 'timeouts'"),
        (build_http_route("route", build_route_rule(when=build_match("v1"))), 1, "starts with /"),
        (
            build_http_route("route", build_route_rule(filters=[{"type": "URLRewrite"}])),
            1,
            "urlRewrite: must be set",
        ),
        (
            build_gateway("edge", build_listener("a", 1), build_listener("a", 2)),
            1,
            "duplicates listeners[0].name",
        ),
        (build_pool("a", 1) | {"kind": "Inferencepool"}, 1, "did you mean 'InferencePool'"),
        (
            build_pool("a", 1) | {"apiVersion": "inference.networking.k8s.io/v2"},
            1,
            "must be inference",
        ),
        (
            build_http_route("route", build_route_rule("b")),
            0,
            "InferencePool default/b is not in these files",
        ),
        (
            build_http_route("route", build_route_rule({"name": "b", "port": 80})),
            0,
            "only InferencePools of",
        ),
        (
            build_filtered_route(
                "RequestHeaderModifier", set=build_name_values({"a": "b\r\nc: d"})
            ),
            0,
            "non-printable characters",
        ),
        (
            build_filtered_route("ResponseHeaderModifier", remove=["Content-Length"]),
            0,
            "reserved for the router",
        ),
        (
            build_filtered_route("URLRewrite", path=build_prefix_modifier("/a b")),
            0,
            "must be a URL's path",
        ),
        (build_gateway("edge", build_listener("a", 1, protocol="TCP")), 0, "is not HTTP or HTTPS"),
        (
            build_gateway_class() | {"apiVersion": "gateway.networking.k8s.io/v1beta1"},
            0,
            "ok: 1 Gat",
        ),
        (
            build_gateway("edge") | {"apiVersion": "networking.istio.io/v1"},
            0,
            "not checked: 1 Gateway",
        ),
        (build_http_route("route") | {"kind": "TCPRoute"}, 0, "not checked: 1 TCPRoute"),
    ],
)
def test_check_rejects_typos_and_warns_of_unsupported_features(document, exit_code, expected_text):
    result = run_check(document)
    assert (result.exit_code, expected_text in result.output) == (exit_code, True), result.output


def build_attached_route(**reference):
    return build_http_route("route", build_route_rule(), parents=[{"name": "edge", **reference}])


LABEL_SELECTOR = {"from": "Selector", "selector": {"matchLabels": {"a": "b"}}}


@pytest.mark.parametrize(
    ("document", "expected_text"),
    [
        (
            build_gateway("side", build_listener("a", 3), build_listener("b", 3)),
            "[1]: Port 3 has the same hostname",
        ),
        (
            build_gateway("side", build_listener("a", 2, secret="tls")),
            "[0]: Port 2 has another protocol",
        ),
        (build_gateway("side", build_listener("a", 2), gatewayClassName="unmanaged"), None),
        (
            build_attached_route(sectionName="nope"),
            "parentRefs[0]: Gateway default/edge has no listener named",
        ),
        (build_attached_route(port=1), None),
        (build_attached_route(port=2), None),  # Only the cluster knows the namespace's labels.
        (
            build_http_route("r", build_route_rule(), parents=["plain"], hostnames=["b"]),
            "has no listener for b",
        ),
        (build_model_route("r", parentRefs=[{"name": "edge", "port": 3}]), "no listener on port 3"),
        (
            build_model_route("r", parentRefs=[{"name": "edge", "kind": "gateway"}]),
            "must have the kind",
        ),
    ],
)
def test_check_warns_of_listener_conflicts_and_unaccepted_parents(document, expected_text):
    edge = build_gateway(
        "edge", build_listener("a", 1, "a.test"), build_listener("b", 2, namespaces=LABEL_SELECTOR)
    )
    result = run_check(edge, build_gateway("plain", build_listener("a", 1, "c.test")), document)
    assert result.exit_code == 0, result.output
    assert expected_text in result.output if expected_text else "warning" not in result.output


async def test_manifests_are_served_by_default_and_declared_gateways(routers, engines, tmp_path):
    engine, (main_port, https_port), file = (
        await engines.start(),
        reserve_ports(2),
        tmp_path / "all.yaml",
    )
    namespace = {"apiVersion": "v1", "kind": "Namespace"}
    namespace["metadata"] = {"name": "default", "labels": {"a": "b"}}
    selector = {"from": "Selector", "selector": {"matchLabels": {"a": "b"}}}
    documents = [
        *(namespace, build_pool("a", engine.port), build_ready_pod("a", {"app": "a"}, engine.host)),
        build_tls_secret("tls", trustme.CA().issue_cert("a.test")),
        build_gateway(
            "edge", build_listener("https", https_port, secret="tls", namespaces=selector)
        ),
        build_http_route("route", build_route_rule("a"), parents=["default", "edge"]),
    ]
    file.write_text(yaml.safe_dump_all(documents))
    router = await routers.start(
        create_source=lambda runtime: ManifestSource(
            [file], runtime.table, runtime.reload_metrics, interval=0.01
        ),
        port=main_port,
        enable_gateway_api=True,
        enable_gateway_api_inference_extension=True,
    )
    await wait_until(lambda: router.app.listener.is_ready)
    assert (await router.send_chat()).status == 200
    http_url, router.url = router.url, f"https://127.0.0.1:{https_port}"
    assert (await router.get("/v1/models", ssl=False)).status == 200
    assert "False" not in (await router.run_command("status")).output
    file.write_text(yaml.safe_dump_all(documents[:-1]))
    router.url = http_url

    async def is_route_removed():
        return (await router.send_chat()).status == 404

    await wait_until(is_route_removed)


async def test_gateway_manifests_are_ignored_when_flags_are_off(routers, engines, tmp_path):
    file, invalid = tmp_path / "all.yaml", build_http_route("route", build_route_rule(timeout="1s"))
    attached = build_model_route("attached", "demo", parentRefs=[{"name": "default"}])
    file.write_text(
        yaml.safe_dump_all(
            [*build_backend_manifests("demo", await engines.start()), invalid, attached]
        )
    )
    router = await routers.start(
        create_source=lambda runtime: ManifestSource([file], runtime.table, runtime.reload_metrics)
    )
    await wait_until(lambda: router.app.listener.is_ready)
    assert [(await router.send_chat(name)).status for name in ("demo", "attached")] == [200, 404]
    assert not [name for name in router.runtime.table.kinds if "Gateway" in name]
    assert "--enable-gateway-api" in (await router.run_command("explain", "attached")).output


async def test_status_and_explain_report_gateway_resources(start_router, engines):
    engine, [port] = await engines.start(), reserve_ports(1)
    rewrite = build_filter("URLRewrite", path=build_prefix_modifier("/"))
    rules = (
        build_route_rule(
            "a", when=build_match("/team", headers={"x-track": "canary"}), name="canary"
        ),
        build_route_rule(
            build_pool_ref("a", weight=3), "missing", when=build_match("/team"), filters=[rewrite]
        ),
        build_route_rule(
            when=build_match("/old"), filters=[build_filter("RequestRedirect", scheme="https")]
        ),
        build_route_rule({"name": "service", "port": 80}, when=build_match("/other")),
    )
    router = await start_router(
        build_gateway("side", build_listener("http", port, "a.test")),
        build_gateway_class("unmanaged", "example.com/other"),
        build_gateway("unmanaged", build_listener("http", 1), gatewayClassName="unmanaged"),
        build_http_route("route", *rules, parents=["side"]),
        build_http_route("foreign", build_route_rule("a"), parents=["unmanaged"]),
        build_http_route("typo", build_route_rule("a"), parents=["sid"]),
        build_http_route("invalid", build_route_rule("a", when=build_match("/invalid"), unknown=1)),
        build_model_route("attached", parentRefs=[{"name": "side"}]),
        pools={"a": [engine]},
    )
    output = " ".join((await router.run_command("status")).output.split())
    for row in (
        "kthena-router True Accepted",
        f"default/side True Programmed Serves HTTP a.test:{port}",
        "default/a True PodsReady 1 of 1 pods ready",
        "default/route False BackendNotFound InferencePool default/missing does not exist",
        "default/typo False NoMatchingParent Gateway default/sid does not exist",
        "default/invalid False UnsupportedValue spec.rules[0].unknown: unknown field",
        f"InferencePool/a {engine.address}",
    ):
        assert row in output
    assert "unmanaged" not in output
    assert "foreign" not in output

    async def run_explain(path, host="a.test"):
        flags = f"--port={port}", f"--path={path}", f"-HHost: {host}"
        result = await router.run_command("explain", "demo", *flags)
        return result.exit_code, " ".join(result.output.split())

    exit_code, output = await run_explain("/team/v1/chat/completions")
    assert exit_code == 0
    assert (
        "of InferencePool default/a. 500 for 25% of requests: InferencePool default/miss" in output
    )
    assert "canary no: header x-track does not match HTTPRoute default/route rules[1] yes" in output
    assert "302: redirect to https://a.test/old" in (await run_explain("/old"))[1]
    assert (await run_explain("/other"))[1].startswith("500: ")
    assert await run_explain("/", "b.test") == (
        1,
        f"404: no listener on port {port} has the host 'b.test'.",
    )
    output = (await router.run_command("explain", "attached")).output
    assert "ModelRoute default/attached is not served by listener own of Gateway" in output
    assert not engine.requests

    await engine.kill()

    async def is_pool_failing():
        url, selection = f"{router.debug_url}/debug/overview", {"filter": "default/route"}
        async with router.session.post(url, json=selection) as response:
            tables = (await response.json())["tables"]
        assert len(tables["pods"]["rows"]) == 1
        return {row["name"]: row["reason"] for row in tables["others"]["rows"]}["a"] == "Failing"

    await wait_until(is_pool_failing)
