import pickle
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest

from fedunlearn.core.errors import InputError
from fedunlearn.data import npz
from fedunlearn.data.client_paths import find_client_paths
from fedunlearn.data.sample_list import read_sample_list
from fedunlearn.data.targets import decode_targets
from tests.federations import rewrite_npz, write_clients

X, Y = np.random.default_rng(0).random((6, 3)), np.arange(6) % 2


def save_and_read(tmp_path, **arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    return npz.read_npz(tmp_path / "a.npz").split_holdout(0.1, 0)


def test_npz_names_dtypes_and_shapes_are_normalized(tmp_path):
    ids = np.array([b" 007", b"7 ", b"a", b"a", b"b", b"c"])
    dataset = save_and_read(tmp_path, X=np.asfortranarray(X), Y=Y[:, None] * 1.0, ID=ids, holdout=Y)
    assert np.array_equal(dataset.x, X) and dataset.y.tolist() == Y.tolist()
    assert dataset.ids.tolist() == ["007", "7", "a", "a", "b", "c"]
    assert dataset.holdout.tolist() == [False, True] * 3


@pytest.mark.parametrize(
    ("stored_shape", "expected_shape"),
    [((8, 9), (1, 8, 9)), ((8, 9, 3), (3, 8, 9)), ((3, 8, 9), (3, 8, 9))],
)
def test_uint8_arrays_become_channels_first_images(tmp_path, stored_shape, expected_shape):
    x = save_and_read(tmp_path, x=np.full((6, *stored_shape), 51, "uint8"), y=Y).x
    assert x.shape == (6, *expected_shape) and np.allclose(x, 0.2)


@pytest.mark.parametrize(
    ("arrays", "expected_error"),
    [
        ({"x": X}, "no array named y"),
        ({"x": X, "y": Y[:5]}, "each of the 6 rows"),
        ({"x": X[:0], "y": Y[:0]}, "one or more rows"),
        ({"x": np.where(X > 0.9, np.nan, X), "y": Y}, "NaN"),
        ({"x": X, "y": Y, "holdout": Y + 1}, "invalid-holdout"),
        ({"x": X, "y": Y, "id": Y.astype(object)}, "pickled-objects"),
    ],
)
def test_invalid_arrays_are_rejected(tmp_path, arrays, expected_error):
    with pytest.raises(InputError, match=rf"a\.npz.*{expected_error}"):
        save_and_read(tmp_path, **arrays)


@pytest.mark.parametrize("y", [Y - 1, Y / 3])
def test_negative_or_fractional_labels_are_regression_targets_only(tmp_path, y):
    dataset = save_and_read(tmp_path, x=X, y=y)
    assert np.array_equal(decode_targets(dataset, "regression").targets, y)
    with pytest.raises(InputError, match="whole numbers from 0"):
        decode_targets(dataset, "classification")


@pytest.mark.parametrize("content", [b"", b"x,y\n1,2", b"PK\x03\x04cut", pickle.dumps({"x": X})])
def test_file_that_is_not_an_npz_is_rejected(tmp_path, content):
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(InputError, match=r"not an \.npz"):
        npz.read_npz(tmp_path / "a.npz").split_holdout(0.1, 0)


def test_hidden_files_documents_and_the_test_file_are_not_clients(tmp_path):
    for name in ("a.npz", "b.v2.NPZ", "._a.npz", ".DS_Store", "notes.txt", "test.npz"):
        (tmp_path / name).touch()
    assert list(find_client_paths(tmp_path, tmp_path / "test.npz", pytest.fail)) == ["a", "b.v2"]


def test_unread_files_of_another_type_are_reported(run, data, tmp_path):
    for name in ("south.csv", "coast.xlsx"):
        (tmp_path / "clients" / name).touch()
    assert "not read: south.csv, coast.xlsx" in run.train(*data, "train.rounds=1").text


def test_holdout_has_the_requested_fraction(tmp_path):
    dataset = save_and_read(tmp_path, x=np.arange(5000.0)[:, None], y=np.zeros(5000))
    assert dataset.holdout.mean() == pytest.approx(0.1, abs=0.015)


def test_client_with_another_input_shape_is_reported(run, data, tmp_path):
    rewrite_npz(tmp_path / "clients/east.npz", lambda arrays: arrays | {"x": arrays["x"][:, 1:]})
    assert "east has rows of shape (8,), not (9,)" in run.train(*data, expect=2).text


@pytest.mark.parametrize(
    "text",
    [
        "client,id\na,007\na,7\nb,NA\n",
        "\ufeffclient,id\r\na,007\r\na,7\r\nb,NA",
        "Withdrawals, March\n\n ID ; Client ;why\n007; a ;x, y\n;;\n7;a\n\nNA;b;\n007;a;again",
        'sep=\t\n"client"\t"id"\n"a"\t"007"\na\t7\nclient\tid\nb\tNA',
    ],
)
def test_sample_list_formats_are_equivalent(tmp_path, text):
    (tmp_path / "s.csv").write_bytes(text.encode())
    assert read_sample_list(tmp_path / "s.csv").samples == {"a": ["007", "7"], "b": ["NA"]}


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"a,1\n", "header-not-found"),
        (b"client,id\n", "empty-sample-list"),
        (b"client,id\na,1\na,\n", "line 3"),
        (b"client,id\na,1,2\n", "line 2"),
        ("client,id\nZ\u00fcrich,1".encode("cp1252"), "wrong-encoding"),
    ],
)
def test_invalid_sample_lists_are_rejected(tmp_path, content, expected_error):
    (tmp_path / "s.csv").write_bytes(content)
    with pytest.raises(InputError, match=expected_error):
        read_sample_list(tmp_path / "s.csv")


