"""HTTPRoutes. A docstring names the upstream conformance tests that it restates, with pools in
place of Services. Only inference paths reach an engine, so upstream's paths are put under /v1."""

import asyncio

from controller.kube.errors import ConflictError
from datastore.gateway.gateway import DEFAULT_CONTROLLER
from datastore.gateway.http_route import HTTP_ROUTE
from datastore.gateway.pool import INFERENCE_POOL
from testkit.gateway import (
    build_filter,
    build_http_route,
    build_listener,
    build_match,
    build_name_values,
    build_pool_ref,
    build_reference_grant,
    build_route_rule,
    build_tls_secret,
)
from testkit.wait import wait_until
from tests.cluster.gateway.case_harness import get_unused_port, summarize_conditions

POOLS = {"group": INFERENCE_POOL.group, "kind": INFERENCE_POOL.name}


async def assert_destinations(harness, *table):
    """Each row is a path, the options of `send_request`, and the expected destination."""
    actual = [
        (path, options, await harness.get_destination(path, **options))
        for path, options, _ in table
    ]
    assert actual == list(table)


async def case_route_serves_and_status_follows_edits(harness):
    """HTTPRouteSimpleSameNamespace, HTTPRouteObservedGenerationBump"""
    await harness.serve_routes(build_http_route("route", build_route_rule("a")), pools="ab")
    [before] = await harness.wait_for_route("route", Accepted=True, ResolvedRefs=True)
    assert before["controllerName"] == DEFAULT_CONTROLLER
    assert (await harness.send_request()).json["choices"]
    await harness.apply_routes(build_http_route("route", build_route_rule("b")))
    assert await harness.get_destination() == "b"
    [after] = await harness.wait_for_route("route", Accepted=True, ResolvedRefs=True)
    assert after["conditions"] == [c | {"observedGeneration": 2} for c in before["conditions"]]


async def case_route_attaches_only_to_allowing_listeners(harness):
    """HTTPRouteCrossNamespace, HTTPRouteInvalidCrossNamespaceParentRef,
    HTTPRouteInvalidParentRefNotMatchingSectionName"""
    other, labels = await harness.create_namespace(), {"team": harness.namespace}
    selector = {"from": "Selector", "selector": {"matchLabels": labels}}
    await harness.apply_gateway(
        build_listener("same", get_unused_port()),
        build_listener("some", other.port, namespaces=selector),
    )
    await other.create_pools("a")
    parent = {"name": "edge", "namespace": harness.namespace}
    for narrowing, reason in (
        ({"sectionName": "missing"}, "NoMatchingParent"),
        ({"sectionName": "some", "port": 1}, "NoMatchingParent"),
        ({"sectionName": "same"}, "NotAllowedByListeners"),
        ({}, "NotAllowedByListeners"),
    ):
        await other.apply(
            build_http_route("route", build_route_rule("a"), parents=[parent | narrowing])
        )
        await other.wait_for_route("route", Accepted=reason, ResolvedRefs=True)
        assert await other.get_destination() == 404
    await harness.wait_for_listener("some", attached=0)
    await other.cluster.patch("Namespace", other.namespace, {"metadata": {"labels": labels}})
    await other.wait_for_route("route", Accepted=True)
    await other.wait_for_pools()
    assert await other.get_destination() == "a"
    await harness.wait_for_listener("some", attached=1)
    await harness.wait_for_listener("same", attached=0)


