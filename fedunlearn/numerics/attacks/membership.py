"""Membership inference attacks. Each gives higher scores to samples that it infers are members."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer, StandardScaler
from torch import Tensor

from fedunlearn.core.discrimination import compute_variance, estimate_auroc
from fedunlearn.core.intervals import Interval, count_ids

HARD_SAMPLE_FRACTION = 0.2
MIN_ID_COUNT = 10  # of members, and also of non-members
MAX_MARGIN, LOSS_SCALE = 1e4, 1e-6
MIN_SHADOW_COUNT_FOR_VARIANCES, MIN_VARIANCE = 64, 1e-12


@dataclass(frozen=True)
class Attack:
    """An attack's score for each sample, and the true membership."""

    is_member: np.ndarray
    scores: np.ndarray
    id_indices: np.ndarray | None = None  # None if every sample has a distinct id

    def compute_auc(self, z: float) -> Interval:
        """Return the ROC AUC in percent, with Hanley and McNeil's interval at the quantile `z`.

        The variance is multiplied by the design effect of samples that share an id.
        """
        auc = float(roc_auc_score(self.is_member, self.scores))
        member_count, non_member_count = int(self.is_member.sum()), int((~self.is_member).sum())
        variance = auc * (1 - auc) + (member_count - 1) * (auc / (2 - auc) - auc**2)
        variance += (non_member_count - 1) * (2 * auc**2 / (1 + auc) - auc**2)
        variance *= self._compute_design_effect()
        radius = z * math.sqrt(max(variance, 0) / member_count / non_member_count)
        return Interval(100 * auc, 100 * (auc - radius), 100 * (auc + radius))

    def _compute_design_effect(self) -> float:
        row_indices = np.arange(len(self.is_member))
        if self.id_indices is None or count_ids(self.id_indices) == len(row_indices):
            return 1.0
        clustered, independent = (
            compute_variance(estimate.influences, ids)
            if (estimate := estimate_auroc(self.scores, self.is_member, ids))
            else 0.0
            for ids in (self.id_indices, row_indices)
        )
        return max(1.0, clustered / independent) if independent else 1.0

    def compute_true_positive_rates(self, false_positive_rates: np.ndarray) -> np.ndarray:
        """Return the highest true positive rate at or below each of `false_positive_rates`."""
        curve_fpr, curve_tpr, _ = roc_curve(self.is_member, self.scores, drop_intermediate=False)
        return curve_tpr[np.searchsorted(curve_fpr, false_positive_rates, side="right") - 1]


def compute_margins(logits: Tensor, labels: Tensor) -> np.ndarray:
    """Return the true class's logit minus the logsumexp of the others, for each sample."""
    logits = logits.double()
    other_logsumexp = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    margins = logits.gather(1, labels[:, None])[:, 0] - other_logsumexp
    return margins.nan_to_num().clamp(-MAX_MARGIN, MAX_MARGIN).numpy()


def convert_losses_to_margins(losses: Tensor) -> np.ndarray:
    """Return log-scale margins for a task without classes: higher for a lower loss."""
    return -(losses / LOSS_SCALE).asinh().numpy()


def run_loss_attack(
    is_member: np.ndarray, margins: np.ndarray, id_indices: np.ndarray | None = None
) -> Attack | None:
    """Score samples by their margins. Return None if there are too few ids."""
    return (
        Attack(is_member, margins, id_indices) if _has_enough_ids(is_member, id_indices) else None
    )


def run_hard_example_attack(
    is_member: np.ndarray,
    margins: np.ndarray,
    reference_margins: np.ndarray,
    id_indices: np.ndarray | None = None,
) -> Attack | None:
    """Fit a spline classifier on the fifth of samples with the lowest `reference_margins`.

    These samples, the hardest for a retrained model, leak the most. Splines detect margins that are
    too low as well as too high. Returns None if there are too few ids.
    """
    hard_indices = np.argsort(reference_margins, kind="stable")[
        : round(HARD_SAMPLE_FRACTION * len(reference_margins))
    ]
    groups = hard_indices if id_indices is None else id_indices[hard_indices]
    if not _has_enough_ids(is_member[hard_indices], groups):
        return None
    features = np.stack([margins, margins - reference_margins], 1)[hard_indices]
    model = make_pipeline(StandardScaler(), SplineTransformer(), LogisticRegression(max_iter=1000))
    # An id in both the training and the test fold would leak its membership.
    if count_ids(groups) < len(hard_indices):
        splitter = StratifiedGroupKFold(5, shuffle=True, random_state=0)
        folds = splitter.split(features, is_member[hard_indices], groups)
    else:
        folds = StratifiedKFold(5, shuffle=True, random_state=0).split(
            features, is_member[hard_indices]
        )
    scores = cross_val_predict(
        model, features, is_member[hard_indices], cv=folds, method="decision_function"
    )
    return Attack(is_member[hard_indices], scores, groups)


def run_lira(
    is_member: np.ndarray,
    margins: np.ndarray,
    shadow_margins: np.ndarray,
    trained_on: np.ndarray,
    id_indices: np.ndarray | None = None,
) -> Attack | None:
    """Run the likelihood ratio attack of Carlini et al. (2022), or return None for too few ids.

    A sample's score is `log N(margin; μ_in, σ_in²) − log N(margin; μ_out, σ_out²)`, with the
    Gaussians fitted to `shadow_margins` where `trained_on` is true and where it is false. Both have
    the shape (shadow models, samples). With fewer than `MIN_SHADOW_COUNT_FOR_VARIANCES` shadow
    models, all samples share the two variances, as the paper recommends.

    If the shadow models have unlearned their members, this is U-LiRA (Hayes et al., 2024).
    """
    if not _has_enough_ids(is_member, id_indices):
        return None
    scores = np.zeros(len(margins))
    for sign, shadow_mask in ((1, trained_on), (-1, ~trained_on)):
        counts = shadow_mask.sum(0)
        mean = (shadow_margins * shadow_mask).sum(0) / counts
        squares = ((shadow_margins - mean) ** 2 * shadow_mask).sum(0)
        degrees_of_freedom = counts - 1
        if len(shadow_margins) < MIN_SHADOW_COUNT_FOR_VARIANCES:
            squares, degrees_of_freedom = squares.sum(), degrees_of_freedom.sum()
        variance = squares / degrees_of_freedom if degrees_of_freedom.all() else 1.0
        variance = np.maximum(variance, MIN_VARIANCE)
        scores -= sign * ((margins - mean) ** 2 / variance + np.log(variance)) / 2
    return Attack(is_member, scores, id_indices)


def _has_enough_ids(is_member: np.ndarray, id_indices: np.ndarray | None) -> bool:
    ids = np.arange(len(is_member)) if id_indices is None else id_indices
    return min(count_ids(ids[is_member]), count_ids(ids[~is_member])) >= MIN_ID_COUNT
