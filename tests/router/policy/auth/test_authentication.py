"""End-to-end tests of authentication."""

import asyncio
import json
import os

import anthropic
import openai
import pytest
from aiohttp import web

from testkit.issuer import Issuer
from testkit.manifests import build_model_route
from testkit.router import build_backend_manifests, build_chat_body
from testkit.valkey import Valkey
from testkit.wait import wait_until

KEYS = [
    {"tenant": "search", "key": "sk-search"},
    {"tenant": "intern", "key": "sk-intern", "models": ["demo", "retired"]},
]


def build_bearer_headers(credential):
    return {"Authorization": f"Bearer {credential}"}


@pytest.fixture
def key_file(tmp_path):
    path = tmp_path / "keys.yaml"
    path.write_text(json.dumps({"keys": KEYS}))
    return path


@pytest.fixture
def config(tmp_path, key_file):
    path = tmp_path / "config.yaml"
    path.write_text("auth: {apiKeysFile: keys.yaml}")
    return path


@pytest.fixture
async def engine(engines):
    return await engines.start()


@pytest.fixture
async def router(routers, engine, config):
    return await routers.start(
        *build_backend_manifests("demo", engine), build_model_route("big", "demo"), config=config
    )


async def has_status(router, credential, status):
    return (await router.send_chat(headers=build_bearer_headers(credential))).status == status


async def wait_until_reload_rejected(router, source):
    await wait_until(lambda: router.get_metric("inferlane_file_stale", source=source))


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/chat/completions"),
        ("POST", "/v1/messages"),
        ("POST", "/v1/anything"),
        ("POST", "/generate"),
        ("GET", "/v1/models"),
        ("GET", "/v1/models/demo"),
        ("DELETE", "/v1/responses/resp_1"),
    ],
)
async def test_every_path_requires_a_credential(router, engine, method, path):
    for headers in (
        {},
        build_bearer_headers("sk-wrong"),
        build_bearer_headers(""),
        {"Authorization": "Basic sk-search"},
    ):
        response = await router.request(method, path, json=build_chat_body(), headers=headers)

        assert (response.status, response.error["type"]) == (401, "authentication_error")
        assert response.headers["WWW-Authenticate"] == "Bearer"
    assert not engine.requests
    assert (await router.get("/readyz")).status == 200


async def test_both_credential_headers_are_accepted_and_never_forwarded_or_logged(router, engine):
    sent = [
        {"Authorization": "bEARER  sk-search"},
        {"x-api-key": "sk-search"},
        {"x-api-key": "sk-search", **build_bearer_headers("sk-placeholder")},
    ]
    for headers in sent:
        assert (await router.send_chat(headers=headers)).status == 200

    assert not any("sk-" in str(request.headers) for request in engine.requests)
    assert [entry["tenant"] for entry in await router.read_access_log(3)] == ["search"] * 3
    assert "sk-" not in "".join(await router.read_access_log_lines(3))


async def test_engine_key_is_sent_only_for_authenticated_clients(routers, engines, config):
    engine = await engines.start(api_key="engine-key")
    documents, environment = (
        build_backend_manifests("demo", engine),
        {"ENGINE_API_KEY": "engine-key"},
    )
    authenticating = await routers.start(*documents, config=config, environment=environment)
    unauthenticated = await routers.start(*documents, environment=environment)

    assert await has_status(authenticating, "sk-search", 200)
    assert (await unauthenticated.send_chat()).status == 401
    assert await has_status(unauthenticated, "engine-key", 200)


async def test_official_sdks_authenticate_and_raise_on_rejection(router):
    message = {"model": "demo", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="sk-intern") as client:
        assert (await client.chat.completions.create(**message)).choices
        with pytest.raises(openai.PermissionDeniedError):
            await client.chat.completions.create(**message | {"model": "big"})
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key="sk-intern") as client:
        assert (await client.messages.create(**message)).content
        with pytest.raises(anthropic.AuthenticationError):
            await client.with_options(api_key="sk-wrong").messages.create(**message)


@pytest.mark.parametrize("expect", [b"", b"Expect: 100-continue\r\n"])
async def test_request_is_rejected_before_its_body_arrives(router, expect):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.port)
    writer.write(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n%b\r\n" % expect
    )

    assert (await reader.readline()).startswith(b"HTTP/1.1 401")
    writer.close()