async def case_listener_and_route_hostnames_intersect(harness):
    """HTTPRouteListenerHostnameMatching, HTTPRouteHostnameIntersection"""
    hostnames = {"exact": "very.specific.com", "wild": "*.wild.io", "deep": "*.deep.wild.io"}
    await harness.apply_gateway(
        *(build_listener(name, harness.port, host) for name, host in hostnames.items())
    )
    await harness.create_pools(*"abc")

    def build_route(section, name, pool, *hosts):
        parents = [{"name": "edge", "sectionName": section}]
        return build_http_route(
            name, build_route_rule(pool), parents=parents, hostnames=list(hosts)
        )

    await harness.apply_routes(
        build_route("exact", "wider", "a", "non.matching.com", "*.specific.com"),
        build_route("wild", "narrower", "b", "foo.wild.io", "wild.io", "x.deep.wild.io"),
        build_route("wild", "wildcard", "c", "*.bar.wild.io"),
        build_route("wild", "longer", "a", "*.x.bar.wild.io"),
    )
    await harness.apply(build_route("exact", "apart", "a", "specific.com", "*.very.specific.com"))
    await harness.wait_for_route("apart", Accepted="NoMatchingListenerHostname")
    expected = {
        "very.specific.com": "a",
        "foo.specific.com": 404,
        "non.matching.com": 404,
        "foo.wild.io": "b",
        "FOO.Wild.io:1234": "b",
        "wild.io": 404,
        "baz.wild.io": 404,
        "a.b.bar.wild.io": "c",
        "bar.wild.io": 404,
        "a.x.bar.wild.io": "a",
        "x.deep.wild.io": 404,  # It matches another listener.
    }
    assert {host: await harness.get_destination(Host=host) for host in expected} == expected
    assert harness.engines["b"].requests[-1].headers["Host"] == "FOO.Wild.io:1234"


async def case_https_listener_is_selected_by_sni(harness):
    """HTTPRouteHTTPSListener, HTTPRouteHTTPSListenerDetectMisdirectedRequests"""
    for name in "ab":
        await harness.apply(build_tls_secret(name, harness.ca.issue_cert(f"{name}.test")))
    await harness.apply_gateway(
        *(build_listener(name, harness.port, f"{name}.test", secret=name) for name in "ab")
    )
    await harness.create_pools(*"ab")
    for name in "ab":
        await harness.wait_for_listener(name, Programmed=True)
        await harness.apply_routes(
            build_http_route(name, build_route_rule(name), hostnames=[f"{name}.test"])
        )
    actual = [await harness.get_destination(host=f"{name}.test", tls=True) for name in "abc"]
    assert actual == ["a", "b", "closed"]
    actual = [
        await harness.get_destination(host="a.test", tls=True, Host=f"{name}.test") for name in "bc"
    ]
    assert actual == [421, 404]


async def case_path_match_precedence(harness):
    """HTTPRouteMatching, HTTPRouteExactPathMatching, HTTPRoutePathMatchOrder"""
    rules = (
        build_route_rule(
            "a",
            when=[build_match("/v1/match/"), build_match("/v1/other", headers={"version": "one"})],
        ),
        build_route_rule("b", when=build_match("/v1/match/prefix")),
        build_route_rule(
            "c", when=[build_match(exact="/v1/match"), build_match(exact="/v1/match/prefix/one")]
        ),
        build_route_rule("b", when=build_match(regex="^/v1/[0-9]+$")),
    )
    await harness.serve_routes(build_http_route("route", *rules), pools="abc")
    await assert_destinations(
        harness,
        ("/v1/match", {}, "c"),
        ("/v1/match/", {}, "a"),
        ("/v1/match/any?x=1", {}, "a"),
        ("/v1/match/prefix", {}, "b"),
        ("/v1/match/prefixes", {}, "a"),
        ("/v1/match/prefix/any", {}, "b"),
        ("/v1/match/prefix/one", {}, "c"),
        ("/v1/matches", {}, 404),
        ("/v1/Match", {}, 404),
        ("/v1/other", {}, 404),
        ("/v1/other", {"Version": "one"}, "a"),
        ("/v1/42", {}, "b"),
    )


