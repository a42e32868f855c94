"""Checks of a model's utility: overall, by client and by class."""

from dataclasses import replace

from fedunlearn.core.check_results import (
    DEGRADATION_ADVICE,
    Check,
    Status,
    evaluate_threshold,
)
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.degradation import evaluate_degradation
from fedunlearn.core.evaluation_statistics import (
    ClassCounts,
    ClientCheckCounts,
    EvaluationStatistics,
)
from fedunlearn.core.intervals import Interval, compute_paired_interval, compute_wilson_interval
from fedunlearn.core.metrics import ACCURACY, PERCENT, POINTS, Metric
from fedunlearn.federation.server.federation import Federation
from fedunlearn.unlearning.checks.evaluation import (
    AGGREGATE_KEY,
    COMPARISON_COUNTS,
    MIN_CLASS_HOLDOUT_COUNT,
    StatisticsByClient,
    compute_class_recall_tolerances,
    compute_z_score,
)

# A small error on training rows differs by many percent from one training to the next.
TRAINING_LIMIT_FACTORS = {POINTS: 1, PERCENT: 5}
BELOW_CHANCE_NOTE = "The model's accuracy on such data is now below chance. Try method=auto."
DISTRIBUTION_SHIFT_NOTE = (
    "The model has become much worse on the withdrawing clients' data. If its distribution differs"
    " from the other clients', retraining would degrade too. Only method=retrain can tell."
)
CLIENTS_INCONCLUSIVE_NOTE = "The local check was inconclusive at some clients."


def check_utility(
    statistics: EvaluationStatistics, config: ChecksConfig, z: float, metric: Metric = ACCURACY
) -> Check:
    """Limit the degradation of `metric` on the retained holdout rows to `config.utility`.

    Few rows give so wide an interval that a collapsed model could be inconclusive. So a significant
    degradation whose estimate is far above the limit fails too.
    """
    title = f"{metric.degradation_label} on retained holdout data"
    check = evaluate_degradation(
        "utility.held_out", title, statistics, config.utility, config.resolution, z, metric
    )
    if (check.low or 0) > 0 and check.excess > 2 * config.resolution:
        return replace(check, status=Status.FAIL, note=DEGRADATION_ADVICE)
    return check


def check_worst_client(
    statistics_by_client: StatisticsByClient,
    config: ChecksConfig,
    num_comparisons: int,
    metric: Metric = ACCURACY,
) -> Check:
    """Limit the degradation at each client to `config.worst_client`, and return the worst check."""
    aggregate = statistics_by_client.get(AGGREGATE_KEY)
    if aggregate and aggregate.client_checks.client_count:
        return _check_failed_client_count(aggregate.client_checks, config, num_comparisons, metric)
    title = f"{metric.degradation_label} at the worst client"
    statistics_by_title = {
        f"{title} (client {name})": statistics
        for name, statistics in statistics_by_client.items()
        if statistics.holdout_count
    } or {title: EvaluationStatistics()}
    z = compute_z_score(config, num_comparisons * len(statistics_by_title))
    limit = config.worst_client
    checks = [
        evaluate_degradation("worst_client", client_title, statistics, limit, limit, z, metric)
        for client_title, statistics in statistics_by_title.items()
    ]
    return max(checks, key=lambda check: (check.status.severity, check.value or 0))


def _check_failed_client_count(
    counts: ClientCheckCounts, config: ChecksConfig, num_comparisons: int, metric: Metric
) -> Check:
    """Require that no client failed its local check.

    The interval runs from the number of clients that failed to the number that did not pass.
    """
    levels = zip(COMPARISON_COUNTS, counts.passed_counts, strict=True)
    passed_count = next((count for level, count in levels if level >= num_comparisons), 0)
    check = evaluate_threshold(
        "worst_client.count",
        f"Clients whose local check shows a degradation over {config.worst_client:g} {metric.unit}",
        Interval(counts.failed_count, counts.failed_count, counts.client_count - passed_count),
        limits=(None, 0),
        resolution=0,
        above=DEGRADATION_ADVICE,
        unit="clients",
    )
    if check.status is Status.INCONCLUSIVE:
        return replace(check, note=CLIENTS_INCONCLUSIVE_NOTE)
    return check


