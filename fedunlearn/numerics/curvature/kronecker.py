"""A Kronecker-factored Gauss-Newton matrix (Martens and Grosse, 2015), sketched where it is wide.

A weight with a `Product` rule gets two factors: `name/outputs` for its first axis, and
`name/inputs` for the others. Its block of the mean curvature is `(outputs / n) ⊗ (inputs / n)`.
A table with a row for each token gets `name/rows` in place of the first: tokens differ too much in
frequency for a sketch. Its block is `diag(rows / n) ⊗ inputs / trace(inputs)`. Any other parameter
gets its diagonal, under its own name.

A factor `A` wider than `RANK` is never formed: it is sent as `A Ω` for a fixed random `Ω`, with its
diagonal as one more column. All are sums over samples, so those of several clients add up.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.numerics.curvature.ggn import GaussNewton
from fedunlearn.numerics.curvature.terms import Lookup, Product, Squares, Term, create_squares
from fedunlearn.numerics.models.batching import use_eval_mode_with_grad
from fedunlearn.numerics.models.weights import Weights, get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.classification import CROSS_ENTROPY

RANK = 256
MAX_POSITION_COUNT = 32  # patches per sample from which the input factor is estimated


def get_factor_shapes(name: str, weight: Tensor) -> dict[str, tuple[int, ...]]:
    """Return the shapes of all statistics that `compute_kronecker_factors` may give `weight`.

    Any parameter may have a diagonal. One with two or more axes may have factors instead.
    """
    shapes = {name: tuple(weight.shape)}
    if weight.ndim > 1:
        for side, size in (("outputs", len(weight)), ("inputs", math.prod(weight.shape[1:]))):
            shapes[f"{name}/{side}"] = (size, min(size, RANK + 1))
        shapes[f"{name}/rows"] = (len(weight),)
    return shapes


def generate_sketch_matrix(width: int) -> Tensor:
    """Return `Ω`, a (width, RANK) matrix of ±1, derived from a hash so that all clients agree."""
    digest = hashlib.shake_128(b"probes").digest(width * RANK // 8)
    bits = torch.from_numpy(np.unpackbits(np.frombuffer(digest, np.uint8)))
    return bits.view(width, RANK).float() * 2 - 1


class _Factor:
    """Accumulates `Σ v vᵀ` as (width, width), or its sketch as (width, RANK + 1)."""

    def __init__(self, total: Tensor) -> None:
        self.total = total
        self.sketch_matrix = (
            generate_sketch_matrix(len(total)).to(total) if len(total) > total.shape[1] else None
        )

    def add(self, rows: Tensor, scale: float = 1.0) -> None:
        if self.sketch_matrix is None:
            self.total.addmm_(rows.T, rows, alpha=scale)
        else:
            self.total[:, :-1].addmm_(rows.T, rows @ self.sketch_matrix, alpha=scale)
            self.total[:, -1].add_(rows.square().sum(0), alpha=scale)


class _Factors(Squares):
    """Accumulates the input and output factors of a weight with one `Product` term."""

    def __init__(self, term: Product, weight: Tensor, inputs: _Factor, outputs: _Factor) -> None:
        self.left, self.outputs = term.left, outputs
        patches, weight = term.right[:, 0], term.orient_weight(weight.contiguous())
        if patches.shape[1] > MAX_POSITION_COUNT:
            patches = patches[:, torch.randperm(patches.shape[1])[:MAX_POSITION_COUNT]]
        # Restore the weight's axis order, with zeros for kernel taps that cover only padding.
        full_patches = patches.new_zeros(patches.shape[:2].numel(), *weight.shape[1:])
        target = full_patches[term.region].permute(term.axes)
        target.copy_(patches.reshape(target.shape))
        inputs.add(full_patches.flatten(1), 1 / patches.shape[1])

    def add(self, gradients: Sequence[Tensor]) -> None:
        self.outputs.add(self.left(gradients[0]).flatten(0, 2))


class _TableFactors(Squares):
    """Accumulates the factors of an embedding table.

    Each position's gradient is an outer product, and each side is weighted by the other's squared
    norm. The uses of a tied table can therefore be added, whatever their scales.
    """

    def __init__(self, terms: Sequence[Term], rows: Tensor, inputs: _Factor) -> None:
        self.terms, self.rows, self.inputs = terms, rows, inputs

    def add(self, gradients: Sequence[Tensor]) -> None:
        for term, gradient in zip(self.terms, gradients, strict=True):
            if isinstance(term, Lookup):
                vectors = term.get_vectors(gradient).flatten(0, 1)
                self.rows.index_put_((term.indices.flatten(),), vectors.square().sum(1), True)
                self.inputs.add(vectors)
            elif isinstance(term, Product):
                squares = term.left(gradient).flatten(0, 2).square()
                vectors = term.right.flatten(0, 2)
                self.rows += vectors.square().sum(1) @ squares
                self.inputs.add(vectors * squares.sum(1, keepdim=True).sqrt())


def _is_table(terms: Sequence[Term], weight: Tensor, vocabulary_size: int) -> bool:
    is_untransposed = (
        isinstance(t, Lookup) or (isinstance(t, Product) and not t.transposed) for t in terms
    )
    has_lookup = any(isinstance(term, Lookup) for term in terms)
    return (
        weight.ndim == 2
        and all(is_untransposed)
        and (has_lookup or len(weight) == vocabulary_size > RANK)
    )


def compute_kronecker_factors(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    temperature: float = 1.0,
    task: Task = CROSS_ENTROPY,
    memory: int = 2**30,
) -> Weights:
    """Return the factors summed over the samples of `x`, with the shapes of `get_factor_shapes`.

    Each sample gets one probe from the global random generator. A `temperature` above 1 softens the
    softmax, so that confidently predicted samples contribute too.
    """
    parameters = get_trainable_parameters(model)
    diagonals = {name: tensor.new_zeros(tensor.shape) for name, tensor in parameters.items()}
    factors: dict[str, _Factor] = {}
    row_factors: Weights = {}

    def get_factor(name: str, side: str) -> _Factor:
        if (key := f"{name}/{side}") not in factors:
            factors[key] = _Factor(
                parameters[name].new_zeros(get_factor_shapes(name, parameters[name])[key])
            )
        return factors[key]

    def create_accumulator(name: str, terms: Sequence[Term], column_count: int) -> Squares | None:
        term, weight = terms[0], parameters[name]
        if _is_table(terms, weight, gauss_newton.vocabulary_size):
            row_factor = row_factors.setdefault(f"{name}/rows", weight.new_zeros(len(weight)))
            return _TableFactors(terms, row_factor, get_factor(name, "inputs"))
        if len(terms) > 1 or not isinstance(term, Product) or term.right.shape[1] > 1:
            return create_squares(terms, diagonals[name], column_count)
        inputs, outputs = get_factor(name, "inputs"), get_factor(name, "outputs")
        if term.transposed:
            return _Factors(term, weight, outputs, inputs)
        return _Factors(term, weight, inputs, outputs)

    with use_eval_mode_with_grad(model):
        gauss_newton = GaussNewton(model, x, memory, task)
        generator = torch.default_generator
        for inputs_chunk, targets in zip(
            x.split(gauss_newton.chunk_size), y.split(gauss_newton.chunk_size), strict=True
        ):
            weights = torch.ones(len(inputs_chunk))
            gauss_newton.add_chunk(
                diagonals,
                inputs_chunk,
                targets,
                weights,
                1,
                generator,
                create_accumulator,
                temperature,
            )
    sums = row_factors | {side: factor.total for side, factor in factors.items()}
    return sums | {
        name: diagonal for name, diagonal in diagonals.items() if f"{name}/inputs" not in sums
    }
