"""Measures a stream's output while relaying it, to bill a stream that ends before its usage.

An event can contain any number of tokens. For chats and completions the router therefore requests
running usage, which is exact, and removes it unless the client requested it. Other streams are
measured by their text.
"""

import re
from typing import Final

import orjson

from router.clock import Clock
from router.protocol.apis import Api, ApiDialect
from router.protocol.usage import Usage, UsageReader

_STRING: Final = rb'": ?"((?:[^"\\]++|\\.)++)"'
_find_text: Final = re.compile(
    rb'"(?:content|text|reasoning|reasoning_content|thinking|arguments|partial_json)' + _STRING
).findall
_find_delta: Final = re.compile(rb'"delta' + _STRING).findall
_find_running_usage: Final = re.compile(rb', ?"usage": ?\{(?:[^{}\n]++|\{[^{}\n]*+\})*+\}').search
_find_no_choices: Final = re.compile(rb'"choices": ?\[\]').search
_find_finish_reason: Final = re.compile(rb'"finish_reason": ?"').search
_find_index: Final = re.compile(rb'"index": ?([0-9]{1,5})').search
_USAGE_AFTER_CHOICES: Final = b'}],"usage":{'
_SPACE: Final = ord(" ")
_CHUNK_END: Final = b"}}\n\n\r\n"


class OutputMeter:
    def __init__(
        self,
        clock: Clock,
        api: Api,
        hides_running_usage: bool,
        has_several_choices: bool,
        is_continuation: bool,
    ) -> None:
        self._clock = clock
        # A response's other events repeat its text.
        self._find_text = _find_delta if api.dialect is ApiDialect.RESPONSES else _find_text
        self._has_running_usage = api.has_opt_in_usage
        self._hides_running_usage = hides_running_usage
        self._has_multiple_choices = has_several_choices
        self._running_usage: dict[bytes, bytes] = {}
        """By choice index, the last event or HTTP chunk that had it."""
        self._is_continuation = is_continuation
        """Its role chunk is dropped, so its first running usage may come with the finish reason."""
        self._has_finish_reason = False
        self.withheld_line = b""
        """The last line whose usage was removed after a finish reason, until a final usage."""
        self.text_bytes = 0
        self.digit_count = 0
        """The digits in `text_bytes`. Many tokenizers use one token per digit."""
        self.text_event_count = 0
        self.last_event_at = 0.0

    def strip_chunk(self, chunk: bytes) -> bytes:
        """Return an HTTP chunk without the running usage that ends it, if it has the usual form."""
        if self._hides_running_usage and self._running_usage and not self._has_multiple_choices:
            index = chunk.rfind(_USAGE_AFTER_CHOICES)
            if index >= 0 and chunk.find(b"}", index + 1) == len(chunk) - len(_CHUNK_END):
                self._running_usage[b""] = chunk
                events = chunk[chunk.find(b"\n") + 1 : index + 2]
                return b"%x\r\n%b}\n\n\r\n" % (len(events) + 3, events)
        return chunk

    def strip_events(self, events: bytes) -> bytes:
        """Record the running usage in complete events, and return the events to forward."""
        if not self._has_running_usage:
            return events
        if not self.withheld_line and events.find(b'"usage"') < 0:
            self._has_finish_reason |= _find_finish_reason(events) is not None
            return events
        return b"".join([self._strip_line(line) for line in events.splitlines(keepends=True)])

    def record_events(self, events: bytes) -> None:
        """Record events that have been relayed."""
        self.last_event_at = self._clock()
        if not self._running_usage:
            for text in self._find_text(events):
                self.text_bytes += len(text)
                self.text_event_count += 1
                digit_count = len(text) - len(text.translate(None, b"0123456789"))
                if digit_count and not _is_exempt_from_digit_count(text):
                    self.digit_count += digit_count

    def get_running_usage(self) -> Usage | None:
        usages: list[Usage] = []
        for events in self._running_usage.values():
            reader = UsageReader()
            reader.scan_documents(events)
            if usage := reader.usage:
                usages.append(usage)
        if not usages:
            return None
        # Each choice counts its own prompt, which for `n` samples is the same one.
        input_tokens = 0 if self._has_multiple_choices else usages[0].input_tokens
        return Usage(input_tokens, sum([usage.output_tokens for usage in usages]), 0)

    def _strip_line(self, line: bytes) -> bytes:
        if self.withheld_line and line.startswith(b"data: [DONE]"):
            withheld, self.withheld_line = self.withheld_line, b""
            return _build_usage_event(withheld) + line
        self._has_finish_reason |= _find_finish_reason(line) is not None
        usage = _find_running_usage(line)
        if usage is None:
            return line
        is_running = bool(self._running_usage) or self._is_continuation
        if _find_no_choices(line) or (self._has_finish_reason and not is_running):
            self.withheld_line = b""
            return line  # It is the final usage.
        index = _find_index(line) if self._has_multiple_choices else None
        self._running_usage[index[1] if index else b""] = line
        if not self._hides_running_usage:
            return line
        if self._has_finish_reason:
            self.withheld_line = line
        return line[: usage.start()] + line[usage.end() :]


def _is_exempt_from_digit_count(text: bytes) -> bool:
    """An escape's digits are not text. A lone " 123" is one token in GPT-2's vocabulary."""
    return text.find(b"\\u") >= 0 or (len(text) <= 4 and text[0] == _SPACE and text[1:].isdigit())


def _build_usage_event(line: bytes) -> bytes:
    """Return the final usage event for a server that sends only running usage."""
    try:
        return b"data: %b\n\n" % orjson.dumps(orjson.loads(line[5:]) | {"choices": []})
    except ValueError, TypeError:
        return b""
