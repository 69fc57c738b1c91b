"""An interrupted stream is continued on another engine, invisibly to the client."""

import asyncio
import json

import openai
import orjson
import pytest

from testkit.captures import read_capture
from testkit.disaggregated import deploy_disaggregated
from testkit.engine import ErrorStatus, Hang, Reset, StreamError
from testkit.manifests import build_model_route, build_provider, with_annotations
from testkit.router import build_backend_manifests
from testkit.wait import wait_until
from testkit.wire import SSE_HEAD, build_write_script, encode_chunk, run_scripted_engine
from tests.router.simulator.engine_client import (
    BODIES,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    extract_output_text,
)

pytestmark = pytest.mark.compiled_only

CONTINUING_ROUTE = with_annotations(build_model_route("demo"), continue_streams="true")
CONTINUATIONS_METRIC = "inferlane_continuations_total"
USAGE = {"stream_options": {"include_usage": True}}
VOLATILE_FIELDS = ("id", "item_id", "created", "created_at", "system_fingerprint", "cached_tokens")


@pytest.fixture
def start_router(routers):
    def start_router(*pods, **settings):
        sglang = getattr(pods[0], "options", None) and pods[0].options.flavor == "sglang"
        documents = build_backend_manifests(
            "demo", *pods, inferenceEngine="SGLang" if sglang else "vLLM"
        )
        return routers.start(*documents, CONTINUING_ROUTE, **settings)

    return start_router


async def send_stream(router, path=CHAT, limit=30, **fields):
    limits = {"max_output_tokens" if path == RESPONSES else "max_tokens": limit} if limit else {}
    body = {"model": "demo", "stream": True} | BODIES[path] | limits | fields
    return await router.post(path, body)


def normalize(value):
    """Remove the fields that differ between any two responses."""
    if isinstance(value, dict):
        return {
            n: normalize(v) for n, v in value.items() if n not in VOLATILE_FIELDS and v is not None
        }
    return list(map(normalize, value)) if isinstance(value, list) else value


def get_response_ids(events):
    events = [event for event in events if event != "[DONE]"]
    return {(event.get("response") or event).get("id") for event in events} - {None}


def encode_delta(text, reason=None, **fields):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": reason}
    return encode_chunk(b"data: %b\n\n" % orjson.dumps({"id": "a", "choices": [choice], **fields}))


def ends_in_error(response):
    return "error" in [event for event in response.events if event != "[DONE]"][-1]


@pytest.mark.parametrize(("fault", "limit"), [(Reset(7), 30), (StreamError(500, 7), None)], ids=str)
@pytest.mark.parametrize(
    ("flavor", "path", "fields"),
    [
        ("vllm", CHAT, {}),
        ("vllm", CHAT, USAGE),
        ("vllm", CHAT, {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}),
        ("vllm", COMPLETIONS, USAGE),
        ("vllm", RESPONSES, {}),
        ("sglang", CHAT, USAGE),
        ("sglang", COMPLETIONS, {}),
    ],
)
async def test_continued_stream_has_same_events_as_uninterrupted_stream(
    routers, start_router, engines, flavor, path, fields, fault, limit
):
    engine = await engines.start(flavor=flavor, step=0.002, prefix_caching=False)
    expected = await send_stream(
        await routers.start(*build_backend_manifests("demo", engine)), path, limit, **fields
    )
    router = await start_router(engine)
    engine.inject_fault(fault, times=1)
    continued = await send_stream(router, path, limit, **fields)
    assert normalize(continued.events) == normalize(expected.events)
    assert (len(get_response_ids(continued.events)), len(engine.requests)) == (1, 3)
    await router.wait_until_idle()


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
async def test_stream_is_continued_after_any_event(start_router, engines, path):
    engine = await engines.start(prefix_caching=False)
    router = await start_router(engine)
    fields = {} if path == RESPONSES else USAGE
    expected = (await send_stream(router, path, 4, **fields)).events
    for events in range(len(expected)):
        engine.inject_fault(Reset(events), times=1)
        continued = (await send_stream(router, path, 4, **fields)).events
        assert (extract_output_text(continued), len(continued)) == (
            extract_output_text(expected),
            len(expected),
        ), events


