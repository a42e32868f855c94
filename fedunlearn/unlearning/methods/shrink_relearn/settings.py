"""The settings of `method=shrink_relearn`, which `method=auto` accepts too."""

from fedunlearn.core.config.fields import (
    BelowOne,
    Count,
    Natural,
    NonNegative,
    Positive,
    PositiveFraction,
    define_record,
)


@define_record
class ShrinkRelearnSettings:
    """K is the curvature of the retained rows, and t the threshold between high and low values."""

    budget: Positive = 1.2  # the maximum cost, in retrainings
    thorough: bool = False  # start with the settings of a stronger second attempt
    # Shrinking, which removes what the model has memorized.
    directions: Positive = 0.3  # the number kept for each retained row; this sets t
    kept: PositiveFraction = 0.8  # the fraction at the highest curvature, which K may overestimate
    shrinkings: Natural = 2  # one before each of the first rounds
    escalation: Positive = 2.0  # a second attempt divides or multiplies `directions` by this
    # Relearning.
    rounds: Count = 6
    long_rounds: Count = 10  # for a second attempt, and for SGD with fewer than `few_rows` rows
    few_rows: Natural = 10_000
    rate: Positive = 1.0  # as a fraction of train.lr; it decays in the last three rounds
    # The server's Newton step after each round but the last.
    trust: NonNegative = 0.04  # the trust region radius, as stepᵀ K step; 0 disables the step
    damping: Positive = 0.5  # in units of t
    momentum: BelowOne = 0.7
    # The estimate of K.
    factor_rows: Count = 2500
    factor_clients: Count = 32
    temperature: Positive = 2.0  # of the softmax, so that well-fitted rows contribute too
    # The minimum t and damping, in units of the curvature that one round can fit.
    least_threshold: Positive = 0.01
    least_damping: Positive = 0.1
    # With fewer held-out rows, the checks cannot validate an approximate result's utility.
    least_held_out: Natural = 250
    least_held_out_for_class: Natural = 100  # lower, because a class can be checked directly
