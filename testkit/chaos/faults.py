"""Injects engine faults, and records which requests each one affected.

A fault starts only while its engines have a stream in mid-text. It lasts until the routers have
moved every covered request, so that an engine's recovery never hides a failure to move one.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Literal

from router.simulator.options import FailureMode
from testkit.chaos.traffic import CONTINUED_PATHS, SentRequest, TrafficGenerator
from testkit.engine import ErrorStatus, FaultyEngine, RecordedRequest
from testkit.wait import wait_until

FaultType = FailureMode | Literal["kill", "429"]

_MIN_FAULT_SECONDS = 1.5
_WAIT_TIMEOUT = 60
_MAX_SLOWDOWN = 20
_ADMISSION_ONLY_FAULTS = ("overload", "429")
_RECENT_REQUEST_COUNT = 300
"""Every open request of a healthy engine is among its last `_RECENT_REQUEST_COUNT`."""


class FaultInjector:
    def __init__(self, traffic: TrafficGenerator) -> None:
        self._traffic = traffic
        self._affected_ids: list[tuple[str, set[str]]] = []

    async def inject_fault(
        self, name: str, *faults: tuple[FaultType, Sequence[FaultyEngine]]
    ) -> None:
        """Inject `faults`, and return once they may end. The engines stay faulty."""
        engines = [engine for _, group in faults for engine in group]
        broken = [
            e for fault, group in faults if fault not in _ADMISSION_ONLY_FAULTS for e in group
        ]
        await self._wait_until_busy(broken)
        for engine in broken:  # Without yielding, since the streams could finish.
            engine.inference.set_failure("wedge")
        open_records, offsets = (
            list(_iter_open_requests(broken)),
            {engine: len(engine.requests) for engine in engines},
        )

        def get_affected() -> list[RecordedRequest]:
            records = (r for engine, offset in offsets.items() for r in engine.requests[offset:])
            return list(filter(self.is_client_request, [*open_records, *records]))

        await asyncio.gather(
            *(_start_fault(fault, engine) for fault, group in faults for engine in group)
        )
        await asyncio.sleep(_MIN_FAULT_SECONDS)
        with suppress(AssertionError):  # The report shows that it had no effect.
            await wait_until(get_affected, _WAIT_TIMEOUT)
        covered = [
            record for record in get_affected() if self.get_sent_request(record).shape.covered
        ]
        try:
            await wait_until(lambda: not any(map(_is_open, covered)), _WAIT_TIMEOUT)
        except AssertionError:
            remaining = ", ".join(_get_request_id(record) for record in covered if _is_open(record))
            self._traffic.stats.record_failure(
                f"{name}: not moved within {_WAIT_TIMEOUT} s", remaining
            )
        self._affected_ids.append((name, set(map(_get_request_id, get_affected()))))

    async def inject_and_recover(
        self, name: str, *faults: tuple[FaultType, Sequence[FaultyEngine]]
    ) -> None:
        """Call `inject_fault`, and then restore the same engines."""
        await self.inject_fault(name, *faults)
        for _, group in faults:
            for engine in group:
                engine.clear_faults()
                await engine.set_failure(None)

    def is_client_request(self, record: RecordedRequest) -> bool:
        """Return False for a request that a router made itself, such as a canary probe."""
        return _get_request_id(record) in self._traffic.sent_requests

    def get_sent_request(self, record: RecordedRequest) -> SentRequest:
        return self._traffic.sent_requests[_get_request_id(record)]

    def count_rerouted(self, engines: Sequence[FaultyEngine]) -> dict[str, list[int]]:
        """Per fault name and occurrence, count affected requests that another engine received."""
        engine_counts = Counter(
            id for engine in engines for id in set(map(_get_request_id, engine.requests))
        )
        counts = defaultdict(list)
        for name, request_ids in self._affected_ids:
            counts[name].append(sum(engine_counts[id] > 1 for id in request_ids))
        return counts

    async def _wait_until_busy(self, engines: Sequence[FaultyEngine]) -> None:
        """Wait until `_is_busy`, slowing the engines so that no stream fits between two polls."""
        original = {rank.batch: rank.batch.hardware for e in engines for rank in e.inference.ranks}
        started_at = monotonic()

        def slow_down_and_check() -> bool:
            slowdown = min(max(monotonic() - started_at, 1), _MAX_SLOWDOWN)
            for batch, hardware in original.items():
                batch.hardware = replace(hardware, step_seconds=hardware.step_seconds * slowdown)
            return self._is_busy(engines)

        await wait_until(slow_down_and_check, _WAIT_TIMEOUT)
        for batch, hardware in original.items():
            batch.hardware = hardware

    def _is_busy(self, engines: Sequence[FaultyEngine]) -> bool:
        """Return whether a stream is in mid-text. Several engines need several stream shapes."""
        shapes = [
            self.get_sent_request(record).shape
            for record in _iter_open_requests(engines)
            if record.job
            and record.events_sent >= 6
            and _get_request_id(record) in self._traffic.streaming_ids
            if record.job.generated_tokens < record.job.output_tokens - 6
        ]
        paths = {shape.path for shape in shapes if shape.covered}
        if len(engines) <= len(CONTINUED_PATHS):
            return len(paths) >= len(engines)
        return len(paths) == len(CONTINUED_PATHS) and not all(shape.covered for shape in shapes)


def count_mid_text_continuations(engines: Sequence[FaultyEngine]) -> dict[str, int]:
    """Count by path the requests that reached an engine with a prefix of their own response."""
    continued = {
        (r.path, _get_request_id(r))
        for engine in engines
        for r in engine.requests
        if b"This" in r.body
    }
    return {path: sum(path == other for other, _ in continued) for path in CONTINUED_PATHS}


async def _start_fault(fault: FaultType, engine: FaultyEngine) -> None:
    if fault == "kill":
        await engine.kill()
    elif fault == "429":
        engine.inject_fault(ErrorStatus(429, "Rate limit reached."))
    else:
        await engine.set_failure(fault)


def _iter_open_requests(engines: Sequence[FaultyEngine]) -> Iterator[RecordedRequest]:
    return (
        r for engine in engines for r in engine.requests[-_RECENT_REQUEST_COUNT:] if _is_open(r)
    )


def _is_open(record: RecordedRequest) -> bool:
    return record.status is None and not record.cancelled


def _get_request_id(record: RecordedRequest) -> str:
    return record.headers["X-Request-Id"]
