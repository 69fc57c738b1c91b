"""Responses of Anthropic's `/v1/messages`."""

from collections.abc import Iterator
from typing import override

from router.simulator.request import EngineHttpError, JsonFields, flatten_prompt, render_chat_prompt
from router.simulator.response_builder import Json, ResponseBuilder, encode_named_event


def apply_vllm_preprocessing(fields: JsonFields) -> JsonFields:
    """Validate the thinking budget and drop Claude Code's billing block. SGLang does neither."""
    budget = fields.get_object("thinking").get_optional("budget_tokens", int) or 0
    is_remote_decode = fields.get_object("kv_transfer_params").get_flag("do_remote_decode")
    if budget and budget >= fields.get_required("max_tokens", int) and not is_remote_decode:
        raise EngineHttpError(400, "thinking.budget_tokens must be less than max_tokens")
    if not isinstance(system := fields.data.get("system"), list):
        return fields
    billing_prefix = b"x-anthropic-billing-header"
    parts = [part for part in system if not flatten_prompt(part).startswith(billing_prefix)]
    return JsonFields({**fields.data, "system": parts})


class MessageBuilder(ResponseBuilder):
    ID_PREFIX = "chatcmpl-"
    OUTPUT_LIMIT_FIELDS = ("max_tokens",)
    FINISH_REASONS = ("end_turn", "max_tokens")

    @staticmethod
    @override
    def build_prompt(fields: JsonFields) -> bytes:
        tools, messages = fields.get_optional("tools", list), fields.get_required("messages", list)
        return render_chat_prompt([tools, fields.data.get("system")], messages)

    @override
    def build_body(self) -> Json:
        content: list[Json] = [{"type": "text", "text": self.text}]
        return self._build_message(content, self.finish_reason, self._build_usage())

    @override
    def build_opening_events(self) -> Iterator[bytes]:
        # This `input_tokens` includes cached tokens. Only the final usage excludes them.
        usage = {"input_tokens": self.job.prompt_tokens, "output_tokens": 0}
        yield encode_named_event("message_start", message=self._build_message([], None, usage))
        block = {"type": "text", "text": ""}
        yield encode_named_event("content_block_start", index=0, content_block=block)

    @override
    def build_delta_events(self, start: int, end: int) -> Iterator[bytes]:
        if text := self.generation.get_output_text(start, end):
            delta = {"type": "text_delta", "text": text}
            yield encode_named_event("content_block_delta", index=0, delta=delta)

    @override
    def build_closing_events(self) -> Iterator[bytes]:
        yield encode_named_event("content_block_stop", index=0)
        delta = {"stop_reason": self.finish_reason, "stop_sequence": None}
        yield encode_named_event("message_delta", delta=delta, usage=self._build_usage())
        yield encode_named_event("message_stop")

    def _build_message(self, content: list[Json], stop_reason: str | None, usage: Json) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.generation.model,
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": usage,
        }

    def _build_usage(self) -> Json:
        return {
            "input_tokens": self.job.prompt_tokens - self.job.cached_tokens,
            "cache_read_input_tokens": self.job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.job.output_tokens,
        }
