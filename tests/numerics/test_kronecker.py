import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedunlearn.numerics.curvature import kronecker
from fedunlearn.numerics.curvature.spectrum import Spectrum
from tests.numerics import zoo
from tests.numerics.references import compute_reference_ggn


def compute_factors(model, x, temperature=1.0):
    return kronecker.compute_kronecker_factors(model, x, torch.zeros(len(x)).long(), temperature)


def test_factors_equal_dense_block_for_one_sample():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 2))
    x = torch.randn(1, 3)
    factors, logits = compute_factors(model, x), model(x)[0]
    (margin_gradient,) = torch.autograd.grad(logits[0] - logits[1], model[0].weight)
    dense = logits.softmax(0).prod().detach() * torch.outer(
        margin_gradient.flatten(), margin_gradient.flatten()
    )
    actual = torch.kron(factors["0.weight/outputs"], factors["0.weight/inputs"])
    torch.testing.assert_close(actual, dense)
    torch.testing.assert_close(factors["2.weight"], compute_reference_ggn(model, x)["2.weight"])


@pytest.mark.parametrize(("channels", "height"), [(2, 4), (5, 4), (5, 1)])
def test_convolution_input_factor_uses_weight_axis_order(channels, height):
    x = torch.randn(6, channels, height, 4)
    model = nn.Sequential(
        nn.Conv2d(channels, 2, 3, padding=1), nn.Flatten(), nn.Linear(8 * height, 3)
    )
    patches = F.unfold(x, 3, padding=1)
    expected = torch.einsum("npl,nql->pq", patches, patches) / patches.shape[2]
    torch.testing.assert_close(compute_factors(model, x)["0.weight/inputs"], expected)


@pytest.mark.parametrize("rank", [256, 8])
def test_spectrum_matches_dense_algebra(rank, monkeypatch):
    """The inputs span 5 of their 20 dimensions, so a sketch of rank 8 loses nothing."""
    monkeypatch.setattr(kronecker, "RANK", rank)
    x, gradient = torch.randn(30, 5) @ torch.randn(5, 20) / 4, torch.randn(3, 20)
    means = compute_factors(nn.Linear(20, 3), x)
    assert means["weight/inputs"].shape == (20, min(20, rank + 1))
    dense = torch.kron(means["weight/outputs"], x.T @ x) + 2 * torch.eye(60)
    tensors = {"weight": gradient, "bias": torch.ones(3)}
    spectrum = Spectrum(means, tensors)
    actual = spectrum.apply_function(lambda values: 1 / (values + 2), tensors)
    expected = torch.linalg.solve(dense, gradient.flatten()).view(3, 20)
    torch.testing.assert_close(actual["weight"], expected, atol=2e-3, rtol=1e-2)
    torch.testing.assert_close(actual["bias"], 1 / (means["bias"] + 2))
    projection = torch.linalg.solve(dense, dense - 2 * torch.eye(60))
    effective_dimension = projection.trace() + (means["bias"] / (means["bias"] + 2)).sum()
    assert spectrum.find_threshold(float(effective_dimension)) == pytest.approx(2, rel=0.15)


def test_client_sketches_are_additive():
    model, x = nn.Linear(300, 3), torch.randn(40, 300)
    combined, first, second = (compute_factors(model, part) for part in (x, x[:15], x[15:]))
    assert combined["weight/inputs"].shape == (300, 257)
    added = first["weight/inputs"] + second["weight/inputs"]
    torch.testing.assert_close(added, combined["weight/inputs"], atol=1e-3, rtol=1e-4)


def test_temperature_only_softens_softmax():
    model, x = nn.Linear(3, 2), torch.randn(7, 3)
    expected = (model(x).detach() / 4).softmax(1).prod(1).sum()
    torch.testing.assert_close(compute_factors(model, x, 4)["bias"], expected.expand(2))
    torch.testing.assert_close(model(x), F.linear(x, model.weight, model.bias))


@pytest.mark.parametrize("build", zoo.EDGE_CASES)
def test_edge_case_models_get_descent_direction(build):
    model, x = build()
    gradient = {k: torch.randn_like(p) for k, p in model.named_parameters() if p.requires_grad}
    step = Spectrum(compute_factors(model, x), gradient).apply_function(
        lambda k: 1 / (k + 0.1), gradient
    )
    assert all((step[name] * values).sum() > 0 for name, values in gradient.items())
