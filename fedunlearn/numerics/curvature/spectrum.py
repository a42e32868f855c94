"""A Kronecker-factored curvature `K` in its eigenbasis, where functions of it are cheap."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fedunlearn.numerics.curvature.kronecker import generate_sketch_matrix
from fedunlearn.numerics.models.weights import Weights

BINS_PER_OCTAVE, OCTAVES = 8, 40

Function = Callable[[Tensor], Tensor]


class _Eigendecomposition(NamedTuple):
    """A factor's leading eigenpairs, as (rank,) and (width, rank).

    All other directions have the eigenvalue `residual`.
    """

    values: Tensor
    vectors: Tensor
    residual: Tensor

    @property
    def levels(self) -> Tensor:
        return torch.cat([self.values, self.residual[None]])

    @property
    def counts(self) -> Tensor:
        """The multiplicity of each of the `levels`."""
        width, rank = self.vectors.shape
        return torch.tensor([1.0] * rank + [width - rank])


class Spectrum:
    """The eigendecomposition of `K`.

    `means` are the sums of `compute_kronecker_factors`, divided by the sample count. `parameters`
    gives the parameter names. `evidence` is the number of class labels to which one sample's target
    is equivalent.
    """

    def __init__(self, means: Weights, parameters: Weights, evidence: float = 1.0) -> None:
        self.evidence = evidence
        self.diagonals = {name: means[name].float() for name in parameters if name in means}
        self.factors = {
            name: (
                _decompose_factor(means[f"{name}/outputs"]),
                _decompose_factor(means[f"{name}/inputs"]),
            )
            for name in parameters
            if f"{name}/outputs" in means
        }
        self.tables = {
            name: _decompose_table(means[f"{name}/rows"], means[f"{name}/inputs"])
            for name in parameters
            if f"{name}/rows" in means
        }

    def apply_function(self, function: Function, tensors: Weights) -> Weights:
        """Return `function(K) @ tensors`, where `function` acts on each eigenvalue.

        `tensors` and the result have the shapes of the parameters.
        """
        results = {
            name: function(diagonal) * tensors[name] for name, diagonal in self.diagonals.items()
        }
        for name, (left, right) in self.factors.items():
            multipliers = function(torch.outer(left.levels, right.levels))
            matrix = tensors[name].float().flatten(1)
            results[name] = _scale_in_eigenbasis(
                matrix, left.vectors, right.vectors, multipliers
            ).view(tensors[name].shape)
        for name, (rows, right) in self.tables.items():
            multipliers, table = function(rows.outer(right.levels)), tensors[name].float()
            leading = (multipliers[:, :-1] - multipliers[:, -1:]) * (table @ right.vectors)
            results[name] = (multipliers[:, -1:] * table).addmm_(leading, right.vectors.T)
        return results

    def find_threshold(self, directions: float) -> float:
        """Return the largest `t` at which the trace of `K (K + t)⁻¹` is at least `directions`."""
        bin_count = 2 * OCTAVES * BINS_PER_OCTAVE
        parts = [(values, torch.ones_like(values)) for values in self.diagonals.values()]
        for left, right in self.factors.values():
            parts.append((left.levels.outer(right.levels), left.counts.outer(right.counts)))
        for rows, right in self.tables.values():
            parts.append((rows.outer(right.levels), right.counts.expand(len(rows), -1)))
        counts = torch.zeros(bin_count, dtype=torch.float64)
        for values, multiplicities in parts:
            bin_indices = (
                ((values.log2() + OCTAVES) * BINS_PER_OCTAVE).clamp(0, bin_count - 1).long()
            )
            counts += bin_indices.flatten().bincount(multiplicities.flatten().double(), bin_count)
        levels = 2 ** ((torch.arange(bin_count).double() + 0.5) / BINS_PER_OCTAVE - OCTAVES)
        traces = levels / (levels + levels[:, None]) @ counts
        return float(levels[max(int((traces >= directions).sum()) - 1, 0)])


def _scale_in_eigenbasis(
    matrix: Tensor, left: Tensor, right: Tensor, multipliers: Tensor
) -> Tensor:
    """Scale `matrix` by the residual multiplier, and correct that in the leading eigenspaces.

    `matrix` is (outputs, inputs), `left` and `right` are the two sides' eigenvectors, and
    `multipliers` is (left rank + 1, right rank + 1), with the residuals in the last row and column.
    """
    residual = multipliers[-1, -1]
    by_left, by_right = multipliers[:-1, -1:] - residual, multipliers[-1:, :-1] - residual
    by_both = multipliers[:-1, :-1] - by_left - by_right - residual
    rows, columns = left.T @ matrix, matrix @ right
    rows = by_left * rows + (by_both * (rows @ right)) @ right.T
    return (residual * matrix).addmm_(left, rows).addmm_(by_right * columns, right.T).contiguous()


def _decompose_table(rows: Tensor, inputs: Tensor) -> tuple[Tensor, _Eigendecomposition]:
    right = _decompose_factor(inputs)
    return rows.float() / (right.levels @ right.counts).clamp(min=1e-30), right


def _decompose_factor(factor: Tensor) -> _Eigendecomposition:
    """Decompose a factor, or for a sketch `A Ω` its Nyström approximation `A Ω (Ωᵀ A Ω)⁻¹ Ωᵀ A`.

    The trace that the approximation misses is distributed evenly over all directions.
    """
    factor = factor.double()
    if len(factor) == factor.shape[1]:
        values, vectors = _decompose_symmetric(factor)
        return _Eigendecomposition(values.float(), vectors.float(), torch.zeros(()))
    sketch, trace = factor[:, :-1], factor[:, -1].sum()
    core, rotation = _decompose_symmetric(generate_sketch_matrix(len(factor)).double().T @ sketch)
    # The sketch was summed in float32, so smaller eigenvalues are rounding errors.
    root = sketch @ (rotation * (core + 1e-6 * core[-1]).clamp(min=1e-30).rsqrt())
    basis, triangle = torch.linalg.qr(root)
    values, vectors = _decompose_symmetric(triangle @ triangle.T)
    residual = (trace - values.sum()).clamp(min=0) / len(factor)
    return _Eigendecomposition(
        (values + residual).float(), (basis @ vectors).float(), residual.float()
    )


def _decompose_symmetric(matrix: Tensor) -> tuple[Tensor, Tensor]:
    # Dead units give blocks of exact zeros, on which the solver can fail to converge.
    jitter = 1e-9 * matrix.diagonal().mean().clamp(min=1e-20)
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2 + jitter * torch.eye(len(matrix)))
    return (values - jitter).clamp(min=0), vectors
