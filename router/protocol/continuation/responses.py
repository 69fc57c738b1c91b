"""Continues `/v1/responses`. Its final events repeat the whole text, so they are rebuilt here.

These streams have no running usage, so each delta counts as one token.
"""

from collections.abc import Iterator
from typing import override

import orjson

from router.protocol.body import ends_with_assistant
from router.protocol.continuation.transcript import StreamEvent, Transcript
from router.protocol.request import Request

_OPENING_TYPES = ("created", "queued", "in_progress")
_CLOSING_TYPES = ("output_text.done", "content_part.done", "output_item.done")
_FINAL_TYPES = ("completed", "incomplete", "failed", "cancelled")


class ResponseTranscript(Transcript):
    PROMPT_FIELD = "input"
    LIMIT_FIELDS = ("max_output_tokens",)

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if not self._peek_prompt().startswith((b'"', b"[{")):
            raise ValueError("there is no input")
        self._has_tools = (
            request.body is not None and len(request.body.get_raw_field("tools") or b"") > 4
        )
        self._response: StreamEvent = {}
        self._item: StreamEvent = {}
        self._sent_closing_types: list[str] = []
        self._sequence_number = -1
        self._upstream_message_index: int | None = None
        """The continuation's `output_index` for the item that extends the client's message."""

    @override
    def build_request_fields(self) -> dict[str, object]:
        """Also disable `store`: the engine would store only its own part, under another id."""
        return super().build_request_fields() | ({"store": False} if self.is_continuation else {})

    @override
    def start_attempt(self) -> None:
        super().start_attempt()
        self._upstream_message_index = None

    @property
    @override
    def is_resumable(self) -> bool:
        if not (super().is_resumable and self._item) or self._sent_closing_types:
            return False
        # After a partial assistant message from the client, another would start a new turn.
        body = self._request.body
        return body is not None and not ends_with_assistant(body, self.PROMPT_FIELD)

    @override
    def _build_prompt_fields(self, prompt: bytes) -> dict[str, object]:
        items = prompt[1:-1] if prompt[:1] == b"[" else b'{"role":"user","content":%b}' % prompt
        partial = orjson.dumps(self._build_message("incomplete"))
        return {"input": orjson.Fragment(b"[%b,%b]" % (items, partial))}

    @override
    def _record_event(self, event: StreamEvent) -> None:
        event_type = event["type"].removeprefix("response.")
        self._sequence_number = event.get("sequence_number", self._sequence_number + 1)
        if event_type in _OPENING_TYPES:
            self._response = event["response"]
        elif event.get("output_index") or event.get("content_index"):
            self.is_usable = False
        elif event_type == "output_item.added" and event["item"]["type"] == "message":
            self._item = event["item"]
        elif event_type == "output_text.delta":
            self._text += event["delta"]
            self.output_tokens += 1
        elif event_type in _CLOSING_TYPES:
            self._sent_closing_types.append(event_type)
        elif event_type != "content_part.added" or event["part"]["type"] != "output_text":
            self.is_usable = False  # A tool call or reasoning started, or the response ended.

    @override
    def _splice_event(self, event: StreamEvent) -> Iterator[StreamEvent]:
        event_type = event["type"].removeprefix("response.")
        added_item_type = event["item"]["type"] if event_type == "output_item.added" else None
        if added_item_type == "reasoning":
            raise ValueError("the engine parses the continuation as reasoning")
        if added_item_type == "message" and not event["output_index"]:
            self._upstream_message_index = 0
        if event_type in _FINAL_TYPES:
            yield from self._build_closing_events(
                "completed" if event_type == "completed" else "incomplete"
            )
            yield event | {"response": self._merge_response(event["response"])}
        elif (
            self._upstream_message_index is not None
            and event.get("output_index") == self._upstream_message_index
        ):
            if event_type == "output_text.delta":
                yield event | {"item_id": self._item["id"]}
            elif event_type == "output_item.done":
                yield from self._build_closing_events(event["item"]["status"])
        elif event_type not in _OPENING_TYPES:
            yield from self._build_closing_events("completed")
            if "output_index" in event and self._upstream_message_index is None:
                event["output_index"] += 1
            yield event

    @override
    def _emit_event(self, event: StreamEvent) -> bytes:
        self._record_event(event := event | {"sequence_number": self._sequence_number + 1})
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))

    @override
    def _build_final_events(self, is_at_limit: bool) -> bytes:
        # With tools, a call may have been about to follow the text.
        if not self._item or not (
            is_at_limit or (self._sent_closing_types and not self._has_tools)
        ):
            return b""
        status = "incomplete" if is_at_limit else "completed"
        details = {"reason": "max_output_tokens"} if is_at_limit else None
        self.previous_output_tokens = self.output_tokens
        usage = {
            "input_tokens": self._request.prompt.token_count + self.output_tokens,
            "output_tokens": 0,
        }
        response = self._response | {"status": status, "incomplete_details": details}
        final_event = {
            "type": f"response.{status}",
            "response": self._merge_response(response | {"usage": usage}),
        }
        return b"".join(map(self._emit_event, [*self._build_closing_events(status), final_event]))

    def _build_message(self, status: str) -> StreamEvent:
        part = {"type": "output_text", "text": self._text, "annotations": []}
        return self._item | {"status": status, "content": [part]}

    def _build_closing_events(self, status: str) -> list[StreamEvent]:
        item = self._build_message(status)
        location = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        events: tuple[StreamEvent, ...] = (
            {**location, "text": self._text, "logprobs": []},
            {**location, "part": item["content"][0]},
            {"output_index": 0, "item": item},
        )
        typed_events = zip(_CLOSING_TYPES, events, strict=True)
        unsent = [pair for pair in typed_events if pair[0] not in self._sent_closing_types]
        return [{"type": f"response.{event_type}", **event} for event_type, event in unsent]

    def _merge_response(self, upstream: StreamEvent) -> StreamEvent:
        """Rewrite the continuation's final response object to cover the whole stream."""
        other_items = upstream.get("output") or []
        other_items = (
            other_items[1:] if other_items and other_items[0]["type"] == "message" else other_items
        )
        is_truncated = upstream["status"] != "completed" and not other_items
        output = [self._build_message("incomplete" if is_truncated else "completed"), *other_items]
        if usage := upstream.get("usage"):
            usage["input_tokens"] = input_tokens = max(
                usage["input_tokens"] - self.previous_output_tokens, 0
            )
            usage["output_tokens"] += self.previous_output_tokens
            usage["total_tokens"] = input_tokens + usage["output_tokens"]
            details = usage.setdefault("input_tokens_details", {})
            details["cached_tokens"] = min(details.get("cached_tokens", 0), input_tokens)
            usage.setdefault("output_tokens_details", {"reasoning_tokens": 0})
        names = ("id", "created_at", "model", "max_output_tokens")
        original = {name: self._response[name] for name in names if name in self._response}
        return upstream | original | {"output": output}
