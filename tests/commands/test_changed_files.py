"""The run tracks its training rows when clients delete, edit, rename or re-export files."""

import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.commands.helpers import select_rows
from tests.federations import (
    CLIENT_NAMES,
    Run,
    copy_run_with_data,
    make_blobs,
    rewrite_npz,
    select_custom_model,
    write_clients,
)

ROUNDS = "train.rounds=12"


def was_retrained(run):
    return run.ledger[-1]["details"].get("retrained", False)


def drop_rows(arrays, mask):
    return select_rows(arrays, ~mask)


@pytest.fixture
def trained(copy_trained_run):
    return copy_trained_run(*select_custom_model("build_mlp"), ROUNDS)


@pytest.fixture
def compute_retrained_model(trained, tmp_path):
    """A function that retrains a copy of the run for a request, and returns its model."""

    def retrain_copy(*request):
        copy = trained.copy_to(tmp_path / "copy")
        copy("forget", *request, "method=fast_retrain")
        return copy.model

    return retrain_copy


@pytest.mark.parametrize(
    "transform",
    [
        lambda arrays: drop_rows(arrays, np.arange(300) < 40),
        lambda arrays: arrays | {"y": np.where(np.arange(300) < 40, 0, arrays["y"])},
        lambda arrays: arrays | {"x": arrays["x"] * (np.arange(300) >= 40)[:, None]},
        lambda arrays: drop_rows(arrays, np.ones(300, bool)),
    ],
    ids=["deleted", "relabelled", "edited", "emptied"],
)
@pytest.mark.integration
def test_auto_retrains_if_forgotten_client_changed_its_rows(
    trained, compute_retrained_model, tmp_path, transform
):
    expected = compute_retrained_model("request.clients=[east]")
    rewrite_npz(tmp_path / "clients/east.npz", transform)
    result = trained("forget", "request.clients=[east]", "method=reset", expect=2)
    result.assert_error("forget-data-unavailable", "east", "method=retrain")
    trained("forget", "request.clients=[east]")
    assert trained.model == expected


@pytest.mark.integration
def test_rows_moved_to_holdout_after_training_are_unlearned(trained, tmp_path):
    before = trained.model
    rewrite_npz(
        tmp_path / "clients/east.npz", lambda arrays: arrays | {"holdout": np.arange(300) < 60}
    )
    trained("forget", trained.write_samples(*(f"east,r{n}" for n in range(60))))
    assert trained.ledger[0]["method"] == "auto" and trained.model != before


def test_rows_added_after_training_need_no_unlearning(trained, tmp_path):
    x, y = make_blobs(2, 8)
    new_rows = {"x": x, "y": y, "id": np.array(["new", "newer"])}
    rewrite_npz(
        tmp_path / "clients/east.npz",
        lambda arrays: {k: np.concatenate([arrays[k], new_rows[k]]) for k in arrays},
    )
    before = trained.model
    trained("forget", trained.write_samples("east,new", "east,newer"))
    assert trained.ledger[0]["method"] == "none" and trained.model == before


@pytest.mark.integration
def test_deleted_rows_are_forgotten_and_unknown_ids_are_rejected(
    trained, compute_retrained_model, tmp_path
):
    request = trained.write_samples(*(f"west,r{n}" for n in range(20)))
    expected = compute_retrained_model(request)
    rewrite_npz(
        tmp_path / "clients/west.npz", lambda arrays: drop_rows(arrays, np.arange(300) < 20)
    )
    trained("forget", request)
    assert trained.model == expected and len(trained.ledger[0]["request"]["samples"]["west"]) == 20
    result = trained(
        "forget", trained.write_samples("west,r300", "east,x"), "request.deleted=true", expect=2
    )
    result.assert_error("unknown-ids", "west", "'r300'", "east", "'x'")
    trained("forget", "request.clients=[west]")
    assert "forget data is unavailable" not in str(trained.ledger[1]["details"])


@pytest.mark.integration
def test_deleted_class_is_forgotten_by_retraining(trained, compute_retrained_model, tmp_path):
    expected = compute_retrained_model("request.classes=[2]")
    for name in CLIENT_NAMES:
        rewrite_npz(
            tmp_path / f"clients/{name}.npz", lambda arrays: drop_rows(arrays, arrays["y"] == 2)
        )
    trained("forget", "request.classes=[2]")
    assert trained.model == expected


@pytest.mark.integration
def test_row_numbers_of_deleted_rows_do_not_resolve_to_shifted_rows(run, tmp_path):
    run.train(*write_clients(tmp_path, ids=False), ROUNDS)
    rewrite_npz(
        tmp_path / "clients/west.npz", lambda arrays: drop_rows(arrays, np.arange(300) < 40)
    )
    run("forget", run.write_samples(*(f"west,{n}" for n in range(40))))
    assert was_retrained(run)


@pytest.mark.integration
def test_deleted_flag_forgets_rows_without_client_records(trained, tmp_path):
    shutil.rmtree(trained.path / "client-state")
    rewrite_npz(
        tmp_path / "clients/west.npz", lambda arrays: drop_rows(arrays, np.arange(300) < 20)
    )
    request = trained.write_samples("west,r3")
    trained("forget", request, expect=2).assert_error("unknown-ids", "request.deleted=true")
    trained("forget", request, "request.deleted=true")
    assert was_retrained(trained)
    trained("forget", trained.write_samples("west,r4"), "request.deleted=true", expect=2)


