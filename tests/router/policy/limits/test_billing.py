"""Billing of responses whose usage is missing, late, or in a non-standard format."""

import asyncio
import io
import json
import struct

import aiohttp
import pytest

from testkit.disaggregated import deploy_disaggregated
from testkit.engine import Hang
from testkit.manifests import build_model_route, with_annotations
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.tenants import build_auth_config, get_auth_headers
from testkit.wait import wait_until
from testkit.wire import (
    SSE_HEAD,
    build_sized_response,
    build_write_script,
    encode_chunk,
    run_scripted_engine,
)

AUTH = get_auth_headers("a")
AUDIO = "/v1/audio/transcriptions"
BODIES = {
    CHAT: build_chat_body(),
    "/v1/completions": {"model": "demo", "prompt": "Hi"},
    "/v1/messages": build_chat_body(),
    "/v1/responses": {"model": "demo", "input": "Hi"},
}


@pytest.fixture
def start_router(routers, tmp_path):
    def start_router(*documents, sections=None, **options):
        return routers.start(
            *documents, config=build_auth_config(tmp_path, sections, a={}), **options
        )

    return start_router


async def get_bill(router):
    """Return the input and output tokens, on which the metrics and the access log must agree."""
    await router.wait_until_idle()
    name, directions = "inferlane_tenant_tokens_total", ("input", "output")
    bill = [await router.get_metric(name, tenant="a", direction=d) for d in directions]
    lines = await router.read_access_log(await router.get_metric("kthena_router_requests_total"))
    assert [sum(line.get(f"{d}_tokens", 0) for line in lines) for d in directions] == bill
    assert [
        await router.get_metric("kthena_router_tokens_total", token_type=d) for d in directions
    ] == bill
    return tuple(bill)


def build_event(**fields):
    return encode_chunk(b"data: %b\n\n" % json.dumps(fields, separators=(",", ":")).encode())


def build_form(audio=b"RIFF"):
    form = aiohttp.FormData({"model": "demo"})
    form.add_field("file", io.BytesIO(audio), filename="a.wav")
    return form


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
@pytest.mark.parametrize("tokens_per_event", [1, 4, 500])
async def test_interrupted_stream_is_billed_by_its_tokens(
    start_router, engines, path, tokens_per_event
):
    engine = await engines.start(stream_interval=tokens_per_event)
    engine.inject_fault(Hang(after_events=44))
    router = await start_router(*build_backend_manifests("demo", engine))
    limits = {"max_tokens": 30_000, "stream": True}
    async with router.session.post(
        router.url + path, json=BODIES[path] | limits, headers=AUTH
    ) as stream:
        events = [await stream.content.readuntil(b"\n\n") for _ in range(44)]
        stream.close()
    frames = {CHAT: 1, "/v1/completions": 0}[path]
    expected = 1 + (43 - frames) * tokens_per_event
    assert (await get_bill(router))[1] == pytest.approx(expected, rel=0.03)
    assert not any(b'"completion_tokens"' in event for event in events)


async def test_interrupted_stream_of_a_continued_route_is_billed_by_its_tokens(
    start_router, engines
):
    engine = await engines.start(stream_interval=10)
    engine.inject_fault(Hang(after_events=12))
    route = with_annotations(build_model_route("demo"), continue_streams="true")
    router = await start_router(*build_backend_manifests("demo", engine), route)
    async with router.open_stream(headers=AUTH, max_tokens=999, seed=1) as stream:
        for _ in range(12):
            await stream.content.readuntil(b"\n\n")
        stream.close()
    assert (await get_bill(router))[1] == 101


@pytest.mark.parametrize("stream", [False, True])
async def test_undelivered_output_is_charged_by_time(start_router, engines, stream):
    engine = await engines.start(step=0.02, stream_interval=100_000)
    router = await start_router(
        *build_backend_manifests("demo", engine), environment={"METRICS_SCRAPE_INTERVAL": "50ms"}
    )
    request = asyncio.create_task(router.send_chat(headers=AUTH, stream=stream, max_tokens=50_000))
    [state] = router.app.fleet.engines
    await wait_until(lambda: (state.metrics.latest.processed_tokens or 0) > 75)
    request.cancel()
    _, output = await get_bill(router)
    assert output == pytest.approx(state.metrics.latest.processed_tokens, rel=0.3)


