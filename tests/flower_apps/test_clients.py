"""A node keeps forgotten rows out of the app's handlers, applies its mods, and purges its state."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp.mod import LocalDpMod, fixedclipping_mod
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg
from ray import cloudpickle
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import fedunlearn
from fedunlearn.messages import Update, serialization
from fedunlearn.runtime.app.mods import get_mods
from tests.flower_apps.harness import FIRST_NODE, TRAIN_COUNT, SmallApp, build_reply


class NoisyDataset(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.01 * self.draw_noise(len(x)), y

    def draw_noise(self, size):
        return torch.randn(size)


class UnseedableDataset(NoisyDataset):
    def draw_noise(self, size):
        return torch.from_numpy(np.random.default_rng().standard_normal(size, np.float32))


class AugmentingApp(SmallApp):
    dataset_class = NoisyDataset

    def build_dataset(self, x):
        return self.dataset_class(*super().build_dataset(x).tensors)


class UnseedableApp(AugmentingApp):
    dataset_class = UnseedableDataset


class SamplerApp(SmallApp):
    """Its loader selects the training rows from a larger data set."""

    def load_data(self, context):
        dataset = self.build_dataset(self.inputs[context.node_config["partition-id"]])
        samplers = SubsetRandomSampler(range(TRAIN_COUNT)), range(TRAIN_COUNT, len(dataset))
        return tuple(DataLoader(dataset, 32, sampler=sampler) for sampler in samplers)


class ReorderingApp(SmallApp):
    """Its handler has the rows in another order than `data` returns them."""

    def train_epoch(self, model, loader, lr):
        dataset = Subset(loader.dataset, torch.randperm(len(loader.dataset)).tolist())
        super().train_epoch(model, DataLoader(dataset, 32), lr)


class TensorApp(SmallApp):
    """Its handler trains on the tensors, without a loader."""

    def handle_train(self, message, context):
        model, (loader, _) = self.build_model(), self.load_data(context)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        self.train_epoch(model, [loader.dataset.tensors], message.content["config"]["eta"])
        return build_reply(message, model.state_dict(), num_examples=TRAIN_COUNT)


@pytest.mark.parametrize(
    "app_class", [SmallApp, AugmentingApp, UnseedableApp, SamplerApp, ReorderingApp, TensorApp]
)
def test_no_strategy_trains_on_forgotten_rows(app_class, tmp_path):
    app = app_class()
    app.start(strategy := app.wrap(tmp_path), 2)
    assert app.count_uses(0, 5) == 2
    app.rounds.clear()
    strategy.forget(app.grid, samples={"0": [5]}, clients=["1"], accept=True)
    app.start(strategy, 3)
    assert len(app.rounds) == 2 * 3
    app.start(FedAvg(fraction_evaluate=0), 1)
    assert len(app.rounds) == 2 * 3 + (1 if app_class is TensorApp else 2)
    assert app.count_uses(0, 5) == app.count_uses(1, 0) == 0
    assert sum(app.count_uses(0, index) for index in range(10)) > 20


def test_forgotten_row_stays_out_after_the_data_have_moved(tmp_path):
    app = SmallApp()
    app.start(strategy := app.wrap(tmp_path), 1)
    strategy.forget(app.grid, samples={"0": [5]}, accept=True)
    app.inputs[0, :TRAIN_COUNT] = app.inputs[0, :TRAIN_COUNT].roll(1, 0)
    app.rounds.clear()
    app.start(FedAvg(fraction_evaluate=0), 1)
    app.start(strategy, 2)
    assert len(app.rounds) == 6 and app.count_uses(0, 6) == 0


def test_reply_counts_the_retained_rows_only(tmp_path):
    class RecordingFedAvg(FedAvg):
        def aggregate_train(self, server_round, replies):
            counts[:] = [reply.content["metrics"]["num-examples"] for reply in replies]
            return super().aggregate_train(server_round, replies)

    app, counts = SmallApp(), []
    app.start(strategy := app.wrap(tmp_path, RecordingFedAvg(fraction_evaluate=0)), 1)
    strategy.forget(app.grid, samples={"2": range(40)}, accept=True)
    assert counts == [TRAIN_COUNT, TRAIN_COUNT, TRAIN_COUNT - 40]


def test_client_that_missed_its_request_learns_it_at_the_next_start(tmp_path):
    app = SmallApp()
    app.start(strategy := app.wrap(tmp_path, settings={"engine": {"wait": 0}}), 1)
    context = app.grid.contexts.pop(FIRST_NODE + 1)
    strategy.forget(app.grid, clients=["1"], accept=True)
    assert "all state (at 1)" in strategy.run(app.grid).ledger.unpurged[0]
    app.grid.contexts[context.node_id] = context
    app.start(strategy, 2)
    app.rounds.clear()
    app.start(FedAvg(fraction_evaluate=0), 1)
    assert len(app.rounds) == 2 and app.count_uses(1, 0) == 0


@pytest.mark.integration
def test_watermarks_refuse_unchanged_weights_despite_accept_in_the_settings(tmp_path):
    app = SmallApp(train=None)
    strategy = app.wrap(tmp_path, settings={"accept": True, "train": {"marks": 0.5}})
    app.start(strategy, 40, eta=0.5)
    with pytest.raises(fedunlearn.Refused) as refusal:
        strategy.forget(app.grid, clients=["1"], method=return_unchanged_weights)
    assert refusal.value.result.checks.set_index("name").status["marks"] == "fail"


def return_unchanged_weights(job):
    return job.weights


def test_loader_of_train_step_has_the_watermarks_of_the_handlers_loader(tmp_path):
    app = SmallApp()
    app.start(strategy := app.wrap(tmp_path), 1)
    rows = app.inputs[0, :TRAIN_COUNT]
    (watermarked,) = (x for _, x in app.rounds if (x - rows).abs().max() < 0.5)
    assert (watermarked != rows).all()
    app.rounds.clear()
    strategy.forget(app.grid, clients=["1"], method="finetune", accept=True)
    torch.testing.assert_close(app.rounds[0][1].sort(0).values, watermarked.sort(0).values)


def overwrite_arrays(message, context, call_next):
    """A mod that, like many, acts on the plain message type `train` only."""
    reply = call_next(message, context)
    if message.metadata.message_type == "train":
        tensors = reply.content["arrays"].to_torch_state_dict().items()
        reply.content["arrays"] = ArrayRecord({k: torch.full_like(t, 0.5) for k, t in tensors})
    return reply


@pytest.mark.parametrize("level", ["app_mods", "handler_mods"])
def test_mod_covers_each_update_and_blocks_curvature(level, tmp_path):
    def record_reply(message, context):
        reply = app.client_app(message, context)
        if message.metadata.message_type == "train.retained":
            updates.append(serialization.decode_record(reply.content, "reply", Update))
        return reply

    app, updates = SmallApp(**{level: [overwrite_arrays]}), []
    app.grid.app = record_reply
    app.start(strategy := app.wrap(tmp_path), 1)
    strategy.forget(app.grid, clients=["1"], method="finetune", accept=True)
    assert updates and all((t == 0.5).all() for update in updates for t in update.values.values())
    with pytest.raises(fedunlearn.InputError, match="mod-cannot-cover"):
        strategy.forget(app.grid, clients=["2"], method="ssd")


@pytest.mark.parametrize("mod", [LocalDpMod(5.0, 1.0, 5000.0, 1e-5), fixedclipping_mod])
def test_app_with_flowers_dp_mods_retrains_and_sends_no_scores(mod, tmp_path):
    app = SmallApp(app_mods=[mod])
    clipping = DifferentialPrivacyClientSideFixedClipping(FedAvg(fraction_evaluate=0), 0, 5, 3)
    app.start(strategy := app.wrap(tmp_path, clipping), 2)
    result = strategy.forget(app.grid, clients=["1"])
    assert set(result.checks.status) == {"inconclusive"}
    assert strategy.run(app.grid).ledger.removal.tolist() == ["exact"]


def test_mods_of_pickled_app_are_found():
    """`run_simulation` sends the ClientApp to its workers with cloudpickle."""
    app = SmallApp(handler_mods=[overwrite_arrays])
    del app.grid
    client_app = cloudpickle.loads(cloudpickle.dumps(app.client_app))
    assert [mod.__name__ for mod in get_mods(client_app, "train")] == ["overwrite_arrays"]


def test_mod_that_changes_counts_is_refused_before_round_one(tmp_path):
    def blur_count(message, context, call_next):
        reply = call_next(message, context)
        reply.content["metrics"]["num-examples"] += message.content["config"]["eta"]
        return reply

    app = SmallApp(app_mods=[blur_count])
    with pytest.raises(fedunlearn.InputError, match="mod-cannot-cover"):
        app.start(app.wrap(tmp_path), 1)
    assert not app.rounds


def test_handler_that_is_registered_later_is_guarded(tmp_path):
    app = SmallApp()
    app.client_app.query("count")(lambda message, _: Message(message.content, reply_to=message))
    app.start(strategy := app.wrap(tmp_path), 1)
    strategy.forget(app.grid, clients=["1"], accept=True)
    messages = [
        Message(RecordDict(), node_id, "query.count") for node_id in app.grid.get_node_ids()
    ]
    assert [reply.has_error() for reply in app.grid.send_and_receive(messages)] == [0, 1, 0]


class StatefulApp(SmallApp):
    def handle_train(self, message, context):
        context.state.setdefault("history", ConfigRecord({"count": 0}))["count"] += 1
        return super().handle_train(message, context)

    def get_counts(self):
        return [c.state.get("history", {}).get("count") for c in self.grid.contexts.values()]


def test_retraining_starts_without_old_state_and_the_receipt_names_what_is_left(tmp_path):
    app = StatefulApp()
    app.start(strategy := app.wrap(tmp_path), 2)
    app.start(strategy, 3)
    strategy.forget(app.grid, clients=["1"], accept=True)
    assert app.get_counts() == [3, 3, 3]
    assert strategy.run(app.grid).ledger.unpurged[0] == [
        "any files of the ClientApp (at 0, 1, 2)",
        "context.state['history'] (at 1)",
        "any files of the ServerApp",
    ]
    assert "history" in (tmp_path / "receipt-1.html").read_text()


@pytest.mark.parametrize(("method", "counts"), [("auto", [2, None, 2]), ("finetune", [None] * 3)])
def test_purge_hooks_run_once_for_each_request(method, counts, tmp_path):
    def purge_state(context):
        calls.append(context.node_config["partition-id"])
        del context.state["history"]

    app, calls = StatefulApp(purge=purge_state), []
    app.start(strategy := app.wrap(tmp_path, purge=lambda: calls.append(-1)), 2)
    strategy.forget(app.grid, clients=["1"], method=method, accept=True)
    assert sorted(calls) == [-1, 0, 1, 2] and app.get_counts() == counts
    assert strategy.run(app.grid).ledger.unpurged[0] == []


class SoftmaxApp(SmallApp):
    def build_model(self):
        return super().build_model().append(nn.Softmax(1))

    def compute_loss(self, outputs, labels):
        return nn.functional.nll_loss(outputs.log(), labels)


def test_predictions_of_model_with_final_softmax_are_its_outputs(tmp_path):
    app = SoftmaxApp()
    app.start(strategy := app.wrap(tmp_path), 2)
    run, x = strategy.run(app.grid), app.inputs[0, :4]
    np.testing.assert_allclose(run.predict(x.numpy()), run.model(x).detach(), rtol=1e-5)


def test_accept_for_adopt_does_not_apply_to_a_request(tmp_path):
    app = SmallApp()
    clients = {name: app.build_dataset(x) for name, x in zip("abc", app.inputs, strict=True)}
    run = fedunlearn.Run(app.build_model(), clients, dir=tmp_path, accept=True)
    trained = app.start(FedAvg(fraction_evaluate=0), 10).arrays
    run.adopt(trained)
    with pytest.raises(fedunlearn.Refused):
        run.forget(classes=[1], method=return_unchanged_weights)
