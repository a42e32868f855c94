"""Shaped like fl-tabular: a final sigmoid, a column of float labels, and no config."""

import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedunlearn  # added
from tests.flower_apps.harness import build_reply

app = ClientApp()


def build_model():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())


def load_data(context):
    generator = torch.Generator().manual_seed(context.node_config["partition-id"])
    x = torch.randn(160, 6, generator=generator)
    y = (x[:, :1] + x[:, 1:2] > 0).float()
    training_set, validation_set = TensorDataset(x[:120], y[:120]), TensorDataset(x[120:], y[120:])
    return DataLoader(training_set, 16, shuffle=True), DataLoader(validation_set, 16)


@app.train()
def train_model(message, context):
    model, (loader, _) = build_model(), load_data(context)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy(model(x), y).backward()
        optimizer.step()
    return build_reply(message, model.state_dict(), num_examples=len(loader))


fedunlearn.add_unlearning(app, model=build_model(), data=load_data)  # added


def run_server(grid, run_directory):
    model, strategy = build_model(), FedAvg(fraction_evaluate=0)
    strategy = fedunlearn.wrap_strategy(strategy, model=model, dir=run_directory, nodes=3)  # added
    strategy.start(grid=grid, initial_arrays=ArrayRecord(model.state_dict()), num_rounds=3)
    strategy.forget(grid, clients=["1"])  # added
    return strategy
