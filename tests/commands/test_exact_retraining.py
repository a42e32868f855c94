"""After a retraining, nothing in the run directory depends on the forgotten rows."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.federation.server.training import Training
from fedunlearn.numerics.models.architectures import mlp
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.encoding import CODES
from fedunlearn.storage.model_files import deserialize_weights
from fedunlearn.unlearning import checked_result
from tests.federations import make_blobs

pytestmark = pytest.mark.integration

ROW_COUNT, PATIENT_ROW_COUNT = 90, 12
SMALL_MLP = {"name": "mlp", "hidden": [8]}
# These describe the request and the previous model, or are the clients' hashes of their rows.
REQUEST_RECORD_FILES = (
    "ledger.jsonl",
    "receipt-*",
    "training-*.json",
    "metrics.*",
    "report.html",
    "run.log",
    "client-state/*",
)
MANIFEST_RECORDS = ("cost", "key", "ledger_head", "seal")
REQUESTS = {
    "patient": {"samples": {"a": ["patient"]}},
    "client": {"clients": ["a"]},
    "class": {"classes": ["rare"]},
}


def make_table(name, seed):
    generator = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"{name}{index}" for index in range(ROW_COUNT)],
            "age": generator.normal(50, 10, ROW_COUNT),
            "pulse": generator.normal(70, 5, ROW_COUNT),
            "ward": np.resize(["north", "south", "east"], ROW_COUNT).astype(object),
            "label": generator.choice(["ill", "well"], ROW_COUNT).astype(object),
        }
    )


def make_clients(request_kind, variant, task="classification"):
    """Return tables whose forgotten rows, and no others, depend on `variant`."""
    clients = {name: make_table(name, seed) for seed, name in enumerate("abc")}
    table, generator = clients["a"], np.random.default_rng(100 + variant)
    row_count = {"patient": PATIENT_ROW_COUNT, "client": ROW_COUNT, "class": 40}[request_kind]
    rows = table.index < row_count
    table.loc[rows, "age"] = generator.normal(50 + 500 * variant, 10, row_count)
    table.loc[rows, "label"] = generator.choice(["ill", "well"], row_count)
    if request_kind == "class":
        table.loc[rows, "label"] = "rare"
    elif request_kind == "patient":
        table.loc[rows, "id"] = "patient"
    if variant:
        table.loc[:3, "pulse"] = np.nan
        table.loc[rows, "ward"] = np.resize(["burns", f"unit {variant}"], row_count)
    if task == "regression":
        for client_table in clients.values():
            client_table["label"] = 2 * client_table["age"] + 0.5
    return clients


def train_and_forget(model, clients, directory, request, method="retrain", **settings):
    run = fedunlearn.Run(
        model, clients, dir=directory, engine="inline", data={"holdout": 0}, **settings
    )
    run.train(rounds=2)
    run.forget(**request, method=method, accept=True)
    return run


def read_stored_state(directory):
    """Return the content of each file in `directory`, apart from the request's records."""
    files = {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not any(map(path.match, REQUEST_RECORD_FILES))
    }
    manifest = json.loads(files.pop("run.json"))
    for key in MANIFEST_RECORDS:
        del manifest[key]
    for name in ("receipt-1.html", "receipt-1.json", "training-1.json"):
        del manifest["hashes"][name]
    manifest["config"].pop("dir", None)
    assert {"model.safetensors", "initial.safetensors"} <= files.keys()
    return manifest | files


@pytest.mark.parametrize(
    ("request_kind", "task", "method", "secure"),
    [
        ("patient", "classification", "retrain", False),
        ("patient", "classification", "auto", True),
        ("patient", "regression", "retrain", False),
        ("client", "classification", "auto", False),
        ("client", "regression", "retrain", True),
        ("class", "classification", "retrain", False),
    ],
)
def test_stored_state_is_independent_of_forgotten_rows(
    tmp_path, request_kind, task, method, secure
):
    states = []
    for variant in range(2):
        clients, directory = make_clients(request_kind, variant, task), tmp_path / str(variant)
        settings = {"task": task, "privacy": {"secure": secure}}
        train_and_forget(SMALL_MLP, clients, directory, REQUESTS[request_kind], method, **settings)
        states.append(read_stored_state(directory))
    assert states[0] == states[1]


def test_lazy_module_gets_layout_of_retained_rows(tmp_path):
    model, states = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 2)), []
    for variant in range(2):
        directory = tmp_path / str(variant)
        train_and_forget(model, make_clients("patient", variant), directory, REQUESTS["patient"])
        states.append(read_stored_state(directory))
    assert states[0] == states[1]


def test_given_module_is_independent_of_forgotten_category(tmp_path):
    """Its input width is fixed, so both variants have a category that only client a has."""
    model, states, original_codes = mlp([6], 2, [8]), [], []
    for category in ("burns", "oncology"):
        clients = make_clients("client", 0)
        clients["a"]["ward"] = category
        run = fedunlearn.Run(model, clients, dir=tmp_path / category, engine="inline")
        run.train(rounds=2)
        original_codes.append(run.model.get_buffer(CODES).tolist())
        run.forget(clients=["a"], method="retrain", accept=True)
        states.append(read_stored_state(run.dir))
    retained_slots = [[code in original_codes[1 - i] for code in original_codes[i]] for i in (0, 1)]
    assert retained_slots[0] != retained_slots[1]
    assert states[0] == states[1]


