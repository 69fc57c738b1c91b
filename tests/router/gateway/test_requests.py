"""Requests to an InferencePool use the full pipeline. Conformance cases are in tests/cluster."""

import hashlib
import json

import pytest

from testkit.engine import ErrorStatus, Hang
from testkit.gateway import (
    build_filter,
    build_full_path_modifier,
    build_gateway,
    build_http_route,
    build_listener,
    build_match,
    build_name_values,
    build_pool_ref,
    build_prefix_modifier,
    build_route_rule,
)
from testkit.manifests import build_model_route
from testkit.processes import reserve_ports
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wait import wait_until


def build_rewrite_rule(prefix, path, **spec):
    return build_route_rule(
        "a", when=build_match(prefix), filters=[build_filter("URLRewrite", path=path, **spec)]
    )


async def list_models(router, path="/v1/models"):
    return [entry["id"] for entry in (await router.get(path)).json["data"]]


def create_api_key(directory, **key):
    """Return the router config for one API key, and its Authorization header."""
    keys = [{"sha256": hashlib.sha256(b"secret").hexdigest(), "tenant": "team", **key}]
    (file := directory / "keys.yaml").write_text(json.dumps({"keys": keys}))
    return {"auth": {"apiKeysFile": str(file)}}, {"Authorization": "Bearer secret"}


async def test_tenant_rate_limit_and_billing_apply_to_pool(start_router, engines, tmp_path):
    config, key = create_api_key(tmp_path)
    config["tenants"] = {"team": {"rateLimit": {"requestsPerUnit": 2, "unit": "month"}}}
    route, pools = build_http_route("route", build_route_rule("a")), {"a": [await engines.start()]}
    router = await start_router(route, pools=pools, config=config)

    responses = [await router.send_chat(headers=key, max_tokens=3) for _ in range(3)]

    assert [response.status for response in responses] == [200, 200, 429]
    tokens = "inferlane_tenant_tokens_total"
    assert await router.get_metric(tokens, tenant="team", direction="output") == 6


async def test_path_is_rewritten_before_api_detection(start_router, engines):
    engine = await engines.start()
    rules = (
        build_rewrite_rule("/team/", build_prefix_modifier("/"), hostname="inner.test"),
        build_rewrite_rule("/v1/team", build_prefix_modifier("/v1")),
        build_rewrite_rule("/chat", build_full_path_modifier(CHAT)),
        build_rewrite_rule("/v1/sleep", build_full_path_modifier("/sleep")),
    )
    router = await start_router(
        build_http_route("route", *rules), pools={"a": [engine]}, extra_paths=("/v1/more/*",)
    )
    for path, expected_path in (
        (f"/team{CHAT}?a=%26", f"{CHAT}?a=%26"),
        (f"/t%65am{CHAT}", CHAT),
        ("/v1/team/chat/completions", CHAT),
        ("/chat/any", CHAT),
    ):
        response = await router.post(path, build_chat_body(stream=True))
        assert (response.events[-1], engine.requests[-1].path) == ("[DONE]", expected_path)
        assert engine.requests[-1].json["stream_options"] == {"include_usage": True}
    assert engine.requests[0].headers["Host"] == "inner.test"
    await router.post("/team/v1/more/a%20b%3F%0D%0A", build_chat_body())
    assert engine.requests[-1].path == "/v1/more/a%20b%3F%0D%0A"
    for path in "/team", "/team/sleep", "/v1/sleep", "/team/v1/load_lora_adapter":
        assert (await router.post(path, build_chat_body())).error["code"] == "unknown_path"
    assert len(engine.requests) == 5

    response_id = (await router.post("/team/v1/responses", {"model": "demo", "input": "Hi"})).json[
        "id"
    ]
    for path in "/team/v1", "/v1/team":
        assert (await router.get(f"{path}/responses/{response_id}")).json["id"] == response_id
    assert (await router.get(f"/v1/responses/{response_id}")).status == 404


async def test_model_route_takes_precedence_and_skips_http_route_filters(start_router, engines):
    routed, pooled = await engines.start(), await engines.start(model="pooled")
    filtered_rule = build_rewrite_rule("/", build_prefix_modifier("/v1"))
    filtered_rule["filters"].append(
        build_filter("RequestHeaderModifier", set=build_name_values({"x-pool": "1"}))
    )
    router = await start_router(
        *build_backend_manifests("demo", routed),
        build_http_route("route", filtered_rule),
        pools={"a": [pooled]},
    )
    assert (await router.send_chat()).status == 200
    assert (routed.requests[-1].path, routed.requests[-1].headers.get("x-pool")) == (CHAT, None)
    assert (await router.post("/chat/completions", build_chat_body("pooled"))).status == 200
    assert (await router.post("/chat/completions", build_chat_body("demo"))).status == 404
    assert [request.headers["x-pool"] for request in pooled.requests] == ["1", "1"]
    log_entries = await router.read_access_log(3)
    assert [
        [e.get(f) for f in ("gateway", "http_route", "inference_pool")] for e in log_entries
    ] == [
        ["default/edge", None, None],
        *[["default/edge", "default/route", "default/a"]] * 2,
    ]
    await router.apply(build_http_route("route", build_route_rule("a")))

    async def are_both_listed():
        return await list_models(router) == ["demo", "pooled"]

    await wait_until(are_both_listed)


