"""Reduces a response to the parts that must not depend on how many engines produced it.

This shares no code with the router's stream parsing, which it verifies.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import orjson

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

_DATA = re.compile(rb"^data: (.*)$", re.MULTILINE)
_Json = dict[str, Any]


@dataclass
class ResponseSummary:
    text: str = ""
    id_count: int = 0
    """The number of distinct response and message ids."""
    usage: list[tuple[int, ...]] = field(default_factory=list)
    """Excludes cached tokens, which depend on the engine's earlier requests."""
    outline: list[str] = field(default_factory=list)
    """Everything else, in order: the role, the finish reason, and any repeated text."""

    @property
    def ends_in_error(self) -> bool:
        return self.outline[-1:] == ["error"] or self.outline[-2:] == ["error", "[DONE]"]


def summarize_response(path: str, stream: bool, body: bytes) -> ResponseSummary:
    summary, ids = ResponseSummary(), set[str]()
    add_event = {RESPONSES: _add_responses_event, MESSAGES: _add_messages_event}.get(
        path, _add_completion_event
    )
    for number, data in enumerate(_DATA.findall(body) if stream else [body]):
        if data == b"[DONE]":
            summary.outline.append("[DONE]")
            continue
        event = orjson.loads(data)
        if event.get("error") or event.get("type") == "error":
            summary.outline.append("error")
            continue
        if event.get("sequence_number", number) != number:
            summary.outline.append("out of sequence")
        add_event(summary, ids, event)
    summary.id_count = len(ids)
    return summary


def _add_completion_event(summary: ResponseSummary, ids: set[str], event: _Json) -> None:
    ids.add(event["id"])
    for choice in event["choices"]:
        message = choice.get("delta") or choice.get("message") or {}
        summary.text += choice.get("text") or message.get("content") or ""
        summary.outline += filter(None, (message.get("role"), choice["finish_reason"]))
    if usage := event.get("usage"):
        counts = usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]
        summary.usage.append(counts)


def _add_responses_event(summary: ResponseSummary, ids: set[str], event: _Json) -> None:
    event_type = event.get("type", "unary")
    response = event if event_type == "unary" else event.get("response", {})
    items = [event["item"]] if "item" in event else response.get("output", [])
    ids.update(filter(None, (response.get("id"), event.get("item_id"), *(i["id"] for i in items))))
    if event_type == "response.output_text.delta":
        summary.text += event["delta"]
        return
    parts = [event, event.get("part", {}), *(part for item in items for part in item["content"])]
    statuses = [holder["status"] for holder in (response, *items) if holder]
    summary.outline += [event_type, *statuses, *(part["text"] for part in parts if "text" in part)]
    if usage := response.get("usage"):
        summary.usage.append((usage["input_tokens"], usage["output_tokens"], usage["total_tokens"]))


def _add_messages_event(summary: ResponseSummary, ids: set[str], event: _Json) -> None:
    if event["type"] == "content_block_delta":
        summary.text += event["delta"]["text"]
        return
    summary.outline.append(event["type"])
    if "message" in event:
        ids.add(event["message"]["id"])
    if usage := event.get("usage"):
        prompt = usage["input_tokens"] + usage["cache_read_input_tokens"]
        summary.usage.append((prompt, usage["output_tokens"]))
        summary.outline.append(event["delta"]["stop_reason"])
