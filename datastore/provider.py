"""ExternalModelProvider: a hosted API that a route can target in addition to ModelServers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, override
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from datastore.fields import Bool
from datastore.kind import Kind, PrinterColumn, build_condition_column
from datastore.meta import Meta
from datastore.route import NETWORKING_GROUP
from datastore.spec import CelRule, Problem, Spec
from datastore.status import StatusSchema
from datastore.urls import is_http_url

_RESERVED_HEADERS = frozenset(
    {
        *("authorization", "proxy-authorization", "cookie", "x-api-key", "host", "content-length"),
        *("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"),
        *("trailer", "te"),
    }
)
_NOT_OPTIONAL_MESSAGE = "the credential cannot be optional"
_HTTPS_ONLY_MESSAGE = (
    "must start with https://. For an engine on plain HTTP use a ModelServer, which selects its "
    "pods or lists addresses in spec.endpoints"
)


def _validate_base_url(url: str) -> str:
    if not re.fullmatch(r"[!-~]+", url):
        raise ValueError("must be ASCII, without spaces or control characters")
    if not url.startswith("https://"):
        raise ValueError(_HTTPS_ONLY_MESSAGE)
    if not is_http_url(url):
        raise ValueError("must name a host, and a valid port if any")
    if "@" in urlsplit(url).netloc or "?" in url or "#" in url:
        raise ValueError("must have no user, query or fragment")
    return url


class SecretKeySelector(Spec):
    """A key of a Secret in the provider's namespace."""

    cel = (CelRule("!has(self.optional) || !self.optional", _NOT_OPTIONAL_MESSAGE),)

    name: Annotated[str, Field(min_length=1)]
    """The name of the Secret, which must have the credential label."""
    key: Annotated[str, Field(min_length=1)]
    """The key in the Secret whose value is the credential."""
    optional: Bool | None = None
    """Must not be true: the provider is never called without its credential."""

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.optional:
            yield Problem(("optional",), _NOT_OPTIONAL_MESSAGE)


class ProviderAuth(Spec):
    """The credential that the provider is called with."""

    scheme: Literal["Bearer", "APIKey"] | None = None
    """By default Bearer for OpenAI and APIKey for Anthropic."""
    secret_ref: SecretKeySelector


class ExternalModelProviderSpec(Spec):
    """A hosted OpenAI or Anthropic API."""

    cel = (CelRule("self.baseURL.startsWith('https://')", _HTTPS_ONLY_MESSAGE, ".baseURL"),)

    provider_type: Literal["OpenAI", "Anthropic"] = "OpenAI"
    """The provider's API, which determines the request paths that it supports."""
    model: Annotated[str, Field(max_length=256)] | None = None
    """The model's name at the provider. It replaces `model` in the request."""
    base_url: Annotated[
        str,
        Field(alias="baseURL", json_schema_extra={"pattern": "^https://.+"}),
        AfterValidator(_validate_base_url),
    ]
    """The https base URL, in the form that the vendor's SDK accepts."""
    insecure_skip_verify: Bool = False
    """Skip verification of the provider's TLS certificate."""
    auth: ProviderAuth | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    """HTTP headers added to every request."""

    @override
    def find_problems(self) -> Iterator[Problem]:
        for name, value in self.headers.items():
            if not re.fullmatch(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+", name):
                yield Problem(("headers", name), "is not a header name")
            elif name.lower() in _RESERVED_HEADERS:
                yield Problem(("headers", name), "is set by the router and cannot be overridden")
            if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
                yield Problem(("headers", name), "must not contain control characters")


@dataclass(frozen=True, slots=True)
class Provider:
    """A valid ExternalModelProvider, as stored in `Store`."""

    meta: Meta
    spec: ExternalModelProviderSpec
    credential: str | None = field(default=None, repr=False)

    @property
    def can_serve(self) -> bool:
        return self.spec.auth is None or self.credential is not None


EXTERNAL_MODEL_PROVIDER = Kind(
    NETWORKING_GROUP,
    "v1alpha1",
    "ExternalModelProvider",
    "externalmodelproviders",
    ExternalModelProviderSpec,
    StatusSchema,
    columns=(
        PrinterColumn("Type", ".spec.providerType"),
        PrinterColumn("Model", ".spec.model"),
        build_condition_column("Ready", "Ready"),
        build_condition_column("Reason", "Ready", "reason"),
    ),
)
