import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import fedunlearn
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.data import table_formats, tables
from fedunlearn.data.cells import compute_category_code
from fedunlearn.data.sources import read_data_source
from fedunlearn.federation.client import model_cache
from fedunlearn.numerics.models import encoding
from fedunlearn.numerics.models.encoding import encode_table
from fedunlearn.storage.model_files import deserialize_weights
from tests.federations import Run

CLEAN_CSV = "id,age,ward,label\n007,41.5,Ost,ill\n7,,Süd,well\n8,-3.25,Ost,well\n"
CSV_VARIANTS = {
    "bom and crlf": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN_CSV.replace("41.5", '"41,5"').replace("-3.25", '"-3,25"'),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "spaces and case": CLEAN_CSV.replace(",", " , ").replace("age", "AGE").replace("Ost", "ost", 1),
    "quotes after spaces": CLEAN_CSV.replace(",Ost", ', "Ost"'),
    "empty rows": CLEAN_CSV.replace("ill\n", "ill\n\n,,,\n  \n") + ",,,\n",
    "titles": 'Patients, 5" wide\nsep=,\n\n' + CLEAN_CSV,
    "an index and a trailing comma": "".join(
        f"{n or ''},{line},\n" for n, line in enumerate(CLEAN_CSV.splitlines())
    ),
    "joined files": CLEAN_CSV.replace("ill\n", "ill\nID,Age,Ward,Label\n"),
    "a true minus sign": CLEAN_CSV.replace("-", "−"),
    "named missing values": CLEAN_CSV.replace(",,", ",N/A,"),
}


def parse_table(path, **settings):
    dataset = read_data_source(path, DataConfig(**settings), "")
    x = np.nan_to_num(dataset.x[np.arange(len(dataset.y))], nan=-99).tolist()
    return x, [dataset.labels[index] for index in dataset.y], dataset.ids.tolist(), dataset.columns


def write_csv(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return tmp_path / "a.csv"


@pytest.mark.parametrize("form", [*CSV_VARIANTS, "parquet", "frame"])
def test_table_variants_parse_like_the_clean_csv(tmp_path, form):
    source = write_csv(tmp_path, CSV_VARIANTS.get(form, CLEAN_CSV))
    if form not in CSV_VARIANTS:
        source = pd.read_csv(source, dtype={"id": str, "ward": "category"})
    if form == "parquet":
        source.to_parquet(source := tmp_path / "a.parquet")
    ost, south = compute_category_code("ost"), compute_category_code("süd")
    assert parse_table(source) == (
        [[41.5, ost], [-99, south], [-3.25, ost]],
        ["ill", "well", "well"],
        ["007", "7", "8"],
        {"age": "numbers", "ward": "categories"},
    )


@pytest.mark.parametrize(
    ("text", "encoding", "expected_error"),
    [
        (CLEAN_CSV, "latin-1", "wrong-encoding"),
        (CLEAN_CSV, "utf-16", "wrong-encoding"),
        ("", "utf-8", "header-not-found"),
        ("a,label\n", "utf-8", "no rows"),
        (CLEAN_CSV.replace("label", "outcome"), "utf-8", "data.label"),
        (CLEAN_CSV.replace("ward", "Age"), "utf-8", "more than one column named age"),
        (CLEAN_CSV + "9,<18,Ost,ill\n", "utf-8", "data row 4 is not a number"),
        (CLEAN_CSV + "9,1e99,Ost,ill\n", "utf-8", "infinite"),
        (CLEAN_CSV + "9,18,Ost,\n", "utf-8", "'label' is empty in data row 4"),
        (CLEAN_CSV + "Secret note\n", "utf-8", "has 1 cells"),
        ('a,label\n"1,200",x\n"13,000",y\n', "utf-8", "decimals or thousands"),
        ("a;b;label\n1,5;1.200;x\n", "utf-8", "mixed-decimal-separators"),
    ],
)
def test_invalid_table_is_rejected_without_quoting_cells(tmp_path, text, encoding, expected_error):
    with pytest.raises(InputError, match=expected_error) as error_info:
        parse_table(write_csv(tmp_path, text, encoding))
    assert not any(cell in str(error_info.value) for cell in ("Secret", "<18", "Ost"))


@hypothesis_settings(max_examples=25)
@given(st.integers(0, 99), st.integers(1, 40))
def test_row_digest_is_independent_of_row_and_column_order(seed, block_size):
    frame = make_patients(30, seed).drop(columns="id")
    moved = frame.sample(frac=1, random_state=seed).iloc[:20, ::-1]
    expected_ids = np.array(parse_table(frame)[2])[moved.index].tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "BLOCK_ROWS", block_size)
        patch.setattr(table_formats, "BLOCK_ROWS", block_size)
        assert parse_table(moved.reset_index(drop=True))[2] == expected_ids


