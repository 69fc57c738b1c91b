"""Sends requests to an engine, and parses its streams and metrics without the router's code."""

import json

from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
BODIES = {
    CHAT: {"messages": [QUESTION]},
    COMPLETIONS: {"prompt": QUESTION["content"]},
    MESSAGES: {"messages": [QUESTION], "max_tokens": 16},
    RESPONSES: {"input": QUESTION["content"]},
}


def parse_named_events(stream):
    """Return (name or None, data) for each SSE event in `stream`."""
    assert stream.endswith(b"\n\n")
    parsed = []
    for event in stream.decode().split("\n\n")[:-1]:
        lines = dict(line.split(": ", 1) for line in event.split("\n"))
        data = lines["data"]
        parsed.append((lines.get("event"), data if data == "[DONE]" else json.loads(data)))
    return parsed


def parse_events(stream):
    return [data for _, data in parse_named_events(stream)]


def extract_output_text(chunks):
    """Concatenate the output text of chat, completion or Responses API events."""
    pieces = []
    for chunk in chunks:
        match chunk:
            case {"choices": [{"delta": {"content": text}} | {"text": text}]}:
                pieces.append(text)
            case {"type": "response.output_text.delta", "delta": text}:
                pieces.append(text)
    return "".join(pieces)


async def post_request(http, engine, path, **fields):
    return await http.post(engine.url + path, json=BODIES[path] | fields)


async def read_stream_events(http, engine, path, **fields):
    response = await post_request(http, engine, path, stream=True, **fields)
    assert response.status == 200
    return parse_events(await response.read())


async def get_metric_families(http, engine):
    page = await (await http.get(f"{engine.url}/metrics")).text()
    return list(text_string_to_metric_families(page))


async def get_metric_sum(http, engine, name, **labels):
    """Return the sum of the samples of `name` that have `labels`."""
    samples = [
        sample for family in await get_metric_families(http, engine) for sample in family.samples
    ]
    values = [
        sample.value
        for sample in samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    assert values, f"no sample of {name}"
    return sum(values)
