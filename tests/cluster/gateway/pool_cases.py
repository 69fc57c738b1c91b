"""InferencePools. A docstring names the upstream conformance tests that it restates.

The rest of upstream's check that a gateway obeys an endpoint picker, which the router never calls.
"""

from testkit.gateway import (
    build_http_route,
    build_listener,
    build_match,
    build_pool,
    build_pool_ref,
    build_route_rule,
)
from testkit.manifests import build_pod_status, start_pod
from testkit.wait import wait_until
from tests.cluster.gateway.case_harness import get_unused_port


async def case_pool_has_one_parent_per_referencing_gateway(harness):
    """InferencePoolAccepted, InferencePoolResolvedRefsCondition, InferencePoolMissingEPPRef"""
    await harness.serve_routes(build_http_route("first", build_route_rule("a")))
    await harness.apply_gateway(build_listener("http", get_unused_port(), "b.test"), name="second")
    await harness.apply_routes(
        build_http_route("second", build_route_rule("a"), parents=["second"])
    )
    parents = await harness.wait_for_pool("a", parents=2, Accepted=True, ResolvedRefs=True)
    assert [parent["parentRef"]["name"] for parent in parents] == ["edge", "second"]
    await harness.cluster.delete("HTTPRoute", "first")
    await harness.apply(
        build_http_route("second", build_route_rule("a"), parents=["second"], hostnames=["c.test"])
    )
    [remaining] = await harness.wait_for_pool("a", Accepted="HTTPRouteNotAccepted")
    assert remaining["parentRef"]["name"] == "second"
    await harness.cluster.delete("HTTPRoute", "second")
    await harness.wait_for_pool("a", parents=0)


async def case_gateways_and_rules_route_to_their_own_pools(harness):
    """HTTPRouteMultipleGateways, HTTPRouteMultiple{Gateways,Rules}DifferentPools,
    InferencePoolHTTPRoutePortValidation"""
    rules = (
        build_route_rule(build_pool_ref("a", port=1)),
        build_route_rule("c", when=build_match("/v1/completions")),
    )
    await harness.serve_routes(build_http_route("first", *rules), pools="abc")
    await harness.apply_gateway(build_listener("http", port := get_unused_port()), name="second")
    await harness.apply_routes(
        build_http_route("second", build_route_rule("b"), parents=["second"])
    )
    requests = [
        (path, p) for p in (harness.port, port) for path in ("/v1/embeddings", "/v1/completions")
    ]
    assert [await harness.get_destination(path, port=p) for path, p in requests] == [
        "a",
        "c",
        "b",
        "b",
    ]


async def case_missing_endpoint_picker_is_ignored(harness):
    """EppUnAvailableFailOpen. InferencePoolInvalidEPPService would have FailClose reject."""
    picker = {"name": "missing", "port": {"number": 9002}}
    await harness.create_pools("a", endpointPickerRef=picker | {"failureMode": "FailOpen"})
    await harness.create_pools("b", endpointPickerRef=picker)
    await harness.serve_routes(
        build_http_route(
            "route", build_route_rule("a"), build_route_rule("b", when=build_match("/v1/b"))
        ),
        pools="",
    )
    assert [await harness.get_destination(), await harness.get_destination("/v1/b")] == ["a", "b"]
    [parent] = await harness.wait_for_pool("b", Accepted=True, ResolvedRefs=True)
    assert "endpointPickerRef is never called" in parent["conditions"][1]["message"]


async def case_h2c_is_rejected(harness):
    """InferencePoolAppProtocol"""
    await harness.serve_routes(build_http_route("route", build_route_rule("a")))
    await harness.apply(build_pool("a", harness.engines["a"].port, appProtocol="kubernetes.io/h2c"))
    await harness.wait_for_pool("a", Accepted="NotSupportedByParent")
    await harness.wait_for_route("route", Accepted=True, ResolvedRefs="UnsupportedProtocol")
    assert await harness.get_destination() == 500


async def case_each_active_pod_port_is_an_engine(harness):
    """GatewayFollowingEPPRoutingWithDataParallelism, but for the picker"""
    ports = [(await harness.start_engine(name, step=0.02)).port for name in ("rank0", "rank1")]
    await start_pod(harness.cluster, "ranks", {"app": "ranks"})
    await harness.apply(build_pool("ranks", *ports))
    await harness.serve_routes(build_http_route("route", build_route_rule("ranks")), pools="")

    async def wait_for_destinations(*expected):
        async def is_expected():
            return (await harness.measure_shares(20)).keys() == set(expected)

        await wait_until(is_expected)

    await wait_for_destinations("rank0", "rank1")
    active = {"metadata": {"annotations": {"llm-d.ai/active-ports": f"1, {ports[1]}"}}}
    await harness.cluster.patch("Pod", "ranks", active)
    await wait_for_destinations("rank1")
    await harness.cluster.patch("Pod", "ranks", build_pod_status(ready=False), subresource="status")
    await wait_for_destinations(503)
    assert "InferencePool" in (await harness.send_request()).error["message"]
