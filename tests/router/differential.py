"""Requests whose responses must be the same through a router as directly from an engine."""

import json
from dataclasses import dataclass, field

import aiohttp

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
    "AAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
IMAGE = f"data:image/png;base64,{PIXEL}"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
TOOL_CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
# Ids, timestamps, and fields that depend on the engine's prefix cache.
VOLATILE_FIELDS = {
    *("id", "item_id", "call_id", "request_id", "created", "created_at", "completed_at"),
    *("timings", "prompt_tokens_details", "input_tokens_details"),
    *("cache_read_input_tokens", "cache_creation_input_tokens"),
}


def encode_compact(fields):
    """Encode without spaces: the router drops them between fields, and errors name a column."""
    return json.dumps(fields, separators=(",", ":"))


@dataclass
class RequestCase:
    path: str
    fields: dict
    headers: dict = field(default_factory=dict)
    encode: object = encode_compact
    """Encodes `fields` as the request body."""


def build_user_message(content):
    return {"role": "user", "content": content}


def build_chat(content="Name a colour.", **fields):
    return RequestCase(
        CHAT,
        {"messages": [build_user_message(content)], "max_tokens": 6, "temperature": 0} | fields,
    )


def build_completion(prompt="The sea is", **fields):
    return RequestCase(COMPLETIONS, {"prompt": prompt, "max_tokens": 6, "temperature": 0} | fields)


def build_response(input="Name a colour.", **fields):
    return RequestCase(
        RESPONSES, {"input": input, "max_output_tokens": 16, "temperature": 0} | fields
    )


def build_message(content="Name a colour.", **fields):
    fields = {"messages": [build_user_message(content)], "max_tokens": 6, "temperature": 0} | fields
    return RequestCase(MESSAGES, fields, {"anthropic-version": "2023-06-01"})


def build_variant(case, encode=encode_compact, path=None, **headers):
    extra_headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return RequestCase(path or case.path, case.fields, case.headers | extra_headers, encode)


def encode_form(fields):
    form = aiohttp.FormData(fields, quote_fields=False)
    form.add_field("file", b"RIFF" + bytes(64), filename="name*=a.wav")
    return form


_UNARY_AND_STREAMED = {
    "chat": build_chat(),
    "chat in other scripts": build_chat("Écris « bonjour » 你好 🙂"),
    "chat that quotes the protocol": build_chat('Say data: {"usage":{}} "error" [DONE]\n\n'),
    "chat with a lone surrogate": build_chat("cut \ud83d"),
    "chat with parts": build_chat(
        [{"type": "text", "text": "Name"}, {"type": "text", "text": "one."}]
    ),
    "chat with an image": build_chat([{"type": "image_url", "image_url": {"url": IMAGE}}]),
    "chat with tools": build_chat("Weather in Oslo?", tools=TOOLS),
    "chat with a tool's result": build_chat(
        messages=[
            build_user_message("Weather?"),
            {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
        ],
        tools=TOOLS,
    ),
    "chat with a schema": build_chat(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    ),
    "chat with a stop string": build_chat(stop=["e"]),
    "chat of one token": build_chat(max_tokens=1),
    "chat with a large seed": build_chat(seed=2**53 + 1),
    "chat with an unknown field": build_chat(of_the_future={"a": [1.0, None, 1e-320]}),
    "chat with nulls": build_chat(stop=None, tools=None, stream_options=None, user=None),
    "chat without messages": build_chat(messages=[]),
    "chat with a bad limit": build_chat(max_tokens=-2),
    "chat with a bad type": build_chat(messages="Hello"),
    "chat that is too long": build_chat("word " * 6000),
    "completion": build_completion(),
    "completion of token ids": build_completion([104, 276, 280]),
    "completion with an echo": build_completion(echo=True),
    "completion without a prompt": build_completion(None),
    "response": build_response(),
    "response to items": build_response(
        [build_user_message([{"type": "input_text", "text": "Hi"}])]
    ),
    "response with instructions": build_response(instructions="Be brief.", store=False),
    "response with tools": build_response(tools=[{"type": "function", **FUNCTION}]),
    "response with an unknown previous id": build_response(previous_response_id="resp_0"),
    "message": build_message(),
    "message with a system prompt": build_message(
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]
    ),
    "message with tools": build_message(tools=[{"name": "weather", "input_schema": SCHEMA}]),
    "message with an image": build_message(
        [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}]
    ),
    "message without a limit": build_message(max_tokens=None),
}
_RANKING = {"query": "red sea", "documents": ["the red sea", "a blue sky"]}

