"""A pending request keeps its meaning while files, labels and clients change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedunlearn
from fedunlearn.federation.client.row_order import RowOrderHistory
from fedunlearn.storage.client_state import read_arrays, write_arrays
from fedunlearn.storage.run_directory import FORMAT, QUEUE, RunDirectory
from tests.commands.helpers import CallbackProgress, select_rows, train_one_round
from tests.federations import rewrite_npz, select_custom_model

RETRAIN = ("method=retrain", "accept=true")
# The last feature identifies a row: those of east start at 1000, those of west at 3000.
ALL_ROWS = {first + number for first in (1000, 2000, 3000) for number in range(60)}


@pytest.fixture
def numbered_run(copy_trained_run):
    # With privacy.min_samples=1 no client resamples, so each round uses all retained rows.
    settings = "data.holdout=0", "train.rounds=1", "privacy.min_samples=1"
    return copy_trained_run(
        *select_custom_model("RowTrackingModel"), *settings, rows=60, ids=False, numbered=True
    )


def reindex_file(run, client, index):
    path = run.path.parent / "clients" / f"{client}.npz"
    rewrite_npz(path, lambda arrays: select_rows(arrays, index))


def test_row_number_refers_to_the_order_last_seen_at_submission(numbered_run):
    run = numbered_run
    run("submit", run.write_samples("west,5"))
    reindex_file(run, "west", slice(None, None, -1))
    assert ALL_ROWS - train_one_round(run) == {3005}
    run("submit", run.write_samples("west,5"))
    reindex_file(run, "west", np.random.default_rng(0).permutation(60))
    run("forget", *RETRAIN)
    assert ALL_ROWS - train_one_round(run) == {3005, 3054}


def test_row_number_is_pinned_in_a_record_without_row_orders(numbered_run):
    run = numbered_run
    for path in run.path.glob("client-state/*.rows"):
        arrays = read_arrays(path)
        assert RowOrderHistory.pop_from_arrays(arrays).orders
        write_arrays(path, arrays)
    run("submit", run.write_samples("west,5"))
    reindex_file(run, "west", slice(None, None, -1))
    assert ALL_ROWS - train_one_round(run) == {3005}


def test_row_deleted_while_pending_stays_excluded_when_restored(numbered_run, tmp_path):
    run, path = numbered_run, tmp_path / "clients/west.npz"
    original_content = path.read_bytes()
    run("submit", run.write_samples("west,5"))
    reindex_file(run, "west", np.arange(60) != 5)
    run("forget", "accept=true")
    assert run.ledger[0]["details"]["retrained"]
    path.write_bytes(original_content)
    assert ALL_ROWS - train_one_round(run) == {3005}


def test_pending_row_number_rejects_a_file_with_unrecognizable_rows(numbered_run, tmp_path):
    numbered_run("submit", numbered_run.write_samples("west,5"))
    rewrite_npz(tmp_path / "clients/west.npz", lambda arrays: arrays | {"x": 2 * arrays["x"]})
    numbered_run("forget", *RETRAIN, expect=2).assert_error("rows-unrecognizable", "west")


@pytest.mark.parametrize("is_queued", [True, False])
def test_row_number_at_forgotten_client_is_recorded_and_can_be_admitted(numbered_run, is_queued):
    run = numbered_run
    run("forget", "request.clients=[east]", *RETRAIN)
    command = "submit" if is_queued else "forget"
    run(command, run.write_samples("east,x"), expect=2).assert_error("row-number-expected", "'x'")
    run(command, run.write_samples("east,5"))
    if is_queued:
        run("forget")
    reindex_file(run, "east", slice(None, None, -1))
    run("admit", "request.clients=[east]")
    assert ALL_ROWS - train_one_round(run) == {1005}
    run("admit", run.write_samples("east,54"))
    assert train_one_round(run) == ALL_ROWS


def test_row_order_history_agrees_with_a_full_log_of_orders():
    generator, history, order = np.random.default_rng(0), RowOrderHistory(), np.arange(10)
    expected_rows = {}
    for step in range(40):
        appended = np.append(order, 10 + step)
        order = [order, appended, generator.permutation(order), appended[1:]][generator.integers(4)]
        history.add_order(order, 10 * step)
        expected_rows |= {f"{number}@{10 * step + 5}": row for number, row in enumerate(order)}
    history = RowOrderHistory.pop_from_arrays(history.to_arrays())
    assert history.resolve_references([*expected_rows, "99@5", "3", "a@5"]) == expected_rows


def create_labeled_run(**settings):
    """Return a trained run in which only client a has `gout`, and only client b `mumps`."""
    clients = {}
    for seed, (name, extra) in enumerate({"a": ["gout"], "b": ["mumps"], "c": [], "d": []}.items()):
        features = np.random.default_rng(seed).normal(size=(120, 4)).astype("float32")
        clients[name] = features, np.resize(["cold", "flu", *extra], 120)
    run = fedunlearn.Run({"name": "mlp", "hidden": [4]}, clients, engine="inline", **settings)
    run.train(rounds=1)
    return run


def test_class_submitted_during_forget_keeps_its_label():
    run = create_labeled_run()
    run.progress = CallbackProgress("Retraining", lambda: run.submit(classes=["mumps"], ticket="T"))
    run.forget(clients=["a", "b"], method="retrain", accept=True)
    assert RunDirectory(run.dir).read_manifest().model.labels == ["cold", "flu", None, "mumps"]
    run.admit(clients=["b"])
    assert RunDirectory(run.dir).read_manifest().model.labels == ["cold", "flu", None, "mumps"]


@pytest.mark.parametrize("method", ["auto", "retrain"])
def test_pending_class_gets_a_receipt_after_its_only_client_left(method):
    run = create_labeled_run()
    run.submit(classes=["mumps"], ticket="T")
    run.forget(clients=["b"], method="retrain", accept=True)
    run.forget(method=method, accept=True)
    assert run.status().requests.state.tolist() == ["honoured", "honoured"]
    assert "<dd>mumps</dd>" in (run.dir / "receipt-2.html").read_text()
    assert run.ledger.method[1] == {"auto": "none", "retrain": "retrain"}[method]
    run.admit(clients=["b"])
    assert "Forgotten: class mumps." in run.status().headline


def test_admit_rejects_a_pending_ticket(numbered_run):
    run = numbered_run
    run("forget", "request.clients=[east]", *RETRAIN)
    run("submit", "request.classes=[1]", "request.ticket=T")
    result = run("admit", "request.clients=[east]", "request.ticket=T", expect=2)
    result.assert_error("ticket-pending", " T ")
    assert len(run.ledger) == 1


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_submit_upgrades_the_format(run, format_version):
    shutil.copytree(Path(__file__).parents[1] / "storage/formats" / str(format_version), run.path)
    ledger = run.ledger
    run("submit", "request.classes=[1]")
    assert run.manifest["format"] == FORMAT and run.ledger == ledger
    assert "1 waiting, 1 honoured" in run("status").text


def test_submit_succeeds_while_the_lock_holder_has_upgraded_the_format(run):
    shutil.copytree(Path(__file__).parents[1] / "storage/formats/2", run.path)
    with RunDirectory(run.path).acquire_lock():
        run("submit", "request.classes=[1]")
        assert len(list(run.path.glob(f"{QUEUE}/*.json"))) == 1
        assert json.loads((run.path / "run.json").read_text())["format"] == FORMAT
