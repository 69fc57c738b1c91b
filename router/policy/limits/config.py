"""The `tenants` section of the config file: what each tenant may use, over all routes."""

from collections.abc import Iterator
from typing import Annotated, Self, override

from pydantic import AfterValidator, Field, ModelWrapValidatorHandler, model_validator

from datastore.fields import Int32
from datastore.route import RateLimit
from datastore.spec import Problem
from datastore.text import normalize_name
from router.net.valkey import ValkeySettings
from router.policy.non_null import NonNullSpec

OTHER_TENANTS = "*"
"""The key that matches every tenant without its own entry."""

_MAX_NAME_LENGTH = 128
_Count = Annotated[Int32, Field(ge=1)]


class _RequestLimits(NonNullSpec):
    """Limits that only tenants have. They are accepted inside `rateLimit` and next to it."""

    requests_per_unit: _Count | None = None
    """The maximum number of requests that reach an engine per `unit` of the `rateLimit`."""
    max_in_flight: _Count | None = None
    """The maximum number of concurrent requests, including queued ones."""


class TenantRateLimit(_RequestLimits, RateLimit):
    """One tenant's limits across all routes. An absent limit is unlimited."""

    def resolve_address(self, valkey: ValkeySettings) -> str | None:
        """Return the host:port of the limit's server, or None if local. May raise ValueError."""
        if self.global_ and self.global_.redis:
            return self.global_.redis.address
        if self.global_ and not valkey.host:
            raise ValueError("tenants: a global limit needs global.redis.address, or REDIS_HOST")
        return f"{valkey.host}:{valkey.port}" if valkey.host else None


class Tenant(_RequestLimits):
    """A tenant's limits. It inherits nothing from the "*" entry."""

    rate_limit: TenantRateLimit | None = None

    @property
    def limit(self) -> TenantRateLimit:
        top_level_limits = {
            name: count for name in _RequestLimits.model_fields if (count := getattr(self, name))
        }
        return (self.rate_limit or TenantRateLimit()).model_copy(update=top_level_limits)

    @override
    def find_problems(self) -> Iterator[Problem]:
        for name, field in _RequestLimits.model_fields.items():
            if self.rate_limit and getattr(self, name) and getattr(self.rate_limit, name):
                yield Problem((field.alias or name,), "is also set under rateLimit")

    @model_validator(mode="wrap")
    @classmethod
    def _reject_misplaced_fields(
        cls, value: object, parse: ModelWrapValidatorHandler[Self]
    ) -> Self:
        if value is None:
            raise ValueError("is blank: give it a rateLimit, or write {} for no limit")
        for field in RateLimit.model_fields.values():
            if isinstance(value, dict) and field.alias in value:
                raise ValueError(f"{field.alias} belongs under rateLimit")
        return parse(value)


def is_safe_tenant_name(tenant: str) -> bool:
    """Whether a name from a JWT claim is safe as a label value and as part of a Valkey key."""
    return len(tenant) <= _MAX_NAME_LENGTH and tenant.isprintable()


def _validate_tenant_name(name: str) -> str:
    normalized = normalize_name(name)
    if not (normalized and normalized.isprintable()) or "\n" in name:
        raise ValueError("a tenant's name must be printable, on one line and not blank")
    if OTHER_TENANTS in name and normalized != OTHER_TENANTS:
        raise ValueError('names are not patterns: "*" stands alone, for each of the others')
    return name


Tenants = dict[Annotated[str, AfterValidator(_validate_tenant_name)], Tenant]


def normalize_tenants(tenants: Tenants, *, verifies_tokens: bool) -> Tenants:
    """Key each tenant by its normalized name, as the key file does.

    A JWT claim is never normalized, or one user could impersonate another. So with
    `verifies_tokens`, the original spelling of each name is kept too.
    """
    normalized = {name: tenant for name, tenant in tenants.items() if name == normalize_name(name)}
    for original_name, tenant in tenants.items():
        name = normalize_name(original_name)
        is_kept = verifies_tokens and original_name.isprintable()
        if normalized.setdefault(name, tenant) != tenant and not is_kept:
            raise ValueError(
                f"{original_name!a} is another spelling of {name!a}, with other limits"
            )
        if is_kept:
            normalized[original_name] = tenant
    return normalized
