"""The Hessian of the constant predictor, which no earlier model affects.

One matrix over the features stands for every output. It is exact, or for wide features a Nyström
approximation plus the remaining diagonal (Frangella, Tropp and Udell, 2023).
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedunlearn.numerics.convex.sums import (
    NULL_DIAGONAL,
    NULL_HESSIAN,
    NULL_LOSS,
    WEIGHT,
    unpack_symmetric,
)
from fedunlearn.numerics.generators import create_generator
from fedunlearn.numerics.models.weights import Weights

MAX_SKETCH_VALUES = 2**20
MIN_SKETCH_RANK = 32
MIN_RELATIVE_EIGENVALUE = 1e-11
MIN_LOSS_SCALE_PER_ROW = 0.2


def draw_sketch(width: int) -> Tensor:
    """Return constant random signs of the shape (width, rank). The last column is the intercept."""
    rank = min(width - 1, max(MIN_SKETCH_RANK, MAX_SKETCH_VALUES // width))
    signs = 2 * torch.randint(2, (width - 1, rank), generator=create_generator(0, "sketch")) - 1
    return torch.block_diag(signs, torch.ones(1, 1, dtype=torch.long)).to(torch.int8)


@dataclass(frozen=True)
class NullCurvature:
    """The null Hessian of centered features: `basis · diag(eigenvalues) · basisᵀ + remainder`."""

    loss: float
    row_count: float
    intercept_curvature: float
    feature_means: Tensor
    basis: Tensor  # (features, rank), orthonormal
    eigenvalues: Tensor
    remainder: Tensor  # a diagonal

    @classmethod
    def from_sums(cls, sums: Weights, sketch: Tensor | None) -> Self:
        """Center and decompose the null Hessian in `sums`."""
        diagonal = sums[NULL_DIAGONAL]
        if sketch is None:
            products = unpack_symmetric(sums[NULL_HESSIAN], len(diagonal))
        else:
            products = sums[NULL_HESSIAN]
        intercept_curvature = float(diagonal[-1])
        means = products[:-1, -1] / (intercept_curvature or 1.0)
        centered = products[:-1, :-1] - means.outer(products[-1, :-1])
        if sketch is None:
            eigenvalues, basis = _decompose_symmetric(centered)
        else:
            values, vectors = _decompose_symmetric(sketch[:-1, :-1].double().T @ centered)
            factor = centered @ (vectors / values.sqrt())
            basis, singular_values, _ = torch.linalg.svd(factor, full_matrices=False)
            eigenvalues = singular_values.square()
        remainder = diagonal[:-1] - intercept_curvature * means.square()
        remainder = (remainder - basis.square() @ eigenvalues).clamp(min=0)
        loss, row_count = float(sums[NULL_LOSS]), float(sums[WEIGHT])
        return cls(loss, row_count, intercept_curvature, means, basis, eigenvalues, remainder)

    @property
    def loss_scale(self) -> float:
        """Return the unit of the solver's tolerances. A task may define its null loss as 0."""
        return max(self.loss, MIN_LOSS_SCALE_PER_ROW * self.row_count)

    @property
    def mean_eigenvalue(self) -> float:
        """Return the mean of the Hessian's diagonal."""
        return float(self.eigenvalues.sum() + self.remainder.sum()) / len(self.remainder)

    def count_effective_features(self, penalties: Tensor) -> Tensor:
        """Return `tr(H (H + λ)⁻¹)` for each λ in `penalties`."""
        # The remainder has no more nonzero eigenvalues than there are rows.
        rank_fraction = min(1.0, self.row_count / len(self.remainder))
        remainder = self.remainder / rank_fraction

        def sum_shrinkage(values: Tensor) -> Tensor:
            return (values / (values + penalties[:, None])).sum(1)

        return sum_shrinkage(self.eigenvalues) + rank_fraction * sum_shrinkage(remainder)

    def apply_inverse(self, vectors: Tensor, scale: float, penalty: float, ridge: float) -> Tensor:
        """Return about `(scale · H + penalty + ridge)⁻¹ v` for each row `v` of `vectors`.

        The intercept, which is the last entry, has no `penalty`.
        """
        intercepts = vectors[:, -1:]
        centered = vectors[:, :-1] - intercepts * self.feature_means
        diagonal = scale * self.remainder + penalty + ridge
        coordinates = centered @ self.basis
        outside = (centered - coordinates @ self.basis.T) / diagonal
        inside = coordinates / (scale * self.eigenvalues + diagonal.mean()) - outside @ self.basis
        weights = outside + inside @ self.basis.T
        intercepts = intercepts / (scale * self.intercept_curvature + ridge)
        return torch.cat([weights, intercepts - weights @ self.feature_means[:, None]], 1)


def _decompose_symmetric(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues that are not rounding errors, and their eigenvectors."""
    values, vectors = torch.linalg.eigh(matrix)
    is_kept = values > MIN_RELATIVE_EIGENVALUE * values[-1].abs()
    return values[is_kept], vectors[:, is_kept]