def test_client_names_match_in_any_unicode_form(run, tmp_path):
    run.train(*write_clients(tmp_path, ("Zu\u0308rich", "Gen\u00e8ve", "Bern")), "train.rounds=1")
    run(
        "forget",
        "request.clients=['Z\u00fcrich']",
        run.write_samples("Gene\u0300ve,r1"),
        "method=retrain",
    )
    assert run.ledger[0]["request"]["samples"] == {"Gen\u00e8ve": ["r1"]}


@pytest.mark.parametrize("shape", [(10**12, 10**3), (10**9, 1), (10**30, 2)])
def test_npz_header_with_a_huge_shape_is_rejected(tmp_path, shape):
    with ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="damaged"):
        npz.read_npz(tmp_path / "a.npz")


def test_text_files_and_workbooks_are_read_or_reported(tmp_path):
    table, notes = pd.DataFrame({"v": [1], "label": [0]}), []
    for name in ("a.csv", "b.txt"):
        table.to_csv(tmp_path / name)
    for name in ("a.xlsx", "c.xlsx"):
        table.to_excel(tmp_path / name)
    for name in ("codebook.txt", "d.sav", "README.md"):
        (tmp_path / name).write_text("v: a value")
    paths = find_client_paths(tmp_path, None, notes.append)
    assert [path.name for path in paths.values()] == ["a.csv", "b.txt", "c.xlsx"]
    assert notes[0].endswith("not read: a.xlsx, codebook.txt, d.sav.")


def test_sample_lists_in_another_encoding_or_a_workbook(tmp_path):
    (tmp_path / "s.csv").write_bytes("client,id\nZ\u00fcrich,007\nb,7\0".encode("utf-16"))
    frame = pd.DataFrame({"client": ["Z\u00fcrich", "b"], "id": ["007", 7]})
    frame.to_excel(tmp_path / "s.xlsx")
    for name in ("s.csv", "s.xlsx"):
        assert read_sample_list(tmp_path / name, "utf-16").samples == {
            "Z\u00fcrich": ["007"],
            "b": ["7"],
        }


def test_two_files_for_one_client_are_both_reported(tmp_path):
    for name in ("a.csv", "a.parquet"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"a\.csv and a\.parquet.*duplicate-client-files"):
        find_client_paths(tmp_path, None, pytest.fail)
