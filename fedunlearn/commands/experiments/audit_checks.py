"""The checks of the audit, which compare a model with a retrained one."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedunlearn.commands.experiments.comparison import (
    CHANCE_AUC,
    Z_SCORE,
    Comparison,
    compute_accuracy_difference,
    compute_detection_auc,
    compute_excess_auc,
    subtract_intervals,
)
from fedunlearn.commands.experiments.evaluator import (
    ForgetSetEvaluation,
    ModelEvaluation,
    compute_percentage,
)
from fedunlearn.core.check_results import Check, Status, evaluate_threshold
from fedunlearn.core.discrimination import DiscriminationSums
from fedunlearn.core.intervals import Interval
from fedunlearn.core.metrics import ErrorSums
from fedunlearn.core.results import ModelResult

Limits = tuple[float | None, float]
UTILITY_CHECKS = ("utility", "recall", "discrimination", "leaver")
# Limits in points. Those on accuracies grow by the difference between the two retrainings.
UTILITY_LIMIT = 2.0
FORGET_GAP_LIMIT = 3.0
CLASS_GAP_LIMIT = 1.0
BACKDOOR_LIMIT = 2.0
AUC_LIMIT = 3.0
TRACE_LIMIT = 10.0
WITHDRAWING_LIMIT = 4.0
RECALL_LIMIT = 5.0
WATERMARK_LIMIT = 2.0  # a z-score
RESOLUTION = 5.0
MIN_BACKDOOR_SUCCESS = 50.0  # in the original model, for the backdoor check to have power


def add_audit_checks(
    comparison: Comparison, result: ModelResult, evaluation: ModelEvaluation
) -> None:
    """Set the `audit` and `traces` of `result`, which must have its watermark metric."""
    result.audit = _run_audit_checks(comparison, evaluation)
    result.traces = _run_trace_checks(comparison, evaluation)
    watermark_checks = _check_watermarks(comparison, result.metrics.get("marks_z"))
    if comparison.audit_sets.refit:
        # A class's rows count as traces of it: published methods remove only its prediction.
        membership_check = _check_membership(
            comparison, evaluation.forget_set, comparison.retrained.forget_set, evaluation
        )
        result.traces += [*watermark_checks, membership_check]
    else:
        result.audit += watermark_checks


def drop_inconclusive_forgetting_checks(result: ModelResult) -> None:
    """Remove them from the audit of an exact `result`, whose removal needs no evidence."""
    result.audit, result.traces = (
        [
            check
            for check in checks
            if check.name in UTILITY_CHECKS or check.status is not Status.INCONCLUSIVE
        ]
        for checks in (result.audit, result.traces)
    )


def _run_audit_checks(comparison: Comparison, evaluation: ModelEvaluation) -> list[Check]:
    is_retained = ~comparison.audit_sets.forgotten_class_mask
    candidate, first, second = (
        model.test_scores[is_retained]
        for model in (evaluation, comparison.retrained, comparison.second_retrained)
    )
    limits = (None, UTILITY_LIMIT + _estimate_seed_variation(comparison, first, second))
    name = comparison.metric.name
    title = f"Test {name} on retained data, worse than retraining"
    test_ids = comparison.audit_sets.ids.test[is_retained.numpy()]
    checks = [
        _evaluate_in_metric_unit(
            comparison,
            "utility",
            title,
            _compute_degradation(comparison, first, candidate, test_ids),
            limits,
        )
    ]
    checks += _check_forgetting(
        comparison, evaluation.forget_set, comparison.retrained.forget_set, evaluation
    )
    if comparison.metric.uses_correct_counts:
        checks.append(
            max(
                check_recalls(comparison, evaluation),
                key=lambda check: (check.status.severity, check.excess),
            )
        )
    checks += _check_discrimination(comparison, evaluation, test_ids)
    if len(evaluation.withdrawing_scores):
        candidate, first, second = (
            model.withdrawing_scores
            for model in (evaluation, comparison.retrained, comparison.second_retrained)
        )
        limits = None, max(WITHDRAWING_LIMIT, _estimate_seed_variation(comparison, first, second))
        title = f"Withdrawing clients' holdout rows: {name} worse than retraining"
        decrease = _compute_degradation(
            comparison, first, candidate, comparison.audit_sets.ids.withdrawing_holdout
        )
        checks.append(_evaluate_in_metric_unit(comparison, "leaver", title, decrease, limits))
    if (
        evaluation.after_more_rounds is not None
        and comparison.retrained.after_more_rounds is not None
    ):
        for check in _check_forgetting(
            comparison,
            evaluation.after_more_rounds,
            comparison.retrained.after_more_rounds,
            evaluation,
            is_two_sided=False,
        ):
            title = f"After more rounds: {check.title[0].lower()}{check.title[1:]}"
            checks.append(replace(check, name=f"later_{check.name}", title=title))
    return checks


def _check_discrimination(
    comparison: Comparison, evaluation: ModelEvaluation, id_indices: np.ndarray
) -> list[Check]:
    first, second = comparison.retrained.discrimination, comparison.second_retrained.discrimination
    if comparison.discrimination is None or first is None or second is None:
        return []
    sums = DiscriminationSums.from_estimates(first, evaluation.discrimination, id_indices)
    limits = None, UTILITY_LIMIT + 100 * abs(first.value - second.value)
    title = f"Test {comparison.discrimination.name} on retained data, below retraining"
    return [
        evaluate_threshold(
            "discrimination", title, sums.compute_decrease(Z_SCORE), limits, RESOLUTION
        )
    ]


def check_recalls(comparison: Comparison, evaluation: ModelEvaluation) -> Iterator[Check]:
    """Yield the check of each retained class's test recall against retraining."""
    labels = comparison.audit_sets.test.y
    for label in labels[~comparison.audit_sets.forgotten_class_mask].unique().tolist():
        rows = (labels == label) & ~comparison.audit_sets.forgotten_class_mask
        candidate, first, second = (
            model.test_scores[rows]
            for model in (evaluation, comparison.retrained, comparison.second_retrained)
        )
        limits = (
            None,
            RECALL_LIMIT + abs(compute_percentage(first) - compute_percentage(second)),
        )
        title = f"Recall of class {label}, below retraining"
        decrease = compute_accuracy_difference(
            first, candidate, comparison.audit_sets.ids.test[rows.numpy()]
        )
        yield evaluate_threshold("recall", title, decrease, limits, 2 * RESOLUTION)