@pytest.mark.parametrize("fields", [{}, USAGE], ids=["without usage", "with usage"])
async def test_continuation_of_one_token_hides_running_usage(start_router, engines, fields):
    engine = await engines.start(prefix_caching=False)
    router = await start_router(engine)
    expected = await send_stream(router, CHAT, 4, **fields)
    engine.inject_fault(Reset(after_events=4), times=1)  # The role and three tokens.
    continued = await send_stream(router, CHAT, 4, **fields)
    assert engine.requests[-1].json["max_tokens"] == 1
    assert normalize(continued.events) == normalize(expected.events)


async def test_multi_token_chunks_are_counted_across_several_interruptions(start_router, engines):
    pods = await engines.start_pods(3, stream_interval=4)
    router = await start_router(*pods)
    expected = await send_stream(router, limit=60, **USAGE)
    for pod in pods:
        pod.inject_fault(Reset(4), times=1)
    continued = await send_stream(router, limit=60, **USAGE)
    assert extract_output_text(continued.events) == extract_output_text(expected.events)
    assert normalize(continued.events[-2]) == normalize(expected.events[-2])
    assert (
        await router.get_metric(CONTINUATIONS_METRIC, reason="connection", result="continued") == 3
    )
    *_, line = await router.read_access_log(2)
    assert (line["output_tokens"], len(line["attempts"]), line.get("error")) == (60, 4, None)


async def test_long_stream_is_continued(start_router, engines):
    engine = await engines.start()
    router = await start_router(engine)
    expected = await send_stream(router, limit=900)
    engine.inject_fault(Reset(800), times=1)
    assert extract_output_text(
        (await send_stream(router, limit=900)).events
    ) == extract_output_text(expected.events)


@pytest.mark.parametrize("failure", ["dead-core", "wedge", "sleep", "sigterm"])
async def test_stream_is_continued_after_each_engine_failure_mode(start_router, engines, failure):
    pods = await engines.start_pods(2, step=0.005)
    environment = {"METRICS_SCRAPE_INTERVAL": "30ms"}
    router = await start_router(*pods, environment=environment, watchdog_timeout_divisor=30)
    task = asyncio.create_task(send_stream(router, limit=100))
    pod = await wait_until(lambda: next((p for p in pods if p.requests), None))
    await wait_until(lambda: pod.requests[0].events_sent > 5)
    await pod.set_failure(failure)
    continued, expected = (await task).events, (await send_stream(router, limit=100)).events
    assert (extract_output_text(continued), continued[-1]) == (
        extract_output_text(expected),
        "[DONE]",
    )
    assert await router.get_metric(CONTINUATIONS_METRIC, result="continued") == 1


@pytest.mark.parametrize("flow", ["http", "nixl", "mooncake", "sglang"])
async def test_decode_stream_is_continued_on_new_prefill_decode_pair(engines, routers, flow):
    pairs = await deploy_disaggregated(engines, routers, flow, groups=("pdd",))
    await pairs.router.apply(CONTINUING_ROUTE)
    expected = await send_stream(pairs.router, **USAGE)
    for decode in pairs.decodes:
        decode.inject_fault(Reset(6), times=1)
    continued = await send_stream(pairs.router, **USAGE)
    assert normalize(continued.events) == normalize(expected.events)
    assert len(pairs.prefill.requests) == 4
    await pairs.router.wait_until_idle()


