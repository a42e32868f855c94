"""Metrics on which a constant predictor is at chance, however rare the positive rows are.

A client computes the metric on its own rows, and releases only `DiscriminationSums`. Their total
gives the mean over the clients, weighted by row count.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from fedunlearn.core.config.fields import store_as
from fedunlearn.core.intervals import Interval, count_ids, sum_by_id


class Estimate(NamedTuple):
    """A metric from 0 to 1. Its sampling error is about the sum of the rows' `influences`."""

    value: float
    influences: np.ndarray


def compute_influences(values: np.ndarray, id_indices: np.ndarray) -> np.ndarray:
    """Return each row's term in the error of the mean, with Bessel's correction over ids."""
    id_count = count_ids(id_indices)
    return (values - values.mean()) / len(values) * math.sqrt(id_count / max(id_count - 1, 1))


def compute_variance(influences: np.ndarray, id_indices: np.ndarray) -> float:
    """Return the variance of an estimate, with the rows of one id as one cluster."""
    return float(np.square(sum_by_id(influences, id_indices)).sum())


def estimate_auroc(
    scores: np.ndarray, is_positive: np.ndarray, id_indices: np.ndarray, min_id_count: int = 1
) -> Estimate | None:
    """Return the AUROC with DeLong's influences, or None if a side has under `min_id_count` ids."""
    sides = is_positive, ~is_positive
    if min(count_ids(id_indices[side]) for side in sides) < min_id_count:
        return None
    distinct_scores, ranks = np.unique(scores, return_inverse=True)
    influences = np.zeros(len(scores))

    def compute_placements(side: np.ndarray) -> np.ndarray:
        """Return each row's fraction of the other side with a lower score. A tie counts half."""
        counts = np.bincount(ranks[~side], minlength=len(distinct_scores))
        return (counts.cumsum() - counts / 2)[ranks[side]] / counts.sum()

    positive, negative = map(compute_placements, sides)
    for side, placements in zip(sides, (positive, 1 - negative), strict=True):
        influences[side] = compute_influences(placements, id_indices[side])
    return Estimate(float(positive.mean()), influences)


def estimate_positive_mean(
    scores: np.ndarray, is_positive: np.ndarray, id_indices: np.ndarray, min_id_count: int = 1
) -> Estimate | None:
    """Return the mean score of the positive rows, or None if they have under `min_id_count` ids.

    Too few negative rows count as positive: the mean over all rows is released too, and the
    difference would be theirs.
    """
    if count_ids(id_indices[is_positive]) < min_id_count:
        return None
    selected = is_positive | (count_ids(id_indices[~is_positive]) < min_id_count)
    influences = np.zeros(len(scores))
    influences[selected] = compute_influences(scores[selected], id_indices[selected])
    return Estimate(float(scores[selected].mean()), influences)


class MacroEstimate(NamedTuple):
    """The mean of a metric over the measured columns, and its value in each of them by index."""

    value: float
    influences: np.ndarray
    column_values: dict[int, float]


@dataclass(frozen=True)
class DiscriminationMetric:
    """`chance_level` is a constant predictor's value in points. Tables show `scale` for 100."""

    name: str
    chance_level: float
    scale: float
    estimate_column: Callable[[np.ndarray, np.ndarray, np.ndarray, int], Estimate | None]

    @property
    def key(self) -> str:
        """The suffix of this metric's keys in results, as in `held_out_auroc`."""
        return self.name.lower().replace(" ", "_")

    def estimate(
        self, scores: np.ndarray, labels: np.ndarray, id_indices: np.ndarray, min_id_count: int = 1
    ) -> MacroEstimate | None:
        """Average over the columns of (rows, columns) arrays. A label is 1, 0 or NaN (unobserved).

        A column with too few ids is left out. Return None if none remains.
        """
        influences, values = np.zeros(len(scores)), {}
        for column in np.flatnonzero((labels == 1).sum(0) >= min_id_count).tolist():
            observed = ~np.isnan(labels[:, column])
            arrays = scores[observed, column], labels[observed, column] == 1, id_indices[observed]
            if estimate := self.estimate_column(*arrays, min_id_count):
                values[column] = estimate.value
                influences[observed] += estimate.influences
        if not values:
            return None
        return MacroEstimate(sum(values.values()) / len(values), influences / len(values), values)


AUROC = DiscriminationMetric("AUROC", 50.0, 1.0, estimate_auroc)
FOREGROUND_DICE = DiscriminationMetric("foreground Dice", 0.0, 100.0, estimate_positive_mean)


@dataclass(frozen=True)
class DiscriminationSums:
    """Two models on the same rows. Each value is times `row_count`, each variance times its square.

    `tolerated` is the part of the first model's value that removing the forget data may cost.
    """

    row_count: int = 0
    before: float = 0.0
    after: float = 0.0
    tolerated: Annotated[float, store_as("excused")] = 0.0
    before_variance: float = 0.0
    after_variance: float = 0.0
    difference_variance: float = 0.0

    @classmethod
    def from_estimates(
        cls,
        before: MacroEstimate | None,
        after: MacroEstimate | None,
        id_indices: np.ndarray,
        tolerated_fractions: np.ndarray | None = None,
    ) -> DiscriminationSums:
        """Reduce two estimates to sums. `tolerated_fractions` has one value for each column."""
        if before is None or after is None:
            return cls()
        row_count, tolerated = len(id_indices), 0.0
        if tolerated_fractions is not None:
            values = before.column_values
            tolerated = float(tolerated_fractions[list(values)] @ list(values.values())) / len(
                values
            )
        influences = before.influences, after.influences, before.influences - after.influences
        return cls(
            row_count,
            *(row_count * value for value in (before.value, after.value, tolerated)),
            *(row_count**2 * compute_variance(terms, id_indices) for terms in influences),
        )

    def get_score(self, metric: DiscriminationMetric) -> float | None:
        """Return the second model's value, as tables show it."""
        return metric.scale * self.after / self.row_count if self.row_count else None

    def compute_before(self, z: float) -> Interval | None:
        """Return the first model's value minus the tolerated part, in points."""
        return self._compute_interval(self.before - self.tolerated, self.before_variance, z)

    def compute_after(self, z: float) -> Interval | None:
        """Return the second model's value, in points."""
        return self._compute_interval(self.after, self.after_variance, z)

    def compute_decrease(self, z: float) -> Interval | None:
        """Return the first model's value minus the second's, in points."""
        return self._compute_interval(self.before - self.after, self.difference_variance, z)

    def _compute_interval(self, total: float, variance: float, z: float) -> Interval | None:
        if not self.row_count:
            return None
        radius = z * math.sqrt(max(variance, 0))
        return Interval(*(100 * (total + end) / self.row_count for end in (0, -radius, radius)))
