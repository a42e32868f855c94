"""Each client's curvature at one model, so that it can be forgotten while it is unavailable.

A snapshot's directory is named by the hashes of its model and of the ledger, so that it cannot be
mistaken for the snapshot of a later model.
"""

from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save

from fedunlearn.core import atomic
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.storage.run_directory import DERIVED, SNAPSHOT, IntegrityError, RunDirectory


def compute_snapshot_id(model_hash: str, ledger_head: str) -> str:
    """Return the directory name of the snapshot for this model and ledger."""
    return SNAPSHOT + sha256((model_hash + ledger_head).encode()).hexdigest()[:16]


def get_current_snapshot_id(run_directory: RunDirectory) -> str:
    """Return the snapshot id for the run's latest weights."""
    manifest = run_directory.read_manifest()
    return compute_snapshot_id(manifest.hashes[manifest.current_weights_file], manifest.ledger_head)


def write_snapshot(
    run_directory: RunDirectory, snapshot_id: str, client: str, diagonal: Weights
) -> None:
    """Write the curvature `diagonal` of `client` into a snapshot."""
    atomic.write_file(_get_snapshot_path(run_directory, snapshot_id, client), save(diagonal))


def list_snapshot_clients(run_directory: RunDirectory, clients: Iterable[str]) -> list[str]:
    """Return those of `clients` whose curvature is in the current snapshot."""
    snapshot_id = get_current_snapshot_id(run_directory)
    return [
        name for name in clients if _get_snapshot_path(run_directory, snapshot_id, name).exists()
    ]


def read_snapshot(run_directory: RunDirectory, client: str) -> Weights:
    """Read the curvature diagonal of `client` from the current snapshot."""
    path = _get_snapshot_path(run_directory, get_current_snapshot_id(run_directory), client)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise IntegrityError(
            f"{path} is damaged. Use method=retrain.", code="damaged-snapshot"
        ) from error


def list_stale_snapshots(run_directory: RunDirectory, snapshot_id: str) -> list[str]:
    """Return the relative paths of all snapshots other than `snapshot_id`."""
    return [
        name
        for name in run_directory.list_superseded_files(snapshot_id)
        if name.startswith(f"{DERIVED}/{SNAPSHOT}")
    ]


def _get_snapshot_path(run_directory: RunDirectory, snapshot_id: str, client: str) -> Path:
    client_hash = sha256(client.encode()).hexdigest()[:16]
    return run_directory.derived / snapshot_id / f"{client_hash}.safetensors"
