"""Every branch of the receipt's template renders. An undefined name in it raises an error."""

from dataclasses import replace

import pytest
from securesystemslib.signer import CryptoSigner

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.config.fields import build_record
from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.requests import Request
from fedunlearn.core.results import Disclosure
from fedunlearn.core.signing import read_envelope, sign_statement
from fedunlearn.reporting.receipt import render_receipt
from fedunlearn.reporting.receipt_statements import StatementBuilder
from fedunlearn.storage.ledger import LedgerEntry, LedgerLine
from fedunlearn.storage.run_directory import Manifest

PASSED = Check(name="marks", title="Watermark", status=Status.PASS, value=0.5, upper_limit=2)
FAILED = replace(PASSED, status=Status.FAIL, value=9.0, note="Check note.")
INCONCLUSIVE = replace(PASSED, status=Status.INCONCLUSIVE, value=None)
SECURE = Disclosure(
    secure=True,
    unmasked={"north": ["ClientSummary"]},
    one_contributor={"Evaluate": ["tallies.matched", "statistics.row_watermarks.total"]},
)
MODEL_SPEC = ModelSpec(
    name="mlp",
    target=None,
    arguments={},
    search_path=None,
    shape=[1],
    integer_inputs=False,
    classes=2,
    seed=0,
)
# By the keys in the ledger.
LINE = {
    "number": 1,
    "time": "2027-01-02",
    "request": Request(clients=["<east>"], classes=[1], samples={"west": ["secret-id"]}),
    "method": "reset",
    "settings": {"name": "reset", "alpha": 0.25},
    "details": {"steps": ["First step."]},
    "participants": ["north", "west"],
    "model_before": "aa",
    "model_after": "bb",
    "checks": [replace(PASSED, code="marks.rows"), replace(PASSED, code="marks.class")],
    "tally_before": {},
    "tally_after": {},
    "accepted": False,
    "kept": False,
    "notes": ["Entry note."],
    "cost": {"rounds": 2},
}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["all 2 checks passed", "&lt;east&gt;", "<dd>dog</dd>", "alpha=0.25", "First step."]),
        ({"checks": [FAILED], "accepted": True}, ["FAILED 1 of 1", "Check note.", "operator"]),
        ({"checks": [replace(FAILED, blocks=False)]}, ["its rows have not"]),
        ({"checks": [INCONCLUSIVE]}, ["Removal unverified", "not measured"]),
        ({"checks": [*LINE["checks"], INCONCLUSIVE]}, ["inconclusive in 1 of 3"]),
        (
            {"checks": [], "request": Request(samples={"west": ["1"]}), "epsilon": {"west": 1}},
            ["Removal bounded"],
        ),
        ({"details": {"retrained": True}, "checks": [INCONCLUSIVE]}, ["Removed exactly"]),
        ({"method": "none", "checks": []}, ["Nothing to remove"]),
        ({"request": Request(), "admitted": Request(clients=["east"])}, ["Admitted", "Entry note"]),
        (
            {"request": Request(), "covered": Request(classes=[0])},
            ["all rows of class cat", "Nothing was left"],
        ),
        (
            {"details": {"retrained": True}, "checks": [replace(FAILED, name="utility")]},
            ["Yes, exactly.", "No: it is worse.", "Quality: degraded"],
        ),
        ({"checks": [replace(PASSED, name="utility")]}, ["Not shown.", "<strong>Yes.</strong>"]),
        ({"unpurged": ["momentum"]}, ["not purged, and may derive from the data: momentum"]),
        ({"details": {"retrained": True, "gradient_norm": 3e-11}}, ["the norm 3e-11"]),
        (
            {"request": Request(subject_ids=["secret-id", "b"]), "row_count": 5},
            ["2 people", "5 rows"],
        ),
        ({"request": Request(corrected_subject_ids=["secret-id"])}, ["Rows were corrected"]),
        (
            {
                "ticket": "DPO/secret-id",
                "notes": ["Dropped secret-id."],
                "settings": {"name": "custom", "ids": ["secret-id"]},
                "details": {"steps": ["Step for secret-id"], "gradient_norm": "secret-id"},
                "checks": [replace(PASSED, title="Loss of secret-id", note="'secret-id'")],
            },
            ["DPO/[id]", "Dropped [id]."],
        ),
        ({"kept": True}, ["superseded model"]),
        ({"ticket": "T-1", "submitted": "2027-01-01", "batch": [1, 2]}, ["T-1", "1 to 2"]),
        (
            {"absent": ["<east>", "south"], "absent_staying": ["south"]},
            ["not forgotten: south", "their rows: &lt;east&gt;", "method=retrain"],
        ),
        ({"scores": {"held_out_auroc": (0.9, 0.875)}}, ["Holdout AUROC", ">0.875<"]),
        ({"epsilon": {"north": 1.5}, "disclosure": SECURE}, ["1.500", "noisy count"]),
        (
            {"disclosure": SECURE, "request": Request(subject_ids=["secret-id"])},
            ["nor which subject ids it has"],
        ),
        ({"disclosure": SECURE}, ["<dd>matched, row watermarks: total</dd>"]),
        ({"disclosure": replace(SECURE, secure=False)}, ["no secure aggregation"]),
    ],
)
def test_receipt_shows_each_field_of_its_entry_and_no_sample_id(changes, expected):
    entry = build_record(LedgerEntry, LINE | changes)
    line = LedgerLine(entry, b"", "line-hash")
    manifest = Manifest(config={}, model=MODEL_SPEC, has_ids={})
    builder = StatementBuilder(manifest, "study", [entry], ["cat", "dog"])
    signed = sign_statement(builder.build_receipt(line, None), CryptoSigner.generate_ed25519())
    html = render_receipt(line, signed, builder.redactor)["receipt-1.html"].decode()
    assert "secret-id" not in str(read_envelope(signed))
    assert [text for text in (*expected, "line-hash") if text not in html] == []
    assert "secret-id" not in html and "<east>" not in html
