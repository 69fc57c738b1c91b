"""The trust boundary between clients and engines: paths, fields, headers and caches."""

import json

import aiohttp
import pytest
from yarl import URL

from testkit.disaggregated import deploy_disaggregated
from testkit.engine import ErrorStatus
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.tenants import build_auth_config, get_auth_headers
from testkit.wire import build_sized_response, build_write_script, run_scripted_engine

PROMPT = "A prompt that two tenants both send. " * 100
AUDIO = "/v1/audio/transcriptions"
PART = {"type": "image_url", "image_url": {"url": "data:,x"}, "uuid": "1"}


@pytest.fixture
async def engine(engines):
    return await engines.start()


@pytest.fixture
def config(tmp_path):
    return build_auth_config(
        tmp_path, a={}, b={}, high={"priority": "high"}, low={"priority": "low"}
    )


def build_form(**fields):
    form = aiohttp.FormData({"model": "demo", **fields})
    form.add_field("file", b"RIFF", filename="a.wav")
    return form


async def get_cached_tokens(router, tenant, **fields):
    response = await router.send_chat(content=PROMPT, headers=get_auth_headers(tenant), **fields)
    return response.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_unlisted_path_names_the_flag_in_response_log_and_status(routers, engine, caplog):
    router = await routers.start(*build_backend_manifests("demo", engine))
    response = await router.post("/v1/custom", build_chat_body())
    assert (response.status, engine.requests) == (404, [])
    for text in (
        response.error["message"],
        caplog.text,
        (await router.run_command("status")).output,
    ):
        assert "--extra-paths" in text


async def test_extra_paths_are_forwarded(routers, engine):
    router = await routers.start(
        *build_backend_manifests("demo", engine), extra_paths=("/generate", "/v1/x/*")
    )
    for path in ("/generate", "/v1/x/y", "/generate/more", "/v1/xy", "/v1/x/%2e%2e/sleep"):
        url = URL(router.url + path, encoded=True)
        async with router.session.post(url, json=build_chat_body()) as response:
            await response.read()
    assert [request.path for request in engine.requests] == ["/generate", "/v1/x/y"]


@pytest.mark.parametrize("suffix", ["/", "//", "%2F"])
async def test_trailing_slash_is_served(routers, engine, suffix):
    router = await routers.start(*build_backend_manifests("demo", engine))
    url = URL(f"{router.url}{CHAT}{suffix}?a=%20b", encoded=True)
    async with router.session.post(url, json=build_chat_body()) as response:
        assert response.status == 200
    assert engine.requests[0].path == f"{CHAT}?a=%20b"


@pytest.mark.parametrize(("status", "expected_status"), [(307, 502), (302, 502), (400, 400)])
async def test_pod_location_is_never_relayed(routers, engine, status, expected_status):
    engine.inject_fault(
        ErrorStatus(status, headers={"Location": engine.url, "Content-Location": engine.url})
    )
    router = await routers.start(*build_backend_manifests("demo", engine))
    response = await router.post(CHAT, build_chat_body(), allow_redirects=False)
    assert (response.status, len(engine.requests)) == (expected_status, 1)
    assert engine.address not in f"{response.headers} {response.body}"


@pytest.mark.parametrize("flow", ["lmcache", "sglang"])
async def test_client_transfer_fields_reach_neither_pod_of_a_pair(routers, engines, flow):
    pair = await deploy_disaggregated(engines, routers, flow)
    response = await pair.router.send_chat(
        headers={"X-Override-Later-Addition": "attacker", "X-Prefiller-Host-Port": "attacker:1"},
        kv_transfer_params={"remote_host": "attacker"},
        bootstrap_host="attacker",
        rid="attacker",
    )
    assert response.status == 200
    for request in (*pair.prefill.requests, *pair.decode.requests):
        assert "attacker" not in f"{request.body} {request.headers}"


