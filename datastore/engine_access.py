"""How the router and the controller authenticate with engines.

Anyone who can write a ModelServer can point it at a pod or an address of their own, so
ENGINE_API_KEY is sent only to the namespaces that the operator lists.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

ALL_NAMESPACES = "*"
TLS_ERROR_HINT = "set --engine-ca-file to its CA, or else --engine-insecure-skip-verify"


@dataclass(frozen=True, slots=True)
class EngineKey:
    secret: str = field(default="", repr=False)
    namespaces: Collection[str] = ()

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], namespaces: Collection[str]) -> Self:
        secret = environment.get("ENGINE_API_KEY", "").strip()
        if not (secret.isascii() and secret.isprintable()):
            raise ValueError("ENGINE_API_KEY must be printable ASCII, on one line")
        return cls(secret, namespaces)

    def get_secret(self, namespace: str) -> str:
        """Return the key for engines in `namespace`, or "" if they may not receive it."""
        allowed = namespace in self.namespaces or ALL_NAMESPACES in self.namespaces
        return self.secret if allowed else ""

    def get_auth_error_hint(self, namespace: str) -> str:
        """Return what to set when an engine in `namespace` responds with 401 or 403."""
        if self.secret and not self.get_secret(namespace):
            return f"add {namespace} to --engine-key-namespaces to send it ENGINE_API_KEY"
        return "set ENGINE_API_KEY to its key"
