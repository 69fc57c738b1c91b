"""The simulated engine with request recording and fault injection, for tests.

engine = await engines.start(model="llama", host="127.0.0.2")
engine.inject_fault(ErrorStatus(503), times=1)
...
assert engine.requests[-1].json["model"] == "llama"

An injected fault affects individual requests. To fail a whole engine, use `await
engine.set_failure("wedge")`; docs/simulator.md lists the failure modes.
"""

import asyncio
import json
import math
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

import pytest
from aiohttp import web

from router.simulator.batch import Job
from router.simulator.engine import SimulatedEngine
from router.simulator.inference import RESPONSE_BUILDER_KEY
from router.simulator.options import EngineOptions, Hardware
from router.simulator.request import EngineHttpError, JsonFields

POLLED_PATHS = ("/health", "/health_generate", "/metrics", "/v1/models")


@dataclass(frozen=True)
class ErrorStatus:
    """Respond with this error status."""

    code: int
    message: str = "injected fault"
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Hang:
    """Block until `release_hung_requests()`: before the headers, or after `after_events` events."""

    after_events: int | None = None
    then: ErrorStatus | None = None  # the response after release, if it hung before the headers


@dataclass(frozen=True)
class Pause:
    """Sleep for `seconds`: before the headers, or after `after_events` stream events."""

    seconds: float
    after_events: int | None = None


@dataclass(frozen=True)
class Crash:
    """Kill the engine's core. The request gets a reset, or with `core_only` an error."""

    core_only: bool = False
    after_events: int | None = None


@dataclass(frozen=True)
class Reset:
    """Reset the connection: before the headers, or after `after_events` stream events."""

    after_events: int | None = None


@dataclass(frozen=True)
class StreamError:
    """Respond with 200 and `after_events` events, then end the stream with the engine's error.

    For chat and completions that is an error event and `[DONE]`. A non-streaming request gets
    `code` as its status.
    """

    code: int
    after_events: int = 0
    message: str = "injected fault"


@dataclass
class RecordedRequest:
    method: str
    path: str  # with the query
    headers: Mapping[str, str]  # case-insensitive
    body: bytes
    peer_port: int  # equal for requests that shared a connection
    fault: ErrorStatus | Hang | Pause | Crash | Reset | StreamError | None = None
    events_sent: int = 0
    job: Job | None = None  # of a stream; under CPU load it runs ahead of `events_sent`
    status: int | None = None  # set when the response is complete
    cancelled: bool = False  # the connection closed before the response ended

    @property
    def json(self):
        return json.loads(self.body)


_RECORD_KEY = web.RequestKey("record", RecordedRequest)


