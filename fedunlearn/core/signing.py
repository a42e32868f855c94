"""in-toto statements in DSSE envelopes, and the keys that sign and verify them."""

import json
import re
from collections.abc import Mapping, Sequence
from hashlib import file_digest
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from filelock import FileLock
from pydantic_core import to_json
from securesystemslib import exceptions
from securesystemslib.dsse import Envelope
from securesystemslib.signer import CryptoSigner, Key, SSlibKey

from fedunlearn.core import atomic

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
# The predicate types.
RECEIPT, TRAINING, EXPORT, COUNTERSIGNATURE = (
    f"urn:fedunlearn:{name}:v1" for name in ("receipt", "training", "export", "countersignature")
)
PEM_BLOCK = re.compile(r"(?s)-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----")

type Statement = dict[str, Any]


class SignatureError(ValueError):
    """An envelope is malformed, or none of the given keys verifies it."""


def build_statement(
    predicate_type: str, subject_name: str, subject_hash: str, predicate: Mapping[str, Any]
) -> Statement:
    """Return an in-toto statement about the artifact with the SHA-256 `subject_hash`."""
    return {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": subject_name, "digest": {"sha256": subject_hash}}],
        "predicateType": predicate_type,
        "predicate": dict(predicate),
    }


def get_subject_hash(statement: Statement) -> str:
    """Return the SHA-256 of the artifact that `statement` is about."""
    return statement["subject"][0]["digest"]["sha256"]


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, without parsing it."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def sign_statement(statement: Statement, signer: CryptoSigner) -> bytes:
    """Return the JSON of a DSSE envelope with `statement`. A non-finite number becomes null."""
    envelope = Envelope(to_json(statement, inf_nan_mode="null"), PAYLOAD_TYPE, {})
    envelope.sign(signer)
    return json.dumps(envelope.to_dict(), indent=1).encode()


def verify_envelope(content: bytes, keys: Sequence[Key]) -> tuple[Statement, str]:
    """Return the statement in the envelope `content`, and the id of the key that verifies it."""
    try:
        envelope = Envelope.from_dict(json.loads(content))
        # Several base64 texts decode to the same bytes, and the parser ignores unknown fields.
        is_canonical = envelope.to_dict() == json.loads(content)
    except AttributeError, LookupError, RecursionError, TypeError, ValueError:
        is_canonical = False
    if not is_canonical:
        raise SignatureError("was edited, or is not a DSSE envelope")
    if not envelope.signatures.keys() & {key.keyid for key in keys}:
        raise SignatureError("was signed with another key, or its signature was edited")
    try:
        (key_id,) = envelope.verify(list(keys), threshold=1)
    except exceptions.VerificationError:
        raise SignatureError("was edited after it was signed") from None
    try:
        statement = json.loads(envelope.payload)
        is_statement = (envelope.payload_type, statement["_type"]) == (PAYLOAD_TYPE, STATEMENT_TYPE)
    except LookupError, RecursionError, TypeError, ValueError:
        is_statement = False
    if not is_statement:
        raise SignatureError("contains no in-toto statement")
    return statement, key_id


def read_envelope(content: bytes) -> tuple[Statement, str]:
    """Return the statement and key id of an envelope whose hash is trusted, without verifying."""
    envelope = Envelope.from_dict(json.loads(content))
    return json.loads(envelope.payload), next(iter(envelope.signatures))


def parse_public_keys(text: str) -> list[Key]:
    """Return the public keys in the PEM blocks of `text`. Raise ValueError if there is none."""
    try:
        keys: list[Key] = [
            SSlibKey.from_crypto(serialization.load_pem_public_key(block.encode()))
            for block in PEM_BLOCK.findall(text)
        ]
    except UnsupportedAlgorithm as error:
        raise ValueError(str(error)) from error
    if not keys:
        raise ValueError("The text has no PEM block with a public key.")
    return keys


def format_public_key(signer: CryptoSigner) -> str:
    """Return the public key of `signer` as a PEM block."""
    public_key = serialization.load_pem_private_key(signer.private_bytes, None).public_key()
    return public_key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    ).decode()


def read_signer(path: Path) -> CryptoSigner:
    """Read the unencrypted PEM private key at `path`. Raise OSError or ValueError otherwise."""
    try:
        return CryptoSigner(serialization.load_pem_private_key(path.read_bytes(), None))
    except (TypeError, UnsupportedAlgorithm) as error:  # an encrypted key raises TypeError
        raise ValueError(str(error)) from error


def read_or_create_signer(path: Path, public_key_path: Path) -> CryptoSigner:
    """Read the private key at `path`. If it is missing, first write a new Ed25519 key pair."""
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock"), mode=0o600):
            if not path.exists():
                signer = CryptoSigner.generate_ed25519()
                atomic.write_file(public_key_path, format_public_key(signer).encode(), private=True)
                atomic.write_file(path, signer.private_bytes, private=True)
    return read_signer(path)