async def test_model_route_is_shadowed_only_on_shared_listener(start_router, engines):
    def build_route(name, **spec):
        return build_model_route(name, "demo", modelName="m", **spec)

    attached = {"parentRefs": [{"name": "edge"}]}
    router = await start_router(
        *build_backend_manifests("demo", await engines.start()),
        build_route("b", **attached),
        build_route("c"),
    )

    async def get_route_reasons():
        routes = await router.session.get(f"{router.debug_url}/debug/status")
        return {item["name"]: item["reason"] for item in (await routes.json())["routes"]}

    assert "Shadowed" not in (await get_route_reasons()).values()
    await router.apply(build_route("a"))
    assert (await get_route_reasons())["b"] == "Shadowed"
    foreign_route, foreign_gateway = (
        build_route("foreign"),
        build_gateway("foreign", build_listener("http", reserve_ports(1)[0])),
    )
    foreign_route["metadata"]["namespace"] = foreign_gateway["metadata"]["namespace"] = "foreign"
    await router.apply(foreign_route)
    assert (await get_route_reasons())["foreign"] == "Shadowed"
    await router.apply(foreign_gateway)
    assert (await get_route_reasons())["foreign"] != "Shadowed"


async def test_failing_pool_is_ejected_and_traffic_shifts(start_router, engines):
    failing, healthy = await engines.start(), await engines.start()
    failing.inject_fault(ErrorStatus(500))
    route = build_http_route("route", build_route_rule(build_pool_ref("a", weight=1000), "b"))
    router = await start_router(route, pools={"a": [failing], "b": [healthy]})
    assert {(await router.send_chat(content=str(n))).status for n in range(10)} == {200}
    assert await router.get_metric("inferlane_ejected_pods") == 1


async def test_authentication_retries_and_metrics_apply(start_router, engines, tmp_path):
    pods = await engines.start_pods(2)
    config, key = create_api_key(tmp_path)
    bearer = build_filter(
        "RequestHeaderModifier", set=build_name_values({"Authorization": "Bearer pool"})
    )
    router = await start_router(
        build_http_route("route", build_route_rule("a", filters=[bearer])),
        pools={"a": pods},
        config=config,
        environment={"ENGINE_API_KEY": "all", "ENABLE_FAIRNESS_SCHEDULING": "true"},
    )
    assert (await router.send_chat()).status == 401
    await wait_until(lambda: all(engine.inventory.models for engine in router.app.fleet.engines))
    for pod in pods:
        pod.inject_fault(ErrorStatus(500), times=1)
    assert (await router.send_chat(headers=key)).status == 200
    sent = [request.headers.getall("Authorization") for pod in pods for request in pod.requests]
    assert sent == [["Bearer pool"]] * 3

    # A name that no engine lists is a client error: it is not retried, and creates no series.
    assert (await router.send_chat("unlisted", headers=key)).status == 404
    assert sum(len(pod.requests) for pod in pods) == 4
    assert not [sample for sample in await router.get_samples() if "unlisted" in str(sample.labels)]
    labels = {"model": "demo", "model_route": "default/route", "backend_name": "default/a"}
    for _ in range(2):  # An obsolete series would be dropped after one scrape.
        count = router.get_metric(
            "kthena_router_requests_total", backend_type="inference_pool", **labels
        )
        assert await count == 1


async def test_api_key_model_list_applies_to_engines_accepting_any_name(
    start_router, engines, tmp_path
):
    expensive, cheap = (
        await engines.start(model="expensive", flavor="sglang"),
        await engines.start(),
    )
    config, key = create_api_key(tmp_path, models=["demo"])
    route = build_http_route("route", build_route_rule("a"))
    router = await start_router(route, pools={"a": [expensive], "b": [cheap]}, config=config)
    await wait_until(lambda: all(engine.inventory.models for engine in router.app.fleet.engines))
    assert (await router.send_chat(headers=key)).status == 404
    await router.apply(
        build_http_route("route", build_route_rule(build_pool_ref("a", weight=1000), "b"))
    )
    assert (await router.send_chat(headers=key)).status == 200
    assert (len(expensive.requests), len(cheap.requests)) == (0, 1)


