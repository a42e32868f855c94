"""The cross-entropy's Hessian in the logits, `diag(p) - p pᵀ`: its trace and its factors."""

from collections.abc import Iterator

import torch
from torch import Tensor


def _compute_tail_probabilities(sorted_probabilities: Tensor) -> Tensor:
    """Return, for each class, the total probability of less likely ones, without cancellation."""
    following = torch.nn.functional.pad(sorted_probabilities[:, 1:], (0, 1))
    return following.flip(1).cumsum(1).flip(1)


def compute_traces(logits: Tensor) -> Tensor:
    """Return the trace `1 - |p|²` for (samples, classes) logits, accurately even if saturated."""
    p = logits.double().softmax(1).sort(1, descending=True).values
    return 2 * (p * _compute_tail_probabilities(p)).sum(1)


def iterate_columns(
    logits: Tensor, column_count: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield up to `column_count` tensors `v` of (samples, classes): `E[Σ v vᵀ] = diag(p) - p pᵀ`.

    They are the columns of the Cholesky factor, with classes in order of probability, so the first
    ones contain most of the curvature. The last column sums all remaining ones, with random signs.
    The matrix has rank `classes - 1`, so that many columns are exact.
    """
    p, order = logits.double().softmax(1).sort(dim=1, descending=True, stable=True)
    tails = _compute_tail_probabilities(p)
    root = torch.where(tails > 0, (p / (p + tails) / tails.clamp(min=1e-300)).sqrt(), 0.0)
    rank = p.shape[1] - 1
    for index in range(min(column_count, rank)):
        coefficients = torch.zeros_like(p)
        if index == column_count - 1 < rank - 1:
            signs = torch.randint(2, p[:, index:].shape, generator=generator) * 2 - 1
            coefficients[:, index:] = signs.to(p)
        else:
            coefficients[:, index] = 1
        coefficients *= root
        preceding_sums = torch.nn.functional.pad(coefficients.cumsum(1)[:, :-1], (1, 0))
        yield torch.empty_like(p).scatter_(1, order, coefficients * tails - p * preceding_sums)
