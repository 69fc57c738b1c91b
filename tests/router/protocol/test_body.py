"""The engine receives the client's body, with only `model` and `include_usage` changed."""

import json
import sys

import pytest

from router.protocol.body import JsonBody
from router.protocol.errors import RouterError
from router.protocol.prompt import build_prompt
from testkit.router import CHAT, build_backend_manifests

EDGE_CASE_BODY = (
    '{"z": 123456789012345678901234567890, "model": "demo", "t": 0.10000000000000000001,'
    ' "nested": {"model": "demo"}, "messages": [{"role": "user", "content": "é \\u00e9 %s"}]}'
)


@pytest.fixture
async def engine(engines):
    return await engines.start(model="real")


@pytest.fixture
async def router(routers, engine):
    return await routers.start(
        *build_backend_manifests("demo", engine, model="real"),
        *build_backend_manifests("real", engine),
    )


@pytest.mark.parametrize("text", ["", "\\ud83d"], ids=["plain", "lone surrogate"])
async def test_rewrite_preserves_other_fields_and_their_order(router, engine, text):
    body = EDGE_CASE_BODY % text
    await router.post(CHAT, data=body.encode())
    assert list(engine.requests[0].json.items()) == list(
        (json.loads(body) | {"model": "real"}).items()
    )


@pytest.mark.parametrize("text", ["", "\\ud83d"], ids=["plain", "lone surrogate"])
async def test_unedited_body_is_forwarded_byte_for_byte(router, engine, text):
    body = (EDGE_CASE_BODY % text).replace("demo", "real").encode()
    await router.post(CHAT + "?a=%20b&c", data=body)
    assert (engine.requests[0].path, engine.requests[0].body) == (CHAT + "?a=%20b&c", body)


@pytest.mark.parametrize("padding", [0, 300_000])
async def test_lone_surrogate_does_not_alter_other_fields(router, engine, padding):
    text = "\\uD83D \\\\ud \\ud55c \\ud83d\\ude00" + " " * padding
    await router.post(CHAT, data=(EDGE_CASE_BODY % text).encode())
    assert text.encode() in engine.requests[0].body
    assert b"0.10000000000000000001" in engine.requests[0].body


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, None),
        ({"stream": True}, {"include_usage": True}),
        ({"stream": "true", "stream_options": None}, {"include_usage": True}),
        (
            {"stream": True, "stream_options": {"include_usage": False, "other": 1}},
            {"include_usage": True, "other": 1},
        ),
    ],
)
async def test_include_usage_is_set_only_for_streams(router, engine, fields, options):
    await router.send_chat(**fields)
    assert engine.requests[0].json.get("stream_options") == options


async def test_body_without_prompt_is_routed(router, engine):
    await router.post("/v1/images/generations", {"model": "demo"})
    assert engine.requests[0].json == {"model": "real"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": "demo"', "not valid JSON"),
        (b'{"model": "demo"} x', "trailing"),
        (b'{"model": "demo", "a": NaN}', "not valid JSON"),
        (b'{"model": "demo", "a": NaN, "b": "\\ud800"}', "invalid character"),
        (b'{"model": "demo", "messages": "\xff"}', "utf-8"),
        (b'{"\xff": 1}', "not valid JSON"),
        (b'{"model": "demo", "a": %b}' % (b"[" * 2_000_000), "nested too deeply"),
        (b'["\\ud800"]', "must be a JSON object"),
        (b'{"model": "demo"%b}' % b"".join(b',"%d":0' % n for n in range(256)), "over 256 fields"),
        (b'{"model": "demo"%b, "cut' % (b',"a":0' * 100_000), "over 256 fields"),
        (b'{"model": "demo", "%b": 0}' % (b"a" * 300_000), "field names are too long"),
        (b'{"model": "demo", "stream": {"a": [%b0]}}' % (b"{}," * 5000), "'stream' is too large"),
        (b'["demo"]', "must be a JSON object"),
        (b"{}", "'model' is required"),
        (b'{"model": 7}', "'model' must be a string"),
        (b'{"model": " "}', "'model' must be a string"),
    ],
    ids=lambda value: repr(value[:30]),
)
async def test_invalid_body_returns_400_with_cause(router, engine, body, cause):
    response = await router.post(CHAT, data=body)
    assert (response.status, response.error["type"]) == (400, "invalid_request_error")
    assert cause in response.error["message"]
    assert not engine.requests


@pytest.mark.parametrize(
    ("content_type", "body", "cause"),
    [
        ("multipart/form-data", b"", "no multipart boundary"),
        ("multipart/form-data; boundary=b", b"--b\r\nA: b\r\n\r\ncut", "truncated"),
        ("multipart/form-data; boundary=b", b"--b--\r\n", "'model' is required"),
    ],
)
async def test_invalid_form_returns_400_with_cause(router, content_type, body, cause):
    headers = {"Content-Type": content_type}
    response = await router.post("/v1/audio/transcriptions", data=body, headers=headers)
    assert response.status == 400
    assert cause in response.error["message"]


def test_deep_nesting_succeeds_or_returns_400():
    outcomes = set()
    # C code has its own recursion limit, well above Python's.
    for depth in (*range(sys.getrecursionlimit() - 200, sys.getrecursionlimit()), 1_000_000):
        try:
            body = JsonBody(b'{"messages":%b%b}' % (b"[" * depth, b"]" * depth))
            outcomes.add(bool(build_prompt(body).text))
            body.encode({"stream_options": {"a": body.get_field("messages")}})
        except RouterError as error:
            outcomes.add(error.status)
    assert outcomes == {True, 400}
