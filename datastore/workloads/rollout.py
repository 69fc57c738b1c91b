"""Rollout fields and defaults shared by ModelServing and AdvancedStatefulSet."""

from typing import Annotated, Any

from pydantic import Field

from datastore.fields import Int32, Int64
from datastore.spec import Spec

Count = Annotated[Int32, Field(ge=0)]
Deadline = Annotated[Int32, Field(ge=1)]

DEFAULT_DEADLINE = 1800
DEFAULT_DRAIN_SECONDS = 30


def client_side_default(default: object) -> Any:
    """Return a field whose `default` is omitted from the CRD. New fields must use this.

    The API server would write a CRD default into every object, and an older controller that runs
    during an upgrade rejects objects with unknown fields.
    """
    return Field(default_factory=lambda: default)


class RolloutProgress(Spec):
    """The progress of a rollout. Present only while one is in progress."""

    observed_generation: Int64 | None = None
    """The generation that `readyPods` was counted for."""
    ready_pods: Int32 | None = None
    """The highest number of pods of the new revision that were ready at the same time."""
    last_progress_time: Annotated[str, Field(json_schema_extra={"format": "date-time"})] = ""
    """When the rollout began, or `readyPods` last increased. Absent while the rollout is paused."""