async def test_time_based_charge_stops_at_max_tokens(start_router, engines):
    engine = await engines.start()
    engine.inject_fault(Hang())
    router = await start_router(*build_backend_manifests("demo", engine))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(router.send_chat(headers=AUTH, max_tokens=3), 0.4)
    assert (await get_bill(router))[1] == 3


@pytest.mark.parametrize(
    ("content_type", "response", "expected_input"),
    [
        ("json", {"text": "four" * 10, "usage": {"type": "duration", "seconds": 30}}, 3000),
        ("json", {"text": "four" * 10, "duration": "12.5", "segments": []}, 1250),
        ("json", {"text": "four" * 10}, 200),
        ("text", "four" * 10, 200),
    ],
)
async def test_audio_is_charged_by_its_duration(
    start_router, content_type, response, expected_input
):
    body = (json.dumps(response) if content_type == "json" else response).encode()
    reply = build_sized_response(body, b"Content-Type: application/%b\r\n" % content_type.encode())
    async with run_scripted_engine(build_write_script(reply)) as engine:
        router = await start_router(*build_backend_manifests("demo", engine))
        await router.post(AUDIO, data=build_form(bytes(31_800)), headers=AUTH)
    assert await get_bill(router) == (
        pytest.approx(expected_input, rel=0.02),
        pytest.approx(10, abs=1),
    )


async def test_audio_spends_a_token_limit(start_router, engines):
    limit = {"tenants": {"a": {"rateLimit": {"inputTokensPerUnit": 100, "unit": "day"}}}}
    router = await start_router(
        *build_backend_manifests("demo", await engines.start()), sections=limit
    )
    responses = [
        await router.post(AUDIO, data=build_form(bytes(64_000)), headers=AUTH) for _ in range(2)
    ]
    assert [response.status for response in responses] == [200, 429]


async def test_background_response_requires_max_output_tokens(start_router, engines):
    engine = await engines.start()
    router = await start_router(*build_backend_manifests("demo", engine))
    response = await router.post(
        "/v1/responses", BODIES["/v1/responses"] | {"background": True}, headers=AUTH
    )
    assert (response.status, response.error["param"]) == (400, "max_output_tokens")


async def test_anthropic_iterations_are_summed(start_router):
    iterations = [
        {"type": "compaction", "input_tokens": 180_000, "output_tokens": 3500},
        {"type": "message", "input_tokens": 4, "cache_read_input_tokens": 6, "output_tokens": 7},
    ]
    usage = {"input_tokens": 10, "output_tokens": 7, "iterations": iterations}
    body = json.dumps({"type": "message", "stop_reason": "end_turn", "usage": usage}).encode()
    async with run_scripted_engine(build_write_script(build_sized_response(body))) as engine:
        router = await start_router(*build_backend_manifests("demo", engine))
        await router.post("/v1/messages", build_chat_body(), headers=AUTH)
    assert await get_bill(router) == (180_010, 3507)


async def test_token_counting_is_not_billed(start_router):
    body = b'{"input_tokens":9,"usage":{"input_tokens":9}}'
    async with run_scripted_engine(build_write_script(build_sized_response(body))) as engine:
        router = await start_router(*build_backend_manifests("demo", engine))
        await router.post("/v1/messages/count_tokens", build_chat_body(), headers=AUTH)
    assert await get_bill(router) == (0, 0)


@pytest.mark.parametrize("flow", ["mooncake", "lmcache"])
@pytest.mark.parametrize("stream", [False, True])
async def test_pair_reports_prefill_pods_cached_tokens_to_client(engines, routers, flow, stream):
    pair = await deploy_disaggregated(engines, routers, flow)
    fields = {"model": "demo", "max_tokens": 2, "stream": stream}
    options = {"stream_options": {"include_usage": True}} if stream else {}

    async def get_usage(path, prompt, **extra_fields):
        body = build_chat_body(content=prompt) | {"input": prompt} | fields | extra_fields
        # The decode engine then reports the prompt as cached, as it does after a transfer.
        async with pair.router.session.post(pair.decode.url + path, json=body) as warm_up:
            await warm_up.read()
        response = await pair.router.post(path, body)
        documents = response.events if stream else [response.json]
        usages = (d.get("response", d).get("usage") for d in documents if d != "[DONE]")
        return list(filter(None, usages))[-1]

    chat = await get_usage(CHAT, "chat" * 1000, **options)
    assert chat["prompt_tokens_details"]["cached_tokens"] == 0
    response = await get_usage("/v1/responses", "resp" * 1000)
    assert response["input_tokens_details"]["cached_tokens"] == 0
    message = await get_usage("/v1/messages", "text" * 1000)
    assert (message["cache_read_input_tokens"], message["input_tokens"] >= 1000) == (0, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ['}"\\' * (1 << 19), "\ud800"], ids=["large", "lone surrogate"])
