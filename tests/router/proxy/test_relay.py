"""A response reaches the client complete, or ends so that the client detects the truncation."""

import asyncio
import json

import aiohttp
import pytest

from testkit.engine import Hang, Reset
from testkit.router import build_backend_manifests
from testkit.wait import wait_until
from testkit.wire import (
    SSE_HEAD,
    build_raw_request,
    build_sized_response,
    build_write_script,
    connect,
    encode_chunk,
    run_scripted_engine,
    send_raw_request,
)

TOKEN = b'data: {"choices":[{"delta":{"content":"hi"}}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":2}}\n\n'
FILTER_EVENT = b'data: {"choices":[{"content_filter_results":{}}]}\n\n'
DONE = b"data: [DONE]\n\n"
UNFRAMED_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


async def relay_pieces(routers, *pieces, **fields):
    async with run_scripted_engine(build_write_script(*pieces)) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        return await router.send_chat(**fields), router


async def test_events_split_at_any_byte_are_relayed_unchanged_and_counted_once(routers):
    wire = (
        SSE_HEAD
        + encode_chunk(TOKEN * 2 + USAGE[:30])
        + encode_chunk(USAGE[30:] + DONE)
        + encode_chunk(b"")
    )
    pieces = [wire[i : i + 7] for i in range(0, len(wire), 7)]
    response, router = await relay_pieces(routers, *pieces, stream=True)
    assert response.body == TOKEN * 2 + DONE
    assert await router.get_metric("kthena_router_tokens_total", token_type="output") == 2


async def test_event_split_across_chunks_stays_in_order(routers):
    contents = [TOKEN, TOKEN, TOKEN[:9], TOKEN[9:], TOKEN, USAGE, DONE, b""]
    response, _ = await relay_pieces(routers, SSE_HEAD, *map(encode_chunk, contents), stream=True)
    assert response.body == TOKEN * 4 + DONE


@pytest.mark.parametrize(
    "pieces",
    [
        [SSE_HEAD, encode_chunk(TOKEN), encode_chunk(TOKEN[:20])],
        [SSE_HEAD, encode_chunk(TOKEN), encode_chunk(TOKEN[:20]), encode_chunk(b"")],
        [SSE_HEAD, encode_chunk(TOKEN), b"not a chunk size\r\n"],
        [UNFRAMED_HEAD, TOKEN],
        [SSE_HEAD, encode_chunk(TOKEN), encode_chunk(b"")],
    ],
    ids=["closed", "ended inside an event", "garbage", "close-delimited", "never finished"],
)
async def test_interrupted_stream_ends_with_error_event(routers, pieces):
    response, router = await relay_pieces(routers, *pieces, stream=True)
    first, last = response.events
    assert first["choices"]
    assert last["error"]["code"] == "stream_interrupted"
    assert (
        await router.get_metric("kthena_router_requests_total", error_type="response_forwarding")
        == 1
    )


@pytest.mark.parametrize(
    "pieces",
    [
        [UNFRAMED_HEAD, TOKEN, DONE],
        [SSE_HEAD, encode_chunk(TOKEN + DONE)],
        [SSE_HEAD, encode_chunk(TOKEN), encode_chunk(DONE[:-1]), encode_chunk(b"")],
    ],
    ids=["close-delimited", "closed after the last event", "no blank line"],
)
async def test_stream_with_terminal_event_ends_cleanly(routers, pieces):
    response, _ = await relay_pieces(routers, *pieces, stream=True)
    assert response.events[1:] == ["[DONE]"]


@pytest.mark.parametrize("space", [b"", b" "])
@pytest.mark.parametrize(
    "trailing_events", [[], [USAGE], [FILTER_EVENT]], ids=["none", "usage", "filter"]
)
async def test_finish_reason_ends_stream_without_done(routers, space, trailing_events):
    finish = b'data: {"choices":[{"delta":{},"finish_reason":%b"stop"}]}\n\n' % space
    pieces = (
        SSE_HEAD,
        encode_chunk(TOKEN),
        encode_chunk(finish),
        *map(encode_chunk, trailing_events),
        encode_chunk(b""),
    )
    response, _ = await relay_pieces(routers, *pieces, stream=True)
    assert (b'"stop"' in response.body, b"error" in response.body) == (True, False)


async def test_unterminated_event_hits_size_limit(routers):
    unterminated = [encode_chunk(b"x" * (4 << 20))] * 5
    response, _ = await relay_pieces(
        routers, SSE_HEAD, encode_chunk(TOKEN), *unterminated, stream=True
    )
    assert "event larger than" in response.events[-1]["error"]["message"]


async def test_large_response_is_relayed_and_counted(routers):
    document = {"data": [0.5] * 600_000, "usage": {"prompt_tokens": 77}, "more": [1] * 100_000}
    response, router = await relay_pieces(
        routers, build_sized_response(json.dumps(document).encode())
    )
    assert response.json == document
    assert await router.get_metric("kthena_router_tokens_total", token_type="input") == 77


async def test_truncated_large_response_raises_payload_error(routers):
    with pytest.raises(aiohttp.ClientPayloadError):
        await relay_pieces(routers, build_sized_response(b"0" * (3 << 20))[:-1])


