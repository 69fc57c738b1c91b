"""Output captured from a real vLLM, split at every byte and run through the router's parsers."""

import pytest

from router.net.client.parser import ResponseParser
from router.protocol.engine_metrics import EngineMetrics, SumAndCount, parse_metrics
from router.protocol.events import has_token
from router.protocol.sse import EventScanner
from router.protocol.usage import Usage, UsageReader
from testkit.captures import read_capture
from testkit.router import build_backend_manifests
from testkit.wire import (
    SSE_HEAD,
    build_sized_response,
    build_write_script,
    encode_chunk,
    run_scripted_engine,
)

pytestmark = pytest.mark.compiled_only

USAGE = Usage(input_tokens=37, output_tokens=8, cached_tokens=32, reports_cached=True)
# The path, the usage, the error status, and the number of events before the first token.
STREAMS = {
    "chat-stream.sse": ("/v1/chat/completions", USAGE, None, 1),
    "chat-stream-token-ids.sse": ("/v1/chat/completions", None, None, 1),
    "messages-stream.sse": ("/v1/messages", USAGE, None, 2),
    "responses-stream.sse": ("/v1/responses", USAGE, None, 4),
    "error-in-stream.sse": ("/v1/chat/completions", None, 400, 0),
}


def iter_splits(data):
    """Yield `data` split in two at each offset, and then as single bytes."""
    yield from ([data[:offset], data[offset:]] for offset in range(1, len(data)))
    yield [data[offset : offset + 1] for offset in range(len(data))]


def parse_body_parts(packets):
    parser = ResponseParser()
    body_parts = [parser.feed(packet) for packet in packets]
    assert (parser.is_ended, parser.error) == (True, None)
    return filter(None, body_parts)


def read_captured_events(name):
    return [event + b"\n\n" for event in read_capture(name).split(b"\n\n")[:-1]]


@pytest.mark.parametrize("name", STREAMS)
def test_stream_parses_identically_for_every_split(name):
    _, usage, status, _ = STREAMS[name]
    for packets in iter_splits(
        SSE_HEAD + b"".join(map(encode_chunk, read_captured_events(name))) + encode_chunk(b"")
    ):
        reader = UsageReader()
        scanner = EventScanner(reader, hide_usage=False)
        assert b"".join(map(scanner.feed, parse_body_parts(packets))) == read_capture(name)
        assert (reader.usage, scanner.error and scanner.error.status) == (usage, status)
        assert scanner.has_final_event


@pytest.mark.parametrize("name", STREAMS)
def test_preamble_events_are_not_tokens(name):
    assert list(map(has_token, read_captured_events(name))).index(True) == STREAMS[name][3]


def test_metrics_parse_identically_for_every_split():
    page = read_capture("metrics.txt")
    assert {
        b"".join(parse_body_parts(packets)) == page
        for packets in iter_splits(build_sized_response(page))
    } == {True}
    assert parse_metrics(page) == EngineMetrics(
        waiting=0,
        running=0,
        processed_tokens=6532 + 1012,
        kv_usage=0,
        cache_tokens=8672,
        ttft=SumAndCount(665.6127178668976, 123),
        tpot=SumAndCount(323.8925812090017, 889),
        hit_rate=3584 / 6563,
        started_at=1.79819631479e09,
    )


@pytest.mark.parametrize("size", [7, 100, 1 << 20])
@pytest.mark.parametrize("name", STREAMS)
async def test_stream_is_relayed_unchanged(routers, name, size):
    path, usage, status, _ = STREAMS[name]
    raw = SSE_HEAD + b"".join(map(encode_chunk, read_captured_events(name))) + encode_chunk(b"")
    packets = [raw[offset : offset + size] for offset in range(0, len(raw), size)]
    async with run_scripted_engine(build_write_script(*packets)) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        body = {"model": "demo", "stream": True, "stream_options": {"include_usage": True}}
        assert (await router.post(path, body)).body == read_capture(name)
    [line] = await router.read_access_log()
    assert (len(engine.request_heads), "error" in line) == (1, bool(status))
    assert not usage or (line["input_tokens"], line["output_tokens"]) == (37, 8)


async def test_400_is_relayed_unchanged_without_retry_for_every_split(routers):
    error = read_capture("error-too-long.json")
    raw = build_sized_response(error).replace(b"200 OK", b"400 Bad Request")
    remaining_splits = iter(iter_splits(raw))

    async def respond(writer):
        await build_write_script(*next(remaining_splits))(writer)
        return True

    async with run_scripted_engine(respond) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        for _ in raw:
            response = await router.send_chat()
            assert (response.status, response.body) == (400, error)
    assert len(engine.request_heads) == len(raw)