@pytest.mark.parametrize("method", ["retrain", "finetune"])
def test_column_below_min_samples_keeps_no_statistic_and_gives_no_input(tmp_path, method):
    clients = {name: make_table(name, seed).assign(lab=np.nan) for seed, name in enumerate("abc")}
    clients["a"].loc[:31, "lab"] = [5000, *np.linspace(1, 2, 31)]
    run = train_and_forget(SMALL_MLP, clients, tmp_path / "run", {"samples": {"a": ["a0"]}}, method)
    assert run.model.table_mean[-1] == 0
    rows = clients["a"][1:10]
    pd.testing.assert_frame_equal(run.predict(rows), run.predict(rows.assign(lab=-300.0)))


def test_frozen_backbone_retraining_is_independent_of_forgotten_row(tmp_path):
    model = nn.Sequential(nn.Linear(9, 16).requires_grad_(False), nn.ReLU(), nn.Linear(16, 4))
    states = []
    for value in (0, 1000):
        clients = {name: (*make_blobs(60, seed), np.arange(60)) for seed, name in enumerate("ab")}
        clients["a"][0][5, :3] = value
        train_and_forget(model, clients, tmp_path / str(value), {"samples": {"a": [5]}})
        states.append(read_stored_state(tmp_path / str(value)))
    assert states[0] == states[1]


class SumOfSteps(nn.Linear):
    def forward(self, steps):
        return super().forward(steps.sum(1))


def test_stored_sequence_length_is_independent_of_forgotten_client(tmp_path):
    def make_sequences(min_length):
        generator = np.random.default_rng(min_length)
        return [
            (generator.normal(size=(min_length + index % 3, 2)).astype("float32"), index % 2)
            for index in range(40)
        ]

    model, states = SumOfSteps(2, 2), []
    for length in (2, 20):
        clients = {"a": make_sequences(length), "b": make_sequences(3), "c": make_sequences(4)}
        train_and_forget(model, clients, tmp_path / str(length), REQUESTS["client"])
        states.append(read_stored_state(tmp_path / str(length)))
    assert states[0] == states[1]


def test_checked_model_equals_committed_model_and_run_continues(tmp_path, monkeypatch):
    checked, check_result = [], checked_result.check_result

    def record_checked_model(job, result, name):
        checked.append((job.federation.spec, result.weights))
        return check_result(job, result, name)

    monkeypatch.setattr(checked_result, "check_result", record_checked_model)
    run = train_and_forget(
        SMALL_MLP, make_clients("client", 1), tmp_path / "run", {"clients": ["a"]}
    )
    ((spec, weights),) = checked
    checked_model = build_model(spec)
    checked_model.load_state_dict(weights)
    assert weights["1.weight"].shape[1] == 8 and run.model[1].in_features == 5
    x = torch.cat([50 + 10 * torch.randn(3, 2), run.model.get_buffer(CODES)[:, None]], 1)
    x[0, 1] = torch.nan
    torch.testing.assert_close(checked_model(x), run.model(x))
    run.train(rounds=3)
    run.forget(samples={"b": ["b0"]}, method="reset", accept=True)
    result = run.audit()
    assert "ledger is whole" in str(result) and "deleted or edited" not in str(result)


def build_partly_pretrained_model():
    model = nn.Sequential(nn.Linear(9, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    model[0].requires_grad_(False)
    model[1].load_state_dict({"weight": torch.eye(8), "bias": torch.ones(8)})
    return model


@pytest.mark.parametrize("secure", [False, True])
def test_only_secure_retraining_draws_new_initial_weights(tmp_path, monkeypatch, secure):
    starting_weights, run_rounds = [], Training.run_rounds

    def record_starting_weights(strategy, weights, title):
        starting_weights.append(weights)
        return run_rounds(strategy, weights, title)

    monkeypatch.setattr(Training, "run_rounds", record_starting_weights)
    clients = {name: make_blobs(60, seed) for seed, name in enumerate("abcd")}
    model = {"name": "custom", "_target_": f"{__name__}.build_partly_pretrained_model"}
    run = fedunlearn.Run(
        model, clients, dir=tmp_path / "run", engine="inline", privacy={"secure": secure}
    )
    run.train(rounds=1)
    stored = [deserialize_weights((run.dir / "initial.safetensors").read_bytes())]
    for name in "ab":
        run.forget(clients=[name], method="retrain", accept=True)
        stored.append(deserialize_weights((run.dir / "initial.safetensors").read_bytes()))
        torch.testing.assert_close(stored[-1], starting_weights[-1], rtol=0, atol=0)
    for first, second in combinations(stored, 2):
        changed = {name for name in first if not torch.equal(first[name], second[name])}
        assert changed == ({"3.weight", "3.bias"} if secure else set())
