import random
from itertools import product

import pytest

from datastore.meta import Key
from datastore.provider import EXTERNAL_MODEL_PROVIDER
from router.protocol.apis import COMPLETIONS
from router.protocol.errors import RouterError
from router.protocol.request import Request
from router.routing.matching import RouteMatcher
from testkit.manifests import (
    build_manifest,
    build_model_route,
    build_model_server,
    with_annotations,
)
from testkit.table import build_running_pod, get_condition_reasons

ALL_TRUE = {
    "Accepted": (True, "RouteRegistered"),
    "ResolvedRefs": (True, "ResolvedRefs"),
    "Ready": (True, "RouteRegistered"),
}


def build_rule(match=None, **weights):
    targets = [{"modelServerName": name, "weight": weight} for name, weight in weights.items()]
    return {"modelMatch": match, "targetModels": targets or [{"modelServerName": "up"}]}


def build_route(year, name, *matches, **spec):
    rules = [build_rule(match) for match in matches or [None]]
    route = build_model_route(name, **{"modelName": "chat", "rules": rules, **spec})
    route["metadata"]["creationTimestamp"] = f"{year}-01-01T00:00:00Z"
    return route


def build_header_match(name="x-tier", **predicate):
    return {"headers": {name: predicate}}


@pytest.fixture(autouse=True)
async def create_ready_and_unready_servers(table):
    await table.apply(
        build_model_server("up"), build_model_server("down"), build_running_pod("a", {"app": "up"})
    )


async def test_route_status_follows_server_from_missing_to_ready_and_back(table):
    await table.apply(build_model_route("chat"))
    missing = table.get_route_status("chat")
    assert get_condition_reasons(missing) == ALL_TRUE | {
        "ResolvedRefs": (False, "BackendNotFound"),
        "Ready": (False, "BackendNotFound"),
    }
    assert missing.get_condition("Ready").message == "rules[0]: ModelServer chat does not exist"

    await table.apply(build_model_server("chat"))
    without_pods = table.get_route_status("chat")
    assert get_condition_reasons(without_pods) == ALL_TRUE | {"Ready": (False, "NoReadyBackends")}

    await table.apply(build_running_pod("b", {"app": "chat"}))
    assert get_condition_reasons(table.get_route_status("chat")) == ALL_TRUE

    await table.delete("Pod", "b")
    assert table.get_route_status("chat") == without_pods
    await table.delete("ModelServer", "chat")
    assert table.get_route_status("chat") == missing


@pytest.mark.parametrize(
    ("rules", "ready", "resolved"),
    [
        ([build_rule(up=1, down=99)], "RouteRegistered", True),
        ([build_rule(up=1, absent=99)], "RouteRegistered", False),
        ([build_rule(up=0, down=100)], "NoReadyBackends", True),
        (
            [build_rule(build_header_match(exact="a"), up=1), build_rule(down=1)],
            "NoReadyBackends",
            True,
        ),
        ([build_rule(down=1, absent=0)], "NoReadyBackends", False),
        ([build_rule(down=1, absent=1)], "BackendNotFound", False),
        ([], "NoReadyBackends", True),
        ([build_rule({"body": {"model": "misspelt"}}, up=1)], "NoReadyBackends", True),
    ],
)
async def test_ready_requires_ready_weighted_target_in_every_rule(table, rules, ready, resolved):
    await table.apply(build_model_route("chat", rules=rules))
    status = table.get_route_status("chat")
    assert get_condition_reasons(status)["Ready"] == (ready == "RouteRegistered", ready)
    assert status.get_condition("ResolvedRefs").status is resolved


async def test_server_in_another_namespace_is_not_found(table):
    route = build_model_route("chat", "up")
    route["metadata"]["namespace"] = "other"
    await table.apply(route)
    status = table.get_reports("ModelRoute").get(Key("other", "chat")).status
    assert get_condition_reasons(status)["Ready"] == (False, "BackendNotFound")


async def test_invalid_server_resolves_but_is_not_ready(table):
    await table.apply(build_model_route("chat", "up"))
    await table.apply(build_model_server("up", labels={}))
    assert get_condition_reasons(table.get_route_status("chat")) == ALL_TRUE | {
        "Ready": (False, "NoReadyBackends")
    }
    assert (
        "ModelServer up is invalid" in table.get_route_status("chat").get_condition("Ready").message
    )


