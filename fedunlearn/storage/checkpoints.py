"""Read weights that other tools saved, and match them to a model. Nothing is unpickled."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from safetensors.torch import load_file
from torch import Tensor, nn

from fedunlearn.core.errors import InputError, format_list
from fedunlearn.numerics.models.weights import Weights, get_live_state

WRAPPER_NAMES = ("module", "_orig_mod", "_module")  # of DataParallel, torch.compile and Opacus
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "module_state_dict", "model")


def read_checkpoint(path: Path) -> Weights:
    """Read the tensors in a safetensors, NumPy or PyTorch file, without running code from it."""
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.", code="file-not-found")
    try:
        if path.suffix.lower() == ".safetensors":
            content = load_file(path)
        elif path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                content = dict(arrays)
        else:
            content = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # each format raises different errors for an invalid file
        raise InputError(
            f"{path} is damaged, or contains Python objects, which are never unpickled."
            " Save it with torch.save(model.state_dict(), ...), or numpy.savez(file, *arrays).",
            code="pickled-objects",
        ) from error
    return extract_tensors(content, str(path))


def extract_tensors(content: Any, source_name: str) -> Weights:
    """Copy the tensors out of a state dict, a checkpoint that contains one, or an array list."""
    if isinstance(content, ArrayRecord):
        content = {name: array.numpy() for name, array in content.items()}
    if isinstance(content, list | tuple):
        content = {str(index): value for index, value in enumerate(content)}
    for key in CHECKPOINT_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            return extract_tensors(content[key], source_name)
    if not (
        isinstance(content, Mapping) and content and all(map(_is_numeric_array, content.values()))
    ):
        raise InputError(
            f"{source_name} is not a state dict of tensors by name, or a list of arrays.",
            code="not-a-state-dict",
        )
    return {
        str(name): value.detach().to("cpu", copy=True)
        if isinstance(value, Tensor)
        else torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
        for name, value in content.items()
    }


def match_state_dict(model: nn.Module, state: Weights, setting: str) -> Weights:
    """Return `state` with the names and dtypes of `model`, or raise one error for all mismatches.

    `setting` names the source of `state` in error messages.
    """
    model_state, live_state = model.state_dict(keep_vars=True), get_live_state(model)
    state = _rename_tensors(state, list(model_state), setting)
    # A file may store a tied tensor under any one of its names.
    by_identity = {id(tensor): state[name] for name, tensor in model_state.items() if name in state}
    matched = {}
    for name, expected in live_state.items():
        if (tensor := by_identity.get(id(expected))) is not None:
            # Flower's older clients send a scalar counter as an array of one element.
            is_scalar = tensor.numel() == 1 and not expected.ndim
            matched[name] = tensor.reshape(()) if is_scalar else tensor
    names_by_problem = {
        "lacks": [name for name in live_state if name not in matched],
        "has the unknown tensors": [name for name in state if name not in model_state],
        "has another shape in": [
            name for name, tensor in matched.items() if tensor.shape != live_state[name].shape
        ],
        "has NaN in": [name for name, tensor in matched.items() if tensor.isnan().any()],
    }
    if description := "; ".join(
        f"it {problem} {format_list(names, 4)}"
        for problem, names in names_by_problem.items()
        if names
    ):
        raise InputError(
            f"{setting} does not match the model: {description}.", code="state-dict-mismatch"
        )
    return {
        name: tensor.to(live_state[name].dtype).contiguous() for name, tensor in matched.items()
    }


def _is_numeric_array(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor)


def _rename_tensors(state: Weights, model_names: list[str], setting: str) -> Weights:
    """Return `state` under `model_names`, matched by position or without wrappers and a prefix."""
    if state.keys() <= set(model_names):
        return state
    by_index = {name.removeprefix("arr_"): tensor for name, tensor in state.items()}
    if by_index.keys() == set(map(str, range(len(state)))):  # Flower's list, in the model's order
        if len(state) != len(model_names):
            raise InputError(
                f"{setting} has {len(state)} arrays, and the model's state dict"
                f" {len(model_names)}.",
                code="array-count-mismatch",
            )
        return {name: by_index[str(index)] for index, name in enumerate(model_names)}
    full_names = {_strip_wrappers(name): name for name in model_names}
    state = {_strip_wrappers(name): tensor for name, tensor in state.items()}
    prefix = _find_model_prefix(list(state), set(full_names), setting)
    submodule_state = {
        name.removeprefix(prefix): tensor
        for name, tensor in state.items()
        if name.startswith(prefix)
    }
    return {full_names.get(name, name): tensor for name, tensor in submodule_state.items()}


def _strip_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def _find_model_prefix(saved_names: list[str], model_names: set[str], setting: str) -> str:
    """Return the prefix of `saved_names` under which the most `model_names` occur.

    Lightning saves a network under its attribute's name, beside others such as a loss's weights.
    """
    match_counts = Counter({"": 0})
    for name in saved_names:
        offsets = (0, *(index + 1 for index, character in enumerate(name) if character == "."))
        match_counts.update(name[:offset] for offset in offsets if name[offset:] in model_names)
    max_count = max(match_counts.values())
    prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
    if len(prefixes) > 1:
        patterns = format_list(f"{prefix}*" for prefix in prefixes)
        raise InputError(
            f"{setting} contains several matching models: {patterns}."
            " Save the one to adopt in a separate file.",
            code="ambiguous-checkpoint",
        )
    return prefixes[0]
