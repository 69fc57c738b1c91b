"""Ambiguous values in config files and manifests are normalized, or rejected with the cause."""

import json

import pytest
import yaml
from click.testing import CliRunner

from router.cli import main
from router.config import load_config
from router.policy.auth.api_keys import hash_credential, load_api_keys
from testkit.manifests import (
    build_model_adapter,
    build_model_route,
    build_model_server,
    with_namespace,
)
from testkit.router import ROOT, build_backend_manifests

AUTH = "auth: {apiKeysFile: keys.yaml}\n"
ROUTE = yaml.safe_dump(build_model_route("demo"), sort_keys=False)


@pytest.fixture
def write_config(tmp_path):
    def write_config(config, keys="keys: []"):
        (tmp_path / "keys.yaml").write_text(keys)
        (tmp_path / "router.yaml").write_text(config)
        return tmp_path / "router.yaml"

    return write_config


def run_check(*arguments, text=None):
    return CliRunner().invoke(main, ["check", *map(str, arguments)], text, catch_exceptions=False)


@pytest.mark.parametrize(
    ("name_in_key_file", "name_in_config"),
    [
        ("team\xa0a", "team a"),
        ("team a", "team\xa0a"),
        ("team\u202fa\u200b", "team\u3000a"),
        ("'\ufeffte\xadam  a '", "team a\u2060"),
        ("team\u3164a", "team\ta"),
        ("cafe\u0301", "caf\xe9"),
        ("caf\xe9", "cafe\u0301"),
    ],
    ids=ascii,
)
async def test_tenant_limit_applies_to_every_spelling_of_its_name(
    routers, engines, write_config, name_in_key_file, name_in_config
):
    tenants = f"tenants:\n  {name_in_config}:\n    rateLimit: {{requestsPerUnit: 1, unit: day}}\n"
    config = write_config(AUTH + tenants, f"keys:\n- tenant: {name_in_key_file}\n  key: k\n")
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()), config=config
    )

    responses = [await router.send_chat(headers={"x-api-key": "k"}, max_tokens=1) for _ in range(2)]

    assert [response.status for response in responses] == [200, 429]


def test_jwt_tenant_limit_applies_to_original_and_normalized_name(write_config):
    auth = "auth: {issuer: a, audiences: [b], jwksUri: 'https://127.0.0.1/keys'}\n"
    tenants = load_config(write_config(auth + "tenants: {cafe\u0301: {maxInFlight: 1}}")).tenants

    assert {name: tenant.max_in_flight for name, tenant in tenants.items()} == {
        "caf\xe9": 1,
        "cafe\u0301": 1,
    }


def test_invisible_characters_around_a_key_and_in_a_model_name_are_ignored(write_config):
    keys = "keys:\n- tenant: a\n  key: k\xa0\n  priority: low\u200b\n  models: [my\xa0model]\n"
    key_file = write_config(AUTH, keys).with_name("keys.yaml")

    identity = load_api_keys(key_file).find_identity(hash_credential("k"))

    assert (identity.priority, identity.can_use_model("my model")) == ("low", True)


@pytest.mark.parametrize(
    ("literal", "expected"),
    [("010", 10), ("0_100", 100), ("009", 9), ("0o10", 8), ("1_000", 1000), ("10\xa0", 10)],
    ids=ascii,
)
def test_config_integer_notations_are_parsed(write_config, literal, expected):
    config = write_config(f"{AUTH}tenants:\n  no:\n    requestsPerUnit: {literal}\n")

    assert load_config(config).tenants["no"].requests_per_unit == expected


def test_weight_with_three_decimals_still_loads(write_config):
    assert load_config(write_config("queue: {requestWeight: 2.000}")).queue.request_weight == 2


