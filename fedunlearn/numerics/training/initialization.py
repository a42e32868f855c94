"""Tell pretrained weights from randomly initialized ones."""

import torch
from torch import Tensor

from fedunlearn.numerics.models.weights import Weights

TESTED_MATRIX_COUNT, MIN_SIDE, MAX_SIDE = 3, 16, 512
MAX_RANDOM_NORM_RATIO = 1.1  # low, since a false alarm only turns off weight decay


def is_pretrained(parameters: Weights) -> bool:
    """Return whether one of the largest matrices in `parameters` has learned structure.

    With independent entries of root mean square `s`, the largest singular value of an `m × n`
    matrix is close to `s (√m + √n)` (Bai and Yin, 1993). Training raises it well above that.
    """
    matrices = [tensor.flatten(1) for tensor in parameters.values() if tensor.ndim > 1]
    matrices = [matrix for matrix in matrices if min(matrix.shape) >= MIN_SIDE]
    largest = sorted(matrices, key=Tensor.numel, reverse=True)[:TESTED_MATRIX_COUNT]
    return any(_has_outlier(matrix[:MAX_SIDE, :MAX_SIDE].float()) for matrix in largest)


def _has_outlier(matrix: Tensor) -> bool:
    random_norm = matrix.square().mean().sqrt() * sum(side**0.5 for side in matrix.shape)
    return bool(torch.linalg.matrix_norm(matrix, 2) > MAX_RANDOM_NORM_RATIO * random_norm)
