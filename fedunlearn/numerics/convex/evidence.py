"""The L2 penalty λ at which the Laplace evidence is stationary (MacKay, 1992).

The condition is `λ ‖w‖² = φ k`, with the dispersion φ and the effective number of parameters k.
The Hessian in k is the null Hessian, which for log losses is scaled by the ratio of the loss to
the null loss. The Hessian at the current weights would need third derivatives: without them λ
converges linearly, and a solve that stops early keeps a trace of its starting point.

The condition may have several solutions, of which the smallest counts. Where that one is about to
vanish, the choice can depend on the starting point, and is reported as ambiguous.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedunlearn.numerics.convex.null_curvature import NullCurvature
from fedunlearn.numerics.tasks.base import Task

# A gamma prior keeps λ positive on separable rows, and finite on rows without signal.
PRIOR_PARAMETER_COUNT = 0.5
PRIOR_MEAN_FACTOR = 10.0  # times the largest eigenvalue of the null Hessian
MIN_PENALTY_FACTOR = 1e-4  # times one row's mean curvature
MAX_PENALTY_FACTOR = 100.0  # times the largest eigenvalue
GRID_SIZE, GRID_REFINEMENTS = 64, 7
AMBIGUITY_MARGIN = 0.05  # the relative error that the condition may have far from the last iterate
KRYLOV_DEPTH, KRYLOV_SHIFTS = 8, (1.0, 0.02)  # the shifts are multiples of the guessed penalty
MAX_PROJECTION_COUNT = 4
TRUSTED_PENALTY_RATIO = 3.0  # to the guess, beyond which the model is projected again


@dataclass(frozen=True)
class QuadraticModel:
    """The objective at `parameters + basis · t`, to second order.

    It is `loss + gradient·t + tᵀ hessian t / 2`, plus λ/2 times the squared norm of the weights,
    which is `squared_norm + 2 norm_gradient·t + tᵀ norm_hessian t`.
    """

    loss: float
    gradient: Tensor
    hessian: Tensor
    squared_norm: float
    norm_gradient: Tensor
    norm_hessian: Tensor

    def compute_step(self, penalty: float) -> tuple[Tensor, float]:
        """Return the minimizer `t`, and the square of the Newton decrement."""
        gradient = self.gradient + penalty * self.norm_gradient
        step = -torch.linalg.solve(self.hessian + penalty * self.norm_hessian, gradient)
        return step, abs(float(step @ gradient))

    def project_on_krylov_space(self, penalty: float) -> QuadraticModel:
        """Return the model on the Krylov space that has its minimizers for λ near `penalty`."""
        if len(self.gradient) <= 2 * KRYLOV_DEPTH * len(KRYLOV_SHIFTS):
            return self
        basis = self.hessian[:, :0]
        for shift in KRYLOV_SHIFTS:
            factors = torch.linalg.lu_factor(self.hessian + shift * penalty * self.norm_hessian)
            block = torch.stack([self.gradient, self.norm_gradient], 1)
            for _ in range(KRYLOV_DEPTH):
                block = torch.linalg.lu_solve(*factors, block)
                basis = torch.linalg.qr(torch.cat([basis, block], 1)).Q
                block = self.norm_hessian @ basis[:, -2:]
        return QuadraticModel(
            self.loss,
            self.gradient @ basis,
            basis.T @ self.hessian @ basis,
            self.squared_norm,
            self.norm_gradient @ basis,
            basis.T @ self.norm_hessian @ basis,
        )


@dataclass(frozen=True)
class PenaltyChoice:
    """A penalty, and whether a slightly different quadratic model could give a distant one."""

    penalty: float
    is_ambiguous: bool


def choose_penalty(
    model: QuadraticModel,
    curvature: NullCurvature,
    task: Task,
    output_count: int,
    *,
    guess: float,
    min_penalty: float,
) -> PenaltyChoice:
    """Return the smallest λ that satisfies the condition at the minimizer of `model` under λ."""
    if not len(curvature.eigenvalues):  # all features are constant
        return PenaltyChoice(guess, False)
    for _ in range(MAX_PROJECTION_COUNT):
        projected = model.project_on_krylov_space(guess)
        choice = _find_stationary_point(projected, curvature, task, output_count, min_penalty)
        if 1 / TRUSTED_PENALTY_RATIO <= choice.penalty / guess <= TRUSTED_PENALTY_RATIO:
            break
        guess = choice.penalty
    return choice


def _find_stationary_point(
    model: QuadraticModel,
    curvature: NullCurvature,
    task: Task,
    output_count: int,
    min_penalty: float,
) -> PenaltyChoice:
    max_eigenvalue, mean_eigenvalue = float(curvature.eigenvalues.max()), curvature.mean_eigenvalue
    residual_count = max(1.0, curvature.row_count - 1)  # the intercept takes one row

    # Change to a basis in which both Hessians are diagonal.
    root = torch.linalg.cholesky(model.hessian + mean_eigenvalue * model.norm_hessian)
    inverse_root = torch.linalg.solve_triangular(root, torch.eye(len(root)).double(), upper=False)
    norm_diagonal, vectors = torch.linalg.eigh(inverse_root @ model.norm_hessian @ inverse_root.T)
    loss_diagonal = (1 - mean_eigenvalue * norm_diagonal).clamp(min=0)
    gradient = inverse_root @ model.gradient @ vectors
    norm_gradient = inverse_root @ model.norm_gradient @ vectors

    def compute_excess(penalties: Tensor) -> Tensor:
        """Return the relative excess of the condition's left side over its right side."""
        column = penalties[:, None]
        steps = -(gradient + column * norm_gradient) / (loss_diagonal + column * norm_diagonal)
        norms = model.squared_norm + 2 * steps @ norm_gradient + steps.square() @ norm_diagonal
        changes = steps @ gradient + steps.square() @ loss_diagonal / 2
        losses, scales = model.loss + changes, torch.ones_like(penalties)
        if task.curvature_follows_loss and model.loss > 0:
            losses = model.loss * (changes / model.loss).exp()  # equal to first order, and positive
            scales = (losses / curvature.loss).clamp(max=1)
        counts = output_count * curvature.count_effective_features(penalties / scales)
        counts += PRIOR_PARAMETER_COUNT * (1 - penalties / (PRIOR_MEAN_FACTOR * max_eigenvalue))
        mean_objectives = (losses.clamp(min=0) + penalties * norms / 2) / residual_count
        left_side = penalties * norms
        right_side = task.estimate_dispersion(mean_objectives, output_count) * counts
        return 2 * (left_side - right_side) / (left_side + right_side.abs())

    def find_first_above(values: Tensor, threshold: float) -> int:
        return [*(values[:-1] > threshold).tolist(), True].index(True)

    low = max(min_penalty, MIN_PENALTY_FACTOR * mean_eigenvalue / curvature.row_count)
    low, high = math.log(low), math.log(MAX_PENALTY_FACTOR * max_eigenvalue)
    is_ambiguous = False
    for level in range(GRID_REFINEMENTS):
        grid = torch.linspace(low, high, GRID_SIZE, dtype=torch.float64)
        excess = compute_excess(grid.exp())
        if level == 0:
            start, stop = (find_first_above(excess, sign * AMBIGUITY_MARGIN) for sign in (-1, 1))
            is_ambiguous = bool((excess[start : stop + 1].diff() < 0).any())
        index = find_first_above(excess, 0.0)
        low, high = float(grid[max(index - 1, 0)]), float(grid[index])
    return PenaltyChoice(math.exp(high), is_ambiguous)
