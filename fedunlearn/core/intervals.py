"""Confidence intervals for accuracies, in percentage points. With no rows, each is None.

The rows of one id are correlated, so they count as one cluster. `id_indices` holds a non-negative
integer for each row, which is equal for the rows of one id.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_INDEX_SPARSITY = 32  # above this ratio of largest index to row count, sorting is faster


class Interval(NamedTuple):
    """A point estimate and the bounds of its confidence interval."""

    value: float
    low: float
    high: float


def sum_by_id(values: np.ndarray, id_indices: np.ndarray) -> np.ndarray:
    """Return the sum of `values` over the rows of each distinct id."""
    id_indices = _bound_indices(id_indices)
    return np.bincount(id_indices, np.asarray(values, float))[np.bincount(id_indices) > 0]


def count_ids(id_indices: np.ndarray) -> int:
    """Return the number of distinct ids."""
    return int(np.count_nonzero(np.bincount(_bound_indices(id_indices))))


def _bound_indices(id_indices: np.ndarray) -> np.ndarray:
    """Renumber `id_indices` in order if they are too sparse to count in an array, as hashes are."""
    if id_indices.max(initial=0) < MAX_INDEX_SPARSITY * len(id_indices):
        return id_indices.astype(np.intp, copy=False)
    return np.unique(id_indices, return_inverse=True)[1]


def sum_pair_products(first: np.ndarray, second: np.ndarray, id_indices: np.ndarray) -> float:
    """Return `Σ first[i] · second[j]` over the ordered pairs of rows `i ≠ j` that share an id."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    return float(sum_by_id(first, id_indices) @ sum_by_id(second, id_indices) - first @ second)


@dataclass(frozen=True)
class PairSums:
    """Sums of an integer row value `v` over the ordered pairs of rows `i ≠ j` that share an id.

    They are what a clustered variance adds to an independent one, so all are 0 if no id repeats.
    """

    count: int = 0  # Σ 1
    total: int = 0  # Σ v[i]
    products: int = 0  # Σ v[i] v[j]

    @classmethod
    def from_rows(cls, values: np.ndarray, id_indices: np.ndarray) -> PairSums:
        """Sum the boolean or integer `values`."""
        id_indices, values = _bound_indices(id_indices), np.asarray(values, float)
        counts, totals = np.bincount(id_indices), np.bincount(id_indices, values)
        return cls(
            int(counts @ counts) - len(values),
            round(totals @ counts - values.sum()),
            round(totals @ totals - values @ values),
        )

    def sum_covariances(self, mean: float) -> float:
        """Return `Σ (v[i] − mean) (v[j] − mean)`."""
        return self.products - 2 * mean * self.total + mean**2 * self.count


NO_PAIRS = PairSums()


def compute_wilson_interval(
    success_count: float, count: int, z: float, pairs: PairSums = NO_PAIRS
) -> Interval | None:
    """Return Wilson's interval at the effective sample size. `pairs` sums each row's success."""
    if not count:
        return None
    rate, rows_per_id = success_count / count, 1 + pairs.count / count
    scatter = count * rate * (1 - rate)
    # One pseudo-id makes the design effect `rows_per_id` where the rate is 0 or 1.
    clustered_scatter = scatter + pairs.sum_covariances(rate) + rows_per_id**2
    effective_count = count / max(1.0, clustered_scatter / (scatter + rows_per_id))
    denominator = effective_count + z**2
    center = (rate * effective_count + z**2 / 2) / denominator
    radius = z * math.sqrt(effective_count * rate * (1 - rate) + z**2 / 4) / denominator
    return Interval(100 * rate, 100 * max(0, center - radius), 100 * min(1, center + radius))


def compute_paired_interval(
    only_first: int, only_second: int, count: int, z: float, pairs: PairSums = NO_PAIRS
) -> Interval | None:
    """Return the difference of two models' accuracies on the same rows (Bonett and Price).

    `only_first` and `only_second` count the rows that just that model predicts correctly. `pairs`
    sums the row value that is 1 for the former and −1 for the latter. The method's two pseudo-rows
    become two pseudo-ids of the typical size.
    """
    if not count:
        return None
    rows_per_id, difference = 1 + pairs.count / count, only_first - only_second
    padded_count = count + 2 * rows_per_id
    center = difference / padded_count
    scatter = only_first + only_second - 2 * center * difference + count * center**2
    scatter += pairs.sum_covariances(center) + 2 * rows_per_id**2 * (1 + center**2)
    radius = z * math.sqrt(scatter) / padded_count
    value = difference / count
    return Interval(100 * value, 100 * max(-1, center - radius), 100 * min(1, center + radius))
