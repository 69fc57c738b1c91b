"""An aborted generation is retried or reported, in every format that engines use for it."""

import json

import pytest

from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wire import (
    SSE_HEAD,
    build_sized_response,
    build_write_script,
    encode_chunk,
    run_scripted_engine,
)

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
USAGE = {"input_tokens": 3, "output_tokens": 1}
MESSAGE_START = {"type": "message_start", "message": {"role": "assistant", "usage": USAGE}}
MESSAGE_TOKEN = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hi"}}
MESSAGE_STOP = {"type": "message_stop"}
CHAT_TOKEN = {"choices": [{"delta": {"content": "Hi"}}]}
RESPONSE_TOKEN = {"type": "response.output_text.delta", "delta": "Hi"}


def build_message_delta(stop_reason):
    return {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": USAGE}


def build_stream(*documents):
    events = (b"data: %b\n\n" % json.dumps(document).encode() for document in documents)
    return SSE_HEAD, *map(encode_chunk, events), encode_chunk(b"")


async def send_to_scripted_engine(routers, path, pieces, stream):
    async with run_scripted_engine(build_write_script(*pieces)) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        response = await router.post(path, build_chat_body(input="Hi", stream=stream))
    [line] = await router.read_access_log()
    return response, len(engine.request_heads), line


@pytest.mark.parametrize(
    ("path", "document"),
    [
        (CHAT, {"choices": [{"finish_reason": "abort"}]}),
        (CHAT, {"choices": [{"finish_reason": "server_interrupted"}]}),
        (MESSAGES, {"type": "message", "content": [], "usage": USAGE}),
        (RESPONSES, {"status": "failed", "error": {"code": "server_error", "message": "Aborted"}}),
        (RESPONSES, {"object": "response", "status": "cancelled", "usage": USAGE}),
    ],
)
async def test_aborted_unary_response_is_retried_and_then_an_error(routers, path, document):
    response, attempts, line = await send_to_scripted_engine(
        routers, path, [build_sized_response(json.dumps(document).encode())], False
    )
    assert (response.status >= 500, attempts, "error" in line) == (True, 3, True)


ABORTED_ENDINGS = [
    (CHAT, CHAT_TOKEN, [{"choices": [{"delta": {}, "finish_reason": "abort"}]}]),
    (CHAT, CHAT_TOKEN, [{"choices": [{"delta": {}, "finish_reason": "server_interrupted"}]}]),
    (MESSAGES, MESSAGE_TOKEN, [build_message_delta(None), MESSAGE_STOP]),
    (
        RESPONSES,
        RESPONSE_TOKEN,
        [{"type": "response.completed", "response": {"status": "cancelled", "usage": USAGE}}],
    ),
]


@pytest.mark.parametrize(("path", "token", "ending"), ABORTED_ENDINGS)
async def test_stream_aborted_before_a_token_is_retried_and_then_502(routers, path, token, ending):
    opening = [MESSAGE_START, {"type": "content_block_stop"}] if path == MESSAGES else []
    response, attempts, _ = await send_to_scripted_engine(
        routers, path, build_stream(*opening, *ending), True
    )
    assert (response.status, attempts) == (502, 3)


@pytest.mark.parametrize(("path", "token", "ending"), ABORTED_ENDINGS)
async def test_stream_aborted_after_a_token_ends_with_an_error_event(routers, path, token, ending):
    response, attempts, line = await send_to_scripted_engine(
        routers, path, build_stream(token, *ending), True
    )
    assert (attempts, "error" in line) == (1, True)
    assert "aborted" in response.events[-1]["error"]["message"]
    assert not {"message_stop", "response.completed"} & {e.get("type") for e in response.events}


async def test_message_delta_without_a_stop_reason_may_precede_one_that_has_it(routers):
    documents = (
        MESSAGE_TOKEN,
        build_message_delta(None),
        build_message_delta("end_turn"),
        MESSAGE_STOP,
    )
    response, _, line = await send_to_scripted_engine(
        routers, MESSAGES, build_stream(*documents), True
    )
    assert (response.events, "error" in line) == (list(documents), False)


@pytest.mark.parametrize(
    "last",
    [
        {"choices": [{"delta": {"content": "see data: here"}}]},
        {"choices": [{"delta": {"content": "\ndata: [DONE]\n\n"}}]},
        {"choices": [{"delta": {"content": ""}}]},
        {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": {"type": "error"}}}]}}]},
    ],
)
async def test_chat_stream_that_stops_without_a_finish_reason_is_an_error(routers, last):
    response, _, line = await send_to_scripted_engine(
        routers, CHAT, build_stream(CHAT_TOKEN, last), True
    )
    assert response.events[-1]["error"]["code"] == "stream_interrupted"
    assert line["output_tokens"] == 2


async def test_400_that_quotes_the_queue_full_message_is_not_an_overload(routers):
    error = {"error": {"message": "bad role 'The request queue is full.'", "code": 400}}
    _, attempts, _ = await send_to_scripted_engine(routers, CHAT, build_stream(error), True)
    assert attempts == 1
