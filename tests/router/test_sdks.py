"""The official SDKs work through the router."""

import anthropic
import openai
import pytest

from testkit.engine import Reset
from testkit.router import build_backend_manifests

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
async def engine(engines):
    return await engines.start(model="org/real-name")


@pytest.fixture
async def router(routers, engine):
    return await routers.start(*build_backend_manifests("demo", engine, model="org/real-name"))


@pytest.fixture
async def openai_client(router):
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="k", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
async def anthropic_client(router):
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key="k", max_retries=0) as sdk:
        yield sdk


async def get_token_counts(router):
    name = "kthena_router_tokens_total"
    return tuple(
        [await router.get_metric(name, token_type=token_type) for token_type in ("input", "output")]
    )


async def test_models_are_listed_and_retrieved(openai_client):
    assert [model.id async for model in openai_client.models.list()] == ["demo"]
    assert (await openai_client.models.retrieve("demo")).id == "demo"
    with pytest.raises(openai.NotFoundError, match="other"):
        await openai_client.models.retrieve("other")


async def test_chat_returns_upstream_model_name_and_is_counted(openai_client, router):
    response = await openai_client.chat.completions.create(
        model="demo", messages=MESSAGES, max_tokens=7
    )
    assert response.model == "org/real-name"
    assert await get_token_counts(router) == (response.usage.prompt_tokens, 7)


@pytest.mark.parametrize("include_usage", [False, True])
async def test_stream_is_counted_and_has_usage_chunk_only_if_requested(
    openai_client, router, include_usage
):
    options = {"stream_options": {"include_usage": True}} if include_usage else {}
    stream = await openai_client.chat.completions.create(
        model="demo", messages=MESSAGES, max_tokens=7, stream=True, **options
    )
    chunks = [chunk async for chunk in stream]
    assert [chunk.usage.completion_tokens for chunk in chunks if not chunk.choices] == [
        7
    ] * include_usage
    assert (await get_token_counts(router))[1] == 7


@pytest.mark.parametrize("text", ["one", ["one", "two"], [1, 2, 3], [[1, 2], [3]]])
async def test_embeddings_accept_text_lists_and_token_ids(openai_client, router, text):
    response = await openai_client.embeddings.create(model="demo", input=text)
    assert response.data[0].embedding
    assert await get_token_counts(router) == (response.usage.prompt_tokens, 0)


async def test_audio_is_routed_by_model_form_field(openai_client, engine):
    audio = bytes(range(256)) * 100
    response = await openai_client.audio.transcriptions.create(model="demo", file=("a.wav", audio))
    assert response.text
    assert audio in engine.requests[0].body
    assert b'name="model"\r\n\r\norg/real-name\r\n' in engine.requests[0].body


@pytest.mark.parametrize("limit", [None, 5])
async def test_streamed_response_is_counted_when_complete_or_incomplete(
    openai_client, router, limit
):
    stream = await openai_client.responses.create(
        model="demo", input="Hello", stream=True, max_output_tokens=limit
    )
    usage = [event async for event in stream][-1].response.usage
    assert await get_token_counts(router) == (usage.input_tokens, usage.output_tokens)


async def test_streamed_messages_are_counted_with_cached_input(anthropic_client, router):
    prompt = [{"role": "user", "content": "word " * 200}]
    input_tokens = 0
    for _ in range(2):
        async with anthropic_client.messages.stream(
            model="demo", messages=prompt, max_tokens=6
        ) as stream:
            usage = (await stream.get_final_message()).usage
        input_tokens += usage.input_tokens + (usage.cache_read_input_tokens or 0)
    assert usage.cache_read_input_tokens > 0
    assert await get_token_counts(router) == (input_tokens, 12)
    assert await router.get_metric("inferlane_cached_tokens_total") == usage.cache_read_input_tokens


async def test_router_errors_match_each_sdk_format(openai_client, anthropic_client):
    with pytest.raises(openai.NotFoundError) as rejected:
        await openai_client.chat.completions.create(model="other", messages=MESSAGES)
    assert (rejected.value.code, rejected.value.param) == ("model_not_found", "model")
    with pytest.raises(anthropic.NotFoundError) as rejected:
        await anthropic_client.messages.create(model="other", messages=MESSAGES, max_tokens=1)
    assert rejected.value.body["error"]["type"] == "not_found_error"


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_interrupted_stream_raises_in_sdk(openai_client, anthropic_client, engine, api):
    engine.inject_fault(Reset(after_events=6))
    options = {"model": "demo", "stream": True}
    if api == "chat":
        stream = await openai_client.chat.completions.create(messages=MESSAGES, **options)
    elif api == "responses":
        stream = await openai_client.responses.create(input="Hello", **options)
    else:
        stream = await anthropic_client.messages.create(messages=MESSAGES, max_tokens=16, **options)
    with pytest.raises((openai.APIError, anthropic.APIError), match="stream interrupted"):
        _ = [event async for event in stream]
