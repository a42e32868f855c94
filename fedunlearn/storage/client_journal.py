"""A client's durable journal: its private key, its masked sums and its privacy budget."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedunlearn.core import atomic
from fedunlearn.core.errors import QueryDeclinedError

SCHEMA = """
CREATE TABLE IF NOT EXISTS identity (key BLOB);
CREATE TABLE IF NOT EXISTS sums (nonce TEXT PRIMARY KEY, task BLOB, setting BLOB, context BLOB);
CREATE INDEX IF NOT EXISTS tasks ON sums (task);
CREATE TABLE IF NOT EXISTS plans (run TEXT PRIMARY KEY, n INT, rate REAL, noise REAL, steps INT);
CREATE TABLE IF NOT EXISTS spent (run TEXT, noise REAL, rate REAL, steps INT);
"""


@contextmanager
def open_transaction(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a transaction on the journal at `path`. It excludes other writers, and commits last."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    try:
        with closing(sqlite3.connect(path, timeout=60)) as journal, journal:
            journal.executescript(f"BEGIN IMMEDIATE;{SCHEMA}")
            yield journal
    except sqlite3.DatabaseError as error:
        raise QueryDeclinedError(
            f"Its state file {path.name} cannot be used: {error}.", code="damaged-client-state"
        ) from error


def load_private_key(path: Path) -> X25519PrivateKey:
    """Return the key in the journal at `path`, and generate it on first use.

    The public key is then written beside the journal, for operators to exchange.
    """
    with open_transaction(path) as journal:
        if stored := journal.execute("SELECT key FROM identity").fetchone():
            return X25519PrivateKey.from_private_bytes(stored[0])
        key = X25519PrivateKey.generate()
        journal.execute("INSERT INTO identity VALUES (?)", [key.private_bytes_raw()])
        atomic.write_file(path.with_suffix(".pub"), f"{get_public_key(key)}\n".encode())
        return key


def get_public_key(private_key: X25519PrivateKey) -> str:
    """Return the public key of `private_key` in hexadecimal."""
    return private_key.public_key().public_bytes_raw().hex()
