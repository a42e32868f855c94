"""Salted hashes of ids. Each id has its own salt, so a salt opens one commitment and no other."""

import hmac
from hashlib import sha256
from unicodedata import normalize

SALT_LENGTH = 32  # hexadecimal digits
ANY_CLIENT = ""  # in place of a client's name, for an id that applies at every client


def normalize_id(subject_id: str) -> str:
    """Return `subject_id` in the form that commitments use."""
    return normalize("NFC", subject_id.strip())


def derive_salt(secret: bytes, client: str, subject_id: str) -> str:
    """Return the salt of `subject_id` at `client`, from the `secret` of one ledger entry."""
    message = f"{client}\n{normalize_id(subject_id)}".encode()
    return hmac.digest(secret, message, "sha256").hex()[:SALT_LENGTH]


def compute_commitment(salt: str, client: str, subject_id: str) -> str:
    """Return the SHA-256 of the three arguments, joined by line breaks."""
    return sha256(f"{salt}\n{client}\n{normalize_id(subject_id)}".encode()).hexdigest()