async def test_sdk_assembles_one_response_from_two_engines(start_router, engines):
    engine = await engines.start()
    router = await start_router(engine)
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="k", max_retries=0) as sdk:
        expected = await sdk.responses.create(model="demo", input="Hi")
        engine.inject_fault(Reset(8), times=1)
        async with sdk.responses.stream(model="demo", input="Hi") as stream:
            continued = await stream.get_final_response()
    assert continued.output_text == expected.output_text
    assert continued.usage.total_tokens == expected.usage.total_tokens


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_object"}}),
        (CHAT, {"structured_outputs": {"regex": ".*"}}),
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"stop": ["\n"]}),
        (CHAT, {"seed": 0}),
        (CHAT, {"frequency_penalty": 0.5}),
        (CHAT, {"repetition_penalty": 1.1}),
        (CHAT, {"n": 2}),
        (CHAT, {"an_option_of_the_future": 1}),
        (COMPLETIONS, {"echo": True}),
        (COMPLETIONS, {"prompt": [1, 2, 3]}),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}),
        (COMPLETIONS, {"max_tokens": None}),
        (RESPONSES, {"input": [{"role": "assistant", "content": "A", "status": "incomplete"}]}),
        (MESSAGES, {}),
    ],
    ids=str,
)
async def test_unsupported_request_ends_with_error_event(start_router, engines, path, fields):
    engine = await engines.start()
    engine.inject_fault(Reset(7))
    router = await start_router(engine)
    assert (ends_in_error(await send_stream(router, path, **fields)), len(engine.requests)) == (
        True,
        1,
    )
    assert await router.get_metric(CONTINUATIONS_METRIC, result="unsupported") == 1


async def test_responses_api_on_sglang_ends_with_error_event(start_router, engines):
    engine = await engines.start(flavor="sglang")
    engine.inject_fault(Reset(7))
    router = await start_router(engine)
    assert (ends_in_error(await send_stream(router, RESPONSES)), len(engine.requests)) == (True, 1)


@pytest.mark.parametrize(
    "first_delta", [{"reasoning": "Hm"}, {"tool_calls": [{"index": 0}]}], ids=str
)
async def test_started_reasoning_or_tool_call_ends_with_error_event(start_router, first_delta):
    async def respond(writer):
        event = json.dumps({"id": "a", "choices": [{"index": 0, "delta": first_delta}]})
        writer.write(SSE_HEAD + encode_chunk(f"data: {event}\n\n".encode()))

    async with run_scripted_engine(respond) as engine:
        assert ends_in_error(await send_stream(await start_router(engine)))
    assert len(engine.request_heads) == 1


@pytest.mark.parametrize(("fields", "finish"), [({}, None), ({}, "abort"), ({"seed": 1}, "abort")])
async def test_clean_close_without_valid_finish_reason_is_an_interruption(
    start_router, fields, finish
):
    async def respond(writer):
        first, done = len(engine.request_heads) == 1, encode_chunk(b"data: [DONE]\n\n")
        writer.write(SSE_HEAD + encode_delta("A" if first else "B", None))
        await asyncio.sleep(0.05)
        reason = finish if first else "stop"
        writer.write((encode_delta("", reason) + done if reason else b"") + encode_chunk(b""))

    async with run_scripted_engine(respond) as engine:
        response = await send_stream(await start_router(engine), **fields)
    assert (extract_output_text(response.events), ends_in_error(response)) == (
        ("A", True) if fields else ("AB", False)
    )


@pytest.mark.parametrize(("path", "name"), [(CHAT, "chat"), (RESPONSES, "responses")])
async def test_captured_engine_stream_is_continued(start_router, path, name):
    capture = read_capture(f"{name}-stream.sse")
    events = capture.split(b"\n\n")
    kept = 3 if path == CHAT else 6

    async def break_once(writer):
        first = len(engine.request_heads) == 1
        body = b"\n\n".join(events[:kept]) + b"\n\n" if first else capture
        writer.write(SSE_HEAD + encode_chunk(body) + (b"" if first else encode_chunk(b"")))

    async with run_scripted_engine(break_once) as engine:
        response = await send_stream(await start_router(engine), path, 200)
    parsed = [json.loads(e.rpartition(b"data: ")[2]) for e in events if e.endswith(b"}")]
    assert (
        extract_output_text(response.events)
        == extract_output_text(parsed[:kept]) + extract_output_text(parsed)
        != extract_output_text(parsed)
    )
    assert (len(get_response_ids(response.events)), ends_in_error(response)) == (1, False)


async def test_route_without_annotation_neither_buffers_nor_continues(routers, engines):
    engine = await engines.start()
    engine.inject_fault(Hang(after_events=5), times=1)
    router = await routers.start(*build_backend_manifests("demo", engine))
    async with router.open_stream() as stream:
        assert await router.get_metric("inferlane_buffered_body_bytes") == 0
        engine.reset_connections()
        assert b"stream_interrupted" in await stream.read()
    [request] = engine.requests
    assert request.json["stream_options"] == USAGE["stream_options"]