@pytest.mark.integration
def test_approximate_request_can_be_repeated_by_retraining(trained, compute_retrained_model):
    request = "request.clients=[east]", "request.classes=[1]", trained.write_samples("west,r5")
    expected = compute_retrained_model(*request)
    trained("forget", *request, "method=reset", "accept=true")
    trained("forget", *request, "method=fast_retrain")
    assert trained.model == expected
    assert trained.ledger[1]["request"] == trained.ledger[0]["request"]
    trained("audit")


def make_table(seed):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(size=(200, 4)).round(6), columns=list("abcd"))
    return frame.assign(label=(frame.a > 0).astype(int), id=[f"{n:03}" for n in range(200)])


def edit_first_rows(frame):
    return frame.assign(c=np.where(np.arange(len(frame)) < 50, 0.5, frame.c))


REEXPORTS = {
    "zeros dropped": (True, lambda frame: frame.astype({"id": int})),
    "ids as floats": (True, lambda frame: frame.astype({"id": float})),
    "new ids": (True, lambda frame: frame.assign(id="p" + frame.id)),
    "zeros dropped and cells edited": (
        True,
        lambda frame: edit_first_rows(frame.astype({"id": int})),
    ),
    "copied under new ids": (
        True,
        lambda frame: pd.concat([frame, frame[:50].assign(id="p" + frame.id[:50])]),
    ),
    "a new column": (False, lambda frame: frame.assign(exported=2027)),
    "cells edited": (False, edit_first_rows),
    "relabelled": (
        False,
        lambda frame: frame.assign(label=np.where(frame.index < 50, 1 - frame.label, frame.label)),
    ),
}


@pytest.fixture(scope="module")
def get_table_template(tmp_path_factory):
    """A function that builds a run on CSV files, and forgets north's first 50 rows.

    It returns the directory of the run and its data, north's table, and the model after one more
    round on the unchanged files.
    """

    @cache
    def build_template(has_ids):
        directory = tmp_path_factory.mktemp("tables")
        (directory / "clients").mkdir()
        frames = {name: make_table(seed) for seed, name in enumerate(CLIENT_NAMES)}
        if not has_ids:
            frames = {name: frame.drop(columns="id") for name, frame in frames.items()}
        for name, frame in frames.items():
            frame.to_csv(directory / f"clients/{name}.csv", index=False)
        run = Run(directory / "run")
        run.train("data=files", f"data.path={directory / 'clients'}", "model=mlp")
        ids = frames["north"].id[:50] if has_ids else range(50)
        run(
            "forget",
            run.write_samples(*(f"north,{sample_id}" for sample_id in ids)),
            "method=retrain",
        )
        unchanged = run.copy_to(tmp_path_factory.mktemp("unchanged") / "run")
        unchanged("train", "train.rounds=5")
        return directory, frames["north"], unchanged.model

    return build_template


@pytest.mark.parametrize("case", REEXPORTS)
def test_forgotten_rows_stay_excluded_from_reexported_table(get_table_template, tmp_path, case):
    has_ids, transform = REEXPORTS[case]
    directory, frame, expected_model = get_table_template(has_ids)
    run = copy_run_with_data(directory, tmp_path)
    transform(frame).to_csv(tmp_path / "clients/north.csv", index=False)
    run("train", "train.rounds=5")
    assert run.model == expected_model


def test_changing_all_rows_of_a_table_without_ids_is_rejected(get_table_template, tmp_path):
    directory, frame, _ = get_table_template(False)
    run = copy_run_with_data(directory, tmp_path)
    frame.round(2).to_csv(tmp_path / "clients/north.csv", index=False)
    for arguments in (["audit"], ["train", "train.rounds=5"]):
        run(*arguments, expect=2).assert_error("rows-unrecognizable", "north")


@pytest.mark.integration
def test_id_numerically_equal_to_a_forgotten_id_is_retained(run, tmp_path):
    data = write_clients(tmp_path, numbered=True)
    ids = np.array(["007", "7", *(f"r{n}" for n in range(298))])
    rewrite_npz(tmp_path / "clients/east.npz", lambda arrays: arrays | {"id": ids})
    run.train(*data, *select_custom_model("RowTrackingModel"), "data.holdout=0")
    run("forget", run.write_samples("east,007"), "method=retrain")
    rewrite_npz(tmp_path / "clients/east.npz", lambda arrays: drop_rows(arrays, ids == "007"))
    run("train", "train.rounds=5")
    assert run.manifest["cost"]["samples"] == 4 * 900 + 899


@pytest.mark.integration
def test_forgotten_image_stays_excluded_after_rename(run, tmp_path):
    generator, root = np.random.default_rng(0), tmp_path / "images"
    for directory in (root / client / label for client in "ab" for label in ("cat", "dog")):
        directory.mkdir(parents=True)
        for number in range(25):
            pixels = generator.integers(256, size=(6, 6), dtype="uint8")
            Image.fromarray(pixels).save(directory / f"{number}.png")
    run.train("data=files", f"data.path={root}", "data.holdout=0")
    run("forget", run.write_samples("a,cat/3.png"), "method=retrain")
    (root / "a/cat/3.png").rename(root / "a/dog/moved.png")
    run("train", "train.rounds=5")
    assert run.manifest["cost"]["samples"] == 4 * 100 + 99


@pytest.mark.parametrize("name", ["East", "ost"])
@pytest.mark.integration
def test_renamed_file_of_forgotten_client_is_rejected(trained, tmp_path, name):
    trained("forget", "request.clients=[east]", "method=retrain")
    (tmp_path / "clients/east.npz").rename(tmp_path / f"clients/{name}.npz")
    for _ in range(2):
        trained("train", "train.rounds=13", expect=2).assert_error("renamed-client", name, "east")
