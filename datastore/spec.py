"""The base class of typed specs, and conversion of pydantic errors into readable messages.

A spec is defined once. Files, cluster objects, `check` and the webhook all validate through
`validate`, and the CRD schemas are generated from the same models.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, ClassVar, NamedTuple, Self, get_args, override

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from datastore.text import describe_invisible

FieldPath = tuple[str | int, ...]


class Problem(NamedTuple):
    """One validation error: the field path, in serialized names, and the cause."""

    path: FieldPath
    cause: str

    @property
    def field(self) -> str:
        segments = (
            f"[{segment}]" if isinstance(segment, int) else f".{segment}" for segment in self.path
        )
        return "".join(segments).removeprefix(".")

    @override
    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.path else self.cause


class InvalidSpecError(ValueError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__("; ".join(map(str, self.problems)))


@dataclass(frozen=True)
class CelRule:
    """A CEL rule for the API server. `Spec.find_problems` must enforce the same for files."""

    rule: str
    message: str
    field_path: str = ""

    def to_schema(self) -> dict[str, str]:
        rule = {"rule": self.rule, "message": self.message}
        return rule | {"fieldPath": self.field_path} if self.field_path else rule


def _add_cel_rules(schema: dict[str, Any], model: type[Spec]) -> None:
    if model.cel:
        schema["x-kubernetes-validations"] = [rule.to_schema() for rule in model.cel]


class Spec(BaseModel):
    """A frozen model with camelCase field names that rejects unknown fields.

    The docstrings of a subclass and of its fields become the text of `kubectl explain`.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        use_attribute_docstrings=True,
        json_schema_extra=_add_cel_rules,
        defer_build=True,
    )

    cel: ClassVar[tuple[CelRule, ...]] = ()

    def find_problems(self) -> Iterator[Problem]:
        """Yield violations of cross-field rules, with paths relative to this model."""
        return iter(())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        # The API server treats a null field as absent, so a file must too.
        if isinstance(value, dict) and None in value.values():
            return {name: item for name, item in value.items() if item is not None}
        return value

    @model_validator(mode="after")
    def _raise_problems(self) -> Self:
        errors = [
            InitErrorDetails(
                type=PydanticCustomError("rule", "{cause}", {"cause": problem.cause}),
                loc=problem.path,
                input=None,
            )
            for problem in self.find_problems()
        ]
        if errors:
            raise ValidationError.from_exception_data(type(self).__name__, errors)
        return self


class PartialSpec(Spec):
    """A model of selected fields of a spec or status. Other fields are ignored."""

    model_config = ConfigDict(extra="ignore")


def validate[S: Spec](model: type[S], value: object, path_prefix: FieldPath = ()) -> S:
    """Parse `value`, or raise `InvalidSpecError` with every problem, under `path_prefix`."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        errors = error.errors(include_url=False)
    raise InvalidSpecError(
        Problem(
            (*path_prefix, *(segment for segment in detail["loc"] if segment != "[key]")),
            _describe_error(model, detail),
        )
        for detail in errors
        # pydantic also reports `too_short` for a list whose items are invalid. Skip that error.
        if detail["type"] != "too_short" or len(detail["input"]) < detail["ctx"]["min_length"]
    )


_CAUSE_BY_ERROR_TYPE = {
    "missing": "is required",
    "model_type": "must be a mapping",
    "dict_type": "must be a mapping",
    "tuple_type": "must be a list",
    "list_type": "must be a list",
    "string_type": "must be a string (quote it)",
    "int_type": "must be an integer",
    "bool_type": "must be true or false",
    "too_short": "must have at least {min_length} item(s)",
    "too_long": "must have at most {max_length} items",
}


def _describe_error(model: type[Spec], error: ErrorDetails) -> str:
    """Describe the violated rule, with a hint if the mistake is hard to see in the value."""
    cause, value = _describe_rule(model, error), error["input"]
    text = error["loc"][-1] if error["type"] == "extra_forbidden" else value
    if isinstance(text, str) and (invisible := describe_invisible(text)):
        return f"{cause} (it {invisible})"
    if error["type"] == "string_type" and isinstance(value, int | float):
        return f"{cause}, since YAML reads it as a {'boolean' if type(value) is bool else 'number'}"
    if error["type"] == "int_type" and isinstance(value, float):
        return f"{cause}, with no decimal point or thousands separator"
    if error["type"] == "int_type" and isinstance(value, str) and value[:1].isdigit():
        return f"{cause}, as plain digits with no quotes, separators or unit"
    return cause


def _describe_rule(model: type[Spec], error: ErrorDetails) -> str:
    if error["type"] == "extra_forbidden":
        *parents, name = error["loc"]
        field_names = _list_field_names(model, parents)
        suggestions = get_close_matches(str(name), field_names, n=1, cutoff=0.5)
        if suggestions:
            return f"unknown field; did you mean {suggestions[0]!r}?"
        return f"unknown field; the valid fields are {', '.join(field_names)}"
    if template := _CAUSE_BY_ERROR_TYPE.get(error["type"]):
        return template.format_map(error.get("ctx", {}))
    message = error["msg"].removeprefix("Value error, ")
    return message.replace("Input should", "must", 1).replace("String should", "must", 1)


def _list_field_names(model: type[Spec], path: Iterable[str | int]) -> list[str]:
    for segment in path:
        for field in model.model_fields.values():
            if field.alias == segment:
                model = next(_iter_spec_types(field.annotation), model)
                break
    return [field.alias or name for name, field in model.model_fields.items()]


def _iter_spec_types(annotation: object) -> Iterator[type[Spec]]:
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_spec_types(argument)
