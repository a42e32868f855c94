"""Centrally trained models for the speed benchmarks, cached between runs."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.data import builtin
from fedunlearn.numerics.models import architectures
from fedunlearn.numerics.models.batching import choose_device, move_model_to_device
from fedunlearn.numerics.models.weights import copy_weights, load_weights
from fedunlearn.numerics.training.local import train_epochs
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig

LOCAL_CONFIG = LocalTrainingConfig(
    lr=0.02,
    momentum=0.9,
    weight_decay=0,
    batch_size=64,
    epochs=1,
    shift=0,
    flip=False,
    mixed_precision=False,
)


@dataclass(frozen=True)
class Case:
    """A built-in model with its `arguments`, and how it is trained."""

    model: str
    dataset: str
    sample_count: int
    epochs: int
    arguments: dict = field(default_factory=dict)


CASES = {
    "mlp": Case("mlp", "fashion_mnist", 20_000, 15),
    "small_cnn": Case("cnn", "fashion_mnist", 20_000, 15),
    "fedavg_cnn": Case(
        "cnn",
        "fashion_mnist",
        10_000,
        8,
        {"channels": (32, 64), "kernel": 5, "hidden": 512},
    ),
    "resnet18": Case("resnet18", "cifar10", 5_000, 8, {"small_stem": False}),
}


def load_trained_model(name, data_root, cache_directory):
    """Return the model in eval mode on the CPU, and its training inputs and labels."""
    case = CASES[name]
    (pixels, labels), _ = builtin.load_pixels(DataConfig(name=case.dataset, root=str(data_root)))
    x = torch.from_numpy(builtin.normalize_pixels(case.dataset, pixels[: case.sample_count]))
    y = torch.from_numpy(labels[: case.sample_count]).long()

    def build_model():
        torch.manual_seed(0)
        return architectures.BUILT_IN[case.model](x.shape[1:], 10, **case.arguments)

    path = Path(cache_directory) / f"{name}.safetensors"
    if not path.exists():
        model = build_model()
        transform = move_model_to_device(model, x, choose_device("auto"))
        train_epochs(
            model, transform, x, y, torch.arange(len(y)), replace(LOCAL_CONFIG, epochs=case.epochs)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(copy_weights(model), path)
    model = build_model()
    load_weights(model, load_file(path))
    return model.eval(), x, y
