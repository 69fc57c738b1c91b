"""Gateways and their classes. A docstring names the upstream conformance tests that it restates."""

import socket

from datastore.gateway.gateway import GATEWAY
from datastore.route import NETWORKING_GROUP
from testkit.gateway import (
    build_gateway,
    build_gateway_class,
    build_http_route,
    build_listener,
    build_reference_grant,
    build_route_rule,
    build_tls_secret,
)
from testkit.manifests import build_model_route, build_model_server
from tests.cluster.gateway.case_harness import ALL_NAMESPACES, get_unused_port, summarize_conditions

PARAMETERS = {"group": "example.com", "kind": "Settings", "name": "any"}


def get_supported_kinds(entry):
    return [item["kind"] for item in entry.get("supportedKinds", ())]


async def case_class_edits_propagate_to_its_gateways(harness):
    """GatewayClassObservedGenerationBump"""
    name = harness.namespace
    await harness.apply(
        build_gateway("edge", build_listener("http", harness.port), gatewayClassName=name)
    )
    await harness.apply(build_gateway_class(name))
    status = await harness.wait_for_gateway(name, "GatewayClass", Accepted=True)
    features = [item["name"] for item in status["supportedFeatures"]]
    assert features == sorted(features)
    assert "HTTPRoute" not in features
    await harness.wait_for_gateway(Programmed=True)
    await harness.apply(build_gateway_class(name, description="edited"))
    await harness.wait_for_gateway(name, "GatewayClass", Accepted=True)
    await harness.apply(build_gateway_class(name, parametersRef=PARAMETERS))
    await harness.wait_for_gateway(name, "GatewayClass", Accepted="InvalidParameters")
    await harness.wait_for_gateway(Accepted="InvalidParameters", Programmed="Invalid")
    assert await harness.get_destination() == "closed"
    await harness.cluster.delete("GatewayClass", name)
    assert "listeners" not in await harness.wait_for_gateway(
        Accepted="Pending", Programmed="ClassNotFound"
    )


async def case_listeners_are_added_and_removed(harness):
    """GatewayModifyListeners, GatewayObservedGenerationBump"""
    first, second = build_listener("http", harness.port), build_listener("more", get_unused_port())
    await harness.serve_routes(build_http_route("route", build_route_rule("a")))
    await harness.apply_gateway(first, second)
    await harness.wait_for_listener(
        "more", attached=1, Accepted=True, Programmed=True, ResolvedRefs=True
    )
    assert await harness.get_destination(port=second["port"]) == "a"
    status = await harness.apply_gateway(second)
    assert [item["name"] for item in status["listeners"]] == ["more"]
    assert [await harness.get_destination(port=p) for p in (harness.port, second["port"])] == [
        "closed",
        "a",
    ]
    await harness.cluster.delete("Gateway", "edge")
    await harness.wait_for_route("route", parents=0)
    assert await harness.get_destination(port=second["port"]) == "closed"


async def case_unsupported_protocol_or_route_kind_is_rejected(harness):
    """GatewayListenerUnsupportedProtocol, GatewayInvalidRouteKind"""
    tcp = build_listener("tcp", harness.port, protocol="TCP")
    await harness.apply(build_gateway("edge", tcp))
    await harness.wait_for_gateway(Accepted="ListenersNotValid", Programmed="Invalid")
    assert (
        get_supported_kinds(await harness.wait_for_listener("tcp", Accepted="UnsupportedProtocol"))
        == []
    )
    invalid, valid = {"kind": "InvalidRoute"}, {"kind": "HTTPRoute"}
    no_kinds = build_listener("none", get_unused_port(), kinds=[invalid])
    status = await harness.apply_gateway(
        tcp, no_kinds, build_listener("some", harness.port, kinds=[invalid, valid])
    )
    [accepted] = (item for item in status["conditions"] if item["type"] == "Accepted")
    assert (accepted["status"], accepted["reason"]) == ("True", "ListenersNotValid")
    rejected = {"ResolvedRefs": "InvalidRouteKinds"}
    assert (
        get_supported_kinds(
            await harness.wait_for_listener("none", **rejected, Programmed="Invalid")
        )
        == []
    )
    assert get_supported_kinds(
        await harness.wait_for_listener("some", **rejected, Programmed=True)
    ) == ["HTTPRoute"]


