"""The derivatives of a weighted loss in the model's outputs, and tools for Hessian roots."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class LossDerivatives:
    """A weighted sum of losses, with its derivatives in outputs of the shape (rows, outputs).

    Attributes:
        apply_hessian: Multiplies the Hessian by directions of the shape (rows, outputs, count).
        couples_rows: Whether the Hessian has entries between different rows.
    """

    loss: Tensor
    gradient: Tensor
    apply_hessian: Callable[[Tensor], Tensor]
    couples_rows: bool = False


@torch.enable_grad()
def differentiate_row_losses(
    compute_losses: Callable[[Tensor], Tensor], outputs: Tensor, row_weights: Tensor
) -> LossDerivatives:
    """Differentiate `compute_losses(outputs) @ row_weights`. No loss may depend on other rows."""
    outputs = outputs.detach().requires_grad_()
    loss = compute_losses(outputs) @ row_weights
    (gradient,) = torch.autograd.grad(loss, outputs, create_graph=True)
    row_count, output_count = outputs.shape

    @torch.enable_grad()
    def apply_each(directions: Tensor) -> Tensor:
        # The direction is a factor, because `grad_outputs` makes PyTorch import SymPy.
        products = [
            torch.autograd.grad((gradient * direction).sum(), outputs, retain_graph=True)[0]
            for direction in directions.unbind(2)
        ]
        return torch.stack(products, 2)

    @cache
    def compute_blocks() -> Tensor:
        return apply_each(torch.eye(output_count).to(outputs).expand(row_count, -1, -1))

    def apply_hessian(directions: Tensor) -> Tensor:
        if directions.shape[2] <= output_count:
            return apply_each(directions)
        return torch.einsum("rij,rjk->rik", compute_blocks(), directions)

    return LossDerivatives(loss.detach(), gradient.detach(), apply_hessian)


def build_softmax_root(
    logits: Tensor, class_axis: int, position_weights: Tensor
) -> Callable[[Tensor], Tensor]:
    """Return the Hessian root of a weighted sum of cross-entropies, one at each position."""
    probabilities = logits.softmax(class_axis)
    sqrt_probabilities = probabilities.sqrt()
    sqrt_weights = position_weights.to(probabilities.dtype).sqrt().unsqueeze(class_axis)

    def apply_root(vector: Tensor) -> Tensor:
        scaled = sqrt_probabilities * vector
        total = scaled.sum(class_axis, keepdim=True)
        return scaled.addcmul_(probabilities, total, value=-1).mul_(sqrt_weights)

    return apply_root


def draw_signs(outputs: Tensor, generator: torch.Generator) -> Tensor:
    """Return uncorrelated ±1 in the shape of `outputs`.

    A product of one draw for each axis is cheaper than a draw for each entry.
    """
    signs = outputs.new_ones(len(outputs), *[1] * (outputs.ndim - 1))
    for axis in range(1, outputs.ndim):
        shape = [size if index in (0, axis) else 1 for index, size in enumerate(outputs.shape)]
        signs = signs * (torch.randint(2, shape, generator=generator) * 2 - 1).to(signs)
    return signs
