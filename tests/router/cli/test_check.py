from pathlib import Path

import pytest
from click.testing import CliRunner

from router.cli import main

SAMPLES = Path(__file__).parents[3] / "config" / "samples"
BASIC = (SAMPLES / "basic.yaml").read_text()
LOCAL = (SAMPLES / "no-cluster.yaml").read_text()
ANNOTATION = "  annotations: {inferlane/endpoints: '127.0.0.1:8002'}\n"
ANNOTATED = BASIC.replace(
    "kind: ModelServer\nmetadata:\n", f"kind: ModelServer\nmetadata:\n{ANNOTATION}"
)


def run_check(*arguments, text=None):
    return CliRunner().invoke(main, ["check", *map(str, arguments)], text, catch_exceptions=False)


def find_line_number(text, substring):
    return text[: text.index(substring)].count("\n") + 1


def test_valid_manifests_pass_and_other_kinds_are_skipped():
    other = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: X_}\n"
    result = run_check("-", text=f"{BASIC}---\n{other}")
    assert result.output == "ok: 1 ModelRoute, 1 ModelServer; not checked: 1 Deployment\n"
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("text", "valid", "invalid", "message"),
    [
        (
            BASIC,
            "modelServerName",
            "modelServrName",
            "ModelRoute qwen: spec.rules[0].targetModels[0].modelServrName: "
            "unknown field; did you mean 'modelServerName'?",
        ),
        (BASIC, "port: 8000", "port: 80000", "ModelServer qwen: spec.workloadPort.port: must be"),
        (BASIC, "kind: ModelRoute", "kind: Modelroute", "did you mean 'ModelRoute'?"),
        (BASIC, "v1alpha1", "v1beta1", "must be networking.serving.volcano.sh/v1alpha1"),
        (BASIC, "spec:", "sepc:", "sepc: unknown field; did you mean 'spec'?"),
        (BASIC, "name: qwen", "name: Qwen_3", "metadata.name: 'Qwen_3' is not a name"),
        (BASIC, "name: qwen", "namspace: a\n  name: q", "did you mean 'namespace'?"),
        (BASIC, "  rules:", "\trules:", "indented with a tab"),
        (LOCAL, "127.0.0.1, port: 8002", "'127.0.0.1:8002'", "must be an IP address or a DNS name"),
        (
            LOCAL,
            "spec:\n  model:",
            f"{ANNOTATION}spec:\n  model:",
            "with spec.endpoints",
        ),
        (ANNOTATED, "/endpoints", "/endpoint", "did you mean 'inferlane/endpoints'?"),
        (ANNOTATED, "127.0.0.1:8002", "127.0.0.1:port", "'127.0.0.1:port' is not an address"),
    ],
    ids=lambda value: value[:20],
)
def test_error_reports_file_line_field_and_cause(tmp_path, text, valid, invalid, message):
    path = tmp_path / "route.yaml"
    path.write_text(text := text.replace(valid, invalid, 1))
    result = run_check(path)
    [line] = [line for line in result.output.splitlines() if message in line]
    assert line.startswith(f"{path}:{find_line_number(text, invalid)}: ")
    assert result.exit_code == 1


def test_all_errors_in_directory_are_reported(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "a.yml").write_text(BASIC.replace("vLLM", "vllm").replace("rules", "rule"))
    (tmp_path / "b.json").write_text('{"kind": ')
    (tmp_path / "notes.txt").write_text("{")
    (tmp_path / ".a.yaml").write_text("{")
    output = run_check(tmp_path, tmp_path / "absent.yaml").output
    for cause in ("'vLLM' or 'SGLang'", "mean 'rules'", "not valid JSON", "No such file"):
        assert cause in output
    assert "notes.txt" not in output
    assert ".a.yaml" not in output


def test_conflicting_definitions_report_both_locations(tmp_path):
    (tmp_path / "a.yaml").write_text(BASIC)
    (tmp_path / "b.yaml").write_text(BASIC.replace("8000", "9000"))
    [error, count] = run_check(tmp_path).output.splitlines()
    assert error.startswith(f"{tmp_path}/b.yaml:")
    assert f"already defined differently at {tmp_path}/a.yaml:12" in error
    assert count == "1 error"


def test_missing_backend_is_warning():
    result = run_check("-", text=BASIC.replace("modelServerName: qwen", "modelServerName: qwne"))
    assert "ModelServer default/qwne is not in these files; did you mean 'qwen'?" in result.output
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("kind: Pod, metadata: {name: a, labels: {v: 1}}", "labels.v: must be a string"),
        ("kind: Pod, metadata: {name: a}, status: {conditions: [1]}", "conditions[0]: must be a"),
        ("kind: Secret, metadata: {name: a}, data: {key: sk-s3cr3t!}", "data: must be base64"),
        ("metadata: {name: a}", "kind: is required"),
    ],
)
def test_pods_and_secrets_are_checked_without_printing_a_secret(document, message):
    result = run_check("-", text=f"{{apiVersion: v1, {document}}}")
    assert message in result.output
    assert "s3cr3t" not in result.output
    assert result.exit_code == 1


