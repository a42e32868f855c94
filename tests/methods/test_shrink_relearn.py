"""`method=shrink_relearn`: what it removes, and when it makes a second attempt."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedunlearn.numerics.curvature.spectrum import Spectrum
from fedunlearn.unlearning.methods.shrink_relearn import ShrinkRelearn
from fedunlearn.unlearning.methods.shrink_relearn.curvature import compute_effective_step_size
from fedunlearn.unlearning.methods.shrink_relearn.strategy import ShrinkingStrategy
from tests.federations import (
    Run,
    open_unlearning_context,
    rewrite_npz,
    run_command,
    select_custom_model,
    write_clients,
    write_noisy_clients,
)

METHOD = "method=shrink_relearn"
LONG_TRAINING = "train.rounds=20"
APPROXIMATE_PATH = LONG_TRAINING, "data.holdout=0.3"


def get_steps(run):
    return " ".join(run.ledger[-1]["details"]["steps"])


def get_check_statuses(run):
    return {check["name"]: check["status"] for check in run.ledger[-1]["checks"]}


@pytest.fixture(scope="module")
def memorizing_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("memorizing")
    run_command(
        "train", f"dir={directory / 'run'}", "engine=inline", *write_noisy_clients(directory)
    )
    return directory / "run"


@pytest.fixture
def memorizing_run(memorizing_directory, tmp_path):
    """A copy of a run whose model has memorized its noisy labels."""
    return Run(shutil.copytree(memorizing_directory, tmp_path / "run"))


@pytest.mark.integration
def test_sample_request_removes_memorization(memorizing_run):
    run = memorizing_run
    run("run", METHOD, "engine=inline", "request.fraction=0.1", "audit.relapse_rounds=0")
    original, unlearned, retrained = (
        run.results[name]["metrics"] for name in ("original", "shrink_relearn", "retrained")
    )
    assert original["hard_auc"] > 0.9 and unlearned["hard_auc"] < 0.6
    assert unlearned["retain_test_accuracy"] > retrained["retain_test_accuracy"] - 1.5
    assert run.ledger[0]["cost"]["rounds"] == 10 and run.ledger[0]["cost"]["round_trips"] == 12


@pytest.mark.integration
def test_class_request_removes_prediction_and_watermarks(memorizing_run):
    run = memorizing_run
    run("run", METHOD, "engine=inline", "request.classes=[3]")
    original, unlearned, retrained = (
        run.results[name]["metrics"] for name in ("original", "shrink_relearn", "retrained")
    )
    assert get_check_statuses(run)["marks"] != "fail"
    assert max(unlearned["forget_train_accuracy"], unlearned["later_forget_train_accuracy"]) <= 0.5
    assert unlearned["marks_z"] < retrained["marks_z"] + 2 < original["marks_z"]


@pytest.mark.integration
def test_client_request_removes_backdoor(run):
    backdoor = "data.backdoor.client=0", "data.backdoor.share=0.8", "partition.clients=6"
    run("run", METHOD, "engine=inline", *backdoor, "data.holdout=0.3", "request.clients=[0]")
    assert run.results["original"]["metrics"]["backdoor"] > 80
    unlearned, retrained = (
        run.results[name]["metrics"] for name in ("shrink_relearn", "retrained")
    )
    assert max(unlearned["backdoor"], unlearned["later_backdoor"]) < retrained["backdoor"] + 5


@pytest.mark.integration
def test_second_attempt_runs_only_within_the_budget(run, data):
    run.train(*data, *select_custom_model("build_mlp"), *APPROXIMATE_PATH, "train.lr=0.01")
    ineffective = "method.kept=1", "method.directions=1e6", "method.rate=1e-6", "method.trust=0"
    request = METHOD, "request.classes=[1]", *ineffective, "method.least_threshold=1e-9"
    before = run.state
    run("forget", *request, "method.budget=0.5", expect=3)
    assert "does not fit method.budget" in run.results["shrink_relearn"]["details"]["steps"][-1]
    assert run.results["shrink_relearn"]["cost"]["rounds"] == 10
    run("forget", *request, expect=3)
    result = run.results["shrink_relearn"]
    assert " ".join(result["details"]["steps"]).count("not met: class") == 2
    assert result["cost"]["rounds"] == 20 and run.state == before


@pytest.mark.integration
def test_result_without_held_out_rows_is_unverified(run, data):
    run.train(*data, LONG_TRAINING, "data.holdout=0")
    result = run("forget", METHOD, run.write_samples("east,r1", "west,r2"))
    assert set(get_check_statuses(run).values()) == {"inconclusive"}
    assert run.ledger[0]["removal"] == "unverified" and "Too few rows are held out" in result.text


@pytest.mark.integration
def test_combined_request_with_norm_layers_keeps_accuracy(run, data, tmp_path):
    rewrite_npz(tmp_path / "clients/west.npz", lambda a: {k: v[a["y"] < 3] for k, v in a.items()})
    run.train(*data, *select_custom_model("build_batch_norm_mlp"), *APPROXIMATE_PATH)
    run(
        "forget",
        "request.clients=[east]",
        "request.classes=[3]",
        "request.fraction=0.1",
        METHOD,
    )
    assert run.results["shrink_relearn"]["metrics"]["retain_test_accuracy"] > 90


@pytest.mark.integration
def test_linear_model_forgets_class(run, tmp_path):
    data = write_noisy_clients(tmp_path, noise=0)[:3]
    run.train(*data, "+model.hidden=[]", "train.rounds=30")
    run("forget", "request.classes=[0]", METHOD)
    assert "no check fails" in get_steps(run)
    assert run.results["shrink_relearn"]["metrics"]["forget_accuracy"] <= 1


@pytest.fixture
def job(tmp_path):
    settings = *write_clients(tmp_path), "train.lr=0.001", "train.rounds=3", "+model.hidden=[]"
    with open_unlearning_context(tmp_path / "run", *settings, "request.clients=[east]") as (_, job):
        yield job


def test_shrinking_and_newton_step_match_diagonal_formulas(job):
    curvature = {name: torch.rand_like(tensor) for name, tensor in job.parameters.items()}
    settings = replace(
        ShrinkRelearn(), least_threshold=0.4 * compute_effective_step_size(job), damping=2
    )
    strategy = ShrinkingStrategy(job, settings, Spectrum(curvature, job.parameters))
    shrunk = strategy.shrink_weights(job.weights)
    for name, values in curvature.items():
        learned = job.weights[name] - job.initial[name]
        torch.testing.assert_close(
            shrunk[name], job.initial[name] + 0.8 * values / (values + 0.4) * learned
        )
    descent = {name: torch.randn_like(tensor) for name, tensor in curvature.items()}
    damping = max(0.8, settings.least_damping / compute_effective_step_size(job))
    unconstrained, constrained = (
        strategy.compute_newton_step(descent, trust) for trust in (1e9, 1e-3)
    )
    torch.testing.assert_close(
        unconstrained, {k: descent[k] / (curvature[k] + damping) for k in descent}
    )
    length = sum(float((constrained[k] ** 2 * (curvature[k] + damping)).sum()) for k in constrained)
    assert length == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.integration
def test_mislabeled_forget_rows_cause_no_second_attempt(run, tmp_path):
    data = write_noisy_clients(tmp_path, noise=0)

    def mislabel_first_rows(arrays):
        return arrays | {"y": (arrays["y"] + (np.arange(1500) < 80)) % 4, "id": np.arange(1500)}

    rewrite_npz(tmp_path / "clients/east.npz", mislabel_first_rows)
    run.train(*data)
    run("forget", METHOD, run.write_samples(*(f"east,{row}" for row in range(80))))
    assert get_check_statuses(run)["membership"] == "inconclusive" and "not met" not in get_steps(
        run
    )
