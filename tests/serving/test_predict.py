"""The command `predict`, and `Run.predict` for a path."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedunlearn
from tests.federations import run_command
from tests.serving.models import TokenClassifier, make_token_items
from tests.serving.tables import make_table

WRITERS = {
    "rows.csv": lambda table, path: table.to_csv(path, index=False),
    "März (1).tsv": lambda table, path: table.to_csv(path, sep="\t", decimal=",", index=False),
    "rows.parquet": lambda table, path: table.set_index("Patient").to_parquet(path),
    "rows.xlsx": lambda table, path: table.to_excel(path, startrow=2, index=False),
}


def run_predict(run, source, output, *settings, **expectation):
    arguments = f"dir={run.dir}", f"input={source}", f"output={output}"
    return run_command("predict", *arguments, *settings, **expectation)


@pytest.mark.parametrize("name", WRITERS)
def test_every_table_format_keeps_ids_and_matches_data_frame(table_run, tmp_path, name):
    table = make_table(30, 9).drop(columns=["outcome", "remark"]).iloc[:, ::-1]
    WRITERS[name](table, tmp_path / name)
    run_predict(table_run, tmp_path / name, tmp_path / "out.parquet")
    actual, expected = pd.read_parquet(tmp_path / "out.parquet"), table_run.predict(table)
    assert list(actual) == ["Patient", "prediction", "=long", "short"]
    assert actual.Patient.tolist() == table.Patient.tolist()
    assert actual.prediction.tolist() == expected.idxmax(axis=1).tolist()
    np.testing.assert_array_equal(actual.iloc[:, 2:], expected)
    assert table_run.predict(tmp_path / name).equals(expected.set_index(table.Patient))


def test_csv_output_has_no_formula(table_run, tmp_path):
    ids = ["=1+1", "@cmd", "-12", "007", 'a,"b"c', "+A1"]
    make_table(6, 9).assign(case=ids).to_csv(tmp_path / "in.csv", index=False)
    run_predict(table_run, tmp_path / "in.csv", tmp_path / "out.csv", "data.id=case")
    actual = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert actual.case.tolist() == ["'=1+1", "'@cmd", "-12", "007", 'a,"b"c', "'+A1"]
    assert list(actual)[2:] == ["'=long", "short"] and set(actual.prediction) <= {*actual}


def test_forgotten_category_is_reported_as_unknown(table_run, tmp_path):
    source = table_run.dir.parent / "clients" / "west.csv"
    assert "41 in 'ward'" in run_predict(table_run, source, tmp_path / "out.csv").text


def test_directory_of_clients_gets_a_client_column(table_run):
    actual = table_run.predict(table_run.dir.parent / "clients")
    assert actual.index.names == ["client", "Patient"] and len(actual) == 360
    np.testing.assert_array_equal(actual.loc["north"], table_run.predict(make_table(120, 1)))


def test_output_never_replaces_data(table_run, tmp_path):
    source, clients = tmp_path / "in.csv", table_run.dir.parent / "clients"
    make_table(5, 9).to_csv(source, index=False)
    (tmp_path / "link.csv").symlink_to(source)
    content = source.read_bytes()
    for output in (source, tmp_path / "link.csv", clients / "east.csv", clients / "new.csv"):
        assert "output-overwrites-data" in run_predict(table_run, source, output, expect=2).text
    assert source.read_bytes() == content and not (clients / "new.csv").exists()


@pytest.mark.parametrize(
    ("edit", "settings", "code"),
    [
        (lambda table: table.drop(columns="age"), [], "missing-columns"),
        (lambda table: table.drop(columns="ward"), [], "header-not-found"),
        (lambda table: table.assign(age="old"), [], "column-type-mismatch"),
        (lambda table: table.assign(admitted="01/02/2024"), [], "column-type-mismatch"),
        (lambda table: table.assign(ward="E"), [], "no-known-category"),
        (lambda table: table.assign(Patient=""), [], "empty-cell"),
        (lambda table: table.assign(Patient=[*"abcdefghijk", "Total"]), [], "summary-row"),
        (lambda table: table[:0], [], "empty-table"),
        (lambda table: table, ["output=out.xlsx"], "invalid-output"),
        (lambda table: table, ["input=absent.csv"], "unreadable-file"),
    ],
)
def test_bad_input_is_rejected(table_run, tmp_path, edit, settings, code):
    edit(make_table(12, 9)).to_csv(tmp_path / "in.csv", index=False)
    result = run_predict(table_run, tmp_path / "in.csv", tmp_path / "out.csv", *settings, expect=2)
    assert code in result.text and not (tmp_path / "out.csv").exists()


def test_images_and_arrays_match_the_model(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (80, 6, 6, 3), np.uint8)
    run = fedunlearn.Run("mlp", {"a": (pixels, np.arange(80) % 3)}, dir=tmp_path / "run")
    run.train(rounds=1)
    names = ["0.png", "cat/1.png", "test/dog/2.png"]
    for name, image in zip(names, pixels, strict=False):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "images" / name)
    np.savez(tmp_path / "rows.npz", x=pixels[:3], id=np.array(names))
    expected = run.model(torch.tensor(pixels[:3]).permute(0, 3, 1, 2) / 255).softmax(1).detach()
    for source in ("images", "rows.npz"):
        run_predict(run, tmp_path / source, tmp_path / "out.npz")
        with np.load(tmp_path / "out.npz") as actual:
            assert actual["id"].tolist() == names and actual["columns"].tolist() == ["0", "1", "2"]
            np.testing.assert_allclose(actual["predictions"], expected, atol=1e-6)


def test_sequences_are_read_from_parquet_lists_and_padded_arrays(tmp_path):
    items = make_token_items(60)
    run = fedunlearn.Run(TokenClassifier(), {"a": items})
    run.train(rounds=1)
    rows = [item["input_ids"] for item in items[:5]]
    pd.DataFrame({"id": range(5), "input_ids": rows}).to_parquet(tmp_path / "rows.parquet")
    padded = np.array([row + [0] * (9 - len(row)) for row in rows])
    np.savez(tmp_path / "rows.npz", input_ids=padded, attention_mask=padded > 0, id=np.arange(5))
    expected = run.predict([{"input_ids": row} for row in rows])
    for name in ("rows.parquet", "rows.npz"):
        actual = run.predict(tmp_path / name)
        assert actual.index.tolist() == list("01234")
        np.testing.assert_allclose(actual, expected, atol=1e-6)
