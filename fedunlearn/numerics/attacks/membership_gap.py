"""Sums that compare a model's results on forget rows with those on unseen rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fedunlearn.core.intervals import count_ids, sum_pair_products


class GapSums(NamedTuple):
    """The members' total, and its mean and variance under the null hypothesis."""

    member_total: float
    expected_total: float  # if members were distributed like the unseen samples
    variance: float  # of `member_total - expected_total`, under that hypothesis


def compute_accuracy_gap(
    is_correct: np.ndarray, labels: np.ndarray, is_member: np.ndarray, id_indices: np.ndarray
) -> GapSums:
    """Compare correct answers within each label, which must have members and unseen rows."""
    strata = np.unique(labels, return_inverse=True)[1]
    # The pseudo-count of 0.5 keeps the pooled rate strictly between 0 and 1.
    rates = (np.bincount(strata, is_correct) + 0.5) / (np.bincount(strata) + 1)
    variances = (rates * (1 - rates))[strata]
    return _compute_gap(is_correct.astype(float), variances, strata, is_member, id_indices)


def compute_rank_gap(losses: np.ndarray, is_member: np.ndarray, id_indices: np.ndarray) -> GapSums:
    """Compare loss ranks. The gap for each member is the Mann-Whitney AUC minus one half."""
    row_count = len(losses)
    ranks = (pd.Series(-losses).rank().to_numpy() - 0.5) / row_count
    variances = np.full(row_count, (row_count + 1) / (12 * row_count))
    return _compute_gap(ranks, variances, np.zeros(row_count, int), is_member, id_indices)


def _compute_gap(
    values: np.ndarray,
    variances: np.ndarray,
    strata: np.ndarray,
    is_member: np.ndarray,
    id_indices: np.ndarray,
) -> GapSums:
    """Weight the unseen rows to the members' stratum sizes, and sum both sides.

    Members may have few ids, so the correlation within an id is estimated from both sides.
    """
    unseen_weights = np.bincount(strata, is_member) / np.bincount(strata, ~is_member)
    coefficients = np.where(is_member, 1.0, -unseen_weights[strata])
    residuals = values - (np.bincount(strata, values) / np.bincount(strata))[strata]
    deviations, correlation = np.sqrt(variances), 0.0
    id_count, stratum_count = count_ids(id_indices), len(unseen_weights)
    if id_count < len(values):
        correlation = sum_pair_products(residuals, residuals, id_indices)
        correlation /= sum_pair_products(deviations, deviations, id_indices)
        correlation *= id_count / max(id_count - stratum_count, 1)  # the stratum means are fitted
    terms = coefficients * deviations
    covariance = np.clip(correlation, 0, 1) * sum_pair_products(terms, terms, id_indices)
    return GapSums(
        member_total=float(values[is_member].sum()),
        expected_total=float(-coefficients[~is_member] @ values[~is_member]),
        variance=float(terms @ terms + covariance),
    )
