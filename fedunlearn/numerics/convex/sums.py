"""The sums over a client's rows from which the server takes one Newton step."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.derivatives import LossDerivatives

# The tensors of a query. Only the first is required.
PARAMETERS = "parameters"  # at which the loss and its derivatives are summed
DIRECTIONS = "directions"  # (count, *parameters.shape); without them the whole Hessian is summed
NULL_OUTPUTS = "null_outputs"  # of the constant predictor; with them, the null sums are added
SKETCH = "sketch"  # (features + 1, rank); without it the whole null Hessian is summed
# The sums. A whole Hessian is sent as its upper triangle.
WEIGHT, LOSS, GRADIENT, HESSIAN = "weight", "loss", "gradient", "hessian"
NULL_LOSS, NULL_HESSIAN, NULL_DIAGONAL = "null_loss", "null_hessian", "null_diagonal"

BLOCK_ROW_COUNT, PANEL_WIDTH = 512, 48  # of a symmetric product on a CPU
CURVATURE_ROUNDING = 1e-14  # relative to an output's largest curvature


@dataclass(frozen=True)
class FeatureBatch:
    """Rows as the linear layer sees them, in float64.

    Attributes:
        features: (rows, features + 1). The last column is 1, or 0 without an intercept.
        output_scale: With `output_shift`, it maps the layer's outputs to the targets' units.
    """

    features: Tensor
    targets: Tensor
    row_weights: Tensor
    output_scale: Tensor
    output_shift: Tensor

    def differentiate_loss(self, task: Task, outputs: Tensor) -> LossDerivatives:
        """Return the loss and its derivatives in the layer's `outputs`."""
        scale = self.output_scale
        inner = task.compute_derivatives(
            outputs * scale + self.output_shift, self.targets, self.row_weights
        )
        return LossDerivatives(
            inner.loss,
            inner.gradient * scale,
            lambda directions: inner.apply_hessian(directions * scale[:, None]) * scale[:, None],
            inner.couples_rows,
        )


def compute_sums(task: Task, batch: FeatureBatch, query: Weights) -> Weights:
    """Return the sums over `batch` that `query` asks for."""
    features = batch.features
    derivatives = batch.differentiate_loss(task, features @ query[PARAMETERS].T)
    if (directions := query.get(DIRECTIONS)) is None:
        hessian = pack_symmetric(_compute_hessian(derivatives, features))
    elif len(directions):
        products = derivatives.apply_hessian(torch.einsum("rf,kof->rok", features, directions))
        hessian = torch.einsum("rok,rf->kof", products, features)
    else:
        hessian = directions
    sums = {
        WEIGHT: batch.row_weights.sum()[None],
        LOSS: derivatives.loss[None],
        GRADIENT: derivatives.gradient.T @ features,
        HESSIAN: hessian,
    }
    return sums | _compute_null_sums(task, batch, query) if NULL_OUTPUTS in query else sums


def build_gradient_query(parameters: Tensor) -> Weights:
    """Return the query for the loss and the gradient at `parameters`, without a Hessian."""
    return {PARAMETERS: parameters, DIRECTIONS: parameters[None][:0]}


