"""The private key that signs a run's receipts. It is never stored in the run directory."""

import os
from pathlib import Path

from platformdirs import user_config_path
from securesystemslib.signer import CryptoSigner

from fedunlearn.core.errors import InputError
from fedunlearn.core.notes import Notes
from fedunlearn.core.signing import read_or_create_signer, read_signer

HOME_VARIABLE = "FEDUNLEARN_HOME"
PRIVATE_KEY_FILE = "receipt-key.pem"


def get_default_key_path() -> Path:
    """Return the path of the user's key, which signs unless `signing_key` names another."""
    home = os.environ.get(HOME_VARIABLE) or user_config_path("fedunlearn")
    return Path(home, PRIVATE_KEY_FILE).expanduser()


def validate_key_setting(setting: str, run_path: Path) -> Path:
    """Return the absolute path in `signing_key`. Raise InputError unless it is a usable key."""
    path = Path(setting).expanduser().resolve()
    if path.is_relative_to(run_path.resolve()):
        raise InputError(
            f"signing_key={setting} is inside the run directory, so whoever gets a copy of the run"
            " could sign receipts. Move it elsewhere.",
            code="signing-key-in-run",
        )
    try:
        read_signer(path)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no unencrypted PEM key"
        raise InputError(
            f"signing_key={setting} cannot be used: {cause}. Name an Ed25519, ECDSA or RSA private"
            " key. If the key is lost, leave the setting out, and another key signs.",
            code="invalid-signing-key",
        ) from None
    return path


def load_signer(key_path: str | None, notes: Notes) -> CryptoSigner:
    """Return the key at `key_path`, or else the user's key, or else a single-use key.

    It never fails, since a lost key must not block a request. `notes` gets each fallback's cause.
    """
    if key_path:
        try:
            return read_signer(Path(key_path))
        except OSError, ValueError:
            notes.add(f"The run's signing key {key_path} is missing or damaged.")
    path = get_default_key_path()
    try:
        return read_or_create_signer(path, path.with_suffix(".pub"))
    except OSError, ValueError:
        notes.add(
            f"The signing key {path} cannot be read or created, so a single-use key has signed."
            f" Restore or delete that file, or set {HOME_VARIABLE} or signing_key."
        )
        return CryptoSigner.generate_ed25519()