async def case_header_method_and_query_match_precedence(harness):
    """HTTPRouteHeaderMatching, HTTPRouteMethodMatching, HTTPRouteQueryParamMatching"""
    pattern = {"name": "color", "type": "RegularExpression", "value": "^gr"}
    rules = (
        build_route_rule(
            "a",
            when=[build_match(headers={"version": "one"}), build_match(query={"animal": "a b"})],
        ),
        build_route_rule(
            "b", when=[build_match(headers={"version": "two"}), {"headers": [pattern]}]
        ),
        build_route_rule("c", when=build_match(headers={"version": "two", "color": "orange"})),
        build_route_rule("c", when=build_match(query={"animal": "a b", "size": "1"})),
        build_route_rule("b", when=build_match("/v1/post", headers={"a": "1", "b": "2"})),
        build_route_rule("a", when=build_match("/v1/post", method="POST")),
        build_route_rule("c", when=build_match("/v1/put", method="PUT")),
    )
    await harness.serve_routes(build_http_route("route", *rules), pools="abc")
    await assert_destinations(
        harness,
        ("/v1/x", {"Version": "one"}, "a"),
        ("/v1/x", {"version": "One"}, 404),
        ("/v1/x", {"version": "two", "color": "blue"}, "b"),
        ("/v1/x", {"version": "two", "color": "orange"}, "c"),
        ("/v1/x", {"color": "green"}, "b"),
        ("/v1/x", {"color": "green", "version": "one"}, "a"),
        ("/v1/x", {"color": "orange"}, 404),
        ("/v1/x?animal=a+b&animal=c", {}, "a"),
        ("/v1/x?Animal=a+b", {}, 404),
        ("/v1/x?size=1&animal=a%20b", {}, "c"),
        ("/v1/x?size=1&animal=a%20b", {"version": "two"}, "b"),
        ("/v1/post", {"a": "1", "b": "2"}, "a"),
        ("/v1/put", {}, 404),
    )


async def case_precedence_across_routes(harness):
    """HTTPRouteMatchingAcrossRoutes"""
    await harness.serve_routes(
        build_http_route("first", build_route_rule("a"), hostnames=["a.com", "a.net"]),
        build_http_route(
            "second",
            build_route_rule("b"),
            build_route_rule("b", when=build_match("/v1/two")),
            hostnames=["a.com"],
        ),
        build_http_route(
            "wild", build_route_rule("c", when=build_match(exact="/v1/two")), hostnames=["*.com"]
        ),
        pools="abc",
    )
    await assert_destinations(
        harness,
        ("/v1/one", {"host": "a.com"}, "a"),
        ("/v1/two", {"host": "a.com"}, "b"),
        ("/v1/two", {"host": "a.net"}, "a"),
        ("/v1/two", {"host": "b.com"}, "c"),
    )


async def case_header_modifiers(harness):
    """HTTPRouteRequestHeaderModifier, HTTPRouteResponseHeaderModifier"""
    edit = {"set": build_name_values({"X-Set": "new"}), "add": build_name_values({"X-Add": "new"})}
    filters = (
        build_filter("RequestHeaderModifier", **edit, remove=["x-gone"]),
        build_filter(
            "ResponseHeaderModifier", set=build_name_values({"server": "pool"}), remove=["Date"]
        ),
    )
    await harness.serve_routes(build_http_route("route", build_route_rule("a", filters=filters)))
    response = await harness.send_request(
        **dict.fromkeys(("x-set", "x-add", "X-Gone", "x-kept"), "old")
    )
    actual = harness.engines["a"].requests[-1].headers
    values = [actual.getall(name, []) for name in ("x-set", "x-add", "x-gone", "x-kept")]
    assert values == [["new"], ["old", "new"], [], ["old"]]
    assert (response.headers.getall("Server"), response.headers.get("Date")) == (["pool"], None)


