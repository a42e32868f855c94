"""Frozen weights are not transmitted, and a frozen backbone runs once on each row."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.federation.server.transport import Transport
from fedunlearn.messages.serialization import get_message_size
from fedunlearn.numerics.models import backbone
from fedunlearn.runtime.engines.executor import SimulationExecutor
from fedunlearn.storage.model_files import deserialize_weights
from tests.tasks import synthetic

WIDTH, ROW_COUNT = 500, 400
FROZEN_BYTES = 4 * WIDTH * WIDTH


class Backbone(nn.Sequential):
    processed_row_count = 0

    def __init__(self):
        super().__init__(
            nn.Linear(6, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 12)
        )
        self.requires_grad_(False)

    def forward(self, x):
        Backbone.processed_row_count += len(x)
        return super().forward(x)


class Net(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone, self.head = Backbone(), head

    def forward(self, x):
        return self.head(self.backbone(x).flatten(1) * 8)


class Untraceable(Net):
    def forward(self, x):
        return super().forward(x if x.sum().isfinite() else x.nan_to_num())


def make_model():
    return Net(nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 2)))


def make_client(seed):
    x = synthetic.make_features(seed, ROW_COUNT)
    return x, (x[:, 0] > 0).astype(int)


CLIENTS = synthetic.make_federation(make_client)["clients"]


@pytest.fixture
def message_sizes(monkeypatch):
    sizes, send = [], Transport.send_messages

    def record_and_send(self, messages):
        sizes.extend(map(get_message_size, messages))
        return send(self, messages)

    monkeypatch.delattr(SimulationExecutor, "execute_query")  # so that training uses messages too
    monkeypatch.setattr(Transport, "send_messages", record_and_send)
    return sizes


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.integration
def test_frozen_weights_built_by_clients_are_never_sent(message_sizes, secure):
    model = make_model()
    run = fedunlearn.Run(model, CLIENTS, privacy={"secure": secure})
    run.train(rounds=3)
    run.forget(clients=["a"], method="shrink_relearn", accept=True)
    run.forget(samples={"b": range(40)}, method="reset", accept=True)
    run.audit()
    assert max(message_sizes) < FROZEN_BYTES / 20
    assert torch.equal(run.model.backbone[2].weight, model.backbone[2].weight)


@pytest.mark.integration
def test_adopted_frozen_weights_are_sent_once_unless_the_cache_is_corrupt(message_sizes, tmp_path):
    source_run = fedunlearn.Run(make_model(), CLIENTS)
    source_run.train(rounds=10)
    run = fedunlearn.Run(
        make_model(), CLIENTS, test=make_client(9), dir=tmp_path, train={"rounds": 10}
    )
    run.adopt(source_run.model.state_dict())
    assert sum(size > FROZEN_BYTES for size in message_sizes) == len(CLIENTS)
    message_sizes.clear()
    result = run.forget(clients=["a"], method="retrain")
    assert (
        max(message_sizes) < FROZEN_BYTES / 20 and result.table.retain_test_accuracy["retrain"] > 90
    )
    (cache_path,) = tmp_path.rglob("*.frozen")
    cache_path.write_bytes(cache_path.read_bytes()[:1000])
    result = run.forget(clients=["b"], method="retrain")
    assert max(message_sizes) > FROZEN_BYTES and result.table.retain_test_accuracy["retrain"] > 90


@pytest.mark.parametrize("model_class", [Net, Untraceable])
@pytest.mark.integration
def test_auto_retrains_linear_head_in_under_two_backbone_passes(model_class, monkeypatch, tmp_path):
    model, total_row_count = model_class(nn.Linear(12, 2)), len(CLIENTS) * ROW_COUNT
    run = fedunlearn.Run(model, CLIENTS)
    Backbone.processed_row_count = 0
    run.train(rounds=10)
    assert Backbone.processed_row_count < 1.1 * total_row_count
    reference = fedunlearn.Run(model, CLIENTS, dir=shutil.copytree(run.dir, tmp_path / "copy"))
    Backbone.processed_row_count = 0
    run.forget(clients=["a"], method="auto")
    assert Backbone.processed_row_count < 2 * total_row_count

    monkeypatch.setattr(backbone, "split_frozen_backbone", lambda *_: None)
    Backbone.processed_row_count = 0
    reference.forget(clients=["a"], method="auto")
    assert Backbone.processed_row_count > 4 * total_row_count  # it has no feature cache
    torch.testing.assert_close(
        run.model.head.weight, reference.model.head.weight, atol=2e-3, rtol=0
    )


class SkipConnectionNet(nn.Module):
    """The frozen backbone has two outputs, and is followed by dropout and batch norm."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Linear(*s).requires_grad_(False) for s in ((6, 30), (30, 30)))
        self.norm, self.head = nn.BatchNorm1d(30), nn.Linear(60, 2)

    def forward(self, x):
        first = self.first(x)
        second = nn.functional.dropout(self.second(first), 0.5, self.training)
        return self.head(torch.cat([first.relu_(), self.norm(second)], 1))


def test_split_head_has_the_gradients_of_the_full_model():
    model, x = SkipConnectionNet(), torch.randn(9, 6)
    full_model, split = copy.deepcopy(model), backbone.split_frozen_backbone(model, x[:2])
    features = split.backbone(x)
    for module, inputs in ((full_model, x), (split.head, features)):
        torch.manual_seed(0)
        module.train()(inputs).square().sum().backward()
    assert (
        split.feature_count == 60
        and split.head.state_dict().keys() == full_model.state_dict().keys()
    )
    torch.testing.assert_close(model.head.weight.grad, full_model.head.weight.grad)
    torch.testing.assert_close(model.norm.running_var, full_model.norm.running_var)


@pytest.mark.integration
def test_only_lora_adapter_is_sent_and_adopt_initializes_it_to_zero(message_sizes):
    from peft import LoraConfig, get_peft_model

    lora_config = LoraConfig(r=2, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    model = get_peft_model(synthetic.make_gpt2(n_embd=96, initializer_range=0.1), lora_config)
    data = synthetic.make_federation(synthetic.make_token_items)
    settings = {"task": "language", "train": {"optimizer": "adamw", "lr": 0.03, "batch_size": 16}}
    source_run = fedunlearn.Run(model, **data, **settings)
    trained_perplexity = source_run.train(rounds=6).table.retain_test_perplexity.item()
    run = fedunlearn.Run(source_run.model, **data, **settings)
    run.adopt()
    result = run.forget(clients=["a"], method="shrink_relearn", accept=True)
    assert (
        result.table.retain_test_perplexity["shrink_relearn"]
        < 1.3 * trained_perplexity
        < synthetic.VOCABULARY_SIZE / 2
    )
    assert max(message_sizes) < sum(tensor.nbytes for tensor in model.parameters()) / 20
    initial = deserialize_weights((run.dir / "initial.safetensors").read_bytes())
    assert not np.any([tensor.any() for name, tensor in initial.items() if "lora_B" in name])
