"""Selection of a route, a rule and a target for a request."""

from collections import Counter

import pytest

from testkit.manifests import build_model_route, build_model_server
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wire import send_raw_request


def build_rule(server, **match):
    return {"modelMatch": match, "targetModels": [{"modelServerName": server}]}


def build_weighted_rules(**weights):
    targets = [{"modelServerName": name, "weight": weight} for name, weight in weights.items()]
    return [{"targetModels": targets}]


@pytest.fixture
async def router(routers, engines):
    """A router with no route and the servers `a` and `b`, whose responses contain their names."""
    documents = []
    for name in "ab":
        engine = await engines.start(model=name, name=name, adapters=("lora",))
        documents += build_backend_manifests(name, engine, model=name)[:-1]
    return await routers.start(*documents)


async def get_serving_backend(router, model="m", headers=None, path=CHAT):
    response = await router.post(path, build_chat_body(model, prompt="Hi"), headers=headers)
    return response.json["system_fingerprint"] if response.status == 200 else response.status


@pytest.mark.parametrize(
    ("string_match", "value", "is_match"),
    [
        ({"exact": "gold"}, "gold", True),
        ({"exact": "gold"}, "Gold", False),
        ({"exact": ""}, None, True),
        ({"prefix": "go"}, "gold", True),
        ({"prefix": "go"}, None, False),
        ({"regex": "ol+"}, "gold", True),
        ({"regex": "^ol"}, "gold", False),
        ({"regex": "^.$"}, "é", True),
        ({"regex": "(a+)+$"}, "a" * 5000 + "!", False),
        ({"exact": "x", "prefix": "go"}, "gold", False),
        ({"prefix": "go", "regex": "x"}, "gold", True),
        ({}, None, True),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_header_match_semantics(router, string_match, value, is_match):
    await router.apply(
        build_model_route(
            "m", rules=[build_rule("a", headers={"X-Tier": string_match}), build_rule("b")]
        )
    )
    headers = None if value is None else {"x-tier": value}
    assert await get_serving_backend(router, headers=headers) == ("a" if is_match else "b")


async def test_rule_requires_all_conditions(router):
    combined_rule = build_rule("a", uri={"exact": "/v1/completions"}, body={"model": "lora"})
    await router.apply(
        build_model_route("m", rules=[combined_rule, build_rule("b")], loraAdapters=["lora"])
    )
    assert await get_serving_backend(router, "lora", path="/v1/completions?query=ignored") == "a"
    assert await get_serving_backend(router, "lora") == "b"
    assert await get_serving_backend(router, "m", path="/v1/completions") == "b"


async def test_oldest_route_with_matching_rule_wins(router):
    gold = build_rule("a", headers={"tier": {"exact": "gold"}})
    old, new = build_model_route("z", rules=[gold], modelName="m"), build_model_route("m", "b")
    old["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    new["metadata"]["creationTimestamp"] = "2026-02-01T00:00:00Z"
    await router.apply(new, old)
    assert [await get_serving_backend(router, headers={"tier": t}) for t in ("gold", "tin")] == [
        "a",
        "b",
    ]
    await router.delete(new)
    assert await get_serving_backend(router) == 404


async def test_adapter_name_is_forwarded_and_model_of_same_name_takes_precedence(router):
    await router.apply(build_model_route("m", "a", loraAdapters=["lora"]))
    assert [(await router.send_chat(name)).json["model"] for name in ("m", "lora")] == ["a", "lora"]
    assert [model["id"] for model in (await router.get("/v1/models")).json["data"]] == ["lora", "m"]
    await router.apply(build_model_route("lora", "b"))
    assert await get_serving_backend(router, "lora") == "b"


async def test_traffic_is_split_by_weight(router):
    await router.apply(build_model_route("m", rules=build_weighted_rules(a=80, b=20)))
    request_counts = Counter([await get_serving_backend(router) for _ in range(400)])
    assert 30 < request_counts["b"] < 130  # Six standard deviations.
    await router.apply(build_model_route("m", rules=build_weighted_rules(a=0, b=1)))
    assert {await get_serving_backend(router) for _ in range(20)} == {"b"}


async def test_target_without_pods_receives_no_traffic(router):
    await router.apply(
        build_model_server("empty"),
        build_model_route("m", rules=build_weighted_rules(empty=99, gone=99, b=1)),
    )
    assert {await get_serving_backend(router) for _ in range(20)} == {"b"}


@pytest.mark.parametrize(
    ("server", "cause"), [("gone", "does not exist"), ("empty", "no ready pod")]
)
async def test_unavailable_backend_returns_503_without_trying_next_rule(router, server, cause):
    await router.apply(
        build_model_server("empty"),
        build_model_route("m", rules=[build_rule(server), build_rule("a")]),
    )
    response = await router.send_chat("m")
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert f"default/{server}" in response.error["message"]
    assert cause in response.error["message"]


@pytest.mark.parametrize(
    ("request_line", "status"),
    [
        ("POST /", 404),
        ("POST /metrics", 404),
        ("POST /v1/../sleep", 404),
        ("POST /v1/%2e%2e/sleep", 404),
        ("POST /v1/models/../load_lora_adapter", 405),
        ("POST /v1/load_lora_adapter", 404),
        ("POST /v1//load_lora_adapter", 404),
        ("GET /v1/chat/completions", 405),
        ("POST /v1/models", 405),
        ("POST /v1/models/", 405),
    ],
)
async def test_non_inference_request_is_not_forwarded(router, engines, request_line, status):
    await router.apply(build_model_route("m", "a"))
    rest = ' HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: 13\r\n\r\n{"model":"m"}'
    assert (await send_raw_request(router, (request_line + rest).encode())).split()[
        1
    ] == b"%d" % status
    assert not engines.started[0].requests


async def test_session_maps_to_same_target_on_every_replica(routers, engines):
    old, new = await engines.start(name="old"), await engines.start(name="new")
    targets = [{"modelServerName": "old", "weight": 80}, {"modelServerName": "new", "weight": 20}]
    route = build_model_route("demo", rules=[{"targetModels": targets}])
    documents = *build_backend_manifests("old", old), *build_backend_manifests("new", new), route
    config = {"scheduler": {"sessionHeader": "X-Chat"}}
    replicas = [await routers.start(*documents, config=config) for _ in range(2)]
    backends_by_session = [
        {
            await get_serving_backend(router, "demo", {"X-Chat": f"s{index}"})
            for router in replicas * 2
        }
        for index in range(100)
    ]
    assert (
        70 <= backends_by_session.count({"old"}) <= 90,
        {"old", "new"} in backends_by_session,
    ) == (True, False)


@pytest.mark.parametrize(
    "path", ["/sleep", "/reset_prefix_cache", "/load_lora_adapter", "/invocations", "/generate"]
)
async def test_engine_control_paths_return_404(routers, engines, path):
    engine = await engines.start()
    router = await routers.start(*build_backend_manifests("demo", engine))
    assert (await get_serving_backend(router, "demo", path=path), engine.requests) == (404, [])
