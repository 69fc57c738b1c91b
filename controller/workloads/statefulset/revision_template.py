"""A revision's pod template, in a comparable form.

The payload is that of a StatefulSet's ControllerRevision. Revisions are matched by content and not
by hash, so that the pods of a set taken over from Fluid's controller are up to date.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from controller.kube.resources import Json
from controller.workloads.in_place import get_images, get_immutable_spec
from datastore.spec import InvalidSpecError, validate
from datastore.workloads.statefulset_template import StatefulPodTemplate


@dataclass(frozen=True, slots=True)
class RevisionTemplate:
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    finalizers: tuple[str, ...]
    images: Mapping[str, str]
    immutable_spec: Json
    spec: Json = field(compare=False)
    """The original, not canonicalized."""

    @classmethod
    def from_template(cls, template: StatefulPodTemplate) -> Self:
        metadata = template.metadata
        images, immutable_spec = get_images(template.spec), get_immutable_spec(template.spec)
        return cls(
            metadata.labels,
            metadata.annotations,
            metadata.finalizers,
            images,
            immutable_spec,
            template.spec,
        )

    @classmethod
    def from_payload(cls, data: Json) -> Self | None:
        """Parse a revision's `data`. Return None if it is unrecognized."""
        match data:
            case {"spec": {"template": dict(stored)}}:
                with suppress(InvalidSpecError):
                    template = {name: value for name, value in stored.items() if name != "$patch"}
                    return cls.from_template(validate(StatefulPodTemplate, template))
        return None

    def to_payload(self) -> Json:
        metadata = {
            "labels": dict(self.labels),
            "annotations": dict(self.annotations),
            "finalizers": list(self.finalizers),
        }
        present = {name: value for name, value in metadata.items() if value}
        return {"spec": {"template": {"$patch": "replace", "metadata": present, "spec": self.spec}}}
