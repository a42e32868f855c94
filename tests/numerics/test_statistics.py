import numpy as np
import pytest
import torch
from scipy.stats import binomtest, mannwhitneyu, norm

from fedunlearn.core.intervals import compute_paired_interval, compute_wilson_interval
from fedunlearn.core.seeds import derive_seed, derive_seeds
from fedunlearn.numerics.attacks import membership

Z = norm.ppf(0.975)
MEMBER = np.repeat([True, False], 2000)


@pytest.mark.parametrize(("hits", "count"), [(0, 40), (7, 40), (40, 40)])
def test_wilson_matches_scipy(hits, count):
    expected = binomtest(hits, count).proportion_ci(0.95, "wilson")
    assert compute_wilson_interval(hits, count, Z)[1:] == pytest.approx(
        [100 * end for end in expected], abs=1e-9
    )


@pytest.mark.parametrize("count", [20, 500])
def test_paired_interval_has_nominal_coverage(count):
    draws = np.random.default_rng(0).multinomial(count, [0.08, 0.03, 0.89], 2000)
    intervals = [compute_paired_interval(first, second, count, Z) for first, second, _ in draws]
    assert 0.94 < np.mean([low <= 5 <= high for _, low, high in intervals]) <= 1


def test_auc_matches_mann_whitney_and_interval_has_nominal_coverage():
    generator = np.random.default_rng(0)
    member, truth = np.repeat([True, False], 100), 100 * norm.cdf(0.5 / 2**0.5)
    attacks = [
        membership.Attack(member, generator.normal(size=200) + 0.5 * member) for _ in range(300)
    ]
    ranks = mannwhitneyu(attacks[0].scores[member], attacks[0].scores[~member]).statistic
    assert attacks[0].compute_auc(Z).value == pytest.approx(ranks / 100)
    intervals = [attack.compute_auc(Z) for attack in attacks]
    assert 0.92 < np.mean([low <= truth <= high for _, low, high in intervals]) < 0.98


def test_true_positive_rate_at_false_positive_rate():
    attack = membership.Attack(np.array([1, 1, 0, 1, 0, 1, 0, 0], bool), -np.arange(8.0))
    assert attack.compute_true_positive_rates(np.array([0, 0.3, 0.5])).tolist() == [0.5, 0.75, 1]


def test_margin_is_log_odds_of_true_class():
    logits, labels = torch.randn(9, 4).double(), torch.randint(4, (9,))
    expected = logits.softmax(1)[range(9), labels].logit().numpy()
    np.testing.assert_allclose(membership.compute_margins(logits, labels), expected)


@pytest.mark.parametrize(("shift", "low", "high"), [(0, 44, 56), (2, 75, 100), (-2, 75, 100)])
def test_hard_example_attack_detects_shift_in_both_directions(shift, low, high):
    generator = np.random.default_rng(0)
    difficulty = generator.normal(6, 5, 4000)
    reference, margin = difficulty + generator.normal(size=(2, 4000))
    margin += shift * MEMBER * (difficulty < 2)
    assert (
        low
        < membership.run_hard_example_attack(MEMBER, margin, reference).compute_auc(Z).value
        < high
    )
    assert membership.run_loss_attack(MEMBER, margin).compute_auc(Z).value == pytest.approx(
        50, abs=4
    )


def test_lira_is_near_optimal():
    generator = np.random.default_rng(0)
    difficulty, half = generator.normal(0, 5, 4000), generator.random((32, 4000)) < 0.5
    trained_on = np.concatenate([half, ~half])
    shadows = difficulty + trained_on + generator.normal(size=trained_on.shape)
    margin = difficulty + MEMBER + generator.normal(size=4000)
    auc = membership.run_lira(MEMBER, margin, shadows, trained_on).compute_auc(Z).value
    assert auc == pytest.approx(100 * norm.cdf(1 / 2**0.5), abs=2.5)


def test_derive_seeds_matches_derive_seed():
    names = ["", "007", "Süd"]
    assert derive_seeds(3, "holdout", names).tolist() == [
        derive_seed(3, "holdout", n) for n in names
    ]
