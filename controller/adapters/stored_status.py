"""Tracks the statuses that the API server has stored, which are all that routers can see.

A status write may be delayed or rejected, so a drain is timed from its watch event.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic

from controller.kube.resources import Json
from datastore.adapter import ModelAdapterStatus
from datastore.meta import Key
from datastore.spec import InvalidSpecError, validate

_FIELDS = ("drainingPods", "holders", "servingSource")


class StoredStatuses:
    def __init__(self) -> None:
        self._statuses: dict[Key, ModelAdapterStatus] = {}
        self._drain_start_times: dict[Key, Mapping[str, float]] = {}
        self._changed = asyncio.Event()

    def observe(self, key: Key, document: Json | None) -> None:
        self._statuses.pop(key, None)
        earlier = self._drain_start_times.pop(key, {})
        stored = (document or {}).get("status") or {}
        if fields := {name: stored[name] for name in _FIELDS if name in stored}:
            with suppress(InvalidSpecError):
                status = self._statuses[key] = validate(ModelAdapterStatus, fields)
                now = monotonic()
                self._drain_start_times[key] = {
                    p: earlier.get(p, now) for p in status.draining_pods
                }
        self._changed.set()

    def get_status(self, key: Key) -> ModelAdapterStatus:
        """Return the fields that persist across leaders. The others have their defaults."""
        return self._statuses.get(key) or ModelAdapterStatus()

    async def wait_until_drained(self, key: Key, pod_name: str, seconds: float) -> None:
        """Return once `status.drainingPods` has listed `pod_name` continuously for `seconds`."""
        while True:
            start_time = self._drain_start_times.get(key, {}).get(pod_name)
            if start_time is None:
                self._changed.clear()
                await self._changed.wait()
            elif (remaining := start_time + seconds - monotonic()) > 0:
                await asyncio.sleep(remaining)
            else:
                return
