"""Secrets with provider credentials. Only those with `CREDENTIAL_LABEL` are read."""

from base64 import b64decode
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from datastore.route import NETWORKING_GROUP

CREDENTIAL_LABEL = f"{NETWORKING_GROUP}/external-model-provider-credential"


@dataclass(frozen=True, slots=True)
class Secret:
    data: Mapping[str, bytes] = field(repr=False)

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self | None:
        """Return None without `CREDENTIAL_LABEL`, so that file mode matches cluster mode."""
        if (document["metadata"].get("labels") or {}).get(CREDENTIAL_LABEL) != "true":
            return None
        return cls(decode_secret_data(document))


def decode_secret_data(document: Mapping[str, Any]) -> dict[str, bytes]:
    data = {key: b64decode(value or "") for key, value in (document.get("data") or {}).items()}
    for key, text in (document.get("stringData") or {}).items():
        data[key] = (text or "").encode(errors="surrogatepass")
    return data
