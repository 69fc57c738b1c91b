"""Issues and validates the webhook's certificate.

It is self-signed and is its own trust anchor, so there is no CA key to protect or rotate. The CA
bundle also contains its predecessors, so a renewal causes no failed handshake.
"""

import ipaddress
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import override

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=365)

_CLOCK_SKEW = timedelta(hours=1)
_MAX_PREDECESSORS = 2
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class WebhookCertificate:
    """The three PEM documents of a `kubernetes.io/tls` Secret."""

    certificate: bytes = b""
    key: bytes = b""
    bundle: bytes = b""

    @override
    def __repr__(self) -> str:
        return "WebhookCertificate(...)"

    def is_valid_for(self, hosts: Collection[str], now: datetime) -> bool:
        """Return False if it is malformed, lacks one of `hosts`, or is past 2/3 of its lifetime."""
        try:
            certificate = x509.load_pem_x509_certificate(self.certificate)
            key = serialization.load_pem_private_key(self.key, password=None)
            anchors = x509.load_pem_x509_certificates(self.bundle)
            alternative_names = certificate.extensions.get_extension_for_class(
                x509.SubjectAlternativeName
            )
        except ValueError, TypeError, UnsupportedAlgorithm, x509.ExtensionNotFound:
            return False
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        return (
            start <= now < end - (end - start) / 3
            and key.public_key() == certificate.public_key()
            and any(anchor.subject == certificate.issuer for anchor in anchors)
            and all(_build_general_name(host) in list(alternative_names.value) for host in hosts)
        )

    def issue_successor(self, hosts: Collection[str], now: datetime) -> WebhookCertificate:
        key = ec.generate_private_key(ec.SECP256R1())
        serial = x509.random_serial_number()
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"inferlane {serial:x}")])
        names = x509.SubjectAlternativeName(map(_build_general_name, sorted(hosts)))
        certificate = (
            x509.CertificateBuilder(subject, subject, key.public_key(), serial)
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + LIFETIME)
            .add_extension(names, critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(key, hashes.SHA256())
        )
        trusted = []
        with suppress(ValueError):
            previous = x509.load_pem_x509_certificates(self.bundle)
            trusted = [entry for entry in previous if entry.not_valid_after_utc > now][
                :_MAX_PREDECESSORS
            ]
        return WebhookCertificate(
            certificate.public_bytes(_PEM),
            key.private_bytes(
                _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ),
            b"".join(entry.public_bytes(_PEM) for entry in (certificate, *trusted)),
        )


def _build_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