async def case_unsupported_gateway_field_keeps_listeners_closed(harness):
    """GatewayInvalidParametersRef"""
    validation = {"caCertificateRefs": [{"group": "", "kind": "ConfigMap", "name": "ca"}]}
    for spec, expected in (
        ({"infrastructure": {"parametersRef": PARAMETERS}}, {"Accepted": "InvalidParameters"}),
        ({"addresses": [{"type": "a.com/b", "value": "c"}]}, {"Accepted": "UnsupportedAddress"}),
        ({"addresses": [{"value": "127.0.0.9"}]}, {"Programmed": "AddressNotUsable"}),
        ({"addresses": [{"type": "IPAddress"}]}, {"Programmed": "AddressNotAssigned"}),
        ({"tls": {"frontend": {"default": {"validation": validation}}}}, {"Accepted": "Invalid"}),
    ):
        await harness.apply(build_gateway("edge", build_listener("http", harness.port), **spec))
        assert "addresses" not in await harness.wait_for_gateway(**expected)
        assert await harness.get_destination() == "closed"


async def case_invalid_certificate_is_reported_and_routes_stay_attached(harness):
    """GatewayInvalidTLSConfiguration, GatewayWithAttachedRoutes"""
    good = build_tls_secret("good", harness.ca.issue_cert("any.test"))
    malformed = build_tls_secret("malformed", harness.ca.issue_cert("any.test"))
    malformed["data"]["tls.key"] = good["data"]["tls.key"]
    references = {
        "missing": "missing",
        "malformed": "malformed",
        "kind": {"kind": "ConfigMap", "name": "good"},
        "group": {"group": "example.com", "name": "good"},
    }
    listeners = [
        build_listener(n, harness.port, f"{n}.test", secret=s) for n, s in references.items()
    ]
    await harness.apply(
        good,
        malformed,
        build_gateway("edge", *listeners),
        build_http_route("all", build_route_rule("a")),
    )
    await harness.apply(build_http_route("one", build_route_rule("a"), hostnames=["kind.test"]))
    await harness.apply(build_http_route("none", build_route_rule("a"), hostnames=["other.test"]))
    await harness.wait_for_route("none", Accepted="NoMatchingListenerHostname")
    for name in references:
        rejected = {"ResolvedRefs": "InvalidCertificateRef", "Programmed": "Invalid"}
        await harness.wait_for_listener(name, attached=1 + (name == "kind"), **rejected)
    await harness.cluster.delete("HTTPRoute", "one")
    await harness.wait_for_listener("kind", attached=1)


async def case_cross_namespace_secret_requires_reference_grant(harness):
    """GatewaySecret{Missing,Invalid}ReferenceGrant, GatewaySecretReferenceGrant{Specific,All…}"""
    other, secrets = await harness.create_namespace(), {"group": "", "kind": "Secret"}
    await other.apply(
        build_tls_secret("tls", harness.ca.issue_cert("any.test")),
        build_reference_grant("name", GATEWAY, harness.namespace, **secrets, name="another"),
        build_reference_grant("namespace", GATEWAY, "another", **secrets),
        build_reference_grant("kind", GATEWAY, harness.namespace, group="", kind="Service"),
    )
    secret_ref = {"name": "tls", "namespace": other.namespace}
    await harness.apply(
        build_gateway("edge", build_listener("https", harness.port, secret=secret_ref))
    )
    for target in secrets | {"name": "tls"}, secrets:
        await harness.wait_for_listener(
            "https", ResolvedRefs="RefNotPermitted", Programmed="Invalid"
        )
        assert await harness.get_destination(tls=True) == "closed"
        await other.apply(build_reference_grant("right", GATEWAY, harness.namespace, **target))
        await harness.wait_for_listener("https", ResolvedRefs=True, Programmed=True)
        assert await harness.get_destination(tls=True) == 404
        await other.cluster.delete("ReferenceGrant", "right")
    await harness.wait_for_listener("https", ResolvedRefs="RefNotPermitted")


