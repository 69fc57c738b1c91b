"""Responses of `/v1/responses`, and the per-engine store for `previous_response_id`."""

from collections.abc import Iterator
from typing import override

from router.simulator.request import EngineHttpError, JsonFields, render_chat_prompt
from router.simulator.response_builder import Json, ResponseBuilder, encode_named_event

_MAX_STORED_BYTES = 64 << 20
_OVERHEAD_BYTES = 2048


class ResponsesApiBuilder(ResponseBuilder):
    ID_PREFIX = "resp_"
    OUTPUT_LIMIT_FIELDS = ("max_output_tokens",)
    FINISH_REASONS = ("completed", "incomplete")

    _event_count = 0

    @staticmethod
    @override
    def build_prompt(fields: JsonFields) -> bytes:
        preamble = [fields.get_optional("tools", list), fields.get_optional("instructions", str)]
        match fields.data.get("input"):
            case [*_, {"status": "incomplete" | "in_progress"}] as items:
                return render_chat_prompt(preamble, items, continued=True)
            case str(text):
                return render_chat_prompt(preamble, {"role": "user", "content": text})
        return render_chat_prompt(preamble, fields.get_required("input", list))

    @property
    def conversation(self) -> bytes:
        """The prompt and output, which are the prefix of a follow-up request's prompt."""
        return self.generation.prompt + self.text.encode() + b"\n"

    @override
    def build_body(self) -> Json:
        prompt, output = self.job.prompt_tokens, self.job.output_tokens
        cached = {"cached_tokens": self.job.cached_tokens, "cache_write_tokens": 0}
        incomplete_details = (
            {"reason": "max_output_tokens"} if self.generation.has_token_limit else None
        )
        return {
            **self._build_initial_response(),
            "status": self.finish_reason,
            "incomplete_details": incomplete_details,
            "output": [self._build_item(self.finish_reason, [_build_text_part(self.text)])],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": cached,
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt + output,
            },
        }

    @override
    def build_initial_events(self) -> Iterator[bytes]:
        yield self._encode_event("created", response=self._build_initial_response())
        yield self._encode_event("in_progress", response=self._build_initial_response())

    @override
    def build_opening_events(self) -> Iterator[bytes]:
        yield self._encode_event(
            "output_item.added", output_index=0, item=self._build_item("in_progress", [])
        )
        yield self._encode_part_event(
            "content_part.added", part={**_build_text_part(""), "logprobs": []}
        )

    @override
    def build_delta_events(self, start: int, end: int) -> Iterator[bytes]:
        if text := self.generation.get_output_text(start, end):
            yield self._encode_part_event("output_text.delta", delta=text, logprobs=[])

    @override
    def build_closing_events(self) -> Iterator[bytes]:
        text = self.text
        yield self._encode_part_event("output_text.done", text=text, logprobs=[])
        yield self._encode_part_event("content_part.done", part=_build_text_part(text))
        item = self._build_item(self.finish_reason, [_build_text_part(text)])
        yield self._encode_event("output_item.done", output_index=0, item=item)
        yield self._encode_event(self.finish_reason, response=self.build_body())

    @property
    def _item_id(self) -> str:
        return "msg_" + self.id.removeprefix(self.ID_PREFIX)

    def _build_initial_response(self) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.generation.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": None,
        }

    def _build_item(self, status: str, content: list[Json]) -> Json:
        item = {"id": self._item_id, "type": "message", "role": "assistant"}
        return {**item, "status": status, "content": content}

    def _encode_event(self, event_type: str, **fields: object) -> bytes:
        self._event_count += 1
        return encode_named_event(
            f"response.{event_type}", sequence_number=self._event_count - 1, **fields
        )

    def _encode_part_event(self, event_type: str, **fields: object) -> bytes:
        return self._encode_event(
            event_type, item_id=self._item_id, output_index=0, content_index=0, **fields
        )


def _build_text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


class ResponseStore:
    """Stores responses, and evicts the oldest above `_MAX_STORED_BYTES`."""

    def __init__(self) -> None:
        self._stored: dict[str, ResponsesApiBuilder] = {}
        self._stored_bytes = 0

    def add(self, response: ResponsesApiBuilder) -> None:
        self._stored[response.id] = response
        self._stored_bytes += len(response.generation.prompt) + _OVERHEAD_BYTES
        while self._stored_bytes > _MAX_STORED_BYTES:
            self.delete(next(iter(self._stored)))

    def get(self, response_id: str) -> ResponsesApiBuilder:
        if response_id not in self._stored:
            raise EngineHttpError(
                404, f"Response with id {response_id!r} not found.", "response_id"
            )
        return self._stored[response_id]

    def delete(self, response_id: str) -> None:
        self._stored_bytes -= len(self.get(response_id).generation.prompt) + _OVERHEAD_BYTES
        del self._stored[response_id]