async def case_redirects(harness):
    """HTTPRouteRedirectHostAndStatus, HTTPRouteRedirect{Scheme,Port,Path}"""
    prefix = {"type": "ReplacePrefixMatch", "replacePrefixMatch": "/"}
    table = {
        "/host": ({"hostname": "b.org"}, 302, f"http://b.org:{harness.port}/host/x?q=1"),
        "/code": ({"statusCode": 301, "port": 80}, 301, "http://any.test/code/x?q=1"),
        "/tls": ({"scheme": "https", "statusCode": 308}, 308, "https://any.test/tls/x?q=1"),
        "/path": (
            {"scheme": "https", "port": 80, "path": prefix},
            302,
            "https://any.test:80/x?q=1",
        ),
    }
    rules = (
        build_route_rule(when=build_match(path), filters=[build_filter("RequestRedirect", **spec)])
        for path, (spec, *_) in table.items()
    )
    await harness.serve_routes(build_http_route("route", *rules), pools="")
    for path, (_, *expected) in table.items():
        response = await harness.send_request(f"{path}/x?q=1", method="GET")
        assert [response.status, response.headers["Location"]] == expected


async def case_weights_include_invalid_backend_share(harness):
    """HTTPRouteWeight, GatewayWeightedAcrossTwoInferencePools"""
    weights = {"a": 60, "b": 20, "c": 0, "missing": 20}
    backends = (build_pool_ref(name, weight=weight) for name, weight in weights.items())
    await harness.serve_routes(build_http_route("route", build_route_rule(*backends)), pools="abc")
    shares = await harness.measure_shares(500)
    assert shares.keys() == {"a", "b", 500}
    # Upstream allows 5 points and retries on failure. This is 5 standard deviations.
    assert all(abs(shares[k] - share) < 0.11 for k, share in {"a": 0.6, "b": 0.2, 500: 0.2}.items())


async def case_invalid_backend_responds_500_and_route_stays_accepted(harness):
    """HTTPRouteNoBackendRefs, HTTPRouteInvalid{NonExistentBackendRef,BackendRefUnknownKind},
    HTTPRouteInvalidInferencePoolRef"""
    await harness.apply_gateway()
    extension = build_filter("ExtensionRef", group="example.com", kind="Guard", name="any")
    for broken, resolved in (
        (build_route_rule(), True),
        (build_route_rule("missing"), "BackendNotFound"),
        (build_route_rule({"group": "example.com", "kind": "Thing", "name": "a"}), "InvalidKind"),
        (build_route_rule({"name": "service", "port": 80}), "InvalidKind"),
        (build_route_rule(filters=[extension]), "InvalidKind"),
    ):
        await harness.apply(build_http_route("route", broken))
        await harness.wait_for_route("route", Accepted=True, ResolvedRefs=resolved)
        assert [
            await harness.get_destination(),
            await harness.get_destination("/", method="GET"),
        ] == [500, 500]


async def case_cross_namespace_pool_requires_reference_grant(harness):
    """HTTPRouteReferenceGrant, HTTPRouteInvalid{ReferenceGrant,CrossNamespaceBackendRef},
    HTTPRoutePartiallyInvalidViaInvalidReferenceGrant"""
    other = await harness.create_namespace()
    await other.create_pools("b", "c")
    await other.apply(build_reference_grant("wrong", HTTP_ROUTE, "another", **POOLS))
    rules = [
        build_route_rule(build_pool_ref(n, namespace=other.namespace), when=build_match(f"/v1/{n}"))
        for n in "bc"
    ]
    await harness.serve_routes(build_http_route("route", build_route_rule("a"), *rules))
    await other.wait_for_pools()
    harness.engines |= other.engines

    async def get_destinations():
        return [await harness.get_destination(f"/v1/{name}") for name in "abc"]

    await harness.wait_for_route("route", Accepted=True, ResolvedRefs="RefNotPermitted")
    assert await get_destinations() == ["a", 500, 500]
    await other.apply(
        build_reference_grant("right", HTTP_ROUTE, harness.namespace, **POOLS, name="b")
    )
    await other.wait_for_pool("b", Accepted=True)
    assert await get_destinations() == ["a", "b", 500]
    await other.apply(build_reference_grant("right", HTTP_ROUTE, harness.namespace, **POOLS))
    await harness.wait_for_route("route", ResolvedRefs=True)
    assert await get_destinations() == ["a", "b", "c"]
    await other.cluster.delete("ReferenceGrant", "right")
    await harness.wait_for_route("route", ResolvedRefs="RefNotPermitted")
    assert await get_destinations() == ["a", 500, 500]
    for name in "bc":
        await other.wait_for_pool(name, parents=0)


