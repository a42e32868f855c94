"""Multi-label classification: several binary labels for each row. A NaN label is unobserved."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn.core.config.schema import TargetForm
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.core.metrics import F1
from fedunlearn.numerics.tasks.base import (
    ABSENT_CLASS_LOGIT,
    MAX_LOG_LOSS,
    HessianRoot,
    Task,
    average_observed,
    compute_cell_weights,
    compute_entropy,
    flatten_rows,
    promote_to_float32,
    require_finite_targets,
    select_observed_targets,
    split_missing,
)


class Multilabel(Task):
    """Binary cross-entropy with one logit for each label, averaged over the observed labels."""

    metric = F1
    target_description = "a 0 or 1 for each label, in each row"
    has_class_statistics = True
    has_convex_loss = True
    curvature_follows_loss = True

    @classmethod
    def describe_targets(
        cls, values: np.ndarray, shape: list[int], is_sequence: bool
    ) -> TargetForm | None:
        """Accept one vector of values from 0 to 1 for each row, and NaN for one of several."""
        observed_values = select_observed_targets(values, shape)
        if observed_values.size < values.size and (observed_values == 1).all():
            raise QueryDeclinedError(
                "All its labels are 1 or missing. A missing label counts as unobserved, so write 0"
                " for a negative label.",
                code="no-negative-labels",
            )
        require_finite_targets(observed_values)
        is_in_range = ((observed_values >= 0) & (observed_values <= 1)).all()
        if is_sequence or len(shape) != 1 or not is_in_range:
            return None
        return TargetForm(shape=shape)

    @classmethod
    def count_classes(cls, form: TargetForm) -> int:
        """Return the number of labels."""
        return math.prod(form.shape)

    @classmethod
    def sum_weights_by_class(
        cls, classes: np.ndarray, targets: Any, weights: np.ndarray
    ) -> np.ndarray:
        """Return each label's sum of `weights` over the rows in which it is positive."""
        if np.ndim(targets) != 2:  # `describe_targets` rejects them
            return super().sum_weights_by_class(classes, targets, weights)
        return weights[weights > 0] @ (np.asarray(targets)[weights > 0] > 0.5)

    @classmethod
    def compute_predictions(cls, outputs: Tensor) -> Tensor:
        """Return each label's probability."""
        return outputs.sigmoid()

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's mean binary cross-entropy."""
        logits = promote_to_float32(flatten_rows(outputs))
        labels, observed = split_missing(targets.to(logits))
        label_losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return average_observed(label_losses, observed)

    def compute_errors(
        self, outputs: Tensor, targets: Tensor, losses: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each row's 1 − F1."""
        labels, observed = split_missing(targets)
        predicted = (flatten_rows(outputs) > 0) & observed
        errors = compute_dice_errors(predicted[:, None], labels[:, None] > 0.5)
        return errors, errors

    def compute_sample_weights(self, targets: Tensor) -> Tensor:
        """Return 1 for a row with an observed label, and otherwise 0."""
        return split_missing(targets)[1].any(1).float()

    def summarize_outputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels as (rows, labels)."""
        return promote_to_float32(flatten_rows(outputs)), flatten_rows(targets)

    def compute_ranking(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Rank the rows that have each label by its logit."""
        return outputs, (targets > 0.5).float().masked_fill(targets.isnan(), math.nan)

    def compute_log_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's loss with clipped logits."""
        logits = outputs.double().clamp(-MAX_LOG_LOSS, MAX_LOG_LOSS)
        return self.compute_losses(logits, targets).nan_to_num(MAX_LOG_LOSS)

    def compute_constant_log_loss(self, class_counts: np.ndarray, row_count: int) -> float:
        """Return the mean binary entropy of the label frequencies."""
        rates = class_counts / max(row_count, 1)
        return compute_entropy(np.concatenate([rates, 1 - rates])) / max(len(rates), 1)

    def decide_classes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the true and the predicted labels, both thresholded at a probability of 0.5."""
        return targets > 0.5, outputs > 0

    def compute_null_outputs(
        self, class_counts: Tensor, row_count: int, output_count: int
    ) -> Tensor:
        """Return the log odds of each label."""
        rates = class_counts / (max(row_count, float(class_counts.max())) + 1)
        return rates.logit().clamp(min=ABSENT_CLASS_LOGIT)

    def estimate_dispersion(self, mean_loss: Tensor, output_count: int) -> float:
        """Return the factor by which the loss averages over the labels."""
        return 1 / output_count

    def build_hessian_root(self, outputs: Tensor, targets: Tensor) -> HessianRoot:
        """Return the root of the diagonal Hessian."""
        weights = compute_cell_weights(outputs, targets).view(outputs.shape)
        root = (outputs.sigmoid() * (-outputs).sigmoid() * weights).sqrt()
        return lambda vector: root * vector


def compute_dice_errors(predicted: Tensor, true: Tensor) -> Tensor:
    """Return each row's 1 − Dice, which is also 1 − F1, for masks of (rows, classes, positions).

    It is the mean over the classes that occur in either mask, and 0 if none does.
    """
    intersections, sizes = (predicted & true).sum(2), predicted.sum(2) + true.sum(2)
    class_errors = torch.where(sizes > 0, 1 - 2 * intersections / sizes.clamp(min=1), 0.0)
    return class_errors.sum(1) / (sizes > 0).sum(1).clamp(min=1)
