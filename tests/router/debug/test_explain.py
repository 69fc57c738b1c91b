import asyncio
import json

import msgspec
import pytest

from router.debug.views import ExplainRequest
from testkit.engine import Hang, Reset
from testkit.manifests import (
    build_model_route,
    build_model_server,
    build_pod,
    build_pod_status,
    build_provider,
)
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wait import wait_until

PROMPT = "a long prompt that one pod has seen " * 400
FAST_SCRAPES = {"METRICS_SCRAPE_INTERVAL": "20ms"}


def build_rule(name, *targets, **match):
    return {"name": name, "modelMatch": match, "targetModels": list(targets)}


async def run_explain(router, *arguments, **options):
    return json.loads((await router.run_command("explain", "--json", *arguments, **options)).output)


async def test_lists_matching_rule_and_earlier_mismatches(engines, routers):
    engine = await engines.start()
    target = {"modelServerName": "demo"}
    rules = [
        build_rule("embeddings", target, uri={"prefix": "/v1/embed"}),
        build_rule("gold", target, headers={"x-tier": {"exact": "gold"}}),
        build_rule("rest", target),
    ]
    router = await routers.start(
        *build_backend_manifests("demo", engine), build_model_route("demo", rules=rules)
    )

    result = await router.run_command("explain", "demo")
    assert result.exit_code == 0
    assert [" ".join(line.split()) for line in result.output.splitlines()[:6]] == [
        "The request would be routed to pod demo-0 of ModelServer default/demo.",
        "",
        "ROUTE RULE MATCHES",
        "default/demo embeddings no: the path does not start with '/v1/embed'",
        "default/demo gold no: header x-tier does not equal 'gold'",
        "default/demo rest yes",
    ]
    assert (await run_explain(router, "demo", "-H", "X-Tier: gold"))["rules"][-1]["rule"] == "gold"
    assert len((await run_explain(router, "demo", "--path=/v1/embeddings"))["rules"]) == 1
    assert engine.requests == []


async def test_predicts_pod_with_cached_prefix_without_changing_state(engines, routers):
    pods = await engines.start_pods(3)
    router = await routers.start(*build_backend_manifests("demo", *pods))
    for _ in range(2):
        [target] = (await run_explain(router, "demo", "--prompt", PROMPT))["targets"]
        assert [c["cachedTokens"] for c in target["candidates"]] == [0, 0, 0]

    await router.send_chat(content=PROMPT, stream=True)
    [cached_index] = (index for index, engine in enumerate(pods) if engine.requests)
    body = json.dumps(build_chat_body(content=PROMPT, stream=True))
    explanation = await run_explain(router, "--body=-", input=body)
    best, *others = explanation["targets"][0]["candidates"]
    assert (best["pod"], best["chosen"]) == (f"demo-{cached_index}", True)
    assert best["cachedTokens"] > 0.8 * explanation["promptTokens"]
    assert best["cost"] == pytest.approx(sum(best["terms"].values()))
    assert all(other["cost"] > best["cost"] for other in others)


