"""Slow reference implementations of curvature, which share no code with the package."""

import torch
import torch.nn.functional as F
from torch.func import functional_call


def compute_reference_ggn(model, x):
    """Return the Gauss-Newton diagonal, from each sample's Jacobian and dense output Hessian."""
    model.eval()
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    total = {name: torch.zeros_like(p) for name, p in parameters.items()}
    for row in x:
        logits = model(row[None])[0]
        p = logits.detach().softmax(0)
        hessian = torch.diag(p) - torch.outer(p, p)
        jacobian = [
            torch.autograd.grad(
                logit, list(parameters.values()), retain_graph=True, materialize_grads=True
            )
            for logit in logits
        ]
        for index, name in enumerate(parameters):
            rows = torch.stack([gradients[index].to_dense() for gradients in jacobian])
            total[name] += torch.einsum("c...,cd,d...->...", rows, hessian, rows)
    return total


def compute_dense_hessian_diagonal(model, x, y):
    model.eval()
    diagonal = {}
    for name, parameter in model.named_parameters():

        def compute_loss(value, name=name):
            return F.cross_entropy(functional_call(model, {name: value}, (x,)), y, reduction="sum")

        hessian = torch.autograd.functional.hessian(compute_loss, parameter.detach())
        diagonal[name] = hessian.reshape(parameter.numel(), -1).diag().view_as(parameter)
    return diagonal


def assert_weights_close(actual, expected, tolerance=1e-9):
    assert actual.keys() == expected.keys()
    absolute_tolerance = 1e-12 * max(float(values.abs().max()) for values in expected.values())
    for name, values in expected.items():
        bound = tolerance * float(values.abs().max()) + absolute_tolerance
        torch.testing.assert_close(actual[name], values, rtol=0, atol=bound, msg=name)


def compute_relative_error(actual, expected):
    flat = [torch.cat([part[name].flatten() for name in expected]) for part in (actual, expected)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())