async def test_provider_is_a_valid_target(table):
    targets = [{"modelServerName": "down"}, {"externalModelProviderName": "up"}]
    await table.apply(build_model_route("chat", rules=[{"targetModels": targets}]))
    assert get_condition_reasons(table.get_route_status("chat"))["Ready"] == (
        False,
        "BackendNotFound",
    )

    await table.apply(
        build_manifest(EXTERNAL_MODEL_PROVIDER, "up", {"baseURL": "https://127.0.0.1"})
    )
    assert get_condition_reasons(table.get_route_status("chat")) == ALL_TRUE


async def test_invalid_route_is_removed_without_affecting_others(table):
    await table.apply(build_model_route("chat", "up"), build_model_route("other", "up"))
    await table.apply(build_model_route("chat", rules=[build_rule({"uri": {"regex": "("}})]))
    status = table.get_route_status("chat")
    assert get_condition_reasons(status) == {
        "Accepted": (False, "InvalidSpec"),
        "ResolvedRefs": (None, "InvalidSpec"),
        "Ready": (False, "InvalidSpec"),
    }
    assert "spec.rules[0].modelMatch.uri.regex" in status.get_condition("Ready").message
    assert table.store.list_model_names() == ["other"]


async def test_route_with_parent_refs_is_not_served_without_gateway_api(table):
    await table.apply(
        build_route(2020, "old", parentRefs=[{"name": "edge"}]), build_route(2021, "new")
    )
    rejected = (False, "UnsupportedParentRef")
    assert get_condition_reasons(table.get_route_status("old")) == ALL_TRUE | {
        "Accepted": rejected,
        "Ready": rejected,
    }
    assert get_condition_reasons(table.get_route_status("new")) == ALL_TRUE
    assert list(table.store.routes) == [Key("default", "new")]


async def test_pod_change_without_readiness_change_enqueues_no_route(table):
    await table.apply(build_model_route("chat", "up"))
    reconciled = []
    table.add_report_listener("ModelRoute", lambda key: reconciled.append(key))
    await table.apply(build_running_pod("b", {"app": "up"}))
    assert not reconciled


async def test_route_is_shadowed_while_older_route_matches_all_its_requests(table):
    await table.apply(build_route(2021, "new"))
    await table.apply(build_route(2020, "old"))
    shadowed = ALL_TRUE | {"Accepted": (False, "Shadowed"), "Ready": (False, "Shadowed")}
    assert get_condition_reasons(table.get_route_status("new")) == shadowed
    assert "default/old" in table.get_route_status("new").get_condition("Accepted").message
    assert get_condition_reasons(table.get_route_status("old")) == ALL_TRUE

    await table.apply(build_route(2020, "old", build_header_match(exact="gold")))
    assert get_condition_reasons(table.get_route_status("new")) == ALL_TRUE
    await table.apply(build_route(2020, "old"))
    assert get_condition_reasons(table.get_route_status("new")) == shadowed
    await table.delete("ModelRoute", "old")
    assert get_condition_reasons(table.get_route_status("new")) == ALL_TRUE


@pytest.mark.parametrize(
    ("older", "newer", "shadowed"),
    [
        ([{}], [build_header_match(exact="a")], True),
        ([build_header_match()], [None], True),
        ([build_header_match(regex=".*")], [None], True),
        ([build_header_match(exact="a")], [None], False),
        ([build_header_match(exact="a")], [build_header_match("X-Tier", exact="a")], True),
        ([build_header_match(exact="a")], [build_header_match(exact="b")], False),
        ([build_header_match(exact="a")], [build_header_match("x-other", exact="a")], False),
        ([build_header_match(exact="a", prefix="")], [build_header_match(exact="b")], False),
        ([build_header_match(exact="a")], [build_header_match(prefix="a")], False),
        ([build_header_match(prefix="a")], [build_header_match(prefix="ab")], True),
        ([build_header_match(prefix="ab")], [build_header_match(prefix="a")], False),
        ([build_header_match(regex="^go")], [build_header_match(exact="gold")], True),
        ([build_header_match(regex="^go")], [build_header_match(exact="tango")], False),
        ([build_header_match(regex="^go")], [build_header_match(regex="^go")], True),
        ([build_header_match(regex="go$")], [build_header_match(prefix="go")], False),
        (
            [build_header_match(exact="a"), build_header_match(exact="b")],
            [build_header_match(exact="b"), build_header_match(exact="a")],
            True,
        ),
        (
            [build_header_match(exact="a")],
            [build_header_match(exact="a"), build_header_match(exact="b")],
            False,
        ),
        ([{"uri": {"prefix": "/v1/chat"}}], [{"uri": {"exact": "/v1/chat/completions"}}], True),
        ([{"uri": {"prefix": "/v1/chat"}}], [None], False),
        ([{"body": {"model": "chat"}}], [None], True),
        ([{"body": {"model": "other"}}], [None], False),
    ],
)
async def test_shadowing_is_checked_per_rule(table, older, newer, shadowed):
    await table.apply(build_route(2020, "old", *older), build_route(2021, "new", *newer))
    assert table.get_route_status("new").get_condition("Accepted").status is not shadowed


