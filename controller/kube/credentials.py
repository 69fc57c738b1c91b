"""Loads the cluster's address and credentials, and refreshes the credentials.

Files are reread every minute. An exec plugin's credential is cached until it expires, as in
client-go. A 401 refreshes either. Each error message is one line and contains no secret.
"""

import asyncio
import logging
import math
import os
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from controller.kube.plugin import run_plugin
from controller.kube.profile import ClusterProfile, TlsConfig, read_profile

log = logging.getLogger(__name__)

_REREAD_INTERVAL = 60
_MIN_REFRESH_INTERVAL = 1
_LOAD_TIMEOUT = 60


class KubeconfigError(Exception):
    """The credentials are unusable. The message is one line, and safe to show to the user."""


@dataclass(frozen=True)
class AuthState:
    authorization: str = field(repr=False)
    """The value of the Authorization header; empty with only a client certificate."""
    tls: TlsConfig
    ssl_context: ssl.SSLContext
    """Part of aiohttp's pool key, so connections with an old certificate are not reused."""
    expires_at: float

    @property
    def is_expired(self) -> bool:
        return time.time() >= self.expires_at


def is_in_cluster() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


class Credentials:
    def __init__(
        self, kubeconfig_paths: str | None, profile: ClusterProfile, auth: AuthState
    ) -> None:
        self.server = profile.server
        self.namespace = profile.kube_context.namespace or "default"
        self.proxy = profile.proxy
        self.tls_server_name = profile.tls_server_name
        self._kubeconfig_paths = kubeconfig_paths
        self._profile = profile
        self._auth = auth
        self._refresh_error = ""
        self._last_refresh_at = time.monotonic()
        self._refresh_lock = asyncio.Lock()

    @classmethod
    async def load(cls, kubeconfig: str | Path | None = None, context: str = "") -> Self:
        """Load `kubeconfig`, else the service account, else KUBECONFIG, else ~/.kube/config."""
        if kubeconfig:
            kubeconfig_paths = str(kubeconfig)
        elif is_in_cluster():
            kubeconfig_paths = None
        else:
            kubeconfig_paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
        async with _convert_errors(kubeconfig_paths):
            profile = await asyncio.to_thread(read_profile, kubeconfig_paths, context)
            return cls(kubeconfig_paths, profile, await _build_auth(profile, None))

    async def get_auth(self) -> AuthState:
        """Return the current credential. Raise `KubeconfigError` if a plugin cannot refresh it."""
        if self._auth.is_expired:
            await self.refresh(self._auth)
            if self._refresh_error and self._profile.kube_context.plugin:
                raise KubeconfigError(self._refresh_error)
        return self._auth

    async def refresh(self, stale_auth: AuthState) -> None:
        """Replace `stale_auth`, unless another request already has."""
        async with self._refresh_lock:
            if (
                stale_auth is not self._auth
                or time.monotonic() - self._last_refresh_at < _MIN_REFRESH_INTERVAL
            ):
                return
            try:
                async with _convert_errors(self._kubeconfig_paths):
                    self._auth = await _build_auth(await self._reload_profile(), stale_auth)
                self._refresh_error = ""
            except KubeconfigError as error:
                if str(error) != self._refresh_error:
                    log.warning("Cannot refresh the credentials: %s", error)
                self._refresh_error = str(error)
            self._last_refresh_at = time.monotonic()

    async def _reload_profile(self) -> ClusterProfile:
        if self._profile.kube_context.plugin:
            return self._profile
        profile = await asyncio.to_thread(
            read_profile, self._kubeconfig_paths, self._profile.kube_context.name
        )
        if profile.server != self.server:
            raise ValueError("the server URL has changed, which requires a restart")
        return profile


async def _build_auth(profile: ClusterProfile, previous: AuthState | None) -> AuthState:
    authorization, tls = profile.authorization, profile.tls
    expires_at = time.time() + _REREAD_INTERVAL
    if plugin := profile.kube_context.plugin:
        credential = await run_plugin(plugin, profile.cluster_info)
        authorization = f"Bearer {credential.token}" if credential.token else ""
        certificate = credential.client_certificate_data or ""
        key = credential.client_key_data or ""
        tls = replace(tls, certificate=certificate.encode(), key=key.encode())
        expiry = credential.expiration_timestamp
        # Go writes a time that was never set as the year 1.
        expires_at = expiry.timestamp() if expiry and expiry.year > 1 else math.inf
    if not (authorization := authorization.strip()).isprintable():
        raise ValueError("the token contains a line break or another control character")
    if previous and previous.tls == tls:
        return AuthState(authorization, tls, previous.ssl_context, expires_at)
    return AuthState(authorization, tls, await asyncio.to_thread(tls.create_context), expires_at)


@asynccontextmanager
async def _convert_errors(kubeconfig_paths: str | None) -> AsyncIterator[None]:
    """Apply `_LOAD_TIMEOUT`, and convert any exception of the library to `KubeconfigError`."""
    try:
        async with asyncio.timeout(_LOAD_TIMEOUT):
            yield
    except Exception as error:
        source = (
            "the pod's service account"
            if kubeconfig_paths is None
            else f"kubeconfig {kubeconfig_paths}"
        )
        raise KubeconfigError(f"{source}: {_describe_error(error)}") from None


def _describe_error(error: Exception) -> str:
    match error:
        case TimeoutError():
            return f"the credential plugin or the disk timed out after {_LOAD_TIMEOUT} s"
        case OSError(strerror=str(cause), filename=str(file)):
            return f"cannot read {file}: {cause}"
        case TypeError() | AttributeError() | LookupError() | AssertionError():
            return "a field of the current cluster or user has the wrong type"
    return " ".join(str(error).split())
