import errno
import json
import os
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from fedunlearn import load_model
from fedunlearn.storage.run_directory import FORMAT, RunDirectory
from tests.federations import record_crash_snapshots

REQUEST = ("request.classes=[1]", "method=retrain")
FORMATS = Path(__file__).parent / "formats"


@pytest.fixture
def run_after_two_requests(trained, shared_directory):
    """A copy of an audited run with two ledger lines, and its model file before those."""
    original_model, template = trained.model, shared_directory / "two-requests"
    if not template.exists():
        trained("forget", *REQUEST)
        trained("forget", "request.clients=[east]", "method=retrain")
        trained("audit")
        shutil.copytree(trained.path, template)
    shutil.copytree(template, trained.path, dirs_exist_ok=True)
    return trained, original_model


def read_directory(directory):
    """Return the relative path and content of each entry of `directory`, except for the log."""
    return frozenset(
        (path.relative_to(directory), path.read_bytes() if path.is_file() else None)
        for path in directory.rglob("*")
        if path.name != "run.log"
    )


@pytest.mark.integration
def test_commit_is_atomic_when_killed_at_any_step(trained, tmp_path, monkeypatch):
    before = trained.state
    (trained.path / "candidate.safetensors").write_bytes(trained.model)
    with record_crash_snapshots(trained, tmp_path, monkeypatch) as interrupted_runs:
        trained("forget", *REQUEST)
    distinct_runs = {}  # by content after recovery, which is the first step of every command
    for interrupted in interrupted_runs:
        unlocked_state = load_model(interrupted.path).state_dict()
        assert interrupted.recovered_state in (before, trained.state)
        torch.testing.assert_close(unlocked_state, load(interrupted.model), rtol=0, atol=0)
        distinct_runs[read_directory(interrupted.path)] = interrupted
    assert {len(run.ledger) for run in distinct_runs.values()} == {0, 1}
    for recovered in distinct_runs.values():
        recovered("audit")
        recovered("forget", *REQUEST)
        assert recovered.model == trained.model and len(recovered.ledger) == 1
        weights_files = {path.name for path in recovered.path.rglob("*.safetensors*")}
        assert weights_files == {"initial.safetensors", "model.safetensors"}


def test_full_disk_leaves_the_run_unchanged(trained, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, names = trained.state, set(trained.path.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "No space left" in trained("forget", *REQUEST, expect=1).text
    assert trained.state == before and set(trained.path.iterdir()) == names


def test_second_command_is_locked_out(trained):
    with RunDirectory(trained.path).acquire_lock():
        assert "run-locked" in trained("forget", *REQUEST, expect=1).text
    assert trained.ledger == []


@pytest.mark.parametrize(
    ("tampering", "expected_code"),
    [
        ("edit", "ledger-broken"),
        ("drop_first", "ledger-broken"),
        ("drop_last", "ledger-broken"),
        ("swap_model", "weights-file-changed"),
        ("swap_model_and_hash", "manifest-edited"),
    ],
)
def test_audit_detects_tampering(run_after_two_requests, tampering, expected_code):
    trained, original_model = run_after_two_requests
    path = trained.path / "ledger.jsonl"
    first, last = path.read_text().splitlines(keepends=True)
    texts = {"edit": first + last.replace("east", "west"), "drop_first": last, "drop_last": first}
    path.write_text(texts.get(tampering, first + last))
    if tampering.startswith("swap_model"):
        (trained.path / "model.safetensors").write_bytes(original_model)
    if tampering == "swap_model_and_hash":
        manifest = trained.manifest
        manifest["hashes"]["model.safetensors"] = sha256(original_model).hexdigest()
        (trained.path / "run.json").write_text(json.dumps(manifest))
    assert expected_code in trained("audit", expect=3).text
    trained("forget", "request.classes=[2]", expect=2)


def test_later_format_is_rejected(trained):
    (trained.path / "run.json").write_text(json.dumps(trained.manifest | {"format": 99}))
    assert "format 99" in trained("audit", expect=2).text


@pytest.mark.integration
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_released_format_can_be_loaded_audited_and_changed(run, version):
    shutil.copytree(FORMATS / str(version), run.path)
    assert load_model(run.path)(torch.zeros(1, 1, 8, 8)).shape == (1, 10)
    run("audit")
    run("forget", "request.clients=[2]", "method=retrain")
    assert run.manifest["format"] == FORMAT and (run.path / "receipt-1.html").exists()
    assert [entry["request"]["classes"] for entry in run.ledger] == [[7], []]


def test_derived_files_of_format_2_are_migrated_and_a_request_deletes_all(run):
    shutil.copytree(FORMATS / "2", run.path)
    stored = {path.read_bytes() for path in run.path.glob("curvature-*/*")}
    run("audit")
    assert {path.read_bytes() for path in run.path.glob("derived/curvature-*/*")} == stored != set()
    (run.path / "derived/a new kind").write_text("")
    run("forget", "request.clients=[2]", "method=retrain", "train.snapshot=false")
    assert not [*run.path.glob("derived/*"), *run.path.glob("curvature-*")]


@pytest.mark.integration
def test_backup_copied_over_the_run_is_detected(trained, tmp_path):
    backup = shutil.copytree(trained.path, tmp_path / "backup")
    trained("forget", *REQUEST)
    receipt = trained.path / "receipt-1.html"
    hash_setting = f"audit.ledger_hash={trained.ledger[0]['hash']}"
    trained("audit", hash_setting)
    receipt_content = receipt.read_bytes()
    shutil.copytree(backup, trained.path, dirs_exist_ok=True)
    assert "backup-restored" in trained("audit", expect=3).text
    trained("train", "train.rounds=5", expect=2)
    trained("forget", "request.clients=[east]", expect=2)
    assert receipt.read_bytes() == receipt_content
    receipt.unlink()
    assert "receipt-1.json" in trained("audit", expect=3).text
    receipt.with_suffix(".json").unlink()
    assert "ledger-hash-not-found" in trained("audit", hash_setting, expect=3).text
    trained("forget", *REQUEST)


@pytest.mark.parametrize("format_version", [2, FORMAT])
@pytest.mark.parametrize(
    "edit", [{"seed": 1}, {"data": {"holdout": 0.3}}, {"partition": {"clients": 3}}]
)
def test_edited_seed_or_split_is_detected(run_after_two_requests, edit, format_version):
    trained, _ = run_after_two_requests
    manifest = trained.manifest | {"format": format_version}
    for key, value in edit.items():
        manifest["config"][key] = manifest["config"][key] | value if key != "seed" else value
    if format_version == 2:
        del manifest["seal"]
    (trained.path / "run.json").write_text(json.dumps(manifest))
    assert "manifest-edited" in trained("audit", expect=3).text


def test_files_with_sample_ids_are_readable_by_their_owner_only(trained):
    trained("forget", trained.write_samples("east,r17"), "method=retrain")
    private = [trained.path / "ledger.jsonl", trained.path / "run.log"]
    for path in [*private, *trained.path.glob("client-state/*")]:
        assert path.stat().st_mode & 0o077 == 0
    others = set(trained.path.glob("*.*")) - set(private)
    assert not any(b'"r17"' in path.read_bytes() for path in others)


def test_lock_deletes_partial_client_state(trained):
    partial_file = trained.path / "client-state" / ".north.rows.1.partial"
    partial_file.write_bytes(b"row hashes")
    with RunDirectory(trained.path).acquire_lock():
        assert not partial_file.exists()
