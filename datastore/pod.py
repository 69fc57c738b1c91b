"""The pod fields that the router uses: a few hundred bytes of a multi-kilobyte object."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from sys import intern
from typing import Any, NamedTuple, Self

from datastore.meta import Key
from datastore.workloads.pod_state import is_draining_or_updating

_ACTIVE_PORTS_ANNOTATIONS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")
_REVISION_LABEL = "modelserving.volcano.sh/revision"
_ROLE_HASH_LABEL = "modelserving.volcano.sh/role-template-hash"
ROLE_HASHES_ANNOTATION = "inferlane/role-hashes"
"""The template hashes of all the roles in a pod's revision, separated by commas."""
_DEFAULT_CONTAINER_ANNOTATION = "kubectl.kubernetes.io/default-container"
_ENGINE_COMMAND = re.compile(r"\b(?:vllm|sglang)(?: serve|\.entrypoints|\.launch_server)")


class PodRevision(NamedTuple):
    """The ModelServing revision of a pod. All fields are empty for other pods."""

    name: str = ""
    role_hash: str = ""
    role_hashes: tuple[str, ...] = ()

    @property
    def template_hash(self) -> str:
        return self.role_hash or self.name


@dataclass(frozen=True, slots=True)
class Pod:
    key: Key
    uid: str
    labels: Mapping[str, str]
    ip: str = ""
    phase: str = ""
    ready: bool = False
    terminating: bool = False
    restart_count: int = 0
    """The restart count of the engine's container."""
    port: int | None = None
    """For a static endpoint, `port` and `tls` override the server's `workloadPort`."""
    tls: bool | None = None
    remote_only: bool = False
    """Whether connections to loopback and link-local addresses are forbidden."""
    unready_reason: str = ""
    """Why a static endpoint is not ready. Messages append it to the endpoint's name."""
    active_ports: frozenset[int] | None = None
    """If set, the only InferencePool target ports that this pod serves."""
    role_hashes: str = ""

    @property
    def revision(self) -> PodRevision:
        name = self.labels.get(_REVISION_LABEL, "")
        role_hash = self.labels.get(_ROLE_HASH_LABEL, "")
        return PodRevision(name, role_hash, tuple(filter(None, self.role_hashes.split(","))))

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def routable(self) -> bool:
        return self.phase == "Running" and self.ready and bool(self.ip) and not self.terminating

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        metadata, status = document["metadata"], document.get("status") or {}
        labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
        ports = annotations.get(
            _ACTIVE_PORTS_ANNOTATIONS[0], annotations.get(_ACTIVE_PORTS_ANNOTATIONS[1])
        )
        return cls(
            Key(intern(metadata.get("namespace") or "default"), metadata["name"]),
            metadata.get("uid") or "",
            {intern(name): intern(value) for name, value in labels.items()},
            ip=status.get("podIP") or "",
            phase=intern(status.get("phase") or ""),
            ready=any(
                condition.get("type") == "Ready" and condition.get("status") == "True"
                for condition in status.get("conditions") or ()
            )
            and not is_draining_or_updating(labels, annotations),
            terminating=bool(metadata.get("deletionTimestamp")),
            restart_count=_count_engine_restarts(document),
            role_hashes=intern(annotations.get(ROLE_HASHES_ANNOTATION, "")),
            active_ports=None if ports is None else _parse_ports(ports),
        )


def _count_engine_restarts(document: Mapping[str, Any]) -> int:
    statuses = (document.get("status") or {}).get("containerStatuses") or ()
    counts = {status.get("name"): status.get("restartCount") or 0 for status in statuses}
    containers = (document.get("spec") or {}).get("containers")
    if len(counts) < 2 or not containers or not any(counts.values()):
        return sum(counts.values())
    default = (document["metadata"].get("annotations") or {}).get(_DEFAULT_CONTAINER_ANNOTATION)

    def rank_as_engine(container: Mapping[str, Any]) -> tuple[bool, ...]:
        resources = container.get("resources") or {}
        has_device = any("/" in name for name in resources.get("limits") or ())
        command = " ".join([*(container.get("command") or ()), *(container.get("args") or ())])
        runs_engine = _ENGINE_COMMAND.search(command) is not None
        has_device = has_device or bool(resources.get("claims"))
        return runs_engine, has_device, container["name"] == default

    return counts.get(max(containers, key=rank_as_engine)["name"], 0)


def _parse_ports(text: str) -> frozenset[int]:
    return frozenset(map(int, re.findall(r"\b[0-9]{1,5}\b", text)))
