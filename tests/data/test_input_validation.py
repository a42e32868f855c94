"""Inputs that would lose rows, merge ids or add false samples are rejected."""

import csv

import numpy as np
import pandas as pd
import pytest

import fedunlearn
from fedunlearn.core.config.command_settings import RequestConfig
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.data import table_formats
from fedunlearn.data.sample_ids import MAX_ID_LENGTH
from fedunlearn.data.sample_list import read_sample_list
from fedunlearn.data.sources import read_data_source
from fedunlearn.data.targets import decode_targets
from fedunlearn.unlearning.requests.parsing import read_request_ids


def read_source(source, **settings):
    return read_data_source(source, DataConfig(**settings), "The data")


def write_csv(directory, rows):
    path = directory / "table.csv"
    path.write_text("".join(",".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


def make_table(row_count=40, seed=0):
    generator = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"P{index}" for index in range(row_count)],
            "ward": np.resize(["east", "west"], row_count),
            "age": generator.integers(20, 90, row_count),
            "label": generator.normal(900, 200, row_count).round(2),
        }
    )


def read_ids(form, ids, directory):
    """Pass two `ids` through the reader of `form`, and return them as read."""
    x, y = np.eye(2), [0, 1]
    if form == "sample list":
        return read_sample_list(
            write_csv(directory, [("client", "id"), *zip("aa", ids, strict=True)])
        ).samples["a"]
    if form == "request":
        return read_request_ids(RequestConfig(samples={"a": ids}), DataConfig()).samples["a"]
    source = {
        "frame": pd.DataFrame({"v": [1, 2], "label": y, "id": ids}),
        "arrays": (x, np.array(y), np.array(ids)),
        "dataset": list(zip(x, y, ids, strict=True)),
    }[form]
    return read_source(source).ids.tolist()


@pytest.mark.parametrize("form", ["sample list", "request", "frame", "arrays", "dataset"])
def test_id_limits_apply_to_every_input_form(tmp_path, form):
    longest_id = "x" * MAX_ID_LENGTH
    assert read_ids(form, ["1e5", longest_id], tmp_path) == ["1e5", longest_id]
    for invalid_id, expected_error in [
        (longest_id + "x", "513 characters, over the limit of 512"),
        ("1.23457E+15", "rounded number"),
        ('"a\nb"', "line break"),
    ]:
        with pytest.raises(InputError, match=expected_error):
            read_ids(form, ["a", invalid_id], tmp_path)


@pytest.mark.parametrize("form", ["frame", "arrays", "dataset"])
@pytest.mark.parametrize(
    ("ids", "expected_error"),
    [
        (["a", None], "missing|empty"),
        (["a", "nan"], "missing"),
        (np.array([2**24, 2**24 + 1], np.float32), "rounded number"),
        ([1e19, 2e19], "rounded number"),
    ],
)
def test_ids_that_would_merge_are_rejected(tmp_path, form, ids, expected_error):
    with pytest.raises(InputError, match=expected_error):
        read_ids(form, ids, tmp_path)


@pytest.mark.parametrize("name", ["id", "y"])
def test_bytes_must_be_utf8(name):
    names, arrays = np.array(["Möller", "Müller"]), {"x": np.eye(2), "y": np.arange(2)}
    rows = read_source(arrays | {name: np.strings.encode(names, "utf-8")})
    assert list(rows.ids if name == "id" else rows.labels) == list(names)
    with pytest.raises(InputError, match=f"{name} holds bytes that are not UTF-8"):
        read_source(arrays | {name: np.strings.encode(names, "cp1252")})


@pytest.mark.parametrize("labels", [["250.0", "250.00"], ["1", "1,000"]])
def test_labels_that_would_merge_are_rejected_as_classes(labels):
    for source in (pd.DataFrame({"v": [1, 2], "label": labels}), (np.eye(2), np.array(labels))):
        with pytest.raises(InputError, match="trailing zeros"):
            decode_targets(read_source(source).split_holdout(0, 0), "classification")


def test_targets_beyond_int64_keep_their_values():
    table = pd.DataFrame({"v": [1, 2], "label": [1e19, 2e19]})
    assert read_source(table).targets.tolist() == [1e19, 2e19]


def test_request_keeps_ids_under_both_unicode_forms_of_a_client():
    request = RequestConfig(samples={"Zu\u0308rich": ["1"], "Z\u00fcrich": ["2"]})
    assert read_request_ids(request, DataConfig()).samples == {"Z\u00fcrich": ["1", "2"]}


@pytest.mark.parametrize("column_index", range(3))
@pytest.mark.parametrize("next_quote_row", [None, 6, 9])
@pytest.mark.parametrize("read_file", [read_sample_list, read_source])
def test_unclosed_quote_is_rejected(tmp_path, read_file, column_index, next_quote_row):
    rows = [["client", "id", "label", "note"], *(["a", f"P{i}", "ill", "text"] for i in range(12))]
    column_index += column_index == 2
    rows[5][column_index] = '"' + rows[5][column_index]
    if next_quote_row:
        rows[next_quote_row][column_index] = '"quoted"'
    with pytest.raises(InputError, match=r"(line 6|data row 5): a quote is not closed"):
        read_file(write_csv(tmp_path, rows))


