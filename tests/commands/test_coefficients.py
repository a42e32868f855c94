"""The coefficients of model=linear, against other libraries' fits on the same rows."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LinearRegression, LogisticRegression

import fedunlearn

UNPENALIZED = {"name": "linear", "penalty": 0}
FEATURES = ["age", "dose", "stage"]


def make_patients(seed, row_count=120):
    generator = np.random.default_rng(seed)
    age, dose = generator.normal(60, 10, row_count).round(), generator.normal(0, 0.01, row_count)
    stage = generator.choice(["Early", "<b>Late", "Mittelgroß"], row_count)
    score = (age - 60) / 20 + 40 * dose + (stage == "Early")
    outcomes = {
        "ill": np.where(generator.random(row_count) < expit(score), "yes", "no"),
        "cost": 1e3 + 50 * (score + generator.normal(size=row_count)),
        "ward": (np.outer(score, [0, 1, 2]) + generator.gumbel(size=(row_count, 3))).argmax(1),
        "time": np.ceil((4 + seed) * generator.exponential(np.exp(-score))),
        "event": generator.random(row_count) < 0.7,
    }
    return pd.DataFrame({"age": age, "dose": dose.astype("float32"), "stage": stage} | outcomes)


@pytest.fixture
def tables():
    return {name: make_patients(seed) for seed, name in enumerate("abc")}


def train_run(tables, labels, model=UNPENALIZED, **settings):
    clients = {name: table[FEATURES + labels] for name, table in tables.items()}
    data = {"label": labels, "holdout": 0}
    run = fedunlearn.Run(model, clients, data=data, engine="inline", **settings)
    run.train()
    return run


def build_design(table):
    """Return the features with dummies for `stage`, under the names of their coefficients."""
    lowercase = table[FEATURES].assign(stage=table.stage.str.casefold())
    return pd.get_dummies(lowercase, prefix_sep="=", drop_first=True).astype(float)


@pytest.mark.parametrize("secure", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_odds_ratios_match_scikit_learn(tables, secure):
    run = train_run(tables, ["ill"], privacy={"secure": secure})
    pooled, table = pd.concat(tables.values()), run.coefficients
    design = build_design(pooled)
    reference = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12)
    reference.fit(design, pooled.ill)
    assert list(table.index) == [
        *design.columns[:2],
        "stage=<b>late",
        *design.columns[2:],
        "stage is other or missing",
        "(intercept)",
    ]
    assert set(table.output) == {"yes vs no"} and table.odds_ratio["stage=<b>late"] == 1
    np.testing.assert_allclose(table.coefficient[design.columns], reference.coef_[0], rtol=1e-4)
    np.testing.assert_allclose(table.coefficient["(intercept)"], reference.intercept_, rtol=1e-4)
    np.testing.assert_allclose(table.odds_ratio, np.exp(table.coefficient))
    report = (run.dir / "report.html").read_text()
    assert "stage=&lt;b&gt;late" in report and f"{table.odds_ratio['age']:.4g}" in report


def test_regression_coefficients_have_target_units(tables):
    table = train_run(tables, ["cost"], task="regression").coefficients
    pooled = pd.concat(tables.values())
    reference = LinearRegression().fit(design := build_design(pooled), pooled.cost)
    assert list(table.columns) == ["coefficient"]
    expected = [*reference.coef_, reference.intercept_]
    np.testing.assert_allclose(table.coefficient[[*design, "(intercept)"]], expected, rtol=1e-4)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:::lifelines")
@pytest.mark.parametrize("penalty", [0, 30])
def test_cox_model_matches_stratified_lifelines_after_request(tables, penalty):
    lifelines = pytest.importorskip("lifelines")
    tables = {name: table.assign(stage=table.age % 7) for name, table in tables.items()}
    run = train_run(tables, ["time", "event"], UNPENALIZED | {"penalty": penalty}, task="survival")
    run.forget(clients=["c"])
    pooled = pd.concat([tables[name].assign(client=name) for name in "ab"], ignore_index=True)
    # lifelines penalizes the mean loss, and standardizes with Bessel's correction.
    fitter = lifelines.CoxPHFitter(penalizer=penalty * (len(pooled) - 1) / len(pooled) ** 2)
    rows = pooled[[*FEATURES, "time", "event", "client"]].astype({"dose": float})
    options = {"precision": 1e-12, "r_precision": 1e-15}
    fitter.fit(rows, "time", "event", strata="client", fit_options=options)
    table, scales = run.coefficients, rows[FEATURES].std()
    assert list(table.columns) == ["coefficient", "hazard_ratio"]
    np.testing.assert_allclose(table.coefficient * scales, fitter.params_ * scales, atol=1e-6)
    np.testing.assert_allclose(table.hazard_ratio.age, fitter.hazard_ratios_.age, rtol=1e-6)


def test_coefficients_reproduce_predictions_with_missing_values(tables):
    for table in tables.values():
        table.loc[::7, "age"], table.loc[::9, "stage"] = None, None
    run, rows = train_run(tables, ["ward"], "linear"), tables["a"]
    design = build_design(rows.fillna({"age": pd.concat(tables.values()).age.mean()}))
    design["age is missing"], design["(intercept)"] = rows.age.isna(), 1
    design["stage is other or missing"] = rows.stage.isna()
    matrix = run.coefficients.pivot(columns="output", values="coefficient")
    assert list(matrix.columns) == ["1 vs 0", "2 vs 0"]
    log_odds = design.astype(float).to_numpy() @ matrix.loc[design.columns].to_numpy()
    expected = softmax(np.pad(log_odds, ((0, 0), (1, 0))), axis=1)
    np.testing.assert_allclose(run.predict(rows), expected, atol=1e-5)


def test_rare_and_forgotten_category_names_are_not_stored(tables):
    tables["a"].loc[:30, "stage"], tables["b"].loc[:3, "stage"] = "Terminal", "Unusual"
    run = train_run(tables, ["ill"], "linear")
    assert "stage=terminal" in run.coefficients.index
    assert "stage is other or missing" in run.coefficients.index
    run.forget(clients=["a"])
    assert "stage=early" in (run.dir / "report.html").read_text()
    for path in filter(lambda path: path.is_file(), run.dir.rglob("*")):
        assert not any(name in path.read_bytes() for name in (b"terminal", b"unusual")), path


def test_penalized_model_omits_unused_other_category(tables):
    assert (
        "stage is other or missing" not in train_run(tables, ["ill"], "linear").coefficients.index
    )


def test_other_models_have_no_coefficients(tables):
    run = train_run(tables, ["ill"], {"name": "mlp", "hidden": [2]}, train={"rounds": 1})
    with pytest.raises(fedunlearn.InputError, match=r"model=mlp.*coefficients-need-linear-model"):
        _ = run.coefficients
    assert "Coefficients" not in (run.dir / "report.html").read_text()
