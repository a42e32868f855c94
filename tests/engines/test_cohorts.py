"""Clients that train in cohorts get the results of clients that train one by one."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.core.errors import InputError
from fedunlearn.federation.client import cohort, model_cache
from fedunlearn.federation.server.executor import MessageExecutor
from fedunlearn.federation.server.muon_training import MuonTraining
from fedunlearn.federation.server.relearning import Relearning
from fedunlearn.federation.server.training import Training
from fedunlearn.messages import ClientMetadata
from fedunlearn.numerics.models.weights import copy_weights
from fedunlearn.numerics.training.stacked import can_stack_model
from fedunlearn.runtime.engines import resources, simulated_clients
from fedunlearn.runtime.engines.workload import MAX_COHORT_SIZE, Workload
from tests.emulated_gpu import emulate_gpu

ROW_COUNTS = [*range(36, 52), 150]
PRIVACY = {"min_samples": 16, "min_scored": 3}


def make_clients(shape=(6,)):
    generator, clients = np.random.default_rng(0), {}
    for index, row_count in enumerate(ROW_COUNTS):
        x = generator.standard_normal((row_count, *shape), np.float32)
        clients[f"c{index}"] = x, x.reshape(row_count, -1)[:, :3].argmax(1)
    return clients


def build_mlp(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), *layers, nn.Tanh(), nn.Linear(8, 3))


@contextmanager
def open_federation(model, clients, samples=None, **settings):
    settings = {"privacy": PRIVACY, "engine": "inline"} | settings
    run = fedunlearn.Run(model, clients, train={"rounds": 2, "batch_size": 12}, **settings)
    with run.federation(samples=samples) as federation:
        yield federation


@pytest.fixture(scope="module")
def federation():
    with open_federation(build_mlp(), make_clients()) as federation:
        yield federation


@pytest.fixture
def cohort_sizes(monkeypatch):
    """The size of each cohort of several clients that has sent an update."""
    sizes = []

    def train_and_record(members, *arguments):
        update = cohort.train_cohort(members, *arguments)
        sizes.append(len(members))
        return update

    monkeypatch.setattr(simulated_clients, "train_cohort", train_and_record)
    return sizes


def train_both_ways(federation, create_strategy=Training):
    """Return the strategy, weights and cost with the simulation's executor, then with messages."""
    results = []
    for options in (
        federation.options,
        replace(federation.options, create_executor=MessageExecutor),
    ):
        strategy = create_strategy(replace(federation, options=options).reset_cost())
        start = copy_weights(federation.model) | federation.compute_table_statistics()
        results.append(
            (strategy, strategy.run_rounds(start, ""), strategy.federation.transport.cost)
        )
    return results


def assert_same_training(federation, create_strategy=Training, tolerance=2e-6):
    (strategy, weights, cost), (expected_strategy, expected_weights, expected_cost) = (
        train_both_ways(federation, create_strategy)
    )
    torch.testing.assert_close(weights, expected_weights, atol=tolerance, rtol=tolerance)
    assert strategy.contributors == expected_strategy.contributors
    for record, expected_record in zip(strategy.records, expected_strategy.records, strict=True):
        assert record.loss == pytest.approx(expected_record.loss, rel=1e-4)
        assert record.excluded_clients == expected_record.excluded_clients
    assert cost.bytes == pytest.approx(expected_cost.bytes, rel=0.005)  # numbers vary in length
    assert (cost.samples, cost.round_trips) == (expected_cost.samples, expected_cost.round_trips)
    return strategy, expected_strategy


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"marks": 0.0, "weight_decay": 0.1, "epochs": 1.5},
        {"strategy": "fedprox", "proximal_mu": 1.0},
        {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1},
        {"epochs": 0.1},  # extra batches reach the minimum sample count
    ],
)
def test_cohort_matches_single_clients(federation, cohort_sizes, settings):
    assert_same_training(federation.with_train(**settings))
    assert sum(cohort_sizes) == 2 * (len(ROW_COUNTS) - 1)  # all but the large client


def test_cohort_matches_with_muon_and_logit_offsets(monkeypatch, federation, cohort_sizes):
    # A cohort rounds its mean to float16, where each client rounds its own matrices.
    monkeypatch.setattr(f"{MuonTraining.__module__}.compress_matrices", lambda weights: {})
    assert_same_training(federation, lambda federation: MuonTraining(federation, 2, 0), 1e-4)
    assert cohort_sizes


def test_cohort_trains_only_masked_entries(federation, cohort_sizes):
    mask = {"0.weight": torch.rand(8, 6) < 0.5, "2.bias": torch.tensor([True, False, True])}
    assert_same_training(federation, lambda federation: Relearning(federation, [1, 0.5], 0, mask))
    assert cohort_sizes


def test_cohort_measures_the_mean_gradient_and_the_holdout_loss(federation, cohort_sizes):
    class MeasuredTraining(Training):
        def build_query(self, server_round):
            return replace(super().build_query(server_round), with_gradient=True)

        def finish_round(self, server_round, result):
            self.total = result.total
            return super().finish_round(server_round, result)

    strategy, expected = assert_same_training(federation, MeasuredTraining)
    torch.testing.assert_close(strategy.gradient, expected.gradient, atol=1e-3, rtol=0.01)
    assert strategy.total.holdout_loss == pytest.approx(expected.total.holdout_loss, rel=1e-5)
    assert strategy.total.holdout_count == expected.total.holdout_count > 0
    assert cohort_sizes and strategy.gradient


def test_few_clients_are_bit_identical_to_messages(federation, cohort_sizes):
    (_, weights, cost), (_, expected, expected_cost) = train_both_ways(
        federation.with_train(fraction=0.5)
    )
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    assert cost == expected_cost and not cohort_sizes


