"""Static API keys, from a file that is usually a mounted Secret.

Only digests are stored and compared, so neither lookup timing nor an error message reveals a key.
"""

import hashlib
import hmac
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Self, override

from pydantic import AfterValidator, Field, ModelWrapValidatorHandler, model_validator

from datastore.documents import DocumentError, parse_documents
from datastore.redaction import redact_problem
from datastore.spec import InvalidSpecError, Problem, Spec, validate
from datastore.text import normalize_name
from router.protocol.identity import Identity, Priority

_INDEX_BYTES = 8


def hash_credential(credential: str) -> bytes:
    return hashlib.sha256(credential.encode(errors="surrogateescape")).digest()


def _normalize_tenant(text: str) -> str:
    if not (name := normalize_name(text)):
        raise ValueError("must not be blank")
    return name


class KeyEntry(Spec):
    tenant: Annotated[str, AfterValidator(_normalize_tenant)]
    key: str | None = Field(default=None, repr=False)
    sha256: str | None = None
    models: tuple[str, ...] | None = None
    priority: Priority = "normal"

    @model_validator(mode="wrap")
    @classmethod
    def _reject_null_models(cls, value: object, parse: ModelWrapValidatorHandler[Self]) -> Self:
        # Elsewhere null means absent, but here deleting a list's last item would allow every model.
        if isinstance(value, dict) and value.get("models", ()) is None:
            raise ValueError("models is blank: write [] to allow none, or drop it to allow all")
        return parse(value)

    @property
    def digest(self) -> bytes:
        return bytes.fromhex(self.sha256) if self.sha256 else hash_credential(self.key or "")

    @override
    def find_problems(self) -> Iterator[Problem]:
        if (self.key is None) == (self.sha256 is None):
            yield Problem((), "set exactly one of key and sha256")
        if self.key is not None and not re.fullmatch(r"[!-~]+", self.key):
            yield Problem(("key",), "must be ASCII without spaces, and not empty")
        if self.sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", self.sha256):
            yield Problem(("sha256",), "must be 64 hexadecimal digits")


class KeyFile(Spec):
    keys: tuple[KeyEntry, ...]

    @override
    def find_problems(self) -> Iterator[Problem]:
        first_indexes: dict[bytes, int] = {}
        for index, entry in enumerate(self.keys):
            if (first := first_indexes.setdefault(entry.digest, index)) != index:
                yield Problem(("keys", index), f"has the same key as keys[{first}]")


class ApiKeys:
    def __init__(self, entries: Iterable[KeyEntry]) -> None:
        self._index: dict[bytes, list[tuple[bytes, Identity]]] = {}
        self.tenants: dict[str, None] = {}
        """In the order of the file."""
        for entry in entries:
            self.tenants[entry.tenant] = None
            names = entry.models
            models = None if names is None else frozenset({*names, *map(normalize_name, names)})
            identity = Identity(entry.tenant, entry.priority, models)
            self._index.setdefault(entry.digest[:_INDEX_BYTES], []).append((entry.digest, identity))

    def find_identity(self, digest: bytes) -> Identity | None:
        for stored_digest, identity in self._index.get(digest[:_INDEX_BYTES], ()):
            if hmac.compare_digest(stored_digest, digest):
                return identity
        return None


def load_api_keys(path: Path) -> ApiKeys:
    """Load the key file at `path`. A ValueError gives the file, the line and the cause."""
    try:
        documents = parse_documents(path.read_bytes(), for_kubectl=False)
    except OSError as error:
        # Omit the path, since a key may have been written there by mistake.
        raise ValueError(f"auth.apiKeysFile: cannot read that file: {error.strerror}") from None
    except DocumentError as error:
        raise ValueError(f"{path}:{error.line}: {error.cause}") from None
    if len(documents) != 1:
        raise ValueError(f"{path}: must be one YAML document; write 'keys: []' to allow no key")
    try:
        return ApiKeys(validate(KeyFile, documents[0].data).keys)
    except InvalidSpecError as error:
        problem = error.problems[0]
        line = documents[0].get_line(problem.path)
        raise ValueError(f"{path}:{line}: {redact_problem(problem, documents[0])}") from None
