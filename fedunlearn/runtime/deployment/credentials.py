"""Certificates and keys, and files that only their owner can read."""

import ipaddress
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

VALIDITY_PERIOD = timedelta(days=5 * 365)
PEM = serialization.Encoding.PEM


def write_private_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Create a file that has `mode` from the start. An existing file is never overwritten."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)


def generate_node_key() -> tuple[bytes, str]:
    """Generate a node's key pair: the private key in OpenSSH format, and the public key as PEM."""
    key = ec.generate_private_key(ec.SECP384R1())
    private_key = key.private_bytes(
        PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    public_key = key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return private_key, public_key.decode()


def generate_certificates(host: str) -> tuple[bytes, bytes, bytes]:
    """Generate a CA certificate, a server certificate for `host` and loopback, and its key.

    The CA's private key is discarded, so that it cannot sign another certificate.
    """
    ca_key, server_key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    issuer, now = _build_common_name("fedunlearn deployment"), datetime.now(UTC)

    def sign_certificate(
        name: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        builder = (
            x509.CertificateBuilder(issuer, name, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + VALIDITY_PERIOD)
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(ca_key, hashes.SHA384()).public_bytes(PEM)

    ca_key_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    alternative_names = x509.SubjectAlternativeName(
        map(_build_alternative_name, dict.fromkeys([host, "127.0.0.1"]))
    )
    server_key_usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return (
        sign_certificate(issuer, ca_key, x509.BasicConstraints(True, 0), ca_key_usage),
        sign_certificate(
            _build_common_name("SuperLink"),
            server_key,
            x509.BasicConstraints(False, None),
            alternative_names,
            server_key_usage,
        ),
        server_key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    )


def _build_common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _build_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