def check_worst_class(
    federation: Federation,
    statistics: EvaluationStatistics,
    config: ChecksConfig,
    num_comparisons: int,
    min_holdout_count: float = MIN_CLASS_HOLDOUT_COUNT,
) -> Check:
    """Limit each class's decrease in recall to `config.worst_class`, and return the worst check.

    A class with fewer than `min_holdout_count` holdout rows is measured on its training rows. Their
    limit includes the baseline's generalization gap, which came from memorization.
    """
    spec, limit = federation.spec, config.worst_class
    tolerances = compute_class_recall_tolerances(federation)
    holdout, training = statistics.holdout_by_class, statistics.training_by_class
    if federation.task.metric.uses_correct_counts:
        decrease_count = statistics.newly_incorrect_count - statistics.newly_correct_count
        baseline_count = statistics.correct_count + decrease_count
        holdout_recall = baseline_count / max(statistics.holdout_count, 1)
    else:
        holdout_recall = sum(_count_baseline_correct(holdout)) / max(sum(holdout.sample_counts), 1)
    holdout_correct, training_correct = map(_count_baseline_correct, (holdout, training))
    title = "Decrease in recall of the worst class"
    z = compute_z_score(config, num_comparisons * spec.classes)
    checks = []
    for index in range(spec.classes):
        holdout_count = holdout.sample_counts[index] if holdout.sample_counts else 0
        training_count = training.sample_counts[index] if training.sample_counts else 0
        uses_training = training_count > 0 and holdout_count < min_holdout_count
        if not (sample_count := training_count if uses_training else holdout_count):
            continue
        counts = training if uses_training else holdout
        recall = (training_correct if uses_training else holdout_correct)[index] / sample_count
        class_limit = limit + 100 * tolerances[index] * recall
        if uses_training:
            generalization_gap = 100 * max(0, recall - holdout_recall)
            class_limit += generalization_gap if statistics.holdout_count else 2 * config.resolution
        decrease = compute_paired_interval(
            counts.newly_incorrect_counts[index],
            counts.newly_correct_counts[index],
            sample_count,
            z,
            counts.get_pairs(index),
        )
        class_title = f"{title} (class {spec.labels[index] if spec.labels else index})"
        checks.append(
            evaluate_threshold(
                "worst_class", class_title, decrease, (None, class_limit), limit, DEGRADATION_ADVICE
            )
        )
    if not statistics.holdout_count:  # training rows can show a degradation, but not rule one out
        checks = [check for check in checks if check.status is not Status.PASS]
    checks = checks or [evaluate_threshold("worst_class", title, None, (None, limit), limit)]
    return max(checks, key=lambda check: (check.status.severity, check.excess))


def _count_baseline_correct(counts: ClassCounts) -> list[int]:
    """Return, for each class, the number of rows that the baseline model predicted correctly."""
    columns = counts.correct_counts, counts.newly_incorrect_counts, counts.newly_correct_counts
    return [
        correct + newly_incorrect - newly_correct
        for correct, newly_incorrect, newly_correct in zip(*columns, strict=True)
    ]


def check_training_fit(
    federation: Federation, statistics: EvaluationStatistics, config: ChecksConfig, slack: float
) -> Check:
    """Limit the degradation on the retained training rows to `config.utility + slack`.

    Less data makes a model generalize worse, but does not stop it from fitting its training rows.
    """
    metric, limit = federation.task.metric, config.utility + slack
    if metric.uses_correct_counts:
        counts = statistics.training_by_class
        tolerances = compute_class_recall_tolerances(federation)
        pairs = zip(_count_baseline_correct(counts), tolerances, strict=False)
        training_statistics = EvaluationStatistics(
            holdout_count=sum(counts.sample_counts),
            newly_incorrect_count=sum(counts.newly_incorrect_counts),
            newly_correct_count=sum(counts.newly_correct_counts),
            change_pairs=statistics.training_change_pairs,
            tolerated_count=sum(count * tolerance for count, tolerance in pairs),
        )
    else:
        training_statistics = EvaluationStatistics(errors=statistics.training_errors)
        limit *= TRAINING_LIMIT_FACTORS[metric.unit]
    title, z = f"{metric.degradation_label} on retained training data", compute_z_score(config)
    return evaluate_degradation(
        "utility.training", title, training_statistics, limit, config.resolution, z, metric
    )


def check_withdrawing_clients(
    statistics: EvaluationStatistics,
    class_count: int,
    config: ChecksConfig,
    z: float,
    metric: Metric = ACCURACY,
) -> Check:
    """Check `metric` on the withdrawing clients' holdout rows, which represent their population.

    Retraining without their data could cause any degradation there, so only an accuracy far below
    chance fails: that is typical of a model that was trained against the data.
    """
    withdrawing = EvaluationStatistics(
        holdout_count=statistics.withdrawing_sample_count,
        newly_incorrect_count=statistics.withdrawing_newly_incorrect_count,
        newly_correct_count=statistics.withdrawing_newly_correct_count,
        tolerated_count=statistics.withdrawing_tolerated_count,
        errors=statistics.withdrawing_errors,
        change_pairs=statistics.withdrawing_change_pairs,
    )
    title = f"{metric.degradation_label} on the withdrawing clients' holdout rows"
    limit = config.worst_client
    check = evaluate_degradation("leaver", title, withdrawing, limit, limit, z, metric)
    if check.status is not Status.FAIL:
        return check
    accuracy = compute_wilson_interval(
        statistics.withdrawing_correct_count,
        statistics.withdrawing_sample_count,
        z,
        statistics.withdrawing_correct_pairs,
    )
    if (
        metric.uses_correct_counts
        and accuracy is not None
        and accuracy.high < 100 / class_count - 2 * config.resolution
    ):
        return replace(check, note=BELOW_CHANCE_NOTE)
    return replace(check, status=Status.INCONCLUSIVE, note=DISTRIBUTION_SHIFT_NOTE)
