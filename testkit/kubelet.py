"""Simulates the scheduler and the kubelet for the pods in a test's namespace.

    async with Kubelet(cluster, engines={"step": 0.01}) as kubelet:
        ...  # Each pod runs a simulated engine on its own loopback address, at `kubelet.port`.
        assert min(count_ready_pods(pods) for pods in kubelet.history) >= 3

An image with "bad" in its name never starts, and a pod with "crashing" in its image fails at once.
An image change restarts the container. A restart or a deletion follows the preStop sleep, and
aborts the engine's streams.
"""

import asyncio
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from itertools import count
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from controller.kube.errors import ConflictError, NotFoundError
from controller.kube.informer import Informer
from controller.kube.resources import PODS
from controller.metrics import ControllerMetrics
from controller.runtime.workqueue import WorkQueue
from datastore.meta import Key
from testkit.cluster import get_condition
from testkit.engine import EngineFactory, FaultyEngine
from testkit.sandbox import PodSandbox, is_bad_image


class PodState(NamedTuple):
    uid: str
    image: str  # Of the first container, in the spec.
    ready: bool  # And not terminating.
    terminating: bool
    labels: dict

    @classmethod
    def from_pod(cls, pod):
        metadata = pod["metadata"]
        terminating = "deletionTimestamp" in metadata
        ready = get_condition(pod, "Ready").get("status") == "True" and not terminating
        image = pod["spec"]["containers"][0]["image"]
        return cls(metadata["uid"], image, ready, terminating, metadata.get("labels", {}))


def count_ready_pods(pods):
    return sum(pod.ready for pod in pods.values())


def _get_pre_stop_seconds(pod):
    hooks = (c.get("lifecycle", {}).get("preStop", {}) for c in pod["spec"]["containers"])
    return max(hook.get("sleep", {}).get("seconds", 0) for hook in hooks)


@dataclass
class _PodRuntime:
    sandbox: PodSandbox
    engine: FaultyEngine | None = None
    start_at: float = 0
    restart_at: float | None = None
    stop_at: float | None = None


