"""A model in bfloat16 or float16 trains on float32 master weights."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedunlearn
from tests.tasks import synthetic


class LargeWeightLinear(nn.Linear):
    """Its weights are near 1, where the spacing of bfloat16 is 2⁻⁷."""

    def __init__(self):
        super().__init__(6, 2)
        nn.init.uniform_(self.weight, 1, 1.5)


def make_clients():
    features = {
        name: synthetic.make_features(seed) for seed, name in enumerate(synthetic.CLIENT_NAMES)
    }
    return {name: (x, (x[:, 0] > 0).astype(int)) for name, x in features.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.integration
def test_small_updates_accumulate_as_in_float32_across_commands(dtype):
    model = LargeWeightLinear().to(dtype)
    settings = {"engine": "inline", "train": {"lr": 1e-3, "momentum": 0, "batch_size": 8}}
    reference = fedunlearn.Run(copy.deepcopy(model).float(), make_clients(), **settings)
    reference.train(rounds=4)
    run = fedunlearn.Run(model, make_clients(), **settings)
    run.train(rounds=2)
    run.train(rounds=4)

    expected = reference.model.weight
    assert torch.equal(load_file(run.dir / "model.safetensors")["weight"], expected)
    assert torch.equal(run.model.weight, expected.to(dtype))
    assert not torch.equal(run.model.weight, model.weight)
    assert run.model(torch.ones(1, 6, dtype=dtype)).dtype == model.weight.dtype == dtype
    pd.testing.assert_frame_equal(
        *(r.predict(synthetic.make_features(9)) for r in (run, reference))
    )

    for each_run in (run, reference):
        each_run.forget(clients=["a"], accept=True)
    assert torch.equal(run.model.weight, reference.model.weight.to(dtype))


def test_forward_pass_that_casts_to_bfloat16_trains():
    class Network(nn.Sequential):
        def forward(self, x):
            return super().forward(x.bfloat16())

    model = Network(nn.Linear(6, 2)).bfloat16()
    float32_model = nn.Sequential(copy.deepcopy(model[0]).float())
    runs = [fedunlearn.Run(m, make_clients(), engine="inline") for m in (model, float32_model)]
    for run in runs:
        run.train(rounds=5)
    actual, expected = (run.model[0].weight.float() for run in runs)
    assert (expected - model[0].weight).abs().max() > 0.1
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.005)


def test_bfloat16_tensors_are_read_as_float32():
    clients = {name: (torch.from_numpy(x).bfloat16(), y) for name, (x, y) in make_clients().items()}
    float32_clients = {name: (x.float(), y) for name, (x, y) in clients.items()}
    model = nn.Linear(6, 2).bfloat16()
    runs = [fedunlearn.Run(model, data, engine="inline") for data in (clients, float32_clients)]
    for run in runs:
        run.train(rounds=1)
    assert torch.equal(*(run.model.weight for run in runs))


def test_bfloat16_model_reads_table_categories():
    def make_table(seed):
        generator = np.random.default_rng(seed)
        ward = generator.choice(["east", "west"], 100)
        return pd.DataFrame({"age": generator.normal(size=100), "ward": ward, "label": ward})

    clients = {"a": make_table(0), "b": make_table(1)}
    run = fedunlearn.Run(nn.Linear(3, 2).bfloat16(), clients, engine="inline")
    run.train(rounds=8, lr=0.5)
    table = make_table(2)
    assert (run.predict(table).idxmax(axis=1) == table.label).all()
