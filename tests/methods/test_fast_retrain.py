"""`method=fast_retrain` and `train.optimizer=muon`, through the Python interface."""

import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.federation.server import muon_training
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig

MODEL = {"name": "mlp", "hidden": [16]}
REQUESTS = {
    "client": {"clients": ["a"]},
    "class": {"classes": [2]},
    "samples": {"samples": {"a": [0, 1]}},
}


def make_arrays(seed, row_count=160):
    x = torch.randn(row_count, 6, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1), torch.arange(row_count)


def make_clients(names="abc"):
    return {name: make_arrays(seed) for seed, name in enumerate(names)}


def train_run(clients, model=MODEL, rounds=12, **settings):
    run = fedunlearn.Run(model, clients, engine="inline", **settings)
    run.train(rounds=rounds)
    return run


def compute_accuracy(run):
    x, y, _ = make_arrays(99, 2000)
    return float((run.model(x).argmax(1) == y).float().mean())


@pytest.mark.integration
@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("request_name", REQUESTS)
def test_result_is_independent_of_the_forgotten_rows(request_name, secure):
    def forget_rows(shift):
        clients = make_clients()
        x, y, ids = clients["a"]
        x[{"client": ids >= 0, "class": y == 2, "samples": ids < 2}[request_name]] += shift
        run = train_run(clients, rounds=3, privacy={"secure": secure})
        original = run.model.state_dict()
        run.forget(**REQUESTS[request_name], method="fast_retrain", accept=True)
        assert run.ledger.details[0]["retrained"]
        return original, run.model.state_dict()

    (first_original, first), (second_original, second) = forget_rows(0), forget_rows(1)
    assert not torch.equal(first_original["1.weight"], second_original["1.weight"])
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.integration
def test_few_rounds_reach_the_original_accuracy_and_training_continues():
    run = train_run(make_clients("abcde"), rounds=50)
    original_accuracy = compute_accuracy(run)
    run.forget(clients=["a"], method="fast_retrain")
    assert run.ledger.cost[0]["rounds"] == 8
    assert compute_accuracy(run) > original_accuracy - 0.03
    run.train(rounds=55)
    assert compute_accuracy(run) > original_accuracy - 0.03
    assert not run.audit().failed


@pytest.mark.integration
def test_training_goes_on_while_the_score_falls_short(monkeypatch):
    monkeypatch.setattr(muon_training, "PEAK_LR", 0.002)
    run = train_run(make_clients(), rounds=30, data={"holdout": 0.3})
    run.forget(clients=["a"], method="fast_retrain", accept=True)
    entry = run.ledger.iloc[0]
    assert entry.details["retrained"]
    assert 7 < entry.cost["rounds"] == 7 * sum("rained" in s for s in entry.details["steps"]) <= 30


def test_partial_participation_reaches_every_client_before_any_repeats():
    run = fedunlearn.Run(MODEL, make_clients("abcdef"), engine="inline", train={"fraction": 0.34})
    with run.federation() as federation:
        strategy = muon_training.MuonTraining(federation, 3, seed=0)
        clients = [name for number in (1, 2, 3) for name in strategy.sample_clients(number)]
    assert sorted(clients) == list("abcdef")


def test_frozen_weights_stay_unchanged():
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3))
    model[0].requires_grad_(False)
    run = train_run(make_clients(), model, rounds=6)
    run.forget(clients=["a"], method="fast_retrain")
    assert torch.equal(run.model[0].weight, model[0].weight)
    assert compute_accuracy(run) > 0.7


@pytest.mark.parametrize(
    ("sample_count", "batch_size", "lr"), [(1600, 100, 1.0), (32, 64, 2.0), (32768, 512, 0.5)]
)
def test_batch_size_gives_the_step_count_within_its_limits(sample_count, batch_size, lr):
    unused = {"momentum": 0, "weight_decay": 0, "shift": 0, "flip": False, "mixed_precision": False}
    config = LocalTrainingConfig(lr=1.0, batch_size=64, epochs=1, step_count=16, **unused)
    adapted = config.adapt_to_sample_count(sample_count)
    assert (adapted.batch_size, adapted.lr) == (batch_size, lr)


def test_muon_trains_a_run_and_relearns_under_a_mask():
    run = train_run(make_clients(), train={"optimizer": "muon", "batch_size": 16})
    assert compute_accuracy(run) > 0.85
    run.forget(classes=[2], method="reset", accept=True)
    assert (run.model(make_arrays(99)[0]).argmax(1) == 2).float().mean() < 0.2


def test_matrices_travel_as_float16_and_the_model_stays_float32():
    byte_counts = {}
    for method in ("retrain", "fast_retrain"):
        run = train_run(make_clients(), {"name": "mlp", "hidden": [64, 1024]}, rounds=1)
        run.forget(clients=["a"], method=method, accept=True)
        byte_counts[method] = run.ledger.cost[0]["bytes"]
    matrices = [tensor for tensor in run.model.parameters() if tensor.ndim > 1]
    # Two clients receive and return one model, and all three evaluate two.
    saved_byte_count = 2 * sum(map(torch.numel, matrices))
    expected = byte_counts["retrain"] - 10 * saved_byte_count
    assert byte_counts["fast_retrain"] == pytest.approx(expected, abs=2000)
    assert not any(torch.equal(tensor, tensor.half().float()) for tensor in matrices)


@pytest.mark.integration
def test_overfitting_is_rolled_back_without_extra_rounds():
    generator = torch.Generator().manual_seed(0)
    clients = {
        name: (torch.randn(400, 50, generator=generator), torch.arange(400) % 2) for name in "abc"
    }
    run = train_run(clients, "mlp", rounds=16, data={"holdout": 0.5}, train={"batch_size": 16})
    details = run.forget(clients=["a"], method="fast_retrain", accept=True).details
    assert run.ledger.cost[0]["rounds"] == 6
    assert details.models[-1].metrics["held_out_log_loss"] < 0.8  # of random labels: 0.69 at best
