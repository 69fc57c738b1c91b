"""Writes the part of the chart's values.schema.json that describes `router.config`.

It is generated from the router's models, and must accept everything that they accept. It therefore
omits rules that JSON Schema cannot express exactly, such as cross-field rules.
"""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from router.config import RouterConfig
from router.policy.auth.config import AuthConfig, Claims
from router.policy.limits.config import Tenant, TenantRateLimit
from router.scheduling.config import FILTERS, PLUGIN_ARGS, SCORERS

SCHEMA_PATH = Path(__file__).parent / "chart" / "values.schema.json"
_FIRST_GENERATED = '    "generated": '
_TENANT_NAME = r"^(\*|[^*]+)$"
_MODELS_WITHOUT_NULL_FIELDS = [
    model.__name__ for model in (AuthConfig, Claims, Tenant, TenantRateLimit)
]
_SUPPORTED_KEYWORDS = {
    *("$ref", "type", "enum", "pattern", "required", "properties", "additionalProperties"),
    *("items", "minimum", "maximum", "exclusiveMinimum", "minLength", "maxLength"),
}


class _HelmSchemaGenerator(GenerateJsonSchema):
    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # `_to_helm_schema` adds null.

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return super().int_schema(schema) | _get_coercion_schema(schema)

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return super().float_schema(schema) | _get_coercion_schema(schema)


def _get_coercion_schema(
    schema: core_schema.IntSchema | core_schema.FloatSchema,
) -> JsonSchemaValue:
    """Allow the values that pydantic coerces to a number, such as "64", unless it is strict."""
    lax = {"type": ["number", "string", "boolean"], "pattern": r"^[-+0-9._eE\s]+$"}
    return {} if schema.get("strict") else lax


def _to_helm_schema(
    node: dict[str, Any], *, nullable: bool, nullable_fields: bool = True
) -> dict[str, Any]:
    """Convert `node` for Helm. `nullable` allows null for it, `nullable_fields` for its fields."""
    node = {name: value for name, value in node.items() if name in _SUPPORTED_KEYWORDS}
    if "$ref" in node and not nullable:
        return {"type": "object", "allOf": [node]}  # The definition itself allows a null.
    if nullable and "type" in node:
        node["type"] = [
            *([node["type"]] if isinstance(node["type"], str) else node["type"]),
            "null",
        ]
    if nullable and "enum" in node:
        node["enum"] = [*node["enum"], None]
    for child in ("items", "additionalProperties"):
        if isinstance(node.get(child), dict):
            node[child] = _to_helm_schema(node[child], nullable=False)
    fields = node.get("properties", {})
    for name in fields:
        fields[name] = _to_helm_schema(fields[name], nullable=nullable_fields)
    if "properties" in node and nullable_fields:
        # The router treats any null field as absent, and `--set NAME=null` can leave one. The `if`
        # alone would validate, but only the `else` makes Helm report the unknown field's name.
        known_fields = {"patternProperties": {f"^({'|'.join(fields)})$": {}}}
        node["if"] = known_fields | {"additionalProperties": {"type": "null"}}
        node["else"] = known_fields | {"additionalProperties": node.pop("additionalProperties")}
    return node


def _build_definitions() -> dict[str, Any]:
    _, schema = models_json_schema(
        [(model, "validation") for model in (RouterConfig, *PLUGIN_ARGS.values())],
        ref_template="#/definitions/{model}",
        schema_generator=_HelmSchemaGenerator,
    )
    models = {
        name: _to_helm_schema(
            model, nullable=True, nullable_fields=name not in _MODELS_WITHOUT_NULL_FIELDS
        )
        for name, model in schema["$defs"].items()
    }
    models["RouterConfig"]["properties"]["tenants"]["propertyNames"] = {"pattern": _TENANT_NAME}
    # The models check plugins in code, from these same tables.
    models["FilterPlugins"]["properties"]["enabled"]["items"] = {"enum": FILTERS}
    models["WeightedPlugin"]["properties"]["name"] = {"enum": SCORERS}
    models["PluginConfig"]["properties"]["name"] = {"enum": list(PLUGIN_ARGS)}
    models["PluginConfig"]["allOf"] = [
        {
            "if": {"required": ["name"], "properties": {"name": {"const": name}}},
            "then": {"properties": {"args": {"$ref": f"#/definitions/{args.__name__}"}}},
        }
        for name, args in PLUGIN_ARGS.items()
    ]
    return models


def _format_json(value: object, indent: str) -> str:
    """Format `value` as JSON, keeping each value on one line if it fits."""
    line, inner_indent = json.dumps(value, ensure_ascii=False), indent + "  "
    if len(indent + line) <= 100 or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        return (
            "[\n"
            + ",\n".join(inner_indent + _format_json(item, inner_indent) for item in value)
            + f"\n{indent}]"
        )
    entries = (
        f"{inner_indent}{json.dumps(name)}: {_format_json(item, inner_indent)}"
        for name, item in value.items()
    )
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


def generate_schema() -> str:
    """Return the schema file's text with its trailing definitions regenerated."""
    handwritten, _, _ = SCHEMA_PATH.read_text(encoding="utf-8").partition(_FIRST_GENERATED)
    notice = {"generated": {"$comment": "`make schema` writes all that follows."}}
    return (
        handwritten
        + _format_json(notice | _build_definitions(), "  ").removeprefix("{\n")
        + "\n}\n"
    )


if __name__ == "__main__":
    SCHEMA_PATH.write_text(generate_schema(), encoding="utf-8")
