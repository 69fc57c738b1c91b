"""A request goes to a rule's other targets, and then to the route's standbys."""

import pytest

from testkit.engine import ErrorStatus, Hang, Reset
from testkit.manifests import (
    build_model_route,
    build_provider,
    build_provider_secret,
    with_annotations,
)
from testkit.providers import create_server_context
from testkit.router import build_backend_manifests
from testkit.wait import wait_until

pytestmark = pytest.mark.compiled_only

FALLBACKS = "inferlane_fallbacks_total"


def build_route(fallback="", spec=None, **weights):
    targets = [
        {"externalModelProviderName" if name == "hosted" else "modelServerName": name, "weight": w}
        for name, w in weights.items()
    ]
    route = build_model_route("demo", rules=[{"targetModels": targets}], **spec or {})
    return with_annotations(route, fallback=fallback)


@pytest.fixture
async def primary(engines):
    return await engines.start(model="primary-model")


@pytest.fixture
async def secondary(engines):
    return await engines.start(model="secondary-model")


@pytest.fixture
def start_router(routers, primary, secondary, hosted):
    def start_router(*documents, policy=None, **options):
        return routers.start(
            *build_backend_manifests(
                "primary", primary, model="primary-model", trafficPolicy=policy
            )[:-1],
            *build_backend_manifests("secondary", secondary, model="secondary-model")[:-1],
            build_provider_secret("key", "sk-hosted"),
            build_provider("hosted", hosted.url, "key", model="gpt"),
            *documents,
            **options,
        )

    return start_router


async def collect_statuses(router, count=30, **fields):
    return [(await router.send_chat(**fields)).status for _ in range(count)]


@pytest.mark.parametrize("stream", [False, True])
async def test_provider_serves_requests_of_failing_server(start_router, primary, stream):
    primary.inject_fault(ErrorStatus(500), polls=True)
    router = await start_router(build_route(primary=1, hosted=1))
    assert await collect_statuses(router, 60, stream=stream) == [200] * 60
    assert len(primary.requests) == 3
    labels = {"backend_name": "default/primary", "fallback_name": "default/hosted", "reason": "5xx"}
    assert await router.get_metric(FALLBACKS, **labels) == 3
    await router.wait_until_idle()


async def test_server_serves_requests_that_provider_rejects_with_429(start_router, hosted):
    hosted.inject_fault(ErrorStatus(429))
    router = await start_router(build_route(primary=1, hosted=1))
    assert await collect_statuses(router) == [200] * 30
    assert await router.get_metric(FALLBACKS, reason="429") == len(hosted.requests) > 0


@pytest.mark.parametrize("fault", [ErrorStatus(500), ErrorStatus(503), Reset(), Hang()], ids=str)
async def test_standbys_are_tried_in_order_after_rule_targets(
    start_router, primary, secondary, fault
):
    router = await start_router(
        build_route("secondary, hosted", primary=1), policy={"timeout": "500ms"}
    )
    assert (await router.send_chat()).json["model"] == "primary-model"
    primary.inject_fault(fault, polls=True)
    assert (await router.send_chat()).json["model"] == "secondary-model"
    secondary.inject_fault(ErrorStatus(500))
    assert (await router.send_chat()).json["model"] == "gpt"


async def test_standby_serves_while_server_has_no_pod(start_router, primary):
    router = await start_router(build_route("absent, secondary", primary=1))
    await router.delete(build_backend_manifests("primary", primary)[0])
    assert (await router.send_chat()).json["model"] == "secondary-model"
    assert await router.get_metric(FALLBACKS, reason="unavailable") == 1


async def test_held_request_falls_back_after_hold_timeout(start_router):
    router = await start_router(
        with_annotations(build_backend_manifests("idle")[0], hold_timeout="300ms"),
        build_route("secondary", idle=1),
    )
    assert (await router.send_chat()).json["model"] == "secondary-model"
    assert await router.get_metric(FALLBACKS, reason="hold_timeout") == 1


async def test_target_with_weight_0_gets_no_request_even_as_standby(
    start_router, primary, secondary, hosted
):
    primary.inject_fault(ErrorStatus(500))
    router = await start_router(build_route("secondary, hosted", primary=1, secondary=0, hosted=0))
    assert await collect_statuses(router, 10) == [500] * 10
    assert secondary.requests == hosted.requests == []


async def test_4xx_is_relayed_without_fallback(start_router, primary, secondary):
    primary.inject_fault(ErrorStatus(400))
    router = await start_router(build_route("secondary", primary=1))
    assert (await collect_statuses(router, 5), secondary.requests) == ([400] * 5, [])


async def test_each_attempt_uses_model_and_credential_of_its_target(
    start_router, primary, secondary, hosted, engines, authority
):
    second = await engines.start(tls=create_server_context(authority), model="other")
    for engine in (hosted, primary, second):
        engine.inject_fault(ErrorStatus(500))
    declared = (
        build_provider_secret("other", "sk-other"),
        build_provider("second", second.url, "other"),
    )
    router = await start_router(*declared, build_route("primary, second, secondary", hosted=1))
    assert (await router.send_chat(headers={"Authorization": "Bearer mine"})).status == 200
    sent = [engine.requests[0] for engine in (hosted, primary, second, secondary)]
    assert [(r.json["model"], r.headers.getall("Authorization")) for r in sent] == [
        ("gpt", ["Bearer sk-hosted"]),
        ("primary-model", ["Bearer mine"]),
        ("demo", ["Bearer sk-other"]),
        ("secondary-model", ["Bearer mine"]),
    ]


