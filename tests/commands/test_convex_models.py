"""Convex runs through the public interface: their optimum, and exact requests in few rounds."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

import fedunlearn
from fedunlearn.federation.client import newton
from fedunlearn.federation.client.protection import RowProtection
from fedunlearn.federation.server.transport import Transport
from fedunlearn.numerics.convex import solver
from tests.federations import CLIENT_NAMES

COLUMNS = [f"x{index}" for index in range(6)]
SMALL_MODEL = {"name": "random_features", "features": 24}
NO_HOLDOUT = {"holdout": 0}


def make_table(seed, row_count=150):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(row_count, 6)), columns=COLUMNS).astype("float32")
    logits = table.x0 - 0.5 * table.x1 + 0.5 * table.x2**2 - 0.5
    label = (logits + generator.logistic(size=row_count) > 0).astype(int)
    return table.assign(label=label, id=[f"p{index}" for index in range(row_count)])


def make_tables(**columns):
    return {name: make_table(seed).assign(**columns) for seed, name in enumerate(CLIENT_NAMES)}


def train_run(model, clients, **settings):
    run = fedunlearn.Run(model, clients, engine="inline", **settings)
    run.train()
    return run


def copy_run(run, directory, **settings):
    shutil.copytree(run.dir, directory)
    return fedunlearn.Run(run.supplied.model, run.supplied.clients, dir=directory, **settings)


def standardize_columns(table):
    return ((table[COLUMNS] - table[COLUMNS].mean()) / table[COLUMNS].std(ddof=0)).to_numpy(float)


def get_head(run):
    head = run.model.head
    return torch.cat([head.weight, head.bias[:, None]], 1).detach().double().numpy()


def assert_same_predictions(run, other_run, table):
    np.testing.assert_allclose(run.predict(table), other_run.predict(table), rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def template_run():
    return train_run(SMALL_MODEL, make_tables())


@pytest.fixture
def solved(template_run, tmp_path):
    return copy_run(template_run, tmp_path / "solved")


@pytest.mark.parametrize("secure", [False, True])
def test_linear_model_matches_scikit_learn_at_its_chosen_penalty(secure):
    tables = make_tables()
    run = train_run("linear", tables, data=NO_HOLDOUT, privacy={"secure": secure})
    run.forget(clients=["west"])
    (details,) = run.ledger.details
    pooled = pd.concat([tables["east"], tables["north"]])
    reference = LogisticRegression(alpha=details["penalty"], solver="newton-cholesky", tol=1e-12)
    reference.fit(standardize_columns(pooled), pooled.label)
    expected = [[*reference.coef_[0], *reference.intercept_]]
    np.testing.assert_allclose(get_head(run), expected, rtol=0, atol=1e-6)
    assert 0 < details["gradient_norm"] < 1e-7


def test_regression_predicts_in_the_targets_units():
    tables = make_tables(label=lambda table: 50 + 8 * table.x0 + 5 * table.x1**2)
    run = train_run({"name": "linear", "penalty": 6}, tables, task="regression", data=NO_HOLDOUT)
    pooled = pd.concat(tables.values())
    expected = (
        Ridge(alpha=3)
        .fit(standardize_columns(pooled), pooled.label)
        .predict(standardize_columns(pooled))
    )
    np.testing.assert_allclose(run.predict(pooled).label, expected, rtol=1e-6)


def test_cox_model_matches_lifelines():
    lifelines = pytest.importorskip("lifelines")
    tables = make_tables(time=lambda table: np.exp(table.x5 - table.x0))
    data = NO_HOLDOUT | {"label": ["time", "label"], "ignore": ["x5"]}
    run = train_run({"name": "linear", "penalty": 0}, tables, task="survival", data=data)
    pooled = pd.concat(tables, names=["site"]).reset_index("site").drop(columns=["id", "x5"])
    reference = lifelines.CoxPHFitter().fit(
        pooled.reset_index(drop=True),
        "time",
        "label",
        strata="site",
        fit_options={"precision": 1e-12, "r_precision": 1e-16},
    )
    expected = reference.params_ * pooled[COLUMNS[:5]].std(ddof=0)
    np.testing.assert_allclose(get_head(run)[0], [*expected, 0], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("request_values", "max_round_trips"),
    [({"samples": {"east": ["p3"]}}, 5), ({"clients": ["east"]}, 10)],
)
def test_auto_solves_warm_in_few_round_trips_and_matches_a_cold_solve(
    solved, tmp_path, monkeypatch, request_values, max_round_trips
):
    cold, send_messages, round_trips = (
        copy_run(solved, tmp_path / "cold"),
        Transport.send_messages,
        [],
    )
    cold.forget(**request_values, method="retrain")
    monkeypatch.setattr(
        Transport, "send_messages", lambda *args: round_trips.append(1) or send_messages(*args)
    )
    solved.forget(**request_values)
    (entry,) = solved.ledger.itertuples()
    assert len(round_trips) <= max_round_trips
    assert (entry.removal, entry.details["selected"]) == ("exact", "newton")
    assert "previous optimum" in entry.details["steps"][-1]
    np.testing.assert_allclose(get_head(solved), get_head(cold), rtol=0, atol=1e-6)


@pytest.mark.integration
@pytest.mark.parametrize("max_dense_size", [solver.MAX_DENSE_SIZE, 40])
def test_forgetting_a_client_equals_a_run_that_never_had_it(monkeypatch, max_dense_size):
    """The client has a category, and the missing values of a column, to itself."""
    monkeypatch.setattr(solver, "MAX_DENSE_SIZE", max_dense_size)
    tables = make_tables(ward=lambda table: np.where(table.x3 > 0, "north", "south"))
    tables["west"].loc[:40, ["ward", "x1"]] = "burns", np.nan
    run = train_run(SMALL_MODEL, tables)
    run.forget(clients=["west"])
    reference_run = train_run(SMALL_MODEL, {name: tables[name] for name in ("east", "north")})
    assert get_head(run).shape == get_head(reference_run).shape
    assert_same_predictions(run, reference_run, tables["west"])
    assert run.ledger.details[0]["gradient_norm"] < 1e-6


def test_forgotten_class_has_no_weights_and_returns_after_admit():
    tables = make_tables(label=lambda table: np.digitize(table.x0 + table.x4, [-0.6, 0.6]))
    run = train_run("linear", tables, data={"ignore": ["x4"]})
    original = run.predict(tables["east"])
    run.forget(classes=[1])
    assert run.ledger.details[0]["penalty"] > 0.1
    assert abs(get_head(run)[1, :-1]).max() < 1e-8
    assert run.predict(tables["east"]).iloc[:, 1].max() < 1e-10
    run.admit(classes=[1])
    run.train()
    np.testing.assert_allclose(run.predict(tables["east"]), original, rtol=0, atol=1e-6)
    assert not run.audit().failed


def test_training_again_changes_the_model_only_if_the_rows_have_changed(solved):
    content = (solved.dir / "model.safetensors").read_bytes()
    assert "unchanged" in str(solved.train(rounds=70))
    assert (solved.dir / "model.safetensors").read_bytes() == content
    solved.submit(clients=["west"], ticket="a")
    solved.train()
    assert (solved.dir / "model.safetensors").read_bytes() != content
    head = get_head(solved)
    solved.forget()
    np.testing.assert_allclose(get_head(solved), head, rtol=0, atol=1e-6)


def test_client_that_fails_during_training_is_left_out(monkeypatch):
    sum_rows, calls = newton._sum_retained_rows, []

    def fail_at_west(site, *arguments):
        calls.append(site.name)
        if site.name == "west" and calls.count("west") > 1:
            raise OSError
        return sum_rows(site, *arguments)

    monkeypatch.setattr(newton, "_sum_retained_rows", fail_at_west)
    arrays = {
        name: (t[COLUMNS].to_numpy(), t.label.to_numpy()) for name, t in make_tables().items()
    }
    model = {"name": "linear", "penalty": 1}
    run = train_run(model, arrays)
    del arrays["west"]
    assert calls.count("west") == 2
    np.testing.assert_allclose(get_head(run), get_head(train_run(model, arrays)), atol=1e-6)


def compute_attack_similarity(tables, row_index):
    """Forget one row, and return its cosine with the Hessian times the models' difference."""
    arrays = {name: (t[COLUMNS].to_numpy(), t.label.to_numpy()) for name, t in tables.items()}
    run = train_run({"name": "linear", "penalty": 1}, arrays, data=NO_HOLDOUT)
    before = get_head(run)[0]
    run.forget(samples={"east": [row_index]})
    features = np.pad(pd.concat(tables.values())[COLUMNS], ((0, 0), (0, 1)), constant_values=1)
    probabilities = 1 / (1 + np.exp(-features @ before))
    hessian = features.T * (probabilities * (1 - probabilities)) @ features + np.diag([1] * 6 + [0])
    estimate, row = hessian @ (get_head(run)[0] - before), features[row_index]
    return abs(estimate @ row) / np.linalg.norm(estimate) / np.linalg.norm(row)


