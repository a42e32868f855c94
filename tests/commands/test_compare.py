"""`compare` evaluates methods against retraining, and leaves the run unchanged."""

import pytest

from fedunlearn.core.config.method_registry import get_method_classes
from tests.federations import select_custom_model, write_noisy_clients

pytestmark = pytest.mark.integration

ONE_RELAPSE_ROUND = "audit.relapse_rounds=1"


def test_compare_runs_every_method_and_commits_nothing(run, data):
    run(
        "compare",
        *data,
        *select_custom_model("build_batch_norm_mlp"),
        "engine=inline",
        "train.rounds=8",
        "request.clients=[east]",
        ONE_RELAPSE_ROUND,
    )
    assert run.results.keys() == get_method_classes().keys() - {
        "retrain",
        "npo",
        "newton",
        "custom",
    } | {
        "original",
        "retrained",
        "retrained, other seed",
    }
    assert run.ledger == [] and run.manifest["config"]["train"]["history"] == 2
    result, reference = run.results["reset"], run.results["retrained"]
    assert result["metrics"]["speed_up"] == pytest.approx(
        reference["cost"]["seconds"] / result["cost"]["seconds"]
    )
    assert result["metrics"]["matched_speed_up"] <= result["metrics"]["speed_up"]
    assert (result["cost"]["rounds"], reference["cost"]["rounds"]) == (1, 8)
    # Each round passes the training rows, and the holdout rows for their loss.
    assert reference["cost"]["samples"] == pytest.approx(8 * (540 + 60), rel=0.05)
    assert not any(result["error"] for result in run.results.values())


def test_references_are_cached_for_the_same_request_only(trained, monkeypatch):
    before, arguments = (
        trained.state,
        ("methods=[reset]", "+settings.reset.alpha=[0.2,0.5]", ONE_RELAPSE_ROUND),
    )
    trained("compare", "request.classes=[1]", *arguments)
    first_results = trained.results
    assert first_results["reset alpha=0.5"]["mask_by_layer"]["0.weight"] == 50
    monkeypatch.setattr(
        "fedunlearn.commands.experiments.references.create_retraining_strategy",
        lambda _: pytest.fail("retrained"),
    )
    trained("compare", "request.classes=[1]", *arguments)
    assert trained.results["retrained"] == first_results["retrained"] and trained.state == before
    with pytest.raises(pytest.fail.Exception):
        trained("compare", "request.classes=[2]", *arguments)


def test_diverging_method_is_reported_as_an_error_row(trained):
    trained(
        "compare",
        "request.clients=[east]",
        "methods=[puf,finetune]",
        "+settings.puf.scale=1e30",
        ONE_RELAPSE_ROUND,
    )
    assert "NaN" in trained.results["puf scale=1e+30"]["error"]
    assert trained.results["finetune"]["audit"]


def test_paper_metrics_match_their_definitions(trained):
    trained("compare", "request.classes=[1]", "methods=[finetune]", ONE_RELAPSE_ROUND)
    result, reference = (trained.results[name]["metrics"] for name in ("finetune", "retrained"))
    accuracy_names = [
        f"{part}_{split}_accuracy" for part in ("forget", "retain") for split in ("train", "test")
    ]
    assert result["average_discrepancy"] == pytest.approx(
        sum(abs(result[k] - reference[k]) for k in accuracy_names) / 4
    )
    assert (
        result["normalised_accuracy"]
        == result["retain_test_accuracy"] / reference["retain_test_accuracy"]
    )
    assert result["test_accuracy"] == pytest.approx(
        (3 * result["retain_test_accuracy"] + result["forget_test_accuracy"]) / 4
    )
    assert reference["test_distance"] == 0 < result["test_distance"]


def test_lira_distinguishes_original_from_retrained_model(run, tmp_path):
    settings = "engine=inline", "train.rounds=20", "audit.shadows=4", "audit.relapse_rounds=0"
    run(
        "compare",
        *write_noisy_clients(tmp_path),
        *settings,
        "request.fraction=0.2",
        "methods=[retrain]",
    )
    original, retrained = (run.results[name]["metrics"] for name in ("original", "retrained"))
    assert original["lira_auc"] > 0.56 and retrained["lira_auc"] == pytest.approx(0.5, abs=0.04)
    assert original["lira_tpr"] > 2 * retrained["lira_tpr"]
