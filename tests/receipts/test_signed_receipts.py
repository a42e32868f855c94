"""Signed receipts and training records, and the commands `verify` and `salt`."""

import base64
import json
import random
import re
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import fedunlearn
from fedunlearn.reporting.receipt_issuer import sign_export
from fedunlearn.storage.run_directory import RunDirectory
from tests.federations import Run, run_command

FORMATS = Path(__file__).parents[1] / "storage/formats"
ADMISSION = ("admit", "request.clients=[east]")  # the fastest command that signs a receipt


def read_statement(path):
    return json.loads(base64.b64decode(json.loads(path.read_text())["payload"]))


def hash_file(path):
    return sha256(path.read_bytes()).hexdigest()


def run_verify(run, name, *arguments, expect=0):
    files = f"receipt={run.path / name}", f"public_key={run.path / 'receipt-key.pub'}"
    return run_command("verify", *files, *arguments, expect=expect)


def write_key_pair(path):
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    public_key = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    path.with_suffix(".pub").write_bytes(public_key)
    return path, path.with_suffix(".pub")


def test_receipt_follows_the_dsse_and_in_toto_specifications(signed):
    envelope = json.loads((signed.path / "receipt-2.json").read_text())
    payload, payload_type = base64.b64decode(envelope["payload"]), b"application/vnd.in-toto+json"
    assert envelope["payloadType"] == payload_type.decode()
    key = serialization.load_pem_public_key((signed.path / "receipt-key.pub").read_bytes())
    encoding = b"DSSEv1 %d %b %d %b" % (len(payload_type), payload_type, len(payload), payload)
    key.verify(base64.b64decode(envelope["signatures"][0]["sig"]), encoding)
    statement = json.loads(payload)
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["subject"][0]["digest"] == {"sha256": sha256(signed.model).hexdigest()}
    assert statement["predicate"]["previous_receipt"] == hash_file(signed.path / "receipt-1.json")


def test_receipt_has_the_facts_of_its_request_and_no_id(signed, signed_template):
    predicate, entry = read_statement(signed.path / "receipt-1.json")["predicate"], signed.ledger[0]
    expected = {
        "ticket": "DPO-1 for [id]",
        "people": 2,
        "rows": 2,
        "removal": "exact",
        "completed": entry["time"],
        "model_before": hash_file(signed_template.path.parent / "before.safetensors"),
        "ledger_hash": entry["hash"],
        "signed_later": False,
    }
    assert {key: predicate[key] for key in expected} == expected
    assert [check["code"] for check in predicate["checks"]] == [
        check["code"] for check in entry["checks"]
    ]
    public_text = json.dumps(predicate) + signed.read_receipt(1)
    private_values = "r101", "r102", entry["nonce"], signed.manifest["key"]
    assert not [value for value in private_values if value in public_text]
    files = (path for path in signed.path.rglob("*") if path.is_file())
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in files)


