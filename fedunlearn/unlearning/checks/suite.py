"""All the checks of an approximate result: of its utility, and of what it has forgotten."""

from functools import reduce

import numpy as np

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.federation.server.aggregation import add_values
from fedunlearn.federation.server.federation import Federation
from fedunlearn.unlearning.checks.discrimination import (
    check_discrimination,
    check_log_loss,
    detect_collapse,
)
from fedunlearn.unlearning.checks.evaluation import (
    StatisticsByClient,
    compute_class_recall_tolerances,
    compute_forget_fraction,
    compute_z_score,
    sum_statistics,
)
from fedunlearn.unlearning.checks.forgetting import keep_uncorrected_failure, run_forgetting_checks
from fedunlearn.unlearning.checks.utility import (
    check_training_fit,
    check_utility,
    check_withdrawing_clients,
    check_worst_class,
    check_worst_client,
)
from fedunlearn.unlearning.checks.watermarks import WatermarkPool


def run_checks(
    federation: Federation,
    before: StatisticsByClient,
    after: StatisticsByClient,
    config: ChecksConfig,
    watermark_pool: WatermarkPool = (),
    num_comparisons: int = 1,
) -> list[Check]:
    """Return the utility checks and the forgetting checks of the model with statistics `after`.

    `num_comparisons` is the number of candidate models that were evaluated on the same rows.
    Selection biases the estimates, so a pass needs an interval that holds for all candidates at
    once. A failure at the uncorrected level still counts.
    """
    utility_checks = map(
        keep_uncorrected_failure,
        run_utility_checks(federation, after, config),
        run_utility_checks(federation, after, config, num_comparisons),
        strict=True,
    )
    forgetting_checks = run_forgetting_checks(
        federation.request,
        sum_statistics(before.values()),
        sum_statistics(after.values()),
        config,
        watermark_pool,
        bool(federation.train.marks),
        federation.task.metric,
        num_comparisons,
    )
    return [*utility_checks, *forgetting_checks]


def run_utility_checks(
    federation: Federation,
    after: StatisticsByClient,
    config: ChecksConfig,
    num_comparisons: int = 1,
) -> list[Check]:
    """Return the checks of a model's utility, starting with the one over all holdout rows."""
    summed, metric = sum_statistics(after.values()), federation.task.metric
    z = compute_z_score(config, num_comparisons)
    overall = check_utility(summed, config, z, metric)
    if not summed.holdout_count:
        training_check = check_training_fit(federation, summed, config, 2 * config.resolution)
        overall = training_check if training_check.status is Status.FAIL else overall
    checks = [overall, check_worst_client(after, config, num_comparisons, metric)]
    if federation.task.has_class_statistics:
        checks.append(check_worst_class(federation, summed, config, num_comparisons))
    if summed.withdrawing_sample_count:
        checks.append(check_withdrawing_clients(summed, federation.spec.classes, config, z, metric))
    return checks + run_discrimination_checks(federation, summed, config, num_comparisons)


def run_discrimination_checks(
    federation: Federation,
    statistics: EvaluationStatistics,
    config: ChecksConfig,
    num_comparisons: int = 1,
) -> list[Check]:
    """Return the checks of the task's discrimination metric and log loss, where it has them."""
    task, clients, z = federation.task, federation.clients, compute_z_score(config, num_comparisons)
    checks = []
    if (metric := task.discrimination) and (statistics.discrimination.row_count or task.has_logits):
        forget_fraction = compute_forget_fraction(federation)
        checks = [
            check_discrimination(statistics.discrimination, metric, config, z, forget_fraction)
        ]
    if metric and not (checks and checks[0].status is Status.FAIL):
        splits = {
            "held_out": statistics.discrimination,
            "training": statistics.training_discrimination,
        }
        collapses = (
            detect_collapse(sums, metric, z, config.resolution, split)
            for split, sums in splits.items()
        )
        checks = [check for check in collapses if check][:1] or checks
    if statistics.log_losses.size:
        # Under secure aggregation, every client's metadata holds the federation's total counts.
        metadata = list(clients.values())[: 1 if federation.privacy.masks_replies else None]
        counts = np.array(reduce(add_values, (client.retained_by_class for client in metadata), []))
        constant_loss = task.compute_constant_log_loss(counts, clients.retained_rows)
        retained_counts = clients.count_rows_by_class(federation.spec.classes)[1]
        tolerated_fraction = float(
            retained_counts @ compute_class_recall_tolerances(federation)
        ) / max(retained_counts.sum(), 1)
        checks.append(
            check_log_loss(statistics.log_losses, constant_loss, tolerated_fraction, config, z)
        )
    return checks


def replace_check(checks: list[Check], replacement: Check) -> list[Check]:
    """Put `replacement` in the position of the check with its name, or else at the end."""
    replaced = [replacement if check.name == replacement.name else check for check in checks]
    return replaced if replacement in replaced else [*checks, replacement]
