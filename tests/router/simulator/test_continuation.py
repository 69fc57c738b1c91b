"""A response that is interrupted after any token can be continued on another engine."""

import pytest

from tests.router.simulator.engine_client import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    QUESTION,
    RESPONSES,
    extract_output_text,
    post_request,
    read_stream_events,
)

CONTINUATION_FLAGS = {"continue_final_message": True, "add_generation_prompt": False}
USAGE = {"stream_options": {"include_usage": True}}


def build_continuation(path, text):
    if path == COMPLETIONS:
        return {"prompt": QUESTION["content"] + text}
    if path == CHAT:
        return {
            "messages": [QUESTION, {"role": "assistant", "content": text}],
            **CONTINUATION_FLAGS,
        }
    content = [{"type": "output_text", "text": text}]
    return {"input": [QUESTION, {"role": "assistant", "status": "incomplete", "content": content}]}


async def generate_stream(http, engine, path, limit=None, **fields):
    """Return the non-empty text deltas, the prompt token count and the output token count."""
    if path == RESPONSES:
        chunks = await read_stream_events(http, engine, path, max_output_tokens=limit, **fields)
        usage = chunks[-1]["response"]["usage"]
        counts = usage["input_tokens"], usage["output_tokens"]
    else:
        chunks = await read_stream_events(http, engine, path, max_tokens=limit, **USAGE, **fields)
        counts = chunks[-2]["usage"]["prompt_tokens"], chunks[-2]["usage"]["completion_tokens"]
    return [text for chunk in chunks if (text := extract_output_text([chunk]))], *counts


@pytest.mark.parametrize("limit", [None, 20])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
async def test_prefix_and_continuation_equal_uninterrupted_output(engines, http, path, limit):
    first, second = await engines.start(), await engines.start()
    pieces, prompt, output = await generate_stream(http, first, path, limit)
    assert output == (limit or 16)
    assert len(set(pieces)) == len(pieces)

    for offset in range(output):
        fields = build_continuation(path, "".join(pieces[:offset]))
        remainder = await generate_stream(http, second, path, limit and limit - offset, **fields)
        assert remainder == (pieces[offset:], prompt + offset, output - offset)


async def test_chat_without_continuation_flags_starts_new_turn(engines, http):
    engine = await engines.start()
    pieces, _, _ = await generate_stream(http, engine, CHAT, 30)
    for offset in range(1, 30):
        messages = build_continuation(CHAT, "".join(pieces[:offset]))["messages"]
        remainder, _, _ = await generate_stream(http, engine, CHAT, 30 - offset, messages=messages)
        assert remainder == pieces[: 30 - offset] != pieces[offset:]


async def test_anthropic_message_and_completed_response_item_are_not_continued(engines, http):
    engine = await engines.start()
    fields = build_continuation(CHAT, "This ans")
    message = await (await post_request(http, engine, MESSAGES, **fields)).json()
    response = await read_stream_events(http, engine, RESPONSES, input=fields["messages"])
    assert message["content"][0]["text"].startswith("This answer")
    assert extract_output_text(response).startswith("This answer")


@pytest.mark.parametrize(("flavor", "status"), [("vllm", 400), ("sglang", 200)])
async def test_only_vllm_requires_both_continuation_flags(engines, http, flavor, status):
    fields = build_continuation(CHAT, "This")
    del fields["add_generation_prompt"]
    assert (
        await post_request(http, await engines.start(flavor=flavor), CHAT, **fields)
    ).status == status


async def test_token_id_prompt_continues_output(engines, http):
    engine = await engines.start()
    role, *chunks = await read_stream_events(http, engine, CHAT, return_token_ids=True)
    ids = [token for chunk in chunks[:5] for token in chunk["choices"][0]["token_ids"]]
    prompt = role["prompt_token_ids"] + ids
    remainder = await read_stream_events(http, engine, COMPLETIONS, prompt=prompt, max_tokens=None)
    assert extract_output_text(remainder) == extract_output_text(chunks[5:])
