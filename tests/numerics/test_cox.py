"""Cox's partial likelihood and the C-index, against lifelines and direct formulas."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from fedunlearn.core.metrics import C_INDEX, ErrorSums
from fedunlearn.numerics.tasks.concordance import count_pairs
from fedunlearn.numerics.tasks.survival import Survival

TASK = Survival()


def make_rows(seed, row_count=40):
    """Return scores of (rows, 1), targets with many tied times, and case weights."""
    generator = np.random.default_rng(seed)
    scores = generator.normal(size=(row_count, 1))
    times = np.ceil(4 * generator.exponential(np.exp(-scores[:, 0])))
    targets = np.column_stack([times, generator.random(row_count) < 0.6])
    weights = generator.uniform(0.5, 1.5, row_count)
    return tuple(map(torch.from_numpy, (scores, targets, weights)))


def compute_efron_loss(scores, targets, weights):
    """Return the negative log partial likelihood, by a loop over the event times."""
    (times, events), risks, loss = targets.T, weights * scores[:, 0].exp(), 0 * scores.sum()
    for time in times[events == 1].unique():
        is_tied = (times == time) & (events == 1)
        loss = loss - (weights * scores[:, 0])[is_tied].sum()
        for rank in range(tie_count := int(is_tied.sum())):
            denominator = risks[times >= time].sum() - rank / tie_count * risks[is_tied].sum()
            loss = loss + weights[is_tied].mean() * denominator.log()
    return loss


@pytest.mark.parametrize(("seed", "row_count"), [(0, 1), (1, 2), (2, 7), (3, 25)])
def test_derivatives_match_autograd(seed, row_count):
    scores, targets, weights = make_rows(seed, row_count)

    def compute_loss(values):
        return compute_efron_loss(values, targets, weights)

    derivatives = TASK.compute_derivatives(scores, targets, weights)
    hessian = derivatives.apply_hessian(torch.eye(row_count, dtype=torch.float64)[:, None])
    torch.testing.assert_close(derivatives.loss, compute_loss(scores) - compute_loss(0 * scores))
    torch.testing.assert_close(
        derivatives.gradient, torch.autograd.functional.jacobian(compute_loss, scores)
    )
    expected_hessian = torch.autograd.functional.hessian(compute_loss, scores)
    torch.testing.assert_close(hessian.flatten(), expected_hessian.flatten())


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:::lifelines")
def test_weighted_likelihood_matches_lifelines():
    lifelines = pytest.importorskip("lifelines")
    scores, targets, weights = make_rows(0, 60)
    frame = pd.DataFrame(
        torch.column_stack([scores, targets, weights]).numpy(), columns=list("xtew")
    )
    fitter = lifelines.CoxPHFitter()
    fitter.fit(frame, "t", "e", weights_col="w", fit_options={"precision": 1e-12})
    derivatives = TASK.compute_derivatives(scores * fitter.params_["x"], targets, weights)
    test_statistic = fitter.log_likelihood_ratio_test().test_statistic
    assert float(-2 * derivatives.loss) == pytest.approx(test_statistic)
    information = float((scores * derivatives.apply_hessian(scores[:, None])[:, 0]).sum())
    assert information**-0.5 == pytest.approx(fitter.standard_errors_["x"])


def test_row_losses_sum_to_partial_likelihood():
    scores, targets, _ = make_rows(4)
    derivatives = TASK.compute_derivatives(scores, targets, torch.ones(len(scores)))
    loss = TASK.compute_losses(scores.requires_grad_(), targets).sum()
    torch.testing.assert_close(loss, derivatives.loss)
    torch.testing.assert_close(torch.autograd.grad(loss, scores)[0], derivatives.gradient)


def test_batch_without_events_has_zero_loss_and_gradient():
    scores, targets, _ = make_rows(5)
    targets[:, 1] = 0
    loss = TASK.compute_losses(scores.requires_grad_(), targets).sum()
    assert loss == 0 and not torch.autograd.grad(loss, scores)[0].any()


def test_extreme_scores_give_finite_derivatives():
    scores, targets, weights = make_rows(6)
    derivatives = TASK.compute_derivatives(1e4 * scores, targets, weights)
    parts = derivatives.loss, derivatives.gradient, derivatives.apply_hessian(scores[:, None])
    assert all(part.isfinite().all() for part in parts)


@pytest.mark.parametrize("seed", range(6))
def test_pair_counts_match_enumeration(seed):
    scores, targets, _ = make_rows(seed, 1 + 9 * seed)
    scores, (times, events) = scores[:, 0].round().numpy(), targets.numpy().T
    expected = np.zeros((2, len(scores)))
    for first, second in itertools.permutations(range(len(scores)), 2):
        if events[first] and (times[first], 0) < (times[second], 1 - events[second]):
            discordance = (1 + np.sign(scores[second] - scores[first])) / 2
            expected[:, [first, second]] += [[1], [discordance]]
    np.testing.assert_array_equal(count_pairs(scores, times, events), expected)


@pytest.mark.integration
def test_c_index_matches_lifelines():
    concordance_index = pytest.importorskip("lifelines.utils").concordance_index
    scores, targets, _ = make_rows(7, 300)
    table = TASK.evaluate_samples(scores.round(decimals=1), targets)
    expected = concordance_index(targets[:, 0], -scores.round(decimals=1), targets[:, 1])
    assert ErrorSums.from_row_metrics(table, table).compute_score(C_INDEX) == pytest.approx(
        expected
    )


def test_c_index_interval_matches_sampling_error():
    decreases, standard_errors = [], []
    for seed in range(100):
        scores, targets, weights = make_rows(seed, 100)
        noisy_scores = scores + 4 * weights[:, None]
        tables = (TASK.evaluate_samples(values, targets) for values in (scores, noisy_scores))
        interval = ErrorSums.from_row_metrics(*tables).compute_degradation(C_INDEX, z=1)
        decreases.append(interval.value)
        standard_errors.append(interval.high - interval.value)
    assert np.mean(decreases) > 3  # in points
    assert np.mean(standard_errors) == pytest.approx(np.std(decreases), rel=0.2)
