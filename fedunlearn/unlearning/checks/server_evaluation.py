"""Evaluation on the rows that the server holds: the test data and the probe."""

from statistics import fmean

from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.client.evaluation import handle_evaluate
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.local_data import LocalData, create_server_site
from fedunlearn.numerics.models.weights import Weights, drop_unchanged_weights
from fedunlearn.unlearning.checks import evaluation


def compute_test_metrics(
    data: LocalData, federation: Federation, weights: Weights
) -> dict[str, float | None]:
    """Return the test metrics on the retained classes, or an empty dict without test data."""
    statistics, metric = evaluate_on_test_data(data, federation, weights), federation.task.metric
    if not statistics.holdout_count:
        return {}
    scores = {f"retain_test_{metric.key}": evaluation.compute_holdout_score(statistics, metric)}
    scores |= evaluation.get_discrimination_metrics(federation, statistics, "retain_test")
    if federation.spec.task.class_weights is not None:
        counts = zip(
            statistics.holdout_by_class.correct_counts,
            statistics.holdout_by_class.sample_counts,
            strict=True,
        )
        recalls = [correct_count / count for correct_count, count in counts if count]
        scores["retain_test_balanced_accuracy"] = 100 * fmean(recalls)
    return scores


def evaluate_on_test_data(
    data: LocalData, federation: Federation, *models: Weights
) -> EvaluationStatistics:
    """Return the last model's statistics on the test data. The first model is the baseline."""
    if data.test is None:
        return EvaluationStatistics()
    forgotten_classes = (federation.forgotten | federation.request).classes
    return evaluate_on_server(data, federation, data.test, list(models), forgotten_classes)


def evaluate_on_server(
    data: LocalData,
    federation: Federation,
    rows: ClientDataset,
    models: list[Weights],
    excluded_classes: list[int],
) -> EvaluationStatistics:
    """Return the last model's statistics on the server's `rows`, without `excluded_classes`."""
    trainable_weights = [
        drop_unchanged_weights(weights, federation.setup.frozen_weights) for weights in models
    ]
    query = evaluation.build_evaluation_query(federation, trainable_weights, retained_only=True)
    return handle_evaluate(
        create_server_site(data, federation, rows, excluded_classes), query
    ).statistics[-1]
