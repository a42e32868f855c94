"""The forms that a layer's per-sample gradient takes, and the sums of their squares.

A parameter has one term for each time it is used. The per-sample gradients of its uses are added
before squaring, which is what makes tied weights and repeated calls right.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FromGradient = Callable[[Tensor], Tensor]
TILE_ENTRIES = {"cpu": 2**20, "cuda": 2**26}  # per-sample gradient entries at a time
MIN_BLAS_ROW_LENGTH = 64  # BLAS is several times slower if the result has shorter rows
MIN_LOOP_ENTRIES = 2**14  # from this size on, it is faster to square and add sample by sample
SQUARING_COST = 24  # of writing, squaring and adding one entry, in multiply-adds of a product


@dataclass(frozen=True)
class Direct:
    """A gradient small enough to materialize: `gradients` returns (samples, entries)."""

    gradients: FromGradient


@dataclass(frozen=True)
class Product:
    """A sum over positions of outer products.

    `left` maps the output gradient to (samples, groups, positions, outputs), and `right` is
    (samples, groups, positions, inputs). The inputs cover `region` of the weight, with its axes in
    the order `axes`. A `transposed` weight has the inputs on axis 0, and the outputs on the rest.
    """

    left: FromGradient
    right: Tensor
    region: tuple[slice, ...] = ()
    axes: tuple[int, ...] = (0, 1)
    transposed: bool = False

    def orient_weight(self, weight: Tensor) -> Tensor:
        """Return a view of `weight` with the outputs on the first axis."""
        return weight.view(len(weight), -1).T if self.transposed else weight


@dataclass(frozen=True)
class Lookup:
    """A table lookup. `indices` is (samples, positions); `get_vectors` adds a feature axis."""

    get_vectors: FromGradient
    indices: Tensor


Term = Direct | Product | Lookup


class Squares:
    """Sums one parameter's squared gradients: call `add` for each column, and then `finish`."""

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Add one column, given the output gradient of each of the parameter's uses."""
        raise NotImplementedError

    def finish(self) -> None:
        """Write any pending sums to the total."""
        pass


class DirectSquares(Squares):
    """Sums the squares of `Direct` terms."""

    def __init__(self, terms: Sequence[Direct], total: Tensor, column_count: int) -> None:
        self.terms, self.total = terms, total

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Add the uses' (samples, entries) gradients, square them, and sum over samples."""
        parts = [term.gradients(g) for term, g in zip(self.terms, gradients, strict=True)]
        self.total += sum(parts[1:], parts[0]).square().sum(0).view_as(self.total)


class LookupSquares(Squares):
    """Sums the squares of `Lookup` terms."""

    def __init__(self, terms: Sequence[Lookup], total: Tensor, column_count: int) -> None:
        self.terms, self.total = terms, total
        self.indices = indices = torch.cat([term.indices for term in terms], 1).long()
        samples = torch.arange(len(indices), device=indices.device)[:, None]
        pairs, self.pair_indices = (
            (indices + samples * len(total)).flatten().unique(return_inverse=True)
        )
        self.table_rows = pairs % len(total)

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Merge each sample's repeated lookups of a table row, and add their squares."""
        rows = concatenate_tensors(
            [term.get_vectors(g) for term, g in zip(self.terms, gradients, strict=True)], 1
        )
        merged = self.total.new_zeros(len(self.table_rows), self.total.shape[1])
        merged.index_put_((self.pair_indices,), rows.flatten(0, 1), accumulate=True)
        self.total.index_put_((self.table_rows,), merged.square_(), accumulate=True)


