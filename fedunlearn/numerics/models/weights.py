"""A model's state as named tensors, in which a tied tensor appears once."""

import copy
from hashlib import sha256

import torch
from torch import Tensor, nn

from fedunlearn.numerics.models.norms import find_frozen_norms

Weights = dict[str, Tensor]
MAX_FLOAT16_MAGNITUDE = 2.0**10  # leaves a round of training far from an overflow
SUM_CHUNK_SIZE = 2**15  # values for each thread


def get_live_state(model: nn.Module) -> Weights:
    """Return the model's parameters and persistent buffers, without copying them."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def get_trainable_parameters(model: nn.Module) -> Weights:
    """Return the parameters that require gradients, by name."""
    return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def get_mutable_buffers(model: nn.Module) -> Weights:
    """Return the buffers that training may change: all but those of frozen norm layers."""
    if next(model.buffers(), None) is None:
        return {}
    frozen_ids = {
        id(tensor) for norm in find_frozen_norms(model).values() for tensor in norm.buffers()
    }
    return {
        name: tensor
        for name, tensor in get_live_state(model).items()
        if not isinstance(tensor, nn.Parameter) and id(tensor) not in frozen_ids
    }


def select_frozen_weights(model: nn.Module, weights: Weights) -> Weights:
    """Return the entries of `weights` that training never changes."""
    mutable_names = get_trainable_parameters(model).keys() | get_mutable_buffers(model).keys()
    return {name: tensor for name, tensor in weights.items() if name not in mutable_names}


def drop_unchanged_weights(weights: Weights, reference: Weights) -> Weights:
    """Return the entries of `weights` that differ from, or are missing in, `reference`."""
    return {
        name: tensor
        for name, tensor in weights.items()
        if name not in reference
        or not (tensor is reference[name] or torch.equal(tensor, reference[name]))
    }


def hash_weights(weights: Weights) -> str:
    """Return the SHA-256 hex digest of the tensors' names, dtypes, shapes and bytes."""
    digest = sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def copy_to_cpu(tensors: Weights) -> Weights:
    """Return detached, contiguous CPU copies of `tensors`."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def copy_weights(model: nn.Module) -> Weights:
    """Return CPU copies of the model's parameters and persistent buffers."""
    return copy_to_cpu(get_live_state(model))


@torch.no_grad()
def load_weights(model: nn.Module, weights: Weights) -> None:
    """Copy `weights` into the model's parameters and persistent buffers."""
    for name, tensor in get_live_state(model).items():
        tensor.copy_(weights[name])


class WeightedSum:
    """A running sum in float64, whose memory does not grow with the number of terms."""

    def __init__(self) -> None:
        self.total: Weights = {}

    def add(self, tensors: Weights, weight: float = 1.0) -> None:
        """Add `weight * tensors` to the total. Integer tensors take the maximum instead."""
        for name, tensor in tensors.items():
            if not tensor.is_floating_point():
                # Counters such as `num_batches_tracked` have no meaningful mean.
                self.total[name] = torch.maximum(self.total.get(name, tensor), tensor)
            elif name in self.total:
                _add_in_chunks(self.total[name], tensor, weight)
            else:
                self.total[name] = tensor.to(torch.float64, copy=True).mul_(weight)


def _add_in_chunks(total: Tensor, tensor: Tensor, weight: float) -> None:
    """Add `weight * tensor` to `total`, in chunks whose float64 copies fit in a CPU's cache."""
    chunk_size = SUM_CHUNK_SIZE * torch.get_num_threads()
    if not tensor.is_cpu or tensor.numel() <= chunk_size:
        total.add_(tensor, alpha=weight)
        return
    row_count = max(1, chunk_size * len(tensor) // tensor.numel())
    for total_rows, rows in zip(total.split(row_count), tensor.split(row_count), strict=True):
        total_rows.add_(rows, alpha=weight)


def copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy of `model`, even if pruning or `weight_norm` left non-leaf tensors."""
    non_leaf_copies = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, non_leaf_copies)


def compress_matrices(weights: Weights) -> Weights:
    """Return as float16 those float32 matrices and kernels of `weights` that cannot overflow it."""
    return {
        name: tensor.half()
        for name, tensor in weights.items()
        if tensor.ndim > 1
        and tensor.dtype == torch.float32
        and tensor.abs().max() < MAX_FLOAT16_MAGNITUDE
    }
