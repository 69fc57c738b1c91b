"""The steps that a planner can emit. Each step is at most one API request."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from controller.kube.resources import Json
from controller.runtime.children import ChildObject
from controller.runtime.events import EventType

ChildKind = Literal[
    "Pod",
    "ControllerRevision",
    "PersistentVolumeClaim",
    "PodDisruptionBudget",
    "PodGroup",
    "Service",
]


@dataclass(frozen=True, slots=True)
class Create:
    kind: ChildKind
    manifest: Json
    batch: str = ""
    """Groups creations that differ only in ordinal. After one is rejected, the rest are skipped."""


@dataclass(frozen=True, slots=True)
class Patch:
    kind: ChildKind
    child: ChildObject
    patch: Json
    reason: str
    style: Literal["merge", "strategic"] = "merge"
    subresource: str = ""


@dataclass(frozen=True, slots=True)
class Delete:
    kind: ChildKind
    child: ChildObject
    reason: str = ""
    version: str | None = None
    """A resource version precondition: a child that has changed since is not deleted."""


@dataclass(frozen=True, slots=True)
class DryRunCreate:
    """Checks with `dryRun` whether the API server would accept this pod."""

    manifest: Json


@dataclass(frozen=True, slots=True)
class ConfirmOwner:
    """Checks with the API server that the owner exists and is not being deleted.

    `kubectl delete --cascade=orphan` releases the children first. If one were adopted again because
    of a stale cache, the garbage collector would delete it.
    """


@dataclass(frozen=True, slots=True)
class RecordEvent:
    reason: str
    message: str
    type: EventType = "Normal"


RequestStep = Create | Patch | Delete | DryRunCreate | ConfirmOwner
Step = RequestStep | RecordEvent


@dataclass(frozen=True, slots=True)
class Chain:
    """Steps that stop at the first failure, and the chains that run once all have succeeded.

    The controller may stop or crash between any two steps.
    """

    steps: Iterable[Step]
    dependents: Iterable[Chain] = ()
