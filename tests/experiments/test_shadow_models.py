"""LiRA and U-LiRA: the statistic, and what they find in models whose contents are known."""

from itertools import count

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import fedunlearn
from fedunlearn.core.errors import DivergenceError
from fedunlearn.numerics.attacks.membership import run_lira

SHADOW_COUNT = 6


@pytest.mark.parametrize("shadow_count", [8, 64])
def test_score_is_the_gaussian_log_likelihood_ratio(shadow_count):
    generator = np.random.default_rng(0)
    half = generator.random((shadow_count // 2, 30)) < 0.5
    trained_on = np.concatenate([half, ~half])
    shadows = generator.normal(trained_on, generator.uniform(0.1, 3, 30))
    margins, expected = generator.normal(size=30), 0
    for sign, mask in ((1, trained_on), (-1, ~trained_on)):
        values = np.array([shadows[mask[:, index], index] for index in range(30)])
        variances = values.var(1, ddof=1)
        variances = variances if shadow_count == 64 else variances.mean()
        expected += sign * norm.logpdf(margins, values.mean(1), np.sqrt(variances))
    attack = run_lira(np.arange(30) < 15, margins, shadows, trained_on)
    np.testing.assert_allclose(attack.scores, expected)


def keep_weights(job):
    return job.weights


def negate_outputs(job):
    """Return a model that has all of its rows still, with their margins negated."""
    return {name: -job.weights[name] for name in list(job.parameters)[-2:]}


def retrain_briefly(job):
    return job.relearn(job.initial, 3)


def make_random_rows(seed, row_count):
    """Return rows with random labels, which a model can only memorize."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(row_count, 200)).astype("float32")
    return x, generator.integers(2, size=row_count)


@pytest.fixture(scope="module")
def comparison():
    call_numbers = count()

    def fail_on_first_shadow(job):
        if next(call_numbers) == 1:
            raise DivergenceError("The loss is not finite.", code="non-finite-loss")
        return job.weights

    run = fedunlearn.Run(
        {"name": "mlp", "hidden": [32]},
        {name: make_random_rows(seed, 200) for seed, name in enumerate("ab")},
        test=make_random_rows(2, 400),
        train={"rounds": 10, "lr": 0.2},
        engine={"name": "inline"},
    )
    methods = [keep_weights, negate_outputs, retrain_briefly, fail_on_first_shadow]
    return run.compare(methods, clients="a", audit={"shadows": SHADOW_COUNT, "relapse_rounds": 1})


@pytest.mark.integration
def test_ulira_finds_members_in_an_unchanged_model(comparison):
    original, unchanged = (comparison.table.loc[name] for name in ("original", "keep_weights"))
    assert unchanged.ulira_auc == original.lira_auc > 0.7
    assert unchanged.ulira_tpr > 5 and unchanged.later_ulira_auc > 0.65


@pytest.mark.integration
@pytest.mark.parametrize("name", ["retrained", "retrain_briefly"])
def test_ulira_finds_no_members_in_a_retrained_model(comparison, name):
    metrics = comparison.table.loc[name]
    assert [metrics.ulira_auc, metrics.later_ulira_auc] == pytest.approx([0.5, 0.5], abs=0.09)
    assert metrics.ulira_tpr < 6


@pytest.mark.integration
def test_ulira_sees_through_a_method_that_misleads_lira(comparison):
    table = comparison.table
    assert table.lira_auc["negate_outputs"] < 0.5
    assert table.ulira_auc["negate_outputs"] == pytest.approx(table.lira_auc["original"], abs=1e-3)


@pytest.mark.integration
def test_failure_on_a_shadow_model_omits_its_pair(comparison):
    aucs = comparison.table.ulira_auc
    assert 0.65 < aucs["fail_on_first_shadow"] != aucs["keep_weights"]
    assert any("fail_on_first_shadow failed" in note for note in comparison.details.notes)


@pytest.mark.integration
def test_shadow_models_unlearn_samples_of_a_table(run, tmp_path):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(900, 3)), columns=list("xyz")).assign(
        ward=generator.choice(["east", "west"], 900),
        client=generator.choice(list("ab"), 900),
        label=generator.integers(2, size=900),
    )
    table.to_csv(tmp_path / "table.csv", index=False)
    settings = "data=files", f"data.path={tmp_path / 'table.csv'}", "engine=inline"
    audit = "audit.shadows=2", "audit.relapse_rounds=1"
    run("compare", *settings, *audit, "request.fraction=0.2", "methods=[auto]")
    assert run.results["auto"]["metrics"]["ulira_auc"] == pytest.approx(0.5, abs=0.15)
