"""The chaos clients: the requests that they send, and how each response is checked."""

import random
from collections import Counter
from dataclasses import dataclass, field, fields
from itertools import count
from time import monotonic
from typing import NamedTuple

import aiohttp

from testkit.chaos.responses import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ResponseSummary,
    summarize_response,
)
from testkit.router import BufferedResponse, RouterProcess

CONTINUED_PATHS = (CHAT, COMPLETIONS, RESPONSES)
_TOPIC_COUNT = 200
_EXTRA_FIELDS: dict[str, dict[str, object]] = {
    "": {},
    "usage": {"stream_options": {"include_usage": True}},
    "seed": {"seed": 7},
    "stop": {"stop": ["never said"]},
}


class RequestShape(NamedTuple):
    """A request without its topic, which affects neither the response nor the usage."""

    path: str
    stream: bool
    tokens: int | None
    """The output token limit. With None, the engine stops by itself."""
    extra: str = ""

    @property
    def covered(self) -> bool:
        """Whether the response must be complete, whatever happens to its engine."""
        return self.path in CONTINUED_PATHS and self.extra not in ("seed", "stop")

    def build_body(self, topic: int) -> dict[str, object]:
        text = f"Topic {topic:03}. " * 30
        prompts = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}
        prompt = prompts.get(self.path, {"messages": [{"role": "user", "content": text}]})
        name = "max_output_tokens" if self.path == RESPONSES else "max_tokens"
        limit = {name: self.tokens} if self.tokens else {}
        return {
            "model": "demo",
            "stream": self.stream,
            **prompt,
            **limit,
            **_EXTRA_FIELDS[self.extra],
        }


# All are equally likely: 9 are unary, 18 covered streams and 4 other streams.
SHAPES = (
    *(RequestShape(path, False, tokens) for path in CONTINUED_PATHS for tokens in (4, None, 32)),
    *(
        RequestShape(path, True, tokens, "" if path == RESPONSES else extra)
        for path in CONTINUED_PATHS
        for tokens in (None, 24, 48)
        for extra in ("", "usage")
    ),
    RequestShape(CHAT, True, 32, "seed"),
    RequestShape(COMPLETIONS, True, 32, "stop"),
    *[RequestShape(MESSAGES, True, 32)] * 2,
)


class SentRequest(NamedTuple):
    replica: RouterProcess
    shape: RequestShape


@dataclass
class TrafficStats:
    unary: int = 0
    covered_streams: int = 0
    other_streams: int = 0
    interrupted_streams: int = 0
    """The number of other streams that ended with an error event."""
    failures: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    """The first example of each failure."""
    max_latency: float = 0.0

    @property
    def sent(self) -> int:
        return self.unary + self.covered_streams + self.other_streams

    def record_failure(self, failure: str, example: str) -> None:
        self.failures[failure] += 1
        self.examples.setdefault(failure, example)


class TrafficGenerator:
    def __init__(self, replicas: list[RouterProcess]) -> None:
        self.stats = TrafficStats()
        self.sent_requests: dict[str, SentRequest] = {}
        """By X-Request-Id, which the engines also receive."""
        self.streaming_ids: set[str] = set()
        """The ids of requests whose response has started, so that a router cannot retry them."""
        self.stopped = False
        self._replicas = replicas
        self._request_counter = count()
        self._references: dict[RequestShape, ResponseSummary] = {}

    async def record_references(self, url: str) -> None:
        """Record the reference responses from the engine at `url`, which no router uses."""
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            for shape in SHAPES:
                async with session.post(shape.path, json=shape.build_body(0)) as response:
                    self._references[shape] = summarize_response(
                        shape.path, shape.stream, await response.read()
                    )

    async def run_client(self) -> None:
        while not self.stopped:
            await self.send_and_check(random.choice(SHAPES))

    async def send_and_check(self, shape: RequestShape) -> None:
        stats, started_at = self.stats, monotonic()
        try:
            self.check_response(shape, await self.send(shape))
        except (aiohttp.ClientError, TimeoutError) as error:
            stats.record_failure(f"{shape.path}: {type(error).__name__}", repr(error))
        stats.max_latency = max(stats.max_latency, monotonic() - started_at)
        stats.unary += not shape.stream
        stats.covered_streams += shape.stream and shape.covered
        stats.other_streams += not shape.covered

    async def send(self, shape: RequestShape) -> BufferedResponse:
        id, replica = f"chaos-{next(self._request_counter)}", random.choice(self._replicas)
        self.sent_requests[id] = SentRequest(replica, shape)
        url, body = replica.url + shape.path, shape.build_body(random.randrange(_TOPIC_COUNT))
        async with replica.session.post(url, json=body, headers={"X-Request-Id": id}) as response:
            self.streaming_ids.add(id)
            try:
                return BufferedResponse(response.status, response.headers, await response.read())
            finally:
                self.streaming_ids.remove(id)

    def check_response(self, shape: RequestShape, response: BufferedResponse) -> None:
        if mismatch := self._find_mismatch(shape, response):
            example = f"{response.headers.get('X-Request-Id')}, {shape}: {response.body[-600:]!r}"
            self.stats.record_failure(f"{shape.path}: {mismatch}", example)

    def _find_mismatch(self, shape: RequestShape, response: BufferedResponse) -> str:
        if response.status != 200:
            return f"status {response.status}"
        try:
            actual = summarize_response(shape.path, shape.stream, response.body)
            expected = self._references[shape]
        except ValueError, KeyError, TypeError:
            return "unparsable response"
        if not actual.ends_in_error:
            mismatches = [
                f.name
                for f in fields(actual)
                if getattr(actual, f.name) != getattr(expected, f.name)
            ]
            return f"wrong {' and '.join(mismatches)}" if mismatches else ""
        if shape.covered:
            return "an error event"
        if actual.id_count > 1 or not expected.text.startswith(actual.text):
            return "wrong content before its error event"
        self.stats.interrupted_streams += 1
        return ""
