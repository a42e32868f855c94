"""The metrics of the audit: scores, membership attacks, and distances from a retrained model."""

from statistics import fmean

import numpy as np
from torch import Tensor

from fedunlearn.commands.experiments.audit_checks import add_audit_checks, check_recalls
from fedunlearn.commands.experiments.comparison import (
    Z_SCORE,
    Comparison,
    ShadowOutputs,
    compute_detection_auc,
    compute_roc_curve,
)
from fedunlearn.commands.experiments.evaluator import (
    ForgetSetEvaluation,
    ModelEvaluation,
    compute_percentage,
    compute_score,
)
from fedunlearn.core.metrics import LOG_LOSS
from fedunlearn.core.results import ModelResult
from fedunlearn.numerics.attacks.membership import Attack

SHADOW_ATTACKS = ("lira", "ulira", "later_ulira")  # these also report a true positive rate
REPORTED_FALSE_POSITIVE_RATE = 0.01


def fill_result(
    comparison: Comparison,
    result: ModelResult,
    evaluation: ModelEvaluation,
    unlearned_shadows: ShadowOutputs | None = None,
) -> None:
    """Add the metrics of `evaluation` to `result`, and its checks against retraining.

    `unlearned_shadows` are the shadow models after the method of `result`, for U-LiRA.
    """
    _add_utility_metrics(comparison, result, evaluation)
    _add_attack_metrics(comparison, result, evaluation, unlearned_shadows)
    if evaluation is not comparison.retrained:
        add_audit_checks(comparison, result, evaluation)


def _add_utility_metrics(
    comparison: Comparison, result: ModelResult, evaluation: ModelEvaluation
) -> None:
    labels = comparison.audit_sets.test.y
    result.metrics |= _compute_scores(comparison, evaluation)
    if evaluation.log_loss is not None:
        result.metrics[f"retain_test_{LOG_LOSS.key}"] = evaluation.log_loss
    if comparison.discrimination and evaluation.discrimination:
        value = comparison.discrimination.scale * evaluation.discrimination.value
        result.metrics[f"retain_test_{comparison.discrimination.key}"] = value
    if comparison.metric.uses_correct_counts:
        result.metrics |= _compute_accuracy_metrics(comparison, evaluation)
        result.by_class = {
            str(label): compute_percentage(evaluation.test_scores[labels == label])
            for label in labels.unique().tolist()
        }
    if comparison.has_class_weights:
        retained_classes = labels[~comparison.audit_sets.forgotten_class_mask].unique().tolist()
        recalls = [result.by_class[str(label)] for label in retained_classes]
        result.metrics["retain_test_balanced_accuracy"] = fmean(recalls)


def _add_attack_metrics(
    comparison: Comparison,
    result: ModelResult,
    evaluation: ModelEvaluation,
    unlearned_shadows: ShadowOutputs | None,
) -> None:
    metrics = result.metrics
    for name, attack in comparison.run_attacks(evaluation, unlearned_shadows).items():
        if attack is not None:
            metrics |= _compute_attack_metrics(name, attack)
            result.curves[f"roc_{name}"] = compute_roc_curve(attack)
    if (later := evaluation.after_more_rounds) is not None:
        metrics |= {
            f"later_{key}": value
            for key, value in _compute_forget_metrics(comparison, later).items()
        }
        if attack := comparison.run_hard_example_attack(later, evaluation):
            metrics |= _compute_attack_metrics("later_hard", attack)
        if attack := comparison.run_later_ulira(later, unlearned_shadows):
            metrics |= _compute_attack_metrics("later_ulira", attack)
    if evaluation.traces is not None:
        metrics["trace_auc"] = compute_detection_auc(evaluation.traces).value / 100
        metrics["trace_relearnt"] = compute_percentage(evaluation.traces.relearned_scores)
    if comparison.audit_sets.refit and len(comparison.audit_sets.member_indices):
        members, unseen = np.split(evaluation.forget_set.margins > 0, 2)
        metrics["class_gap"] = 100 * float(members.mean() - unseen.mean())


def _compute_attack_metrics(name: str, attack: Attack) -> dict[str, float]:
    metrics = {f"{name}_auc": attack.compute_auc(Z_SCORE).value / 100}
    if name in SHADOW_ATTACKS:
        rate = attack.compute_true_positive_rates(np.array(REPORTED_FALSE_POSITIVE_RATE))
        metrics[f"{name}_tpr"] = 100 * float(rate)
    return metrics


def _compute_scores(comparison: Comparison, evaluation: ModelEvaluation) -> dict[str, float]:
    forgotten_class_mask, key = comparison.audit_sets.forgotten_class_mask, comparison.metric.key
    parts = {
        "retain_train": evaluation.retain_scores,
        "retain_test": evaluation.test_scores[~forgotten_class_mask],
        "forget_test": evaluation.test_scores[forgotten_class_mask],
        "leaver": evaluation.withdrawing_scores,
    }
    scores = {
        f"{prefix}_{key}": compute_score(row_scores, comparison.metric)
        for prefix, row_scores in parts.items()
        if len(row_scores)
    }
    return _compute_forget_metrics(comparison, evaluation.forget_set) | scores


def _compute_forget_metrics(
    comparison: Comparison, forget_set: ForgetSetEvaluation
) -> dict[str, float]:
    metrics = {
        f"forget_train_{comparison.metric.key}": compute_score(forget_set.scores, comparison.metric)
    }
    return metrics | (
        {} if forget_set.backdoor is None else {"backdoor": compute_percentage(forget_set.backdoor)}
    )


def _compute_accuracy_metrics(
    comparison: Comparison, evaluation: ModelEvaluation
) -> dict[str, float | None]:
    candidate = _compute_scores(comparison, evaluation)
    reference = _compute_scores(comparison, comparison.retrained)
    reference_accuracy = reference["retain_test_accuracy"]
    withdrawing = (
        evaluation.withdrawing_probabilities,
        comparison.retrained.withdrawing_probabilities,
    )
    return {
        "leaver_accuracy": compute_percentage(evaluation.withdrawing_scores)
        if len(withdrawing[0])
        else None,
        "leaver_distance": _compute_total_variation(*withdrawing) if len(withdrawing[0]) else None,
        "recall_loss": max(check.value or 0 for check in check_recalls(comparison, evaluation)),
        "test_accuracy": compute_percentage(evaluation.test_scores),
        "average_discrepancy": fmean(
            abs(candidate[key] - reference[key])
            for key in candidate
            if key.startswith(("retain", "forget"))
        ),
        "normalised_accuracy": candidate["retain_test_accuracy"] / reference_accuracy
        if reference_accuracy
        else None,
        "forget_distance": _compute_total_variation(
            evaluation.forget_set.probabilities, comparison.retrained.forget_set.probabilities
        ),
        "test_distance": _compute_total_variation(
            evaluation.test_probabilities, comparison.retrained.test_probabilities
        ),
    }


def _compute_total_variation(first: Tensor, second: Tensor) -> float:
    """Return the mean total variation between two models' predicted probabilities."""
    return float((first - second).abs().sum(1).mean()) / 2
