"""A collapsed model is never committed, whatever caused the collapse."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedunlearn
from tests import models
from tests.commands.helpers import select_rows
from tests.federations import CLIENT_NAMES, make_blobs, rewrite_npz, select_custom_model


def fit_model(model, x, y, steps=150, **loss_options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y, **loss_options).backward()
        optimizer.step()
    return model


def concatenate_clients(client_tensors):
    return [torch.cat(column) for column in zip(*client_tensors.values(), strict=True)]


@pytest.fixture
def client_tensors():
    return {
        name: tuple(map(torch.from_numpy, make_blobs(300, n)))
        for n, name in enumerate(CLIENT_NAMES)
    }


@pytest.mark.parametrize("has_holdout", [False, True])
@pytest.mark.integration
def test_retraining_with_wrong_settings_is_refused_until_they_are_corrected(
    client_tensors, has_holdout
):
    model = models.build_mlp()
    initial, (x, y) = copy.deepcopy(model.state_dict()), concatenate_clients(client_tensors)
    holdout = TensorDataset(*map(torch.from_numpy, make_blobs(100, 9)))
    clients = {
        k: (TensorDataset(*tensors), holdout) if has_holdout else tensors
        for k, tensors in client_tensors.items()
    }
    run = fedunlearn.Run(fit_model(model, x, y), clients, train={"lr": 1e-4, "rounds": 5})
    run.adopt(initial=initial)
    with pytest.raises(fedunlearn.Refused) as error_info:
        run.forget(clients=["east"], method="retrain")
    assert "train.lr" in " ".join(error_info.value.result.checks.note)
    assert torch.equal(run.model[0].weight, model[0].weight)
    run.forget(clients=["east"], method="retrain", train={"lr": 0.05, "rounds": 20})
    run.forget(clients=["west"], method="retrain")
    assert run.ledger.rounds.tolist() == [20, 20]
    assert (run.model(x).argmax(1) == y).double().mean() > 0.9


@pytest.mark.parametrize("method", ["auto", "finetune", "retrain"])
def test_result_that_loses_a_rare_class_is_refused(method):
    def make_imbalanced_client():
        y = (torch.rand(1000) < 0.02).long()
        return torch.randn(1000, 10) + 0.5 * y[:, None], y

    client_tensors, model = (
        {name: make_imbalanced_client() for name in CLIENT_NAMES},
        nn.Linear(10, 2),
    )
    fit_model(model, *concatenate_clients(client_tensors), weight=torch.tensor([1.0, 49.0]))
    run = fedunlearn.Run(model, client_tensors, train={"rounds": 12})
    run.adopt()
    with pytest.raises(fedunlearn.Refused) as error_info:
        run.forget(clients=["east"], method=method)
    assert error_info.value.result.checks.set_index("name").status["worst_class"] == "fail"


@pytest.mark.parametrize("class_order", [[1, 0, 2, 3], [1, 2, 3, 0]])
def test_adopt_rejects_a_permuted_class_order(client_tensors, class_order, tmp_path):
    x, y = concatenate_clients(client_tensors)
    run = fedunlearn.Run(
        fit_model(models.build_mlp(), x, torch.tensor(class_order)[y]),
        client_tensors,
        dir=tmp_path / "a",
    )
    with pytest.raises(fedunlearn.InputError, match=r"classes 0, 1.*\[poor-model-fit\]"):
        run.adopt()
    assert not run.dir.exists()


def test_class_only_in_test_data_does_not_block_retraining(run, data, tmp_path):
    for name in CLIENT_NAMES:
        rewrite_npz(
            tmp_path / f"clients/{name}.npz", lambda arrays: select_rows(arrays, arrays["y"] < 3)
        )
    run.train(
        *data,
        *select_custom_model("build_mlp"),
        "data.holdout=0",
        "train.rounds=1",
        "train.lr=1e-9",
    )
    before = run.model
    run("forget", "request.clients=[east]", "method=retrain")
    (entry,) = run.ledger
    assert entry["details"]["retrained"] and not entry["accepted"] and run.model != before
    statuses = {check["status"] for check in entry["checks"]}
    assert statuses and "fail" not in statuses
    # The class that no client has is still scored on the test data.
    x, y = map(torch.from_numpy, make_blobs(400, 99))
    accuracy = 100 * (fedunlearn.load_model(run.path)(x).argmax(1) == y).double().mean().item()
    assert run.results["retrain"]["metrics"]["retain_test_accuracy"] == pytest.approx(accuracy)
