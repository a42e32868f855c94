"""Requests by subject id, and corrections."""

import shutil

import numpy as np
import pytest

from fedunlearn.commands.cli.arguments import parse_arguments
from fedunlearn.commands.cli.compose import compose_config
from fedunlearn.core.config.command_settings import RequestConfig
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.core.requests import Request
from fedunlearn.unlearning.requests.parsing import read_request_ids
from tests.commands.clinics import (
    SHARED_ID,
    SHARED_ROWS,
    find_untrained_rows,
    make_clinic,
    make_clinics,
    open_run,
)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clinics") / "run"
    open_run(directory, make_clinics()).train(rounds=2)
    return directory


@pytest.fixture
def directory(template, tmp_path):
    return shutil.copytree(template, tmp_path / "run")


@pytest.fixture
def clinics():
    return make_clinics()


def forget(directory, clinics, **arguments):
    return open_run(directory, clinics).forget(accept=True, **arguments)


def test_subject_is_excluded_at_every_client_until_admitted(directory, clinics):
    forget(directory, clinics, subject_ids=[f" {SHARED_ID} "])
    (entry,) = open_run(directory, clinics).ledger.to_dict("records")
    assert (entry["request"]["subject_ids"], entry["request"]["samples"]) == ([SHARED_ID], {})
    assert (entry["removal"], entry["row_count"]) == ("exact", 3)
    assert "honoured before" in repr(forget(directory, clinics, subject_ids=SHARED_ID))

    clinics["late"] = make_clinic("late")
    clinics["late"][2][:2] = SHARED_ID, "7"
    clinics["west"] = [np.concatenate([array, array[:1]]) for array in clinics["west"]]
    clinics["west"][0][-1, -1], clinics["west"][2][-1] = 3999, SHARED_ID
    clinics["north"][2][0] = "7"  # as a spreadsheet saves 007
    assert find_untrained_rows(directory, clinics) == SHARED_ROWS | {3999, 4000}
    assert not open_run(directory, clinics).audit().failed
    open_run(directory, clinics).admit(subject_ids=[SHARED_ID])
    assert not find_untrained_rows(directory, clinics)


@pytest.mark.parametrize("unknown_id", ["nobody", 7])
def test_unknown_subject_is_rejected(directory, clinics, unknown_id):
    with pytest.raises(InputError, match=rf"1 of the subject ids: '{unknown_id}'.*unknown-ids"):
        forget(directory, clinics, subject_ids=[SHARED_ID, unknown_id])
    assert open_run(directory, clinics).ledger.empty


def test_queue_excludes_subjects_and_sets_aside_an_unknown_one(directory, clinics):
    run = open_run(directory, clinics)
    for ticket, subject_id in {"A": SHARED_ID, "B": "nobody", "C": "p3005"}.items():
        run.submit(subject_ids=[subject_id], ticket=ticket)
    run.cancel("C")
    assert find_untrained_rows(directory, clinics) == SHARED_ROWS
    forget(directory, clinics)
    states = run.status().requests.set_index("ticket").state.to_dict()
    assert states == {"A": "honoured", "B": "set aside", "C": "cancelled"}


def test_subject_at_unavailable_client_needs_retraining_and_stays_excluded(directory, clinics):
    available = {name: clinics[name] for name in ("east", "north")}
    with pytest.raises(InputError, match=r"west.*forget-data-unavailable"):
        forget(directory, available, subject_ids=[SHARED_ID], method="finetune")
    assert "recorded as typed" in repr(forget(directory, available, subject_ids=["p3005"]))
    assert open_run(directory, clinics).ledger.removal.tolist() == ["exact"]
    assert find_untrained_rows(directory, clinics) == {3005}


def test_local_id_is_reported_elsewhere_and_subject_request_completes_it(directory, clinics):
    result = forget(directory, clinics, samples={"east": [SHARED_ID]}, method="finetune")
    assert "Other clients (north) also have 1 of the ids" in repr(result)
    result = forget(directory, clinics, samples={"north": [SHARED_ID]}, method="finetune")
    assert "Other clients" not in repr(result)
    result = forget(directory, clinics, subject_ids=[SHARED_ID], method="finetune")
    assert "Earlier requests had removed all of this" in repr(result)
    assert "Forgotten: 2 samples and 1 subject." in repr(open_run(directory, clinics).status())


