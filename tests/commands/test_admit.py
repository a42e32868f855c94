"""Only `admit` restores forgotten data, and new rows under forgotten ids are counted."""

import shutil

import numpy as np
import pytest

import fedunlearn
from tests.commands.helpers import RESET, train_one_round, write_tables
from tests.federations import make_blobs, rewrite_npz, select_custom_model, write_clients

pytestmark = pytest.mark.integration

RETRAIN = "method=retrain"


@pytest.mark.parametrize("kind", ["client", "class", "numbers"])
def test_admitted_rows_are_trained_on_and_can_be_forgotten_again(copy_trained_run, kind):
    run = copy_trained_run(*select_custom_model("RowTrackingModel"), ids=False, numbered=True)
    samples = run.write_samples(*(f"west,{n}" for n in range(40)))
    request = {"client": "request.clients=[east]", "class": "request.classes=[1]"}.get(
        kind, samples
    )
    all_rows = train_one_round(run)
    run("forget", request, RETRAIN)
    retained_rows, model = train_one_round(run), run.model
    run("admit", request, "request.ticket=consent")
    assert "admitted before" in run("admit", request, "request.ticket=consent").text
    removal, admission = run.ledger
    assert admission["admitted"] == removal["request"] and run.model == model
    assert "Admitted again" in run.read_receipt(2)
    assert "has been admitted again" in run("audit").text
    assert train_one_round(run) == all_rows > retained_rows
    run("forget", request, *RESET)
    assert run.ledger[2]["request"] == removal["request"] and run.ledger[2]["method"] == "reset"
    assert train_one_round(run) == retained_rows
    run("audit", expect=None)
    assert [name.partition(":")[0] for name in run.results] == ["request 3"]


def test_admitting_a_client_keeps_its_sample_requests_in_effect(run, tmp_path):
    settings = "data.holdout=0", "privacy.min_samples=1"  # so that one round uses every row
    run.train(
        *write_clients(tmp_path, numbered=True), *select_custom_model("RowTrackingModel"), *settings
    )
    run("forget", run.write_samples("east,r1"), RETRAIN)
    run("forget", "request.clients=[east]", RETRAIN)
    assert "Earlier requests had removed" in run("forget", run.write_samples("east,r2")).text
    result = fedunlearn.Run(dir=run.path).admit(clients=["east"])
    assert "still keep out 2 samples" in repr(result)
    assert set(range(1000, 1300)) - train_one_round(run) == {1001, 1002}


def test_admit_rejects_data_that_was_never_forgotten(trained):
    trained("forget", trained.write_samples("west,r1"), RETRAIN)
    before = trained.state
    for request, *expected_error in [
        ((), "empty-request"),
        (("request.clients=[nort]",), "unknown-name", "'nort'", "'north'"),
        (("request.classes=[1]",), "never-forgotten", "class 1"),
        ((trained.write_samples("west,r1", "west,r2"),), "never-forgotten", "1 sample"),
    ]:
        trained("admit", *request, expect=2).assert_error(*expected_error)
    assert trained.state == before


def test_admitting_a_client_restores_its_unique_label(run, tmp_path):
    run.train(*write_tables(tmp_path))
    labels = run.manifest["model"]["labels"]
    run("forget", "request.clients=[east,west]", RETRAIN)
    assert run.manifest["model"]["labels"].count(None) == 2
    run("admit", "request.clients=[west]")
    assert run.manifest["model"]["labels"] == [n if n != "only east" else None for n in labels]
    run("train", "train.rounds=5")


def test_admit_keeps_the_curvature_snapshot(run, data, tmp_path):
    run.train(*data, "train.snapshot=true")
    run("forget", "request.classes=[1]", RETRAIN)
    run("admit", "request.classes=[1]")
    (tmp_path / "clients/east.npz").unlink()
    assert "uses their stored curvature" in run("forget", "request.clients=[east]", *RESET).text


def test_client_forgotten_while_unavailable_has_a_privacy_budget_after_admit(run, data, tmp_path):
    run.train(*data, "privacy.epsilon=8", "train.rounds=2", "+model.hidden=[8]")
    moved_path = shutil.move(tmp_path / "clients/east.npz", tmp_path)
    run("forget", "request.clients=[east]")
    shutil.move(moved_path, tmp_path / "clients")
    run("admit", "request.clients=[east]")
    run("train", "train.rounds=3", "privacy.epsilon=30")
    assert run.manifest["epsilon"]["east"] > 0


def test_new_rows_under_a_forgotten_id_are_counted(trained, tmp_path):
    request = trained.write_samples("west,r1", "west,r2")
    trained("forget", request, RETRAIN)
    unchanged = trained.copy_to(tmp_path / "unchanged")
    assert "Left out" not in unchanged("train", "train.rounds=5").text
    x, y = make_blobs(3, 8)
    new_rows = {"x": x, "y": y, "id": np.array(["r1", "r1", "r2"])}
    # The old row of r1 stays in the file, and that of r2 is deleted.
    rewrite_npz(
        tmp_path / "clients/west.npz",
        lambda arrays: {
            key: np.concatenate([arrays[key][arrays["id"] != "r2"], new_rows[key]])
            for key in arrays
        },
    )
    expected_note = (
        "Left out 3 new or changed rows under ids that were forgotten before (3 at west)"
    )
    trained("train", "train.rounds=5")
    assert expected_note in (trained.path / "metrics.json").read_text()
    assert trained.model == unchanged.model and expected_note in trained("audit").text
    trained("forget", "request.clients=[east]", RETRAIN)
    assert expected_note in trained.read_receipt(2)
    trained("admit", trained.write_samples("west,r1"))
    text = trained("train", "train.rounds=6", "privacy.secure=true").text
    assert "Left out 1 new or changed row " in text
