"""An unobserved target counts in no loss, curvature, score or statistic."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fedunlearn
from tests.tasks import synthetic

LABELS = ["first", "second", "third"]


def make_arrays(seed, task):
    x = synthetic.make_features(seed, 200)
    targets = (x[:, :3] > 0 if task == "multilabel" else 100 + 5 * x[:, :3]).astype("float32")
    targets[np.random.default_rng(seed).random(targets.shape) < 0.3] = np.nan
    return x, targets


def make_table(seed, task):
    return pd.DataFrame(np.hstack(make_arrays(seed, task)), columns=[*"abcdef", *LABELS])


@pytest.mark.parametrize(
    ("task", "loss_function"),
    [("multilabel", F.binary_cross_entropy_with_logits), ("regression", F.mse_loss)],
)
def test_hessian_diagonal_omits_unobserved_targets(task, loss_function):
    model = nn.Linear(6, 3, bias=False).double()
    x, targets = (torch.from_numpy(array[:12]).double() for array in make_arrays(0, task))
    targets[0] = torch.nan

    def compute_loss(weight):
        rows = zip(x @ weight.T, targets, ~targets.isnan(), strict=True)
        return sum(loss_function(z[mask], y[mask]) for z, y, mask in rows if mask.any())

    expected = torch.autograd.functional.hessian(compute_loss, model.weight).view(18, 18).diag()
    actual = fedunlearn.hessian_diagonal(model, [(x, targets)], "exact", task=task)["weight"]
    torch.testing.assert_close(actual.flatten(), expected)


@pytest.mark.integration
def test_multilabel_trains_and_scores_on_observed_labels():
    clients = {
        name: make_arrays(seed, "multilabel") for seed, name in enumerate(synthetic.CLIENT_NAMES)
    }
    x, targets = make_arrays(9, "multilabel")
    settings = {"task": "multilabel", "engine": "inline", "train": {"rounds": 20}}
    run = fedunlearn.Run(nn.Linear(6, 3), clients, test=(x, targets), **settings)
    run.train()
    result = run.forget(clients=["a"], accept=True)

    predicted = run.predict(x).to_numpy() > 0.5
    assert (predicted == (x[:, :3] > 0)).mean() > 0.93  # NaN read as 0 would lower the recall
    scores = []
    for row, labels, observed in zip(predicted, targets == 1, ~np.isnan(targets), strict=True):
        if observed.any():
            positive_count = row[observed].sum() + labels.sum()
            scores.append(2 * (row & labels).sum() / positive_count if positive_count else 1)
    assert result.table.retain_test_f1.iloc[-1] == pytest.approx(100 * np.mean(scores))


def test_regression_table_with_empty_cells(tmp_path):
    tables = {
        name: make_table(seed, "regression") for seed, name in enumerate(synthetic.CLIENT_NAMES)
    }
    (tmp_path / "clients").mkdir()
    for (name, table), marker in zip(tables.items(), ["", "NA", "NaN"], strict=True):
        table.to_csv(tmp_path / "clients" / f"{name}.csv", index=False, na_rep=marker)
    data = {"name": "files", "path": str(tmp_path / "clients"), "label": LABELS, "holdout": 0}
    test = make_table(9, "regression")
    run = fedunlearn.Run(nn.Linear(6, 3), test=test, task="regression", engine="inline", data=data)
    result = run.train(rounds=8)

    observed = pd.concat(tables.values())[LABELS]
    np.testing.assert_allclose(run.model.target_mean, observed.mean(), rtol=1e-5)
    np.testing.assert_allclose(run.model.target_scale, observed.std(ddof=0), rtol=1e-4)
    expected = np.sqrt(np.nanmean((run.predict(test) - test[LABELS]) ** 2))
    assert result.table.retain_test_rmse.item() == pytest.approx(expected, rel=1e-3)
    assert expected < 2


@pytest.mark.parametrize("missing", [None, np.nan])
def test_items_give_the_same_model_as_arrays(missing):
    def make_items(x, targets):
        labels = np.where(np.isnan(targets), missing, targets).tolist()
        return list(zip(x, labels, map(str, range(len(x))), strict=True))

    arrays = {name: make_arrays(seed, "multilabel") for seed, name in enumerate("ab")}
    model, weights = nn.Linear(6, 3), []
    for clients in arrays, {name: make_items(*pair) for name, pair in arrays.items()}:
        settings = {"task": "multilabel", "engine": "inline", "data": {"holdout": 0}}
        run = fedunlearn.Run(model, clients, **settings)
        run.train(rounds=1, marks=0, batch_size=200)
        weights.append(run.model.weight)
    torch.testing.assert_close(*weights)


def test_multilabel_table_without_negative_labels_is_rejected():
    table = make_table(0, "multilabel").replace(0, np.nan)
    settings = {"task": "multilabel", "engine": "inline", "data": {"label": LABELS}}
    run = fedunlearn.Run("mlp", {"a": table}, **settings)
    with pytest.raises(fedunlearn.InputError, match="no-negative-labels"):
        run.train()


def test_infinite_target_is_rejected():
    x, targets = make_arrays(0, "regression")
    targets[3, 1] = np.inf
    run = fedunlearn.Run(nn.Linear(6, 3), {"a": (x, targets)}, task="regression", engine="inline")
    with pytest.raises(fedunlearn.InputError, match="non-finite-targets"):
        run.train()
