import json

import pytest

from router.protocol.events import has_token, parse_error


@pytest.mark.parametrize(
    ("event", "status"),
    [
        (
            {"error": {"message": "EngineCore died", "type": "InternalServerError", "code": 500}},
            500,
        ),
        ({"error": {"message": "The request queue is full.", "code": 500}}, 503),
        ({"object": "error", "message": "too long", "type": "BadRequestError", "code": 400}, 400),
        ({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}, 503),
        ({"type": "error", "code": "rate_limit_exceeded", "message": "slow down"}, 429),
        ({"type": "response.failed", "response": {"error": {"code": "server_error"}}}, 500),
        ({"type": "response.failed", "response": {"error": None}}, 500),
        ({"error": "out of memory"}, 500),
        ({"type": "response.created", "response": {"error": None}}, None),
        ({"choices": [{"delta": {"content": "error"}}], "error": None}, None),
        (["error"], None),
    ],
)
def test_parse_error_recognizes_each_engine_format(event, status):
    error = parse_error(json.dumps(event).encode())
    assert (error and error.status) == status


@pytest.mark.parametrize(
    ("choice", "is_token"),
    [
        ({"delta": {"role": "assistant", "content": ""}}, False),
        ({"delta": {"role": "assistant", "content": None, "tool_calls": None}}, False),
        ({"delta": {"role": "assistant", "content": "Hi"}}, True),
        ({"delta": {"role": "assistant", "reasoning_content": "Hm"}}, True),
        ({"delta": {"role": "assistant"}, "finish_reason": "length"}, True),
        ({"delta": {"content": ""}}, True),
        ({"text": ""}, True),
    ],
)
def test_role_only_delta_is_not_a_token(choice, is_token):
    assert has_token(b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()) == is_token
