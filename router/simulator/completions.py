"""Responses of `/v1/completions` and `/v1/chat/completions`."""

from collections.abc import Iterator
from typing import ClassVar, override

from router.simulator.request import EngineHttpError, JsonFields, render_chat_prompt, tokenize
from router.simulator.response_builder import Json, ResponseBuilder, encode_data_event

_UNFINISHED_CHOICE = {"logprobs": None, "finish_reason": None}
_END_OF_TEXT = 0


class CompletionBuilder(ResponseBuilder):
    ID_PREFIX = "cmpl-"
    OUTPUT_LIMIT_FIELDS: ClassVar[tuple[str, ...]] = ("max_tokens",)
    FINISH_REASONS = ("stop", "length")
    BODY_OBJECT = CHUNK_OBJECT = "text_completion"

    @staticmethod
    @override
    def build_prompt(fields: JsonFields) -> bytes:
        return fields.get_prompt_bytes("prompt")

    @override
    def build_body(self) -> Json:
        end = self.job.output_tokens
        return self._build_envelope([self._build_choice(0, end)], end)

    @override
    def build_delta_events(self, start: int, end: int) -> Iterator[bytes]:
        yield encode_data_event(self._build_envelope([self._build_choice(start, end)], end))

    @override
    def build_closing_events(self) -> Iterator[bytes]:
        if self.generation.include_usage:
            yield encode_data_event(self._build_envelope([], self.job.output_tokens))
        yield b"data: [DONE]\n\n"

    def _build_content(self, text: str, is_first: bool) -> Json:
        return {"text": text, **(self._build_prompt_ids() if is_first else {})}

    def _build_prompt_ids(self) -> Json:
        is_requested = self.generation.return_token_ids
        return {"prompt_token_ids": tokenize(self.generation.prompt) if is_requested else None}

    def _build_choice(self, start: int, end: int) -> Json:
        text = self.generation.get_output_text(start, end)
        content = self._build_content(text, is_first=start == 0)
        choice = {"index": 0, **content, **_UNFINISHED_CHOICE}
        if end == self.job.output_tokens:
            choice["finish_reason"] = self.finish_reason
        if self.generation.return_token_ids:
            choice["token_ids"] = [*tokenize(text.encode()), _END_OF_TEXT][: end - start]
        return choice

    def _build_envelope(self, choices: list[Json], output_tokens: int) -> Json:
        envelope: dict[str, object] = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if self.generation.stream else self.BODY_OBJECT,
            "created": self.created,
            "model": self.generation.model,
            "choices": choices,
        }
        is_last = not choices or (choices[0]["finish_reason"] and not self.generation.include_usage)
        if is_last:
            envelope["system_fingerprint"] = self.fingerprint
        if not self.generation.stream or self.generation.continuous_usage or not choices:
            envelope["usage"] = {
                "prompt_tokens": self.job.prompt_tokens,
                "total_tokens": self.job.prompt_tokens + output_tokens,
                "completion_tokens": output_tokens,
                "prompt_tokens_details": {"cached_tokens": self.job.cached_tokens},
            }
        return envelope


class ChatCompletionBuilder(CompletionBuilder):
    ID_PREFIX = "chatcmpl-"
    OUTPUT_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
    BODY_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    @staticmethod
    @override
    def build_prompt(fields: JsonFields) -> bytes:
        if not (messages := fields.get_required("messages", list)):
            raise EngineHttpError(400, "`messages` must not be empty.", "messages")
        tools = fields.get_optional("tools", list)
        return render_chat_prompt(
            tools, messages, continued=fields.get_flag("continue_final_message")
        )

    @override
    def build_body(self) -> Json:
        return {**super().build_body(), **self._build_prompt_ids()}

    @override
    def build_opening_events(self) -> Iterator[bytes]:
        role = {"index": 0, "delta": {"role": "assistant", "content": ""}, **_UNFINISHED_CHOICE}
        yield encode_data_event({**self._build_envelope([role], 0), **self._build_prompt_ids()})

    @override
    def _build_content(self, text: str, is_first: bool) -> Json:
        if self.generation.stream:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text}}
