"""Records Kubernetes Events on a best-effort basis: they never delay or fail a reconcile.

A repeat increments the count of the existing Event, and Events over the rate limit are dropped, so
that neither a thousand pods nor a reconcile that keeps failing floods the API server.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, NotFoundError
from controller.kube.resources import EVENTS, Json
from controller.runtime.conditions import format_timestamp
from controller.runtime.owners import Owner
from controller.timing import TokenBucketRateLimiter

log = logging.getLogger(__name__)

EventType = Literal["Normal", "Warning"]

_BURST = 25
_SECONDS_PER_EVENT = 10
_MAX_SERIES = 4096
_MAX_QUEUE_LENGTH = 1024
_MAX_MESSAGE_LENGTH = 1024


@dataclass(slots=True)
class _EventSeries:
    """The token bucket and the recent Events of one owner and reason."""

    tokens: float = _BURST
    refilled_at: float = field(default_factory=time.monotonic)
    sent: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The name and count of the Event for each recent message."""

    def try_acquire_token(self) -> bool:
        now = time.monotonic()
        self.tokens = min(_BURST, self.tokens + (now - self.refilled_at) / _SECONDS_PER_EVENT)
        self.refilled_at = now
        acquired = self.tokens >= 1
        self.tokens -= acquired
        return acquired


class _QueuedEvent(NamedTuple):
    owner: Owner
    type: str
    reason: str
    message: str
    time: str
    series: _EventSeries


class EventRecorder:
    def __init__(self, client: KubeClient) -> None:
        # Events have their own rate limit, so they never delay a pod's write.
        self._client = client.without_rate_limit()
        self._rate_limiter = TokenBucketRateLimiter(qps=20, burst=100)
        self._series: OrderedDict[tuple[str, str], _EventSeries] = OrderedDict()
        self._queue: asyncio.Queue[_QueuedEvent] = asyncio.Queue()
        self._last_error_status: int | None = None

    async def run(self) -> None:
        while True:
            event = await self._queue.get()
            await self._rate_limiter.acquire()
            try:
                await self._send_event(event)
                self._last_error_status = None
            except ApiError as error:
                if error.status != self._last_error_status:
                    log.warning("Cannot record Events: %s", error)
                self._last_error_status = error.status

    def record_event(self, owner: Owner, type: EventType, reason: str, message: str) -> None:
        # Half of the queue is reserved for warnings.
        if self._queue.qsize() >= (
            _MAX_QUEUE_LENGTH // 2 if type == "Normal" else _MAX_QUEUE_LENGTH
        ):
            return
        series = self._series.setdefault((owner.uid, reason), _EventSeries())
        self._series.move_to_end((owner.uid, reason))
        if len(self._series) > _MAX_SERIES:
            self._series.popitem(last=False)
        if series.try_acquire_token():
            now = format_timestamp(time.time())
            self._queue.put_nowait(
                _QueuedEvent(owner, type, reason, message[:_MAX_MESSAGE_LENGTH], now, series)
            )

    async def _send_event(self, event: _QueuedEvent) -> None:
        # Events of cluster-scoped objects are stored in "default".
        sent, namespace = event.series.sent, event.owner.namespace or "default"
        if previous := sent.pop(event.message, None):
            name, count = previous[0], previous[1] + 1
            with suppress(NotFoundError):  # The API server keeps an Event for an hour.
                patch = {"count": count, "lastTimestamp": event.time}
                await self._client.patch(EVENTS, namespace, name, patch)
                sent[event.message] = name, count
                return
        created = await self._client.create(EVENTS, namespace, _build_manifest(event))
        sent[event.message] = created["metadata"]["name"], 1
        if len(sent) > _BURST:
            del sent[next(iter(sent))]


def _build_manifest(event: _QueuedEvent) -> Json:
    owner = event.owner
    return {
        "metadata": {"name": f"{owner.name}.{time.time_ns():x}"},
        "involvedObject": {
            "apiVersion": owner.api_version,
            "kind": owner.kind,
            "namespace": owner.namespace,
            "name": owner.name,
            "uid": owner.uid,
        },
        "type": event.type,
        "reason": event.reason,
        "message": event.message,
        "count": 1,
        "firstTimestamp": event.time,
        "lastTimestamp": event.time,
        "source": {"component": "inferlane"},
        "reportingComponent": "inferlane",
    }
