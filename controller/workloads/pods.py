"""The workload planners' view of a pod: immutable, with only the fields that they use."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from sys import intern
from typing import Any

from controller.runtime.owners import Owner, get_controller_owner
from datastore.meta import Key

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_STARTUP_REASONS = ("ContainerCreating", "PodInitializing")
_UNSCHEDULABLE = "Unschedulable"
_MAX_PROBLEM_LENGTH = 200
_EMPTY_NAMES: frozenset[str] = frozenset()  # Shared, as each empty set takes 216 bytes.


@dataclass(frozen=True, slots=True)
class WorkloadContainer:
    name: str
    image: str = ""
    """From the spec. `reported_image`, the IDs and `stopped` are from the container status."""
    reported_image: str = ""
    image_id: str = ""
    container_id: str = ""
    stopped: bool = False
    """Waiting or terminated."""
    has_pre_stop: bool = False


@dataclass(frozen=True, slots=True)
class WorkloadPod:
    name: str
    namespace: str = "default"
    uid: str = ""
    resource_version: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    finalizers: tuple[str, ...] = ()
    owner: Owner | None = None
    terminating: bool = False
    phase: str = "Pending"
    ready: bool = False
    """Running, Ready and not terminating."""
    ready_since: float = 0.0
    """The last transition of the Ready condition, in either direction, as a Unix timestamp."""
    restarts: Mapping[str, int] = field(default_factory=dict)
    """Non-zero restart counts, by the name of the container or init container."""
    exited_containers: frozenset[str] = frozenset()
    """Containers that have run and are stopped, except completed init containers."""
    unfinished_init_containers: frozenset[str] = frozenset()
    """Init containers that have not completed, excluding sidecars."""
    problem: str = ""
    """The reported reason why it cannot run: `ImagePullBackOff: ...`, `Unschedulable: ...`."""
    unschedulable: bool = False
    crash: str = ""
    """The last non-zero exit of a container that is not ready."""
    pending_scheduler: str = ""
    """The scheduler's name, until it has bound the pod or reported why it cannot."""
    gates: Mapping[str, bool | None] = field(default_factory=dict)
    """The condition status of each readiness gate, or None if the condition is not set."""
    containers: tuple[WorkloadContainer, ...] = ()
    group_size: int | None = None
    """GROUP_SIZE of the first container: the size of its role replica at creation."""
    priority_class: str = ""
    priority: int = 0

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def never_started(self) -> bool:
        """Whether a container has never run. After a node reboot, a pod can be Pending again."""
        return self.phase == "Pending" and not all(c.container_id for c in self.containers)

    @property
    def diagnosis(self) -> str:
        """All known reasons why the pod is not ready."""
        waiting = self.pending_scheduler and f"waiting for the scheduler {self.pending_scheduler}"
        return "; ".join(filter(None, (self.problem, self.crash, waiting)))

    @property
    def deletion_cost(self) -> int:
        with suppress(ValueError):
            return int(self.annotations.get(DELETION_COST, "0"))
        return 0


