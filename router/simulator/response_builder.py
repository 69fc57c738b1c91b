"""The base class that formats a generation as an API's response body or SSE events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

import orjson

from router.simulator.batch import Job
from router.simulator.request import Generation, JsonFields

Json = Mapping[str, object]


def encode_data_event(payload: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(payload)


def encode_named_event(event_type: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (
        event_type.encode(),
        encode_data_event({"type": event_type, **fields}),
    )


class ResponseBuilder(ABC):
    """Formats one generation for one API, as a response body or as stream events."""

    ID_PREFIX: ClassVar[str]
    # The request fields that limit output tokens, in order of precedence.
    OUTPUT_LIMIT_FIELDS: ClassVar[tuple[str, ...]]
    FINISH_REASONS: ClassVar[tuple[str, str]]  # for a natural stop, and for the token limit

    def __init__(self, generation: Generation, job: Job, fingerprint: str) -> None:
        self.generation = generation
        self.job = job
        self.id = self.ID_PREFIX + secrets.token_hex(16)
        self.finish_reason = self.FINISH_REASONS[generation.has_token_limit]
        self.fingerprint = fingerprint
        self.created = int(time.time())

    @property
    def text(self) -> str:
        return self.generation.get_output_text(0, self.job.output_tokens)

    @staticmethod
    @abstractmethod
    def build_prompt(fields: JsonFields) -> bytes: ...

    @abstractmethod
    def build_body(self) -> Json: ...

    def build_initial_events(self) -> Iterable[bytes]:
        """Return the events that are sent before the prefill."""
        return ()

    def build_opening_events(self) -> Iterable[bytes]:
        """Return the events that are sent immediately before the first token."""
        return ()

    @abstractmethod
    def build_delta_events(self, start: int, end: int) -> Iterable[bytes]: ...

    @abstractmethod
    def build_closing_events(self) -> Iterable[bytes]: ...
