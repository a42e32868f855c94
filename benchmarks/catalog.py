"""The scenarios on which the default method is measured: a `Run`'s arguments, and a request."""

from functools import partial

import torch
from torch import nn

from benchmarks import task_data
from benchmarks.federations import ensure_federation

LARGEST_CLIENT = {"clients": ["0"]}
TUNED_TRAINING = {
    "rounds": 60,
    "schedule": "cosine",
    "weight_decay": 5e-4,
    "shift": 4,
    "flip": True,
}


class RowLSTM(nn.Module):
    """Classifies an image from the sequence of its pixel rows."""

    def __init__(self, width=28, hidden_size=64, class_count=10):
        super().__init__()
        self.lstm = nn.LSTM(width, hidden_size, batch_first=True)
        self.head = nn.Linear(hidden_size, class_count)

    def forward(self, images):
        return self.head(self.lstm(images.flatten(1, 2))[0][:, -1])


def build_pretrained_resnet():
    """Return timm's ImageNet ResNet-18 with a new head. This downloads its weights."""
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)


def build_image_scenario(
    data_root,
    seed,
    *,
    request=LARGEST_CLIENT,
    model="cnn",
    dataset="fashion_mnist",
    image_count=20_000,
    concentration=None,
    client_count=10,
    data=None,
    **train,
):
    """Split a built-in image set among clients: IID, or else by a Dirichlet distribution."""
    torch.manual_seed(seed)
    partition = {"name": "dirichlet", "concentration": concentration} if concentration else {}
    arguments = {
        "model": model() if callable(model) else model,
        "data": {"name": dataset, "root": data_root, "limit": image_count} | (data or {}),
        "partition": partition | {"clients": client_count},
        "train": train,
    }
    return arguments, request


def build_file_scenario(name, test_file, client, data_root, seed, **arguments):
    """Read a federation of files. Without `client`, the people of its sample list withdraw."""
    directory = ensure_federation(data_root, name)
    data = {"name": "files", "path": directory, "test": directory / test_file}
    request = {"clients": [client]} if client else {"samples": f"{directory}.csv"}
    return arguments | {"data": data}, request


def build_task_scenario(name, data_root, seed):
    """Build a scenario of `task_data`, with an MLP unless it has another network."""
    scenario = task_data.SCENARIOS[name](data_root, seed)
    arguments = {"model": scenario.model or "mlp", "clients": scenario.clients}
    arguments |= scenario.settings | {"test": scenario.test}
    return arguments, {"clients": [scenario.withdrawing_client]}


build_cifar_scenario = partial(
    build_image_scenario, model="cnn_bn", dataset="cifar10", image_count=12_000, **TUNED_TRAINING
)
SCENARIOS = {
    "tuned": build_cifar_scenario,
    "skewed": partial(build_cifar_scenario, concentration=0.1),
    "partial": partial(
        build_image_scenario,
        request={"clients": list(map(str, range(10)))},
        client_count=100,
        fraction=0.1,
    ),
    "recurrent": partial(
        build_image_scenario, model=RowLSTM, image_count=6000, optimizer="adam", lr=0.003
    ),
    "pretrained": partial(
        build_image_scenario,
        model=build_pretrained_resnet,
        dataset="cifar10",
        image_count=1600,
        client_count=4,
        optimizer="adamw",
        lr=5e-4,
    ),
    "long": partial(
        build_image_scenario,
        image_count=6000,
        concentration=0.3,
        rounds=200,
        schedule="exponential",
        decay=0.998,
    ),
    "client": partial(build_image_scenario, concentration=0.3),
    "class": partial(build_image_scenario, request={"classes": [7]}, concentration=1.0),
    "samples": partial(build_image_scenario, request={"request": {"fraction": 0.1}}),
    "backdoor": partial(build_image_scenario, data={"backdoor": {"client": "0"}}),
    "scanner": partial(build_file_scenario, "scanner", "test.npz", "odd", model="mlp"),
    "person": partial(build_file_scenario, "person", "test.npz", None, model="mlp"),
    "airlines": partial(build_file_scenario, "airlines", "test.csv", "AA", model="mlp"),
    "columns": partial(build_file_scenario, "columns", "test.csv", "odd", model="mlp"),
    **{name: partial(build_task_scenario, name) for name in task_data.SCENARIOS},
}