class Kubelet:
    """`engines` is the options for `EngineFactory.start`, or a function from a pod to them or None.

    An engine's `system_fingerprint` is `<pod>@<image>`. A container takes `start_delay` seconds to
    start, and a deleted pod at least `stop_delay` to stop. Both may be changed at any time.
    """

    def __init__(self, cluster, *, engines=None, bad=is_bad_image, start_delay=0.0, stop_delay=0.0):
        self.start_delay = start_delay
        self.stop_delay = stop_delay
        self.engines = EngineFactory()
        """`.started` lists every engine that ever ran."""
        self.pods: dict[str, PodState] = {}
        self._cluster = cluster
        self._get_engine_options = engines if callable(engines) else lambda pod: engines
        self._bad = bad
        self._addresses = (str(ip_address("127.0.0.2") + number) for number in count())
        self._runtimes: dict[str, _PodRuntime] = {}
        self._changes = []
        self._changed = asyncio.Event()
        metrics = ControllerMetrics(CollectorRegistry())
        self._informer = Informer(cluster.client, PODS, dict, metrics, namespace=cluster.namespace)
        self._informer.on_change(self._on_pod_change)
        self._queue = WorkQueue("kubelet", self._sync_pod, metrics, workers=8)

    async def __aenter__(self):
        # Holding the port on 127.0.0.1 keeps other tests' kubelets from choosing it.
        self._reserved_socket = socket.create_server(("127.0.0.1", 0))
        self.port = self._reserved_socket.getsockname()[1]
        self._tasks = [
            asyncio.create_task(service.run()) for service in (self._informer, self._queue)
        ]
        await self._informer.synced.wait()
        return self

    async def __aexit__(self, *error):
        for task in self._tasks:
            task.cancel()
        for task in self._tasks:
            with suppress(asyncio.CancelledError):
                await task
        await self.engines.__aexit__(*error)
        self._reserved_socket.close()

    @property
    def history(self):
        """`pods` as it was after each change to any pod, since the start or `clear_history`."""
        states = [{}]
        for change in self._changes:
            states.append({name: pod for name, pod in (states[-1] | change).items() if pod})
        return states[1:]

    def clear_history(self):
        self._changes = [dict(self.pods)]

    async def wait_until(self, predicate, timeout=30):
        """Return a copy of `pods` once `predicate(pods)` is true."""
        try:
            async with asyncio.timeout(timeout):
                while not predicate(self.pods):
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise AssertionError(f"timed out waiting for the pods: {self.pods}") from None
        return dict(self.pods)

    def set_ready(self, name, ready):
        """Make the pod's readiness probe pass or fail. Nothing restarts."""
        self._get_sandbox(name).healthy = ready

    def crash(self, name):
        """Restart the pod's containers. With `set_ready(name, False)` it stays unready."""
        self._get_sandbox(name).crash()

    def fail(self, name):
        """Put the pod in phase Failed, as an eviction does."""
        self._get_sandbox(name).failed = True

    def _get_sandbox(self, name):
        key = Key(self._cluster.namespace, name)
        self._queue.add(key)
        return self._get_runtime(self._informer.get(key)).sandbox

    def _get_runtime(self, pod):
        uid = pod["metadata"]["uid"]
        if uid not in self._runtimes:
            self._runtimes[uid] = _PodRuntime(PodSandbox(pod, next(self._addresses), self._bad))
        return self._runtimes[uid]

    def _on_pod_change(self, key, old, new):
        if new:
            self.pods[key.name] = PodState.from_pod(new)
            self._queue.add(key)
        else:
            del self.pods[key.name]
            self._queue.add(old["metadata"]["uid"])
        self._changes.append({key.name: self.pods.get(key.name)})
        self._changed.set()

    async def _sync_pod(self, key):
        if isinstance(key, str):  # The UID of a pod that is gone.
            return await self._kill_engine(self._runtimes.pop(key, None))
        if pod := self._informer.get(key):
            # Either error means that the pod has changed, and a watch event will follow.
            with suppress(ConflictError, NotFoundError):
                if "deletionTimestamp" in pod["metadata"]:
                    return await self._terminate_pod(key, pod)
                return await (self._run_pod if "nodeName" in pod["spec"] else self._bind_pod)(
                    key, pod
                )
        return None

    async def _bind_pod(self, key, pod):
        binding = {
            "metadata": {"name": key.name, "uid": pod["metadata"]["uid"]},
            "target": {"kind": "Node", "name": "node"},
        }
        await self._cluster.client.request("POST", PODS.build_path(*key, "binding"), binding)

    async def _run_pod(self, key, pod):
        runtime = self._get_runtime(pod)
        sandbox = runtime.sandbox
        sandbox.failed |= "crashing" in PodState.from_pod(pod).image
        if sandbox.running and not sandbox.has_current_images(pod):
            runtime.restart_at = runtime.restart_at or time.monotonic() + _get_pre_stop_seconds(pod)
            if (delay := runtime.restart_at - time.monotonic()) > 0:
                return delay
        runtime.restart_at = None
        if sandbox.pull_images(pod):
            runtime.start_at = time.monotonic() + self.start_delay
        if not sandbox.running:
            await self._kill_engine(runtime)
        if (delay := runtime.start_at - time.monotonic()) <= 0:
            sandbox.start()
        options = self._get_engine_options(pod)
        if sandbox.running and runtime.engine is None and options is not None:
            name = f"{key.name}@{PodState.from_pod(pod).image}"
            runtime.engine = await self.engines.start(sandbox.ip, self.port, name=name, **options)
        status = sandbox.build_status(pod, time.time())
        if status != pod["status"]:
            patch = {"metadata": {"resourceVersion": pod["metadata"]["resourceVersion"]}}
            await self._cluster.client.patch(
                PODS, *key, patch | {"status": status}, subresource="status"
            )
        return delay if delay > 0 else None

    async def _terminate_pod(self, key, pod):
        runtime, grace_seconds = (
            self._get_runtime(pod),
            pod["metadata"].get("deletionGracePeriodSeconds", 0),
        )
        if runtime.stop_at is None:
            sleep_seconds = _get_pre_stop_seconds(pod) if runtime.sandbox.running else 0
            runtime.stop_at = time.monotonic() + min(
                grace_seconds, max(sleep_seconds, self.stop_delay)
            )
        if (delay := runtime.stop_at - time.monotonic()) > 0:
            return delay
        await self._kill_engine(runtime)
        if grace_seconds:  # Otherwise only a finalizer holds it.
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
            await self._cluster.client.request("DELETE", PODS.build_path(*key), options)
        return None

    async def _kill_engine(self, runtime):
        if runtime and runtime.engine:
            engine, runtime.engine = runtime.engine, None
            await engine.kill()