@pytest.mark.integration
def test_difference_of_two_models_does_not_reveal_the_row(monkeypatch):
    similarities = [compute_attack_similarity(make_tables(), index) for index in range(3)]
    assert np.mean(similarities) < 0.6 and max(similarities) < 0.9
    monkeypatch.setattr(RowProtection, "register_sum", lambda *_: 0.0)
    assert compute_attack_similarity(make_tables(), 0) > 0.99


@pytest.mark.integration
def test_every_method_of_a_default_comparison_runs(solved):
    table = solved.compare(clients=["west"], audit={"relapse_rounds": 1}).table
    assert {"auto", "newton", "reset", "finetune"} <= set(table.index)
    assert table.retain_test_accuracy.notna().all()
    assert table.retain_test_accuracy["newton"] == table.retain_test_accuracy["retrained"]


@pytest.mark.parametrize("optimizer", ["newton", "sgd"])
def test_linear_head_on_a_frozen_backbone_reaches_the_optimum(optimizer):
    backbone = nn.Sequential(nn.Linear(6, 10), nn.Tanh()).requires_grad_(False)
    tables = make_tables(label=lambda table: table.label + (table.x3 > 0.5))
    arrays = {name: (t[COLUMNS].to_numpy(), t.label.to_numpy()) for name, t in tables.items()}
    model = nn.Sequential(backbone, nn.Dropout(), nn.Linear(10, 3))
    train = {"optimizer": optimizer, "rounds": 1} | ({"marks": 0} if optimizer == "sgd" else {})
    run = train_run(model, arrays, data=NO_HOLDOUT, train=train)
    run.forget(clients=["west"], method="newton")
    pooled = pd.concat([tables["east"], tables["north"]])
    inputs = torch.tensor(pooled[COLUMNS].to_numpy())
    features = backbone(inputs).double()
    penalty = run.ledger.details[0]["penalty"]
    reference = LogisticRegression(alpha=penalty, solver="newton-cholesky", tol=1e-12)
    expected = reference.fit(features, pooled.label).predict_proba(features)
    np.testing.assert_allclose(run.predict(inputs), expected, rtol=0, atol=1e-6)