async def test_rewritten_request_is_authorized_by_new_path(start_router, engines, tmp_path):
    config, key = create_api_key(tmp_path)
    route = build_http_route("route", build_rewrite_rule("/v1/team", build_prefix_modifier("/v1")))
    router = await start_router(route, pools={"a": [await engines.start()]}, config=config)
    body = {"model": "demo", "input": "Hi", "request_id": "resp_foreign"}
    response = await router.post("/v1/team/responses", body, headers=key)
    assert (response.status, response.json["error"]["param"]) == (400, "request_id")


async def test_oversized_model_name_is_rejected_and_not_logged(start_router, engines):
    engine = await engines.start(flavor="sglang")
    router = await start_router(
        build_http_route("route", build_route_rule("a")), pools={"a": [engine]}
    )
    assert [(await router.send_chat("m" * n)).status for n in (256, 100_000)] == [200, 400]
    assert len(str(await router.read_access_log(2))) < 4096


async def test_host_header_containing_path_is_rejected(start_router, engines):
    redirect_rule = build_route_rule(
        when=build_match("/old"), filters=[build_filter("RequestRedirect", scheme="https")]
    )
    engine = await engines.start()
    router = await start_router(
        build_http_route("route", build_route_rule("a"), redirect_rule), pools={"a": [engine]}
    )
    for path in CHAT, "/old":
        response = await router.post(
            path, build_chat_body(), headers={"Host": "b.test/health?.a.test"}
        )
        assert (response.status, response.error["code"]) == (400, "invalid_http")
    for host in "[::1]:80", "My_host.test.":
        assert (await router.send_chat(headers={"Host": host})).status == 200
        assert engine.requests[-1].headers["Host"] == host


async def test_namespace_with_unknown_labels_is_selected_only_by_name(start_router, engines):
    router = await start_router(
        build_http_route("route", build_route_rule("a")), pools={"a": [await engines.start()]}
    )
    port = router.runtime.settings.port
    for label, status in ("kubernetes.io/metadata.name", 200), ("trust", 404):
        selector = {"matchExpressions": [{"key": label, "operator": "NotIn", "values": ["low"]}]}
        allowed = {"from": "Selector", "selector": selector}
        await router.apply(build_gateway("edge", build_listener("own", port, namespaces=allowed)))
        assert (await router.send_chat()).status == status


@pytest.mark.parametrize("timeout", ["request", "backendRequest"])
async def test_route_timeout_ends_stream_without_engine_failure(start_router, engines, timeout):
    engine = await engines.start(step=0.02)
    route = build_http_route("route", build_route_rule("a", timeouts={timeout: "200ms"}))
    router = await start_router(route, pools={"a": [engine]})
    response = await router.send_chat(stream=True, max_tokens=1000, ignore_eos=True)
    assert response.events[0]["choices"]
    assert response.events[-1]["error"]["code"] == "route_timeout"
    await wait_until(lambda: engine.requests[0].cancelled)
    assert [pod.health.is_failing for pod in router.app.fleet.engines] == [False]
    await router.wait_until_idle()
    await router.apply(build_http_route("route", build_route_rule("a", timeouts={timeout: "0s"})))
    response = await router.send_chat(stream=True, max_tokens=15, ignore_eos=True)
    assert response.events[-1] == "[DONE]"


async def test_attempt_timeout_is_retried_within_request_timeout(start_router, engines):
    pods = await engines.start_pods(2)
    for pod in pods:
        pod.inject_fault(Hang(), times=1)
    route = build_http_route(
        "route", build_route_rule("a", timeouts={"request": "30s", "backendRequest": "200ms"})
    )
    router = await start_router(route, pools={"a": pods})
    assert (await router.send_chat()).status == 200
    assert sum(len(pod.requests) for pod in pods) == 3
    for pod in pods:
        pod.inject_fault(Hang())
    await router.apply(
        build_http_route("route", build_route_rule("a", timeouts={"request": "50ms"}))
    )
    response = await router.send_chat()
    assert (response.status, response.error["code"]) == (504, "route_timeout")
    await router.wait_until_idle()


@pytest.mark.parametrize(
    "unsupported", [{"filters": [{"type": "ExternalAuth", "externalAuth": {}}]}, {"unknown": 1}]
)
async def test_route_without_valid_rule_returns_500_without_fallthrough(
    start_router, engines, unsupported
):
    guarded = build_http_route(
        "guarded", build_route_rule("a", when=build_match(headers={"x-team": "a"}), **unsupported)
    )
    router = await start_router(
        guarded,
        build_http_route("all", build_route_rule("a")),
        pools={"a": [await engines.start()]},
    )

    assert (await router.send_chat(headers={"x-team": "a"})).status == 500
    assert (await router.send_chat()).status == 200
    output = " ".join((await router.run_command("status")).output.split())
    assert "default/guarded False UnsupportedValue" in output
    async with router.session.get(f"{router.debug_url}/debug/config_dump/httproutes") as dump:
        assert dump.status == 200
