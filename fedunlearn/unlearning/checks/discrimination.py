"""Checks that a model still separates its outcomes, which accuracy hides if positives are rare."""

from dataclasses import replace

from fedunlearn.core.check_results import DEGRADATION_ADVICE, Check, Status, evaluate_threshold
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.degradation import compute_expected_error_increase
from fedunlearn.core.discrimination import DiscriminationMetric, DiscriminationSums
from fedunlearn.core.metrics import LOG_LOSS, ErrorSums

COLLAPSE_MARGIN = 10.0  # points above chance, from which a model never counts as collapsed
# A sound model's confidence alone moves its log loss by this many percent. The second value is for
# an original whose log loss is worse than a constant predictor's.
CALIBRATION_TOLERANCE, MISCALIBRATED_TOLERANCE = 25.0, 100.0
COLLAPSE_NOTE = (
    "The original model separated these outcomes, and this one is close to a constant predictor. "
    + DEGRADATION_ADVICE
)
CONSTANT_LOG_LOSS_NOTE = (
    "The log loss is within its limit, but no lower than a constant predictor's."
)


def check_discrimination(
    sums: DiscriminationSums,
    metric: DiscriminationMetric,
    config: ChecksConfig,
    z: float,
    forget_fraction: float,
) -> Check:
    """Limit the decrease of `metric` on holdout rows to `config.utility` points.

    The limit grows with what the loss of `forget_fraction` of the rows costs a retrained model.
    """
    limit = config.utility
    if sums.row_count:
        error = 100 * (1 - sums.before / sums.row_count)
        limit += 100 * sums.tolerated / sums.row_count
        limit += error * compute_expected_error_increase(forget_fraction)
    title = f"Decrease in {metric.name} on retained holdout data"
    decrease = sums.compute_decrease(z)
    return evaluate_threshold(
        "discrimination.held_out",
        title,
        decrease,
        (None, limit),
        config.resolution,
        DEGRADATION_ADVICE,
    )


def detect_collapse(
    sums: DiscriminationSums,
    metric: DiscriminationMetric,
    z: float,
    min_skill: float,
    split: str,
) -> Check | None:
    """Return a failed check if the model has clearly fallen to near chance, and otherwise None.

    The original must be more than `min_skill` points above chance. A sound model may lose all that
    the original memorized, so this is also valid where `split` is "training".
    """
    before, after = sums.compute_before(z), sums.compute_after(z)
    if before is None or after is None or (skill := before.low - metric.chance_level) <= min_skill:
        return None
    minimum = metric.chance_level + min(skill / 2, COLLAPSE_MARGIN)
    if after.high >= minimum:
        return None
    return Check(
        name="discrimination",
        code=f"discrimination.{split}_collapse",
        title=f"The model's {metric.name} on retained {split.replace('held_out', 'holdout')} data",
        status=Status.FAIL,
        lower_limit=minimum,
        note=COLLAPSE_NOTE,
        **after._asdict(),
    )


def check_log_loss(
    sums: ErrorSums, constant_loss: float, tolerated_fraction: float, config: ChecksConfig, z: float
) -> Check:
    """Limit the increase in log loss to half of the original's lead over a constant predictor.

    `constant_loss` is that predictor's log loss. `tolerated_fraction` is the fraction of retained
    rows whose class the request removes, for which the loss may return to that level.
    """
    limit, is_no_better_than_constant = config.utility + CALIBRATION_TOLERANCE, False
    if sums.before > 0:
        before, after = sums.before / sums.size, sums.after / sums.size
        advantage = LOG_LOSS.compute_degradation(before, constant_loss)
        tolerance = (
            max(advantage / 2, CALIBRATION_TOLERANCE) if advantage > 0 else MISCALIBRATED_TOLERANCE
        )
        limit = config.utility + tolerance + 100 * tolerated_fraction * constant_loss / before
        is_no_better_than_constant = before < constant_loss <= after
    title = f"{LOG_LOSS.degradation_label} on retained holdout data"
    increase = sums.compute_degradation(LOG_LOSS, z)
    check = evaluate_threshold(
        "log_loss.held_out",
        title,
        increase,
        (None, limit),
        config.resolution,
        DEGRADATION_ADVICE,
        unit="percent",
    )
    if is_no_better_than_constant and check.status is Status.PASS:
        return replace(check, status=Status.INCONCLUSIVE, note=CONSTANT_LOG_LOSS_NOTE)
    return check