def _check_watermarks(comparison: Comparison, candidate: float | None) -> list[Check]:
    if candidate is None or comparison.retrained_watermark_z_score is None:
        return []
    value = candidate - comparison.retrained_watermark_z_score
    interval = Interval(value, value - Z_SCORE, value + Z_SCORE)
    title = "Watermark z-score, above retraining"
    return [
        evaluate_threshold(
            "marks", title, interval, (-WATERMARK_LIMIT, WATERMARK_LIMIT), RESOLUTION
        )
    ]


def _check_membership(
    comparison: Comparison,
    candidate: ForgetSetEvaluation,
    reference: ForgetSetEvaluation,
    evaluation: ModelEvaluation,
) -> Check:
    title = "Hard-example AUC, in points above retraining"
    interval = compute_excess_auc(
        comparison.run_hard_example_attack(candidate, evaluation),
        comparison.run_hard_example_attack(reference, comparison.retrained),
    )
    return evaluate_threshold("hard_auc", title, interval, (None, AUC_LIMIT), RESOLUTION)


def _check_forgetting(
    comparison: Comparison,
    candidate: ForgetSetEvaluation,
    reference: ForgetSetEvaluation,
    evaluation: ModelEvaluation,
    is_two_sided: bool = True,
) -> list[Check]:
    first, second = comparison.retrained.forget_set, comparison.second_retrained.forget_set
    is_class_request = bool(
        comparison.audit_sets.refit
        or (comparison.audit_sets.classes and not len(comparison.audit_sets.member_indices))
    )
    limit = (CLASS_GAP_LIMIT if is_class_request else FORGET_GAP_LIMIT) + _estimate_seed_variation(
        comparison, first.scores, second.scores
    )
    limits, name = (-limit if is_two_sided else None, limit), comparison.metric.name
    title = f"Forget data: {name} better than retraining"
    interval = _compute_degradation(
        comparison, candidate.scores, reference.scores, comparison.audit_sets.ids.forget
    )
    checks = [
        _evaluate_in_metric_unit(
            comparison, f"forget_{comparison.metric.key}", title, interval, limits
        )
    ]
    if not is_class_request:
        checks.append(_check_membership(comparison, candidate, reference, evaluation))
    if comparison.audit_sets.triggered is not None:
        checks.append(_check_backdoor(comparison, candidate, reference))
    return checks


