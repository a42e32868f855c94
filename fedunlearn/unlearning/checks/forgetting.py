"""Checks that a model no longer shows the forget data. They need no retrained model."""

import math
from dataclasses import replace

from fedunlearn.core.check_results import Check, Status, evaluate_threshold
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.core.intervals import Interval, compute_wilson_interval
from fedunlearn.core.metrics import ACCURACY, Metric
from fedunlearn.core.requests import Request
from fedunlearn.unlearning.checks.evaluation import compute_z_score
from fedunlearn.unlearning.checks.watermarks import (
    MAX_REMAINING_FRACTION,
    WatermarkPool,
    check_watermarks,
)

CLASS_WATERMARK_CODE = "marks.class"
UNDER_FORGETTING_ADVICE = (
    "Try a stronger setting (a larger method.alpha, more method.rounds), or method=auto."
)
OVER_FORGETTING_ADVICE = (
    "Forget rows now stand out as unusually hard. Try a weaker setting. If they were mislabelled"
    " or unusual to begin with, retraining would do the same, and accept=true is right."
)
ATYPICAL_ROWS_NOTE = "These rows are harder than holdout rows, as they would be after retraining."
PERSISTENT_GAP_NOTE = (
    "The original model had a significant gap, and most of it remains. " + UNDER_FORGETTING_ADVICE
)
UNPREDICTED_CLASS_NOTE = (
    "The original model did not predict the class either, so this cannot show forgetting."
)


def compute_membership_gap(statistics: EvaluationStatistics, z: float) -> Interval | None:
    """Return the forget rows' advantage over matched unseen rows, in points, if measured."""
    if not statistics.matched_count:
        return None
    value = (
        100
        * (statistics.forget_correct_count - statistics.expected_correct_count)
        / statistics.matched_count
    )
    radius = 100 * z * math.sqrt(statistics.gap_variance) / statistics.matched_count
    return Interval(value, value - radius, value + radius)


def _check_membership(
    after: Interval | None, before: Interval | None, config: ChecksConfig, metric: Metric
) -> Check:
    title = "Accuracy on forget rows, minus accuracy on similar unseen rows"
    if not metric.uses_correct_counts:
        title = "Chance that a forget row has a lower loss than a holdout row, above 50%"
    limits = (-config.gap, config.gap)
    check = evaluate_threshold(
        "membership",
        title,
        after,
        limits,
        config.resolution,
        UNDER_FORGETTING_ADVICE,
        OVER_FORGETTING_ADVICE,
    )
    if check.is_below_limit and before is not None and before.value < 0:
        return replace(check, status=Status.INCONCLUSIVE, note=ATYPICAL_ROWS_NOTE)
    if check.status is Status.PASS and (before is None or before.low <= 0):
        note = "The original model showed no clear gap either, so this cannot show forgetting."
        return replace(check, status=Status.INCONCLUSIVE, note=note)
    return check


def _has_persistent_gap(check: Check, before: Interval | None) -> bool:
    """Return whether the original's significant gap is still significant, and barely smaller."""
    if before is None or check.value is None or check.low is None:
        return False
    is_significant = min(before.low, check.low) > 0 and check.excess > 0
    return is_significant and check.value > MAX_REMAINING_FRACTION * before.value


def keep_uncorrected_failure(uncorrected: Check, corrected: Check) -> Check:
    """Return the check that is corrected for multiple comparisons, unless `uncorrected` fails."""
    return uncorrected if uncorrected.status is Status.FAIL else corrected


def run_forgetting_checks(
    request: Request,
    before: EvaluationStatistics,
    after: EvaluationStatistics,
    config: ChecksConfig,
    watermark_pool: WatermarkPool,
    has_watermarks: bool,
    metric: Metric = ACCURACY,
    num_comparisons: int = 1,
) -> list[Check]:
    """Return the membership, class and watermark checks that apply to `request`.

    `watermark_pool` has the sums of earlier requests that were too small to test separately.
    """
    checks, z_scores = [], (compute_z_score(config), compute_z_score(config, num_comparisons))
    if request.names_rows:
        original_gap = compute_membership_gap(before, z_scores[0])
        membership_checks = (
            _check_membership(compute_membership_gap(after, z), original_gap, config, metric)
            for z in z_scores
        )
        checks.append(keep_uncorrected_failure(*membership_checks))
        if has_watermarks:
            watermarks = before.row_watermarks, after.row_watermarks
            checks.append(check_watermarks(*watermarks, config, watermark_pool, num_comparisons))
        if checks[0].status is Status.INCONCLUSIVE:
            if checks[-1].status is Status.PASS:  # the watermark test has more power
                del checks[0]
            elif _has_persistent_gap(checks[0], original_gap):
                checks[0] = replace(checks[0], status=Status.FAIL, note=PERSISTENT_GAP_NOTE)
    if request.classes:
        check = keep_uncorrected_failure(
            *(_check_class_accuracy(after, config, z) for z in z_scores)
        )
        could_fail = _check_class_accuracy(before, config, z_scores[0]).status is Status.FAIL
        if check.status is Status.PASS and not could_fail:
            check = replace(check, status=Status.INCONCLUSIVE, note=UNPREDICTED_CLASS_NOTE)
        checks.append(check)
        if has_watermarks:
            check = check_watermarks(
                before.class_watermarks, after.class_watermarks, config, (), num_comparisons
            )
            title = "Watermark z-score of the class's rows"
            checks.append(replace(check, code=CLASS_WATERMARK_CODE, title=title))
    return checks


def _check_class_accuracy(
    statistics: EvaluationStatistics, config: ChecksConfig, z: float
) -> Check:
    accuracy = compute_wilson_interval(
        statistics.class_correct_count,
        statistics.class_sample_count,
        z,
        statistics.class_correct_pairs,
    )
    title, limits = "Accuracy on the forgotten class", (None, config.class_accuracy)
    return evaluate_threshold(
        "class", title, accuracy, limits, config.resolution, above=UNDER_FORGETTING_ADVICE
    )
