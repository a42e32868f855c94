"""Map the arrays that a Flower app exchanges to the tensors of its model."""

import torch
from flwr.app import ArrayRecord
from torch import nn

from fedunlearn.core.errors import InputError, format_list
from fedunlearn.messages import serialization
from fedunlearn.numerics.models.weights import Weights, copy_model, get_live_state

# From each array's name, in the app's order, to its tensor's name. Tied tensors have one name.
type ArrayNames = dict[str, str]


def match_array_names(model: nn.Module, arrays: ArrayRecord) -> ArrayNames:
    """Find the tensors that `arrays` hold: those of the model or of a submodule, or a list."""
    state, tensors = model.state_dict(keep_vars=True), serialization.from_array_record(arrays)
    trainable = [name for name, tensor in state.items() if tensor.requires_grad]
    prefixes = [f"{name}." if name else "" for name, _ in model.named_modules()]

    def has_shapes(names: list[str]) -> bool:
        return len(names) == len(tensors) > 0 and all(
            name in state and tensor.squeeze().shape == state[name].squeeze().shape
            for name, tensor in zip(names, tensors.values(), strict=True)
        )

    def rank_candidate(names: list[str]) -> tuple[bool, ...]:
        pairs = zip(names, tensors.values(), strict=True)
        has_values = all(torch.equal(state[name].cpu(), tensor) for name, tensor in pairs)
        return names == list(tensors), has_values, any(name in trainable for name in names)

    by_name = [[prefix + name for name in tensors] for prefix in prefixes]
    candidates = [*filter(has_shapes, by_name)] or [*filter(has_shapes, [[*state], trainable])][:1]
    if not candidates:
        raise InputError(
            f"initial_arrays ({format_list(tensors, 4)}) match neither the model's state dict"
            f" ({format_list(state, 4)}) nor a part of it, in their names and shapes.",
            code="state-dict-mismatch",
        )
    ranks = list(map(rank_candidate, candidates))
    best = [names for names, rank in zip(candidates, ranks, strict=True) if rank == max(ranks)]
    if len(best) > 1:
        raise InputError(
            f"initial_arrays match several parts of the model: {format_list(n[0] for n in best)}."
            " Set requires_grad=False in the parts that are not exchanged.",
            code="ambiguous-arrays",
        )
    live_names = {id(tensor): name for name, tensor in get_live_state(model).items()}
    return {key: live_names[id(state[name])] for key, name in zip(tensors, best[0], strict=True)}


def convert_to_arrays(weights: Weights, names: ArrayNames) -> ArrayRecord:
    """Return the exchanged part of `weights` under the app's names."""
    return serialization.to_array_record({key: weights[name] for key, name in names.items()})


def merge_arrays(weights: Weights, arrays: ArrayRecord, names: ArrayNames) -> Weights:
    """Return `weights` with the values of `arrays`. Flower's mean of a counter is rounded."""
    merged = dict(weights)
    for key, tensor in serialization.from_array_record(arrays).items():
        if (name := names.get(key)) is not None:
            reference = weights[name]
            is_counter = tensor.is_floating_point() and not reference.is_floating_point()
            rounded = tensor.round() if is_counter else tensor
            merged[name] = rounded.to(reference.dtype).reshape(reference.shape)
    return merged


@torch.no_grad()
def build_initial_model(model: nn.Module, arrays: ArrayRecord, names: ArrayNames) -> nn.Module:
    """Return a copy of `model` with `arrays`, in which the other parameters are frozen."""
    initial_model, exchanged_names = copy_model(model).cpu(), set(names.values())
    state = get_live_state(initial_model)
    for name, tensor in merge_arrays(state, arrays, names).items():
        if name in exchanged_names:
            state[name].copy_(tensor)
        else:
            state[name].requires_grad_(False)
    return initial_model