class ProductSquares(Squares):
    """Sums `Σ_columns (Σ_l g_l a_l)²` over positions `l`, by the cheaper of two algorithms.

    With many positions, form each sample's gradient and square it. With few, expand the square
    into `Σ_lm (Σ_columns g_l g_m)(a_l a_m)`: one large product, shared by all the columns.
    """

    def __init__(self, terms: Sequence[Product], total: Tensor, column_count: int) -> None:
        self.terms, total = terms, terms[0].orient_weight(total)
        self.right = concatenate_tensors([term.right for term in terms], 2)
        self.target = total[terms[0].region].permute(terms[0].axes)
        _, groups, positions, inputs = self.right.shape
        self.squares = total.new_zeros(groups, len(total) // groups, inputs)
        pairs = positions * (positions + 1) // 2
        pair_cost = pairs * (
            1 + SQUARING_COST * (1 / self.squares.shape[1] + column_count / inputs)
        )
        self.by_pairs = positions == 1 or pair_cost < column_count * (positions + SQUARING_COST)
        self.pair_sums: list[Tensor] = []

    def gather_left_factors(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return all uses' output gradients, as (samples, groups, positions, outputs)."""
        return concatenate_tensors(
            [term.left(g) for term, g in zip(self.terms, gradients, strict=True)], 2
        )

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Add one column's squares, or its products over pairs of positions."""
        left = self.gather_left_factors(gradients)
        if not self.by_pairs:
            self._add_sample_squares(left)
        elif not self.pair_sums:
            self.pair_sums = [
                torch.mul(*_get_position_pairs(left, shift)) for shift in range(left.shape[2])
            ]
        else:
            for shift, pair_sum in enumerate(self.pair_sums):
                pair_sum.addcmul_(*_get_position_pairs(left, shift))

    def _add_sample_squares(self, left: Tensor) -> None:
        step = max(
            1, TILE_ENTRIES.get(left.device.type, TILE_ENTRIES["cpu"]) // self.squares.numel()
        )
        first, second, squares = left, self.right, self.squares
        if self.right.shape[3] < MIN_BLAS_ROW_LENGTH:
            first, second, squares = second, first, squares.mT
        for rows, columns in zip(first.split(step), second.split(step), strict=True):
            samples = rows.mT @ columns
            if squares.numel() < MIN_LOOP_ENTRIES:
                squares += samples.square_().sum(0)
            else:
                for sample in samples:
                    squares.addcmul_(sample, sample)

    def finish(self) -> None:
        """Multiply out the pair sums, and add the result to the total."""
        for shift, left in enumerate(self.pair_sums):
            right = torch.mul(*_get_position_pairs(self.right, shift))
            outputs, inputs = (t.transpose(0, 1).flatten(1, 2) for t in (left, right))
            self.squares.baddbmm_(outputs.transpose(1, 2), inputs, alpha=2 if shift else 1)
        if len(self.pair_sums) > 1:
            self.squares.clamp_(min=0)  # cross terms can round a zero downwards
        self.target += self.squares.view(self.target.shape)


class TiedSquares(Squares):
    """Sums the squares of a table that is both looked up (`L`) and multiplied (`P`).

    `(P + L)² = P² + L² + 2PL`, where `L` is zero outside the rows that a sample looks up. Language
    models often tie their input and output embeddings in this way.
    """

    def __init__(self, terms: Sequence[Any], total: Tensor, column_count: int) -> None:
        self.is_lookup, self.total = [isinstance(term, Lookup) for term in terms], total
        lookups, products = self._partition_by_kind(terms)
        self.lookups = LookupSquares(lookups, total, column_count)
        self.products = ProductSquares(products, total, column_count)

    def _partition_by_kind(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(values, self.is_lookup, strict=True))
        return [value for value, is_lookup in pairs if is_lookup], [
            value for value, is_lookup in pairs if not is_lookup
        ]

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Add one column's `P²`, `L²` and `2PL`."""
        looked_up, multiplied = self._partition_by_kind(gradients)
        self.lookups.add(looked_up)
        self.products.add(multiplied)
        pairs = zip(self.lookups.terms, looked_up, strict=True)
        rows, indices = (
            concatenate_tensors([term.get_vectors(g) for term, g in pairs], 1),
            self.lookups.indices,
        )
        left = self.products.gather_left_factors(multiplied)[:, 0]
        looked_up_left = left.gather(2, indices[:, None].expand(-1, left.shape[1], -1))
        cross_terms = 2 * rows * (looked_up_left.mT @ self.products.right[:, 0])
        self.total.index_put_((indices.flatten(),), cross_terms.flatten(0, 1), accumulate=True)

    def finish(self) -> None:
        """Finish `P²`, and clamp negative rounding errors to 0."""
        self.products.finish()
        self.total.clamp_(min=0)


def create_squares(terms: Sequence[Term], total: Tensor, column_count: int) -> Squares | None:
    """Return the accumulator that adds a parameter's squares to `total`, of the same shape.

    Returns None if the parameter's uses have incompatible forms.
    """
    forms = [_get_form(term) for term in terms]
    if any(form != forms[0] for form in forms):
        is_tied = all(
            form in ((Lookup, False), (Product, (1, (), (0, 1), False))) for form in forms
        )
        return TiedSquares(terms, total, column_count) if is_tied else None
    accumulator_classes = {Direct: DirectSquares, Lookup: LookupSquares, Product: ProductSquares}
    return accumulator_classes[type(terms[0])](terms, total, column_count)


def _get_form(term: Term) -> object:
    """Return a key that is equal for terms whose gradients can be added."""
    if not isinstance(term, Product):
        return type(term), False
    return Product, (term.right.shape[1], term.region, term.axes, term.transposed)


def _get_position_pairs(tensor: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """Return both members of each pair of positions that are `shift` apart."""
    return tensor[:, :, : tensor.shape[2] - shift], tensor[:, :, shift:]


def concatenate_tensors(tensors: list[Tensor], axis: int) -> Tensor:
    """Return `torch.cat(tensors, axis)`, without a copy if there is only one tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)
