"""Polls each engine's `/metrics` and `/v1/models`, within a fixed budget of polls.

Every poll is a separate task, so one that hangs delays no other, and polls are spread over the
interval. Between polls an engine has only a timer: thousands of sleeping tasks would lengthen each
pause of the garbage collector.
"""

import asyncio
import logging
import math
import random
from dataclasses import dataclass
from itertools import count
from typing import NoReturn, override

from datastore.engine_access import TLS_ERROR_HINT
from datastore.fields import parse_duration
from datastore.polling import ModelListObserver, PollFailure
from datastore.server import Endpoint
from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.engines.health import HealthSignal
from router.engines.observer import FleetObserver
from router.engines.sources.poll_schedule import POLLS_PER_INTERVAL, PollSchedule
from router.metrics.families import MetricRegistry
from router.net.client.response import (
    CertificateError,
    ConnectError,
    TlsError,
    UpstreamError,
    UpstreamTimeoutError,
)
from router.protocol.causes import Cause, Reason
from router.protocol.engine_metrics import EngineMetrics, parse_metrics
from router.protocol.models import parse_models
from router.settings import Settings

log = logging.getLogger(__name__)

_NO_METRICS = EngineMetrics()
_CONNECTION_REFUSED = Cause(Reason.CONNECT_FAILED, "Connection refused")

# A poll's result is discarded at the first failure after it is this many intervals old.
_MAX_AGE_INTERVALS = 3
_MAX_RESPONSE_SIZE = 4 << 20
_TIMEOUT = 5.0


