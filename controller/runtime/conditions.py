"""The status that a reconciler computes, and its merge into the stored status.

Reconcilers set no timestamps. Transition times come from the stored status, so every replica
computes the same result and a restart changes nothing.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, Self

from controller.kube.resources import Json

MAX_LISTED_ITEMS = 3

_MAX_MESSAGE_LENGTH = 2048


class ConditionCause(NamedTuple):
    """The reason and the message of a condition."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Condition:
    type: str
    status: bool | None
    """None is written as Unknown."""
    reason: str
    message: str = ""

    @classmethod
    def from_json(cls, entry: Json) -> Self:
        """Parse an entry of `status.conditions`."""
        status = {"True": True, "False": False}.get(entry.get("status", ""))
        return cls(entry.get("type", ""), status, entry.get("reason", ""), entry.get("message", ""))


@dataclass(frozen=True, slots=True)
class Status:
    conditions: tuple[Condition, ...]
    fields: Mapping[str, object] = field(default_factory=dict)
    """All fields except `conditions` and `observedGeneration`, as JSON. None values are omitted."""

    def get_condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    def render(self, generation: int, stored: Json, transient_types: Collection[str] = ()) -> Json:
        """Return the `status` to store, merged into `stored`.

        Stored conditions that this status lacks are kept, unless their type is in
        `transient_types`.
        """
        now = format_timestamp(time.time())
        stored_by_type = {entry.get("type"): entry for entry in stored.get("conditions") or ()}
        rendered = {
            condition.type: _render_condition(
                condition, generation, stored_by_type.get(condition.type, {}), now
            )
            for condition in self.conditions
        }
        kept = {
            type: entry
            for type, entry in stored_by_type.items()
            if type in rendered or type not in transient_types
        }
        conditions = list((kept | rendered).values())
        return {
            "observedGeneration": generation,
            **{name: value for name, value in self.fields.items() if value is not None},
            **({"conditions": conditions} if conditions else {}),
        }


def _render_condition(condition: Condition, generation: int, stored_entry: Json, now: str) -> Json:
    status = "Unknown" if condition.status is None else str(condition.status)
    message = condition.message
    transition_time = (
        stored_entry.get("lastTransitionTime") if stored_entry.get("status") == status else None
    )
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = message[: _MAX_MESSAGE_LENGTH - 3] + "..."
    return {
        "type": condition.type,
        "status": status,
        "reason": condition.reason,
        "message": message,
        "observedGeneration": generation,
        "lastTransitionTime": transition_time or now,
    }


def format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_truncated_list(
    names: Sequence[str], separator: str = ", ", *, total_count: int = 0
) -> str:
    """Format `names` with a bounded length, as in `a, b, c and 4 more`.

    `total_count` is the full count, if `names` has only the first `MAX_LISTED_ITEMS`.
    """
    listed = separator.join(names[:MAX_LISTED_ITEMS])
    omitted_count = (total_count or len(names)) - MAX_LISTED_ITEMS
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
