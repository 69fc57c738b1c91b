"""The Gateway API's status formats, rendered for the status writer.

If an upstream status has no top-level conditions, `conditions` is a summary that is not stored.
`inferlane status` shows it, and its transitions are recorded as Events.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, override

from controller.kube.resources import Json
from controller.runtime.conditions import Condition, Status

ACCEPTED = "Accepted"
RESOLVED_REFS = "ResolvedRefs"
PROGRAMMED = "Programmed"
PARTIALLY_INVALID = "PartiallyInvalid"
READY = "Ready"
REF_NOT_PERMITTED = "RefNotPermitted"
UNSUPPORTED_VALUE = "UnsupportedValue"
UNSUPPORTED_PROTOCOL = "UnsupportedProtocol"


def build_true_condition(type: str, message: str) -> Condition:
    return Condition(type, True, type, message)


class ConditionsEntry(NamedTuple):
    """An entry of `status.listeners` or `status.parents`, with its own conditions."""

    fields: Json
    conditions: tuple[Condition, ...]

    def render(self, generation: int, stored: Json) -> Json:
        merged = Status(self.conditions).render(generation, stored, (PARTIALLY_INVALID,))
        return self.fields | {"conditions": merged["conditions"]}


@dataclass(frozen=True, slots=True)
class UnmanagedStatus(Status):
    """The status of another controller's object. It is never written."""

    @override
    def render(self, generation: int, stored: Json, transient_types: Collection[str] = ()) -> Json:
        return stored


@dataclass(frozen=True, slots=True)
class GatewayStatus(Status):
    """The status of a Gateway or a GatewayClass."""

    listeners: Sequence[ConditionsEntry] = ()

    @override
    def render(self, generation: int, stored: Json, transient_types: Collection[str] = ()) -> Json:
        status = ConditionsEntry({**self.fields}, self.conditions).render(generation, stored)
        stored_by_name = {entry.get("name"): entry for entry in stored.get("listeners") or ()}
        if self.listeners:
            status["listeners"] = [
                listener.render(generation, stored_by_name.get(listener.fields["name"], {}))
                for listener in self.listeners
            ]
        return status


@dataclass(frozen=True, slots=True)
class ParentsStatus(Status):
    """Merges this controller's entries into `status.parents`, which all controllers share.

    Every entry keeps its index. Two controllers that each appended their own would never converge.
    """

    controller: str = ""
    parents: Sequence[ConditionsEntry] = field(default=())
    """The `fields` of each entry are its `parentRef`."""

    @override
    def render(self, generation: int, stored: Json, transient_types: Collection[str] = ()) -> Json:
        desired = {_get_identity(parent.fields): parent for parent in self.parents}
        managed_identities, stored_parents, merged = set(desired), stored.get("parents") or [], []
        for entry in stored_parents:
            identity = _get_identity(entry.get("parentRef") or {})
            # The first InferencePool CRD has no `controllerName` field.
            owner = entry.get(
                "controllerName", self.controller if identity in managed_identities else ""
            )
            if owner != self.controller:
                merged.append(entry)
            elif parent := desired.pop(identity, None):
                merged.append(self._build_entry(parent).render(generation, entry))
        merged += (self._build_entry(parent).render(generation, {}) for parent in desired.values())
        return stored if merged == stored_parents else stored | {"parents": merged}

    def _build_entry(self, parent: ConditionsEntry) -> ConditionsEntry:
        fields = {"parentRef": parent.fields, "controllerName": self.controller}
        return ConditionsEntry(fields, parent.conditions)


def _get_identity(reference: Mapping[str, object]) -> frozenset[tuple[str, object]]:
    return frozenset(reference.items())
