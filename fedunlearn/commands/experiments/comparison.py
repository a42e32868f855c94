"""The reference models of the audit, and the membership attacks that use them."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fedunlearn.commands.experiments.audit_sets import AuditSets
from fedunlearn.commands.experiments.evaluator import (
    ClassTraces,
    ForgetSetEvaluation,
    ModelEvaluation,
)
from fedunlearn.core.discrimination import AUROC, DiscriminationMetric
from fedunlearn.core.intervals import Interval, PairSums, compute_paired_interval
from fedunlearn.core.metrics import ACCURACY, Metric
from fedunlearn.numerics.attacks import membership

Z_SCORE = 1.96
CHANCE_AUC = Interval(50, 50, 50)
FALSE_POSITIVE_RATES = np.logspace(-3, 0, 31)


@dataclass(frozen=True)
class ShadowOutputs:
    """Arrays with a row for each shadow model, over the members and then the unseen rows."""

    margins: np.ndarray
    membership_masks: np.ndarray
    later_margins: np.ndarray | None = None  # after the relearning attack, if it ran on them


@dataclass(frozen=True)
class Comparison:
    """Compares models with `retrained`.

    `second_retrained` has another seed. It estimates the variation between seeds, and is the
    attacker's reference model.
    """

    audit_sets: AuditSets
    original: ModelEvaluation
    retrained: ModelEvaluation
    second_retrained: ModelEvaluation
    shadows: ShadowOutputs | None = None
    retrained_watermark_z_score: float | None = None
    metric: Metric = ACCURACY
    has_class_weights: bool = False
    discrimination: DiscriminationMetric | None = AUROC

    @property
    def _member_mask(self) -> np.ndarray:
        return np.repeat([True, False], len(self.audit_sets.member_indices))

    def run_hard_example_attack(
        self, forget_set: ForgetSetEvaluation, evaluation: ModelEvaluation
    ) -> membership.Attack | None:
        """Attack `forget_set` of `evaluation`, with another retrained model as the reference."""
        reference = self.retrained if evaluation is self.second_retrained else self.second_retrained
        return membership.run_hard_example_attack(
            self._member_mask,
            forget_set.margins,
            reference.forget_set.margins,
            self.audit_sets.ids.attacked,
        )

    def run_attacks(
        self, evaluation: ModelEvaluation, unlearned_shadows: ShadowOutputs | None = None
    ) -> dict[str, membership.Attack | None]:
        """Return each membership attack on `evaluation` by name, or None where it cannot run.

        `unlearned_shadows` are the shadow models after the method that produced `evaluation`.
        """
        margins = evaluation.forget_set.margins
        ids = self.audit_sets.ids.attacked
        return {
            "loss": membership.run_loss_attack(self._member_mask, margins, ids),
            "hard": self.run_hard_example_attack(evaluation.forget_set, evaluation),
            "lira": self._run_lira(margins, self.shadows),
            "ulira": self._run_lira(margins, unlearned_shadows),
        }

    def run_later_ulira(
        self, forget_set: ForgetSetEvaluation, shadows: ShadowOutputs | None
    ) -> membership.Attack | None:
        """Attack `forget_set` of a relearned model, with `shadows` as relearned if they were."""
        if shadows and shadows.later_margins is not None:
            shadows = replace(shadows, margins=shadows.later_margins)
        return self._run_lira(forget_set.margins, shadows)

    def _run_lira(
        self, margins: np.ndarray, shadows: ShadowOutputs | None
    ) -> membership.Attack | None:
        if shadows is None:
            return None
        ids = self.audit_sets.ids.attacked
        return membership.run_lira(
            self._member_mask, margins, shadows.margins, shadows.membership_masks, ids
        )


def compute_roc_curve(attack: membership.Attack) -> list[tuple[float, float]]:
    """Return each of `FALSE_POSITIVE_RATES` with the attack's true positive rate there."""
    true_positive_rates = attack.compute_true_positive_rates(FALSE_POSITIVE_RATES)
    return list(zip(FALSE_POSITIVE_RATES.tolist(), true_positive_rates.tolist(), strict=True))


def compute_detection_auc(traces: ClassTraces) -> Interval:
    """Return the mean AUC with which the outputs of the forgotten classes detect their rows."""
    return Interval(
        *np.mean([attack.compute_auc(Z_SCORE) for attack in traces.detections], 0).tolist()
    )


def compute_accuracy_difference(
    first: Tensor, second: Tensor, id_indices: np.ndarray | None = None
) -> Interval | None:
    """Return the difference of two accuracies. Without `id_indices`, each row is its own id."""
    changes = (first.long() - second.long()).numpy()
    pairs = PairSums() if id_indices is None else PairSums.from_rows(changes, id_indices)
    return compute_paired_interval(
        int((changes > 0).sum()), int((changes < 0).sum()), len(first), Z_SCORE, pairs
    )


def subtract_intervals(first: Interval, second: Interval) -> Interval:
    """Return the difference of two independent estimates."""
    value = first.value - second.value
    radius = math.hypot(first.high - first.value, second.high - second.value)
    return Interval(value, value - radius, value + radius)


def compute_excess_auc(
    candidate: membership.Attack | None, retrained: membership.Attack | None
) -> Interval | None:
    """Return an attack's AUC above chance, or above retraining's if that is significant."""
    if candidate is None or retrained is None:
        return None
    interval, baseline = candidate.compute_auc(Z_SCORE), retrained.compute_auc(Z_SCORE)
    # The classifier is fitted, so an AUC below chance is noise, and must not count toward a pass.
    interval = Interval(*(bound + max(0, 50 - interval.value) for bound in interval))
    return subtract_intervals(interval, baseline if baseline.low > 50 else CHANCE_AUC)