async def case_unsupported_filter_is_reported_and_never_skipped(harness):
    mirror = build_filter("RequestMirror", backendRef={"name": "copy", "port": 80})
    mirrored = build_route_rule("a", when=build_match("/v1/mirrored"), filters=[mirror])
    await harness.serve_routes(build_http_route("route", build_route_rule("a"), mirrored))
    [entry] = await harness.wait_for_route(
        "route", Accepted=True, PartiallyInvalid="UnsupportedValue"
    )
    assert entry["conditions"][-1]["message"] == (
        "Dropped Rule spec.rules[1].filters[0]: the filter RequestMirror is not supported"
    )
    assert [await harness.get_destination(), await harness.get_destination("/v1/mirrored")] == [
        "a",
        500,
    ]
    await harness.apply(
        build_http_route("route", mirrored, build_route_rule("a", when=build_match(regex="(")))
    )
    [entry] = await harness.wait_for_route("route", Accepted="UnsupportedValue")
    assert summarize_conditions(entry).keys() == {"Accepted", "ResolvedRefs"}
    assert await harness.get_destination("/v1/mirrored") == 500

    async def has_warning_event():
        return "RequestMirror" in str(await harness.cluster.list("Event"))

    await wait_until(has_warning_event)


async def case_other_controllers_entries_survive_concurrent_writes(harness):
    await harness.serve_routes(build_http_route("route", build_route_rule("a")))
    condition = {"type": "Foreign", "status": "True", "reason": "Foreign", "message": ""}
    condition["lastTransitionTime"] = "2026-01-01T00:00:00Z"

    async def add_foreign_entry(number):
        """Append an entry with a resource version precondition, as a conformant controller does."""
        entry = {"parentRef": {"name": f"g{number}"}, "controllerName": "example.com/other"}
        while True:
            stored = await harness.cluster.get("HTTPRoute", "route")
            parents = [*stored["status"]["parents"], entry | {"conditions": [condition]}]
            if number == 0:
                parents[0]["conditions"].append(condition)
            version = {"resourceVersion": stored["metadata"]["resourceVersion"]}
            change = {"metadata": version, "status": {"parents": parents}}
            try:
                return await harness.cluster.patch(
                    "HTTPRoute", "route", change, subresource="status"
                )
            except ConflictError:
                continue

    for number in range(12):
        edited = build_http_route("route", build_route_rule("a", when=build_match(f"/{number}")))
        await asyncio.gather(harness.apply(edited), add_foreign_entry(number))

    def is_own_entry_current(stored):
        return stored["status"]["parents"][0]["conditions"][0]["observedGeneration"] == 13

    stored = await harness.cluster.wait_for("HTTPRoute", "route", is_own_entry_current)
    own_entry, *foreign_entries = stored["status"]["parents"]
    assert summarize_conditions(own_entry) == {
        "Accepted": True,
        "ResolvedRefs": True,
        "Foreign": True,
    }
    assert [entry["parentRef"]["name"] for entry in foreign_entries] == [f"g{n}" for n in range(12)]
    await harness.apply(build_http_route("route", build_route_rule("a"), parents=["missing"]))
    await harness.cluster.wait_for(
        "HTTPRoute", "route", lambda stored: stored["status"]["parents"] == foreign_entries
    )
