"""A user-defined loss, whose Hessian in the outputs comes from autograd."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedunlearn.core.config.schema import ModelSpec, TargetForm
from fedunlearn.core.config.task_settings import TaskSpec
from fedunlearn.core.config.user_functions import load_user_function
from fedunlearn.core.errors import InputError
from fedunlearn.core.metrics import LOSS
from fedunlearn.numerics.tasks.base import (
    HessianRoot,
    Task,
    flatten_rows,
    promote_to_float32,
    require_finite_targets,
    split_at_median,
)

LANCZOS_STEPS = 32  # the root is exact for up to this many outputs per row


@dataclass(frozen=True)
class CustomLoss(Task):
    """`function(outputs, targets)` returns a loss for each row, or several that are averaged."""

    metric = LOSS
    target_description = "numbers or classes as targets"
    has_logits = False
    has_free_form_targets = True
    has_tabular_outputs = False
    may_couple_rows = True

    function: Callable[[Tensor, Tensor], Tensor]

    @classmethod
    def from_spec(cls, spec: TaskSpec, search_path: str | None = None) -> Self:
        """Import the function `spec.target`, and bind `spec.arguments` to it."""
        return cls(partial(load_user_function(spec.target or "", search_path), **spec.arguments))

    @classmethod
    def uses_class_labels(cls, has_numeric_targets: bool) -> bool:
        """Decode labels as classes only if they are not numbers."""
        return not has_numeric_targets

    @classmethod
    def describe_targets(
        cls, values: np.ndarray, shape: list[int], is_sequence: bool
    ) -> TargetForm:
        """Accept any finite targets. Integers keep their dtype and their shape."""
        require_finite_targets(values)
        is_integer = values.dtype.kind != "f"
        shape = [] if shape == [1] and not is_integer else shape
        return TargetForm(shape=shape, integers=is_integer, sequence=is_sequence)

    @classmethod
    def supports_model(cls, name: str) -> bool:
        """Accept every model."""
        return True

    @classmethod
    def find_output_mismatch(cls, shape: tuple[int, ...], spec: ModelSpec) -> None:
        """Accept outputs of any shape."""
        return

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Call `function`, and return each row's mean."""
        outputs = promote_to_float32(outputs)
        targets = targets.to(outputs.device, outputs.dtype if targets.is_floating_point() else None)
        if outputs.shape == (*targets.shape, 1) and targets.ndim == 1:
            targets = targets[:, None]  # or a difference would broadcast to all pairs of rows
        losses = self.function(outputs, targets)
        if not isinstance(losses, Tensor) or losses.shape[:1] != outputs.shape[:1]:
            raise InputError(
                "task._target_ must return a loss for each row, as reduction='none' does.",
                code="loss-not-per-row",
            )
        return flatten_rows(losses).mean(1)

    def compute_ranking(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """Rank rows with one target by their loss at a low target minus that at a high target.

        That needs no knowledge of what the outputs mean.
        """
        if targets[0].numel() != 1:
            return super().compute_ranking(outputs, targets)
        labels = split_at_median(flatten_rows(targets))
        halves = [targets[labels[:, 0] == label].flatten().sort().values for label in (0, 1)]
        if not all(map(len, halves)):
            return None
        low_losses, high_losses = (
            self.compute_losses(outputs, half[len(half) // 2].expand_as(targets).clone())
            for half in halves
        )
        return (low_losses - high_losses).double()[:, None], labels

    def build_hessian_root(self, outputs: Tensor, targets: Tensor) -> HessianRoot:
        """Return the root of the Hessian, with negative eigenvalues clamped to zero.

        A loss with no curvature at all, such as the absolute error, gets its squared gradient.
        """
        with torch.enable_grad():
            leaf = outputs.detach().requires_grad_()
            total_loss = self.compute_losses(leaf, targets).sum()
            (gradient,) = torch.autograd.grad(total_loss, leaf, create_graph=True)

        def apply_hessian(vector: Tensor) -> Tensor:
            if not gradient.requires_grad:
                return torch.zeros_like(vector)
            (product,) = torch.autograd.grad(
                gradient, leaf, vector.view_as(gradient), retain_graph=True, materialize_grads=True
            )
            return flatten_rows(product)

        def apply_root(vector: Tensor) -> Tensor:
            rows = flatten_rows(vector).contiguous()
            return _apply_matrix_sqrt(apply_hessian, rows).view_as(vector)

        probe = torch.randn(flatten_rows(outputs).shape, generator=torch.Generator().manual_seed(0))
        if not apply_hessian(probe.to(outputs)).any():
            return lambda vector: gradient.detach() * vector
        return apply_root


def _apply_matrix_sqrt(apply_matrix: Callable[[Tensor], Tensor], vector: Tensor) -> Tensor:
    """Return `√H vector` for each row, by the Lanczos method."""
    tolerance = torch.finfo(vector.dtype).eps ** 0.5
    basis_vectors, products = [vector / vector.norm(dim=1, keepdim=True)], list[Tensor]()
    for _ in range(min(LANCZOS_STEPS, vector.shape[1])):
        residual = apply_matrix(basis_vectors[-1])
        products.append(residual)
        basis = torch.stack(basis_vectors, 1)
        for _ in range(2):  # one orthogonalization leaves too much rounding error
            residual = residual - (basis.mT @ (basis @ residual[..., None]))[..., 0]
        norm = residual.norm(dim=1, keepdim=True)
        is_independent = norm > tolerance * products[-1].norm(dim=1, keepdim=True)
        if not is_independent.any():
            break
        basis_vectors.append(torch.where(is_independent, residual / norm, 0.0))
    eigenvalues, eigenvectors = torch.linalg.eigh(basis @ torch.stack(products, 2))
    ritz_vectors = basis.mT @ eigenvectors
    coefficients = eigenvalues.clamp(min=0).sqrt() * (vector[:, None] @ ritz_vectors)[:, 0]
    return (ritz_vectors @ coefficients[..., None])[..., 0]
