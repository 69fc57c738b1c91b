"""The engine's failure modes, as observed by a client."""

import asyncio

import aiohttp
import pytest

from router.simulator.options import Hardware
from testkit.engine import StreamError
from testkit.processes import reserve_ports
from testkit.wait import wait_until
from tests.router.simulator.engine_client import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    extract_output_text,
    get_metric_sum,
    parse_events,
    parse_named_events,
    post_request,
    read_stream_events,
)

GENERATED, RUNNING = "vllm:generation_tokens_total", "vllm:num_requests_running"
LONG_OUTPUT_TOKENS = 100_000


@pytest.fixture(autouse=True)
def assert_no_logs(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == []


async def get_health_status(http, engine):
    return (await http.get(f"{engine.url}/health")).status


async def start_long_stream(http, engine, path=CHAT):
    """Start a long stream, and wait for its first event."""
    response = await post_request(http, engine, path, stream=True, max_tokens=LONG_OUTPUT_TOKENS)
    await response.content.readuntil(b"\n\n")
    return response


async def wait_for_decode_steps(engines, http):
    """Wait for 30 steps of a healthy engine, in which a stalled one must make no progress."""
    await post_request(http, await engines.start(step=0.002), CHAT, max_tokens=30)


async def test_dead_core_fails_running_and_new_requests(engines, http):
    engine = await engines.start(step=60)
    stream = await start_long_stream(http, engine)
    unary = asyncio.create_task(post_request(http, engine, CHAT))
    await wait_until(lambda: engine.inference.ranks[0].batch.running_count == 2)

    await engine.set_failure("dead-core")

    token, error, done = parse_events(await stream.content.read())
    assert (extract_output_text([token]), error["error"]["code"], done) == ("This", 500, "[DONE]")
    assert error["error"]["type"] == "InternalServerError"
    assert await read_stream_events(http, engine, CHAT) == [error, done]
    assert await read_stream_events(http, engine, COMPLETIONS) == [error, done]
    embedding = await http.post(f"{engine.url}/v1/embeddings", json={"input": "x"})
    for response in (await unary, await post_request(http, engine, CHAT), embedding):
        assert (response.status, await response.json()) == (500, error)
    assert await get_health_status(http, engine) == 503

    await engine.set_failure(None)
    assert (
        await get_health_status(http, engine)
        == (await post_request(http, engine, CHAT, max_tokens=1)).status
        == 200
    )


async def test_dead_core_sends_messages_error_event_and_aborts_responses_stream(engines, http):
    engine = await engines.start()
    await engine.set_failure("dead-core")

    message = await post_request(http, engine, MESSAGES, stream=True)
    [(name, data)] = parse_named_events(await message.read())
    assert (name, data["type"], data["error"]["type"]) == ("error", "error", "api_error")

    response = await post_request(http, engine, RESPONSES, stream=True)
    assert response.status == 200
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
    assert engine.requests[-1].events_sent == 2


async def test_sglang_exits_when_core_dies(engines, http):
    engine = await engines.start(flavor="sglang", step=60)
    stream = await start_long_stream(http, engine)

    response = await http.put(f"{engine.url}/simulator/failure", json={"failure": "dead-core"})

    assert response.status == 204
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection(engine.host, engine.port)
    await engine.set_failure(None)
    assert await get_health_status(http, engine) == 200


@pytest.mark.parametrize(("failure", "awake"), [("wedge", 1), ("sleep", 0)])
async def test_stalled_engine_responds_to_polls_and_generates_no_tokens(
    engines, http, failure, awake
):
    engine = await engines.start(step=0.002)
    old_stream = await start_long_stream(http, engine)
    await engine.set_failure(failure)
    generated = await get_metric_sum(http, engine, GENERATED)

    new_stream = await post_request(http, engine, CHAT, stream=True)
    unary = asyncio.create_task(post_request(http, engine, CHAT))
    await wait_for_decode_steps(engines, http)

    assert (new_stream.status, new_stream.content.total_bytes, unary.done()) == (200, 0, False)
    assert (
        await get_health_status(http, engine)
        == (await http.get(f"{engine.url}/v1/models")).status
        == 200
    )
    assert await get_metric_sum(http, engine, GENERATED) == generated
    assert await get_metric_sum(http, engine, RUNNING) == 1
    assert await get_metric_sum(http, engine, "vllm:num_requests_waiting") == 0
    assert (
        await get_metric_sum(http, engine, "vllm:engine_sleep_state", sleep_state="awake") == awake
    )
    assert await get_metric_sum(http, engine, "vllm:engine_sleep_state") == 1

    await engine.set_failure(None)
    assert parse_events(await new_stream.read())[-1] == "[DONE]"
    assert (await unary).status == 200
    await wait_until(lambda: engine.requests[0].events_sent > generated + 1)
    old_stream.close()


async def test_wedged_engine_cancels_disconnected_requests_on_recovery(engines, http):
    engine = await engines.start(step=60)
    old_stream = await start_long_stream(http, engine)
    await engine.set_failure("wedge")
    new_stream = await post_request(http, engine, CHAT, stream=True)
    old_stream.close()
    new_stream.close()
    await wait_until(lambda: engine.open_request_count == 0)
    assert await get_metric_sum(http, engine, RUNNING) == 1

    await engine.set_failure(None)
    assert await get_metric_sum(http, engine, RUNNING) == 0
    assert await get_metric_sum(http, engine, "vllm:kv_cache_usage_perc") == 0


async def test_overloaded_vllm_returns_503_and_continues_running_requests(engines, http):
    engine = await engines.start(step=0.002)
    old_stream = await start_long_stream(http, engine)
    await engine.set_failure("overload")

    for stream in (False, True):
        response = await post_request(http, engine, CHAT, stream=stream)
        error = (await response.json())["error"]
        assert (response.status, error["code"], error["type"]) == (503, 503, "Service Unavailable")
    message = await post_request(http, engine, MESSAGES)
    assert (await message.json())["error"]["type"] == "overloaded_error"
    assert await get_health_status(http, engine) == 200
    sent = engine.requests[0].events_sent
    await wait_until(lambda: engine.requests[0].events_sent > sent + 5)
    old_stream.close()


async def test_overloaded_sglang_sends_error_event(engines, http):
    engine = await engines.start(flavor="sglang")
    await engine.set_failure("overload")

    event, done = await read_stream_events(http, engine, CHAT)
    error = event["error"]
    assert (error["code"], error["type"], done) == (503, "SERVICE_UNAVAILABLE", "[DONE]")
    unary = await post_request(http, engine, CHAT)
    assert (unary.status, (await unary.json())["message"]) == (503, error["message"])


async def test_sigterm_closes_port_and_stalls_open_requests(engines, http):
    engine = await engines.start(step=0.002)
    port, started = engine.port, await get_metric_sum(http, engine, "process_start_time_seconds")
    stream = await start_long_stream(http, engine)
    idle, writer = await asyncio.open_connection(engine.host, port)
    writer.write(b"GET /health HTTP/1.1\r\nHost: engine\r\n\r\n")
    await idle.readuntil(b"\r\n\r\n")

    await engine.set_failure("sigterm")

    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection(engine.host, port)
    assert await asyncio.wait_for(idle.read(), 4) == b""  # before the keep-alive timeout
    writer.close()
    sent, read_task = engine.requests[0].events_sent, asyncio.create_task(stream.read())
    await wait_for_decode_steps(engines, http)
    assert (engine.requests[0].events_sent, read_task.done()) == (sent, False)

    await engine.set_failure(None)
    with pytest.raises(aiohttp.ClientPayloadError):
        await read_task
    assert engine.port == port
    assert await get_metric_sum(http, engine, GENERATED) == 0
    assert await get_metric_sum(http, engine, "process_start_time_seconds") > started
    assert (await post_request(http, engine, CHAT)).status == 200


async def test_failure_mode_is_set_and_cleared_over_http(engines, http):
    engine = await engines.start()

    async def put_failure(failure):
        response = await http.put(f"{engine.url}/simulator/failure", json={"failure": failure})
        return response.status, (await post_request(http, engine, CHAT)).status

    assert await put_failure("overload") == (204, 503)
    assert await put_failure("unknown") == await put_failure(["wedge"]) == (400, 503)
    assert await put_failure(None) == (204, 200)
    with pytest.raises(aiohttp.ClientConnectionError):
        await put_failure("sigterm")


@pytest.mark.parametrize("after_events", [0, 3])
async def test_injected_error_event_follows_after_events(engines, http, after_events):
    engine = await engines.start()
    engine.inject_fault(StreamError(500, after_events, "broken"), times=2)

    *chunks, event, done = await read_stream_events(http, engine, CHAT)

    assert (len(chunks), done) == (after_events, "[DONE]")
    assert (event["error"]["code"], event["error"]["message"]) == (500, "broken")
    assert [(await post_request(http, engine, CHAT)).status for _ in range(2)] == [500, 200]


async def test_kv_transfer_wait_is_reported_as_deferred_not_capacity(engines, http):
    options = {"connector": "mooncake", "bootstrap_port": reserve_ports(1)[0]}
    await engines.start(role="prefill", **options)
    decode = await engines.start(
        role="decode", hardware=Hardware(prefill_tokens_per_second=1e-6), **options
    )
    params = {
        "do_remote_prefill": True,
        "transfer_id": "never sent",
        "remote_engine_id": "any",
        "remote_bootstrap_addr": f"http://127.0.0.1:{options['bootstrap_port']}",
    }
    field_sets = [{"kv_transfer_params": params}, {}, {}, {}]
    streams = [
        await post_request(http, decode, CHAT, stream=True, **fields) for fields in field_sets
    ]

    by_reason = "vllm:num_requests_waiting_by_reason"
    assert await get_metric_sum(http, decode, by_reason, reason="deferred") == 1
    assert await get_metric_sum(http, decode, by_reason, reason="capacity") == 2
    assert await get_metric_sum(http, decode, "vllm:num_requests_waiting") == 3
    for stream in streams:
        stream.close()