async def case_conflicting_listeners_are_all_rejected_until_resolved(harness):
    await harness.serve_routes(build_http_route("route", build_route_rule("a")))
    await harness.apply(build_gateway("second", build_listener("http", harness.port)))
    for name in "edge", "second":
        await harness.wait_for_listener(
            "http", name, Conflicted="HostnameConflict", Programmed="Invalid"
        )
    assert await harness.get_destination() == "closed"
    await harness.apply(
        build_gateway("second", build_listener("http", harness.port, "second.test", secret="tls"))
    )
    await harness.wait_for_listener("http", Conflicted="ProtocolConflict")
    await harness.apply_gateway(build_listener("http", harness.port, "second.test"), name="second")
    await harness.wait_for_listener("http", Conflicted=True, Programmed=True)
    assert [await harness.get_destination(host=h) for h in ("any.test", "second.test")] == [
        "a",
        404,
    ]


async def case_unavailable_port_is_opened_once_free(harness):
    with socket.create_server(("127.0.0.1", harness.port)):
        await harness.apply(build_gateway("edge", build_listener("http", harness.port)))
        await harness.wait_for_listener("http", Accepted="PortUnavailable", Programmed="Invalid")
    await harness.wait_for_listener("http", Accepted=True, Programmed=True)
    assert await harness.get_destination() == 404


async def case_no_status_is_written_for_another_controller(harness):
    foreign_gateway = build_gateway(
        "foreign", build_listener("http", get_unused_port()), gatewayClassName=harness.namespace
    )
    await harness.apply(
        build_gateway_class(harness.namespace, "example.com/other"), foreign_gateway
    )
    await harness.apply(
        build_http_route("foreign", build_route_rule("a"), parents=["foreign", "missing"])
    )
    await harness.serve_routes(
        build_http_route("shared", build_route_rule("a"), parents=["foreign", "edge"])
    )
    written = await harness.cluster.list_writes("gateways/status", "httproutes/status")
    assert {event["objectRef"]["name"] for event in written} == {"edge", "shared"}
    foreign_class = await harness.cluster.get("GatewayClass", harness.namespace)
    assert summarize_conditions(foreign_class["status"]) == {"Accepted": "Pending"}
    assert (
        await harness.get_destination(port=foreign_gateway["spec"]["listeners"][0]["port"])
        == "closed"
    )


async def case_model_route_is_served_by_accepting_listeners(harness):
    other, name = await harness.create_namespace(), harness.namespace
    ports = {item: get_unused_port() for item in ("open", "pools", "broken")}
    other.has_model_routes = True
    await other.create_pools("a")
    harness.engines = other.engines
    await other.apply(build_model_server("a", port=other.engines["a"].port, model="demo"))
    model_route_kinds = [{"group": NETWORKING_GROUP, "kind": "ModelRoute"}]
    await harness.apply_gateway(
        build_listener("same", harness.port),
        build_listener("open", ports["open"], namespaces=ALL_NAMESPACES, kinds=model_route_kinds),
        build_listener(
            "pools", ports["pools"], namespaces=ALL_NAMESPACES, kinds=[{"kind": "HTTPRoute"}]
        ),
        build_listener("broken", ports["broken"], namespaces=ALL_NAMESPACES, secret="missing"),
    )
    for reference, type, status, reason in (
        ({"name": "missing"}, "Accepted", "False", "NoMatchingParent"),
        ({"sectionName": "open", "port": harness.port}, "Accepted", "False", "NoMatchingParent"),
        ({"sectionName": "same"}, "Accepted", "False", "NotAllowedByListeners"),
        ({"port": ports["pools"]}, "Accepted", "False", "NotAllowedByListeners"),
        ({"sectionName": "broken"}, "Ready", "False", "ListenerNotProgrammed"),
        ({}, "Ready", "True", "RouteRegistered"),
    ):
        parent = {"name": "edge", "namespace": name} | reference
        await other.apply(build_model_route(name, "a", parentRefs=[parent]))
        await other.cluster.wait_for_condition("ModelRoute", name, type, status, reason)
        served = await harness.get_destination(port=ports["open"], model=name)
        assert served == ("a" if status == "True" else 404)
    for port in harness.port, ports["pools"], harness.router.port:
        assert await harness.get_destination(port=port, model=name) == 404
    for section in "open", "broken":
        await harness.wait_for_listener(section, attached=1)