def test_tenant_without_api_key_is_warning(tmp_path):
    (tmp_path / "keys.yaml").write_text("keys: [{tenant: search, key: a}, {tenant: ads, key: b}]")
    path = tmp_path / "router.yaml"
    path.write_text("auth: {apiKeysFile: keys.yaml}\ntenants: {serach: {}, ads: {}, '*': {}}")
    assert run_check("--config", path).output.splitlines() == [
        f"{path}: warning: tenants.serach: no API key has this tenant; did you mean 'search'?",
        "ok: the config, its API keys",
    ]


def test_directory_without_manifests_is_error(tmp_path):
    assert run_check(tmp_path).exit_code == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# note\nauht: {}\n", ":2: unknown field; did you mean 'auth'?"),
        ("", ": the file is empty"),
        ("{}\n---\n{}\n", ":3: the config must be a single document"),
        ("auth: [\n", ":1: not valid YAML"),
        ("tenants: {a: {}}", ":1: tenants: needs auth.apiKeysFile or auth.jwksUri"),
        ("tenants:\n  *: {}", ':2: a bare * starts a YAML alias; write "*" in quotes'),
        ("tenants:\n  a:", ":2: tenants.a: is blank"),
        ("tenants:\n  a:\n    maxInFlight:", ":2: tenants.a: maxInFlight is blank"),
        ("tenants:\n  a:\n    rateLimit:", ":2: tenants.a: rateLimit is blank"),
        ("tenants: {a: {rateLimit: {unit: }}}", ":1: tenants.a.rateLimit: unit is blank"),
        ("tenants: {team-*: {}}", ":1: tenants.team-*: names are not patterns"),
        ('tenants: {"a\\n": {}}', ":1: tenants.a\\n: a tenant's name must be printable"),
        ("tenants: {a: {unit: hour}}", ":1: tenants.a: unit belongs under rateLimit"),
        (
            "tenants: {a: {maxInFlight: 1, rateLimit: {maxInFlight: 2}}}",
            ":1: tenants.a.maxInFlight: is also set under rateLimit",
        ),
        ("tenants: {a: {rateLimit: {maxInFlight: 0}}}", ":1: tenants.a.rateLimit.maxInFlight: "),
    ],
)
def test_config_error_reports_line_number(tmp_path, text, message):
    path = tmp_path / "router.yaml"
    path.write_text(text)
    result = run_check("--config", path)
    assert result.output.startswith(f"{path}{message}")
    assert result.exit_code == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("auth: {apiKey:s3cr3t}", "auth: has a field that is unknown and blank"),
        ("auth: {apiKeysFile:s3cr3t: x}", "did you mean 'apiKeysFile'?"),
        ("s3cr3t: tenant", "unknown field"),
        ("s3cr3t: a\ns3cr3t: b", "already set on line 1"),
        ("auth: {issuer: *s3cr3t}", "an alias has no complete anchor"),
        ("auth: {apiKeysFile: sk-s3cr3t}", "auth.apiKeysFile: "),
        ("auth: {issuer: a, jwksUri: 'https://me:s3cr3t/x@idp'}", "auth.jwksUri: must"),
        ("auth: {issuer: a, jwksUri: 'https://me:[s3cr3t]@idp'}", "auth.jwksUri: must"),
        ("queue:\n  maxWait: 5s\n    s3cr3t", "is not a duration"),
        ("queue: {maxWait: {password: s3cr3t}}", "is not a duration"),
        ("scheduler: {pluginConfig: [{name: s3cr3t}]}", "unknown plugin"),
    ],
)
def test_config_error_omits_possible_secrets(tmp_path, text, cause):
    (tmp_path / "router.yaml").write_text(text)
    output = run_check("--config", tmp_path / "router.yaml").output.replace(str(tmp_path), "")
    assert cause in output
    assert "s3cr3t" not in output


PROVIDER = (
    "apiVersion: networking.serving.volcano.sh/v1alpha1\n"
    "kind: ExternalModelProvider\nmetadata: {name: a}\n"
)


@pytest.mark.parametrize(
    "text",
    [
        "{apiVersion: v1, kind: Secret, metadata: {name: a}, stringData: {key:s3cr3t}}",
        "{apiVersion: v1, kind: Secret, metadata: {name: a}, s3cr3t: x}",
        "apiVersion: v1\nkind: Secret\nmetadata:\n  name: a\n    s3cr3t",
        PROVIDER + "spec: {baseURL: 'https://me:s3cr3t/x@host'}",
        PROVIDER + "spec: {baseURL: 'https://host', headers: {X-Token s3cr3t: ''}}",
    ],
)
def test_secret_and_provider_errors_omit_secret_values(text):
    result = run_check("-", text=text)
    assert (result.exit_code, "s3cr3t" in result.output) == (1, False)


