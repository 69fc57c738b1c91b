"""Probes the health of ejected engines, and of those that have failed a request.

An ejected engine that passes becomes half-open, and gets a trial request.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn, override
from weakref import WeakKeyDictionary

from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.engines.health import HealthSignal
from router.engines.observer import FleetObserver
from router.engines.sources.canary import run_canary
from router.net.client.response import UnreachableError, UpstreamError
from router.protocol.causes import Cause, Reason

_HEALTH_TIMEOUT = 5.0  # SGLang generates a token for its response.
_CANARY_TIMEOUT = 20.0
_CORE_TIMEOUT = 25.0  # SGLang waits 20 s for that token.

type _Probe = Callable[[Engine], Awaitable[object]]


class Prober(FleetObserver):
    def __init__(self, fleet: Fleet, interval: float, timeout_divisor: float) -> None:
        """`timeout_divisor` applies to the canary's timeout, as it does to the watchdog's."""
        self._fleet = fleet
        self._interval = interval
        self._queue: asyncio.Queue[tuple[_Probe, Engine]] = asyncio.Queue()
        self._running: set[tuple[_Probe, Engine]] = set()
        self._canary_timeout = _CANARY_TIMEOUT / timeout_divisor
        self._canary_models: WeakKeyDictionary[Engine, str] = WeakKeyDictionary()
        """The model of each canary that is scheduled, or that an engine must pass to recover."""
        fleet.add_observer(self)

    @override
    def on_engine_observed(self, engine: Engine) -> None:
        if _needs_recovery(engine):
            self._schedule_probe(self._await_recovery, engine)

    def schedule_health_check(self, engine: Engine) -> None:
        self._schedule_probe(self.check_health, engine)

    def schedule_core_check(self, engine: Engine) -> None:
        """Schedule a probe that sets `activity.is_core_stuck`, or records progress."""
        self._schedule_probe(self._check_core, engine)

    def schedule_canary(self, engine: Engine, model: str) -> None:
        """Schedule a canary request. An engine that fails it is ejected."""
        if not engine.is_ejected:
            self._canary_models[engine] = model
            self._schedule_probe(self._check_canary, engine)

    async def check_health(self, engine: Engine) -> bool:
        """Return whether `/health` passes. An engine that reports a failure is ejected."""
        try:
            status = await _get_status(engine, "/health", _HEALTH_TIMEOUT)
        except UpstreamError as error:
            if isinstance(error, UnreachableError):  # A busy engine may only be slow.
                self._fleet.report_health(engine, HealthSignal.DOWN, error.cause)
            return False
        if status >= 500:
            self._fleet.report_health(
                engine, HealthSignal.DOWN, Cause(Reason.HEALTH_CHECK_FAILED, status)
            )
        return status < 500

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as probes:
            while True:
                probes.create_task(self._run_probe(*await self._queue.get()))

    def _schedule_probe(self, probe: _Probe, engine: Engine) -> None:
        if (probe, engine) not in self._running:
            self._running.add((probe, engine))
            self._queue.put_nowait((probe, engine))

    async def _run_probe(self, probe: _Probe, engine: Engine) -> None:
        await probe(engine)
        self._running.remove((probe, engine))

    async def _check_canary(self, engine: Engine) -> bool:
        """Return whether the engine passes, or has no canary scheduled."""
        if (model := self._canary_models.get(engine)) is None:
            return True
        if cause := await run_canary(engine, model, self._canary_timeout):
            self._fleet.report_health(engine, HealthSignal.DOWN, Cause(Reason.CANARY_FAILED, cause))
        else:
            self._canary_models.pop(engine, None)
        return not cause

    async def _check_core(self, engine: Engine) -> None:
        if (backend := next(iter(self._fleet.engines.get(engine, ())), None)) is None:
            return
        profile, progress = backend.get_profile(engine), engine.activity.progress
        try:
            status = await _get_status(engine, profile.core_probe_path, _CORE_TIMEOUT)
        except UpstreamError:
            return
        engine.activity.record_core_probe(progress, is_stuck=status == 503)
        if status == 200 and profile.core_probe_proves_health:
            engine.activity.record_progress()

    async def _await_recovery(self, engine: Engine) -> None:
        while _needs_recovery(engine):
            if (delay := engine.health.until - self._fleet.clock()) > 0:
                await asyncio.sleep(delay)
            elif await self._has_recovered(engine) and _needs_recovery(engine):
                self._fleet.report_health(engine, HealthSignal.PROBE_PASSED)
            else:
                await asyncio.sleep(self._interval)

    async def _has_recovered(self, engine: Engine) -> bool:
        if engine.is_external:
            return True
        try:
            if await _get_status(engine, "/health", _HEALTH_TIMEOUT) >= 500:
                return False
        except UpstreamError:
            return False
        if engine.activity.is_core_stuck:  # vLLM's `/health` passes while its core is stopped.
            await self._check_core(engine)
        return not engine.activity.is_core_stuck and await self._check_canary(engine)


async def _get_status(engine: Engine, path: str, timeout: float) -> int:
    status, _ = await engine.connection_pool.fetch(path, timeout=timeout, max_size=1 << 16)
    return status


def _needs_recovery(engine: Engine) -> bool:
    """A sleeping engine passes `/health`, and polls detect when a closed port opens."""
    return engine.is_ejected and engine.is_awake and not engine.polls.unreachable_since
