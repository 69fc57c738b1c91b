"""Continues `/v1/completions` and `/v1/chat/completions`.

A chunk may contain several tokens, so the router requests running usage in every chunk, and
computes the remaining token limit from it.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import ClassVar, override

import orjson

from router.protocol.continuation.transcript import StreamEvent, Transcript
from router.protocol.request import Request, is_true

_DONE = b"data: [DONE]\n\n"
_DEFAULT_COMPLETION_TOKENS = 16


class _ChunkTranscript(Transcript):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        options = request.get_field("stream_options") or {}
        if not isinstance(options, dict):
            raise ValueError("stream_options is not an object")
        if is_true(options.get("continuous_usage_stats")) and request.stream_options:
            raise ValueError("engines differ on continuous_usage_stats without include_usage")
        self._metadata: StreamEvent = {}
        self._prompt_tokens: int | None = None
        self._is_finished = self._has_usage = False
        self._repeated_whitespace: str | None = None

    @override
    def start_attempt(self) -> None:
        super().start_attempt()
        self._repeated_whitespace = None

    @override
    def _record_event(self, event: StreamEvent) -> None:
        names = ("id", "object", "created", "model")
        self._metadata = self._metadata or {name: event[name] for name in names if name in event}
        usage = event.get("usage")
        self._has_usage |= bool(usage) and not event["choices"]
        for choice in event["choices"]:
            text, is_final = self._extract_text(choice), bool(choice.get("finish_reason"))
            self._text += text
            self._is_finished |= is_final
            # Tokens without text so far, as in a partial UTF-8 character, are generated again.
            if usage and (text or is_final):
                self._prompt_tokens = int(usage["prompt_tokens"])
                self.output_tokens = int(usage["completion_tokens"])
            elif text:
                self.output_tokens += 1

    @override
    def _splice_event(self, event: StreamEvent) -> Iterator[StreamEvent]:
        event |= self._metadata
        if not event["choices"] or self._splice_choice(event["choices"][0], event.get("usage")):
            if usage := event.get("usage"):
                prompt_tokens = (
                    self._prompt_tokens or usage["prompt_tokens"] - self.previous_output_tokens
                )
                self._rewrite_usage(
                    usage, prompt_tokens, self.previous_output_tokens + usage["completion_tokens"]
                )
            yield event

    @override
    def _emit_event(self, event: StreamEvent) -> bytes:
        self._record_event(event)
        return b"data: %b\n\n" % orjson.dumps(event)

    @override
    def _build_final_events(self, is_at_limit: bool) -> bytes:
        if not (self._is_finished or is_at_limit):
            return b""
        events: list[StreamEvent] = []
        if not self._is_finished:
            events.append(
                {"choices": [{"index": 0, **self._EMPTY_CHOICE, "finish_reason": "length"}]}
            )
        if not self._has_usage:
            usage: StreamEvent = {}
            self._rewrite_usage(
                usage, self._prompt_tokens or self._request.prompt.token_count, self.output_tokens
            )
            events.append({"choices": [], "usage": usage})
        return b"".join(self._emit_event(self._metadata | event) for event in events) + _DONE

    @staticmethod
    def _rewrite_usage(usage: StreamEvent, prompt_tokens: int, output_tokens: int) -> None:
        usage.update(
            prompt_tokens=prompt_tokens,
            completion_tokens=output_tokens,
            total_tokens=prompt_tokens + output_tokens,
        )
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], prompt_tokens)

    _EMPTY_CHOICE: ClassVar[StreamEvent] = {"text": ""}

    def _extract_text(self, choice: StreamEvent) -> str:
        return str(choice["text"] or "")

    def _splice_choice(self, choice: StreamEvent, usage: StreamEvent | None) -> bool:
        """Edit a choice of the continuation, and return whether to forward it."""
        return True


class CompletionTranscript(_ChunkTranscript):
    PROMPT_FIELD = "prompt"
    LIMIT_FIELDS = ("max_tokens",)

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if not self._peek_prompt().startswith(b'"'):
            raise ValueError("the prompt is not one string")
        if request.body and "max_tokens" not in request.body.field_names:
            self._limits["max_tokens"] = _DEFAULT_COMPLETION_TOKENS
        elif "max_tokens" not in self._limits:
            raise ValueError("engines differ on whether null is no limit or the default")

    @override
    def _build_prompt_fields(self, prompt: bytes) -> dict[str, object]:
        return {"prompt": orjson.Fragment(prompt[:-1] + orjson.dumps(self._text)[1:])}


class ChatTranscript(_ChunkTranscript):
    PROMPT_FIELD = "messages"
    LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
    SAFE_FIELDS = ("logprobs", "top_logprobs")
    _EMPTY_CHOICE: ClassVar[StreamEvent] = {"delta": {}}

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if not self._peek_prompt().startswith(b"[{"):
            raise ValueError("there are no messages")

    @override
    def _build_prompt_fields(self, prompt: bytes) -> dict[str, object]:
        partial = orjson.dumps({"role": "assistant", "content": self._text})
        messages = orjson.Fragment(b"%b,%b]" % (prompt[:-1], partial))
        return {
            "messages": messages,
            "continue_final_message": True,
            "add_generation_prompt": False,
        }

    @override
    def _extract_text(self, choice: StreamEvent) -> str:
        delta = choice["delta"]
        if any(value for name, value in delta.items() if name not in ("role", "content")):
            self.is_usable = False  # A tool call or reasoning has started, and would restart.
        return str(delta.get("content") or "")

    @override
    def _splice_choice(self, choice: StreamEvent, usage: StreamEvent | None) -> bool:
        delta = choice["delta"]
        if self._text and (delta.get("reasoning") or delta.get("reasoning_content")):
            raise ValueError("the engine parses the continuation as reasoning")
        may_drop, text = delta.pop("role", None), delta.get("content") or ""
        if text and self._repeated_whitespace is None:
            self._repeated_whitespace = self._detect_trimmed_whitespace(usage)
        if text and self._repeated_whitespace:
            equalities = map(str.__eq__, text, self._repeated_whitespace, strict=False)
            overlap = sum(takewhile(bool, equalities))
            delta["content"], may_drop = text[overlap:], True
            self._repeated_whitespace = (
                "" if text[overlap:] else self._repeated_whitespace[overlap:]
            )
        return not may_drop or any(delta.values()) or bool(choice.get("finish_reason"))

    def _detect_trimmed_whitespace(self, usage: StreamEvent | None) -> str:
        """Return trailing whitespace that the chat template trimmed, which the engine repeats."""
        if not usage or self._prompt_tokens is None or not self._text[-1:].isspace():
            return ""
        retained_tokens = usage["prompt_tokens"] - self._prompt_tokens
        if not 0 <= retained_tokens < self.previous_output_tokens:
            return ""
        self.previous_output_tokens = retained_tokens
        return self._text[len(self._text.rstrip()) :]