@pytest.mark.parametrize("read_file", [read_sample_list, read_source])
def test_unclosed_quote_in_large_file_is_rejected(tmp_path, monkeypatch, read_file):
    monkeypatch.setattr(table_formats, "BLOCK_BYTES", 2**12)
    rows = [["client", "label", "v", "id"], *(["a", "ill", "1", f"P{i}"] for i in range(20_000))]
    rows[5][3] = '"P4'
    with pytest.raises(InputError, match=r"(line 6|data row 5): a quote is not closed"):
        read_file(write_csv(tmp_path, rows))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_quoted_line_breaks_are_read(tmp_path, quoting):
    notes = ["one\ntwo", "fever, cough\nrash", 'a 5" cut\n\nhealed\n', "\n", "a\nb, c, d, e, f"]
    table, path = make_table(5).assign(note=notes), tmp_path / "table.csv"
    table.to_csv(path, index=False, quoting=quoting)
    assert read_source(path).ids.tolist() == table.id.tolist()
    path.write_text('client,id,reason\na,1,"by letter\nin May"\na,2,\n')
    assert read_sample_list(path).samples == {"a": ["1", "2"]}


def build_summary_row(table, statistic, **text_cells):
    return pd.DataFrame([{**table[["age", "label"]].agg(statistic).round(1), **text_cells}])


@pytest.mark.parametrize(
    ("caption", "statistic"), [("Total", "sum"), ("Grand total", "sum"), ("Mean", "mean")]
)
@pytest.mark.parametrize("column", ["id", "ward"])
@pytest.mark.parametrize("row_index", [0, 40])
def test_summary_row_is_rejected(column, caption, statistic, row_index):
    table = make_table()[[column, "age", "label"]]
    summary_row = build_summary_row(table, statistic, **{column: caption})
    table = pd.concat([table[:row_index], summary_row, table[row_index:]], ignore_index=True)
    with pytest.raises(InputError, match=f"data row {row_index + 1} is a (total|mean) of"):
        read_source(table)


def test_subtotals_and_total_without_caption_are_rejected():
    table = make_table().drop(columns="id")
    parts = [
        part
        for ward, group in table.groupby("ward")
        for part in (group, build_summary_row(group, "sum", ward=f"{ward} Total"))
    ]
    with pytest.raises(InputError, match="data row 21 is a total"):
        read_source(pd.concat(parts, ignore_index=True))
    with pytest.raises(InputError, match="data row 41 is a total"):
        read_source(pd.concat([table, build_summary_row(table, "sum")], ignore_index=True))


def test_categories_named_like_summary_rows_are_read():
    for seed in range(20):
        generator, table = np.random.default_rng(seed), make_table(seed=seed)
        table["operation"] = generator.choice(
            ["total", "subtotal", "partial"], 40, p=[0.1, 0.1, 0.8]
        )
        table["health"] = generator.choice(["average", "good"], 40, p=[0.05, 0.95])
        table["smoker"] = generator.integers(2, size=40)
        assert read_source(table).ids.tolist() == table.id.tolist()


def test_workbook_codebook_is_skipped_but_a_second_table_is_not(tmp_path):
    table, path = make_table(), tmp_path / "study.xlsx"
    codebook = pd.DataFrame({"variable": table.columns, "meaning": "as recorded"})
    with pd.ExcelWriter(path) as writer:
        codebook.to_excel(writer, sheet_name="Variables", index=False)
        table.to_excel(writer, sheet_name="Patients", index=False)
    assert read_source(path).targets.tolist() == table.label.tolist()
    with pd.ExcelWriter(path, mode="a") as writer:
        table.assign(label="age").to_excel(writer, sheet_name="Later", index=False)
    with pytest.raises(InputError, match="sheets Patients, Later"):
        read_source(path)


@pytest.mark.parametrize("name", ["a.sav", "a.json", "a.npy", "a.csv.gz"])
def test_unsupported_file_type_is_named(tmp_path, name):
    with pytest.raises(InputError, match="unreadable-file"):
        read_source(tmp_path / name)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"unsupported file type.*\.parquet"):
        read_source(tmp_path / name)


def test_predict_rejects_column_with_no_known_category():
    table = make_table(120).assign(label=[0, 1] * 60, surname=[f"name {i}" for i in range(120)])
    run = fedunlearn.Run("mlp", {"a": table, "b": table}, engine="inline")
    run.train(rounds=1)
    with pytest.raises(InputError, match="column 'ward'"):
        run.predict(table.assign(ward="E"))
    expected = run.predict(table.assign(ward=None))
    pd.testing.assert_frame_equal(run.predict(table[:1].assign(ward="rare")), expected[:1])
    mostly_unknown = run.predict(table.assign(ward=["east", *["rare"] * 119]))
    pd.testing.assert_frame_equal(mostly_unknown[1:], expected[1:])
