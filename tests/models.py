"""Models that the tests name in `model._target_`."""

import os
import time
from pathlib import Path

import torch
from torch import nn

from tests.federations import CLASS_COUNT, FEATURE_COUNT
from tests.numerics import zoo


def build_mlp(width=32):
    return nn.Sequential(nn.Linear(FEATURE_COUNT, width), nn.ReLU(), nn.Linear(width, CLASS_COUNT))


def build_batch_norm_mlp():
    layers = nn.Linear(FEATURE_COUNT, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(16, CLASS_COUNT))


def build_tied_and_frozen_mlp():
    layers = [
        nn.Linear(FEATURE_COUNT, 16),
        nn.Tanh(),
        nn.Linear(16, 16),
        nn.Tanh(),
        nn.Linear(16, 16),
    ]
    layers[0].requires_grad_(False)
    layers[4].weight = layers[2].weight
    return nn.Sequential(*layers, nn.Linear(16, CLASS_COUNT))


def build_mlp_without_running_statistics():
    return nn.Sequential(nn.BatchNorm1d(FEATURE_COUNT, track_running_stats=False), build_mlp())


def build_vision_model(kind):
    return zoo.build_vision_model(kind, CLASS_COUNT)


class RowTrackingModel(nn.Module):
    """Records the row numbers (the last feature) that it trains on, and injects faults.

    The row number is no input to the layers. `fault_file` contains a fault's name, and the first
    and last row number that trigger it.
    """

    trained_on = set()  # noqa: RUF012

    def __init__(self, fault_file=None):
        super().__init__()
        self.layers, self.fault_file = build_mlp(), fault_file

    def forward(self, x):
        numbers = x[:, -1].round().long()
        if self.training:
            RowTrackingModel.trained_on.update(numbers.tolist())
        logits = self.layers(torch.cat([x[:, :-1], x[:, -1:] * 0], 1))
        if self.fault_file and Path(self.fault_file).exists():
            fault, first, last = Path(self.fault_file).read_text().split()
            if ((int(first) <= numbers) & (numbers <= int(last))).any():
                return self._inject_fault(fault, logits, x)
        return logits

    def _inject_fault(self, fault, logits, x):
        if fault == "nan":
            return logits * torch.nan
        if fault == "crash":
            os._exit(1)
        if fault == "hang":
            Path(f"{self.fault_file}.hanging").write_text(str(os.getpid()))
            time.sleep(120)
        raise RuntimeError(f"{'secret'.upper()} {x[0]}")