def test_cohort_matches_on_augmented_images_with_class_weights(cohort_sizes):
    layers = nn.Conv2d(1, 2, 3), nn.GroupNorm(1, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)
    task = {"class_weights": [1, 1, 50]}  # each client caps them differently
    with open_federation(nn.Sequential(*layers), make_clients((1, 4, 4)), task=task) as federation:
        assert_same_training(federation.with_train(shift=1, flip=True, rounds=1))
    assert cohort_sizes


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_cohort_matches_on_tables(cohort_sizes, monkeypatch, cache_bytes):
    monkeypatch.setattr(model_cache, "MAX_RECOMPUTABLE_BYTES", cache_bytes)
    clients = {
        name: pd.DataFrame({"age": x[:, 0], "ward": np.array([*"abc"])[y], "label": x[:, 1]})
        for name, (x, y) in make_clients().items()
    }
    model = {"name": "mlp", "hidden": [4]}
    with open_federation(model, clients, task="regression") as federation:
        assert_same_training(federation.with_train(rounds=1))
    assert cohort_sizes


@pytest.mark.integration
def test_cohort_resamples_rows_after_a_small_request(cohort_sizes):
    run = fedunlearn.Run(build_mlp(), make_clients(), privacy=PRIVACY, engine="inline")
    run.train(rounds=1, batch_size=12)
    with run.federation(samples={"c3": range(5)}) as federation:
        assert_same_training(federation)
        members = federation.transport.grid.simulated_clients._members
        resampled = [name for name, (_, member) in members.items() if member._exact_rows is None]
    assert resampled == ["c3"] and cohort_sizes == [16, 16]


def test_failed_cohort_excludes_only_the_diverging_client():
    clients = make_clients()
    clients["c5"] = clients["c5"][0] * 1e30, clients["c5"][1]
    with open_federation(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3)), clients) as federation:
        strategy, _ = assert_same_training(federation.with_train(rounds=1))
    assert list(strategy.records[0].excluded_clients) == ["c5"]


def test_cohort_declines_a_member_that_read_too_few_rows(federation, monkeypatch):
    def iterate_one_batch(sample_indices, *_):
        yield sample_indices[:8], [8]

    monkeypatch.setattr(cohort.local, "iterate_shuffled_epochs", iterate_one_batch)
    with pytest.raises(InputError, match="min_samples"):
        Relearning(federation, [1], 0, None).run_rounds(copy_weights(federation.model), "")


def test_sites_beyond_the_memory_limit_are_not_kept(federation, monkeypatch, cohort_sizes):
    monkeypatch.setattr(simulated_clients, "MAX_KEPT_BYTES", 100_000)
    clients = federation.transport.grid.simulated_clients
    clients.clear_members()
    assert_same_training(federation)
    assert cohort_sizes and 0 < len(clients._members) < 5


def test_cohort_runs_on_the_emulated_gpu(monkeypatch, cohort_sizes):
    with emulate_gpu(monkeypatch), open_federation(build_mlp(), make_clients()) as federation:
        weights = MuonTraining(federation, 1, 0).run_rounds(copy_weights(federation.model), "")
        assert cohort_sizes and not any(tensor.is_cuda for tensor in weights.values())


class CenterRows(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class CountCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, x):
        self.call_count += 1
        return x


class BranchOnValues(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.LayerNorm(8), True),
        (nn.Dropout(0.0), True),
        (nn.Dropout(0.01), False),
        (nn.BatchNorm1d(8), False),
        (nn.BatchNorm1d(8, track_running_stats=False), False),
        (CenterRows(), False),
        (CountCalls(), False),
        (BranchOnValues(), False),
    ],
)
def test_probe_accepts_only_deterministic_models_with_independent_rows(layer, expected):
    assert can_stack_model(build_mlp(layer), torch.rand(2, 6)) == expected


def test_cohorts_are_consecutive_bounded_and_of_similar_size(federation):
    generator, workload = np.random.default_rng(0), Workload(federation)
    metadata: ClientMetadata = federation.clients["c0"]
    row_counts = sorted(generator.lognormal(5, 1, 2000).astype(int) + 1, reverse=True)
    clients = {str(i): replace(metadata, retained=int(n)) for i, n in enumerate(row_counts)}
    cohorts = workload.group_clients(
        list(clients), clients, Training(federation).get_local_config(1)
    )
    assert [name for names in cohorts for name in names] == list(clients)
    assert len(cohorts) < 100 and max(map(len, cohorts)) <= MAX_COHORT_SIZE
    assert all(clients[c[-1]].retained >= 0.6 * clients[c[0]].retained for c in cohorts)


@pytest.mark.parametrize(
    ("width", "threads", "expected"), [(8, None, 1), (8, 2, 2), (200_000, None, 2)]
)
def test_small_model_gets_one_thread(monkeypatch, width, threads, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(resources, "cpu_count", lambda: 2)
    model = nn.Sequential(nn.Linear(6, width), nn.Linear(width, 3))
    engine = {"name": "inline", "threads": threads}
    with open_federation(model, {"only": make_clients()["c0"]}, engine=engine):
        assert torch.get_num_threads() == expected


@pytest.mark.integration
def test_cohorts_on_ray_are_bit_identical_to_inline():
    results = []
    for engine in ("inline", "ray"):
        run = fedunlearn.Run(build_mlp(), make_clients(), privacy=PRIVACY, engine=engine)
        cost = run.train(rounds=3, batch_size=12).details.models[0].cost
        results.append((run.model.state_dict(), cost.samples))
        assert "cohort failed" not in (run.dir / "run.log").read_text()
    torch.testing.assert_close(*results, atol=0, rtol=0)