CASES = {
    **_UNARY_AND_STREAMED,
    **{
        f"{name}, streamed": RequestCase(case.path, case.fields | {"stream": True}, case.headers)
        for name, case in _UNARY_AND_STREAMED.items()
    },
    **{
        f"{build_case.__name__.removeprefix('build_')} with {options}": build_case(
            stream=True, stream_options=options
        )
        for build_case in (build_chat, build_completion)
        for options in (
            {},
            {"include_usage": True},
            {"include_usage": False},
            {"include_usage": "true"},
            {"continuous_usage_stats": True},
            {"include_usage": True, "continuous_usage_stats": True},
        )
    },
    "stream options without a stream": build_chat(stream_options={"include_usage": True}),
    "two choices": build_chat(n=2, temperature=0.01, top_k=1, seed=1),
    "two prompts": build_completion(["The sea is", "The sky is"]),
    "indented JSON": build_variant(build_chat(), lambda fields: json.dumps(fields, indent=2)),
    "a repeated field": build_variant(
        build_chat(), lambda m: '{"max_tokens":1,' + json.dumps(m)[1:]
    ),
    "a query": build_variant(build_chat(), path=f"{CHAT}?api-version=1&a=%20"),
    "a charset": build_variant(build_chat(), content_type="application/json; charset=utf-8"),
    "tokenize a prompt": RequestCase("/tokenize", {"prompt": "The sea", "content": "The sea"}),
    "tokenize a chat": RequestCase("/tokenize", {"messages": [build_user_message("Hi")]}),
    "detokenize": RequestCase("/detokenize", {"tokens": [104, 276]}),
    "count tokens": build_variant(build_message(), path=f"{MESSAGES}/count_tokens"),
    "render a chat": build_variant(build_chat(), path=f"{CHAT}/render"),
    "render a response": build_variant(build_response(), path=f"{RESPONSES}/render"),
    "embeddings": RequestCase("/v1/embeddings", {"input": ["a", "b"]}),
    "embeddings in base64": RequestCase(
        "/v1/embeddings", {"input": "a", "encoding_format": "base64"}
    ),
    **{path: RequestCase(path, {"input": "a"}) for path in ("/pooling", "/classify")},
    **{f"{v}/rerank": RequestCase(f"{v}/rerank", _RANKING) for v in ("", "/v1", "/v2")},
    **{
        path: RequestCase(path, {"queries": "red", "documents": ["red sea"]})
        for path in ("/score", "/v1/score")
    },
    "a transcription": RequestCase("/v1/audio/transcriptions", {}, encode=encode_form),
}


async def fetch_response(session, url, case, model):
    """Return the status, the media type, and the normalized body or list of events."""
    body = case.encode({"model": model} | case.fields)
    headers = {"content-type": "application/json"} if isinstance(body, str) else {}
    async with session.post(url + case.path, data=body, headers=headers | case.headers) as response:
        text = await response.text()
    if response.content_type != "text/event-stream" or not text.endswith("\n\n"):
        return response.status, response.content_type, _normalize(text)
    events = [event.rpartition("data: ") for event in text.split("\n\n")[:-1]]
    return (
        response.status,
        response.content_type,
        [(name, _normalize(data)) for name, _, data in events],
    )


def _normalize(text):
    def mask_volatile(pairs):
        return {name: "…" if name in VOLATILE_FIELDS else value for name, value in pairs}

    try:
        return json.loads(text, object_pairs_hook=mask_volatile)
    except ValueError:
        return text


async def compare_responses(router, engine_url, model):
    """Return both responses of each case where they differ, and the status of every case."""
    mismatches, statuses = {}, {}
    for name, case in CASES.items():
        direct = await fetch_response(router.session, engine_url, case, model)
        routed = await fetch_response(router.session, router.url, case, model)
        statuses[name] = direct[0]
        if routed != direct:
            mismatches[name] = {"direct": direct, "routed": routed}
    return mismatches, statuses
