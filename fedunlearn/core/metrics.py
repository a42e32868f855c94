"""The primary metric of each task, and its degradation from one model to another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedunlearn.core.intervals import Interval, sum_by_id

if TYPE_CHECKING:
    from torch import Tensor

POINTS, PERCENT = "points", "percent"
MAX_EXPONENT, MIN_DENOMINATOR = 50.0, 1e-12


@dataclass(frozen=True)
class Metric:
    """A score as a function of the rows' mean error. One in `POINTS` is better when higher."""

    name: str
    unit: str
    convert_error: Callable[[float], float]
    uses_correct_counts: bool = False  # each row is correct or not, so checks count rows by class
    is_pairwise: bool = False  # it is a mean over pairs, each of which counts at both of its rows
    points_per_unit: float = 1.0

    @property
    def key(self) -> str:
        """The suffix of this metric's keys in results, as in `retain_test_accuracy`."""
        return self.name.lower().replace(" ", "_").replace("-", "_")

    @property
    def degradation_label(self) -> str:
        """The start of a check's title, such as "Decrease in accuracy"."""
        return f"{'Decrease' if self.unit == POINTS else 'Increase'} in {self.name}"

    def compute_degradation(self, before: float, after: float) -> float:
        """Return how much worse the mean error `after` is than `before`, in `unit`."""
        score_before, score_after = self.convert_error(before), self.convert_error(after)
        if self.unit == POINTS:
            return self.points_per_unit * (score_before - score_after)
        return 100 * (score_after - score_before) / max(abs(score_before), MIN_DENOMINATOR)


def _to_percent_correct(error: float) -> float:
    return 100 * (1 - error)


ACCURACY = Metric("accuracy", POINTS, _to_percent_correct, uses_correct_counts=True)
F1 = Metric("F1", POINTS, _to_percent_correct)
DICE = Metric("Dice", POINTS, _to_percent_correct)
C_INDEX = Metric("C-index", POINTS, lambda error: 1 - error, is_pairwise=True, points_per_unit=100)
RMSE = Metric("RMSE", PERCENT, lambda error: math.sqrt(max(error, 0)))
PERPLEXITY = Metric("perplexity", PERCENT, lambda error: math.exp(min(error, MAX_EXPONENT)))
LOSS = Metric("loss", PERCENT, lambda error: error)
LOG_LOSS = Metric("log loss", PERCENT, lambda error: error)

# The columns of a tensor of per-row metrics.
ROW_LOSS, ERROR, RAW_ERROR, SIZE = range(4)


@dataclass(frozen=True)
class ErrorSums:
    """Two models on the same rows. `w` is an id's size, and `d` the increase in its mean error."""

    size: float = 0.0  # Σw
    before: float = 0.0  # Σw·error
    after: float = 0.0
    raw: float = 0.0  # `after`, in the targets' original units
    squared_sizes: float = 0.0  # Σw²
    products: float = 0.0  # Σw²d
    squares: float = 0.0  # Σw²d²

    @classmethod
    def from_row_metrics(
        cls, before: Tensor, after: Tensor, id_indices: np.ndarray | None = None
    ) -> ErrorSums:
        """Sum two tensors of per-row metrics. Without `id_indices`, no two rows share an id."""
        sizes, error, raw_error = after.numpy().T[[SIZE, ERROR, RAW_ERROR]]
        totals = sizes * np.stack([before.numpy()[:, ERROR], error, raw_error])
        increases = totals[1] - totals[0]
        if id_indices is not None:
            sizes, increases = sum_by_id(sizes, id_indices), sum_by_id(increases, id_indices)
        parts = sizes, *totals, sizes * sizes, sizes * increases, increases * increases
        return cls(*(float(part.sum()) for part in parts))

    def compute_score(self, metric: Metric) -> float | None:
        """Return the second model's score in the targets' units, or None if there are no rows."""
        return metric.convert_error(self.raw / self.size) if self.size else None

    def compute_degradation(self, metric: Metric, z: float) -> Interval | None:
        """Return the degradation of `metric`, with the delta-method interval of a ratio of sums."""
        if not self.size or (effective_count := self.size**2 / self.squared_sizes) < 2:
            return None
        before, increase = self.before / self.size, (self.after - self.before) / self.size
        scatter = self.squares - 2 * increase * self.products + increase**2 * self.squared_sizes
        radius = (
            z * math.sqrt(max(scatter, 0) * effective_count / (effective_count - 1)) / self.size
        )
        if metric.is_pairwise:  # a U-statistic of order 2 has twice the error of its rows' mean
            radius *= 2
        return Interval(
            *(
                metric.compute_degradation(before, before + increase + offset)
                for offset in (0, -radius, radius)
            )
        )