def test_provider_with_http_url_suggests_model_server():
    result = run_check("-", text=PROVIDER + "spec: {baseURL: 'http://llm.team.svc:8000'}")
    assert "spec.baseURL: must start with https://" in result.output
    assert "ModelServer" in result.output
    assert "spec.endpoints" in result.output


def test_key_file_referenced_by_config_is_validated(tmp_path):
    config, keys = tmp_path / "router.yaml", tmp_path / "keys.yaml"
    config.write_text("auth: {apiKeysFile: keys.yaml}")
    keys.write_text("keys:\n- key: sk-1")
    result = run_check("--config", config)
    assert result.output == f"{keys}:2: keys[0].tenant: is required\n1 error\n"
    assert result.exit_code == 1

    keys.write_text("keys: []")
    assert run_check("--config", config).output == "ok: the config, its API keys\n"


def test_missing_key_directory_next_to_config_is_error(tmp_path):
    (tmp_path / "router.yaml").write_text("auth: {apiKeysFile: typo/keys.yaml}")
    assert run_check("--config", tmp_path / "router.yaml").exit_code == 1


def test_key_file_mounted_only_in_pod_is_reported_as_unchecked(tmp_path):
    (tmp_path / "router.yaml").write_text(f"auth: {{apiKeysFile: {tmp_path}-mount/keys.yaml}}")
    result = run_check("--config", tmp_path / "router.yaml")
    assert "not checked: the API keys, whose file is not on this machine" in result.output
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("sample", "valid", "invalid"),
    [
        ("model-serving", "readinessProbe", "readinesProbe"),
        ("model-serving", "fieldPath", "fieldpath"),
        ("advanced-statefulset", "readinessProbe", "readinesProbe"),
        ("advanced-statefulset", "accessModes", "accesModes"),
    ],
)
def test_unknown_field_in_pod_or_claim_template_is_warning(sample, valid, invalid):
    text = (SAMPLES / f"{sample}.yaml").read_text()
    assert "warning" not in run_check("-", text=text).output
    result = run_check("-", text=(text := text.replace(valid, invalid, 1)))
    assert result.output.startswith(f"<stdin>:{find_line_number(text, invalid)}: warning: ")
    assert f".{invalid}: unknown field; did you mean {valid!r}?" in result.output
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("valid", "invalid", "message", "exit_code"),
    [
        ("llama\n  adapterName", "lama\n  adapterName", "did you mean 'llama'?", 0),
        ("adapterName: sql-expert", "adapterName: sql", "in the loraAdapters of no ModelRoute", 0),
        ("adapterName: support-tone", "adapterName: sql-expert", "only the older is loaded", 0),
        ("adapterName: sql-expert", "adapterName: sql expert", "must be one word", 1),
        ("source: /", "source: |\n    /", "must be one printable line", 1),
        ("replicas: 2", "replicas: 0", "spec.replicas: must be greater than or equal to 1", 1),
        ("inferlane.local/v1alpha1", "inferlane.io/v1alpha1", "must be inferlane.local/", 1),
        ("inferlane.local/v1alpha1", "model.aibrix.ai/v1alpha1", "checked: 1 ModelAdapter", 0),
    ],
)
def test_model_adapter_errors_and_warnings_are_reported(valid, invalid, message, exit_code):
    result = run_check("-", text=(SAMPLES / "lora.yaml").read_text().replace(valid, invalid, 1))
    assert (message in result.output, result.exit_code) == (True, exit_code), result.output


def test_only_unknown_kinds_reports_nothing_checked():
    result = run_check("-", text="kind: Service\n---\nkind: Service\n---\nreplicas: 2\n")
    assert result.output == "nothing was checked; not checked: 2 Service, 1 without a kind\n"
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("annotation", "message", "exit_code"),
    [
        ("inferlane/fallback: qwem", "did you mean 'qwen'?", 0),
        ("inferlane/fallback: '[a, b]'", "'[a' is not a name", 1),
        ("inferlane/fallbacks: a", "did you mean 'inferlane/fallback'?", 1),
        ("inferlane/continue-streams: 'yes'", "must be true or false", 1),
    ],
)
def test_route_annotations_are_validated(annotation, message, exit_code):
    prefix = "kind: ModelRoute\nmetadata:\n"
    result = run_check(
        "-", text=BASIC.replace(prefix, f"{prefix}  annotations:\n    {annotation}\n")
    )
    assert (message in result.output, result.exit_code) == (True, exit_code), result.output


def test_ignored_workload_field_is_warning():
    text = (
        (SAMPLES / "model-serving.yaml").read_text().replace("RoleRolling", "ServingGroupRolling")
    )
    result = run_check("-", text=text)
    assert result.output.startswith(f"<stdin>:{find_line_number(text, '25%')}: warning: ")
    assert ("has no effect" in result.output, result.exit_code) == (True, 0)