def parse_pod(document: Mapping[str, Any]) -> WorkloadPod:
    metadata, spec, status = document["metadata"], document["spec"], document.get("status") or {}
    conditions = {condition["type"]: condition for condition in status.get("conditions") or ()}
    is_true = {name: condition.get("status") == "True" for name, condition in conditions.items()}
    statuses = {
        container_status["name"]: container_status
        for field_name in ("initContainerStatuses", "containerStatuses")
        for container_status in status.get(field_name) or ()
    }
    gates = (intern(gate["conditionType"]) for gate in spec.get("readinessGates") or ())
    phase = intern(status.get("phase") or "Pending")
    terminating = bool(metadata.get("deletionTimestamp"))
    ready_transition = conditions.get("Ready", {}).get("lastTransitionTime")
    awaits_scheduler = (
        phase == "Pending" and not spec.get("nodeName") and "PodScheduled" not in conditions
    )
    init_statuses = {
        container_status["name"]: container_status
        for container_status in status.get("initContainerStatuses") or ()
    }
    completed = {
        name for name, container_status in init_statuses.items() if _has_succeeded(container_status)
    }
    sidecars = {c["name"] for c in spec.get("initContainers") or () if c.get("restartPolicy")}
    exited = {name for name, r in statuses.items() if r.get("containerID") and _is_stopped(r)}
    scheduled = conditions.get("PodScheduled", {})
    return WorkloadPod(
        name=metadata["name"],
        namespace=intern(metadata["namespace"]),
        uid=metadata["uid"],
        resource_version=metadata["resourceVersion"],
        labels={intern(k): intern(v) for k, v in (metadata.get("labels") or {}).items()},
        annotations=metadata.get("annotations") or {},
        finalizers=tuple(metadata.get("finalizers") or ()),
        owner=get_controller_owner(metadata),
        terminating=terminating,
        phase=phase,
        ready=phase == "Running" and is_true.get("Ready", False) and not terminating,
        ready_since=datetime.fromisoformat(ready_transition).timestamp()
        if ready_transition
        else 0.0,
        restarts={
            name: n
            for name, container_status in statuses.items()
            if (n := container_status.get("restartCount"))
        },
        exited_containers=frozenset(exited - completed) or _EMPTY_NAMES,
        unfinished_init_containers=frozenset(init_statuses.keys() - completed - sidecars)
        or _EMPTY_NAMES,
        problem=_describe_problem(status, scheduled, statuses.values()),
        unschedulable=phase != "Failed"
        and scheduled.get("status") == "False"
        and (scheduled.get("reason") or _UNSCHEDULABLE) == _UNSCHEDULABLE,
        crash=_describe_crash(statuses.values()),
        pending_scheduler=intern(spec.get("schedulerName", "")) if awaits_scheduler else "",
        gates={gate: is_true.get(gate) for gate in gates},
        containers=tuple(
            _parse_container(c, statuses.get(c["name"], {})) for c in spec["containers"]
        ),
        group_size=_parse_group_size(spec["containers"][0]),
        priority_class=intern(spec.get("priorityClassName") or ""),
        priority=spec.get("priority") or 0,
    )


def _parse_container(
    spec: Mapping[str, Any], container_status: Mapping[str, Any]
) -> WorkloadContainer:
    return WorkloadContainer(
        intern(spec["name"]),
        intern(spec.get("image") or ""),
        intern(container_status.get("image") or ""),
        intern(container_status.get("imageID") or ""),
        container_status.get("containerID") or "",
        stopped=_is_stopped(container_status),
        has_pre_stop=bool((spec.get("lifecycle") or {}).get("preStop")),
    )


def _is_stopped(container_status: Mapping[str, Any]) -> bool:
    state = container_status.get("state") or {}
    return "waiting" in state or "terminated" in state


def _has_succeeded(container_status: Mapping[str, Any]) -> bool:
    terminated = (container_status.get("state") or {}).get("terminated")
    return terminated is not None and not terminated.get("exitCode")


def _describe_problem(
    status: Mapping[str, Any], scheduled: Mapping[str, Any], statuses: Iterable[Mapping[str, Any]]
) -> str:
    if status.get("phase") == "Failed":
        return _format_reason(status, "Failed")
    if scheduled.get("status") == "False":
        return _format_reason(scheduled, _UNSCHEDULABLE)
    for container_status in statuses:
        waiting = (container_status.get("state") or {}).get("waiting") or {}
        if waiting.get("reason") and waiting["reason"] not in _STARTUP_REASONS:
            return _format_reason(waiting, "Waiting")
    return ""


def _describe_crash(statuses: Iterable[Mapping[str, Any]]) -> str:
    for container_status in statuses:
        for field_name in () if container_status.get("ready") else ("state", "lastState"):
            terminated = (container_status.get(field_name) or {}).get("terminated") or {}
            if code := terminated.get("exitCode"):
                reason = terminated.get("reason") or "Error"
                return f"container {container_status['name']} ended with {reason}, exit code {code}"
    return ""


def _format_reason(source: Mapping[str, Any], default_reason: str) -> str:
    reason, message = source.get("reason") or default_reason, source.get("message")
    return (f"{reason}: {message}" if message else reason)[:_MAX_PROBLEM_LENGTH]


def _parse_group_size(container: Mapping[str, Any]) -> int | None:
    for variable in container.get("env") or ():
        if variable["name"] == "GROUP_SIZE":
            with suppress(ValueError):
                return int(variable.get("value", ""))
    return None
