"""Muon and its orthogonalization, against dense references."""

import copy

import pytest
import torch
from torch import nn

from fedunlearn.numerics.training.initialization import is_pretrained
from fedunlearn.numerics.training.local import compute_logit_offsets, shift_logits
from fedunlearn.numerics.training.muon import Muon, orthogonalize_matrix


def orthogonalize_by_svd(matrix):
    """Apply three Newton-Schulz polynomials to the singular values."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm(4)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(5, 40), (40, 5), (16, 16), (7, 1)])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_orthogonalization_matches_svd_at_any_scale(shape, scale):
    matrix = torch.randn(shape)
    expected = orthogonalize_by_svd(matrix.double()).float()
    torch.testing.assert_close(orthogonalize_matrix(scale * matrix), expected, atol=1e-3, rtol=0)


def test_large_matrices_of_a_stack_are_orthogonalized_in_blocks():
    matrices = torch.randn(2, 140, 131)
    blocks = [matrix.double().tensor_split(2, 1) for matrix in matrices]
    expected = torch.stack([torch.cat(list(map(orthogonalize_by_svd, b)), 1) for b in blocks])
    torch.testing.assert_close(orthogonalize_matrix(matrices), expected.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(16, 16), (20, 600), (64, 32, 3, 3)])
@pytest.mark.parametrize(
    "initialize", [nn.init.kaiming_uniform_, nn.init.normal_, nn.init.orthogonal_, nn.init.zeros_]
)
def test_random_initial_weights_are_not_pretrained(shape, initialize):
    assert not is_pretrained({"weight": initialize(torch.empty(shape))})


def test_trained_weights_are_pretrained():
    model, inputs = (
        nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3)),
        torch.randn(99, 32),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1)).backward()
        optimizer.step()
    assert is_pretrained(model.state_dict())


def test_zero_matrix_stays_zero():
    assert not orthogonalize_matrix(torch.zeros(3, 5)).any()


def test_steps_match_svd_for_hidden_matrices_and_adam_for_the_rest():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)).double()
    reference = copy.deepcopy(model)
    convolution, _, _, head = reference
    optimizer, momentum_buffer = Muon(model, lr=0.05, weight_decay=0.2), 0
    adam = torch.optim.Adam(
        [{"params": [head.weight], "lr": 0.05 / 4}, {"params": [convolution.bias, head.bias]}],
        lr=0.015,
        betas=(0.9, 0.99),
    )
    for inputs in torch.randn(4, 10, 2, 4, 4).double():
        for module in (model, reference):
            module.zero_grad()
            module(inputs).square().mean().backward()
        optimizer.step()
        adam.step()
        gradient = convolution.weight.grad.flatten(1)
        momentum_buffer = 0.9 * momentum_buffer + gradient
        direction = orthogonalize_by_svd(gradient + 0.9 * momentum_buffer).view(4, 2, 3, 3)
        convolution.weight.data -= 0.05 * (direction + 0.2 * convolution.weight.data)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_max_step_size_bounds_every_tensor_and_frozen_tensors_stay():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    model[1].requires_grad_(False)
    start = copy.deepcopy(model)
    model(torch.arange(9)).square().mean().backward()
    Muon(model, lr=1.0, max_step_size=1e-3).step()
    for before, after in zip(start.parameters(), model.parameters(), strict=True):
        step_size = (after - before).square().mean().sqrt()
        assert 0 < step_size < 1.25e-3 if after.requires_grad else step_size == 0


def test_logit_adjustment_turns_the_global_class_prior_into_the_local_one():
    model, class_counts = nn.Identity(), (5999.0, 2999.0, 999.0)
    logits = torch.tensor([[0.6, 0.3, 0.1]]).log()
    with shift_logits(model, compute_logit_offsets(torch.tensor([0] * 9 + [2] * 89), class_counts)):
        torch.testing.assert_close(model(logits).softmax(1), torch.tensor([[10, 1, 90]]) / 101)
    assert model(logits) is logits
