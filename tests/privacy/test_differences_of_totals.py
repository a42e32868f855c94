"""A coordinator records every total of `train`, `forget` and `audit`, and subtracts them.

Each test has a control without the protection, in which the same subtraction succeeds.
"""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.data.client_dataset import draw_uniform_by_id
from fedunlearn.federation.client.differencing import RowSetAudit
from fedunlearn.federation.client.protection import RowProtection
from fedunlearn.messages import (
    GRADIENT,
    DatasetStatistics,
    EvaluationReply,
    KroneckerFactors,
    Update,
)
from fedunlearn.privacy.secure_aggregation import fixed_point

CLIENTS, COLUMNS = ("a", "b", "c", "d"), [f"x{index}" for index in range(12)]
SECURE = {"engine": "inline", "privacy": {"secure": True}, "data": {"holdout": 0}}


@pytest.fixture
def totals(monkeypatch):
    """Record each query with the total that the coordinator decoded for it."""
    records, decode = [], fixed_point.decode_total

    def record_total(vector, layout, kind, query, masking):
        decoded = decode(vector, layout, kind, query, masking)
        records.append((query, decoded.total))
        return decoded

    monkeypatch.setattr(fixed_point, "decode_total", record_total)
    return records


def disable_protection(monkeypatch):
    """Make clients sum every set exactly, and repeat their batches."""
    monkeypatch.setattr(RowSetAudit, "register_set", lambda *_: 0.0)
    monkeypatch.setattr(RowProtection, "variant", property(lambda _: 0, lambda *_: None))


def make_tables(row_count):
    """Return tables whose one-hot column gives the first layer a constant input."""
    generator = np.random.default_rng(0)
    return {
        name: pd.DataFrame(
            generator.normal(size=(row_count, len(COLUMNS))), columns=COLUMNS
        ).assign(
            ward=np.resize(["east", "west"], row_count),
            label=generator.integers(0, 2, row_count),
            id=[f"{name}{index}" for index in range(row_count)],
        )
        for name in CLIENTS
    }


def make_images(row_count):
    """Return random images, labels and ids for each client."""
    generator = np.random.default_rng(0)
    return {
        name: (
            generator.normal(size=(row_count, 1, 16, 16)).astype(np.float32),
            generator.integers(0, 3, row_count),
            np.arange(row_count),
        )
        for name in CLIENTS
    }


def make_image_model():
    """Return a given model, whose retraining starts from the same weights as its training."""
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.Tanh(), nn.Linear(8, 3))


def extract_column_sums(totals):
    """Yield the sum of `COLUMNS` that each total implies, whatever its kind."""
    width = len(COLUMNS)
    for query, total in totals:
        if isinstance(total, DatasetStatistics):
            columns = dict(zip(query.columns, total.columns, strict=True))
            yield np.array([float(columns[name].total) for name in COLUMNS])
        elif isinstance(total, KroneckerFactors):
            mean, scale = (query.weights[key].numpy() for key in ("table_mean", "table_scale"))
            factor = next(
                value.numpy()
                for key, value in total.sums.items()
                if key.endswith("/inputs") and len(value) == width + 2
            )
            yield factor[:width, width:].sum(1) * scale + factor[width:, width:].sum() * mean


def extract_updates(totals, name):
    """Yield the sum of the clients' changes to the parameter `name`, for each round."""
    for query, total in totals:
        if isinstance(total, Update) and total.values[name].shape == query.weights[name].shape:
            yield (total.values[name] - total.weight * query.weights[name].double()).numpy()
            if name + GRADIENT in total.values:
                yield total.values[name + GRADIENT].numpy()


def compute_max_correlation(candidates, secret):
    """Return the highest absolute correlation of any candidate with `secret`."""
    varying = [candidate for candidate in candidates if candidate.std() > 0]
    return max(abs(np.corrcoef(vector.ravel(), secret.ravel())[0, 1]) for vector in varying)


@pytest.mark.parametrize(
    ("row_count", "method", "is_protected"),
    [
        (33, "retrain", True),
        (60, "reset", True),
        (400, "shrink_relearn", True),
        (400, "shrink_relearn", False),
    ],
)
@pytest.mark.integration
def test_totals_of_tables_do_not_reveal_row(
    tmp_path, totals, monkeypatch, row_count, method, is_protected
):
    if not is_protected:
        disable_protection(monkeypatch)
    tables = make_tables(row_count)
    run = fedunlearn.Run("mlp", tables, dir=tmp_path / "run", **SECURE)
    run.train(rounds=2)
    run.forget(samples={"a": ["a7"]}, method=method, accept=True)
    run.audit()
    assert method != "shrink_relearn" or any(
        isinstance(total, KroneckerFactors) for _, total in totals
    )
    row = tables["a"].loc[7, COLUMNS].to_numpy(float)
    pairs = itertools.permutations(extract_column_sums(totals), 2)
    differences = [first - second for first, second in pairs if np.abs(first - second).max() > 0.01]
    error = min(np.linalg.norm(difference - row) for difference in differences)
    assert error > np.linalg.norm(row) if is_protected else error < 0.001


