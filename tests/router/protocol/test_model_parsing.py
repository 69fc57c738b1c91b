"""The router and the engine always parse the same model name from a request."""

import json

import pytest
from yarl import URL

from testkit.manifests import build_model_route
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wire import send_raw_request

AUDIO_PATH = "/v1/audio/transcriptions"
FORM_CONTENT_TYPE = "multipart/form-data; boundary=b"
AUTH_HEADERS = {"Authorization": "Bearer sk-m"}
FILE_PART = 'name="file"; filename="model.wav"', "RIFF"


@pytest.fixture
async def engine(engines):
    return await engines.start(model="m", adapters=("secret",))


@pytest.fixture
async def router(routers, engine, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text(json.dumps({"keys": [{"tenant": "t", "key": "sk-m", "models": ["m", "-"]}]}))
    return await routers.start(
        *build_backend_manifests("m", engine, model="m"),
        build_model_route("secret", "m"),
        build_model_route("dash", "m", modelName="-"),
        config={"auth": {"apiKeysFile": str(keys)}},
    )


def build_form(*parts, boundary="b"):
    part = "--{}\r\nContent-Disposition: form-data; {}\r\n\r\n{}\r\n"
    return ("".join(part.format(boundary, *p) for p in parts) + f"--{boundary}--\r\n").encode()


async def post_body(router, data, content_type=FORM_CONTENT_TYPE, path=AUDIO_PATH):
    return await router.post(path, data=data, headers=AUTH_HEADERS | {"Content-Type": content_type})


@pytest.mark.parametrize(
    "second",
    [
        'name = "model"',
        'name="x"; name="model"',
        'filename="a; name=x"; name="model"',
        'name="x"\r\nContent-Disposition: form-data; name="model"',
        "name=\"x\"; name*=utf-8''model",
        'name="mod\\el"',
        'name="/model"',
        'name="mod%65l"',
        'name=" model"',
        'name="=?utf-8?q?model?="',
        'name="model"; name="x"',
        'name="model"\r\nContent-Disposition: form-data; name="x"',
        'name="x"; filename="a\\"; name=model; b="',
        'name="x"\r\nContent-Transfer-Encoding: base64',
        'name="_charset_"',
    ],
)
async def test_form_with_second_model_field_is_rejected(router, engine, second):
    response = await post_body(
        router, build_form(('name="model"', "m"), (second, "secret"), FILE_PART)
    )
    assert (response.status, response.error["code"]) == (400, "invalid_multipart")
    assert not engine.requests


@pytest.mark.parametrize(
    ("parameters", "status"), [("boundary=a; boundary=b", 403), ("boundary=a; boundary*=''b", 400)]
)
async def test_form_with_two_boundaries_is_rejected(router, engine, parameters, status):
    first = build_form(('name="model"', "m"), boundary="a")
    data = b"preamble\r\n" + first + build_form(('name="model"', "secret"), FILE_PART)
    assert (await post_body(router, data, f"multipart/form-data; {parameters}")).status == status
    assert not engine.requests


@pytest.mark.parametrize("name", ['name="model"', "NAME = model"])
async def test_only_model_field_of_form_is_rewritten(router, engine, name):
    parts = ('name=""', "--"), FILE_PART
    await post_body(router, build_form((name, "-"), *parts), 'Multipart/Form-Data ; Boundary="b"')
    assert engine.requests[0].body == build_form((name, "m"), *parts)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([('name="a"', "")] * 1001, "over 1000 parts"),
        ([('name="a"\r\nA:' + " " * 4000, "")] * 100, "bytes of headers"),
        ([('name="model"', "m" * 1_100_000)], "too large"),
    ],
    ids=["parts", "headers", "field"],
)
async def test_form_exceeding_a_limit_is_rejected(router, parts, cause):
    response = await post_body(router, build_form(*parts))
    assert response.status == 400
    assert cause in response.error["message"]


async def test_json_sent_as_urlencoded_is_forwarded_as_json(router, engine):
    data = json.dumps(build_chat_body("m", "&model=secret&")).encode()
    assert (await post_body(router, data, "application/x-www-form-urlencoded", CHAT)).status == 200
    assert engine.requests[0].headers.getall("Content-Type") == ["application/json"]


async def test_duplicate_content_type_is_rejected(router, engine):
    head = b"POST /v1/a HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer sk-m\r\nConnection: close\r\n"
    types = b"Content-Type: application/json\r\nContent-Type: %b\r\n" % FORM_CONTENT_TYPE.encode()
    response = await send_raw_request(
        router, head + types + b'Content-Length: 13\r\n\r\n{"model":"m"}'
    )
    assert response.startswith(b"HTTP/1.1 400")
    assert not engine.requests


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b'{"model": "m", "mod\\u0065l": "secret"}', 403),
        (b'{"model": "m", "model": "secret", "a": "\\ud83d"}', 403),
        (b'{"model": "secret", "\\ud06dodel": "m", "a": "\\ud83d"}', 403),
        (b'{"model": "m:secret"}', 403),
        (b'{"model": "m", "lora_p\\u0061th": "secret"}', 403),
        (b'{"model": ""}', 400),
        ('{"model": "secret"}'.encode("utf-16"), 400),
    ],
)
async def test_json_escapes_and_duplicates_do_not_bypass_model_check(router, engine, data, status):
    assert (await post_body(router, data, "application/json", CHAT + "?model=m")).status == status
    assert not engine.requests


@pytest.mark.parametrize("path", ["/v1/%6coad_lora_adapter", "/v1%2Fload_lora_adapter"])
async def test_path_is_checked_after_percent_decoding(router, path):
    url = URL(router.url + path, encoded=True)
    async with router.session.post(url, json={"model": "m"}, headers=AUTH_HEADERS) as response:
        assert response.status == 404
