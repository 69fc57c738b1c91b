"""The requests that an external provider receives, and the responses that clients get from it."""

import json
import logging

import anthropic
import pytest
import trustme

from testkit.engine import ErrorStatus, Hang, Reset, StreamError
from testkit.manifests import build_model_route, build_provider, build_provider_secret
from testkit.providers import create_server_context
from testkit.router import build_backend_manifests
from testkit.wait import wait_until

API_KEY = "sk-provider-credential"
PROVIDER_TARGET = {"externalModelProviderName": "hosted"}


def build_route(*targets, **spec):
    return build_model_route(
        "demo", rules=[{"targetModels": list(targets or [PROVIDER_TARGET])}], **spec
    )


@pytest.fixture
def start_router(routers, hosted):
    def start_router(*documents, **spec):
        manifest = build_provider("hosted", hosted.url, "key", model="gpt", **spec)
        return routers.start(
            build_provider_secret("key", f"{API_KEY}\n"), manifest, build_route(), *documents
        )

    return start_router


async def test_provider_gets_own_credential_and_only_allowed_headers(start_router, hosted):
    router = await start_router(headers={"OpenAI-Project": "p1", "Baggage": "fixed"})
    client_headers = {
        "Authorization": "Bearer mine",
        "x-api-key": "mine",
        "Cookie": "a=b",
        "X-Team": "x",
    }
    client_headers |= {"traceparent": "00-1-2-01", "baggage": "mine", "anthropic-beta": "x"}

    response = await router.send_chat(headers=client_headers | {"X-Request-Id": "r1"})

    (request,) = hosted.requests
    assert response.status == 200
    assert request.json["model"] == "gpt"
    assert sorted((name.lower(), value) for name, value in request.headers.items()) == [
        ("accept", "*/*"),
        ("authorization", f"Bearer {API_KEY}"),
        ("baggage", "fixed"),
        ("content-length", str(len(request.body))),
        ("content-type", "application/json"),
        ("host", hosted.address),
        ("openai-project", "p1"),
        ("traceparent", "00-1-2-01"),
        ("x-request-id", "r1"),
    ]


async def test_stream_is_relayed_counted_and_rate_limited(start_router, hosted):
    router = await start_router(build_route(rateLimit={"outputTokensPerUnit": 5, "unit": "day"}))

    response = await router.send_chat(stream=True, max_tokens=7)

    assert response.events[-1] == "[DONE]"
    assert not any(event.get("usage") for event in response.events[:-1])
    labels = {"backend_type": "external_provider", "upstream_model": "gpt", "token_type": "output"}
    assert await router.get_metric("kthena_router_tokens_total", **labels) == 7
    assert (await router.send_chat()).status == 429


async def test_anthropic_sdk_streams_through_anthropic_provider(start_router, hosted):
    router = await start_router(providerType="Anthropic")
    messages = [{"role": "user", "content": "Hi"}]

    async with (
        anthropic.AsyncAnthropic(base_url=router.url, api_key="mine") as client,
        client.messages.stream(model="demo", messages=messages, max_tokens=3) as stream,
    ):
        assert (await stream.get_final_message()).usage.output_tokens == 3

    assert hosted.requests[0].headers.getall("x-api-key") == [API_KEY]
    assert hosted.requests[0].headers["anthropic-version"]
    rejected = await router.send_chat()
    assert (rejected.status, rejected.error["code"]) == (400, "unsupported_path")


@pytest.mark.parametrize("fault", ["unknown authority", "another name"])
async def test_tls_is_verified_unless_insecure_skip_verify(routers, engines, authority, fault):
    certificate_args = (
        (trustme.CA(),) if fault == "unknown authority" else (authority, "other.example")
    )
    untrusted_engine = await engines.start(tls=create_server_context(*certificate_args))
    router = await routers.start(
        build_provider("hosted", untrusted_engine.url, insecureSkipVerify=True), build_route()
    )
    assert (await router.send_chat()).status == 200

    await router.apply(build_provider("hosted", untrusted_engine.url))
    response = await router.send_chat()

    assert response.status == 502
    assert "TLS" in response.error["message"]
    assert len(untrusted_engine.requests) == 1


@pytest.mark.parametrize("status", [401, 429, 500])
async def test_error_response_is_relayed_without_retry_and_credential_is_redacted(
    start_router, hosted, status, caplog
):
    caplog.set_level(logging.DEBUG)
    router = await start_router()
    headers = {"X-Seen": API_KEY, "Retry-After": "7", "Set-Cookie": "a=b", "Location": hosted.url}
    hosted.inject_fault(ErrorStatus(status, f"Incorrect API key: {API_KEY}", headers))

    response = await router.post("/v1/completions", {"model": "demo"}, allow_redirects=False)

    assert (response.status, response.headers["Retry-After"]) == (status, "7")
    assert response.error["message"] == "Incorrect API key: [redacted]"
    assert "Set-Cookie" not in response.headers
    assert len(hosted.requests) == 1
    assert (await router.read_access_log())[0]["error"]["type"] == "upstream_response"
    assert API_KEY not in repr(
        (response, await router.read_access_log(), await router.get_samples(), caplog.text)
    )


async def test_credential_is_redacted_in_mid_stream_error(start_router, engines, authority):
    slow = await engines.start(tls=create_server_context(authority), step=0.02)
    slow.inject_fault(StreamError(401, after_events=5, message=f"Revoked: {API_KEY}"))
    response = await (await start_router(build_provider("hosted", slow.url, "key"))).send_chat(
        stream=True
    )
    assert response.events[-2]["error"]["message"] == "Revoked: [redacted]"