@pytest.mark.integration
def test_verify_runs_in_an_empty_directory_without_heavy_imports(signed, tmp_path):
    (directory := tmp_path / "empty").mkdir()
    for name in ("receipt-2.json", "receipt-key.pub", "model.safetensors"):
        shutil.copy(signed.path / name, directory)
    arguments = "receipt=receipt-2.json", "public_key=receipt-key.pub", "weights=model.safetensors"
    script = (
        f"import sys; sys.path[0] = {str(Path(fedunlearn.__file__).parents[1])!r};"
        "from fedunlearn.commands.cli.main import main; assert main() == 0; print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, "verify", *arguments]
    output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    assert "all data of client east" in output.stdout
    assert not {"torch", "numpy", "flwr", "hydra", "safetensors"} & set(output.stdout.split())


def test_any_changed_character_fails_verification(signed):
    path, generator = signed.path / "receipt-1.json", random.Random(0)
    original = path.read_text()
    indices = [index for index, character in enumerate(original) if not character.isspace()]
    for index in {*indices[:20], *generator.sample(indices, 100), *indices[-230:]}:
        replacement = generator.choice('ABcd01"{'.replace(original[index], ""))
        path.write_text(original[:index] + replacement + original[index + 1 :])
        with pytest.raises(fedunlearn.VerificationError):
            fedunlearn.verify_receipt(path, signed.path / "receipt-key.pub")


@pytest.mark.parametrize("content", ["", "[]", "null", '{"payload": 1}', "[" * 10**5], ids=len)
def test_malformed_receipt_exits_with_3(signed, content):
    (signed.path / "receipt-1.json").write_text(content)
    run_verify(signed, "receipt-1.json", expect=3).assert_error("invalid-signature")


def test_other_key_or_model_exits_with_3(signed, signed_template, tmp_path):
    _, other_key = write_key_pair(tmp_path / "other.pem")
    result = run_verify(signed, "receipt-1.json", f"public_key={other_key}", expect=3)
    result.assert_error("invalid-signature", "another key")
    weights = f"weights={signed_template.path.parent / 'before.safetensors'}"
    run_verify(signed, "receipt-1.json", weights, expect=3).assert_error("other-model", "before")
    run_verify(signed, "training-1.json", weights)
    run_verify(signed, "", weights, expect=3).assert_error("superseded-model", "receipt-1.json")


@pytest.mark.parametrize(
    ("argument", "error_code"),
    [
        ("weights=missing", "file-not-found"),
        ("public_key={run}/run.json", "invalid-public-key"),
        ("receipt={run}/receipt-1.html", "unsigned-page"),
        ("subject_id=r101", "salt-required"),
        ("wieghts=model", "unknown-name"),
        ("model.safetensors", "override-syntax"),
    ],
)
def test_bad_input_exits_with_2(signed_template, argument, error_code):
    argument = argument.format(run=signed_template.path)
    run_verify(signed_template, "receipt-1.json", argument, expect=2).assert_error(error_code)


def test_salt_opens_its_own_id_and_no_other(signed):
    salt = re.search(r"salt=\w+", signed("salt", "subject_id=r101").text)[0]
    assert "at client east" in run_verify(signed, "receipt-1.json", "subject_id=r101", salt).text
    for name, subject_id in [("receipt-1.json", "r102"), ("receipt-2.json", "r101")]:
        result = run_verify(signed, name, f"subject_id={subject_id}", salt, expect=3)
        result.assert_error("id-not-covered")
    signed("salt", "subject_id=r103", expect=2).assert_error("id-not-in-ledger")
    (row,) = fedunlearn.Run(dir=signed.path).list_salts("r102").itertuples()
    commitments = read_statement(signed.path / row.receipt)["predicate"]["commitments"]
    assert sha256(f"{row.salt}\nwest\nr102".encode()).hexdigest() in commitments


def test_later_training_and_its_export_are_traced_to_the_requests(signed, tmp_path):
    signed("train", "train.rounds=5")
    weights = f"weights={signed.path / 'model.safetensors'}"
    run_verify(signed, "receipt-2.json", weights, expect=3).assert_error("other-model")
    assert "Requests before it: 2 (2 exact)" in run_verify(signed, "training-2.json", weights).text
    assert len(signed.ledger) == 2

    (exported := tmp_path / "model.onnx").write_bytes(b"exported")
    sign_export(RunDirectory(signed.path), exported, sha256(signed.model).hexdigest())
    assert "model that training-2.json" in run_verify(signed, "", f"weights={exported}").text
    run_verify(signed, "receipt-2.json", f"weights={exported}", expect=3)
    exported.write_bytes(b"edited")
    run_verify(signed, "", f"weights={exported}", expect=3).assert_error("other-model")

    (signed.path / "receipt-1.json").unlink()
    run_verify(signed, "", expect=3).assert_error("receipt-chain-broken", "receipt-2.json")


@pytest.mark.parametrize("is_damaged", [False, True])
def test_lost_key_blocks_nothing_and_earlier_receipts_stay_verifiable(
    signed, tmp_path, monkeypatch, is_damaged
):
    monkeypatch.setenv("FEDUNLEARN_HOME", str(tmp_path))
    if is_damaged:
        (tmp_path / "receipt-key.pem").write_text("damaged")
    assert "Another key than before" in signed(*ADMISSION).text
    assert "Receipts in it: 3" in run_verify(signed, "").text
    if is_damaged:
        assert (tmp_path / "receipt-key.pem").read_text() == "damaged"
    else:
        assert (tmp_path / "receipt-key.pem").stat().st_mode & 0o077 == 0


def test_supplied_key_signs_until_it_is_lost(signed, tmp_path):
    key, public_key = write_key_pair(tmp_path / "operator.pem")
    inner_key, _ = write_key_pair(signed.path / "inner.pem")
    signed(*ADMISSION, f"signing_key={inner_key}", expect=2).assert_error("signing-key-in-run")
    signed(*ADMISSION, f"signing_key={public_key}", expect=2).assert_error("invalid-signing-key")
    fedunlearn.Run(dir=signed.path, signing_key=key).admit(clients=["east"])
    signed("admit", signed.write_samples("east,r101"))
    for name in ("receipt-3.json", "receipt-4.json"):
        run_verify(signed, name, f"public_key={public_key}")
    key.unlink()
    assert "is missing or damaged" in signed("admit", signed.write_samples("west,r102")).text
    assert "Receipts in it: 5" in run_verify(signed, "").text


def test_audit_restores_missing_signed_files_and_reports_edited_ones(signed, tmp_path, monkeypatch):
    paths = [signed.path / name for name in ("receipt-1.json", "receipt-key.pub")]
    contents = [path.read_bytes() for path in paths]
    for path in paths:
        path.unlink()
    assert "were missing" in signed("audit").text
    assert [path.read_bytes() for path in paths] == contents

    monkeypatch.setenv("FEDUNLEARN_HOME", str(tmp_path))
    paths[0].unlink()
    signed("audit")
    assert "Signed later" in run_verify(signed, "").text
    (signed.path / "receipt-2.json").write_text("{}")
    assert "were edited: receipt-2.json" in signed("audit", expect=3).text


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_older_run_gets_receipts_that_are_marked_as_signed_later(run, version):
    shutil.copytree(FORMATS / str(version), run.path)
    ledger = (run.path / "ledger.jsonl").read_bytes()
    run("admit", expect=2)  # any command that opens the run
    result = run_verify(run, "receipt-1.json", f"weights={run.path / 'model.safetensors'}")
    assert "Signed later" in result.text and "class 7" in result.text
    assert read_statement(run.path / "receipt-1.json")["predicate"]["ledger_hash"] is None
    assert (run.path / "ledger.jsonl").read_bytes() == ledger


def test_audit_reports_an_edited_training_record_before_any_request(trained):
    (trained.path / "training-1.json").write_text("{}")
    assert "were edited: training-1.json" in trained("audit", expect=3).text


def test_subject_id_is_covered_at_every_client_and_inherited_by_a_new_study(signed, tmp_path):
    signed("forget", "request.subject_ids=[r103]", "method=retrain", "accept=true")
    predicate = read_statement(signed.path / "receipt-3.json")["predicate"]
    assert (predicate["people"], predicate["rows"], predicate["id_clients"]) == (1, 2, [])
    salt = signed("salt", "subject_id=r103").text.split()[1]
    assert "at every client" in run_verify(signed, "receipt-3.json", "subject_id=r103", salt).text

    successor, data_path = Run(tmp_path / "successor"), signed.manifest["config"]["data"]["path"]
    successor.train("data=files", f"data.path={data_path}", f"inherit_requests={signed.path}")
    assert predicate["study"]["id"] in run_verify(successor, "training-1.json").text