async def test_extra_fields_are_forwarded_and_named_in_status(routers, engine):
    router = await routers.start(
        *build_backend_manifests("demo", engine), extra_fields=("rid", "x-custom-labels")
    )
    headers = {"X-Custom-Labels": "{}", "X-Data-Parallel-Rank": "0"}
    await router.send_chat(rid="7", routed_dp_rank=0, headers=headers)
    [request] = engine.requests
    assert (request.json["rid"], request.headers["X-Custom-Labels"]) == ("7", "{}")
    status = " ".join((await router.run_command("status")).output.split())
    assert "add routed_dp_rank to --extra-fields" in status
    assert "add x-data-parallel-rank to --extra-fields" in status


@pytest.mark.parametrize(
    ("field", "value", "status"),
    [
        ("vllm_xargs", {"kv_transfer_params": ""}, 400),
        ("custom_params", {"supernode_peer": "attacker"}, 400),
        ("vllm_xargs", {"my_option": 1}, 200),
    ],
)
async def test_reserved_name_inside_an_options_field_is_rejected(
    routers, engine, field, value, status
):
    router = await routers.start(*build_backend_manifests("demo", engine))
    assert (await router.send_chat(**{field: value})).status == status


@pytest.mark.parametrize("fields", [{"request_id": "7"}, {"vllm_xargs": '{"session_id": "7"}'}])
async def test_reserved_field_in_a_form_is_rejected(routers, engine, fields):
    router = await routers.start(*build_backend_manifests("demo", engine))
    assert (await router.post(AUDIO, data=build_form(**fields))).status == 400
    assert not engine.requests


async def test_audio_requests_never_share_an_engine_side_id(routers, engine):
    router = await routers.start(*build_backend_manifests("demo", engine))
    for _ in range(2):
        response = await router.post(AUDIO, data=build_form(), headers={"X-Request-Id": "same"})
        assert response.headers["X-Request-Id"] == "same"
    first, second = (request.headers["X-Request-Id"] for request in engine.requests)
    assert (first != second, first[:4]) == (True, "same")


@pytest.mark.parametrize(
    ("flavor", "tenant", "requested", "expected_field", "expected_header"),
    [
        ("vllm", "low", -1000, 100, "100"),
        ("vllm", "low", "-1000", 100, "100"),
        ("vllm", "low", None, None, "100"),
        ("vllm", "a", -1, 0, "0"),
        ("vllm", "a", 7, 7, "7"),
        ("vllm", "a", None, None, None),
        ("vllm", "high", -1000, -100, "-100"),
        ("sglang", "low", 1000, None, None),
        ("sglang", "high", 1000, 100, None),
        ("sglang", "high", None, 100, None),
    ],
)
async def test_engine_priority_follows_the_class(
    routers, engines, config, flavor, tenant, requested, expected_field, expected_header
):
    engine = await engines.start(flavor=flavor)
    kind = "SGLang" if flavor == "sglang" else "vLLM"
    router = await routers.start(
        *build_backend_manifests("demo", engine, inferenceEngine=kind), config=config
    )
    fields = {} if requested is None else {"priority": requested}
    await router.send_chat(
        headers=get_auth_headers(tenant) | {"X-Vllm-Priority": "-1000"}, **fields
    )
    [request] = engine.requests
    assert request.json.get("priority") == expected_field
    assert request.headers.get("X-Vllm-Priority") == expected_header


async def test_tenants_do_not_share_a_prefix_cache(routers, engine, config):
    router = await routers.start(*build_backend_manifests("demo", engine), config=config)
    assert [bool(await get_cached_tokens(router, t)) for t in "aabb"] == [False, True, False, True]
    salt_of_a = engine.requests[0].json["cache_salt"]
    assert not await get_cached_tokens(router, "low", cache_salt=salt_of_a)
    assert not await get_cached_tokens(router, "a", cache_salt="end user")
    assert await get_cached_tokens(router, "a", cache_salt="end user")
    other_replica = await routers.start(*build_backend_manifests("demo", engine), config=config)
    assert await get_cached_tokens(other_replica, "a")


async def test_operator_can_share_the_prefix_cache(routers, engine, config):
    router = await routers.start(
        *build_backend_manifests("demo", engine), config=config, share_prefix_cache=True
    )
    assert [bool(await get_cached_tokens(router, tenant)) for tenant in "ab"] == [False, True]


