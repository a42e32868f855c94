"""Malicious unlearning (Hu et al., 2024): inputs moved just across a decision boundary."""

import torch
from torch import Tensor, nn

from fedunlearn.numerics.models.batching import BatchTransform, use_eval_mode_with_grad

MAX_STEP_COUNT = 30
BISECTION_COUNT = 12
OVERSHOOT = 1.05


def push_across_boundary(
    model: nn.Module, transform: BatchTransform, x: Tensor, target: int
) -> Tensor:
    """Return `x`, perturbed until the model predicts `target` by a minimal margin.

    A sample that does not cross the boundary within `MAX_STEP_COUNT` steps is returned unchanged.
    """

    def compute_margins(inputs: Tensor) -> Tensor:
        logits = model(transform(inputs)).cpu()
        return logits[:, target] - logits.index_fill(1, torch.tensor(target), -torch.inf).amax(1)

    def broadcast_to_inputs(values: Tensor) -> Tensor:
        return values.view(-1, *[1] * (x.ndim - 1))

    with use_eval_mode_with_grad(model):
        perturbed = x.clone()
        for _ in range(MAX_STEP_COUNT):  # DeepFool: step to the zero of the linearized margin
            margins = compute_margins(perturbed.requires_grad_())
            if (margins > 0).all():
                break
            (gradient,) = torch.autograd.grad(margins.sum(), perturbed)
            shortfall = (1e-2 - margins.detach()) * (margins <= 0)
            step_sizes = shortfall / gradient.flatten(1).square().sum(1).clamp(1e-12)
            perturbed = perturbed.detach() + OVERSHOOT * broadcast_to_inputs(step_sizes) * gradient
        with torch.no_grad():
            uncrossed, perturbed = (
                x,
                torch.where(broadcast_to_inputs(compute_margins(perturbed) > 0), perturbed, x),
            )
            for _ in range(BISECTION_COUNT):
                midpoint = (uncrossed + perturbed) / 2
                is_crossed = broadcast_to_inputs(compute_margins(midpoint) > 0)
                uncrossed, perturbed = (
                    torch.where(is_crossed, uncrossed, midpoint),
                    torch.where(is_crossed, midpoint, perturbed),
                )
    return perturbed
