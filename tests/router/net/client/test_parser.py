"""The response parser is independent of TCP segmentation, and agrees with aiohttp."""

import asyncio
from itertools import accumulate
from types import SimpleNamespace

import aiohttp
import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from router.net.client.host_pool import HostConnectionPool
from router.net.client.parser import MAX_HEAD_SIZE, ResponseParser
from router.net.client.response import UpstreamError
from testkit.wire import (
    SSE_HEAD,
    build_sized_response,
    build_write_script,
    draw_packets,
    encode_chunk,
    run_scripted_engine,
)

pytestmark = pytest.mark.compiled_only

seeded_settings = settings(derandomize=True, deadline=None, database=None, max_examples=100)

INTERIM_RESPONSES = st.sampled_from(
    [b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"]
)
HEADERS = st.tuples(
    st.from_regex(rb"\Ax-[a-z]{1,8}\Z"), st.from_regex(rb"\A[!-~]([ -~]{0,20}[!-~])?\Z")
)


@st.composite
def valid_responses(draw):
    """Generate a valid response's bytes, with its status, custom headers and body."""
    status = draw(st.sampled_from([200, 201, 400, 429, 503]))
    headers = draw(st.lists(HEADERS, max_size=3))
    packets = draw(st.lists(st.binary(min_size=1, max_size=40), max_size=4))
    body = b"".join(packets)
    trailer = draw(st.sampled_from([b"", b"X-Trailer: dropped\r\n"]))
    chunked = b"".join(map(encode_chunk, packets)) + b"0\r\n" + trailer + b"\r\n"
    framed = draw(
        st.sampled_from(
            [
                b"Content-Length: %d\r\n\r\n%b" % (len(body), body),
                b"Transfer-Encoding: chunked\r\n\r\n" + chunked,
                b"Connection: close\r\n\r\n" + body,
            ]
        )
    )
    head = b"HTTP/1.1 %d Any\r\n" % status + b"".join(b"%b: %b\r\n" % h for h in headers)
    return (
        b"".join(draw(st.lists(INTERIM_RESPONSES, max_size=2))) + head + framed,
        status,
        headers,
        body,
    )


def parse_packets(packets):
    parser, body = ResponseParser(), b""
    for packet in packets:
        if not parser.is_ended:
            body += parser.feed(packet)
    parser.feed_eof()
    head = parser.head and SimpleNamespace(status=parser.head.status, headers=parser.head.headers)
    return head, body, parser.error is not None


@seeded_settings
@given(valid_responses(), st.data())
def test_any_split_yields_status_headers_and_body(response, data):
    raw, status, headers, body = response
    head, parsed, failed = parse_packets(data.draw(draw_packets(raw)))
    custom_headers = [header for header in head.headers if header[0].startswith(b"x-")]
    assert (head.status, custom_headers, parsed, failed) == (status, headers, body, False)


@seeded_settings
@given(valid_responses(), st.binary(max_size=8), st.data())
def test_any_split_of_corrupted_response_yields_same_result(response, garbage, data):
    raw = response[0]
    offset = data.draw(st.integers(0, len(raw)))
    corrupted = raw[:offset] + garbage + raw[offset + data.draw(st.integers(0, 4)) :]
    head, body, failed = unsplit_result = parse_packets([corrupted])
    assert parse_packets(data.draw(draw_packets(corrupted))) == unsplit_result
    assert head is not None or (failed and not body)
    for name, value in head.headers if head else ():
        assert not set(b"\r\n") & set(name + value)


@seeded_settings
@given(st.lists(st.sampled_from([b"a", b"\n", b"\r\n", b"1\r\nb\r\n"]), min_size=1), st.data())
def test_is_at_chunk_boundary_is_exact(contents, data):
    chunks = list(map(encode_chunk, contents))
    boundaries = set(accumulate(map(len, chunks)))
    parser, position = ResponseParser(), 0
    parser.feed(SSE_HEAD)
    for packet in data.draw(draw_packets(b"".join(chunks))):
        parser.feed(packet)
        position += len(packet)
        assert parser.is_at_chunk_boundary == (position in boundaries)


async def fetch_with_router_client(port):
    pool = HostConnectionPool("127.0.0.1", port)
    try:
        with await pool.send_request("POST", "/", body=[b"{}"]) as response:
            return response.head.status, await response.read_body(1 << 20)
    except UpstreamError:
        return "failed"
    finally:
        pool.close()


async def fetch_with_aiohttp(port):
    try:
        async with aiohttp.request("POST", f"http://127.0.0.1:{port}", data=b"{}") as response:
            return response.status, await response.read()
    except aiohttp.ClientError:
        return "failed"


@settings(seeded_settings, max_examples=60)
@given(valid_responses(), st.sampled_from(["none", "truncated", "garbage"]), st.data())
def test_result_over_socket_matches_aiohttp_client(response, corruption, data):
    raw = response[0]
    if corruption == "truncated":
        raw = raw[: data.draw(st.integers(0, len(raw) - 1))]
    elif corruption == "garbage":
        raw = b"?" + data.draw(st.binary(max_size=20)) + raw
    script = build_write_script(*data.draw(draw_packets(raw)))

    async def fetch_with_both():
        async with run_scripted_engine(script) as engine:
            return await asyncio.gather(
                fetch_with_router_client(engine.port), fetch_with_aiohttp(engine.port)
            )

    actual, expected = uvloop.run(fetch_with_both())
    assert actual == expected


def test_oversized_head_is_an_error():
    parser = ResponseParser()
    parser.feed(b"HTTP/1.1 200 OK\r\nX-Long: " + b"a" * MAX_HEAD_SIZE)
    assert "too large" in str(parser.error)


@pytest.mark.parametrize("trailing_data", [b"garbage", build_sized_response(b"second")])
def test_trailing_data_prevents_reuse_but_keeps_response(trailing_data):
    parser = ResponseParser()
    assert parser.feed(build_sized_response(b"first") + trailing_data) == b"first"
    assert (parser.is_ended, parser.error, parser.is_reusable) == (True, None, False)
