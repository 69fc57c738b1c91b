import json

import pytest

from datastore.documents import DocumentError, parse_documents, parse_manifests

VALID_YAML = """\
kind: ModelRoute
metadata:
  name: café
spec:
  rules:
    - name: first
    - name: second
      weight: 30
"""
EXPECTED_DATA = {
    "kind": "ModelRoute",
    "metadata": {"name": "café"},
    "spec": {"rules": [{"name": "first"}, {"name": "second", "weight": 30}]},
}


def parse_values(text):
    return [document.data for document in parse_manifests(text.encode())]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encoding_and_line_endings_do_not_affect_values_or_line_numbers(encoding, newline):
    [document] = parse_documents(VALID_YAML.replace("\n", newline).encode(encoding))
    assert document.data == EXPECTED_DATA
    assert document.get_line(["spec", "rules", 1, "weight"]) == 8


def test_missing_field_gets_line_of_parent():
    [document] = parse_documents(VALID_YAML.encode())
    assert document.get_line(["spec", "rules", 0, "weight"]) == 6
    assert document.get_line(["spec", "modelName"]) == 4


def test_empty_documents_and_comments_are_skipped():
    documents = parse_documents(f"---\n# nothing\n---\n{VALID_YAML}...\n---\n".encode())
    assert [(document.line, document.data) for document in documents] == [(4, EXPECTED_DATA)]


def test_concatenated_files_with_byte_order_marks_parse():
    assert parse_values(f"\ufeff{VALID_YAML}\ufeff---\n{VALID_YAML}\x1a") == [
        EXPECTED_DATA,
        EXPECTED_DATA,
    ]


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("2026-01-02T03:04:05Z", "2026-01-02T03:04:05Z"),
        ("12:30", "12:30"),
        ("10.0.0.1", "10.0.0.1"),
        ("1e3", 1000),
        ("80.0", 80),
        ("0.5", 0.5),
        ("0644", 420),
        ("0x10", 16),
        ("1_000", 1000),
        ("'80'", "80"),
        ("!!str 80", "80"),
        ("off", False),
        ("~", None),
        ("=", "="),
    ],
)
def test_scalars_parse_as_in_kubectl(source, value):
    [data] = parse_values(f"8: {source}")
    assert data == {"8": value}
    assert type(data["8"]) is type(value)


def test_explicit_keys_override_merged_anchors():
    [data] = parse_values("a: &a {x: 1, z: 1}\nb: &b {x: 2, w: 2}\nc: {z: 3, <<: [*a, *b]}\nd: *a")
    assert data["c"] == {"x": 1, "z": 3, "w": 2}
    assert data["d"] == data["a"]


def test_tab_indented_json_keeps_line_numbers():
    [document] = parse_documents(json.dumps(EXPECTED_DATA, indent="\t").encode())
    assert document.data == EXPECTED_DATA
    assert document.get_line(["metadata", "name"]) == 4


def test_concatenated_json_objects_and_surrogate_escapes_parse():
    documents = parse_documents(b'{"a": "\\ud83d\\ude00"}\n\n{"b": 1}\n')
    assert [(document.line, document.data) for document in documents] == [
        (1, {"a": "😀"}),
        (3, {"b": 1}),
    ]


def test_list_kinds_are_flattened_to_items():
    assert parse_values(json.dumps({"kind": "List", "items": [EXPECTED_DATA, EXPECTED_DATA]})) == [
        EXPECTED_DATA,
        EXPECTED_DATA,
    ]
    assert parse_values(json.dumps([EXPECTED_DATA])) == [EXPECTED_DATA]
    assert parse_values("kind: List\nitems:") == []
    assert parse_values("{apiVersion: v1, kind: PodList, items: [{spec: {}}]}") == [
        {"apiVersion": "v1", "kind": "Pod", "spec": {}}
    ]


ALIAS_BOMB = "a0: &a0 x\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 12)
)
ALIAS_CHAIN = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1000))
LONG_ALIASES = f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 5000}]"
DEEP_JSON = '{"a": 1}{"b": ' + "[" * 200 + "]" * 200 + "}"


@pytest.mark.parametrize(
    ("raw", "line", "cause"),
    [
        (b"a:\n\tb: 1\n", 2, "indented with a tab"),
        ("a:\n\xa0\xa0b: 1\n".encode(), 2, "no-break spaces"),
        ("a:\xa01\nb: 2\n".encode(), 1, "no-break space"),
        (b"```yaml\na: 1\n```\n", 1, "code fence"),
        (b"a: 1\nb: caf\xe9\n", 2, "save the file as UTF-8"),
        (b"a: 12345\nb: \x01\n", 2, "control character"),
        (b"kind: A\nx: 1\nkind: B\n", 3, "already set on line 1; is a --- missing?"),
        (b"a: 'open\nb: 1\n", 2, "starts on line 1"),
        (b"a: {{ .Values.name }}\n", 1, "unrendered template"),
        (b"a: &a [*a]\n", 1, "no complete anchor"),
        (b"a: {<<: 1}\n", 1, "only mappings"),
        (b'{"a": 1,\n "b" 2}', 2, "not valid JSON"),
        pytest.param(b"[" * 200 + b"]" * 200, 1, "levels deep", id="nesting"),
        pytest.param(ALIAS_BOMB.encode(), 5, "aliases expand", id="aliases"),
        pytest.param(ALIAS_CHAIN.encode(), 101, "levels deep", id="nesting by aliases"),
        pytest.param(LONG_ALIASES.encode(), 2, "aliases expand", id="aliases of long text"),
        pytest.param(DEEP_JSON.encode(), 1, "levels deep", id="nesting in JSON"),
    ],
)
def test_invalid_file_error_has_line_and_cause(raw, line, cause):
    with pytest.raises(DocumentError) as raised:
        parse_documents(raw)
    assert cause in raised.value.cause
    assert raised.value.line == line
