"""Checks of how much a model's primary metric has degraded, in the metric's unit."""

from fedunlearn.core.check_results import DEGRADATION_ADVICE, Check, evaluate_threshold
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.core.intervals import compute_paired_interval
from fedunlearn.core.metrics import Metric

# A model's error falls with about this power of its number of rows (Hestness et al., 2017).
LEARNING_CURVE_EXPONENT = 0.1
MAX_FORGET_FRACTION = 0.99


def compute_expected_error_increase(forget_fraction: float) -> float:
    """Return the relative rise in a retrained model's error without that fraction of its rows."""
    return (1 - min(forget_fraction, MAX_FORGET_FRACTION)) ** -LEARNING_CURVE_EXPONENT - 1


def evaluate_degradation(
    code: str,
    title: str,
    statistics: EvaluationStatistics,
    limit: float,
    resolution: float,
    z: float,
    metric: Metric,
) -> Check:
    """Compare the degradation of `metric` on the holdout rows with `limit`.

    The limit grows by the degradation that the removal would cause in a retrained model too.
    """
    if metric.uses_correct_counts:
        degradation = compute_paired_interval(
            statistics.newly_incorrect_count,
            statistics.newly_correct_count,
            statistics.holdout_count,
            z,
            statistics.change_pairs,
        )
        limit += 100 * statistics.tolerated_count / max(statistics.holdout_count, 1)
    else:
        sums = statistics.errors
        degradation = sums.compute_degradation(metric, z)
        if sums.size:
            error = sums.before / sums.size
            forget_fraction = statistics.tolerated_count / max(statistics.holdout_count, 1)
            increase = compute_expected_error_increase(forget_fraction) * abs(error)
            limit += metric.compute_degradation(error, error + increase)
    return evaluate_threshold(
        code, title, degradation, (None, limit), resolution, DEGRADATION_ADVICE, unit=metric.unit
    )