@pytest.mark.parametrize(
    ("config", "keys", "cause"),
    [
        ("queue: {maxRequests: 10.000}", "", "with no decimal point or thousands separator"),
        ("queue: {maxRequests: 4,096}", "", "a comma ends a number"),
        ("queue:\n  maxRequests: 1:30", "", "as plain digits"),
        ("queue:\n  maxRequests: 1\u202f000", "", "contains U+202F NARROW NO-BREAK SPACE"),
        ("queue:\n  maxWait\u200b: 1s", "", "contains U+200B ZERO WIDTH SPACE"),
        ("tenants: {a b: {maxInFlight: 1}, a\xa0b: {}}", "", "is another spelling of 'a b'"),
        ("", "{tenant: no, key: k}", "since YAML reads it as a boolean"),
        ("", "{tenant: a, key: 0123}", "since YAML reads it as a number"),
        ("", "{tenant: '\u200b', key: k}", "must not be blank"),
        ("", "{tenant: a, key: !env SECRET}", "tags are not supported"),
    ],
    ids=ascii,
)
def test_ambiguous_config_or_key_file_value_reports_cause(write_config, config, keys, cause):
    result = run_check("--config", write_config(AUTH + config, f"keys: [{keys}]"))

    assert (result.exit_code, cause in result.output) == (1, True), result.output


@pytest.mark.parametrize(
    ("line", "exit_code", "cause"),
    [
        ("rateLimit: {inputTokensPerUnit: 010}", 1, "kubectl reads 8; write 10 or 8"),
        ("rateLimit: {inputTokensPerUnit: 1,000}", 1, "a comma ends a number"),
        ("rateLimit: {inputTokensPerUnit: 5.000}", 1, "thousands separator"),
        ("rateLimit: {inputTokensPerUnit: 007, outputTokensPerUnit: 0o10}", 0, "ok: 1 ModelRoute"),
        ("loraAdapters: [sql\xa0]", 0, "loraAdapters[0]: contains U+00A0 NO-BREAK SPACE"),
        ("loraAdapters: [cafe\u0301]", 0, "loraAdapters[0]: is not in Unicode form NFC"),
    ],
    ids=ascii,
)
def test_ambiguous_manifest_value_reports_cause(line, exit_code, cause):
    result = run_check("-", text=f"{ROUTE}  {line}\n".encode())

    assert (result.exit_code, cause in result.output) == (exit_code, True), result.output


def test_file_mode_in_a_pod_template_may_be_octal():
    document = next(
        manifest
        for manifest in yaml.safe_load_all(
            (ROOT / "config/samples/advanced-statefulset.yaml").read_text()
        )
        if manifest["kind"] == "AdvancedStatefulSet"
    )
    volume = {"name": "keys", "secret": {"secretName": "keys", "defaultMode": "MODE"}}
    document["spec"]["template"]["spec"]["volumes"] = [volume]

    result = run_check("-", text=yaml.safe_dump(document).replace("MODE", "0440"))

    assert result.output == "ok: 1 AdvancedStatefulSet\n"


def test_check_warns_of_a_name_that_another_namespace_owns():
    older = build_model_route("base", loraAdapters=["sql"])
    older["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    attached = build_model_route("base", parentRefs=[{"name": "default", "namespace": "router"}])
    documents = [
        *with_namespace("z", older),
        *with_namespace("a", build_model_route("sql"), attached),
    ]

    output = run_check("-", text=yaml.safe_dump_all(documents)).output

    for name in "sql", "base":
        assert f"{name}: spec.modelName: The name '{name}' belongs to ModelRoute z/base" in output
    assert output.count("belongs to") == 2


def test_check_suggests_a_name_among_many_and_warns_once_of_each_duplicate(write_config):
    keys = json.dumps({"keys": [{"tenant": f"team-{n:03}", "key": f"k{n}"} for n in range(200)]})
    config = write_config(AUTH + "tenants: {xeam-150: {}, team-042x: {}}", keys)
    adapters = [build_model_adapter(f"a{n}", adapterName="sql") for n in range(5)]

    text = yaml.safe_dump_all([build_model_server("demo"), *adapters])
    output = run_check("--config", config, "-", text=text).output

    assert "xeam-150: no API key has this tenant; did you mean 'team-150'?" in output
    assert "team-042x: no API key has this tenant; did you mean 'team-042'?" in output
    assert output.count("only the older is loaded") == 4