async def test_provider_account_details_are_dropped_and_its_request_id_is_logged(
    start_router, hosted
):
    router = await start_router()
    account = {"OpenAI-Organization": "org-acme", "Anthropic-Organization-Id": "0b5c", "X-New": "?"}
    message = "Rate limit reached in organization org-A1b2C3d4E5f6G7h8I9j0K1l2 on tokens"
    hosted.inject_fault(ErrorStatus(400, message, account | {"X-Request-Id": "req_1"}))

    response = await router.send_chat()

    assert not any(name in response.headers for name in account)
    assert response.error["message"] == "Rate limit reached in organization [redacted] on tokens"
    assert (await router.read_access_log())[0]["upstream_request_id"] == "req_1"


async def test_provider_on_loopback_is_not_reached_from_a_cluster(routers, hosted, caplog):
    documents = build_route(), build_provider("hosted", hosted.url)
    router = await routers.start(*documents, allow_local_endpoints=False)

    response = await router.send_chat()

    assert (response.status, hosted.requests) == (502, [])
    for text in (
        response.error["message"],
        caplog.text,
        (await router.run_command("status")).output,
    ):
        assert "--allow-local-endpoints" in text


async def test_route_rate_limit_headers_replace_provider_headers(start_router, hosted):
    router = await start_router(build_route(rateLimit={"inputTokensPerUnit": 500}))
    hosted.inject_fault(ErrorStatus(429, headers={"X-RateLimit-Limit-Tokens": "9"}))

    assert (await router.send_chat()).headers.getall("x-ratelimit-limit-tokens") == ["500"]


async def test_rotated_or_deleted_credential_takes_effect_immediately(start_router, hosted):
    router = await start_router()

    await router.apply(secret := build_provider_secret("key", "sk-rotated"))
    await router.send_chat()
    await router.delete(secret)
    unready = await router.send_chat()
    await router.delete(build_provider("hosted"))
    missing = await router.send_chat()

    assert [r.headers["Authorization"] for r in hosted.requests] == ["Bearer sk-rotated"]
    assert (unready.status, unready.error["code"]) == (503, "provider_not_ready")
    assert (missing.status, missing.error["code"]) == (503, "backend_not_found")


async def test_provider_gets_weighted_share_and_all_traffic_without_pods(
    start_router, engines, hosted
):
    local = await engines.start()
    pod, server, _ = build_backend_manifests("demo", local)
    router = await start_router(
        pod, server, build_route({"modelServerName": "demo"}, PROVIDER_TARGET)
    )

    async def have_both_served():
        assert (await router.send_chat()).status == 200
        return local.requests and hosted.requests

    await wait_until(have_both_served)
    for _ in range(20):  # Only the pods serve this path.
        assert (await router.post("/v1/embeddings", {"model": "demo", "input": "a"})).status == 200

    await router.delete(pod)
    assert {(await router.send_chat()).status for _ in range(20)} == {200}

    await router.apply(pod)
    await router.delete(build_provider_secret("key", ""))
    assert {(await router.send_chat()).status for _ in range(20)} == {200}


async def test_interrupted_stream_ends_with_error_and_unreachable_provider_returns_502(
    start_router, hosted
):
    router = await start_router()
    hosted.inject_fault(Reset(after_events=2))
    assert (await router.send_chat(stream=True)).events[-1]["error"]["code"] == "stream_interrupted"

    await hosted.kill()
    assert (await router.send_chat()).status == 502
    assert (
        await router.get_metric("kthena_router_requests_total", error_type="upstream_transport")
        == 1
    )


async def test_client_disconnect_closes_provider_stream(start_router, hosted):
    router = await start_router()
    hosted.inject_fault(Hang(after_events=2))

    (await router.open_stream()).close()

    await wait_until(lambda: hosted.requests[0].cancelled)
    await router.wait_until_idle()


async def test_stored_response_is_fetched_from_provider_that_created_it(start_router, hosted):
    router = await start_router()
    created = await router.post("/v1/responses", {"model": "demo", "input": "Hi"})

    fetched = await router.get(f"/v1/responses/{created.json['id']}")

    assert fetched.json["id"] == created.json["id"]
    assert hosted.requests[-1].headers["Authorization"] == f"Bearer {API_KEY}"


async def test_providers_and_secrets_load_from_manifest_files(routers, hosted, tmp_path):
    manifests = tmp_path / "hosted.json"
    others = [build_provider("hosted", hosted.url, "key", model="gpt"), build_route()]
    manifests.write_text(json.dumps([build_provider_secret("key", API_KEY), *others]))
    router = await routers.spawn("serve", "--manifests", manifests)

    async def is_key_sent(key):
        assert (await router.send_chat()).status == 200
        return hosted.requests[-1].headers["Authorization"] == f"Bearer {key}"

    assert await is_key_sent(API_KEY)
    plain = build_provider_secret("key", "") | {"stringData": {"token": f"{API_KEY}-2"}}
    manifests.write_text(json.dumps([plain, *others]))
    await wait_until(lambda: is_key_sent(f"{API_KEY}-2"))
    assert API_KEY not in router.stdout + router.stderr


async def test_debug_port_shows_provider_without_credential(start_router):
    router = await start_router()
    requests = [
        router.session.get(f"{router.debug_url}/debug/status"),
        router.session.post(f"{router.debug_url}/debug/explain", json={"model": "demo"}),
    ]

    for request in requests:
        async with request as response:
            page = await response.text()
        assert "hosted" in page
        assert API_KEY not in page
