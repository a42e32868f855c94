"""`audit` reports edited receipts, and trained rows that changed with no request."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fedunlearn.reporting import receipt
from tests.federations import rewrite_npz, select_custom_model

REQUEST = ("request.clients=[east]", "request.ticket=DPO-1", "method=retrain")


@pytest.mark.integration
def test_edited_receipt_fails_audit_and_missing_receipt_is_restored(trained):
    trained("forget", *REQUEST)
    path = trained.path / "receipt-1.html"
    original = path.read_bytes()
    edited = original.replace(b"DPO-1", b"DPO-2")
    path.write_bytes(edited)
    for _ in range(2):
        assert "were edited: receipt-1.html" in trained("audit", expect=3).text
    assert path.read_bytes() == edited
    path.unlink()
    assert "were missing" in trained("audit").text
    assert path.read_bytes() == original
    assert "receipt-1.html" not in trained("audit").text


def test_template_change_does_not_fail_audit(trained, monkeypatch):
    trained("forget", *REQUEST)
    path = trained.path / "receipt-1.html"
    original = path.read_bytes()
    monkeypatch.setattr(receipt, "APPROXIMATION_CAVEAT", ["The text of a later release."])
    assert "receipt-1.html" not in trained("audit").text
    assert path.read_bytes() == original


def test_receipt_without_recorded_hash_is_kept_as_unverified(run):
    shutil.copytree(Path(__file__).parents[1] / "storage/formats/3", run.path)
    path = run.path / "receipt-1.html"
    original = path.read_bytes()
    assert "cannot be verified" in run("audit").text
    assert (run.path / "unverified-receipt-1.html").read_bytes() == original
    path.write_bytes(original)
    assert "were edited" in run("audit", expect=3).text


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.integration
def test_audit_counts_trained_rows_changed_without_request(run, data, tmp_path, secure):
    run.train(
        *data, *select_custom_model("build_mlp"), "data.holdout=0", f"privacy.secure={secure}"
    )

    def delete_ten_rows_and_edit_two(arrays):
        arrays["x"][10, 0] += 1
        arrays["y"][11] = (arrays["y"][11] + 1) % 4
        return {name: np.flip(values[10:], 0) for name, values in arrays.items()}

    assert "deleted or edited" not in run("audit").text
    run("forget", run.write_samples("north,r0", "north,r10"), "method=finetune", "accept=true")
    rewrite_npz(tmp_path / "clients/north.npz", delete_ten_rows_and_edit_two)
    assert "names: 10 at north." in run("audit").text
    run("forget", "request.clients=[east]", "method=retrain")
    assert "deleted or edited" not in run("audit").text
