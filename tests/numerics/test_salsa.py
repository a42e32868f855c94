import copy
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedunlearn.core.config.salsa_presets import PRESETS
from fedunlearn.numerics.attacks.gradcam import compute_gradcam
from fedunlearn.numerics.attacks.malicious_inputs import push_across_boundary
from fedunlearn.numerics.models.batching import BatchTransform
from fedunlearn.numerics.training import salsa

PAPER_SCHEDULE = PRESETS["moons_class"]


def run_salsa(model, x, **changes):
    transform = BatchTransform.for_model(model, x)
    return salsa.unlearn_inputs(
        model, transform, x, torch.arange(len(x)), replace(PAPER_SCHEDULE, **changes)
    )


@given(st.integers(2, 9), st.floats(0, 1), st.integers(0, 99))
def test_redistribution_follows_the_formula(classes, alpha, seed):
    logits = torch.randn(5, classes, generator=torch.Generator().manual_seed(seed)).double()
    actual = salsa.redistribute_probabilities(logits, salsa.select_top_classes(logits), alpha)
    for p, q in zip(logits.softmax(1).tolist(), actual.tolist(), strict=True):
        top = max(p)
        expected = [(1 - alpha) * v if v == top else v + alpha * top * v / (1 - top) for v in p]
        assert q == pytest.approx(expected) and sum(q) == pytest.approx(1)


def test_saturated_softmax_preserves_other_class_proportions():
    logits = torch.tensor([[900.0, math.log(3), 0.0]])
    actual = salsa.redistribute_probabilities(logits, salsa.select_top_classes(logits), 0.8)
    torch.testing.assert_close(actual, torch.tensor([[0.2, 0.6, 0.2]]))


def test_alpha_and_anchor_schedules():
    assert [salsa.interpolate_alpha(1, 3, step, 3) for step in range(3)] == pytest.approx([1, 2, 3])
    assert salsa.interpolate_alpha(1, 3, 0, 1) == 3
    assert salsa.compute_anchor_strengths(3, 2, 0.5) == [6.5, 4.5, 2.5]


@pytest.mark.parametrize("teacher", ["original", "current"])
@pytest.mark.parametrize("steps", [1, 6])
def test_updates_match_reference_implementation_of_loss(teacher, steps):
    """Compare with the explicit loss, under autograd and `torch.optim.Adam`."""
    model, x = (
        nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double(),
        torch.randn(8, 3).double(),
    )
    frozen, reference = copy.deepcopy(model), copy.deepcopy(model)
    run_salsa(model, x, epochs=steps, lr=0.05, gamma=0.4, teacher=teacher)
    optimizer, top = torch.optim.Adam(reference.parameters(), 0.05), frozen(x).argmax(1)
    for step in range(steps):
        progress = (1 - math.cos(math.pi * step / (steps - 1))) / 2 if steps > 1 else 1
        p = (frozen if teacher == "original" else reference)(x).softmax(1).detach()
        top_probability = (0.7 - 0.7 * progress) * p[range(8), top]
        q = torch.where(
            nn.functional.one_hot(top, 2).bool(),
            top_probability[:, None],
            1 - top_probability[:, None],
        )
        loss = (torch.xlogy(q, q) - q * reference(x).log_softmax(1)).sum(1).mean()
        for depth, (parameter, anchor) in enumerate(
            zip(reference.parameters(), frozen.parameters(), strict=True)
        ):
            loss += (0.07 * (4 - depth) + 0.01 + 0.4 * progress) * (
                parameter - anchor.detach()
            ).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_early_stopping_criteria_and_unchanged_norm_statistics():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)), 5 + 0.1 * torch.randn(20, 3)
    settings = {"epochs": 300, "lr": 0.02, "alpha_min": 1}
    assert run_salsa(copy.deepcopy(model), x, **settings, most_drift=0.01) == 1
    assert 1 < run_salsa(model, x, **settings, stop_share=0.05) < 100
    assert not model[0].running_mean.any() and model.training


def test_pushed_inputs_end_on_the_nearest_point_of_the_boundary():
    model, x = nn.Linear(4, 2), torch.randn(30, 4)
    x = x[model(x).argmax(1) == 0]
    pushed = push_across_boundary(model, BatchTransform.for_model(model, x), x, 1)
    normal = (model.weight[1] - model.weight[0]).detach()
    nearest = x - model(x).diff().detach() / normal.square().sum() * normal
    assert len(x) and (model(pushed).argmax(1) == 1).all()
    torch.testing.assert_close(pushed, nearest, atol=2e-3, rtol=0)


def test_gradcam_equals_class_activation_map_under_average_pooling():
    model = nn.Sequential(
        nn.Conv2d(1, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)
    )
    x, labels = torch.randn(2, 1, 4, 4), torch.tensor([1, 0])
    expected = torch.einsum("nc,nchw->nhw", model[3].weight[labels], model[0](x)).relu() / 16
    torch.testing.assert_close(
        compute_gradcam(model, BatchTransform.for_model(model, x), x, labels), expected
    )


@pytest.mark.parametrize("changes", [{"epochs": 1e-9}, {"most_drift": 1e-9}])
def test_training_continues_until_min_sample_count(changes):
    model, x = nn.Linear(3, 3), torch.randn(20, 3)
    schedule = replace(PAPER_SCHEDULE, batch_size=1, least_steps=1, **changes)
    transform = BatchTransform.for_model(model, x)
    assert (
        salsa.unlearn_inputs(model, transform, x, torch.arange(20), schedule, min_sample_count=10)
        == 10
    )


@pytest.mark.parametrize(("is_class_request", "length"), [(False, 1), (True, 4)])
def test_line_search_stops_at_plateau_only_for_samples(is_class_request, length):
    counts = [1036, 793, *[25] * 10, 22, 17, 10]
    start, end = {"w": torch.zeros(1)}, {"w": torch.ones(1)}
    result = salsa.search_step_length(
        start, lambda _: end, lambda _: (counts, 2025), is_class_request
    )
    assert result.step_length == length and not result.is_stalled
