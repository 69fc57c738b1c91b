"""Validation errors name the field and the cause, and the CRD files match the models."""

from pathlib import Path

import pytest

from datastore.crd import build_crd, render_crd_yaml
from datastore.fields import format_duration, parse_duration
from datastore.kinds import KINDS
from testkit.manifests import build_model_route, build_model_server

CRD_DIRECTORY = Path(__file__).parents[2] / "config" / "crd"


def list_problems(document):
    kind = next(kind for kind in KINDS if kind.name == document["kind"])
    return [str(problem) for problem in kind.parse(document).problems]


def build_route(target=None, **rule):
    targets = [{"modelServerName": "a", **(target or {})}]
    return build_model_route("m", rules=[{"targetModels": targets, **rule}])


def build_server_with_endpoints(*overrides, **spec):
    endpoints = [{"name": "a", "address": "::1", "port": 1, **override} for override in overrides]
    return build_model_server(
        "s", **{"workloadSelector": None, "workloadPort": None, **spec}, endpoints=endpoints
    )


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (
            build_model_route("m", modelName=""),
            "spec.modelName: set modelName, loraAdapters or both",
        ),
        (build_model_route("m", loraAdapters=[""]), "spec.loraAdapters[0]: must not be empty"),
        (
            build_model_route("m", loraAdapters=["a"] * 11),
            "spec.loraAdapters: must have at most 10",
        ),
        (build_model_route("m", rules=[None]), "spec.rules[0]: must be a mapping"),
        (
            build_model_route("m", rateLimit={"unit": "week"}),
            "spec.rateLimit.unit: must be 'second'",
        ),
        (
            build_model_route("m", modelname="m"),
            "spec.modelname: unknown field; did you mean 'modelName'?",
        ),
        (build_route({"weight": 0}), "spec.rules[0].targetModels: at least one weight"),
        (build_route({"weight": 101}), "spec.rules[0].targetModels[0].weight: must be less than"),
        (
            build_route({"wieght": 1}),
            "spec.rules[0].targetModels[0].wieght: unknown field; did you mean",
        ),
        (
            build_route({"externalModelProviderName": "p"}),
            "spec.rules[0].targetModels[0]: set exactly one",
        ),
        (
            build_route(modelMatch={"uri": {"regex": "(?=a)"}}),
            "spec.rules[0].modelMatch.uri.regex: not an",
        ),
        (build_model_server("s", {}), "spec.workloadSelector.matchLabels: must not be empty"),
        (
            build_model_server("s", {"a b": "c"}),
            "spec.workloadSelector.matchLabels.a b: 'a b' is not a",
        ),
        (
            build_model_server("s", {"a": 1}),
            "spec.workloadSelector.matchLabels.a: must be a string",
        ),
        (
            build_server_with_endpoints({}, {}),
            "spec.endpoints[1].name: duplicates endpoints[0].name",
        ),
        (
            build_server_with_endpoints({"name": "GPU_1"}),
            "spec.endpoints[0].name: 'GPU_1' is not a name",
        ),
        (
            build_server_with_endpoints({"address": "host:8000"}),
            "spec.endpoints[0].address: must be an IP address or",
        ),
        (
            build_server_with_endpoints({"address": "http://host"}),
            "spec.endpoints[0].address: must be an IP address",
        ),
        (
            build_server_with_endpoints({"port": None}),
            "spec.workloadPort: is required, unless every one",
        ),
        (
            build_server_with_endpoints({}, workloadSelector={"matchLabels": {"a": "b"}}),
            "spec.endpoints: cannot be",
        ),
        (
            build_server_with_endpoints(*({"name": str(n)} for n in range(1025))),
            "spec.endpoints: must have at most",
        ),
        (build_model_server("s", workloadPort=None), "spec.workloadPort: is required"),
        (build_model_server("s", port="80"), "spec.workloadPort.port: must be an integer"),
        (build_model_server("s", port=65536), "spec.workloadPort.port: must be less than"),
        (build_model_server("s", inferenceEngine=None), "spec.inferenceEngine: is required"),
        (
            build_model_server("s", trafficPolicy={"timeout": 30}),
            "spec.trafficPolicy.timeout: 30 is not",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_spec_has_one_problem_with_field_and_cause(document, expected):
    [actual] = list_problems(document)
    assert actual.startswith(expected)


def test_null_field_is_treated_as_absent():
    assert list_problems(build_route({"weight": None}, modelMatch=None)) == []


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("100ms", 0.1), ("1h30m", 5400), ("1.5s", 1.5), ("2µs", 2e-6)]
)
def test_go_durations_round_trip(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds)


def test_crd_files_match_generated_crds():
    files = {path.name: path.read_text(encoding="utf-8") for path in CRD_DIRECTORY.iterdir()}
    assert files == {f"{kind.plural}.yaml": render_crd_yaml(kind) for kind in KINDS}, (
        "run `make crds`"
    )


def find_undescribed_fields(schema, path):
    for name, field_schema in schema.get("properties", {}).items():
        if not field_schema.get("description"):
            yield f"{path}.{name}"
        yield from find_undescribed_fields(field_schema, f"{path}.{name}")
    for child in filter(None, map(schema.get, ("items", "additionalProperties"))):
        yield from find_undescribed_fields(child, path)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_every_crd_field_has_description(kind):
    schema = build_crd(kind)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(find_undescribed_fields(schema, "")) == [".metadata"]  # The API server's own.
