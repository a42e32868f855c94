"""`adopt` creates a run from a model that was trained elsewhere."""

import pytest
import torch
from safetensors.torch import load, save_file

from tests import models
from tests.federations import Run, select_custom_model


@pytest.fixture
def trained_weights(trained):
    return load(trained.model)


@pytest.mark.integration
def test_run_adopted_with_initial_weights_forgets_like_the_original_run(
    trained, data, trained_weights, tmp_path
):
    adopted = Run(tmp_path / "adopted")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": t for k, t in trained_weights.items()}},
        tmp_path / "a.pt",
    )
    files = f"weights={tmp_path / 'a.pt'}", f"initial={trained.path / 'initial.safetensors'}"
    adopted(
        "adopt",
        *files,
        *data,
        *select_custom_model("build_mlp"),
        "engine=inline",
        "train.rounds=4",
        "data.holdout=0.1",
    )
    for run in (trained, adopted):
        run("forget", "request.classes=[1]", "method=reset", "accept=true")
        run("train", "train.rounds=5")
    assert adopted.model == trained.model and "fresh" not in str(adopted.ledger)


def test_adoption_without_initial_weights_is_recorded_and_has_no_holdout(
    data, trained_weights, tmp_path
):
    run = Run(tmp_path / "adopted")
    save_file(trained_weights, tmp_path / "a.safetensors")
    run(
        "adopt",
        f"weights={tmp_path / 'a.safetensors'}",
        *data,
        *select_custom_model("build_mlp"),
        "engine=inline",
        "seed=5",
    )
    run("forget", "request.classes=[1]")
    assert run.manifest["fresh_initial"] and "initial weights" in " ".join(run.ledger[0]["notes"])
    assert run.ledger[0]["tally_after"]["held_out"] == 0
    assert run.results["auto"]["metrics"]["forget_accuracy"] <= 1


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (models.build_mlp(), ["pickled-objects"]),
        (models.build_mlp(width=8).state_dict(), ["state-dict-mismatch", "shape", "0.weight"]),
        ({"a": torch.zeros(1)}, ["state-dict-mismatch", "lacks", "0.weight"]),
        ([1, 2], ["not-a-state-dict"]),
    ],
)
def test_adopt_rejects_an_incompatible_checkpoint(run, data, tmp_path, content, expected_error):
    torch.save(content, tmp_path / "a.pt")
    result = run(
        "adopt", f"weights={tmp_path / 'a.pt'}", *data, *select_custom_model("build_mlp"), expect=2
    )
    result.assert_error(*expected_error)
    assert not run.path.exists()
