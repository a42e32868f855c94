"""Evaluation of models at the clients, and the metrics computed from their statistics."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from statistics import NormalDist
from typing import Any

import numpy as np

from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.core.metrics import LOG_LOSS, Metric
from fedunlearn.federation.server.aggregation import add_values
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import Evaluate, EvaluationReply
from fedunlearn.numerics.models.weights import Weights

StatisticsByClient = dict[str, EvaluationStatistics]
MIN_CLASS_HOLDOUT_COUNT = 100  # rows of one class
AGGREGATE_KEY = ""  # replaces the client's name for a total from secure aggregation
# The numbers of comparisons at which each client checks its degradation locally.
COMPARISON_COUNTS = [4**power for power in range(10)]


def evaluate_models(
    federation: Federation, models: Sequence[Weights], **options: Any
) -> list[StatisticsByClient]:
    """Return each model's statistics by client. The first model is the baseline.

    `options` are further fields of the `Evaluate` query.
    """
    if not federation.privacy.sends_scores:  # noisy counts would be too imprecise for any check
        return [{} for _ in models]
    if "training_classes" in options:
        return _request_statistics(federation, models, **options)
    classes = find_rare_classes(federation)
    statistics_by_model = _request_statistics(
        federation, models, training_classes=classes, **options
    )
    if classes or _is_above_chance(federation, sum_statistics(statistics_by_model[-1].values())):
        return statistics_by_model
    # The holdout rows cannot rule out a constant predictor, but the training rows may.
    classes = list(range(federation.spec.classes))
    return _request_statistics(federation, models, training_classes=classes, **options)


def _is_above_chance(federation: Federation, statistics: EvaluationStatistics) -> bool:
    metric = federation.task.discrimination
    interval = statistics.discrimination.compute_after(compute_z_score(federation.options.checks))
    return metric is None or (interval is not None and interval.low > metric.chance_level)


def _request_statistics(
    federation: Federation, models: Sequence[Weights], **options: Any
) -> list[StatisticsByClient]:
    query = build_evaluation_query(
        federation, models, **{"watermark_strength": federation.train.marks} | options
    )
    replies = request_evaluation(federation, query, ReplySpec(EvaluationReply))
    return group_statistics_by_model(replies, len(models))


def request_evaluation[R: EvaluationReply](
    federation: Federation, query: Evaluate, expected: ReplySpec[R]
) -> dict[str, R]:
    """Return each client's reply to `query`, or under secure aggregation only their total."""

    def find_error(reply: R) -> str | None:
        return None if len(reply.statistics) == len(query.models) else "skipped a model"

    expected, clients = replace(expected, validator=find_error), federation.clients.all_clients
    if federation.privacy.masks_replies:
        query = _add_client_checks(federation, query)
        return {AGGREGATE_KEY: federation.aggregate_replies(query, clients, expected)}
    with federation.progress.stage("Checking"):  # by client, for the check of the worst one
        return dict(federation.query_each_client(query, clients, expected))


def group_statistics_by_model(
    replies: Mapping[str, EvaluationReply], model_count: int
) -> list[StatisticsByClient]:
    """Return each model's statistics by client."""
    return [
        {name: reply.statistics[index] for name, reply in replies.items()}
        for index in range(model_count)
    ]


def build_evaluation_query(
    federation: Federation, models: Sequence[Weights], **options: Any
) -> Evaluate:
    """Return the query that evaluates `models`, with the tolerances for the request's data."""
    return Evaluate(
        models=list(models),
        recall_tolerances=compute_class_recall_tolerances(federation),
        forget_fraction=compute_forget_fraction(federation),
        **options,
    )


def compute_forget_fraction(federation: Federation) -> float:
    """Return the fraction of all training rows that the request removes."""
    clients = federation.clients
    return clients.forget_rows / max(clients.forget_rows + clients.retained_rows, 1)


def _add_client_checks(federation: Federation, query: Evaluate) -> Evaluate:
    """Make each client check its degradation locally, since a total cannot show the worst one."""
    config = federation.options.checks
    scoring_clients = federation.clients.select_names(lambda client: client.can_score)
    comparison_counts = [] if query.retained_only else COMPARISON_COUNTS
    z_scores = [
        compute_z_score(config, count * max(len(scoring_clients), 1)) for count in comparison_counts
    ]
    return replace(query, client_limit=config.worst_client, client_z_scores=z_scores)


