"""Engine addresses from `--backend` or a manifest's annotation, each represented as a `Pod`."""

import re
from typing import NamedTuple, Self, override
from urllib.parse import urlsplit

from datastore.kind import Resource
from datastore.meta import Key
from datastore.pod import Pod
from datastore.server import ENDPOINTS_ANNOTATION, ModelServerSpec


class EngineAddress(NamedTuple):
    host: str
    port: int | None
    tls: bool | None
    """None if the text has no scheme. `port` is None if the text has no scheme and no port."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `host`, `host:port` or `[v6]:port`, with an optional http or https scheme."""
        if "@" in text:
            raise ValueError("an engine's address must not contain a user name or password")
        try:
            url = urlsplit(text if "://" in text else f"//{text}")
            host, port = url.hostname, url.port
        except ValueError:
            host = port = None
        if not host or port == 0 or not re.fullmatch(r"[\w.:-]+", host, re.ASCII):
            raise ValueError(f"{text!r} is not an address such as 10.0.0.5:8000 or [::1]:8000")
        if url.scheme not in ("", "http", "https"):
            raise ValueError(f"{text!r} must start with http:// or https://")
        # Accept /v1, because the base URL of OpenAI clients includes it.
        if url.path.rstrip("/") not in ("", "/v1") or url.query or url.fragment:
            raise ValueError(f"{text!r} must have no path other than /v1")
        if not url.scheme:
            return cls(host, port, None)
        tls = url.scheme == "https"
        return cls(host, port or (443 if tls else 80), tls)

    @override
    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host

    def to_pod(self, namespace: str, *, ready: bool = True) -> Pod:
        key = Key(namespace, str(self))
        return Pod(key, "", {}, self.host, "Running", ready, port=self.port, tls=self.tls)


def parse_annotated_endpoints(server: Resource[ModelServerSpec]) -> tuple[Pod, ...]:
    """Return a pod for each address in the endpoints annotation. Raises `ValueError`."""
    texts = server.meta.annotations.get(ENDPOINTS_ANNOTATION, "").replace(",", " ").split()
    if texts and server.spec and server.spec.workload_selector.pd_group:
        raise ValueError(
            "addresses have no role; with a pdGroup, use spec.endpoints and its labels"
        )
    if texts and server.spec and server.spec.endpoints:
        raise ValueError("cannot be used together with spec.endpoints; list every engine there")
    addresses = dict.fromkeys(map(EngineAddress.parse, texts))
    return tuple(address.to_pod(server.meta.key.namespace) for address in addresses)
