"""The Newton solver against scikit-learn, with a dense Hessian and with Hessian-vector products."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge

from fedunlearn.numerics.convex import null_curvature, solver
from fedunlearn.numerics.convex.sums import FeatureBatch, build_reference_sums, compute_sums
from fedunlearn.numerics.tasks.classification import Classification
from fedunlearn.numerics.tasks.multilabel import Multilabel
from fedunlearn.numerics.tasks.regression import Regression

PENALTY = 2.0


def make_features(row_count=200, width=12):
    """Return correlated features of different scales, with nonzero means."""
    mixing = torch.eye(width) + 0.3 * torch.randn(width, width)
    return (torch.randn(row_count, width) @ mixing * torch.logspace(-1, 0.5, width) + 1).double()


def run_solver(task, features, targets, output_count, penalty=None, start=None, row_weights=None):
    """Return the converged solver, whose sums come from two halves of the rows."""
    features = F.pad(features, (0, 1), value=1.0)
    row_weights = torch.ones(len(features)).double() if row_weights is None else row_weights
    counts = targets.bincount() if task.is_classifier else targets.nansum(0)
    null_outputs = task.compute_null_outputs(counts.double(), len(features), output_count)
    start = features.new_zeros(output_count, features.shape[1]) if start is None else start
    newton = solver.NewtonSolver(task, null_outputs, start, penalty)
    scaling = features.new_ones(output_count), features.new_zeros(output_count)
    halves = zip(features.chunk(2), targets.chunk(2), row_weights.chunk(2), strict=True)
    batches = [FeatureBatch(*half, *scaling) for half in halves]
    for _ in range(200):
        query = newton.build_query()
        first, second = (compute_sums(task, batch, query) for batch in batches)
        shapes = {name: tensor.shape for name, tensor in build_reference_sums(query).items()}
        assert {name: tensor.shape for name, tensor in first.items()} == shapes
        newton.take_step({name: first[name] + second[name] for name in first})
        if newton.is_converged:
            return newton
    raise AssertionError("The solver did not converge in 200 steps.")


def get_parameters(estimator):
    return np.column_stack([np.atleast_2d(estimator.coef_), np.atleast_1d(estimator.intercept_)])


def fit_logistic(features, labels, penalty, row_weights=None):
    estimator = LogisticRegression(alpha=penalty, solver="newton-cholesky", tol=1e-13)
    return get_parameters(estimator.fit(features, labels, row_weights))


@pytest.fixture(params=["dense", "products", "sketch"])
def hessian_form(request, monkeypatch):
    """Lower the limits, so that 13 parameters for each output take each of the solver's paths."""
    limits = {"dense": solver.MAX_DENSE_SIZE, "products": 13, "sketch": 8}
    monkeypatch.setattr(solver, "MAX_DENSE_SIZE", limits[request.param])
    monkeypatch.setattr(null_curvature, "MAX_SKETCH_VALUES", 0)
    monkeypatch.setattr(null_curvature, "MIN_SKETCH_RANK", 6)


@pytest.mark.parametrize("class_count", [2, 4])
def test_weighted_classifier_matches_scikit_learn(hessian_form, class_count):
    features, row_weights = make_features(), torch.rand(200).double() + 0.5
    labels = (features[:, -class_count:] / 3 + torch.randn(200, class_count)).argmax(1)
    output_count = 1 if class_count == 2 else class_count
    newton = run_solver(
        Classification(), features, labels, output_count, PENALTY, None, row_weights
    )
    expected = fit_logistic(features, labels, PENALTY, row_weights)
    np.testing.assert_allclose(newton.parameters, expected, rtol=0, atol=1e-6)


def test_regression_matches_scikit_learn(hessian_form):
    features = make_features()
    targets = features[:, -2:] + torch.randn(200, 2)
    newton = run_solver(Regression(), features, targets, 2, PENALTY)
    expected = Ridge(alpha=PENALTY).fit(features, targets)  # the loss is the mean of two targets
    np.testing.assert_allclose(newton.parameters, get_parameters(expected), rtol=0, atol=1e-6)


def test_multilabel_matches_one_classifier_for_each_label():
    features = make_features()
    labels = (features[:, -2:] + 3 * torch.randn(200, 2) > 0).double()
    expected = [fit_logistic(features, column, 2 * PENALTY)[0] for column in labels.T]
    newton = run_solver(Multilabel(), features, labels, 2, PENALTY)
    np.testing.assert_allclose(newton.parameters, np.stack(expected), rtol=0, atol=1e-6)


@pytest.mark.parametrize("noise", [0.3, 3.0])
def test_penalty_is_near_that_of_bayesian_ridge(noise):
    features = make_features(300, 40)
    targets = features @ torch.randn(40, 1).double() / 4 + noise * torch.randn(300, 1)
    reference = BayesianRidge().fit(features, targets[:, 0])
    penalty = run_solver(Regression(), features, targets, 1).penalty
    assert penalty == pytest.approx(2 * reference.lambda_ / reference.alpha_, rel=0.06)


@pytest.mark.parametrize("signal", [0.0, 0.1, 0.3, 1.0, 100.0])
def test_any_start_gives_the_same_penalty_and_parameters(signal):
    features = torch.cat([make_features(200, 4), 0.05 * torch.randn(200, 40)], 1)
    logits = signal * (features[:, 3] - 1 + 20 * features[:, -1])
    labels = (torch.rand(200) < logits.sigmoid()).long()
    cold = run_solver(Classification(), features, labels, 1)
    overfitted = run_solver(Classification(), features, labels, 1, 0.01).parameters
    for start in (overfitted, 30 * torch.randn_like(overfitted)):
        warm = run_solver(Classification(), features, labels, 1, start=start)
        assert warm.is_independent_of_start
        assert warm.penalty == pytest.approx(cold.penalty, rel=1e-5)
        torch.testing.assert_close(warm.parameters, cold.parameters, rtol=1e-5, atol=1e-6)


def test_constant_features_give_the_constant_predictor():
    labels = (torch.arange(100) < 20).long()
    newton = run_solver(Classification(), torch.zeros(100, 3).double(), labels, 1)
    assert newton.parameters[0].tolist() == pytest.approx([0, 0, 0, np.log(20 / 80)])
