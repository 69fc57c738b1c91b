"""Delays an engine's SIGTERM until `drainSeconds` after the routers have removed its pod.

Otherwise both happen at deletion, and vLLM aborts its streams. New pods get a preStop sleep, which
also covers external deletions such as a node drain. A hook cannot be added to a running pod, so the
controller annotates such a pod for the routers and waits before it stops the pod.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime

from controller.kube.resources import Json
from controller.runtime.conditions import format_timestamp
from controller.workloads.pods import WorkloadPod
from datastore.workloads.pod_state import DRAIN_ANNOTATION


def add_pre_stop_hooks(pod_spec: Json, seconds: int) -> None:
    """Give each container of `pod_spec` that has no preStop hook one that sleeps for `seconds`."""
    unhooked = [c for c in pod_spec["containers"] if not (c.get("lifecycle") or {}).get("preStop")]
    if not seconds or not unhooked:
        return
    for container in unhooked:
        hook = {"preStop": {"sleep": {"seconds": seconds}}}
        container["lifecycle"] = (container.get("lifecycle") or {}) | hook
    grace_seconds = pod_spec.get("terminationGracePeriodSeconds")
    pod_spec["terminationGracePeriodSeconds"] = seconds + (
        30 if grace_seconds is None else grace_seconds
    )


def is_missing_pre_stop_hook(pod: WorkloadPod, container_names: Collection[str]) -> bool:
    """Whether one of `container_names` is running and would get SIGTERM immediately.

    Pass the template's containers: a sidecar that a webhook injects has no requests to finish.
    """
    running = (c for c in pod.containers if c.name in container_names and not c.stopped)
    is_running = pod.phase == "Running" and not pod.terminating
    return is_running and not all(container.has_pre_stop for container in running)


def build_annotation(seconds: int, now: float) -> dict[str, str]:
    return {DRAIN_ANNOTATION: format_timestamp(math.ceil(now + seconds))}


def get_deadline(pod: WorkloadPod) -> float | None:
    """Return when the pod's drain ends, or None if it has no valid annotation."""
    with suppress(KeyError, ValueError):
        return datetime.fromisoformat(pod.annotations[DRAIN_ANNOTATION]).timestamp()
    return None
