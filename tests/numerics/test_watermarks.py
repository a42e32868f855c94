import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from fedunlearn.core.config.schema import Column
from fedunlearn.core.evaluation_statistics import WatermarkSums
from fedunlearn.numerics.attacks.linear_probe import LinearProbe
from fedunlearn.numerics.models import encoding
from fedunlearn.numerics.training.watermarks import (
    Watermarker,
    derive_watermark_keys,
    generate_signs,
)


def make_keys(count, seed=0):
    return derive_watermark_keys(np.arange(count, dtype="uint64"), 10**6 * seed)


@given(st.integers(1, 300), st.integers(0, 99))
def test_signs_depend_only_on_sample_key(width, seed):
    sample_keys = make_keys(8, seed)
    assert set(generate_signs(sample_keys, width).unique().tolist()) <= {-1, 1}
    assert torch.equal(
        generate_signs(sample_keys, width)[3],
        generate_signs(sample_keys[3:4], width + 50)[0, :width],
    )


def test_z_is_standard_normal_for_model_not_trained_on_watermarks():
    model, x, y = nn.Linear(30, 3), torch.randn(200, 30), torch.arange(200) % 3
    watermarker = Watermarker.for_model(model, x, 0.15)

    @torch.no_grad()
    def compute_losses(seed, sign):
        with watermarker.apply_watermarks(x, make_keys(200, seed), sign) as watermarked:
            return nn.functional.cross_entropy(model(watermarked), y, reduction="none")

    z = [
        WatermarkSums.from_losses(compute_losses(seed, 1), compute_losses(seed, -1)).z_score
        for seed in range(400)
    ]
    assert stats.kstest(z, "norm").pvalue > 0.01


def measure_layer_perturbation(model, layer, watermarker, x, sign):
    layer_inputs = []
    with layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0].detach())):
        with watermarker.apply_watermarks(x, make_keys(len(x)), sign) as watermarked:
            model(watermarked)
        model(x)
    return layer_inputs[0] - layer_inputs[1]


def build_table_case():
    model = nn.Sequential(nn.Linear(24, 2))
    encoding.attach_table_encoder(model, [Column(name=str(n), is_numeric=True) for n in range(24)])
    return model, model[0], torch.randn(400, 24)


def build_tensor_case(x, *first_layers):
    model = nn.Sequential(*first_layers, nn.Flatten(), nn.LazyLinear(2))
    model(x)
    return model, model[-1], x


@pytest.mark.parametrize(
    "case",
    [
        build_table_case,
        lambda: build_tensor_case(torch.randn(400, 24)),
        lambda: build_tensor_case(torch.randn(400, 3, 16, 16)),
        lambda: build_tensor_case(torch.randint(50, (400, 6)), nn.Embedding(50, 64)),
    ],
    ids=["table", "array", "images", "tokens"],
)
def test_watermark_has_configured_strength_and_is_antisymmetric(case):
    model, layer, x = case()
    watermarker = Watermarker.for_model(model, x, 0.1)
    perturbation, mirrored_perturbation = (
        measure_layer_perturbation(model, layer, watermarker, x, sign) for sign in (1, -1)
    )
    assert float(perturbation.abs().mean()) == pytest.approx(0.1, rel=0.05)
    torch.testing.assert_close(perturbation, -mirrored_perturbation, atol=1e-6, rtol=0)


def test_categories_counters_padding_and_bounds_are_preserved():
    x = torch.randn(300, 30)
    x[:, 1], x[:, 2] = torch.arange(300) / 1000, torch.rand(300).pow(8) * 1e4
    with Watermarker.for_model(nn.Identity(), x, 0.2, categorical_features=[0]).apply_watermarks(
        x, make_keys(300)
    ) as watermarked:
        assert (watermarked != x).any(0).tolist() == [False, False] + [True] * 28
        assert watermarked[:, 2].min() >= 0
    steps = torch.randn(300, 10, 4) * (torch.rand(300, 10, 1) < 0.7)
    with Watermarker.for_model(nn.Identity(), steps, 0.2).apply_watermarks(
        steps, make_keys(300)
    ) as watermarked:
        assert torch.equal(watermarked.any(2), steps.any(2))


@pytest.mark.parametrize("width", [5, 200])
def test_linear_probe_direction_is_fisher_discriminant(width):
    class_features, other_features = (
        torch.randn(40, width).double() + 1,
        torch.randn(30, width).double(),
    )
    scatter = np.cov(class_features.T, bias=True) + np.cov(other_features.T, bias=True)
    ridge = 0.1 * np.trace(scatter) / width * np.eye(width)
    expected = np.linalg.solve(
        scatter + ridge, (class_features.mean(0) - other_features.mean(0)).numpy()
    )
    actual = LinearProbe.fit(
        torch.randn(40, 3), class_features, other_features, torch.tensor([False, True, True])
    ).direction
    assert np.allclose(actual / actual.norm(), expected / np.linalg.norm(expected))


@pytest.mark.parametrize("shape", [(1, 32, 32), (2, 200), (200,)])
def test_smooth_inputs_get_weaker_watermarks(shape):
    def measure_amplitude(x):
        with Watermarker.for_model(nn.Identity(), x, 0.15).apply_watermarks(
            x, torch.arange(len(x))
        ) as watermarked:
            return float((watermarked - x).std() / x.std())

    rough = torch.randn(64, *shape)
    smooth = torch.sin(torch.linspace(0, 6, shape[-1]) + 3 * rough[..., :1])
    assert (
        measure_amplitude(rough) == pytest.approx(0.15, rel=0.1)
        and measure_amplitude(smooth) < 0.01
    )
