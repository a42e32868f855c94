"""task=survival through the public interface."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.core.results import Guarantee
from fedunlearn.numerics.models import batching

SETTINGS = {"task": "survival", "data": {"label": ["time", "event"]}, "engine": "inline"}
SMALL_MLP = {"name": "mlp", "hidden": [8]}


def make_patients(seed, row_count=150):
    """Return a table with tied times, whose hazard grows with `a` and falls with `b`."""
    generator = np.random.default_rng(seed)
    a, b = generator.normal(size=(2, row_count))
    time = np.ceil((5 + seed) * generator.exponential(np.exp(b / 2 - 1.5 * a)))
    event = (generator.random(row_count) < 0.7).astype(int)
    holdout = np.arange(row_count) % 3 == 0
    return pd.DataFrame({"a": a, "b": 50 + 9 * b, "time": time, "event": event, "holdout": holdout})


def count_concordant_pairs(table, scores):
    """Return the concordant and the comparable pairs of `table`, from all its pairs."""
    time, event, scores = (np.asarray(part)[:, None] for part in (table.time, table.event, scores))
    is_comparable = (event == 1) & ((time < time.T) | ((time == time.T) & (event.T == 0)))
    return np.array(
        [(np.sign(scores - scores.T) + 1)[is_comparable].sum() / 2, is_comparable.sum()]
    )


def compute_c_index(run, *tables):
    counts = sum(count_concordant_pairs(table, run.predict(table).risk_score) for table in tables)
    return counts[0] / counts[1]


@pytest.fixture
def clients():
    return {name: make_patients(seed) for seed, name in enumerate("abc")}


@pytest.mark.parametrize("secure", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_c_index_is_stratified_on_holdout_and_pooled_on_test_data(clients, secure, monkeypatch):
    monkeypatch.setattr(batching, "get_inference_batch_size", lambda *_: 32)
    clients["no events"] = make_patients(3).assign(event=0)
    test = make_patients(9)
    run = fedunlearn.Run(SMALL_MLP, clients, test=test, privacy={"secure": secure}, **SETTINGS)
    run.train(rounds=4, lr=0.1, batch_size=16)
    scores = run.forget(clients=["a"]).table.iloc[-1]
    holdouts = [table[table.holdout] for table in (clients["b"], clients["c"])]
    assert scores.held_out_c_index == pytest.approx(compute_c_index(run, *holdouts))
    assert scores.retain_test_c_index == pytest.approx(compute_c_index(run, test))
    assert scores.retain_test_c_index > 0.75


def test_utility_check_refuses_reversed_risk_scores(clients):
    def negate_output(job):
        return job.weights | {"weight": -job.weights["weight"]}

    run = fedunlearn.Run(nn.Linear(2, 1), clients, **SETTINGS)
    run.train(rounds=3, lr=0.1, batch_size=16)
    with pytest.raises(fedunlearn.Refused) as refusal:
        run.forget(clients=["a"], method=negate_output)
    check = refusal.value.result.checks.set_index("name").loc["utility"]
    assert check.status == "fail" and check.value > 40 and "C-index" in check.title


def test_client_withholds_c_index_of_single_event(clients):
    table = clients["b"]
    table.loc[table.holdout, ["time", "event"]] = 9, 0
    table.loc[0, ["time", "event"]] = 1, 1
    run = fedunlearn.Run(nn.Linear(2, 1), clients, **SETTINGS)
    run.train(rounds=1)
    assert list(run.forget(clients=["a"]).details.models[-1].by_client) == ["c"]


@pytest.mark.integration
def test_general_methods_apply_to_arrays(clients):
    def convert_to_arrays(table):
        x = torch.tensor(np.column_stack([table.a, (table.b - 50) / 9])).float()
        return x.numpy(), table[["time", "event"]].to_numpy()

    arrays = {name: convert_to_arrays(table) for name, table in clients.items()}
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1), nn.Flatten(0))
    test = convert_to_arrays(make_patients(9))
    run = fedunlearn.Run(model, arrays, test=test, task="survival", engine="inline")
    run.train(rounds=6, lr=0.1, batch_size=32, history=2)
    methods = ["fast_retrain", "shrink_relearn", "reset", "finetune", "pga", "ssd"]
    result = run.compare(methods, clients=["a"])
    models = {model.name: model for model in result.details.models}
    assert [models[name].error for name in methods] == [None] * len(methods)
    assert Guarantee.from_details(models["fast_retrain"].details) is Guarantee.EXACT
    assert (result.table.retain_test_c_index[methods[:4]] > 0.75).all()


@pytest.mark.parametrize("words", [("False", "TRUE"), ("no", "Yes"), ("N", "Y"), ("0.0", "1.0")])
def test_event_spellings_give_same_model(clients, words, tmp_path):
    table, path = clients["a"].reset_index(names="id"), tmp_path / "a.csv"
    table.assign(event=np.array(words)[table.event]).to_csv(path, index=False)
    runs = [fedunlearn.Run(SMALL_MLP, {"a": source}, **SETTINGS) for source in (table, path)]
    for run in runs:
        run.train(rounds=1)
    pd.testing.assert_frame_equal(*(run.predict(table) for run in runs))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda table: table.assign(time=table.time - 2), {}, "negative-times"),
        (lambda table: table.assign(time=table.time.shift()), {}, "times are missing"),
        (lambda table: table.assign(event=table.event.shift()), {}, "events are missing"),
        (lambda table: table.assign(event=table.event + 1), {}, "Recode.*invalid-events"),
        (lambda table: table.assign(event=0), {}, "no-events"),
        (pd.DataFrame.copy, {"data": {"label": ["event", "time"]}}, "The time comes first"),
        (pd.DataFrame.copy, {"data": {"label": "time"}}, r"data.label=\[time,event\]"),
        (pd.DataFrame.copy, {"privacy": {"epsilon": 3}}, "dp-coupled-loss"),
        (pd.DataFrame.copy, {"train": {"batch_size": 1}}, "batch-too-small"),
        (pd.DataFrame.copy, {"method": "salsa"}, "method-task-mismatch"),
    ],
)
def test_invalid_input_is_refused_before_training(change, settings, message, tmp_path):
    clients = {"a": change(make_patients(0))}
    run = fedunlearn.Run(SMALL_MLP, clients, dir=tmp_path, **SETTINGS | settings)
    with pytest.raises(fedunlearn.InputError) as error:
        run.train()
    assert re.search(message, f"{error.value} {error.value.code}")
    assert not (tmp_path / "run.json").exists()
