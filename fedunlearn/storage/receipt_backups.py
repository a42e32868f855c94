"""Copies of a deployment's receipts outside the run directory, which reveal a restored backup."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from fedunlearn.core import atomic
from fedunlearn.core.config.schema import EngineConfig
from fedunlearn.storage.run_directory import RunDirectory


def get_receipt_backup_directory(engine: EngineConfig, directory: RunDirectory) -> Path | None:
    """Return the directory for copies of the run's receipts, or None outside a deployment."""
    if engine.name != "superlink":
        return None
    digest = sha256(f"{directory.read_manifest().key} {directory.path.resolve()}".encode())
    return Path(engine.deployment, "coordinator", "receipts", digest.hexdigest()[:16])


def back_up_receipts(
    engine: EngineConfig, directory: RunDirectory, receipts: Mapping[str, bytes]
) -> None:
    """Write copies of `receipts`, which maps file names to content, if the run is deployed."""
    if backup_directory := get_receipt_backup_directory(engine, directory):
        for name, content in receipts.items():
            atomic.write_file(backup_directory / name, content)
