"""A curvature snapshot lets `reset` forget a client that is no longer available."""

import pytest
from safetensors.torch import load

from fedunlearn.unlearning.requests.resolution import STALE_SNAPSHOT
from tests.federations import select_custom_model

FORGET_EAST = ("request.clients=[east]", "method=reset", "method.rounds=0", "accept=true")


@pytest.fixture
def snapshot_run(copy_trained_run):
    return copy_trained_run(
        *select_custom_model("build_mlp"), "train.rounds=12", "train.snapshot=true"
    )


def read_snapshots(run):
    return {path.read_bytes() for path in run.path.glob("derived/curvature-*/*")}


@pytest.mark.integration
def test_snapshot_mask_overlaps_mask_of_connected_client(snapshot_run, tmp_path):
    before, connected = load(snapshot_run.model), snapshot_run.copy_to(tmp_path / "present")
    connected("forget", *FORGET_EAST)
    (tmp_path / "clients/east.npz").unlink()
    snapshot_run("forget", *FORGET_EAST)
    mask, expected_mask = (
        load(run.model)["0.weight"] != before["0.weight"] for run in (snapshot_run, connected)
    )
    assert (mask & expected_mask).sum() > 0.6 * expected_mask.sum()  # chance is 0.3
    (entry,) = snapshot_run.ledger
    assert entry["absent"] == ["east"] and "membership check could not run" in " ".join(
        entry["notes"]
    )
    assert entry["checks"][-1]["status"] == "inconclusive"


@pytest.mark.integration
def test_each_request_renews_the_snapshots(snapshot_run, tmp_path):
    for name, remaining_count in (("east", 2), ("west", 1)):
        previous_snapshots = read_snapshots(snapshot_run)
        (tmp_path / f"clients/{name}.npz").unlink()
        snapshot_run("forget", f"request.clients=[{name}]", "method=shrink_relearn")
        assert "retrained" not in snapshot_run.ledger[-1]["details"]
        assert (
            len(read_snapshots(snapshot_run)) == remaining_count
            and not read_snapshots(snapshot_run) & previous_snapshots
        )


@pytest.mark.integration
def test_stale_snapshot_is_not_used(snapshot_run, tmp_path):
    snapshot_run("train", "train.rounds=13", "train.snapshot=false")
    (tmp_path / "clients/east.npz").unlink()
    snapshot_run("forget", *FORGET_EAST, expect=2).assert_error(
        "forget-data-unavailable", STALE_SNAPSHOT
    )
    assert STALE_SNAPSHOT in snapshot_run("forget", FORGET_EAST[0]).text
    assert snapshot_run.ledger[0]["details"]["retrained"] and not read_snapshots(snapshot_run)


def test_finished_run_can_store_a_snapshot(trained):
    before = trained.model
    trained("train", "train.snapshot=true")
    first_snapshots = read_snapshots(trained)
    assert len(first_snapshots) == 3
    trained("train")
    assert read_snapshots(trained) == first_snapshots and trained.model == before
