import copy

import pytest
import torch
from torch import nn

from fedunlearn import RelearnNet
from fedunlearn.core.errors import InputError


def build_masked_model():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))
    mask = {name: torch.rand(p.shape) < 0.5 for name, p in model.named_parameters()}
    del mask["3.bias"]
    return model.to(memory_format=torch.channels_last), mask, torch.randn(8, 2, 3, 3)


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
        lambda parameters: torch.optim.AdamW(parameters, 0.1, weight_decay=0.1),
    ],
)
def test_frozen_entries_stay_bit_identical(create_optimizer):
    model, mask, x = build_masked_model()
    model(x).sum().backward()  # stale gradients must not move anything either
    before, net = copy.deepcopy(model.state_dict()), RelearnNet(model, mask)
    optimizer = create_optimizer(net.parameters())
    for _ in range(5):
        net(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    for name, value in net.merged().state_dict().items():
        assert torch.equal(value != before[name], mask.get(name, torch.zeros(2, dtype=torch.bool)))


def test_training_matches_manual_gradient_masking():
    model, mask, x = build_masked_model()
    reference, net = copy.deepcopy(model), RelearnNet(model, mask)
    for _ in range(3):
        for module in (reference, net):
            module.zero_grad()
            (module(x) * module(x.flip(0))).mean().backward()
        for name, parameter in reference.named_parameters():
            parameter.data -= 0.1 * parameter.grad * mask.get(name, 0)
        torch.optim.SGD(net.parameters(), 0.1).step()
    net.eval()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_invalid_mask_error_names_parameter():
    model, _, _ = build_masked_model()
    with pytest.raises(InputError, match=r"nearest is '3\.bias'"):
        RelearnNet(model, {"3.bais": torch.ones(2, dtype=torch.bool)})
    with pytest.raises(InputError, match=r"3\.bias must be boolean"):
        RelearnNet(model, {"3.bias": torch.ones(3, dtype=torch.bool)})
