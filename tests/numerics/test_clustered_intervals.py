"""Intervals keep their error rate when the rows of one id are correlated."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu, norm

from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.discrimination import compute_variance, estimate_auroc
from fedunlearn.core.evaluation_statistics import WatermarkSums
from fedunlearn.core.intervals import PairSums, compute_paired_interval, compute_wilson_interval
from fedunlearn.core.metrics import LOSS, ErrorSums
from fedunlearn.numerics.attacks.membership import Attack
from fedunlearn.numerics.attacks.membership_gap import compute_accuracy_gap, compute_rank_gap
from fedunlearn.unlearning.checks.watermarks import check_watermarks

Z = norm.ppf(0.995)
ID_COUNT, ROWS_PER_ID, TRIAL_COUNT = 60, 20, 300
ID_INDICES = np.repeat(np.arange(ID_COUNT), ROWS_PER_ID)
ROW_INDICES = np.arange(len(ID_INDICES))
IS_MEMBER = ID_INDICES < 20


def draw_values(generator):
    """Return standard normal values with a correlation of 0.6 within each id."""
    shared = generator.normal(size=ID_COUNT)[ID_INDICES]
    return 0.6**0.5 * shared + 0.4**0.5 * generator.normal(size=len(ID_INDICES))


def standardize_gap(gap):
    return (gap.member_total - gap.expected_total) / math.sqrt(gap.variance)


def covers_accuracy_gap(generator, id_indices):
    labels = ID_INDICES % 2
    is_correct = draw_values(generator) < 0.3 + 0.5 * labels
    return abs(standardize_gap(compute_accuracy_gap(is_correct, labels, IS_MEMBER, id_indices))) < Z


def covers_rank_gap(generator, id_indices):
    return abs(standardize_gap(compute_rank_gap(draw_values(generator), IS_MEMBER, id_indices))) < Z


def covers_accuracy(generator, id_indices):
    hits = draw_values(generator) < norm.ppf(0.3)
    interval = compute_wilson_interval(
        hits.sum(), len(hits), Z, PairSums.from_rows(hits, id_indices)
    )
    return interval.low <= 30 <= interval.high


def covers_accuracy_difference(generator, id_indices):
    changes = (draw_values(generator) < 0.5).astype(int) - (draw_values(generator) < 0.5)
    pairs = PairSums.from_rows(changes, id_indices)
    interval = compute_paired_interval(
        (changes > 0).sum(), (changes < 0).sum(), len(changes), Z, pairs
    )
    return interval.low <= 0 <= interval.high


def covers_error_difference(generator, id_indices):
    ones = np.ones(len(id_indices))
    errors = (10 + draw_values(generator) for _ in range(2))
    tables = (torch.from_numpy(np.column_stack([e, e, e, ones])) for e in errors)
    interval = ErrorSums.from_row_metrics(*tables, id_indices).compute_degradation(LOSS, Z)
    return interval.low <= 0 <= interval.high


def covers_auroc(generator, id_indices):
    estimate = estimate_auroc(draw_values(generator), IS_MEMBER, id_indices)
    radius = Z * math.sqrt(compute_variance(estimate.influences, id_indices))
    return abs(estimate.value - 0.5) <= radius


def covers_attack_auc(generator, id_indices):
    interval = Attack(IS_MEMBER, draw_values(generator), id_indices).compute_auc(Z)
    return interval.low <= 50 <= interval.high


@pytest.mark.parametrize(
    "covers",
    [
        covers_accuracy_gap,
        covers_rank_gap,
        covers_accuracy,
        covers_accuracy_difference,
        covers_error_difference,
        covers_auroc,
        pytest.param(covers_attack_auc, marks=pytest.mark.integration),
    ],
)
def test_false_failure_rate_is_near_one_percent(covers):
    generator = np.random.default_rng(0)
    clustered_rate = 1 - np.mean([covers(generator, ID_INDICES) for _ in range(TRIAL_COUNT)])
    independent_rate = 1 - np.mean([covers(generator, ROW_INDICES) for _ in range(30)])
    assert clustered_rate < 0.03
    assert independent_rate > 0.15


def test_distinct_ids_give_the_textbook_intervals():
    changes = np.repeat([1, -1, 0], [9, 4, 87])
    assert PairSums.from_rows(changes, np.arange(100)) == PairSums()
    first, second = 10 / 102, 5 / 102
    radius = Z * math.sqrt((first + second - (first - second) ** 2) / 102)
    expected = [5, 100 * (first - second - radius), 100 * (first - second + radius)]
    assert compute_paired_interval(9, 4, 100, Z) == pytest.approx(expected)

    losses, is_member = np.random.default_rng(0).normal(size=100), np.arange(100) < 30
    gap = compute_rank_gap(losses, is_member, np.arange(100))
    test = mannwhitneyu(losses[is_member], losses[~is_member], use_continuity=False)
    assert 2 * norm.sf(abs(standardize_gap(gap))) == pytest.approx(test.pvalue)


def test_repeating_every_row_under_its_id_leaves_the_intervals_unchanged():
    changes, id_indices = np.repeat([1, -1, 0], [9, 4, 87]), np.repeat(np.arange(100), 20)
    pairs = PairSums.from_rows(changes[id_indices], id_indices)
    expected = compute_paired_interval(9, 4, 100, Z)
    assert compute_paired_interval(180, 80, 2000, Z, pairs) == pytest.approx(expected)
    for hits in (changes > 0, changes > 1):
        pairs = PairSums.from_rows(hits[id_indices], id_indices)
        assert compute_wilson_interval(20 * hits.sum(), 2000, Z, pairs) == pytest.approx(
            compute_wilson_interval(hits.sum(), 100, Z)
        )


@pytest.mark.parametrize(
    ("confidence", "num_comparisons", "expected"),
    [(0.95, 1, "pass"), (0.99, 1, "pass"), (0.99, 2, "inconclusive"), (0.999, 1, "inconclusive")],
)
def test_watermark_pass_bound_depends_on_confidence_and_comparison_count(
    confidence, num_comparisons, expected
):
    before, after = WatermarkSums(total=4.0, squares=1.0), WatermarkSums(total=0.55, squares=1.0)
    check = check_watermarks(
        before, after, ChecksConfig(confidence=confidence), (), num_comparisons
    )
    assert check.status == expected