async def test_usage_in_echoed_request_fields_is_not_billed(start_router, text, stream):
    forged = {"usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    response = {"id": "resp_1", "instructions": text, "tools": [{"parameters": forged}]}
    response |= {"usage": {"input_tokens": 50_000, "output_tokens": 8000}, "metadata": forged}
    event = build_event(type="response.completed", response=response)
    reply = (
        SSE_HEAD + event + encode_chunk(b"")
        if stream
        else build_sized_response(json.dumps(response).encode())
    )
    async with run_scripted_engine(build_write_script(reply)) as engine:
        router = await start_router(*build_backend_manifests("demo", engine))
        body = BODIES["/v1/responses"] | {"stream": stream}
        async with router.session.post(router.url + "/v1/responses", json=body, headers=AUTH) as r:
            await r.read()
    assert await get_bill(router) == (50_000, 8000)


@pytest.mark.parametrize("is_one_packet", [False, True])
@pytest.mark.parametrize("position", ["finish chunk", "trailing chunk", "every chunk"])
async def test_client_gets_final_usage_that_comes_with_choices(
    start_router, position, is_one_packet
):
    usage = {"prompt_tokens": 100, "completion_tokens": 2}
    running = {"usage": usage | {"completion_tokens": 1}} if position == "every chunk" else {}
    token = build_event(choices=[{"index": 0, "delta": {"content": "a"}}], **running)
    finish = [{"index": 0, "delta": {}, "finish_reason": "stop"}]
    ending = [build_event(choices=finish, usage=usage)]
    if position == "trailing chunk":
        ending = [build_event(choices=finish), build_event(choices=[{"delta": {}}], usage=usage)]
    pieces = [SSE_HEAD, token, token, *ending, encode_chunk(b"data: [DONE]\n\n"), encode_chunk(b"")]

    async def script(writer):
        for piece in [b"".join(pieces)] if is_one_packet else pieces:
            writer.write(piece)
            await asyncio.sleep(0.02)

    async with run_scripted_engine(script) as engine:
        router = await start_router(*build_backend_manifests("demo", engine))
        options = {"include_usage": True}
        response = await router.send_chat(headers=AUTH, stream=True, stream_options=options)
    assert [event["usage"] for event in response.events[:-1] if "usage" in event] == [usage]
    assert await get_bill(router) == (100, 2)


@pytest.mark.parametrize(
    ("path", "fields", "expected_output"),
    [
        ("/v1/completions", {"prompt": ["Hi"] * 20}, 60),
        ("/v1/completions", {"prompt": [[1, 2], [3]], "n": 2.0}, 12),
        ("/v1/completions", {"prompt": [1, 2, 3]}, 3),
        ("/v1/completions", {"prompt": "Hi", "n": "20"}, 60),
        ("/v1/completions", {"prompt": "Hi", "n": "inf"}, 3),
        ("/v1/completions", {"prompt": "Hi", "n": "nan"}, 3),
        ("/v1/completions", {"prompt": "Hi", "max_completion_tokens": 1}, 3),
        ("/v1/messages", {"messages": [], "max_completion_tokens": 1, "n": 2}, 3),
        (CHAT, {"messages": [], "max_completion_tokens": "5"}, 5),
        (f"{CHAT}/batch", {"messages": [build_chat_body()["messages"]] * 20}, 60),
        ("/v1/embeddings", {"input": ["Hi"] * 20}, 0),
    ],
)
async def test_abandoned_request_is_billed_for_each_sequence(
    start_router, path, fields, expected_output
):
    async with run_scripted_engine(lambda writer: asyncio.sleep(5)) as engine:
        router = await start_router(*build_backend_manifests("demo", engine))
        body = {"model": "demo", "max_tokens": 3} | fields
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(router.post(path, body, headers=AUTH), 0.4)
        assert (await get_bill(router))[1] == expected_output


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
@pytest.mark.parametrize(
    ("text", "expected_output"),
    [
        ("123", 300),
        (" 1 2", 250),
        (" 123", 100),
        ("\u0101", 100),
        (" one", 100),
        (" one" * 4, 400),
        (" one" * 500, 50_000),
    ],
    ids=["digits", "spaced digits", "lone number", "escape", "1 token", "4 tokens", "500 tokens"],
)
async def test_interrupted_stream_without_running_usage_is_billed_by_its_text(
    start_router, path, text, expected_output
):
    event = {
        "/v1/messages": build_event(type="content_block_delta", delta={"text": text}),
        "/v1/responses": build_event(type="response.output_text.delta", delta=text),
    }[path]

    async def script(writer):
        writer.write(SSE_HEAD + event * 100)
        await asyncio.sleep(5)

    async with run_scripted_engine(script) as engine:
        router = await start_router(*build_backend_manifests("demo", engine))
        body = BODIES[path] | {"stream": True}
        async with router.session.post(router.url + path, json=body, headers=AUTH) as stream:
            for _ in range(100):
                await stream.content.readuntil(b"\n\n")
            stream.close()
        assert (await get_bill(router))[1] == expected_output


def build_wav(size, sample_rate=44_100, codec=1, byte_rate=176_400):
    format_chunk = struct.pack("<4sIHHIIHH", b"fmt ", 16, codec, 2, sample_rate, byte_rate, 4, 16)
    return (b"RIFF\0\0\0\0WAVEJUNK\1\0\0\0x\0" + format_chunk + b"data\0\0\0\0").ljust(size, b"\0")


def build_flac(size, seconds, sample_rate=44_100):
    stream_info = sample_rate << 44 | 1 << 41 | 15 << 36 | seconds * sample_rate
    return (b"fLaC\x80\0\0\x22" + bytes(10) + stream_info.to_bytes(8)).ljust(size, b"\0")


@pytest.mark.parametrize(
    ("audio", "expected_input"),
    [
        pytest.param(build_wav(352_800), 200, id="WAV"),
        pytest.param(build_wav(352_800, byte_rate=1 << 30), 200, id="WAV with a false byte rate"),
        pytest.param(build_wav(320_000, sample_rate=1 << 30), 2000, id="implausible WAV"),
        pytest.param(build_wav(320_000, sample_rate=0), 2000, id="WAV without a sample rate"),
        pytest.param(build_wav(320_000, codec=0x55), 2000, id="compressed WAV"),
        pytest.param(build_flac(320_000, seconds=3), 300, id="FLAC"),
        pytest.param(build_flac(320_000, seconds=1), 2000, id="FLAC larger than its samples"),
        pytest.param(build_flac(320_000, seconds=0), 2000, id="FLAC without a duration"),
    ],
)
async def test_audio_without_usage_is_billed_by_a_plausible_header(
    start_router, audio, expected_input
):
    async with run_scripted_engine(
        build_write_script(build_sized_response(b'{"text":"Hi"}'))
    ) as engine:
        router = await start_router(*build_backend_manifests("demo", engine))
        await router.post("/v1/audio/translations", data=build_form(audio), headers=AUTH)
    assert (await get_bill(router))[0] == pytest.approx(expected_input, rel=0.01)


@pytest.mark.parametrize("is_first_streamed", [False, True])
async def test_interrupted_follow_up_is_billed_for_the_previous_responses(
    start_router, engines, is_first_streamed
):
    engine = await engines.start()
    router = await start_router(*build_backend_manifests("demo", engine))
    body = BODIES["/v1/responses"] | {"max_output_tokens": 2}
    fields = {"input": "four" * 10_000, "stream": is_first_streamed}
    first = await router.post("/v1/responses", body | fields, headers=AUTH)
    previous = first.events[0]["response"] if is_first_streamed else first.json
    fields = {"previous_response_id": previous["id"], "stream": True}
    second = await router.post("/v1/responses", body | fields, headers=AUTH)
    input_before, _ = await get_bill(router)
    engine.inject_fault(Hang(after_events=10))
    fields |= {"previous_response_id": second.events[0]["response"]["id"], "max_output_tokens": 99}
    url = router.url + "/v1/responses"
    async with router.session.post(url, json=body | fields, headers=AUTH) as stream:
        await stream.content.readuntil(b"\n\n")
        stream.close()
    assert (await get_bill(router))[0] - input_before == pytest.approx(10_000, rel=0.01)