def build_reference_sums(query: Weights) -> Weights:
    """Return zeros with the names and shapes of the sums that `query` asks for."""
    parameters = query[PARAMETERS]
    width = parameters.shape[1]

    def get_shape(name: str, matrix_size: int) -> tuple[int, ...]:
        return query[name].shape if name in query else (matrix_size * (matrix_size + 1) // 2,)

    shapes = {
        WEIGHT: (1,),
        LOSS: (1,),
        GRADIENT: parameters.shape,
        HESSIAN: get_shape(DIRECTIONS, parameters.numel()),
    }
    if NULL_OUTPUTS in query:
        shapes |= {NULL_LOSS: (1,), NULL_HESSIAN: get_shape(SKETCH, width), NULL_DIAGONAL: (width,)}
    return {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}


def pack_symmetric(matrix: Tensor) -> Tensor:
    """Return the upper triangle of `matrix` as a vector."""
    return matrix.take(_get_upper_indices(len(matrix), matrix.device))


def unpack_symmetric(packed: Tensor, size: int) -> Tensor:
    """Return the symmetric matrix whose upper triangle is `packed`."""
    return _mirror_upper(
        packed.new_zeros(size, size).put_(_get_upper_indices(size, packed.device), packed)
    )


@lru_cache(maxsize=2)
def _get_upper_indices(size: int, device: torch.device) -> Tensor:
    """Return the flat indices of the upper triangle of a square matrix, row by row."""
    rows, columns = torch.triu_indices(size, size, device=device)
    return rows * size + columns


def _mirror_upper(matrix: Tensor) -> Tensor:
    return matrix.triu() + matrix.triu(1).T


def _multiply_symmetric(features: Tensor, factors: Tensor) -> Tensor:
    """Return `featuresᵀ (factors * features)`, given one factor for each row.

    Only the panels of the lower triangle are computed, from blocks of rows that stay in the cache.
    """
    width = features.shape[1]
    if not features.is_cpu:
        return features.T @ (factors[:, None] * features)
    product = features.new_zeros(width, width)
    blocks = zip(
        features.split(BLOCK_ROW_COUNT), factors[:, None].split(BLOCK_ROW_COUNT), strict=True
    )
    for block, block_factors in blocks:
        for start in range(0, width, PANEL_WIDTH):
            panel = slice(start, start + PANEL_WIDTH)
            product[start:, panel].addmm_(block[:, start:].T, block_factors * block[:, panel])
    return _mirror_upper(product.T)


def _compute_hessian(derivatives: LossDerivatives, features: Tensor) -> Tensor:
    """Return the Hessian in the flattened parameters, without the blocks below the diagonal."""
    (row_count, output_count), width = derivatives.gradient.shape, features.shape[1]
    if derivatives.couples_rows:  # there is one output
        return features.T @ derivatives.apply_hessian(features[:, None])[:, 0]
    identity = torch.eye(output_count).to(features).expand(row_count, -1, -1)
    curvatures = derivatives.apply_hessian(identity)
    # A diagonal block is that of the curvatures' row sums, minus the other blocks of its row. A
    # softmax has no row sums and independent outputs have no other blocks, so many terms vanish.
    hessian = features.new_zeros(output_count, width, output_count, width)
    rounding_errors = CURVATURE_ROUNDING * curvatures.diagonal(dim1=1, dim2=2).abs().amax(0)
    for first, second in combinations_with_replacement(range(output_count), 2):
        factors = curvatures[:, first].sum(1) if first == second else curvatures[:, first, second]
        if factors.abs().max() <= rounding_errors[[first, second]].min():
            continue
        block = _multiply_symmetric(features, factors)
        hessian[first, :, second] += block
        if first != second:
            hessian[first, :, first] -= block
            hessian[second, :, second] -= block
    return hessian.view(output_count * width, -1)


def _compute_null_sums(task: Task, batch: FeatureBatch, query: Weights) -> Weights:
    """Return the constant predictor's loss, and its Hessian in the parameters of a mean output."""
    features, null_outputs = batch.features, query[NULL_OUTPUTS]
    outputs = null_outputs.expand(len(features), -1)
    derivatives = batch.differentiate_loss(task, outputs)
    if derivatives.couples_rows:
        weighted = derivatives.apply_hessian(features[:, None])[:, 0]
    else:
        # A softmax has no curvature along equal signs, so they alternate by the classes' frequency.
        ranks = null_outputs.argsort(stable=True).argsort()
        signs = (1 - 2 * (ranks % 2)).to(outputs).expand_as(outputs)
        curvatures = (derivatives.apply_hessian(signs[..., None])[..., 0] * signs).mean(1)
        weighted = curvatures[:, None] * features
    if SKETCH in query:
        hessian = features.T @ (weighted @ query[SKETCH].to(features))
    elif derivatives.couples_rows:
        hessian = pack_symmetric(features.T @ weighted)
    else:
        hessian = pack_symmetric(_multiply_symmetric(features, curvatures))
    return {
        NULL_LOSS: derivatives.loss[None],
        NULL_HESSIAN: hessian,
        NULL_DIAGONAL: (features * weighted).sum(0),
    }