@pytest.mark.parametrize("ids", [{"subject_ids": ["p1005"]}, {"samples": {"east": ["p1005"]}}])
def test_correction_equals_training_on_the_corrected_file(directory, clinics, tmp_path, ids):
    with pytest.raises(InputError, match="nothing-corrected"):
        forget(directory, clinics, corrected=True, **ids)
    clinics["east"][1][5] = (clinics["east"][1][5] + 1) % 4
    with pytest.raises(InputError, match="forget-data-unavailable"):
        forget(directory, clinics, corrected=True, method="salsa", **ids)
    open_run(directory, clinics).submit(corrected=True, **ids)
    assert "the old rows of 1 corrected" in repr(forget(directory, clinics, method="retrain"))
    reference = open_run(tmp_path / "reference", clinics)
    reference.train(rounds=2)
    np.testing.assert_array_equal(
        open_run(directory, clinics).predict(clinics["east"][0]),
        reference.predict(clinics["east"][0]),
    )
    assert "honoured before" in repr(forget(directory, clinics, corrected=True, **ids))
    assert not find_untrained_rows(directory, clinics)


def test_row_without_id_is_corrected_by_number(tmp_path, clinics):
    clinics = {name: arrays[:2] for name, arrays in clinics.items()}
    open_run(tmp_path, clinics).train(rounds=1)
    clinics["east"][1][5] = (clinics["east"][1][5] + 1) % 4
    with pytest.raises(InputError, match="nothing-corrected"):
        forget(tmp_path, clinics, samples={"east": [6]}, corrected=True)
    forget(tmp_path, clinics, samples={"east": [5]}, corrected=True)
    run = open_run(tmp_path, clinics)
    assert run.ledger[["removal", "row_count"]].values.tolist() == [["exact", 1]]
    assert "deleted or edited" not in repr(run.audit())


def test_correction_does_not_restore_a_withdrawn_row(directory, clinics):
    forget(directory, clinics, subject_ids=["p1005"])
    clinics["east"][1][5] = (clinics["east"][1][5] + 1) % 4
    with pytest.raises(InputError, match="nothing-corrected"):
        forget(directory, clinics, subject_ids=["p1005"], corrected=True)
    assert find_untrained_rows(directory, clinics) == {1005}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("[007, 12.10,1_000,1e5,true]", ["007", "12.10", "1_000", "1e5", "true"]),
        ("['a,b', O'Neil,${x},#4]", ["#4", "${x}", "O'Neil", "a,b"]),
        ("12.10", ["12.10"]),
    ],
)
def test_command_line_keeps_subject_ids_as_typed(value, expected):
    overrides = parse_arguments(["forget", f"request.subject_ids={value}"]).overrides
    config, _ = compose_config(overrides, "conf")
    assert read_request_ids(config.request, config.data) == Request(subject_ids=expected)


@pytest.mark.parametrize("setting", ["samples", "subject_ids"])
@pytest.mark.parametrize(
    "text", ["id\n007\n7\n", "\ufeffWithdrawals\n\nNote;ID\r\nx; 007\r\n;7\r\n", "mrn\n7\n007\n7"]
)
def test_list_without_client_column_names_subjects(tmp_path, setting, text):
    (tmp_path / "ids.csv").write_bytes(text.encode())
    config = RequestConfig(**{setting: str(tmp_path / "ids.csv")})
    assert read_request_ids(config, DataConfig(id="MRN")) == Request(subject_ids=["007", "7"])


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("client_name,id\na,1\n", "header-not-found"),
        ("007\n7\n", "header-not-found"),
        ("id\n1,2\n", "invalid-sample-row"),
        ("client,id\na,1\n", "subject-list-has-clients"),
    ],
)
def test_ambiguous_subject_list_is_rejected(tmp_path, text, code):
    (tmp_path / "ids.csv").write_text(text)
    with pytest.raises(InputError, match=code):
        read_request_ids(RequestConfig(subject_ids=str(tmp_path / "ids.csv")), DataConfig())