async def test_body_over_half_the_budget_is_served_but_not_retained(start_router, engines):
    engine = await engines.start()
    router = await start_router(engine, body_memory_budget=2_000_000)
    for size, kept in ((10_000, True), (1_020_000, False)):
        engine.inject_fault(Hang(after_events=5), times=1)
        async with router.open_stream(user="x" * size) as stream:
            assert (await router.get_metric("inferlane_buffered_body_bytes") > size) == kept
            engine.reset_connections()
            assert (b"stream_interrupted" not in await stream.read()) == kept
    await router.wait_until_idle()


async def test_stream_is_continued_at_most_three_times(start_router, engines):
    engine = await engines.start()
    engine.inject_fault(Reset(3))
    assert (ends_in_error(await send_stream(await start_router(engine))), len(engine.requests)) == (
        True,
        4,
    )


async def test_rejected_continuation_ends_with_error_event(start_router, engines):
    engine = await engines.start()
    engine.inject_fault(Reset(5), times=1)
    engine.inject_fault(ErrorStatus(400))
    router = await start_router(engine)
    assert ends_in_error(await send_stream(router))
    assert await router.get_metric(CONTINUATIONS_METRIC, result="failed") == 1
    assert (await router.read_access_log())[0]["error"]["type"] == "response_forwarding"


@pytest.mark.parametrize("model", ["demo", "other"])
async def test_only_standby_with_same_model_continues_stream(routers, engines, hosted, model):
    engine, standby = await engines.start(), await engines.start(model=model)
    engine.inject_fault(Reset(5), times=1)
    engine.inject_fault(ErrorStatus(500))
    router = await routers.start(
        *build_backend_manifests("demo", engine),
        *build_backend_manifests("spare", standby, model=model)[:-1],
        build_provider("hosted", hosted.url),
        with_annotations(CONTINUING_ROUTE, continue_streams="true", fallback="hosted, spare"),
    )
    assert (ends_in_error(await send_stream(router)), hosted.requests) == (model == "other", [])


async def test_responses_input_with_lone_surrogate_is_continued(start_router, engines):
    engine = await engines.start(step=0.002)
    router = await start_router(engine)
    engine.inject_fault(Reset(7), times=1)
    response = await send_stream(
        router, RESPONSES, input=[{"role": "user", "content": "hi \ud83d"}]
    )
    assert (response.events[-1]["type"], len(engine.requests)) == ("response.incomplete", 2)


async def test_second_interruption_after_last_token_loses_no_text(start_router):
    async def respond(writer):
        first = len(engine.request_heads) == 1
        writer.write(SSE_HEAD + (encode_delta("A") if first else encode_delta("B", "stop")))
        await asyncio.sleep(0.05)

    async with run_scripted_engine(respond) as engine:
        response = await send_stream(await start_router(engine))
    assert (
        extract_output_text(response.events),
        response.events[-1],
        len(engine.request_heads),
    ) == ("AB", "[DONE]", 2)


async def test_usage_in_last_token_chunk_reaches_client(start_router):
    usage = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}
    pieces = (
        encode_delta("A"),
        encode_delta("B", "stop", usage=usage),
        encode_chunk(b"data: [DONE]\n\n"),
        encode_chunk(b""),
    )
    async with run_scripted_engine(build_write_script(SSE_HEAD, *pieces)) as engine:
        response = await send_stream(await start_router(engine), **USAGE)
    assert (response.events[-2]["usage"], response.events[-1]) == (usage, "[DONE]")


async def test_sglang_chat_that_ends_with_an_assistant_message_is_not_continued(routers, engines):
    engine = await engines.start(flavor="sglang")
    engine.inject_fault(Reset(after_events=3), times=1)
    route = with_annotations(build_model_route("demo"), continue_streams="true")
    router = await routers.start(
        *build_backend_manifests("demo", engine, inferenceEngine="SGLang"), route
    )
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    response = await router.send_chat(messages=messages, stream=True)
    assert (response.events[-1]["error"]["code"], len(engine.requests)) == ("stream_interrupted", 1)
