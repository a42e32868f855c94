"""`inherit_requests`: a new run leaves out what an earlier run has forgotten or has pending."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedunlearn
from fedunlearn.core.errors import InputError
from fedunlearn.core.requests import Request
from fedunlearn.storage.run_directory import RunDirectory
from tests.commands.clinics import (
    NO_RESAMPLING,
    SHARED_ID,
    SHARED_ROWS,
    find_untrained_rows,
    make_clinics,
    open_run,
)

FORMATS = Path(__file__).parents[1] / "storage" / "formats"


def make_tables(has_ids):
    """Return three tables whose labels differ, so that their local class indices do too."""
    tables = {}
    for seed, (name, labels) in enumerate({"a": "xyz", "b": "yz", "c": "xz"}.items()):
        generator = np.random.default_rng(seed)
        table = pd.DataFrame(generator.normal(size=(60, 2)), columns=["u", "v"])
        table["label"] = generator.choice(list(labels), 60)
        tables[name] = table.assign(id=[f"{name}{n}" for n in range(60)]) if has_ids else table
    return tables


def open_table_run(directory, tables, **settings):
    settings = {"data": {"holdout": 0}, "privacy": NO_RESAMPLING, "engine": "inline"} | settings
    return fedunlearn.Run("mlp", tables, dir=directory, **settings)


def test_requests_pass_through_two_runs_and_can_be_admitted(tmp_path):
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    clinics = make_clinics()
    run = open_run(first, clinics)
    run.train(rounds=1)
    run.forget(subject_ids=[SHARED_ID], accept=True)
    run.submit(samples={"north": ["p2005"]}, ticket="pending")
    run.submit(clients=["west"], ticket="leaving")
    run.submit(subject_ids=["p1009"], ticket="cancelled")
    run.cancel("cancelled")
    with pytest.raises(InputError, match=f"inherit_requests={first}"):
        run.train(lr=0.5)

    clinics["north"][2][[0, 5]] = "7", "renamed"
    expected = SHARED_ROWS | {2005, *range(3000, 3080)}
    assert find_untrained_rows(second, clinics, 1, inherit_requests=run) == expected
    shutil.rmtree(first)
    assert find_untrained_rows(second, clinics, inherit_requests=first) == expected
    assert find_untrained_rows(third, clinics, 1, inherit_requests=second) == expected
    status = repr(open_run(third, clinics).status())
    assert f"Inherited from {second}, {first}: client west and 1 sample and 1 subject." in status
    assert SHARED_ID not in (third / "run.json").read_text().split('"')
    open_run(third, clinics).admit(subject_ids=[SHARED_ID])
    assert find_untrained_rows(third, clinics) == expected - SHARED_ROWS
    with pytest.raises(InputError, match="inherit-needs-new-run"):
        open_run(second, clinics, inherit_requests=third).train(rounds=3)


@pytest.mark.parametrize("has_ids", [True, False])
def test_new_run_does_not_depend_on_the_values_of_inherited_rows(tmp_path, has_ids):
    tables = make_tables(has_ids)
    source = open_table_run(tmp_path / "source", tables)
    source.train(rounds=1)
    row = tables["a"].index[tables["a"].label == "z"][0]
    source.submit(classes=["y"], samples={"a": [f"a{row}" if has_ids else row]})
    tables["a"] = tables["a"][::-1]  # a pending row number still means the same row
    edited = {
        name: table.assign(u=table.u.mask(table.label == "y", 1e6)) if has_ids else table
        for name, table in tables.items()
    }
    edited["a"] = edited["a"].drop(row)
    runs = [
        open_table_run(tmp_path / str(index), clients, inherit_requests=source)
        for index, clients in enumerate((tables, edited))
    ]
    for run in runs:
        run.train(rounds=1, marks=0)
    pd.testing.assert_frame_equal(*(run.predict(tables["c"]) for run in runs))
    assert "Forgotten: class y and 1 sample." in repr(runs[0].status())


def test_settings_under_which_requests_select_other_rows_are_rejected(tmp_path):
    tables = {name: table.assign(sign=table.u > 0) for name, table in make_tables(False).items()}
    source = open_table_run(tmp_path / "source", tables)
    source.train(rounds=1)
    source.submit(samples={"a": [0]})
    with pytest.raises(InputError, match="rows-unrecognizable"):
        open_table_run(
            tmp_path / "new", tables, inherit_requests=source, data={"label": "sign"}
        ).train()
    source.submit(classes=["y"])
    with pytest.raises(InputError, match=r"data\.label=label.*inherited-requests-mismatch"):
        open_table_run(
            tmp_path / "new", tables, inherit_requests=source, data={"label": "sign"}
        ).train()
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("source", sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def test_run_of_each_format_is_inherited_and_left_unchanged(tmp_path, source):
    source = shutil.copytree(source, tmp_path / "source")
    files = {path: path.read_bytes() for path in source.rglob("*") if path.is_file()}
    stored = RunDirectory(source).read_manifest().config
    settings = {key: stored[key] for key in ("seed", "data", "partition")}
    fedunlearn.Run(
        dir=tmp_path / "new", inherit_requests=source, engine="inline", **settings
    ).train(rounds=1)
    assert (
        RunDirectory(tmp_path / "new").read_forgotten()
        == RunDirectory(source).read_forgotten()
        != Request()
    )
    assert files == {path: path.read_bytes() for path in source.rglob("*") if path.is_file()}
