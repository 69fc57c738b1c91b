import hashlib

import pytest

from router.policy.auth.api_keys import hash_credential, load_api_keys
from router.protocol.identity import Identity

SECRET = "sk-do-not-print"


@pytest.fixture
def load_keys(tmp_path):
    def load_keys(text):
        (tmp_path / "keys.yaml").write_text(text)
        return load_api_keys(tmp_path / "keys.yaml")

    return load_keys


def test_key_has_tenant_priority_and_models(load_keys):
    keys = load_keys("keys: [{tenant: search, key: sk-1, priority: high, models: [a, b]}]")

    assert keys.find_identity(hash_credential("sk-1")) == Identity(
        "search", "high", frozenset("ab")
    )
    assert keys.find_identity(hash_credential("sk-2")) is None
    assert keys.find_identity(hash_credential("sk-1 ")) is None


def test_key_can_be_configured_by_hash_and_hash_is_not_accepted_as_key(load_keys):
    hashed = hashlib.sha256(b"sk-1").hexdigest()
    keys = load_keys(f"keys: [{{tenant: search, sha256: {hashed.upper()}}}]")

    assert keys.find_identity(hash_credential("sk-1")) == Identity("search")
    assert keys.find_identity(hash_credential(hashed)) is None


def test_digest_with_matching_prefix_does_not_match(load_keys):
    keys = load_keys("keys: [{tenant: search, key: sk-1}]")

    assert keys.find_identity(hash_credential("sk-1")[:16] + bytes(16)) is None


def test_empty_model_list_allows_none_and_absent_list_allows_all(load_keys):
    keys = load_keys("keys: [{tenant: a, key: sk-1, models: []}, {tenant: b, key: sk-2}]")

    assert not keys.find_identity(hash_credential("sk-1")).can_use_model("chat")
    assert keys.find_identity(hash_credential("sk-2")).can_use_model("chat")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "write 'keys: []'"),
        (SECRET, "keys.yaml:1: must be a mapping"),
        (f"keys:\n- key: {SECRET}", "keys.yaml:2: keys[0].tenant: is required"),
        (f"keys:\n- {{tenant: '', key: {SECRET}}}", "keys[0].tenant"),
        ("keys:\n- tenant: a", "set exactly one of key and sha256"),
        ("keys:\n- {tenant: a, key: ''}", "not empty"),
        (f"keys:\n- {{tenant: a, key: '{SECRET} x'}}", "without spaces"),
        (f"keys:\n- {{tenant: a, sha256: {SECRET}}}", "64 hexadecimal digits"),
        (f"keys:\n- {{tenant: a, key: {SECRET}, model: [a]}}", "did you mean 'models'?"),
        (f"keys:\n- tenant: a\n  key: {SECRET}\n  models:\n", "models is blank"),
        (f"keys:\n- {{tenant: a, key: {SECRET}, priority: top}}", "'high', 'normal' or 'low'"),
        (f"keys: []\n{SECRET}: a", "keys.yaml:2: unknown field"),
        (f"{SECRET}: a\n{SECRET}: b", "keys.yaml:2: this field is already set on line 1"),
        (f"keys:\n- {{tenant: a, key: *{SECRET}}}", "keys.yaml:2: an alias has no complete"),
        ("keys: " + "[" * 200, "keys.yaml:1: nested more than 100 levels deep"),
        (
            f"keys:\n- {{tenant: a, key: {SECRET}}}\n- {{tenant: b, key: {SECRET}}}",
            "keys.yaml:3: keys[1]: has the same key as keys[0]",
        ),
    ],
)
def test_invalid_file_error_gives_cause_and_omits_keys(load_keys, text, cause):
    with pytest.raises(ValueError, match=r"keys\.yaml") as error:
        load_keys(text)

    assert cause in str(error.value)
    assert SECRET not in str(error.value)


def test_unreadable_file_error_names_field_and_omits_path(tmp_path):
    with pytest.raises(ValueError, match=r"auth\.apiKeysFile: .*No such file") as error:
        load_api_keys(tmp_path / SECRET)
    assert SECRET not in str(error.value)
