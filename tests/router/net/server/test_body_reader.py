"""Size, time and memory limits for request bodies."""

import base64
import gzip
import json
import os
import zlib

import pytest

from testkit.engine import Hang
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wait import wait_until
from testkit.wire import build_raw_request, connect, encode_chunk, send_raw_request

BODY = json.dumps(build_chat_body()).encode()
BUFFERED_BYTES_METRIC = "inferlane_buffered_body_bytes"


@pytest.fixture
async def engine(engines):
    return await engines.start(prefix_caching=False)


def build_padded_body(size):
    return json.dumps(build_chat_body(pad="x" * size)).encode()


async def iter_chunks(data):
    for start in range(0, len(data), 100_000):
        yield data[start : start + 100_000]


@pytest.mark.parametrize("framing", ["sized", "chunked", "expect"])
async def test_20_mb_image_is_forwarded_intact(routers, engine, framing):
    router = await routers.start(*build_backend_manifests("demo", engine))
    url = "data:image/png;base64," + base64.b64encode(os.urandom(15_000_000)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}]
    body = json.dumps(build_chat_body(content=content, stream=True)).encode()
    data = iter_chunks(body) if framing == "chunked" else body
    response = await router.post(CHAT, data=data, expect100=framing == "expect")
    assert response.status == 200
    assert engine.requests[0].json["messages"][0]["content"] == content
    await router.wait_until_idle()


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("gzip", gzip.compress(BODY)),
        ("GZIP", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
        ("deflate", zlib.compress(BODY)),
        ("identity", BODY),
    ],
    ids=["gzip", "two members", "deflate", "identity"],
)
async def test_compressed_body_is_forwarded_decompressed(routers, engine, encoding, data):
    router = await routers.start(*build_backend_manifests("demo", engine))
    assert (
        await router.post(CHAT, data=data, headers={"Content-Encoding": encoding})
    ).status == 200
    assert engine.requests[0].body == BODY
    assert "Content-Encoding" not in engine.requests[0].headers


@pytest.mark.parametrize("size", [(1 << 20) - 1, 1 << 20, (1 << 20) + 1, 3 << 20])
async def test_body_decompressed_in_several_steps_is_intact(routers, engine, size):
    router = await routers.start(*build_backend_manifests("demo", engine))
    body = build_padded_body(size - len(build_padded_body(0)))
    await router.post(CHAT, data=gzip.compress(body), headers={"Content-Encoding": "gzip"})
    assert engine.requests[0].body == body


@pytest.mark.parametrize(
    ("encoding", "data", "status", "cause"),
    [
        ("gzip", BODY, 400, "not valid gzip"),
        ("gzip", gzip.compress(BODY)[:-4], 400, "truncated"),
        ("gzip", gzip.compress(build_padded_body(5_000_000)), 413, "limit of 100000 bytes"),
        ("br", BODY, 415, "use gzip"),
        ("gzip", gzip.compress(b"") * 2048 + gzip.compress(BODY), 400, "over 2048 members"),
    ],
    ids=["not gzip", "truncated", "too large inflated", "unknown", "many members"],
)
async def test_invalid_compressed_body_is_rejected(routers, engine, encoding, data, status, cause):
    router = await routers.start(*build_backend_manifests("demo", engine), max_body_size=100_000)
    response = await router.post(CHAT, data=data, headers={"Content-Encoding": encoding})
    assert response.status == status
    assert cause in response.error["message"]
    await router.wait_until_idle()


@pytest.mark.parametrize("chunked", [False, True])
async def test_oversized_body_returns_413(routers, engine, chunked):
    router = await routers.start(*build_backend_manifests("demo", engine), max_body_size=100_000)
    body = build_padded_body(900_000)
    assert (await router.post(CHAT, data=iter_chunks(body) if chunked else body)).status == 413
    assert (await router.send_chat()).status == 200
    await router.wait_until_idle()


async def test_oversized_content_length_gets_no_100_continue(routers, engine):
    router = await routers.start(*build_backend_manifests("demo", engine), max_body_size=10)
    async with connect(router) as (reader, writer):
        writer.write(build_raw_request(BODY, b"Expect: 100-continue\r\n").removesuffix(BODY))
        assert (await reader.readline()).startswith(b"HTTP/1.1 413")


