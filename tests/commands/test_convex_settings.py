"""The default model of a new run, and the settings that Newton's method rejects."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from torch import nn

import fedunlearn
from tests.federations import make_blobs


def make_table(seed, row_count=80):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(row_count, 2)), columns=["a", "b"])
    return table.assign(label=(table.a * table.b + 0.2 * generator.normal(size=row_count) > 0))


TABLES = {"east": make_table(0), "west": make_table(1)}
ARRAYS = {"east": make_blobs(80, 0), "west": make_blobs(80, 1)}


@pytest.mark.parametrize(
    ("clients", "settings", "expected"),
    [
        (TABLES, {}, ("random_features", "newton")),
        (TABLES, {"model": {"features": 8}}, ("random_features", "newton")),
        (TABLES, {"model": "linear", "train": {"optimizer": "adam"}}, ("linear", "adam")),
        (TABLES, {"model": {"hidden": [4]}}, ("mlp", "sgd")),
        (TABLES, {"train": {"lr": 0.1}}, ("mlp", "sgd")),
        (TABLES, {"method": "salsa"}, ("mlp", "sgd")),
        (ARRAYS, {}, ("mlp", "sgd")),
    ],
)
def test_run_stores_its_default_model_and_optimizer(clients, settings, expected):
    run = fedunlearn.Run(clients=clients, engine="inline", **settings)
    run.train(rounds=1)
    config = json.loads((run.dir / "run.json").read_text())["config"]
    assert (config["model"]["name"], config["train"]["optimizer"]) == expected


def test_default_model_learns_an_interaction():
    run = fedunlearn.Run(clients={name: make_table(index, 200) for index, name in enumerate("ab")})
    run.train()
    test = make_table(9, 1000)
    assert log_loss(test.label, run.predict(test).iloc[:, 1]) < 0.4


@pytest.mark.parametrize(
    ("model", "settings", "code"),
    [
        ("mlp", {"method": "newton"}, "not-convex"),
        ("mlp", {"train": {"optimizer": "newton"}}, "not-convex"),
        (nn.Sequential(nn.Linear(9, 4), nn.Tanh()), {"method": "newton"}, "not-convex"),
        ("linear", {"train": {"history": 2}}, "not-convex"),
        ({"name": "linear", "features": 8}, {}, "unknown-name"),
        ({"name": "linear", "penalty": -1}, {}, "invalid-setting"),
    ],
)
def test_invalid_settings_are_rejected_before_training(tmp_path, model, settings, code):
    run = fedunlearn.Run(model, ARRAYS, dir=tmp_path / "run", engine="inline", **settings)
    with pytest.raises(fedunlearn.InputError) as error:
        run.train()
    assert error.value.code == code
    assert not run.dir.exists()