async def test_key_lists_and_uses_only_allowed_models(router):
    async def list_models(key):
        response = await router.get("/v1/models", headers=build_bearer_headers(key))
        return [model["id"] for model in response.json["data"]]

    intern = build_bearer_headers("sk-intern")
    assert await list_models("sk-search") == ["big", "demo"]
    assert await list_models("sk-intern") == ["demo"]
    assert (await router.get("/v1/models/big", headers=intern)).status == 404
    statuses = [(await router.send_chat(name, headers=intern)).status for name in ("big", "absent")]
    assert statuses == [403, 403]


async def test_duplicate_model_field_cannot_bypass_allowlist(router, engine):
    body = b'{"model": "big", "prompt": "Hi", "mod\\u0065l": "demo"}'
    headers = build_bearer_headers("sk-intern") | {"Content-Type": "application/json"}

    await router.post("/v1/completions", data=body, headers=headers)

    assert [request.json["model"] for request in engine.requests] == ["demo"]


async def test_lora_path_must_be_in_allowlist(router):
    async def get_status(key, adapter):
        return (await router.send_chat(headers=build_bearer_headers(key), lora_path=adapter)).status

    assert [await get_status("sk-intern", name) for name in ("big", ["retired", "big"])] == [
        403,
        403,
    ]
    assert [await get_status("sk-intern", name) for name in ("retired", None)] == [200, 200]
    assert await get_status("sk-search", "big") == 200
    assert (
        await router.send_chat(headers=build_bearer_headers("sk-intern"), lora_id="0a")
    ).status == 403


async def create_response(router, key, **fields):
    body = {"model": "demo", "input": "Hi", **fields}
    return await router.post("/v1/responses", body, headers=build_bearer_headers(key))


async def test_stored_response_is_hidden_from_other_tenants_on_every_replica(
    routers, engine, config, tmp_path
):
    with Valkey(tmp_path) as valkey:
        creator, peer, unshared = [
            await routers.start(
                *build_backend_manifests("demo", engine), config=config, environment=environment
            )
            for environment in (valkey.env, valkey.env, {})
        ]
        response_id = (await create_response(creator, "sk-search")).json["id"]
        path = f"/v1/responses/{response_id}"

        async def can_owner_read():
            return (await peer.get(path, headers=build_bearer_headers("sk-search"))).status == 200

        await wait_until(can_owner_read)
        sent, intern = len(engine.requests), build_bearer_headers("sk-intern")
        for router in (creator, peer, unshared):
            attempts = await asyncio.gather(
                router.get(path, headers=intern),
                router.request("DELETE", path, headers=intern),
                router.post(f"{path}/cancel", headers=intern),
                create_response(router, "sk-intern", previous_response_id=response_id),
                create_response(router, "sk-intern", request_id=response_id),
            )
            assert [response.status for response in attempts] == [404, 404, 404, 404, 400]
        assert len(engine.requests) == sent


async def test_stored_response_requires_access_to_its_model(router, key_file):
    response_id = (await create_response(router, "sk-search")).json["id"]

    key_file.write_text("keys: [{tenant: search, key: sk-narrow, models: [big]}]")
    await wait_until(lambda: has_status(router, "sk-narrow", 403))

    response = await router.get(
        f"/v1/responses/{response_id}", headers=build_bearer_headers("sk-narrow")
    )
    assert response.status == 403


async def test_keys_reload_from_mounted_secret_and_survive_invalid_edit(router, key_file, tmp_path):
    (tmp_path / "next.yaml").write_text("keys: [{tenant: search, key: sk-new}]")
    (tmp_path / "link").symlink_to("next.yaml")
    os.replace(tmp_path / "link", key_file)
    await wait_until(lambda: has_status(router, "sk-new", 200))
    assert await has_status(router, "sk-search", 401)

    key_file.write_text("keys: [{key: sk-search}]")
    await wait_until_reload_rejected(router, "API keys")
    assert await has_status(router, "sk-new", 200)
    assert await has_status(router, "sk-search", 401)