def _check_backdoor(
    comparison: Comparison, candidate: ForgetSetEvaluation, reference: ForgetSetEvaluation
) -> Check:
    forget_sets = (
        candidate,
        reference,
        comparison.original.forget_set,
        comparison.retrained.forget_set,
        comparison.second_retrained.forget_set,
    )
    candidate_mask, reference_mask, original, first, second = (
        forget_set.backdoor for forget_set in forget_sets if forget_set.backdoor is not None
    )
    limits = (
        None,
        BACKDOOR_LIMIT + abs(compute_percentage(first) - compute_percentage(second)),
    )
    title = "Backdoor success, above retraining"
    check = evaluate_threshold(
        "backdoor",
        title,
        compute_accuracy_difference(candidate_mask, reference_mask),
        limits,
        RESOLUTION,
    )
    if check.status is Status.PASS and compute_percentage(original) < MIN_BACKDOOR_SUCCESS:
        note = "The original model had not learned the backdoor, so this shows nothing."
        return replace(check, status=Status.INCONCLUSIVE, note=note)
    return check


def _run_trace_checks(comparison: Comparison, evaluation: ModelEvaluation) -> list[Check]:
    note = "This test cannot tell even the original from a retrained model, so shows nothing."
    return [
        replace(candidate, status=Status.INCONCLUSIVE, note=note)
        if candidate.status is Status.PASS and original.status is not Status.FAIL
        else candidate
        for candidate, original in zip(
            _check_traces(comparison, evaluation),
            _check_traces(comparison, comparison.original),
            strict=True,
        )
    ]


def _check_traces(comparison: Comparison, evaluation: ModelEvaluation) -> list[Check]:
    candidate = evaluation.traces
    first = comparison.retrained.traces
    second = comparison.second_retrained.traces
    if candidate is None or first is None or second is None:
        return []
    seed_variation = abs(compute_detection_auc(first).value - compute_detection_auc(second).value)
    # An AUC below chance is no trace, and retraining often has one.
    excess = subtract_intervals(
        compute_detection_auc(candidate), max(compute_detection_auc(first), CHANCE_AUC)
    )
    title = "AUC of the class's output, in points above retraining"
    detection_check = evaluate_threshold(
        "trace_auc", title, excess, (None, TRACE_LIMIT + seed_variation), TRACE_LIMIT
    )
    seed_variation = abs(
        compute_percentage(first.relearned_scores) - compute_percentage(second.relearned_scores)
    )
    title = "Accuracy after a short relearning, above retraining"
    interval = compute_accuracy_difference(
        candidate.relearned_scores,
        first.relearned_scores,
        comparison.audit_sets.ids.test[comparison.audit_sets.forgotten_class_mask.numpy()],
    )
    return [
        detection_check,
        evaluate_threshold(
            "trace_relearnt", title, interval, (None, TRACE_LIMIT + seed_variation), TRACE_LIMIT
        ),
    ]


def _compute_degradation(
    comparison: Comparison, first: Tensor, second: Tensor, id_indices: np.ndarray | None = None
) -> Interval | None:
    """Return how much worse the row scores `second` are than `first`."""
    if comparison.metric.uses_correct_counts:
        return compute_accuracy_difference(first, second, id_indices)
    return ErrorSums.from_row_metrics(first, second, id_indices).compute_degradation(
        comparison.metric, Z_SCORE
    )


def _estimate_seed_variation(comparison: Comparison, first: Tensor, second: Tensor) -> float:
    return (
        abs(interval.value)
        if (interval := _compute_degradation(comparison, first, second))
        else 0.0
    )


def _evaluate_in_metric_unit(
    comparison: Comparison, name: str, title: str, interval: Interval | None, limits: Limits
) -> Check:
    return replace(
        evaluate_threshold(name, title, interval, limits, RESOLUTION), unit=comparison.metric.unit
    )