def make_patients(count, seed, wards=("a", "b"), outcomes=("well", "ill", "worse"), income=5e4):
    """The outcome shows in `marker`. Each patient has two rows."""
    generator = np.random.default_rng(seed)
    y = generator.integers(len(outcomes), size=count)
    levels = np.array([{"well": 0, "ill": 1, "worse": 2, "rare": 3}[name] for name in outcomes])
    return pd.DataFrame(
        {
            "id": [f"{number // 2:03}" for number in range(count)],
            "marker": 2000 + 0.04 * levels[y] + generator.normal(0, 0.007, count),
            "income": np.where(
                generator.random(count) < 0.2, np.nan, generator.normal(income, 1e4, count)
            ),
            "ward": generator.choice(wards, count),
            "label": np.array(outcomes)[y],
        }
    )


@pytest.fixture
def frames():
    withdrawing_frame = make_patients(300, 2, ("a", "burns"), ("well", "ill", "rare"), income=9e4)
    return {
        "east": make_patients(400, 0),
        "north": make_patients(400, 1, outcomes=("ill", "well")),
        "west": withdrawing_frame,
    }


@pytest.fixture
def hospital_settings(tmp_path, frames):
    (directory := tmp_path / "clients").mkdir()
    frames["east"].to_csv(directory / "east.csv", index=False)
    frames["north"].iloc[:, ::-1].to_csv(directory / "north.csv", sep=";", decimal=",", index=False)
    frames["west"].to_parquet(directory / "west.parquet")
    make_patients(300, 9).to_csv(directory / "test.csv", index=False)
    return [
        "data=files",
        f"data.path={directory}",
        f"data.test={directory / 'test.csv'}",
        "model=mlp",
        "train.rounds=12",
    ]


@pytest.mark.integration
def test_forgetting_a_client_removes_its_statistics_categories_and_labels(
    run, hospital_settings, frames
):
    run.train(*hospital_settings, "data.holdout=0")
    assert run.results["original"]["metrics"]["retain_test_accuracy"] > 95
    assert compute_category_code("burns") in deserialize_weights(run.model)["table_codes"].tolist()
    run("forget", "request.clients=[west]")
    stored, retained = deserialize_weights(run.model), pd.concat([frames["east"], frames["north"]])
    numbers = retained[["marker", "income"]]
    assert stored["table_mean"].tolist() == pytest.approx(numbers.mean().tolist())
    assert stored["table_scale"].tolist() == pytest.approx(numbers.std(ddof=0).tolist(), rel=1e-3)
    assert set(stored["table_codes"].tolist()) == {
        compute_category_code("a"),
        compute_category_code("b"),
    }
    assert run.manifest["model"]["labels"] == ["ill", None, "well", "worse"]
    initial = deserialize_weights((run.path / "initial.safetensors").read_bytes())
    assert not initial["table_mean"].any()
    assert run.results["auto"]["metrics"]["retain_test_accuracy"] > 95
    run("audit")
    predictions = fedunlearn.Run(dir=run.path).predict(
        retained.drop(columns=["label", "id"]).iloc[:, ::-1]
    )
    assert np.mean(predictions.idxmax(axis=1).to_numpy() == retained.label.to_numpy()) > 0.95


@pytest.mark.integration
@pytest.mark.parametrize("method", ["auto", "reset"])
def test_caching_the_encoded_rows_changes_no_weight(
    tmp_path, hospital_settings, method, monkeypatch
):
    """`run` trains under the old statistics and the new ones, within one command."""
    runs = Run(tmp_path / "cached"), Run(tmp_path / "uncached")
    encodings, counts = [], []
    monkeypatch.setattr(
        encoding, "encode_table", lambda *args: encodings.append(1) or encode_table(*args)
    )
    for run in runs:
        run("run", *hospital_settings, "request.clients=[west]", f"method={method}", "accept=true")
        counts.append(len(encodings) - sum(counts))
        monkeypatch.setattr(model_cache, "MAX_RECOMPUTABLE_BYTES", 0)
    assert runs[0].model == runs[1].model
    assert counts[0] < counts[1] / 3


@pytest.mark.integration
def test_method_that_replays_history_gets_the_new_statistics(run, hospital_settings):
    run.train(*hospital_settings, "train.rounds=2", "train.history=1")
    run("forget", "request.clients=[west]", "method=pga", "method.rounds=0", "accept=true")
    assert (
        compute_category_code("burns") not in deserialize_weights(run.model)["table_codes"].tolist()
    )


def test_typo_in_data_ignore_is_rejected(tmp_path):
    path = write_csv(tmp_path, CLEAN_CSV)
    assert list(parse_table(path, ignore=["Ward", "elsewhere"])[3]) == ["age"]
    with pytest.raises(InputError, match="nearest is 'ward'"):
        parse_table(path, ignore=["wards"])


