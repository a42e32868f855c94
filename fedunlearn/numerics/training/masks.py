"""Information scores, and the masks that select parameters by them."""

import math

import numpy as np
import torch
from torch import Tensor

from fedunlearn.numerics.models.weights import Weights

Mask = dict[str, Tensor]


def compute_information_scores(forget: Weights, retain: Weights) -> Weights:
    """Return `0.5 * (Hf / (Hf + Hr))**2` for each entry, or 0 where `Hf + Hr` is 0.

    `forget` and `retain` are the summed Hessian diagonals `Hf` and `Hr`. Negative curvature, which
    only a true Hessian has, is treated as 0.
    """
    scores = {}
    for name, diagonal in forget.items():
        forget_curvature = diagonal.double().clamp(min=0)
        total_curvature = (
            forget_curvature + retain[name].clamp(min=0) if retain else forget_curvature
        )
        scores[name] = torch.where(
            total_curvature > 0, 0.5 * (forget_curvature / total_curvature) ** 2, 0.0
        )
    return scores


def select_top_entries(scores: Weights, alpha: float, by: str = "count") -> Mask:
    """Return a mask of each tensor's highest scores.

    `alpha` is a fraction of the entries if `by="count"`, or of the score total if `by="mass"`. The
    count is rounded up, a tie goes to the lower index, and a score of 0 is never selected.
    """
    return {name: _select_in_tensor(score, alpha, by) for name, score in scores.items()}


def _select_in_tensor(score: Tensor, alpha: float, by: str) -> Tensor:
    values = score.flatten().numpy()
    if by == "count" or alpha == 1:
        selected_count = math.ceil(round(alpha * values.size, 6))  # 0.07 * 100 must not become 8
    else:
        cumulative_scores = np.cumsum(np.sort(values)[::-1])
        selected_count = int(np.searchsorted(cumulative_scores, alpha * values.sum())) + 1
    selected_count = min(selected_count, int(np.count_nonzero(values > 0)))
    if selected_count == 0:
        return torch.zeros_like(score, dtype=torch.bool)
    threshold = np.partition(values, -selected_count)[-selected_count]
    is_selected = values > threshold
    is_selected[
        np.flatnonzero(values == threshold)[: selected_count - np.count_nonzero(is_selected)]
    ] = True
    return torch.from_numpy(is_selected).reshape(score.shape)


def reset_masked_entries(weights: Weights, mask: Mask, initial_weights: Weights) -> Weights:
    """Return `weights` with the masked entries replaced by those of `initial_weights`."""
    return weights | {
        name: torch.where(mask[name], initial_weights[name], weights[name]) for name in mask
    }


def gather_masked_entries(weights: Weights, mask: Mask) -> Weights:
    """Return the masked entries of each tensor in `mask`, flattened in row-major order."""
    return {name: torch.masked_select(weights[name], selected) for name, selected in mask.items()}


def scatter_masked_entries(weights: Weights, mask: Mask, values: Weights) -> Weights:
    """Return `weights` with `values` written to the masked entries.

    This inverts `gather_masked_entries`. A value without a mask replaces its whole tensor.
    """
    return weights | {
        name: weights[name].masked_scatter(mask[name], value) if name in mask else value
        for name, value in values.items()
    }


def pack_mask(mask: Mask) -> Weights:
    """Return the mask as uint8 tensors, with eight entries in each byte."""
    return {name: torch.from_numpy(np.packbits(bits.numpy())) for name, bits in mask.items()}


def unpack_mask(packed: Weights, reference_tensors: Weights) -> Mask:
    """Invert `pack_mask`, taking the shapes from `reference_tensors`."""
    mask = {}
    for name, packed_bits in packed.items():
        shape = reference_tensors[name].shape
        bits = np.unpackbits(packed_bits.numpy(), count=shape.numel())
        mask[name] = torch.from_numpy(bits).bool().reshape(shape)
    return mask
