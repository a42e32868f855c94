"""Checkpoints in the formats of other libraries are matched to the model's state dict."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn

import fedunlearn
from fedunlearn.numerics.models.weights import copy_weights
from fedunlearn.storage.checkpoints import extract_tensors, match_state_dict, read_checkpoint
from tests import models
from tests.federations import make_blobs


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def convert_to_arrays(state):
    return {name: tensor.numpy() for name, tensor in state.items()}


FILE_FORMATS = {
    "lightning": lambda state: {
        "epoch": 1,
        "state_dict": add_prefix("net.", state) | {"loss.w": torch.ones(4)},
    },
    "opacus": lambda state: {
        "module_state_dict": add_prefix("_module.", state),
        "history": [(1.0, 0.1, 9)],
    },
    "compiled and parallel": lambda state: add_prefix("_orig_mod.module.", state),
    "compiled in parts": lambda state: {k.replace(".", "._orig_mod."): t for k, t in state.items()},
}
IN_MEMORY_FORMATS = {
    "arrays": convert_to_arrays,
    "list": lambda state: list(convert_to_arrays(state).values()),
    "record": ArrayRecord,
    "numbered record": lambda state: ArrayRecord(list(convert_to_arrays(state).values())),
}


@pytest.mark.parametrize(
    "build_model", [models.build_batch_norm_mlp, models.build_tied_and_frozen_mlp]
)
@pytest.mark.parametrize("checkpoint_format", [*FILE_FORMATS, *IN_MEMORY_FORMATS])
def test_each_checkpoint_format_yields_the_model_weights(build_model, checkpoint_format, tmp_path):
    model = build_model()
    content = (FILE_FORMATS | IN_MEMORY_FORMATS)[checkpoint_format](model.state_dict())
    states = [extract_tensors(content, "weights")]
    if checkpoint_format in FILE_FORMATS:
        torch.save(content, tmp_path / "a.ckpt")
        states.append(read_checkpoint(tmp_path / "a.ckpt"))
    for state in states:
        torch.testing.assert_close(
            match_state_dict(build_model(), state, ""), copy_weights(model), rtol=0, atol=0
        )


def test_numbered_arrays_are_ordered_numerically(tmp_path):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(7)))
    np.savez(tmp_path / "a.npz", *convert_to_arrays(model.state_dict()).values())
    state = read_checkpoint(tmp_path / "a.npz")
    torch.testing.assert_close(match_state_dict(model, state, ""), copy_weights(model))
    with pytest.raises(fedunlearn.InputError, match=r"14 .* 12.*\[array-count-mismatch\]"):
        match_state_dict(model[:6], state, "weights")


def test_pickled_arrays_and_ambiguous_checkpoints_are_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", np.array([{}], object))
    with pytest.raises(fedunlearn.InputError, match="pickled-objects"):
        read_checkpoint(tmp_path / "a.npz")
    state = (model := models.build_mlp()).state_dict()
    with pytest.raises(fedunlearn.InputError, match=r"net\.\*, ema\.\*.*\[ambiguous-checkpoint\]"):
        match_state_dict(model, add_prefix("net.", state) | add_prefix("ema.", state), "weights")


@pytest.mark.parametrize("checkpoint_format", [FILE_FORMATS["lightning"], convert_to_arrays])
@pytest.mark.integration
def test_run_adopts_in_memory_checkpoint(checkpoint_format):
    clients = {"a": make_blobs(200, 0)}
    source, adopted = (fedunlearn.Run(models.build_mlp(), clients) for _ in range(2))
    source.train(rounds=8)
    adopted.adopt(checkpoint_format(source.model.state_dict()))
    torch.testing.assert_close(adopted.model.state_dict(), source.model.state_dict())