@pytest.mark.parametrize(
    "edit", ["auth: [", "{}", "auth: {issuer: a}", "auth: {apiKeysFile: absent.yaml}"]
)
async def test_config_reload_cannot_disable_authentication(router, config, edit):
    config.write_text(edit)
    await wait_until_reload_rejected(router, "config")

    assert (await router.send_chat()).status == 401
    assert await has_status(router, "sk-search", 200)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"issuer": "a"}, "auth.jwksUri: is required"),
        ({"jwksUri": "https://127.0.0.1/keys"}, "auth.issuer: is required"),
        ({"issuer": "a", "jwksUri": "keys.json"}, "must be an https://"),
        ({"issuer": "a", "jwksURI": "https://127.0.0.1/keys"}, "unknown field"),
        ({"apiKeysFile": ""}, "auth.apiKeysFile"),
        ({"apiKeysFile": None}, "apiKeysFile is blank"),
        ({"jwksUri": None}, "jwksUri is blank"),
        ({"audiences": None}, "audiences is blank"),
        ({"claims": {"models": None}}, "auth.claims: models is blank"),
        ({"apiKeysFile": "absent.yaml"}, "auth.apiKeysFile: .*No such file"),
    ],
)
async def test_malformed_auth_section_fails_startup_with_cause(routers, section, cause):
    with pytest.raises(ValueError, match=cause):
        await routers.start(config={"auth": section})


async def test_tokens_work_with_api_keys_and_after_key_rotation(routers, engine, key_file):
    async with Issuer() as issuer:
        section = issuer.config | {"apiKeysFile": str(key_file)}
        router = await routers.start(
            *build_backend_manifests("demo", engine), config={"auth": section}
        )

        assert await has_status(router, "sk-search", 200)
        assert await has_status(router, old := issuer.create_token(), 200)
        for invalid_claims in ({"exp": 1}, {"iss": "other"}, {"aud": "other"}):
            assert await has_status(router, issuer.create_token(**invalid_claims), 401)
        issuer.rotate_key("second")
        assert await has_status(router, issuer.create_token(), 200)
        assert await has_status(router, old, 401)
        assert await router.get_metric("inferlane_jwks_fetches_total", result="success") == 2
    assert not any("Authorization" in request.headers for request in engine.requests)


async def test_reload_can_enable_tokens_and_change_issuer(routers, engine, config):
    config.write_text("{}")
    router = await routers.start(*build_backend_manifests("demo", engine), config=config)
    async with Issuer() as first, Issuer() as second:
        config.write_text(json.dumps({"auth": first.config}))
        await wait_until(lambda: has_status(router, "nobody", 401))
        token = first.create_token()
        assert await has_status(router, token, 200)

        config.write_text(json.dumps({"auth": second.config}))
        await wait_until(lambda: has_status(router, token, 401))
        assert await has_status(router, second.create_token(), 200)


async def test_config_applies_once_its_missing_key_file_appears(routers, engine, config, key_file):
    config.write_text("{}")
    router = await routers.start(*build_backend_manifests("demo", engine), config=config)
    config.write_text("auth: {apiKeysFile: late.yaml}")
    await wait_until_reload_rejected(router, "config")

    key_file.rename(key_file.with_name("late.yaml"))

    await wait_until(lambda: has_status(router, "nobody", 401))
    assert await has_status(router, "sk-search", 200)


async def test_only_api_keys_are_accepted_while_issuer_is_down_at_startup(
    routers, engine, key_file
):
    async with Issuer() as issuer:
        issuer.build_response = lambda: web.Response(status=500)
        section = issuer.config | {"apiKeysFile": str(key_file)}
        router = await routers.start(
            *build_backend_manifests("demo", engine), config={"auth": section}
        )
        token = build_bearer_headers(issuer.create_token())
        response = await router.send_chat(headers=token)

        assert (response.status, response.error["code"]) == (503, "jwks_unavailable")
        assert not engine.requests
        assert (await router.send_chat(headers=token | {"x-api-key": "sk-search"})).status == 200


async def test_token_in_jwks_uri_is_not_logged(routers, caplog):
    async with Issuer() as issuer:
        section = {"issuer": "a", "jwksUri": f"{issuer.uri}/absent?token=s3cr3t"}
        await routers.start(config={"auth": section})
        await wait_until(lambda: "cannot fetch the JWKS" in caplog.text)
    assert "s3cr3t" not in caplog.text
