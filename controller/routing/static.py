"""Represents each entry of a ModelServer's `spec.endpoints` as a pod.

No kubelet probes them, so readiness comes from the router's polls.
"""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from datastore.cache import Notifier
from datastore.meta import Key
from datastore.pod import Pod
from datastore.polling import ModelListObserver, PollFailure
from datastore.server import Endpoint, ModelServerSpec, build_binding

log = logging.getLogger(__name__)

_FAILURE_THRESHOLD = 2
# A busy engine may respond slowly, so timeouts have a higher threshold.
_TIMEOUT_THRESHOLD = 6
_FIRST_POLL_TIMEOUT = 10


class Poller(Protocol):
    def watch(self, endpoint: Endpoint, observer: ModelListObserver, /) -> None: ...

    def unwatch(self, endpoint: Endpoint) -> None: ...


@dataclass(eq=False)
class _ReadinessProbe:
    """Derives an endpoint's readiness from the polls of its `/v1/models`."""

    server: Key
    endpoint: Endpoint
    pod: Pod
    on_result: Callable[[_ReadinessProbe, str], None]
    failure_count: int = 0
    timeout_count: int = 0

    def on_models_listed(self, names: Collection[str], *, sglang: bool) -> None:
        self.failure_count = self.timeout_count = 0
        self.on_result(self, "")

    def on_poll_failed(self, failure: PollFailure, detail: str) -> None:
        if failure is PollFailure.UNAUTHORIZED:  # It is up, and clients may send the API key.
            self.on_models_listed((), sglang=False)
            return
        timed_out = failure is PollFailure.TIMEOUT
        self.failure_count += not timed_out
        self.timeout_count += timed_out
        is_over_threshold = (
            self.failure_count >= _FAILURE_THRESHOLD or self.timeout_count >= _TIMEOUT_THRESHOLD
        )
        if is_over_threshold or not self.pod.ready:
            self.on_result(self, detail)


class StaticEndpoints:
    def __init__(self, poller: Poller | None) -> None:
        self.allow_local = False
        """Whether loopback and link-local addresses may be reached."""
        self.on_change: Notifier[[Key, Key]] = Notifier()
        self._poller = poller
        self._probes_by_server: dict[Key, dict[Key, _ReadinessProbe]] = {}
        self._unpolled: set[_ReadinessProbe] = set()
        self._first_poll_done = asyncio.Event()

    def get_pod(self, server: Key, key: Key) -> Pod | None:
        probe = self._probes_by_server.get(server, {}).get(key)
        return probe.pod if probe else None

    def sync_endpoints(self, server: Key, spec: ModelServerSpec | None) -> list[Pod]:
        """Poll exactly `spec.endpoints`, and return their pods. Unchanged ones stay ready."""
        old_probes, new_probes = self._probes_by_server.pop(server, {}), {}
        for entry in spec.endpoints if spec else ():
            assert spec is not None
            key = Key(server.namespace, f"{server.name}:{entry.name}")
            pod = Pod(key, "", entry.labels, entry.address, "Running", port=entry.port)
            pod = replace(
                pod, remote_only=not self.allow_local, unready_reason="no response to a poll yet"
            )
            endpoint = build_binding(spec, pod).endpoint
            if key in old_probes and old_probes[key].endpoint == endpoint:
                new_probes[key] = kept = old_probes.pop(key)
                kept.pod = replace(kept.pod, labels=entry.labels, port=entry.port)
            else:
                new_probes[key] = added = _ReadinessProbe(
                    server, endpoint, pod, self._handle_poll_result
                )
                if self._poller:
                    self._unpolled.add(added)
                    self._poller.watch(endpoint, added)
        for removed in old_probes.values():
            if self._poller:
                self._poller.unwatch(removed.endpoint)
            self._stop_waiting_for(removed)
        if new_probes:
            self._probes_by_server[server] = new_probes
        return [probe.pod for probe in new_probes.values()]

    async def wait_for_first_polls(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_POLL_TIMEOUT):
                while self._unpolled:
                    self._first_poll_done.clear()
                    await self._first_poll_done.wait()

    def _handle_poll_result(self, probe: _ReadinessProbe, problem: str) -> None:
        if problem != probe.pod.unready_reason:
            if problem and (probe.pod.ready or probe in self._unpolled):
                log.warning("Endpoint %s is not ready: %s", probe.pod.key, problem)
            probe.pod = replace(probe.pod, ready=not problem, unready_reason=problem)
            self.on_change.notify(probe.server, probe.pod.key)
        self._stop_waiting_for(probe)

    def _stop_waiting_for(self, probe: _ReadinessProbe) -> None:
        if probe in self._unpolled:
            self._unpolled.remove(probe)
            self._first_poll_done.set()