async def test_memory_budget_rejects_bodies_until_response_starts(routers, engine):
    limits = {"max_body_size": 100_000, "body_memory_budget": 100_000}
    router = await routers.start(*build_backend_manifests("demo", engine), **limits)
    engine.inject_fault(Hang(), times=1)
    async with connect(router) as (_, writer):
        writer.write(build_raw_request(build_padded_body(60_000)))
        await wait_until(lambda: engine.requests)
        rejected = await router.post(CHAT, data=build_padded_body(60_000))
        assert (rejected.status, rejected.headers["Retry-After"]) == (503, "1")
    await router.wait_until_idle()
    engine.inject_fault(Hang(after_events=2), times=1)
    async with router.open_stream(pad="x" * 60_000):
        assert await router.get_metric(BUFFERED_BYTES_METRIC) == 0
        assert (await router.post(CHAT, data=build_padded_body(60_000))).status == 200


async def test_prompt_text_counts_against_budget_and_is_dropped_when_exceeding_it(routers, engine):
    limits = {"max_body_size": 100_000, "body_memory_budget": 100_000}
    router = await routers.start(*build_backend_manifests("demo", engine), **limits)
    for size, copies in ((30_000, 2), (60_000, 1)):
        engine.requests.clear()
        engine.inject_fault(Hang(), times=1)
        async with connect(router) as (_, writer):
            writer.write(
                build_raw_request(json.dumps(build_chat_body(content="x" * size)).encode())
            )
            await wait_until(lambda: engine.requests)
            assert await router.get_metric(BUFFERED_BYTES_METRIC) == pytest.approx(
                copies * size, abs=200
            )
        await router.wait_until_idle()


async def test_stalled_body_returns_408(routers, engine):
    router = await routers.start(*build_backend_manifests("demo", engine), body_idle_timeout=0.1)
    async with connect(router) as (reader, writer):
        writer.write(build_raw_request()[:-5])
        assert (await reader.readline()).startswith(b"HTTP/1.1 408")
    await router.wait_until_idle()


@pytest.mark.parametrize(
    "is_reused_connection", [False, True], ids=["first request", "later request"]
)
async def test_stalled_headers_return_408(routers, is_reused_connection):
    router = await routers.start(header_timeout=0.5)
    async with connect(router) as (reader, writer):
        if is_reused_connection:
            writer.write(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
            await reader.readuntil(b'"ok"}')
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHos")
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 408")
    assert json.loads(body)["error"]["code"] == "request_timeout"


async def test_disconnect_during_upload_releases_memory(routers, engine):
    router = await routers.start(*build_backend_manifests("demo", engine))
    async with connect(router) as (_, writer):
        writer.write(build_raw_request()[:-5])
        await wait_until(lambda: router.get_metric(BUFFERED_BYTES_METRIC))
    await router.wait_until_idle()
    assert not engine.requests


async def test_invalid_http_returns_json_error_without_credential(routers, caplog):
    router = await routers.start()
    response = await send_raw_request(
        router, build_raw_request(headers=b"Authorization: Bearer s3cret\x01\r\n")
    )
    assert json.loads(response.partition(b"\r\n\r\n")[2])["error"]["code"] == "invalid_http"
    assert "s3cret" not in response.decode() + caplog.text


async def test_pipelined_responses_are_in_order(routers, engine):
    router = await routers.start(*build_backend_manifests("demo", engine))
    first = build_raw_request(headers=b"X-Request-Id: one\r\n", stream=True)
    second = build_raw_request(headers=b"X-Request-Id: two\r\nConnection: close\r\n")
    response = await send_raw_request(router, first + second)
    assert response.index(b"id: one") < response.index(b"[DONE]") < response.index(b"id: two")


async def test_invalid_chunk_size_returns_400_immediately(routers, caplog):
    router = await routers.start()
    async with connect(router) as (reader, writer):
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        writer.write(encode_chunk(b"{"))
        await wait_until(lambda: router.get_metric(BUFFERED_BYTES_METRIC))
        writer.write(b"not a size\r\n")
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert "invalid framing" in json.loads(body)["error"]["message"]
    assert "Traceback" not in caplog.text


async def test_connection_closes_after_rejected_body_is_received(routers):
    router = await routers.start(max_body_size=10)
    request = build_raw_request().replace(b"Length: ", b"Length: " + b"0" * 5000)
    async with connect(router) as (reader, writer):
        writer.write(request[:-5])
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 413")
        assert b"Connection: close" in head
        writer.write(request[-5:])
        assert json.loads(await reader.read())["error"]
