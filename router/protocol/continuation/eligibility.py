"""Determines whether continuing a request is known to produce correct output.

A field that is not listed here may affect generation, so it disables continuation. Grammars and
seeded generators would restart, penalties would treat the earlier output as prompt, and stop
strings delay text.
"""

from router.protocol.apis import CHAT, COMPLETIONS, RESPONSES, Api
from router.protocol.continuation.completions import ChatTranscript, CompletionTranscript
from router.protocol.continuation.responses import ResponseTranscript
from router.protocol.continuation.transcript import Transcript
from router.protocol.errors import RouterError
from router.protocol.request import Request

_TRANSCRIPT_CLASSES: dict[Api, type[Transcript]] = {
    CHAT: ChatTranscript,
    COMPLETIONS: CompletionTranscript,
    RESPONSES: ResponseTranscript,
}
_SAFE_FIELDS = frozenset(
    {
        *("model", "stream", "stream_options", "user", "metadata", "store", "service_tier"),
        *("cache_salt", "priority", "prompt_cache_key", "safety_identifier", "lora_path"),
        *("temperature", "top_p", "top_k", "min_p", "logit_bias", "ignore_eos", "stop_token_ids"),
        *("tools", "parallel_tool_calls", "chat_template_kwargs", "reasoning_effort", "reasoning"),
        *("instructions", "min_tokens"),
    }
)
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), (0,)),
    **dict.fromkeys(("echo", "background", "continue_final_message"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("stop", "include"), ([], "")),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
    "truncation": ("disabled",),
}


def create_transcript(request: Request) -> Transcript | None:
    transcript_class, body = _TRANSCRIPT_CLASSES.get(request.api), request.body
    if transcript_class is None or body is None or not request.stream:
        return None
    api_fields = (
        transcript_class.PROMPT_FIELD,
        *transcript_class.LIMIT_FIELDS,
        *transcript_class.SAFE_FIELDS,
    )
    try:
        for name in body.field_names:
            if name not in _SAFE_FIELDS and name not in api_fields:
                value = request.get_field(name)
                if value is not None and value not in _NEUTRAL_VALUES.get(name, ()):
                    return None
        return transcript_class(request)
    except RouterError, ValueError:  # The engine reports the invalid field.
        return None
