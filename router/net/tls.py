"""TLS contexts for the server, whose certificate can be reloaded, and for upstream connections."""

import asyncio
import ssl
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path


class ServerCertificate:
    def __init__(self, certificate: Path, key: Path) -> None:
        self.paths = (certificate, key)
        self.context = self._current_context = self._load_context()
        # Loading a key pair into a live context keeps the old pair if the key type differs, and a
        # failed load leaves a partial pair. So each handshake switches to the newest context.
        self.context.sni_callback = self._select_context

    async def reload(self) -> None:
        """Reload the key pair. If it is invalid, keep the current one and raise `ValueError`."""
        self._current_context = await asyncio.to_thread(self._load_context)

    def _select_context(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._current_context

    def _load_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(*self.paths, password=b"")
        except OSError as error:
            certificate, key = self.paths
            cause = error.strerror
            if isinstance(error, ssl.SSLError):
                is_mismatch = "MISMATCH" in str(error.reason)
                cause = "they do not belong together" if is_mismatch else "expected unencrypted PEM"
            raise ValueError(f"cannot load {certificate} with key {key}: {cause}") from None
        return context


class EngineTls:
    """TLS contexts for connections to engines and providers.

    A certificate must be valid for the host, with one exception: pod certificates seldom list the
    pod's IP, so for an IP address it is enough that the CA in `ca_file` has signed it.
    """

    def __init__(self, ca_file: Path | None, *, verify: bool = True) -> None:
        if ca_file is not None and not verify:
            raise ValueError("--engine-ca-file cannot be used with --engine-insecure-skip-verify")
        self._verify = verify
        self._hostname_context = self._ip_context = None
        if ca_file is not None:
            self._hostname_context, self._ip_context = _load_ca(ca_file), _load_ca(ca_file)
            self._ip_context.check_hostname = False

    def get_engine_context(self, host: str) -> ssl.SSLContext:
        if not self._verify:
            return self._unverified_context
        try:
            ip_address(host)
        except ValueError:
            return self._hostname_context or self._system_context
        return self._ip_context or self._system_context

    def get_provider_context(self, *, verify: bool) -> ssl.SSLContext:
        return self._system_context if verify else self._unverified_context

    @cached_property
    def _system_context(self) -> ssl.SSLContext:
        """Created lazily: loading the system CAs costs time and memory, and is rarely needed."""
        return ssl.create_default_context()

    @cached_property
    def _unverified_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def _load_ca(ca_file: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(ca_file)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ValueError(f"cannot load {ca_file}: {cause}") from None
    return context
