"""Stores the webhook's certificate in a Secret, renews it, and publishes its CA bundle.

Every replica runs this, with no leader election: the first write of the Secret wins, and the others
adopt it. A renewed certificate is served one sync after it was published, because the API server
would reject every validated object until it has loaded the new bundle.
"""

import asyncio
import logging
import ssl
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import urlsplit

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, ConflictError, NotFoundError
from controller.kube.pem import load_key_pair
from controller.kube.resources import SECRETS, ApiResource, Json
from controller.webhook.certificate import WebhookCertificate
from datastore.meta import Key

log = logging.getLogger(__name__)

_CONFIGURATIONS = ApiResource(
    "admissionregistration.k8s.io/v1",
    "ValidatingWebhookConfiguration",
    "validatingwebhookconfigurations",
    namespaced=False,
)
_SECRET_KEYS = ("tls.crt", "tls.key", "ca.crt")


class CertificateRotation:
    """`context` is the listener's SSL context, and always has the certificate to serve."""

    def __init__(
        self,
        client: KubeClient,
        secret: Key,
        configuration: str,
        *,
        interval: float = 5,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._client = client.without_rate_limit()
        self._secret = secret
        self._configuration = configuration
        self._interval = interval
        self._clock = clock
        self._served: WebhookCertificate | None = None
        self._published: WebhookCertificate | None = None
        self._problem = ""

    @property
    def readiness_problems(self) -> list[str]:
        return [] if self._served else [self._problem or "Issuing the webhook's certificate"]

    async def run(self) -> None:
        while True:
            try:
                await self._sync_certificate()
            except ConflictError:  # Another replica wrote first.
                await asyncio.sleep(self._interval / 50)
                continue
            except ApiError as error:
                self._set_problem(f"Cannot sync the webhook's certificate: {error}")
            await asyncio.sleep(self._interval)

    async def _sync_certificate(self) -> None:
        configuration = None
        with suppress(NotFoundError):
            configuration = await self._client.get(_CONFIGURATIONS, None, self._configuration)
        client_configs = [
            hook["clientConfig"] for hook in (configuration or {}).get("webhooks") or ()
        ]
        certificate = await self._load_or_issue_certificate(
            {"localhost", *map(_get_hostname, client_configs)}
        )

        bundle = b64encode(certificate.bundle).decode()
        if configuration and any(
            client_config.get("caBundle") != bundle for client_config in client_configs
        ):
            for client_config in client_configs:
                client_config["caBundle"] = bundle
            await self._client.replace(_CONFIGURATIONS, None, configuration)
        if certificate != self._served and (self._served is None or certificate == self._published):
            self._install_certificate(certificate)
        self._published = certificate
        message = f"{_CONFIGURATIONS.kind} {self._configuration} does not exist: webhook is unused"
        self._set_problem("" if configuration else message)

    async def _load_or_issue_certificate(self, hosts: set[str]) -> WebhookCertificate:
        namespace, name = self._secret
        try:
            secret = await self._client.get(SECRETS, namespace, name)
        except NotFoundError:
            secret = {"metadata": {"name": name}, "type": "kubernetes.io/tls"}
        data = secret.get("data") or {}
        stored = WebhookCertificate(*(b64decode(data.get(key) or "") for key in _SECRET_KEYS))
        if stored.is_valid_for(hosts, self._clock()):
            return stored
        # If the Secret was deleted, the certificate being served must remain trusted.
        predecessor = stored if stored.bundle else self._published or stored
        new = predecessor.issue_successor(hosts, self._clock())
        values = (b64encode(value).decode() for value in (new.certificate, new.key, new.bundle))
        secret["data"] = data | dict(zip(_SECRET_KEYS, values, strict=True))
        write = self._client.replace if "uid" in secret["metadata"] else self._client.create
        await write(SECRETS, namespace, secret)
        log.info("Issued a certificate for %s in Secret %s", ", ".join(sorted(hosts)), self._secret)
        return new

    def _install_certificate(self, certificate: WebhookCertificate) -> None:
        load_key_pair(self.ssl_context, certificate.certificate, certificate.key)
        self._served = certificate

    def _set_problem(self, problem: str) -> None:
        if problem and problem != self._problem:
            log.warning("%s", problem)
        self._problem = problem


def _get_hostname(client_config: Json) -> str:
    if service := client_config.get("service"):
        return f"{service['name']}.{service['namespace']}.svc"
    return str(urlsplit(client_config["url"]).hostname)
