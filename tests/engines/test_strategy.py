"""`UnlearningFedAvg`, with a user's ClientApp, on an inline grid."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore.task_identity import TaskIdentity
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedunlearn
from fedunlearn.numerics.models.weights import copy_model
from fedunlearn.runtime.engines.inline import InlineGrid
from tests.federations import CLIENT_NAMES, make_blobs
from tests.test_user_models import assert_same_backbone, build_backbone_model


class App:
    def __init__(self, path, keeps_backbone):
        self.model, self.learning_rates, self.keeps_backbone = (
            build_backbone_model(),
            [],
            keeps_backbone,
        )
        self.grid, app = InlineGrid(dict.fromkeys(CLIENT_NAMES), 60), ClientApp()
        app.train()(self.handle_train)
        fedunlearn.add_unlearning(
            app, model=self.model, data=self.build_loader, train=self.train_epoch
        )

        def handle_with_name(message, context):
            context.node_config["name"] = str(context.node_id)
            return app(message, context)

        self.grid.app = handle_with_name
        self.strategy = fedunlearn.UnlearningFedAvg(
            model=self.model, dir=path, nodes=3, fraction_evaluate=0
        )

    def build_loader(self, context):
        x, y = make_blobs(100 + 7 * context.node_id, context.node_id)
        return DataLoader(TensorDataset(torch.from_numpy(x), torch.from_numpy(y)), 32)

    def train_epoch(self, model, loader, lr, keeps_backbone=False):
        self.learning_rates.append(lr)
        optimizer = torch.optim.SGD(model.train().parameters(), lr)
        if keeps_backbone:
            model[0].eval()
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    def handle_train(self, message, context):
        model, loader = copy_model(self.model), self.build_loader(context)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        self.train_epoch(model, loader, message.content["config"]["lr"], self.keeps_backbone)
        metrics = MetricRecord({"num-examples": len(loader.dataset)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    def run_strategy(self, rounds, lr=0.2, **options):
        arrays, config = ArrayRecord(self.model.state_dict()), ConfigRecord({"lr": lr})
        return self.strategy.start(self.grid, arrays, rounds, config, **options)

    @property
    def trained_model(self):
        return self.strategy.run(self.grid).model


@pytest.fixture(autouse=True)
def task_identity(monkeypatch):
    for name in ("task_id", "run_id", "node_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)


def test_resumed_training_evaluates_each_round_and_keeps_frozen_backbone(tmp_path):
    def evaluate_weights(number, arrays):
        return MetricRecord({"sum": float(arrays["1.1.weight"].numpy()[0].sum())})

    app = App(tmp_path / "run", keeps_backbone=True)
    first, second = (app.run_strategy(rounds, evaluate_fn=evaluate_weights) for rounds in (5, 7))
    sums = {number: metrics["sum"] for number, metrics in second.evaluate_metrics_serverapp.items()}
    assert list(sums) == [5, 6, 7] and len(set(sums.values())) == 3
    assert sums[5] == first.evaluate_metrics_serverapp[5]["sum"]
    assert sums[7] == evaluate_weights(7, second.arrays)["sum"]
    assert list(second.train_metrics_clientapp) == [6, 7]
    assert_same_backbone(app.trained_model, app.model)


def test_resumed_training_uses_new_learning_rate(tmp_path):
    app = App(tmp_path / "run", keeps_backbone=True)
    app.run_strategy(5)
    app.run_strategy(6, lr=0.01)
    assert app.learning_rates[-1] == 0.01


def test_early_stopping_records_the_completed_rounds(tmp_path):
    app = App(tmp_path / "run", keeps_backbone=True)
    app.run_strategy(9, should_stop=lambda round_number, result: round_number == 5)
    result = app.run_strategy(9, should_stop=lambda round_number, result: round_number <= 6)
    assert list(result.train_metrics_clientapp) == [6]
    assert list(app.run_strategy(7).train_metrics_clientapp) == [7]
