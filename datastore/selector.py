"""Kubernetes' label selector, with both `matchLabels` and `matchExpressions`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, override

from pydantic import Field

from datastore.fields import LabelKey, LabelValue
from datastore.spec import CelRule, Problem, Spec

# The API server accepts a CEL rule over `matchLabels` only if the schema bounds its cost.
_BoundedValue = Annotated[LabelValue, Field(json_schema_extra={"maxLength": 63})]


class LabelRequirement(Spec):
    key: LabelKey
    """The label key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """The relation between the label and `values`."""
    values: tuple[LabelValue, ...] = ()
    """Required for In and NotIn, and must be empty otherwise."""

    @override
    def find_problems(self) -> Iterator[Problem]:
        needs_values = self.operator in ("In", "NotIn")
        if needs_values != bool(self.values):
            rule = "must not be empty" if needs_values else "must be empty"
            yield Problem(("values",), f"{rule} with operator {self.operator}")

    def matches(self, labels: Mapping[str, str]) -> bool:
        is_present = labels.get(self.key) in self.values if self.values else self.key in labels
        return is_present == (self.operator in ("In", "Exists"))

    @override
    def __str__(self) -> str:
        if self.values:
            return f"{self.key} {self.operator.lower()} ({','.join(sorted(self.values))})"
        return self.key if self.operator == "Exists" else f"!{self.key}"


class LabelSelector(Spec):
    """Selects the pods that match every term. At least one term is required."""

    match_labels: dict[LabelKey, _BoundedValue] = Field(default_factory=dict, max_length=64)
    """Labels that a pod must have, with these values."""
    match_expressions: tuple[LabelRequirement, ...] = ()
    """Requirements that a pod's labels must all meet."""

    cel = (
        CelRule(
            "(has(self.matchLabels) && size(self.matchLabels) > 0)"
            " || (has(self.matchExpressions) && size(self.matchExpressions) > 0)",
            "must not be empty, or it would select every pod",
        ),
    )

    @override
    def find_problems(self) -> Iterator[Problem]:
        if not self.match_labels and not self.match_expressions:
            yield Problem((), self.cel[0].message)

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )

    @override
    def __str__(self) -> str:
        """Format in the syntax of `kubectl --selector`."""
        equalities = (f"{key}={value}" for key, value in sorted(self.match_labels.items()))
        return ",".join((*equalities, *map(str, self.match_expressions)))