class FaultyEngine(SimulatedEngine):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.requests: list[RecordedRequest] = []
        self.polls: list[
            RecordedRequest
        ] = []  # requests to POLLED_PATHS, which are not in `requests`
        self.open_request_count = 0
        self.has_crashed = False
        self._faults = []
        self._released = asyncio.Event()

    @property
    def address(self):
        """`host:port`, in the format of the endpoints annotation."""
        return self.url.partition("://")[2]

    def inject_fault(self, fault, times=math.inf, polls=False, marker=b""):
        """Apply `fault` to the next `times` requests, after earlier faults are used up.

        With `polls`, it also applies to POLLED_PATHS. With `marker`, it applies only to requests
        whose body contains those bytes.
        """
        self._faults.append([fault, times, polls, marker])

    def release_hung_requests(self):
        """Resume the requests that are currently blocked by `Hang`."""
        self._released.set()
        self._released = asyncio.Event()

    def clear_faults(self):
        self._faults.clear()
        self.release_hung_requests()

    def reset_connections(self):
        for connection in self.runner.server.connections:
            _reset_transport(connection.transport)

    async def kill(self):
        """Simulate SIGKILL. `start()` restarts the engine on the same port, with an empty cache."""
        if self.runner.server:
            self.reset_connections()
            await self.stop()

    def get_middlewares(self):
        @web.middleware
        async def record_request(request, handler):
            return await self._record_request(request, handler)

        return [record_request, *super().get_middlewares()]

    async def send_event(self, request, response, event):
        record = request[_RECORD_KEY]
        record.job = request[RESPONSE_BUILDER_KEY].job
        await self._apply_fault(request, record.fault, record.events_sent)
        await super().send_event(request, response, event)
        record.events_sent += 1

    async def _record_request(self, request, handler):
        is_poll = request.path in POLLED_PATHS
        peer_port = request.transport.get_extra_info("peername")[1] if request.transport else 0
        body = await request.read()
        record = request[_RECORD_KEY] = RecordedRequest(
            request.method, request.raw_path, request.headers, body, peer_port
        )
        (self.polls if is_poll else self.requests).append(record)
        fault = record.fault = self._take_next_fault(is_poll, body)
        self.open_request_count += not is_poll
        try:
            await self._apply_fault(request, fault, None)
            fault = fault.then if isinstance(fault, Hang) else fault
            if isinstance(fault, StreamError) and not _is_streaming_request(record):
                fault = ErrorStatus(fault.code, fault.message)
            if isinstance(fault, ErrorStatus):
                response = self.build_error_response(
                    request, EngineHttpError(fault.code, fault.message)
                )
                response.headers.update(fault.headers)
            else:
                response = await handler(request)
        except asyncio.CancelledError:
            record.cancelled = True
            raise
        finally:
            self.open_request_count -= not is_poll
        record.status = response.status
        record.cancelled = response.status == 499
        return response

    def _take_next_fault(self, is_poll, body):
        for entry in self._faults:
            fault, times, polls, marker = entry
            if times > 0 and (polls or not is_poll) and marker in body:
                entry[1] -= 1
                return fault
        return None

    async def _apply_fault(self, request, fault, events_sent):
        if isinstance(fault, ErrorStatus | None) or fault.after_events != events_sent:
            return
        if isinstance(fault, StreamError):
            raise EngineHttpError(fault.code, fault.message)
        if isinstance(fault, Hang):
            await self._released.wait()
            return
        if isinstance(fault, Pause):
            await asyncio.sleep(fault.seconds)
            return
        if isinstance(fault, Crash):
            self.has_crashed = True
            self.inference.set_failure("dead-core")
            if fault.core_only:
                raise EngineHttpError(500, "The engine core has died.")
        if events_sent is not None:
            # A reset discards what the peer has not read, so let it read what was sent.
            await asyncio.sleep(0.05)
        _reset_transport(request.transport)
        await asyncio.Future()  # Losing the connection cancels this handler.


def _is_streaming_request(record):
    try:
        return JsonFields.parse(record.body).get_flag("stream")
    except EngineHttpError:
        return False


def _reset_transport(transport):
    if transport is not None and not transport.is_closing():
        linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        transport.abort()


class EngineFactory:
    """Starts engines, and kills them all at the end of `async with`."""

    def __init__(self):
        self.started: list[FaultyEngine] = []

    async def start(self, host="127.0.0.1", port=0, tls=None, step=None, **options):
        """Start an engine with these `EngineOptions` fields. `step` is the seconds per token."""
        if step is not None:
            options["hardware"] = Hardware(step_seconds=step)
        engine = FaultyEngine(EngineOptions(**options), host, port, tls)
        await engine.start()
        self.started.append(engine)
        return engine

    async def start_pods(self, count, first=2, **options):
        """Start `count` engines on one port, at consecutive addresses from 127.0.0.`first`."""
        pods = []
        for number in range(first, first + count):
            port = pods[0].port if pods else options.pop("port", 0)
            pod_options = {"name": f"pod-{number}", **options}
            pods.append(await self.start(f"127.0.0.{number}", port, **pod_options))
        return pods

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        for engine in self.started:
            await engine.kill()


@pytest.fixture
async def engines():
    async with EngineFactory() as factory:
        yield factory