@pytest.mark.integration
def test_requests_by_label_and_by_patient(run, hospital_settings):
    run.train(*hospital_settings)
    assert "nearest is 'worse'" in run("forget", "request.classes=[wors]", expect=2).text
    assert "lacks 1 of the ids" in run("forget", run.write_samples("east,7"), expect=2).text
    run("compare", "request.classes=[worse]", "methods=[reset]", "audit.relapse_rounds=0")
    assert run.results["retrained"]["metrics"]["forget_test_accuracy"] == 0
    assert "class worse" in run("forget", "request.classes=[Worse]").text
    run("forget", run.write_samples("north,007", "north,008"), "method=retrain")
    assert run.ledger[1]["request"]["samples"] == {"north": ["007", "008"]}
    receipt = (run.path / "receipt-2.html").read_text()
    assert not re.search(r"(?<![\w.])007\b", receipt) and run.ledger[1]["model_after"] in receipt


@pytest.mark.integration
def test_one_file_with_a_client_column_gives_the_same_model_on_any_engine(
    tmp_path, hospital_settings, frames
):
    combined = pd.concat(frame.assign(Site=name) for name, frame in frames.items())
    combined.to_parquet(tmp_path / "all.parquet", index=False)
    separate_files_run, single_file_run = Run(tmp_path / "apart"), Run(tmp_path / "together")
    separate_files_run.train(*hospital_settings, "train.rounds=3", "engine.threads=1")
    single_file_run.train(
        *hospital_settings,
        f"data.path={tmp_path / 'all.parquet'}",
        "data.client=site",
        "train.rounds=3",
        "engine=ray",
        "engine.workers=1",
        "engine.threads=1",
    )
    assert separate_files_run.model == single_file_run.model


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [
        (lambda frame: frame.drop(columns="income"), "differ in the columns income"),
        (lambda frame: frame.assign(ward=3), "Column 'ward' holds numbers at client east"),
        (lambda frame: frame.assign(label=frame.label.str.title()), "may be one class or two"),
    ],
)
def test_inconsistent_columns_or_labels_across_clients_are_rejected(
    run, hospital_settings, frames, tmp_path, change, expected_error
):
    change(frames["east"]).to_csv(tmp_path / "clients/east.csv", index=False)
    assert expected_error in run.train(*hospital_settings, expect=2).text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig"])
def test_data_encoding_is_applied(tmp_path, encoding):
    clean = parse_table(write_csv(tmp_path, CLEAN_CSV))
    assert (
        parse_table(write_csv(tmp_path, "Übersicht\r\n" + CLEAN_CSV, encoding), encoding=encoding)
        == clean
    )


def test_wrong_encoding_late_in_a_file_is_reported(tmp_path):
    path = write_csv(tmp_path, CLEAN_CSV + "9,1,Ost,ill\n" * 9000 + "9,1,\x81,ill\n", "latin-1")
    with pytest.raises(InputError, match=r"not CP1252 text.*data\.encoding"):
        parse_table(path, encoding="cp1252")


def test_settings_for_files_on_the_command_line(run, hospital_settings):
    assert "unknown-encoding" in run.train(*hospital_settings, "data.encoding=ansi2", expect=2).text
    run.train(
        *hospital_settings, "data.encoding=cp1252", "data.date_format=%d/%m/%Y", "train.rounds=1"
    )


def test_workbook_parses_like_a_csv_file(tmp_path):
    frame = make_patients(30, 0).assign(seen=pd.Timestamp("2024-02-01"), smoker=True, id=range(30))
    frame.to_csv(tmp_path / "a.csv", index=False)
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"about": ["Patients"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    assert parse_table(path) == parse_table(tmp_path / "a.csv")
    with pd.ExcelWriter(path, mode="a") as book:
        frame.to_excel(book, sheet_name="More")
    with pytest.raises(InputError, match="sheets Data, More"):
        parse_table(path)
    path.write_text(CLEAN_CSV)
    with pytest.raises(InputError, match="damaged-workbook"):
        parse_table(path)


def test_tuples_of_data_frames_parse_like_one_frame():
    frame = make_patients(30, 0).sample(frac=1, random_state=0)
    features, y = frame.drop(columns="label"), frame.label.rename("outcome")
    for pair in (
        (features, y),
        (features, y.to_frame()),
        (features, y.tolist()),
        (features.drop(columns="id"), y.to_numpy(), frame.id),
    ):
        assert parse_table(pair) == parse_table(frame)
    for pair in ((frame[:20], frame[20:]), ((features[:20], y[:20]), (features[20:], y[20:]))):
        assert parse_table(pair) == parse_table(frame)
        assert (
            read_data_source(pair, DataConfig(), "").holdout_mask.tolist()
            == [False] * 20 + [True] * 10
        )
    assert "label" not in features
    for pair, expected_error in (
        ((features, y[1:]), "one label for each"),
        ((features, y.sort_index()), "row-order-mismatch"),
        ((frame, features), "differ in the columns label"),
    ):
        with pytest.raises(InputError, match=expected_error):
            parse_table(pair)
