"""`train` creates, resumes and extends a run."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load

from fedunlearn import load_model
from fedunlearn.federation.server.training import Training
from tests import models
from tests.federations import Run, make_blobs, select_custom_model, write_clients


@contextmanager
def interrupt_in_round(interrupted_round, monkeypatch):
    build_query = Training.build_query

    def build_query_or_interrupt(self, server_round):
        if server_round == interrupted_round:
            raise KeyboardInterrupt
        return build_query(self, server_round)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "build_query", build_query_or_interrupt)
        yield


def test_trained_model_is_accurate_and_loads_as_a_state_dict(trained):
    model = models.build_mlp()
    model.load_state_dict(load(trained.model))
    x, y = map(torch.from_numpy, make_blobs(200, 5))
    assert torch.equal(load_model(trained.path)(x), model(x))
    assert (model(x).argmax(1) == y).double().mean() > 0.9


def test_interrupted_run_resumes_to_the_same_weights(run, data, tmp_path, monkeypatch):
    settings = [
        *data,
        *select_custom_model("build_batch_norm_mlp"),
        "train.schedule=cosine",
        "train.fraction=0.7",
    ]
    uninterrupted = Run(tmp_path / "whole")
    uninterrupted.train(*settings)
    with interrupt_in_round(3, monkeypatch):
        run.train(*settings, expect=130)
    assert len(run.manifest["rounds"]) == 2
    run("train")
    assert run.model == uninterrupted.model
    assert not (run.path / "checkpoint.safetensors").exists()


def test_finished_run_is_never_overwritten(trained):
    before = trained.model
    trained("train")
    for change in ("seed=1", "train.lr=0.1", "train.rounds=2", "model=mlp"):
        trained("train", change, expect=2).assert_error("immutable-setting", change.split("=")[0])
    assert trained.model == before


def test_extended_run_equals_a_longer_run(trained, data, tmp_path):
    longer = Run(tmp_path / "longer")
    longer.train(*data, *select_custom_model("build_mlp"), "train.rounds=6")
    trained("train", "train.rounds=6")
    assert trained.model == longer.model


def test_non_empty_directory_is_rejected_and_unchanged(run, data):
    run.path.mkdir()
    (run.path / "model.safetensors").write_bytes(b"mine")
    run.train(*data, expect=2).assert_error("directory-not-empty", "model.safetensors")
    assert run.model == b"mine"


def test_tied_parameters_stay_tied_and_frozen_parameters_stay_fixed(run, data):
    run.train(*data, *select_custom_model("build_tied_and_frozen_mlp"))
    run("forget", "request.classes=[1]", "method=reset", "accept=true")
    initial, current = load((run.path / "initial.safetensors").read_bytes()), load(run.model)
    assert torch.equal(current["0.weight"], initial["0.weight"])
    assert torch.equal(current["2.weight"], current["4.weight"])
    assert not torch.equal(current["2.weight"], initial["2.weight"])


@pytest.mark.parametrize("fault", ["raise", "nan"])
def test_training_skips_a_failing_client_and_logs_no_sample(run, tmp_path, fault):
    data, fault_file = write_clients(tmp_path, numbered=True), tmp_path / "fault"
    fault_file.write_text(f"{fault} 2000 2999")
    text = run.train(
        *data, *select_custom_model("RowTrackingModel"), f"+model.fault_file={fault_file}"
    ).text
    assert "Round 1 left out client north" in text
    assert run.manifest["contributors"] == ["east", "west"]
    assert "SECRET" not in text
    assert not any(b"SECRET" in path.read_bytes() for path in run.path.rglob("*.*"))


def test_client_below_min_samples_does_not_train(run, data, tmp_path):
    x, y = make_blobs(20, 7)
    np.savez(tmp_path / "clients" / "tiny.npz", x=x, y=y)
    assert "did not train: tiny" in run.train(*data).text
    before = run.model
    run("forget", "request.clients=[tiny]")
    assert run.ledger[0]["method"] == "none"
    assert run.model == before and run.ledger[0]["request"]["clients"] == ["tiny"]
    lowered = Run(tmp_path / "lowered")
    lowered.train(*data, "privacy.min_samples=4")
    assert "tiny" in lowered.manifest["contributors"]


def test_model_without_curvature_is_rejected_before_training_only_if_the_method_needs_it(run, data):
    settings = *data, *select_custom_model("build_mlp_without_running_statistics")
    result = run.train(*settings, "method=reset", expect=2)
    result.assert_error("curvature-unsupported", "0 (BatchNorm1d)")
    assert not run.path.exists()
    run.train(*settings)
    run("forget", "request.clients=[east]", "method.budget=0.1", "method.long_rounds=1")
    assert run.ledger[0]["removal"] == "exact"


@pytest.mark.parametrize("is_extension", [True, False])
@pytest.mark.integration
def test_interrupted_training_does_not_block_a_request(run, tmp_path, monkeypatch, is_extension):
    settings = *write_clients(tmp_path, numbered=True), *select_custom_model("RowTrackingModel")
    if is_extension:
        run.train(*settings)
    with interrupt_in_round(7, monkeypatch):
        run.train(*settings, "train.rounds=9", expect=130)
    models.RowTrackingModel.trained_on.clear()
    run("forget", "request.clients=[east]")
    assert run.ledger[0]["rounds"] == 6 and not (run.path / "checkpoint.safetensors").exists()
    run("train")
    assert len(run.manifest["rounds"]) == 9
    assert min(models.RowTrackingModel.trained_on) >= 2000
    run("audit")
