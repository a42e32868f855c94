import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedunlearn
from fedunlearn.core.config.schema import Column, DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.data.client_dataset import CATEGORY, EMPTY, NUMBER, ROW_NUMBER, UNCLEAR_DATE
from fedunlearn.data.sources import read_data_source
from fedunlearn.federation.server.table_statistics import compute_column_statistics
from fedunlearn.messages import ColumnSums
from fedunlearn.numerics.models.encoding import CODES, MEAN, SCALE
from fedunlearn.storage.run_directory import RunDirectory

FEBRUARY = [19754, 19766]  # the 1st and the 13th of 2024, in days since 1970


def read_column(values, name="seen", **settings):
    dataset = read_data_source(
        pd.DataFrame({name: values, "label": "a"}), DataConfig(**settings), ""
    )
    return dataset.columns[name], dataset.x[np.arange(len(values))][:, 0].tolist()


def make_table(**columns):
    y = np.arange(120) % 2
    return pd.DataFrame({"v": y + np.linspace(0, 0.5, 120), "label": y} | columns)


def train_run(clients, **data):
    run = fedunlearn.Run("mlp", clients, data=data, engine="inline")
    return run, run.train(rounds=1).details.notes


@pytest.mark.parametrize(
    "dates",
    [
        ["2024-02-01", "2024-02-13"],
        ["2024/2/1", "2024/2/13"],
        ["2024-02-01T01:00:00+01:00", "2024-02-13 00:00"],
        ["01/02/2024", "13/02/2024"],
        ["2/1/2024 0:00", "2/13/2024 0:00"],
        ["01.02.2024", "13.02.2024"],
        ["1 Feb 2024", "13 Feb 2024"],
        ["February 1, 2024", "February 13, 2024"],
        pd.to_datetime(["2024-02-01", "2024-02-13"]),
        pd.to_datetime(["2024-02-01", "2024-02-13"], utc=True).tz_convert("Asia/Tokyo"),
        pd.to_datetime(["2024-02-01", "2024-02-13"]).date,
    ],
)
def test_dates_are_converted_to_days(dates):
    assert read_column(dates) == ("dates", FEBRUARY)


def test_dates_with_missing_values_across_batches(monkeypatch):
    monkeypatch.setattr("fedunlearn.data.table_formats.BLOCK_ROWS", 1)
    days = read_column(["", "01/02/2024", "NA", "13/02/2024"])[1]
    assert np.array_equal(days, [np.nan, FEBRUARY[0], np.nan, FEBRUARY[1]], equal_nan=True)


@pytest.mark.parametrize(
    "dates", [["01/02/2024"], ["13/02/2024", "02/13/2024"], ["13/02/24"], ["2024-02-01", "soon"]]
)
def test_ambiguous_date_format_is_not_guessed(dates):
    assert read_column(dates)[0] == UNCLEAR_DATE


def test_date_format_or_categories_resolves_ambiguous_dates():
    assert read_column(["01/02/24", "13/02/24"], date_format="%d/%m/%y")[1] == FEBRUARY
    assert read_column(["01/02/2024"], categories=["seen"])[0] == CATEGORY
    with pytest.raises(InputError, match="strptime"):
        train_run({"a": make_table()}, date_format="%d/%d/%Y")


def test_date_column_is_one_numeric_input():
    run, _ = train_run({"a": make_table(seen=["2024-02-01", "2024-02-13"] * 60)}, holdout=0)
    assert run.model.table_mean[1] == np.mean(FEBRUARY) and not len(run.model.table_codes)
    prediction = run.predict(pd.DataFrame({"v": [0.0], "seen": "14 Feb 2024"}))
    assert np.array_equal(prediction, run.predict(np.array([[0.0, FEBRUARY[1] + 1]])))
    with pytest.raises(InputError, match="must hold dates"):
        run.predict(pd.DataFrame({"v": [0.0], "seen": "01/02/2024"}))


