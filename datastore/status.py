"""The status fields that all kinds share."""

from typing import Annotated, Literal

from pydantic import Field

from datastore.fields import Int64
from datastore.spec import Spec


class ConditionSchema(Spec):
    """One aspect of an object's state, as metav1.Condition."""

    type: Annotated[str, Field(max_length=316)]
    """The condition type, such as Ready."""
    status: Literal["True", "False", "Unknown"]
    """The status of the condition."""
    reason: Annotated[str, Field(max_length=1024)] = ""
    """A machine-readable CamelCase identifier for the cause."""
    message: Annotated[str, Field(max_length=32768)] = ""
    """A human-readable description of the cause."""
    observed_generation: Int64 | None = None
    """The generation that this condition was computed from."""
    last_transition_time: Annotated[str, Field(json_schema_extra={"format": "date-time"})] = ""
    """When `status` last changed."""


class StatusSchema(Spec):
    """The observed state of the object."""

    observed_generation: Int64 | None = None
    """The generation that this status was computed from."""
    conditions: tuple[ConditionSchema, ...] = Field(
        default=(),
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The latest condition of each type."""
