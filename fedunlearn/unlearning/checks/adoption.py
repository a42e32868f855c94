"""Validation that an adopted model fits the clients' training rows."""

import numpy as np

from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.evaluation_statistics import ClassCounts
from fedunlearn.core.metrics import C_INDEX, LOSS, PERPLEXITY, RMSE, ErrorSums
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.task_statistics import compute_target_statistics
from fedunlearn.numerics.models.encoding import TARGET_SCALE
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.unlearning.checks import evaluation

MIN_SAMPLE_COUNT = 20
MAX_SWAPPED_RECALL = 0.1
MIN_OVERLAP = 25.0  # of Dice or F1
MIN_C_INDEX = 0.52


def require_model_fits_data(federation: Federation, weights: Weights) -> None:
    """Raise an InputError if the model is near chance on the clients' training rows.

    Relearning on rows with another class order or scaling would ruin it, undetected by the checks.
    """
    (statistics_by_client,) = evaluation.evaluate_models(
        federation, [weights], training_classes=list(range(federation.spec.classes))
    )
    statistics = evaluation.sum_statistics(statistics_by_client.values())
    if federation.task.metric.uses_correct_counts:
        _require_matching_classes(federation, statistics.training_by_class)
    else:
        _require_better_than_constant(federation, statistics.training_errors)


def _require_matching_classes(federation: Federation, counts: ClassCounts) -> None:
    if sum(counts.sample_counts) < MIN_SAMPLE_COUNT:
        return
    sample_counts, correct_counts = np.array([counts.sample_counts, counts.correct_counts])
    accuracy = correct_counts.sum() / sample_counts.sum()
    recalls = correct_counts[sample_counts > 0] / sample_counts[sample_counts > 0]
    is_at_chance = len(recalls) > 1 and accuracy < 0.9 and recalls.mean() < 1 / len(recalls) + 0.05
    # A class that is merely hard is seldom predicted. A swapped one is predicted for other rows.
    sizes = np.minimum(sample_counts, counts.predicted_counts)
    swapped_classes = np.flatnonzero(
        (sizes >= MIN_SAMPLE_COUNT) & (correct_counts < MAX_SWAPPED_RECALL * sizes)
    )
    if accuracy < 0.5 or is_at_chance or len(swapped_classes) > 1:
        labels = federation.spec.labels
        names = format_list(labels[index] if labels else index for index in swapped_classes)
        swapped_clause = f", and nearly all of the classes {names}" if names else ""
        class_order = format_list(labels or range(federation.spec.classes), 12)
        raise InputError(
            f"The model misclassifies {1 - accuracy:.0%} of the clients' training rows"
            f"{swapped_clause}. Its outputs must be in the order of the classes here:"
            f" {class_order}. Check that, and the scaling of its inputs. If the model really is"
            " this weak, add accept=true.",
            code="poor-model-fit",
        )


def _require_better_than_constant(federation: Federation, sums: ErrorSums) -> None:
    spec, metric = federation.spec, federation.task.metric
    if (score := sums.compute_score(metric)) is None or metric is LOSS:
        return
    if metric is RMSE:
        scales = compute_target_statistics(spec, federation.clients)[TARGET_SCALE]
        has_target_statistics = any(
            column.count for client in federation.clients.values() for column in client.target_sums
        )
        is_at_chance = has_target_statistics and score > float(scales.square().mean().sqrt())
    elif metric is C_INDEX:
        is_at_chance = score < MIN_C_INDEX
    else:
        is_at_chance = score > 0.9 * spec.outputs if metric is PERPLEXITY else score < MIN_OVERLAP
    if is_at_chance:
        raise InputError(
            f"The model's {metric.name} on the clients' training rows is {score:.3g}, which is no"
            " better than a constant predictor's. Check that its inputs and targets are prepared"
            " as they were in training. If the model really is this weak, add accept=true.",
            code="poor-model-fit",
        )
