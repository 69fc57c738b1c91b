"""The `auth` section of the config file.

An incomplete section is an error rather than "disabled": an operator who sets an issuer expects
authentication to be enforced.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, override
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from datastore.fields import Bool
from datastore.spec import Problem
from datastore.urls import is_http_url
from router.policy.non_null import NonNullSpec

_Name = Annotated[str, Field(min_length=1)]
AUDIENCE_REQUIRED = (
    "Every JWT is rejected until auth.audiences lists the router's audience, or"
    " auth.allowAnyAudience is true."
)


def _validate_jwks_uri(uri: str) -> str:
    if uri and not is_http_url(uri):
        raise ValueError("must be an https:// or http:// URL")
    if "@" in urlsplit(uri).netloc:
        raise ValueError("must not hold a user or a password")
    return uri


class Claims(NonNullSpec):
    """The names of the JWT claims that identify the caller."""

    tenant: _Name = "sub"
    priority: _Name | None = None
    """Holds `high`, `normal` or `low`. A token without it is `normal`."""
    models: _Name | None = None
    """Lists the allowed models. A token without it may use none."""


class AuthConfig(NonNullSpec):
    """Authentication is on when `jwksUri` or `apiKeysFile` is set."""

    issuer: str = ""
    audiences: tuple[_Name, ...] = ()
    allow_any_audience: Bool = False
    """Without `audiences`, accept every token of the issuer, whatever its audience."""
    jwks_uri: Annotated[str, AfterValidator(_validate_jwks_uri)] = ""
    claims: Claims | None = None
    api_keys_file: _Name | None = None
    """Relative to the config file."""

    def resolve_key_file(self, config_file: Path | None) -> Path | None:
        directory = config_file.parent if config_file else Path()
        return directory / self.api_keys_file if self.api_keys_file else None

    @property
    def enabled(self) -> bool:
        return bool(self.jwks_uri or self.api_keys_file)

    @property
    def is_audience_missing(self) -> bool:
        """Not a validation error: such a file must still load, and its API keys still work."""
        return bool(self.jwks_uri) and not (self.audiences or self.allow_any_audience)

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.jwks_uri and not self.issuer:
            yield Problem(("issuer",), "is required with jwksUri")
        if not self.jwks_uri and (self.issuer or self.audiences or self.claims):
            yield Problem(("jwksUri",), "is required with issuer, audiences or claims")
        if self.audiences and self.allow_any_audience:
            yield Problem(("allowAnyAudience",), "cannot be used together with audiences")
