"""Clients that train concurrently on a GPU get the results of clients that train one by one.

Without a GPU, these tests run on an emulated one, which has neither graphs nor streams.
"""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fedunlearn.federation.client import replica_pool
from fedunlearn.federation.server.muon_training import MuonTraining
from fedunlearn.federation.server.training import Training
from fedunlearn.numerics.training.replicas import train_replicas
from fedunlearn.runtime.engines.workload import Workload
from tests.emulated_gpu import emulate_gpu
from tests.engines.test_cohorts import (
    BranchOnValues,
    assert_same_training,
    build_mlp,
    make_clients,
    open_federation,
)

HAS_GPU = torch.cuda.is_available()
open_with_streams = partial(open_federation, engine={"name": "inline", "streams": 2})


@pytest.fixture(autouse=True)
def group_sizes(monkeypatch):
    """The size of each group of clients that has trained concurrently."""
    sizes = []

    def train_and_record(replicas, *arguments):
        losses = train_replicas(replicas, *arguments)
        sizes.append(len(replicas))
        return losses

    monkeypatch.setattr(replica_pool, "train_replicas", train_and_record)
    with nullcontext() if HAS_GPU else emulate_gpu(monkeypatch):
        yield sizes


def make_three_clients(shape=(6,)):
    clients = make_clients(shape)
    return {name: clients[name] for name in ("c0", "c7", "c16" if HAS_GPU else "c15")}


def build_cnn(norm):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("norm", "settings"),
    [
        (nn.BatchNorm2d(4), {"shift": 1, "flip": True, "schedule": "cosine"}),
        (nn.GroupNorm(2, 4), {"marks": 0.0, "epochs": 1.5, "optimizer": "adamw", "flip": True}),
        (nn.BatchNorm2d(4), None),
    ],
)
def test_replicas_match_single_clients_exactly(group_sizes, norm, settings):
    def create_strategy(federation):
        if settings is None:
            return MuonTraining(federation, 2, 0)
        return Training(federation, replace(federation.train, **settings))

    with open_with_streams(build_cnn(norm), make_three_clients((2, 4, 4))) as federation:
        assert_same_training(federation, create_strategy, tolerance=0)
    assert group_sizes == [2, 1, 2, 1]


def test_replicas_match_single_clients_on_a_table(group_sizes):
    clients = {
        name: pd.DataFrame(x).add_prefix("x").assign(kind=np.where(x[:, 0] > 0, "a", "b"), label=y)
        for name, (x, y) in make_three_clients().items()
    }
    with open_with_streams({"name": "mlp", "hidden": [8]}, clients) as federation:
        assert_same_training(federation, tolerance=0)
    assert group_sizes == [2, 1, 2, 1]


def test_default_uses_no_replicas(group_sizes):
    with open_federation(build_mlp(), make_three_clients()) as federation:
        assert_same_training(federation, tolerance=0)
    assert group_sizes == []


def test_clients_train_one_by_one_after_a_failure(monkeypatch):
    call_counts = []

    def raise_out_of_memory(*_):
        call_counts.append(1)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(replica_pool, "train_replicas", raise_out_of_memory)
    with open_with_streams(build_mlp(), make_three_clients()) as federation:
        assert_same_training(federation, tolerance=0)
    assert len(call_counts) == 1


class DropAtRandom(nn.Module):
    def forward(self, x):
        return x * (random.random() < 0.9)


class CountSteps(nn.Module):
    step_count = 0

    def forward(self, x):
        self.step_count += 1
        return x / self.step_count


class ReplaceBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = (self.mean + x.detach().mean()) / 2
        return x - self.mean


class SkipParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        DropAtRandom(),
        CountSteps(),
        ReplaceBuffer(),
        SkipParameter(),
        pytest.param(BranchOnValues(), marks=pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_model_that_a_graph_cannot_replay_has_no_replicas(layer):
    with open_with_streams(build_mlp(layer), make_three_clients()) as federation:
        assert not Workload(federation, 2).supports_replicas
