"""The cluster's address and the client's identity, from a kubeconfig or a service account.

kubernetes-asyncio is imported lazily: it takes about a second and 60 MB, which a process without a
cluster should not pay. These functions block, so call them from a thread.
"""

import os
import ssl
from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import Path

from controller.kube.kubeconfig import KubeContext, load_kubeconfig
from controller.kube.pem import load_key_pair
from controller.kube.resources import Json
from datastore.urls import is_http_url

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class TlsConfig:
    ca_certificate: bytes
    verify: bool
    certificate: bytes
    key: bytes = field(repr=False)

    def create_context(self) -> ssl.SSLContext:
        try:
            # The ssl module rejects non-ASCII comments.
            ca_certificate = self.ca_certificate.decode("ascii", errors="ignore") or None
            context = ssl.create_default_context(cadata=ca_certificate)
            if self.certificate:
                load_key_pair(context, self.certificate, self.key)
        except OSError as error:
            raise ValueError(f"bad certificate: {error}") from None
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        # Strict mode rejects cluster CAs that kubectl accepts. Chain and hostname are still
        # verified.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


@dataclass(frozen=True)
class ClusterProfile:
    server: str
    proxy: str | None
    tls_server_name: str | None
    tls: TlsConfig
    authorization: str = field(repr=False)
    kube_context: KubeContext

    @property
    def cluster_info(self) -> Json:
        """The `spec.cluster` that a plugin with `provideClusterInfo` receives."""
        cluster = {
            "server": self.server,
            "tls-server-name": self.tls_server_name,
            "insecure-skip-tls-verify": not self.tls.verify,
            "certificate-authority-data": b64encode(self.tls.ca_certificate).decode(),
            "proxy-url": self.proxy,
            "config": self.kube_context.plugin_config,
        }
        return {name: value for name, value in cluster.items() if value}


def get_own_namespace() -> str:
    """Return the namespace of this process's pod, or `default` outside a cluster."""
    return os.environ.get("POD_NAMESPACE") or _read_service_account_namespace() or "default"


def _read_service_account_namespace() -> str:
    return _NAMESPACE_FILE.read_text().strip() if _NAMESPACE_FILE.exists() else ""


def read_profile(kubeconfig_paths: str | None, context: str = "") -> ClusterProfile:
    """Read `kubeconfig_paths` (in KUBECONFIG format), or the service account if it is None."""
    from kubernetes_asyncio.client import Configuration
    from kubernetes_asyncio.config import load_incluster_config

    configuration = Configuration()
    configuration.host = ""
    if kubeconfig_paths is None:
        load_incluster_config(configuration, try_refresh_token=False)
        kube_context = KubeContext(namespace=_read_service_account_namespace())
    else:
        kube_context = load_kubeconfig(kubeconfig_paths, context, configuration)
    if not is_http_url(configuration.host or ""):
        raise ValueError("the cluster's server must be a URL such as https://10.0.0.1:6443")
    if configuration.proxy and not is_http_url(configuration.proxy):
        raise ValueError("proxy-url must be an http:// or https:// URL")
    if not isinstance(configuration.tls_server_name or "", str):
        raise ValueError("tls-server-name must be a host name")
    paths = configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file
    ca_certificate, certificate, key = (Path(path).read_bytes() if path else b"" for path in paths)
    if configuration.ssl_ca_cert and not ca_certificate:
        # An empty file would select the system's CAs.
        raise ValueError(f"{configuration.ssl_ca_cert} is empty")
    return ClusterProfile(
        str(configuration.host),
        configuration.proxy or None,
        configuration.tls_server_name or None,
        TlsConfig(ca_certificate, configuration.verify_ssl, certificate, key),
        str(configuration.api_key.get("BearerToken", "")),
        kube_context,
    )
