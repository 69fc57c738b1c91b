"""The definition of a custom resource kind: names, spec and status models, and columns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from datastore.meta import Key, Meta
from datastore.spec import CelRule, InvalidSpecError, Problem, Spec, validate


@dataclass(frozen=True, slots=True)
class Resource[S: Spec]:
    """A parsed object. If it is invalid, `spec` is None and `problems` has the causes."""

    meta: Meta
    spec: S | None
    problems: tuple[Problem, ...] = ()
    partial_spec: Spec | None = None
    """The readable fields of an invalid spec, if the kind has a `partial_spec`."""
    recorded_status: Spec | None = None
    """The status fields that record earlier decisions, if the kind has a `recorded_status`."""


@dataclass(frozen=True)
class PrinterColumn:
    """A column of `kubectl get`. A priority above 0 shows only with `-o wide`."""

    name: str
    json_path: str
    type: Literal["string", "integer", "date"] = "string"
    priority: int = 0


def build_condition_column(name: str, condition: str, field: str = "status") -> PrinterColumn:
    return PrinterColumn(name, f'.status.conditions[?(@.type=="{condition}")].{field}')


@dataclass(frozen=True)
class Kind[S: Spec]:
    group: str
    version: str
    name: str
    plural: str
    spec: type[S]
    status: type[Spec]
    columns: tuple[PrinterColumn, ...] = ()
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    scalable: bool = False
    """Has the scale subresource, on `spec.replicas`, `status.replicas` and `labelSelector`."""
    cel: tuple[CelRule, ...] = ()
    """CEL rules on the whole object, which can read `metadata.name`."""
    admission_rules: Callable[[Meta, S], Iterable[Problem]] | None = None
    """Admission-only rules. Controllers still reconcile a stored object that violates them."""
    namespaced: bool = True
    upstream_versions: tuple[str, ...] = ()
    """For another project's CRD: the versions that a manifest may use. They share one schema."""
    partial_spec: type[Spec] | None = None
    """The model of the spec fields that are used even if the rest is invalid."""
    recorded_status: type[Spec] | None = None
    """The model of the status fields that are read back, since they record earlier decisions."""

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}"

    def parse(self, document: Mapping[str, Any]) -> Resource[S]:
        """Parse an object with valid `metadata`. Spec errors are returned in `problems`."""
        meta, raw_spec = Meta.from_document(document), document.get("spec") or {}
        if not self.namespaced:
            meta = replace(meta, key=Key("", meta.key.name))
        recorded = _parse_partial(self.recorded_status, document.get("status"))
        try:
            spec = validate(self.spec, raw_spec, path_prefix=("spec",))
        except InvalidSpecError as error:
            return Resource(
                meta, None, error.problems, _parse_partial(self.partial_spec, raw_spec), recorded
            )
        return Resource(meta, spec, recorded_status=recorded)

    def find_admission_problems(self, document: Mapping[str, Any]) -> tuple[Problem, ...]:
        """Return every problem for which `check` and the webhook reject `document`."""
        resource = self.parse(document)
        if resource.spec is None or self.admission_rules is None:
            return resource.problems
        return tuple(self.admission_rules(resource.meta, resource.spec))


def _parse_partial(model: type[Spec] | None, value: object) -> Spec | None:
    try:
        return validate(model, value) if model and value else None
    except InvalidSpecError:
        return None
