"""The simulator's output has the same structure as captures from a real vLLM."""

import json

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from router.simulator.cache import BlockCache
from router.simulator.kv_events import KvEventPublisher
from router.simulator.options import EngineOptions, Hardware
from testkit.captures import read_capture, read_kv_event_messages
from testkit.engine import StreamError
from testkit.wait import wait_until
from tests.router.simulator.engine_client import (
    CHAT,
    MESSAGES,
    QUESTION,
    RESPONSES,
    get_metric_families,
    get_metric_sum,
    parse_events,
    parse_named_events,
    post_request,
)

# The simulator omits these fields, and may omit any that is null in the capture.
OMITTED_FIELDS = {
    *("background", "max_output_tokens", "service_tier", "truncation"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty"),
    *("created_cache_tokens", "input_tokens_per_turn", "cached_tokens_per_turn"),
    *("tool_output_tokens", "output_tokens_per_turn", "tool_output_tokens_per_turn"),
}
# Fields that are compared by value, not only by type.
EXACT_FIELDS = {"type", "object", "role", "status", "finish_reason", "stop_reason", "code", "param"}
CAPTURED_TOKENS = 8


def find_differences(actual, expected, path=""):
    if type(actual) is not type(expected):
        yield f"{path}: {actual!r} is not like {expected!r}"
    elif isinstance(expected, dict):
        yield from (f"{path}.{key} is extra" for key in actual.keys() - expected.keys())
        for key, value in expected.items():
            if key not in actual:
                if value is not None and key not in OMITTED_FIELDS:
                    yield f"{path}.{key} is missing"
            elif key in EXACT_FIELDS and actual[key] != value:
                yield f"{path}.{key}: {actual[key]!r} is not {value!r}"
            else:
                yield from find_differences(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        if bool(actual) != bool(expected):
            yield f"{path}: only one list is empty"
        for index, pair in enumerate(zip(actual, expected, strict=False)):
            yield from find_differences(*pair, f"{path}[{index}]")


def find_stream_differences(stream, capture):
    actual, expected = parse_named_events(stream), parse_named_events(read_capture(capture))
    assert [name for name, _ in actual] == [name for name, _ in expected]
    return list(find_differences([data for _, data in actual], [data for _, data in expected]))


def test_comparison_finds_each_kind_of_difference():
    actual = {"extra": 1, "type": "a", "count": "1", "items": []}
    expected = {"missing": 1, "null": None, "type": "b", "count": 1, "items": [1]}
    paths = [line.split()[0].strip(".:") for line in find_differences(actual, expected)]
    assert paths == ["extra", "missing", "type", "count", "items"]


@pytest.mark.parametrize(
    ("capture", "path", "fields"),
    [
        ("chat-stream.sse", CHAT, {"stream_options": {"include_usage": True}}),
        ("chat-stream-token-ids.sse", CHAT, {"return_token_ids": True}),
        ("responses-stream.sse", RESPONSES, {}),
    ],
)
async def test_stream_matches_captured_events(engines, http, capture, path, fields):
    engine = await engines.start(output_tokens=CAPTURED_TOKENS)
    response = await post_request(http, engine, path, stream=True, **fields)
    assert response.content_type == "text/event-stream"
    assert find_stream_differences(await response.read(), capture) == []


async def test_messages_stream_differs_from_capture_only_in_stop_reason(engines, http):
    response = await post_request(http, await engines.start(), MESSAGES, stream=True, max_tokens=7)
    assert find_stream_differences(await response.read(), "messages-stream.sse") == [
        "[10].delta.stop_reason: 'max_tokens' is not 'end_turn'"
    ]


async def test_only_final_messages_usage_excludes_cached_tokens(engines, http):
    engine = await engines.start()
    body = {"system": "Be brief. " * 20, "stream": True}
    await (await post_request(http, engine, MESSAGES, **body)).read()
    actual = await (await post_request(http, engine, MESSAGES, **body)).read()
    for stream in (read_capture("messages-stream.sse"), actual):
        start, *_, delta, _ = parse_events(stream)
        total, last = start["message"]["usage"]["input_tokens"], delta["usage"]
        assert total == last["input_tokens"] + last["cache_read_input_tokens"]
        assert total > last["input_tokens"]


async def test_unary_responses_match_final_events_of_captured_streams(engines, http):
    engine = await engines.start()
    response, chat, message = [
        await (await post_request(http, engine, path)).json()
        for path in (RESPONSES, CHAT, MESSAGES)
    ]
    expected_response = parse_events(read_capture("responses-stream.sse"))[-1]["response"]
    expected_usage = parse_events(read_capture("chat-stream.sse"))[-2]["usage"]
    start, block, *_, delta, _ = parse_events(read_capture("messages-stream.sse"))
    expected_message = start["message"] | {
        "content": [block["content_block"]],
        "stop_reason": "max_tokens",
        "usage": delta["usage"],
    }
    actual, expected = (
        [response, chat["usage"], message],
        [expected_response, expected_usage, expected_message],
    )
    assert list(find_differences(actual, expected)) == []


async def test_errors_match_captures(engines, http):
    engine = await engines.start(max_model_len=100)
    response = await post_request(http, engine, CHAT, messages=[QUESTION] * 100)
    assert response.status == 400
    assert (
        list(
            find_differences(await response.json(), json.loads(read_capture("error-too-long.json")))
        )
        == []
    )

    engine.inject_fault(StreamError(400))
    response = await post_request(http, engine, CHAT, stream=True)
    assert response.status == 200
    assert find_stream_differences(await response.read(), "error-in-stream.sse") == []


async def test_metric_names_types_and_labels_match_vllm(engines, http):
    def describe_series(family):
        exact_labels = ("reason", "sleep_state")
        return family.type, {
            (
                sample.name,
                *sorted(
                    (label, value if label in exact_labels else "")
                    for label, value in sample.labels.items()
                ),
            )
            for sample in family.samples
        }

    expected = {
        family.name: family
        for family in text_string_to_metric_families(read_capture("metrics.txt").decode())
    }
    actual = {
        family.name: family for family in await get_metric_families(http, await engines.start())
    }
    [cache] = actual.pop("vllm:cache_config_info").samples

    assert {name: describe_series(actual[name]) for name in actual} == {
        name: describe_series(expected[name]) for name in actual
    }
    assert cache.labels.keys() <= expected["vllm:cache_config_info"].samples[0].labels.keys()
    required = ("num_requests_waiting_by_reason", "engine_sleep_state")
    assert {f"vllm:{name}" for name in (*required, "prompt_tokens", "generation_tokens")} <= set(
        actual
    )


async def test_cache_config_reports_total_blocks_and_per_rank_tokens(engines, http):
    engine = await engines.start(data_parallel=2, hardware=Hardware(cache_tokens=1600))
    [cache] = [
        family
        for family in await get_metric_families(http, engine)
        if family.name == "vllm:cache_config_info"
    ]
    sizes = [
        (sample.labels["num_gpu_blocks"], sample.labels["kv_cache_size_tokens"])
        for sample in cache.samples
    ]
    assert sizes == [("200", "1600")] * 2


async def test_model_list_has_vllm_model_card_fields(engines, http):
    """No capture has this list. The fields are from vLLM's source, without `permission`."""
    engine = await engines.start()
    models = await (await http.get(f"{engine.url}/v1/models")).json()
    card = {"id": "", "object": "model", "created": 0, "owned_by": "", "root": "", "parent": None}
    expected = {"object": "list", "data": [card | {"max_model_len": 0}]}
    assert list(find_differences(models, expected)) == []


@pytest.mark.parametrize(("path", "sent"), [(CHAT, 0), (MESSAGES, 0), (RESPONSES, 2)])
async def test_only_responses_api_sends_events_before_first_token(engines, http, path, sent):
    engine = await engines.start(hardware=Hardware(prefill_tokens_per_second=1e-6))
    async with await post_request(http, engine, path, stream=True):
        await wait_until(lambda: get_metric_sum(http, engine, "vllm:num_requests_running"))
        assert engine.requests[0].events_sent == sent


async def test_render_returns_prompt_token_ids_without_inference(engines, http):
    engine = await engines.start()
    response = await http.post(f"{engine.url}{CHAT}/render", json={"messages": [QUESTION]})
    token_ids = (await response.json())["token_ids"]
    assert await get_metric_sum(http, engine, "vllm:prompt_tokens_total") == 0

    chat = await (await post_request(http, engine, CHAT, return_token_ids=True)).json()
    assert token_ids == chat["prompt_token_ids"]
    assert len(token_ids) == chat["usage"]["prompt_tokens"]


def test_kv_events_match_vllm_captures():
    cache, sent = BlockCache(2), []
    publisher = KvEventPublisher(EngineOptions(), 0, cache, sent.append)
    cache.reset()
    publisher.flush()
    for block in (1, 2, 3):
        cache.acquire([block], 0, lambda start, end: [7] * 16)
        cache.release([block], 0, 1, lambda start, end: [])
        publisher.flush()
    expected = read_kv_event_messages()
    assert [frames[:2] for frames in sent] == [frames[:2] for frames in expected[:3]]
    for actual, expected_frames in ((sent[0], expected[7]), (sent[2], expected[8])):
        batches = [msgspec.msgpack.decode(frames[2]) for frames in (actual, expected_frames)]
        assert [list(map(type, batch)) for batch in batches] == [[float, list, int]] * 2
        for event, expected_event in zip(batches[0][1], batches[1][1], strict=True):
            assert list(event) == list(expected_event)
            assert not list(find_differences(event, expected_event))
