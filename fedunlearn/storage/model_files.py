"""The weights in a run directory, as safetensors files."""

import json
from os import PathLike

import torch
from safetensors.torch import load, save
from torch import nn

from fedunlearn.core.errors import InputError
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.encoding import STATISTICS
from fedunlearn.numerics.models.weights import Weights, copy_to_cpu, get_live_state, load_weights
from fedunlearn.storage.run_directory import MODEL, RunDirectory


def read_weights(run_directory: RunDirectory, name: str, model: nn.Module) -> Weights:
    """Read and verify the weights file `name`, and return its tensors in the dtypes of `model`."""
    stored = deserialize_weights(run_directory.read_verified_file(name))
    expected_shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    if {key: tensor.shape for key, tensor in stored.items()} != expected_shapes:
        raise InputError(
            "The model's code has changed: its tensor names or shapes differ from those in"
            f" {run_directory.path / name}.",
            code="model-code-changed",
        )
    return {key: stored[key].to(tensor.dtype) for key, tensor in get_live_state(model).items()}


def serialize_weights(model: nn.Module, weights: Weights) -> bytes:
    """Serialize `weights` as a plain state dict of `model`, with every name of a tied tensor.

    A table's statistics are not part of the user's module, so they go into the file's metadata.
    """
    load_weights(model, weights)
    state = copy_to_cpu(model.state_dict())
    table = {name: state.pop(name).tolist() for name in STATISTICS if name in state}
    return save(state, {"table": json.dumps(table)} if table else None)


def deserialize_weights(content: bytes) -> Weights:
    """Return the tensors and table statistics in the output of `serialize_weights`."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    table = json.loads(header.get("__metadata__", {}).get("table", "{}"))
    return load(content) | {name: torch.tensor(values) for name, values in table.items()}


def load_model(run: str | PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Load the current model of the run directory `run`, on the CPU and in eval mode.

    If the run's model was passed as an object, pass such a `model` again. It is not modified.
    """
    return restore_model(run, model, master_weights=False)


def restore_model(
    run: str | PathLike[str], model: nn.Module | None, *, master_weights: bool
) -> nn.Module:
    """Build a run's model with its current weights. For `master_weights`, see `build_model`."""
    run_directory = RunDirectory(run)
    manifest = run_directory.read_manifest()
    if MODEL not in manifest.hashes:
        raise InputError(
            f"Training in {run} has not finished. Run: fedunlearn train dir={run}",
            code="training-unfinished",
        )
    model = build_model(manifest.model, model, adapted=False, master_weights=master_weights)
    load_weights(model, read_weights(run_directory, MODEL, model))
    return model.eval()
