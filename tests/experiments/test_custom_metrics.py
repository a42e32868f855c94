"""`audit.metrics` and `audit.attacks`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fedunlearn
from tests.federations import make_blobs
from tests.tasks.synthetic import make_federation, make_regression_data

pytestmark = pytest.mark.integration

FAST_AUDIT = {"relapse_rounds": 0}


@pytest.fixture(scope="module")
def run():
    clients = {name: make_blobs(300, seed) for seed, name in enumerate("abc")}
    return fedunlearn.Run("mlp", clients, test=make_blobs(400, 9), train={"rounds": 3})


def compare_methods(run, **audit):
    return run.compare(["finetune"], clients=["a"], audit=FAST_AUDIT | audit)


def compute_accuracy(model, data, rows="test"):
    """Accuracy, <b>once more</b>."""
    rows = getattr(data, rows)
    return 100 * (data.predict(model, rows).argmax(1) == rows.y).double().mean()


def score_by_loss(model, rows, data):
    return -F.cross_entropy(data.predict(model, rows).double(), rows.y, reduction="none")


def corrupt_arguments(model, data):
    for other_model in (model, data.original, data.retrained):
        for parameter in other_model.parameters():
            parameter.data.zero_()
    data.test.x.zero_()
    return {"noise": torch.rand(()), "missing": None}


@pytest.mark.charts
def test_custom_metrics_match_built_in_metrics_and_reach_every_output(run):
    metrics = [corrupt_arguments, compute_accuracy, partial(compute_accuracy, rows="forget")]
    result = compare_methods(run, metrics=metrics, attacks=[score_by_loss])
    table = result.table
    assert table["compute_accuracy"].tolist() == pytest.approx(table.test_accuracy.tolist())
    assert table.compute_accuracy_2.tolist() == pytest.approx(table.forget_train_accuracy.tolist())
    assert table.score_by_loss_auc.tolist() == pytest.approx(table.loss_auc.tolist(), abs=1e-3)
    assert (
        table["corrupt_arguments.noise"].nunique() == 1 and "corrupt_arguments.missing" not in table
    )
    html = result.report.read_text()
    assert "Accuracy, &lt;b&gt;once more" in html
    assert "ROC curve of score_by_loss" in html and "against cost: compute_accuracy" in html
    for suffix in ("csv", "json", "md", "tex"):
        content = (run.dir / f"metrics.{suffix}").read_text()
        assert "corrupt_arguments.noise" in content.replace(r"\_", "_")


def test_custom_metric_cannot_shadow_built_in_metric(run):
    def seconds(model, data):
        return -1

    def hard(model, rows, data):
        return torch.zeros(len(rows))

    row = compare_methods(run, metrics=[seconds], attacks=[hard]).table.loc["finetune"]
    assert row.seconds > 0 and (row.seconds_2, row.hard_2_auc) == (-1, 0.5)


def test_failing_function_adds_note_and_keeps_other_results(run):
    metrics = [
        lambda m, d: 1 / 0,
        lambda m, d: torch.ones(3),
        lambda m, d: float("nan"),
        compute_accuracy,
    ]
    result = compare_methods(run, metrics=metrics, attacks=[lambda m, rows, d: [1.0]])
    for cause in ("ZeroDivisionError", "one number", "returned nan", "score for each"):
        assert sum(cause in note for note in result.details.notes) == 1
    assert result.table["compute_accuracy"].notna().all() and "lambda" not in result.table


@pytest.mark.parametrize(
    ("audit", "cause"),
    [
        ({"metrics": ["no.such.metric"]}, "Cannot load no.such.metric"),
        ({"metrics": [score_by_loss]}, r"score_by_loss must take \(model, data\)"),
        ({"attacks": [corrupt_arguments]}, r"corrupt_arguments must take \(model, rows, data\)"),
    ],
)
def test_invalid_function_is_rejected_before_training(audit, cause, tmp_path):
    run = fedunlearn.Run(
        "mlp", {"a": make_blobs(99, 0), "b": make_blobs(99, 1)}, dir=tmp_path / "run"
    )
    with pytest.raises(fedunlearn.InputError, match=cause):
        compare_methods(run, **audit)
    assert not run.dir.exists()


def test_custom_metrics_support_regression():
    def score_by_error(model, rows, data):
        return -((data.predict(model, rows).flatten() - rows.truth.flatten()) ** 2)

    def compute_rmse(model, data):
        return (-score_by_error(model, data.test, data).mean()).sqrt()

    run = fedunlearn.Run(
        "mlp", **make_federation(make_regression_data), task="regression", train={"rounds": 2}
    )
    table = compare_methods(run, metrics=[compute_rmse], attacks=[score_by_error]).table
    assert table.compute_rmse.tolist() == pytest.approx(table.retain_test_rmse.tolist(), rel=1e-3)
    assert table.score_by_error_auc.tolist() == pytest.approx(table.loss_auc.tolist(), abs=1e-3)
