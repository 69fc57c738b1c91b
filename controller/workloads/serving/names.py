"""The names, labels and annotations that identify an object within a ModelServing."""

import re
from hashlib import sha256
from typing import NamedTuple, Self

_PREFIX = "modelserving.volcano.sh/"
NAME = f"{_PREFIX}name"
GROUP_NAME = f"{_PREFIX}group-name"
ROLE = f"{_PREFIX}role"
ROLE_ID = f"{_PREFIX}role-id"
REVISION = f"{_PREFIX}revision"
ROLE_HASH = f"{_PREFIX}role-template-hash"
ENTRY = f"{_PREFIX}entry"
PLUGIN = f"{_PREFIX}plugin"
SURGE = f"{_PREFIX}surge"
"""`serving-group` or `role`: on every pod of a temporary unit that a rollout has added."""
PARTITION_END = "inferlane/partition-end"
"""`group` or `replica`: on the last unit in a partition, if a lower ordinal is unused."""

INJECTED_ENV_NAMES = ("GROUP_SIZE", "ENTRY_ADDRESS", "WORKER_INDEX")
"""Set in every container, overriding the template."""

VOLCANO_GROUP = "scheduling.k8s.io/group-name"
VOLCANO_TASK = "volcano.sh/task-spec"
VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"

# Pods are created and deleted one at a time, so a unit with a missing pod may be partly created,
# partly deleted or failed. These three annotations let a restarted controller tell which.
RETIRING = "inferlane/retiring"
"""`group` or `replica`: set on one pod of that unit before its first pod is deleted."""
COMPLETE = "inferlane/complete"
"""On an entry pod: all pods of its replica have been created."""
STARTED_REPLICAS = "inferlane/census"
"""On every entry pod, under ServingGroupRecreate: how many replicas of each role have started."""

STARTUP_RESTARTS = "inferlane/startup-restarts"
"""On a pod: each container's restart count while a pod of its role replica was still starting."""
GROUP_LEADER = "inferlane/group-leader"
"""A label on one pod of each group, when no role replica is common to all groups."""
SCHEDULER = "inferlane/scheduler"
"""On a pod: the spec's custom scheduler. A webhook may assign another to the pod."""
ROLE_REPLICAS = "inferlane/role-replicas"
"""On a ControllerRevision, whose data is immutable: the latest `replicas` of its roles."""
ROLE_SETTINGS = "inferlane/role-settings"
"""On a ControllerRevision, as JSON: the latest budgets and topology of its roles, for rollback."""
POD_GROUP_FIELDS = {"queue": "inferlane/queue", "priorityClassName": "inferlane/priority-class"}
"""On a PodGroup, by spec field: the value that the ModelServing set. Others may set these too."""
EVICTIONS = "inferlane/evictions"
"""On a ModelServing: the evictions that the webhook has recently granted."""

_ORDINAL = "(0|[1-9][0-9]*)"
_POD_NAME_SUFFIX = re.compile(f"{_ORDINAL}-([a-z].*)-{_ORDINAL}-{_ORDINAL}")


def format_group_name(serving: str, group: int) -> str:
    return f"{serving}-{group}"


def parse_group_ordinal(serving: str, name: str) -> int | None:
    ordinal = name.removeprefix(f"{serving}-")
    return int(ordinal) if re.fullmatch(_ORDINAL, ordinal) else None


def format_counts(counts: dict[str, int]) -> str:
    return ",".join(f"{role}={count}" for role, count in sorted(counts.items()))


def parse_counts(text: str) -> dict[str, int]:
    return {role: int(count) for role, count in re.findall(r"([^,=]+)=([0-9]{1,10})", text)}


class PodIdentity(NamedTuple):
    """A pod's position in a ModelServing. Index 0 is the entry pod, whose name the Service has."""

    serving: str
    group: int
    role: str
    replica: int
    pod_index: int = 0

    @classmethod
    def parse(cls, serving: str, name: str) -> Self | None:
        """Parse the pod's `name`, which unlike a label is immutable."""
        match = _POD_NAME_SUFFIX.fullmatch(name.removeprefix(f"{serving}-"))
        if match is None:
            return None
        return cls(serving, int(match[1]), match[2], int(match[3]), int(match[4]))

    @property
    def group_name(self) -> str:
        return format_group_name(self.serving, self.group)

    @property
    def role_id(self) -> str:
        return f"{self.role}-{self.replica}"

    @property
    def name(self) -> str:
        return f"{self.group_name}-{self.role_id}-{self.pod_index}"

    @property
    def discovery_name(self) -> str:
        """The name of the Service that selects all pods of the replica. A valid DNS label."""
        entry = self._replace(pod_index=0).name
        name = f"{entry}-discovery"
        return name if len(name) <= 63 else f"discovery-{sha256(entry.encode()).hexdigest()[:48]}"

    @property
    def labels(self) -> dict[str, str]:
        return {
            NAME: self.serving,
            GROUP_NAME: self.group_name,
            ROLE: self.role,
            ROLE_ID: self.role_id,
        }

    @property
    def volcano_annotations(self) -> dict[str, str]:
        return {VOLCANO_GROUP: self.group_name, VOLCANO_TASK: self.role_id}