@pytest.mark.parametrize("is_protected", [True, False])
@pytest.mark.integration
def test_large_request_does_not_reveal_its_one_value_of_sparse_column(
    tmp_path, totals, monkeypatch, is_protected
):
    if not is_protected:
        disable_protection(monkeypatch)
    tables = make_tables(200)
    tables["a"].loc[1:120, "x0"] = np.nan
    run = fedunlearn.Run("mlp", tables, dir=tmp_path / "run", **SECURE)
    run.train(rounds=1)
    run.forget(samples={"a": list(tables["a"].id[:40])}, method="retrain", accept=True)
    before, *_, after = extract_column_sums(totals)
    error = abs(before[0] - after[0] - tables["a"].x0[0])
    assert error > 0.1 if is_protected else error < 1e-5


@pytest.mark.parametrize(
    ("row_count", "method", "is_protected"),
    [
        (33, "retrain", True),
        (60, "shrink_relearn", True),
        (60, "reset", True),
        (400, "retrain", True),
        (60, "retrain", False),
    ],
)
@pytest.mark.integration
def test_updates_on_images_do_not_reveal_row(
    tmp_path, totals, monkeypatch, row_count, method, is_protected
):
    if not is_protected:
        disable_protection(monkeypatch)
    images = make_images(row_count)
    run = fedunlearn.Run(make_image_model(), images, dir=tmp_path / "run", **SECURE)
    run.train(rounds=2, batch_size=512)
    run.forget(samples={"a": [7]}, method=method, accept=True)
    run.audit()
    pairs = itertools.combinations(extract_updates(totals, "1.weight"), 2)
    candidates = [row for first, second in pairs for row in first - second]
    correlation = compute_max_correlation(candidates, images["a"][0][7])
    assert correlation < 0.5 if is_protected else correlation > 0.95


@pytest.mark.parametrize(
    ("row_count", "batch_size", "is_protected"), [(60, 64, True), (400, 32, True), (400, 32, False)]
)
@pytest.mark.integration
def test_retraining_does_not_reveal_update_of_withdrawing_client(
    tmp_path, totals, monkeypatch, row_count, batch_size, is_protected
):
    if not is_protected:
        disable_protection(monkeypatch)
    updates, encode = [], fixed_point.encode_reply

    def record_update(reply, query, masking):
        if isinstance(reply, Update):
            updates.append((reply.values["1.weight"] - query.weights["1.weight"]).detach().numpy())
        return encode(reply, query, masking)

    monkeypatch.setattr(fixed_point, "encode_reply", record_update)
    run = fedunlearn.Run(make_image_model(), make_images(row_count), dir=tmp_path / "run", **SECURE)
    run.train(rounds=2, batch_size=batch_size)
    run.forget(clients=["a"], method="retrain", accept=True)
    run.audit()
    pairs = itertools.combinations(extract_updates(totals, "1.weight"), 2)
    correlation = compute_max_correlation([first - second for first, second in pairs], updates[0])
    assert correlation < 0.75 if is_protected else correlation > 0.99
    assert "that client's own class counts" in (run.dir / "receipt-1.html").read_text()


@pytest.mark.parametrize("is_protected", [True, False])
@pytest.mark.integration
def test_scored_rows_do_not_differ_by_one_row(tmp_path, totals, monkeypatch, is_protected):
    if not is_protected:
        disable_protection(monkeypatch)
    tables = make_tables(200)
    run = fedunlearn.Run("mlp", tables, dir=tmp_path / "run", **SECURE | {"data": {"holdout": 0.5}})
    run.train(rounds=1)
    ids = tables["a"].id.to_numpy(str)
    is_held_out = draw_uniform_by_id(ids, 0, "holdout") < 0.5
    training_ids, held_out_ids = ids[~is_held_out].tolist(), ids[is_held_out].tolist()
    for forgotten_ids in ([training_ids[0]], [training_ids[1], held_out_ids[0]]):
        run.forget(samples={"a": forgotten_ids}, method="retrain", accept=True)
    run.audit()
    counts = {
        total.statistics[0].holdout_count
        for _, total in totals
        if isinstance(total, EvaluationReply)
    }
    assert max(counts) - min(counts) == (11 if is_protected else 1)


@pytest.mark.integration
def test_retraining_does_not_depend_on_values_of_forgotten_row(tmp_path):
    models = []
    for value in (1.0, np.nan):
        tables = make_tables(60)
        tables["a"].loc[7, "x0"] = value
        tables["b"].loc[3, "x0"] = np.nan  # so that both runs have an input for missing values
        run = fedunlearn.Run("mlp", tables, dir=tmp_path / str(value), **SECURE)
        run.train(rounds=2)
        run.forget(samples={"a": ["a7"]}, method="retrain", accept=True)
        models.append(fedunlearn.load_model(run.dir).state_dict())
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_category_needs_min_count_of_distinct_ids(tmp_path):
    tables = {
        name: table.assign(
            id=table.index // 10, surname=[f"{name}x{index // 10}" for index in table.index]
        )
        for name, table in make_tables(400).items()
    }
    run = fedunlearn.Run("mlp", tables, dir=tmp_path / "run", **SECURE)
    run.train(rounds=1)
    assert len(fedunlearn.load_model(run.dir).state_dict()["table_codes"]) == 2  # the wards


def test_clients_with_few_distinct_ids_are_refused(tmp_path):
    tables = {name: table.assign(id=table.index // 20) for name, table in make_tables(60).items()}
    with pytest.raises(fedunlearn.InputError, match=r"privacy\.min_samples.*\[no-usable-column\]"):
        fedunlearn.Run("mlp", tables, dir=tmp_path / "run", **SECURE).train(rounds=1)