async def test_engine_that_rejects_the_salt_names_the_flag(routers, engine, config, caplog):
    engine.inject_fault(ErrorStatus(422, "Unexpected fields in the request: {'cache_salt'}"))
    router = await routers.start(*build_backend_manifests("demo", engine), config=config)
    assert (await router.send_chat(headers=get_auth_headers("a"))).status == 422
    assert "--share-prefix-cache" in caplog.text
    assert "--share-prefix-cache" in (await router.run_command("status")).output


@pytest.mark.parametrize("padding", [0, 2 << 20], ids=["decoded", "too large to decode"])
async def test_media_uuid_is_rejected_but_a_tool_input_may_have_one(
    routers, engine, config, padding
):
    router = await routers.start(*build_backend_manifests("demo", engine), config=config)
    text, headers = {"type": "text", "text": "a " * padding}, get_auth_headers("a")
    image = {"type": "image_url", "image_url": None, "uuid": "1"}
    response = await router.send_chat(content=[text, image], headers=headers)
    assert (response.status, "uuid" in response.error["message"]) == (400, True)
    tool_use = {"type": "tool_use", "input": {"uuid": "1"}}
    assert (await router.send_chat(content=[text, tool_use], headers=headers)).status == 200


@pytest.mark.parametrize("spelling", ['"uuid"', r'"uu\u0069d"'])
@pytest.mark.parametrize(
    ("path", "fields", "expected_status"),
    [
        ("/v1/score", {"text_1": {"content": [PART]}}, 400),
        ("/v1/score", {"text_2": {"content": [PART]}}, 400),
        ("/v1/score", {"items": [1, {"content": [PART]}]}, 400),
        ("/v1/score", {"documents": {"content": [PART], "file": None}}, 400),
        ("/v1/responses", {"input": [{"output": [PART], "source": None}]}, 400),
        ("/v2/embed", {"inputs": [{"content": [PART]}]}, 400),
        (CHAT, {"future_field": {"parts": [PART]}}, 400),
        (CHAT, {"messages": [{"role": "user", "content": "Hi", "future_field": [PART]}]}, 400),
        (CHAT, {"messages": [{"role": "user", "content": "Hi", "uuid": "1"}]}, 200),
        (CHAT, {"tools": [{"function": {"parameters": {"default": {"content": [PART]}}}}]}, 200),
        (CHAT, {"guided_json": {"properties": {"uuid": {}, "image_url": {}}}}, 200),
        (CHAT, {"messages": [{"content": [{"type": "tool_use", "input": PART}]}]}, 200),
        (CHAT, {"messages": [{"tool_calls": [{"function": {"arguments": PART}}]}]}, 200),
    ],
)
async def test_media_uuid_is_rejected_in_any_field_except_schemas_and_arguments(
    routers, config, path, fields, expected_status, spelling
):
    data = json.dumps({"model": "demo"} | fields).replace('"uuid"', spelling).encode()
    headers = get_auth_headers("a") | {"Content-Type": "application/json"}
    async with run_scripted_engine(
        build_write_script(build_sized_response(b'{"data":[]}'))
    ) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine), config=config)
        response = await router.post(path, data=data, headers=headers)
    assert (response.status, bool(engine.request_heads)) == (
        expected_status,
        expected_status == 200,
    )


@pytest.mark.parametrize(
    ("value", "expected_header"),
    [("1e400", "100"), ("-1e400", "100"), ('"nan"', "100"), ("1e300", str(2**31 - 1))],
)
async def test_out_of_range_priority_is_ignored_or_clamped(
    routers, engine, config, value, expected_header
):
    router = await routers.start(*build_backend_manifests("demo", engine), config=config)
    data = f'{json.dumps(build_chat_body())[:-1]},"priority":{value}}}'.encode()
    headers = get_auth_headers("low") | {"Content-Type": "application/json"}
    assert (await router.post(CHAT, data=data, headers=headers)).status == 200
    assert engine.requests[0].headers["X-Vllm-Priority"] == expected_header
