"""The identity that an API key or a JWT authenticates."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Final, Literal, get_args

Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)


@dataclass(frozen=True)
class Identity:
    tenant: str
    priority: Priority = "normal"
    models: frozenset[str] | None = None
    """The model and adapter names that it may use. None allows all, and an empty set none."""

    @cached_property
    def cache_salt(self) -> str:
        """Equal on all replicas. Not a secret, since a client's salt is never forwarded as is."""
        return hash_salt(self.tenant)

    def can_use_model(self, model: str) -> bool:
        return self.models is None or model in self.models


def hash_salt(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


ANONYMOUS: Final = Identity("")
"""The identity of all clients if authentication is off. No credential has an empty tenant."""


class InvalidCredentialError(Exception):
    """The client receives the message, so it must not contain any part of the credential."""
