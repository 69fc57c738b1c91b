"""Generates a CustomResourceDefinition from a kind's typed models, so the two cannot drift."""

from typing import Any, override

import yaml
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from datastore.kind import Kind, PrinterColumn
from datastore.spec import Spec

CATEGORY = "inferlane"
"""`kubectl get inferlane` shows every kind."""

_AGE_COLUMN = PrinterColumn("Age", ".metadata.creationTimestamp", "date")
_SCALE_SUBRESOURCE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.labelSelector",
}


def render_crd_yaml(kind: Kind[Any]) -> str:
    return yaml.safe_dump(build_crd(kind), sort_keys=False, allow_unicode=True, explicit_start=True)


def build_crd(kind: Kind[Any]) -> dict[str, Any]:
    names = {
        "kind": kind.name,
        "listKind": f"{kind.name}List",
        "plural": kind.plural,
        "singular": kind.name.lower(),
        "shortNames": list(kind.short_names),
        "categories": [CATEGORY, *kind.categories],
    }
    spec = _build_schema(kind.spec)
    version = {
        "name": kind.version,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            **({"scale": dict(_SCALE_SUBRESOURCE)} if kind.scalable else {}),
        },
        "additionalPrinterColumns": [
            {"name": column.name, "type": column.type, "jsonPath": column.json_path}
            | ({"priority": column.priority} if column.priority else {})
            for column in (*kind.columns, _AGE_COLUMN)
        ],
        "schema": {
            "openAPIV3Schema": {
                "description": spec.get("description", kind.name),
                "type": "object",
                "required": ["spec"],
                "properties": {
                    "apiVersion": {"description": f"{kind.api_version}.", "type": "string"},
                    "kind": {"description": f"{kind.name}.", "type": "string"},
                    # The API server rejects a description of `metadata`, and adds its own.
                    "metadata": {"type": "object"},
                    "spec": spec,
                    "status": _build_schema(kind.status),
                },
            }
            | (
                {"x-kubernetes-validations": [rule.to_schema() for rule in kind.cel]}
                if kind.cel
                else {}
            )
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{kind.group}"},
        "spec": {
            "group": kind.group,
            "names": {name: value for name, value in names.items() if value},
            "scope": "Namespaced",
            "versions": [version],
        },
    }


class _CrdSchemaGenerator(GenerateJsonSchema):
    @override
    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    @override
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    @override
    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        # Omit empty defaults: the API server would write them into every stored object.
        result = self.generate_inner(schema["schema"])
        default = schema.get("default")
        if isinstance(default, bool | int | float | str) and default != "":
            return {**result, "default": _serialize_default(schema["schema"], default)}
        return result


def _serialize_default(schema: CoreSchema, value: object) -> object:
    serializer = schema.get("serialization", {})
    return serializer["function"](value) if serializer.get("type") == "function-plain" else value


def _build_schema(model: type[Spec]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_CrdSchemaGenerator)
    return _to_structural_schema(schema, schema.pop("$defs", {}))


def _to_structural_schema(node: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Rewrite JSON Schema into the subset that the API server accepts."""
    node = dict(node)
    if reference := node.pop("$ref", None):
        node = definitions[reference.rpartition("/")[2]] | node
    for unsupported in ("title", "propertyNames"):
        node.pop(unsupported, None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if bits := {"int32": 31, "int64": 63}.get(node.get("format", "")):
        implied_bounds = {"minimum": -(2**bits), "maximum": 2**bits - 1}
        node = {
            name: value for name, value in node.items() if implied_bounds.get(name, ()) != value
        }
    if isinstance(node.get("additionalProperties"), bool):
        del node["additionalProperties"]
    for child in ("items", "additionalProperties"):
        if child in node:
            node[child] = _to_structural_schema(node[child], definitions)
    if "properties" in node:
        node["properties"] = {
            name: _to_structural_schema(field_schema, definitions)
            for name, field_schema in node["properties"].items()
        }
    return dict(sorted(node.items()))
