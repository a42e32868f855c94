"""A wrapped strategy trains, continues and retrains as it would by itself."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import FedAvg

import fedunlearn
from fedunlearn.runtime.app.encoding import decode_value, encode_value
from fedunlearn.runtime.app.strategy_state import StrategyState
from tests.flower_apps.harness import FIRST_NODE, SmallApp

UNMARKED = {"train": {"marks": 0}}
SAMPLING = {"fraction_evaluate": 0}
STRATEGY_FACTORIES = {
    "momentum": lambda count: strategies.FedAvgM(server_momentum=0.7, **SAMPLING),
    "adam": lambda count: strategies.FedAdam(eta=0.02, min_available_nodes=count, **SAMPLING),
    "adaptive_clipping": lambda count: strategies.DifferentialPrivacyServerSideAdaptiveClipping(
        strategies.FedMedian(min_train_nodes=count, **SAMPLING),
        noise_multiplier=0,
        num_sampled_clients=count,
        clipped_count_stddev=0,
    ),
}


class ScheduledFedAvg(FedAvg):
    """Halves the rate in round 2, in the config. Its own `start` takes a further argument."""

    def configure_train(self, server_round, arrays, config, grid):
        config["eta"] *= 0.5 if server_round == 2 else 1
        return super().configure_train(server_round, arrays, config, grid)

    def start(self, grid, initial_arrays, num_rounds, train_config, scale):
        result = strategies.Result()
        for number in range(1, num_rounds + 1):
            train_config["eta"] *= scale if number == 3 else 1
            messages = self.configure_train(number, initial_arrays, train_config, grid)
            arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
            result.arrays = initial_arrays = arrays or initial_arrays
        return result


def assert_same_model(strategy, app, result):
    actual, expected = (
        strategy.run(app.grid).model.state_dict(),
        result.arrays.to_torch_state_dict(),
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("name", STRATEGY_FACTORIES)
def test_training_and_retraining_equal_those_of_the_plain_strategy(name, tmp_path):
    create_strategy, app, plain_app = STRATEGY_FACTORIES[name], SmallApp(), SmallApp()
    expected = plain_app.start(create_strategy(3), 4)
    del plain_app.grid.contexts[FIRST_NODE + 1]
    expected_retrained = plain_app.start(create_strategy(2), 4)
    expected_continued = plain_app.start(create_strategy(2), 5)

    app.start(app.wrap(tmp_path, create_strategy(3), settings=UNMARKED), 2)
    strategy = app.wrap(tmp_path, create_strategy(3))  # as in a later process
    app.start(strategy, 4)
    assert_same_model(strategy, app, expected)
    strategy.forget(app.grid, clients=["1"])
    assert_same_model(strategy, app, expected_retrained)
    app.start(app.wrap(tmp_path, create_strategy(3)), 5)
    assert_same_model(strategy, app, expected_continued)
    assert strategy.run(app.grid).ledger.removal.tolist() == ["exact"]


def test_schedule_and_config_apply_in_later_rounds_and_in_a_later_retraining(tmp_path):
    app, expected = SmallApp(), [0.2, 0.1, 0.05, 0.06]
    for round_count, eta in ((2, 0.2), (3, 0.2), (4, 0.06)):
        app.start(app.wrap(tmp_path, ScheduledFedAvg()), round_count, eta, scale=0.5)
    assert app.pop_rates()[::3] == pytest.approx(expected)
    app.wrap(tmp_path, ScheduledFedAvg()).forget(app.grid, clients=["1"], accept=True)
    assert app.pop_rates()[::2] == pytest.approx(expected)


def test_rounds_of_approximate_method_use_the_observed_rate(tmp_path):
    app = SmallApp()
    app.start(strategy := app.wrap(tmp_path), 2, eta=0.005)
    app.rounds.clear()
    strategy.forget(app.grid, clients=["1"], method="finetune", accept=True)
    assert set(app.pop_rates()) == {0.005}


def test_completed_rounds_are_kept_when_the_app_raises(tmp_path):
    def evaluate_model(number, arrays):
        models[number] = arrays.to_torch_state_dict()
        return MetricRecord({"inverse": 1 / (number - 2)})

    app, models = SmallApp(), {}
    with pytest.raises(ZeroDivisionError):
        app.start(strategy := app.wrap(tmp_path), 5, evaluate_fn=evaluate_model)
    torch.testing.assert_close(strategy.run(app.grid).model.state_dict(), models[2])
    assert list(app.start(strategy, 3).train_metrics_clientapp) == [3]


def test_failed_first_start_names_the_cause_and_binds_no_retry(tmp_path):
    app = SmallApp()
    with pytest.raises(fedunlearn.FedUnlearnError, match=r"Invalid learning rate.*no-training"):
        app.start(app.wrap(tmp_path), 4, eta=-1.0)
    assert list(app.start(app.wrap(tmp_path), 1).train_metrics_clientapp) == [1]


def test_failed_retraining_changes_neither_model_nor_ledger(tmp_path):
    app = SmallApp()
    result = app.start(strategy := app.wrap(tmp_path), 2)
    app.compute_loss = None
    with pytest.raises(fedunlearn.FedUnlearnError, match="client-failed"):
        strategy.forget(app.grid, clients=["1"])
    assert_same_model(strategy, app, result)
    assert strategy.run(app.grid).ledger.empty


@pytest.mark.parametrize(
    ("code", "arrays", "settings"),
    [
        ("state-dict-mismatch", {"weight": torch.zeros(5, 5)}, {}),
        ("strategy-needs-plaintext", None, {"privacy": {"secure": True}}),
        ("unknown-name", None, {"train": {"round": 1}}),
        ("output-shape-mismatch", None, {"task": "regression"}),
    ],
)
def test_invalid_setup_is_refused_before_round_one(code, arrays, settings, tmp_path):
    app = SmallApp()
    strategy = app.wrap(tmp_path / "run", strategies.FedMedian(), settings=settings)
    with pytest.raises(fedunlearn.InputError, match=code):
        strategy.start(app.grid, ArrayRecord(arrays or app.build_model().state_dict()), 2)
    assert not app.rounds and not (tmp_path / "run").exists()


def test_noise_of_dp_wrapper_is_never_bypassed(tmp_path):
    app = SmallApp()
    app.start(strategy := app.wrap(tmp_path, STRATEGY_FACTORIES["adaptive_clipping"](3)), 1)
    with pytest.raises(fedunlearn.InputError, match="method-bypasses-strategy"):
        strategy.forget(app.grid, clients=["1"], method="finetune")


def test_reset_keeps_the_accountant_and_the_users_changes():
    strategy = FedAvg()
    strategy.accountant, strategy.scores, strategy.head = [], [], torch.nn.Linear(1, 1)
    head, bias, state = strategy.head, strategy.head.bias.item(), StrategyState(strategy, ())
    with state.track_training(resets=True):
        strategy.accountant.append("release")
        strategy.scores.append(0.9)
        strategy.head.bias.data += 1
        strategy.best_score = 0.9
    strategy.fraction_train = 0.5
    with state.track_training(resets=True):
        assert strategy.accountant == ["release"] and strategy.fraction_train == 0.5
        assert strategy.scores == [] and not hasattr(strategy, "best_score")
        assert strategy.head is head and head.bias.item() == bias


def test_encoding_restores_values_and_rejects_objects():
    value, tensors = {1: (b"\x00", [float("inf"), None]), "m": np.arange(3.0)}, {}
    np.testing.assert_equal(decode_value(encode_value(value, tensors), tensors), value)
    with pytest.raises(TypeError):
        encode_value(print)
