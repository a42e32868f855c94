"""Optimizers and strategies, against reference loops that implement their papers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fedunlearn
from tests.tasks import synthetic

ROUNDS, STEPS, LR, MU = 3, 2, 0.05, 0.5


def make_client(seed):
    x = torch.tensor(synthetic.make_features(seed, 40 + 20 * seed))
    return x, (x[:, 0] > 0).long()


CLIENTS = {name: make_client(seed) for seed, name in enumerate(synthetic.CLIENT_NAMES)}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, LR, 0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, LR),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, LR),
}


def flatten_parameters(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def train_reference(model, optimizer_name, strategy):
    first_moment, second_moment = 0, torch.tensor(1e-3**2)
    proximal_mu = MU if strategy == "fedprox" else 0
    for _ in range(ROUNDS):
        start, update = flatten_parameters(model), 0
        for x, y in CLIENTS.values():
            local_model = copy.deepcopy(model)
            optimizer = OPTIMIZERS[optimizer_name](local_model.parameters())
            for _ in range(STEPS):
                optimizer.zero_grad()
                drift = nn.utils.parameters_to_vector(local_model.parameters()) - start
                proximal_term = proximal_mu / 2 * drift.square().sum()
                (F.cross_entropy(local_model(x), y) + proximal_term).backward()
                optimizer.step()
            update += (flatten_parameters(local_model) - start) * len(y) / 180
        if strategy == "fedavgm":
            update = first_moment = 0.5 * first_moment + update
        elif strategy in ("fedadam", "fedyogi"):
            first_moment, squares = 0.9 * first_moment + 0.1 * update, update**2
            if strategy == "fedyogi":
                second_moment = second_moment - 0.01 * squares * (second_moment - squares).sign()
            else:
                second_moment = 0.99 * second_moment + 0.01 * squares
            update = 0.01 * first_moment / (second_moment.sqrt() + 1e-3)
        nn.utils.vector_to_parameters(start + update, model.parameters())
    return flatten_parameters(model)


def create_run(model, directory=None, **train):
    defaults = {"lr": LR, "epochs": STEPS, "batch_size": 100, "marks": 0, "proximal_mu": MU}
    return fedunlearn.Run(
        model, CLIENTS, dir=directory, data={"holdout": 0}, train=defaults | train
    )


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("optimizer", "strategy"),
    [
        *((name, "fedavg") for name in OPTIMIZERS),
        *(("sgd", name) for name in ("fedprox", "fedavgm", "fedadam", "fedyogi")),
        ("adamw", "fedprox"),
    ],
)
def test_training_matches_reference_implementation(model, optimizer, strategy):
    run = create_run(model, optimizer=optimizer, strategy=strategy)
    run.train(rounds=ROUNDS)
    torch.testing.assert_close(
        flatten_parameters(run.model), train_reference(model, optimizer, strategy)
    )


@pytest.mark.parametrize("keep", [False, True])
def test_server_moments_resume_and_are_deleted_by_forget(model, keep, tmp_path):
    for rounds in range(1, ROUNDS + 1):
        run = create_run(model, tmp_path, strategy="fedadam")
        run.train(rounds=rounds)
    torch.testing.assert_close(
        flatten_parameters(run.model), train_reference(model, "sgd", "fedadam")
    )
    assert len(list(tmp_path.rglob("server-state*"))) == 1
    run.forget(clients=["a"], method="retrain", keep=keep)
    assert not list(tmp_path.rglob("server-state*"))


@pytest.mark.integration
def test_adam_default_lr_applies_unless_lr_is_set(run, data, tmp_path):
    run.train(*data, "train.optimizer=adamw")
    run("train", "train.rounds=5", "train.optimizer=adamw")
    assert [run.manifest["config"]["train"][key] for key in ("lr", "weight_decay")] == [1e-3, 0.01]
    other_run = type(run)(tmp_path / "other")
    other_run.train(*data, "train.optimizer=adam", "train.lr=0.05")
    assert other_run.manifest["config"]["train"]["lr"] == 0.05