def find_rare_classes(federation: Federation) -> list[int]:
    """Return the classes with too few holdout rows to show a decrease in recall."""
    if not federation.task.has_class_statistics:
        return [] if federation.clients.can_score else [0]
    scored_counts = np.zeros(federation.spec.classes)
    min_scored_count = federation.query_context.privacy.min_scored
    for client in federation.clients.values():
        holdout_counts = (
            client.held_out
            * np.array(client.retained_by_class)
            / max(sum(client.retained_by_class), 1)
        )
        scored_counts[: len(holdout_counts)] += holdout_counts * (
            holdout_counts >= min_scored_count
        )
    is_rare = scored_counts < MIN_CLASS_HOLDOUT_COUNT
    has_rows = federation.clients.count_rows_by_class(federation.spec.classes)[1] > 0
    # The AUROC of a single rare class needs the rows of the other classes as negatives.
    return np.flatnonzero(is_rare | ((is_rare & has_rows).sum() == 1)).tolist()


def compute_class_recall_tolerances(federation: Federation) -> list[float]:
    """Return the fraction of each class's recall that the request may cost.

    It is the cube of the fraction of the class's rows that are removed: removing a tenth of a
    class costs almost nothing, and removing all of it costs all of its recall.
    """
    counts = federation.clients.count_rows_by_class(federation.spec.classes)
    return ((counts[0] / counts.sum(0).clip(min=1)) ** 3).tolist()


def sum_statistics(statistics: Iterable[EvaluationStatistics]) -> EvaluationStatistics:
    """Return the field-wise sum of `statistics`."""
    return reduce(add_values, statistics, EvaluationStatistics())


def compute_metrics(
    federation: Federation, statistics_by_client: StatisticsByClient
) -> dict[str, float | None]:
    """Return a model's holdout, forget and watermark metrics, by their keys in results."""
    summed, metric = sum_statistics(statistics_by_client.values()), federation.task.metric
    forget_count = summed.matched_count + summed.class_sample_count
    watermarks = add_values(summed.row_watermarks, summed.class_watermarks)
    forget_score = summed.forget_errors.compute_score(metric)
    if metric.uses_correct_counts and forget_count:
        forget_score = (
            100 * (summed.forget_correct_count + summed.class_correct_count) / forget_count
        )
    return {
        "marks_z": watermarks.z_score if watermarks.squares else None,
        f"held_out_{metric.key}": compute_holdout_score(summed, metric),
        f"forget_{metric.key}": forget_score,
    } | get_discrimination_metrics(federation, summed, "held_out")


def get_discrimination_metrics(
    federation: Federation, statistics: EvaluationStatistics, prefix: str
) -> dict[str, float | None]:
    """Return the measured discrimination metric and log loss, with `prefix` on their keys."""
    scores = {LOG_LOSS.key: statistics.log_losses.compute_score(LOG_LOSS)}
    if metric := federation.task.discrimination:
        scores[metric.key] = statistics.discrimination.get_score(metric)
    return {f"{prefix}_{key}": value for key, value in scores.items() if value is not None}


def compute_holdout_score(statistics: EvaluationStatistics, metric: Metric) -> float | None:
    """Return `metric` on the retained holdout rows, or None if there are none."""
    if not metric.uses_correct_counts:
        return statistics.errors.compute_score(metric)
    return (
        100 * statistics.correct_count / statistics.holdout_count
        if statistics.holdout_count
        else None
    )


def compute_client_scores(
    federation: Federation, statistics_by_client: StatisticsByClient
) -> dict[str, float]:
    """Return the holdout score of each client that reported one in plaintext."""
    scores = {
        name: compute_holdout_score(statistics, federation.task.metric)
        for name, statistics in sorted(statistics_by_client.items())
    }
    return {
        name: score for name, score in scores.items() if score is not None and name != AGGREGATE_KEY
    }


def compute_z_score(config: ChecksConfig, num_comparisons: int = 1) -> float:
    """Return the two-sided critical value at `config.confidence`, with Bonferroni's correction."""
    return NormalDist().inv_cdf(1 - (1 - config.confidence) / 2 / num_comparisons)
