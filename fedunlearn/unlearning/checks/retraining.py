"""The checks of a retrained model. It never saw the forget data, so only its utility is tested."""

import math
from dataclasses import replace
from typing import Any

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.unlearning.checks.discrimination import detect_collapse
from fedunlearn.unlearning.checks.evaluation import (
    StatisticsByClient,
    compute_z_score,
    evaluate_models,
    sum_statistics,
)
from fedunlearn.unlearning.checks.suite import run_utility_checks
from fedunlearn.unlearning.checks.utility import check_training_fit, check_worst_class

SETTINGS_MISMATCH_ADVICE = (
    "Retraining fits even its training rows much worse than the adopted model did. Correct the"
    " run's settings in the request, such as train.lr=0.05 train.rounds=100."
)
UNDERTRAINING_ADVICE = (
    "Retraining fits even its training rows much worse than before. Check the clients' files. If"
    " the retained rows just need more rounds, use accept=true, and then raise train.rounds."
)
DEGRADATION_NOTE = (
    "Past the limit, but the removal is exact, so it does not stop the request. The forget data may"
    " have been needed for this score. Further training may recover some of it."
)


def check_retrained_model(
    federation: Federation,
    original: Weights,
    weights: Weights,
    config: ChecksConfig,
    trained_elsewhere: bool,
) -> tuple[StatisticsByClient, StatisticsByClient, list[Check]]:
    """Return the statistics of both models and the utility checks, in one round trip."""
    options = get_evaluation_options(federation)
    before, after = evaluate_models(federation, [original, weights], **options)
    return before, after, check_statistics(federation, after, config, trained_elsewhere)


def get_evaluation_options(federation: Federation) -> dict[str, Any]:
    """Return the fields of the `Evaluate` query for a retrained model."""
    return {"training_classes": list(range(federation.spec.classes)), "watermark_strength": 0.0}


def check_statistics(
    federation: Federation, after: StatisticsByClient, config: ChecksConfig, trained_elsewhere: bool
) -> list[Check]:
    """Return the utility checks. One fails only if the model has collapsed on its training rows."""
    # `leaver` detects training against the forget rows, which a retraining cannot do.
    checks = [
        check for check in run_utility_checks(federation, after, config) if check.name != "leaver"
    ]
    failures = _find_collapses(
        federation, checks, sum_statistics(after.values()), config, trained_elsewhere
    )
    return [failures.get(check.name, downgrade_failure(check)) for check in checks]


def downgrade_failure(check: Check) -> Check:
    """Return `check` as inconclusive if it failed: lower utility must not block exact removal."""
    if check.status is not Status.FAIL:
        return check
    return replace(check, status=Status.INCONCLUSIVE, note=DEGRADATION_NOTE)


def describe_finding(check: Check) -> str:
    """Return a note on a forgetting check that a retrained model does not meet."""
    return (
        f"{check.title}: {check.formatted_value}, with a limit of {check.formatted_limit}. The"
        " removal is exact, so the cause lies in the retained data, or in chance."
    )


def _find_collapses(
    federation: Federation,
    checks: list[Check],
    statistics: EvaluationStatistics,
    config: ChecksConfig,
    trained_elsewhere: bool,
) -> dict[str, Check]:
    """Return the failed checks on the retained training rows, by name.

    The limit is tighter if `trained_elsewhere`, since the training settings are then unverified.
    """
    holdout_check = checks[0]
    if not trained_elsewhere:
        slack = 2 * config.resolution
    else:
        slack = 0.0 if statistics.holdout_count else config.resolution
    collapse_checks = []
    if not statistics.holdout_count or holdout_check.excess > 0:
        collapse_checks.append(check_training_fit(federation, statistics, config, slack))
    if trained_elsewhere and any(
        check.name == "worst_class" and check.excess > 0 for check in checks
    ):
        collapse_checks.append(check_worst_class(federation, statistics, config, 1, math.inf))
    if metric := federation.task.discrimination:
        sums, min_skill = statistics.training_discrimination, 2 * config.resolution
        if collapse := detect_collapse(
            sums, metric, compute_z_score(config), min_skill, "training"
        ):
            collapse_checks.append(collapse)
    note = SETTINGS_MISMATCH_ADVICE if trained_elsewhere else UNDERTRAINING_ADVICE
    return {
        check.name: replace(check, note=note)
        for check in collapse_checks
        if check.status is Status.FAIL
    }
