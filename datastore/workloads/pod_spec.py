"""The pod template fields that the controllers read. The API server validates the rest."""

from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, PlainValidator

from datastore.fields import Int64, Labels, Opaque
from datastore.quantity import parse_quantity
from datastore.spec import Spec

Quantities = dict[str, Annotated[Decimal, PlainValidator(parse_quantity)]]


def _validate_image(image: str) -> str:
    if any(character.isspace() for character in image):
        raise ValueError(f"{image!r} must not contain spaces")
    return image


class PartialBuiltinSpec(Spec):
    """Selected fields of a built-in Kubernetes type. Other fields are ignored."""

    model_config = ConfigDict(extra="ignore")


class EnvVar(PartialBuiltinSpec):
    name: str


class Resources(PartialBuiltinSpec):
    requests: Quantities = Field(default_factory=dict)
    limits: Quantities = Field(default_factory=dict)


class PartialContainer(PartialBuiltinSpec):
    name: str
    image: Annotated[str, AfterValidator(_validate_image)] = ""
    env: tuple[EnvVar, ...] = ()
    resources: Resources = Field(default_factory=Resources)
    lifecycle: Opaque | None = None
    restart_policy: str = ""


class PodSpec(PartialBuiltinSpec):
    containers: Annotated[tuple[PartialContainer, ...], Field(min_length=1)]
    init_containers: tuple[PartialContainer, ...] = ()
    resources: Resources = Field(default_factory=Resources)
    overhead: Quantities = Field(default_factory=dict)
    termination_grace_period_seconds: Annotated[Int64, Field(ge=0)] = 30


class PodMetadata(Spec):
    labels: Labels = Field(default_factory=dict)
    """The labels of each object made from the template."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """The annotations of each object made from the template."""