async def test_route_with_one_unshadowed_adapter_is_accepted(table):
    await table.apply(build_route(2020, "old"), build_route(2021, "new", loraAdapters=["sql"]))
    assert get_condition_reasons(table.get_route_status("new")) == ALL_TRUE

    await table.apply(build_route(2020, "old", loraAdapters=["sql"]))
    assert get_condition_reasons(table.get_route_status("new"))["Accepted"] == (False, "Shadowed")


async def test_model_name_shadows_adapter_name_regardless_of_age(table):
    await table.apply(build_route(2020, "old", modelName="", loraAdapters=["chat"]))
    await table.apply(build_route(2021, "new", build_header_match(exact="a")))
    assert get_condition_reasons(table.get_route_status("old"))["Accepted"] == (False, "Shadowed")
    assert get_condition_reasons(table.get_route_status("new")) == ALL_TRUE


async def test_editing_one_tenant_route_enqueues_no_other(table):
    await table.apply(
        *(build_route(2020 + n, f"t{n}", build_header_match(exact=str(n))) for n in range(5))
    )
    reconciled = []
    table.add_report_listener("ModelRoute", lambda key: reconciled.append(key.name))
    await table.apply(build_route(2020, "t0", build_header_match(exact="renamed")))
    assert reconciled == ["t0"]


@pytest.mark.parametrize("seed", range(3))
async def test_shadowed_status_agrees_with_matcher_after_random_edits(table, seed):
    rng, matcher, accepted_values = random.Random(seed), RouteMatcher(table.store), set()
    matches = [
        None,
        build_header_match(prefix="a"),
        build_header_match(prefix="ab"),
        build_header_match(exact="ab"),
        build_header_match(exact="b"),
    ]
    requests = list(product(["chat", "sql"], ["", "ax", "ab", "abx", "b"]))

    def match_route(model, tier):
        try:
            request = Request("POST", COMPLETIONS.label, COMPLETIONS, {"x-tier": tier}, model=model)
            return matcher.match_rule(request).owner
        except RouterError:
            return None

    for _ in range(200):
        year = rng.randrange(2020, 2025)
        model, adapters = rng.choice([("chat", []), ("chat", ["sql"]), ("", ["sql"]), ("sql", [])])
        rules = rng.sample(matches, rng.randint(1, 2))
        if rng.random() < 0.2:
            await table.delete("ModelRoute", f"r{year}")
        else:
            await table.apply(
                build_route(year, f"r{year}", *rules, modelName=model, loraAdapters=adapters)
            )
        matched_routes = {match_route(*request) for request in requests}
        for meta, status in table.get_reports("ModelRoute").values():
            accepted_values.add(accepted := status.get_condition("Accepted").status)
            assert accepted is (meta.key in matched_routes)
    assert accepted_values == {True, False}


async def test_fallbacks_are_resolved_and_ready_fallback_makes_route_ready(table):
    await table.apply(with_annotations(build_model_route("chat", "down"), fallback="spare"))
    assert "fallback spare" in table.get_route_status("chat").get_condition("ResolvedRefs").message
    assert get_condition_reasons(table.get_route_status("chat"))["Ready"] == (
        False,
        "NoReadyBackends",
    )

    await table.apply(build_model_server("spare", {"app": "up"}))
    assert get_condition_reasons(table.get_route_status("chat")) == ALL_TRUE
    assert (
        "fallback ModelServer spare serves it"
        in table.get_route_status("chat").get_condition("Ready").message
    )

    await table.apply(with_annotations(build_model_server("down"), hold_timeout="1m"))
    assert get_condition_reasons(table.get_route_status("chat"))["Ready"] == (
        False,
        "NoReadyBackends",
    )