async def test_adapter_request_never_falls_back_to_provider(start_router, primary, hosted):
    primary.inject_fault(ErrorStatus(500))
    router = await start_router(build_route("hosted", {"loraAdapters": ["sql"]}, primary=1))
    assert ((await router.send_chat("sql")).status, hosted.requests) == (500, [])


async def test_limits_are_charged_once(start_router, primary):
    primary.inject_fault(ErrorStatus(500))
    limit = {"rateLimit": {"inputTokensPerUnit": 1000, "unit": "month"}}
    router = await start_router(build_route("secondary", limit, primary=1))
    served = await router.post("/v1/completions", {"model": "demo", "prompt": "four" * 100})
    rejected = await router.post("/v1/completions", {"model": "demo", "prompt": "four" * 2000})
    assert (served.status, rejected.headers["x-ratelimit-remaining-tokens"]) == (200, "900")


async def test_request_for_stored_response_does_not_fall_back(start_router, primary, secondary):
    router = await start_router(build_route("secondary", primary=1))
    body = {"model": "demo", "input": "hi"}
    id = (await router.post("/v1/responses", body)).json["id"]
    primary.inject_fault(ErrorStatus(500))
    assert (await router.post("/v1/responses", body | {"previous_response_id": id})).status == 500
    assert ((await router.get(f"/v1/responses/{id}")).status, secondary.requests) == (500, [])


async def test_follow_up_goes_to_standby_that_stored_the_response(start_router, primary):
    router = await start_router(build_route("secondary", primary=1))
    body = {"model": "demo", "input": "hi"}
    primary.inject_fault(ErrorStatus(500), times=1)
    id = (await router.post("/v1/responses", body)).json["id"]
    response = await router.post("/v1/responses", body | {"previous_response_id": id})
    assert (response.status, response.json["model"]) == (200, "secondary-model")


@pytest.mark.parametrize("code", [500, 429])
async def test_retry_budget_bounds_attempts_when_all_targets_fail(
    start_router, primary, secondary, hosted, code
):
    for engine in (primary, secondary, hosted):
        engine.inject_fault(ErrorStatus(code))
    router = await start_router(build_route("hosted", primary=1, secondary=1))
    await collect_statuses(router, 200)  # Spends the initial credit.
    before = sum(len(engine.requests) for engine in (primary, secondary, hosted))
    assert await collect_statuses(router, 300) == [code] * 300
    assert (
        sum(len(engine.requests) for engine in (primary, secondary, hosted)) - before <= 300 * 1.3
    )


@pytest.mark.parametrize("failing", ["primary", "hosted"])
async def test_failing_target_is_reported_and_recovers(start_router, primary, hosted, failing):
    engine = {"primary": primary, "hosted": hosted}[failing]
    engine.inject_fault(ErrorStatus(500), polls=True)
    router = await start_router(
        build_route("secondary", **{failing: 1}), base_ejection_seconds=0.05
    )
    assert await collect_statuses(router, 5) == [200] * 5
    status = (await router.run_command("status")).output
    assert f"default/{failing} is failing" in status
    assert "HTTP 500" in status
    assert "standby" in (explained := (await router.run_command("explain", "demo")).output)
    assert f"default/{failing} is failing" in explained
    engine.clear_faults()

    async def has_recovered():
        return (await router.send_chat()).json["model"] == engine.options.model

    await wait_until(has_recovered)
    assert "is failing" not in (await router.run_command("status")).output


async def test_access_log_lists_each_attempt(start_router, primary):
    primary.inject_fault(ErrorStatus(500))
    router = await start_router(build_route("hosted", primary=1))
    await router.send_chat()
    [line] = await router.read_access_log()
    assert (line["backend_name"], line["upstream_attempts"]) == ("default/hosted", 2)
    assert [(a["backend"], a.get("pod"), a["result"]) for a in line["attempts"]] == [
        ("default/primary", "primary-0", "HTTP 500"),
        ("default/hosted", None, "answered"),
    ]


@pytest.mark.parametrize("code", [401, 402, 403])
async def test_provider_that_rejects_router_credential_is_skipped(start_router, hosted, code):
    hosted.inject_fault(ErrorStatus(code))
    router = await start_router(build_route("secondary", hosted=1))
    assert (await collect_statuses(router, 10), len(hosted.requests)) == ([200] * 10, 3)
    assert await router.get_metric(FALLBACKS, reason=str(code)) == 3


@pytest.mark.parametrize(("policy", "status"), [(None, 200), ({"retry": {"attempts": 0}}, 500)])
async def test_server_gets_remaining_retries_after_standby_fails(
    start_router, primary, secondary, policy, status
):
    primary.inject_fault(ErrorStatus(500), times=1)
    secondary.inject_fault(ErrorStatus(500))
    assert await collect_statuses(
        await start_router(build_route("secondary", primary=1), policy=policy), 1
    ) == [status]


async def test_adapter_request_goes_to_target_that_supports_the_path(routers, engines):
    sglang = await engines.start(flavor="sglang", adapters=("sql",))
    vllm = await engines.start(adapters=("sql",))
    router = await routers.start(
        *build_backend_manifests("sglang", sglang, inferenceEngine="SGLang"),
        *build_backend_manifests("vllm", vllm),
        build_model_route("demo", "sglang", "vllm", loraAdapters=["sql"]),
    )
    for _ in range(20):
        assert (await router.post("/v1/responses", {"model": "sql", "input": "a"})).status == 200
