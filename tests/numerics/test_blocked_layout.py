"""Training in oneDNN's blocked layout, against the same model on dense tensors."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fedunlearn
from fedunlearn.numerics.models import architectures, blocked_layout
from fedunlearn.numerics.models.blocked_layout import find_blocked_layers, use_blocked_layout
from fedunlearn.numerics.models.weights import WeightedSum

needs_kernels = pytest.mark.skipif(
    not blocked_layout._has_blocked_kernels(), reason="oneDNN has no blocked kernels for this CPU"
)


class StagedNet(nn.Module):
    """Two convolutions, with the function `stage` between them and max pooling after them."""

    def __init__(self, stage, in_channels=3, **first_arguments):
        super().__init__()
        self.stage, self.norm = stage, nn.BatchNorm2d(6)
        self.first = nn.Conv2d(in_channels, 6, **{"kernel_size": 3} | first_arguments)
        self.second, self.head = nn.Conv2d(6, 20, 3, padding=1), nn.Linear(20, 4)

    def forward(self, x):
        x = F.max_pool2d(self.second(self.stage(self, self.first(x))), 2)
        return self.head(x.view(x.size(0), 20, -1).mean(2))


class DoubleValues(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def pool_and_modify_in_place(_, x):
    x = F.max_pool2d(x, 2)
    x[:, 0] = 1
    x += 0.5
    x.relu_()
    return x


def pool_with_skip_connection(_, x):
    pooled = F.max_pool2d(x, 3, 1, 1)
    with torch.no_grad():
        scale = x.abs().max()
    return pooled + torch.cat([x[:, 3:], x[:, :3]], dim=1) / scale


BOTH, SECOND = ["first", "second"], ["second"]
STAGES = {
    "relu_then_pool": (lambda _, x: F.max_pool2d(F.relu(x), (2, 3)), BOTH),
    "in_place_relu": (lambda _, x: F.relu(torch.max_pool2d(x, 3, 2), inplace=True), BOTH),
    "unassigned_relu": (lambda _, x: F.max_pool2d([x.relu_(), x][1], 2), BOTH),
    "no_pool_between": (lambda _, x: x.relu(), BOTH),
    "batch_norm": (lambda net, x: F.max_pool2d(net.norm(x), 2), BOTH),
    "in_place_changes": (pool_and_modify_in_place, BOTH),
    "skip_connection": (pool_with_skip_connection, BOTH),
    "frozen_batch_norm": (lambda net, x: F.max_pool2d(net.norm.eval()(x), 2), SECOND),
    "dropout": (lambda _, x: F.max_pool2d(F.dropout2d(x), 2), SECOND),
    "ceil_mode": (lambda _, x: F.max_pool2d(x, 2, ceil_mode=True), SECOND),
    "dilation": (lambda _, x: F.max_pool2d(x, 2, dilation=2), SECOND),
    "indices": (lambda _, x: F.max_pool2d(x, 2, return_indices=True)[0], SECOND),
    "custom_function": (lambda _, x: DoubleValues.apply(x), []),
}


def assert_same_step(model, x, expected_names):
    reference, generator_state = copy.deepcopy(model), torch.get_rng_state()
    layers = find_blocked_layers(model, x[:2])
    assert layers == [model.get_submodule(name) for name in expected_names]
    assert torch.equal(torch.get_rng_state(), generator_state)
    results = []
    for network, network_layers in ((model, layers), (reference, [])):
        torch.manual_seed(1)
        with use_blocked_layout(network_layers, min_activation_count=0):
            outputs = network(x)
        outputs.square().mean().backward()
        results.append([outputs, *network.buffers(), *(t.grad for t in network.parameters())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert not any("forward" in vars(layer) for layer in layers)


@needs_kernels
@pytest.mark.parametrize("name", STAGES)
def test_blocked_step_matches_dense_step(name):
    torch.manual_seed(0)
    stage, expected_names = STAGES[name]
    assert_same_step(StagedNet(stage), torch.randn(5, 3, 15, 17), expected_names)


@needs_kernels
@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions_match_dense_step(seed):
    generator = np.random.default_rng(seed)
    torch.manual_seed(seed)
    in_channels = int(generator.choice([1, 2, 3, 5, 16]))
    model = StagedNet(
        STAGES["relu_then_pool"][0],
        in_channels,
        kernel_size=tuple(generator.integers(1, 6, 2).tolist()),
        stride=int(generator.integers(1, 3)),
        padding=int(generator.integers(3)),
        bias=bool(seed % 3),
    )
    x = torch.randn(int(generator.integers(2, 6)), in_channels, 19, 22)
    x[:, :, :9] = 0  # a constant background has ties in each pooling window
    if seed % 2:
        model.to(memory_format=torch.channels_last)
        x = x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
    assert_same_step(model, x, BOTH)


@needs_kernels
def test_probe_calls_no_gradient_hook():
    model, gradients = architectures.cnn((1, 8, 8), 2), []
    model[0].weight.register_hook(gradients.append)
    assert find_blocked_layers(model, torch.randn(2, 1, 8, 8)) == [model[0], model[3]]
    assert not gradients and model[0].weight.grad is None


def test_models_without_supported_stages_have_no_blocked_layers():
    x = torch.randn(2, 1, 8, 8)
    assert not find_blocked_layers(architectures.unet((1, 8, 8), 2, (4, 8)), x)
    assert not find_blocked_layers(architectures.cnn((1, 8, 8), 2).double(), x.double())


@needs_kernels
@pytest.mark.integration
def test_run_trains_same_model_in_both_layouts(monkeypatch):
    generator = np.random.default_rng(0)
    clients = {
        name: (generator.standard_normal((40, 1, 16, 16), np.float32), np.arange(40) % 2)
        for name in "ab"
    }
    model, pooled_shapes = architectures.cnn((1, 16, 16), 2, hidden=8), []
    pool = torch.mkldnn_max_pool2d

    def record_pooling(x, *sizes):
        pooled_shapes.append(tuple(x.shape))
        return pool(x, *sizes)

    def train_model():
        run = fedunlearn.Run(copy.deepcopy(model), clients, data={"holdout": 0})
        run.train(rounds=1, batch_size=20)
        return run.model.state_dict()

    monkeypatch.setattr(torch, "mkldnn_max_pool2d", record_pooling)
    weights = train_model()
    assert pooled_shapes.count((20, 16, 16, 16)) == 4
    monkeypatch.setattr(blocked_layout, "CPU_CAPABILITIES", ())
    torch.testing.assert_close(weights, train_model())


@pytest.mark.parametrize("shape", [(100_001,), (130, 700), (2, 40_000), (64, 64, 3, 3)])
def test_weighted_sum_of_large_tensors_is_exact(shape):
    first, second = torch.randn(2, *shape)
    total = WeightedSum()
    total.add({"weight": first}, 3)
    total.add({"weight": second}, 60)
    assert torch.equal(total.total["weight"], 3 * first.double() + 60 * second.double())
