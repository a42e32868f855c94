"""Accuracy and memorization under differential privacy, against a loop of Opacus and FedAvg."""

import copy
import warnings

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

import fedunlearn
from benchmarks.scenarios import SEEDS, format_markdown
from fedunlearn.core.config.schema import DataConfig, PartitionConfig, PrivacyConfig, TrainConfig
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.data.simulated import load_built_in
from fedunlearn.numerics.models.architectures import mlp

EPSILONS, ROUND_COUNT, HIDDEN_SIZES, CANARY_COUNT = (1, 3, 8), 6, [32], 300


def load_tensors(dataset: ClientDataset):
    """Return all inputs and labels of `dataset`."""
    batch = dataset.select_batch(np.arange(len(dataset)))
    return batch.x, batch.y


class Case:
    """Fashion-MNIST, with canaries at client 0: noise images with random labels."""

    def __init__(self, data_root, seed):
        torch.manual_seed(seed)
        config = DataConfig(name="fashion_mnist", root=str(data_root), limit=20_000, holdout=0)
        data, self.seed = load_built_in(config, PartitionConfig(), seed), seed
        self.clients = {name: load_tensors(dataset) for name, dataset in data.clients.items()}
        self.test_x, self.test_y = load_tensors(data.test)
        # Only the first half are training samples.
        self.canary_x = torch.randn(2 * CANARY_COUNT, 1, 28, 28)
        self.canary_y = torch.randint(10, (2 * CANARY_COUNT,))
        x, y = self.clients["0"]
        self.clients["0"] = (
            torch.cat([x, self.canary_x[:CANARY_COUNT]]),
            torch.cat([y, self.canary_y[:CANARY_COUNT]]),
        )

    def train_run(self, **privacy):
        """Return a run that is trained with the settings `privacy`."""
        run = fedunlearn.Run(
            {"name": "mlp", "hidden": HIDDEN_SIZES},
            self.clients,
            test=(self.test_x, self.test_y),
            data={"holdout": 0},
            seed=self.seed,
            privacy=privacy,
            engine={"threads": 1},
        )
        run.train(rounds=ROUND_COUNT, marks=0)
        return run

    @torch.no_grad()
    def compute_accuracy(self, model):
        """Return the test accuracy in percent."""
        return 100 * float((model(self.test_x).argmax(1) == self.test_y).double().mean())

    @torch.no_grad()
    def compute_canary_auc(self, model):
        """Return the AUC with which the loss separates trained canaries from the others."""
        losses = F.cross_entropy(model(self.canary_x), self.canary_y, reduction="none")
        return roc_auc_score(torch.arange(2 * CANARY_COUNT) < CANARY_COUNT, -losses)

    def train_with_opacus(self, epsilon):
        """Return a model that is trained by FedAvg, with Opacus's DP-SGD at each client."""
        model = mlp([1, 28, 28], 10, HIDDEN_SIZES)
        clients = [OpacusClient(model, x, y, epsilon) for x, y in self.clients.values()]
        sample_count = sum(client.sample_count for client in clients)
        fractions = [client.sample_count / sample_count for client in clients]
        for _ in range(ROUND_COUNT):
            states = [client.train_epoch(model.state_dict()) for client in clients]
            pairs = list(zip(fractions, states, strict=True))
            model.load_state_dict(
                {name: sum(weight * state[name] for weight, state in pairs) for name in states[0]}
            )
        return model


class OpacusClient:
    """A client that trains a copy of the model with Opacus, at fedunlearn's default settings."""

    def __init__(self, model, x, y, epsilon):
        train, privacy = TrainConfig(), PrivacyConfig()
        self.model, self.sample_count = copy.deepcopy(model), len(y)
        loader = DataLoader(TensorDataset(x, y), train.batch_size)
        noise_multiplier = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=privacy.delta,
            sample_rate=1 / len(loader),
            epochs=ROUND_COUNT,
        )
        engine = PrivacyEngine(accountant="rdp")
        self.private_model, self.optimizer, self.loader = engine.make_private(
            module=self.model,
            optimizer=torch.optim.SGD(self.model.parameters(), train.lr, train.momentum),
            data_loader=loader,
            noise_multiplier=noise_multiplier,
            max_grad_norm=privacy.clip,
        )

    def train_epoch(self, weights):
        """Return `weights` after one epoch, whose momentum starts from zero."""
        self.model.load_state_dict(weights)
        self.optimizer.state.clear()
        for x, y in self.loader:
            self.optimizer.zero_grad()
            F.cross_entropy(self.private_model(x), y).backward()
            self.optimizer.step()
        return self.model.state_dict()


def measure_case(case: Case, epsilon):
    """Return the metrics before and after client 0 is forgotten. `epsilon=None` adds no noise."""
    run = case.train_run(epsilon=epsilon)
    row = {"ε": str(epsilon or "none")}
    row["Accuracy before"] = case.compute_accuracy(run.model)
    row["Memory before"] = case.compute_canary_auc(run.model)
    run.forget(clients=["0"], method="auto" if epsilon else "retrain")
    row["Accuracy after"] = case.compute_accuracy(run.model)
    row["Memory after"] = case.compute_canary_auc(run.model)
    if epsilon:
        spent_epsilon = run.ledger.epsilon[0]
        row |= {"ε before": spent_epsilon["0"], "ε after": max(spent_epsilon.values())}
        row["Opacus and FedAvg"] = case.compute_accuracy(case.train_with_opacus(epsilon))
        row["fedunlearn"] = case.compute_accuracy(case.train_run(epsilon=epsilon, reserve=0).model)
    return row


def main(runner):
    """Yield the tables."""
    with warnings.catch_warnings(action="ignore"):
        cases = (Case(runner.data_root, seed) for seed in SEEDS)
        rows = [measure_case(case, epsilon) for case in cases for epsilon in (*EPSILONS, None)]
    means = pd.DataFrame(rows).groupby("ε").mean()
    for column in means:
        digit_count = 2 if column.startswith(("Memory", "ε")) else 1
        means[column] = means[column].map(f"{{:.{digit_count}f}}".format).replace("nan", "")
    library_columns = ["Opacus and FedAvg", "fedunlearn"]
    yield "beside opacus", format_markdown(means[library_columns].drop("none").reset_index())
    yield "private requests", format_markdown(means.drop(columns=library_columns).reset_index())
