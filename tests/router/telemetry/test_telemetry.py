"""Metrics and the access log keep Kthena's names, and bound all client-supplied values."""

import re

import pytest

from router.cli.runtime import RouterRuntime
from router.settings import Settings
from testkit.engine import ErrorStatus, Hang
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wait import wait_until

INJECTION_TEXT = 'a" b=c\n[forged] \\ \u2028 \ud800'
DESTINATION = {
    "model_route": "default/demo",
    "backend_type": "model_server",
    "backend_name": "default/demo",
    "upstream_model": "real",
}


@pytest.fixture
async def engine(engines):
    return await engines.start(model="real")


@pytest.fixture
async def router(routers, engine):
    return await routers.start(*build_backend_manifests("demo", engine, model="real"))


async def test_request_is_counted_under_kthena_labels(router):
    await router.send_chat(stream=True, max_tokens=5)
    samples = {sample.name: sample for sample in await router.get_samples()}
    common = {"model": "demo", "path": CHAT, "status_code": "200", **DESTINATION}
    requests = samples["kthena_router_requests_total"]
    assert (requests.labels, requests.value) == (common | {"error_type": "successful_request"}, 1)
    assert samples["kthena_router_request_duration_seconds_count"].labels == common
    assert await router.get_metric("kthena_router_request_duration_seconds_bucket", le="60") == 1
    assert samples["inferlane_time_to_first_token_seconds_count"].value == 1
    assert samples["inferlane_inter_token_latency_seconds_count"].value == 1


async def test_open_stream_is_counted_in_gauges(router, engine):
    engine.inject_fault(Hang(after_events=2))
    async with router.open_stream():
        assert await router.get_metric("kthena_router_active_requests") == 1
        assert (
            await router.get_metric("kthena_router_active_downstream_requests", model="demo") == 1
        )
        upstream = {"model_server": "default/demo", **DESTINATION}
        assert await router.get_metric("kthena_router_active_upstream_requests", **upstream) == 1
    await router.wait_until_idle()


async def test_clients_cannot_add_series(router):
    for number in range(5):
        await router.post(f"/v1/path-{number}", build_chat_body(f"model-{number}"))
    samples = [s for s in await router.get_samples() if s.name == "kthena_router_requests_total"]
    assert [(s.labels["model"], s.labels["path"], s.value) for s in samples] == [
        ("unknown", "other", 5)
    ]


async def test_model_name_is_escaped_in_label(routers, engine):
    *backend, route = build_backend_manifests("demo", engine, model="real")
    name = route["spec"]["modelName"] = INJECTION_TEXT[:-1]
    router = await routers.start(*backend, route)
    await router.send_chat(name)
    assert (
        await router.get_metric("kthena_router_requests_total", model=name, status_code="200") == 1
    )


async def test_deleted_routes_series_are_removed_after_one_scrape(router, engine):
    await router.send_chat()
    await router.delete(*build_backend_manifests("demo", engine))
    assert await router.get_metric("kthena_router_requests_total") == 1
    assert not [sample for sample in await router.get_samples() if "demo" in str(sample.labels)]


async def test_event_loop_lag_is_sampled(router):
    assert await wait_until(lambda: router.get_metric("inferlane_event_loop_lag_seconds_count"))


async def test_json_log_has_kthena_fields_and_no_prompt_or_credential(router, engine):
    engine.inject_fault(ErrorStatus(503), times=1)
    headers = {"Authorization": "Bearer s3cret", "X-Request-Id": "abc"}
    response = await router.post(
        CHAT + "?key=s3cret", build_chat_body(content="s3cret"), headers=headers
    )
    [entry] = await router.read_access_log()
    assert "s3cret" not in str(entry)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", entry.pop("timestamp"))
    stages = ("request", "upstream", "response")
    assert entry.pop("duration_total") >= sum(entry.pop(f"duration_{s}_processing") for s in stages)
    assert [(a["backend"], a["pod"], a["result"]) for a in entry.pop("attempts")] == [
        ("default/demo", "demo-0", "HTTP 503"),
        ("default/demo", "demo-0", "answered"),
    ]
    assert entry == {
        "method": "POST",
        "path": CHAT,
        "protocol": "HTTP/1.1",
        "status_code": 200,
        "model_name": "demo",
        "model_server": "default/demo",
        "selected_pod": "demo-0",
        "request_id": "abc",
        "upstream_status_code": 200,
        "upstream_attempts": 2,
        "input_tokens": response.json["usage"]["prompt_tokens"],
        "output_tokens": response.json["usage"]["completion_tokens"],
        "queued_ms": 0,
        "cached_tokens": 0,
        **DESTINATION,
    }


async def test_text_log_escapes_client_input_to_one_line_per_request(routers, engine):
    text = {"ACCESS_LOG_FORMAT": "text"}
    router = await routers.start(
        *build_backend_manifests("demo", engine, model="real"), environment=text
    )
    response = await router.send_chat(max_tokens=3)
    assert (await router.post("/v1/a%0Ab%22%20c", build_chat_body(INJECTION_TEXT))).status == 404
    normal_line, injected_line = await router.read_access_log_lines(2)
    assert re.fullmatch(
        r'\[\S+Z\] "POST /v1/chat/completions HTTP/1.1" 200 model_name=demo'
        r" model_route=default/demo model_server=default/demo selected_pod=demo-0"
        rf" request_id={response.headers['X-Request-Id']}"
        r" .* upstream_attempts=1 queued=0ms cached=0 tokens=\d+/3 timings=\d+ms\(\d+\+\d+\+\d+\)",
        normal_line,
    )
    assert injected_line.isascii()
    assert r'"POST /v1/a\nb\"%20c HTTP/1.1" 404 error=route_not_found:"' in injected_line


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ACCESS_LOG_FORMAT", "xml"),
        ("ACCESS_LOG_ENABLED", "maybe"),
        ("ACCESS_LOG_OUTPUT", "/no/such/directory/log"),
        ("DRAIN_TIMEOUT", "300"),
    ],
)
async def test_invalid_variable_is_named_in_error(variable, value):
    with pytest.raises(ValueError, match=f"^{variable}: .*{value}"):
        RouterRuntime(Settings(environment={variable: value}))
