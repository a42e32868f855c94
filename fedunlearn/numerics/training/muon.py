"""Muon (Jordan et al., 2024): momentum SGD whose matrix updates are orthogonalized."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 3
# The root mean square of an Adam step, as a fraction of `lr`, for biases and norm parameters.
VECTOR_STEP_FRACTION = 0.3
MIN_EMBEDDING_STEP_FRACTION = 0.1
MAX_BLOCK_SIZE = 128
SECOND_MOMENT_DECAY, EPSILON = 0.99, 1e-8
MATRIX_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its leading singular values moved to about 1. Leading axes are a batch.

    If both sides exceed `MAX_BLOCK_SIZE`, the shorter one is split into blocks, each of which is
    orthogonalized alone. The cost is then linear in the number of entries.
    """
    *_, row_count, column_count = matrix.shape
    if row_count > column_count:
        return orthogonalize_matrix(matrix.mT).mT
    block_count = math.ceil(row_count / MAX_BLOCK_SIZE)
    padding = -row_count % block_count
    padded = F.pad(matrix, (0, 0, 0, padding)) if padding else matrix
    blocks = padded.reshape(-1, padded.shape[-2] // block_count, column_count)
    return _iterate_newton_schulz(blocks).view(padded.shape)[..., :row_count, :]


def _iterate_newton_schulz(matrices: Tensor) -> Tensor:
    """Apply the steps `X ← (a + b G + c G²) X`, with `G = X Xᵀ`, to each wide matrix `X`.

    All steps are computed on `G`, so only two products involve the larger dimension.
    """
    tiny = torch.finfo(matrices.dtype).tiny
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=tiny)
    gram = matrices @ matrices.mT
    # It bounds the largest eigenvalue.
    squared_scale = torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=EPSILON)
    gram /= squared_scale
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    product = None
    for step_number in range(1, NEWTON_SCHULZ_STEPS + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=linear, alpha=quadratic)
        factor.diagonal(dim1=1, dim2=2).add_(constant)
        product = factor if product is None else factor @ product
        if step_number < NEWTON_SCHULZ_STEPS:
            gram = factor @ gram @ factor
    return (product / squared_scale.sqrt()) @ matrices


class Muon:
    """Muon for hidden matrices and convolutions, and Adam for all other trainable parameters.

    One `lr` sets every step size. The entries of a matrix with `n` inputs move by about `lr / √n`,
    those of an embedding by `lr` times their standard deviation, and all others by `0.3 lr`.
    No tensor's entries move by more than `max_step_size`. In each step, hidden matrices shrink by
    the fraction `lr * weight_decay`.

    It is no `torch.optim.Optimizer`, whose constructor imports PyTorch's compiler for a second.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        max_step_size: float | None = None,
    ) -> None:
        embeddings = {
            id(module.weight)
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        }
        layers = [module for module in model.modules() if isinstance(module, MATRIX_LAYERS)]
        output_weight = layers[-1].weight if layers else None
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for tensor in model.parameters():
            if not tensor.requires_grad:
                continue
            is_matrix = tensor.ndim > 1 and len(tensor) > 1 and id(tensor) not in embeddings
            if id(tensor) in embeddings:
                fraction = max(MIN_EMBEDDING_STEP_FRACTION, float(tensor.detach().std()))
            elif is_matrix or tensor is output_weight:
                fraction = tensor[0].numel() ** -0.5
            else:
                fraction = VECTOR_STEP_FRACTION
            self.param_groups.append(
                {
                    "params": [tensor],
                    "lr": min(lr, (max_step_size or math.inf) / fraction),
                    "step_fraction": fraction,
                    "orthogonalize": is_matrix and tensor is not output_weight,
                    "momentum": momentum,
                    "weight_decay": weight_decay,
                }
            )
        self.orthogonalize: Callable[[Tensor], Tensor] = orthogonalize_matrix

    @torch.no_grad()
    def step(self) -> None:
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            (tensor,) = group["params"]
            if tensor.grad is None:
                continue
            state = self.state[tensor]
            if not state:
                state |= {"count": 0, "mean": torch.zeros_like(tensor), "squares": 0.0}
            state["count"] += 1
            mean = state["mean"].lerp_(tensor.grad, 1 - group["momentum"])
            if group["orthogonalize"]:
                # Nesterov's look-ahead. In a stack, the first axis is that of the clients.
                matrix = tensor.grad.lerp(mean, group["momentum"]).flatten(1 + ("stacked" in group))
                direction = self.orthogonalize(matrix).reshape(tensor.shape)
                scale = max(matrix.shape[-2:]) ** 0.5  # gives the entries a root mean square of 1
                if group["weight_decay"]:
                    tensor.mul_(1 - group["lr"] * group["weight_decay"])
            else:
                squares = tensor.grad.square().mul_(1 - SECOND_MOMENT_DECAY)
                state["squares"] = squares.add_(state["squares"], alpha=SECOND_MOMENT_DECAY)
                deviation = (squares / (1 - SECOND_MOMENT_DECAY ** state["count"])).sqrt_()
                direction = mean / deviation.add_(EPSILON)
                scale = 1 / (1 - group["momentum"] ** state["count"])
            tensor.sub_(direction, alpha=scale * group["lr"] * group["step_fraction"])