async def test_shares_exclude_unavailable_targets(engines, routers):
    targets = [
        {"modelServerName": "demo", "weight": 30},
        {"externalModelProviderName": "hosted", "weight": 10},
        {"modelServerName": "cold", "weight": 60},
    ]
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start(), model="real"),
        *(build_provider("hosted"), build_model_server("cold")),
        build_pod("cold-0", {"app": "cold"}) | build_pod_status(ready=False),
        build_model_route("demo", rules=[build_rule("split", *targets)]),
    )
    local, hosted, cold = (await run_explain(router, "demo"))["targets"]
    assert [target["share"] for target in (local, hosted, cold)] == [0.75, 0.25, 0]
    assert local["upstreamModel"] == "real"
    assert "cold-0  is NotReady" in (await router.run_command("explain", "demo")).output


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("pikcy", "no route serves the model 'pikcy'. Did you mean 'picky'?"),
        ("Qwen/Qwen3-8B", "The routes serve 'asleep', 'dangling', 'empty', 'picky'."),
        ("picky", "no rule matches"),
        ("typo", "ModelRoute default/typo is not in use (InvalidSpec: spec.rulez: unknown field"),
        ("gateway", "ModelRoute default/gateway is not in use (UnsupportedParentRef"),
        ("dangling", "ModelServer default/dangling (NotFound"),
        ("empty", "ModelServer default/empty (NoReadyPods: No pod matches app=empty)"),
        ("asleep", "would be queued until a pod is ready"),
    ],
)
async def test_summary_reports_cause_of_broken_route(routers, model, cause):
    asleep = build_model_server("asleep")
    asleep["metadata"]["annotations"] = {"inferlane/hold-timeout": "1m"}
    router = await routers.start(
        build_model_route(
            "picky", rules=[build_rule("a", {"modelServerName": "a"}, uri={"exact": "/v1/a"})]
        ),
        build_model_route("typo", rulez=[]),
        build_model_route("gateway", parentRefs=[{"name": "default"}]),
        *(build_model_route("dangling"), build_model_route("empty"), build_model_server("empty")),
        *(build_model_route("asleep"), asleep),
    )
    result = await router.run_command("explain", model)
    assert cause in result.output.splitlines()[0]
    assert result.exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "body", "message"),
    [
        (["--body=-"], "{", "JSON"),
        (["--body=-"], "{}", "'model' is required"),
        (["demo", "-H", "nonsense"], "", "is not a header"),
        (["demo", "--path=/health"], "", "is not an inference path"),
    ],
)
async def test_invalid_arguments_report_cause(routers, arguments, body, message):
    result = await (await routers.start()).run_command("explain", *arguments, input=body)
    assert message in result.output.splitlines()[-1]
    assert result.exit_code != 0


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ({"body": "{"}, 400),
        ({"body": "{}"}, 400),
        ({"model": "demo", "path": "/health"}, 400),
        ({"model": "demo", "path": "/chat/completions"}, 400),
        ({"model": "demo"}, 200),
    ],
)
async def test_only_non_inference_requests_get_400(routers, query, status):
    router = await routers.start()
    async with router.session.post(f"{router.debug_url}/debug/explain", json=query) as response:
        assert (response.status, "error" in await response.json()) == (status, status == 400)


def test_explain_request_omits_default_fields():
    assert msgspec.json.encode(ExplainRequest(model="demo")) == b'{"model":"demo"}'


async def test_rejection_equals_that_of_real_request(engines, routers, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text(json.dumps({"keys": [{"tenant": "a", "key": "sk-a", "models": ["demo"]}]}))
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()),
        config={"auth": {"apiKeysFile": str(keys)}},
        max_body_size=1000,
    )
    valid_body = json.dumps(build_chat_body())
    for path, key, body, status in (
        ("/v1/load_lora_adapter", "sk-a", valid_body, 404),
        ("/v1//chat/completions", "sk-a", valid_body, 404),
        ("/v1/responses/unknown/cancel", "sk-a", valid_body, 404),
        ("/v1/responses", "sk-a", '{"model": "demo", "previous_response_id": "gone"}', 404),
        (CHAT, "sk-a", valid_body[:-1], 400),
        (CHAT, "sk-a", json.dumps(build_chat_body(content="x" * 1000)), 413),
        (CHAT, "sk-wrong", valid_body, 401),
        (CHAT, "sk-a", json.dumps(build_chat_body("other")), 403),
    ):
        real_response = await router.post(path, data=body, headers={"X-Api-Key": key})
        query = {"body": body, "path": path, "headers": [["X-Api-Key", key]]}
        async with router.session.post(f"{router.debug_url}/debug/explain", json=query) as response:
            explanation = await response.json()
        assert (real_response.status, explanation["served"]) == (status, False)
        assert explanation["verdict"] == f"{status}: {real_response.error['message']}."

    explanation = await run_explain(router, "demo", "--path=/v1/models")
    assert explanation["verdict"].startswith("The router serves GET /v1/models itself")
    assert not explanation["served"]
    explanation = await run_explain(router, "demo")
    assert explanation["warning"]
    assert "Without a credential it would get 401" in explanation["verdict"]
    explanation = await run_explain(
        router, "demo", "-HX-Api-Key: sk-a", "--path=/v1/chat/completion"
    )
    assert (explanation["served"], "--extra-paths" in explanation["verdict"]) == (False, True)


