import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedunlearn import hessian_diagonal
from fedunlearn.core.errors import InputError
from fedunlearn.numerics.curvature import per_sample
from fedunlearn.numerics.curvature.sampling import allocate_backward_passes
from tests.numerics import zoo
from tests.numerics.references import (
    assert_weights_close,
    compute_dense_hessian_diagonal,
    compute_reference_ggn,
    compute_relative_error,
)


def perturb_model(model):
    """Perturb the initial zeros and ones, which would hide errors, and convert to float64."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.02)
        for module in model.modules():
            if getattr(module, "running_var", None) is not None:
                module.running_mean.normal_(std=0.1)
                module.running_var.uniform_(0.5, 1.5)
    return model.double()


def make_batches(x, size=3):
    return [(part, torch.zeros(len(part), dtype=torch.long)) for part in x.split(size)]


def assert_exact(model, x, **options):
    model, x = perturb_model(model), x.double() if x.is_floating_point() else x
    assert_weights_close(
        hessian_diagonal(model, make_batches(x), "exact", **options),
        compute_reference_ggn(model, x),
    )


def build_small_cnn():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return perturb_model(nn.Sequential(*layers, nn.Linear(12, 5), nn.ReLU(), nn.Linear(5, 4)))


def test_exact_is_the_dense_hessian_diagonal_of_a_relu_network():
    model, x, y = build_small_cnn(), torch.randn(7, 1, 6, 6).double(), torch.randint(4, (7,))
    assert_weights_close(
        hessian_diagonal(model, [(x, y)], "exact"), compute_dense_hessian_diagonal(model, x, y)
    )


@pytest.mark.parametrize("memory", [2**30, 1])
@pytest.mark.parametrize("build", zoo.EDGE_CASES)
def test_edge_case_models_match_reference(build, memory):
    assert_exact(*build(), memory=memory)


@pytest.mark.integration
@pytest.mark.parametrize("name", zoo.VISION)
def test_torchvision_models_match_reference(name):
    assert_exact(zoo.build_vision_model(name), torch.randn(3, 3, 32, 32))


@pytest.mark.parametrize(
    "build",
    [
        zoo.build_residual_in_place_case,
        zoo.build_in_place_sequence_case,
        zoo.build_sequence_first_case,
        zoo.build_folded_frames_case,
        zoo.build_reused_layers_case,
        zoo.build_partly_frozen_case,
    ],
)
def test_standard_layers_do_not_use_per_sample_fallback(build, monkeypatch):
    monkeypatch.setattr(
        per_sample, "sum_squares_with_vmap", lambda *_: pytest.fail("used the per-sample fallback")
    )
    assert_exact(*build())


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(st.data())
def test_random_convolutions_match_reference(data):
    def draw_sizes(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    inputs, outputs = (groups * data.draw(st.sampled_from([1, 2, 5, 40])) for _ in range(2))
    kernel, dilation, stride = draw_sizes(1, 3), draw_sizes(1, 2), draw_sizes(1, 3)
    padding = data.draw(st.sampled_from([draw_sizes(0, 3), "same", "valid"]))
    mode = data.draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"]))
    spans = [gap * (size - 1) + 1 for gap, size in zip(dilation, kernel, strict=True)]
    if mode != "zeros":
        spans = [max(span, 4) for span in spans]
    elif not isinstance(padding, str):
        spans = [max(1, span - 2 * edge) for span, edge in zip(spans, padding, strict=True)]
    x = torch.randn(
        3, inputs, *(span + extra for span, extra in zip(spans, draw_sizes(0, 2), strict=True))
    )
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1](
        inputs, outputs, kernel, 1 if padding == "same" else stride, padding, dilation, groups,
        padding_mode=mode,
    )  # fmt: skip
    head = nn.Linear(layer(x)[0].numel(), 3)
    assert_exact(nn.Sequential(layer, nn.Tanh(), nn.Flatten(), head), x)


@pytest.mark.integration
@pytest.mark.parametrize("estimator", ["probe", "importance"])
def test_estimates_are_unbiased_and_seeded(estimator):
    model, data = build_small_cnn(), make_batches(torch.randn(400, 1, 6, 6).double() * 5, 64)
    exact = hessian_diagonal(model, data, "exact")
    draws = [hessian_diagonal(model, data, estimator, seed=seed) for seed in range(100)]
    mean = {name: torch.stack([draw[name] for draw in draws]).mean(0) for name in exact}
    mean_draw_error = torch.tensor([compute_relative_error(draw, exact) for draw in draws]).mean()
    assert compute_relative_error(mean, exact) < mean_draw_error / 4
    assert_weights_close(hessian_diagonal(model, data, estimator, seed=0), draws[0], 0)


@pytest.mark.integration
def test_hutchinson_estimates_true_hessian_of_tanh_network():
    model = perturb_model(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)))
    x, y = torch.randn(4, 2).double() * 3, torch.tensor([0, 1, 1, 0])
    true = compute_dense_hessian_diagonal(model, x, y)
    assert (
        compute_relative_error(hessian_diagonal(model, [(x, y)], "hutchinson", effort=4000), true)
        < 0.06
    )
    assert compute_relative_error(hessian_diagonal(model, [(x, y)], "exact"), true) > 0.15


@given(st.integers(1, 300), st.integers(1, 64), st.floats(0, 60), st.integers(0, 99))
def test_sampling_selects_at_least_min_sample_count(count, min_sample_count, spread, seed):
    generator = torch.Generator().manual_seed(seed)
    traces = (-spread * torch.rand(count, generator=generator, dtype=torch.float64)).exp()
    rows = torch.cat(
        [rows for rows, _, _ in allocate_backward_passes(traces, 5, min_sample_count, generator)]
    )
    assert len(rows.unique()) == len(rows) >= min(count, min_sample_count)


def test_saturated_predictions_keep_their_tiny_curvature():
    model = nn.Linear(1, 3, bias=False)
    model.weight.data = torch.tensor([[50.0], [0.0], [-2000.0]])
    actual = hessian_diagonal(model, make_batches(torch.ones(2, 1)), "exact")["weight"].flatten()
    tiny = 2 * torch.tensor(-50.0).exp()
    torch.testing.assert_close(actual, torch.tensor([tiny, tiny, 0]), rtol=1e-5, atol=0)


def test_small_terms_are_not_lost_beside_large_total():
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    x = torch.cat([torch.tensor([[6000.0]]), torch.ones(1000, 1)])
    actual = hessian_diagonal(model, make_batches(x), "exact", memory=4000)["weight"][0, 0]
    assert float(actual) == pytest.approx((6000**2 + 1000) / 4, abs=30)


def test_model_state_is_unchanged():
    model, x = build_small_cnn().train(), torch.randn(6, 1, 6, 6).double()
    model[1].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    before = copy.deepcopy(model.state_dict())
    for estimator in ("exact", "probe", "importance", "hutchinson"):
        with torch.inference_mode():
            hessian_diagonal(model, iter(make_batches(x)), estimator)
    assert [module.training for module in model[:3]] == [True, False, True]
    assert model[0].weight.grad.eq(1).all() and model[5].weight.grad is None
    assert not any(module._forward_hooks or module._backward_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_batches_may_differ_in_sequence_length():
    model = zoo.LambdaModule(lambda m, x: m.inner(x).tanh().mean(1), inner=nn.Linear(3, 3)).double()
    short, long = torch.randn(3, 2, 3).double(), torch.randn(2, 5, 3).double()
    first, second = compute_reference_ggn(model, short), compute_reference_ggn(model, long)
    actual = hessian_diagonal(model, make_batches(short) + make_batches(long), "exact")
    assert_weights_close(actual, {name: first[name] + second[name] for name in first})


def test_half_precision_model_is_upcast():
    model, x = build_small_cnn().bfloat16(), torch.randn(5, 1, 6, 6)
    actual = hessian_diagonal(model, make_batches(x), "exact")
    assert compute_relative_error(actual, compute_reference_ggn(model.double(), x.double())) < 1e-5


def test_warning_names_unused_parameter():
    model = zoo.LambdaModule(lambda m, x: m.head(x), head=nn.Linear(3, 2), unused=nn.Linear(3, 2))
    with pytest.warns(UserWarning, match=r"unused\.weight"):
        hessian_diagonal(model, make_batches(torch.randn(4, 3)))


def test_error_lists_all_unsupported_layers():
    table, norm = nn.Embedding(5, 4, max_norm=1), nn.BatchNorm1d(4, track_running_stats=False)
    with pytest.raises(InputError, match=r"0 \(Embedding\).*1 \(BatchNorm1d\)"):
        hessian_diagonal(nn.Sequential(table, norm), make_batches(torch.arange(4)))


def test_model_that_mixes_samples_is_rejected():
    model = zoo.LambdaModule(lambda m, x: m.head(x - x.mean(0)), head=nn.Linear(3, 2))
    with pytest.raises(InputError) as raised:
        hessian_diagonal(model, make_batches(torch.randn(4, 3)))
    assert raised.value.code == "curvature-unsupported"
