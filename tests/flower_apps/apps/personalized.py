"""Shaped like advanced-pytorch: a personal head, augmentation, a schedule and checkpoints."""

from pathlib import Path
from shutil import rmtree

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, Result
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

import fedunlearn  # added
from tests.flower_apps.harness import build_reply, make_images

app = ClientApp()


class Images(Dataset):
    def __init__(self, seed, count, transform):
        (self.images, self.labels), self.transform = make_images(seed, count), transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"image": self.transform(self.images[index]), "label": self.labels[index]}


def build_model():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)
    return nn.Sequential(*layers)


def load_data(context):
    seed = context.node_config["partition-id"]
    training_set = Images(seed, 48, v2.RandomCrop(8, padding=1))
    return DataLoader(training_set, 16, shuffle=True), DataLoader(Images(seed + 9, 24, abs), 16)


def load_personal_model(message, context):
    model = build_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    if "head" in context.state:
        model[-1].load_state_dict(context.state["head"].to_torch_state_dict())
    return model


@app.train()
def train_model(message, context):
    model, (loader, _) = load_personal_model(message, context), load_data(context)
    optimizer = torch.optim.SGD(model.parameters(), message.content["config"]["step-size"], 0.5)
    for batch in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
    context.state["head"] = ArrayRecord(model[-1].state_dict())
    return build_reply(message, model.state_dict(), num_examples=len(loader.dataset))


@app.evaluate()
def evaluate_model(message, context):
    model, (_, loader) = load_personal_model(message, context).eval(), load_data(context)
    hits = torch.cat([model(batch["image"]).argmax(1) == batch["label"] for batch in loader])
    metrics = MetricRecord({"accuracy": hits.float().mean().item(), "num-examples": len(hits)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


options = {"data": load_data, "purge": lambda context: context.state.clear()}  # added
fedunlearn.add_unlearning(app, model=build_model(), **options)  # added


class CheckpointingFedAvg(FedAvg):
    def set_output_directory(self, path):
        self.output_directory, self.best_accuracy = path, 0.0

    def configure_train(self, server_round, arrays, config, grid):
        config["step-size"] *= 0.5 if server_round == 3 else 1
        return super().configure_train(server_round, arrays, config, grid)

    def start(self, grid, initial_arrays, num_rounds=3, timeout=60, train_config=None):
        self.output_directory.mkdir(exist_ok=True)
        result = Result(arrays=initial_arrays)
        for number in range(1, num_rounds + 1):
            messages = self.configure_train(number, result.arrays, train_config, grid)
            arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
            result.arrays = arrays or result.arrays
            messages = self.configure_evaluate(number, result.arrays, ConfigRecord(), grid)
            metrics = self.aggregate_evaluate(number, grid.send_and_receive(messages))
            if metrics and metrics["accuracy"] > self.best_accuracy:
                self.best_accuracy = metrics["accuracy"]
                path = self.output_directory / f"best-{number}.pt"
                torch.save(result.arrays.to_torch_state_dict(), path)
        return result


def run_server(grid, run_directory):
    checkpoints = Path(f"{run_directory}-checkpoints")
    strategy = CheckpointingFedAvg(min_train_nodes=3, min_available_nodes=3)
    options = {"dir": run_directory, "nodes": 3, "purge": lambda: rmtree(checkpoints)}  # added
    strategy = fedunlearn.wrap_strategy(strategy, model=build_model(), **options)  # added
    strategy.set_output_directory(checkpoints)
    strategy.start(
        grid, ArrayRecord(build_model().state_dict()), 4, 60, ConfigRecord({"step-size": 0.05})
    )
    strategy.forget(grid, clients=["1"])  # added
    return strategy