@pytest.mark.parametrize(
    ("cell", "expected_error"),
    [
        ("01/02/2024", "client b can be read in two ways.*data.date_format"),
        ("spring", "dates at client a, and text at client b"),
        (45000, "numbers at client b, and dates at client a"),
        ("1\u202f300,5", "separators of thousands"),
    ],
)
def test_unreadable_column_is_rejected_without_quoting_cells(cell, expected_error):
    with pytest.raises(InputError, match=expected_error) as error_info:
        train_run({"a": make_table(seen="2024-02-01"), "b": make_table(seen=cell)})
    assert str(cell) not in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("no", np.arange(1, 101), ROW_NUMBER),
        ("no", np.delete(np.arange(500, 600), [5, 50])[::-1], ROW_NUMBER),
        ("unnamed: 0", np.arange(100) * 7, ROW_NUMBER),
        ("dose", np.arange(100) * 7, NUMBER),
        ("hour", np.arange(100) % 24, NUMBER),
        ("age", np.arange(40, 45), NUMBER),
    ],
)
def test_row_number_columns_are_detected(name, values, kind):
    assert read_column(values, name)[0] == kind


def test_row_number_column_is_not_an_input(tmp_path):
    run, notes = train_run({"a": make_table(no=range(120)), "b": make_table()})
    assert len(run.model.table_mean) == 1 and "not used: no." in notes[0]
    assert run.predict(make_table()).equals(run.predict(make_table(no=range(120))))
    run.forget(clients=["b"], method="retrain")
    pd.concat(make_table(no=range(120), client=name) for name in "ab").to_csv(tmp_path / "all.csv")
    run, _ = train_run(None, name="files", path=tmp_path / "all.csv")
    assert len(run.model.table_mean) == 1


def test_run_of_an_earlier_release_keeps_its_inputs_classes_and_holdout(tmp_path):
    """That release accepted row numbers, dates as categories, and ambiguous labels and clients."""
    fixture_directory = Path(__file__).parent / "earlier_run"
    combined = pd.read_csv(fixture_directory / "table.csv", keep_default_na=False)
    clients = dict(list(combined.groupby("client")))
    run = fedunlearn.Run(
        clients=clients, dir=shutil.copytree(fixture_directory / "run", tmp_path / "run")
    )
    assert run.predict(combined[:1]).iloc[0].to_dict() == pytest.approx(
        {"NA": 0.36527088, "low": 0.36481932, "low.": 0.26990974}
    )
    dataset = read_data_source(clients["north"], DataConfig(), "").split_holdout(0.1, 0)
    assert run.ledger.request[0]["samples"] == {"north": [dataset.ids[3]]}
    assert np.flatnonzero(dataset.holdout).tolist() == [2, 45, 50, 51, 57]
    aligned = dataset.align_to_spec(RunDirectory(run.dir).read_manifest().model)
    assert np.array_equal(run.predict(aligned.x[np.arange(60)]), run.predict(clients["north"]))
    assert set(aligned.y) == {0, 1, 2}
    codes = run.model.table_codes
    result = run.forget(clients=["North"], method="retrain", accept=True)
    assert torch.equal(run.model.table_codes, codes) and len(codes) == 4
    assert any("as two clients" in note for note in result.details.notes)


def test_column_without_sums_keeps_no_previous_statistic():
    columns = [Column(name=name, is_numeric=True) for name in "abc"]
    columns.append(Column(name="d", category_count=2))
    before = {MEAN: [1.0, 2, 3], SCALE: [4.0, 5, 6], CODES: [7.0, 8]}
    sums = {
        "a": ColumnSums(kind=NUMBER, count=40, mean=9, squares=160),
        "b": ColumnSums(kind=NUMBER),
        "c": ColumnSums(kind=EMPTY),
        "d": ColumnSums(kind=CATEGORY),
    }
    after = compute_column_statistics(
        {"east": sums}, columns, {name: torch.tensor(values) for name, values in before.items()}
    )
    assert {name: values.tolist() for name, values in after.items()} == {
        MEAN: [9, 0, 0],
        SCALE: [2, 0, 0],
        CODES: [-1, -1],
    }


def test_column_filled_only_by_a_forgotten_client_is_erased():
    run, _ = train_run(
        {"a": make_table(w=np.nan, ward=None), "b": make_table(w=70.5, ward="burns")}
    )
    run.forget(clients=["b"], method="retrain", accept=True)
    assert run.model.table_mean[1] == 0 and run.model.table_codes.tolist() == [-1]