async def test_hop_by_hop_headers_are_dropped_in_both_directions(routers):
    hop_headers = b"Connection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: 5\r\nProxy-Authenticate: a\r\n"
    async with run_scripted_engine(
        build_write_script(build_sized_response(b"{}", hop_headers + b"X-Kept: 1\r\n"))
    ) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        sent = b"Connection: close, X-Hop\r\nX-Hop: 1\r\nTE: trailers\r\ntraceparent: 00-ab\r\n"
        raw_response = await send_raw_request(
            router, build_raw_request(headers=sent + b"Accept-Encoding: br\r\n")
        )

    def get_header_names(head):
        lines = head.partition(b"\r\n\r\n")[0].lower().split(b"\r\n")[1:]
        return {line.partition(b":")[0].decode() for line in lines}

    assert get_header_names(engine.request_heads[0]) == {
        "host",
        "traceparent",
        "x-request-id",
        "content-length",
    }
    assert get_header_names(raw_response) == {
        "x-kept",
        "x-request-id",
        "content-length",
        "connection",
    }


@pytest.mark.parametrize("line", [b"X-A: 1\nX-Injected: 1\r\n", b"X-A: 1\rX-Injected: 1\r\n"])
async def test_header_splitting_is_rejected_in_both_directions(routers, line):
    async with run_scripted_engine(build_write_script(build_sized_response(b"{}", line))) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        assert (await send_raw_request(router, build_raw_request(headers=line))).startswith(
            b"HTTP/1.1 400"
        )
        assert not engine.request_heads
        response = await router.send_chat()
    assert response.status == 502
    assert "X-Injected" not in response.headers


async def test_slow_client_applies_backpressure_without_data_loss(routers):
    event, total, sent = b"data: " + b"x" * 65536 + b"\n\n", 2000, 0
    blocked = asyncio.Event()

    async def write_until_blocked(writer):
        nonlocal sent
        writer.write(SSE_HEAD)
        for sent in range(total):  # noqa: B007
            writer.write(encode_chunk(event))
            try:
                await asyncio.wait_for(writer.drain(), 0.3)
            except TimeoutError:
                blocked.set()
                await writer.drain()
        writer.write(encode_chunk(DONE) + encode_chunk(b""))
        await writer.drain()

    async with run_scripted_engine(write_until_blocked) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        async with router.open_stream() as response:
            await asyncio.wait_for(blocked.wait(), 30)
            assert sent < total / 2  # Only kernel buffers hold data in flight.
            received = sum([len(data) async for data in response.content.iter_any()])
    assert received == total * len(event) + len(DONE)


@pytest.mark.parametrize("after_events", [None, 0, 2], ids=["headers", "first event", "mid-stream"])
async def test_client_disconnect_cancels_engine_request(routers, engines, after_events):
    engine = await engines.start()
    engine.inject_fault(Hang(after_events))
    router = await routers.start(*build_backend_manifests("demo", engine))
    async with connect(router) as (_, writer):
        writer.write(build_raw_request(stream=True))
        await wait_until(lambda: engine.requests)
        await wait_until(lambda: engine.requests[0].events_sent == (after_events or 0))
    await wait_until(lambda: engine.requests[0].cancelled)
    await router.wait_until_idle()
    assert await router.get_metric("kthena_router_requests_total", status_code="499") == 1
    assert len(engine.requests) == 1


async def test_stream_reset_before_first_event_is_retried(routers, engines):
    engine = await engines.start()
    engine.inject_fault(Reset(after_events=0), times=1)
    router = await routers.start(*build_backend_manifests("demo", engine))
    assert (await router.send_chat(stream=True)).events[-1] == "[DONE]"
    assert len(engine.requests) == 2


async def test_timeouts_do_not_apply_to_started_stream(routers, engines):
    engine = await engines.start(step=0.1)
    documents = build_backend_manifests("demo", engine, trafficPolicy={"timeout": "1s"})
    router = await routers.start(*documents, header_timeout=1, body_idle_timeout=1)
    assert (await router.send_chat(stream=True, max_tokens=15)).events[-1] == "[DONE]"
    assert len(engine.requests) == 1


async def test_http_1_0_client_gets_unchunked_stream(routers):
    async with run_scripted_engine(
        build_write_script(SSE_HEAD, encode_chunk(TOKEN), encode_chunk(DONE), encode_chunk(b""))
    ) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        raw_response = await send_raw_request(
            router, build_raw_request(version=b"1.0", stream=True)
        )
    assert raw_response.partition(b"\r\n\r\n")[2] == TOKEN + DONE


async def test_400_with_event_stream_content_type_is_relayed_unchanged(routers):
    error_response = build_sized_response(b'{"error":{}}', b"Content-Type: text/event-stream\r\n")
    response, _ = await relay_pieces(
        routers, error_response.replace(b"200 OK", b"400 No"), stream=True
    )
    assert (response.status, response.body) == (400, b'{"error":{}}')


async def test_out_of_range_token_count_is_ignored(routers):
    _, router = await relay_pieces(
        routers, build_sized_response(b'{"usage":{"prompt_tokens":%d}}' % 10**400)
    )
    assert 0 < await router.get_metric("kthena_router_tokens_total") < 100


@pytest.mark.parametrize("fields", [{"n": 2}, {"prompt": ["a", "b"]}], ids=str)
async def test_last_token_of_one_choice_is_not_delayed_by_other_choices(routers, fields):
    async def finish_one(writer):
        writer.write(
            SSE_HEAD + encode_chunk(b'data: {"choices":[{"text":"a","finish_reason":"stop"}]}\n\n')
        )
        return True

    async with run_scripted_engine(finish_one) as engine, asyncio.timeout(10):
        router = await routers.start(*build_backend_manifests("demo", engine))
        async with router.open_stream(**fields) as stream:
            assert b'"stop"' in await stream.content.readline()
