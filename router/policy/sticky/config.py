"""The `sessionSticky` section of the config file, which selects where bindings are stored."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from datastore.fields import validate_host_port
from datastore.spec import Spec
from router.net.valkey import ValkeySettings


def _normalize_backend(text: object) -> object:
    return text.lower() or None if isinstance(text, str) else text


def _validate_address(text: str) -> str:
    """Validate a host:port. Kthena's chart leaves it empty with the memory backend."""
    return text.strip() and validate_host_port(text.strip())


_Backend = Annotated[
    Literal["memory", "redis"] | None,
    BeforeValidator(_normalize_backend),
    WithJsonSchema({"type": "string", "pattern": "(?i)^(memory|redis)?$"}),
]


class Redis(Spec):
    address: Annotated[str, AfterValidator(_validate_address)] = ""


class StickyConfig(Spec):
    backend: _Backend = None
    """By default, bindings are shared if a server is configured."""
    redis: Redis = Redis()

    def resolve_server(self, valkey: ValkeySettings) -> ValkeySettings | None:
        """Return the server that stores bindings, or None if local. May raise ValueError."""
        if self.backend == "memory":
            return None
        if self.redis.address:
            return valkey.with_address(self.redis.address)
        if self.backend == "redis" and not valkey.host:
            raise ValueError("sessionSticky: the redis backend needs redis.address, or REDIS_HOST")
        return valkey if valkey.host else None