@pytest.mark.parametrize(
    ("attempts", "standby", "status", "expected_text"),
    [
        (1, False, 200, "so the request would be retried on another pod"),
        (0, False, 502, "no other pod of its server would be tried"),
        (0, True, 200, "falls back to ModelServer default/spare"),
    ],
)
async def test_failing_pod_reports_retry_or_fallback(
    engines, routers, attempts, standby, status, expected_text
):
    pods = await engines.start_pods(2)
    policy = {
        "retry": {"attempts": attempts, "retryInterval": "0s"},
        "sessionSticky": {"sources": [{"type": "Header", "name": "x-user"}]},
    }
    first, second, server, route = build_backend_manifests("demo", *pods, trafficPolicy=policy)
    route["metadata"]["annotations"] = {"inferlane/fallback": "spare"} if standby else {}
    router = await routers.start(
        first, server, route, *build_backend_manifests("spare", pods[1]), environment=FAST_SCRAPES
    )
    await router.send_chat(headers={"X-User": "ann"})
    await router.apply(second)
    pods[0].inject_fault(Reset(), polls=True)

    async def get_expected_explanation():
        explanation = await run_explain(router, "demo", "-HX-User: ann")
        return expected_text in explanation["verdict"] and explanation

    explanation = await wait_until(get_expected_explanation)
    assert (await router.send_chat(headers={"X-User": "ann"})).status == status
    assert explanation["served"] is explanation["warning"] is (status == 200)
    assert explanation["targets"][0]["candidates"][0]["trouble"]


async def test_dry_run_does_not_report_unknown_path_in_status(engines, routers):
    router = await routers.start(*build_backend_manifests("demo", await engines.start()))
    assert (await router.run_command("explain", "demo", "--path=/v1/unknown")).exit_code == 1
    assert "/v1/unknown" not in (await router.run_command("status")).output
    await router.post("/v1/unknown", data=json.dumps(build_chat_body()))
    assert "/v1/unknown" in (await router.run_command("status")).output


async def test_saturated_server_reports_queueing(engines, routers):
    engine, queue = await engines.start(), {"enabled": True, "maxInFlightPerPod": 1}
    router = await routers.start(*build_backend_manifests("demo", engine), config={"queue": queue})
    assert not (await run_explain(router, "demo"))["warning"]
    engine.inject_fault(Hang())
    pending_request = asyncio.create_task(router.send_chat())
    await wait_until(lambda: engine.requests)
    assert (
        "has no free capacity, so the request would be queued"
        in (await run_explain(router, "demo"))["verdict"]
    )
    engine.clear_faults()
    await pending_request


async def test_session_header_selects_same_target_as_real_request(engines, routers):
    a, b = await engines.start(), await engines.start()
    split = build_rule("split", {"modelServerName": "a"}, {"modelServerName": "b"})
    documents = (
        *build_backend_manifests("a", a, model="demo"),
        *build_backend_manifests("b", b, model="demo"),
    )
    router = await routers.start(*documents, build_model_route("demo", rules=[split]))
    await router.send_chat(headers={"X-Session-ID": "one"})
    explanation = await run_explain(router, "demo", "-HX-Session-ID: one")
    assert [target["share"] for target in explanation["targets"]] == [
        len(a.requests),
        len(b.requests),
    ]
