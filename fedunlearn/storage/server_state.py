"""The server optimizer's moments. They derive from clients' data, so a request deletes them."""

from safetensors.torch import load_file, save

from fedunlearn.core import atomic
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.storage.run_directory import DERIVED, RunDirectory

FILE_PREFIX = "server-state-"


def _get_file_name(model_hash: str) -> str:
    return f"{FILE_PREFIX}{model_hash[:32]}.safetensors"


def write_server_state(run_directory: RunDirectory, model_hash: str, state: Weights) -> list[str]:
    """Write the state for the model with `model_hash`, before that model is committed.

    Return the paths of the older state files, which that commit must remove.
    """
    name = _get_file_name(model_hash)
    if state:
        atomic.write_file(run_directory.derived / name, save(state))
    return [path for path in list_server_state_files(run_directory) if path != f"{DERIVED}/{name}"]


def read_server_state(run_directory: RunDirectory) -> Weights:
    """Read the state for the run's latest weights, or return an empty dict if it has none."""
    manifest = run_directory.read_manifest()
    path = run_directory.derived / _get_file_name(manifest.hashes[manifest.current_weights_file])
    return load_file(path) if path.exists() else {}


def list_server_state_files(run_directory: RunDirectory) -> list[str]:
    """Return the paths of all state files, relative to the run directory."""
    return [f"{DERIVED}/{path.name}" for path in run_directory.derived.glob(f"{FILE_PREFIX}*")]