class _HttpStatusError(ValueError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(slots=True)
class _PollHistory:
    metrics: EngineMetrics = _NO_METRICS
    """Kept after `engine.metrics` is reset, to detect a restart after an outage."""
    models_updated_at: float = -1e9


class Scraper(FleetObserver):
    def __init__(self, fleet: Fleet, settings: Settings, metrics: MetricRegistry) -> None:
        self._fleet = fleet
        self._interval = settings.read_variable("METRICS_SCRAPE_INTERVAL", parse_duration, 1.0)
        if self._interval <= 0:
            raise ValueError("METRICS_SCRAPE_INTERVAL must be above 0")
        self._added: asyncio.PriorityQueue[tuple[bool, int, Engine]] = asyncio.PriorityQueue()
        self._serial = count()
        self._group = asyncio.TaskGroup()
        self._next_polls: dict[Engine, asyncio.Task[None] | asyncio.TimerHandle] = {}
        """Each engine's running poll, or the timer of its next one."""
        self._model_observers: dict[Engine, ModelListObserver] = {}
        self._schedule = PollSchedule(self._interval)
        self._logged_remedies: set[str] = set()
        self._polls = metrics.add_counter(
            "inferlane_engine_polls_total",
            "Polls of engines' /metrics and /v1/models, by whether the response was usable.",
            ("path", "result"),
        )
        fleet.add_observer(self)

    def watch(self, endpoint: Endpoint, observer: ModelListObserver) -> None:
        """Poll an engine until `unwatch`, and report each poll of `/v1/models` to `observer`."""
        self._model_observers[engine := self._fleet.retain_engine(endpoint)] = observer
        self._added.put_nowait((False, next(self._serial), engine))  # Its readiness waits for this.

    def unwatch(self, endpoint: Endpoint) -> None:
        if engine := self._fleet.get_engine(endpoint):
            del self._model_observers[engine]
            self._fleet.release_engine(engine)

    @override
    def on_engine_added(self, engine: Engine) -> None:
        self._added.put_nowait((True, next(self._serial), engine))

    @override
    def on_engine_removed(self, engine: Engine) -> None:
        self._schedule.remove(engine)
        if poll := self._next_polls.pop(engine, None):
            poll.cancel()

    async def run(self) -> NoReturn:
        async with self._group:
            try:
                while True:
                    *_, engine = await self._added.get()
                    if engine in self._fleet.engines and engine not in self._next_polls:
                        # The first delay is anywhere in the period, which spreads out engines that
                        # were added together.
                        self._start_poll(engine, _PollHistory(), 0.1)
                        self._schedule.set_busy(engine, busy=False)
                        if self._schedule.is_large_fleet:
                            await asyncio.sleep(self._interval / POLLS_PER_INTERVAL)
            finally:
                while self._next_polls:
                    self._next_polls.popitem()[1].cancel()

    def _start_poll(
        self, engine: Engine, history: _PollHistory, min_period_fraction: float = 0.9
    ) -> None:
        self._next_polls[engine] = self._group.create_task(
            self._poll(engine, history, min_period_fraction)
        )

    async def _poll(
        self, engine: Engine, history: _PollHistory, min_period_fraction: float
    ) -> None:
        was_asleep, had_no_api = engine.metrics.latest.is_asleep, engine.polls.has_no_api
        await self._poll_models(engine, history)
        await self._poll_metrics(engine, history)
        is_follower = engine.polls.model_list_status == 404 and self._is_follower(engine)
        engine.polls.record_api_presence(has_api=not is_follower)
        if (engine.metrics.latest.is_asleep, engine.polls.has_no_api) != (was_asleep, had_no_api):
            self._fleet.refresh_engine(engine)
        if engine.polls.unreachable_since:
            self._fleet.report_health(
                engine, HealthSignal.DOWN, engine.polls.connection_error or _CONNECTION_REFUSED
            )
        elif engine.metrics.latest.is_asleep:
            self._fleet.report_health(engine, HealthSignal.DOWN, Cause(Reason.ASLEEP))
        self._fleet.notify_engine_observed(engine)
        if engine in self._next_polls:  # An observer may have removed it.
            delay = self._schedule.get_period(engine) * random.uniform(min_period_fraction, 1.0)
            loop = asyncio.get_running_loop()
            self._next_polls[engine] = loop.call_later(delay, self._start_poll, engine, history)

    async def _poll_metrics(self, engine: Engine, history: _PollHistory) -> None:
        count_offset = engine.load.request_count - engine.load.total_dispatch_count
        try:
            metrics = parse_metrics(await self._fetch(engine, "/metrics", history))
        except UpstreamError, ValueError:
            metrics = None
        self._polls["/metrics", "success" if metrics else "failure"] += 1
        # An upper bound on the tracked requests that the response may include.
        tracked_count = max(
            count_offset + engine.load.total_dispatch_count, engine.load.request_count
        )
        has_reported_load = metrics and (metrics.running or metrics.waiting)
        self._schedule.set_busy(engine, busy=bool(has_reported_load or tracked_count))
        if metrics:
            has_restarted = metrics.has_restarted_since(history.metrics)
            history.metrics = metrics
            if has_restarted:
                self._fleet.record_restart(engine, engine.endpoint)
                await self._poll_models(engine, history)
            engine.apply_metrics(metrics, tracked_count, self._fleet.clock())
        elif self._is_expired(engine.metrics.updated_at):
            engine.metrics.reset()

    async def _poll_models(self, engine: Engine, history: _PollHistory) -> None:
        observer, models = self._model_observers.get(engine), None
        progress = engine.activity.progress
        try:
            models = parse_models(await self._fetch(engine, "/v1/models", history))
        except (UpstreamError, ValueError) as error:
            # A busy engine may be slow to respond to polls, but then it makes progress.
            if (
                isinstance(error, UpstreamTimeoutError | ConnectError)
                and engine.activity.progress == progress
            ):
                self._fleet.report_health(engine, HealthSignal.DOWN, error.cause)
            if observer:
                observer.on_poll_failed(_classify_poll_error(error), str(error))
        else:
            history.models_updated_at = self._fleet.clock()
            if observer:
                observer.on_models_listed(models.names, sglang=models.is_sglang)
        self._polls["/v1/models", "success" if models else "failure"] += 1
        if (models or self._is_expired(history.models_updated_at)) and engine.inventory.update(
            models, self._fleet.clock()
        ):
            self._fleet.refresh_engine(engine)

    async def _fetch(self, engine: Engine, path: str, history: _PollHistory) -> bytes:
        """Return the body. Raise `UpstreamError` without a response, `ValueError` unless 200."""
        try:
            status, body = await engine.connection_pool.fetch(
                path, engine.credential, timeout=_TIMEOUT, max_size=_MAX_RESPONSE_SIZE
            )
        except UpstreamError as error:
            log.debug("polling %s of pod %s failed: %s", path, engine.name, error)
            engine.polls.record_error(error, self._fleet.clock())
            # A busy engine may respond slowly, and its metrics may exceed the size limit.
            if path == "/v1/models" and not isinstance(error, UpstreamTimeoutError):
                remedy = TLS_ERROR_HINT if isinstance(error, CertificateError) else ""
                engine.polls.record_model_list_error(error.cause, remedy)
                self._log_remedy_once(engine, error.cause, remedy)
            raise
        if engine.polls.unreachable_since and not history.metrics.started_at:
            # It reports no start time, and a restart is the usual cause of refused connections.
            self._fleet.record_restart(engine, engine.endpoint)
        engine.polls.record_response()
        cause, remedy = Cause(Reason.HTTP_STATUS, status), ""
        if status in (401, 403):
            remedy = self._fleet.engine_key.get_auth_error_hint(engine.endpoint.pod.namespace)
        if path == "/v1/models":
            engine.polls.record_model_list_status(status, remedy)
            self._log_remedy_once(engine, cause, remedy)
        if status == 200:
            return body
        raise _HttpStatusError(status, f"{cause}; {remedy}" if remedy else str(cause))

    def _is_follower(self, engine: Engine) -> bool:
        """Classify an engine without `/v1/models`. Some servers are missing only that path."""
        return engine.activity.last_completed_at == -math.inf and any(
            backend.has_listed_models
            or (backend.profile.always_lists_models and engine.activity.is_rejecting)
            for backend in self._fleet.engines.get(engine, ())
        )

    def _log_remedy_once(self, engine: Engine, cause: Cause, remedy: str) -> None:
        if remedy and remedy not in self._logged_remedies:
            self._logged_remedies.add(remedy)
            log.warning("polling pod %s failed: %s; %s", engine.name, cause, remedy)

    def _is_expired(self, updated_at: float) -> bool:
        return self._fleet.clock() - updated_at > _MAX_AGE_INTERVALS * self._interval


def _classify_poll_error(error: UpstreamError | ValueError) -> PollFailure:
    match error:
        case UpstreamTimeoutError():
            return PollFailure.TIMEOUT
        case TlsError():
            return PollFailure.TLS
        case _HttpStatusError(status=401 | 403):
            return PollFailure.UNAUTHORIZED
        case _HttpStatusError(status=status) if 400 <= status < 500:
            return PollFailure.CLIENT_ERROR
        case _HttpStatusError() | UpstreamError():
            return PollFailure.UNAVAILABLE
    return PollFailure.INVALID_RESPONSE
