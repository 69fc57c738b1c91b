import pytest

from datastore.provider import EXTERNAL_MODEL_PROVIDER, Provider
from router.engines.provider import ProviderBackend
from router.protocol.apis import OTHER
from router.protocol.request import Request
from testkit.manifests import build_provider


def build_backend(url="https://api.example", **spec):
    resource = EXTERNAL_MODEL_PROVIDER.parse(build_provider("hosted", url, **spec))
    stored = Provider(resource.meta, resource.spec, "sk/1" if resource.spec.auth else None)
    return ProviderBackend(stored, None, 1, False)


def build_head(backend, *headers):
    return backend.build_request_head(
        Request("POST", "/v1/x", OTHER, {}, "/v1/x?a=b", headers), backend.engine
    )


@pytest.mark.parametrize(
    ("kind", "base", "target"),
    [
        ("OpenAI", "", "/v1/x?a=b"),
        ("OpenAI", "/", "/v1/x?a=b"),
        ("OpenAI", "/v1/", "/v1/x?a=b"),
        ("OpenAI", "/v1beta/openai", "/v1beta/openai/x?a=b"),
        ("Anthropic", "", "/v1/x?a=b"),
        ("Anthropic", "/v1", "/v1/x?a=b"),
        ("Anthropic", "/anthropic", "/anthropic/v1/x?a=b"),
    ],
)
def test_version_prefix_follows_each_vendor_sdk(kind, base, target):
    assert build_head(build_backend(f"https://api.example{base}", providerType=kind))[0] == target


@pytest.mark.parametrize(
    ("kind", "scheme", "line"),
    [
        ("OpenAI", None, b"authorization: Bearer sk/1\r\n"),
        ("OpenAI", "APIKey", b"x-api-key: sk/1\r\n"),
        ("Anthropic", None, b"x-api-key: sk/1\r\n"),
        ("Anthropic", "Bearer", b"authorization: Bearer sk/1\r\n"),
    ],
)
def test_auth_scheme_defaults_to_provider_type(kind, scheme, line):
    auth = {"scheme": scheme, "secretRef": {"name": "a", "key": "b"}}

    assert build_head(build_backend(providerType=kind, auth=auth))[1] == line


def test_provider_without_auth_gets_no_client_credential():
    assert (
        build_head(build_backend(), (b"Authorization", b"Bearer a"), (b"X-Api-Key", b"b"))[1] == b""
    )


def test_credential_is_redacted_in_json_escaped_form():
    assert build_backend(secret="a").redact(b"sk/1 or sk\\/1") == b"[redacted] or [redacted]"
