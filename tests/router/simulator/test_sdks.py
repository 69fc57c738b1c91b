"""The official SDKs accept the simulator's responses, with strict validation enabled."""

import anthropic
import openai
import pytest

MESSAGES = [{"role": "user", "content": "a long question " * 20}]


@pytest.fixture
async def client(engines):
    engine = await engines.start(api_key="key")
    async with openai.AsyncOpenAI(
        base_url=f"{engine.url}/v1", api_key="key", _strict_response_validation=True
    ) as client:
        yield client


async def test_streamed_chat_matches_unary_chat_and_hits_prefix_cache(client):
    unary = await client.chat.completions.create(model="demo", messages=MESSAGES, max_tokens=5)
    stream = await client.chat.completions.create(
        model="demo",
        messages=MESSAGES,
        max_completion_tokens=5,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = [chunk async for chunk in stream]
    assert (
        "".join(chunk.choices[0].delta.content for chunk in chunks)
        == unary.choices[0].message.content
    )
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.choices, last.usage.completion_tokens) == ([], 5)
    assert unary.usage.prompt_tokens_details.cached_tokens == 0
    assert last.usage.prompt_tokens_details.cached_tokens == 80


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_completion_accepts_token_ids(client):
    response = await client.completions.create(model="demo", prompt=[1, 2, 3])
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (3, 16)
    assert response.choices[0].finish_reason == "length"


async def test_equal_inputs_get_equal_embeddings(client):
    response = await client.embeddings.create(
        model="demo", input=["a", "b", "a"], dimensions=4, encoding_format="float"
    )
    a, b, repeated = (item.embedding for item in response.data)
    assert a == repeated != b
    # By default the client requests base64, which its own strict validation rejects.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    encoded = await lenient.embeddings.create(model="demo", input="a", dimensions=4)
    assert encoded.data[0].embedding == pytest.approx(a)


async def test_response_is_stored_continued_and_deleted(client):
    first = await client.responses.create(model="demo", input="hello")
    async with client.responses.stream(
        model="demo", input="more", previous_response_id=first.id
    ) as stream:
        second = await stream.get_final_response()
    assert second.usage.input_tokens > first.usage.total_tokens
    assert (await client.responses.retrieve(second.id)).output_text == second.output_text
    await client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        await client.responses.create(model="demo", input="x", previous_response_id=first.id)


async def test_response_at_token_limit_is_incomplete(client):
    stream = await client.responses.create(
        model="demo", input="hello", max_output_tokens=3, store=False, stream=True
    )
    last = [event async for event in stream][-1]
    assert (last.type, last.response.usage.output_tokens) == ("response.incomplete", 3)
    with pytest.raises(openai.NotFoundError):
        await client.responses.retrieve(last.response.id)


async def test_audio_is_read_from_multipart_form(client):
    audio = ("a.wav", bytes(range(256)) * 250)
    response = await client.audio.transcriptions.create(model="demo", file=audio)
    assert response.usage.seconds == 2
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        await client.audio.transcriptions.create(model="other", file=audio)


async def test_wrong_api_key_is_rejected(client):
    with pytest.raises(openai.AuthenticationError):
        await client.with_options(api_key="wrong").models.list()


async def test_anthropic_usage_separates_cached_input_tokens(engines):
    engine = await engines.start()
    request = {"model": "demo", "messages": MESSAGES, "max_tokens": 4}
    async with anthropic.AsyncAnthropic(
        base_url=engine.url, api_key="unused", _strict_response_validation=True
    ) as client:
        unary = await client.messages.create(**request)
        async with client.messages.stream(**request) as stream:
            streamed = await stream.get_final_message()
    assert streamed.content[0].text == unary.content[0].text
    assert (streamed.usage.cache_read_input_tokens, streamed.usage.output_tokens) == (80, 4)
    assert streamed.usage.input_tokens + 80 == unary.usage.input_tokens
