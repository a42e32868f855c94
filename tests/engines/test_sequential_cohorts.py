"""Clients that take turns in a cohort get the results of clients that answer their own query."""

from dataclasses import replace

import pytest
import torch

from fedunlearn.federation.client import cohort
from fedunlearn.federation.server.muon_training import MuonTraining
from fedunlearn.federation.server.relearning import Relearning
from fedunlearn.federation.server.training import Training
from fedunlearn.numerics.models import architectures
from fedunlearn.numerics.training.sequential import train_sequentially
from fedunlearn.runtime.engines.workload import MAX_SEQUENTIAL_COHORT_SIZE, Workload
from tests.engines.test_cohorts import (
    assert_same_training,
    build_mlp,
    make_clients,
    open_federation,
)


@pytest.fixture
def cohort_sizes(monkeypatch):
    """The size of each sequential cohort that has finished."""
    sizes = []

    def train_and_record(model, transform, clients, *arguments):
        result = train_sequentially(model, transform, clients, *arguments)
        sizes.append(len(clients))
        return result

    monkeypatch.setattr(cohort, "train_sequentially", train_and_record)
    return sizes


@pytest.fixture(scope="module")
def mlp_federation():
    with open_federation(build_mlp(), make_clients()) as federation:
        yield federation


@pytest.fixture
def federation(mlp_federation, monkeypatch):
    """A small model's federation, whose cohorts are all sequential."""
    monkeypatch.setattr(cohort, "MAX_STACKED_MULTIPLY_ADDS", 0)
    return mlp_federation


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_decay": 0.1, "epochs": 1.5, "strategy": "fedprox", "proximal_mu": 1.0},
        {"optimizer": "adamw", "lr": 0.01, "marks": 0.0},
    ],
)
def test_sequential_cohort_matches_single_clients(federation, cohort_sizes, settings):
    assert_same_training(federation.with_train(rounds=1, **settings))
    assert cohort_sizes == [16]


def test_sequential_cohort_matches_with_muon(monkeypatch, federation, cohort_sizes):
    monkeypatch.setattr(f"{MuonTraining.__module__}.compress_matrices", lambda weights: {})
    assert_same_training(federation, lambda federation: MuonTraining(federation, 1, 0), 1e-4)
    assert cohort_sizes


def test_sequential_cohort_trains_only_masked_entries(federation, cohort_sizes):
    mask = {"0.weight": torch.arange(48).view(8, 6) % 3 == 0}
    assert_same_training(federation, lambda federation: Relearning(federation, [1], 0, mask))
    assert cohort_sizes


def test_sequential_cohort_measures_the_mean_gradient(federation, cohort_sizes):
    class MeasuredTraining(Training):
        def build_query(self, server_round):
            return replace(super().build_query(server_round), with_gradient=True)

    strategy, expected = assert_same_training(federation.with_train(rounds=1), MeasuredTraining)
    torch.testing.assert_close(strategy.gradient, expected.gradient, atol=1e-3, rtol=0.01)
    assert cohort_sizes and strategy.gradient


@pytest.mark.integration
def test_convolutional_clients_take_turns_only_if_their_round_is_short(cohort_sizes):
    torch.manual_seed(0)
    model = architectures.cnn((1, 24, 24), 3, hidden=8)
    with open_federation(model, make_clients((1, 24, 24))) as federation:
        assert_same_training(federation.with_train(rounds=1, shift=1), tolerance=1e-5)
        assert sum(cohort_sizes) >= 12
        workload, config = Workload(federation), Training(federation).get_local_config(1)
        for row_count, expected_size in ((60, MAX_SEQUENTIAL_COHORT_SIZE), (600, 1)):
            metadata = replace(federation.clients["c0"], retained=row_count)
            clients = dict.fromkeys(map(str, range(1000)), metadata)
            assert len(workload.group_clients(list(clients), clients, config)[0]) == expected_size
